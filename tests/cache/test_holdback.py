"""A busy engine's backups and writes go to the worker together, and soon."""

import pytest

from hicache.tree.dispatcher import BUSY_LEASES
from tests.rig.model import prompt, tiers


class Engine:
    def __init__(self, model, leases=BUSY_LEASES, polls=True):
        self.model, self.cache, self.polls = model, model.cache, polls
        self.requests = [model.open(prompt(1, seed)) for seed in range(leases)]
        for request in self.requests:
            request.lease.wait()
            request.tokens += prompt(200, len(request.tokens))

    def step(self):
        """Fill a page of each lease. Returns how many backups the worker has had so far."""
        if self.polls:
            self.cache.poll()
        self.model.step(self.requests, [16] * len(self.requests))
        return self.backups()

    def backups(self):
        lane = self.cache.stats()["backup"]
        return lane["orders"] + lane["open"]

    def close(self):
        for request in self.requests:
            request.lease.close()


CAUSES = {
    "time": lambda engine: (engine.model.sim.advance(0.11), engine.cache.poll()),
    "a poll that waits": lambda engine: engine.cache.poll(0.01),
    "flush": lambda engine: engine.cache.flush(0),
    "save": lambda engine: engine.cache.save(engine.requests[0].tokens),
    "a lease closes": lambda engine: engine.requests[0].lease.close(),
    "clear": lambda engine: engine.cache.clear(),
}


@pytest.mark.parametrize("cause", CAUSES.values(), ids=CAUSES)
def test_the_writes_of_several_steps_go_together(make, store, cause):
    engine = Engine(make(store=store))
    assert [engine.step(), engine.step(), engine.step()] == [0, 0, 0]
    cause(engine)
    assert engine.backups() == 3 * BUSY_LEASES
    engine.close()


def test_what_was_held_back_is_stored_whole(make, store):
    engine = Engine(make(store=store))
    assert [engine.step(), engine.step()] == [0, 0]
    assert engine.cache.flush()
    assert make(store=store).serve(engine.requests[1].tokens).by_tier == tiers(store=32)
    engine.close()


@pytest.mark.parametrize(
    ("leases", "polls", "size"),
    [(BUSY_LEASES - 1, True, "1MiB"), (BUSY_LEASES, False, "1MiB"), (BUSY_LEASES, True, "512tok")],
    ids=["few leases", "no polls", "a small tier"],
)
def test_nothing_is_held_for_a_caller_who_may_not_come_back_or_needs_the_room(make, leases, polls, size):
    engine = Engine(make(device_size=size), leases, polls)
    assert [engine.step(), engine.step()] == [leases, 2 * leases]
    engine.close()
