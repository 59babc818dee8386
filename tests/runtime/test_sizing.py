"""The division of a card's memory, for published configs on cards that people have."""

import functools
from pathlib import Path

import pytest

from vlm import LoadError
from vlm.checkpoint import Checkpoint
from vlm.config import EngineConfig
from vlm.models.loading.loader import outline
from vlm.runtime.sizing import needs_of, plan_sizes, room_after, room_on_card

GIB = 2**30
SHARED = Path(__file__).parents[3] / "shared"
pytestmark = pytest.mark.usefixtures("shared")


@functools.cache
def described(name):
    checkpoint = Checkpoint(SHARED / "checkpoints" / name)
    checkpoint.image_config = {"image_mean": [0] * 3, "image_std": [1] * 3}
    model, parameters = outline(checkpoint, None)
    return needs_of(model, 2, 2), 2 * parameters


def plan(name, gibibytes, **settings):
    needs, weights = described(name)
    config = EngineConfig(**settings)
    room = room_after(weights, room_on_card(int(gibibytes * GIB), config.max_memory))
    return plan_sizes(needs, room, config)


@pytest.mark.parametrize(
    ("name", "card", "context"),
    [
        ("Qwen3-VL-4B-Instruct", 12, 6000),
        ("Qwen3-VL-8B-Instruct", 22, 16000),
        ("GLM-4.1V-9B-Thinking", 24, 24000),
        ("Qwen2.5-VL-3B-Instruct", 10, 16000),
    ],
)
def test_ordinary_cards_get_a_useful_context(name, card, context):
    sizes = plan(name, card)
    assert sizes.max_model_len >= context
    assert 4096 <= sizes.slice_tokens <= sizes.max_model_len
    assert sizes.budgets.max_running >= 32
    assert plan(name, 141, max_memory=int(0.95 * card * GIB)).max_model_len == sizes.max_model_len


def test_a_large_card_gets_everything():
    sizes = plan("Qwen2.5-VL-7B-Instruct", 80)
    assert (sizes.max_model_len, sizes.slice_tokens, sizes.budgets.max_running) == (
        128000,
        16384,
        256,
    )
    assert not sizes.lean


@pytest.mark.parametrize("card", [10.8, 11, 11.5, 12, 14, 16, 20, 24, 48])
def test_the_parts_fit_together_and_a_picture_fits_the_context(card):
    needs, weights = described("Qwen3-VL-4B-Instruct")
    sizes = plan("Qwen3-VL-4B-Instruct", card)
    budgets = sizes.budgets
    taken = (
        budgets.pages * budgets.page_size * needs.kv
        + budgets.feature_tokens * needs.features
        + sizes.slice_tokens * needs.encoder_work
    )
    room = room_on_card(int(card * GIB), None).size - weights
    assert room - (2.7 if sizes.photos else 2) * GIB < taken < room
    assert sizes.slice_tokens < sizes.max_model_len + budgets.page_size


def test_pictures_give_way_to_a_context_that_is_asked_for():
    longer = plan("Qwen3-VL-4B-Instruct", 12).max_model_len + 1500
    sizes = plan("Qwen3-VL-4B-Instruct", 12, max_model_len=longer)
    assert sizes.max_model_len == longer
    assert 1024 <= sizes.slice_tokens < 4096
    with pytest.raises(LoadError, match=r"room for \d+ tokens .* 12 GiB card, and 30000 are"):
        plan("Qwen3-VL-4B-Instruct", 12, max_model_len=30000)


def test_windows_keep_a_long_context_in_under_30_percent_of_full_layers_memory():
    needs, _ = described("gemma-3-27b-it")
    budgets = plan("gemma-3-27b-it", 61, max_model_len=32768).budgets
    pages = budgets.pages * needs.kv + budgets.window_pages * needs.window_kv
    assert needs.kv + needs.window_kv == 62 * 2 * 16 * 128 * 2
    assert pages <= 0.3 * budgets.pages * (needs.kv + needs.window_kv)


@pytest.mark.parametrize("card", [24, 141])
def test_short_windows_leave_most_memory_to_full_pages(card):
    budgets = plan("gpt-oss-20b", card).budgets  # as many layers slide as do not
    assert budgets.max_running * (128 // 16 + 1) < budgets.window_pages < budgets.pages / 4


def test_no_room_is_kept_for_a_picture_larger_than_the_encoder_can_use():
    assert plan("gemma-3-4b-it", 12).max_model_len > 20000


def test_slots_of_state_are_sized_with_the_pages():
    needs, weights = described("Qwen3.5-27B")
    budgets = plan("Qwen3.5-27B", 80).budgets
    assert 150e6 < needs.state < 160e6  # 48 layers' matrices, and their convolutions' inputs
    assert 32 <= budgets.max_running <= 2 * budgets.state_slots / 3
    taken = budgets.pages * budgets.page_size * needs.kv + budgets.state_slots * needs.state
    room = room_on_card(80 * GIB, None).size - weights
    assert room - 6 * GIB < taken < room


def test_weights_that_do_not_fit():
    with pytest.raises(LoadError, match=r"the weights need 17\.5 GB, .* on the 16 GiB card"):
        plan("Qwen3-VL-8B-Instruct", 16)
