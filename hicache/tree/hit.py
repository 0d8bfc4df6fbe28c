"""What a lease found."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias, cast

from hicache.tree import _native
from hicache.tree.geometry import Geometry

MissReason: TypeAlias = Literal[
    "never_seen", "diverged", "evicted", "state_missing", "store_slow", "store_down", "corrupt"
]
_REASONS = {
    miss: None if name == "none" else cast(MissReason, name)
    for name, miss in _native.Miss.__members__.items()
}


@dataclass(frozen=True, slots=True)
class Hit:
    tokens: int
    by_tier: dict[str, int]
    """Tokens by the tier that they came from. It has all three keys, and sums to `tokens`."""
    miss_reason: MissReason | None = None
    """Why the hit is no longer. `None` if it could not have been."""
    diverged_at: int | None = None


def to_hit(hit: _native.Hit, geometry: Geometry) -> Hit:
    by_tier = tokens_by_tier(hit.pages_by_tier, geometry)
    reason = _REASONS[hit.miss]
    return Hit(sum(by_tier.values()), by_tier, reason, hit.diverged_at if reason == "diverged" else None)


def tokens_by_tier(pages: Sequence[int], geometry: Geometry) -> dict[str, int]:
    top, below, store = pages
    size = geometry.page_size
    return {"device": 0, "host": below * size, geometry.top: top * size, "store": store * size}


def misses_by_reason(counts: Sequence[int]) -> dict[str, int]:
    return {reason: count for reason, count in zip(_REASONS.values(), counts, strict=True) if reason}
