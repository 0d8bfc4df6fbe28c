"""Executes orders, under the rules of hicache/orders.py. Holds bytes, and no tree.

This file orders the copies between memories against the model and each other; store_jobs.py does the rest.
One thread calls a worker at a time. On a GPU, only `completions(timeout_s)` and `close` block it.
"""

import logging
import os
import weakref
from bisect import bisect_left
from collections import deque
from collections.abc import Iterable, Sequence
from multiprocessing.util import Finalize
from typing import Any, Literal, TypeVar

import torch

from hicache.errors import ClosedError, InputError
from hicache.layout import Layout
from hicache.orders import Backup, Cancel, Clone, Completion, Load, Order, Restore, Snapshot
from hicache.sizes import Sizes
from hicache.spec import ModelSpec, Paged, require_count
from hicache.tiers.checks import check_orders, parse_device
from hicache.tiers.ledger import Ledger, Ticket
from hicache.tiers.memory.arenas import Buffers, Memory, Views, Where
from hicache.tiers.memory.cuda import CudaExecutor
from hicache.tiers.memory.executor import Event, Executor, Job
from hicache.tiers.memory.plans import Plan
from hicache.tiers.memory.threads import ThreadExecutor
from hicache.tiers.store_jobs import StoreJobs, staging_blocks
from hicache.tiers.stores import Store

_log = logging.getLogger("hicache")
_Copy = TypeVar("_Copy", Load, Backup)
_workers: "weakref.WeakSet[Worker]" = weakref.WeakSet()


class Worker:
    """The device tier, the host tier and a store, moved by orders. See docs/worker.md."""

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
        # Staging is the end of the host arena, so that it is pinned and registered along with it.
        staging = staging_blocks(self._layout) if self.has_store else 0
        sizes = Sizes(device_blocks, host_blocks + staging, max_running)
        self._memory = Memory(self._layout, sizes, self.device, buffers)
        self._executor = _executor or (
            ThreadExecutor() if self.device.type == "cpu" else CudaExecutor(self.device)
        )
        self._executor.attach(self._memory.host, self._memory.device_tensors)
        self._ledger = Ledger()
        self._store_jobs = None
        if store is not None and self.has_store:
            try:
                self._store_jobs = StoreJobs(
                    store, self._memory, host_blocks + 1, self._executor, self._ledger
                )
            except BaseException:
                self._executor.close()
                raise
        self._loading: deque[tuple[Event, list[Load]]] = deque()
        self._stages: list[tuple[int, Event]] = []  # Of the latest loads: each one's last layer, and its end.
        self._backed_up: Event | None = None
        self._ended = ""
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
        check_orders(orders, self._layout, self._sizes, self._ledger.open, self.has_store)
        batch: list[Order] = []
        for order in orders:
            if isinstance(order, Snapshot | Restore | Clone):
                self._start(batch)
                batch.clear()
                self._copy_on_device(order)
            else:
                batch.append(order)
        self._start(batch)

    def completions(self, timeout_s: float = 0.0) -> list[Completion]:
        """Take what has ended. With a timeout, first wait that long for one, unless nothing is open."""
        self._require_open()
        ledger = self._ledger
        if timeout_s > 0:
            self._executor.wait_until(lambda: bool(ledger.done) or not ledger.open, timeout_s)
        return [ledger.done.popleft() for _ in range(len(ledger.done))] if ledger.done else []

    def wait_layer(self, layer: int) -> None:
        """Hold the model's stream until all loads submitted so far have delivered this layer."""
        if self._stages:
            self._require_open()
            stage = bisect_left(self._stages, layer, hi=len(self._stages) - 1, key=lambda stage: stage[0])
            self._executor.stream("model").wait(self._stages[stage][1])
            self._forget_ended_loads()

    def stats(self) -> dict[str, Any]:
        self._require_open()
        store = self._store_jobs.stats() if self._store_jobs else None
        return {**self._executor.stats(), **self._ledger.stats(), "store": store}

    def close(self, timeout_s: float = 10.0) -> bool:
        """Land the ordered writes, and free everything. Return whether every order ended in time.

        What has not begun by then is dropped. Memory and the store stay until the rest has really ended.
        """
        if not self._ended:
            self._ended = "is closed"
            self._at_exit.cancel()
            for ticket in list(self._ledger.open.values()):
                if ticket.lane != "write":
                    self._ledger.cancel(ticket.id)
            in_time = self._executor.wait_until(lambda: not self._ledger.open, timeout_s)
            self._ledger.wind_up(self._release)
            return in_time
        return not self._ledger.open

    def _release(self) -> None:
        if self._store_jobs:
            self._store_jobs.close()
        self._executor.close()
        self._memory.release()

    def _require_open(self) -> None:
        if self._ended:
            raise ClosedError(f"this cache {self._ended}; make a new one")

    def _start(self, orders: list[Order]) -> None:
        """Start orders that follow the same work of the model. Like copies share their launches."""
        if not orders:
            return
        uses_device = any(getattr(order, "device", None) for order in orders)
        computed = self._executor.stream("model").record() if uses_device else None
        if computed and (loads := [order for order in orders if isinstance(order, Load)]):
            self._load(loads, computed)
        if computed and (backups := [order for order in orders if isinstance(order, Backup)]):
            self._back_up(backups, computed)
        for order in orders:
            if isinstance(order, Cancel):
                self._ledger.cancel(order.order)
            elif self._store_jobs and not isinstance(order, Load | Backup | Snapshot | Restore | Clone):
                self._store_jobs.start(order, computed, self._backed_up)

    def _load(self, orders: list[Load], computed: Event) -> None:
        """Copy snapshots whole and first, since a restore waits for them; then pages, layer by layer."""
        self._forget_ended_loads()
        stream = self._executor.stream("load")
        stream.wait(computed)
        began = stream.record()
        paged, snapshots = {}, []
        for name, group in _by_component(orders).items():
            plan = self._plan(name, "device", "host", group)
            if isinstance(self._layout.spec.components[name], Paged):
                paged[name] = plan
            else:
                stream.copy(plan)
                snapshots += group
        events = [stream.record()] if snapshots else []
        if snapshots:
            self._loading.append((events[0], snapshots))
        layers = {name: self._layout.spec.components[name].layer_ids for name in paged}
        depth = 1 + max((ids[-1] for ids in layers.values()), default=0)
        stages = sum(plan.nbytes for plan in paged.values()) // self._executor.stage_bytes
        # A power of two, so that few tables of segments are ever made.
        step = 1 << (-(-depth // max(1, stages)) - 1).bit_length()
        self._stages = []
        for first in range(0, depth, step):
            for name, plan in paged.items():
                if span := range(bisect_left(layers[name], first), bisect_left(layers[name], first + step)):
                    stream.copy(Plan(self._memory.segments(name, "device", "host", span), plan.index))
            self._stages.append((first + step - 1, stream.record()))
        self._loading.append((self._stages[-1][1], [order for order in orders if order.component in paged]))
        self._complete("load", orders, began, events + [event for _, event in self._stages])

    def _back_up(self, orders: list[Backup], computed: Event) -> None:
        stream = self._executor.stream("backup")
        stream.wait(computed)
        began = stream.record()
        for name, group in _by_component(orders).items():
            stream.copy(self._plan(name, "host", "device", group))
        self._backed_up = stream.record()
        self._complete("backup", orders, began, [self._backed_up])

    def _plan(self, name: str, target: Where, source: Where, orders: list[_Copy]) -> Plan:
        to, of = ([block for order in orders for block in getattr(order, side)] for side in (target, source))
        return self._memory.plan(name, target, to, source, of)

    def _complete(
        self, lane: Literal["load", "backup"], orders: list[_Copy], began: Event, events: list[Event]
    ) -> None:
        tickets, end = [], events[-1]
        for order in orders:
            part = self._layout.components[order.component]
            pages = len(order.device) // part.blocks
            ticket = Ticket(order.id, lane, running=True, pages=pages, moved_bytes=pages * part.nbytes)
            tickets.append(self._ledger.add(ticket))

        def job() -> Job:
            try:
                yield end
                for event in filter(lambda event: event.query(), events):
                    event.synchronize()
                byte_s = began.elapsed_time(end) / 1000 / sum(ticket.moved_bytes for ticket in tickets)
                for ticket in tickets:
                    ticket.busy_s = byte_s * ticket.moved_bytes
            except Exception:
                _log.exception("the device failed during a %s", lane)
                self._ledger.count_error(lane)
                for ticket in tickets:
                    ticket.pages, ticket.moved_bytes, ticket.fault = 0, 0, "down"
            for ticket in tickets:
                self._ledger.finish(ticket)

        if end.query():
            deque(job(), maxlen=0)  # Nothing is left to wait for, so spare a thread the wake-up.
        else:
            self._executor.start(lane, job())

    def _copy_on_device(self, order: Snapshot | Restore | Clone) -> None:
        name, memory = order.component, self._memory
        if isinstance(order, Clone):
            paged = isinstance(self._layout.spec.components[name], Paged)
            where: Where = "device" if paged else "rows"
            blocks = order.source + order.target if paged else []
            plan = memory.plan(name, where, order.target, where, order.source)
        elif isinstance(order, Snapshot):
            blocks, plan = order.device, memory.plan(name, "device", order.device, "rows", [order.row])
        elif blocks := order.device:
            plan = memory.plan(name, "rows", [order.row], "device", order.device)
        else:
            plan = Plan(memory.segments(name, "rows", None), memory.index(name, ("rows", [order.row])))
        # Loads into other blocks make no difference to this copy, so they may not stall the model.
        self._forget_ended_loads()
        touched = set(blocks)
        for end, loads in self._loading:
            if any(not touched.isdisjoint(load.device) for load in loads):
                self._executor.stream("model").wait(end)
        self._executor.stream("model").copy(plan)

    def _forget_ended_loads(self) -> None:
        while self._loading and self._loading[0][0].query():
            self._loading.popleft()
        if not self._loading:
            self._stages = []


def _by_component(orders: Iterable[_Copy]) -> dict[str, list[_Copy]]:
    groups: dict[str, list[_Copy]] = {}
    for order in orders:
        groups.setdefault(order.component, []).append(order)
    return groups


def _disown_workers() -> None:
    """A fork has none of the threads, and must leave the parent's store and connections alone."""
    for worker in _workers:
        worker._ended = worker._ended or "belongs to the process that made it, and this is a fork"


os.register_at_fork(after_in_child=_disown_workers)
