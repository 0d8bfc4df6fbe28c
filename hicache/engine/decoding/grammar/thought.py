"""The free text in which a model reasons before its answer. A grammar binds only after it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hicache.engine.decoding.grammar.lark import Lark, literal, split, text_without, with_options

FINAL = "<|channel|>final<|message|>"
"""What comes before gpt-oss's answer."""
EBNF_ROOT = "hicache_reply"


@dataclass(frozen=True)
class Thought:
    opening: str
    end: str
    """The marker that its text cannot hold."""
    opened: bool = False
    """The prompt has opened it. If not, the model may leave it out."""
    before: str = "\n?"
    after: str = "\n?\n?"
    """These two are templates for what stands around it."""

    @property
    def closing(self) -> str:
        return self.end + self.after

    def lark(self, lark: Lark) -> str:
        start = "" if self.opened else self.before + self.opening
        return (
            f"({lark.frame(f'{start}%s{self.closing}', text_without(self.end))}){'' if self.opened else '?'}"
        )

    def ebnf(self, text: str, specials: Mapping[str, int]) -> str:
        """A user's grammar with a new root, `EBNF_ROOT`."""

        def frame(template: str) -> str:
            parts = split(template, specials)
            return " ".join(f"Token({p})" if isinstance(p, int) else " ".join(with_options(p)) for p in parts)

        start = "" if self.opened else frame(self.before + self.opening)
        thought = f"({start} hicache_thought {frame(self.closing)}){'' if self.opened else '?'}"
        free = "[^]*" if self.end in specials else f"TagDispatch(excludes=({literal(self.end)},))"
        final = frame(FINAL) if self is HARMONY else ""
        return f"{text}\n{EBNF_ROOT} ::= {thought} {final} root\nhicache_thought ::= {free}"


HARMONY = Thought("<|channel|>analysis<|message|>", "<|end|>", before="", after="<|start|>assistant")


def thought_of(given: Mapping[str, Any] | None) -> Thought | None:
    """`given` has `open`, `close` and `opened`, or only the `family` gpt_oss."""
    if not given:
        return None
    if given.get("family") == "gpt_oss":
        return HARMONY
    return Thought(given["open"], given["close"].strip(), given["opened"])
