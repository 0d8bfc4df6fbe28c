"""What a store has lately learned of single keys, which saves it from paying to learn the same again."""

import threading
import time
from collections import OrderedDict
from collections.abc import Iterable, Sequence

_MOST_KEYS = 1 << 16
_FRESH_S = 60.0


class Sightings:
    """Only ever a hint. Safe from several threads, and it forgets the oldest keys first."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._seen: OrderedDict[str, tuple[bool, float]] = OrderedDict()

    def note(self, answers: Iterable[tuple[str, bool]]) -> None:
        """Each key, and whether it is stored."""
        now = time.monotonic()
        with self._lock:
            for key, is_stored in answers:
                self._seen[key] = is_stored, now
                self._seen.move_to_end(key)
            while len(self._seen) > _MOST_KEYS:
                self._seen.popitem(last=False)

    def forget(self, keys: Iterable[str]) -> None:
        with self._lock:
            for key in keys:
                self._seen.pop(key, None)

    def clear(self) -> None:
        with self._lock:
            self._seen.clear()

    def gaps(self, keys: Sequence[str]) -> list[int]:
        """The rows of the keys that were missing when last seen, however long ago."""
        return [row for row, seen in enumerate(map(self._seen.get, keys)) if seen and not seen[0]]

    def fresh(self, keys: Sequence[str], rows: Iterable[int]) -> dict[int, bool]:
        """Whether each row is stored, for those that were seen in the last minute."""
        since = time.monotonic() - _FRESH_S
        return {row: seen[0] for row in rows if (seen := self._seen.get(keys[row])) and seen[1] > since}
