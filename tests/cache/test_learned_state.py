"""What the policy has learned is kept beside a machine's store, and no file there can do harm."""

import math
import random
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256

import pytest

from hicache import HiCache, Index, Mailbox, learned_state
from tests.rig.executor import SimExecutor
from tests.rig.model import spec_of
from tests.rig.ranks import Lockstep, by_heads

SPEC, PAGE, CLIENTS = spec_of(), 16, 12
HEAD = struct.Struct("<16s16sQd")


def open_cache(store, spec=SPEC, **options):
    sim = SimExecutor()
    sizes = {"device_size": f"{8 * PAGE}tok", "host_size": 0, "write_policy": "write_through"}
    cache = HiCache(spec, store=store, _executor=sim, clock=sim.now, **sizes | options)
    cache.sim = sim
    return cache


def device_hits(cache, requests):
    """More clients than fit come back in a fixed order, so LRU never hits."""
    hits = 0
    for number in range(requests):
        cache.sim.advance(1)
        tokens = [number % CLIENTS] * (PAGE + 1)
        with cache.lease(tokens) as lease:
            lease.wait()
            hits += lease.hit.by_tier["device"] // PAGE
            if not lease.length:
                cache.prepare([lease], [PAGE]).commit([tokens[:PAGE]])
        assert cache.flush()
    cache.audit()
    return hits


def run(store, requests=100, **options):
    with open_cache(store, **options) as cache:
        return device_hits(cache, requests)


def sealed(body):
    return body + struct.pack("<I", zlib.crc32(body))


def url_of(folder):
    return f"disk://{folder}?size=64MiB"


def the_file(folder):
    (path,) = folder.glob("learned-*")
    return path


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The name and the bytes of a file that was learned from 700 requests."""
    folder = tmp_path_factory.mktemp("taught")
    run(url_of(folder), 700)
    return the_file(folder).name, the_file(folder).read_bytes()


def plant(folder, name, data):
    run(url_of(folder), 0)
    (folder / name).write_bytes(data)


@pytest.mark.parametrize("scheme", ["disk", "disks", "shm"])
def test_a_restarted_cache_leads_from_its_first_requests(tmp_path, scheme):
    url = f"{scheme}://{tmp_path}/a{f',{tmp_path}/b' * (scheme == 'disks')}?size=64MiB"
    assert run(url) == 0
    run(url, 700)
    assert run(url) > 30


def test_the_file_is_as_the_manual_says(saved):
    name, data = saved
    owner = sha256(f"{PAGE} {SPEC.identity}".encode()).digest()[:16]
    assert name == f"learned-{owner[:8].hex()}"
    assert HEAD.unpack_from(data)[:3] == (b"hicache learned1", owner, 700)
    assert data == sealed(data[:-4])
    capacity, *_, requests, trusts_model = struct.unpack_from("<8f", data, HEAD.size)
    assert (capacity, requests, trusts_model) == (8, 700, 1)
    terms, rest = divmod(len(data) - HEAD.size - 4 * (2 * 8 + 2 * 60) - 4, 2 + 4 * 31)
    assert (terms > 5, rest) == (True, 0)


def with_number(data, offset, number):
    return sealed(data[:offset] + struct.pack("<f", number) + data[offset + 4 : -4])


DAMAGE = {
    "empty": lambda data: b"",
    "cut short": lambda data: data[: len(data) // 2],
    "one bit": lambda data: data[:300] + bytes([data[300] ^ 1]) + data[301:],
    "a later version": lambda data: sealed(data[:15] + b"2" + data[16:-4]),
    "another owner": lambda data: sealed(data[:16] + bytes(16) + data[32:-4]),
    "half a term": lambda data: sealed(data[:-40]),
    "no such feature": lambda data: sealed(data[:-130] + b"\5" + data[-129:-4]),
    "not a number": lambda data: with_number(data, len(data) - 8, math.nan),
    "a negative count": lambda data: with_number(data, len(data) - 8, -1),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_or_foreign_file_is_ignored(tmp_path, saved, damage):
    plant(tmp_path, saved[0], DAMAGE[damage](saved[1]))
    assert run(url_of(tmp_path)) == 0


def test_a_malformed_file_is_replaced_whatever_it_claims_to_have_seen(tmp_path, saved):
    plant(tmp_path, saved[0], DAMAGE["not a number"](saved[1]))
    run(url_of(tmp_path), 200)
    assert HEAD.unpack_from(the_file(tmp_path).read_bytes())[2] == 200


def test_a_folder_in_the_files_place_costs_nothing(tmp_path, saved):
    run(url_of(tmp_path), 0)
    (tmp_path / saved[0]).mkdir()
    assert run(url_of(tmp_path), 200) == 0
    assert the_file(tmp_path).is_dir()


def test_another_model_size_or_policy_does_not_start_from_it(tmp_path, saved):
    plant(tmp_path, *saved)
    assert run(url_of(tmp_path), spec=spec_of("another")) == 0
    assert run(url_of(tmp_path), device_size=f"{4 * PAGE}tok") == 0
    assert run(url_of(tmp_path), 200, eviction_policy="lru") == 0
    assert the_file(tmp_path).read_bytes() == saved[1]
    assert run(url_of(tmp_path)) > 30


def places_of_numbers(state):
    return [*range(0, 544, 4), *(at + i for at in range(546, len(state), 126) for i in range(0, 124, 4))]


def test_any_numbers_that_are_accepted_leave_a_working_policy(saved):
    rng, state, accepted = random.Random(0), saved[1][HEAD.size : -4], 0
    for _ in range(40):
        changed = bytearray(state)
        for at in rng.sample(places_of_numbers(state), 12):
            struct.pack_into("<f", changed, at, rng.choice([0, 1e-38, 1e-8, 1, 1e8, 1e17]))
        sim = SimExecutor()
        with Index(SPEC, Mailbox(), device_blocks=8, clock=sim.now) as index:
            index.sim = sim
            accepted += index._core.restore_learned_state(bytes(changed))
            device_hits(index, 60)
            after = index._core.learned_state()
        assert all(math.isfinite(struct.unpack_from("<f", after, at)[0]) for at in places_of_numbers(after))
    assert 10 < accepted < 40


def test_caches_that_save_at_once_leave_one_whole_file(tmp_path, monkeypatch):
    monkeypatch.setattr(learned_state, "SAVE_EVERY_S", 0.001)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(run, [url_of(tmp_path)] * 3, [600] * 3))
    data = the_file(tmp_path).read_bytes()
    assert data == sealed(data[:-4])
    assert run(url_of(tmp_path)) > 30


def test_a_cache_that_has_seen_little_leaves_the_state_of_one_that_has_seen_more(tmp_path, saved):
    with open_cache(url_of(tmp_path)) as young:
        (tmp_path / saved[0]).write_bytes(saved[1])
        device_hits(young, 200)
    assert the_file(tmp_path).read_bytes() == saved[1]


def test_ranks_start_from_the_same_state_though_only_one_has_it(tmp_path, saved):
    plant(tmp_path / "1", *saved)

    def program(group):
        return run(url_of(tmp_path / str(group.rank)), spec=by_heads(SPEC, group.rank), group=group)

    first, second = Lockstep(2).run(program)
    assert first == second > 30
