# mypy: disable-error-code="import-untyped, untyped-decorator"
"""The Triton programs of paged attention. `attention.py` launches them.

A row is one query head of one token. A tile is consecutive rows of one sequence and one KV head, so a group
of heads reads its keys once. A split is a range of the keys that a tile reads. No program loads a key that
its tile may not read: leftovers may be NaN, and pages behind a window are gone. Scores are in base 2.
"""

import triton
import triton.language as tl

from hicache.engine.execution.kernels import fp8

_LOG2_E = tl.constexpr(1.4426950408889634)
_LOWEST = tl.constexpr(-1e30)  # Finite, so that a row which has seen no key yet gives no NaN.


@triton.jit
def _load_rows(rows: tl.tensor, DIM: tl.constexpr, PADDED: tl.constexpr) -> tl.tensor:
    columns = tl.arange(0, PADDED)[None, :]
    if DIM == PADDED:
        result = tl.load(rows[:, None] + columns)
    else:
        result = tl.load(rows[:, None] + columns, mask=columns < DIM, other=0)
    return result


# What changes from step to step is not specialised on, so that nothing compiles after the start.
@triton.jit(do_not_specialize=["pages", "pages_stride", "window", "first_token"])
def attend(
    query: tl.tensor,  # [tokens, heads, K_DIM], or K_DIM + V_DIM if the values are a LATENT
    keys: tl.tensor,  # [blocks, PAGE_SIZE, KV_HEADS, K_DIM], strided across blocks
    values: tl.tensor,  # [blocks, PAGE_SIZE, KV_HEADS, V_DIM], likewise
    sinks: tl.tensor,  # [heads], or None
    result: tl.tensor,  # [tokens, heads, V_DIM], written if there is one split
    parts: tl.tensor,  # [tokens from first_token, heads, splits, V_DIM], written if there are more
    log_totals: tl.tensor,  # [tokens from first_token, heads, splits]: the log of each part's weight
    tiles: tl.tensor,  # [tiles, 2]: sequence and first row. None if each sequence has one token.
    pages: tl.tensor,
    starts: tl.tensor,
    offsets: tl.tensor,
    lengths: tl.tensor,
    keys_stride: tl.tensor,
    values_stride: tl.tensor,
    pages_stride: tl.tensor,
    first_token: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    k_scale: tl.tensor,
    v_scale: tl.tensor,
    SOFTCAP: tl.constexpr,
    LATENT: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    K_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    K_PADDED: tl.constexpr,
    V_PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    LEAST_SPLIT: tl.constexpr,
) -> None:
    """One tile over one split. The grid is (tiles * KV_HEADS, splits)."""
    tile, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    split, splits = tl.program_id(1), tl.num_programs(1)
    if tiles is None:
        sequence = tile // ((GROUP + ROWS - 1) // ROWS)
        first_row = tile % ((GROUP + ROWS - 1) // ROWS) * ROWS
    else:
        sequence = tl.load(tiles + 2 * tile)
        first_row = tl.load(tiles + 2 * tile + 1)
    offset = tl.load(offsets + sequence)
    count = tl.load(offsets + sequence + 1) - offset
    cached = tl.load(lengths + sequence) - count
    start = tl.load(starts + sequence)
    pages += sequence.to(tl.int64) * pages_stride

    # Rows and keys beyond the end repeat the last one, which spares their loads a mask.
    last_row = tl.minimum(first_row + ROWS, count * GROUP) - 1
    rows = tl.minimum(first_row + tl.arange(0, ROWS), last_row)
    positions = cached + rows // GROUP
    heads = kv_head * GROUP + rows % GROUP
    lowest, highest = cached + first_row // GROUP, cached + last_row // GROUP

    begin = tl.maximum(lowest - window + 1, 0)
    span = tl.maximum(tl.cdiv(highest + 1 - begin, splits * KEYS) * KEYS, LEAST_SPLIT)
    begin += split * span
    end = tl.minimum(begin + span, highest + 1)

    index = (offset + rows // GROUP).to(tl.int64) * (KV_HEADS * GROUP) + heads
    query += index * (K_DIM + V_DIM if LATENT else K_DIM)
    q = _load_rows(query, K_DIM, K_PADDED)
    if LATENT:
        absorbed = _load_rows(query + K_DIM, V_DIM, V_PADDED)
    # fp8 is used as it is stored. Its scales go on the scores and on the result, which are far smaller.
    SCALED: tl.constexpr = keys.dtype.element_ty == tl.uint8
    if SCALED:
        scale *= v_scale if LATENT else k_scale
    peak = tl.full([ROWS], _LOWEST, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    if sinks is not None:
        sink = tl.where(split == 0, tl.load(sinks + heads).to(tl.float32) * _LOG2_E, -float("inf"))
        peak = tl.maximum(peak, sink)
        total = tl.exp2(sink - peak)
    mix = tl.zeros([ROWS, V_PADDED], tl.float32)
    for first in range(begin, end, KEYS):
        at = tl.minimum(first + tl.arange(0, KEYS), end - 1) - start
        at = at.to(tl.uint32)  # Divides by a shift, where a signed number needs fixing up.
        blocks = tl.load(pages + at // PAGE_SIZE).to(tl.int64)
        within = (at % PAGE_SIZE).to(tl.int32) * KV_HEADS + kv_head
        k = _load_rows(keys + blocks * keys_stride + within * K_DIM, K_DIM, K_PADDED)
        v = _load_rows(values + blocks * values_stride + within * V_DIM, V_DIM, V_PADDED)
        if SCALED:
            k, v = fp8.decode(k, q.dtype, NATIVE_FP8), fp8.decode(v, q.dtype, NATIVE_FP8)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if LATENT:
            if SCALED:
                scores *= k_scale / v_scale
            scores = tl.dot(absorbed, tl.trans(v), scores, input_precision="ieee")
        if SOFTCAP is None:
            scores *= scale * _LOG2_E
        else:
            tanh = 1 - 2 / (1 + tl.exp2(scores * (scale * (2 * _LOG2_E / SOFTCAP))))
            scores = tanh * (SOFTCAP * _LOG2_E)
        if (first + KEYS > lowest + 1) | (first <= highest - window):
            distance = (positions - first)[:, None] - tl.arange(0, KEYS)[None, :]
            scores = tl.where((distance >= 0) & (distance < window), scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        mix = tl.dot(weights.to(v.dtype), v, mix * decay[:, None], input_precision="ieee")
        peak = new_peak

    mix *= tl.where(total == 0, 0.0, (v_scale if SCALED else 1) / total)[:, None]
    columns = tl.arange(0, V_PADDED)[None, :]
    real = first_row + tl.arange(0, ROWS) <= last_row
    stored = real[:, None] & (columns < V_DIM)
    if splits == 1:
        tl.store(result + index[:, None] * V_DIM + columns, mix.to(result.dtype.element_ty), mask=stored)
    else:
        index = (index - first_token * (KV_HEADS * GROUP)) * splits + split
        tl.store(log_totals + index, peak + tl.log2(total), mask=real)
        if begin < end:
            tl.store(parts + index[:, None] * V_DIM + columns, mix, mask=stored)


@triton.jit(do_not_specialize=["first_row", "splits"])
def merge(
    parts: tl.tensor,
    log_totals: tl.tensor,
    result: tl.tensor,
    first_row: tl.tensor,
    splits: tl.tensor,
    V_DIM: tl.constexpr,
    V_PADDED: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
) -> None:
    """The mean of one row's parts, by their weights. A part without weight was never written."""
    row = tl.program_id(0).to(tl.int64)
    every = tl.arange(0, MOST_SPLITS)
    logs = tl.load(log_totals + row * splits + every, mask=every < splits, other=-float("inf"))
    peak = tl.max(logs, 0)
    total = tl.sum(tl.exp2(logs - peak), 0)
    columns = tl.arange(0, V_PADDED)
    mix = tl.zeros([8, V_PADDED], tl.float32)
    for first in range(0, splits, 8):
        some = first + tl.arange(0, 8)[:, None]
        log = tl.load(log_totals + row * splits + some, mask=some < splits, other=-float("inf"))
        written = (log != -float("inf")) & (columns[None, :] < V_DIM)
        part = tl.load(parts + (row * splits + some) * V_DIM + columns[None, :], mask=written, other=0.0)
        mix += part * tl.exp2(log - peak)
    mean = (tl.sum(mix, 0) / total).to(result.dtype.element_ty)
    tl.store(result + (first_row + row) * V_DIM + columns, mean, mask=columns < V_DIM)
