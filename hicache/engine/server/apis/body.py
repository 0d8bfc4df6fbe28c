"""How any request's body is read.

Types are strict, a null is the same as leaving a field out, and a field that is not listed is refused. The
routes that manage the cache are stricter still: see `Command`.
"""

import functools
import reprlib
from typing import Any, ClassVar, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    ValidationError,
    model_validator,
)
from pydantic_core import from_json

from hicache.engine.server.apis.errors import ApiError

MAX_BODY_BYTES = 8 << 20
MAX_NODES = 1 << 19

# These change no answer.
_IGNORED = {
    "metadata",
    "parsed",
    "parsed_arguments",
    "prompt_cache_key",
    "safety_identifier",
    "service_tier",
    "store",
}
# With these values they ask for nothing, so they are allowed even where they are not supported.
_NEUTRAL: dict[str, list[Any]] = {
    "best_of": [1],
    "logit_bias": [{}],
    "modalities": [["text"]],
    "response_format": [{"type": "text"}],
    "suffix": [""],
    "tools": [[]],
    "tool_calls": [[]],
    "annotations": [[]],
}


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    passes_over_fields: ClassVar[bool] = True
    """Whether an unknown field is allowed where it changes no answer."""

    @model_validator(mode="before")
    @classmethod
    def _drop_what_says_nothing(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        known, fields = _field_names(cls), {}
        for name, value in data.items():
            says_nothing = value is None or name in _IGNORED or value in _NEUTRAL.get(name, ())
            if not (says_nothing and (name in known or cls.passes_over_fields)):
                fields[name] = value
        # Only the first unknown field is reported, and an error for each of very many would take seconds.
        first_unknown = next((name for name in fields if name not in known), None)
        if first_unknown is None:
            return fields
        return {name: fields[name] for name in (*known, first_unknown) if name in fields}

    @property
    def client_name(self) -> str:
        """Who is charged for the request, among the clients of its address."""
        return getattr(self, "user", "") or getattr(self, "cache_salt", "")


class Command(Body):
    """The body of a route that changes the cache.

    It refuses every field that it does not know, whatever the value. To its sender, `"store": false` or a
    salt in `metadata` narrows the command, which must then not run in full.
    """

    passes_over_fields = False


@functools.cache
def _field_names(kind: type[Body]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in kind.model_fields.items())


AnyBody = TypeVar("AnyBody", bound=Body)


def count_nodes(data: bytes, subject: str = "the body has", field: str | None = None) -> int:
    """The strings, lists and objects of a JSON text. Too many are refused, before any of them is built."""
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    nodes = unescaped.count(b'"') // 2
    if nodes <= MAX_NODES:
        between_strings = b"".join(unescaped.split(b'"')[::2])
        nodes += between_strings.count(b"[") + between_strings.count(b"{")
    if nodes > MAX_NODES:
        what = f"{nodes:,} or more keys, strings, lists and objects"
        raise ApiError(413, f"{subject} {what}, which is over the limit of {MAX_NODES:,}; send fewer", field)
    return nodes


def parse(kind: type[AnyBody], data: bytes) -> AnyBody:
    try:
        value = from_json(data.removeprefix(b"\xef\xbb\xbf") or b"{}")
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ApiError(400, f"the body is {reprlib.repr(value)}; it must be a JSON object")
    try:
        return kind.model_validate(value)
    except ValidationError as errors:
        first = errors.errors(include_url=False, include_context=False)[0]
    field = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in first["loc"])[1:128]
    if first["type"] == "missing":
        raise ApiError(400, f"{field} is missing", field)
    if first["type"] == "extra_forbidden":
        raise ApiError(400, f"{field} is not supported; leave it out", field, "unsupported_parameter")
    wanted = first["msg"].removeprefix("Value error, ").replace("Input should", "it must")
    raise ApiError(400, f"{field} is {reprlib.repr(first['input'])}; {wanted[0].lower()}{wanted[1:]}", field)
