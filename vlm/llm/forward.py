"""Runs the decoder as serving needs it. The results are those of `Decoder.__call__`.

Three things are added around the layers:

- Row selection. A prefill needs only its last row's state, so the other rows stop once the last
  layer has cached their keys and values.
- CUDA graphs for prefill, captured as the pieces between the mixers' kernels.
- Auxiliary hidden states: the inputs of some layers, which a draft head reads.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from vlm.llm.batch import Caches, ForwardBatch
from vlm.llm.decoder import Decoder

# Prefill sizes captured as CUDA graphs. Above 2,048 tokens, launch overhead no longer matters.
_REPLAYED_ROWS = (
    *(16, 32, 48, 64, 96, 128, 192),
    *range(256, 1024, 32),
    *range(1024, 1280, 64),
    *range(1280, 2049, 128),
)


@dataclass(frozen=True)
class HiddenStates:
    """A forward pass's result. It may last only until the next CUDA graph runs."""

    final: Tensor  # [wanted rows, width]
    auxiliary: list[Tensor]  # each [all rows, width]


class ForwardPass:
    """The decoder, bound to one set of caches."""

    def __init__(
        self, decoder: Decoder, caches: Caches, adapted: bool, auxiliary: Sequence[int] = ()
    ) -> None:
        """`auxiliary` lists layers whose inputs to return. Past the last are the final states."""
        self._decoder, self._caches, self._adapted = decoder, caches, adapted
        self._auxiliary = [index for index in auxiliary if index < len(decoder.layers)]
        self._all_final = len(decoder.layers) in auxiliary
        self._groups = list(dict.fromkeys(decoder.cached_layers.values()))
        # Groups that share experts would each capture at their own time, and pad to their own size.
        mesh = decoder.backend.mesh
        sizes = _REPLAYED_ROWS if mesh.capturable and not mesh.layout.lockstep else ()
        self._prefill = decoder.backend.replayed(self._flat_body, sizes)

    def __call__(self, batch: ForwardBatch) -> HiddenStates:
        """Compute the final states of `batch.wanted`, or of all rows in a decode step.

        A stage that is not a pipeline's last returns all rows, as it must relay them.
        """
        decoder, wanted = self._decoder, batch.wanted
        if wanted is None and not self._auxiliary:
            final = decoder(batch)
            return HiddenStates(final, [final] * self._all_final)

        x, layer_inputs = decoder.enter(batch)
        batch = replace(batch, layer_inputs=layer_inputs)
        if wanted is None:
            x, residual, *auxiliary = self._body(x, batch)
        else:
            kernels = [batch.kernels[group] for group in self._groups]
            x, residual, *auxiliary = self._prefill(_flatten(x, batch), kernels)
            if not decoder.is_last:
                wanted = None
            elif not self._all_final:
                x, residual, batch, wanted = x[wanted], residual[wanted], _select(batch), None
        final = decoder.leave(*decoder.layers[-1].feed_forward(x, residual, batch), batch)
        auxiliary += [final] * self._all_final
        return HiddenStates(final if wanted is None else final[wanted], auxiliary)

    def _body(self, x: Tensor, batch: ForwardBatch) -> list[Tensor]:
        """Run as far as the last layer's mixer. Returns x, the residual and auxiliary states."""
        batch, layers = self._decoder.with_angles(batch), self._decoder.layers
        residual: Tensor | None = None
        inputs = {}
        for layer in layers:
            if layer.index in self._auxiliary:
                inputs[layer.index] = layer.stream(x, residual)
            if layer is not layers[-1]:
                x, residual = layer(x, residual, batch)
        return [*layers[-1].mix(x, residual, batch), *(inputs[i] for i in self._auxiliary)]

    def _flat_body(
        self, tensors: Sequence[Tensor], kernels: Sequence[Callable[..., Tensor]]
    ) -> list[Tensor]:
        """`_body` as a graph calls it: with its own buffers for what `_flatten` listed."""
        x, token_ids, positions, slots, window_slots, *optional = tensors
        batch = ForwardBatch(
            token_ids=token_ids,
            positions=positions.T,
            slots=slots,
            window_slots=window_slots,
            caches=self._caches,
            kernels=dict(zip(self._groups, kernels, strict=True)),
            adapters=optional.pop(0) if self._adapted else None,
            layer_inputs=optional.pop(0) if optional else None,
        )
        return self._body(x, batch)


def _flatten(x: Tensor, batch: ForwardBatch) -> list[Tensor]:
    """List the tensors that the layers read, each with its rows first."""
    optional = [each for each in (batch.adapters, batch.layer_inputs) if each is not None]
    return [x, batch.token_ids, batch.positions.T, batch.slots, batch.window_slots, *optional]


def _select(batch: ForwardBatch) -> ForwardBatch:
    """Keep only the wanted rows of what a feed-forward reads."""
    adapters, inputs = batch.adapters, batch.layer_inputs
    return replace(
        batch,
        adapters=None if adapters is None else adapters[batch.wanted],
        layer_inputs=None if inputs is None else inputs[batch.wanted],
    )
