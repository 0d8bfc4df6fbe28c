"""From a regular expression, in Python's syntax, to the body of an EBNF rule for whole matches of it.

xgrammar passes over anchors and escapes that it does not know, so it is given the expression respelled with
nothing but classes, groups and counts.
"""

import json
import re
import reprlib
import unicodedata
import warnings
from collections.abc import Callable, Iterable
from re import _parser  # type: ignore[attr-defined]
from typing import Any, TypeAlias

from hicache import InputError

MAX_REPEAT = 1 << 16

Ranges: TypeAlias = list[tuple[int, int]]

_LAST = 0x10FFFF
_AUTOMATON_REPEAT = 128
_SURROGATES = (0xD800, 0xDFFF)
_SAME_LENGTH = [(0, 0x7FF), (0x800, 0xFFFF), (0x10000, _LAST)]
_NEED_ESCAPES = [(0, 0x1F), (0x22, 0x22), (0x5C, 0x5C)]
_CATEGORIES = {
    "DIGIT": [(0x30, 0x39)],
    "WORD": [(0x30, 0x39), (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A)],
    "SPACE": [(code, code) for code in range(0x3001) if chr(code).isspace()],
}
# Dialects differ on these, so neither a category nor its opposite has them.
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


def literal(text: str) -> str:
    return '"' + "".join(c if c.isascii() and c.isalnum() else _escape(ord(c)) for c in text) + '"'


def repeat(expression: str, least: int, most: int | None) -> str:
    if most is None:
        return f"{expression}{{{least},}}" if least else f"{expression}*"
    return f"{expression}{{{least},{min(most, MAX_REPEAT)}}}" if most else ""


class Regex:
    """`name` is what errors call it. With `quoted`, the matches are spelled as inside a JSON string."""

    def __init__(self, pattern: str, name: str, *, quoted: bool = False) -> None:
        self._subject, self._quoted = f"{name} is {reprlib.repr(pattern)}", quoted
        self._as_rules, self._longest = False, 0
        try:
            with warnings.catch_warnings(action="ignore"):
                self._tree = _parser.parse(pattern)
        except (re.error, OverflowError) as error:
            raise InputError(f"{self._subject}, which is no regular expression: {error}") from None
        if self._tree.state.flags & ~(re.UNICODE | re.VERBOSE | re.ASCII):
            raise self._unsupported("a flag")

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
        """An automaton is far faster to match than rules, unless it has a long count."""
        pattern = self._sequence(self._tree, first=True, last=True)
        if self._longest <= _AUTOMATON_REPEAT:
            return f"Regex({literal(pattern)})"
        self._as_rules = True
        return self._sequence(self._tree, first=True, last=True)

    def _sequence(self, items: Any, *, first: bool, last: bool) -> str:
        spelled = [
            self._item(str(kind), value, first=first and i == 0, last=last and i == len(items) - 1)
            for i, (kind, value) in enumerate(items)
        ]
        return " ".join(filter(None, spelled)) or '""' if self._as_rules else "".join(spelled)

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
                return "(" + "|".join(self._sequence(way, first=first, last=last) for way in value[1]) + ")"
            case "SUBPATTERN" if not any(value[1:3]):
                return self._sequence(value[3], first=first, last=last)
            case "MAX_REPEAT" | "MIN_REPEAT":
                least, most, body = value
                if least > MAX_REPEAT:
                    raise self._unsupported(f"a count over {MAX_REPEAT:,}")
                inner = self._sequence(body, first=False, last=False)
                most = None if most > 2**31 else most
                self._longest = max(self._longest, most or least)
                return repeat(f"({inner})", least, most)
            case "AT" if (first and "BEGINNING" in str(value)) or (last and "END" in str(value)):
                return ""
        raise self._unsupported(_UNSUPPORTED.get(kind, "a special group"))

    def _class(self, ranges: Ranges) -> str:
        excluded = [*_complement(ranges), _SURROGATES, *(_NEED_ESCAPES if self._quoted else ())]
        if not (plain := _complement(excluded)):
            codes = [code for low, high in ranges for code in range(low, min(high, 0x7F) + 1)]
            if not codes:
                raise self._unsupported("a class with no character")
            spell = literal if self._as_rules else re.escape
            return f"({'|'.join(spell(json.dumps(chr(code))[1:-1]) for code in codes)})"
        if self._as_rules:
            # xgrammar has a fast way for a negated class that fills a JSON string.
            return f"[^{_spans(_complement(plain), _escape)}]"
        # Given a class with several lengths of UTF-8, its automata accept overlong forms, which are no text.
        parts = [_complement([*excluded, *_complement([alike])]) for alike in _SAME_LENGTH]
        return f"({'|'.join(f'[{_spans(part, _spell)}]' for part in parts if part)})"

    def _unsupported(self, what: str) -> InputError:
        return InputError(f"{self._subject}, but {what} is not supported; write it without")


def _members(items: Any) -> Ranges:
    ranges: Ranges = []
    negated = str(items[0][0]) == "NEGATE"
    for kind, value in items:
        if str(kind) == "CATEGORY":
            name, opposite = str(value).rpartition("_")[2], "NOT" in str(value)
            category = _CATEGORIES[name] + (_DISPUTED[name] if opposite != negated else [])
            ranges += _complement(category) if opposite else category
        elif str(kind) != "NEGATE":
            ranges.append(value if str(kind) == "RANGE" else (value, value))
    return _complement(ranges) if negated else ranges


def _complement(ranges: Iterable[tuple[int, int]]) -> Ranges:
    gaps, start = [], 0
    for low, high in [*sorted(ranges), (_LAST + 1, _LAST + 1)]:
        if low > start:
            gaps.append((start, low - 1))
        start = max(start, high + 1)
    return gaps


def _spans(ranges: Ranges, spell: Callable[[int], str]) -> str:
    return "".join(f"{spell(low)}-{spell(high)}" for low, high in ranges)


def _escape(code: int) -> str:
    return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"


def _spell(code: int) -> str:
    return f"\\x{code:02x}" if code < 0x80 else chr(code)
