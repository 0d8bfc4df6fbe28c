"""Arguments that a model does not write as JSON, as JSON. Numbers keep their spelling."""

import json
import re
from typing import Any

from pydantic_core import from_json

# Templates print these as Python does, and so models have learned to.
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_KINDS: dict[type, set[str]] = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}
_MOST_SCHEMAS = 256


def from_pairs(pair: str, text: str, schema: dict[str, Any]) -> str:
    """`pair` is the pattern of a key and its value. Strings have no quotes, so the schema decides."""
    objects, members = _alternatives([schema], schema), []
    for key, value in re.findall(pair, text, re.DOTALL):
        given = [
            _part(_part(way, "properties"), key) or _part(way, "additionalProperties") for way in objects
        ]
        members.append(f"{_quoted(key)}: {_typed(value, _alternatives(given, schema))}")
    return "{" + ", ".join(members) + "}"


def from_flagged_pairs(pair: str, text: str, _schema: dict[str, Any]) -> str:
    """`pair` is the pattern of a key, whether its value is a string, and the value."""
    members = [
        f"{_quoted(key)}: {_quoted(value) if is_string == 'true' else value}"
        for key, is_string, value in re.findall(pair, text, re.DOTALL)
    ]
    return "{" + ", ".join(members) + "}"


def from_bare_keys(quote: str, text: str, _schema: dict[str, Any]) -> str:
    """Like JSON, but keys have no quotes, and strings stand between two of `quote`, with no escapes."""
    parts = text.split(quote)
    parts[1::2] = map(_quoted, parts[1::2])
    parts[::2] = [
        re.sub(r"(?<=[{,])([^{}\[\],:]+):|([,:])|\bNone\b", _punctuated, part) for part in parts[::2]
    ]
    return "".join(parts)


def _punctuated(found: re.Match[str]) -> str:
    key, mark = found.groups()
    return f"{_quoted(key)}: " if key else f"{mark} " if mark else "null"


def _typed(text: str, schemas: list[dict[str, Any]]) -> str:
    if any(isinstance(listed := schema.get("enum"), list) and text in listed for schema in schemas):
        return _quoted(text)
    written = _CONSTANTS.get(text, text)
    try:
        value = from_json(written, allow_inf_nan=False)
    except ValueError:
        return _quoted(text)
    kinds = set[str]().union(*map(_kinds, schemas))
    is_text = isinstance(value, str) or ("string" in kinds and not kinds & _KINDS[type(value)])
    return _quoted(text) if is_text else written


def _kinds(schema: dict[str, Any]) -> set[str]:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if isinstance(values, list):
        return set[str]().union(*(_KINDS.get(type(value), {"string"}) for value in values))
    kinds = schema.get("type")
    return {kind for kind in (kinds if isinstance(kinds, list) else [kinds]) if isinstance(kind, str)}


def _alternatives(schemas: list[dict[str, Any]], root: dict[str, Any]) -> list[dict[str, Any]]:
    """These schemas, and those that they refer to or are made of."""
    found = list(schemas)
    for schema in found:
        if len(found) > _MOST_SCHEMAS:
            break
        for ways in (schema.get(word) for word in ("anyOf", "oneOf", "allOf")):
            found += [way for way in ways if isinstance(way, dict)] if isinstance(ways, list) else []
        if isinstance(path := schema.get("$ref"), str):
            target = root
            for key in path.split("/")[1:]:
                target = _part(target, key)
            found.append(target)
    return found


def _part(schema: dict[str, Any], key: str) -> dict[str, Any]:
    part = schema.get(key)
    return part if isinstance(part, dict) else {}


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
