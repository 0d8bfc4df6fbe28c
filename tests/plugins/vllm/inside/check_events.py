"""What a router learns from the events that vLLM publishes, and what a request's hints do."""

from collections import defaultdict

import msgspec
import pytest
from vllm.config import KVEventsConfig
from vllm.distributed.kv_events import AllBlocksCleared, BlockStored, KVEventBatch
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_hints import KvHintAction, KvHintsEnvelope

from tests.plugins.vllm.inside.rig import LOCAL, PAGE, Engine, attention, tokens

PROMPT = tokens(10 * PAGE + 1)


class Router:
    """Stands where vLLM's publisher does, and keeps for each medium what it was told of each block."""

    def __init__(self, *arguments, **options):
        def change(config):
            config.kv_events_config = KVEventsConfig(enable_kv_cache_events=True, publisher="null")

        self.engine = Engine(*arguments, change=change, **options)
        self.engine.scheduler.kv_event_publisher = self
        self.blocks = defaultdict(dict)

    def publish(self, batch):
        for event in msgspec.msgpack.decode(msgspec.msgpack.encode(batch), type=KVEventBatch).events:
            if isinstance(event, AllBlocksCleared):
                self.blocks.clear()
            elif event.group_idx == 0:
                (self._store if isinstance(event, BlockStored) else self._remove)(event)

    def _store(self, event):
        known, parent, size = self.blocks[event.medium], event.parent_block_hash, event.block_size
        assert event.medium != "CPU" or (
            (parent is None or parent in known) and known.keys().isdisjoint(event.block_hashes)
        )
        for i, name in enumerate(event.block_hashes):
            lists = event.extra_keys, event.lookahead_token_ids
            facts = event.token_ids[i * size : (i + 1) * size], event.kv_cache_spec_kind, event.session_id
            known[name], parent = (parent, *facts, *(each and each[i] for each in lists)), name

    def _remove(self, event):
        for name in event.block_hashes:
            del self.blocks[event.medium][name]


@pytest.mark.parametrize("lookahead", [0, 1])
@pytest.mark.parametrize("model", ["full", "uneven", "recurrent"])
def test_the_lower_tiers_are_announced_just_as_vllms_own_cache_is(model, lookahead, store):
    router = Router(model, store, ranks=2, lookahead=lookahead)
    router.engine.ask(PROMPT, 2 * PAGE + 5, cache_salt="tenant", session_id="chat")
    router.engine.audit()
    assert len(router.blocks["GPU"]) == 12
    assert router.blocks["CPU"] == router.blocks["STORAGE"] == router.blocks["GPU"]


def test_a_page_of_two_blocks_is_announced_as_both(store):
    router = Router([FullAttentionManager.layer_config(attention(PAGE // 2)), LOCAL], store)
    router.engine.ask(PROMPT)
    assert len(router.blocks["GPU"]) == 20
    assert router.blocks["CPU"] == router.blocks["STORAGE"] == router.blocks["GPU"]


def test_a_hit_from_the_store_is_announced_after_a_restart(store):
    Engine("full", store).ask(PROMPT)
    router = Router("full", store)
    assert router.engine.ask(PROMPT).hit == {"store": 10 * PAGE}
    assert len(router.blocks["CPU"]) == 10
    assert router.blocks["CPU"] == router.blocks["STORAGE"] == router.blocks["GPU"]


def test_a_write_that_failed_is_not_announced(store):
    store.down = True
    router = Router("full", store)
    router.engine.ask(PROMPT)
    assert (len(router.blocks["CPU"]), len(router.blocks["STORAGE"])) == (10, 0)


def test_a_router_knows_what_the_host_tier_has_after_evictions():
    router = Router(host_blocks=30)
    engine, prompts = router.engine, [PROMPT[: 2 * PAGE] + tokens(7 * PAGE + 1, seed) for seed in range(1, 9)]
    for prompt in prompts + prompts[::-2]:
        engine.ask(prompt)
    own = sum(max(0, engine.index.peek(prompt) // PAGE - 2) for prompt in prompts)
    assert len(router.blocks["CPU"]) == 2 + own == 30
    assert "STORAGE" not in router.blocks


def test_a_failed_backup_takes_the_host_tier_back():
    router = Router()
    router.engine.ask(PROMPT)
    router.engine.ranks[0].executor.fail_copies = 1
    router.engine.ask(tokens(3 * PAGE, 1))
    assert (len(router.blocks["CPU"]), len(router.blocks["GPU"])) == (0, 13)


def test_after_a_reset_of_vllms_cache_pages_are_announced_as_they_hit():
    router = Router()
    router.engine.ask(PROMPT)
    router.engine.forget()
    assert router.engine.ask(PROMPT[: 4 * PAGE + 1]).hit == {"host": 4 * PAGE}
    assert len(router.blocks["CPU"]) == 4


def hints(action, message="first", **payload):
    return {"kv_hints": KvHintsEnvelope("0.1", message, [KvHintAction("1", action, "1.0", payload)])}


def hit_after_a_flood(engine):
    for seed in range(1, 8):
        engine.ask(tokens(10 * PAGE + 1, seed))
    engine.forget()
    return engine.ask(PROMPT).hit


@pytest.mark.parametrize("model", ["full", "window", "recurrent"])
@pytest.mark.parametrize(
    ("fields", "is_kept"),
    [
        ({}, False),
        ({"session_id": "chat"}, True),
        ({"session_id": "x" * 5000}, True),
        ({"priority": -1}, True),
        ({"priority": 1}, False),
        (hints("cpu.retain", lease_id="a", ttl_s=60), True),
        (hints("cpu.retain", lease_id="a", ttl_s="soon"), False),
    ],
    ids=["none", "session", "long session", "urgent", "not urgent", "retain", "malformed"],
)
def test_a_hint_keeps_a_prompt_through_a_flood(model, fields, is_kept):
    engine = Engine(model, host_blocks=48, eviction_policy="priority" if "priority" in fields else "lru")
    engine.ask(PROMPT, **fields)
    assert (hit_after_a_flood(engine).get("host", 0) >= 9 * PAGE) == is_kept
    engine.audit()


@pytest.mark.parametrize("while_it_runs", [False, True])
def test_a_release_ends_a_retention(while_it_runs):
    engine = Engine(host_blocks=48, eviction_policy="lru")
    engine.add(PROMPT, 5, **hints("cpu.retain", lease_id="a"))
    if not while_it_runs:
        engine.finish()
    engine.ask([5, 6], **hints("cpu.release", "second", lease_id="a"))
    assert hit_after_a_flood(engine) == {}
    engine.audit()
