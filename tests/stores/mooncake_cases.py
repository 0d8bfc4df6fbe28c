"""Run by test_mooncake.py, in a network namespace of their own."""

import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest

from bench.servers import Mooncake, wait_until
from hicache import InputError
from hicache.tiers.stores import mooncake, open_store
from hicache.tiers.stores.conformance import StoreConformance
from hicache.tiers.stores.page_store import PageStore, Result
from tests.stores.rig import SCOPE, Chain, assert_multiturn_reaches_its_ceiling, log_lines


@pytest.fixture(scope="module")
def shared():
    with Mooncake() as servers:
        yield servers


@pytest.fixture
def servers():
    with Mooncake("64MB") as servers:
        yield servers


class TestConformance(StoreConformance):
    @pytest.fixture(scope="class")
    @classmethod
    def kept(cls, shared):
        """Closing a client takes a second, so only the test of closing has one of its own."""
        with closing(open_store(shared.url)) as store:
            yield store

    @pytest.fixture(params=["staged", "direct"])
    def store(self, shared, kept, request, monkeypatch):
        store = open_store(shared.url) if "closing" in request.node.name else kept
        if request.param == "direct":
            # The suite's memory is in no pool, but TCP needs none.
            monkeypatch.setattr(store, "_direct_spans", lambda spans: min(spans.shape[1], 2))
        yield store
        if store is not kept:
            store.close()


class Spy:
    """The real client, with a record of the memory that was registered and moved."""

    def __init__(self, client):
        self.client, self.registered, self.moved = client, [], []

    def __getattr__(self, name):
        def call(*arguments, **options):
            if name == "register_buffer":
                self.registered.append(arguments)
            if name.endswith("multi_buffers"):
                self.moved += zip(np.ravel(arguments[1]), np.ravel(arguments[2]), strict=True)
            return getattr(self.client, name)(*arguments, **options)

        return call


def test_pages_move_in_the_pool_itself_and_only_in_registered_memory(shared):
    """TCP takes any memory, but RDMA would not."""
    store = open_store(shared.url)
    store._client = spy = Spy(store._client)
    chain, pages = Chain("pool", 20), PageStore(store)
    pool = np.zeros_like(chain.data)
    pages.register(pool.ctypes.data, pool.nbytes)
    assert chain.write(pages) == chain.read(pages, into=pool) == chain.read(pages, into=pool) == chain.whole
    assert spy.registered.count((pool.ctypes.data, pool.nbytes)) == 1
    assert {(page.ctypes.data, page.nbytes) for page in pool} <= set(spy.moved)
    for address, size in spy.moved:
        assert any(start <= address and address + size <= start + length for start, length in spy.registered)
    pages.close()
    assert not store._pools and spy.unregister_buffer(pool.ctypes.data) < 0
    store.close()


def test_a_page_given_twice_fills_both_buffers(shared):
    chain = Chain("twice", 2)
    with PageStore(shared.url) as pages:
        chain.write(pages)
        chain.hashes, chain.data = chain.hashes * 2, np.tile(chain.data, (2, 1))
        assert chain.read(pages) == Result(4)


@pytest.mark.parametrize("page_bytes", [4999, 5001])
def test_a_bad_object_is_replaced_although_it_is_leased(shared, page_bytes):
    good = Chain(f"replaced {page_bytes}")
    with PageStore(shared.url) as pages:
        Chain(f"replaced {page_bytes}", page_bytes=page_bytes).write(pages)
        assert good.read(pages) == Result(0, "corrupt")
        assert good.round_trips(pages)


def test_absent_at_start_killed_and_restarted(servers, caplog):
    chain = Chain("restart")
    servers.master.kill()
    with PageStore(servers.url) as pages:
        assert servers.url in log_lines(caplog)[0]
        for _ in range(2):
            assert [chain.read(pages) for _ in range(3)] == [Result(0, "down")] * 3
            servers.master.start()
            wait_until(lambda: chain.round_trips(pages), "hits")
            servers.master.kill()


@pytest.mark.parametrize(("frozen", "fault"), [("master", "down"), ("owner", "missing")])
def test_a_frozen_server_costs_one_transfer_and_writes_nothing_late(servers, frozen, fault):
    chain = Chain("frozen", 64, 100_000)
    pool = np.zeros_like(chain.data)
    with PageStore(servers.url) as pages:
        pages.register(pool.ctypes.data, pool.nbytes)
        assert chain.round_trips(pages)
        getattr(servers, frozen).freeze()
        pages._chain.members[0].store._client = spy = Spy(pages._chain.members[0].store._client)
        assert chain.read(pages, into=pool) == Result(0, fault)
        assert 0 < len(spy.moved) <= mooncake._WAVE_SPANS
        pool[:] = 7
        getattr(servers, frozen).thaw()
        wait_until(lambda: chain.read(pages) == chain.whole, "hits")
        assert (pool == 7).all()


def test_a_client_that_gave_up_on_a_transfer_is_closed_and_replaced(servers, monkeypatch):
    chain, store = Chain("given up"), open_store(servers.url)
    pages = PageStore(store)
    assert chain.round_trips(pages)
    monkeypatch.setattr(mooncake, "_GIVES_UP_S", 0.5)
    servers.owner.freeze()
    assert chain.read(pages) == Result(0, "down") and store._client is None
    servers.owner.thaw()
    wait_until(lambda: chain.read(pages) == chain.whole, "hits")
    store.close()


def test_a_dead_owner_is_a_miss(servers):
    chain = Chain("owner")
    with PageStore(servers.url) as pages:
        assert chain.round_trips(pages)
        servers.owner.kill()
        assert chain.read(pages) == Result(0, "missing")
        servers.owner.start()
        wait_until(lambda: chain.round_trips(pages), "hits")


def test_one_dead_owner_of_two_loses_only_its_own_pages(servers, caplog, monkeypatch):
    monkeypatch.setattr(mooncake, "_OWNER_PAUSE_S", 600)
    chains = [Chain(i, 1) for i in range(40)]
    with servers.new_owner() as second, closing(open_store(servers.url)) as store:
        pages = PageStore(store)
        assert all(chain.round_trips(pages) for chain in chains)
        owners = mooncake._owners(store._client, [chain.keys[0] for chain in chains])
        second.kill()
        store._client = spy = Spy(store._client)
        hits = [chain.keys[0] for chain in chains if chain.read(pages) == chain.whole]
        assert hits == [key for key in (chain.keys[0] for chain in chains) if owners[key] == owners[hits[0]]]
        assert len(spy.moved) == len(hits) + 1 < 40
        assert pages.stats()["errors"] == 0 and "does not answer" in log_lines(caplog)[0]


def test_writes_to_a_dead_owner_are_refused_with_the_reason(servers):
    with closing(open_store(servers.url)) as store:
        pages = PageStore(store)
        assert Chain("before").round_trips(pages) and store._refusal is None
        servers.owner.kill()
        assert Chain("during").write(pages) == Result(0, "dropped") and "owner" in store._refusal
        wait_until(lambda: Chain("during").write(pages) and "no client lends" in store._refusal, "the master")
        servers.owner.start()
        wait_until(lambda: Chain("after").round_trips(pages), "hits")
        assert store._refusal is None and pages.stats()["errors"] == 0


def test_a_full_store_drops_writes_and_stays_up(servers):
    first, results = Chain("first", 4, 1 << 20), []
    with PageStore(servers.url) as pages:
        assert first.round_trips(pages)
        for i in range(100):
            chain = Chain(i, 1, 1 << 20)
            results.append(chain.write(pages).fault)
            pages.touch(SCOPE, chain.hashes)
        assert set(results) == {None, "dropped"} and pages.stats()["errors"] == 0
        assert first.read(pages) == first.whole


def test_a_program_exits_without_close(shared):
    program = f"""
from hicache.tiers.stores.page_store import PageStore
from tests.stores.rig import Chain
pages = PageStore({shared.url!r})
assert Chain("exit").round_trips(pages)
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)


def test_a_missing_library_names_the_extra(shared, monkeypatch):
    monkeypatch.setitem(sys.modules, "mooncake.store", None)
    with pytest.raises(InputError, match=r"hicache\[mooncake\]"):
        open_store(shared.url)


def test_multiturn(shared, tmp_path):
    assert_multiturn_reaches_its_ceiling(shared.url, tmp_path)
