"""Runs the tower, and holds the features that the scheduler's encoder cache accounts for."""

from collections.abc import Iterable, Iterator

import torch
from msgspec.structs import replace
from torch import Tensor

from vlm.encoders.block import Tower
from vlm.inputs import MediaItem
from vlm.step import FeatureRows


class Features:
    def __init__(self, tower: Tower | None, batch_tokens: int) -> None:
        self._tower, self._batch_tokens = tower, batch_tokens
        self._held: dict[bytes, Tensor] = {}

    def __len__(self) -> int:
        return len(self._held)

    def rows(self, rows: FeatureRows) -> Tensor:
        return self._held[rows.digest][rows.first_row : rows.first_row + rows.length]

    def forget(self, digests: Iterable[bytes]) -> None:
        for digest in digests:
            self._held.pop(digest, None)

    def encode(self, items: list[MediaItem]) -> None:
        """Packs small items into one pass of the tower, and spreads long ones over several."""
        parts: dict[bytes, list[Tensor]] = {item.digest: [] for item in items}
        for batch in self._batches(items):
            assert self._tower is not None
            made = self._tower(batch).split([piece.tokens for piece in batch])
            for piece, features in zip(batch, made, strict=True):
                parts[piece.digest].append(features)
        for digest, pieces in parts.items():
            self._held[digest] = torch.cat(pieces)  # a copy, so that each is freed on its own

    def _batches(self, items: list[MediaItem]) -> Iterator[list[MediaItem]]:
        batch: list[MediaItem] = []
        for piece in (piece for item in items for piece in self._pieces(item)):
            if batch and sum(each.tokens for each in batch) + piece.tokens > self._batch_tokens:
                yield batch
                batch = []
            batch.append(piece)
        if batch:
            yield batch

    def _pieces(self, item: MediaItem) -> Iterator[MediaItem]:
        assert item.data is not None
        slices, rows, columns = item.grid
        tokens, frames = item.tokens // slices, len(item.data) // slices
        step = max(1, self._batch_tokens // tokens)
        for first in range(0, slices, step):
            count = min(step, slices - first)
            data = item.data[first * frames : (first + count) * frames]
            yield replace(item, grid=(count, rows, columns), tokens=count * tokens, data=data)
