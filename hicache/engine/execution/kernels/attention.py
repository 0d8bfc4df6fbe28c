"""Paged attention on a GPU: cuts a step into tiles and splits, and launches the programs.

The sequences of one token that lead a batch take the decode shape, and the rest the prefill shape. A decode
launch depends on nothing but their number, so a graph can replay it at any lengths.
"""

import functools
import itertools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hicache import PageTable, upload
from hicache.engine.execution.batch import FP8, UNSCALED, Batch, Scales
from hicache.engine.execution.kernels import fp8, programs

_MOST_SPLITS = 64
_LEAST_SPLIT_KEYS = 256  # A multiple of every shape's keys.
_LEAST_DECODE_SPLITS = 4  # Or one long sequence would hold up a large batch.
_NO_WINDOW = 2**31 - 1


class Gpu(NamedTuple):
    major: int
    multiprocessors: int


class Shape(NamedTuple):
    """The rows of a tile, the keys that it reads at once, and how Triton runs it."""

    rows: int
    keys: int
    warps: int
    stages: int
    """Keys are found through the page table, so it takes five to load one more tile of them ahead."""


def paged_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    table: PageTable,
    batch: Batch,
    *,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    scales: Scales = UNSCALED,
) -> Tensor:
    """See `Attention`."""
    query = query.contiguous()
    (tokens, heads, q_dim), (_, page_size, kv_heads, k_dim), v_dim = query.shape, keys.shape, values.shape[3]
    group, k_padded, v_padded = heads // kv_heads, _padded(k_dim), _padded(v_dim)
    gpu, pages = _describe(query.device), table.pages
    result = query.new_empty(tokens, heads, v_dim)

    def launch(first: int, end: int, shape: Shape, tiles: Tensor | None, count: int, splits: int) -> None:
        rows = (end - first) * heads
        parts = query.new_empty(rows * splits if splits > 1 else 1, v_dim, dtype=torch.float32)
        log_totals = parts.new_empty(len(parts))
        programs.attend[count * kv_heads, splits](
            *(query, fp8.as_bytes(keys), fp8.as_bytes(values), sinks, result, parts, log_totals, tiles),
            *(pages, table.starts, batch.step.offsets, batch.step.lengths),
            *(keys.stride(0), values.stride(0), pages.stride(0), first, window or _NO_WINDOW, float(scale)),
            *(*scales, softcap, q_dim > k_dim, keys.dtype == FP8 and gpu.major >= 9),
            *(page_size, kv_heads, group, k_dim, v_dim, k_padded, v_padded),
            *(shape.rows, shape.keys, _LEAST_SPLIT_KEYS),
            num_warps=shape.warps,
            num_stages=shape.stages,
            enable_fp_fusion=True,
        )
        if splits > 1:
            programs.merge[(rows,)](
                parts,
                log_totals,
                result,
                first * heads,
                splits,
                v_dim,
                v_padded,
                _MOST_SPLITS,
                num_warps=2,
                enable_fp_fusion=True,
            )

    if "decodes" not in batch.memo:
        batch.memo["decodes"] = len(list(itertools.takewhile(lambda count: count == 1, batch.counts)))
    decodes = batch.memo["decodes"]
    width_bytes = max(k_padded, v_padded) * query.itemsize
    with torch.cuda.device_of(query):  # Triton launches on the current device.
        if decodes:
            shape = _decode_shape(width_bytes)
            count = decodes * -(-group // shape.rows)
            splits = max(_LEAST_DECODE_SPLITS, 8 * gpu.multiprocessors // (count * kv_heads))
            launch(0, decodes, shape, None, count, _useful(splits, window or _NO_WINDOW))
        if decodes < tokens:
            shape = _prefill_shape(width_bytes, query.itemsize, gpu)
            if (plan := ("tiles", group, shape.rows)) not in batch.memo:
                batch.memo[plan] = _tiles(batch, decodes, group, shape.rows, query.device)
            tiles = batch.memo[plan]
            # A few new tokens after a long hit make too few tiles to fill the GPU.
            splits = 2 * gpu.multiprocessors // (len(tiles) * kv_heads)
            longest = min(max(batch.lengths[decodes:]), window or _NO_WINDOW)
            launch(decodes, tokens, shape, tiles, len(tiles), _useful(splits, longest))
    return result


def _decode_shape(width_bytes: int) -> Shape:
    return Shape(16, max(16, min(64, 16384 // width_bytes)), 4, 5 if width_bytes <= 1024 else 2)


def _prefill_shape(width_bytes: int, itemsize: int, gpu: Gpu) -> Shape:
    """Only Hopper and data-centre Blackwell are given more than 99 KiB of shared memory."""
    if itemsize > 2 or width_bytes > 512:
        return Shape(16, 16, 4, 2)
    if width_bytes > 256:
        return Shape(128, 32, 8, 5) if gpu.major == 9 else Shape(64, 32, 8, 2)
    return Shape(128, 64, 8, 5 if gpu.major in (9, 10) else 3)


def _tiles(batch: Batch, first: int, group: int, rows: int, device: torch.device) -> Tensor:
    """Each tile's sequence and first row. The longest go first, so that the short ones fill the gaps."""
    tiles = [
        (batch.lengths[sequence] - count + row // group, sequence, row)
        for sequence, count in enumerate(batch.counts[first:], first)
        for row in range(0, count * group, rows)
    ]
    ordered = [tile[1:] for tile in sorted(tiles, reverse=True)]
    return upload(np.array(ordered, np.int32).view(np.int64), device).view(torch.int32).view(-1, 2)


def _useful(splits: int, keys: int) -> int:
    return max(1, min(splits, _MOST_SPLITS, -(-keys // _LEAST_SPLIT_KEYS)))


def _padded(dim: int) -> int:
    return max(16, 1 << (dim - 1).bit_length())


@functools.cache
def _describe(device: torch.device) -> Gpu:
    properties = torch.cuda.get_device_properties(device)
    return Gpu(properties.major, properties.multi_processor_count)
