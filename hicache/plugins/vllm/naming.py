"""Finds the identity that pages go by in a store, while the engine already serves."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait

from hicache.plugins.vllm.config import log

_START_WAIT_S = 1.0  # Enough for a digest that is remembered, so that a restart's first requests hit.


class Naming:
    """`read` may take minutes."""

    def __init__(self, read: Callable[[], str]) -> None:
        self._future: Future[str] = Future()
        # An executor's thread would keep the process from ending until the last file was hashed.
        threading.Thread(target=self._run, args=[read], name="hicache-identity", daemon=True).start()
        if not wait([self._future], _START_WAIT_S).done:
            log.info("hicache: hashing the weights; until that has ended, only the host tier serves")

    @property
    def has_ended(self) -> bool:
        return self._future.done()

    def result(self) -> str | None:
        if error := self._future.exception():
            log.error("hicache: the store stays unused, since the weights have no identity: %s", error)
            return None
        return self._future.result()

    def _run(self, read: Callable[[], str]) -> None:
        try:
            self._future.set_result(read())
        except Exception as error:
            self._future.set_exception(error)
