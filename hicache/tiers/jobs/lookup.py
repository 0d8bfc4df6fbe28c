"""Finds the deepest boundary at which every component is resident or stored, in few and bounded probes.

Full attention is probed forward to its first gap, and the other components backward from there. No page is
probed twice, and none that is resident.
"""

import sys
from collections.abc import Callable, Generator, Sequence
from typing import TypeAlias

from hicache.orders import HASH_BYTES, Lookup
from hicache.spec import Component, FullAttention, ModelSpec, SlidingWindow

Probe: TypeAlias = Callable[[str, range], Generator[None, None, Sequence[bool]]]
"""Given a component and pages, tells which of them the store has."""

_FIRST_BATCH = 32  # Most lookups miss at once, and a probe can lease the keys that it finds.
_LARGEST_BATCH = 2048  # Each batch is a round trip, which takes a far store tens of milliseconds.


class _Pages:
    """What is known of one component's pages."""

    def __init__(self, name: str, resident: bytes, probe: Probe) -> None:
        self._name = name
        self._probe = probe
        self._present = bytearray(resident)
        self._known = bytearray(resident)
        self._batch = _FIRST_BATCH

    def first_gap(self, end: int) -> Generator[None, None, int]:
        """The first page that is missing, or `end`."""
        page = 0
        while (page := self._present.find(0, page, end)) >= 0:
            if self._known[page]:
                return page
            limit = min(page + self._batch, end)
            known = self._known.find(1, page, limit)
            yield from self._ask(page, limit if known < 0 else known)
        return end

    def last_gap(self, start: int, end: int) -> Generator[None, None, int | None]:
        """The first page of the last gap that reaches into this range, as far back as that gap is known."""
        while (page := self._present.rfind(0, start, end)) >= 0:
            if self._known[page]:
                return 1 + max(self._present.rfind(1, 0, page), self._known.rfind(0, 0, page))
            limit = max(0, page + 1 - self._batch)
            yield from self._ask(max(limit, 1 + self._known.rfind(1, limit, page)), page + 1)
        return None

    def _ask(self, start: int, end: int) -> Generator[None, None, None]:
        self._present[start:end] = bytes((yield from self._probe(self._name, range(start, end))))
        self._known[start:end] = b"\1" * (end - start)
        self._batch = min(4 * self._batch, _LARGEST_BATCH)


def pages_needed(component: Component, page_size: int) -> int:
    """How many pages before a boundary it needs. A snapshot counts as the last one."""
    if isinstance(component, FullAttention):
        return sys.maxsize
    return component.pages(page_size) if isinstance(component, SlidingWindow) else 1


def find_boundary(
    order: Lookup, spec: ModelSpec, page_size: int, probe: Probe
) -> Generator[None, None, tuple[int, int]]:
    """The boundary, and how far full attention alone reaches."""
    boundary, seen = len(order.hashes) // HASH_BYTES, 0
    others = []
    for name, component in spec.components.items():
        pages = _Pages(name, order.resident[name], probe)
        if isinstance(component, FullAttention):
            boundary = seen = yield from pages.first_gap(boundary)
        else:
            others.append((pages, pages_needed(component, page_size)))
    while True:
        for pages, needed in others:
            gap = yield from pages.last_gap(max(0, boundary - needed), boundary)
            if gap is not None:
                boundary = gap  # Every boundary between the gap and here needs a page of it.
                break
        else:
            return boundary, seen
