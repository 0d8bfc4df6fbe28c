import math
import random

import pytest
import torch

from hicache.bench.planning.bounds import belady_tokens, ceiling_tokens
from hicache.bench.traces.reading import read_trace
from hicache.engine import Model
from hicache.engine.model.shapes import describe_model
from tests.bench.traffic import chats, request, save
from tests.engine.models import FAMILIES, tiny_model
from tests.rig.model import tiers

PAGE_BYTES = 512 * 4 * 2 * 2 * 16 * 4  # Of the tiny Llama: tokens, layers, k and v, heads, width, float32.


def config_only(folder, family="llama"):
    tiny_model(family).config.save_pretrained(folder)
    return folder


def slow_hits(records, capacity, rank):
    """Hit tokens when the leaf of the lowest `rank(prefix, requests, now)` is always evicted."""
    paths = [tuple(r["hash_ids"][: min(capacity, r["input_length"] // 512)]) for r in records]
    requests = [{path[:end] for end in range(1, len(path) + 1)} for path in paths]
    cached, hits = set(), 0
    for now, prefixes in enumerate(requests):
        hits += len(prefixes & cached)
        cached |= prefixes
        while len(cached) > capacity:
            leaves = cached - prefixes - {prefix[:-1] for prefix in cached}
            cached.remove(min(leaves, key=lambda leaf: rank(leaf, requests, now)))
    return hits * 512


def last_use(prefix, requests, now):
    return next(i for i in range(now, -1, -1) if prefix in requests[i])


def minus_next_use(prefix, requests, now):
    return -next((i for i in range(now, len(requests)) if prefix in requests[i]), math.inf)


@pytest.mark.parametrize("seed", range(6))
def test_the_bounds_equal_a_search_page_by_page(tmp_path, seed):
    rng = random.Random(seed)
    records = [request(i, rng.choices(range(2), k=rng.randint(0, 6))) for i in range(80)]
    trace = read_trace(save(tmp_path / "trace", records), None)
    for capacity in (1, 4, 9, 20):
        assert belady_tokens(trace, capacity) == slow_hits(records, capacity, minus_next_use)
    assert ceiling_tokens(trace) == belady_tokens(trace, 1000) == slow_hits(records, 1000, None)


@pytest.mark.parametrize("blocks", [8, 30, 70])
def test_lru_on_the_real_tree_equals_a_search_page_by_page(command, tmp_path, blocks):
    records = [record | {"input_length": (len(record["hash_ids"]) - 1) * 512 + 99} for record in chats()]
    path = save(tmp_path / "trace", records)
    result = command(f"replay {path} --device-size {blocks * 512}tok --host-size 0 --store none")
    assert result["runs"][-1]["hit_tokens"] == tiers(device=slow_hits(records, blocks, last_use))
    assert result["lru"] == result["runs"][-1]["hit_tokens"]["device"] / sum(
        r["input_length"] for r in records
    )
    assert max(result["hit_rate"], result["lru"]) < result["belady"] <= result["ceiling"]
    assert f"{result['hit_rate']:.2%}" in command.out


def test_a_request_larger_than_the_cache_keeps_its_first_blocks_and_is_reported(command, tmp_path):
    path = save(tmp_path / "trace", [request(0, range(10)), request(1, range(10)), request(2, range(2))])
    result = command(f"replay {path} --device-size 1536tok")
    assert (result["hit_tokens"], result["cut_requests"]) == (tiers(device=(3 + 2) * 512), 2)
    assert (result["belady"], result["ceiling"]) == (5 / 22, 12 / 22)
    assert "2 requests exceed the device tier" in command.err


@pytest.mark.parametrize(
    ("flags", "pages"),
    [
        ("", tiers()),
        ("--host-size 4096tok", tiers(host=8)),
        ("--store 4096tok", tiers(store=8)),
        ("--store disk:///never/opened?size=3072tok", tiers(store=4)),  # The store keeps each one's head.
        ("--host-size 4096tok --store 4096tok --write-policy write_back", tiers(host=8)),
    ],
)
def test_hits_count_for_the_tier_that_served_them(command, tmp_path, flags, pages):
    records = [request(i, range(i % 2 * 4, i % 2 * 4 + 4)) for i in range(4)]
    result = command(
        f"replay {save(tmp_path / 't', records)} --device-size 2048tok --eviction-policy lru {flags}"
    )
    assert result["hit_tokens"] == {tier: 512 * count for tier, count in pages.items()}


def test_session_hints_free_what_will_not_come_back(command, tmp_path):
    """Between the two turns of one session, others come and go that would fill the cache."""
    records = [request(i, [10 * i, 10 * i + 1]) for i in range(8)] + [request(9, [0, 1, 2])]
    line = f"replay {save(tmp_path / 'trace', records)} --device-size 4096tok --eviction-policy lru"
    hinted, plain = command(f"{line} --sessions")["runs"]
    assert (hinted["hit_tokens"], plain["hit_tokens"]) == (tiers(device=1024), tiers())


def test_sizes_in_bytes_need_only_a_config(command, tmp_path):
    line = f"replay {save(tmp_path / 'trace', chats())} --model {config_only(tmp_path / 'model')}"
    in_tokens = command(f"{line} --device-size {30 * 512}tok")
    assert in_tokens["sizes"]["device"] == {"tokens": 30 * 512, "bytes": 30 * PAGE_BYTES}
    assert command(f"{line} --device-size {30 * PAGE_BYTES}") == in_tokens
    assert command(f"{line} --device-size {15 * PAGE_BYTES} --dtype bfloat16")["runs"] == in_tokens["runs"]


@pytest.mark.parametrize(
    "family",
    [f if f in ("gpt2", "gpt_oss", "lfm3") else pytest.param(f, marks=pytest.mark.slow) for f in FAMILIES],
)
def test_a_config_gives_the_components_of_the_loaded_model(tmp_path, family):
    spec = describe_model(str(config_only(tmp_path, family)))
    assert spec.components == Model(tiny_model(family), "weights").spec.components


def test_the_dtype_is_the_checkpoints(tmp_path):
    tiny_model(dtype=torch.bfloat16).config.save_pretrained(tmp_path)
    assert describe_model(str(tmp_path)).token_bytes == PAGE_BYTES // 512 // 2


def test_a_hybrid_model_hits_only_at_kept_boundaries(command, tmp_path):
    records = [
        request(0, [1, 2, 3], extra=99),
        request(1, [1, 2, 3, 4], extra=99),
        request(2, [1, 5], extra=99),
    ]
    model = config_only(tmp_path / "model", "lfm3")
    result = command(f"replay {save(tmp_path / 'trace', records)} --model {model} --device-size 1GiB")
    assert result["hit_tokens"] == tiers(device=3 * 512)
    assert result["ceiling"] == 4 * 512 / result["prompt_tokens"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("replay {trace} --device-size 1GiB", "--device-size is '1GiB', and there is no --model"),
        ("replay {trace} --device-size 5tok", "at least one page"),
        ("replay {trace} --store 5tok", "--store is '5tok'"),
        ("replay {trace} --store redis://127.0.0.1:1", "a replay opens no store"),
        ("replay {trace} --page-size 16", "has blocks of 512 tokens"),
        ("replay {trace} --eviction-policy newest", "--eviction-policy is 'newest'"),
        ("replay {trace} --plot out.doc", "end its name with"),
        ("replay {trace} --plot {trace}/out.png", "cannot be written"),
        ("replay {trace} --model {trace}.none", "does not exist"),
        ("replay {trace} --model {trace.parent}", "has no config"),
        ("replay {trace}.none", "cannot read"),
        ("plan {trace}", "plan needs --model"),
        ("plan {trace} --model any --store 1TiB", "leave --store out"),
    ],
)
def test_a_wrong_flag_is_refused_with_the_way_out(command, tmp_path, line, message):
    assert message in command(line.format(trace=save(tmp_path / "trace", chats(3))), refused=True)


@pytest.mark.slow
def test_each_size_of_a_plan_reaches_its_target_in_a_replay_and_a_smaller_one_does_not(command, tmp_path):
    model = config_only(tmp_path / "model")
    given = f"{save(tmp_path / 'trace', chats(60))} --model {model} --eviction-policy lru"
    result = command(f"plan {given} --plot {tmp_path}/plan.svg")
    assert "of the ceiling" in (tmp_path / "plan.svg").read_text()
    replay = f"replay {given} --device-size {result['sizes']['device']['bytes']}"
    for tier, flag in (("host", "--host-size"), ("store", "--store")):
        assert [target["share"] for target in result[tier]["targets"]] == [0.5, 0.9, 0.99]
        for target in result[tier]["targets"]:
            point, wanted = target["point"], target["share"] * result["ceiling"]
            checked = command(f"{replay} {flag} {point['bytes']}")
            assert checked["hit_rate"] == point["hit_rate"] >= wanted
            assert command(f"{replay} {flag} {point['bytes'] * 85 // 100}")["hit_rate"] < wanted
            read_bytes = checked["hit_tokens"][tier] // 512 * PAGE_BYTES
            assert point["read_bytes_per_s"]["mean"] == pytest.approx(read_bytes / result["duration_s"])
            assert point["read_bytes_per_s"]["peak"] > point["read_bytes_per_s"]["mean"] > 0
            written_bytes = point["write_bytes_per_s"]["mean"] * result["duration_s"]
            assert round(written_bytes) >= result["working_set_tokens"] // 512 * PAGE_BYTES


def test_a_plan_says_what_needs_no_tier_and_what_no_size_reaches(command, tmp_path):
    path = save(tmp_path / "trace", [request(0, range(10))] * 2)
    model = config_only(tmp_path / "model")
    result = command(f"plan {path} --model {model} --device-size 3072tok --plot {tmp_path}/plan.png")
    half, *rest = (target["point"] for target in result["host"]["targets"])
    assert (half["bytes"], half["read_bytes_per_s"], rest) == (0, None, [None, None])
    assert "out of reach" in command.out


def test_a_replay_draws_its_rates_under_any_file_name(command, tmp_path):
    result = command(f"replay {save(tmp_path / '$^$.jsonl', chats())} --plot {tmp_path}/replay.svg")
    picture = (tmp_path / "replay.svg").read_text()
    assert all(f"{result[key]:.1%}" in picture for key in ("hit_rate", "lru", "belady", "ceiling"))


def test_a_windowed_model_takes_a_long_request_in_steps_that_fit_its_device(command, tmp_path):
    path = save(tmp_path / "trace", [request(i, range(30), extra=99) for i in range(2)])
    model = config_only(tmp_path / "model", "gemma2")
    result = command(f"replay {path} --model {model} --device-size {20 * 512}tok")
    assert (result["hit_tokens"], result["cut_requests"]) == (tiers(device=30 * 512), 0)
