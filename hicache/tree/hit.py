"""What a lease found, and the running totals of that."""

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, get_args

TIERS = ("device", "host", "store")

MissReason: TypeAlias = Literal[
    "never_seen", "diverged", "evicted", "state_missing", "store_slow", "store_down", "corrupt"
]


@dataclass(frozen=True, slots=True)
class Hit:
    tokens: int
    by_tier: dict[str, int]
    """Tokens by the tier that they came from. It has all three keys, and sums to `tokens`."""
    miss_reason: MissReason | None = None
    """Why the hit is no longer. `None` if it could not have been."""
    diverged_at: int | None = None


Found: TypeAlias = tuple[int, int, int, int, int]
"""The tree's form of a hit: pages from each tier, the number of its miss reason, and where it diverged."""

_MISSES: tuple[MissReason | None, ...] = (None, "never_seen", "diverged", "evicted", "state_missing")


def miss_reason(found: Found, trouble: MissReason | None) -> MissReason | None:
    """Trouble with the store explains a miss better than the tree can."""
    return (trouble or _MISSES[found[3]]) if found[3] else None


def to_hit(found: Found, reason: MissReason | None, page_size: int) -> Hit:
    by_tier = {tier: pages * page_size for tier, pages in zip(TIERS, found, strict=False)}
    return Hit(sum(by_tier.values()), by_tier, reason, found[4] if reason == "diverged" else None)


class Totals:
    def __init__(self) -> None:
        self._requests = self._prompt_tokens = self._device = self._host = self._store = 0
        self._misses = dict.fromkeys(get_args(MissReason), 0)

    def count(self, found: Found, reason: MissReason | None, prompt_tokens: int) -> None:
        self._requests += 1
        self._prompt_tokens += prompt_tokens
        self._device += found[0]
        self._host += found[1]
        self._store += found[2]
        if reason:
            self._misses[reason] += 1

    def stats(self, page_size: int) -> dict[str, Any]:
        pages = zip(TIERS, (self._device, self._host, self._store), strict=True)
        return {
            "requests": self._requests,
            "prompt_tokens": self._prompt_tokens,
            "hit_tokens": {tier: count * page_size for tier, count in pages},
            "misses": dict(self._misses),
        }
