"""The HiRadixTree. Leases and orders go by their ids, and positions are in pages unless a name says tokens.

A `room` is 0 (there was), 1 (there will be, once transfers have ended) or 2 (leases hold it).
A `tier` is 0 (device) or 1 (host).
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum

from hicache.orders import Order
from hicache.tree.hit import Found
from hicache.tree.tables import Arrays
from hicache.tree.tokens import Tokens

class Kind(Enum):
    FULL = ...
    WINDOW = ...
    RECURRENT = ...

class WritePolicy(Enum):
    write_through = ...
    write_through_selective = ...
    write_back = ...

class Tree:
    def __init__(
        self,
        *,
        names: Sequence[str],
        components: Sequence[tuple[Kind, int, int]],
        page_size: int,
        device_blocks: int,
        host_blocks: int,
        eviction_policy: str,
        write_policy: WritePolicy,
        has_store: bool,
        order_blocks: int,
        interval: int,
        max_length: int,
        layerwise: bool,
        events: bool,
        tables: Arrays,
        chain: Callable[[bytes, bytes, bytes], bytes],
    ) -> None:
        """A component is its kind, its blocks to a page or snapshot, and its window."""

    def open(
        self,
        prompt: Tokens,
        marks: Mapping[int, bytes],
        limit: int,
        session: int,
        priority: int,
        output_tokens: int,
        now_s: float,
        may_wait: bool,
        /,
    ) -> tuple[int, Found | None]:
        """Return the lease and, if it is running already, what it found.

        `session` is 0 for none, and `output_tokens` -1 to count those committed.
        """

    def open_prefetch(self, prompt: Tokens, marks: Mapping[int, bytes], limit: int, /) -> int: ...
    def peek(self, prompt: Tokens, marks: Mapping[int, bytes], /) -> int: ...
    def resident(self, lease: int, /) -> int:
        """The deepest boundary that memory can serve."""

    def lookup(self, lease: int, first: int, last: int, /) -> int: ...
    def seat(self, lease: int, boundary: int, /) -> tuple[int, list[int]]:
        """Pin a boundary and bring it to the device. Return the room, and the reads to wait for."""

    def unseat(self, lease: int, /) -> None: ...
    def prefetch(self, lease: int, boundary: int, /) -> None: ...
    def save(self, lease: int, /) -> None:
        """Write and renew in the store what its deepest resident boundary needs."""

    def loaded(self, lease: int, /) -> bool: ...
    def settle(self, lease: int, /) -> Found:
        """Let a seated lease run."""

    def keep_branch(self, lease: int, page: int, /) -> None: ...
    def keep_from(self, lease: int, page: int, /) -> None: ...
    def distrust_store(self, lease: int, /) -> None:
        """Have the lease overwrite the stored pages that it computes again."""

    def common(self, lease: int, other: int, /) -> int: ...
    def length(self, lease: int, /) -> int:
        """In tokens, as is `next_boundary`."""

    def next_boundary(self, lease: int, /) -> int | None: ...
    def blocks(self, lease: int, component: str, /) -> list[int]: ...
    def spoiled(self, lease: int, /) -> bool: ...
    def fork(self, lease: int, /) -> tuple[int, int]:
        """Return the room, and the new lease."""

    def suspend(self, lease: int, /) -> int:
        """Return the new limit of its hit."""

    def close(self, lease: int, now_s: float, /) -> None: ...
    def prepare(
        self, leases: Sequence[int], counts: Sequence[int], tentative: Sequence[int], pad_to: int, /
    ) -> int:
        """Return the room."""

    def commit(self, tokens: Iterable[Tokens], /) -> None: ...
    def in_step(self, lease: int, /) -> bool: ...
    @property
    def needed_blocks(self) -> int: ...
    @property
    def widths(self) -> list[int]:
        """By component, how much of its table the last step changed."""

    def set_time(self, now_s: float, /) -> None: ...
    def open_session(self, hint: int, /) -> None: ...
    def pin(self, hint: int, prompt: Tokens, marks: Mapping[int, bytes], /) -> None: ...
    def drop_hint(self, hint: int, done: bool, /) -> None: ...
    def take_orders(self, identity: str, /) -> list[Order]: ...
    def take_events(self) -> list[tuple[int, int, int, bytes, bytes, bytes, bytes]]:
        """Each is its kind, tier, first page, hashes, parent's hash, tokens and mark."""

    def complete(self, order: int, pages: int, faulted: bool, /) -> int:
        """Return the page at which the order's success ends."""

    def cancel(self, order: int, /) -> None: ...
    def cancel_device_writes(self) -> None: ...
    def evict(self, tier: int, /) -> None: ...
    def clear(self) -> None: ...
    def clear_store(self) -> int: ...
    def counts(self, tier: int, /) -> dict[str, int]:
        """Blocks: `capacity` = `free` + `cached` + `in_flight` + `held`, and `evicted` so far."""

    def totals(self) -> tuple[int, int, int, int]:
        """Nodes, leases, blocks being written, and blocks that the write queue had no room for."""

    def audit(self) -> None: ...
