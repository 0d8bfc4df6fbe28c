"""Reads the calls that end a reply, as they grow. The grammar has made sure of their form."""

import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hicache.engine.server.chat.families import CallForm


@dataclass(slots=True)
class Call:
    """A piece of a call. Only the first has an id and a name."""

    index: int
    arguments: str = ""
    id: str | None = None
    name: str | None = None


@dataclass(slots=True)
class Spelling:
    """A whole call: as a client gets it, and as the model wrote it."""

    name: str
    text: str
    """The head and the arguments, in the model's form."""
    arguments: str = ""
    own_id: str | None = None


class CallStream:
    """Arguments in JSON are given out as they come, and others once they are whole."""

    def __init__(self, form: CallForm, schemas: Mapping[str, dict[str, Any]]) -> None:
        self._form, self._schemas = form, schemas
        self._head = re.compile(form.head)
        self._held, self._searched = "", 0
        self._json = _JsonEnd()
        self._last: Spelling | None = None
        self._in_arguments = False
        self.spellings: dict[str, Spelling] = {}
        """By the call's id."""

    @property
    def complete(self) -> bool:
        return self._last is not None and not self._in_arguments

    def add(self, text: str) -> list[Call]:
        self._held += text
        calls: list[Call] = []
        while self._read_arguments(calls) if self._in_arguments else self._read_head(calls):
            pass
        return calls

    def _read_head(self, calls: list[Call]) -> bool:
        self._note_own_id(self._held, anchored=True)
        if not (head := self._head.search(self._held)):
            return False
        call = Call(len(self.spellings), id=f"call_{secrets.token_hex(12)}", name=head["name"])
        assert call.id
        self._last = self.spellings[call.id] = Spelling(head["name"], head[0])
        self._note_own_id(head[0], anchored=False)
        self._held, self._searched, self._in_arguments = self._held[head.end() :], 0, True
        calls.append(call)
        return True

    def _read_arguments(self, calls: list[Call]) -> bool:
        form, spelling = self._form, self._last
        assert spelling
        if form.read is None:
            end = self._json.find(self._held)
            written = arguments = self._held[:end]
        elif (end := self._held.find(form.close, self._searched)) >= 0:
            written = self._held[:end]
            arguments = form.read(written, self._schemas.get(spelling.name, {}))
        else:
            self._searched = max(0, len(self._held) - len(form.close))
            return False
        self._held, self._in_arguments = self._held[len(written) :], end is None
        spelling.text += written
        spelling.arguments += arguments
        if arguments:
            extend(calls, [Call(len(self.spellings) - 1, arguments)])
        return not self._in_arguments

    def _note_own_id(self, text: str, *, anchored: bool) -> None:
        """It stands in the head, or right after the arguments."""
        if self._last and self._form.own_id:
            found = (re.match if anchored else re.search)(self._form.own_id, text)
            self._last.own_id = found[1] if found else self._last.own_id


class _JsonEnd:
    """Finds where an object ends, whatever its strings hold."""

    def __init__(self) -> None:
        self._depth = 0
        self._in_string = self._escaped = False

    def find(self, more: str) -> int | None:
        for at, letter in enumerate(more):
            if self._in_string:
                self._in_string = self._escaped or letter != '"'
                self._escaped = letter == "\\" and not self._escaped
            elif letter == '"':
                self._in_string = True
            elif letter in "{}":
                self._depth += 1 if letter == "{" else -1
                if not self._depth:
                    return at + 1
        return None


def extend(calls: list[Call], later: list[Call]) -> None:
    for call in later:
        if calls and calls[-1].index == call.index:
            calls[-1].arguments += call.arguments
        else:
            calls.append(call)
