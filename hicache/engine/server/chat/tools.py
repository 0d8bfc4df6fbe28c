"""Tools in a prompt, and calls in a reply.

Calls have one form, that of `grammar_calls`. A chat template that writes them so is given the tools and the
calls as they are. For any other, they are written into the messages' text.
"""

import json
import secrets
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pydantic_core import from_json

from hicache import InputError
from hicache.engine.decoding.grammar.calls import ARGUMENTS, CLOSE, NAME, OPEN
from hicache.engine.decoding.text import Codec
from hicache.engine.server.apis.protocol import Message, Tool

_INSTRUCTIONS = f"""You can call these tools:
%s
To call one, reply with:
{OPEN}{NAME}"its name"{ARGUMENTS}{{"a parameter": "its value"}}{CLOSE}

"""


class Template:
    def __init__(self, codec: Codec) -> None:
        self._codec = codec

    def render(self, messages: list[Message], tools: list[Tool], *, continued: bool = False) -> str:
        described = [tool.model_dump(exclude_none=True) for tool in tools]
        if not tools and not any(message.tool_calls or message.role == "tool" for message in messages):
            return self._codec.render([message.for_template() for message in messages], continued=continued)
        if self._knows_tools:
            turns = [_with_calls(i, message) for i, message in enumerate(messages)]
            return self._codec.render(turns, continued=continued, tools=described or None)
        turns = _as_text(messages)
        if tools:
            # Not every template takes a system message.
            listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in described)
            turns[0]["content"] = _INSTRUCTIONS % listing + turns[0]["content"]
        return self._codec.render(turns, continued=continued)

    @cached_property
    def _knows_tools(self) -> bool:
        tool = {"name": "f", "description": "A probe.", "parameters": {"type": "object", "properties": {}}}
        call = {"id": "call_0000", "type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
        turns: list[dict[str, Any]] = [
            {"role": "user", "content": "Go."},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "Done.", "tool_call_id": call["id"]},
        ]
        try:
            text = self._codec.render(turns, tools=[{"type": "function", "function": tool}])
        except InputError:
            return False
        return "A probe." in text and _call_text("f", '{"a": 1}') in text


def _call_text(name: str, arguments: str) -> str:
    return f"{OPEN}{NAME}{json.dumps(name)}{ARGUMENTS}{arguments}{CLOSE}"


def _with_calls(index: int, message: Message) -> dict[str, Any]:
    """Templates want a call's arguments as an object.

    They go through the body's parser. `json.loads` would pass half a character, on which tokenizers fail, and
    nesting that is too deep for a template to write out again.
    """
    turn = message.for_template()
    for i, call in enumerate(turn.get("tool_calls", ())):
        try:
            call["function"]["arguments"] = from_json(call["function"]["arguments"] or "{}")
        except ValueError as error:
            field = f"messages[{index}].tool_calls[{i}].function.arguments"
            raise InputError(f"{field} is not JSON ({error}); leave out a call that was cut short") from None
    return turn


def _as_text(messages: list[Message]) -> list[dict[str, Any]]:
    turns: list[dict[str, Any]] = []
    for i, message in enumerate(messages):
        if message.role != "tool":
            calls = [
                _call_text(call.function.name, call.function.arguments) for call in message.tool_calls or ()
            ]
            turn = message.for_template() | {"content": "\n".join(filter(None, [message.content, *calls]))}
            turn.pop("tool_calls", None)
            turns.append(turn)
            continue
        result = f"<tool_response>\n{message.content}\n</tool_response>"
        if i and messages[i - 1].role == "tool":
            turns[-1]["content"] += f"\n{result}"
        else:
            turns.append({"role": "user", "content": result})
    return turns


@dataclass(slots=True)
class Call:
    """A piece of a call. Only the first has an id and a name."""

    index: int
    arguments: str = ""
    id: str | None = None
    name: str | None = None


class CallStream:
    """Parts a reply, as it grows, into its text and its calls. The grammar has made sure of their form."""

    def __init__(self, *, text_is_json: bool) -> None:
        self._held, self._awaited, self._begun = "", OPEN, 0
        self._text_is_json, self._is_text = text_is_json, False

    @property
    def complete(self) -> bool:
        return self._begun > 0 and self._awaited == OPEN

    def add(self, new: str, *, last: bool) -> tuple[str, list[Call]]:
        self._held += new
        # A JSON reply is either all calls or all text, and its strings may hold anything.
        self._is_text |= (
            self._text_is_json and self._awaited == OPEN and not self._begun and self._held[:1] not in "<"
        )
        if self._is_text:
            text, self._held = self._held, ""
            return text, []
        text, calls = "", []
        while True:
            before, found, after = self._held.partition(self._awaited)
            if self._awaited == ARGUMENTS:
                if found:
                    name = json.loads(before.removeprefix(NAME))
                    calls.append(Call(self._begun, id=f"call_{secrets.token_hex(12)}", name=name))
                    self._begun += 1
            else:
                if not found:
                    before = before if last and not self._begun else before[: self._first_doubt()]
                    self._held = self._held[len(before) :]
                if self._awaited == CLOSE and before:
                    extend(calls, [Call(self._begun - 1, before)])
                elif not self._begun:
                    text += before.removesuffix("\n") if found else before
            if not found:
                return text, calls
            self._held, self._awaited = after, {OPEN: ARGUMENTS, ARGUMENTS: CLOSE, CLOSE: OPEN}[self._awaited]

    def _first_doubt(self) -> int:
        marks = (CLOSE,) if self._awaited == CLOSE else (OPEN, f"\n{OPEN}")
        tails = range(max(0, len(self._held) - len(marks[-1])), len(self._held) + 1)
        return next(i for i in tails if any(mark.startswith(self._held[i:]) for mark in marks))


def extend(calls: list[Call], later: list[Call]) -> None:
    for call in later:
        if calls and calls[-1].index == call.index:
            calls[-1].arguments += call.arguments
        else:
            calls.append(call)
