"""Chooses tokens, without waiting for the device.

A row's token depends only on its own logits, settings, seed and position: never on its batch mates.
"""

import hashlib
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vlm.backends import Backend
from vlm.backends.types import Download
from vlm.inputs import Sampling
from vlm.step import Chunk, History, Logprobs, StepResult

_SHORTLIST = 256  # a top_k up to this needs no full sort
_BLOCK = 32  # rows drawn at once, which bounds the memory of a sort


@dataclass(frozen=True)
class Sampled:
    """A step's result, on its way to the host."""

    ids: list[int]
    alternatives: dict[int, int]  # by row, for those that asked for logprobs
    download: Download
    embedded: tuple[int, ...] = ()  # ids; their vectors are the download's last array

    def wait(self) -> StepResult:
        arrays = list(self.download.wait())
        vectors = zip(self.embedded, arrays.pop(), strict=True) if self.embedded else ()
        tokens, *scores = (array.tolist() for array in arrays)
        logprobs = {
            self.ids[row]: [Logprobs(chosen, list(zip(ids[:count], top[:count], strict=True)))]
            for (row, count), chosen, top, ids in zip(
                self.alternatives.items(), *scores, strict=False
            )
        }
        chosen = {i: [t] for i, t in zip(self.ids, tokens, strict=True)}
        return StepResult(chosen, logprobs, {i: vector.tobytes() for i, vector in vectors})


class Sampler:
    def __init__(self, backend: Backend, seats: int, vocab_size: int) -> None:
        self._backend = backend
        self.last_tokens = torch.zeros(seats, dtype=torch.int64, device=backend.device)
        # Twice the times that a token was generated, plus one if the prompt has it.
        self._counts = torch.zeros(seats, vocab_size, dtype=torch.int32, device=backend.device)
        self._bits = backend.upload(1 << np.arange(8, dtype=np.uint8))

    def __call__(
        self, logits: Tensor, chunks: list[Chunk], states: Tensor | None = None
    ) -> Sampled:
        """`logits`, and the `states` that they came from, have a row for each chunk. All sample."""
        if not chunks:  # the step is still waited for, through an empty download
            return Sampled([], {}, self._backend.download([self.last_tokens[:0]]))
        settings = [chunk.sampling for chunk in chunks if chunk.sampling]
        seats = self._indices([chunk.seat for chunk in chunks])
        asked = {i: each.logprobs for i, each in enumerate(settings) if each.logprobs is not None}
        penalised = [i for i, each in enumerate(settings) if each.penalised]
        masks = {i: chunk.guide.mask() for i, chunk in enumerate(chunks) if chunk.guide}
        scores = logits
        if penalised or masks or any(each.logit_bias for each in settings):
            scores = logits.to(torch.float32, copy=True)
            self._bias(scores, settings)
        if penalised:
            for chunk in chunks:
                if chunk.history:
                    self._recount(chunk.seat, chunk.history)
            rows = self._indices(penalised)
            counted = seats[rows]
            scores[rows] = self._penalise(scores[rows], counted, [settings[i] for i in penalised])
        if masks:
            self._mask(scores, masks)

        tokens = scores.argmax(-1)
        for width, group in _groups(settings, logits.shape[1]):
            drawn, ends = self._indices(group), [chunks[i].end for i in group]
            tokens[drawn] = self._draw(scores[drawn], [settings[i] for i in group], ends, width)
        self.last_tokens.index_copy_(0, seats, tokens)
        if penalised:
            self._count(counted * logits.shape[1] + tokens[rows])

        outputs = [tokens]
        if asked:
            rows = self._indices(list(asked))
            logprobs = logits[rows].float().log_softmax(-1)
            outputs.append(logprobs.gather(1, tokens[rows, None])[:, 0])
            outputs.extend(logprobs.topk(max(1, *asked.values())))
        ids, embedded = [chunk.id for chunk in chunks], []
        if states is not None and (embedded := [i for i, s in enumerate(settings) if s.embeds]):
            outputs.append(F.normalize(states[self._indices(embedded)].float(), dim=-1))
        return Sampled(ids, asked, self._backend.download(outputs), tuple(ids[i] for i in embedded))

    def _mask(self, scores: Tensor, masks: dict[int, bytes]) -> None:
        packed = np.frombuffer(bytearray().join(masks.values()), np.uint8).reshape(len(masks), -1)
        barred = (self._backend.upload(packed)[..., None] & self._bits).flatten(1) == 0
        rows = self._indices(list(masks))
        scores[rows] = scores[rows].masked_fill_(barred[:, : scores.shape[1]], -torch.inf)

    def _bias(self, scores: Tensor, settings: list[Sampling]) -> None:
        width = scores.shape[1]
        cells = {i * width + t: bias for i, s in enumerate(settings) for t, bias in s.logit_bias}
        if cells:
            biases = self._backend.upload(np.array(list(cells.values()), np.float32))
            scores.view(-1).index_add_(0, self._indices(list(cells)), biases)

    def _recount(self, seat: int, history: History) -> None:
        tokens = self._backend.upload(history.token_ids)
        self._counts[seat].zero_().index_fill_(0, tokens[: history.prompt_length], 1)
        self._count(seat * self._counts.shape[1] + tokens[history.prompt_length :])

    def _count(self, cells: Tensor) -> None:
        self._counts.view(-1).index_add_(0, cells, torch.full_like(cells, 2, dtype=torch.int32))

    def _penalise(self, scores: Tensor, seats: Tensor, settings: list[Sampling]) -> Tensor:
        """Repetition counts the prompt too, as in transformers. OpenAI's two penalties do not."""
        repetition, presence, frequency = self._columns(
            [(s.repetition_penalty, s.presence_penalty, s.frequency_penalty) for s in settings]
        )
        counts = self._counts[seats]
        factor = torch.where(counts > 0, repetition, 1.0)
        scores = torch.where(scores > 0, scores / factor, scores * factor)
        if any(s.presence_penalty or s.frequency_penalty for s in settings):
            scores -= frequency * (counts >> 1) + presence * (counts > 1)
        return scores

    def _draw(
        self, scores: Tensor, settings: list[Sampling], ends: list[int], width: int
    ) -> Tensor:
        """Temperature, top-k, top-p and min-p in that order, among the `width` best if not 0."""
        temperature, top_k, top_p, min_p, chance = self._columns(
            [
                (s.temperature, s.top_k or scores.shape[1], s.top_p, s.min_p, _chance(s.seed, end))
                for s, end in zip(settings, ends, strict=True)
            ]
        )
        scores, ids = scores.float(), None
        if width:
            scores, ids = scores.topk(width)
            scores.masked_fill_(torch.arange(width, device=scores.device) >= top_k, -torch.inf)
        odds = (scores / temperature).softmax(-1)
        if width:
            odds.masked_fill_(odds.cumsum(-1, dtype=torch.float64) - odds >= top_p, 0)
        odds.masked_fill_(odds < min_p * odds.amax(-1, keepdim=True), 0)
        # In float64, or the long tail of small odds would vanish from the sum.
        totals = odds.cumsum(-1, dtype=torch.float64)
        chosen = torch.searchsorted(totals, chance * totals[:, -1:]).clamp_(max=odds.shape[1] - 1)
        return (chosen if ids is None else ids.gather(1, chosen))[:, 0]

    def _indices(self, values: list[int]) -> Tensor:
        return self._backend.upload(np.array(values, np.int64))

    def _columns(self, rows: list[tuple[float, ...]]) -> tuple[Tensor, ...]:
        return self._backend.upload(np.array(rows, np.float32))[..., None].unbind(1)


def _groups(settings: list[Sampling], vocab_size: int) -> list[tuple[int, list[int]]]:
    """The rows that are not greedy, by how many of their best tokens must be put in order."""
    by_width: dict[int, list[int]] = {}
    for row, each in enumerate(settings):
        if each.temperature:
            width = vocab_size if each.top_k or each.top_p < 1 else 0
            if 0 < each.top_k <= _SHORTLIST:
                width = min(_SHORTLIST, vocab_size)
            by_width.setdefault(width, []).append(row)
    return [
        (width, rows[first : first + _BLOCK])
        for width, rows in by_width.items()
        for first in range(0, len(rows), _BLOCK)
    ]


def _chance(seed: int, position: int) -> float:
    """Uniform in (0, 1], and exact in float32."""
    digest = hashlib.blake2b(f"{seed} {position}".encode(), digest_size=3).digest()
    return (int.from_bytes(digest) + 1) / 2**24
