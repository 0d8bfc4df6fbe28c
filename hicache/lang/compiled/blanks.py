"""What stands in a trace for text that is not known yet: an argument, or a reply.

A blank is a mark inside an ordinary string, so it survives `+`, `join` and f-strings.
"""

import re
import secrets
from collections.abc import Callable
from typing import Any, NoReturn

# No real text has these digits. They outlast `upper` and `json.dumps`, which show a mark to be damaged.
_DIGITS = str(secrets.randbits(128))
_MARK = re.compile(f"\ue000b{_DIGITS}:(\\d+)\ue001")
_READS = ("bool", "len", "iter", "contains", "getitem", "hash", "eq", "ne", "lt", "le", "gt", "ge", "mul")


class NotKnownYet(BaseException):
    """Ends a trace. It is no `Exception`, so that a program's own handlers let it through."""


class Unknown(str):
    """Text with blanks in it, which can be joined to other text, but not looked at."""

    def __add__(self, other: Any) -> Any:
        return Unknown("".join([self, other])) if isinstance(other, str) else NotImplemented

    def __radd__(self, other: Any) -> Any:
        return Unknown("".join([other, self])) if isinstance(other, str) else NotImplemented

    def __format__(self, spec: str) -> str:
        return _refuse_reading() if spec else str(self)


def _refuse_reading(*_: Any, **__: Any) -> NoReturn:
    raise NotKnownYet("it looks at text that is not known yet")


for _name in [*(f"__{name}__" for name in _READS), *(name for name in dir(str) if name[0] != "_")]:
    setattr(Unknown, _name, _refuse_reading)


def blank(number: int) -> Unknown:
    return Unknown(f"\ue000b{_DIGITS}:{number}\ue001")


def has_traces(text: str) -> bool:
    """Whether any blank, whole or damaged, has gone into it."""
    return _DIGITS in text


def blanks_in(text: str) -> list[int]:
    if has_traces(_MARK.sub("", text)):
        raise NotKnownYet("it changes text that is not known yet")
    return [int(number) for number in _MARK.findall(text)]


def fill(text: str, value_of: Callable[[int], str | None]) -> tuple[str, bool]:
    """The text up to its first blank that has no value, and whether that is all of it."""
    pieces = _MARK.split(text)
    for place in range(1, len(pieces), 2):
        if (value := value_of(int(pieces[place]))) is None:
            return "".join(pieces[:place]), False
        pieces[place] = value
    return "".join(pieces), True
