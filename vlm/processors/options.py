"""The controls over how media is shown to the model."""

from typing import Annotated, Literal, TypedDict

from msgspec import Meta

Detail = Literal["auto", "low", "high"]
Pixels = Annotated[int, Meta(ge=1, le=2**31)]


class MediaOptions(TypedDict, total=False):
    """For a whole request, or for one part, which then wins."""

    detail: Detail | None
    min_pixels: Pixels | None
    max_pixels: Pixels | None
