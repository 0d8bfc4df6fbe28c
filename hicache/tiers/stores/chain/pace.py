"""How quickly one store of a chain answers, so that the others need not wait for it."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, TypeAlias

Work: TypeAlias = Literal["lookup", "read", "write"]

SLOW_S = 0.25
"""A read or write that takes longer sends the next ones to another store first."""
_MEMORY_S = 5.0  # After this, a store that was passed over is tried first again.


class Pace:
    """Safe from several threads."""

    def __init__(self) -> None:
        self._running: dict[int, tuple[Work, float]] = {}
        self._last: dict[Work, tuple[float, float]] = {}
        """How long the last call took, and when it ended."""

    @contextmanager
    def timing(self, work: Work) -> Iterator[None]:
        thread, began_s = threading.get_ident(), time.monotonic()
        try:
            self._running[thread] = work, began_s
            yield
        finally:
            self._running.pop(thread, None)
            self._last[work] = time.monotonic() - began_s, time.monotonic()

    def expected_s(self, work: Work) -> float:
        """The time of the last such call, or of one that has been running for longer."""
        now_s = time.monotonic()
        took_s, ended_s = self._last.get(work, (0.0, -math.inf))
        running = [now_s - began_s for kind, began_s in self._running.copy().values() if kind == work]
        return max([took_s if now_s - ended_s < _MEMORY_S else 0.0, *running])

    def is_slow(self, work: Work) -> bool:
        """A store that is slow even to look a key up is slow at all else."""
        return max(self.expected_s(work), self.expected_s("lookup")) > SLOW_S
