"""Answers one question about the media with -p, and otherwise holds a conversation."""

import logging
import sys
from argparse import ArgumentParser, Namespace
from typing import Any

from vlm import VLM, InvalidInput
from vlm.engine.options import ChatOptions
from vlm.processors.media.policy import MediaPolicy
from vlm.processors.media.sources import has_scheme, locate
from vlm.processors.messages import user_message
from vlm.validate import validate
from vlm_api.flags import add_engine_flags, add_request_flags, engine_options, request_options

log = logging.getLogger("vlm")

Conversation = list[dict[str, Any]]


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("media", nargs="*", metavar="MEDIA", help="files or URLs")
    parser.add_argument("-p", "--prompt", metavar="QUESTION")
    parser.add_argument("--system", metavar="TEXT", help="a system prompt")
    add_request_flags(parser)
    add_engine_flags(parser)


def run(flags: Namespace) -> int:
    # A slip of the hand should not have to wait for the model to load.
    options = validate(request_options(flags), ChatOptions)
    for name in flags.media:
        if not has_scheme(name):
            locate(name, MediaPolicy())
    start: Conversation = [{"role": "system", "content": flags.system}] if flags.system else []
    with VLM(flags.model, **engine_options(flags)) as model:
        if flags.prompt is None:
            return _converse(model, start, flags.media, options)
        _answer(model, start, flags.prompt, flags.media, options)
    return 0


def _converse(model: VLM, start: Conversation, media: list[str], options: ChatOptions) -> int:
    typing, history, status = sys.stdin.isatty(), start, 0
    if typing:
        log.info("/add FILE attaches media, /new starts again, Ctrl-C stops a reply, Ctrl-D ends")
    while True:
        print("> " * typing, end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return 0 if typing else status
        line = line.strip()
        if line == "/new":
            history, media = start, []
        elif line.startswith("/add "):
            media = [*media, line.removeprefix("/add ").strip(" '\"")]
        elif line:
            try:
                history, media = _answer(model, history, line, media, options), []
            except InvalidInput as error:
                log.error("error: %s%s", error, "; the new media is set aside" * bool(media))
                media, status = [], 1
            except KeyboardInterrupt:
                if not typing:
                    raise
                print()


def _answer(
    model: VLM, history: Conversation, question: str, media: list[str], options: ChatOptions
) -> Conversation:
    """Prints the reply as it comes, and returns the conversation with it."""
    messages, text = [*history, user_message(question, media)], ""
    try:
        for delta in model.stream(messages, **options):
            text += delta.text
            print(delta.text, end="\n" if delta.reply else "", flush=True)
            if delta.reply and delta.reply.finish_reason == "length":
                log.warning("the reply was cut at %d tokens", delta.reply.usage.completion_tokens)
    except InvalidInput as error:
        names = {f"messages[{len(history)}].content[{i}]": name for i, name in enumerate(media)}
        if error.param in names:
            raise InvalidInput(str(error).replace(error.param, names[error.param][:200])) from None
        raise
    return [*messages, {"role": "assistant", "content": text}]
