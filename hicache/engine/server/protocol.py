"""What a request may say, and every limit on it.

Types are strict, a null is the same as leaving a field out, and a field that is not listed here is refused.
The ranges of the sampling parameters are the engine's.
"""

import reprlib
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from pydantic_core import from_json

from hicache.engine.request import MAX_LOGPROBS
from hicache.engine.server.errors import ApiError

MAX_BODY_BYTES = 8 << 20
MAX_CHOICES = 128
MAX_LABEL_CHARS = 256
MAX_STOPS = 16
MAX_MESSAGES = 4096

# These change no answer.
_IGNORED = {
    "metadata",
    "parallel_tool_calls",
    "prompt_cache_key",
    "safety_identifier",
    "service_tier",
    "store",
}
# These are unsupported, except with the values that ask for nothing.
_NEUTRAL: dict[str, list[Any]] = {
    "best_of": [1],
    "logit_bias": [{}],
    "min_p": [0],
    "modalities": [["text"]],
    "response_format": [{"type": "text"}],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "tool_calls": [[]],
    "annotations": [[]],
}

Label = Annotated[str, Field(max_length=MAX_LABEL_CHARS)]
Stop = Annotated[str, Field(min_length=1, max_length=MAX_LABEL_CHARS)]
Alternatives = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Prompt = str | list[int]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_what_says_nothing(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {
            name: value
            for name, value in data.items()
            if value is not None and name not in _IGNORED and value not in _NEUTRAL.get(name, ())
        }


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str
    name: Label | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        if not all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
            raise ValueError("only parts of type text are supported")
        return "\n".join(part["text"] for part in content)

    def for_template(self) -> dict[str, Any]:
        role = "system" if self.role == "developer" else self.role
        return self.model_dump(exclude_none=True) | {"role": role}


Messages = Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]


class Addressed(Body):
    """Whose pages a request means."""

    model: str | None = None
    cache_salt: Label = ""


class WithPrompts(Body):
    prompt: list[Any] = []

    @field_validator("prompt", mode="before")
    @classmethod
    def _list_prompts(cls, given: Any) -> list[Prompt]:
        several = isinstance(given, list) and given and isinstance(given[0], str | list)
        prompts = given if several else [given]
        if len(prompts) > MAX_CHOICES:
            raise ValueError(f"give at most {MAX_CHOICES} prompts")
        for prompt in prompts:
            if not (
                isinstance(prompt, str) or (isinstance(prompt, list) and set(map(type, prompt)) <= {int})
            ):
                raise ValueError("give text, a list of token ids, or a list of either")
            if not prompt:
                raise ValueError("a prompt must not be empty")
        return list(prompts)


class StreamOptions(Body):
    include_usage: bool = False
    include_obfuscation: bool = False


class Generation(Addressed):
    """The fields of both kinds of completion."""

    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    top_p: float = 1.0
    top_k: Annotated[int, Field(ge=-1)] = 0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    stop: Annotated[list[Stop], Field(max_length=MAX_STOPS, fail_fast=True)] = []
    ignore_eos: bool = False
    priority: int = 0
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    user: Label = ""
    session_id: Label | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _list_stops(cls, given: Any) -> Any:
        return [given] if isinstance(given, str) else given


class Completion(Generation, WithPrompts):
    prompt: list[Any]
    logprobs: Alternatives | None = None
    echo: bool = False


class Chat(Generation):
    messages: Messages
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0

    @model_validator(mode="after")
    def _check_pairs(self) -> "Chat":
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs is given, so logprobs must be true", "top_logprobs")
        if self.max_completion_tokens is not None:
            if self.max_tokens not in (None, self.max_completion_tokens):
                raise ApiError(400, "max_tokens differs from max_completion_tokens; give one", "max_tokens")
            self.max_tokens = self.max_completion_tokens
        return self


class Prefetch(Addressed, WithPrompts):
    messages: Messages | None = None

    @model_validator(mode="after")
    def _check_one(self) -> "Prefetch":
        if bool(self.prompt) == bool(self.messages):
            raise ApiError(400, "give either prompt or messages", "prompt")
        return self


class Pin(Prefetch):
    ttl_s: float


class CloseSession(Addressed):
    session_id: Label
    user: Label = ""


class Evict(Body):
    tiers: Annotated[list[Literal["device", "host"]], Field(min_length=1, fail_fast=True)] = [
        "device",
        "host",
    ]


AnyBody = TypeVar("AnyBody", bound=Body)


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
        first = errors.errors(include_url=False)[0]
    field = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in first["loc"])[1:128]
    if first["type"] == "missing":
        raise ApiError(400, f"{field} is missing", field)
    if first["type"] == "extra_forbidden":
        raise ApiError(400, f"{field} is not supported; leave it out", field, "unsupported_parameter")
    wanted = first["msg"].removeprefix("Value error, ").replace("Input should", "it must")
    raise ApiError(400, f"{field} is {reprlib.repr(first['input'])}; {wanted[0].lower()}{wanted[1:]}", field)
