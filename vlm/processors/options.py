"""The controls over how media is shown to the model, and the places where clients put them."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypedDict

from msgspec import Meta

from vlm.errors import InvalidInput
from vlm.validate import validate

Detail = Literal["auto", "low", "high", "original"]
Pixels = Annotated[int, Meta(ge=1, le=2**28)]
Seconds = Annotated[float, Meta(ge=0, le=1e9)]


class MediaOptions(TypedDict, total=False):
    """For a whole request, or for one part, which then wins."""

    detail: Detail | None
    min_pixels: Pixels | None
    max_pixels: Pixels | None
    pages: str | int | list[int] | None
    fps: Annotated[float, Meta(ge=1e-6, le=1e6)] | None
    max_frames: Annotated[int, Meta(ge=1, le=2**31)] | None
    start: Seconds | None
    end: Seconds | None
    use_audio_in_video: bool | None


_SIZES = {"detail", "min_pixels", "max_pixels"}
APPLICABLE = {
    "image": _SIZES | {"pages"},
    "video": _SIZES | {"fps", "max_frames", "start", "end", "use_audio_in_video"},
    "audio": {"start", "end"},
}


def media_options(given: object, where: str) -> MediaOptions:
    """Also takes the spellings of vLLM and transformers."""
    if isinstance(given, Mapping):
        given = fields = dict(given)
        if isinstance(fps := fields.get("fps"), list) and len(fps) == 1:  # one for each video
            fields["fps"] = fps[0]
        for name in ("fps", "num_frames"):
            if fields.get(name) == -1:  # no limit
                del fields[name]
        if fields.get("do_sample_frames") is True:
            del fields["do_sample_frames"]
        if (frames := fields.pop("num_frames", None)) is not None:
            given = agreed([fields, {"max_frames": frames}])
    return validate(given, MediaOptions, where)


def request_media_options(options: Mapping[str, Any]) -> MediaOptions:
    """Gathers them from a request's top level, `mm_processor_kwargs` and `media_io_kwargs`."""
    by_modality = dict(options.get("media_io_kwargs", {}))
    video = media_options(by_modality.pop("video", {}), "media_io_kwargs.video")
    if any(by_modality.values()) or video.keys() & {"pages", *_SIZES}:
        raise InvalidInput(
            'media_io_kwargs takes only a choice of frames, as {"video": {"fps": 2}}',
            "media_io_kwargs",
        )
    plain = {name: value for name, value in options.items() if name in MediaOptions.__annotations__}
    nested = media_options(options.get("mm_processor_kwargs", {}), "mm_processor_kwargs")
    return validate(agreed([plain, nested, video]), MediaOptions)


def agreed(places: list[Mapping[str, Any]]) -> dict[str, Any]:
    """Merges fields of equal rank, none of which may quietly override another."""
    merged: dict[str, Any] = {}
    for name, value in (field for place in places for field in place.items()):
        if (
            value is not None
            and merged.setdefault(name, value) is not value
            and merged[name] != value
        ):
            raise InvalidInput(f"{name!s:.80} is given twice, with different values", str(name))
    return merged
