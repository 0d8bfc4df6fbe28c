"""What the server remembers of its replies: in bounded memory, and for each owner alone.

An owner is a tenant, or else a salt. When memory is full, the owner that holds most loses its oldest entry,
so a flood pushes out only its own.
"""

import threading
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

# What the Python objects of an entry take, roughly.
_ENTRY_BYTES = 512
# Finding the largest owner goes through them all.
_MOST_OWNERS = 4096

Value = TypeVar("Value")


class _Entry(NamedTuple, Generic[Value]):
    value: Value
    salt: str
    size_bytes: int


@dataclass
class _Holding(Generic[Value]):
    entries: dict[Hashable, _Entry[Value]] = field(default_factory=dict)
    size_bytes: int = 0


class Memory(Generic[Value]):
    """Any thread may use it."""

    def __init__(self, capacity_bytes: int) -> None:
        self._capacity_bytes, self._size_bytes = capacity_bytes, 0
        self._holdings: dict[str, _Holding[Value]] = {}
        self._views: weakref.WeakSet[View[Value]] = weakref.WeakSet()
        self._lock = threading.RLock()

    def view(self, tenant: str, salt: str, *, keeps: bool = True) -> "View[Value]":
        """One request's way in."""
        view = View(self, tenant or salt, salt, keeps)
        with self._lock:
            self._views.add(view)
        return view

    def find(self, key: Hashable, tenant: str) -> Value | None:
        """By a key that cannot be guessed, under any salt. A caller who is no tenant finds anyone's."""
        with self._lock:
            owner = self._owner_of(key, tenant)
            return None if owner is None else self._holdings[owner].entries[key].value

    def delete(self, key: Hashable, tenant: str) -> bool:
        with self._lock:
            if (owner := self._owner_of(key, tenant)) is not None:
                self._drop(owner, key)
            return owner is not None

    def forget(self, owner: str | None = None) -> int:
        """Drop one owner's entries, or all. Requests that are still open then keep nothing."""
        with self._lock:
            for view in self._views:
                view.keeps &= owner not in (None, view.owner)
            lost = [
                (name, key) for name in self._holdings if owner in (None, name) for key in self._keys(name)
            ]
            for name, key in lost:
                self._drop(name, key)
            return len(lost)

    def _keys(self, owner: str) -> list[Hashable]:
        return list(self._holdings[owner].entries) if owner in self._holdings else []

    def _owner_of(self, key: Hashable, tenant: str) -> str | None:
        owners = (name for name, holding in self._holdings.items() if key in holding.entries)
        return next((name for name in owners if tenant in ("", name)), None)

    def _entry(self, owner: str, key: Hashable) -> _Entry[Value] | None:
        return self._holdings[owner].entries.get(key) if owner in self._holdings else None

    def _add(self, owner: str, key: Hashable, entry: _Entry[Value]) -> None:
        if self._entry(owner, key):
            self._drop(owner, key)
        holding = self._holdings[owner] = self._holdings.pop(owner, _Holding())
        holding.entries[key] = entry
        holding.size_bytes += entry.size_bytes
        self._size_bytes += entry.size_bytes
        while self._size_bytes > self._capacity_bytes:
            largest = max(self._holdings, key=lambda name: self._holdings[name].size_bytes)
            self._drop(largest, next(iter(self._holdings[largest].entries)))
        if len(self._holdings) > _MOST_OWNERS:
            self._size_bytes -= self._holdings.pop(next(iter(self._holdings))).size_bytes

    def _drop(self, owner: str, key: Hashable) -> None:
        holding = self._holdings[owner]
        size_bytes = holding.entries.pop(key).size_bytes
        holding.size_bytes -= size_bytes
        self._size_bytes -= size_bytes
        if not holding.entries:
            del self._holdings[owner]


class View(Generic[Value]):
    """The entries of one salt."""

    def __init__(self, memory: Memory[Value], owner: str, salt: str, keeps: bool) -> None:
        self._memory = memory
        self.owner, self.salt, self.keeps = owner, salt, keeps

    def get(self, key: Hashable) -> Value | None:
        """An entry that is used counts as new."""
        with self._memory._lock:
            entry = self._memory._entry(self.owner, key)
            if entry is None or entry.salt != self.salt:
                return None
            self._memory._add(self.owner, key, entry)
            return entry.value

    def put(self, key: Hashable, value: Value, size_bytes: int) -> None:
        with self._memory._lock:
            if self.keeps:
                self._memory._add(self.owner, key, _Entry(value, self.salt, size_bytes + _ENTRY_BYTES))
