"""The orders that reach a store, as jobs on their lanes.

A job ends its orders only when the store's call has returned and its copies have ended, whatever failed or
was cancelled. Pages move in batches, so that a cancel is soon obeyed and the store overlaps with the device.
A GPU's pages pass through host memory. A CPU's go straight to and from a store that takes any spans.
"""

import logging
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from itertools import chain
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from hicache.layout import Layout
from hicache.orders import HASH_BYTES, Clear, Lookup, Read, Touch, Write
from hicache.spec import FullAttention, Paged
from hicache.tiers.copies import Fillers, Outcome
from hicache.tiers.ledger import Ledger, Progress
from hicache.tiers.lookup import find_boundary
from hicache.tiers.memory.arenas import Blocks, Memory
from hicache.tiers.memory.executor import LANE_WIDTHS, Event, Executor, Job, has_passed
from hicache.tiers.memory.plans import Table
from hicache.tiers.second_uses import SecondUses
from hicache.tiers.stores import Store
from hicache.tiers.stores.page_store import PageStore, Result, Scope
from hicache.tiers.write_queue import Task, WriteQueue, page_count

StoreOrder: TypeAlias = Lookup | Read | Write | Touch | Clear
_Hashes: TypeAlias = NDArray[np.uint8]

_log = logging.getLogger("hicache")

_AREAS = LANE_WIDTHS["read"] + 1  # The write lane has one job at a time.

BATCH_BYTES = 8 << 20
"""Pages that are copied to or from the device go in batches that stay in the CPU's cache."""


def staging_blocks(layout: Layout) -> int:
    """Host blocks for the jobs that were given none: to each, two batches or else one whole snapshot."""
    return _AREAS * max(
        2 * BATCH_BYTES // layout.block_bytes, *(p.blocks for p in layout.components.values())
    )


def task_of(order: StoreOrder) -> Task[Any]:
    if isinstance(order, Lookup):
        return Task(order, Progress(order.id, "lookup"))
    return Task(order, Progress(order.id, "read" if isinstance(order, Read) else "write"))


class StoreJobs:
    def __init__(
        self,
        store: str | Store,
        memory: Memory,
        host_blocks: int,
        fillers: Fillers,
        executor: Executor,
        ledger: Ledger,
    ) -> None:
        """Staging follows the `host_blocks` that orders may name."""
        self._memory = memory
        self._layout = layout = memory.layout
        self._fillers = fillers
        self._second_uses = SecondUses()
        self._executor = executor
        self._ledger = ledger
        areas = 1 + host_blocks + np.arange(staging_blocks(layout)).reshape(_AREAS, -1)
        self._write_area, *self._read_areas = areas
        self._batch_pages = {
            name: max(1, BATCH_BYTES // (part.blocks * layout.block_bytes))
            for name, part in layout.components.items()
        }
        self._queue = WriteQueue(self._may_join, self._batch_pages)
        descriptors = {name: layout.spec.descriptor(name, layout.page_size) for name in layout.components}
        self._scope = lru_cache(64)(lambda identity, name: Scope(identity, descriptors[name]))
        # Without full attention a prefix has no need of its head, and may be of any length.
        needs_head = any(isinstance(part.component, FullAttention) for part in layout.components.values())
        self._bytes_of_a_page = [
            part.nbytes
            for part in layout.components.values()
            if needs_head and isinstance(part.component, Paged)
        ]
        self._snapshots_bytes = 2 * layout.spec.state_bytes  # At the ends of the prompt and of the reply.
        self._store = PageStore(store, clock=executor.now)
        self._store.register(memory.host.data_ptr(), memory.host.numel())
        self._unstaged = set(
            filter(memory.suits_a_store, descriptors if self._store._takes_any_spans else ())
        )

    def start(self, tasks: Sequence[Task[Any]], computed: Event | None) -> None:
        """`computed` ends the model's work ahead of these orders. One that is started twice runs once."""
        queued = False
        for task in tasks:
            task.computed = computed
            if isinstance(task.order, Lookup):
                self._executor.start("lookup", self._run_alone(task.progress, self._look_up(task)))
            elif isinstance(task.order, Read):
                self._executor.start("read", self._run_alone(task.progress, self._read(task)))
            else:
                self._queue.put(task)
                queued = True
        if queued:
            self._executor.start("write", self._run_round())

    def stats(self) -> dict[str, Any]:
        return self._store.stats()

    def close(self) -> None:
        self._store.close()

    def _run_alone(self, progress: Progress, work: Job) -> Job:
        if progress.begin():
            yield from self._run([progress], work)

    def _run(self, orders: list[Progress], work: Job) -> Job:
        """Do the work of some orders, and end them whatever it raises."""
        began_s = self._executor.now()
        with _Failing(orders):
            yield from work
        busy_s = (self._executor.now() - began_s) / len(orders)
        for progress in orders:
            progress.busy_s += busy_s
            self._ledger.finish(progress)

    def _run_round(self) -> Job:
        """One round to a job, since those who wait for completions are woken when a job ends."""
        chosen = self._queue.next_round()
        if chosen.clear:
            self._executor.start("clear", self._run_clear(chosen.clear))
        if chosen.touches:
            yield from self._run([task.progress for task in chosen.touches], self._touch(chosen.touches))
        alike: dict[tuple[str, bool], list[Task[Write]]] = {}
        for task in chosen.writes:
            alike.setdefault((task.order.component, bool(task.order.host)), []).append(task)
        for tasks in alike.values():
            yield from self._run([task.progress for task in tasks], self._write(tasks))
        if self._queue.has_work():
            self._executor.start("write", self._run_round())

    def _run_clear(self, task: Task[Clear]) -> Job:
        yield from self._run([task.progress], self._clear(task))
        self._queue.resume(task.order.identity)
        self._executor.start("write", self._run_round())

    def _clear(self, task: Task[Clear]) -> Job:
        yield None
        task.progress.fault = self._store.clear(task.order.identity).fault

    def _touch(self, tasks: list[Task[Touch]]) -> Job:
        """The store renews from the end to the start, so the first order goes last in the call."""
        scope = self._scope(tasks[0].order.identity, tasks[0].order.component)
        yield None
        result = self._store.touch(scope, _table(b"".join(task.order.hashes for task in reversed(tasks))))
        at = 0
        for task in reversed(tasks):
            present = result.present[at : at + page_count(task.order)]
            task.progress.pages = (*present, False).index(False)
            task.progress.fault = result.fault
            at += len(present)

    def _look_up(self, task: Task[Lookup]) -> Job:
        order, progress = task.order, task.progress
        hashes = _table(order.hashes)
        self._second_uses.note_lookup(order.hashes)

        def probe(name: str, pages: range) -> Generator[None, None, Sequence[bool]]:
            """After a fault the search goes on, with what is resident or already found."""
            if not progress.goes_on():
                return [False] * len(pages)
            yield None
            result = self._store.contains(self._scope(order.identity, name), hashes[pages.start : pages.stop])
            progress.fault = result.fault
            return result.present

        spec, page_size = self._layout.spec, self._layout.page_size
        progress.pages, progress.seen = yield from find_boundary(order, spec, page_size, probe)

    def _read(self, task: Task[Read]) -> Job:
        if not task.order.host and task.order.component in self._unstaged:
            yield from self._read_unstaged(task)
        else:
            with self._read_area() as area:
                yield from self._read_through_host(task, area)

    def _read_unstaged(self, task: Task[Read]) -> Job:
        order, progress, name = task.order, task.progress, task.order.component
        hashes, device = _table(order.hashes), self._by_page(name, order.device)
        if task.computed:
            yield task.computed
        for batch in self._batches(name, len(hashes), staged=False):
            if not progress.goes_on():
                return
            yield None
            with _Failing([progress]):
                spans = self._memory.spans(name, "device", device[batch])
                result = self._store.read(self._scope(order.identity, name), hashes[batch], spans)
                self._advance(progress, name, result)
            if progress.fault:
                # Damaged bytes may be NaN, which would spoil attention even from behind a mask.
                stream = self._executor.stream("read")
                failed = device[progress.pages : batch.stop]
                stream.copy(self._memory.plan(name, "device", failed, None, []))
                yield stream.record()

    def _read_through_host(self, task: Task[Read], area: Table) -> Job:
        order, progress, name = task.order, task.progress, task.order.component
        hashes = _table(order.hashes)
        device, own_host = self._by_page(name, order.device), self._by_page(name, order.host)
        stream = self._executor.stream("read")
        if task.computed and order.device:
            stream.wait(task.computed)
        emptied: dict[int, Event] = {}
        with _Failing([progress]):  # And go on, since earlier batches may still be on their way.
            for turn, batch in enumerate(self._batches(name, len(hashes), staged=bool(order.device))):
                host = own_host[batch] if order.host else self._staging(name, area, turn, batch)
                if host[0, 0] in emptied:
                    yield emptied[host[0, 0]]
                if not progress.goes_on():
                    break
                yield None
                spans = self._memory.spans(name, "host", host)
                result = self._store.read(self._scope(order.identity, name), hashes[batch], spans)
                good = slice(result.pages)
                if order.host:
                    self._fillers.note(host[good].ravel().tolist(), None)
                if order.device and result.pages:
                    stream.copy(self._memory.plan(name, "device", device[batch][good], "host", host[good]))
                    if not order.host:
                        emptied[host[0, 0]] = stream.record()
                self._advance(progress, name, result)
        if order.device:
            yield stream.record()

    def _write(self, tasks: list[Task[Write]]) -> Job:
        """One write, or several of one component and source that fit in one batch."""
        for task in tasks:
            if backups := self._fillers.of(task.order.host):
                yield from self._await_backups(task, backups, tasks)
        tasks = [task for task in tasks if not task.progress.fault]
        orders = [task.order for task in tasks]
        counts = self._store._admit(
            [(order.start, page_count(order)) for order in orders],
            self._bytes_of_a_page,
            self._snapshots_bytes,
            partial(self._second_uses.ration, orders),
        )
        if admitted := [(task, count) for task, count in zip(tasks, counts, strict=True) if count]:
            yield from self._write_pages(admitted)
        for task in tasks:
            if task.progress.pages < page_count(task.order):
                task.progress.fault = task.progress.fault or "dropped"

    def _await_backups(self, task: Task[Write], backups: list[Outcome], merged: list[Task[Write]]) -> Job:
        """The wait does not count as work of the writes that are `merged`."""
        began_s = self._executor.now()
        for backup in backups:
            try:
                yield backup.events[-1]
            except Exception as error:
                backup.error = backup.error or error
            if backup.failed():
                task.progress.fault = "down"
        waited_s = self._executor.now() - began_s
        for other in merged:
            other.progress.busy_s -= waited_s / len(merged)

    def _write_pages(self, admitted: list[tuple[Task[Write], int]]) -> Job:
        """Write as many of each order's first pages as are given with it."""
        last = admitted[-1][0]
        name, from_host = last.order.component, bool(last.order.host)
        each = self._layout.components[name].blocks
        hashes = _table(b"".join(task.order.hashes[: count * HASH_BYTES] for task, count in admitted))
        sources = ((task.order.host or task.order.device)[: count * each] for task, count in admitted)
        blocks = list(chain.from_iterable(sources))
        staged, stream = not from_host and name not in self._unstaged, self._executor.stream("write")
        for task, _ in admitted:
            if task.computed and staged:
                stream.wait(task.computed)
            elif task.computed and not from_host:
                yield task.computed
        for turn, batch in enumerate(self._batches(name, len(hashes), staged)):
            if len(admitted) == 1 and not last.progress.goes_on():
                return
            source: Blocks = blocks[batch.start * each : batch.stop * each]
            if staged:
                staging = self._staging(name, self._write_area, turn, batch)
                stream.copy(self._memory.plan(name, "host", staging, "device", source))
                source = staging
                yield stream.record()
            yield None
            spans = self._memory.spans(name, "host" if staged or from_host else "device", source)
            lengths = [count for _, count in admitted] if len(admitted) > 1 else [len(spans)]
            scope = self._scope(last.order.identity, name)
            results = self._store._write_chains(scope, hashes[batch], spans, lengths, last.order.overwrite)
            for (task, _), result in zip(admitted, results, strict=True):
                self._advance(task.progress, name, result)

    def _may_join(self, task: Task[Write]) -> bool:
        """A write that has to wait for the device may not hold up the earlier ones."""
        if task.order.host:
            return all(has_passed(backup.events[-1]) for backup in self._fillers.of(task.order.host))
        return task.computed is None or has_passed(task.computed)

    def _by_page(self, name: str, blocks: list[int]) -> Table:
        return np.array(blocks, np.int64).reshape(-1, self._layout.components[name].blocks)

    def _batches(self, name: str, pages: int, staged: bool) -> list[slice]:
        size = self._batch_pages[name] * (1 if staged else 4)
        return [slice(first, min(first + size, pages)) for first in range(0, pages, size)]

    @contextmanager
    def _read_area(self) -> Iterator[Table]:
        area = self._read_areas.pop()
        try:
            yield area
        finally:
            self._read_areas.append(area)

    def _staging(self, name: str, area: Table, turn: int, batch: slice) -> Table:
        """Host blocks for a batch that was given none. Batches take turns in the area."""
        each = self._layout.components[name].blocks
        width = self._batch_pages[name] * each
        first = turn % (len(area) // width) * width
        return area[first : first + (batch.stop - batch.start) * each].reshape(-1, each)

    def _advance(self, progress: Progress, name: str, result: Result) -> None:
        progress.pages += result.pages
        progress.moved_bytes += result.pages * self._layout.components[name].nbytes
        progress.fault = result.fault


class _Failing:
    """Turns an exception into a fault. No signal reaches a lane, so even SystemExit is the store's own."""

    def __init__(self, orders: list[Progress]) -> None:
        self._orders = orders

    def __enter__(self) -> None:
        pass

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> bool:
        if error is None or isinstance(error, GeneratorExit):
            return False
        for progress in self._orders:
            progress.fail()
        _log.error("a %s failed", self._orders[0].kind, exc_info=error)
        return True


def _table(hashes: bytes) -> _Hashes:
    return np.ndarray((len(hashes) // HASH_BYTES, HASH_BYTES), np.uint8, hashes)
