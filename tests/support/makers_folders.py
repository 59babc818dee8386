"""Has each format's own tool quantize a whole checkpoint, and save it as a publisher would.

A maker takes a plain checkpoint's folder and the folder to save to. It returns the transformers
model in float32, with the weights that the tool's own dequantization makes of what it saved.
"""

import os
import re
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoTokenizer, BitsAndBytesConfig

_TEXT = "The quick brown fox jumps over the lazy dog, while 12 ravens watch from a wall. "
# What publishers leave alone: the towers, the head and the routers.
_PLAIN = r".*(vis|audio|connector|projector|lm_head|router|\.gate$|expert_gate$|in_proj_[ab]$)"


def _load(folder, **options):
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, **options)
    return model.requires_grad_(False)


def _sample(folder):
    return AutoTokenizer.from_pretrained(folder)(_TEXT * 4, return_tensors="pt").input_ids


def _matrix(model, layer):
    """A layer's weight. Tools split experts into layers, where transformers has two tensors."""
    if not (match := re.fullmatch(r"(.*experts)\.(\d+)\.(\w+)", layer)):
        return model.get_submodule(layer).weight
    experts, number = model.get_submodule(match[1]), int(match[2])
    gate, up = experts.gate_up_proj[number].chunk(2)
    return {"gate_proj": gate, "up_proj": up, "down_proj": experts.down_proj[number]}[match[3]]


def bitsandbytes(plain, folder, nested):
    """Through transformers, which quantizes the towers too."""
    config = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=nested
    )
    model = _load(plain, quantization_config=config, device_map="cpu")
    model.save_pretrained(folder)
    return model.dequantize(torch.float32)


def _weights_only(model):
    """We keep activations in floating point, so the oracle must."""
    for layer in model.modules():
        layer.quantization_enabled = False
    return model


def compressed_tensors(plain, folder, preset):
    """The library has no observers, so scales come from each group's range."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as q

    from tests.support.makers import calibrate

    model = _load(plain)
    config = q.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=[f"re:{_PLAIN}"])
    q.apply_quantization_config(model, config)
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            calibrate(layer)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return _weights_only(model.float())


def llm_compressor(plain, folder, method="QuantizationModifier", **recipe):
    tool = pytest.importorskip("llmcompressor")
    from compressed_tensors import ModelCompressor
    from compressed_tensors.offload import remove_dispatch
    from llmcompressor.modeling.moe.linearize import load_quantizable_moe
    from llmcompressor.modifiers import quantization

    with load_quantizable_moe(AutoModelForImageTextToText):
        model = _load(plain)
    sample = _sample(plain)
    batches = torch.utils.data.DataLoader([{"input_ids": sample[0]}])
    modifier = getattr(quantization, method)(ignore=[f"re:{_PLAIN}"], **recipe)
    tokenizer = AutoTokenizer.from_pretrained(plain)
    tool.oneshot(model, recipe=modifier, dataset=batches, processor=tokenizer, pipeline="basic")
    model.save_pretrained(folder, save_compressed=True)
    ModelCompressor.from_pretrained_model(model).decompress_model(model)
    remove_dispatch(model, onload_tensors=True)
    return _weights_only(model.float())


def _modelopt_weight(codes, scale, whole):
    from modelopt.torch.export.quant_utils import from_quantized_weight
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    if whole is None:
        return from_quantized_weight(codes, scale, "fp8", torch.float32)
    shape = torch.Size((*codes.shape[:-1], 2 * codes.shape[-1]))
    packed = NVFP4QTensor(shape, torch.float32, codes.contiguous())
    return packed.dequantize(scale=scale.contiguous(), double_scale=whole, block_sizes={-1: 16})


def modelopt(plain, folder, preset, fp8_layers=None):
    """With `fp8_layers`, a wildcard, the precision is mixed. It stores KV scales too."""
    tool = pytest.importorskip("modelopt.torch.quantization")
    from modelopt.torch.export import export_hf_checkpoint

    model, sample, config = _load(plain), _sample(plain), dict(getattr(tool, preset))
    rules = [{"quantizer_name": f"*{x}*", "enable": False} for x in ("vis", "connector", "project")]
    if fp8_layers:
        fp8 = {"num_bits": (4, 3), "axis": None}
        rules[:0] = [
            {"quantizer_name": f"{fp8_layers}{x}_quantizer", "cfg": fp8}
            for x in ("weight", "input")
        ]
    config["quant_cfg"] = [*config["quant_cfg"], *tool.FP8_KV_CFG["quant_cfg"], *rules]
    tool.quantize(model, config, lambda model: model(sample))
    export_hf_checkpoint(model, export_dir=folder)
    oracle, saved = _load(plain), model.state_dict()
    for name in [x.removesuffix("weight_scale") for x in saved if x.endswith("weight_scale")]:
        scale, whole = saved[f"{name}weight_scale"], saved.get(f"{name}weight_scale_2")
        if name.endswith("_"):  # experts that stay fused, with their outputs last
            weight = _modelopt_weight(saved[name[:-1]].mT, scale.mT if scale.ndim else scale, whole)
            oracle.get_parameter(name[:-1]).copy_(weight.mT)
        else:
            _matrix(oracle, name[:-1]).copy_(_modelopt_weight(saved[f"{name}weight"], scale, whole))
    return oracle


def gptqmodel(plain, folder, **settings):
    os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")  # it does not start with fewer
    tool = pytest.importorskip("gptqmodel")

    settings |= {"device": "cpu", "offload_to_disk": False, "pack_impl": "original"}  # no compiler
    config = tool.QuantizeConfig(group_size=32, **settings)
    model = tool.GPTQModel.load(str(plain), config, dtype=torch.float32)
    turn = {"role": "user", "content": [{"type": "text", "text": _TEXT * 4}]}
    model.quantize([[turn]])
    model.save(str(folder))
    plainly = {"device": "cpu", "dtype": torch.float16, "backend": tool.BACKEND.GPTQ_TORCH}
    saved = tool.GPTQModel.load(str(folder), **plainly)
    oracle = _load(plain)
    for name, layer in saved.model.named_modules():
        if hasattr(layer, "qweight"):
            layer.scales = layer.scales.float()
            _matrix(oracle, name).copy_(layer.dequantize_weight().T)
    return oracle


def autoawq(plain, folder):
    """AutoAWQ's rounding, packed layers and config. Its search for scales knows few models."""
    pytest.importorskip("awq")
    from awq.models._config import AwqConfig
    from awq.modules.linear import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    model, oracle, config = _load(plain), _load(plain), AwqConfig(q_group_size=32)
    settings = SimpleNamespace(group_size=32, zero_point=True, w_bit=4)
    for name, layer in list(model.named_modules()):
        if isinstance(layer, torch.nn.Linear) and not re.match(_PLAIN, name):
            layer.weight.data, *grids = AwqQuantizer.pseudo_quantize_tensor(settings, layer.weight)
            packed = WQLinear_GEMM.from_linear(
                layer, 4, 32, False, *(x.T.contiguous() for x in grids)
            )
            model.set_submodule(name, packed)
            weight = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, 32)
            oracle.get_submodule(name).weight.copy_(weight.T)
            if layer.bias is not None:
                oracle.get_submodule(name).bias.copy_(packed.bias)
    model.config.quantization_config = config.to_transformers_dict()
    model.save_pretrained(folder)
    return oracle


def _groups(**weights):
    weights = {"num_bits": 4, "strategy": "group", "group_size": 32, **weights}
    return {"group_0": {"targets": ["Linear"], "weights": weights}}


_KV = {"num_bits": 8, "type": "float", "strategy": "tensor"}
_MIXED = {"FP8": [r"re:model\.language_model\..*attn.*_proj"], "NVFP4": ["re:.*mlp.*_proj$"]}
FOLDER_MAKERS = {
    "bitsandbytes NF4": partial(bitsandbytes, nested=False),
    "bitsandbytes nested NF4": partial(bitsandbytes, nested=True),
    "compressed-tensors W8A8": partial(compressed_tensors, preset="W8A8"),
    "compressed-tensors NVFP4": partial(compressed_tensors, preset="NVFP4A16"),
    "llmcompressor pack 4": partial(llm_compressor, config_groups=_groups()),
    "llmcompressor pack 4 with zeros": partial(
        llm_compressor, config_groups=_groups(symmetric=False)
    ),
    "llmcompressor pack 8": partial(llm_compressor, config_groups=_groups(num_bits=8)),
    "llmcompressor W8A8": partial(llm_compressor, scheme="W8A8"),
    "llmcompressor FP8": partial(llm_compressor, scheme="FP8"),
    "llmcompressor FP8 by channel": partial(llm_compressor, scheme="FP8_DYNAMIC"),
    "llmcompressor FP8 by block": partial(llm_compressor, scheme="FP8_BLOCK"),
    "llmcompressor NVFP4": partial(llm_compressor, scheme="NVFP4"),
    "llmcompressor MXFP4": partial(llm_compressor, scheme="MXFP4"),
    "llmcompressor FP8 with KV scales": partial(llm_compressor, scheme="FP8", kv_cache_scheme=_KV),
    "llmcompressor GPTQ": partial(llm_compressor, method="GPTQModifier", config_groups=_groups()),
    "llmcompressor mixed": partial(llm_compressor, scheme=_MIXED),
    "ModelOpt FP8": partial(modelopt, preset="FP8_DEFAULT_CFG"),
    "ModelOpt NVFP4": partial(modelopt, preset="NVFP4_DEFAULT_CFG"),
    "ModelOpt mixed": partial(modelopt, preset="NVFP4_DEFAULT_CFG", fp8_layers="*self_attn*_proj."),
    "GPTQModel": partial(gptqmodel, bits=4),
    "GPTQModel desc_act": partial(gptqmodel, bits=4, sym=False, desc_act=True),
    "GPTQModel v2 in 8 bits": partial(gptqmodel, bits=8, sym=False, format="gptq_v2"),
    "AutoAWQ": autoawq,
}
