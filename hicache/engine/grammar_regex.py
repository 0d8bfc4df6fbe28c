"""From a regular expression, in Python's syntax, to an EBNF expression for whole matches of it.

xgrammar has a converter, but it passes over anchors and escapes that it does not know.
"""

import json
import re
import reprlib
import warnings
from collections.abc import Iterable
from re import _parser  # type: ignore[attr-defined]
from typing import Any, NoReturn, TypeAlias

from hicache import InputError

MAX_REPEAT = 1 << 16

Ranges: TypeAlias = list[tuple[int, int]]

_LAST = 0x10FFFF
_SURROGATES = (0xD800, 0xDFFF)
_NEED_ESCAPES = [(0, 0x1F), (0x22, 0x22), (0x5C, 0x5C)]
_CATEGORIES = {
    "DIGIT": [(0x30, 0x39)],
    "WORD": [(0x30, 0x39), (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A)],
    "SPACE": [(code, code) for code in range(0x3001) if chr(code).isspace()],
}
_UNSUPPORTED = {
    "ASSERT": "a lookaround",
    "ASSERT_NOT": "a lookaround",
    "AT": "a word boundary, or an anchor that is not at its end",
    "GROUPREF": "a backreference",
    "POSSESSIVE_REPEAT": "a possessive repeat",
    "SUBPATTERN": "a flag",
}


def literal(text: str) -> str:
    return '"' + "".join(c if c.isascii() and c.isalnum() else _escape(ord(c)) for c in text) + '"'


def repeat(expression: str, least: int, most: int | None) -> str:
    if most is None:
        return f"{expression}{{{least},}}" if least else f"{expression}*"
    return f"{expression}{{{least},{min(most, MAX_REPEAT)}}}" if most else '""'


class Regex:
    """`name` is what errors call it. With `quoted`, the matches are spelled as inside a JSON string."""

    def __init__(self, pattern: str, name: str, *, quoted: bool = False) -> None:
        self._subject, self._quoted = f"{name} is {reprlib.repr(pattern)}", quoted
        try:
            with warnings.catch_warnings(action="ignore"):
                self._tree = _parser.parse(pattern)
        except (re.error, OverflowError) as error:
            raise InputError(f"{self._subject}, which is no regular expression: {error}") from None
        if self._tree.state.flags & ~(re.UNICODE | re.VERBOSE | re.ASCII):
            self._refuse("a flag")

    def fit(self, least: int, most: int | None) -> bool:
        """Narrow it to matches of such lengths, and say whether that could be done."""
        low, high = self._tree.getwidth()
        most = max(high, least) if most is None else most
        if least <= low and high <= most:
            return True
        widths = [self._tree[i : i + 1].getwidth() for i in range(len(self._tree))]
        varying = [i for i, (shortest, longest) in enumerate(widths) if shortest != longest]
        if len(varying) != 1 or not str((item := self._tree[varying[0]])[0]).endswith("_REPEAT"):
            return False
        fewest, greatest, body = item[1]
        rest = low - fewest
        fewest, greatest = max(fewest, least - rest), min(greatest, most - rest)
        self._tree[varying[0]] = item[0], (fewest, greatest, body)
        return bool(body.getwidth() == (1, 1) and fewest <= greatest)

    def ebnf(self) -> str:
        return self._sequence(self._tree, first=True, last=True)

    def _sequence(self, items: Any, *, first: bool, last: bool) -> str:
        parts = [
            self._item(str(kind), value, first=first and i == 0, last=last and i == len(items) - 1)
            for i, (kind, value) in enumerate(items)
        ]
        return parts[0] if len(parts) == 1 else "(" + (" ".join(parts) or '""') + ")"

    def _item(self, kind: str, value: Any, *, first: bool, last: bool) -> str:
        match kind:
            case "LITERAL":
                return self._class([(value, value)])
            case "NOT_LITERAL":
                return self._class(_complement([(value, value)]))
            case "ANY":
                return self._class(_complement([(0x0A, 0x0A)]))
            case "IN":
                return self._class(_members(value))
            case "BRANCH":
                return "(" + " | ".join(self._sequence(way, first=first, last=last) for way in value[1]) + ")"
            case "SUBPATTERN" if not any(value[1:3]):
                return self._sequence(value[3], first=first, last=last)
            case "MAX_REPEAT" | "MIN_REPEAT":
                least, most, body = value
                if least > MAX_REPEAT:
                    self._refuse(f"a count over {MAX_REPEAT:,}")
                inner = self._sequence(body, first=False, last=False)
                return f"({repeat(inner, least, None if most > 2**31 else most)})"
            case "AT" if (first and "BEGINNING" in str(value)) or (last and "END" in str(value)):
                return '""'
        self._refuse(_UNSUPPORTED.get(kind, "a special group"))

    def _class(self, ranges: Ranges) -> str:
        # With escapes among its alternatives, a repeated class is a thousand times slower to match.
        excluded = [*_complement(ranges), _SURROGATES, *(_NEED_ESCAPES if self._quoted else ())]
        if plain := _complement(excluded):
            # xgrammar is fast on a wide class only if it is written as a negation.
            mark, shown = ("^", _complement(plain)) if plain[-1][1] == _LAST else ("", plain)
            return f"[{mark}{''.join(f'{_escape(low)}-{_escape(high)}' for low, high in shown)}]"
        escaped = [chr(code) for low, high in ranges for code in range(low, high + 1) if code < 0x80]
        if not escaped:
            self._refuse("a class with no character")
        return "(" + " | ".join(literal(json.dumps(c)[1:-1]) for c in escaped) + ")"

    def _refuse(self, what: str) -> NoReturn:
        raise InputError(f"{self._subject}, but {what} is not supported; write it without")


def _members(items: Any) -> Ranges:
    ranges: Ranges = []
    for kind, value in items:
        if str(kind) == "CATEGORY":
            category = _CATEGORIES[str(value).rpartition("_")[2]]
            ranges += _complement(category) if "NOT" in str(value) else category
        elif str(kind) != "NEGATE":
            ranges.append(value if str(kind) == "RANGE" else (value, value))
    return _complement(ranges) if str(items[0][0]) == "NEGATE" else ranges


def _complement(ranges: Iterable[tuple[int, int]]) -> Ranges:
    gaps, start = [], 0
    for low, high in [*sorted(ranges), (_LAST + 1, _LAST + 1)]:
        if low > start:
            gaps.append((start, low - 1))
        start = max(start, high + 1)
    return gaps


def _escape(code: int) -> str:
    return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"
