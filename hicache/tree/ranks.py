"""Keeps the trees of several ranks alike, when each rank runs its own beside its own worker.

A tree is a function of its calls, the time, two measured rates and its completions. The engine makes the same
calls on every rank. The rest enters here, through the one collective in `completions`, alike for all.
"""

import json
import struct
import zlib
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, replace
from typing import Protocol, get_args

from hicache.errors import RankError
from hicache.layout import Layout
from hicache.orders import (
    HASH_BYTES,
    MOST_ROOM,
    Backup,
    Batch,
    Cancel,
    Clear,
    Clone,
    Completion,
    Drain,
    Fault,
    Forget,
    Forgotten,
    Link,
    Load,
    LoadLent,
    Lookup,
    Order,
    Read,
    Restore,
    Snapshot,
    Touch,
    Write,
)
from hicache.spec import FullAttention, Paged
from hicache.tree._native import Core, Tier
from hicache.tree.mailbox import Mailbox

# Digest, completions left, seconds since the start, a prefill sample, and the length of what stores forgot.
_HEADER = struct.Struct("<IIdqdI")
_COMPLETION = struct.Struct("<qiiBfBi?i")
_MOST_COMPLETIONS = 96
_FAULTS = (None, *get_args(Fault))
_LONGEST_WAIT_S = 0.1  # The others wait for this rank meanwhile, and must not take it for dead.
_WAIT_WHEN_AHEAD_S = 0.002  # What it has reported may be complete as soon as another rank is heard.


class Channel(Protocol):
    """A collective among the ranks of one cache."""

    rank: int
    size: int

    def gather(self, message: bytes) -> list[bytes]:
        """Every rank's message, in rank order. All are of one length. Raises `RankError` in bounded time."""


@dataclass(frozen=True)
class Shard:
    """One rank's part of the model."""

    layout: Layout
    """The same on every rank but for its fields. A component has the blocks of its largest shard."""
    own: Layout
    """This rank's components, in blocks of the same size."""
    writes: frozenset[str]
    """The components that this rank stores. Of replicas that share a store, only the first does."""


@dataclass(frozen=True)
class _Submitted:
    """The latest batch. If an exception cut it short, it comes again, and the worker must get the same."""

    orders: Sequence[Order]
    own: Batch
    digest: int
    """Of all batches so far."""


class Ranks:
    """A link whose orders are complete once every rank's worker has completed its part."""

    _runs_copies = True

    def __init__(
        self,
        worker: Link,
        channel: Channel,
        shard: Shard,
        clock: Callable[[], float],
        *,
        lends: bool = False,
        has_chain: bool = False,
        store_is_pool: bool = False,
    ) -> None:
        """The keywords sum up all ranks' workers, and so are the same on every rank."""
        self.has_store = worker.has_store
        self._lends, self._has_chain = lends, has_chain
        self._store_is_pool = store_is_pool
        self.layout = shard.layout
        self._worker, self._channel, self._shard = worker, channel, shard
        self._clock, self._began_s, self._now_s = clock, clock(), 0.0
        self._mailbox = Mailbox(ranks=channel.size)
        self._unsent: deque[Completion] = deque()
        self._unmerged = 0
        self._blind: dict[int, int] = {}
        self._sees = any(isinstance(c, FullAttention) for c in shard.own.spec.components.values())
        self._submitted = _Submitted([], Batch(), 0)
        self._skipped: dict[int, Completion] = {}  # Of orders in which this rank has no part.
        self._sample = 0, 0.0
        self._failure: str | None = None

    def follow(self, core: Core) -> None:
        """Learn the core to compare with the others', and to tell of the slowest rank's steps."""
        self._core = core

    def now(self) -> float:
        """The time that the ranks agreed on at the last poll."""
        return self._now_s

    def time_prefill(self, tokens: int, seconds: float) -> None:
        self._sample = self._sample[0] + tokens, self._sample[1] + seconds

    def submit(self, orders: Sequence[Order]) -> None:
        if orders is not self._submitted.orders:
            own = Batch(part for order in orders if (part := self._own_part(order)))
            self._submitted = _Submitted(
                orders, own, zlib.crc32(repr(orders).encode(), self._submitted.digest)
            )
        self._worker.submit(self._submitted.own)

    def wait_layer(self, layer: int) -> None:
        self._worker.wait_layer(layer)

    def completions(self, timeout_s: float = 0.0) -> list[Completion]:
        if self._failure:
            raise RankError(self._failure)
        # After any exception, this rank can no longer know what the others have heard from it.
        self._failure = "this rank was interrupted while the ranks traded news; close the cache on every rank"
        self._unsent += self._skipped.values()
        self._skipped.clear()
        longest_s = 0.0 if self._unsent else _WAIT_WHEN_AHEAD_S if self._unmerged else _LONGEST_WAIT_S
        for done in self._worker.completions(min(timeout_s, longest_s)):
            self._unsent.append(replace(done, seen=self._blind.pop(done.order, done.seen)))
        self._unmerged += len(self._unsent)
        try:
            while self._exchange():
                pass
        except RankError as error:
            self._failure = str(error)
            raise
        complete = self._mailbox.completions()
        self._unmerged -= len(complete)
        self._failure = None
        return complete

    def _exchange(self) -> bool:
        """Trade news with the other ranks. Return whether one had more than a message holds."""
        counts, device = self._core.counts(), self._core.tier_counts(Tier.device)
        state = counts.nodes, counts.leases, counts.writing_blocks, device.free, device.held, device.evicted
        digest = zlib.crc32(repr(state).encode(), self._submitted.digest)
        left = len(self._unsent)
        sent = [self._unsent.popleft() for _ in range(min(left, _MOST_COMPLETIONS))]
        reports = _encode_reports(sent)
        message = _HEADER.pack(digest, left, self._clock() - self._began_s, *self._sample, len(reports))
        for done in sent:
            message += _COMPLETION.pack(
                done.order,
                done.pages,
                done.seen,
                _FAULTS.index(done.fault),
                done.busy_s,
                done.depth,
                done.near,
                done.lent,
                done.room,
            )
        messages = self._channel.gather(
            message.ljust(_HEADER.size + _MOST_COMPLETIONS * _COMPLETION.size, b"\0")
        )
        digests, lengths, times, tokens, seconds, report_bytes = zip(
            *map(_HEADER.unpack_from, messages), strict=True
        )
        if strays := [rank for rank, other in enumerate(digests) if other != digests[0]]:
            raise RankError(
                f"the cache of rank {strays[0]} differs from that of rank 0; "
                "every rank must make the same calls, with the same arguments, in the same order"
            )
        self._now_s, self._sample = max(self._now_s, *times), (0, 0.0)
        if max(tokens):
            self._core.time_prefill(max(tokens), max(seconds))
        # These are rare and of any length, so they have a collective of their own.
        all_reports = self._channel.gather(reports.ljust(max(report_bytes))) if any(report_bytes) else None
        for rank, (count, message) in enumerate(zip(lengths, messages, strict=True)):
            forgotten = _decode_reports(all_reports[rank]) if all_reports and report_bytes[rank] else {}
            rows = _COMPLETION.iter_unpack(message[_HEADER.size : _HEADER.size + count * _COMPLETION.size])
            self._mailbox.report(
                Completion(
                    order,
                    pages,
                    _FAULTS[fault],
                    seen,
                    busy_s,
                    depth,
                    near,
                    lent,
                    room,
                    forgotten.get(order, ()),
                )
                for order, pages, seen, fault, busy_s, depth, near, lent, room in rows
            )
        return bool(max(lengths) > _MOST_COMPLETIONS)

    def _own_part(self, order: Order) -> Order | None:
        """The order as this rank's worker takes it. If none of it is for this rank, it has succeeded here."""
        own = self._shard.own.components
        if isinstance(order, Cancel | Clear | Forget | Drain):
            return order
        if isinstance(order, Lookup):
            if not self._sees:  # With no full attention, this rank sets no limit on how far that reaches.
                self._blind[order.id] = len(order.hashes) // HASH_BYTES
            return replace(order, resident={name: order.resident[name] for name in own})
        name = order.component
        blocks = self.layout.components[name].blocks
        if name not in (self._shard.writes if isinstance(order, Write | Touch) else own):
            if isinstance(order, Load | LoadLent | Backup):
                self._skipped[order.id] = Completion(order.id, len(order.device) // blocks)
            elif isinstance(order, Read | Write | Touch):
                # The least room of any rank counts, and this one sets no limit.
                room = MOST_ROOM if isinstance(order, Touch) else 0
                self._skipped[order.id] = Completion(order.id, len(order.hashes) // HASH_BYTES, room=room)
            return None
        if isinstance(order, Touch) or (used := own[name].blocks) == blocks:
            return order

        def cut(numbers: list[int]) -> list[int]:
            return [number for i, number in enumerate(numbers) if i % blocks < used]

        if isinstance(order, Snapshot | Restore | LoadLent):
            return replace(order, device=cut(order.device))
        if isinstance(order, Clone):
            paged = isinstance(own[name].component, Paged)
            return Clone(name, cut(order.source), cut(order.target)) if paged else order
        return replace(order, device=cut(order.device), host=cut(order.host))


def _encode_reports(completions: list[Completion]) -> bytes:
    reports = [(done.order, [*map(astuple, done.forgotten)]) for done in completions if done.forgotten]
    return json.dumps(reports).encode() if reports else b""


def _decode_reports(text: bytes) -> dict[int, tuple[Forgotten, ...]]:
    return {order: tuple(Forgotten(*store) for store in stores) for order, stores in json.loads(text)}
