"""Every error that a caller is meant to catch. Each message is one line that names the cause."""


class VLMError(Exception):
    """The base of the errors below."""


class InvalidInput(VLMError, ValueError):
    """A request that cannot be answered as it stands. `param` names the field, where known."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class TooLong(InvalidInput):
    """The prompt does not fit the context."""

    def __init__(self, message: str, param: str | None = "messages") -> None:
        super().__init__(message, param)


class LoadError(VLMError):
    """The model cannot start: a bad setting or checkpoint, or too little memory."""


class EngineError(VLMError):
    """A valid request failed: the device ran out of memory, or the worker is gone."""
