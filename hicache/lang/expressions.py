"""What a program can add to its state, as plain data. Text and expressions are joined with `+`."""

import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from pydantic import BaseModel

from hicache import InputError

_FORMS = {"response_format", "regex", "ebnf", "choice"}
# These would change what a reply is, or where it comes from.
_RESERVED = {"echo", "messages", "n", "prompt", "score_choices", "stream", "stream_options", "tools"}


@dataclass(frozen=True)
class Gen:
    name: str
    fields: dict[str, Any]

    @property
    def is_free(self) -> bool:
        return not _FORMS & self.fields.keys()


@dataclass(frozen=True)
class Select:
    name: str
    choices: list[str]


@dataclass(frozen=True)
class Message:
    role: str
    parts: tuple[str | Gen | Select, ...]


Part: TypeAlias = str | Gen | Select | Message


@dataclass(frozen=True)
class Expression:
    parts: tuple[Part, ...]

    def __add__(self, other: "str | Expression") -> "Expression":
        return Expression(self.parts + parts_of(other))

    def __radd__(self, other: str) -> "Expression":
        return Expression(parts_of(other) + self.parts)

    def __format__(self, _: str) -> str:
        raise InputError("an expression has no text yet, so it cannot be in an f-string; join it with +")


def parts_of(content: str | Expression) -> tuple[Part, ...]:
    if not isinstance(content, str | Expression):
        raise InputError(f"{reprlib.repr(content)} cannot be added; give text, gen, select or a role")
    # A subclass of str, such as the blanks of a trace, counts for its characters.
    return (str.__str__(content),) if isinstance(content, str) else content.parts


def check_fields(fields: Mapping[str, Any]) -> None:
    if reserved := sorted(_RESERVED & fields.keys()):
        raise InputError(f"{reserved[0]} cannot be set in a program; leave it out")


def gen(
    name: str,
    *,
    stop: str | Sequence[str] = (),
    schema: Mapping[str, Any] | type[BaseModel] | None = None,
    **fields: Any,
) -> Expression:
    """Generate text, and keep it under `name`. `fields` are the API's, such as `max_tokens` or `regex`."""
    if not isinstance(name, str):
        raise InputError(f'name is of type {type(name).__name__}; call gen("answer")')
    if not isinstance(stop or (), Iterable):
        raise InputError(f'stop is of type {type(stop).__name__}; call gen("answer", stop=["."])')
    check_fields(fields)
    fields = {field: value for field, value in fields.items() if value is not None}
    if stop:
        fields["stop"] = [stop] if isinstance(stop, str) else list(stop)
    if schema is not None:
        if isinstance(schema, type) and issubclass(schema, BaseModel):
            schema = schema.model_json_schema()
        fields["response_format"] = {
            "type": "json_schema",
            "json_schema": {"name": "reply", "schema": schema},
        }
    return Expression((Gen(name, fields),))


def select(name: str, choices: Sequence[str]) -> Expression:
    """Add the choice whose tokens have the highest mean log-probability, and keep it under `name`."""
    if not isinstance(name, str):
        raise InputError(f'name is of type {type(name).__name__}; call select("answer", ["yes", "no"])')
    if not isinstance(choices, Iterable):
        raise InputError(f'choices is of type {type(choices).__name__}; call select("answer", ["yes", "no"])')
    if isinstance(choices, str) or not choices or not all(isinstance(c, str) and c for c in choices):
        raise InputError(f"choices is {reprlib.repr(choices)}; give a list of texts, none of them empty")
    return Expression((Select(name, list(choices)),))


def system(content: str) -> Expression:
    return _message("system", content)


def user(content: str) -> Expression:
    return _message("user", content)


def assistant(content: str | Expression) -> Expression:
    return _message("assistant", content)


def _message(role: str, content: str | Expression) -> Expression:
    parts = []
    for part in parts_of(content):
        if isinstance(part, Message):
            raise InputError(f"{part.role}() is inside {role}(); add one after the other")
        if role != "assistant" and not isinstance(part, str):
            raise InputError(f"{part.name!r} is generated inside {role}(); put it in assistant()")
        parts.append(part)
    return Expression((Message(role, tuple(parts)),))
