"""A real SGLang server, started by the command in docs/sglang.md, over a real disk and a real Redis.

Starts are slow, so each model's server is restarted once and then shared. A cold run is one with a new salt.
"""

import http.client
import itertools
import re
import signal
import uuid

import numpy as np
import pytest

from bench.peers import ROOT, SGLANG
from bench.servers import wait_until
from tests.engine.models import random_tokens, save_tiny_model
from tests.plugins.rig import disk, installed_with_hicache, python_with_hicache
from tests.plugins.sglang_rig import PAGE, Sglang, answer, environment

pytestmark = [pytest.mark.plugins, pytest.mark.timeout(1200)]

# The pools that SGLang makes for each. Windows are longer than a page, and shorter than the prompts.
MODELS = {
    "llama": ("KV", {}),
    "gemma3_text": ("Full + SWA", {"sliding_window": 100}),
    "lfm3": ("KV + MAMBA", {}),
}
STORED = 8 * PAGE  # SGLang takes this recurrent model's snapshots every 256 tokens.
_seeds = itertools.count()


def new_prompt():
    return random_tokens(STORED + 20, seed=next(_seeds))


def cold(engine, prompt, tokens=8):
    result = engine.generate(prompt, tokens, cache_salt=uuid.uuid4().hex)
    assert result.cached == 0
    return result


def store(engine, prompt, **fields):
    """Compute a prompt, and leave it in the store alone."""
    result = engine.generate(prompt, **fields)
    engine.forget()
    return result


def assert_store_serves(engine, prompt, expected, **fields):
    read = engine.settled_count("read_pages")
    result = store(engine, prompt, **fields)
    assert result.matches(expected)
    assert result.cached == result.from_store == STORED
    engine.wait_count("read_pages", read + STORED // PAGE)


def assert_store_recovers(engine, prompt, expected):
    def hits():
        result = store(engine, prompt)
        assert result.matches(expected)
        return result.from_store == STORED

    wait_until(hits, "the store to serve again", 60)


@pytest.fixture(scope="module")
def redis(network, tmp_path_factory):
    return network.redis(tmp_path_factory.mktemp("redis"))


@pytest.fixture(scope="module", params=MODELS)
def restarted(request, network, redis, tmp_path_factory):
    """A server whose earlier life left one prompt on disk and one in Redis."""
    folder = tmp_path_factory.mktemp(request.param)
    pools, config = MODELS[request.param]
    model = save_tiny_model(folder / "model", request.param, **config)
    engine = Sglang(network, folder, model, disk(folder))
    request.addfinalizer(engine.server.kill)
    assert f"pools={pools}," in engine.ready().server.log()
    engine.family, engine.folder, engine.before = request.param, folder / "store", {}
    for name in ("disk", "redis"):
        if name == "redis":
            engine.attach(store=redis.url, identity=engine.family)
        prompt = new_prompt()
        engine.before[name] = prompt, store(engine, prompt)
        assert engine.before[name][1].cached == 0
    return engine.restart()


@pytest.fixture
def on_disk(restarted):
    """The server as it was launched, with the identity of its files. These tests come first."""
    if restarted.attached:
        restarted.restart()
    return restarted


@pytest.fixture
def engine(restarted, redis):
    restarted.attach(store=redis.url, identity=restarted.family)
    return restarted


def test_after_a_restart_the_disk_serves_the_prompt(on_disk):
    assert_store_serves(on_disk, *on_disk.before["disk"])
    wait_until(lambda: re.search("hicache store: read_pages=[1-9]", on_disk.server.log()), "the log")


def test_pages_that_rotted_on_disk_are_recomputed_and_replaced(on_disk):
    prompt, expected = on_disk.before["disk"]
    np.memmap(on_disk.folder / "pages", np.uint8)[100::4096] ^= 0x40
    result = store(on_disk, prompt)
    assert result.matches(expected) and result.cached == 0
    on_disk.wait_count("corrupt_pages", 1)
    assert_store_recovers(on_disk, prompt, expected)


def test_after_a_restart_redis_serves_the_prompt(engine):
    assert_store_serves(engine, *engine.before["redis"])


def test_only_the_same_salt_hits(engine):
    prompt = new_prompt()
    expected = store(engine, prompt, cache_salt="ours")
    for fields in ({"cache_salt": "theirs"}, {"extra_key": "ours"}, {}):
        result = store(engine, prompt, **fields)
        assert result.matches(expected) and result.cached == 0
    assert_store_serves(engine, prompt, expected, cache_salt="ours")


def test_each_corrupt_page_in_redis_is_a_miss_and_is_replaced(engine, network):
    network.run(["redis-cli", "flushall"])
    prompt = new_prompt()
    expected = store(engine, prompt)
    keys = network.run(["redis-cli", "keys", "*"]).split()
    assert len(keys) >= STORED // PAGE
    corrupt = engine.settled_count("corrupt_pages")
    for key in keys:
        network.run(["redis-cli", "bitfield", key, "incrby", "u1", "2001", "1"])
        assert store(engine, prompt).matches(expected)
    engine.wait_count(
        "corrupt_pages", corrupt + STORED // PAGE + len(MODELS[engine.family][0].split("+")) - 1
    )
    assert_store_serves(engine, prompt, expected)


def test_it_serves_on_while_redis_is_dead_and_hits_again_after(engine, redis):
    prompt = new_prompt()
    expected = store(engine, prompt)
    errors = engine.settled_count("errors")
    redis.kill()
    try:
        result = store(engine, prompt)
    finally:
        redis.start().wait_ready()
    assert result.matches(expected) and result.cached == 0
    engine.wait_count("errors", errors + 1)
    assert_store_recovers(engine, prompt, expected)


def test_a_preempted_request_resumes_exactly(engine):
    # With recurrent state, SGLang refuses to flush while the preempted request waits.
    flush = engine.family != "lfm3"

    def preempted():
        prompt = new_prompt()
        expected = cold(engine, prompt, 100)
        running = engine.send_and_wait_for_decode(prompt, 100, rid="preempted")
        engine.preempt(flush=flush)
        result = answer(running)
        assert result.matches(expected)
        return result.retractions and (not flush or "prefetch success req=preempted" in engine.server.log())

    wait_until(preempted, "a preemption before the request's end", 120)


def test_requests_aborted_while_reading_or_running_leave_the_pages_whole(engine, redis):
    prompt = new_prompt()
    expected = store(engine, prompt)
    redis.process.send_signal(signal.SIGSTOP)
    try:
        waiting = engine.send(prompt, rid="waiting")
        engine.abort("waiting", waiting)
    finally:
        redis.process.send_signal(signal.SIGCONT)
    engine.abort("running", engine.send_and_wait_for_decode(prompt, 1000, rid="running"))
    engine.forget()
    assert_store_recovers(engine, prompt, expected)


def test_other_weights_under_the_same_name_never_hit(restarted, redis):
    engine, (prompt, old), config = restarted, restarted.before["disk"], MODELS[restarted.family][1]
    save_tiny_model(engine.model, engine.family, seed=1, **config)
    new = store(engine.restart(), prompt)
    assert new.cached == 0 and not new.matches(old)
    assert_store_serves(engine, prompt, new)

    # And the first ones again, this time without a restart.
    engine.attach(store=redis.url, identity="step 1")
    store(engine, prompt)
    save_tiny_model(engine.model, engine.family, seed=0, **config)
    engine.server.request("/update_weights_from_disk", {"model_path": str(engine.model)})
    for _ in range(2):
        result = store(engine, prompt)
        assert result.cached == 0 and result.matches(old)
    assert "The weights were updated" in engine.server.log()
    for options, error in (({}, "set .identity."), ({"identity": "step 1"}, "give a new one")):
        with pytest.raises(http.client.HTTPException, match=error):
            engine.attach(store=redis.url, **options)
    engine.attach(store=redis.url, identity="step 2")
    assert store(engine, prompt).cached == 0
    assert_store_serves(engine, prompt, old)

    # A peer may write the weights in place between the first two calls, and the last one spoils them.
    engine.server.request("/begin_weight_update", {})
    engine.server.request("/end_weight_update", {})
    engine.forget()
    assert store(engine, prompt).cached == 0
    engine.attach(store=redis.url, identity="step 3")
    engine.server.request("/weights_checker", {"action": "reset_tensors"})
    with pytest.raises(http.client.HTTPException, match="give a new one"):
        engine.attach(store=redis.url, identity="step 3")


def test_ranks_layouts_lookups_and_refusals_on_its_real_pools(network):
    network.run([python_with_hicache(SGLANG), ROOT / "tests/plugins/sglang_cases.py"], env=environment())


def test_installing_hicache_changes_neither_torch_nor_transformers():
    python_with_hicache(SGLANG)
    script = "from importlib.metadata import version; print(version('torch'), version('transformers'))"
    torch, transformers = (version.partition("+")[0] for version in SGLANG.run("-c", script).split())
    assert {f"torch=={torch}", f"transformers=={transformers}"} <= set(" ".join(SGLANG.installs).split())
    assert installed_with_hicache(SGLANG) == {"hicache"}
