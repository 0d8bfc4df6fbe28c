"""The prefetch policies: how long a lease waits for the store."""

import math

from hicache.errors import InputError
from hicache.spec import FullAttention, ModelSpec, SlidingWindow

POLICIES = ("auto", "timeout", "wait_complete", "best_effort")

_TIMEOUT_S = 1.0
_TIMEOUT_PER_TOKEN_S = 0.25 / 1024
_SHORTEST_WAIT_S = 0.25  # Below this, the measured rates say more about thread wake-ups than about the store.
_MEMORY = 0.9


class Rate:
    """Seconds per unit, weighted toward recent and large samples."""

    def __init__(self) -> None:
        self._units = self._seconds = 0.0

    def add(self, units: int, seconds: float) -> None:
        self._units = self._units * _MEMORY + units
        self._seconds = self._seconds * _MEMORY + seconds

    def seconds(self, units: int) -> float | None:
        return units * self._seconds / self._units if self._units else None


class Patience:
    def __init__(self, policy: str, spec: ModelSpec) -> None:
        if policy not in POLICIES:
            raise InputError(f"prefetch_policy is {policy!r}; use one of {', '.join(POLICIES)}")
        self._policy = policy
        self._spec = spec
        self.waits = policy != "best_effort"
        self.prefill = Rate()  # Tokens.
        self.read = Rate()  # Bytes.

    def budget_s(self, tokens: int) -> float:
        """How long to wait for the lookup of this many tokens, and then again for their reads."""
        if self._policy == "wait_complete":
            return math.inf
        recompute_s = self.prefill.seconds(tokens) if self._policy == "auto" else None
        if recompute_s is None:
            return _TIMEOUT_S + tokens * _TIMEOUT_PER_TOKEN_S
        return max(_SHORTEST_WAIT_S, recompute_s)

    def worth_reading(self, tokens: int) -> bool:
        if self._policy != "auto" or self.prefill.seconds(tokens) is None:
            return True
        nbytes = self._spec.state_bytes
        for component in self._spec.components.values():
            if isinstance(component, FullAttention):
                nbytes += component.nbytes * tokens
            elif isinstance(component, SlidingWindow):
                nbytes += component.nbytes * min(tokens, component.window)
        return (self.read.seconds(nbytes) or 0.0) <= self.budget_s(tokens)
