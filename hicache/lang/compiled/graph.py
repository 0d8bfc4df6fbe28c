"""A program's calls, and what each of them waits for."""

from collections.abc import Callable
from dataclasses import dataclass, field

from hicache.lang.compiled.blanks import fill
from hicache.lang.expressions import Gen, Select
from hicache.lang.transcript import Prompt


@dataclass(frozen=True)
class Call:
    number: int
    """That of the blank for its reply."""
    part: Gen | Select
    prompt: Prompt
    needs: list[int]
    """The blanks of its prompt, in their order there."""

    def known_prompt(self, value_of: Callable[[int], str | None]) -> Prompt:
        """Its prompt, up to the first blank that has no value."""
        known = []
        for role, template in self.prompt:
            text, is_whole = fill(template, value_of)
            known.append((role, text))
            if not is_whole:
                break
        return tuple(known)


@dataclass
class Graph:
    arguments: list[str]
    """Those that vary. They have the first blanks."""
    calls: dict[int, Call] = field(default_factory=dict)
    additions: list[list[Call]] = field(default_factory=list)
    """The calls of each `+=`, in the order in which the function came to them."""
    end: str | None = None
    """Where and why the trace ended before the function did."""

    def __str__(self) -> str:
        names = dict(enumerate(self.arguments))
        lines = []
        for place, call in enumerate(self.calls.values(), 1):
            names[call.number] = f"#{place}"
            needs = ", ".join(names[number] for number in call.needs) or "nothing"
            lines.append(f"#{place} {type(call.part).__name__.lower()}({call.part.name!r}) needs {needs}")
        return "\n".join([*lines, f"The rest is interpreted: {self.end}"] if self.end else lines)
