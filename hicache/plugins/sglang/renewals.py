"""Renews the chains that SGLang reads and writes, so that a full store loses their tails and not their heads.

SGLang moves a long chain in many calls, and each names all the keys before its own. To renew those each time
would cost the square of the length. So a key is noted once, and all are renewed together a little later.
"""

import math
import threading
from bisect import bisect_left
from collections.abc import Sequence

from hicache import PageStore, Scope

_DELAY_S = 5.0
_MOST_OF_STORE = 1 / 16
"""Renew early once this share of the store has been written, before that can push out a head."""


class Renewals(threading.Thread):
    def __init__(self, store: PageStore) -> None:
        super().__init__(name="hicache-renewals", daemon=True)
        self._store = store
        self._lock = threading.Lock()
        self._noted: dict[Scope, dict[str, None]] = {}
        """Each key comes after all that precede it in its chain."""
        self._written_bytes = 0
        self._ended = threading.Event()
        self.start()

    def note(self, scope: Scope, before: Sequence[str], keys: Sequence[str]) -> None:
        with self._lock:
            noted = self._noted.setdefault(scope, {})
            known = bisect_left(before, True, key=lambda key: key not in noted)
            noted.update(dict.fromkeys([*before[known:], *keys]))
        stats = self._store.stats()
        stores = stats.get("stores", [stats])  # Each store of a chain counts every page.
        written_bytes = (stats["written_bytes"] - self._written_bytes) / len(stores)
        if written_bytes >= _MOST_OF_STORE * min(store.get("capacity_bytes", math.inf) for store in stores):
            self.renew()

    def renew(self) -> None:
        with self._lock:
            noted, self._noted = self._noted, {}
            self._written_bytes = self._store.stats()["written_bytes"]
        for scope, keys in noted.items():
            self._store.touch(scope, list(map(str.encode, keys)))

    def run(self) -> None:
        while not self._ended.wait(_DELAY_S):
            self.renew()

    def close(self) -> None:
        self._ended.set()
        self.join()
        self.renew()
