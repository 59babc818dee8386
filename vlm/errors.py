"""Every error that a caller is meant to catch. Each message is one line that names the cause."""

from typing import Self

# The keys and indices that lead to a field of a request, as ("messages", 0, "content", 1).
FieldPath = tuple[str | int, ...]


def format_path(path: FieldPath) -> str:
    """Writes a path as OpenAI's `param` does: messages[0].content[1]."""
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)
    return "".join(steps).removeprefix(".")


def first_line(error: Exception) -> str:
    """Returns the start of a library's error, to stand inside a message of one line."""
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__


class VLMError(Exception):
    """The base of the errors below."""


class InvalidInput(VLMError, ValueError):
    """A request that cannot be answered as it stands.

    `path` leads to the field at fault, where that is known, and `param` is the same as text.
    `problem` is the message without the path in front, for callers that have their own name for
    the field, such as a file's.
    """

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param, self.problem = param, message
        self.path: FieldPath = (param,) if param else ()

    @classmethod
    def at(cls, path: FieldPath, problem: str) -> Self:
        """Makes an error about the field at `path`, whose message starts with that path."""
        param = format_path(path)
        error = cls(f"{param}: {problem}" if path else problem, param or None)
        error.path, error.problem = path, problem
        return error

    def moved(self, path: FieldPath) -> Self:
        """Returns the same problem as an error about the field at `path`."""
        return self.at(path, self.problem)


class TooLong(InvalidInput):
    """The prompt does not fit the context."""

    def __init__(self, message: str, param: str | None = "messages") -> None:
        super().__init__(message, param)


class LoadError(VLMError):
    """The model cannot start: a bad setting or checkpoint, or too little memory."""


class EngineError(VLMError):
    """A valid request failed: the device ran out of memory, or the worker is gone."""
