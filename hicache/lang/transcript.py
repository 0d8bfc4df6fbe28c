"""The text or messages of one branch, and the calls that extend them, on the backend's thread."""

import copy
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from hicache import HiCacheError
from hicache.lang.backend import Backend, Reply
from hicache.lang.expressions import Gen, Message, Part, Select

MAX_TOKENS = 128
"""Of free text, unless a program says otherwise."""

Prompt: TypeAlias = tuple[tuple[str | None, str], ...]
"""Each message's role and text. Plain text has no role."""
Tell: TypeAlias = Callable[[str], None]
Answer: TypeAlias = Callable[["Transcript", Gen | Select, Tell], Awaitable[Reply]]


class Transcript:
    def __init__(self) -> None:
        self.text = ""
        """All of it or, if there are roles, the last message's."""
        self.replies: dict[str, Reply] = {}
        self._role: str | None = None
        self._earlier: list[dict[str, str]] = []
        self._ahead: _Ahead | None = None

    @classmethod
    def of(cls, prompt: Prompt) -> "Transcript":
        transcript = cls()
        *earlier, (transcript._role, transcript.text) = prompt
        transcript._earlier = [{"role": role, "content": text} for role, text in earlier if role]
        return transcript

    @property
    def prompt(self) -> Prompt:
        return (*((each["role"], each["content"]) for each in self._earlier), (self._role, self.text))

    @property
    def messages(self) -> list[dict[str, str]]:
        last = [{"role": self._role, "content": self.text}] if self._role else []
        return [*map(dict, self._earlier), *last]

    def fork(self) -> "Transcript":
        branch = copy.copy(self)
        # Branches that shared text from ahead would not be independent samples.
        branch.replies, branch._ahead = dict(self.replies), None
        return branch

    async def add(self, part: Part, answer: Answer, tell: Callable[[str, str], None]) -> None:
        """`tell` gets a name, and each piece of text that is generated for it."""
        if isinstance(part, str):
            self.text += part
            self._ahead = self._ahead and self._ahead.after(part)
        elif isinstance(part, Message):
            self._earlier, self._role, self.text, self._ahead = self.messages, part.role, "", None
            for inner in part.parts:
                await self.add(inner, answer, tell)
        else:
            try:
                reply = await answer(self, part, lambda text: tell(part.name, text))
            except HiCacheError as error:
                error.add_note(f"in {type(part).__name__.lower()}({part.name!r})")
                raise
            self.replies[part.name] = reply
            self.text += str(reply.text)

    async def answer(self, part: Gen | Select, tell: Tell, backend: Backend) -> Reply:
        """Make the call for a part that comes next."""
        ahead, self._ahead = self._ahead, None
        if isinstance(part, Select):
            reply = await self._select(part.choices, backend)
        else:
            fields = {"temperature": 0, **backend._fields, **part.fields}
            if part.is_free:
                fields.setdefault("max_tokens", MAX_TOKENS)
            if not (backend._run_ahead and part.is_free and "stop" in part.fields):
                return await backend._ask(self.body(fields), tell)
            reply = await self._run_ahead(fields, ahead, backend)
        tell(reply.text)
        return reply

    async def _select(self, choices: list[str], backend: Backend) -> Reply:
        fields = {name: value for name, value in backend._fields.items() if name != "stop"}
        reply = await backend._ask(self.body({**fields, "score_choices": choices, "max_tokens": 1}))
        if len(reply.scores) != len(choices):
            raise HiCacheError("select needs a server that scores choices; use hicache-serve, or a gen")
        return replace(reply, text=choices[reply.scores.index(max(reply.scores))], finish_reason="stop")

    async def _run_ahead(self, fields: dict[str, Any], ahead: "_Ahead | None", backend: Backend) -> Reply:
        stops, reply = fields.pop("stop"), Reply()
        if not (ahead and ahead.serves(fields, stops)):
            reply = await backend._ask(self.body(fields))
            ahead = _Ahead(reply.text, reply.finish_reason, fields)
        end = ahead.find(stops)
        reply.text, reply.finish_reason = ahead.text[:end], ahead.finish_reason if end is None else "stop"
        self._ahead = None if end is None else ahead.after(reply.text)
        return reply

    def body(self, fields: dict[str, Any]) -> dict[str, Any]:
        if self._role is None:
            return {**fields, "prompt": self.text}
        if self.text:
            return {**fields, "messages": self.messages, "continue_final_message": True}
        return {**fields, "messages": self._earlier}


@dataclass(frozen=True)
class _Ahead:
    """What a call with these fields wrote after the end of the transcript."""

    text: str
    finish_reason: str
    fields: dict[str, Any]

    def after(self, text: str) -> "_Ahead | None":
        return replace(self, text=self.text[len(text) :]) if self.text.startswith(text) else None

    def find(self, stops: list[str]) -> int | None:
        """Where the stop that is first complete begins."""
        found = [(at + len(stop), at) for stop in stops if (at := self.text.find(stop)) >= 0]
        return min(found)[1] if found else None

    def serves(self, fields: dict[str, Any], stops: list[str]) -> bool:
        end, limit = self.find(stops), fields["max_tokens"]
        if (end is None and self.finish_reason != "stop") or fields != {**self.fields, "max_tokens": limit}:
            return False
        # Its tokens are not known, but there are no more than the call had, or than it has bytes.
        size = len(self.text[:end].encode()) + max(len(stop.encode()) for stop in stops)
        return bool(min(self.fields["max_tokens"], size) <= limit)
