"""The kernels that vLLM's CPU runner calls. Importing the worker from here puts them in place.

In a batch, `idx_mapping` gives each request's row in the runner's state, and `query_start_loc` its tokens.
"""

from itertools import pairwise

import torch
from vllm import _cpu_ops as cpu_ops
from vllm.model_executor.layers.mamba.ops.cpu.causal_conv1d import causal_conv1d_update_torch
from vllm.v1.worker.cpu_worker import CPUWorker

__all__ = ["CPUWorker"]


def kernel(function):
    setattr(cpu_ops, function.__name__, function)


def requests(idx_mapping, query_start_loc):
    """Each request's place in the batch, its row, and the slice of its tokens."""
    chunks = (slice(*edges) for edges in pairwise(query_start_loc.tolist()))
    return [(i, row, chunk) for i, (row, chunk) in enumerate(zip(idx_mapping.tolist(), chunks, strict=False))]


@kernel
def gather_block_table_cpu(block_table, output, idx_mapping, num_blocks, num_reqs_padded):
    output[:num_reqs_padded].zero_()
    for i, row in enumerate(idx_mapping.tolist()):
        output[i, : num_blocks[row]] = block_table[row, : num_blocks[row]]


@kernel
def compute_slot_mapping_cpu(
    block_table,
    slot_mapping,
    idx_mapping,
    query_start_loc,
    positions,
    block_size,
    mapping_enabled,
    pad_slot_id,
):
    slot_mapping[:] = pad_slot_id
    for _, row, chunk in requests(idx_mapping, query_start_loc) if mapping_enabled else ():
        blocks = block_table[row][positions[chunk] // block_size]
        slot_mapping[chunk] = positions[chunk] % block_size + block_size * blocks


@kernel
def prepare_prefill_inputs_cpu(
    input_ids,
    next_prefill_tokens,
    idx_mapping,
    query_start_loc,
    all_token_ids,
    prefill_len,
    num_computed_tokens,
):
    for _, row, chunk in requests(idx_mapping, query_start_loc):
        if (done := num_computed_tokens[row]) < prefill_len[row]:
            input_ids[chunk] = all_token_ids[row, done:][: chunk.stop - chunk.start]


@kernel
def prepare_pos_seq_lens_cpu(idx_mapping, query_start_loc, num_computed_tokens, pos, seq_lens):
    seq_lens[:] = 0
    for i, row, chunk in requests(idx_mapping, query_start_loc):
        pos[chunk] = num_computed_tokens[row] + torch.arange(chunk.stop - chunk.start)
        seq_lens[i] = pos[chunk.stop - 1] + 1


@kernel
def combine_sampled_and_draft_tokens_cpu(
    input_ids, idx_mapping, last_sampled_tokens, query_start_loc, seq_lens, prefill_len, *drafts, **_
):
    rows = idx_mapping.long()
    last = query_start_loc[1 : len(rows) + 1].long() - 1
    decoding = seq_lens[: len(rows)] > prefill_len[rows]
    input_ids[last[decoding]] = last_sampled_tokens[rows[decoding]].flatten().to(input_ids.dtype)
    return last


@kernel
def post_update_cpu(
    idx_mapping,
    num_computed_tokens,
    last_sampled_tokens,
    output_bin_counts,
    sampled_tokens,
    num_sampled,
    num_rejected,
    query_start_loc,
    all_token_ids,
    total_len,
):
    for i, row, chunk in requests(idx_mapping, query_start_loc):
        if row >= 0:
            num_computed_tokens[row] += chunk.stop - chunk.start
            if num_sampled[i]:
                all_token_ids[row, total_len[row]] = last_sampled_tokens[row] = sampled_tokens[i, 0]
                total_len[row] += 1


@kernel
def gumbel_sample_cpu(logits, *_):
    return logits.argmax(dim=-1)


@kernel
def cpu_attn_get_scheduler_metadata(**_):
    """The attention below needs no plan."""


@kernel
def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slot_mapping, *_, **__):
    slots = slot_mapping[: len(key)]
    real, block_size = slots >= 0, key_cache.shape[2]
    for cache, new in ((key_cache, key), (value_cache, value)):
        cache[slots[real] // block_size, :, slots[real] % block_size] = new[real]


@kernel
def cpu_attention_with_kv_cache(
    query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, sliding_window, block_table, **_
):
    block_size = key_cache.shape[2]
    for i, (start, stop) in enumerate(pairwise(query_start_loc.tolist())):
        length = int(seq_lens[i])
        asking = torch.arange(length - (stop - start), length)[:, None]
        window = sliding_window if sliding_window > 0 else length
        # Blocks before the window are null, or another request's.
        seen = torch.arange(max(0, length - (stop - start) - window + 1), length)
        blocks = block_table[i].long()[seen // block_size]
        keys, values = (cache[blocks, :, seen % block_size] for cache in (key_cache, value_cache))
        heads_first = (tensor.transpose(0, 1)[None] for tensor in (query[start:stop], keys, values))
        is_whole = stop - start == length <= window  # It is several times as fast without a mask.
        mask = None if is_whole or stop - start == 1 else (seen <= asking) & (seen > asking - window)
        attended = torch.nn.functional.scaled_dot_product_attention(
            *heads_first, mask, is_causal=is_whole, scale=scale, enable_gqa=True
        )
        output[start:stop] = attended[0].transpose(0, 1)


def update_convolution(x, states, weight, bias, activation, rows, *_):
    own = states[rows].contiguous()
    result = causal_conv1d_update_torch(x[..., None], own, weight, bias, activation)
    states[rows] = own
    return result[..., 0]


torch.ops._C.causal_conv1d_update_cpu_vec = update_convolution
torch.ops._C.init_cpu_memory_env = lambda nodes: None
