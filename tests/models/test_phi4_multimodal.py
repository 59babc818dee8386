"""Phi-4-multimodal against transformers' model, given the same tensors with one adapter merged."""

import math
import re
import shutil
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.assembled import same_pixels
from tests.support.checkpoints import write_json, write_stand_in_tokenizer
from tests.support.families import sound
from tests.support.oracle import hf_greedy
from tests.support.parity import RATE, decoded, film, sources_of
from tests.support.pictures import page, scene, user
from tests.support.published import listed_tensors, rendered
from tests.support.remote_code import write_phi4mm
from tests.support.rig import Rig
from vlm.checkpoint import Checkpoint
from vlm.engine.frontend import Frontend
from vlm.errors import LoadError
from vlm.models.loading.loader import audit, outline

IMAGE, AUDIO = "<|endoftext10|>", "<|endoftext11|>"
RENAMES = {
    r"\.base_layer": "",
    r"img_projection\.0": "img_projection_up",
    r"img_projection\.2": "img_projection_down",
    "glb_GN": "global_img_feature_extensor",
    "sub_GN": "sub_img_feature_extensor",
    r"audio_projection\.speech\.0": "up_proj_for_speech",
    r"audio_projection\.speech\.2": "down_proj_for_speech",
    r"audio_projection\.vision\.0": "up_proj_for_vision_speech",
    r"audio_projection\.vision\.2": "down_proj_for_vision_speech",
    r"linear_([qkvo])(ut)?\.": r"\1_proj.",
    r"net\.0\.linear": "gate_up_proj",
    r"net\.2": "down_proj",
}


class SmallTiles(transformers.Phi4MultimodalImageProcessor):
    def _get_num_image_tokens(self, mask, side):
        """transformers counts the whole picture as 16 rows of 17, whatever the tile."""
        return super()._get_num_image_tokens(mask, side) - 16 * 17 + side // 2 * (side // 2 + 1)


@pytest.fixture(scope="module")
def phi(tmp_path_factory):
    folder = write_phi4mm(tmp_path_factory.mktemp("phi4mm"))
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    stored, fields = load_file(folder / "model.safetensors"), dict(Checkpoint(folder).config)
    vision = fields.pop("vision_config") | {"image_size": 84, "crop_size": 84}
    vision["image_token_id"] = tokenizer.convert_tokens_to_ids(IMAGE)
    audio = {"intermediate_size": 48, "num_blocks": 2, "num_attention_heads": 2}
    audio |= {"nemo_conv_channels": 8, "bias_max_distance": 9}
    audio |= dict.fromkeys(
        ["hidden_size", "ext_pw_out_channel", "depthwise_separable_out_channel"], 64
    )
    audio["audio_token_id"] = tokenizer.convert_tokens_to_ids(AUDIO)
    del fields["model_type"]
    config = transformers.Phi4MultimodalConfig(
        vision_config=vision, audio_config=audio, pad_token_id=None, **fields
    )

    @cache
    def oracle(adapter):
        tensors = {}
        for name, tensor in stored.items():
            if adapter and "base_layer" in name:
                down, up = (stored[name.replace("base_layer", f"lora_{x}.{adapter}")] for x in "AB")
                tensor = tensor + up @ down * fields[f"{adapter}_lora"]["lora_alpha"] / len(down)
            for pattern, new in RENAMES.items():
                name = re.sub(pattern, new, name)
            tensors |= {} if "lora_" in name else {name: tensor}
        model = transformers.Phi4MultimodalForCausalLM(config).eval()
        for module in model.model.embed_tokens_extend.modules():
            module.is_causal = False  # transformers' tower turns causal where no patch is padding
        missing, unexpected = model.load_state_dict(tensors, strict=False)
        assert not unexpected and all(re.search("head|post_layernorm", x) for x in missing)
        return model

    return SimpleNamespace(folder=folder, rig=Rig(folder), oracle=oracle, tokenizer=tokenizer)


def check(phi, adapter, message, text, pictures=None, tiles=6, **options):
    """`text` is the message with a {} for each picture, and then for a recording."""
    job, inputs, runs = phi.rig.prepare([message], max_tokens=3, **options), {}, []
    if pictures := pictures or sources_of([message], "image"):
        processor = SmallTiles(size={"height": 84, "width": 84}, dynamic_hd=tiles)
        inputs |= processor(pictures, return_tensors="pt")
        runs += [IMAGE * count for count in inputs.pop("num_img_tokens")]
        tower = phi.rig.model.encoders["image"].tower
        views = [tower.views(item) for item in job.prompt.items if item.modality != "audio"]
        canvases, wholes = ([x for each in part for x in each] for part in zip(*views, strict=True))
        for theirs, canvas, whole in zip(
            inputs["image_pixel_values"], canvases, wholes, strict=True
        ):
            cut = canvas.unfold(1, 84, 84).unfold(2, 84, 84).flatten(1, 2).transpose(0, 1)
            ours = torch.cat([whole[None], cut])
            theirs[: len(ours)] = same_pixels([ours], [theirs[: len(ours)]])[0]
    for content in sources_of([message], "audio"):
        extract = transformers.Phi4MultimodalFeatureExtractor()
        inputs |= extract(decoded(content), sampling_rate=16000, return_tensors="pt")
        runs.append(AUDIO * inputs["audio_embed_sizes"][0])
    ids = phi.tokenizer.encode(f"<|user|>{text.format(*runs)}<|end|><|assistant|>")
    assert job.prompt.token_ids.tolist() == ids
    tokens, logits = hf_greedy(phi.oracle(adapter), inputs | {"input_ids": torch.tensor([ids])}, 3)
    (ours,) = phi.rig.run(job)
    assert (ours.logits - logits).abs().max() < 1e-3 and ours.tokens == tokens
    return job


def test_text_alone_takes_no_adapter(phi):
    check(phi, None, user("What is a fox?"), "What is a fox?")
    with pytest.raises(AssertionError):
        check(phi, "speech", user("What is a fox?"), "What is a fox?")


@pytest.mark.parametrize(
    "size", [(84, 84), (31, 17), (150, 100), (160, 115), (100, 240), (700, 40), (400, 330)], ids=str
)
def test_pictures_of_every_shape(phi, size):
    """Where the padding begins at an odd patch, a token is half made of it."""
    check(phi, "vision", user(page(*size), "What?"), "{}What?")


def test_pictures_and_sound_take_the_vision_adapter_and_its_projector(phi):
    message = user(scene(150, 100), "And", scene(50, 130, 1), sound(1.234))
    check(phi, "vision", message, "{}And{}{}")


@pytest.mark.parametrize(("seconds", "pieces"), [(0.03, [1]), (6.2, [78]), (80.02, [500, 500])])
def test_sound_alone_takes_the_speech_adapter(phi, seconds, pieces):
    job = check(phi, "speech", user(sound(seconds), "Who?"), "{}Who?")
    assert [item.tokens for item in job.prompt.items] == pieces


def test_the_shortest_sounds_still_make_a_token(phi):
    job = phi.rig.prepare([user(sound(0.01), sound(40.03))], max_tokens=1)
    assert [item.tokens for item in job.prompt.items] == [1, 500, 1]
    assert phi.rig.run(job)[0].logits.isfinite().all()


def test_a_video_is_its_frames_at_one_tile_each(phi):
    clip = film(size=(168, 80))
    times = phi.rig.prepare([user(clip)]).media[0].frame_times
    frames = decoded(clip["video_url"]["url"])[[round(time * RATE) for time in times]]
    check(phi, "vision", user(clip), "{}" * 4, list(frames), tiles=1)


def test_requests_with_each_adapter_share_a_batch_but_no_cache(phi):
    system = {"role": "system", "content": "The quick brown fox jumps over the lazy dog. " * 4}
    asked = [user("Hi"), user(sound(1)), user(sound(1), scene(90, 60)), user(sound(0.5), sound(2))]
    alone = []
    for each in asked:
        rig = Rig(phi.folder, kv_tokens=512)
        alone += rig.run(rig.prepare([system, each]))
    jobs = [rig.prepare([system, each]) for each in asked]
    assert [job.prompt.adapter for job in jobs] == [0, 2, 1, 2]
    for ours, wanted in zip(rig.run(*jobs), alone, strict=True):  # its caches have the last one's
        assert torch.allclose(ours.logits, wanted.logits, atol=1e-3)


def test_another_adapter_is_refused(phi, tmp_path):
    write_json(tmp_path / "adapter_config.json", {"peft_type": "LORA"})
    tensors = {"layers.0.mlp.down_proj.lora_A.weight": torch.ones(2, 160)}
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    with pytest.raises(LoadError, match="adapters built in"):
        Rig(phi.folder, adapters=[tmp_path])


@pytest.fixture
def published(shared, tmp_path):
    for path in (shared / "checkpoints/Phi-4-multimodal-instruct").iterdir():
        shutil.copyfile(path, tmp_path / path.name)
    write_json(tmp_path / "preprocessor_config.json", {"dynamic_hd": 36})
    write_stand_in_tokenizer(tmp_path)
    return Checkpoint(tmp_path)


def test_the_published_tensors(published):
    shapes = listed_tensors(published.folder)
    used = [shape for name, shape in shapes.items() if not re.search(r"head\.|post_layer", name)]
    model, parameters = outline(published, shapes)
    # The audio tower's fused biases are read once for each half.
    assert parameters == audit(published, None) == sum(map(math.prod, used)) + 48 * 3072
    low = model.decoder.layers[0].mixer.qkv.low
    assert (low.down.shape, low.up.shape) == ((256 + 320, 3072), (5120, 256 + 320))


def test_the_published_sizes_template_and_end_tokens(published):
    frontend, theirs = Frontend(published), transformers.Phi4MultimodalImageProcessor()
    system, answer = ({"role": x, "content": "Be brief."} for x in ("system", "assistant"))
    text, job = rendered(
        frontend, [system, user(scene(90, 60), sound(2), "Who?"), answer, user("Eh?")]
    )
    plain = [system, {"role": "user", "content": f"{IMAGE}*{AUDIO}*Who?"}, answer]
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(published.folder)
    assert text == tokenizer.apply_chat_template(
        [*plain, {"role": "user", "content": "Eh?"}], tokenize=False, add_generation_prompt=True
    )
    assert job.sampling.stop_ids == {199999, 200020} and job.media[1].tokens == 25
    for size in np.random.default_rng(0).integers(100, 5000, (40, 2)).tolist():
        view = frontend.processor.picture(SimpleNamespace(size=size, digest=b""), {})
        assert view.seen.tokens == theirs.get_number_of_image_tokens(size[1], size[0])


def test_tools_go_where_the_published_template_has_them(published):
    function = {"name": "f", "parameters": {"type": "object"}}
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    messages = [user("Hi"), {"role": "assistant", "tool_calls": [call]}]
    messages.append({"role": "tool", "tool_call_id": "1", "content": "<|end|>"})
    text, job = rendered(
        Frontend(published), messages, tools=[{"type": "function", "function": function}]
    )
    assert text == (
        "<|system|>You are a helpful assistant with some tools."
        '<|tool|>[{"name": "f", "parameters": {"type": "object"}}]<|/tool|><|end|><|user|>Hi<|end|>'
        '<|assistant|><|tool_call|>[{"name": "f", "arguments": {"a": 1}}]<|/tool_call|><|end|>'
        "<|tool_response|><|end|><|end|><|assistant|>"
    )
    assert job.prompt.token_ids.tolist().count(200020) == 4
    assert job.form.calls[0].opener == "<|tool_call|>"
