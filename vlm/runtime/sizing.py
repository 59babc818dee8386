"""Divides a device's memory among the encoder, the request slots and the cache groups.

`plan_sizes` is arithmetic on plain numbers, so that `vlm doctor` can predict from a config what the
engine will choose. The other functions get those numbers from a model and a device.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

from vlm.backends import Backend
from vlm.backends.reference.backend import CUDA_CONTEXT
from vlm.config import EngineConfig, Quantization, format_bytes
from vlm.errors import LoadError
from vlm.llm.batch import CacheGroup, KVGroup
from vlm.models.model import Model
from vlm.runtime.caches import unit_bytes
from vlm.scheduler.budgets import Budgets
from vlm.scheduler.cache.state import CHAT_SNAPSHOTS
from vlm.scheduler.drafting import Speculation
from vlm.step import HEAD_DRAFTS

# Tokens of one picture, tile or frame group, which the encoder must take in one pass.
_SMALL_SLICE = 1024  # the least that it shrinks to, to make room for `max_model_len`
_GOOD_SLICE = 4096  # enough to read a dense page
_LARGEST_SLICE = 16384  # Qwen's 12.8 megapixels, the most that any family asks for

_SMALLEST_POOL = 512  # tokens
_GOOD_CONTEXT = 24576  # tokens; memory goes to speed and larger pictures only beyond this
_TOKENS_PER_SLOT = 256  # of the pool; slots for shorter requests than this would stay empty
_FEWEST_SLOTS, _MOST_SLOTS, _CPU_SLOTS = 8, 256, 16
# Beyond a good context, the cache groups grow in the ratio in which typical requests use them.
_TOKENS_PER_WINDOW_TOKEN, _TOKENS_PER_STATE = 2, 1024
_TOKENS_PER_WINDOW = 2048  # of the pool, for each window that is cached beyond the running ones
_LONGEST_TWO_WAY = 2048  # tokens of a span that must fit in one step
_SMOOTH_TOKENS = 768  # in a step beside streams: the fewest that still keep a GPU's matmuls full
_AMPLE = 40 << 30  # bytes: a card with so much to spare is fast enough for steps twice as long
_CPU_POOL = 1 << 30  # bytes, unless --max-model-len needs more
_CPU_TOWER = 128  # tokens: a larger batch only falls out of the processor's caches
_BASE_SPACE = 300 << 20  # bytes: cuBLAS, decode graphs, and the allocator's gaps between weights
_SPEED_SPACE = 600 << 20  # bytes: FlashInfer's workspace, and the graphs of prefill and the encoder
_PHOTO_SPACE = 640 << 20  # bytes: a batch of photographs, while the largest is resized
_DRAFT_ROWS = {True: 64, False: 16}  # on a GPU or not: up to so many cost little more than one
_SAMPLER_BYTES = 16  # for each slot and word: logits, their float32 copies, and penalty counts
_SORT_BYTES = 32 * 48  # for each word: top-p sorts 32 rows at a time


@dataclass(frozen=True)
class Needs:
    """What a model needs beside its weights, on one rank. Sizes are in bytes for each token."""

    max_positions: int
    vocab_size: int
    kv: int  # the cache of all full-attention layers, a draft head's included
    decoder_work: int  # activations at the peak of a step
    hidden_states: int  # kept through a step for a draft head
    encoder_work: int  # activations at the encoder's peak; 0 where there is none
    features: int  # the encoder's output
    draft_head: bool
    good_slice: int = _GOOD_SLICE  # tokens; fewer for an encoder that cannot use so many
    window: int = 0  # tokens of the longest sliding window
    window_kv: int = 0  # the cache of all sliding-window layers
    state: int = 0  # bytes of all recurrent layers' state, for one sequence or snapshot
    two_way: bool = False  # whether media spans may have to be prefilled in one step
    short_context: int = 0  # see `Budgets`, for this and the next
    reply_window: int = 0


@dataclass(frozen=True)
class Room:
    """The memory that is left on a device once the weights are there."""

    size: int  # bytes
    is_gpu: bool
    where: str  # for messages, as in "on the CPU"


@dataclass(frozen=True)
class Sizes:
    """The sizes that the scheduler and the runner are built with."""

    budgets: Budgets
    max_model_len: int
    slice_tokens: int  # the most that the tower can take at once
    tower_tokens: int  # how many it is given at once, where slices are smaller
    decode_rows: int  # the most in one step, drafts included
    lean: bool  # memory is too short for FlashInfer's workspace and for graphs beyond decode's
    photos: bool = False  # there is room to decode photographs on the device


def plan_sizes(needs: Needs, room: Room, config: EngineConfig) -> Sizes:
    """Spend the room in order of need.

    First come a good picture and a good context, then the kernels that cost memory, and then larger
    pictures and a larger pool in equal parts. Request slots, window pages and state slots grow
    with the pool, which is the number of tokens that full attention has pages for.
    """
    tuning, gpu, left = config.tuning, room.is_gpu, max(room.size, 0)
    wanted = config.max_model_len or needs.max_positions
    if wanted > needs.max_positions:
        raise LoadError(f"max_model_len is {wanted}, but the model's is {needs.max_positions}")
    fixed_slots = config.max_running or (0 if gpu else _CPU_SLOTS)
    step_tokens = tuning.step_tokens or max(
        4096 if gpu and left > _AMPLE else 2048, 2 * fixed_slots
    )
    smooth_tokens = (tuning.smooth_tokens or _SMOOTH_TOKENS * gpu) * config.layout.solitary
    speculation = None
    if config.draft_model:
        speculation = Speculation(_DRAFT_ROWS[gpu], needs.draft_head, tuning.least_accepted)

    # The least that serves one sequence: a window and a step; a state and a few snapshots.
    longest_step = max(step_tokens, _LONGEST_TWO_WAY * needs.two_way)
    least_window = needs.window + longest_step + 3 * tuning.page_size
    least_states = (fixed_slots or 1) + CHAT_SNAPSHOTS + HEAD_DRAFTS * bool(speculation)
    first_context = config.max_model_len or (min(wanted, _GOOD_CONTEXT) if needs.kv else wanted)

    def window_for(pool: int) -> int:
        more = max(pool - first_context, 0)
        running = (fixed_slots or _MOST_SLOTS) * (needs.window + tuning.page_size)
        useful = running + more * needs.window // _TOKENS_PER_WINDOW  # less, if windows are short
        grown = least_window + min(more // _TOKENS_PER_WINDOW_TOKEN, useful)
        return min(pool, grown) if needs.window else 0

    def states_for(pool: int) -> int:
        more = max(pool - first_context, 0) // _TOKENS_PER_STATE
        return least_states + more if needs.state else 0

    def cache_for(pool: int) -> int:
        return pool * needs.kv + window_for(pool) * needs.window_kv + states_for(pool) * needs.state

    def slots_for(pool: int) -> int:
        return fixed_slots or min(max(pool // _TOKENS_PER_SLOT, _FEWEST_SLOTS), _MOST_SLOTS)

    def rows_for(pool: int) -> int:
        return max(slots_for(pool), speculation.rows if speculation else 0)

    def features_for(slice_tokens: int) -> int:
        if not needs.features:
            return 0
        cached = min(left // 32, 1 << 30 if gpu else 1 << 28) // needs.features
        return tuning.feature_tokens or max(slice_tokens, cached)

    def spare(slice_tokens: int, pool: int) -> int:
        """The bytes left over with these sizes. The encoder, decoder and sampler take turns."""
        work = max(
            slice_tokens * needs.encoder_work,
            step_tokens * needs.decoder_work,
            needs.vocab_size * _SORT_BYTES,
        )
        held = features_for(slice_tokens) * needs.features + step_tokens * needs.hidden_states
        sampler = rows_for(pool) * needs.vocab_size * _SAMPLER_BYTES
        return left - _BASE_SPACE * gpu - work - held - sampler - cache_for(pool)

    # Where memory is short, the picture shrinks with the context that must hold it.
    asked = config.max_model_len and config.max_model_len + tuning.page_size
    slice_tokens = _most(min(needs.good_slice, wanted), lambda n: spare(n, asked or n) >= 0)
    slice_tokens = max(slice_tokens, min(_SMALL_SLICE, needs.good_slice, wanted) if asked else 1)

    good = max(asked or 0, _GOOD_CONTEXT)
    lean = gpu and spare(slice_tokens, good) < _SPEED_SPACE
    kernels = _SPEED_SPACE if gpu and not lean else 0
    # With several ranks, its threads' allocations could deadlock NCCL.
    photos = (
        gpu and config.jpeg_decoder == "auto" and needs.features > 0 and config.layout.ranks == 1
    )
    photos = photos and spare(slice_tokens, good) > kernels + 4 * _PHOTO_SPACE
    kernels += _PHOTO_SPACE * photos
    if (extra := spare(slice_tokens, good) - kernels) > 0:
        largest = min(_LARGEST_SLICE, wanted)
        slice_tokens = _most(largest, lambda n: spare(n, good) >= kernels + extra // 2)

    useful = (fixed_slots or _MOST_SLOTS) * (wanted + 64)
    if not gpu:
        modest = _most(useful, lambda n: cache_for(n) <= cache_for(_SMALLEST_POOL) + _CPU_POOL)
        useful = min(useful, max(modest, (config.max_model_len or 0) + 64))
    pool = tuning.kv_tokens or _most(useful, lambda n: spare(slice_tokens, n) >= kernels)
    pool -= pool % tuning.page_size
    least = config.max_model_len or (0 if tuning.kv_tokens else min(wanted, _SMALLEST_POOL))
    if pool < least:
        raise LoadError(
            f"too little memory: beside the weights there is room for {pool} tokens of context "
            f"{room.where}, and {least} are needed; "
            "lower max_model_len or max_running, or free some memory"
        )

    # What more full pages would not be useful for goes to the other groups.
    unused = max(spare(slice_tokens, pool) - kernels, 0)
    if not gpu:
        unused = min(unused, max(_CPU_POOL - cache_for(pool), 0))
    running, window, states = slots_for(pool), 0, 0
    if needs.window:
        window = min(pool, window_for(pool) + unused // needs.window_kv)
        unused -= (window - window_for(pool)) * needs.window_kv
        window = tuning.window_tokens or window
    if needs.state:
        states = min(states_for(pool) + unused // needs.state, 4 * running + _DRAFT_ROWS[gpu])
        states = tuning.state_slots or states
        running = fixed_slots or min(running, max(2 * states // 3, 1))

    budgets = Budgets(
        max_running=running,
        pages=pool // tuning.page_size + 1,  # with the scratch page
        page_size=tuning.page_size,
        step_tokens=step_tokens,
        encode_tokens=2 * step_tokens,
        feature_tokens=features_for(slice_tokens),
        speculation=speculation,
        smooth_tokens=min(step_tokens, smooth_tokens),
        window=needs.window,
        window_pages=window and window // tuning.page_size + 1,
        state_slots=states and states + 1,
        short_context=needs.short_context,
        stages=config.pipeline_parallel,
        reply_window=needs.reply_window,
    )
    if needs.two_way:
        slice_tokens = min(slice_tokens, longest_step)
    slice_tokens = min(slice_tokens, budgets.feature_tokens)
    tower_tokens = slice_tokens if gpu else min(slice_tokens, _CPU_TOWER)
    rows = max(running, speculation.rows if speculation else 0)
    return Sizes(budgets, min(wanted, pool), slice_tokens, tower_tokens, rows, lean, photos)


def describe_groups(budgets: Budgets) -> list[str]:
    """Say how large the cache groups other than full pages are."""
    window, states = (budgets.window_pages - 1) * budgets.page_size, budgets.state_slots - 1
    return [
        *[f"{window} tokens for sliding windows of {budgets.window}"] * (window > 0),
        *[f"{states} recurrent states, for {budgets.max_running} requests and their snapshots"]
        * (states > 0),
    ]


def _most(limit: int, fits: Callable[[int], bool]) -> int:
    """The largest number from 1 to `limit` that fits, or 0. All below one that fits must fit."""
    return bisect_left(range(1, limit + 1), True, key=lambda n: not fits(n))


def needs_of(model: Model, value_bytes: int, cache_bytes: int) -> Needs:
    """Read a model's needs. It may be on the meta device, so the dtypes' sizes are given."""
    decoder, encoders, head = model.decoder.config, model.encoders.values(), model.draft_head
    cached = [*model.decoder.cached_layers.values(), *(head.cached_layers.values() if head else ())]
    paged = [group for group in cached if isinstance(group, KVGroup)]
    sliding = [group for group in paged if group.shape.window]

    def total(groups: Iterable[CacheGroup]) -> int:
        return sum(unit_bytes(group, value_bytes, cache_bytes) for group in groups)

    unfused = 2 if model.adapters else 1  # adapted layers keep more activations
    return Needs(
        max_positions=decoder.max_positions,
        vocab_size=decoder.vocab_size,
        kv=total(paged) - total(sliding),
        decoder_work=unfused * model.decoder.work_per_token * value_bytes,
        hidden_states=3 * len(head.auxiliary_layers) * decoder.width * value_bytes if head else 0,
        encoder_work=max((each.work_per_token for each in encoders), default=0) * value_bytes,
        features=max((each.feature_width for each in encoders), default=0) * value_bytes,
        draft_head=head is not None,
        good_slice=vision.document_tokens
        if (vision := model.encoders.get("image"))
        else _GOOD_SLICE,
        window=max((group.shape.window for group in sliding), default=0),
        window_kv=total(sliding),
        state=total(cached) - total(paged),
        two_way=any(group.two_way for group in paged),
        short_context=decoder.short_context,
        reply_window=min(filter(None, (group.shape.reply_window for group in paged)), default=0),
    )


def room_on(backend: Backend, max_memory: int | None) -> Room:
    """Measure what this process may still take."""
    free = backend.free_memory()
    if backend.is_gpu:
        free -= _headroom(backend.total_memory())
    free //= backend.mesh.neighbours
    left = free if max_memory is None else min(free, max_memory - backend.used_memory())
    return Room(left, backend.is_gpu, _where(backend.name, max_memory))


def room_on_card(total: int, max_memory: int | None) -> Room:
    """Predict `room_on` for an idle card of `total` bytes that is not in this machine."""
    size = min(total - _headroom(total), max_memory or total) - CUDA_CONTEXT
    return Room(size, True, _where(f"{total / 2**30:.3g} GiB card", max_memory))


def room_after(
    weights: int, room: Room, smaller: Callable[[], Mapping[Quantization, int]] = dict
) -> Room:
    """What is left beside so many bytes of weights. Raises LoadError if they do not fit.

    The error names those of the `smaller` choices that would, with a tenth of the room to spare.
    """
    if weights > room.size:
        fitting = [
            f"--quantization {name} ({format_bytes(size)}{', on Ada or later' * (name == 'fp8')})"
            for name, size in smaller().items()
            if size < 0.9 * room.size
        ]
        advice = f"; they would fit with {' or '.join(fitting)}" if fitting else ""
        raise LoadError(
            f"too little memory: the weights need {format_bytes(weights)}, and "
            f"{format_bytes(max(room.size, 0))} is available {room.where}{advice}"
        )
    return replace(room, size=room.size - weights)


def choose_sizes(backend: Backend, config: EngineConfig, model: Model) -> Sizes:
    """Plan for a model whose weights are loaded."""
    needs = needs_of(model, backend.dtype.itemsize, backend.cache_dtype.itemsize)
    return plan_sizes(needs, room_on(backend, config.max_memory), config)


def _headroom(total: int) -> int:
    """Bytes of a card that are left for fragmentation and the display."""
    return total // 20


def _where(device: str, max_memory: int | None) -> str:
    limit = f" within max_memory of {format_bytes(max_memory)}" if max_memory else ""
    return f"on the {device}{limit}"
