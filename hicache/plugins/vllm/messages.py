"""What vLLM carries between the scheduler and the workers."""

from dataclasses import dataclass

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from hicache.orders import Completion, Order


@dataclass
class Pool(KVConnectorHandshakeMetadata):
    """A worker's host tier."""

    blocks: int
    block_bytes: int


@dataclass
class Orders(KVConnectorMetadata):
    """One step's orders, for every worker."""

    before: list[Order]
    after: list[Order]
    """These need what the step computes."""
    loads: dict[str, set[int]]
    """By request, the orders that it waits for."""
    idle: bool = False
    """Whether the step has no forward."""


@dataclass
class Completions(KVConnectorWorkerMetadata):
    items: list[Completion]

    def aggregate(self, other: "Completions") -> "Completions":
        return Completions(self.items + other.items)
