"""Our counts in vLLM's log and at its `/metrics`. A count is named `metric` or `metric.label`."""

from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

GAUGE = "open_orders"
_COUNTERS: dict[str, tuple[str, list[str]]] = {
    "hit_tokens": ("Prompt tokens that hicache loaded, beyond vLLM's own hit", ["tier"]),
    "resumed_tokens": ("Tokens that hicache loaded after a preemption", []),
    "saved_tokens": ("Tokens that were copied to hicache's host tier", []),
    "misses": ("Requests whose hit fell short", ["reason"]),
    "errors": ("Transfers that failed on a worker", ["fault"]),
}


class Stats(KVConnectorStats):
    """What was counted since the last step, and the gauge as it stands."""

    data: dict[str, int]

    def reset(self) -> None:
        self.data = {}

    def aggregate(self, other: "Stats") -> "Stats":
        for name, count in other.data.items():
            self.data[name] = count + (0 if name == GAUGE else self.data.get(name, 0))
        return self

    def reduce(self) -> dict[str, int]:
        return {f"hicache.{name}": count for name, count in sorted(self.data.items()) if count}

    def is_empty(self) -> bool:
        return not self.data


class Metrics(KVConnectorPromMetrics):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._counters = {
            name: self._counter_cls(f"vllm:hicache_{name}", text, self._labelnames + labels)
            for name, (text, labels) in _COUNTERS.items()
        }
        self._gauge = self._gauge_cls(
            f"vllm:hicache_{GAUGE}", "Transfers in flight", self._labelnames, multiprocess_mode="mostrecent"
        )

    def observe(self, transfer_stats_data: dict[str, int], engine_idx: int = 0) -> None:
        engine = self.per_engine_labelvalues[engine_idx]
        for key, count in transfer_stats_data.items():
            name, *labels = key.split(".")
            if name == GAUGE:
                self._gauge.labels(*engine).set(count)
            else:
                self._counters[name].labels(*engine, *labels).inc(count)
