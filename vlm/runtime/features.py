"""Runs the encoders, and holds the features that the scheduler's encoder cache accounts for."""

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
import torch
from torch import Tensor

from vlm.backends import Backend
from vlm.encoders.encoder import Encoder
from vlm.inputs import MediaItem
from vlm.models.model import Model
from vlm.runtime.failures import why_failed
from vlm.step import FeatureRows

Piece = tuple[int, MediaItem]  # some of an item's slices, after the index of the first


class Features:
    """The encoded media on this device, by digest. The scheduler decides what stays."""

    def __init__(self, backend: Backend, model: Model, batch_tokens: int) -> None:
        self._backend, self._batch_tokens = backend, batch_tokens
        self._encoders, self._tuned = model.encoders, model.tuned_encoders
        self._held: dict[bytes, Tensor] = {}
        self._failures: dict[bytes, str] = {}

    def __len__(self) -> int:
        return len(self._held)

    def rows(self, rows: FeatureRows) -> Tensor:
        """Return a run of one item's feature rows."""
        return self._held[rows.digest][rows.first_row : rows.first_row + rows.length]

    def forget(self, digests: Iterable[bytes]) -> None:
        """Free the features of these items."""
        for digest in digests:
            self._held.pop(digest, None)

    def encode(self, items: list[MediaItem]) -> None:
        """Encode the items and hold their features. Ranks split the work, then exchange it."""
        backend, shares = self._backend, self.share_out(items)
        own = self._encode_own([piece for _, piece in shares[backend.group.rank]])
        parts: dict[bytes, dict[int, Tensor]] = {item.digest: {} for item in items}
        for rank, share in enumerate(shares):
            made, sizes = own, [piece.tokens for _, piece in share]
            if backend.group.size > 1 and share:
                shape = sum(sizes), self._encoder(share[0][1]).feature_width
                joined = torch.empty(shape, dtype=backend.dtype, device=backend.device)
                if rank == backend.group.rank:
                    torch.cat(own, out=joined)
                made = list(backend.group.broadcast(joined, rank).split(sizes))
            for (first, piece), features in zip(share, made, strict=False):
                parts[piece.digest][first] = features
        for digest, pieces in parts.items():
            # A copy, so that each is freed on its own
            self._held[digest] = torch.cat([pieces[first] for first in sorted(pieces)])

    def failures(self, items: list[MediaItem]) -> dict[bytes, str]:
        """Say, once, which of these items `encode` could not make, and why."""
        failed = self._failures
        return {item.digest: failed.pop(item.digest) for item in items if item.digest in failed}

    def share_out(self, items: list[MediaItem]) -> list[list[Piece]]:
        """List each rank's pieces. A piece goes to the rank with the fewest tokens so far."""
        ranks = range(self._backend.group.size)
        shares, loads = [list[Piece]() for _ in ranks], [0 for _ in ranks]
        for item in sorted(items, key=lambda item: (item.adapter, item.modality)):
            for first, piece in self._pieces(item):
                rank = loads.index(min(loads))
                shares[rank].append((first, piece))
                loads[rank] += piece.tokens
        return shares

    def _encode_own(self, pieces: list[MediaItem]) -> list[Tensor]:
        """Compute each piece's features. Ranks then tell each other which items failed."""
        own = [rows for batch in self._batches(pieces) for rows in self._encode_batch(batch)]
        failed = {x.digest: self._failures[x.digest] for x in pieces if x.digest in self._failures}
        if (group := self._backend.group).size > 1 and not group.least(not failed):
            for theirs in group.exchange(msgspec.msgpack.encode(failed)):
                self._failures |= msgspec.msgpack.decode(theirs)
        return own

    def _encode_batch(self, batch: list[MediaItem]) -> list[Tensor]:
        """Other ranks are waiting to run the step, so with any, a piece that fails gets zeros."""
        backend, encoder = self._backend, self._encoder(batch[0])
        try:
            return list(encoder(batch).split([piece.tokens for piece in batch]))
        except Exception as error:
            if backend.mesh.layout.solitary:
                raise
            if len(batch) == 1:
                self._failures[batch[0].digest] = why_failed(error)
        if len(batch) > 1:
            return [rows for piece in batch for rows in self._encode_batch([piece])]
        shape = batch[0].tokens, encoder.feature_width
        return [torch.zeros(shape, dtype=backend.dtype, device=backend.device)]

    def _encoder(self, item: MediaItem) -> Encoder[Any]:
        return self._tuned.get(item.adapter, self._encoders)[item.modality]

    def _batches(self, pieces: list[MediaItem]) -> Iterator[list[MediaItem]]:
        """Pack small pieces for the same encoder into one pass."""
        batch: list[MediaItem] = []
        for piece in pieces:
            full = sum(each.tokens for each in batch) + piece.tokens > self._batch_tokens
            if batch and (full or self._encoder(piece) is not self._encoder(batch[0])):
                yield batch
                batch = []
            batch.append(piece)
        if batch:
            yield batch

    def _pieces(self, item: MediaItem) -> Iterator[Piece]:
        """Spread a long item over passes and ranks. A rank that gets none of it has no data."""
        slices, ranks = item.grid[0], self._backend.group.size
        step = max(1, min(self._batch_tokens // (item.tokens // slices), -(-slices // ranks)))
        for first in range(0, slices, step):
            yield first, item.cut(first, min(first + step, slices))
