"""The front's half of `vlm doctor`: checks of the host, and the questions for the examiner."""

import platform
import shutil
from collections.abc import Iterator
from contextlib import closing, suppress
from importlib import import_module
from importlib.util import find_spec
from typing import TypeVar

from msgspec import Struct

from vlm import host
from vlm.config import EngineConfig, format_bytes
from vlm.engine import hub
from vlm.errors import EngineError, LoadError
from vlm.findings import Cards, Check, Examine, Examined, Fit
from vlm.models.registry import better_model, default_model, family_of
from vlm.version import VERSION
from vlm.wire import Channel, Device, Failed, Load, cause_of_death, spawn

Answer = TypeVar("Answer")

_LEAST_SHARED_MEMORY = 1 << 30  # Docker's default is 64 MB
_CODECS = ("h264", "hevc", "vp9", "av1", "aac", "mp3", "opus", "flac")
_DECODERS = {"av": "av", "pillow_heif": "pillow-heif", "pypdfium2": "pypdfium2", "PIL": "pillow"}
_SPEED_UPS = {"cykooz_resizer": "cykooz.resizer", "simplejpeg": "simplejpeg"}


class Diagnosis(Struct):
    """All that the doctor found. The last of the `checks` is the model's."""

    model: str | None
    device: str | None
    supported: bool
    fit: Fit
    checks: list[Check]
    suggestion: str | None  # a better model than the default


def diagnose(
    config: EngineConfig, card: int | None = None, cards: Cards | None = None
) -> Diagnosis:
    """Examines this machine, and plans the model on its device or on a `card` of so many bytes.

    With `cards`, it proposes a layout for so many of those.
    """
    with closing(_Examiner()) as examiner:
        checks = list(_check_host(config))
        examined = examiner.ask(Examine(config, card, cards), Examined)
        checks += examined.checks
        if not (device := examined.device):
            return Diagnosis(config.model, None, False, Fit(), checks, None)
        memory = device.gpu_memory(config)
        model = config.model or default_model(memory)
        supported, fit, check = _check_model(examiner, model, config, device)
    suggestion = better_model(memory) if config.model is None or fit.why_not else None
    return Diagnosis(model, device.name, supported, fit, [*checks, check], suggestion)


class _Examiner:
    """The process that imports torch for the doctor."""

    def __init__(self) -> None:
        self._process, connection = spawn("vlm.runtime.examiner")
        self._channel: Channel[Examined | Fit | Failed] = Channel(
            connection, Examined | Fit | Failed
        )

    def ask(self, question: Struct, kind: type[Answer]) -> Answer:
        try:
            self._channel.send(question)
            answer = self._channel.receive()
        except (OSError, EOFError):
            cause = cause_of_death(self._process, "the process that imports torch")
            raise EngineError(f"{cause}; if its log names torch, install that again") from None
        if isinstance(answer, Failed):
            raise LoadError(answer.reason)
        assert isinstance(answer, kind)
        return answer

    def close(self) -> None:
        self._channel.close()
        self._process.kill()
        self._process.wait()


def _check_model(
    examiner: _Examiner, model: str, config: EngineConfig, device: Device
) -> tuple[bool, Fit, Check]:
    """Returns whether the model is supported, what would fit, and a check that says both."""
    remedy = "check its name and the network, or give a folder that holds its config.json"
    try:
        checkpoint = hub.find(model, config.revision, config.overrides)
        checkpoint.config  # noqa: B018 (reading it may fail)
        adapters = {name: str(hub.find_adapter(name, x)) for name, x in config.lora.items()}
        eagle = config.eagle and str(hub.find_head(config.eagle, weights=False))
        remedy = "choose a checkpoint of a family that `vlm models` lists"
        title = family_of(checkpoint).title
        remedy = "change the flags, or choose another checkpoint"
        fit = examiner.ask(Load(str(checkpoint.folder), [], eagle, adapters), Fit)
    except LoadError as error:
        return False, Fit(why_not=str(error)), Check("model", str(error), "problem", remedy)
    found = f"{model} is supported, as {title}"
    if not fit.why_not:
        return True, fit, Check("model", found)
    remedy = "choose a smaller or a 4-bit checkpoint"
    if device.is_gpu:
        remedy += ", or more cards; --cards N proposes a layout for them"
    cause, _, advice = fit.why_not.partition("; ")
    if config.max_model_len and not advice:
        remedy = f"lower --max-model-len, or {remedy}"
    return True, fit, Check("model", f"{found}, but {cause}", "problem", advice or remedy)


def _check_host(config: EngineConfig) -> Iterator[Check]:
    system = f"{platform.system()} {platform.machine()}"
    yield Check("vlm", f"{VERSION} on Python {platform.python_version()}, {system}")
    memory = f"{format_bytes(host.free_memory())} free of {format_bytes(host.total_memory())}"
    yield Check("host", f"{host.cores()} cores; {memory}")
    with suppress(OSError):  # only Linux has it
        yield _check_shared_memory(shutil.disk_usage("/dev/shm").total, config)
    yield _check_decoders()
    if missing := [package for module, package in _SPEED_UPS.items() if not find_spec(module)]:
        found = f"without {' and '.join(missing)}, Pillow does that work, more slowly"
        yield Check("speed-ups", found, "warning", f"pip install {' '.join(missing)}")
    else:
        yield Check("speed-ups", " and ".join(_SPEED_UPS.values()))


def _check_shared_memory(size: int, config: EngineConfig) -> Check:
    found = f"/dev/shm holds {format_bytes(size)}"
    if size >= _LEAST_SHARED_MEMORY:
        return Check("shared memory", found)
    found += ", which is enough for one GPU, but not for several ranks or Ray"
    remedy = "start the container with --shm-size 8g"
    if config.layout.ranks > 1:
        return Check("shared memory", found, "problem", remedy)
    return Check("shared memory", found, "warning", remedy)


def _check_decoders() -> Check:
    for module, package in _DECODERS.items():
        try:
            import_module(module)
        except (ImportError, OSError) as error:
            remedy = f"pip install --force-reinstall {package}"
            return Check("decoders", f"{package} does not load: {error}", "problem", remedy)
    av = import_module("av")
    if lacking := [name for name in _CODECS if not _decodes(name)]:
        found = f"PyAV {av.__version__} cannot decode {', '.join(lacking)}"
        remedy = "pip install --force-reinstall --only-binary av av, whose wheel has them"
        return Check("decoders", found, "warning", remedy)
    return Check("decoders", f"pictures, HEIC and PDF; PyAV {av.__version__}: {', '.join(_CODECS)}")


def _decodes(codec: str) -> bool:
    try:
        import_module("av").Codec(codec, "r")
    except ValueError:
        return False
    return True
