"""One side of bench/stores.py, in a process of its own: `stores_contender.py LIBRARY URL TOKENS [OPTION]`.

For each seed on its input, it stores an engine's KV, wipes the tensor, loads the KV back, and prints the
seconds of both. Each side hashes its tokens and looks them up within that time.
"""

import faulthandler
import hashlib
import json
import os
import sys
import time
import traceback

import numpy as np
import torch

LAYERS, HEADS, HEAD_DIM, PAGE = 30, 3, 64, 16  # SmolLM2-135M
TOKEN_BYTES = 2 * LAYERS * HEADS * HEAD_DIM * 2


def token_ids(seed, count):
    return np.random.default_rng(seed).integers(0, 49_000, count, np.int32)


def prefix_hashes(tokens):
    hashes = [b""]
    for page in tokens.reshape(-1, PAGE):
        hashes.append(hashlib.sha256(hashes[-1] + page.tobytes()).digest())
    return hashes[1:]


def spec():
    from hicache import FullAttention, ModelSpec

    kv = FullAttention(layers=LAYERS, kv_heads=HEADS, head_dim=HEAD_DIM, dtype=torch.bfloat16)
    return ModelSpec("bench", {"kv": kv})


def hicache(url, kv):
    from hicache import Worker
    from hicache.orders import Lookup, Read, Write

    pages = kv.view(2, LAYERS, -1, PAGE, HEADS, HEAD_DIM)
    blocks = list(range(1, pages.shape[2]))
    worker = Worker(
        spec(),
        page_size=PAGE,
        device_blocks=len(blocks),
        host_blocks=0,
        max_running=1,
        store=url,
        buffers={"kv": {layer: {"k": pages[0, layer], "v": pages[1, layer]} for layer in range(LAYERS)}},
    )

    def run(order):
        worker.submit([order])
        [done] = worker.completions(60)
        assert done.pages == len(blocks), done

    def write(tokens):
        run(Write(1, "bench", "kv", b"".join(prefix_hashes(tokens)), blocks, [], overwrite=False))

    def read(tokens):
        hashes = b"".join(prefix_hashes(tokens))
        run(Lookup(2, "bench", hashes, {"kv": bytes(len(blocks))}))
        run(Read(3, "bench", "kv", hashes, blocks, []))

    return write, read


def lmcache(url, kv, *options):
    from lmcache.inprocess.v1.cache_engine import LMCacheEngineBuilder
    from lmcache.inprocess.v1.config import LMCacheEngineConfig
    from lmcache.inprocess.v1.gpu_connector.mock_gpu_connector import MockGPUConnector
    from lmcache.inprocess.v1.metadata import LMCacheMetadata

    rows, chunk = kv[:, :, PAGE:], (LAYERS, 2, 256, HEADS, HEAD_DIM)

    class Connector(MockGPUConnector):
        """The cheapest that there can be: one strided copy for each chunk."""

        def batched_from_gpu(self, chunks, starts, ends, **_):
            for memory, start, end in zip(chunks, starts, ends, strict=True):
                memory.tensor.copy_(rows[:, :, start:end])

        def batched_to_gpu(self, chunks, starts, ends, **_):
            for memory, start, end in zip(chunks, starts, ends, strict=True):
                rows[:, :, start:end].copy_(memory.tensor)

    backend = {"remote_url": url} if "://" in url else {"local_disk": url, "max_local_disk_size": 64}
    backend["extra_config"] = {"save_chunk_meta": False} | dict.fromkeys(options, True) if options else None
    staging_gib = 3 * kv.nbytes / 2**30
    engine = LMCacheEngineBuilder.get_or_create(
        "bench",
        LMCacheEngineConfig.from_defaults(
            chunk_size=256, local_cpu=False, max_local_cpu_size=staging_gib, **backend
        ),
        LMCacheMetadata("bench", 1, 1, 0, 0, torch.bfloat16, chunk),
        Connector(chunk),
        lambda *_: None,
        lambda value, *_: value,
    )
    engine.post_init()

    def write(tokens):
        ids, deadline = tokens.tolist(), time.monotonic() + 60
        engine.store(ids)
        while engine.lookup(ids) < len(ids):
            assert time.monotonic() < deadline
            time.sleep(0.002)

    def read(tokens):
        assert engine.retrieve(tokens.tolist()).all()

    return write, read


def timed(function, *arguments):
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


def main(library, url, count, *options):
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Whatever a library prints is no answer.
    # The first page is hicache's null block.
    kv = torch.empty(2, LAYERS, PAGE + int(count), HEADS * HEAD_DIM, dtype=torch.bfloat16)
    kv.view(torch.int64).random_()
    write, read = {"hicache": hicache, "lmcache": lmcache}[library](url, kv, *options)
    original = kv[:, :, PAGE:].view(torch.int16).clone()
    for seed in sys.stdin:
        faulthandler.dump_traceback_later(120, exit=True)
        tokens = token_ids(int(seed), int(count))
        write_s = timed(write, tokens)
        kv.zero_()
        read_s = timed(read, tokens)
        assert torch.equal(kv[:, :, PAGE:].view(torch.int16), original)
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps([write_s, read_s]), file=answers)


if __name__ == "__main__":
    # LMCache's threads would keep the process, however it ends.
    try:
        main(*sys.argv[1:])
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
