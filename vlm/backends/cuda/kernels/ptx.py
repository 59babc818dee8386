"""The few GPU instructions that Triton has no operation for. A *pair* is two 16-bit floats."""

import triton
import triton.language as tl


@triton.jit
def permute(low: tl.tensor, high: tl.tensor, picks: tl.tensor) -> tl.tensor:
    """Four of the eight bytes in `low` and `high`, as the lowest nibbles of `picks` number them."""
    code: tl.constexpr = "prmt.b32 $0, $1, $2, $3;"
    return tl.inline_asm_elementwise(code, "=r,r,r,r", [low, high, picks], tl.int32, True, 1)


@triton.jit
def and_or(x: tl.tensor, mask: tl.tensor, bits: tl.tensor) -> tl.tensor:
    """x & mask | bits, in one instruction."""
    code: tl.constexpr = "lop3.b32 $0, $1, $2, $3, 0xEA;"
    return tl.inline_asm_elementwise(code, "=r,r,r,r", [x, mask, bits], tl.int32, True, 1)


@triton.jit
def fma(a: tl.tensor, b: tl.tensor, c: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """a * b + c, on pairs."""
    kind: tl.constexpr = "bf16" if dtype == tl.bfloat16 else "f16"
    code: tl.constexpr = "fma.rn." + kind + "x2 $0, $1, $2, $3;"
    return tl.inline_asm_elementwise(code, "=r,r,r,r", [a, b, c], tl.int32, True, 1)


@triton.jit
def load(address: tl.tensor, ONCE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The four words at each address. Those that are read only ONCE stay out of the L1 cache."""
    kind: tl.constexpr = ".L1::no_allocate" if ONCE else ""  # with .nc, it may sink below a wait
    code: tl.constexpr = "ld.global" + kind + ".v4.b32 {$0, $1, $2, $3}, [$4];"
    return tl.inline_asm_elementwise(  # type: ignore[no-any-return]
        code, "=r,=r,=r,=r,l", [address], (tl.int32, tl.int32, tl.int32, tl.int32), False, 1
    )


@triton.jit
def mma(a: tl.tuple, b: tl.tuple, c: tl.tuple, dtype: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A warp's [16, 16] times [16, 8], plus `c`. Each tensor must have one element a thread.

    Number a warp's threads 4 * i + t. One holds, in `a`, a pair of the rows i and i + 8, and then
    another of each. In `b` it holds the matching two pairs of column i. In `c` it holds the
    columns 2 * t and 2 * t + 1 of row i, and then those of row i + 8.
    """
    kind: tl.constexpr = "bf16.bf16" if dtype == tl.bfloat16 else "f16.f16"
    operands: tl.constexpr = "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
    return tl.inline_asm_elementwise(  # type: ignore[no-any-return]
        "mma.sync.aligned.m16n8k16.row.col.f32." + kind + ".f32 " + operands,
        "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f",
        [a[0], a[1], a[2], a[3], b[0], b[1], c[0], c[1], c[2], c[3]],
        (tl.float32, tl.float32, tl.float32, tl.float32),
        False,
        1,
    )
