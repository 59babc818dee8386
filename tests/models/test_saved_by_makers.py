"""Whole checkpoints that each format's own tool saved, against that tool's dequantization.

Tools that are not installed are skipped. VLM_ALL_MAKERS=1 runs every case, real weights included.
"""

import gc
import json
import os
import shutil
from types import SimpleNamespace

import pytest
from transformers import AutoProcessor

from tests.support.checkpoints import SMOLVLM2, write_json
from tests.support.families import WRITERS
from tests.support.makers_folders import FOLDER_MAKERS
from tests.support.parity import expected
from tests.support.pictures import scene, user
from tests.support.rig import Rig
from vlm.backends.types import Quantized
from vlm.engine import hub

CHEAP = [
    ("qwen3_vl", "bitsandbytes nested NF4"),
    ("qwen3_vl", "compressed-tensors W8A8"),
    ("gemma3", "compressed-tensors NVFP4"),
]
ON_REAL_WEIGHTS = [
    "bitsandbytes nested NF4",
    *(f"llmcompressor {x}" for x in ("pack 4 with zeros", "W8A8", "FP8", "NVFP4", "MXFP4")),
    "ModelOpt FP8",
    "ModelOpt NVFP4",
    "AutoAWQ",
    "GPTQModel desc_act",
]
# Only two of the tools quantize experts. Llama 4's are the ones that ModelOpt leaves fused.
ALL = [
    *(("qwen3_vl", maker) for maker in FOLDER_MAKERS),
    *(("qwen3_vl_moe", x) for x in FOLDER_MAKERS if x.startswith(("llmcompressor", "ModelOpt"))),
    *(("llama4", x) for x in ("llmcompressor pack 4", "ModelOpt FP8", "ModelOpt NVFP4")),
    ("gemma3", "llmcompressor mixed"),  # its config and its tensors name layers differently
    *(("smolvlm2", maker) for maker in ON_REAL_WEIGHTS),
]


def plain_folder(family, folder):
    if family == "smolvlm2":
        checkpoint = hub.find(SMOLVLM2, None)
        hub.fetch_weights(SMOLVLM2, checkpoint)
        return checkpoint.folder
    folder.mkdir()
    path = WRITERS[family](folder) / "tokenizer_config.json"
    config = json.loads(path.read_text())
    write_json(path, {"pad_token": config.get("eos_token"), **config})  # to calibrate
    return folder


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("family", "maker"), ALL if os.environ.get("VLM_ALL_MAKERS") else CHEAP)
def test_logits_on_a_picture(tmp_path, monkeypatch, family, maker):
    monkeypatch.chdir(tmp_path)  # GPTQModel leaves logs there
    gc.collect()  # the last case's models, which take gigabytes with real weights
    plain, folder = plain_folder(family, tmp_path / "plain"), tmp_path / "saved"
    oracle = FOLDER_MAKERS[maker](plain, folder)
    for path in plain.iterdir():
        if not path.name.startswith("model") and not (folder / path.name).exists():
            shutil.copyfile(path, folder / path.name)
    rig, processor = Rig(folder, kv_tokens=1024), AutoProcessor.from_pretrained(plain)
    both = SimpleNamespace(name=family, rig=rig, oracle=oracle, processor=processor)
    options = {"detail": "low", "theirs": {"do_image_splitting": False}}
    messages, options = (
        [user(scene(150, 90), "What is it?")],
        options if family == "smolvlm2" else {},
    )
    job, _, _, logits = expected(both, messages, max_tokens=1, **options)
    del oracle, both
    ours, unquantized = (
        (each.run(job)[0].logits - logits).norm() for each in (rig, Rig(plain, kv_tokens=1024))
    )
    print(
        f"{ours / logits.norm():.1e} of the logits; unquantized, {unquantized / logits.norm():.1e}"
    )
    # compressed-tensors dequantizes NVFP4 to bfloat16.
    coarse = "compress" in maker and maker.endswith(("NVFP4", "mixed"))
    assert ours < (0.05 if coarse else 0.002) * unquantized
    layer = rig.model.decoder.layers[0]
    experts = getattr(layer.mlp, "experts", None)
    assert isinstance(experts.down if experts else layer.mlp.down.weight, Quantized)
    shutil.rmtree(folder)
