"""Our counts in vLLM's log and at its `/metrics`. A count is named `metric` or `metric.label`."""

import time
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

from hicache import HostIndex

GAUGE = "open_orders"
_COUNTERS: dict[str, tuple[str, list[str]]] = {
    "hit_tokens": ("Prompt tokens that hicache loaded, beyond vLLM's own hit", ["tier"]),
    "resumed_tokens": ("Tokens that hicache loaded after a preemption", []),
    "saved_tokens": ("Tokens that were copied to hicache's host tier", []),
    "misses": ("Requests whose hit fell short", ["reason"]),
    "errors": ("Transfers that failed on a worker", ["fault"]),
    "ended_prompt_tokens": ("Prompt tokens of the requests that hicache has followed to their end", []),
    "estimated_hit_tokens": ("Those that hicache would have had at another size", ["size"]),
    "estimated_memory_hit_tokens": ("Those that its host tier alone would have had", ["size"]),
    "lost_tokens": ("Those that hicache did not have", ["cause"]),
}
_GAUGES: dict[str, tuple[str, list[str]]] = {
    GAUGE: ("Transfers in flight", []),
    "estimated_hit_rate": ("hicache's hit rate at another size, since the start", ["size"]),
    "parting_share": ("Recent requests that part from another there, and are alike after it", ["tokens"]),
}
_NOT_LOGGED = ("ended_prompt_tokens", "estimated_hit_tokens", "estimated_memory_hit_tokens")
_READ_EVERY_S = 1.0


class Findings:
    """Reads what an index has found. That is too dear for every step, and the figures move slowly."""

    def __init__(self) -> None:
        self._index: HostIndex | None = None
        self._last: dict[str, float] = {}
        self._read_s = time.monotonic()

    def news(self, index: HostIndex) -> dict[str, float]:
        """What the counters have gained, and the gauges that have changed."""
        if (now_s := time.monotonic()) < self._read_s + _READ_EVERY_S or index.closed:
            return {}
        if index is not self._index:  # A new one counts from nothing.
            self._last = {key: value for key, value in self._last.items() if _is_gauge(key)}
        last, latest = self._last, _flatten(index.stats())
        self._index, self._last, self._read_s = index, latest, now_s
        # A parting that is no longer shown goes to zero.
        values = dict.fromkeys(last, 0.0) | latest
        return {
            key: value if _is_gauge(key) else value - last.get(key, 0)
            for key, value in values.items()
            if value != last.get(key)
        }


class Stats(KVConnectorStats):
    """What was counted since the last step, and the gauges as they stand."""

    data: dict[str, float]

    def reset(self) -> None:
        self.data = {}

    def aggregate(self, other: "Stats") -> "Stats":
        for name, count in other.data.items():
            self.data[name] = count + (0 if _is_gauge(name) else self.data.get(name, 0))
        return self

    def reduce(self) -> dict[str, float]:
        return {
            f"hicache.{name}": round(count, 3)
            for name, count in sorted(self.data.items())
            if count and not name.startswith(_NOT_LOGGED)
        }

    def is_empty(self) -> bool:
        return not self.data


class Metrics(KVConnectorPromMetrics):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._counters = {
            name: self._counter_cls(f"vllm:hicache_{name}", text, self._labelnames + labels)
            for name, (text, labels) in _COUNTERS.items()
        }
        self._gauges = {
            name: self._gauge_cls(
                f"vllm:hicache_{name}", text, self._labelnames + labels, multiprocess_mode="mostrecent"
            )
            for name, (text, labels) in _GAUGES.items()
        }

    def observe(self, transfer_stats_data: dict[str, float], engine_idx: int = 0) -> None:
        engine = self.per_engine_labelvalues[engine_idx]
        for key, count in transfer_stats_data.items():
            name, *labels = key.split(".")
            if name in _GAUGES:
                self._gauges[name].labels(*engine, *labels).set(count)
            else:
                self._counters[name].labels(*engine, *labels).inc(count)


def _is_gauge(key: str) -> bool:
    return key.partition(".")[0] in _GAUGES


def _flatten(stats: dict[str, Any]) -> dict[str, float]:
    estimate = stats["estimate"]
    labelled = {
        "estimated_hit_tokens": estimate["hit_tokens"],
        "estimated_memory_hit_tokens": estimate["memory_hit_tokens"],
        "estimated_hit_rate": estimate["hit_rate"],
        "lost_tokens": stats["lost_tokens"],
        "parting_share": {f"{p['from_token']}-{p['to_token']}": p["share"] for p in stats["partings"]},
    }
    flat = {f"{name}.{label}": value for name, values in labelled.items() for label, value in values.items()}
    return {"ended_prompt_tokens": estimate["prompt_tokens"], **flat}
