import cProfile
import os
import random
import shutil
import signal
import subprocess
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import partial
from itertools import repeat

import numpy as np
import pytest

from hicache import InputError
from hicache.tiers import _native
from hicache.tiers.stores import open_store
from hicache.tiers.stores.conformance import StoreConformance
from hicache.tiers.stores.disk import folder as disk_folder
from hicache.tiers.stores.disk.index import index_key
from hicache.tiers.stores.page_store import PageStore, Result
from tests.stores.rig import SCOPE, Chain, log_lines, require, spans_of


class TestConformance(StoreConformance):
    @pytest.fixture
    def store(self, tmp_path):
        store = open_store(f"disk://{tmp_path}?size=80MiB")
        yield store
        store.close()


class TestConformanceWithAColdPageCache(TestConformance):
    @pytest.fixture(autouse=True)
    def _cold(self, monkeypatch):
        def read_cold(fd, *arguments):
            os.fsync(fd)
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
            return read_objects(fd, *arguments)

        read_objects = _native.read_objects
        monkeypatch.setattr(_native, "read_objects", read_cold)


DOWN = Result(0, "down")
PAGE_BYTES = 65_536  # Four extents.
forks = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "store"


@contextmanager
def opened(folder, options="size=4MiB"):
    with closing(open_store(f"disk://{folder}?{options}")) as store:
        pages = PageStore(store)
        pages.disk = store
        yield pages
        store.audit()


@contextmanager
def child(work):
    """A forked process that is killed at the end."""
    if (pid := os.fork()) == 0:
        try:
            work()
            os._exit(0)
        finally:
            traceback.print_exc()
            os._exit(1)
    try:
        yield pid
    finally:
        with suppress(ChildProcessError):
            if os.waitpid(pid, os.WNOHANG)[0] == 0:
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)


def stop(*_):
    os.kill(os.getpid(), signal.SIGSTOP)


def wait_for_stop(pid):
    assert os.WIFSTOPPED(os.waitpid(pid, os.WUNTRACED)[1])


def real_bytes(folder):
    return sum(max(p.stat().st_size, p.stat().st_blocks * 512) for p in [folder, *folder.rglob("*")])


def fill(pages, name, chains=20):
    for i in range(chains):
        assert Chain(f"{name} {i}", 4, PAGE_BYTES).write(pages) == Result(4)


def test_a_restart_keeps_the_pages_and_the_size(folder):
    with opened(folder) as pages:
        assert Chain("a").round_trips(pages)
        stats = pages.stats()
    with opened(folder, "") as pages:
        assert Chain("a").read(pages) == Result(4)
        assert pages.stats()["capacity_bytes"] == stats["capacity_bytes"]
        assert pages.stats()["used_bytes"] == 4 * 16384


def test_only_the_owner_can_read_the_files(folder):
    with opened(folder):
        assert [p for p in [folder, *folder.rglob("*")] if p.stat().st_mode & 0o077] == []


def test_a_full_store_loses_the_tail_of_its_oldest_chain(folder):
    with opened(folder) as pages:
        room = pages.stats()["capacity_bytes"] // 65536
        old, new = Chain("old", room, PAGE_BYTES), Chain("new", 5, PAGE_BYTES)
        for i in range(room):
            pages.write(SCOPE, old.hashes[i : i + 1], spans_of(old.data[i : i + 1]))
        pages.touch(SCOPE, old.hashes)
        new.write(pages)
        assert old.stored(pages) == (True,) * (room - 5) + (False,) * 5


def test_reading_renews_and_a_new_page_outlives_those_that_were_read(folder):
    with opened(folder) as pages:
        chains = [Chain(i, 1, PAGE_BYTES) for i in range(pages.stats()["capacity_bytes"] // 65536)]
        assert all(chain.write(pages) == Result(1) for chain in chains)
        assert all(chain.read(pages) == Result(1) for chain in [*chains[1:], chains[0]])
        new = Chain("new", 1, PAGE_BYTES)
        new.write(pages)
        Chain("newer", 1, PAGE_BYTES).write(pages)
        assert [chain.stored(pages)[0] for chain in [new, *chains[:4]]] == [True, True, False, False, True]


@pytest.mark.slow
def test_a_lookup_among_500_000_pages_takes_the_steps_of_one_among_1000(folder):
    def steps():
        with cProfile.Profile() as profile:
            assert pages.contains(SCOPE, hashes[:256]).pages == 256
        return sum(entry.callcount for entry in profile.getstats())

    def publish(some):
        """Only the index is filled, since a lookup reads no pages."""
        with store._changing() as (_, index):
            places = index.reserve(b"t", len(some), 1, lambda *_: True)
            index.publish(b"t", 1, zip(map(index_key, SCOPE.keys(some)), repeat(0), places))

    hashes = [b"%d" % i for i in range(500_000)]
    with closing(open_store(f"disk://{folder}?size=16GiB")) as store:
        pages = PageStore(store)
        publish(hashes[:1000])
        few = steps()
        for first in range(1000, len(hashes), 1000):
            publish(hashes[first : first + 1000])
        assert steps() == few and pages.stats()["used_bytes"] == len(hashes) * 16384


def test_what_is_larger_than_the_store_is_dropped_and_evicts_nothing(folder):
    with opened(folder) as pages:
        Chain("small").write(pages)
        assert Chain("huge", 1, 5 << 20).write(pages) == Result(0, "dropped")
        assert Chain("small").read(pages) == Result(4)


@pytest.mark.parametrize("size_bytes", [1 << 20, 3 << 20, 48 << 20])
def test_mixed_sizes_keep_every_extent_accounted_for_and_the_cap(folder, size_bytes):
    rng, chains = random.Random(size_bytes), []
    with opened(folder, f"size={size_bytes}") as pages:
        for i in range(250):
            # The smallest pages are the index's worst case.
            shape = rng.choice([(200, 10), (200, 10), (3, 16_384), (3, 16_385), (2, 200_000)])
            chains.append(Chain(i, *shape))
            assert chains[-1].write(pages).pages > 0
            other = rng.choice(chains[-30:])
            assert other.read(pages).fault in (None, "missing")
            rng.choice([pages.disk.touch, pages.disk.delete])(other.keys[:: rng.randint(1, 3)])
            if i % 25 == 0:
                assert pages.disk.audit()["reserved"] == 0
        assert pages.stats()["errors"] == 0 and real_bytes(folder) <= size_bytes
        pages.clear(SCOPE.identity)
        assert pages.disk.audit()["free"] == pages.stats()["capacity_bytes"]


def test_the_write_budget_drops_tails_counts_them_outlives_a_restart_and_refills(folder, monkeypatch):
    chain, options = Chain("budget", 8, PAGE_BYTES), "size=4MiB&write_budget=320KiB"
    with opened(folder, options) as pages:
        assert chain.write(pages) == Result(5, "dropped")
        assert chain.stored(pages) == (True,) * 5 + (False,) * 3
        assert pages.stats()["over_budget_pages"] == pages.stats()["dropped_pages"] == 3
    with opened(folder, options) as pages:
        assert chain.write(pages) == Result(5, "dropped")
        later = time.time() + 43_200
        monkeypatch.setattr(time, "time", lambda: later)
        assert chain.write(pages) == Result(7, "dropped")


def test_a_new_size_keeps_the_pages_that_fit(folder):
    chain = Chain("resized", 150, PAGE_BYTES)
    with opened(folder, "size=64MiB") as pages:
        chain.write(pages)
        pages.disk.delete(chain.keys[40:42])
    with opened(folder, "size=4MiB") as pages:
        assert chain.read(pages) == Result(40, "missing") and chain.stored(pages)[42]
        assert real_bytes(folder) <= 4 << 20
    with opened(folder, "size=16MiB") as pages:
        assert chain.read(pages).pages == 40 and chain.round_trips(pages)


def test_one_process_can_open_a_folder_twice_and_the_first_size_holds(folder, caplog):
    with opened(folder) as first:
        with opened(f"{folder}/../store", "size=8MiB") as second:
            Chain("twice").write(second)
        assert Chain("twice").read(first) == Result(4)
    assert log_lines(caplog) == [f"the store in {folder} is in use, and keeps its size of 4194304 bytes"]


@forks
def test_filled_killed_and_restarted_three_times(folder):
    def work(turn):
        with opened(folder) as pages:
            fill(pages, turn)
            stop()

    for turn in range(3):
        with child(partial(work, turn)) as pid:
            wait_for_stop(pid)
        with opened(folder) as pages:
            assert all(Chain(f"{turn} {i}", 4, PAGE_BYTES).read(pages) == Result(4) for i in range(9, 20))
            assert real_bytes(folder) <= 4 << 20


@forks
def test_processes_that_are_killed_at_random_share_one_cap_and_never_spoil_a_page(folder):
    def work():
        with opened(folder, "size=4MiB&timeout_s=30") as pages:
            while True:
                fill(pages, "shared", 30)

    rng, hits = random.Random(0), 0
    with opened(folder, "size=4MiB&timeout_s=30") as pages:
        for _ in range(8):
            with child(work), child(work):
                for _ in range(rng.randrange(20, 80)):
                    chain = Chain(f"shared {rng.randrange(30)}", 4, PAGE_BYTES)
                    hits += chain.read(pages).pages
                    chain.write(pages)
        fill(pages, "last")
        assert pages.disk.audit()["reserved"] == 0 and real_bytes(folder) <= 4 << 20
        assert hits and pages.stats()["corrupt_pages"] == pages.stats()["errors"] == 0


@forks
def test_a_writers_space_comes_back_when_it_dies_and_not_before(folder):
    chain = Chain("both", 4, PAGE_BYTES)

    def work():
        _native.write_objects = stop
        chain.write(pages)

    with opened(folder) as pages:
        with child(work) as pid:
            wait_for_stop(pid)
            assert chain.round_trips(pages) and pages.disk.audit()["reserved"] == 4 * 65536
        fill(pages, "after", 1)
        assert pages.disk.audit()["reserved"] == 0


@forks
def test_a_process_frozen_with_the_lock_stops_writes_but_not_reads(folder):
    def work():
        with pages.disk._changing():
            stop()

    with opened(folder, "size=4MiB&timeout_s=0.1") as pages:
        Chain("old").write(pages)
        with child(work) as pid:
            wait_for_stop(pid)
            assert Chain("new").write(PageStore(pages.disk)) == DOWN
            assert Chain("old").read(pages) == Result(4)
        assert Chain("new").round_trips(pages)


@forks
def test_a_fork_amid_writes_neither_hangs_nor_keeps_the_parents_locks(folder):
    def work():
        assert Chain("child").round_trips(pages)

    with opened(folder, "size=64MiB&timeout_s=30") as pages, ThreadPoolExecutor(1) as pool:
        writes = pool.submit(fill, pages, "parent", 200)
        for _ in range(5):
            with child(work) as pid:
                assert os.waitpid(pid, 0)[1] == 0
        writes.result()
        with child(stop) as pid:
            wait_for_stop(pid)
            owner = pages.disk._handle.folder.owner
            pages.disk._handle.abandon()  # As if the parent had died.
            assert Chain("child").read(pages) == Result(4) and not pages.disk._handle.folder.is_alive(owner)


def test_a_program_that_exits_without_close_leaves_the_store_whole(folder):
    program = f"""
from hicache.tiers.stores.page_store import PageStore
from tests.stores.rig import Chain
pages = PageStore("disk://{folder}?size=4MiB")
Chain("exit").write(pages)
"""
    assert subprocess.check_output([sys.executable, "-c", program], stderr=subprocess.STDOUT) == b""
    with opened(folder) as pages:
        assert Chain("exit").read(pages) == Result(4)


@pytest.mark.parametrize("closed", [True, False])
def test_after_a_reboot_only_an_index_that_was_synced_is_trusted(folder, monkeypatch, closed):
    store = open_store(f"disk://{folder}?size=4MiB")
    Chain("boot").write(PageStore(store))
    store.close() if closed else store._handle.abandon()
    monkeypatch.setattr(disk_folder, "_boot", lambda: "boot 2")
    with opened(folder) as pages:
        assert Chain("boot").read(pages).pages == 4 * closed


def test_a_page_evicted_while_it_is_read_is_missing_not_corrupt(folder, monkeypatch):
    read_objects = _native.read_objects
    with opened(folder) as pages:
        Chain("race").write(pages)
        monkeypatch.setattr(_native, "read_objects", lambda *a: fill(pages, "evict") or read_objects(*a))
        assert Chain("race").read(pages) == Result(0, "missing")


@pytest.mark.parametrize("name", ["pages", "index"])
@pytest.mark.parametrize("damage", ["deleted", "emptied", "cut", "zeroed"])
def test_a_damaged_file_is_a_miss_and_the_page_is_written_anew(folder, name, damage):
    chain, file = Chain("damage", 20, PAGE_BYTES), folder / name
    with opened(folder) as pages:
        chain.write(pages)
    if damage == "deleted":
        file.unlink()
    elif damage == "zeroed":
        file.write_bytes(bytes(file.stat().st_size))
    else:
        os.truncate(file, 9000 if damage == "cut" else 0)
    with opened(folder) as pages:
        assert chain.read(pages).pages == 0
        assert chain.round_trips(pages)


@pytest.mark.parametrize("damage", ["flipped", "swapped"])
def test_a_damaged_page_spoils_none_of_its_neighbours(folder, damage):
    chain = Chain("neighbours", 100, PAGE_BYTES)
    with opened(folder, "size=16MiB") as pages:
        chain.write(pages)
        file = np.memmap(folder / "pages", np.uint8, shape=chain.data.shape)
        if damage == "flipped":
            file[[40, 70], [0, -1]] ^= 1
        else:
            file[[40, 70]] = file[[70, 40]]
        assert chain.read(pages) == Result(40, "corrupt")
        assert chain.stored(pages) == tuple(i not in (40, 70) for i in range(100))
        assert chain.round_trips(pages) and pages.stats()["written_pages"] == 102


def test_a_store_heals_when_its_index_breaks_or_its_folder_goes_while_it_runs(folder):
    chain = Chain("live")
    with opened(folder) as pages:
        chain.write(pages)
        with (folder / "index").open("r+b") as index:
            index.seek(8192)
            index.write(bytes(100_000))
        assert chain.read(pages) == DOWN and chain.round_trips(pages)
        shutil.rmtree(folder)
        assert chain.read(pages) == Result(0, "missing") and chain.round_trips(pages)


def test_a_really_full_disk_is_a_miss_and_heals(tmp_path):
    program = f"""
from itertools import count
from pathlib import Path
from tests.stores.test_disk import *
folder, hog = Path("{tmp_path}/store"), Path("{tmp_path}/hog")
def take_all():
    with suppress(OSError), hog.open("ab", 0) as file:
        while True:
            file.write(bytes(4096))
take_all()
with PageStore(f"disk://{{folder}}?size=1GiB", clock=count().__next__) as pages:
    assert Chain("a").write(pages).pages == 0
    hog.unlink()
    fill(pages, "more than the disk", 60)
    assert Chain("b").round_trips(pages)
    take_all()
    assert Chain("b").read(pages) == Result(4)
    for i in range(50):
        Chain(i, 50).write(pages)
    hog.unlink()
    assert Chain("c").round_trips(pages)
"""
    mounted = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=8m none "$0" && exec "$@"', tmp_path]
    works = shutil.which("unshare") and not subprocess.run([*mounted, "true"]).returncode
    require(None if works else "this test on a Linux that allows `unshare -rm`")
    subprocess.run([*mounted, sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("name", ["pages", "index", "owners/notes"])
def test_files_of_somebody_else_are_left_untouched(folder, name):
    (folder / name).parent.mkdir(parents=True)
    (folder / name).write_text("mine")
    with pytest.raises(InputError, match="use an empty folder"):
        open_store(f"disk://{folder}")
    assert (folder / name).read_text() == "mine"


def test_a_damaged_header_is_named(folder):
    with opened(folder) as pages:
        Chain("a").write(pages)
    (folder / "hicache.json").write_text("{")
    with pytest.raises(InputError, match="delete the folder"):
        open_store(f"disk://{folder}")


def test_a_folder_that_cannot_be_written_is_named(folder):
    folder.write_text("a file")
    with pytest.raises(InputError, match=f"cannot keep a store in {folder}/below"):
        open_store(f"disk://{folder}/below")


def test_paths_may_be_relative_or_hold_any_character(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for text, name in [("./a b", "a b"), ("~/é#@", "é#@"), (f"{tmp_path}/what%3F", "what?")]:
        with opened(text):
            assert (tmp_path / name / "pages").exists()
