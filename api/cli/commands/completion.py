"""Prints a script that completes vlm's commands and flags in a shell.

For example, in ~/.bashrc: eval "$(vlm completion bash)"
"""

from argparse import ArgumentParser, Namespace

from vlm_api.cli.dispatch import whole_parser


def add_flags(parser: ArgumentParser) -> None:
    """Adds this command's flags."""
    parser.add_argument("shell", choices=["bash", "zsh", "fish", "tcsh"])


def run(flags: Namespace) -> int:
    """Prints the script."""
    import shtab

    print(shtab.complete(whole_parser(), flags.shell))
    return 0
