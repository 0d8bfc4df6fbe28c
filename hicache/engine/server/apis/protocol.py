"""What each route's request may say. The ranges of the sampling parameters are the engine's."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from hicache.engine.request import MAX_BIASES, MAX_LOGPROBS
from hicache.engine.server.apis.body import Body, Command
from hicache.engine.server.apis.errors import ApiError
from hicache.engine.server.apis.messages import MAX_LABEL_CHARS, Label, Messages, NamedTool, Schema, Tools
from hicache.engine.server.keys import tenants_salt

MAX_CHOICES = 128
MAX_STOPS = 16
MAX_SCORED_CHARS = 1 << 18

Stop = Annotated[str, Field(min_length=1, max_length=MAX_LABEL_CHARS)]
Alternatives = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
TokenKey = Annotated[str, Field(pattern=r"^[0-9]{1,10}$")]
Prompt = str | list[int]
Text = Annotated[str, Field(min_length=1)]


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
    prompt: list[Any] = Field(default_factory=list)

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

    tools: Tools = Field(default_factory=list)
    chat_template_kwargs: Schema = Field(default_factory=dict)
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
    logit_bias: Annotated[dict[TokenKey, float], Field(max_length=MAX_BIASES, fail_fast=True)] = Field(
        default_factory=dict
    )
    stop_token_ids: Annotated[list[int], Field(max_length=MAX_BIASES, fail_fast=True)] = Field(
        default_factory=list
    )
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    stop: Annotated[list[Stop], Field(max_length=MAX_STOPS, fail_fast=True)] = Field(default_factory=list)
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
    tiers: Annotated[list[Literal["device", "host"]], Field(min_length=1, fail_fast=True)] = Field(
        default=["device", "host"]
    )
