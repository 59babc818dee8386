"""The instructions of `kernels/ptx.py` for Triton's interpreter, as the PTX manual defines them."""

import ctypes

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


def floats(words, code):
    dtype = torch.bfloat16 if "bf16" in code else torch.float16
    return torch.tensor(words.ravel()).view(dtype).view(*words.shape, 2)


def prmt(code, low, high, picks):
    pool = np.stack([low, high], -1).view(np.uint8)
    index = picks[..., None] >> np.arange(0, 16, 4) & 15
    assert index.max() < 8  # the top bit would spread a sign
    return [np.take_along_axis(pool, index, -1).view(np.int32)[..., 0]]


def lop3(code, x, mask, bits):
    assert "0xEA" in code  # the truth table of a & b | c
    return [x & mask | bits]


def fma(code, *operands):
    a, b, c = (floats(x, code) for x in operands)
    return [(a.double() * b.double() + c.double()).to(a.dtype).view(torch.int32).numpy()[..., 0]]


def ld(code, addresses):
    assert not (addresses % 16).any()
    read = b"".join(ctypes.string_at(int(address), 16) for address in addresses)
    return list(np.frombuffer(read, np.int32).reshape(-1, 4).T)


def mma(code, *operands):
    a0, a1, a2, a3, b0, b1 = (floats(x, code).float().view(-1, 8, 8) for x in operands[:6])
    halves = (a0 @ b0.mT + a2 @ b1.mT).view(-1, 2), (a1 @ b0.mT + a3 @ b1.mT).view(-1, 2)
    return [c + halves[i // 2][:, i % 2].numpy() for i, c in enumerate(operands[6:])]


def emulate(builder, code, constraints, values, types, *_):
    instruction = globals()[code.partition(".")[0]]
    operands = np.broadcast_arrays(*(value.data for value in values))
    operands = [
        np.array(x, np.int32 if x.dtype == np.uint32 else None, order="C") for x in operands
    ]
    results = [
        TensorHandle(np.array(x, ndmin=1), tl.float32 if x.dtype == np.float32 else tl.int32)
        for x in instruction(code, *operands)
    ]
    return type("Results", (), {"get_result": staticmethod(results.__getitem__)})


InterpreterBuilder.create_inline_asm = emulate
