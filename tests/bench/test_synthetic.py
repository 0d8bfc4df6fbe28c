import pytest
import torch

from hicache import HiCacheError
from hicache.bench.workloads.chats import RandomClients
from hicache.bench.workloads.rounds import play
from hicache.bench.workloads.synthetic import SyntheticModel, SyntheticTarget
from tests.rig.model import assert_idle


@pytest.mark.parametrize("kinds", ["full", "full,window", "full,window,state"])
def test_synthetic_pages_come_from_every_tier_and_reach_the_ceiling(command, tmp_path, kinds):
    flags = "--clients 12 --rounds 4 --input-len 1200 --output-len 9 --page-size 128"
    result = command(f"multiturn --synthetic {kinds} {flags} --plot {tmp_path}/rounds.svg")
    none, device, _, store = result["runs"]
    assert none["hit_rate"] == 0
    assert device["hit_rate"] < 0.99 * result["ceiling"] <= store["hit_rate"] <= result["ceiling"]
    assert min(store["hit_tokens"].values()) > 0
    assert f"+ store: {store['hit_rate']:.1%}" in (tmp_path / "rounds.svg").read_text()


@pytest.mark.parametrize("kind", ["full", "window", "state"])
@pytest.mark.parametrize("flip", [False, True])
def test_a_wrong_bit_in_a_hit_is_noticed(kind, flip):
    model = SyntheticModel(kind)
    workload = RandomClients(range(99), clients=1, rounds=2, input_len=40, output_len=1, seed=0)
    with model.open_cache(device_size="64KiB", host_size=0, max_running=1) as cache:
        turns = workload.turns

        def damaging(number, histories):
            if number and flip:
                cache._worker._memory.device_tensors[0].view(torch.uint8)[..., -1] ^= 1
            return turns(number, histories)

        workload.turns = damaging
        arguments = "device", workload, SyntheticTarget(model, cache, reuse=True), 16, lambda: None
        if flip:
            with pytest.raises(HiCacheError, match=f"wrong bytes in {kind}"):
                play(*arguments)
        else:
            assert play(*arguments).by_tier["device"] >= 16
        assert_idle(cache)


def test_an_unknown_kind_is_refused(command):
    assert "join some of full, window, state" in command("multiturn --synthetic mamba", refused=True)
