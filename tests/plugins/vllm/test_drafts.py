"""A real `vllm serve` with vLLM's own EAGLE and MTP."""

import json

import pytest

from tests.engine.models import random_tokens
from tests.plugins.rig import disk
from tests.plugins.vllm.drafts import save_eagle, save_mtp, with_triton
from tests.plugins.vllm.server import PAGE, Vllm

pytestmark = [pytest.mark.plugins, pytest.mark.timeout(1200)]

PROMPT = random_tokens(6 * PAGE + 5)
REPLY = 24


def ask(engine, prompt, **fields):
    """The answer, and how many drafts were made and accepted."""
    before = engine.metrics()
    answer = engine.ask(prompt, REPLY, **fields)
    gained = engine.metrics() - before
    return answer, [gained[f"spec_decode_num_{name}_total"] for name in ("draft_tokens", "accepted_tokens")]


@pytest.mark.parametrize("save", [save_eagle, save_mtp])
def test_a_hit_from_each_tier_gives_the_tokens_and_the_acceptance_of_a_cold_run(save, network, tmp_path):
    model, drafts = save(tmp_path)
    flags = "--speculative-config", json.dumps(drafts), "--max-num-seqs", 2
    page_bytes = 2 * PAGE * 2 * 2 * 32 * 4  # Of the target's layer and the draft's.
    engine = Vllm(
        network,
        tmp_path,
        model,
        disk(tmp_path),
        *flags,
        variables=with_triton(tmp_path),
        host_size=9 * page_bytes,
    ).ready()
    cold, acceptance = ask(engine, PROMPT)
    assert cold.hit == {}
    assert 0 < acceptance[1] < acceptance[0]
    for tier in ("host", "store"):
        answer, accepted = ask(engine, PROMPT)
        assert (answer.hit, accepted) == ({tier: 6 * PAGE}, acceptance)
        answer.assert_equals(cold)
        engine.ask(random_tokens(9 * PAGE + 5, 1), 1)  # This takes the whole host tier.

    # The draft's last page has seen the token after it, so it does not serve a prompt that differs there.
    branch = [*PROMPT[: 6 * PAGE], PROMPT[6 * PAGE] ^ 1, *PROMPT[6 * PAGE + 1 :]]
    assert sum(engine.ask(branch, 1).hit.values()) == 5 * PAGE
    engine.stop()
