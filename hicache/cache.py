"""The whole cache: an index, joined to a worker that owns the KV memory."""

import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch

from hicache.errors import InputError
from hicache.layout import Layout
from hicache.sizes import plan_sizes
from hicache.spec import ModelSpec
from hicache.tiers import Worker
from hicache.tiers.checks import parse_device
from hicache.tiers.executor import Executor
from hicache.tiers.memory import Views
from hicache.tiers.stores import Store
from hicache.tree import Index

_SMALLEST_STORED_PAGE = 16


class HiCache(Index):
    """A tiered KV cache. One thread uses it at a time. See docs/api.md and docs/configuration.md."""

    def __init__(
        self,
        spec: ModelSpec,
        *,
        device: str | torch.device = "cpu",
        page_size: int = 16,
        device_size: int | str = "auto",
        host_size: int | str = "auto",
        store: str | Store | None = None,
        write_policy: str = "write_through",
        prefetch_policy: str = "auto",
        eviction_policy: str = "learned",
        max_running: int | None = None,
        max_step_tokens: int = 65536,
        layerwise: bool = False,
        clock: Callable[[], float] = time.monotonic,
        executor: Executor | None = None,
    ) -> None:
        layout = Layout(spec, page_size)
        if store not in (None, "none") and page_size < _SMALLEST_STORED_PAGE:
            raise InputError(
                f"page_size is {page_size}, and a store needs {_SMALLEST_STORED_PAGE} or more; "
                "raise it, or use no store"
            )
        device = parse_device(device)
        sizes = plan_sizes(
            layout, device=device, device_size=device_size, host_size=host_size, max_running=max_running
        )
        shared: dict[str, Any] = {"page_size": page_size, "device": device, **vars(sizes)}
        self._worker = Worker(spec, store=store, executor=executor, **shared)
        try:
            super().__init__(
                spec,
                self._worker,
                write_policy=write_policy,
                prefetch_policy=prefetch_policy,
                eviction_policy=eviction_policy,
                max_step_tokens=max_step_tokens,
                layerwise=layerwise,
                clock=clock,
                **shared,
            )
        except BaseException:
            self._worker.close()
            raise
        # Leases keep the traffic alive, so a dropped cache is freed once its last lease has gone too.
        self._when_dropped = weakref.finalize(self._traffic, _close_in_background, self._worker)
        self._when_dropped.atexit = False

    def buffers(self, component: str) -> Views:
        """`{layer: {tensor: view}}`, each `[blocks, page_size, *shape]` if paged, else `[rows, *shape]`."""
        return self._worker.buffers(component)

    def stats(self) -> dict[str, Any]:
        return super().stats() | self._worker.stats()

    def close(self, timeout_s: float = 10.0) -> None:
        """Close every lease, wait a bounded time for what is still to be written, and free the memory."""
        try:
            super().close(timeout_s)
        finally:
            self._when_dropped.detach()
            self._worker.close(0.0)


def _close_in_background(worker: Worker) -> None:
    """The garbage collector may call this in one of the worker's own threads, which `close` waits for."""
    threading.Thread(target=worker.close, name="hicache-close").start()
