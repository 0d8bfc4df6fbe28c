# mypy: disable-error-code="import-untyped, untyped-decorator"
"""A gated delta layer's convolution and recurrence for a whole packed batch, in two launches.

Each program walks along one sequence, and reads and writes its part of that sequence's row of state once. The
null row is never written, since all the padding of a step shares it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hicache.engine.execution.batch import Batch

_CONV_TOKENS, _CONV_CHANNELS = 32, 64
_VALUES, _WARPS = 16, 1  # One warp sums over the keys without a barrier.
_NORM_EPSILON = tl.constexpr(1e-6)


def delta_rule(
    qkv: Tensor, beta: Tensor, decay: Tensor, weight: Tensor, conv: Tensor, recurrent: Tensor, batch: Batch
) -> Tensor:
    """See `DeltaRule`."""
    (tokens, channels), (_, heads, k_dim, v_dim) = qkv.shape, recurrent.shape
    k_heads, taps = (channels - heads * v_dim) // (2 * k_dim), conv.shape[2]
    offsets, rows, sequences = batch.step.offsets, batch.step.rows, len(batch.counts)
    convolved, result = qkv.new_empty(tokens, channels), qkv.new_empty(tokens, heads, v_dim)
    with torch.cuda.device_of(qkv):  # Triton launches on the current device.
        convolve[triton.cdiv(channels, _CONV_CHANNELS), sequences](
            *(qkv.contiguous(), weight, conv, convolved, offsets, rows, conv.stride(0)),
            *(channels, taps, triton.next_power_of_2(taps), _CONV_TOKENS, _CONV_CHANNELS),
        )
        recur[triton.cdiv(v_dim, _VALUES), heads, sequences](
            *(convolved, beta.contiguous(), decay.contiguous(), recurrent, result),
            *(offsets, rows, recurrent.stride(0)),
            *(k_heads, heads, k_dim, v_dim, triton.next_power_of_2(k_dim), _VALUES),
            num_warps=_WARPS,
        )
    return result


@triton.jit
def _inputs_at(
    inputs: tl.tensor,
    state: tl.tensor,
    times: tl.tensor,
    wanted: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tensor:
    """Those before the step's first token are in the state."""
    new = tl.load(inputs + times * CHANNELS, mask=wanted & (times >= 0), other=0.0)
    old = tl.load(state + TAPS + times, mask=wanted & (times < 0), other=0.0)
    return new.to(tl.float32) + old.to(tl.float32)


@triton.jit(do_not_specialize=["offsets", "rows"])
def convolve(
    inputs: tl.tensor,  # [tokens, CHANNELS]
    weight: tl.tensor,  # [CHANNELS, TAPS]
    state: tl.tensor,  # [rows, CHANNELS, TAPS], strided across rows: each channel's last inputs
    result: tl.tensor,  # [tokens, CHANNELS]
    offsets: tl.tensor,
    rows: tl.tensor,
    state_stride: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    TAPS_PADDED: tl.constexpr,
    TOKENS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Each channel's causal convolution, then SiLU. The grid is (channels / WIDTH, sequences)."""
    sequence = tl.program_id(1)
    offset, row = tl.load(offsets + sequence), tl.load(rows + sequence)
    count = tl.load(offsets + sequence + 1) - offset
    channels = (tl.program_id(0) * WIDTH + tl.arange(0, WIDTH))[None, :]
    real = channels < CHANNELS
    inputs += offset.to(tl.int64) * CHANNELS + channels
    result += offset.to(tl.int64) * CHANNELS + channels
    state += row * state_stride + channels * TAPS
    for first in range(0, count, TOKENS):
        times = (first + tl.arange(0, TOKENS))[:, None]
        wanted = real & (times < count)
        total = tl.zeros([TOKENS, WIDTH], tl.float32)
        for tap in tl.static_range(TAPS):
            factor = tl.load(weight + channels * TAPS + tap, mask=real, other=0.0).to(tl.float32)
            total += factor * _inputs_at(inputs, state, times + (tap + 1 - TAPS), wanted, CHANNELS, TAPS)
        activated = total / (1 + tl.exp(-total))
        tl.store(result + times * CHANNELS, activated.to(result.dtype.element_ty), mask=wanted)
    taps = tl.arange(0, TAPS_PADDED)[:, None]
    last = _inputs_at(inputs, state, count - TAPS + taps, real & (taps < TAPS), CHANNELS, TAPS)
    tl.debug_barrier()  # Other threads may still be reading the old state.
    if row != 0:
        tl.store(state + taps, last.to(state.dtype.element_ty), mask=real & (taps < TAPS))


@triton.jit(do_not_specialize=["offsets", "rows"])
def recur(
    qkv: tl.tensor,  # [tokens, channels]: the heads' queries, then their keys, then their values
    beta: tl.tensor,  # [tokens, HEADS]
    decay: tl.tensor,  # [tokens, HEADS], as a logarithm
    state: tl.tensor,  # [rows, HEADS, K_DIM, V_DIM], strided across rows
    result: tl.tensor,  # [tokens, HEADS, V_DIM]
    offsets: tl.tensor,
    rows: tl.tensor,
    state_stride: tl.tensor,
    K_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    K_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    K_PADDED: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    """The delta rule, token by token. The grid is (V_DIM / VALUES, HEADS, sequences)."""
    channels: tl.constexpr = 2 * K_HEADS * K_DIM + HEADS * V_DIM
    head, sequence = tl.program_id(1), tl.program_id(2)
    begin, end = tl.load(offsets + sequence), tl.load(offsets + sequence + 1)
    row = tl.load(rows + sequence)
    ks = tl.arange(0, K_PADDED)[:, None]
    vs = (tl.program_id(0) * VALUES + tl.arange(0, VALUES))[None, :]
    queries = qkv + head // (HEADS // K_HEADS) * K_DIM + ks
    keys = queries + K_HEADS * K_DIM
    values = qkv + 2 * K_HEADS * K_DIM + head * V_DIM + vs
    state += row * state_stride + (head * K_DIM + ks) * V_DIM + vs
    memory = tl.load(state, mask=(ks < K_DIM) & (vs < V_DIM), other=0.0).to(tl.float32)
    for token in tl.range(begin, end, num_stages=4):
        at = tl.cast(token, tl.int64)
        q = tl.load(queries + at * channels, mask=ks < K_DIM, other=0.0).to(tl.float32)
        k = tl.load(keys + at * channels, mask=ks < K_DIM, other=0.0).to(tl.float32)
        v = tl.load(values + at * channels, mask=vs < V_DIM, other=0.0).to(tl.float32)
        q *= tl.rsqrt((tl.sum(q * q) + _NORM_EPSILON) * K_DIM)
        k *= tl.rsqrt(tl.sum(k * k) + _NORM_EPSILON)
        memory *= tl.exp(tl.load(decay + at * HEADS + head).to(tl.float32))
        error = v - tl.sum(memory * k, 0, keep_dims=True)
        memory += k * (error * tl.load(beta + at * HEADS + head).to(tl.float32))
        output = tl.sum(memory * q, 0, keep_dims=True).to(result.dtype.element_ty)
        tl.store(result + (at * HEADS + head) * V_DIM + vs, output, mask=vs < V_DIM)
    if row != 0:
        tl.store(state, memory.to(state.dtype.element_ty), mask=(ks < K_DIM) & (vs < V_DIM))
