"""What a job and a model know of each other, wherever that model runs.

A `Task` makes an entry's row by asking a `Model` about it. `Workers` run a task over many entries.
"""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, cast

from vlm.batch.rows import Caption, Entry
from vlm.engine.request.options import EmbedOptions
from vlm.processors.media.sources import Source
from vlm.processors.messages import user_message
from vlm.processors.options import layered

Rows = Generator[tuple[Entry, Caption], None, None]


@dataclass(frozen=True)
class Ask:
    """One request about an entry's media. Without `text`, it asks for their embedding."""

    text: str | None
    system: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)  # as `chat` or `embed` takes them

    def options_for(self, entry: Entry) -> dict[str, Any]:
        """Return its options under an entry's own. An embedding has no use for those of a reply."""
        options: dict[str, Any] = dict(layered(cast(Any, self.options), cast(Any, entry.options)))
        if self.text is None:
            return {n: value for n, value in options.items() if n in EmbedOptions.__annotations__}
        return options

    def messages(self, media: Sequence[Source]) -> list[dict[str, Any]]:
        """Return the conversation. The media precede the text, so that asks share a prefix."""
        return self.around(user_message("", media)["content"][:-1])

    def around(self, parts: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
        """As `messages`, for media that are content parts already."""
        start = [{"role": "system", "content": self.system}] if self.system else []
        text = [] if self.text is None else [{"type": "text", "text": self.text}]
        return [*start, {"role": "user", "content": [*parts, *text]}]


@dataclass(frozen=True)
class Answer:
    """What came of one `Ask`."""

    text: str = ""
    finish_reason: str | None = None
    prompt_tokens: int = 0
    completion_tokens: int = 0
    logprobs: Sequence[tuple[bytes, float]] = ()  # of each token, if they were asked for
    vector: Sequence[float] = ()


class Model(Protocol):
    """A model in this process or behind a server. Its coroutines must all run on one loop."""

    width: int  # the entries at work that keep it full

    async def check(self, ask: Ask) -> None:
        """Raise InvalidInput if a request of this form would fail whatever its media."""

    async def ask(self, entry: Entry, asks: Sequence[Ask]) -> list[Answer]:
        """Answer each request about an entry, whose media are decoded and prefilled once.

        Raises Stopped if the model is gone, and another VLMError if only this entry has failed.
        """


class Task(Protocol):
    """What a job does with each entry. It is pickled, to reach the engines on Ray."""

    async def check(self, model: Model) -> None:
        """Raise InvalidInput for a mistake that would fail every row."""

    async def row(self, entry: Entry, model: Model) -> Caption:
        """Return an entry's row. An error other than Stopped becomes an error row."""


class Workers(Protocol):
    """Where the model runs: in this process's engine, on Ray, or behind a server."""

    def model(self, chosen: str | None) -> tuple[str, dict[str, Any]]:
        """Return the model's name and settings, as `model_settings` does."""

    def start(self, task: Task, in_order: bool = True) -> Callable[[Iterator[Entry]], Rows]:
        """Load the model, and return a function that makes the rows of entries.

        Unless `in_order`, a row may come as soon as it is done, ahead of slower ones.
        """
