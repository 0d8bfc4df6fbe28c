# mypy: disable-error-code="import-untyped, untyped-decorator"
"""e4m3 in Triton, as bytes. Triton has the type only from Ada on, and an A100 needs it too."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hicache.engine.execution.batch import FP8


def as_bytes(pool: Tensor) -> Tensor:
    """How a program is given a pool. It takes bytes for fp8."""
    return pool.view(torch.uint8) if pool.dtype == FP8 else pool


@triton.jit
def encode(numbers: tl.tensor) -> tl.tensor:
    """From float32, with torch's very bits: to the nearest, ties to even, and at most 448."""
    size = tl.minimum(tl.abs(numbers), 448.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - ((127 - 7) << 3)
    # The last place of 2**14 is worth 2**-9, the step of the subnormals, so this sum rounds to them.
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF
    code = tl.where(numbers != numbers, 0x7F, tl.where(size < 0.015625, subnormal, normal))
    return (code | ((numbers.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)


@triton.jit
def decode(codes: tl.tensor, dtype: tl.constexpr, NATIVE: tl.constexpr) -> tl.tensor:
    """Exact, in each of the engine's dtypes."""
    if NATIVE:
        numbers = codes.to(tl.float8e4nv, bitcast=True).to(dtype)
    else:
        wide = codes.to(tl.uint16)
        size = (wide & 0x7F) << 7
        bits = ((wide & 0x80) << 8) | tl.where(size == 0x7F << 7, 0x7E00, size).to(tl.uint16)
        numbers = (bits.to(tl.float16, bitcast=True) * 256.0).to(dtype)  # The exponents' biases differ by 8.
    return numbers
