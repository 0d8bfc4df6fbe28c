"""Starts each order that reaches a store on its lane, and runs those that move no pages.

reads.py and writes.py have the others, and running.py has what they share.
"""

from collections.abc import Generator, Sequence
from typing import Any

from hicache.orders import MOST_ROOM, Clear, Drain, Forget, Lookup, Read, StoreOrder, Touch, Write
from hicache.spec import FullAttention
from hicache.tiers.jobs.lookup import find_boundary, pages_needed
from hicache.tiers.jobs.pool_access import Loan, PoolAccess
from hicache.tiers.jobs.reads import Reads, read_lane
from hicache.tiers.jobs.running import Site, Staging
from hicache.tiers.jobs.second_uses import SecondUses
from hicache.tiers.jobs.write_queue import Task, WriteQueue, page_count
from hicache.tiers.jobs.writes import Writes
from hicache.tiers.ledger import Progress
from hicache.tiers.memory.executor import Event, Job
from hicache.tiers.stores import page_store
from hicache.tiers.stores.chain.chain import Chain
from hicache.tiers.stores.chain.search import MOST_QUESTIONS
from hicache.tiers.stores.keys import key_prefix

_CANCEL_CHECK_S = 0.05


def store_lanes(chain: Chain) -> dict[str, int]:
    """How many jobs of each lane may be under way."""
    lanes = {"lookup": 2, "write": 1, "clear": 1, "forget": 1}
    lanes |= {read_lane(depth): member.checked._read_jobs for depth, member in enumerate(chain.members)}
    if not chain.is_single:
        # Lookups that wait for the far stores leave two threads for those that the nearest answers.
        lanes |= {"lookup": 2 + MOST_QUESTIONS * (len(chain.members) - 1), "drain": 1}
    return lanes


def task_of(order: StoreOrder) -> Task[Any]:
    if isinstance(order, Lookup):
        return Task(order, Progress(order.id, "lookup"))
    return Task(order, Progress(order.id, "read" if isinstance(order, Read) else "write"))


class StoreJobs:
    def __init__(self, site: Site, staging: Staging) -> None:
        self.loans: dict[int, dict[str, Loan]] = {}
        """What each lookup has borrowed of each component, until it is cancelled."""
        self._site = site
        self._second_uses = SecondUses()
        self._reads = Reads(site, staging.for_reads)
        self._writes = Writes(site, staging.for_writes, self._second_uses)
        self._queue = WriteQueue(self._writes.may_join, staging.for_writes.batch_pages)

    def start(self, tasks: Sequence[Task[Any]], computed: Event | None) -> None:
        """`computed` ends the model's work ahead of these orders. One that is started twice runs once."""
        executor, queued = self._site.executor, False
        for task in tasks:
            task.computed = computed
            if isinstance(task.order, Lookup):
                executor.start("lookup", self._run_alone(task.progress, self._look_up(task)))
            elif isinstance(task.order, Read):
                self._reads.start(task)
            elif isinstance(task.order, Drain):
                work = self._drain(task.progress, self._site.chain.marks())
                executor.start(
                    "clear" if self._site.chain.is_single else "drain", self._run_alone(task.progress, work)
                )
            else:
                self._queue.put(task)
                queued = True
        if queued:
            executor.start("write", self._run_round())

    def _run_alone(self, progress: Progress, work: Job) -> Job:
        if progress.begin():
            yield from self._site.run([progress], work)

    def _run_round(self) -> Job:
        """One round to a job, since those who wait for completions are woken when a job ends."""
        site, chosen = self._site, self._queue.next_round()
        for progress in chosen.dropped:
            progress.fault = "cancelled"
            site.ledger.finish(progress)
        if chosen.forget:
            site.executor.start(
                "forget", self._run_alone(chosen.forget.progress, self._forget(chosen.forget))
            )
        if chosen.clear:
            site.executor.start("clear", self._run_clear(chosen.clear))
        if chosen.touches:
            yield from site.run([task.progress for task in chosen.touches], self._touch(chosen.touches))
        alike: dict[tuple[str, bool], list[Task[Write]]] = {}
        for task in chosen.writes:
            alike.setdefault((task.order.component, bool(task.order.host)), []).append(task)
        for tasks in alike.values():
            yield from site.run([task.progress for task in tasks], self._writes.write(tasks))
        if self._queue.has_work():
            site.executor.start("write", self._run_round())

    def _run_clear(self, task: Task[Clear]) -> Job:
        yield from self._site.run([task.progress], self._clear(task))
        self._queue.resume(task.order.identity)
        self._site.executor.start("write", self._run_round())

    def _clear(self, task: Task[Clear]) -> Job:
        yield None
        task.progress.fault = None if self._site.chain.clear(key_prefix(task.order.identity)) else "down"

    def _forget(self, task: Task[Forget]) -> Job:
        progress = task.progress
        yield None
        progress.forgotten = self._site.chain.forget(task.order.tenant, progress.goes_on)
        if any(store.problem for store in progress.forgotten):
            progress.fault = progress.fault or "down"

    def _drain(self, progress: Progress, marks: list[int]) -> Job:
        while progress.goes_on() and not self._site.chain.wait(marks, _CANCEL_CHECK_S):
            yield None

    def _touch(self, tasks: list[Task[Touch]]) -> Job:
        """The store renews from the end to the start, so the first order goes last in the call."""
        form = self._site.forms[tasks[0].order.component]
        yield None
        orders = [task.order for task in reversed(tasks)]
        tenants = [(order.tenant, page_count(order)) for order in orders]
        keys = form.keys(orders[0].identity, b"".join(order.hashes for order in orders), tenants)
        outlook = form.outlook(b"".join(task.order.outlook for task in tasks))
        result = page_store.renew(self._site.chain, keys, outlook)
        room_bytes = max(member.checked._own_room_bytes() for member in self._site.chain.members)
        room_blocks = min(room_bytes // self._site.memory.layout.block_bytes, MOST_ROOM)
        at = 0
        for task in reversed(tasks):
            task.progress.room = room_blocks
            present = result.present[at : at + page_count(task.order) * form.objects]
            task.progress.pages = (*present, False).index(False) // form.objects
            task.progress.fault = result.fault
            at += len(present)

    def _look_up(self, task: Task[Lookup]) -> Job:
        order, progress, site = task.order, task.progress, self._site
        self._second_uses.note_lookup(order.hashes)
        objects = page_count(order) * max(form.objects for form in site.forms.values())
        search = site.chain.search(objects, order.wait_s, order.max_depth)

        def probe(name: str, pages: range) -> Generator[None, None, Sequence[bool]]:
            """After a fault the search goes on, with what is resident or already found."""
            if not progress.goes_on():
                return [False] * len(pages)
            yield None
            form = site.forms[name]
            keys = form.keys_of(order, pages)
            present, is_down = search.contains(keys, is_run := isinstance(form.part.component, FullAttention))
            if search.first_far_row is not None:
                progress.near = pages.start + search.first_far_row // form.objects if is_run else 0
            progress.fault = "down" if is_down else None
            return (
                present
                if form.objects == 1
                else list(map(all, zip(*[iter(present)] * form.objects, strict=True)))
            )

        layout = site.memory.layout
        progress.pages, progress.seen = yield from find_boundary(order, layout.spec, layout.page_size, probe)
        progress.depth = search.depth
        if search.missed_a_store and not (progress.pages or progress.seen):
            progress.fault = progress.fault or "down"
        if order.borrow and site.pool and progress.pages and not progress.depth and progress.goes_on():
            yield None
            progress.lent = self._borrow(order, progress.pages, site.pool)

    def _borrow(self, order: Lookup, boundary: int, pool: PoolAccess) -> bool:
        """All that the boundary needs, or nothing."""
        loans = {}
        for name, form in self._site.forms.items():
            pages = min(boundary, pages_needed(form.part.component, self._site.memory.layout.page_size))
            loan = pool.borrow(name, form.keys_of(order, range(boundary - pages, boundary)))
            if not loan or loan.pages < pages:
                return False
            loans[name] = loan
        self.loans[order.id] = loans
        return True
