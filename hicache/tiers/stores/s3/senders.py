"""Threads that keep many requests in flight, for callers that wait a bounded time.

A request works on memory of its own, so a caller can leave it behind. One that is left before it has begun
is never sent. The threads are daemons, since those of `concurrent.futures` refuse work as soon as the main
thread has ended, and hold up the exit.
"""

import threading
import time
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, field
from itertools import islice
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


@dataclass(eq=False)
class _Call:
    answers: SimpleQueue[tuple[int, Any] | Exception] = field(default_factory=SimpleQueue)
    running: int = 0
    active_at: float = field(default_factory=time.monotonic)
    is_over: bool = False


class Senders:
    """Up to `width` threads, started as they are needed. Requests begin in the order of their arrival."""

    def __init__(self, name: str, width: int) -> None:
        self._name = name
        self._width = width
        self._requests: SimpleQueue[tuple[_Call, int, Callable[[], Any]] | None] = SimpleQueue()
        self._lock = threading.RLock()  # The garbage collector may call `close` on any thread.
        self._calls: set[_Call] = set()
        self._left_behind: list[_Call] = []
        self._threads = 0
        self._unfinished = 0
        self._answered_at = 0.0
        self._closed = False

    def run(
        self, requests: Iterable[Callable[[], T]], wait_s: float, at_once: int | None = None
    ) -> Generator[list[tuple[int, T]], None, None]:
        """Yield each request's number and answer, in groups as they come. Raise the first failure.

        Requests are drawn on the caller's thread, and no more than `at_once` of them are out at a time.
        """
        call, waiting, out = _Call(), enumerate(requests), 0
        at_once = min(at_once or self._width, self._width)
        try:
            with self._lock:
                self._calls.add(call)
            while True:
                for number, request in islice(waiting, at_once - out):
                    self._send(call, number, request)
                    out += 1
                if not out:
                    return
                answers = self._receive(call, wait_s)
                out -= len(answers)
                yield answers
        finally:
            call.is_over = True
            with self._lock:
                self._calls.discard(call)
                self._left_behind = [each for each in (*self._left_behind, call) if each.running]

    def collect(
        self, requests: Iterable[Callable[[], T]], wait_s: float, at_once: int | None = None
    ) -> list[T]:
        """Like `run`, with all the answers at the end, in order."""
        answers = dict(answer for group in self.run(requests, wait_s, at_once) for answer in group)
        return [answers[number] for number in range(len(answers))]

    def await_left_behind(self, timeout_s: float) -> None:
        """Wait for the requests that are still running although their callers have gone."""
        calls, deadline_s = self._left_behind, time.monotonic() + timeout_s
        while any(call.running for call in calls):
            if time.monotonic() > deadline_s:
                raise TimeoutError(f"a write is still on its way after {timeout_s:.3g} s")
            time.sleep(0.01)

    def close(self) -> None:
        """Calls raise at once. Each thread ends when its request has."""
        with self._lock:
            self._closed = True
            for call in self._calls:
                call.is_over = True
                call.answers.put(ConnectionError("the store is closed"))
            for _ in range(self._threads):
                self._requests.put(None)
            self._threads = 0

    def _send(self, call: _Call, number: int, request: Callable[[], Any]) -> None:
        with self._lock:
            if self._closed:
                raise ConnectionError("the store is closed")
            if self._threads <= self._unfinished and self._threads < self._width:
                self._add_thread()
            self._unfinished += 1
            call.active_at = time.monotonic()
            self._requests.put((call, number, request))

    def _add_thread(self) -> None:
        try:
            threading.Thread(target=self._work, name=self._name, daemon=True).start()
            self._threads += 1
        except RuntimeError:
            # At a container's limit on threads, those that exist do the work.
            if not self._threads:
                raise

    def _receive(self, call: _Call, wait_s: float) -> list[tuple[int, Any]]:
        received: list[tuple[int, Any] | Exception] = []
        while not received:
            # A call that only stands in line behind others makes progress whenever they do.
            active_at = call.active_at if call.running else max(call.active_at, self._answered_at)
            left_s = active_at + wait_s - time.monotonic()
            try:
                received.append(call.answers.get(timeout=max(0, left_s)))
            except Empty:
                if left_s <= 0:
                    raise TimeoutError(f"no answer for {wait_s:.3g} s") from None
        received += [call.answers.get() for _ in range(call.answers.qsize())]
        answers = []
        for answer in received:
            if isinstance(answer, Exception):
                raise answer
            answers.append(answer)
        return answers

    def _work(self) -> None:
        while self._serve(self._requests.get()):
            pass

    def _serve(self, job: tuple[_Call, int, Callable[[], Any]] | None) -> bool:
        """A function of its own, so that an idle thread holds on to no page."""
        if job is None:
            return False
        call, number, request = job
        with self._lock:
            if call.is_over:
                self._unfinished -= 1
                return True
            call.running += 1
            call.active_at = time.monotonic()
        answer: tuple[int, Any] | Exception
        try:
            answer = number, request()
        except Exception as error:
            answer = error
        except BaseException as panic:  # That is how native code in Rust fails.
            answer = OSError(f"the client failed with a {type(panic).__name__}")
        with self._lock:
            call.running -= 1
            self._unfinished -= 1
            call.active_at = self._answered_at = time.monotonic()
            call.answers.put(answer)
        return True
