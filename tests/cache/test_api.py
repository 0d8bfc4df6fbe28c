"""Leases and steps as an engine sees them, and what they say to bad input."""

import random
import runpy
from array import array
from pathlib import Path

import numpy as np
import pytest
import torch

from hicache import (
    CacheFullError,
    ClosedError,
    FullAttention,
    HiCache,
    Index,
    InputError,
    Mailbox,
    ModelSpec,
    SlidingWindow,
    upload,
)
from hicache.orders import Completion
from hicache.tree.tables import Tables
from tests.rig.model import full, prompt, recurrent, spec_of, tiers, window

TEXT = prompt(100)
FORMS = {
    "tuple": tuple,
    "array": lambda t: array("q", t),
    "unsigned array": lambda t: array("H", t),
    "int32": lambda t: np.array(t, np.int32),
    "big-endian": lambda t: np.array(t, ">i8"),
    "strided": lambda t: np.repeat(t, 2)[::2],
    "list of NumPy ints": lambda t: list(np.array(t)),
    "tensor": torch.tensor,
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_tokens_come_in_any_form(make, form):
    cache = make().cache
    with cache.lease(form(TEXT)) as lease:
        cache.prepare([lease], [100]).commit([form(TEXT)])
    assert cache.peek(TEXT) == cache.peek(form(TEXT)) == 96


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        ([*TEXT[:50], -1, *TEXT[51:]], "token 50 is -1; ids run from 0 to 2147483647"),
        (np.array(TEXT) + (1 << 32), f"token 0 is {TEXT[0] + (1 << 32)}"),
        ([*TEXT, 1 << 70], "token 100 is 1180591620717411303424"),
        ([1, 2.0], "token 1 is float"),
        ("some text", "got str for tokens"),
        (None, "got NoneType for tokens"),
        (torch.tensor([TEXT]), r"shape \(1, 100\)"),
        (torch.ones(3), "torch.float32"),
        (prompt(257), "has 257 tokens, and at most 256 fit; shorten it, or raise device_size"),
    ],
    ids=range(9),
)
def test_a_bad_prompt_is_refused_and_nothing_is_lost(make, tokens, message):
    model = make(device_size="256tok")
    model.serve(TEXT)
    with pytest.raises(InputError, match=message):
        model.cache.lease(tokens)
    assert model.serve(TEXT).by_tier == tiers(device=96)


@pytest.mark.parametrize(
    "option",
    [
        {"salt": b"x"},
        {"media": {100: "x"}},
        {"max_hit": -1},
        {"session": 5},
        {"session": "x" * 1025},
        {"priority": 0.5},
    ],
)
def test_a_bad_option_is_named(make, option):
    with pytest.raises(InputError, match=next(iter(option))):
        make().cache.lease(TEXT, **option)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"write_policy": "x"}, "'x'; use one of write_through"),
        ({"prefetch_policy": "x"}, "'x'; use one of auto"),
        ({"eviction_policy": "x"}, "'x'; use one of learned"),
        ({"store": "floppy://a"}, "floppy"),
        ({"store": "disk:///proc/no/such"}, "/proc/no/such"),
        ({"store": "disk:///tmp/x", "page_size": 8}, "page_size is 8, and a store needs 16"),
        ({"page_size": 0}, "page_size is 0"),
        ({"device_size": "lots"}, "device_size is 'lots'"),
        ({"host_size": "100TiB"}, "host_size is '100TiB'"),
        ({"device": "tpu"}, "tpu"),
    ],
)
def test_a_bad_setting_is_named(option, message):
    with pytest.raises(InputError, match=message):
        HiCache(spec_of(), **{"device_size": "1MiB", "host_size": 0} | option)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ModelSpec("", {"kv": full()}), "identity is ''"),
        (lambda: ModelSpec("m", {}), "components is empty"),
        (lambda: full(layers=[2, 1]), "rising order"),
        (lambda: FullAttention(layers=1, kv_heads=1, head_dim=8), "torch dtype"),
        (lambda: SlidingWindow(layers=1, kv_heads=1, head_dim=8, dtype=torch.half, window=0), "window is 0"),
    ],
)
def test_a_bad_spec_is_refused(build, message):
    with pytest.raises(InputError, match=message):
        build()


def test_a_bad_step_is_refused_and_the_lease_goes_on(make):
    model = make(device_size="256tok", max_step_tokens=200)
    cache, request = model.cache, model.open(TEXT)
    lease, stranger = request.lease, make().cache.lease(TEXT)
    for leases, counts, message in [
        ([lease], [0], "a count is 0"),
        ([lease], [1.5], "whole numbers"),
        ([lease], [], "1 leases and 0 counts"),
        ([lease, lease], [1, 1], "twice"),
        ([lease], [257], "pass the 256 that fit"),
        ([lease], [201], "max_step_tokens"),
        ([stranger], [1], "not a lease of this cache"),
    ]:
        with pytest.raises(InputError, match=message):
            cache.prepare(leases, counts)
    step = cache.prepare([lease], [2])
    for tokens, message in [
        ([TEXT[:3]], "prepared 2"),
        ([[], []], "2 sequences"),
        ([[1, -2]], "is -2"),
        ([1], "int"),
    ]:
        with pytest.raises(InputError, match=message):
            step.commit(tokens)
    with pytest.raises(InputError, match="middle of a step"):
        lease.fork()
    step.commit([[]])
    with pytest.raises(ClosedError):
        step.commit([[]])
    model.finish(request)
    lease.close()
    stranger.close()
    assert model.serve(TEXT).by_tier == tiers(device=96)


def test_use_after_close_says_so(make):
    cache = make().cache
    lease = cache.lease(TEXT)
    step = cache.prepare([lease], [1])
    cache.close()
    calls = [cache.poll, cache.stats, cache.clear, lease.wait, lease.fork, lambda: step.commit([[1]])]
    calls += [lambda: cache.lease(TEXT), lambda: cache.peek(TEXT), lambda: cache.buffers("kv")]
    for call in calls:
        with pytest.raises(ClosedError, match="cache is closed"):
            call()
    lease.close()
    cache.close()


def test_prepare_reserves_all_or_nothing(make):
    model = make(device_size="256tok", host_size=0)
    model.serve(TEXT)
    with model.cache.lease(prompt(200, seed=1)) as a, model.cache.lease(prompt(200, seed=2)) as b:
        with pytest.raises(CacheFullError, match="needs 26 more device blocks, but of 16"):
            model.cache.prepare([a, b], [200, 200])
        assert (model.cache.free_tokens, model.cache.peek(TEXT)) == (256, 96)


def test_a_hit_leaves_a_token_to_compute_or_ends_at_its_cap(make):
    model = make()
    model.serve(TEXT[:96])
    hits = [model.serve(TEXT[:96], **cap) for cap in ({}, {"max_hit": 96}, {"max_hit": 40}, {"max_hit": 0})]
    assert [(hit.by_tier["device"], hit.miss_reason) for hit in hits] == [(n, None) for n in (80, 96, 32, 0)]


def test_a_miss_says_why(make):
    model = make(host_size=0)
    assert model.serve(TEXT).miss_reason == "never_seen"
    assert model.serve(TEXT + prompt(50)).miss_reason == "never_seen"
    hit = model.serve([*TEXT[:41], *prompt(50, seed=1)])
    assert (hit.tokens, hit.miss_reason, hit.diverged_at) == (32, "diverged", 41)
    model.cache.evict(["device"])
    assert model.serve(TEXT).miss_reason == "evicted"


@pytest.mark.parametrize("spec", [spec_of(), spec_of(kv=full(), local=window(9), state=recurrent())])
def test_followers_let_the_first_request_compute_a_cold_prefix(make, spec):
    model = make(spec)
    first, *others = (model.open(TEXT + prompt(50, seed), follow=True) for seed in (1, 2, 3))
    model.cache.poll()
    assert not any(request.lease.ready for request in others)
    model.finish(first)
    model.cache.poll()
    assert [request.lease.hit.by_tier for request in others] == [tiers(device=96)] * 2
    for request in (first, *others):
        request.lease.close()


def test_when_a_leader_stops_short_one_follower_computes_for_the_others(make):
    model = make()
    first, second, third = (model.open(TEXT + prompt(50, seed), follow=True) for seed in (1, 2, 3))
    first.lease.close()
    model.cache.poll()
    assert (second.lease.ready, third.lease.ready) == (True, False)
    model.finish(second)
    model.cache.poll()
    assert third.lease.hit.by_tier == tiers(device=96)
    second.lease.close()
    third.lease.close()


def test_among_many_blocked_leases_one_that_fits_gets_its_turn(make):
    model = make(device_size="256tok", max_running=64)
    for text in (prompt(241), prompt(33, seed=1)):
        model.serve(text)
        model.cache.evict(["device"])
    holder = model.open(prompt(256, seed=2))
    model.finish(holder)
    large = [model.cache.lease(prompt(241)) for _ in range(40)]
    small = model.cache.lease(prompt(33, seed=1))
    holder.lease.close()
    holder = model.open(prompt(100, seed=3))
    model.finish(holder)
    for _ in range(4):
        model.cache.flush()
    assert small.hit.by_tier == tiers(host=32)
    assert all(lease.blocked for lease in large)
    model.cache.close()


def test_peek_tells_how_much_of_a_prefix_leases_hold(make):
    model = make()
    model.serve(TEXT)
    assert (model.cache.peek(TEXT), model.cache.peek(TEXT, held=True)) == (96, 0)
    with model.cache.lease(TEXT[:50]):
        assert [model.cache.peek(TEXT[:end], held=True) for end in (20, 100)] == [16, 48]


def test_tables_keep_their_addresses_and_are_padded_with_the_null_block(make):
    cache = make().cache
    with cache.lease(TEXT) as long, cache.lease([1, 2]) as short:
        first = cache.prepare([short, long], [1, 100]).tables("kv")[0]
        addresses = first.pages.data_ptr(), first.slots.data_ptr()
        step = cache.prepare([short], [2], pad_to=3)
        table = step.tables("kv")[0]
        assert (table.pages.data_ptr(), table.slots.data_ptr()) == addresses
        assert (table.pages != 0).sum(1).tolist() == [1, 0, 0]
        assert (step.offsets.tolist(), step.lengths.tolist()) == ([0, 2, 3, 4], [2, 1, 1])
        assert table.slots[2:].tolist() == step.rows[1:].tolist() == [0, 0]


def test_another_device_gets_only_the_table_entries_that_changed(monkeypatch):
    spec = spec_of(kv=full(), state=recurrent(), local=window(20, layers=5))
    mirror = Tables._mirror
    monkeypatch.setattr(
        Tables, "_mirror", lambda self, _: mirror(self, torch.device("cpu"))
    )  # It can be read.
    index = Index(spec, Mailbox(), device_blocks=400, device="meta", max_running=4, max_step_tokens=400)
    tables, uploads, rng = index._stepper.tables, [], random.Random(0)
    monkeypatch.setattr("hicache.tree.tables.upload", lambda *a: (uploads.append(a[0]), upload(*a))[1])

    def step(leases, counts):
        """Returns how many entries of the full attention's page table were sent."""
        uploads.clear()
        index.prepare(leases, counts, pad_to=4).commit([[7] * count for count in counts])
        assert torch.equal(tables._device_words, torch.from_numpy(tables._words))
        assert tables.tensors.lengths.tolist()[: len(leases)] == [lease.length for lease in leases]
        [sent] = uploads
        places = sent.view(np.int32)[:, 0] - tables._places.paged["kv"].pages
        return int(((places >= 0) & (places < tables.arrays.paged["kv"].pages.size)).sum())

    leases = [index.lease([], salt=salt) for salt in "abc"]
    assert step(leases, [300, 5, 5]) == 21 * tables.arrays.paged["kv"].pages.shape[0]
    step(leases, [1, 1, 1])  # The window has moved.
    assert step(leases, [1, 1, 1]) == 0
    assert step(leases, [1, 1, 10]) == tables.arrays.paged["kv"].pages.shape[0]
    leases.append(leases[0].fork())
    for _ in range(60):
        batch = rng.sample(leases, rng.randint(1, 4)) if rng.random() < 0.3 else leases
        step(batch, [rng.choice([1, 9]) for _ in batch])


def test_an_order_is_complete_once_every_rank_has_reported_and_only_as_far_as_all_got():
    mailbox = Mailbox(ranks=2, has_store=True)
    index = Index(spec_of(), mailbox, device_blocks=20, prefetch_policy="wait_complete", stall_s=0)
    lease = index.lease(TEXT)
    for reports in ([(6, None), (4, None)], [(2, "corrupt"), (4, None)]):
        (order,) = mailbox.take()
        for pages, fault in reports:
            assert not lease.ready
            mailbox.report([Completion(order.id, pages, fault)])
            index.poll()
    assert (lease.hit.by_tier, lease.hit.miss_reason) == (tiers(store=32), "corrupt")
    index.audit()


@pytest.mark.parametrize("name", ["engine_on_hicache", "engine_with_own_tensors"])
def test_the_examples_run(name, capsys, monkeypatch):
    folder = Path(__file__).parents[2] / "examples"
    monkeypatch.syspath_prepend(folder)
    runpy.run_path(str(folder / f"{name}.py"), run_name="__main__")
    lines = capsys.readouterr().out.splitlines()
    assert [line.split(":")[0] for line in lines] == [
        "no hit",
        "192 from device",
        "192 from host",
        "192 from store",
    ]
    assert len({line.split(":")[1] for line in lines}) == 1
