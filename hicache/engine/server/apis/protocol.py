"""What a request may say, and every limit on it.

Types are strict, a null is the same as leaving a field out, and a field that is not listed here is refused.
The routes that manage the cache are stricter still: see `Command`. The ranges of the sampling
parameters are the engine's.
"""

import functools
import reprlib
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_core import from_json, to_json

from hicache.engine.request import MAX_BIASES, MAX_LOGPROBS
from hicache.engine.server.apis.errors import ApiError
from hicache.engine.server.keys import tenants_salt

MAX_BODY_BYTES = 8 << 20
MAX_NODES = 1 << 19
MAX_SCHEMA_BYTES = 1 << 20
MAX_ARGUMENTS_CHARS = 1 << 21
MAX_CHOICES = 128
MAX_LABEL_CHARS = 256
MAX_STOPS = 16
MAX_MESSAGES = 4096
MAX_TOOLS = 128
MAX_SCORED_CHARS = 1 << 18

# What the templates of different families call the thought before an earlier reply.
_THOUGHT_NAMES = ("reasoning_content", "reasoning", "thinking")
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


def _check_schema_size(schema: dict[str, Any]) -> dict[str, Any]:
    """Templates and grammars write a schema out in one call, during which no other thread runs."""
    if (size_bytes := len(to_json(schema))) > MAX_SCHEMA_BYTES:
        raise ValueError(f"it has {size_bytes:,} bytes; give at most {MAX_SCHEMA_BYTES:,}")
    return schema


Schema = Annotated[dict[str, Any], AfterValidator(_check_schema_size)]
Label = Annotated[str, Field(max_length=MAX_LABEL_CHARS)]
Stop = Annotated[str, Field(min_length=1, max_length=MAX_LABEL_CHARS)]
Alternatives = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
TokenKey = Annotated[str, Field(pattern=r"^[0-9]{1,10}$")]
Prompt = str | list[int]
Text = Annotated[str, Field(min_length=1)]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")]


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


class NamedSchema(Body):
    name: Label = ""
    description: str = ""
    strict: bool = True
    value: Annotated[Schema, Field(alias="schema")]


class ResponseFormat(Body):
    type: Literal["json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _check_pair(self) -> "ResponseFormat":
        if (self.type == "json_schema") != bool(self.json_schema):
            field = "response_format.json_schema"
            raise ApiError(400, f"{field} goes with the type json_schema, and with no other", field)
        return self

    def to_schema(self) -> dict[str, Any]:
        return self.json_schema.value if self.json_schema else {"type": "object"}


class FunctionName(Body):
    name: Name


class Function(FunctionName):
    description: str | None = None
    parameters: Schema | None = None
    strict: Annotated[bool, Field(exclude=True)] = True

    def to_schema(self) -> dict[str, Any]:
        return self.parameters or {"properties": {}}


class Tool(Body):
    type: Literal["function"]
    function: Function


class NamedTool(Body):
    type: Literal["function"]
    function: FunctionName


class Invocation(FunctionName):
    arguments: Annotated[str, Field(max_length=MAX_ARGUMENTS_CHARS)]


class ToolCall(Body):
    id: Label
    type: Literal["function"] = "function"
    function: Invocation
    index: Annotated[int, Field(exclude=True)] = 0


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str
    name: Label | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Annotated[list[ToolCall], Field(max_length=MAX_TOOLS, fail_fast=True)] | None = None
    tool_call_id: Label | None = None

    @model_validator(mode="before")
    @classmethod
    def _let_replies_be_empty(cls, data: Any) -> Any:
        if (
            isinstance(data, dict)
            and data.get("role") in ("assistant", "tool")
            and data.get("content") is None
        ):
            return data | {"content": ""}
        return data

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
        turn = self.model_dump(exclude_none=True) | {"role": role}
        if thought := self.reasoning_content or self.reasoning:
            turn |= dict.fromkeys(_THOUGHT_NAMES, thought)
        return turn


def _check_arguments(messages: list[Message]) -> list[Message]:
    """A call's arguments are JSON inside one string of the body, and some templates have them parsed."""
    texts = (call.function.arguments for message in messages for call in message.tool_calls or ())
    count_nodes("".join(texts).encode(), "the calls' arguments have", "messages")
    return messages


Messages = Annotated[
    list[Message],
    Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True),
    AfterValidator(_check_arguments),
]
Tools = Annotated[list[Tool], Field(max_length=MAX_TOOLS, fail_fast=True)]


class Addressed(Body):
    """Whose pages a request means."""

    model: str | None = None
    cache_salt: Label = ""
    _tenant: str = ""

    def confine_to(self, tenant: str) -> None:
        """Whatever the body says, its pages and its share are now this tenant's."""
        self._tenant, self.cache_salt = tenant, tenants_salt(tenant, self.cache_salt)

    @property
    def client_name(self) -> str:
        return self._tenant or super().client_name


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


class Templated(Body):
    """What the chat template reads, besides the messages."""

    tools: Tools = []
    chat_template_kwargs: Schema = {}
    reasoning_effort: Label | None = None

    @property
    def template_variables(self) -> dict[str, Any]:
        if self.reasoning_effort is None:
            return self.chat_template_kwargs
        # Some templates take an effort, and others a switch.
        effort = {
            "reasoning_effort": self.reasoning_effort,
            "enable_thinking": self.reasoning_effort != "none",
        }
        return effort | self.chat_template_kwargs


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False


class Generation(Addressed):
    """The fields of both kinds of completion."""

    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    top_p: float = 1.0
    top_k: Annotated[int, Field(ge=-1)] = 0
    min_p: float = 0.0
    min_tokens: int = 0
    logit_bias: Annotated[dict[TokenKey, float], Field(max_length=MAX_BIASES, fail_fast=True)] = {}
    stop_token_ids: Annotated[list[int], Field(max_length=MAX_BIASES, fail_fast=True)] = []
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
    response_format: ResponseFormat | None = None
    regex: str | None = None
    ebnf: str | None = None
    choice: Annotated[list[str], Field(min_length=1, fail_fast=True)] | None = None
    score_choices: (
        Annotated[list[Text], Field(min_length=1, max_length=MAX_CHOICES, fail_fast=True)] | None
    ) = None

    @field_validator("stop", mode="before")
    @classmethod
    def _list_stops(cls, given: Any) -> Any:
        return [given] if isinstance(given, str) else given

    @model_validator(mode="after")
    def _check_one_form(self) -> "Generation":
        if len(forms := self.forms) > 1:
            raise ApiError(400, f"{forms[1]} cannot be given with {forms[0]}; give one", forms[1])
        if self.score_choices and (self.n > 1 or self.stop or getattr(self, "echo", False)):
            raise ApiError(400, "score_choices samples nothing; leave out n, stop and echo", "score_choices")
        return self

    @property
    def forms(self) -> list[str]:
        """The fields that say what a reply may be."""
        names = ("response_format", "regex", "ebnf", "choice", "score_choices")
        return [name for name in names if getattr(self, name) is not None]

    @property
    def choices_per_prompt(self) -> int:
        return len(self.score_choices) if self.score_choices else self.n


class Completion(Generation, WithPrompts):
    prompt: list[Any]
    logprobs: Alternatives | None = None
    echo: bool = False


class Chat(Generation, Templated):
    messages: Messages
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    continue_final_message: bool = False
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True

    @property
    def may_call(self) -> bool:
        return bool(self.tools) and self.tool_choice != "none"

    @field_validator("tool_choice", mode="wrap")
    @classmethod
    def _name_the_ways(cls, given: Any, check: Callable[[Any], Any]) -> Any:
        try:
            return check(given)
        except ValidationError:
            raise ValueError(
                'give none, auto, required or {"type": "function", "function": {"name": ...}}'
            ) from None

    @model_validator(mode="after")
    def _check_tools(self) -> "Chat":
        names = [tool.function.name for tool in self.tools]
        for i, name in enumerate(names):
            if name in names[:i]:
                raise ApiError(400, f"tools[{i}] is a second {name!r}; give each its own name", f"tools[{i}]")
        if isinstance(self.tool_choice, NamedTool) and (name := self.tool_choice.function.name) not in names:
            raise ApiError(400, f"tool_choice names {name!r}, which is not among tools", "tool_choice")
        if self.tool_choice == "required" and not names:
            raise ApiError(400, "tool_choice is required, but there are no tools; give some", "tool_choice")
        if self.may_call and (other := set(self.forms) - {"response_format"}):
            name = other.pop()
            raise ApiError(400, f"{name} cannot be given with tools, unless tool_choice is none", name)
        return self

    @model_validator(mode="after")
    def _check_pairs(self) -> "Chat":
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs is given, so logprobs must be true", "top_logprobs")
        if self.max_completion_tokens is not None:
            if self.max_tokens not in (None, self.max_completion_tokens):
                raise ApiError(400, "max_tokens differs from max_completion_tokens; give one", "max_tokens")
            self.max_tokens = self.max_completion_tokens
        return self


class Prefetch(Command, Addressed, WithPrompts, Templated):
    messages: Messages | None = None

    @model_validator(mode="after")
    def _check_one(self) -> "Prefetch":
        if bool(self.prompt) == bool(self.messages):
            raise ApiError(400, "give either prompt or messages", "prompt")
        return self


class Pin(Prefetch):
    ttl_s: float


class Tokenize(Prefetch):
    passes_over_fields = True


class Detokenize(Addressed):
    tokens: Annotated[list[Annotated[int, Field(ge=0)]], Field(fail_fast=True)]


class CloseSession(Command, Addressed):
    session_id: Label
    user: Label = ""


class Evict(Command):
    tiers: Annotated[list[Literal["device", "host"]], Field(min_length=1, fail_fast=True)] = [
        "device",
        "host",
    ]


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
