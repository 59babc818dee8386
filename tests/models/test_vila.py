"""VILA 1.5 and NVILA, against an oracle of transformers' and torch's parts."""

import json
import shutil
from functools import cache
from itertools import product

import pytest
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from torch import nn
from transformers.models.got_ocr2.image_processing_got_ocr2 import get_optimal_tiled_canvas

from tests.support.assembled import check_pieces, filled, language_model, same_pixels
from tests.support.checkpoints import write_json, write_stand_in_tokenizer, write_tokenizer
from tests.support.parity import RATE, decoded, film
from tests.support.pictures import scene, user
from tests.support.published import rendered
from tests.support.remote_code import WRITERS, write_nvila
from tests.support.rig import Rig
from tests.support.tiny import COLOURS, TEXT
from vlm.checkpoint import Checkpoint
from vlm.engine import hub
from vlm.engine.frontend import Frontend
from vlm.errors import InvalidInput, LoadError
from vlm.models.loading.loader import audit

OPENING, CLOSING = "<|im_start|>user\n", "What?<|im_end|>\n<|im_start|>assistant\n"
SHAPES = [(31, 7), (76, 76), (300, 290), (700, 40), (120, 330)]


class Oracle:
    def __init__(self, folder):
        config, self.rig = Checkpoint(folder).config, Rig(folder)
        llm, tower, projector = (folder / x / "model.safetensors" for x in Checkpoint(folder).parts)
        self.tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder / "llm")
        self.llm = language_model(config["llm_cfg"]["model_type"], TEXT, llm)
        vision = transformers.SiglipVisionConfig(**config["vision_tower_cfg"])
        unused = ["head", "post_layernorm"]
        self.tower = filled(transformers.SiglipVisionModel(vision), tower, "vision_model.", unused)
        self.merge = 3 if "3x3" in config["mm_projector_cfg"]["mm_projector_type"] else 2
        inputs = 144 * self.merge**2 * (3 if config.get("dynamic_s2") else 1)
        first = [nn.LayerNorm(inputs), nn.Linear(inputs, 432), nn.GELU()] * (self.merge == 3)
        inputs = 432 if first else inputs
        last = [nn.LayerNorm(inputs), nn.Linear(inputs, 256), nn.GELU(), nn.Linear(256, 256)]
        self.mlp = filled(nn.Sequential(nn.Identity(), *first, *last), projector, "layers.")

    def states(self, job, tiles):
        """[tiles, width, 5, 5], of the second-last layer."""
        processor = transformers.SiglipImageProcessorPil(
            size={"height": 76, "width": 76}, **COLOURS
        )
        pixels = self.rig.model.encoders["image"].tower.tower.patches.pixels
        ours = [tile for item in job.prompt.items for tile in pixels(item)]
        ours = same_pixels(ours, processor(tiles, return_tensors="pt")["pixel_values"])
        states = self.tower(torch.stack(ours), output_hidden_states=True).hidden_states[-2]
        return states.mT.unflatten(2, (5, 5))

    def projected(self, tile):
        """[rows, columns, width]"""
        merge = self.merge
        squares = F.pad(tile, (0, 1, 0, 1)).unfold(1, merge, merge).unfold(2, merge, merge)
        return self.mlp(squares.permute(1, 2, 3, 4, 0).flatten(2))

    def check(self, job, *pieces):
        check_pieces(self.rig, job, self.llm, self.tokenizer, [OPENING, *pieces])


@pytest.fixture(scope="module")
def oracles(tmp_path_factory):
    writers = WRITERS | {"coarse": lambda x: write_nvila(x, s2_resize_output_to_scale_idx=1)}
    return cache(lambda name: Oracle(writers[name](tmp_path_factory.mktemp(name))))


def tiles_of(image, columns, rows):
    canvas = image.resize((76 * columns, 76 * rows))
    corners = product(range(0, canvas.height, 76), range(0, canvas.width, 76))
    return [canvas.crop((x, y, x + 76, y + 76)) for y, x in corners]


def stitched(tiles, columns, axis):
    rows = [torch.cat(tiles[at : at + columns], axis + 1) for at in range(0, len(tiles), columns)]
    return torch.cat(rows, axis)


def frames_of(job, clip):
    chosen = [round(time * RATE) for time in job.media[-1].frame_times]
    return [*map(Image.fromarray, decoded(clip["video_url"]["url"])[chosen])]


def test_vila_1_5_gives_its_tokens_column_by_column(oracles):
    oracle, picture, clip = oracles("vila"), scene(300, 170), film()
    job = oracle.rig.prepare([user(picture, clip, "What?")], max_tokens=3)
    states = oracle.states(job, [picture, *frames_of(job, clip)])
    pieces = [x for tile in states for x in (oracle.projected(tile).transpose(0, 1), "\n")]
    assert len(states) == 1 + 4
    pieces = [x if isinstance(x, str) else x.flatten(0, 1) for x in pieces]
    oracle.check(job, *pieces[:-1], f"\n{CLOSING}")


@pytest.mark.parametrize(
    ("name", "size"), [*product(["nvila"], SHAPES), ("coarse", (120, 330))], ids=str
)
def test_nvila_joins_three_scales(oracles, name, size):
    oracle, picture = oracles(name), scene(*size)
    job = oracle.rig.prepare([user(picture, "What?")], max_tokens=3)
    grids = [(1, 1), (2, 2), get_optimal_tiled_canvas(size[::-1], (76, 76), 9, 12)]
    states = oracle.states(job, [tile for grid in grids for tile in tiles_of(picture, *grid)])
    parts = states.split([columns * rows for columns, rows in grids])
    planes = [stitched([*x], grid[0], 1) for x, grid in zip(parts, grids, strict=True)]
    columns, rows = grids[1 if name == "coarse" else 2]
    joined = torch.cat([F.adaptive_avg_pool2d(x, (5 * rows, 5 * columns)) for x in planes])
    tiles = [oracle.projected(tile) for row in joined.split(5, 1) for tile in row.split(5, 2)]
    oracle.check(job, stitched(tiles, columns, 0).flatten(0, 1), "\n", CLOSING)


def test_nvila_takes_several_pictures_and_frames_at_one_scale(oracles):
    oracle, pictures, clip = oracles("nvila"), [scene(300, 290), scene(90, 200)], film()
    job = oracle.rig.prepare([user(*pictures, clip, "What?")], max_tokens=3)
    states = oracle.states(job, [*pictures, *frames_of(job, clip)]).repeat(1, 3, 1, 1)
    pieces = [x for tile in states for x in (oracle.projected(tile).flatten(0, 1), "\n")]
    oracle.check(job, *pieces, CLOSING)


@pytest.mark.parametrize("size", SHAPES, ids=str)
def test_nvila_lite_gives_tiles_and_then_the_whole(oracles, size):
    oracle, picture = oracles("nvila_lite"), scene(*size)
    job = oracle.rig.prepare([user(picture, "What?")], max_tokens=3)
    tiles = tiles_of(picture, *get_optimal_tiled_canvas(size[::-1], (76, 76), 1, 6))
    states = oracle.states(job, tiles + [picture] * (len(tiles) > 1))
    pieces = [x for tile in states for x in (oracle.projected(tile).flatten(0, 1), "\n", "\n")]
    oracle.check(job, *pieces[:-1], f"\n{CLOSING}")


def test_a_video_model_averages_its_frames(oracles):
    oracle, clip = oracles("nvila_lite"), film()
    job = oracle.rig.prepare([user(clip, "What?")], max_tokens=3)
    frames = torch.stack([*map(oracle.projected, oracle.states(job, frames_of(job, clip)))])
    pieces = [x for pair in frames.split(2) for x in (pair.mean(0).flatten(0, 1), "\n")]
    assert len(frames) == 6
    oracle.check(job, *pieces, CLOSING)


def test_the_caller_bounds_the_tiles(oracles):
    def tokens(name, **options):
        return oracles(name).rig.prepare([user(scene(400, 300))], **options).media[0].tokens

    assert [tokens("nvila", max_pixels=n * 76**2) for n in (1, 8, 9, 12)] == [9, 9, 81, 108]
    assert [tokens("nvila_lite", detail=detail) for detail in ("low", "high")] == [4, 28]


def test_a_token_beyond_the_decoders_rows_is_refused(tmp_path):
    """NVILA's code adds such tokens to its tokenizer."""
    folder, spare = write_nvila(tmp_path), [f"<t{i}>" for i in range(60)]
    write_tokenizer(folder / "llm", ["<|im_start|>", "<|im_end|>", "<s>"], spare, bos_token="<s>")
    with pytest.raises(InvalidInput, match="<t59>, but the model has no row"):
        Rig(folder, kv_tokens=256).prepare([user("At <t59>")])


def test_its_parts_are_fetched_from_their_folders(tmp_path, monkeypatch):
    (remote := tmp_path / "remote").mkdir()
    WRITERS["vila"](remote)

    def download(model, revision, files, progress):
        for name in (name for name in files if (remote / name).exists()):
            (tmp_path / "commit" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(remote / name, tmp_path / "commit" / name)
        return tmp_path / "commit"

    monkeypatch.setattr(hub, "_download", download)
    Frontend(checkpoint := hub.find("makers/vila", None))
    with pytest.raises(LoadError, match=r"llm/model\.safetensors is missing"):
        Rig(checkpoint.folder)
    hub.fetch_weights("makers/vila", checkpoint)
    Rig(checkpoint.folder, kv_tokens=256)


@pytest.fixture
def published(shared, tmp_path):
    """VILA 1.5's config is on record, and NVILA's processor and tokenizer settings."""
    for part, name in (("vision_tower", "preprocessor_config"), ("llm", "tokenizer_config")):
        (tmp_path / part).mkdir()
        shutil.copyfile(shared / f"checkpoints/NVILA/{name}.json", tmp_path / part / f"{name}.json")
    config = json.loads((shared / "checkpoints/VILA1.5-3b/config.json").read_text())

    def changed(**changes):
        write_json(tmp_path / "config.json", config)
        return Checkpoint(tmp_path, {"config": changes})

    return changed


def test_the_published_files(published, tmp_path):
    messages = [user(scene(90, 60), "What?"), {"role": "assistant", "content": "A."}, user("Sure?")]
    assert round(audit(published(), None) / 1e9, 2) == 3.13
    write_stand_in_tokenizer(tmp_path / "llm")
    text, job = rendered(Frontend(published(dynamic_s2=False)), messages)
    assert text.startswith("<|im_start|>system\nYou are a helpful assistant<|im_end|>\n")
    assert f"{OPENING}[BOS]*\n{CLOSING}" in text and 151645 in job.sampling.stop_ids

    write_tokenizer(
        tmp_path / "llm",
        ["<unk>", "<s>", "</s>"],
        bos_token="<s>",
        eos_token="</s>",
        unk_token="<unk>",
    )
    text, job = rendered(Frontend(published()), messages)
    assert text.startswith("<s> A chat between a curious user and an artificial intelligence")
    assert text.endswith("questions. USER: <unk>*\nWhat? ASSISTANT: A.</s>USER: Sure? ASSISTANT:")
    assert job.media[0].tokens == 196
    text, _ = rendered(Frontend(published(vocab_size=128256)), messages[2:])
    header = "<|start_header_id|>{}<|end_header_id|>\n\n".format
    assert text.startswith(f"<|begin_of_text|>{header('system')}You are a helpful language and")
    assert text.endswith(f"language.<|eot_id|>{header('user')}Sure?<|eot_id|>{header('assistant')}")


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"s2": True}, "s2 or ps3"),
        ({"mm_projector_cfg": {"mm_projector_type": "linear"}}, "projector is 'linear'"),
        ({"vision_tower_cfg": {"model_type": "intern_vit_6b"}}, "intern_vit_6b"),
        ({"video_encoder": '{"pool_sizes": [[4, 2, 2]]}'}, "pools video"),
    ],
)
def test_other_variants_are_refused_by_name(published, changes, named):
    with pytest.raises(LoadError, match=named):
        audit(published(**changes), None)
