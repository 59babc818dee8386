"""The multimodal families against transformers, stage by stage, on tiny checkpoints."""

import json
import math
import re

import numpy as np
import pytest
import torch
from einops import rearrange
from PIL import Image

from tests.processors.media.drawn import saved
from tests.support.checkpoints import write_json
from tests.support.families import WRITERS, recorded, sound
from tests.support.parity import (
    RATE,
    check,
    decoded,
    expected,
    film,
    kimi_inputs,
    mixed,
    their_inputs,
)
from tests.support.pictures import page, scene, user
from tests.support.ranks import start
from tests.support.rig import Rig
from tests.support.tiny import COLOURS
from vlm import InvalidInput, load_image

SEEING = [name for name in WRITERS if name != "qwen2_audio"]
# Their towers take a picture at its own size, and transformers is given its grid.
GRIDDED = [name for name in SEEING if name.startswith(("qwen", "glm", "kimi_vl"))]


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4_12b", "kimi_vl"])
def test_the_public_interface(families, name):
    """Recurrent state, windows with two-way spans and sound, and a tokenizer of another kind."""
    family, messages = families(name), mixed(name)
    job, _, tokens, logits = expected(family, messages)
    with start(family.folder) as model:
        reply = model.chat(messages, temperature=0, max_tokens=4, ignore_eos=True, logprobs=True)
    assert reply.token_ids == tokens
    scores = logits.log_softmax(-1).amax(-1).tolist()
    assert [each.logprob for each in reply.logprobs] == pytest.approx(scores, abs=1e-3)
    assert [each.tokens for each in reply.media] == [item.tokens for item in job.prompt.items]


@pytest.mark.parametrize("name", WRITERS)
def test_logits_in_one_step_in_small_chunks_and_from_the_caches(families, name):
    """Chunks of 23 rows cut through spans, and so through Qwen3-VL's deepstack features."""
    family, messages = families(name), mixed(name)
    check(family, [user("What is a fox?")], max_tokens=2)
    job, _, tokens, logits = expected(family, messages)
    chunked = Rig(family.folder, step_tokens=23, overlap=True, kv_tokens=2048)
    for ours in (*family.rig.run(job), *chunked.run(job)):
        assert (ours.logits - logits).abs().max() < 1e-3 and ours.tokens == tokens
    chunked.plans.clear()
    other = chunked.prepare([{"role": "system", "content": "Other."}, *messages[1:]], max_tokens=1)
    assert torch.allclose(chunked.run(other)[0].logits, family.rig.run(other)[0].logits, atol=1e-3)
    assert not any(plan.encode for plan in chunked.plans)


@pytest.mark.parametrize("name", GRIDDED)
def test_the_tower(families, name):
    """One grid is finer than the position table, and one coarser."""
    family = families(name)
    job, inputs, _, _ = expected(family, [user(page(500, 210), scene(61, 120))])
    with torch.inference_mode():
        made = family.oracle.get_image_features(inputs["pixel_values"], inputs["image_grid_thw"])
        ours = family.rig.features(job.prompt.items)
    deep = [
        torch.cat([*x]) if isinstance(x, tuple) else x for x in made.get("deepstack_features", ())
    ]
    theirs = torch.cat([torch.cat([x.view(-1, x.shape[-1]) for x in made.pooler_output]), *deep], 1)
    assert (ours - theirs).abs().max() < 2e-4


@pytest.mark.parametrize("name", [name for name in GRIDDED if name != "kimi_vl"])
def test_the_weights_are_sharp_enough_to_show_swapped_axes(families, name):
    family = families(name)
    job, _, _, logits = expected(family, [user(scene(300, 170), "What is it?")])
    job.prompt.positions[:] = job.prompt.positions[[0, 2, 1]]
    assert (Rig(family.folder).run(job)[0].logits[0] - logits[0]).abs().max() > 0.01


@pytest.mark.parametrize("name", ["qwen2_vl", "qwen3_vl", "glm4v"])
@pytest.mark.parametrize("size", [(20, 9), (600, 20), (14, 300), (112, 112), (827, 1169)], ids=str)
def test_sizes_at_the_limits(families, name, size):
    check(families(name), [user(scene(*size))], max_tokens=1)


@pytest.mark.parametrize("name", ["qwen3_vl", "glm4v", "qwen3_5"])
@pytest.mark.parametrize(
    "options",
    [{"seconds": 9, "size": (320, 240), "fps": 2}, {"fps": 1}, {"seconds": 1, "size": (48, 36)}],
    ids=["the limit is for all frames together", "an odd number of frames", "enlarged"],
)
def test_video(families, name, options):
    check(families(name), [user(film(**options), "What happens?")])


@pytest.mark.parametrize("name", [x for x in SEEING if not re.search("moe|_\\d+b", x)])
def test_a_long_video_fits_a_small_context(families, name):
    job = Rig(families(name).folder, length=400, kv_tokens=512).prepare(
        [user(film(20), "What happens?")]
    )
    assert len(job.prompt) < 400
    assert job.media[0].frame_times[-1] >= 10


def kimi_picture(image, limit=320):
    patches = (image.width // 14) * (image.height // 14)
    if patches > limit:
        scale = math.sqrt(limit / patches)
        image = image.resize([int(side * scale) for side in image.size], Image.Resampling.BICUBIC)
    padded = np.asarray(image.crop((0, 0, *(side + -side % 28 for side in image.size))))
    values = (padded / 255 - COLOURS["image_mean"]) / COLOURS["image_std"]
    return torch.tensor(rearrange(values, "(h y) (w x) c -> (h w) c y x", y=14, x=14))


@pytest.mark.parametrize("size", [(5, 3), (100, 61), (280, 224), (827, 1169)], ids=str)
@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
def test_kimi_shrinks_a_large_picture_and_pads_each_with_black(families, size, kind):
    family, image = families("kimi_vl"), page(*size)
    url = saved(image, kind)
    ours = kimi_inputs(family, check(family, [user(url)]))["pixel_values"]
    assert (ours - kimi_picture(load_image(url))).abs().mean() * 255 * max(
        COLOURS["image_std"]
    ) < 0.5


def test_kimi_takes_a_video_as_its_frames(families):
    rig, clip = families("kimi_vl").rig, film(size=(168, 112))
    watched = rig.prepare([user(clip, "What happens?")])
    frames = decoded(clip["video_url"]["url"])[
        [round(t * RATE) for t in watched.media[0].frame_times]
    ]
    shown = rig.prepare([user(*frames, "What happens?")])
    assert len(frames) == 4
    assert watched.prompt.token_ids.tolist() == shown.prompt.token_ids.tolist()
    one, other = rig.run(watched, shown)
    assert (one.logits - other.logits).abs().max() < 1e-3


@pytest.mark.parametrize("name", ["qwen3_vl", "glm4v", "kimi_vl"])
def test_the_caller_bounds_the_size(families, name):
    def area(picture, **options):
        job = families(name).rig.prepare([user(picture)], **options)
        return math.prod(job.media[0].seen_size)

    assert 10_000 < area(scene(900, 600), max_pixels=20_000) <= 20_000
    assert 200_000 < area(scene(900, 600), max_pixels=300_000) <= 300_000
    assert 150_000 <= area(scene(90, 60), min_pixels=150_000) < 200_000


def test_kimi_keeps_a_strip_within_its_positions(families):
    (item,) = families("kimi_vl").rig.prepare([user(scene(4000, 10))]).prompt.items
    assert item.grid == (1, 2, 286)
    (item,) = families("kimi_vl").rig.prepare([user(scene(30_000, 3))]).prompt.items
    assert item.grid[2] < 512
    low = families("kimi_vl").rig.prepare([user(scene(30_000, 3))], max_pixels=100 * 28 * 28)
    assert low.prompt.items[0].grid == (1, 2, 200)


@pytest.mark.parametrize("name", GRIDDED)
@pytest.mark.parametrize("most", [1, 5])
def test_filling_the_last_slice_adds_no_frame(families, name, most):
    job = families(name).rig.prepare([user(film(6))], max_frames=most)
    assert len(job.media[0].frame_times) == most


@pytest.mark.parametrize("seconds", [0.09, 1.0, 1.01, 1.03, 30])
def test_log_mel_and_the_masked_padding(families, seconds):
    family, messages = families("qwen2_audio"), [user(sound(seconds), "What is it?")]
    job = check(family, messages)
    theirs = their_inputs(family, messages, job)["input_features"][0].T
    assert (
        family.rig.model.encoders["audio"].tower.mel(job.prompt.items[0].data) - theirs
    ).abs().max() < 1e-3


def test_a_long_recording_is_heard_whole_in_pieces(families):
    family, long = families("qwen2_audio"), sound(64)
    job, wave = family.rig.prepare([user(long)]), decoded(long["audio_url"]["url"])
    assert [item.tokens for item in job.prompt.items] == [750, 750, 100]
    assert job.media[0].tokens == 1600
    parts = [recorded(piece) for piece in np.split(wave, [480_000, 960_000])]
    _, inputs, _, logits = expected(family, [user(*parts)], max_tokens=8)
    assert job.prompt.token_ids.tolist() == inputs["input_ids"][0].tolist()
    assert (family.rig.run(job)[0].logits - logits).abs().max() < 1e-3


def test_the_last_few_samples_of_a_recording_still_make_a_token(families):
    rig = families("qwen2_audio").rig
    job = rig.prepare([user(sound(30.001))])
    assert [item.tokens for item in job.prompt.items] == [750, 1]
    assert rig.run(job)[0].logits.isfinite().all()


def test_qwen2_audio_refuses_a_picture(families):
    with pytest.raises(InvalidInput, match="takes no pictures"):
        families("qwen2_audio").rig.prepare([user(scene(60, 60))])


@pytest.mark.parametrize(
    "name", [x for x in WRITERS if not re.search("kimi|_6b|_31b|_next|_onevision|ministral", x)]
)
def test_the_layout_that_transformers_saves(tmp_path, families, name):
    """Its configs are nested, and Qwen3-VL's experts are transposed."""
    family = families(name)
    family.oracle.save_pretrained(tmp_path)
    family.processor.save_pretrained(tmp_path)
    rig, messages = Rig(tmp_path, kv_tokens=2048), mixed(name)
    (ours,) = rig.run(rig.prepare(messages, max_tokens=1))
    (published,) = family.rig.run(family.rig.prepare(messages, max_tokens=1))
    assert torch.allclose(ours.logits, published.logits, atol=1e-4)


def test_a_flat_glm_config_means_what_a_nested_one_does(tmp_path, families):
    folder = WRITERS["glm4v"](tmp_path)
    config = json.loads((folder / "config.json").read_text())
    write_json(folder / "config.json", config.pop("text_config") | config)
    check(families("glm4v"), mixed("glm4v"), Rig(folder))
