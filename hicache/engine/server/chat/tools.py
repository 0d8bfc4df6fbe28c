"""Calls in a reply. They have one form, that of the grammar in decoding/grammar/calls.py."""

import json
import secrets
from dataclasses import dataclass

from hicache.engine.decoding.grammar.calls import ARGUMENTS, CLOSE, NAME, OPEN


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
