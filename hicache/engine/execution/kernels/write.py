# mypy: disable-error-code="import-untyped, untyped-decorator"
"""Writes a step's keys and values into their pages, with one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hicache import PageTable
from hicache.engine.execution.batch import UNSCALED, Batch, Scales
from hicache.engine.execution.kernels import fp8


def write_pages(
    key: Tensor,
    value: Tensor,
    keys: Tensor,
    values: Tensor,
    table: PageTable,
    batch: Batch,
    scales: Scales = UNSCALED,
) -> None:
    """See `Write`."""
    tokens, heads, k_dim = key.shape
    k_row, v_row = heads * k_dim, heads * value.shape[2]
    with torch.cuda.device_of(key):  # Triton launches on the current device.
        write[(tokens,)](
            *(key.contiguous(), value.contiguous(), fp8.as_bytes(keys), fp8.as_bytes(values), table.slots),
            *(keys.stride(0), values.stride(0), 1 / scales[0], 1 / scales[1], keys.shape[1]),
            *(k_row, v_row, triton.next_power_of_2(max(k_row, v_row))),
        )


@triton.jit(do_not_specialize=["slots"])
def write(
    key: tl.tensor,  # [tokens, K_ROW]
    value: tl.tensor,  # [tokens, V_ROW]
    keys: tl.tensor,  # [blocks, PAGE_SIZE, K_ROW], strided across blocks
    values: tl.tensor,  # [blocks, PAGE_SIZE, V_ROW], likewise
    slots: tl.tensor,
    keys_stride: tl.tensor,
    values_stride: tl.tensor,
    k_factor: tl.tensor,
    v_factor: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    K_ROW: tl.constexpr,
    V_ROW: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token)
    block, within = slot // PAGE_SIZE, slot % PAGE_SIZE
    at = tl.arange(0, PADDED)
    k = tl.load(key + token * K_ROW + at, mask=at < K_ROW)
    v = tl.load(value + token * V_ROW + at, mask=at < V_ROW)
    if keys.dtype.element_ty == tl.uint8:
        k = fp8.encode(k.to(tl.float32) * k_factor)
        v = fp8.encode(v.to(tl.float32) * v_factor)
    tl.store(keys + block * keys_stride + within * K_ROW + at, k, mask=at < K_ROW)
    tl.store(values + block * values_stride + within * V_ROW + at, v, mask=at < V_ROW)
