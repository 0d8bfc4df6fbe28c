"""Earlier calls and their results, written into a prompt so that each stands as the model wrote it.

Templates write a call's arguments anew, 19.90 as 19.9, and then the reply's own pages miss. So a template
gets a mark in place of the arguments, which is replaced afterwards. What else a template needs, or would
drop, is found by probing it.
"""

import hashlib
import json
import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

from pydantic_core import from_json

from hicache import InputError
from hicache.engine.server.chat.calls import Spelling
from hicache.engine.server.chat.families import CALLS, HERMES, CallForm

Turn: TypeAlias = dict[str, Any]
Spellings: TypeAlias = Callable[[str], Spelling | None]
"""How the model wrote the call with an id, if that is still known."""

# No client ever sees it, so no text can hold it.
_MARK = f"k{secrets.token_hex(16)}n"
# A call's opening and head lie within so many characters before its arguments.
_REACH_CHARS = 320
_STRING = re.compile(r'("[^"\\]*(?:\\.[^"\\]*)*")')
_SPACING = str.maketrans({",": ", ", ":": ": ", **dict.fromkeys(" \t\r\n")})


class _Marked(NamedTuple):
    spelling: Spelling | None
    arguments: str
    text_before: str


@dataclass(frozen=True)
class CallWriter:
    """How one template takes calls."""

    form: CallForm
    as_text: bool
    """Whether it takes arguments only as JSON text, and not as a mapping."""
    drops_text: bool = False

    def write(self, turns: list[Turn], spellings: Spellings, render: Callable[[list[Turn]], str]) -> str:
        marks: list[_Marked] = []
        ids: dict[str, str] = {}
        for index, turn in enumerate(turns):
            if self.form.own_id and turn["role"] == "tool":
                given = turn.get("tool_call_id", "")
                turn["tool_call_id"] = ids.get(given) or _short_id(given)
            for number, call in enumerate(turn.get("tool_calls", ())):
                field = f"messages[{index}].tool_calls[{number}].function.arguments"
                moved = ""
                if self.drops_text:
                    moved, turn["content"] = turn["content"], ""
                spelling = self._mark(call["function"], spellings(call["id"]), field, moved, marks)
                if self.form.own_id:
                    ids[call["id"]] = call["id"] = (spelling and spelling.own_id) or _short_id(call["id"])
        return self._fill(render(self._one_call_each(turns) if self.form.leads else turns), marks)

    def _mark(
        self, function: dict[str, Any], known: Spelling | None, field: str, moved: str, marks: list[_Marked]
    ) -> Spelling | None:
        text = function["arguments"] or "{}"
        try:
            value = from_json(text)
        except ValueError as error:
            raise InputError(f"{field} is not JSON ({error}); leave out a call that was cut short") from None
        if known and not _is_unchanged(function, known):
            known = None
        if known or self.form.read is None:
            value = {f"{_MARK}{len(marks)}": 0}
            marks.append(_Marked(known, _spaced(text) if self.form.spaced else text, moved))
        elif not isinstance(value, dict):
            raise InputError(f"{field} is not a JSON object; give one")
        function["arguments"] = json.dumps(value) if self.as_text else value
        return known

    def _fill(self, text: str, marks: list[_Marked]) -> str:
        form, parts, done = self.form, [], 0
        for key in re.finditer(rf"{_MARK}(\d+)", text):
            mark, reach = marks[int(key[1])], max(done, key.start() - _REACH_CHARS)
            call = _marked_call(form).search(text, reach)
            if call is None or call.start() > key.start():
                raise InputError(
                    "messages have a call that the model's chat template writes in no known form"
                )
            start = call.start()
            if mark.text_before:
                openings = re.compile(form.opening).finditer(text, reach, call.end("head"))
                at = max((found.start() for found in openings), default=start)
                parts += [text[done:at], form.preamble % mark.text_before]
                done = at
            parts += [
                text[done:start],
                mark.spelling.text if mark.spelling else call["head"] + mark.arguments,
            ]
            done = call.end()
        return "".join([*parts, text[done:]])

    def _one_call_each(self, turns: list[Turn]) -> list[Turn]:
        """Each further call of a message gets its own, after the result of the call before."""
        placed: list[Turn] = []
        later: list[Turn] = []
        for turn in turns:
            if turn["role"] != "tool":
                placed += later
                later = []
            elif later and placed[-1]["role"] == "tool":
                placed.append(later.pop(0))
            if len(calls := turn.get("tool_calls", ())) > 1:
                later = [{"role": "assistant", "content": "", "tool_calls": [c]} for c in calls[1:]]
                turn = turn | {"tool_calls": calls[:1]}
            placed.append(turn)
        return placed + later


def find_writer(probe: Callable[[list[Turn]], str]) -> CallWriter | None:
    """How a template takes calls, if it writes them in a known form and keeps their results."""

    def written(writer: CallWriter, **fields: str) -> str:
        arguments = {f"{_MARK}0": 0}
        function = {"name": "f", "arguments": json.dumps(arguments) if writer.as_text else arguments}
        call = {"id": "call00000", "type": "function", "function": function}
        reply = {"role": "assistant", "content": "", "tool_calls": [call], **fields}
        result = {"role": "tool", "content": "Done.", "tool_call_id": call["id"]}
        return probe([{"role": "user", "content": "Go."}, reply, result])

    for as_text in (False, True):
        text = written(CallWriter(HERMES, as_text))
        for form in CALLS:
            if "Done." in text and re.search(form.opening, text) and _marked_call(form).search(text):
                writer = CallWriter(form, as_text)
                both = written(writer, content="Said.", thinking="Thought.")
                return replace(writer, drops_text=not ("Said." in both and _MARK in both))
    return None


def calls_as_text(turns: list[Turn], spellings: Spellings) -> list[Turn]:
    """For a template that knows no calls: they become text in Hermes's form, and results a user's message."""
    plain: list[Turn] = []
    for i, turn in enumerate(turns):
        if turn["role"] != "tool":
            calls = [
                _hermes_text(call["function"], spellings(call["id"])) for call in turn.pop("tool_calls", ())
            ]
            plain.append(turn | {"content": "\n".join(filter(None, [turn["content"], *calls]))})
            continue
        result = f"<tool_response>\n{turn['content']}\n</tool_response>"
        if i and turns[i - 1]["role"] == "tool":
            plain[-1]["content"] += f"\n{result}"
        else:
            plain.append({"role": "user", "content": result})
    return plain


def _hermes_text(function: dict[str, Any], known: Spelling | None) -> str:
    arguments = known.arguments if known and _is_unchanged(function, known) else function["arguments"]
    return f'<tool_call>\n{{"name": "{function["name"]}", "arguments": {arguments}}}\n</tool_call>'


def _is_unchanged(function: dict[str, Any], known: Spelling) -> bool:
    """A client may have parsed the arguments, and written them anew."""
    try:
        return bool(
            (known.name, from_json(known.arguments)) == (function["name"], from_json(function["arguments"]))
        )
    except ValueError:
        return False


def _marked_call(form: CallForm) -> re.Pattern[str]:
    return re.compile(f"(?P<head>{form.head})" + form.written.replace("KEY", rf"{_MARK}\d+"))


def _short_id(call_id: str) -> str:
    return hashlib.sha256(call_id.encode()).hexdigest()[:9]


def _spaced(arguments: str) -> str:
    """Valid JSON with the spaces that the grammar makes a model write, which some clients take out."""
    parts = _STRING.split(arguments)
    parts[::2] = [between.translate(_SPACING) for between in parts[::2]]
    return "".join(parts)
