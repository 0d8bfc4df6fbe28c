"""From a JSON schema to EBNF rules whose every text is valid against it. What cannot be enforced is refused.

xgrammar has a converter, but its grammars accept invalid values: it passes over `allOf`, the siblings of
`$ref` and `enum`, lengths beside a pattern and more. Here it only spells ranges of numbers.
"""

import itertools
import json
import math
import re
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import xgrammar

from hicache import InputError
from hicache.engine.decoding.grammar.cases import TYPES, Case, Part, Schema
from hicache.engine.decoding.grammar.regex import MAX_REPEAT, Regex, literal, repeat

MAX_RULES = 20_000
MAX_MULTIPLES = 1000

_LARGEST = {"integer": 2**63 - 1, "number": 10**15}
_PLAIN = r"[^\u0000-\u001f\u0022\u005c\ud800-\udfff]"
_COMMON = rf"""
json_tail ::= "\"" | {_PLAIN} json_tail | "\\" json_escape json_tail
json_escape ::= ["\\/bfnrt] | "u" ([0-9a-cA-Ce-fE-F] [0-9a-fA-F] | [dD] [0-7]) [0-9a-fA-F] [0-9a-fA-F]
json_integer ::= "-"? ("0" | [1-9] [0-9]{{0,17}})
json_number ::= json_integer ("." [0-9]{{1,17}})? ([eE] [+\-]? [0-9] [0-9]?)?
"""
_DATE = r"[1-9]\d{3}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"({_DATE}|([1-9]\d(0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00)-02-29)"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,6})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_CLOCK = r"T(\d{1,4}H(\d\d?M(\d\d?S)?)?|\d{1,4}M(\d\d?S)?|\d{1,6}S)"
_HOST = r"([a-z0-9]{1,20}(-[a-z0-9]{1,20})?\.){1,3}[a-z]{2,12}"
_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": rf"P(\d{{1,4}}D({_CLOCK})?|{_CLOCK}|\d{{1,3}}[WMY])",
    "email": rf"[\w+-]{{1,20}}(\.[\w+-]{{1,20}}){{0,2}}@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"({_BYTE}\.){{3}}{_BYTE}",
    "ipv6": r"([0-9a-f]{1,4}:){7}[0-9a-f]{1,4}|(([0-9a-f]{1,4}:){1,4}|:)(:[0-9a-f]{1,4}){1,3}",
    "uri": rf"https?://{_HOST}(/[\w./~?=&+-]{{0,100}})?",
    "uuid": r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
}


class _Empty(InputError):
    """No value satisfies a subschema. That is an error only where one is needed."""

    def __init__(self, part: Part, reason: str) -> None:
        super().__init__(f"{part.path} allows no value, as {reason}; loosen it")


class Rules:
    """The rules of any number of schemas."""

    def __init__(self) -> None:
        self._lines = [_COMMON]
        self._numbers = itertools.count()
        self._shared: dict[str, str] = {}

    def add(self, schema: Any, name: str, *, only_objects: bool = False) -> str:
        """The rule for a schema that errors call `name`."""
        self._schema = Schema(schema, name)
        self._known: dict[tuple[Part, ...], str] = {}
        self._open: dict[str, int] = {}
        self._reentered: set[str] = set()
        self._ways_out = 0
        return self._value([self._schema.root, *([Part(name, {"type": "object"})] if only_objects else [])])

    def text(self, root: str) -> str:
        return "\n".join([f"root ::= {root}", *self._lines])

    def rule(self, body: str) -> str:
        if body not in self._shared:
            self._shared[body] = self._name()
            self._lines.append(f"{self._shared[body]} ::= {body}")
        return self._shared[body]

    def _name(self) -> str:
        if (number := next(self._numbers)) > MAX_RULES:
            raise InputError(f"{self._schema.root.path} needs over {MAX_RULES:,} rules; make it smaller")
        return f"rule_{number}"

    def _value(self, parts: Sequence[Part]) -> str:
        key = tuple(dict.fromkeys(parts))
        if name := self._known.get(key):
            if self._open.get(name) == self._ways_out:
                raise _Empty(parts[0], "it always contains itself")
            self._reentered.add(name)
            return name
        name = self._known[key] = self._name()
        self._open[name] = self._ways_out
        try:
            cases = list(itertools.islice(self._schema.cases(parts), MAX_RULES + 1))
            if len(cases) > MAX_RULES:
                raise InputError(f"{parts[0].path} has over {MAX_RULES:,} alternatives; give fewer")
            body = self._either(self._case, cases)
        except _Empty as error:
            del self._known[key]
            # Rules that were written meanwhile depend on this one, so it cannot be left out.
            raise InputError(str(error)) if name in self._reentered else error from None
        finally:
            del self._open[name]
        if name in self._reentered:
            self._lines.append(f"{name} ::= {body}")
        else:
            # Every rule has masks of its own, so subschemas that are alike must share one.
            self._known[key] = body if body.isidentifier() else self.rule(body)
        return self._known[key]

    def _either(self, write: Callable[[Any], str], ways: Sequence[Any]) -> str:
        written, errors = [], []
        self._ways_out += len(ways) > 1
        for way in ways:
            try:
                written.append(write(way))
            except _Empty as error:
                errors.append(error)
        self._ways_out -= len(ways) > 1
        if not written:
            raise errors[0]
        return " | ".join(dict.fromkeys(written))

    def _optional(self, parts: Sequence[Part]) -> str | None:
        self._ways_out += 1
        try:
            return self._value(parts)
        except _Empty:
            return None
        finally:
            self._ways_out -= 1

    def _case(self, case: Case) -> str:
        if (values := self._schema.constants(case)) is not None:
            if not values:
                raise _Empty(case.parts[0], "none that it lists satisfies its other keywords")
            return " | ".join(map(_constant, values))
        if not (types := case.written_types()):
            raise _Empty(case.parts[-1], "it is false, or its type is ruled out")
        for rival in case.rivals:
            if not self._schema.excludes(case, [rival]):
                raise InputError(
                    f"{rival.path} may overlap another branch; add a required const, or use anyOf"
                )
        writers: dict[str, Callable[[Case], str]] = {
            "null": lambda _: '"null"',
            "boolean": lambda _: '"true" | "false"',
            "integer": lambda case: self._number(case, "integer"),
            "number": lambda case: self._number(case, "number"),
            "string": self._string,
            "array": self._array,
            "object": self._object,
        }
        return self._either(lambda name: writers[name](case), [name for name in TYPES if name in types])

    def _number(self, case: Case, kind: str) -> str:
        steps = [part for part in case.given("multipleOf") if kind == "number" or part.schema != 1]
        lows = [(v, False) for v in case.values("minimum")] + [
            (v, True) for v in case.values("exclusiveMinimum")
        ]
        highs = [(v, True) for v in case.values("maximum")] + [
            (v, False) for v in case.values("exclusiveMaximum")
        ]
        if not (lows or highs or steps):
            return f"json_{kind}"
        # Count in the smallest step that is written: the multiple, one, or a millionth.
        step = Fraction(str(steps[0].schema)) if steps else Fraction(1, 1 if kind == "integer" else 10**6)
        step = Fraction(step.numerator) if kind == "integer" else step
        (low, above), (high, up_to) = (
            max([*lows, (-_LARGEST[kind], False)]),
            min([*highs, (_LARGEST[kind], True)]),
        )
        low, high = Fraction(str(low)) / step, Fraction(str(high)) / step
        first = math.floor(low) + 1 if above else math.ceil(low)
        last = math.floor(high) if up_to else math.ceil(high) - 1
        if first > last:
            raise _Empty(case.parts[-1], f"no {kind} that can be written is within its bounds")
        if len(steps) > 1 or (steps and last - first >= MAX_MULTIPLES):
            raise InputError(
                f"{steps[-1].path} is supported once, with at most {MAX_MULTIPLES:,} multiples; "
                "give a minimum and a maximum"
            )
        if steps:
            return " | ".join(_constant(_plain(count * step)) for count in range(first, last + 1))
        bounds = json.dumps({"type": kind, "minimum": _plain(first * step), "maximum": _plain(last * step)})
        if bounds not in self._shared:
            self._shared[bounds] = name = self._name()
            self._lines.append(re.sub(r"\broot", name, _own_rules(bounds)))
        return self._shared[bounds]

    def _string(self, case: Case) -> str:
        least, most = _limits(case, "Length")
        shapes = [(part, _searched(part.schema)) for part in case.given("pattern")]
        shapes += [(part, _FORMATS[part.schema]) for part in case.given("format") if part.schema in _FORMATS]
        if len({pattern for _, pattern in shapes}) > 1:
            raise InputError(f"{shapes[-1][0].path} is not supported beside another pattern; give only one")
        if shapes:
            part, pattern = shapes[0]
            regex = Regex(pattern, part.path, quoted=True)
            if not regex.fit(least, most):
                raise InputError(
                    f"{part.path} is not supported beside these length limits; put both in a pattern"
                )
            return self.rule(rf'"\"" {regex.ebnf()} "\""')
        # Counting escapes too would make matching a thousand times slower.
        end = "json_tail" if most is None else r'"\""'
        return self.rule(rf'"\"" {repeat(_PLAIN, least, least if most is None else most)} {end}')

    def _array(self, case: Case) -> str:
        least, most = _limits(case, "Items")
        for part in case.given("uniqueItems"):
            if part.schema and (most is None or most > 1):
                raise InputError(f"{part.path} is not supported; leave it out")
        leading, items = case.leading_items(), list[str]()
        for i in range(leading + 1 if most is None else min(leading + 1, most)):
            if not (item := self._value(case.item(i)) if i < least else self._optional(case.item(i))):
                break
            items.append(item)
        rest = ""
        if len(items) > leading:
            more = None if most is None else most - len(items)
            rest = repeat(self.rule(f'", " {items[-1]}'), max(0, least - len(items)), more)
        for i, item in reversed(list(enumerate(items))):
            rest = self.rule(f"{literal(', ' if i else '')} {item} {rest}") + ("?" if i >= least else "")
        return f'"[" {rest} "]"'

    def _object(self, case: Case) -> str:
        least, most = _limits(case, "Properties")
        if (names := case.names()) is None:
            return self._map(case, least, most)
        required, members = set(case.required()), []
        for name in names:
            parts = case.member(name)
            parts += [
                Part(keys.path, False)
                for keys in case.given("propertyNames")
                if not self._schema.accepts(keys.schema, name)
            ]
            if value := self._value(parts) if name in required else self._optional(parts):
                members.append((f'{_constant(name)} ": " {value}', name in required))
        _check_counts(case, max(len(required), min(1, len(members))), len(members))
        # Any member up to the first required one may come first, and then has no comma before it.
        rest, firsts = "", [] if least else ['""']
        for member, needed in reversed(members):
            firsts = [f"{member} {rest}", *([] if needed else firsts)]
            rest = self.rule(f'(", " {member}){"" if needed else "?"} {rest}')
        return f'"{{" ({" | ".join(firsts)}) "}}"'

    def _map(self, case: Case, least: int, most: int | None) -> str:
        # Keys may repeat, so only one is sure to count.
        _check_counts(case, 1, 0)
        write = self._value if least else self._optional
        key = write([*case.given("propertyNames"), Part("a key", {"type": "string"})])
        value = write(case.given("additionalProperties"))
        if not (key and value) or most == 0:
            return '"{}"'
        member = self.rule(f'{key} ": " {value}')
        rest = repeat(self.rule(f'", " {member}'), 0, most and most - 1)
        return f'"{{" ({member} {rest}){"" if least else "?"} "}}"'


def _limits(case: Case, of: str) -> tuple[int, int | None]:
    least, most = max(case.values(f"min{of}"), default=0), min(case.values(f"max{of}"), default=None)
    for part in case.given(f"min{of}"):
        if most is not None and part.schema > most:
            raise _Empty(part, f"it is over max{of}")
        if part.schema > MAX_REPEAT:
            raise InputError(f"{part.path} is {part.schema}; give at most {MAX_REPEAT:,}")
    return int(least), None if most is None else int(most)


def _check_counts(case: Case, sure: int, possible: int) -> None:
    for part in case.given("minProperties"):
        if part.schema > sure:
            raise InputError(f"{part.path} is supported up to {sure} here; name the required properties")
    for part in case.given("maxProperties"):
        if part.schema < possible:
            raise InputError(f"{part.path} is not supported below the {possible} properties; leave it out")


def _searched(pattern: str) -> str:
    """A pattern that is anchored at just one end, such as ^https://, leaves the other open."""
    if "|" in pattern:
        return pattern
    if pattern.startswith("^") and "$" not in pattern and r"\Z" not in pattern:
        return pattern if pattern.endswith((".*", ".+")) else f"{pattern}.*"
    if pattern.endswith("$") and "^" not in pattern.replace("[^", "") and r"\A" not in pattern:
        return pattern if pattern.startswith((".*", ".+")) else f".*{pattern}"
    return pattern


def _constant(value: Any) -> str:
    return literal(json.dumps(value, ensure_ascii=False))


def _plain(number: Fraction) -> int | float:
    return int(number) if number.denominator == 1 else float(number)


def _own_rules(schema: str) -> str:
    lines = str(xgrammar.Grammar.from_json_schema(schema)).splitlines()
    return "\n".join(line for line in lines if line.startswith("root"))
