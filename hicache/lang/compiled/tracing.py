"""Runs a program's function with no backend, and notes the calls that it would make."""

import traceback
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from hicache.lang.backend import Reply
from hicache.lang.compiled.blanks import NotKnownYet, Unknown, blank, blanks_in, has_traces
from hicache.lang.compiled.graph import Call, Graph
from hicache.lang.expressions import Gen, Select
from hicache.lang.run import Run
from hicache.lang.state import State
from hicache.lang.transcript import Answer, Tell, Transcript

MAX_CALLS = 4096
"""A loop that waits for some reply would never end on blanks."""
_PACKAGE = Path(__file__).parents[1]


def trace(body: Callable[..., Any], arguments: list[str]) -> Graph:
    graph = Graph(arguments)
    blanks = {name: blank(number) for number, name in enumerate(arguments)}
    try:
        body(_TracedState(cast(Run, _Tracer(graph))), **blanks)
    except (NotKnownYet, Exception) as error:
        # A blank can cause any error, as in int() or range(). One that is real is raised in the run.
        why = str(error) if isinstance(error, NotKnownYet) else f"it raises {type(error).__name__}"
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if not Path(frame.filename).is_relative_to(_PACKAGE)]
        graph.end = f"{why}, at line {own[0].lineno} of {own[0].name}" if own else why
    return graph


class _Tracer:
    """Stands in for a `Run`. No step waits, so each is done at once."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def wait(self, step: None) -> None:
        """Every step has ended."""

    def start(self, work: Callable[[], Awaitable[None]], after: None) -> None:
        with suppress(StopIteration):
            next(work().__await__())

    def answerer(self) -> Answer:
        graph, addition = self._graph, list[Call]()
        graph.additions.append(addition)

        async def note(transcript: Transcript, part: Gen | Select, tell: Tell) -> Reply:
            if has_traces(repr(part)):
                raise NotKnownYet(f"the settings of {str(part.name)!r} are not known yet")
            if len(graph.calls) == MAX_CALLS:
                raise NotKnownYet(f"it makes more than {MAX_CALLS:,} calls")
            prompt, number = transcript.prompt, len(graph.arguments) + len(graph.calls)
            needs = dict.fromkeys(need for _, text in prompt for need in blanks_in(text))
            graph.calls[number] = call = Call(number, part, prompt, list(needs))
            addition.append(call)
            return Reply(blank(number))

        return note


class _TracedState(State):
    def __getitem__(self, name: str) -> str:
        return super().reply(name).text

    def reply(self, name: str) -> Reply:
        raise NotKnownYet("it looks at a reply that is not known yet")

    def text(self) -> str:
        return _guarded(super().text())

    def messages(self) -> list[dict[str, str]]:
        return [message | {"content": _guarded(message["content"])} for message in super().messages()]


def _guarded(text: str) -> str:
    return Unknown(text) if has_traces(text) else text
