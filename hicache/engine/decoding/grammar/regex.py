"""From a regular expression, in Python's syntax, to a terminal.

llguidance reads Rust's syntax, in which some of the same signs mean other things, so it is given the
expression respelled with nothing but classes, groups and counts.
"""

import json
import re
import reprlib
import unicodedata
import warnings
from collections.abc import Iterable
from re import _parser  # type: ignore[attr-defined]
from typing import Any, TypeAlias

from hicache import InputError

MAX_REPEAT = 1 << 16

Ranges: TypeAlias = list[tuple[int, int]]

_LAST = 0x10FFFF
_SURROGATES = (0xD800, 0xDFFF)
_NEED_ESCAPES = [*range(0x20), 0x22, 0x5C]
_CATEGORIES = {
    "DIGIT": [(0x30, 0x39)],
    "WORD": [(0x30, 0x39), (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A)],
    "SPACE": [(code, code) for code in range(0x3001) if chr(code).isspace()],
}
# Dialects differ on these, so a class has them only if it does in both readings.
_DISPUTED = {
    "DIGIT": [(code, code + 9) for code in range(0x80, 0x20000) if unicodedata.decimal(chr(code), 1) == 0],
    "WORD": [(0x80, _LAST)],
    "SPACE": [(0xFEFF, 0xFEFF)],
}
_UNSUPPORTED = {
    "ASSERT": "a lookaround",
    "ASSERT_NOT": "a lookaround",
    "AT": "a word boundary, or an anchor that is not at its end",
    "GROUPREF": "a backreference",
    "POSSESSIVE_REPEAT": "a possessive repeat",
    "SUBPATTERN": "a flag",
}


class Regex:
    """`name` is what errors call it. With `escaped`, the matches are spelled as inside a JSON string."""

    def __init__(self, pattern: str, name: str, *, escaped: bool = False) -> None:
        self._subject, self._escaped = f"{name} is {reprlib.repr(pattern)}", escaped
        try:
            with warnings.catch_warnings(action="ignore"):
                self._tree = _parser.parse(pattern)
        except (re.error, OverflowError) as error:
            raise InputError(f"{self._subject}, which is no regular expression: {error}") from None
        if self._tree.state.flags & ~(re.UNICODE | re.VERBOSE | re.ASCII):
            raise self._unsupported("a flag")

    def whole(self) -> str:
        """The texts that it matches from end to end."""
        return f"/({self._sequence(self._tree, '', '')})/"

    def anywhere(self) -> str:
        """The texts in which a search finds it."""
        anything = self._class([(0, _LAST)]) + "*"
        return f"/({self._sequence(self._tree, anything, anything)})/"

    def _sequence(self, items: Any, before: str | None, after: str | None) -> str:
        """`before` and `after` may stand on each side that has no anchor. Away from an end, it is None."""
        items = list(items)
        while before is not None and items and str(items[0][1]).startswith("AT_BEGINNING"):
            before, items = "", items[1:]
        while after is not None and items and str(items[-1][1]).startswith("AT_END"):
            after, items = "", items[:-1]
        spelled = [
            self._item(str(kind), value, before if i == 0 else None, after if i == len(items) - 1 else None)
            for i, (kind, value) in enumerate(items)
        ]
        return "".join(spelled) or before or after or ""

    def _item(self, kind: str, value: Any, before: str | None, after: str | None) -> str:
        match kind:
            case "BRANCH":
                return "(" + "|".join(self._sequence(way, before, after) for way in value[1]) + ")"
            case "SUBPATTERN" if not any(value[1:3]):
                return self._sequence(value[3], before, after)
            case "LITERAL":
                spelled = self._class([(value, value)])
            case "NOT_LITERAL":
                spelled = self._class(_complement([(value, value)]))
            case "ANY":
                spelled = self._class(_complement([(0x0A, 0x0A)]))
            case "IN":
                spelled = self._class(_complement(_others(value, wide=False) + _others(value, wide=True)))
            case "MAX_REPEAT" | "MIN_REPEAT":
                least, most, body = value
                if least > MAX_REPEAT:
                    raise self._unsupported(f"a count over {MAX_REPEAT:,}")
                spelled = f"({self._sequence(body, None, None)}){{{least},{'' if most > 2**31 else most}}}"
            case _:
                raise self._unsupported(_UNSUPPORTED.get(kind, "a special group"))
        return f"{before or ''}{spelled}{after or ''}"

    def _class(self, ranges: Ranges) -> str:
        escaped = [
            c for c in _NEED_ESCAPES if self._escaped and any(low <= c <= high for low, high in ranges)
        ]
        ways = [re.escape(json.dumps(chr(code))[1:-1]) for code in escaped]
        if plain := _complement([*_complement(ranges), _SURROGATES, *((code, code) for code in escaped)]):
            ways.append("[" + "".join(rf"\x{{{low:x}}}-\x{{{high:x}}}" for low, high in plain) + "]")
        if not ways:
            raise self._unsupported("a class with no character")
        return f"({'|'.join(ways)})"

    def _unsupported(self, what: str) -> InputError:
        return InputError(f"{self._subject}, but {what} is not supported; write it without")


def _others(items: Any, *, wide: bool) -> Ranges:
    """The characters that are not in a class. With `wide`, a category has its disputed characters."""
    ranges: Ranges = []
    for kind, value in items:
        if str(kind) == "CATEGORY":
            name = str(value).rpartition("_")[2]
            category = _CATEGORIES[name] + (_DISPUTED[name] if wide else [])
            ranges += _complement(category) if "NOT" in str(value) else category
        elif str(kind) != "NEGATE":
            ranges.append(value if str(kind) == "RANGE" else (value, value))
    return ranges if str(items[0][0]) == "NEGATE" else _complement(ranges)


def _complement(ranges: Iterable[tuple[int, int]]) -> Ranges:
    gaps, start = [], 0
    for low, high in [*sorted(ranges), (_LAST + 1, _LAST + 1)]:
        if low > start:
            gaps.append((start, low - 1))
        start = max(start, high + 1)
    return gaps
