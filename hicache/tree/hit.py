"""What a lease found, and the running totals of that."""

from dataclasses import dataclass, field
from typing import Literal, TypeAlias, get_args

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


@dataclass
class Totals:
    requests: int = 0
    prompt_tokens: int = 0
    hit_tokens: dict[str, int] = field(default_factory=lambda: dict.fromkeys(TIERS, 0))
    misses: dict[str, int] = field(default_factory=lambda: dict.fromkeys(get_args(MissReason), 0))

    def count(self, hit: Hit, prompt_tokens: int) -> None:
        self.requests += 1
        self.prompt_tokens += prompt_tokens
        for tier, tokens in hit.by_tier.items():
            self.hit_tokens[tier] += tokens
        if hit.miss_reason:
            self.misses[hit.miss_reason] += 1
