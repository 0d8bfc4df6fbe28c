"""A tensor-parallel engine. Each rank computes and caches its own heads, and all make the same calls.

python examples/tensor_parallel.py
"""

import os
from tempfile import TemporaryDirectory

import torch
import torch.distributed as dist
from toy_model import HEAD_DIM, HEADS, LAYERS, PROMPT, SPEC, generate

from hicache import FullAttention, HiCache, ModelSpec


def serve(rank, ranks, folder):
    """Run one prompt cold, and then from each tier. Returns the logits of each run."""
    heads = range(rank * HEADS // ranks, (rank + 1) * HEADS // ranks)
    shard = FullAttention(
        layers=LAYERS, first_head=heads.start, kv_heads=len(heads), head_dim=HEAD_DIM, dtype=torch.float32
    )
    with HiCache(
        ModelSpec(SPEC.identity, {"kv": shard}),
        group=dist.group.WORLD,
        device_size="1024tok",
        host_size="4096tok",
        store=f"disk://{folder}/store?size=16MiB",
        prefetch_policy="wait_complete",  # This model is so small that recomputing could be faster.
    ) as cache:
        logits = []
        for emptied in ([], [], ["device"], ["device", "host"]):
            cache.evict(emptied)
            logits.append(generate(cache, cache.buffers("kv"), PROMPT, heads=heads, join=dist.all_reduce))
        return torch.stack(logits)


def main(rank, ranks, folder):
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=ranks)
    serve(rank, ranks, folder)
    dist.destroy_process_group()


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(main, (2, folder), nprocs=2)
