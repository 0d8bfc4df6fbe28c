"""What hits, and from which tier. The rig's model fails any forward that reads a wrong byte."""

import random

import pytest

from tests.plugins.vllm.inside.rig import MODELS, PAGE, Engine, tokens

every_model = pytest.mark.parametrize("model", MODELS)
PROMPT = tokens(10 * PAGE + 1)


@every_model
@pytest.mark.parametrize("overlap", [False, True])
def test_a_prompt_comes_back_from_the_host_and_after_a_restart_from_the_store(model, overlap, store):
    engine = Engine(model, store, overlap=overlap, ranks=2)
    assert engine.ask(PROMPT, 40).hit == {}
    engine.forget()
    again = engine.ask(PROMPT, 3)
    assert again.hit.keys() == {"host"}
    assert again.hit["host"] >= 9 * PAGE
    engine.audit()

    engine = Engine(model, store, overlap=overlap, ranks=2)
    restarted = engine.ask(PROMPT, 1)
    assert restarted.hit.keys() == {"store"}
    assert restarted.hit["store"] >= 9 * PAGE
    assert engine.computed[restarted.request_id] == len(PROMPT) - restarted.hit["store"]
    engine.audit()


@pytest.mark.parametrize("model", [name for name in MODELS if name != "all"])
def test_the_next_turn_hits_to_the_last_page_of_the_reply(model, store):
    engine = Engine(model, store)
    history = list(engine.ask(PROMPT, 3 * PAGE + 5).all_token_ids)
    engine.forget(host=True)
    assert engine.ask(history + tokens(30, 1)).hit == {"store": 13 * PAGE}
    engine.audit()


@every_model
def test_only_what_vllm_lacks_is_loaded(model):
    engine = Engine(model)
    engine.ask(PROMPT)
    engine.forget()
    engine.ask(PROMPT[: 4 * PAGE + 1])
    hit = engine.ask(PROMPT).hit
    assert hit in ({"host": 5 * PAGE}, {"host": 6 * PAGE})
    engine.audit()


def test_a_reply_that_ends_on_a_boundary_does_not_publish_its_last_page():
    engine = Engine()
    history = list(engine.ask(PROMPT, PAGE - 1).all_token_ids)
    engine.forget()
    assert engine.ask([*history, 5]).hit == {"host": 10 * PAGE}
    engine.audit()


@pytest.mark.parametrize("model", ["full", "window"])
@pytest.mark.parametrize("seed", range(3))
def test_rejected_drafts_are_never_saved(model, seed):
    engine = Engine(model, drafts=3, seed=seed)
    first = engine.ask(PROMPT, 10 * PAGE + 5)
    assert engine.computed[first.request_id] > first.num_tokens
    engine.forget()
    assert engine.ask(list(first.all_token_ids)).hit == {"host": 20 * PAGE}
    engine.audit()


@pytest.mark.parametrize("layout", ["LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"])
def test_every_layout_comes_back_exact(layout, store):
    engine = Engine("full", store, layout=layout)
    engine.ask(PROMPT)
    engine.forget(host=True)
    assert engine.ask(PROMPT).hit == {"store": 10 * PAGE}
    engine.audit()


def test_blocks_that_a_kernel_cuts_up_come_back_exact():
    engine = Engine(layout="LBHNC", kernel_block=4)
    engine.ask(PROMPT)
    engine.forget()
    assert engine.ask(PROMPT).hit == {"host": 10 * PAGE}
    engine.audit()


def test_a_list_of_stores_is_a_chain_and_each_of_them_hits(tmp_path):
    def engine_on(stores):
        return Engine(
            change=lambda config: config.kv_transfer_config.kv_connector_extra_config.update(store=stores)
        )

    urls = [f"shm://{tmp_path}/near?size=16MiB", f"disk://{tmp_path}/far?size=16MiB&codec=lossless"]
    for stores, hit in [(urls, {}), *((url, {"store": 10 * PAGE}) for url in urls)]:
        engine = engine_on(stores)
        assert engine.ask(PROMPT).hit == hit
        engine.audit()
        engine.ranks[0].connector.shutdown()


def test_what_the_policy_has_learned_outlasts_a_restart(tmp_path):
    def started():
        url = f"disk://{tmp_path}/store?size=16MiB"
        return Engine(
            change=lambda config: config.kv_transfer_config.kv_connector_extra_config.update(store=url)
        )

    engine = started()
    untaught = engine.index._core.learned_state()
    for seed in range(130):
        engine.ask(tokens(PAGE + 1, seed % 50))
    engine.connector.shutdown()
    engine.ranks[0].connector.shutdown()
    assert started().index._core.learned_state() != untaught


def test_a_queued_request_is_prefetched_on_arrival(store):
    Engine("full", store).ask(PROMPT)
    engine = Engine("full", store)
    for i in range(8):
        engine.add(tokens(4, i), 300)
    queued = engine.add(PROMPT)
    engine.run_until(lambda: engine.index.peek(PROMPT) == 10 * PAGE, most_steps=250)
    assert len(engine.scheduler.running) == 8
    assert queued.num_computed_tokens == 0
    engine.audit()
    assert engine.counts["hit_tokens.store"] == 10 * PAGE


@pytest.mark.parametrize("model", ["full", "window", "recurrent"])
def test_requests_that_arrive_together_save_their_shared_prefix_once(model):
    engine = Engine(model)
    prompts = [PROMPT + tokens(2 * PAGE, seed) for seed in range(1, 5)]
    for prompt in prompts:
        engine.add(prompt)
    engine.finish()
    assert engine.counts["saved_tokens"] <= (10 + 4 * 2 + (model != "full") * 10) * PAGE
    for prompt in prompts:
        engine.forget()
        assert engine.ask(prompt).hit["host"] >= 11 * PAGE
    engine.audit()


def test_a_host_tier_smaller_than_the_prompt_keeps_its_head_and_says_so(store, caplog):
    engine = Engine("full", store, host_blocks=6)
    assert f"only the first {6 * PAGE} tokens of a sequence are kept, of up to 1024" in caplog.text
    engine.ask(PROMPT, 20)
    engine.forget(host=True)
    assert engine.ask(PROMPT).hit == {"store": 6 * PAGE}
    engine.audit()


def test_a_hit_that_finds_no_room_does_not_hold_its_request_back(store):
    Engine("full", store).ask(PROMPT)
    engine = Engine("full", store, host_blocks=12)
    hog = engine.add(tokens(10 * PAGE, 1), 500)
    engine.run_until(lambda: hog.num_output_tokens)
    request = engine.add(PROMPT)
    engine.run_until(request.is_finished)
    assert not hog.is_finished()
    assert engine.computed[request.request_id] == len(PROMPT)
    engine.audit()


@pytest.mark.parametrize("model", ["window", "only_window", "uneven"])
def test_a_request_is_saved_after_vllms_own_hit_but_not_the_windows_that_vllm_has_freed(model, store):
    engine = Engine(model, store)
    history = PROMPT + tokens(8 * PAGE, 1)
    engine.ask(history)
    engine.index.clear()
    # A queued request makes the end of its prompt a boundary, whose window vLLM no longer holds.
    with engine.index.lease(PROMPT):
        longer = engine.ask(history + tokens(2 * PAGE, 2))
    assert engine.computed[longer.request_id] == 2 * PAGE + 1
    engine.forget(host=True)
    assert engine.ask(PROMPT).hit == {}
    engine.forget(host=True)
    assert engine.ask(list(longer.all_token_ids)).hit == {"store": 20 * PAGE}
    engine.audit()


@pytest.mark.parametrize("model", ["window", "uneven"])
def test_requests_whose_system_prompt_hits_in_vllm_are_saved(model):
    engine = Engine(model)
    prompts = [PROMPT + tokens(6 * PAGE, seed) for seed in range(1, 6)]
    for prompt in prompts[:-1]:
        last = engine.ask(prompt)
    assert (last.hit, engine.computed[last.request_id]) == ({}, 6 * PAGE + 1)
    for prompt, pages in zip(prompts, [16, 16, 16, 16, 10], strict=True):
        engine.forget()
        assert engine.ask(prompt).hit == {"host": pages * PAGE}
    engine.audit()


def test_scoring_a_prompt_computes_all_of_it():
    engine = Engine()
    engine.ask(PROMPT)
    engine.forget()
    scored = engine.ask(PROMPT, params={"skip_reading_prefix_cache": True})
    assert (scored.hit, engine.computed[scored.request_id]) == ({}, len(PROMPT))
    engine.audit()


@every_model
@pytest.mark.parametrize("seed", range(4))
def test_conversations_under_pressure_read_only_right_bytes(model, seed, store):
    """Both memories are too small, requests are aborted at any stage, and the store fails now and then."""
    chance = random.Random(seed)
    groups = len(MODELS[model]) + (model == "uneven")
    engine = Engine(
        model,
        store,
        blocks=24 * groups,
        host_blocks=chance.choice([30, 80]) * groups,
        ranks=1 + seed % 2,
        overlap=seed % 3 > 0,
        write_policy="write_through" if seed else "write_through_selective",
        seed=seed,
    )
    histories, active = [tokens(40) + tokens(9, i) for i in range(6)], {}
    for turn in range(600):
        client = chance.randrange(40)
        if request := active.get(client):
            if chance.random() < 0.15:
                engine.abort(request)
            if request.is_finished():
                history = list(active.pop(client).all_token_ids)
                histories[client] = history[: chance.randrange(200) if len(history) > 200 else None]
        elif client < len(histories):
            active[client] = engine.add(histories[client] + tokens(20, turn), chance.randrange(1, 30))
        elif client == 6 and store.objects:
            chance.choice([store.flip, store.drop, lambda key: store.fail()])(chance.choice([*store.objects]))
        elif client == 7 and not active:
            engine.finish()
            engine.forget(host=True)
        engine.step()
    engine.audit()
    assert engine.counts["hit_tokens.host"] + engine.counts["hit_tokens.store"] > 0
