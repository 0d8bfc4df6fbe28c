"""Turns bodies into tokens, with the server's own code, so that a replay counts what the server would."""

import json
import reprlib
import secrets
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import from_json

from hicache import InputError
from hicache.engine.decoding.text import Codec
from hicache.engine.server import router
from hicache.engine.server.apis.body import Body
from hicache.engine.server.apis.errors import ApiError
from hicache.engine.server.apis.messages import Message
from hicache.engine.server.apis.protocol import Chat, Completion, Generation
from hicache.engine.server.chat.template import Template

# These say how to sample, and another server may take values that ours does not.
_SAMPLING = {*Generation.model_fields, "logprobs", "top_logprobs", "max_completion_tokens", "tool_choice"} - {
    "cache_salt"
}
_MARK = secrets.token_hex(16)
_LARGEST_ID = 2**31 - 1

AnyBody = TypeVar("AnyBody", bound=Body)


def to_body(fields: Mapping[str, Any], url: str = "") -> Chat | Completion:
    return validated(router.Chat, fields) if "messages" in fields else validated(router.Completion, fields)


def validated(kind: type[AnyBody], fields: Mapping[str, Any]) -> AnyBody:
    """As the server reads it, but a field that cannot change the prompt is never a reason to refuse."""
    try:
        # Python's reader lets through text that the server's does not, and on which a tokenizer fails.
        given = from_json(json.dumps(fields))
    except (ValueError, RecursionError):
        raise InputError("it has half a surrogate pair, or is nested too deeply") from None
    while True:
        try:
            return kind.model_validate(given, extra="ignore")
        except ApiError as error:
            field, problem = error.param or "", str(error)
        except ValidationError as errors:
            first = errors.errors(include_url=False, include_context=False)[0]
            field = "".join(f"[{at}]" if isinstance(at, int) else f".{at}" for at in first["loc"])[1:128]
            found = "missing" if first["type"] == "missing" else reprlib.repr(first["input"])
            problem = f"{field} is {found} ({first['msg'].removeprefix('Value error, ')})"
        name = field.partition(".")[0].partition("[")[0]
        if name not in _SAMPLING or name not in given:
            raise InputError(problem)
        del given[name]


class Renderer:
    def __init__(self, load_codec: Callable[[], Codec]) -> None:
        self._load_codec = load_codec

    @cached_property
    def codec(self) -> Codec:
        """Prompts that are token ids need none."""
        return self._load_codec()

    def chat(self, fields: Mapping[str, Any]) -> Chat:
        return validated(router.Chat, fields)

    def prompts(self, body: Chat | Completion) -> list[list[int]]:
        if isinstance(body, Chat):
            return [self.codec.encode(self._text(body, body.messages), rendered=True)]
        for prompt in body.prompt:
            if isinstance(prompt, list) and not 0 <= min(prompt) <= max(prompt) <= _LARGEST_ID:
                raise InputError(f"prompt is {reprlib.repr(prompt)}; token ids run from 0 to {_LARGEST_ID}")
        return [self.codec.encode(p) if isinstance(p, str) else p for p in body.prompt]

    def reply(self, chat: Chat, history: list[Message], reply: Message) -> list[int]:
        """What the model wrote after `history`, without the token that ended it."""
        text = reply.content
        if reply.tool_calls or reply.reasoning_content or reply.reasoning:
            # Only the template knows how calls and thoughts are spelled. A marked reply shows what it adds.
            marked = Message(role="assistant", content=_MARK)
            before, whole, probe = (self._text(chat, history + last) for last in ([], [reply], [marked]))
            after = probe.partition(_MARK)[2]
            if whole.startswith(before) and whole.endswith(after):
                text = whole.removeprefix(before).removesuffix(after)
        return self.codec.encode(text, rendered=True)

    @cached_property
    def _template(self) -> Template:
        return Template(self.codec)

    def _text(self, chat: Chat, messages: list[Message]) -> str:
        continued = chat.continue_final_message and messages is chat.messages
        return self._template.render(
            messages, chat.tools, continued=continued, variables=chat.template_variables
        )
