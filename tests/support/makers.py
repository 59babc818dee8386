"""Quantizes one matrix with each format's own tool, or with a plain packer where none runs here.

Each maker returns a `quantization_config`, the stored tensors by the ends of their names, and the
weight that the tool's own dequantization makes of them.
"""

from functools import partial

import pytest
import torch

from tests.support import quantized


def calibrate(layer):
    """Sets a compressed-tensors layer's scales from the range of each of its groups."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    weight, scheme = layer.weight.data, layer.quantization_scheme
    groups, whole = weight.view(*layer.weight_scale.shape, -1), None
    if hasattr(layer, "weight_global_scale"):
        layer.weight_global_scale.data = whole = generate_gparam(weight.min(), weight.max())
    scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights, whole)
    layer.weight_scale.data = scale
    if hasattr(layer, "weight_zero_point"):
        layer.weight_zero_point.data = zero


def compressed_tensors(stored, weight, preset=None, **weights):
    from compressed_tensors import quantization as q
    from compressed_tensors.compressors.base import compress_module, decompress_module

    layer = torch.nn.Linear(*weight.shape[::-1], bias=False).requires_grad_(False)
    layer.weight.copy_(weight)
    scheme = q.QuantizationScheme(targets=["Linear"], weights=q.QuantizationArgs(**weights))
    scheme = q.preset_name_to_scheme(preset, ["Linear"]) if preset else scheme
    config = q.QuantizationConfig(config_groups={"group_0": scheme}, format=stored)
    q.apply_quantization_config(torch.nn.Sequential(layer), config)
    calibrate(layer)
    compress_module(layer, stored)
    tensors = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
    decompress_module(layer, stored)
    return config.model_dump(mode="json"), tensors, layer.weight.data


def bitsandbytes(weight, nested):
    from bitsandbytes import functional
    from transformers import BitsAndBytesConfig

    config = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=nested
    )
    codes, state = functional.quantize_4bit(weight, compress_statistics=nested, quant_type="nf4")
    tensors = {f"weight.{name}": tensor for name, tensor in state.as_dict(packed=True).items()}
    return config.to_dict(), {"weight": codes, **tensors}, functional.dequantize_4bit(codes, state)


def modelopt(weight):
    tools = pytest.importorskip("modelopt.torch.quantization.qtensor", reason="needs ModelOpt")
    packed, scale, whole = tools.NVFP4QTensor.quantize(weight, 16)
    plain = packed.dequantize(torch.float32, scale=scale, double_scale=whole, block_sizes={-1: 16})
    tensors = {"weight": packed._quantized_data, "weight_scale": scale, "weight_scale_2": whole}
    return {"quant_method": "modelopt", "quant_algo": "NVFP4"}, tensors, plain


def renamed_for_modelopt(weight):
    """The same bytes as in compressed-tensors, with the inverse of its global scale."""
    _, tensors, plain = MAKERS["NVFP4"](weight)
    tensors = {
        "weight": tensors["weight_packed"],
        "weight_scale": tensors["weight_scale"],
        "weight_scale_2": 1 / tensors["weight_global_scale"][0],
        "input_scale": torch.tensor(1.0),
    }
    return {"quant_method": "modelopt", "quant_algo": "NVFP4"}, tensors, plain


def per_tensor_fp8(weight, scale_name, **config):
    scale = weight.abs().max() / 448
    codes = (weight / scale).to(torch.float8_e4m3fn)
    return config, {"weight": codes, scale_name: scale}, codes.float() * scale


def words(codes, bits):
    """Along the last axis, with the first code lowest."""
    shifts = torch.arange(0, 32, bits)
    return (codes.long().unflatten(-1, (-1, len(shifts))) << shifts).sum(-1).int()


def rounded(weight, bits, symmetric, ordered):
    """Codes, scales, zero points, each input's group, and the weight that they stand for."""
    count, most = weight.shape[1], 2**bits - 1
    order = torch.randperm(count, generator=torch.Generator().manual_seed(count))
    groups = (order if ordered else torch.arange(count)) // 32
    peaks = torch.stack([weight[:, groups == i].abs().amax(1) for i in groups.unique()], 1)
    scales, zeros = (peaks * 2.5 / most).half(), torch.full(peaks.shape, 2 ** (bits - 1))
    zeros += 0 if symmetric else torch.randint(-2, 2, peaks.shape)
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, most)
    return codes, scales, zeros, groups.int(), (codes - zeros[:, groups]) * scales[:, groups]


def gptq(weight, bits=4, sym=True, desc_act=False, checkpoint_format="gptq"):
    codes, scales, zeros, groups, plain = rounded(weight, bits, sym, desc_act)
    tensors = {"qweight": words(codes, bits).T, "scales": scales.T, "g_idx": groups}
    tensors["qzeros"] = words(zeros.T - int(checkpoint_format == "gptq"), bits)
    config = {
        "bits": bits,
        "sym": sym,
        "desc_act": desc_act,
        "checkpoint_format": checkpoint_format,
    }
    return {"quant_method": "gptq", "group_size": 32, **config}, tensors, plain


def ordered_pack(weight):
    """compressed-tensors no longer writes this."""
    codes, scales, _, groups, plain = rounded(weight, 4, symmetric=True, ordered=True)
    config = quantized.compressed(
        type="int", num_bits=4, strategy="group", group_size=32, actorder="group"
    )
    tensors = {"weight_packed": words(codes, 4), "weight_scale": scales, "weight_g_idx": groups}
    return config | {"format": "pack-quantized"}, tensors, plain


def awq_marlin(weight):
    return quantized.CONFIGS["awq"] | {"quant_method": "awq_marlin"}, *quantized.awq(weight)


pack = partial(compressed_tensors, "pack-quantized", strategy="group", group_size=32)
MAKERS = {
    "pack 4": partial(pack, num_bits=4),
    "pack 4 with zeros": partial(pack, num_bits=4, symmetric=False, group_size=64),
    "pack 8": partial(pack, num_bits=8, strategy="channel", group_size=None),
    "pack 8 with zeros": partial(pack, num_bits=8, symmetric=False),
    "pack in activation order": ordered_pack,
    "W8A8": partial(compressed_tensors, "int-quantized", preset="W8A8"),
    "int8 with zeros": partial(
        compressed_tensors, "int-quantized", strategy="channel", symmetric=False
    ),
    "per-tensor FP8": partial(compressed_tensors, "float-quantized", preset="FP8"),
    "FP8 by channel": partial(compressed_tensors, "float-quantized", preset="FP8_DYNAMIC"),
    "NVFP4": partial(compressed_tensors, "nvfp4-pack-quantized", preset="NVFP4"),
    "MXFP4": partial(compressed_tensors, "mxfp4-pack-quantized", preset="MXFP4A16"),
    "NF4": partial(bitsandbytes, nested=False),
    "nested NF4": partial(bitsandbytes, nested=True),
    "ModelOpt NVFP4": modelopt,
    "NVFP4 in ModelOpt's names": renamed_for_modelopt,
    "ModelOpt FP8": partial(per_tensor_fp8, scale_name="weight_scale", quant_algo="FP8"),
    "Mistral's FP8": partial(per_tensor_fp8, scale_name="weight_scale_inv", quant_method="fp8"),
    "GPTQ": gptq,
    "GPTQ with desc_act": partial(gptq, sym=False, desc_act=True),
    "GPTQ v2 in 8 bits": partial(gptq, bits=8, sym=False, checkpoint_format="gptq_v2"),
    "awq_marlin": awq_marlin,
}
