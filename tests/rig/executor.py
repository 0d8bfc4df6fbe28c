"""Runs the real Worker with no threads: a seed decides every delay and every reordering.

Nothing moves by itself. Work happens in `step`, `run` and `settle`, and while the worker waits in
`completions(timeout_s)` or `close`. Any order of work that streams, events and lanes allow can occur.
"""

import random
import sys
from collections import deque
from functools import partial, wraps

import numpy as np

from hicache.tiers import _native
from hicache.tiers.memory.plans import BYTES, SOURCE

STREAMS = ("model", "load", "backup", "read", "write")


def uninterrupted(method):
    """Hides from tracing what stands for other threads and the device, which Ctrl-C never reaches."""

    @wraps(method)
    def call(*arguments):
        trace = sys.gettrace()
        if trace is None:
            return method(*arguments)
        sys.settrace(None)
        try:
            return method(*arguments)
        finally:
            sys.settrace(trace)

    return call


class SimEvent:
    def __init__(self):
        self.time_s = None
        self.error = None

    def query(self):
        return self.time_s is not None

    def synchronize(self):
        assert self.query(), "the worker blocked its caller on an event"
        if self.error:
            raise self.error

    def elapsed_time(self, end_event):
        return (end_event.time_s - self.time_s) * 1000


class SimStream:
    """A queue of work and of events to wait for. A copy is done page by page, so it can be seen half done."""

    def __init__(self, executor, name):
        self._executor = executor
        self.name = name
        self.queue = deque()
        self._error = None

    def call(self, work):
        """Queue any work, such as a forward."""
        self.queue.append(work)
        self._queued()

    def copy(self, plan):
        copy = self._executor.copy
        if self._executor.next_copy_fails(self.name):
            copy, self._error = self._executor.spoil, OSError(f"injected failure of a {self.name}")
        for page in range(len(plan.index)):
            self.call(partial(copy, plan.segments, plan.index[page : page + 1]))

    def record(self):
        event = SimEvent()
        event.error, self._error = self._error, None
        self.call(lambda: setattr(event, "time_s", self._executor.now()))
        return event

    def wait(self, event):
        self.call(event)

    def can_step(self):
        return bool(self.queue) and (callable(self.queue[0]) or self.queue[0].query())

    def step(self):
        if callable(work := self.queue.popleft()):
            work()

    def _queued(self):
        if self.name == "model" and not self._executor.lazy_model:
            self._executor.synchronize()


class _Running:
    """A job under way. It stands at its start, at an event, or inside a call to the store."""

    def __init__(self, job):
        self.job = job
        self.at = "start"


class SimExecutor:
    """`Worker(..., _executor=SimExecutor(seed, store=store))`.

    By default the model's stream is the caller, as on a CPU: tests read and write buffers directly, and
    `wait_layer` runs other work until the layer has arrived. With `lazy_model` it is a queue, as on a GPU:
    give forwards to `stream("model").call`.

    `paused` holds names of streams and lanes that stand still; "read" and "write" name one of each, and
    "write" holds clears too. While
    `store.paused`, jobs stand inside their calls to it, where a cancel cannot reach them.

    A copy in the stream of loads or of backups fails if `fail_copies` is above 0, which then counts down, or
    by a chance of `copy_fault_rate`. It fills its targets with garbage, and the stream's next event fails.
    Orders of one `submit` share copies, and a load takes one for each layer. `failed_copies` counts them.
    """

    stage_bytes = 1
    sums_copies = False

    def __init__(self, seed=0, *, store=None, lazy_model=False, step_s=1e-5):
        self.random = random.Random(seed)
        self.store = store
        self.lazy_model = lazy_model
        self.step_s = step_s
        self.time_s = 0.0
        self._last_wait_s, self._idle_waits = 0.0, 0
        self.abandoned = False  # After a failed run, the cache's finalizer must not go on with its work.
        self.paused = set()
        self.closed = False
        self.copy_fault_rate = 0.0
        self.fail_copies = 0
        self.failed_copies = 0
        self._streams = {name: SimStream(self, name) for name in STREAMS}
        self.open({})
        self._speeds = {}

    @uninterrupted
    def step(self):
        """Do one piece of work, chosen at random. Return whether there was any."""
        moves = [(s.name, s.step) for s in self._streams.values() if s.can_step()]
        for lane, running in self._running.items():
            while self._queued[lane] and len(running) < self._widths[lane]:
                running.append(_Running(self._queued[lane].popleft()))
            moves += [(lane, partial(self._resume, lane, job)) for job in running if self._can_resume(job)]
        moves = [(name, move) for name, move in moves if name.replace("clear", "write") not in self.paused]
        if not moves:
            return False
        # Even odds would hardly ever let one stream fall far behind, which is when races show.
        if self.random.random() < 0.02:
            self._speeds.clear()
        keys = [(name, isinstance(move, partial)) for name, move in moves]  # Lanes apart from streams.
        weights = [self._speeds.setdefault(key, 100.0 ** self.random.randrange(3)) for key in keys]
        self.time_s += self.step_s
        self.random.choices(moves, weights)[0][1]()
        return True

    def run(self, steps):
        """Do up to this many pieces of work."""
        for _ in range(steps):
            self.step()

    def settle(self):
        """Do all work that is not paused."""
        while self.step():
            pass

    @uninterrupted
    def synchronize(self):
        """Work until the model's stream is empty. It cannot be paused for this."""
        model = self._streams["model"]
        while model.queue:
            if model.can_step():
                model.step()
            else:
                assert self.step(), f"the model waits for work that is paused: {self.paused}"

    def advance(self, seconds):
        self.time_s += seconds

    def copy(self, segments, index):
        _native.copy_plan(segments.table, index, 1)

    def next_copy_fails(self, stream):
        if stream not in ("load", "backup"):
            return False
        if self.fail_copies:
            self.fail_copies -= 1
        elif not (self.copy_fault_rate and self.random.random() < self.copy_fault_rate):
            return False
        self.failed_copies += 1
        return True

    def spoil(self, segments, index):
        garbage = np.full(segments.table[:, BYTES].max(), 0xA5, np.uint8)
        table = segments.table.copy()
        table[:, SOURCE : SOURCE + 3] = garbage.ctypes.data, 0, 0
        _native.copy_plan(table, index, 1)

    def attach(self, host, device, pool=None):
        return True

    def open(self, lanes):
        self._widths = lanes
        self._queued = {lane: deque() for lane in lanes}
        self._running = {lane: [] for lane in lanes}

    def stream(self, name):
        return self._streams[name]

    def start(self, lane, job):
        self._queued[lane].append(job)

    def wait_until(self, done, timeout_s):
        if self.abandoned:
            return done()
        # Time passes only while something is awaited, so a loop around a lost order would spin for ever.
        self._idle_waits = self._idle_waits + 1 if self.time_s == self._last_wait_s else 0
        self._last_wait_s = self.time_s
        assert self._idle_waits < 10_000, "an order never ended, and nothing is under way"
        deadline_s = self.time_s + timeout_s
        while not done() and self.time_s < deadline_s:
            if not self.step():
                assert deadline_s != float("inf"), "this wait would never end"
                self.time_s = deadline_s
        return done()

    def now(self):
        return self.time_s

    def stats(self):
        return {"copy_path": "simulated", "pinned": False}

    def close(self):
        self.closed = True

    def _can_resume(self, running):
        if running.at is None:
            return not (self.store and self.store.paused)
        return running.at == "start" or running.at.query()

    def _resume(self, lane, running):
        error = isinstance(running.at, SimEvent) and running.at.error
        try:
            running.at = running.job.throw(error) if error else next(running.job)
        except StopIteration:
            self._running[lane].remove(running)
