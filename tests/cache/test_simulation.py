"""The seeded simulation passes, and it notices planted bugs."""

from collections import Counter

import pytest

from hicache import RankError, Worker
from hicache.orders import Completion, Restore
from hicache.tree import hashes
from hicache.tree._native import Tree
from hicache.tree.ranks import Ranks
from hicache.tree.traffic import Traffic
from tests.rig.simulation import simulate


def test_a_brief_run_meets_every_tier_and_every_kind_of_miss():
    seen = sum((simulate(seed) for seed in range(12)), Counter())
    tiers, misses = {"device", "host", "store"}, {"diverged", "evicted", "state_missing", "corrupt"}
    assert set(seen) >= tiers | misses | {"store_slow", "store_down", "full"}


@pytest.mark.parametrize("ranks", [2, 4])
def test_ranks_agree_whatever_befalls_each(ranks):
    seen = sum((simulate(seed, 2500, ranks) for seed in range(ranks, ranks + 3)), Counter())
    assert set(seen) >= {"device", "host", "store"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "name", "bug", "message"),
    [
        (Ranks, "now", lambda self: self._clock(), "differs from that of rank 0"),
        (Completion, "merge", lambda self, other: max(self, other, key=lambda done: done.pages), "wrong"),
    ],
    ids=["each rank reads its own clock", "a page that one rank read counts for all"],
)
def test_a_planted_bug_between_ranks_is_caught(kind, name, bug, message, monkeypatch):
    monkeypatch.setattr(kind, name, bug)
    with pytest.raises((RankError, AssertionError), match=message):
        for seed in range(30):
            simulate(seed, 2500, ranks=2)


def a_failed_read_counts_as_good(patch):
    completions = Worker.completions

    def all_good(self, timeout_s=0.0):
        return [Completion(c.order, 99) if c.fault == "corrupt" else c for c in completions(self, timeout_s)]

    patch.setattr(Worker, "completions", all_good)


def the_salt_is_left_out_of_stored_keys(patch):
    chain = hashes.chain
    patch.setattr(hashes, "chain", lambda size, previous, mark, tokens: chain(size, previous, b"", tokens))


def new_weights_keep_the_old_pages(patch):
    patch.setattr(
        Traffic, "identity", property(lambda self: "weights", lambda self, value: None), raising=False
    )


def a_row_is_not_zeroed_for_a_new_request(patch):
    submit = Worker.submit
    patch.setattr(
        Worker,
        "submit",
        lambda self, orders: submit(self, [o for o in orders if not isinstance(o, Restore) or o.device]),
    )


def a_lease_is_ready_before_its_load_has_ended(patch):
    patch.setattr(Worker, "wait_layer", lambda self, layer: None)


def a_lease_closed_in_a_step_is_never_released(patch):
    close = Tree.close
    patch.setattr(Tree, "close", lambda self, lease, now_s: self.in_step(lease) or close(self, lease, now_s))


@pytest.mark.parametrize(
    "plant",
    [
        a_failed_read_counts_as_good,
        the_salt_is_left_out_of_stored_keys,
        new_weights_keep_the_old_pages,
        a_row_is_not_zeroed_for_a_new_request,
        a_lease_is_ready_before_its_load_has_ended,
        a_lease_closed_in_a_step_is_never_released,
    ],
)
@pytest.mark.slow
def test_a_planted_bug_is_caught(plant, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=r"wrong bytes|wrong state|leases are open"):
        for seed in range(60):
            simulate(seed)
