"""Finds the deepest boundary at which every component is resident or stored, in few and bounded probes.

Full attention is probed forward to its first gap, and the other components backward from there. No page is
probed twice, and none that is resident.
"""

from collections.abc import Callable, Generator, Sequence
from typing import TypeAlias

from hicache.orders import HASH_BYTES, Lookup
from hicache.spec import FullAttention, ModelSpec, SlidingWindow

Probe: TypeAlias = Callable[[str, list[int]], Generator[None, None, Sequence[bool]]]
"""Given a component and pages, tells which of them the store has."""

_FIRST_BATCH = 32  # Most lookups miss at once, and a probe can lease the keys that it finds.
_LARGEST_BATCH = 512


class _Pages:
    """What is known of one component's pages."""

    def __init__(self, name: str, resident: bytes, probe: Probe) -> None:
        self._name = name
        self._probe = probe
        self._present: list[bool | None] = [True if byte else None for byte in resident]
        self._batch = _FIRST_BATCH

    def first_gap(self, pages: range) -> Generator[None, None, int | None]:
        for page in pages:
            if self._present[page] is None:
                end = len(self._present) if pages.step > 0 else -1
                unknown = [p for p in range(page, end, pages.step)[: self._batch] if self._present[p] is None]
                for p, stored in zip(unknown, (yield from self._probe(self._name, unknown)), strict=True):
                    self._present[p] = stored
                self._batch = min(4 * self._batch, _LARGEST_BATCH)
            if not self._present[page]:
                return page
        return None


def find_boundary(
    order: Lookup, spec: ModelSpec, page_size: int, probe: Probe
) -> Generator[None, None, tuple[int, int]]:
    """The boundary, and how far full attention alone reaches."""
    boundary, seen = len(order.hashes) // HASH_BYTES, 0
    others = []
    for name, component in spec.components.items():
        pages = _Pages(name, order.resident[name], probe)
        if isinstance(component, FullAttention):
            gap = yield from pages.first_gap(range(boundary))
            boundary = seen = boundary if gap is None else gap
        else:
            others.append((pages, component.pages(page_size) if isinstance(component, SlidingWindow) else 1))
    while True:
        for pages, needed in others:
            gap = yield from pages.first_gap(range(boundary - 1, max(0, boundary - needed) - 1, -1))
            if gap is not None:
                boundary = gap  # Every boundary between the gap and here needs that page too.
                break
        else:
            return boundary, seen
