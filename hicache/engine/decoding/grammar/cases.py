"""What a JSON schema means, as a union of cases. A case is plain subschemas that a value must all satisfy.

`$ref` and `allOf` add subschemas to a case, and `anyOf` and `oneOf` split it. Every subschema keeps its path,
which errors name.
"""

import reprlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

import jsonschema
import referencing

from hicache import InputError

TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")

# Whatever else is not handled is an annotation, which validators pass over too.
_UNSUPPORTED = {
    *("not", "if", "contains", "dependencies", "dependentRequired", "dependentSchemas", "patternProperties"),
    *("unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"),
}
_HINTS = {
    "object": ("properties", "required", "additionalProperties", "propertyNames"),
    "array": ("items", "prefixItems", "minItems", "maxItems"),
    "string": ("pattern", "format", "minLength", "maxLength"),
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}


@dataclass(frozen=True)
class Part:
    path: str
    schema: Any = field(compare=False)
    identity: int = 0

    def get(self, keyword: str) -> Any:
        return self.schema.get(keyword) if isinstance(self.schema, dict) else None

    def child(self, *keys: str | int) -> "Part":
        path, schema = self.path, self.schema
        for key in keys:
            path += f"[{key}]" if isinstance(key, int) else f".{key[:64]}"
            schema = schema[key]
        # Keys with dots can give two subschemas one path.
        return Part(path, schema, id(schema))


@dataclass(frozen=True)
class Case:
    parts: tuple[Part, ...] = ()
    rivals: tuple[Part, ...] = ()
    """The other branches of each `oneOf`, which a value must not satisfy."""

    def given(self, keyword: str) -> list[Part]:
        return [part.child(keyword) for part in self.parts if part.get(keyword) is not None]

    def values(self, keyword: str) -> list[Any]:
        return [part.schema for part in self.given(keyword)]

    def types(self) -> set[str]:
        types = set() if any(part.schema is False for part in self.parts) else set(TYPES)
        for given in self.values("type"):
            names = {given} if isinstance(given, str) else set(given)
            types &= names | ({"integer"} if "number" in names else set())
        return types

    def written_types(self) -> set[str]:
        """A schema with `properties` and no `type` would accept 5, but asks for an object."""
        hinted = {name for name, keywords in _HINTS.items() if any(map(self.given, keywords))}
        types = self.types() if self.given("type") else self.types() & (hinted or set(TYPES))
        return types - {"integer"} if "number" in types else types

    def required(self) -> list[str]:
        return [name for names in self.values("required") for name in names]

    def names(self) -> list[str] | None:
        """The keys that an object is given, or None if it may have any."""
        names = [*(name for names in self.values("properties") for name in names), *self.required()]
        closed = self.given("properties") or False in self.values("additionalProperties")
        return list(dict.fromkeys(names)) if names or closed else None

    def member(self, name: str) -> list[Part]:
        return [
            part.child("properties", name) if declared else part.child("additionalProperties")
            for part in self.parts
            if (declared := name in (part.get("properties") or ()))
            or part.get("additionalProperties") is not None
        ]

    def item(self, index: int) -> list[Part]:
        found = []
        for part in self.parts:
            first, rest = _item_keywords(part)
            if index < len(part.get(first) or ()):
                found.append(part.child(first, index))
            elif part.get(rest) is not None:
                found.append(part.child(rest))
        return found

    def leading_items(self) -> int:
        return max((len(part.get(_item_keywords(part)[0]) or ()) for part in self.parts), default=0)


class Schema:
    def __init__(self, schema: Any, name: str) -> None:
        self.root = Part(name, schema, id(schema))
        kind: Any = jsonschema.Draft202012Validator
        if isinstance(self.root.get("$schema"), str):
            kind = jsonschema.validators.validator_for(schema, kind)
        try:
            kind.check_schema(schema)
        except jsonschema.SchemaError as error:
            path, value = self.root.child(*error.absolute_path).path, reprlib.repr(error.instance)
            reason = error.cause or error.message.removeprefix(f"{error.instance!r} ")
            raise InputError(f"{path} is {value}, which JSON Schema forbids ({str(reason)[:200]})") from None
        # With a registry of its own, a validator fetches nothing.
        self._validator = kind(schema, registry=referencing.Registry())

    def cases(self, parts: Sequence[Part], case: Case | None = None) -> Iterator[Case]:
        case, pending = case or Case(), list(parts)
        while pending:
            part = pending.pop(0)
            if part in case.parts:
                continue
            self._check(part)
            case = Case((*case.parts, part), case.rivals)
            pending += _branches(part, "allOf")
            if part.get("$ref") is not None:
                pending.append(self._target(part))
            some, one = _branches(part, "anyOf"), _branches(part, "oneOf")
            if some or one:
                for first in some or [part]:
                    for second in one or [part]:
                        rivals = (*case.rivals, *(other for other in one if other != second))
                        yield from self.cases([first, second, *pending], Case(case.parts, rivals))
                return
        yield case

    def constants(self, case: Case) -> list[Any] | None:
        """All of a case's values, if it lists them."""
        lists = [
            [p.schema["const"]] for p in case.parts if p.schema is not True and "const" in (p.schema or ())
        ]
        if not (lists := lists + case.values("enum")):
            return None
        # Checking a value against the list that it came from would take quadratic time.
        checks = [
            {key: value for key, value in p.schema.items() if value is not lists[0]}
            if p.get("enum")
            else p.schema
            for p in case.parts
        ]
        return [
            value
            for value in lists[0]
            if self.accepts({"allOf": checks}, value)
            and not any(self.accepts(rival.schema, value) for rival in case.rivals)
        ]

    def accepts(self, schema: Any, value: Any) -> bool:
        return bool(self._validator.evolve(schema=schema).is_valid(value))

    def excludes(self, case: Case, others: Sequence[Part], depth: int = 4) -> bool:
        """Whether it is sure that no value written for `case` satisfies `others`."""
        if (values := self.constants(case)) is not None:
            return not any(all(self.accepts(other.schema, value) for other in others) for value in values)
        written = case.written_types() | (
            {"integer"} & case.types() if "number" in case.written_types() else set()
        )
        return all(
            not (shared := written & other.types())
            or (shared == {"object"} and depth > 0 and self._keys_differ(case, other, depth - 1))
            for other in self.cases(others)
        )

    def _keys_differ(self, case: Case, other: Case, depth: int) -> bool:
        if (names := case.names()) is not None and set(other.required()) - set(names):
            return True
        return any(
            all(self.excludes(member, other.member(name), depth) for member in self.cases(case.member(name)))
            for name in {*case.required(), *other.required()}
        )

    def _check(self, part: Part) -> None:
        for keyword, value in part.schema.items() if isinstance(part.schema, dict) else ():
            if (
                keyword in _UNSUPPORTED
                or (keyword == "$id" and part != self.root)
                or (keyword.startswith("exclusiveM") and isinstance(value, bool))
            ):
                raise InputError(f"{part.path}.{keyword} is not supported; leave it out")

    def _target(self, part: Part) -> Part:
        reference, target = part.get("$ref"), self.root
        start, *keys = unquote(reference).split("/")
        try:
            for key in (key.replace("~1", "/").replace("~0", "~") for key in keys):
                target = target.child(int(key) if isinstance(target.schema, list) else key)
            # A reference can point at what was not checked as a schema.
            if start == "#" and (not keys or keys[0] == "$defs" or self._is_schema(target.schema)):
                return target
        except (LookupError, TypeError, ValueError):
            pass
        raise InputError(
            f"{part.path}.$ref is {reprlib.repr(reference)}; it must point into this schema, as #/$defs/Name"
        )

    def _is_schema(self, value: Any) -> bool:
        return bool(type(self._validator)(self._validator.META_SCHEMA).is_valid(value))


def _branches(part: Part, keyword: str) -> list[Part]:
    return [part.child(keyword, i) for i in range(len(part.get(keyword) or ()))]


def _item_keywords(part: Part) -> tuple[str, str]:
    """Those for an array's leading items and for the rest, which were renamed in the draft of 2020."""
    return ("items", "additionalItems") if isinstance(part.get("items"), list) else ("prefixItems", "items")
