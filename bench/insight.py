"""How near a cache's own estimate for other sizes comes to a replay at those sizes, and what it costs.

    python bench/insight.py [FOLDER] [--part accuracy|time|memory] [--json FILE]

Hit rates are the same on any machine. Only the part `time` needs a quiet one.
"""

import argparse
import json
import statistics
import time
from functools import cache
from pathlib import Path

import numpy as np
import psutil
import torch
from eviction import SPEC, TRACES
from index_contender import CACHED_SHARE, CONTEXT, Ours, conversations, turns
from rich.console import Console
from rich.table import Table

from hicache import FullAttention, ModelSpec, SlidingWindow
from hicache.bench.planning.bounds import ceiling_tokens
from hicache.bench.planning.simulation import Tiers, simulate
from hicache.bench.traces.reading import read_trace

SCALES = {"half": 0.5, "same": 1, "double": 2, "quadruple": 4}
_SHAPE = {"layers": 1, "tensors": {"kv": ((16,), torch.uint8)}}
WINDOWED = ModelSpec("trace", {"kv": FullAttention(**_SHAPE), "local": SlidingWindow(window=1024, **_SHAPE)})
# By trace: the blocks of the device, the host and a disk, and what differs from the defaults.
CACHES = {
    "conversation": [
        ((1708, 0, 0), ""),
        ((3416, 0, 0), ""),
        ((6832, 0, 0), ""),
        ((3416, 0, 0), "lru"),
        ((3416, 0, 0), "windows"),
        ((1708, 2562, 0), ""),
        ((854, 1280, 4270), ""),
    ],
    "agent": [
        ((2978, 0, 0), ""),
        ((5956, 0, 0), ""),
        ((2978, 0, 0), "lru"),
        ((2978, 0, 0), "windows"),
        ((2978, 4466, 0), ""),
        ((2978, 4466, 0), "write_back"),
        ((2978, 4466, 14890), ""),
    ],
}
VARIANTS = {
    "": {"spec": SPEC},
    "lru": {"spec": SPEC, "eviction_policy": "lru"},
    "write_back": {"spec": SPEC, "write_policy": "write_back"},
    "windows": {"spec": WINDOWED},
}


def accuracy(arguments):
    for name in arguments.traces:
        if not (path := arguments.folder / TRACES[name][0]).exists():
            print(f"{path} is absent, and is skipped. It is from {TRACES[name][1]}.")
            continue
        yield from _accuracy_on(name, read_trace(path, codec=None), arguments.rows)


def _accuracy_on(name, trace, rows):
    @cache
    def replay(blocks, variant):
        is_listed = (blocks, variant) in CACHES[name]
        return simulate(trace, tiers=Tiers(*blocks), estimates=is_listed, **VARIANTS[variant])

    for number, (blocks, variant) in enumerate(CACHES[name], 1):
        if rows and number not in rows:
            continue
        real = {
            size: sum(replay(tuple(int(scale * n) for n in blocks), variant).hit_tokens.values())
            for size, scale in SCALES.items()
        }
        real["unlimited"] = ceiling_tokens(trace)
        estimate = replay(blocks, variant).estimates[0]["hit_rate"]
        pairs = {size: (100 * estimate[size], 100 * hits / trace.input_tokens) for size, hits in real.items()}
        yield {
            "trace": name,
            "blocks": " + ".join(f"{count:,}" for count in blocks if count),
            "with": variant,
            **{size: f"{ours:.1f} ({replayed:.1f})" for size, (ours, replayed) in pairs.items()},
            "worst": round(max((ours - replayed for ours, replayed in pairs.values()), key=abs), 1),
        }


def _index(page, capacity, policy, is_on):
    ours = Ours(page, capacity, 0, policy)
    if not is_on:
        ours.index._core.stop_insight()
    return ours


def _times_us(requests, *settings):
    """For each request: of the scheduler's thread in the index's calls, and of all other threads."""
    ours = _index(*settings)
    others_ns = time.process_time_ns() - time.thread_time_ns()
    own_ns = sum(ours.serve(prompt, whole)[1] for prompt, whole in requests)
    others_ns = time.process_time_ns() - time.thread_time_ns() - others_ns
    ours.index.close()
    return own_ns / len(requests) / 1000, others_ns / len(requests) / 1000


def cost_in_time(arguments):
    """The conversations of bench/index.py, and prompts of 2,048 tokens that never hit."""
    texts = conversations(200)
    chats = list(turns(texts))
    unrelated = [(text[at : at + 2048],) * 2 for text in texts for at in range(1024, 30_000, 2048)]
    capacity = int(len(texts) * CONTEXT * CACHED_SHARE)
    for workload, requests, page, policy in (
        ("chats", chats, 16, "learned"),
        ("chats", chats, 64, "learned"),
        ("chats", chats, 16, "lru"),
        ("never hit", unrelated, 16, "learned"),
    ):
        rounds = []
        for number in range(arguments.rounds):
            order = (False, True) if number % 2 else (True, False)
            rounds.append({is_on: _times_us(requests, page, capacity, policy, is_on) for is_on in order})
        added = [100 * (each[True][0] / each[False][0] - 1) for each in rounds]
        low, middle, high = statistics.quantiles(added)
        yield {
            "workload": workload,
            "page": page,
            "policy": policy,
            "without, µs": round(statistics.median(each[False][0] for each in rounds), 1),
            "with, µs": round(statistics.median(each[True][0] for each in rounds), 1),
            "added, %": f"{middle:.1f} ({low:.1f} to {high:.1f})",
            "its own thread, µs": round(statistics.median(each[True][1] for each in rounds), 1),
        }


def cost_in_memory(_):
    """Prompts that never come back, in a small cache under `lru`, which itself remembers nothing."""
    ours, rng = _index(16, 1 << 16, "lru", True), np.random.default_rng(0)
    process = psutil.Process()
    before = process.memory_info().rss
    for served in range(1, 400_001):
        prompt = rng.integers(0, 128_000, 512)
        ours.serve(prompt, prompt)
        if served in (1000, 100_000, 200_000, 400_000):
            ours.index.stats()
            yield {"requests": served, "grown, MiB": (process.memory_info().rss - before) >> 20}


PARTS = {"accuracy": accuracy, "time": cost_in_time, "memory": cost_in_memory}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, nargs="?", default=Path("traces"))
    parser.add_argument("--part", choices=PARTS, default="accuracy")
    parser.add_argument("--traces", choices=CACHES, nargs="+", default=list(CACHES))
    parser.add_argument("--rows", type=int, nargs="+", help="Of each trace's table, from 1.")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--json", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    if rows := list(PARTS[arguments.part](arguments)):
        table = Table(*rows[0])
        for row in rows:
            table.add_row(*map(str, row.values()))
        Console(width=160).print(table)
    if arguments.json:
        arguments.json.write_text(json.dumps(rows, indent=2) + "\n")


if __name__ == "__main__":
    main()
