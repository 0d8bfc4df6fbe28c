"""A branch, as a program's function sees it. Adding to it returns at once, and reading from it waits."""

from concurrent.futures import Future
from typing import Any, Self

from hicache import InputError
from hicache.lang.backend import Reply
from hicache.lang.expressions import Expression, Message, parts_of
from hicache.lang.run import Piece, Run
from hicache.lang.transcript import Transcript

MAX_BRANCHES = 1024


class State:
    """It holds either plain text or messages. One thread uses it at a time."""

    def __init__(self, run: Run, branch: tuple[int, ...] = ()) -> None:
        self.result: Any = None
        """What the program's function returned."""
        self._run, self._branch = run, branch
        self._transcript = Transcript()
        self._last: Future[None] | None = None
        self._has_roles: bool | None = None

    def __iadd__(self, content: str | Expression) -> Self:
        parts = [part for part in parts_of(content) if part != ""]
        for is_role in (isinstance(part, Message) for part in parts):
            if self._has_roles not in (None, is_role):
                raise InputError(
                    "a state has either roles or plain text; put this and all before it in roles"
                )
            self._has_roles = is_role

        def tell(name: str, text: str) -> None:
            self._run.listener(Piece(self._branch, name, text))

        answer = self._run.answerer()

        async def add() -> None:
            for part in parts:
                await self._transcript.add(part, answer, tell)

        self._last = self._run.start(add, self._last)
        return self

    def __getitem__(self, name: str) -> str:
        return self.reply(name).text

    def __contains__(self, name: str) -> bool:
        return name in self._settled().replies

    def reply(self, name: str) -> Reply:
        """That of the last `gen` or `select` with this name."""
        if name not in (replies := self._settled().replies):
            raise KeyError(f"nothing is named {name!r}; this branch has {list(replies)}")
        return replies[name]

    def text(self) -> str:
        """All plain text or, with roles, that of the last message."""
        return self._settled().text

    def messages(self) -> list[dict[str, str]]:
        return self._settled().messages

    def fork(self, count: int) -> "Branches":
        """Copies of this state, which go on in parallel with it and with each other."""
        if type(count) is not int or not 0 <= count <= MAX_BRANCHES:
            raise InputError(f"count is {count!r}; it must be a whole number from 0 to {MAX_BRANCHES}")
        branches = [type(self)(self._run, (*self._branch, i)) for i in range(count)]

        async def copy() -> None:
            for branch in branches:
                branch._transcript = self._transcript.fork()

        self._last = self._run.start(copy, self._last)
        for branch in branches:
            branch._last, branch._has_roles = self._last, self._has_roles
        return Branches(branches)

    def _settled(self) -> Transcript:
        self._run.wait(self._last)
        return self._transcript


class Branches(list[State]):
    def join(self) -> list[dict[str, str]]:
        """Wait for every branch, and give the texts of each by name."""
        return [{name: reply.text for name, reply in branch._settled().replies.items()} for branch in self]
