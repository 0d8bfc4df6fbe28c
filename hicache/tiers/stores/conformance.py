"""The tests that every store must pass. Subclass `StoreConformance` in a pytest file, with a `store` fixture.

The store needs room for 64 MiB. The tests keep to keys of their own.
"""

import secrets
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from hicache.tiers.stores.protocol import BATCH_KEYS, Spans, Store, first_bytes

__all__ = ["StoreConformance"]


class Objects:
    """Random objects under new keys."""

    def __init__(self, count: int, size_bytes: int, prefix: str | None = None) -> None:
        self.prefix = prefix or f"conformance:{secrets.token_hex(8)}:"
        self.keys = [self.prefix + secrets.token_hex(32) for _ in range(count)]
        self.data = np.random.default_rng(secrets.randbits(32)).integers(
            0, 256, (count, size_bytes), np.uint8
        )

    def write(self, store: Store, pieces: int = 1) -> list[bool]:
        memory, spans, places = _scattered(len(self.keys), self.data.shape[1], pieces)
        memory[:, places] = self.data
        written = store.write(self.keys, spans)
        memory[:] = 0  # The store may not read it any more.
        return written

    def read(self, store: Store, pieces: int = 1) -> list[bool]:
        """Whether each object is stored. One that is must be exact."""
        memory, spans, places = _scattered(len(self.keys), self.data.shape[1], pieces)
        sizes = store.read(self.keys, spans)
        for size, got, wanted in zip(sizes, memory[:, places], self.data, strict=True):
            assert size is None or (size == len(wanted) and np.array_equal(got, wanted)), "wrong bytes"
        assert not memory[:, ~places].any(), "wrote outside the spans"
        return [size is not None for size in sizes]


def _scattered(count: int, size: int, pieces: int) -> tuple[NDArray[np.uint8], Spans, NDArray[np.bool_]]:
    """Zeroed memory with a gap after each piece, its spans, and which of its columns they cover."""
    cuts = np.arange(pieces + 1) * size // pieces
    memory = np.zeros((count, size + pieces), np.uint8)
    spans = np.empty((count, pieces, 2), np.int64)
    rows = memory.ctypes.data + memory.strides[0] * np.arange(count)
    spans[:, :, 0] = rows[:, None] + cuts[:-1] + np.arange(pieces)
    spans[:, :, 1] = np.diff(cuts)
    places = np.ones(size + pieces, bool)
    places[cuts[1:] + np.arange(pieces)] = False
    return memory, spans, places


class StoreConformance:
    def test_objects_of_any_size_come_back_exactly(self, store: Store) -> None:
        for size in (1, 5, 528, 4096, 16384, 16385, (1 << 20) + 4):
            objects = Objects(3, size)
            assert objects.write(store) == objects.read(store) == store.contains(objects.keys) == [True] * 3

    def test_an_object_may_be_larger_than_a_batch(self, store: Store) -> None:
        objects = Objects(1, 20 << 20)
        assert objects.write(store, 3) == objects.read(store, 2) == [True]

    def test_spans_may_be_cut_anywhere_and_be_many(self, store: Store) -> None:
        for written, read in ((1, 7), (7, 1), (2500, 1100)):
            objects = Objects(2, 100_003)
            assert objects.write(store, written) == objects.read(store, read) == [True] * 2

    def test_each_key_of_a_full_batch_gets_its_own_answer(self, store: Store) -> None:
        objects = Objects(BATCH_KEYS, 1000)
        assert store.contains(objects.keys) == objects.read(store) == [False] * BATCH_KEYS
        assert all(objects.write(store, 2))
        store.delete(objects.keys[::3])
        kept = [i % 3 > 0 for i in range(BATCH_KEYS)]
        assert store.touch(objects.keys) == store.contains(objects.keys) == objects.read(store, 2) == kept

    def test_an_object_of_another_size_is_reported_and_spoils_nothing(self, store: Store) -> None:
        short, exact, long = (Objects(1, size) for size in (999, 1000, 100_000))
        assert short.write(store) == exact.write(store) == long.write(store) == [True]
        memory, spans, places = _scattered(3, 1000, 2)
        assert store.read(short.keys + long.keys + exact.keys, spans) == [999, 100_000, 1000]
        assert np.array_equal(memory[2, places], exact.data[0]) and not memory[:, ~places].any()

    def test_a_store_that_says_so_takes_unequal_sizes_in_one_call(self, store: Store) -> None:
        if not getattr(store, "takes_unequal_sizes", False):
            return
        sizes = [70_000, 1, 4096, 99_997, 100_000, 4097]
        for pieces in (1, 2, 40):
            objects = Objects(len(sizes), max(sizes))
            memory, spans, places = _scattered(len(sizes), max(sizes), pieces)
            memory[:, places] = objects.data
            assert store.write(objects.keys, first_bytes(spans, sizes)) == [True] * len(sizes)
            memory[:] = 0
            assert store.read(objects.keys, spans) == sizes and not memory[:, ~places].any()
            for size, got, wanted in zip(sizes, memory[:, places], objects.data, strict=True):
                assert np.array_equal(got[:size], wanted[:size]), "wrong bytes"

    def test_a_key_can_be_written_twice_and_replaced_after_a_delete(self, store: Store) -> None:
        objects = Objects(2, 5000)
        assert objects.write(store) == objects.write(store) == objects.read(store) == [True] * 2
        store.delete(objects.keys)
        store.delete(objects.keys)
        objects.data ^= 0xFF
        assert objects.write(store) == objects.read(store) == [True] * 2

    def test_clear_takes_one_prefix_alone(self, store: Store) -> None:
        first = Objects(BATCH_KEYS, 10)
        second, other = Objects(50, 10, first.prefix), Objects(2, 10, first.prefix[:-1] + "x:")
        assert all(first.write(store) + second.write(store) + other.write(store))
        store.clear(first.prefix)
        assert not any(store.contains(first.keys) + store.contains(second.keys))
        assert other.read(store) == [True] * 2

    def test_threads_share_the_store_and_its_keys(self, store: Store) -> None:
        shared = Objects(4, 30_000)

        def work(_: int) -> None:
            own = Objects(4, 20_000)
            assert all(own.write(store, 2) + shared.write(store) + store.touch(own.keys) + own.read(store, 3))
            shared.read(store)

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(24)))
        assert all(shared.read(store))

    def test_closing_is_safe_twice_and_during_calls(self, store: Store) -> None:
        objects = Objects(8, 100_000)
        assert all(objects.write(store))

        def read(_: int) -> None:
            try:
                objects.read(store)
            except Exception as error:
                assert not isinstance(error, AssertionError)

        with ThreadPoolExecutor(2) as pool:
            reads = pool.map(read, range(40))
            next(reads)
            store.close()
            list(reads)
        store.close()
        assert all(isinstance(value, int) for value in store.stats().values())
