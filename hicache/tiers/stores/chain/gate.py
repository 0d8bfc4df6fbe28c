"""Keeps a page that is on its way between two stores from outliving a `clear` of both."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager


class Gate:
    """A copy takes `clears()` before it reads, and writes only while `passing` says that it may."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._ended: Counter[str] = Counter()
        self._clearing: Counter[str] = Counter()
        self._passing: Counter[str] = Counter()

    def clears(self, prefix: str) -> int:
        return self._ended[prefix]

    @contextmanager
    def passing(self, prefix: str, clears: int) -> Iterator[bool]:
        with self._changed:
            is_open = not self._clearing[prefix] and self._ended[prefix] == clears
            self._passing[prefix] += is_open
        try:
            yield is_open
        finally:
            with self._changed:
                self._passing -= Counter({prefix: int(is_open)})
                self._changed.notify_all()

    @contextmanager
    def closed(self, prefix: str, timeout_s: float) -> Iterator[bool]:
        """Tells whether the copies that were being written have ended in time."""
        with self._changed:
            self._clearing[prefix] += 1
        try:
            with self._changed:
                is_quiet = self._changed.wait_for(lambda: not self._passing[prefix], timeout_s)
            yield is_quiet
        finally:
            with self._changed:
                self._ended[prefix] += 1
                self._clearing -= Counter([prefix])
