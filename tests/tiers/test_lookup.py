"""A lookup finds what a brute-force search finds, in few probes."""

import random

import pytest
import torch

from hicache import FullAttention, ModelSpec, RecurrentState, SlidingWindow
from hicache.orders import Lookup
from hicache.tiers.jobs.lookup import find_boundary
from tests.tiers.harness import hashes

SHAPE = {"layers": 1, "tensors": {"x": ((1,), torch.half)}}
COMPONENTS = {
    "kv": FullAttention(**SHAPE),
    "draft": FullAttention(**SHAPE),
    "near": SlidingWindow(window=4, **SHAPE),
    "far": SlidingWindow(window=21, **SHAPE),
    "state": RecurrentState(**SHAPE),
}
NEEDED = {"near": 1, "far": 5, "state": 1}


def look_up(pages, resident, stored):
    probes = []

    def probe(name, asked):
        yield None
        probes.append([(name, page) for page in asked])
        return [page in stored[name] for page in asked]

    flags = {name: bytes(page in resident[name] for page in range(pages)) for name in stored}
    spec = ModelSpec("m", {name: COMPONENTS[name] for name in stored})
    search = find_boundary(Lookup(1, "m", hashes(pages), flags), spec, 4, probe)
    with pytest.raises(StopIteration) as end:
        while True:
            next(search)
    return end.value.value, probes


def deepest(pages, present, names):
    return max(
        boundary
        for boundary in range(pages + 1)
        if all(present[n] >= set(range(max(0, boundary - NEEDED.get(n, pages)), boundary)) for n in names)
    )


def test_it_agrees_with_brute_force_and_asks_nothing_twice():
    partial_hits = 0
    for seed in range(400):
        rng = random.Random(seed)
        pages, names = rng.choice([0, 1, 7, 100]), rng.sample(list(COMPONENTS), rng.randint(1, 5))
        odds = {name: rng.choice([0.1, 0.7, 1] if name in NEEDED else [0.98, 1]) for name in names}
        stored = {name: {p for p in range(pages) if rng.random() < odds[name]} for name in names}
        resident = {name: {p for p in range(pages) if rng.random() < 0.2} for name in names}
        present = {name: stored[name] | resident[name] for name in names}
        full = [name for name in names if name not in NEEDED]

        (boundary, seen), probes = look_up(pages, resident, stored)

        assert boundary == deepest(pages, present, names), seed
        assert seen == (deepest(pages, present, full) if full else 0), seed
        asked = [key for batch in probes for key in batch]
        assert len(asked) == len(set(asked)) and not any(page in resident[name] for name, page in asked)
        partial_hits += 0 < boundary < seen
    assert partial_hits > 20


@pytest.mark.parametrize(("kv_pages", "most_keys", "most_calls"), [(0, 32, 1), (5000, 7000, 9)])
def test_probes_are_bounded(kv_pages, most_keys, most_calls):
    stored = {"kv": set(range(kv_pages)), "state": {4990}}
    (boundary, _), probes = look_up(20_000, {"kv": (), "state": ()}, stored)
    assert boundary == (4991 if kv_pages else 0)
    assert sum(map(len, probes)) <= most_keys and len(probes) <= most_calls
    assert max(map(len, probes)) <= 2048
