"""DeepSeek-OCR takes a page as tiles, and then once more whole, padded to a square.

So does Unlimited-OCR, with more tiles, and with none where a prompt has several pages.
"""

from collections.abc import Mapping

import numpy as np
from PIL import Image

from vlm.checkpoint import Checkpoint
from vlm.errors import InvalidInput, LoadError
from vlm.inputs import MediaItem, Modality, SeenMedia
from vlm.processors.base import LazyItem, Processor, Run, Size, View, decoded_for, digest_of
from vlm.processors.media.pictures import Picture
from vlm.processors.media.resize import resized
from vlm.processors.options import MediaOptions

PAGE, TOKEN = 1024, 64  # the sides, in pixels, of the whole page's view and of one token
_FILL, _PATCH, _GREY = "<image>", 16, 127
_ARCHITECTURES = ("DeepseekOCRForCausalLM", "DeepseekOCR2ForCausalLM")

# The models have no roles and no template: they were trained on a picture and then a task.
_TEMPLATE = """\
{{- bos_token }}
{%- for turn in messages %}
{%- set parts = [{"text": turn.content}] if turn.content is string else turn.content %}
{%- set text = parts | map(attribute="text", default="") | join %}
{%- for part in parts if part.type == "image" %}
{{- "<image>" if loop.last and text.startswith("\\n") else "<image>GAP" }}
{%- endfor %}
{{- text }}{{ eos_token if turn.role == "assistant" }}
{%- endfor %}"""


def ocr_template(checkpoint: Checkpoint) -> str:
    """Return a fine-tune's or the caller's template if there is one, and otherwise ours."""
    gap = "" if is_unlimited(checkpoint) else "\\n"
    return checkpoint.chat_template_or(_TEMPLATE.replace("GAP", gap))


def is_unlimited(checkpoint: Checkpoint) -> bool:
    """Whether it is Unlimited-OCR."""
    return checkpoint.config.get("model_type") == "unlimited-ocr"


def is_second(checkpoint: Checkpoint) -> bool:
    """Whether it is DeepSeek-OCR-2. Both share their `model_type` with DeepSeek-VL2."""
    if is_unlimited(checkpoint):
        return False
    name = (checkpoint.config.get("architectures") or [None])[0]
    if name not in _ARCHITECTURES:
        raise LoadError(f"the architecture {name} is not one of {', '.join(_ARCHITECTURES)}")
    return bool(name == _ARCHITECTURES[1])


class DeepseekOcrProcessor(Processor):
    """Makes one item of a picture's tiles, a row of them in each slice, and one of the whole."""

    placeholders: Mapping[Modality, str] = {"image": _FILL}

    def __init__(self, checkpoint: Checkpoint) -> None:
        second = is_second(checkpoint)
        self._tile, self._most, self._newline = (768, 6, 0) if second else (640, 9, 1)
        if is_unlimited(checkpoint):
            self._most, self.tiles_only_alone = 32, True

    def picture(self, picture: Picture, options: MediaOptions) -> View:
        columns, rows = self._grid(picture.size, options)
        tile = self._tile
        canvas, runs = (columns * tile, rows * tile), []
        if rows:
            item = self._item(picture, tile, columns, rows, 0)
            runs.append(
                Run(LazyItem(item, lambda: _tiles(picture, canvas, tile)), _FILL, item.tokens)
            )
        item = self._item(picture, PAGE, 1, 1, 1)
        runs.append(Run(LazyItem(item, lambda: _whole(picture)), _FILL, item.tokens))
        tokens = sum(run.length for run in runs)
        return View(
            runs, SeenMedia("image", tokens, picture.size, canvas if rows else (PAGE, PAGE))
        )

    def _item(self, picture: Picture, side: int, columns: int, rows: int, more: int) -> MediaItem:
        tokens = rows * side // TOKEN * (columns * side // TOKEN + self._newline) + more
        grid = rows, side // _PATCH, columns * side // _PATCH
        return MediaItem(
            "image", digest_of(picture.digest, grid), (columns * side, side), grid, tokens
        )

    def _grid(self, size: Size, options: MediaOptions) -> tuple[int, int]:
        """Choose the columns and rows of tiles that are closest to the picture's shape, or none."""
        area, least, most = self._tile**2, options.get("min_pixels") or 0, options.get("max_pixels")
        if most and most < PAGE**2:
            raise InvalidInput(f"max_pixels is {most}, but this model's one view has {PAGE**2}")
        limit = min(self._most, most // area if most else self._most)
        fewest = max(2, -(-least // area)) if least > PAGE**2 else 2
        small = options.get("detail") == "low" or max(size) <= self._tile or limit < 2
        if small and least <= PAGE**2:
            return 0, 0
        counts = range(fewest, limit + 1)
        if not (grids := [(x, n // x) for n in counts for x in range(1, n + 1) if n % x == 0]):
            raise InvalidInput(f"min_pixels is {least}, but its tiles hold at most {limit * area}")
        errors = {grid: abs(size[0] / size[1] - grid[0] / grid[1]) for grid in grids}
        first, *finer = (grid for grid in grids if errors[grid] == min(errors.values()))
        # Of equal shapes it takes a finer one only if the picture has half of its pixels.
        return [first, *(x for x in finer if 2 * size[0] * size[1] > area * x[0] * x[1])][-1]


def _tiles(picture: Picture, canvas: Size, tile: int) -> np.ndarray:
    image = decoded_for(picture, canvas)
    return resized(image, [canvas], Image.Resampling.BICUBIC).reshape(-1, tile, canvas[0], 3)


def _whole(picture: Picture) -> np.ndarray:
    width, height = (max(1, round(side * PAGE / max(picture.size))) for side in picture.size)
    left, top = (PAGE - width) // 2, (PAGE - height) // 2
    frames = np.full((1, PAGE, PAGE, 3), _GREY, np.uint8)
    fitted = resized(
        decoded_for(picture, (width, height)), [(width, height)], Image.Resampling.BICUBIC
    )
    frames[0, top : top + height, left : left + width] = fitted
    return frames
