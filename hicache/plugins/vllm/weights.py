"""Notices, in a worker, when vLLM replaces its weights. vLLM itself tells no connector of that."""

import functools
from collections.abc import Callable
from typing import Any

from vllm.v1.worker.gpu_worker import Worker

# The CPU's worker inherits these.
_UPDATES = (
    "reload_weights",
    "reset_weights",
    "start_weight_update",
    "update_weights",
    "finish_weight_update",
)


class _Updates:
    """Counts the calls in this process that may have changed a weight, also those that failed."""

    def __init__(self) -> None:
        self.count = 0
        for name in _UPDATES:
            setattr(Worker, name, self._counting(getattr(Worker, name)))

    def _counting(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def counted(*arguments: Any, **keywords: Any) -> Any:
            self.count += 1
            return method(*arguments, **keywords)

        return counted


_updates = functools.cache(_Updates)


class WeightWatch:
    def __init__(self) -> None:
        self._seen = _updates().count

    def take_change(self) -> bool:
        """Whether the weights may have changed since the last call."""
        seen, self._seen = self._seen, _updates().count
        return seen != self._seen
