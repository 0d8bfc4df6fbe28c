"""EAGLE and MTP: a draft's page depends on the tokens after it. The rig's model checks every byte of it."""

import random

import pytest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange

from tests.plugins.vllm.inside.rig import PAGE, Engine, tokens

PROMPT = tokens(10 * PAGE + 5)
tiers = pytest.mark.parametrize("tier", ["host", "store"])


@tiers
@pytest.mark.parametrize("lookahead", [1, 3])
def test_a_prompt_that_parts_within_the_lookahead_of_a_page_does_not_get_it(tier, lookahead, store):
    engine = Engine("full", store, lookahead=lookahead)
    engine.ask(PROMPT)
    for agrees in range(lookahead + 1):
        engine.forget(host=tier == "store")
        hit = engine.ask(PROMPT[: 6 * PAGE + agrees] + [300 + agrees] * 20).hit
        assert hit == {tier: (6 if agrees == lookahead else 5) * PAGE}
    engine.audit()


@pytest.mark.parametrize("lookahead", [1, 3])
def test_prompts_that_differ_only_in_their_first_tokens_share_nothing(lookahead):
    engine = Engine(lookahead=lookahead)
    engine.ask(PROMPT)
    for position in range(lookahead):
        engine.forget()
        assert engine.ask([*PROMPT[:position], 301, *PROMPT[position + 1 :]]).hit == {}
    engine.audit()


def test_a_prompt_shorter_than_the_lookahead_is_saved_with_its_reply():
    engine = Engine(lookahead=3)
    history = list(engine.ask([5, 6], 3 * PAGE + 4).all_token_ids)
    engine.forget()
    assert engine.ask([5, 6, history[2] + 1, *history[3:]]).hit == {}
    engine.forget()
    assert engine.ask(history).hit == {"host": 3 * PAGE}
    engine.audit()


@tiers
@pytest.mark.parametrize("model", ["full", "window", "uneven"])
@pytest.mark.parametrize("lookahead", [1, 3])
def test_a_reply_with_rejected_drafts_comes_back_exact(tier, model, lookahead, store):
    engine = Engine(model, store, lookahead=lookahead, drafts=3, ranks=2)
    first = engine.ask(PROMPT, 20 * PAGE + 4)
    assert engine.computed[first.request_id] > first.num_tokens
    engine.forget(host=tier == "store")
    assert engine.ask(list(first.all_token_ids), 5).hit == {tier: 30 * PAGE}
    engine.audit()


@tiers
@pytest.mark.parametrize("model", ["full", "window", "chunked", "recurrent", "all"])
@pytest.mark.parametrize("overlap", [False, True])
def test_a_prompt_comes_back_exact(tier, model, overlap, store):
    engine = Engine(model, store, lookahead=1, overlap=overlap)
    engine.ask(PROMPT, 3)
    engine.forget(host=tier == "store")
    assert engine.ask(PROMPT, 3).hit[tier] >= 9 * PAGE
    engine.audit()


def test_the_last_page_of_a_prompt_goes_by_the_token_that_was_sampled_after_it():
    engine, prompt = Engine(lookahead=1), PROMPT[: 4 * PAGE]
    sampled = engine.ask(prompt).output_token_ids[0]
    for after, pages in [(sampled + 1, 3), (sampled, 4)]:
        engine.forget()
        assert engine.ask([*prompt, after, 7]).hit == {"host": pages * PAGE}
    engine.audit()


def test_an_image_that_begins_at_a_page_edge_is_in_the_key_of_the_page_before():
    def hit(digest):
        image = MultiModalFeatureSpec(None, "image", digest, PlaceholderRange(4 * PAGE, 20))
        request = engine.add(PROMPT, mm_features=[image])
        tokens = engine.connector.get_num_new_matched_tokens(request, 0)[0]
        request.mm_features = []  # The rig has no encoder. The lease has seen the image by now.
        engine.finish()
        engine.forget()
        return tokens

    engine = Engine(lookahead=1)
    assert [hit("a"), hit("b"), hit("a")] == [0, 3 * PAGE, 10 * PAGE]
    engine.audit()


@pytest.mark.parametrize(("model", "lookahead"), [("full", 1), ("full", 3), ("window", 1)])
def test_branching_chats_under_preemption_read_only_right_bytes(model, lookahead, store):
    chance, groups = random.Random(lookahead), 1 if model == "full" else 2
    engine = Engine(model, store, lookahead=lookahead, drafts=2, blocks=26 * groups, host_blocks=50 * groups)
    requests = [engine.add(PROMPT)]
    for turn in range(40):
        history = list(chance.choice(requests).all_token_ids)
        cut = chance.randrange(1, 12) * PAGE + chance.randrange(lookahead + 2)
        requests.append(
            engine.add(history[:cut] + tokens(chance.randrange(1, 20), turn), chance.randrange(1, 60))
        )
        for _ in range(chance.randrange(12)):
            engine.step()
        if chance.random() < 0.2:
            engine.abort(chance.choice(requests))
    engine.audit()
    assert engine.counts["hit_tokens.host"] and any(request.num_preemptions for request in requests)
