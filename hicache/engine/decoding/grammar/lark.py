"""Writes a grammar in llguidance's dialect of Lark.

A terminal is a regular language, in which `&` intersects and `~` negates. The lexer is greedy and never goes
back: while one terminal can take the next byte, a shorter one that has ended is forgotten. So text that
begins like its alternative is joined with what follows it, into one terminal.
"""

import itertools
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from hicache import InputError

MAX_RULES = 20_000
ANY_TEXT = "/(?s:.*)/"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def repeat(expression: str, least: int, most: int | None) -> str:
    if most is None:
        return f"{expression}{{{least},}}" if least else f"{expression}*"
    return f"{expression}{{{least},{most}}}" if most else '""'


def text_without(marker: str) -> str:
    return f"({ANY_TEXT} & ~({ANY_TEXT} {literal(marker)} {ANY_TEXT}))"


def split(text: str, specials: Mapping[str, int]) -> list[str | int]:
    """The special tokens that a text names, and the texts between them."""
    names = sorted((name for name in specials if name in text), key=len, reverse=True)
    parts = re.split(f"({'|'.join(map(re.escape, names))})", text) if names else [text]
    return [specials.get(part, part) for part in parts if part]


class Lark:
    """`specials` are the ids of the special tokens, by their names."""

    def __init__(self, specials: Mapping[str, int]) -> None:
        self._specials = specials
        self._lines: list[str] = []
        self._shared: dict[tuple[str, str], str] = {}
        self._count = 0

    def text(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    @contextmanager
    def undone_on_error(self) -> Iterator[None]:
        """Rules that were left half written may refer to some that will never be."""
        lines, shared, count = len(self._lines), len(self._shared), self._count
        try:
            yield
        except Exception:
            del self._lines[lines:]
            self._shared, self._count = dict(itertools.islice(self._shared.items(), shared)), count
            raise

    def name(self, prefix: str = "rule") -> str:
        self._count += 1
        if self._count > MAX_RULES:
            raise InputError(f"schema needs over {MAX_RULES:,} rules; make it smaller")
        return f"{prefix}_{self._count}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")

    def rule(self, body: str) -> str:
        return self._share("rule", body)

    def terminal(self, body: str) -> str:
        return self._share("TERMINAL", body)

    def frame(self, template: str, *terminals: str) -> str:
        """Text that a model's own form has around a value, with each terminal in place of a `%s`.

        The name of a special token stands for that token, and a `?` makes the character before it optional.
        """
        pieces: list[str | int] = []
        for text, terminal in itertools.zip_longest(template.split("%s"), terminals):
            for part in split(text, self._specials):
                pieces += [part] if isinstance(part, int) else with_options(part)
            pieces += [terminal] if terminal else []
        joined = []
        for is_token, group in itertools.groupby(pieces, lambda piece: isinstance(piece, int)):
            run = list(map(str, group))
            joined += [f"<[{token}]>" for token in run] if is_token else [self.terminal(" ".join(run))]
        return " ".join(joined) or '""'

    def _share(self, prefix: str, body: str) -> str:
        if re.fullmatch(rf"{prefix}_\d+", body):
            return body
        if (prefix, body) not in self._shared:
            self._shared[prefix, body] = self.name(prefix)
            self.define(self._shared[prefix, body], body)
        return self._shared[prefix, body]


def with_options(text: str) -> list[str]:
    """Literals, of which those that had a `?` after them are optional."""
    parts = re.split(r"(?s)(.)\?", text)
    return [literal(part) + "?" * (i % 2) for i, part in enumerate(parts) if part]
