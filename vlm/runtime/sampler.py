"""Chooses tokens, without waiting for the device.

A row's token depends only on its own logits, settings, seed and position: never on its batch mates.
Rows that follow drafts are sampled like any other, and a draft is kept if it is the very token
that was sampled in its place. So drafts cannot change a reply, greedy or not.
"""

import hashlib
import math
import struct
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vlm.backends import Backend
from vlm.backends.types import Download, Draw
from vlm.runtime.batches import RING, buffer_index
from vlm.runtime.ngrams import Ngrams
from vlm.runtime.scoring import Scored
from vlm.step import Chunk, History, Logprobs, StepResult

_COLDEST = 1e-20  # a temperature whose inverse is still finite in float32

Row = tuple[Chunk, int]  # with the index of the token that it samples


@dataclass(frozen=True)
class Sampled:
    """A step's result, on its way to the host."""

    ids: list[int]  # by row
    alternatives: dict[int, int]  # by row, for those that asked for logprobs
    download: Download
    embedded: tuple[int, ...] = ()  # ids; their vectors are the download's last array
    drafts: Download | None = None  # the token that each row was computed from
    prompts: tuple[Scored, ...] = ()

    def wait(self) -> StepResult:
        """Wait for the download, and keep each sequence's tokens up to its first rejected draft."""
        arrays = list(self.download.wait())
        vectors = zip(self.embedded, arrays.pop(), strict=True) if self.embedded else ()
        tokens, best, *scores = (array.tolist() for array in arrays)
        result = StepResult({}, {}, {i: vector.tobytes() for i, vector in vectors}, set(), {})
        result.prompt_logprobs.update((each.id, each.wait()) for each in self.prompts)
        drafts, kept = self.drafts.wait()[0].tolist() if self.drafts else [], set()
        for row, (i, token) in enumerate(zip(self.ids, tokens, strict=True)):
            if i not in result.tokens or (row - 1 in kept and drafts[row] == tokens[row - 1]):
                result.tokens.setdefault(i, []).append(token)
                kept.add(row)
                if not math.isfinite(best[row]):
                    result.not_finite.add(i)
        for (row, count), chosen, top, ids in zip(self.alternatives.items(), *scores, strict=False):
            if row in kept:
                rivals = list(zip(ids[:count], top[:count], strict=True))
                result.logprobs.setdefault(self.ids[row], []).append(Logprobs(chosen, rivals))
        return result


@dataclass(frozen=True)
class _Before:
    """An entry for each draft before each row, which that row's penalties must count."""

    rows: Tensor
    checkers: Tensor  # the rows that sample in the drafts' places
    drafts: Tensor


@dataclass(frozen=True)
class _Masks:
    """The tokens that grammars allow."""

    places: dict[int, int]  # from a row of logits to its row of `bits`
    bits: np.ndarray


class Sampler:
    """Applies bias, penalties and grammar masks to logits, and then draws a token from each row."""

    def __init__(self, backend: Backend, slots: int, vocab_size: int) -> None:
        self._backend, self._indices = backend, backend.indices
        # The token buffer: the latest of each request slot, and of a spare one, by `buffer_index`.
        self.tokens = torch.zeros((slots + 1) * RING, dtype=torch.int64, device=backend.device)
        # For each request slot and token: 2 x its count in the reply, plus 1 if in the prompt.
        self._counts = torch.zeros(slots, vocab_size, dtype=torch.int32, device=backend.device)
        self._ngrams = Ngrams(backend, slots)
        # A first draw loads the kernel, which would otherwise stall a step.
        backend.sample(self._counts[:1].to(backend.dtype), [Draw()], self._counts, None)

    def __call__(
        self,
        logits: Tensor,
        chunks: list[Chunk],
        states: Tensor | None = None,
        drafts: Download | None = None,
    ) -> Sampled:
        """Sample a token for each chunk and draft.

        `logits`, and the `states` that they came from, have a row for each. If any chunk has
        drafts, `drafts` has every row's own token.
        """
        if not chunks:  # the step is still waited for, through an empty download
            return Sampled([], {}, self._backend.download([self.tokens[:0]] * 2))
        rows = [(c, c.end) for c in chunks]
        if drafts:
            rows = [(c, end) for c in chunks for end in range(c.start + 1, c.end + 1)]
        settings = [chunk.sampling for chunk, _ in rows if chunk.sampling]
        penalised = [i for i, each in enumerate(settings) if each.penalised]
        for chunk in chunks:
            if chunk.history:
                self._recount(chunk.request_slot, chunk.history)
                self._ngrams.restart(chunk.request_slot, chunk.history)
        counts, before = self._counts, None
        counts_rows = {i: rows[i][0].request_slot for i in penalised}
        if penalised:
            counted, slots = self._indices(list(counts_rows.items())).unbind(1)
            if before := drafts and self._drafts_before([rows[i] for i in penalised]):
                counts, counts_rows = counts[slots], {row: i for i, row in enumerate(penalised)}
                self._count(counts, before.rows * counts.shape[1] + before.drafts)
        allowed = self._ngrams.ban(logits, rows, self.tokens)
        tokens, best = self._choose(allowed, rows, counts, counts_rows, _masks(chunks, drafts))
        self.tokens.index_copy_(
            0, self._indices([buffer_index(c.request_slot, end) for c, end in rows]), tokens
        )
        if penalised:
            chosen, rejected = tokens[counted], None
            if before:
                wrong = (chosen[before.checkers] != before.drafts).long()
                rejected = torch.zeros_like(chosen).index_add_(0, before.rows, wrong) > 0
            self._count(self._counts, slots * logits.shape[1] + chosen, rejected)

        outputs = [tokens, best.float()]
        asked = {i: each.logprobs for i, each in enumerate(settings) if each.logprobs is not None}
        if asked:
            wanted = self._indices(list(asked))
            logprobs = logits[wanted].float().log_softmax(-1)
            outputs.append(logprobs.gather(1, tokens[wanted, None])[:, 0])
            outputs.extend(logprobs.topk(max(1, *asked.values())))
        ids, embedded = [chunk.id for chunk, _ in rows], []
        if states is not None and (embedded := [i for i, s in enumerate(settings) if s.embeds]):
            outputs.append(F.normalize(states[self._indices(embedded)].float(), dim=-1))
        download = self._backend.download(outputs)
        return Sampled(ids, asked, download, tuple(ids[i] for i in embedded), drafts)

    def _choose(
        self,
        logits: Tensor,
        rows: list[Row],
        counts: Tensor,
        counts_rows: dict[int, int],
        masks: _Masks | None,
    ) -> tuple[Tensor, Tensor]:
        """Return each row's token, and its best score."""
        upload, vocab_size = self._backend.upload, logits.shape[1]
        if biases := _biases(rows, vocab_size):
            logits = logits.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
            values = upload(np.array(list(biases.values()), np.float32))
            logits.view(-1).index_add_(0, self._indices(list(biases)), values)
        if not (
            counts_rows or masks or any(c.sampling and c.sampling.temperature for c, _ in rows)
        ):
            best, tokens = logits.max(-1)  # the best is NaN if any is
            return tokens, best
        packed, mask_rows = (upload(masks.bits), masks.places) if masks else (None, {})
        draws = [
            _draw(row, vocab_size, counts_rows.get(i, -1), mask_rows.get(i, -1))
            for i, row in enumerate(rows)
        ]
        return self._backend.sample(logits, draws, counts, packed)

    def _drafts_before(self, rows: list[Row]) -> _Before | None:
        pairs = [
            (row, row - end + index, buffer_index(chunk.request_slot, index))
            for row, (chunk, end) in enumerate(rows)
            for index in range(chunk.start + 1, end)
        ]
        if not pairs:
            return None
        later, checking, places = self._indices(pairs).unbind(1)
        return _Before(later, checking, self.tokens[places])

    def _recount(self, slot: int, history: History) -> None:
        tokens = self._backend.upload(history.token_ids)
        self._counts[slot].zero_().index_fill_(0, tokens[: history.prompt_length], 1)
        self._count(self._counts[slot], tokens[history.prompt_length :])

    def _count(self, counts: Tensor, places: Tensor, skipped: Tensor | None = None) -> None:
        twos = torch.full_like(places, 2, dtype=torch.int32)
        counts.view(-1).index_add_(0, places, twos if skipped is None else twos * ~skipped)


def _biases(rows: list[Row], width: int) -> dict[int, float]:
    """By place in the flattened logits: `logit_bias`, and no stop before `min_tokens`."""
    biases = {}
    for row, (chunk, index) in enumerate(rows):
        assert chunk.sampling is not None
        for token, bias in chunk.sampling.logit_bias:
            biases[row * width + token] = bias
        for token in chunk.sampling.stop_ids if index < chunk.min_stop_index else ():
            if token < width:
                biases[row * width + token] = -1e9  # finite, so that a forced token still wins
    return biases


def _masks(chunks: list[Chunk], drafts: Download | None) -> _Masks | None:
    """Drafts are made before the step's forward pass, so they are not long in coming."""
    batch, rows, row = [], list[int](), 0
    for chunk in chunks:
        end = row + 1 + (chunk.drafted if drafts else 0)
        if chunk.matcher:
            own = drafts.wait()[0][row + 1 : end].tolist() if drafts else []
            batch.append((chunk.matcher, own))
            rows += range(row, end)
        row = end
    if not batch:
        return None
    return _Masks({row: i for i, row in enumerate(rows)}, batch[0][0].batch_masks(batch))


def _draw(row: Row, vocab_size: int, counts_row: int, mask_row: int) -> Draw:
    """The row's settings, with a key that follows from its seed and its token's index alone."""
    chunk, index = row
    each = chunk.sampling
    assert each is not None
    temperature, key = 0.0, (0, 0)
    if each.temperature and each.top_k != 1:
        digest = hashlib.blake2b(f"{each.seed} {index}".encode(), digest_size=8).digest()
        temperature, key = max(each.temperature, _COLDEST), struct.unpack("<II", digest)
    filters = each.top_k * (each.top_k < vocab_size), each.top_p, each.min_p
    penalties = each.repetition_penalty, each.presence_penalty, each.frequency_penalty
    return Draw(temperature, *filters, *penalties, counts_row, mask_row, *key)
