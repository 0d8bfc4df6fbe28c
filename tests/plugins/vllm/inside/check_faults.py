"""Faults of the store and the device, preemptions and aborts. Each leaves right bytes, and leaks nothing."""

import random

import pytest
from vllm.v1.request import RequestStatus

from tests.plugins.vllm.inside.rig import PAGE, Engine, tokens

PROMPT = tokens(10 * PAGE + 1)
HYBRIDS = ["full", "window", "recurrent", "all"]


@pytest.mark.parametrize("model", HYBRIDS)
def test_corrupt_pages_are_recomputed_and_then_hit_again(model, store):
    Engine(model, store).ask(PROMPT)
    for key in store.objects:
        store.flip(key)
    engine = Engine(model, store)
    assert engine.ask(PROMPT).hit == {}
    assert engine.counts["errors.corrupt"] > 0
    assert engine.counts["misses.corrupt"] == 1
    engine.forget(host=True)
    assert engine.ask(PROMPT).hit["store"] >= 9 * PAGE
    engine.audit()


def test_a_page_that_one_rank_lost_ends_the_hit_for_both(store):
    Engine("full", store, ranks=2).ask(PROMPT)
    first_write = next(keys for method, keys in store.calls if method == "write")
    store.drop(first_write[3])
    engine = Engine("full", store, ranks=2)
    assert engine.ask(PROMPT).hit == {"store": 3 * PAGE}
    engine.audit()


def test_a_store_that_is_down_is_a_miss_and_the_host_tier_serves_on(store):
    Engine("full", store).ask(PROMPT)
    store.down = True
    engine = Engine("full", store)
    assert engine.ask(PROMPT).hit == {}
    assert engine.counts["errors.down"] > 0
    engine.forget()
    assert engine.ask(PROMPT).hit == {"host": 10 * PAGE}
    engine.audit()


def test_a_frozen_store_delays_a_request_only_until_the_timeout(store):
    Engine("full", store).ask(PROMPT)
    store.pause()
    engine = Engine("full", store, prefetch_policy="timeout")
    request = engine.add(PROMPT, 3)
    engine.run_until(request.is_finished, most_steps=10**6)
    assert engine.counts["misses.store_slow"] == 1
    store.resume()
    engine.audit()


@pytest.mark.parametrize("model", HYBRIDS)
def test_a_failed_load_is_recomputed_once(model):
    engine = Engine(model, ranks=2)
    engine.ask(PROMPT)
    engine.forget()
    engine.ranks[1].executor.fail_copies = 1
    request = engine.ask(PROMPT, 3)
    assert engine.counts["errors.down"] > 0
    assert engine.computed[request.request_id] == len(PROMPT) + 2
    engine.audit()


@pytest.mark.parametrize("model", HYBRIDS)
@pytest.mark.parametrize("policy", ["write_through", "write_through_selective"])
def test_a_failed_backup_is_never_served_or_stored_and_costs_only_the_host_tier(model, policy, store):
    Engine(model, store, ranks=2).ask(stored := tokens(10 * PAGE + 1, 1))
    engine = Engine(model, store, ranks=2, write_policy=policy)
    engine.ranks[1].executor.fail_copies = 1
    engine.ask(PROMPT)
    assert engine.counts["errors.down"] > 0
    Engine(model, store, ranks=2).ask(PROMPT)  # The model checks every byte of what it finds.
    engine.forget()
    assert "host" not in engine.ask(PROMPT).hit
    assert engine.ask(stored).hit["store"] >= 9 * PAGE
    engine.forget()
    assert engine.ask(PROMPT).hit["host"] >= 9 * PAGE
    engine.audit()


def test_a_load_that_waited_for_a_backup_fails_with_it():
    engine = Engine()
    executor = engine.ranks[0].executor
    executor.paused, executor.fail_copies = {"backup"}, 1
    engine.run_until(engine.add(PROMPT).is_finished)
    engine.forget()
    second = engine.add(PROMPT)
    engine.run_until(lambda: second.status == RequestStatus.WAITING_FOR_REMOTE_KVS)
    executor.paused = set()
    executor.settle()
    engine.audit()
    assert engine.computed[second.request_id] == len(PROMPT)


@pytest.mark.parametrize("model", HYBRIDS)
@pytest.mark.parametrize("seed", range(2))
def test_copies_that_fail_and_resets_at_random_change_no_byte(model, seed, store):
    engine = Engine(model, store, ranks=2, overlap=True, blocks=120, host_blocks=150, seed=seed)
    rng = random.Random(seed)
    failing = rng.sample(range(30), 4)
    for number in range(40):
        rng.choice(engine.ranks).executor.fail_copies += number in failing
        engine.add(tokens(10 * PAGE, rng.randrange(4))[: rng.randrange(40, 160)], rng.randrange(1, 20))
        for _ in range(rng.randrange(30)):
            engine.step()
        engine.scheduler.reset_prefix_cache()
    engine.audit()
    assert engine.counts["errors.down"] and engine.counts["hit_tokens.host"]


@pytest.mark.parametrize("model", HYBRIDS)
@pytest.mark.parametrize("running", [False, True])
def test_vllms_cache_can_be_reset_while_a_backup_is_open(model, running, store):
    engine = Engine(model, store, blocks=60)
    executor = engine.ranks[0].executor
    executor.paused = {"backup"}
    request = engine.add(PROMPT, 5 if running else 1)
    engine.run_until(lambda: request.num_output_tokens)
    assert engine.scheduler.reset_prefix_cache(reset_running_requests=running)
    assert not len(engine.scheduler.kv_cache_manager.block_pool.cached_block_hash_to_block)
    # These would overwrite the blocks that are yet to be read, if they could have them.
    for seed in range(1, 9):
        engine.add(tokens(8 * PAGE, seed))
    for _ in range(100):
        engine.step()
    executor.paused = set()
    engine.finish()
    engine.forget(host=True)
    assert engine.ask(PROMPT).hit["store"] >= 9 * PAGE
    engine.audit()


def test_no_copy_touches_the_device_once_it_sleeps(store):
    engine = Engine("full", store)
    [rank] = engine.ranks
    rank.executor.paused = {"backup"}
    engine.run_until(engine.add(PROMPT).is_finished)
    rank.executor.paused = set()
    rank.connector.unregister_kv_caches()
    rank.lose_memory()
    engine.audit()
    assert Engine("full", store).ask(PROMPT).hit == {"store": 10 * PAGE}


@pytest.mark.parametrize("model", HYBRIDS)
@pytest.mark.parametrize("overlap", [False, True])
def test_a_preempted_request_resumes_from_the_host_and_counts_once(model, overlap):
    blocks = {"full": 26, "window": 42, "recurrent": 34, "all": 38}[model]
    engine = Engine(model, blocks=blocks, overlap=overlap)
    requests = [engine.add(tokens(5 * PAGE + 1, seed), 250) for seed in range(2)]
    engine.audit()
    assert sum(request.num_preemptions for request in requests) > 0
    assert engine.counts["resumed_tokens"] > 0
    assert engine.counts["hit_tokens.host"] == 0
    assert engine.counts["misses.never_seen"] + engine.counts["misses.diverged"] == 2


@pytest.mark.parametrize("model", HYBRIDS)
def test_blocks_are_not_reused_before_their_backup(model, store):
    engine = Engine(model, store, blocks=40)
    executor = engine.ranks[0].executor
    executor.paused = {"backup"}
    first = engine.add(PROMPT, 50)
    engine.run_until(lambda: first.num_output_tokens)
    engine.abort(first)
    for seed in range(1, 6):
        engine.add(tokens(8 * PAGE, seed))
    for _ in range(100):
        engine.step()
    executor.paused = set()
    engine.finish()
    engine.forget(host=True)
    assert engine.ask(PROMPT).hit["store"] >= 9 * PAGE
    engine.audit()


def test_a_page_is_not_loaded_before_its_backup():
    engine = Engine()
    executor = engine.ranks[0].executor
    executor.paused = {"backup"}
    first = engine.add(PROMPT)
    engine.run_until(first.is_finished)
    pool = engine.scheduler.kv_cache_manager.block_pool
    pool.evict_blocks(set(range(1, pool.num_gpu_blocks)))
    second = engine.add(PROMPT)
    for _ in range(50):
        engine.step()
    assert second.status == RequestStatus.WAITING_FOR_REMOTE_KVS
    executor.paused = set()
    engine.audit()
    assert engine.counts["hit_tokens.host"] == 10 * PAGE


def test_a_snapshot_that_was_evicted_while_its_request_queued_is_read_again(store):
    Engine("only_recurrent", store).ask(PROMPT)
    engine = Engine("only_recurrent", store)
    running = [engine.add(tokens(4, i), 300) for i in range(8)]
    engine.add(PROMPT)
    engine.run_until(lambda: engine.index.peek(PROMPT))
    engine.index.evict("host", 0)
    assert engine.index.peek(PROMPT) == 0
    for request in running:
        engine.abort(request)
    engine.audit()
    assert engine.counts["hit_tokens.store"] == 10 * PAGE


def test_a_prompt_that_ends_at_its_only_snapshot_is_not_looked_up_for_ever(store):
    engine = Engine("recurrent", store)
    engine.ask(PROMPT)
    engine.forget()
    request = engine.add(PROMPT[:-1])
    engine.run_until(request.is_finished, most_steps=2000)
    engine.audit()


@pytest.mark.parametrize("model", HYBRIDS)
def test_an_abort_at_every_stage_leaks_nothing(model, store):
    engine = Engine(model, store, overlap=True)
    engine.ask(PROMPT)
    stages = set()
    for steps in range(40):
        engine.forget(host=True)
        request = engine.add(PROMPT + tokens(120, steps), 30)
        for _ in range(steps):
            engine.step()
        stages.add(request.status)
        engine.abort(request)
        engine.finish()
    assert stages >= {RequestStatus.WAITING, RequestStatus.WAITING_FOR_REMOTE_KVS, RequestStatus.RUNNING}
    engine.forget(host=True)
    assert engine.ask(PROMPT).hit["store"] >= 9 * PAGE
    engine.audit()


@pytest.mark.parametrize("sleeps", [False, True])
def test_the_end_of_a_reply_is_saved_after_a_reset_but_not_from_a_device_that_has_slept(sleeps):
    engine = Engine()
    request = engine.add(PROMPT, 3 * PAGE + 1)
    engine.run_until(request.is_finished)
    engine.forget()
    if sleeps:
        engine.ranks[0].connector.unregister_kv_caches()
        engine.ranks[0].lose_memory()
        engine.handshake()
    assert engine.ask(list(request.all_token_ids)).hit == {"host": (10 if sleeps else 13) * PAGE}
    engine.audit()


def test_a_load_that_is_polled_for_between_steps_is_reported_once():
    engine = Engine()
    [rank] = engine.ranks
    assert rank.connector.supports_transfer_polling
    engine.ask(PROMPT)
    engine.forget()
    rank.executor.paused = {"load"}
    request = engine.add(PROMPT)
    engine.run_until(lambda: request.status == RequestStatus.WAITING_FOR_REMOTE_KVS)
    assert not rank.connector.get_transfer_results(set()).finished_recving
    rank.executor.paused = set()
    rank.executor.settle()
    polls = [rank.connector.get_transfer_results(set()).finished_recving for _ in range(2)]
    assert polls == [{request.request_id}, set()]
