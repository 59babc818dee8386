"""MiniCPM-o and MiniCPM-V up to 4.5, against an oracle of transformers' and torch's parts."""

import json
import shutil
from functools import cache
from itertools import product

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from safetensors.torch import load_file
from torch import nn
from transformers.models.idefics2.modeling_idefics2 import Idefics2VisionTransformer
from transformers.models.whisper.modeling_whisper import WhisperEncoder

from tests.support.assembled import check_pieces, filled, language_model, same_pixels
from tests.support.checkpoints import write_json, write_stand_in_tokenizer
from tests.support.families import sound
from tests.support.parity import RATE, decoded, film
from tests.support.pictures import scene, user
from tests.support.published import rendered
from tests.support.remote_code import write_minicpm_o
from tests.support.rig import Rig
from tests.support.tiny import COLOURS, TEXT
from vlm.checkpoint import Checkpoint
from vlm.engine.frontend import Frontend
from vlm.engine.reply.regions import find_regions
from vlm.errors import InvalidInput, LoadError
from vlm.models.loading.loader import audit

OPENING, CLOSING = "<|im_start|>user\n", "<|im_end|>\n<|im_start|>assistant\n"
DECODERS = {"2.5": "llama", "2.6": "qwen2", "4.0": "llama", "4.5": "qwen3"}


def sines(places, width):
    turns = torch.tensor(places).float()[..., None] / 10000 ** (torch.arange(0, width, 2) / width)
    return torch.cat([turns.sin(), turns.cos()], -1)


class Oracle:
    def __init__(self, folder):
        config, self.path = Checkpoint(folder).config, folder / "model.safetensors"
        self.config, self.rig, self.stored = config, Rig(folder), load_file(self.path)
        self.tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        kind = DECODERS[str(config["version"])]
        self.llm = language_model(kind, TEXT | {"head_dim": 128}, self.path, "llm.")
        vision = transformers.Idefics2VisionConfig(**config["vision_config"])
        self.vpm = filled(Idefics2VisionTransformer(vision), self.path, "vpm.")
        self.attention = filled(nn.MultiheadAttention(256, 2), self.path, "resampler.attn.")

    def views(self, image, most=6):
        """4.6's processor slices alike, and with these settings it rounds to one patch."""
        theirs, size = transformers.MiniCPMV4_6ImageProcessorPil(), image.size[::-1]
        whole = theirs.find_best_resize(size, 112, 7, "4x", allow_upscale=True)
        views, columns = [image.resize(whole[::-1], Image.Resampling.BICUBIC)], 0
        if grid := theirs.get_sliced_grid(size, most, 112):
            height, width = theirs.get_refine_size(size, grid, 112, 7, "4x", allow_upscale=True)
            canvas, (rows, columns) = image.resize((width, height), Image.Resampling.BICUBIC), grid
            down, across = height // rows, width // columns
            corners = product(range(0, height, down), range(0, width, across))
            views += [canvas.crop((x, y, x + across, y + down)) for y, x in corners]
        values = [(np.array(x) / 255 - COLOURS["image_mean"]) / COLOURS["image_std"] for x in views]
        return [torch.tensor(x).float().permute(2, 0, 1) for x in values], columns

    def our_views(self, job, theirs):
        items = [item for item in job.prompt.items if item.modality != "audio"]
        return same_pixels([view for item in items for view in self.rig.pixels(item)], theirs)

    def resampled(self, frames, ticks=None):
        def norm(name, x):
            weight, bias = (self.stored[f"resampler.{name}.{part}"] for part in ("weight", "bias"))
            return F.layer_norm(x, [256], weight, bias, 1e-6)

        states = self.vpm(torch.stack(frames)).last_hidden_state
        values = norm("ln_kv", states @ self.stored["resampler.kv_proj.weight"].T)
        rows, columns = np.indices([side // 14 for side in frames[0].shape[1:]]).reshape(2, -1)
        keys = values + torch.cat([sines(columns, 128), sines(rows, 128)], 1)
        keys = keys + sines(ticks, 256)[:, None] if ticks else keys
        queries = norm("ln_q", self.stored["resampler.query"])
        out, _ = self.attention(queries, keys.flatten(0, 1), values.flatten(0, 1))
        return norm("ln_post", out) @ self.stored["resampler.proj"]

    def heard(self, wave):
        config = transformers.WhisperConfig(**self.config["audio_config"])
        apm = filled(WhisperEncoder(config), self.path, "apm.")
        extract = transformers.WhisperFeatureExtractor()
        mel = extract(wave, sampling_rate=16000, return_attention_mask=True, return_tensors="pt")
        x = mel["input_features"][..., : mel["attention_mask"].sum()]
        x = F.gelu(apm.conv2(F.gelu(apm.conv1(x)))).mT
        x, second = x + apm.embed_positions.weight[: x.shape[1]], torch.arange(x.shape[1]) // 50
        for layer in apm.layers:
            x = layer(x, torch.where(second > second[:, None], -torch.inf, 0.0)[None, None])
        layers = {"linear1": nn.Linear(64, 256), "linear2": nn.Linear(256, 256)}
        up, down = filled(nn.ModuleDict(layers), self.path, "audio_projection_layer.").values()
        return F.avg_pool1d(down(up(apm.layer_norm(x)).relu()).mT, 5)[0].T

    def check(self, job, *pieces):
        """Neighbouring texts are tokenized together."""
        joined = [OPENING]
        for piece in pieces:
            both = isinstance(piece, str) and isinstance(joined[-1], str)
            joined[-1:] = [joined[-1] + piece] if both else [joined[-1], piece]
        check_pieces(self.rig, job, self.llm, self.tokenizer, joined)


@pytest.fixture(scope="module")
def oracles(tmp_path_factory):
    return cache(lambda *model: Oracle(write_minicpm_o(tmp_path_factory.mktemp("cpm"), *model)))


def tagged(features, columns, tag):
    for i, each in enumerate(features):
        yield from ("\n" * (i > 0 and i % columns == 0), f"<{tag}>", each, f"</{tag}>")


@pytest.mark.parametrize(
    ("version", "size"),
    [
        *product([4.5], [(31, 7), (112, 112), (300, 290), (700, 40), (61, 330), (150, 150)]),
        *product(["2.5", 2.6, 4.0], [(230, 200)]),
    ],
    ids=str,
)
def test_pictures_of_every_shape_in_every_version(oracles, version, size):
    oracle, picture = oracles("minicpmv", version), scene(*size)
    job = oracle.rig.prepare([user("Look", picture, "What?")], max_tokens=3)
    views, columns = oracle.views(picture)
    whole, *slices = (oracle.resampled([view]) for view in oracle.our_views(job, views))
    label, grid = "<image_id>0</image_id>", tagged(slices, columns, "slice")
    if version == "2.5":
        label, grid = "", ["<slice>", *tagged(slices, columns, "image"), "</slice>"]
    oracle.check(job, f"Look\n{label}<image>", whole, "</image>", *grid, f"\nWhat?{CLOSING}")


@pytest.mark.parametrize(
    ("kind", "length", "count", "group"),
    [("minicpmo", 4096, 4, 1), ("minicpmv", 4096, 12, 1), ("minicpmv", 76, 12, 3)],
)
def test_video_and_the_frames_that_4_5_packs_where_room_is_short(
    oracles, kind, length, count, group
):
    """On a CPU the encoder takes a long video in pieces, each of which needs its own times."""
    oracle, clip = oracles(kind, 4.5), film(4)
    job = Rig(oracle.path.parent, length=length).prepare([user(clip, "What?")], max_tokens=3)
    ticks = [round(time * RATE) for time in job.media[0].frame_times]
    frames = map(Image.fromarray, decoded(clip["video_url"]["url"])[ticks])
    views = oracle.our_views(job, [oracle.views(frame, 1)[0][0] for frame in frames])
    assert len(views) == count
    features = [
        oracle.resampled(views[i : i + group], kind == "minicpmv" and ticks[i : i + group])
        for i in range(0, count, group)
    ]
    oracle.rig.runner.features._batch_tokens = 12
    oracle.check(job, *tagged(features, 1, "image"), f"\nWhat?{CLOSING}")


@pytest.mark.parametrize("seconds", [0.1, 0.99, 2.35, 31.5])
def test_sound_is_heard_a_second_at_a_time_and_answered_as_if_aloud(oracles, seconds):
    oracle, recording = oracles("minicpmo", 4.5), sound(seconds)
    job = oracle.rig.prepare([user("Who?", recording)], max_tokens=3)
    wave = decoded(recording["audio_url"]["url"])
    heard = [oracle.heard(wave[at : at + 480_000]) for at in range(0, len(wave), 480_000)]
    oracle.check(job, "Who?\n<|audio_start|>", *heard, f"<|audio_end|>{CLOSING}<|tts_bos|>")


def test_the_shortest_sound_still_makes_a_token(oracles):
    rig = oracles("minicpmo", 4.5).rig
    job = rig.prepare([user(sound(0.01))], max_tokens=1)
    assert job.media[0].tokens == 1 and rig.run(job)[0].logits.isfinite().all()


def test_what_is_refused(oracles, tmp_path):
    with pytest.raises(InvalidInput, match="transcri"):
        oracles("minicpmv", 4.5).rig.prepare([user(sound(1))])
    write_json(tmp_path / "config.json", {"model_type": "minicpmv"})
    write_json(tmp_path / "preprocessor_config.json", {"patch_size": 14})
    with pytest.raises(LoadError, match=r"version 2\.0 is not supported"):
        Frontend(Checkpoint(tmp_path))


def test_the_published_files(shared, tmp_path):
    """2.6's config is on record, and MiniCPM-o-4.5's other files."""
    for name in ("MiniCPM-V-2_6", "MiniCPM-o-4_5"):
        for path in (shared / "checkpoints" / name).iterdir():
            shutil.copyfile(path, tmp_path / path.name.replace(".trimmed", ""))
    assert round(audit(Checkpoint(tmp_path), None) / 1e9, 2) == 8.10

    config = json.loads((tmp_path / "config.json").read_text())
    write_json(
        tmp_path / "config.json",
        config | {"model_type": "minicpmo", "version": "4.5", "audio_config": {}},
    )
    write_stand_in_tokenizer(tmp_path)
    frontend, view = Frontend(Checkpoint(tmp_path)), "<image><unk>*</image>"
    frames = {"type": "video", "video": [scene(90, 60, i) for i in range(2)], "fps": 1}
    text, job = rendered(frontend, [user(scene(900, 300), frames, "<|audio|>?")])
    assert text == (
        f"{OPENING}<image_id>0</image_id>{view}{'<slice><unk>*</slice>' * 3}\n{view}\n{view}\n"
        f"<|audio|>?{CLOSING}<think>\n\n</think>\n\n"
    )
    assert [each.tokens for each in job.media] == [4 * 64, 2 * 64]
    assert job.sampling.stop_ids == {151643, 151645, 151704}
    assert rendered(frontend, [user(sound(2))])[0].endswith("</think>\n\n<|tts_bos|>")
    assert rendered(frontend, [user("Hi")], reasoning_effort="high")[0].endswith(CLOSING)

    answer = "<ref>a dog</ref><box>100 200 500 1000</box> and its nose <point>500 500</point>"
    assert not {151671, 151673, 151677} & frontend.tokenizer.special_ids
    dog, nose = find_regions(answer, job.media[:1], frontend.family.syntax.boxes)
    assert (dog.label, dog.box, nose.point) == ("a dog", (90, 60, 450, 300), (450, 150))
