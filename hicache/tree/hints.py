"""The names and lifetimes of sessions and pins. The tree ranks their pages."""

import heapq
import itertools
from collections import OrderedDict
from collections.abc import Mapping

from hicache.errors import InputError
from hicache.tree._native import Tree
from hicache.tree.tokens import Tokens

_IDLE_S = 1800.0
_MOST_SESSIONS = 65536
_LONGEST_NAME = 1024
_MOST_PINS = 1024
_LONGEST_PIN_S = 86400


class Hints:
    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._now_s = 0.0
        self._ids = itertools.count(1)
        self._sessions: OrderedDict[str, tuple[int, float]] = OrderedDict()  # The longest idle first.
        self._pins: list[tuple[float, int]] = []  # A heap, by the time at which they end.

    def expire(self, now_s: float) -> None:
        self._now_s = now_s
        while self._pins and self._pins[0][0] <= now_s:
            self._tree.drop_hint(heapq.heappop(self._pins)[1], False)
        while self._sessions and next(iter(self._sessions.values()))[1] + _IDLE_S <= now_s:
            self._forget_idlest()

    def use_session(self, name: str) -> int:
        _check_name(name)
        hint, _ = self._sessions.pop(name, (0, 0.0))
        if not hint:
            if len(self._sessions) == _MOST_SESSIONS:
                self._forget_idlest()
            self._tree.open_session(hint := next(self._ids))
        self._sessions[name] = hint, self._now_s
        return hint

    def close_session(self, name: str) -> bool:
        _check_name(name)
        if name not in self._sessions:
            return False
        self._tree.drop_hint(self._sessions.pop(name)[0], True)
        return True

    def pin(self, tokens: Tokens, marks: Mapping[int, bytes], ttl_s: float) -> None:
        if not isinstance(ttl_s, int | float) or not 0 < ttl_s <= _LONGEST_PIN_S:
            raise InputError(f"ttl_s is {ttl_s!r}; give seconds above 0, up to {_LONGEST_PIN_S}")
        if len(self._pins) == _MOST_PINS:
            wait_s = self._pins[0][0] - self._now_s
            raise InputError(f"all {_MOST_PINS} pins are in use; the first ends in {wait_s:.0f} s")
        self._tree.pin(hint := next(self._ids), tokens, marks)
        heapq.heappush(self._pins, (self._now_s + ttl_s, hint))

    def stats(self) -> dict[str, int]:
        return {"sessions": len(self._sessions), "pins": len(self._pins)}

    def _forget_idlest(self) -> None:
        _, (hint, _) = self._sessions.popitem(last=False)
        self._tree.drop_hint(hint, False)


def _check_name(name: object) -> None:
    if not isinstance(name, str):
        raise InputError(f"session is {type(name).__name__}; give text")
    if len(name) > _LONGEST_NAME:
        raise InputError(f"session has {len(name)} characters; give at most {_LONGEST_NAME}")
