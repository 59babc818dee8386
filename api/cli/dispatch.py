"""Finds the command that a command line names, reads its flags, and runs it."""

import ast
import io
import logging
import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules
from types import ModuleType
from typing import NoReturn

from vlm import VLMError, __version__, logs
from vlm_api.cli import commands


class _Parser(ArgumentParser):
    """Reports a mistake in one line, without the usage."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


def run(arguments: Sequence[str]) -> int:
    """Runs one command, and returns its exit status."""
    try:
        command, flags = parse(arguments)
        logs.configure(logging.getLevelNamesMapping()[flags.log_level.upper()], flags.log_format)
        if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding.lower() != "utf-8":
            sys.stdout.reconfigure(errors="backslashreplace")  # a reply may hold any character
        return int(command.run(flags))
    except VLMError as error:
        if logs.current_format() == "json":
            logging.getLogger("vlm").error("%s", error)
        else:
            print(f"vlm: error: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # as after `| head`; Python would complain again when it flushes
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def command_of(arguments: Sequence[str]) -> ModuleType:
    """Imports the command that is named. With none, it exits with the help or a mistake."""
    name = arguments[0] if arguments else ""
    if name not in _names():
        name = _listing()[0].parse_args(arguments[:1]).command
    return _command(name)


def parse(arguments: Sequence[str]) -> tuple[ModuleType, Namespace]:
    """Returns the module of the command that is named, and its flags.

    A command's module has `add_flags` and `run`, and may have a `parse` of its own.
    """
    command, (name, *given) = command_of(arguments), arguments
    parser = _Parser(prog=f"vlm {name}", description=command.__doc__, allow_abbrev=False)
    _add_flags(parser, command)
    return command, getattr(command, "parse", _Parser.parse_intermixed_args)(parser, given)


def whole_parser() -> ArgumentParser:
    """Builds the parser of all commands, for shell completion."""
    parser, parsers = _listing()
    for name, own in parsers.items():
        _add_flags(own, _command(name))
    return parser


def _listing() -> tuple[ArgumentParser, dict[str, ArgumentParser]]:
    """Returns the parser of `vlm` itself, and an empty one for each command. It imports none."""
    parser = _Parser(prog="vlm", description="Serves vision-language models.")
    parser.add_argument("--version", action="version", version=f"vlm {__version__}")
    listing = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    return parser, {name: listing.add_parser(name, help=_summary(name)) for name in _names()}


def _summary(name: str) -> str:
    source = Path(commands.__file__).with_name(f"{name}.py").read_bytes()
    return (ast.get_docstring(ast.parse(source)) or "").partition("\n")[0]


def _command(name: str) -> ModuleType:
    return import_module(f"{commands.__name__}.{name}")


def _names() -> list[str]:
    return [module.name for module in iter_modules(commands.__path__)]


def _add_flags(parser: ArgumentParser, command: ModuleType) -> None:
    command.add_flags(parser)
    add = parser.add_argument_group("log").add_argument
    add("--log-level", choices=logs.LEVELS, default="info", help="default: %(default)s")
    add(
        "--log-format",
        choices=logs.FORMATS,
        default=parser.get_default("log_format") or "plain",
        help="text and json have the time and the level (default: %(default)s)",
    )
