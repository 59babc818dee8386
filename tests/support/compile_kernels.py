"""Compiles the CUDA backend's kernels for a card that is not here, at published models' sizes.

Run as `python -m tests.support.compile_kernels 89 120`, without TRITON_INTERPRET. It calls the
backend's own operations, so it compiles the tiles that they choose, and runs nothing. It prints a
line of JSON for each kernel: the card, the kernel's name, and its bytes of shared memory.

It stops once Triton has laid out a kernel's shared memory. With VLM_COMPILE_FULLY=1 it goes on to
machine code, which takes ten times as long.
"""

import json
import os
import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
from triton._C.libtriton import ir, nvidia, passes
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend, get_ptx_version_from_options
from triton.runtime import JITFunction, driver

from tests.backends.test_other_cards import SHARED_MEMORY
from tests.support.kernels import GELU, Interpreted
from tests.support.layouts import paged_layout, state_layout
from vlm.backends.cuda.kernels.card import Card
from vlm.backends.reference.quantized import allocate
from vlm.backends.types import (
    FP8,
    Angles,
    AttentionShape,
    DeltaShape,
    DeltaWeights,
    Draw,
    Experts,
    HeadNorm,
    Router,
    Routes,
    Routing,
    Scaled,
)


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def floats(*shape):
    return empty(*shape, dtype=torch.float32)


def angles(rows, count):
    return Angles(floats(rows, count), floats(rows, count))


def quantized(code, *shape):
    return allocate(code, shape, 128, code == "int4", torch.device("cpu"), torch.bfloat16)


def attention(backend, cache_dtype):
    shapes = [AttentionShape(8, 2, dim, 1.0) for dim in (128, 256, 512)]
    for shape in [*shapes, AttentionShape(16, 1, 576, 1.0, latent=512)]:
        cache = empty(*shape.cache_shape(8, 16), dtype=cache_dtype)
        for layout in (paged_layout([9], [], 8), paged_layout([], [(0, 9)], 8)):
            queries = empty(layout.row_bounds[-1], shape.heads, shape.head_dim)
            backend.paged_attention(shape, 16).plan(layout)(queries, cache)


def attention_options(backend):
    shape = AttentionShape(8, 2, 128, 1.0, reply_window=4, sinks=True, cap=30.0, sharpens_from=1024)
    attend = backend.paged_attention(shape, 16).plan(paged_layout([9], [(0, 9)], 8))
    attend(empty(10, 8, 128), empty(*shape.cache_shape(8, 16)), floats(8))


def packed_attention(backend):
    for length, dim in ((64, 80), (200, 80), (200, 128)):
        attend = backend.packed_attention(np.array([length]))
        attend(empty(length, 3, 16, dim), angles(length, dim // 2))


def gated_delta(backend):
    shape = DeltaShape(16, 48, 128, 128, 4)
    weights = DeltaWeights(empty(shape.channels, 4), floats(48), empty(48), empty(128), 1e-6)
    conv, state = shape.state_shapes(1)
    run = backend.gated_delta(shape).plan(state_layout([(0, 1, {}), (0, 70, {})], 1))
    run(empty(71, 16480), weights, empty(*conv), floats(*state))


def experts(backend, weights, row_counts):
    for rows in row_counts:
        routes = Routes(empty(rows, 2, dtype=torch.int32), floats(rows, 2))
        backend.expert_product(routes, Experts(weights, weights))(empty(rows, 1024), weights, GELU)


def matmuls(backend):
    backend._capturing = True
    backend.gated_linear(empty(8, 2048), empty(4096, 2048), None)
    backend.gated_linear(empty(1280, 256), empty(2560, 256), None)
    backend.route(
        empty(4, 2048), Router(Routing(8, True, cap=30.0), empty(128, 2048), None, floats(128))
    )
    experts(backend, empty(8, 1024, 1024), [100, 1000])
    routes = Routes(empty(4, 2, dtype=torch.int32), floats(4, 2))
    limited = "quick_gelu", 7.0, empty(8, 1024), empty(8, 1024)
    mixture = Experts(empty(8, 1024, 1024), empty(8, 1024, 512), *limited, ranks=2)
    backend.mix(empty(4, 1024), routes, mixture, None)
    experts(backend, quantized("fp8", 8, 1024, 1024), [1000])
    for code, rows in (("nf4", 1), ("fp8", 64), ("int4", 128), ("int8", 2000)):
        backend.linear_quantized(empty(rows, 1024), quantized(code, 64, 1024), None, False)


def fp8_operations(backend):
    attention(backend, FP8)
    gate_up = Scaled(empty(8, 1024, 1024, dtype=FP8), floats(8, 1024, 1))
    experts(backend, gate_up, [1000])
    x = empty(2, 1024)
    backend.norm_fp8(x, x, floats(1024), 1e-6)
    backend.quantize(x)
    backend.gated_linear_fp8(x[:1], gate_up[0], None, GELU)


def without_tensor_cores(backend):
    x, gain, slots = empty(2, 5376), floats(5376), empty(2, dtype=torch.int64)
    backend.sandwich_norm(x, x, gain, gain, 1e-6)
    backend.gate(x, GELU)
    backend.clamped_gate(x, GELU, [(-1.0, 1.0)] * 3)
    backend.gated_linear(x[:1], empty(64, 5376), None, GELU)
    backend.sample(empty(2, 151936), [Draw()] * 2, empty(2, 151936, dtype=torch.int32), None)
    qkv, norm = empty(2, 12, 256), HeadNorm(floats(12, 256), 1e-6)
    backend.norm_heads(qkv, norm.weight, 1e-6)
    backend.rotate_and_store(qkv, angles(2, 32), empty(2, 1, 16, 2, 256), slots, norm)
    latent = empty(2, 16, 64), empty(2, 576), empty(512), 1e-6, angles(2, 32)
    backend.store_latent(*latent, empty(1, 1, 16, 1, 576), slots, empty(2, 16, 576))


class LaidOut(Exception):
    """Ends a compilation, with the kernel's bytes of shared memory."""


def lay_out(backend, module, metadata, options, capability):
    """The first passes of Triton's own `make_llir`."""
    manager, version = (
        ir.pass_manager(module.context),
        get_ptx_version_from_options(options, capability),
    )
    passes.convert.add_scf_to_cf(manager)
    nvidia.passes.ttgpuir.add_allocate_shared_memory_nv(manager, capability, version)
    manager.run(module, "lay_out")
    raise LaidOut(module.get_int_attr("ttg.shared"))


def absent_card(capability):
    """A backend whose kernels are compiled for that card and reported, and never run."""
    driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
            get_current_device=lambda: capability,  # Triton caches kernels by device
            get_current_stream=lambda device: None,
        )
    )

    seen = set()

    def report(function, grid, *given, **options):
        if function in seen and "num_stages" not in options:  # it has no tiles to choose among
            return
        seen.add(function)
        try:
            size = function.warmup(*given, grid=grid, **options).metadata.shared
        except LaidOut as ending:
            size = ending.args[0]
        name = f"{function.fn.__module__.rpartition('.')[2]}.{function.fn.__name__}"
        print(json.dumps([capability, name, size]), flush=True)

    JITFunction.__getitem__ = lambda function, grid: partial(report, function, grid)
    backend = Interpreted(torch.device("cpu"), torch.bfloat16)
    backend._card = Card(100, SHARED_MEMORY[capability], capability)
    backend._try_flashinfer = lambda *_: False
    return backend


def compile_for(capability):
    backend = absent_card(capability)
    attention(backend, torch.bfloat16)
    attention_options(backend)
    packed_attention(backend)
    gated_delta(backend)
    matmuls(backend)
    if capability >= 89:  # older cards have no FP8
        fp8_operations(backend)
    without_tensor_cores(backend)


if __name__ == "__main__":
    if os.environ.get("VLM_COMPILE_FULLY") != "1":
        CUDABackend.make_llir = lay_out
    for argument in sys.argv[1:]:
        compile_for(int(argument))
