"""A prefix comes back byte for byte from each tier, under each policy."""

import pytest
import torch

from hicache import FullAttention
from tests.rig.model import full, prompt, recurrent, spec_of, tiers, window

ODD = FullAttention(layers=3, tensors={"latent": ((264,), torch.bfloat16), "scale": ((1,), torch.float32)})
SPECS = {
    "full": spec_of(kv=full()),
    "odd rows and a side tensor": spec_of(kv=ODD),
    "window": spec_of(local=window(40)),
    "recurrent": spec_of(state=recurrent()),
    "all three": spec_of(kv=full(), local=window(40, layers=5), state=recurrent(width=300)),
    "two of each": spec_of(
        kv=full(),
        twin=full(),
        draft=full(1, 2),
        near=window(5),
        far=window(70),
        state=recurrent(),
        more=recurrent(1, 7),
    ),
}
each_spec = pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)


@each_spec
@pytest.mark.parametrize("threads", [False, True])
@pytest.mark.parametrize("write_policy", ["write_through", "write_back"])
def test_each_tier_serves_the_same_bytes_and_so_does_a_restart(make, tmp_path, spec, threads, write_policy):
    options = {"store": f"disk://{tmp_path}?size=16MiB", "write_policy": write_policy, "threads": threads}
    options["prefetch_policy"] = "wait_complete"
    model, tokens = make(spec, **options), prompt(200)
    assert model.serve(tokens).by_tier == tiers()
    assert model.serve([*tokens, 1]).by_tier == tiers(device=192)
    model.cache.evict(["device"])
    assert model.serve([*tokens, 2]).by_tier == tiers(host=192)
    model.cache.evict(["device", "host"])
    assert model.serve([*tokens, 3]).by_tier == tiers(store=192)
    assert model.serve([*tokens, 4], reply=prompt(30)).by_tier == tiers(device=192)
    model.cache.close()
    assert make(spec, **options).serve([*tokens, 4, *prompt(30)]).by_tier == tiers(store=224)


def test_one_hit_draws_on_all_three_tiers(make, store):
    model = make(store=store, device_size="176tok", host_size="208tok")
    for tokens in (prompt(160), prompt(112, seed=1)):
        model.serve(tokens)
        model.cache.flush()
    hit = model.serve(prompt(160), max_hit=160)
    assert hit.by_tier == tiers(device=64, host=32, store=64)


@each_spec
@pytest.mark.parametrize("host_size", [0, "64KiB"])
def test_a_host_tier_smaller_than_the_prompt_still_streams(make, store, spec, host_size):
    model, tokens = make(spec, store=store, device_size="4MiB", host_size=host_size), prompt(2100)
    model.serve(tokens, chunk=512)
    model.sim.settle()  # Nobody polls.
    assert (
        make(spec, store=store, device_size="4MiB", host_size=0).serve([*tokens, 1]).by_tier["store"] == 2096
    )


def test_selective_writes_wait_for_the_second_use(make, store):
    model = make(store=store, write_policy="write_through_selective")
    once, twice = prompt(65), prompt(65, seed=1)
    for tokens in (once, twice, twice):
        model.serve(tokens)
    model.cache.evict(["device"])
    assert len(store.objects) == 4
    assert model.serve(twice).by_tier == tiers(host=64)
    assert (hit := model.serve(once)).tokens == 0
    assert hit.miss_reason == "evicted"


def test_write_back_moves_nothing_until_pages_are_evicted(make, store):
    model = make(store=store, write_policy="write_back", device_size="128tok")
    model.serve(prompt(100))
    model.cache.flush()
    assert not store.objects
    assert model.cache.stats()["host"]["cached_bytes"] == 0
    model.serve(prompt(128, seed=1))
    model.cache.flush()
    assert len(store.objects) == 6
    assert model.serve(prompt(100)).by_tier == tiers(host=96)


def test_pages_that_are_stored_are_not_written_again(make, store):
    for _ in range(2):
        model = make(store=store)
        model.serve(prompt(100), max_hit=0)
        model.cache.flush()
    assert sum(len(keys) for method, keys in store.calls if method == "write") == 6
