"""Runs the exchanges of one call with several servers, so that no server waits for another.

A short exchange fits in its socket's buffers, so one thread sends to all servers and then receives from each.
A long one does not, and gets a thread for the length of the call.
"""

import threading
from collections.abc import Generator, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

from hicache.tiers.stores.redis.link import Link

Steps: TypeAlias = Generator[list[Any] | None, None, None]
"""It sends and yields. Then it receives, and yields the replies."""

_WAKE_S = 0.25


class Conversation:
    """One server's part of a call. It ends with either `replies` or `error`."""

    def __init__(self, links: list[Link], steps: Steps) -> None:
        self.replies: list[Any] | None = None
        self.error: BaseException | None = None
        self._links = links
        self._steps = steps
        self._is_abandoned = False
        self._thread: threading.Thread | None = None
        self._running = threading.RLock()  # It knows its owner, even if Ctrl-C cuts `acquire` short.
        for link in links:
            link.refusals = 0

    def was_refused(self) -> bool:
        return any(link.refusals for link in self._links)

    def step(self) -> None:
        if self.error is None:
            try:
                self.replies = next(self._steps)
            except OSError as error:
                self.error = error

    def finish(self) -> None:
        """Take the steps that are left, or wait for the thread that is taking them."""
        with self._running:
            while self.replies is None and self.error is None and not self._is_abandoned:
                self.step()

    def finish_in_background(self) -> None:
        self._thread = threading.Thread(target=self._finish_quietly, name="hicache-redis", daemon=True)
        self._thread.start()

    def wait(self) -> None:
        """Finish, and wake now and then: a Ctrl-C that comes just before a wait is seen only after it."""
        while self._thread and self._thread.is_alive():
            self._thread.join(_WAKE_S)
        self.finish()

    def abandon(self) -> None:
        """Once this returns, no thread touches the caller's memory."""
        self._is_abandoned = True
        for link in self._links:
            link.interrupt()
        self.finish()

    def _finish_quietly(self) -> None:
        with self._running:
            try:
                self.finish()
            except BaseException as error:
                self.error = error


def in_turn(conversations: Sequence[Conversation]) -> None:
    for conversation in conversations:
        conversation.step()
    for conversation in conversations:
        conversation.step()


def in_threads(conversations: Sequence[Conversation]) -> None:
    try:
        with suppress(RuntimeError):  # No more threads can be started now, so this one does the rest.
            for conversation in conversations[1:]:
                conversation.finish_in_background()
        for conversation in conversations:
            conversation.wait()
    except BaseException:
        for conversation in conversations:
            conversation.abandon()
        raise
