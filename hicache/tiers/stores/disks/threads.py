"""The threads from which one disk is called."""

import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

_IDLE_THREAD_S = 30.0


class Threads:
    """As many as there are jobs at once. They are daemons, since a hung disk may not keep the process."""

    def __init__(self) -> None:
        self._idle: list[SimpleQueue[Any]] = []
        self._closed = False

    def run(self, work: Callable[[], None], announce_end: Callable[[], None]) -> None:
        try:
            inbox = self._idle.pop()
        except IndexError:
            inbox = SimpleQueue()
            threading.Thread(target=self._serve, args=[inbox], name="hicache-disks", daemon=True).start()
        inbox.put((work, announce_end))

    def close(self) -> None:
        self._closed = True
        with suppress(IndexError):
            while True:
                self._idle.pop().put(None)

    def _serve(self, inbox: SimpleQueue[Any]) -> None:
        while True:
            try:
                task = inbox.get(timeout=_IDLE_THREAD_S)
            except Empty:
                with suppress(ValueError):  # It has just been taken, and its job is on the way.
                    self._idle.remove(inbox)
                    return
                continue
            if not task:
                return
            work, announce_end = task
            work()
            self._idle.append(inbox)  # Before the end is known, or the caller's next job would start another.
            announce_end()
            if self._closed:
                self.close()
