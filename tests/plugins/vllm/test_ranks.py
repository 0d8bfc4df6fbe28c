"""Two real `vllm serve` of different tensor-parallel sizes, on one pool."""

import pytest

from tests.engine.models import random_tokens
from tests.plugins.rig import PATIENT, disk
from tests.plugins.vllm.server import PAGE, Vllm

pytestmark = [pytest.mark.plugins, pytest.mark.timeout(1200)]


def test_engines_of_one_and_two_ranks_hit_each_others_pages(models, network, tmp_path):
    chain = [f"shm://{tmp_path}/pool?size=64MiB&{PATIENT}", f"{disk(tmp_path)}&codec=lossless"]
    engines = [
        Vllm(network, tmp_path, models["llama"], chain, "--tensor-parallel-size", size, reuse_across_tp=True)
        for size in (1, 2)
    ]
    one, two = (engine.ready() for engine in engines)
    for seed, (writer, reader) in enumerate([(one, two), (two, one)]):
        prompt = random_tokens(6 * PAGE + 20, seed)
        cold = writer.ask(prompt)
        writer.settle()
        answer = reader.ask(prompt)
        assert (cold.hit, answer.hit) == ({}, {"store": 6 * PAGE})
        answer.assert_equals(cold)
    for engine in engines:
        engine.stop()
