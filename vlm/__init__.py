"""A fast, readable server for vision-language models.

The names below are the public interface. The modules under this package are not.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from vlm.errors import EngineError, InvalidInput, LoadError, VLMError
from vlm.version import VERSION

__version__ = VERSION

__all__ = [
    "VLM",
    "AsyncVLM",
    "Caption",
    "CaptionStage",
    "Delta",
    "Document",
    "EngineError",
    "InvalidInput",
    "LoadError",
    "RemoteVLM",
    "Reply",
    "VLMError",
    "load_image",
]

if TYPE_CHECKING:
    from vlm.batch.rows import Caption
    from vlm.batch.runners.stage import CaptionStage
    from vlm.convert.binder import Document
    from vlm.engine.reply.types import Delta, Reply
    from vlm.facade import VLM, AsyncVLM, RemoteVLM
    from vlm.processors.media.pictures import load_image
else:
    # Each is imported on first use. Every worker and command imports this package, and would
    # otherwise load the whole front before it could do anything else.
    _HOMES = {
        "AsyncVLM": "vlm.facade",
        "Caption": "vlm.batch.rows",
        "CaptionStage": "vlm.batch.runners.stage",
        "Delta": "vlm.engine.reply.types",
        "Document": "vlm.convert.binder",
        "RemoteVLM": "vlm.facade",
        "Reply": "vlm.engine.reply.types",
        "VLM": "vlm.facade",
        "load_image": "vlm.processors.media.pictures",
    }

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'vlm' has no attribute {name!r}")
        return globals().setdefault(name, getattr(import_module(_HOMES[name]), name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
