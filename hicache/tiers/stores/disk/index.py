"""The disk store's index in LMDB: where each object lies in the page file, and which is evicted next.

Every extent of the page file is in exactly one of three states: *free*, *reserved* by a writer, or part of
an *object*. A write commits its evictions with its reservation, fills the extents, and then publishes them,
so a crash between any two steps loses nothing but that write. The caller serialises the changes.
"""

import hashlib
import os
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from functools import lru_cache
from itertools import chain, islice, takewhile
from pathlib import Path
from typing import TypeAlias

import lmdb

EXTENT_BYTES = 16 << 10
DAY_S = 86400

Ranges: TypeAlias = list[tuple[int, int]]
"""Runs of whole extents in the page file, each as its offset and length in bytes."""

_NUMBER = struct.Struct(">Q")
_PAIR = struct.Struct(">QQ")
_OBJECT = struct.Struct(">QQI")  # Stamp, size and checksum. The runs follow.
_TOTALS = struct.Struct(">QQQQdd")
_GROWTH_BYTES = 64 << 20
_TABLES = (b"objects", b"recency", b"free", b"reserved")


@dataclass
class Totals:
    size_bytes: int
    file_bytes: int = 0
    used_bytes: int = 0
    stamp: int = 0
    """The last number given out. An object's stamp is its place in the order of eviction."""
    spent_bytes: float = 0.0
    """Writes that the budget has not yet made up for, as of `spent_at`."""
    spent_at: float = 0.0


def index_key(key: str) -> bytes:
    """24 bytes, of which the first 8 stand for the key's prefix."""
    prefix, _, name = key.rpartition(":")
    return _prefix_key(prefix) + hashlib.sha256(name.encode()).digest()[:16]


@lru_cache(64)
def _prefix_key(prefix: str) -> bytes:
    return hashlib.sha256(prefix.encode()).digest()[:8]


def index_bytes(size_bytes: int) -> int:
    """The index's share of the cap: enough for one object per extent, and for LMDB's copies on write."""
    return (size_bytes // 32 + min(size_bytes // 8, 8 << 20) + (256 << 10)) // 65536 * 65536


class DiskIndex:
    def __init__(self, path: Path, new_size_bytes: int | None = None) -> None:
        self._env = lmdb.open(
            str(path),
            map_size=index_bytes(new_size_bytes or 0),
            subdir=False,
            sync=False,
            readahead=False,
            mode=0o600,
            max_dbs=len(_TABLES),
            max_readers=256,
            lib_version=0,
        )
        try:
            # A file that was cut short then reads as zeros, which LMDB rejects, instead of raising SIGBUS.
            os.truncate(path, max(path.stat().st_size, self._env.info()["map_size"]))
            self._tables = [self._env.open_db(name, create=bool(new_size_bytes)) for name in _TABLES]
            self._objects, self._recency, self._free, self._reserved = self._tables
            with self._env.begin(write=bool(new_size_bytes)) as txn:
                if new_size_bytes:
                    txn.put(b"totals", _TOTALS.pack(*astuple(Totals(new_size_bytes))))
                self.totals = _totals(txn)
            self.size_bytes = self.totals.size_bytes
            self._env.set_mapsize(index_bytes(self.size_bytes))
            # The file system's map of a fragmented page file counts too, as do the lock files and the header.
            room = self.size_bytes - index_bytes(self.size_bytes) - self.size_bytes // 256 - (64 << 10)
            self.capacity_bytes = room // EXTENT_BYTES * EXTENT_BYTES
        except BaseException:
            self._env.close()
            raise

    def contains(self, keys: Iterable[bytes]) -> list[bool]:
        with self._env.begin(self._objects) as txn:
            return [txn.get(key) is not None for key in keys]

    def find(self, keys: Iterable[bytes]) -> list[tuple[int, int, Ranges] | None]:
        """Each object's size, checksum and place."""
        with self._env.begin(self._objects) as txn:
            records = [txn.get(key) for key in keys]
        return [_described(record) if record else None for record in records]

    def version(self) -> int:
        """Changes whenever any process changes the index."""
        return self._env.info()["last_txnid"]

    @contextmanager
    def changing(self) -> Iterator[None]:
        """One transaction, inside which the methods below are called."""
        self._env.reader_check()  # A reader that was killed would pin old pages until the map is full.
        with self._env.begin(write=True) as self._txn:
            self.totals = _totals(self._txn)
            yield
            self._txn.put(b"totals", _TOTALS.pack(*astuple(self.totals)))

    def renew(self, keys: Iterable[bytes]) -> list[bool]:
        found = []
        for key in keys:
            if record := self._txn.get(key, db=self._objects):
                self._txn.delete(record[: _NUMBER.size], db=self._recency)
                self._insert(key, record[_NUMBER.size :])
            found.append(record is not None)
        return found

    def delete(self, keys: Iterable[bytes]) -> None:
        self._release([run for key in keys for run in self._remove(key)])

    def with_prefix(self, prefix: str, limit: int) -> list[bytes]:
        start = index_key(prefix)[:8]
        cursor = self._txn.cursor(self._objects)
        keys = cursor.iternext(values=False) if cursor.set_range(start) else ()
        return list(islice(takewhile(lambda key: key.startswith(start), keys), limit))

    def affordable(self, budget_bytes: int, now: float) -> int:
        """How many bytes may be written now, at `budget_bytes` a day. At most a day's worth is saved up."""
        totals = self.totals
        repaid = max(0.0, now - totals.spent_at) * budget_bytes / DAY_S
        totals.spent_bytes, totals.spent_at = max(0.0, totals.spent_bytes - repaid), now
        return max(0, int(budget_bytes - totals.spent_bytes))

    def reserve(self, ticket: bytes, count: int, size: int, grow: Callable[[int, int], bool]) -> list[Ranges]:
        """Take room for up to `count` objects: free extents, then new ones, then those of the oldest."""
        size = rounded(size)
        wanted = min(count, self.capacity_bytes // size) * size
        runs: Ranges = []
        while wanted > 0 and (more := self._take_free() or self._grow(wanted, grow) or self._evict()):
            runs += more
            wanted -= sum(length for _, length in more)
        places, rest = _carve(runs, size, count)
        self._release(rest)
        if places:
            self._txn.put(ticket, _pack(chain(*places)), db=self._reserved)
        self.totals.spent_bytes += len(places) * size
        return places

    def publish(self, ticket: bytes, size: int, objects: Iterable[tuple[bytes | None, int, Ranges]]) -> None:
        """End a reservation. Extents without a key, or whose key was stored meanwhile, become free."""
        if not self._txn.delete(ticket, db=self._reserved):
            return
        unused: Ranges = []
        for key, checksum, ranges in objects:
            if key is None or self._txn.get(key, db=self._objects):
                unused += ranges
            else:
                self._insert(key, _OBJECT.pack(0, size, checksum)[_NUMBER.size :] + _pack(ranges))
                self.totals.used_bytes += rounded(size)
        self._release(unused)

    def reclaim(self, is_live: Callable[[bytes], bool]) -> None:
        """Free the reservations that nobody will publish."""
        for ticket, runs in list(self._txn.cursor(self._reserved)):
            if not is_live(ticket):
                self._txn.delete(ticket, db=self._reserved)
                self._release(_unpack(runs))

    def adopt(self, old: "DiskIndex") -> int:
        """Fill a new index with the objects of `old` that fit. Return the length of the page file."""
        end = min(old.totals.file_bytes, self.capacity_bytes)
        with self.changing(), old._env.begin() as txn:
            self.totals.file_bytes = end
            self.totals.spent_bytes, self.totals.spent_at = old.totals.spent_bytes, old.totals.spent_at
            taken: Ranges = [(end, 0)]
            for _, key in txn.cursor(old._recency):
                record = txn.get(key, b"", db=old._objects)
                ranges = _unpack(record[_OBJECT.size :])
                if all(offset + length <= end for offset, length in ranges):
                    self._insert(key, record[_NUMBER.size :])
                    self.totals.used_bytes += sum(length for _, length in ranges)
                    taken += ranges
            at = 0
            for offset, length in sorted(taken):
                self._release([(at, offset - at)] if offset > at else [])
                at = offset + length
        return end

    def audit(self) -> dict[str, int]:
        """Check that each extent has exactly one state, and return the bytes in each."""
        with self._env.begin() as txn:
            totals, objects = _totals(txn), dict(txn.cursor(self._objects))
            assert dict(txn.cursor(self._recency)) == {r[: _NUMBER.size]: key for key, r in objects.items()}
            states = {
                "objects": [run for record in objects.values() for run in _unpack(record[_OBJECT.size :])],
                "free": [run for item in txn.cursor(self._free) for run in _unpack(b"".join(item))],
                "reserved": [run for _, runs in txn.cursor(self._reserved) for run in _unpack(runs)],
            }
        assert _merged(list(chain(*states.values()))) == (
            [(0, totals.file_bytes)] if totals.file_bytes else []
        )
        sizes = {state: sum(length for _, length in runs) for state, runs in states.items()}
        assert sizes["objects"] == totals.used_bytes and totals.file_bytes <= self.capacity_bytes
        return sizes

    def sync(self) -> None:
        self._env.sync(True)

    def close(self) -> None:
        self._env.close()

    def _insert(self, key: bytes, unstamped: bytes) -> None:
        self.totals.stamp += 1
        stamp = _NUMBER.pack(self.totals.stamp)
        self._txn.put(key, stamp + unstamped, db=self._objects)
        self._txn.put(stamp, key, db=self._recency, append=True)

    def _remove(self, key: bytes) -> Ranges:
        if not (record := self._txn.pop(key, db=self._objects)):
            return []
        self._txn.delete(record[: _NUMBER.size], db=self._recency)
        self.totals.used_bytes -= rounded(_OBJECT.unpack_from(record)[1])
        return _unpack(record[_OBJECT.size :])

    def _take_free(self) -> Ranges:
        cursor = self._txn.cursor(self._free)
        if not cursor.first():
            return []
        runs = _unpack(b"".join(cursor.item()))
        cursor.delete()
        return runs

    def _grow(self, wanted: int, grow: Callable[[int, int], bool]) -> Ranges:
        end = self.totals.file_bytes
        for step in (max(wanted, _GROWTH_BYTES), wanted):
            if (length := min(step, self.capacity_bytes - end)) and grow(end, length):
                self.totals.file_bytes += length
                return [(end, length)]
        return []

    def _evict(self) -> Ranges:
        cursor = self._txn.cursor(self._recency)
        if not cursor.first():
            return []
        if not (runs := self._remove(cursor.value())):
            raise lmdb.CorruptedError("the oldest object has no record")
        return runs

    def _release(self, runs: Ranges) -> None:
        """Free extents, joined with their free neighbours so that objects stay in few pieces."""
        for offset, length in _merged(runs):
            if after := self._txn.pop(_NUMBER.pack(offset + length), db=self._free):
                length += _NUMBER.unpack(after)[0]
            cursor = self._txn.cursor(self._free)
            if cursor.prev() if cursor.set_range(_NUMBER.pack(offset)) else cursor.last():
                before, before_length = _PAIR.unpack(b"".join(cursor.item()))
                if before + before_length == offset:
                    offset, length = before, before_length + length
            self._txn.put(_NUMBER.pack(offset), _NUMBER.pack(length), db=self._free)


def rounded(size: int) -> int:
    return -(-size // EXTENT_BYTES) * EXTENT_BYTES


def _totals(txn: lmdb.Transaction) -> Totals:
    record = txn.get(b"totals", b"")
    if len(record) != _TOTALS.size:
        raise lmdb.CorruptedError("the index has no totals")
    return Totals(*_TOTALS.unpack(record))


def _pack(runs: Iterable[tuple[int, int]]) -> bytes:
    return b"".join(_PAIR.pack(*run) for run in runs)


def _unpack(data: bytes) -> Ranges:
    return list(_PAIR.iter_unpack(data))


def _described(record: bytes) -> tuple[int, int, Ranges]:
    _, size, checksum = _OBJECT.unpack_from(record)
    return size, checksum, _unpack(record[_OBJECT.size :])


def _merged(runs: Ranges) -> Ranges:
    merged: Ranges = []
    for offset, length in sorted(runs):
        if merged and sum(merged[-1]) == offset:
            merged[-1] = (merged[-1][0], merged[-1][1] + length)
        else:
            merged.append((offset, length))
    return merged


def _carve(runs: Ranges, size: int, count: int) -> tuple[list[Ranges], Ranges]:
    """Cut up to `count` places of `size` bytes from the runs. Also return what is left."""
    rest = _merged(runs)[::-1]
    places: list[Ranges] = [[] for _ in range(min(count, sum(length for _, length in rest) // size))]
    for place in places:
        needed = size
        while needed:
            offset, length = rest.pop()
            place.append((offset, min(length, needed)))
            if length > needed:
                rest.append((offset + needed, length - needed))
            needed -= min(length, needed)
    return places, rest
