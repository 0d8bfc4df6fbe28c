"""A store in memory that can pause, fail, drop and corrupt."""

import threading
from collections import Counter

from tests.stores.memory import MemoryStore


class FaultyStore(MemoryStore):
    """`objects` maps keys to bytes, and `calls` logs each call as (method, keys).

    Set `down` to make every call raise, and `full` to drop writes. With threads, `pause` blocks calls until
    `resume`; a `SimExecutor(store=...)` holds its jobs at the same point. With `any_spans`, a worker that is
    made afterwards stages no pages.
    """

    def __init__(self):
        super().__init__()
        self.down = False
        self.full = False
        self.any_spans = False
        self.calls = []
        self.blocked = threading.Semaphore(0)
        self._failures = Counter()
        self._held = set()
        self._changed = threading.Condition()

    @property
    def paused(self):
        return None in self._held

    def pause(self, *methods):
        """Hold all calls or, with threads only, those of these methods. Each held call releases `blocked`."""
        self._held = set(methods or [None])

    def resume(self):
        with self._changed:
            self._held = set()
            self._changed.notify_all()

    def fail(self, method=None, times=1):
        """Make the next calls raise: of this method, or of any."""
        self._failures[method] += times

    def drop(self, key):
        del self.objects[key]

    def flip(self, key, bit=0):
        value = bytearray(self.objects[key])
        value[bit // 8 % len(value)] ^= 1 << bit % 8
        self.objects[key] = bytes(value)

    def cut(self, key, size_bytes=1):
        self.objects[key] = self.objects[key][:-size_bytes]

    def swap(self, key, other):
        self.objects[key], self.objects[other] = self.objects[other], self.objects[key]

    def takes_any_spans(self):
        return self.any_spans

    def contains(self, keys):
        self._enter("contains", keys)
        return super().contains(keys)

    def read(self, keys, spans):
        self._enter("read", keys)
        return super().read(keys, spans)

    def write(self, keys, spans):
        self._enter("write", keys)
        return [False] * len(keys) if self.full else super().write(keys, spans)

    def touch(self, keys):
        self._enter("touch", keys)
        return super().contains(keys)

    def delete(self, keys):
        self._enter("delete", keys)
        super().delete(keys)

    def clear(self, prefix):
        self._enter("clear", [prefix])
        super().delete([key for key in list(self.objects) if key.startswith(prefix)])

    def _enter(self, method, keys):
        self.calls.append((method, list(keys)))
        with self._changed:
            if self._held & {None, method}:
                self.blocked.release()
                assert self._changed.wait_for(lambda: not self._held & {None, method}, 60), "never resumed"
        for kind in (method, None):
            if self._failures[kind]:
                self._failures[kind] -= 1
                raise OSError(f"injected failure of {method}")
        if self.down:
            raise ConnectionError("injected outage")
