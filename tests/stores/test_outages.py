"""A real HiCache over a real Redis that fails. The model checks every byte that it is given."""

import time

import pytest

from bench.servers import Redis, missing_for_redis, wait_until
from hicache import HiCache
from tests.rig.model import FakeModel, assert_idle, full, prompt, recurrent, spec_of, tiers, window
from tests.stores.rig import require

SPEC = spec_of(kv=full(width=64), local=window(32), state=recurrent())


@pytest.mark.parametrize("policy", ["auto", pytest.param("wait_complete", marks=pytest.mark.slow)])
@pytest.mark.parametrize("fault", ["absent", "frozen", "killed", "full"])
def test_answers_stay_right_delay_is_bounded_and_hits_resume(fault, policy):
    require(missing_for_redis())
    seeds = iter(range(1, 10_000))

    def hits_the_store():
        tokens = prompt(200, next(seeds))
        model.serve(tokens)
        cache.evict(["device", "host"])
        return model.serve(tokens).by_tier == tiers(store=192)

    with Redis() as server:
        if fault == "absent":
            server.kill()
        sizes = {"device_size": "2048tok", "host_size": "2048tok"}
        with HiCache(SPEC, store=server.url, prefetch_policy=policy, **sizes) as cache:
            model = FakeModel(cache, SPEC)
            if fault != "absent":
                wait_until(hits_the_store, "a first hit")
            if fault == "full":
                server.ask("CONFIG", "SET", "maxmemory", 1)
            elif fault != "absent":
                server.freeze() if fault == "frozen" else server.kill()

            waits_s, end = [], time.monotonic() + (9 if policy == "wait_complete" else 2)
            while time.monotonic() < end:
                started = time.monotonic()
                batch = [model.open(prompt(200, next(seeds))) for _ in range(6)]
                for request in batch:
                    request.lease.wait()
                waits_s.append(time.monotonic() - started)
                for request in batch:
                    with request.lease:
                        model.finish(request)
                        assert request.lease.hit.by_tier == tiers()
                time.sleep(0.05)
            store = cache.stats()["store"]
            assert max(waits_s) < 2 and store["dropped_pages"] and store["up"] == (fault == "full")

            if fault == "full":
                server.ask("CONFIG", "SET", "maxmemory", 0)
            else:
                server.thaw() if fault == "frozen" else server.start()
            back = time.monotonic()
            wait_until(hits_the_store, "hits", 10)
            print(f"longest wait {max(waits_s):.2f} s, hits again after {time.monotonic() - back:.2f} s")
            assert_idle(cache)
