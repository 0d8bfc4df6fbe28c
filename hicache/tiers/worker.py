"""Executes orders, under the rules of hicache/orders.py. Holds bytes, and no tree.

copies.py executes those that copy between memories, and store_jobs.py those that reach a store. One thread
calls a worker at a time. On a GPU, only `completions(timeout_s)` and `close` block it.

An exception, such as Ctrl-C, may stop that thread anywhere. So it takes no lock, and `submit` accepts its
orders in one assignment, as a list of steps that are each safe to repeat. A step leaves the list once it has
ended, and the next call goes on with what is left.
"""

import logging
import os
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from multiprocessing.util import Finalize
from typing import Any, NamedTuple, TypeAlias

import torch

from hicache.errors import ClosedError, InputError
from hicache.layout import Layout
from hicache.orders import Backup, Batch, Cancel, Clone, Completion, Load, Order, Restore, Snapshot
from hicache.sizes import Sizes
from hicache.spec import ModelSpec, require_count
from hicache.tiers.checks import check_orders, parse_device
from hicache.tiers.copies import Copies, Transfer
from hicache.tiers.ledger import Ledger
from hicache.tiers.memory.arenas import Buffers, Memory, Views
from hicache.tiers.memory.cuda import CudaExecutor
from hicache.tiers.memory.executor import LANE_WIDTHS, Event, Executor
from hicache.tiers.memory.threads import ThreadExecutor
from hicache.tiers.store_jobs import StoreJobs, staging_blocks, task_of
from hicache.tiers.stores import Store
from hicache.tiers.write_queue import Task

_Step: TypeAlias = Callable[[], None]

_log = logging.getLogger("hicache")
_workers: "weakref.WeakSet[Worker]" = weakref.WeakSet()


class _Submission(NamedTuple):
    batch: Batch | None
    """Kept so that it is known if it comes again."""
    steps: deque[_Step]


class _Run(NamedTuple):
    """Orders that follow the same work of the model. Like copies share their launches."""

    loads: list[Load]
    backups: list[Backup]
    tasks: list[Task[Any]]
    cancels: list[Cancel]


class Worker:
    """The device tier, the host tier and a store, moved by orders. See docs/worker.md."""

    _runs_copies = True  # An index may wait for its copies, which end unaided.

    def __init__(
        self,
        spec: ModelSpec,
        *,
        page_size: int,
        device_blocks: int,
        host_blocks: int,
        max_running: int,
        device: str | torch.device = "cpu",
        store: str | Store | None = None,
        buffers: Buffers | None = None,
        block_bytes: int | None = None,
        _executor: Executor | None = None,
    ) -> None:
        require_count("device_blocks", device_blocks)
        require_count("host_blocks", host_blocks, 0)
        require_count("max_running", max_running)
        self.device = parse_device(device)
        self.has_store = store is not None and store != "none"
        self._layout = Layout(spec, page_size, block_bytes)
        self._sizes = Sizes(device_blocks, host_blocks, max_running)
        # Staging is the end of the host arena, so that it is page-locked and registered along with it.
        staging = staging_blocks(self._layout) if self.has_store else 0
        sizes = Sizes(device_blocks, host_blocks + staging, max_running)
        self._memory = Memory(self._layout, sizes, self.device, buffers)
        self._executor = _executor or (
            ThreadExecutor() if self.device.type == "cpu" else CudaExecutor(self.device)
        )
        self._ledger = Ledger()
        self._copies = Copies(self._memory, self._sizes, self.has_store, self._executor, self._ledger)
        self._store_jobs = None
        try:
            self._executor.attach(self._memory.host, self._memory.device_tensors)
            self._executor.open(LANE_WIDTHS if self.has_store else ("load", "backup"))
            if store is not None and (fillers := self._copies.fillers):
                self._store_jobs = StoreJobs(
                    store, self._memory, host_blocks, fillers, self._executor, self._ledger
                )
        except BaseException:
            self._executor.close()
            raise
        self._submission = _Submission(None, deque())
        self._computed: Event | None = None
        self._ended = ""
        self._wound_up = False
        # Unlike atexit, this also runs when a multiprocessing child ends, and never in a fork.
        self._at_exit = Finalize(None, self.close, exitpriority=0)
        _workers.add(self)

    def buffers(self, component: str) -> Views:
        """`{layer: {tensor: view}}`, each `[blocks, page_size, *shape]` or `[rows, *shape]`."""
        self._require_open()
        if component not in self._memory.views:
            raise InputError(f"component is {component!r}; this model has {list(self._memory.views)}")
        return self._memory.views[component]

    def submit(self, orders: Sequence[Order]) -> None:
        """Start the orders. If one is malformed, raise `InputError` and start none."""
        self._require_open()
        self._take_steps()
        if orders and orders is not self._submission.batch:
            check_orders(orders, self._layout, self._sizes, self._ledger, self.has_store)
            batch = orders if isinstance(orders, Batch) else None
            self._submission = _Submission(batch, self._steps_to_start(orders))
            self._take_steps()

    def completions(self, timeout_s: float = 0.0) -> list[Completion]:
        """Take what has ended. With a timeout, first wait that long for one, unless nothing is open."""
        self._require_open()
        self._take_steps()
        self._copies.end_loads()
        if timeout_s > 0:
            self._executor.wait_until(self._ledger.needs_no_wait, timeout_s)
        return self._ledger.take()

    def wait_layer(self, layer: int) -> None:
        """Hold the model's stream until all loads submitted so far have delivered this layer, or failed."""
        if self._submission.steps or self._copies.is_loading:
            self._require_open()
            self._take_steps()
            self._copies.wait_layer(layer)

    def stats(self) -> dict[str, Any]:
        self._require_open()
        store = self._store_jobs.stats() if self._store_jobs else None
        return {**self._executor.stats(), **self._ledger.stats(), "store": store}

    def close(self, timeout_s: float = 10.0) -> bool:
        """Land the ordered writes, and free everything. Return whether every order ended in time.

        What has not begun by then is dropped. Memory and the store stay until the rest has really ended.
        """
        if self._wound_up:
            return self._ledger.is_idle()
        self._ended = "is closed"
        try:
            self._take_steps()
        except MemoryError:
            raise
        except Exception:
            _log.exception("the device failed, so the last orders are dropped")
            self._submission.steps.clear()
        self._ledger.cancel_all("lookup", "read")
        in_time = self._executor.wait_until(self._ledger.is_idle, timeout_s)
        self._ledger.wind_up(self._release)
        self._wound_up = True
        self._at_exit.cancel()
        return in_time

    def _redeliver(self) -> None:
        """Make the next `completions` begin with all that the last one returned, or was about to."""
        self._ledger.redeliver()

    def _release(self) -> None:
        try:
            if self._store_jobs:
                self._store_jobs.close()
        finally:
            self._executor.close()
            self._memory.release()

    def _require_open(self) -> None:
        if self._ended:
            raise ClosedError(f"this cache {self._ended}; make a new one")

    def _take_steps(self) -> None:
        steps = self._submission.steps
        while steps:
            steps[0]()
            steps.popleft()

    def _steps_to_start(self, orders: Sequence[Order]) -> deque[_Step]:
        """This only plans, and changes nothing."""
        steps: deque[_Step] = deque()
        run = _Run([], [], [], [])
        for order in orders:
            match order:
                case Backup():
                    run.backups.append(order)
                case Load():
                    run.loads.append(order)
                case Snapshot() | Restore() | Clone():
                    # Only a load has to begin before this. The rest may as well wait for more of its kind.
                    if run.loads:
                        steps += self._steps_of_run(run)
                        run = _Run([], [], [], [])
                    steps.append(partial(self._copies.copy_on_device, order))
                case Cancel():
                    run.cancels.append(order)
                case _:
                    run.tasks.append(task_of(order))
        steps += self._steps_of_run(run)
        return steps

    def _steps_of_run(self, run: _Run) -> Iterator[_Step]:
        transfers = []
        if run.loads:
            transfers.append(Transfer("load", run.loads, self._memory))
        if run.backups:
            transfers.append(Transfer("backup", run.backups, self._memory))
        for transfer in transfers:
            yield partial(self._ledger.add, transfer.orders)
        if run.tasks:
            yield partial(self._ledger.add, [task.progress for task in run.tasks])
        if transfers or any(getattr(task.order, "device", None) for task in run.tasks):
            yield self._mark_computed
        for transfer in transfers:
            yield partial(self._launch, transfer)
            yield partial(self._copies.follow, transfer)
        if run.tasks:
            yield partial(self._start_tasks, run.tasks)
        for cancel in run.cancels:
            yield partial(self._ledger.cancel, cancel.order)

    def _mark_computed(self) -> None:
        self._computed = self._executor.stream("model").record()

    def _launch(self, transfer: Transfer) -> None:
        assert self._computed
        self._copies.launch(transfer, self._computed)

    def _start_tasks(self, tasks: list[Task[Any]]) -> None:
        assert self._store_jobs
        self._store_jobs.start(tasks, self._computed)


def _disown_workers() -> None:
    """A fork has none of the threads, and must leave the parent's store and connections alone."""
    for worker in _workers:
        worker._ended = worker._ended or "belongs to the process that made it, and this is a fork"
        worker._wound_up = True


os.register_at_fork(after_in_child=_disown_workers)
