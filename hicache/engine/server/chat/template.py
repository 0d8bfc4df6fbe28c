"""Messages and tools as a prompt, in which every message stands and a reply keeps its spelling.

Templates pass over what they do not know, without a word. So each is probed once, and what it would drop is
written into the messages that it keeps. A template that writes calls in our form is given the tools.
"""

import itertools
import json
import re
import secrets
from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any

from pydantic_core import from_json

from hicache import InputError
from hicache.engine.decoding.grammar.calls import ARGUMENTS, CLOSE, NAME, OPEN
from hicache.engine.decoding.text import Codec
from hicache.engine.server.apis.messages import Message, Tool

Turn = dict[str, Any]

_INSTRUCTIONS = f"""You can call these tools:
%s
To call one, reply with:
{OPEN}{NAME}"its name"{ARGUMENTS}{{"a parameter": "its value"}}{CLOSE}

"""
# Stands for a call's arguments while a template runs. No client ever sees it, so no text can hold it.
_MARK = secrets.token_hex(16)
_MARKED_ARGUMENTS = re.compile(rf'\{{"{_MARK}": (\d+)\}}')
_STRING = re.compile(r'("[^"\\]*(?:\\.[^"\\]*)*")')
_SPACING = str.maketrans({",": ", ", ":": ": ", **dict.fromkeys(" \t\r\n")})


class Template:
    def __init__(self, codec: Codec) -> None:
        self._codec = codec

    def render(
        self,
        messages: list[Message],
        tools: list[Tool],
        *,
        continued: bool = False,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        render = partial(self._codec.render, continued=continued, variables=variables)
        described = [tool.model_dump(exclude_none=True) for tool in tools]
        if not tools and not any(message.tool_calls or message.role == "tool" for message in messages):
            return render(self._place_instructions([message.for_template() for message in messages]))
        if self._knows_tools:
            turns, arguments = _with_marked_calls(messages)
            text = render(self._place_instructions(turns), tools=described or None)
            return _MARKED_ARGUMENTS.sub(lambda mark: arguments[int(mark[1])], text)
        turns = self._place_instructions(_as_text(messages))
        if tools:
            # Not every template takes a system message.
            listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in described)
            turns[0]["content"] = _INSTRUCTIONS % listing + turns[0]["content"]
        return render(turns)

    def _place_instructions(self, turns: list[Turn]) -> list[Turn]:
        """System messages stay where they are, so that a new one leaves the prefix before it as it was."""
        if not any(turn["role"] == "system" for turn in turns) or self._keeps_any_system:
            return turns
        placed: list[Turn] = []
        leading = len(list(itertools.takewhile(lambda turn: turn["role"] == "system", turns)))
        if leading and self._keeps_first_system:
            placed, turns = [_joined(turns[:leading], "system")], turns[leading:]
        # Many templates insist that the user and the assistant take turns.
        for is_asked, group in itertools.groupby(turns, lambda turn: turn["role"] in ("system", "user")):
            run = list(group)
            placed += [_joined(run, "user")] if is_asked and any(t["role"] == "system" for t in run) else run
        return placed

    @cached_property
    def _keeps_first_system(self) -> bool:
        return self._keeps_all("system", "user")

    @cached_property
    def _keeps_any_system(self) -> bool:
        return self._keeps_all("system", "system", "user", "assistant", "system", "user")

    def _keeps_all(self, *roles: str) -> bool:
        turns = [{"role": role, "content": f"Probe {number}."} for number, role in enumerate(roles)]
        text = self._probe(turns)
        return all(turn["content"] in text for turn in turns)

    @cached_property
    def _knows_tools(self) -> bool:
        tool = {"name": "f", "description": "A probe.", "parameters": {"type": "object", "properties": {}}}
        call = {"id": "call_0000", "type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
        turns: list[Turn] = [
            {"role": "user", "content": "Go."},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "Done.", "tool_call_id": call["id"]},
        ]
        text = self._probe(turns, [{"type": "function", "function": tool}])
        return all(part in text for part in ("A probe.", _call_text("f", '{"a": 1}'), "Done."))

    def _probe(self, turns: list[Turn], tools: list[dict[str, Any]] | None = None) -> str:
        try:
            return self._codec.render(turns, tools=tools)
        except InputError:
            return ""


def _joined(turns: list[Turn], role: str) -> Turn:
    return turns[-1] | {"role": role, "content": "\n\n".join(turn["content"] for turn in turns)}


def _call_text(name: str, arguments: str) -> str:
    return f"{OPEN}{NAME}{json.dumps(name)}{ARGUMENTS}{arguments}{CLOSE}"


def _with_marked_calls(messages: list[Message]) -> tuple[list[Turn], list[str]]:
    """Templates write a call's arguments anew, 19.90 as 19.9. So they get a mark in place of the text."""
    turns, arguments = [message.for_template() for message in messages], list[str]()
    for index, turn in enumerate(turns):
        for number, call in enumerate(turn.get("tool_calls", ())):
            text = call["function"]["arguments"] or "{}"
            try:
                from_json(text)
            except ValueError as error:
                field = f"messages[{index}].tool_calls[{number}].function.arguments"
                raise InputError(
                    f"{field} is not JSON ({error}); leave out a call that was cut short"
                ) from None
            call["function"]["arguments"] = {_MARK: len(arguments)}
            arguments.append(_spaced(text))
    return turns, arguments


def _spaced(arguments: str) -> str:
    """Valid JSON with the spaces that the grammar makes a model write, which some clients take out."""
    parts = _STRING.split(arguments)
    parts[::2] = [between.translate(_SPACING) for between in parts[::2]]
    return "".join(parts)


def _as_text(messages: list[Message]) -> list[Turn]:
    turns: list[Turn] = []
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
