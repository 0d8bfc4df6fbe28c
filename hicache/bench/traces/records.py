"""One record of a file, and its fields as the types that they must have."""

import re
import reprlib
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

from hicache import InputError

NOT_UTF8 = re.compile("[\udc80-\udcff]")
"""What bytes of another encoding have become."""

_MAX_TOKENS = 2**31 - 1
_EXACT_FLOATS = 2**53
_WHOLE = re.compile(r"\s*-?[0-9]{1,19}\s*")
_DECIMAL = re.compile(r"\s*-?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?\s*")


@dataclass(frozen=True)
class Record:
    value: dict[str, Any]
    place: str
    """The file, the line and, where a line holds several, the record's number. For messages."""
    chars: int = 0

    def error(self, field: str, value: object, wanted: str) -> InputError:
        found = "missing" if value is None else reprlib.repr(value)
        return InputError(f"{self.place}: {field} is {found}; it must be {wanted}")

    def has(self, *fields: str) -> bool:
        """Whether any of them has a value."""
        return any(self.value.get(field) is not None for field in fields)

    def whole(self, field: str, least: int = 0, most: int = _MAX_TOKENS) -> int:
        value = unquoted(self.value.get(field))
        if type(value) not in (int, float) or not least <= value <= most or value % 1:
            raise self.error(field, value, f"a whole number from {least} to {most:,}")
        return int(value)

    def number(self, field: str) -> float:
        value = unquoted(self.value.get(field))
        if type(value) not in (int, float) or not abs(value) < _EXACT_FLOATS:
            raise self.error(field, value, "a number")
        return float(value)

    def ids(self, field: str) -> list[Hashable]:
        ids = self.value.get(field)
        if not isinstance(ids, list):
            raise self.error(field, ids, "a list with one id for each block")
        if not set(map(type, ids)) <= {int, str}:
            for i, id_ in enumerate(ids):
                # A larger float has lost digits, and may have become equal to another id.
                is_exact = type(id_) is float and id_ % 1 == 0 and abs(id_) < _EXACT_FLOATS
                if type(id_) not in (int, str) and not is_exact:
                    raise self.error(f"{field}[{i}]", id_, "a whole number or text")
        return ids

    def session(self) -> Hashable:
        """In a tuple, so that a name never equals the number that stands for a session without one."""
        name = self.value.get("session_id")
        if isinstance(name, list | dict):
            raise self.error("session_id", name, "text or a number")
        return None if name is None else (name,)

    def parts(self, field: str) -> Iterator["Record"]:
        """The objects in a list, each as a record of its own."""
        items = self.value.get(field)
        if not isinstance(items, list):
            raise self.error(field, items, "a list")
        for i, item in enumerate(items):
            if not isinstance(item, dict):
                raise self.error(f"{field}[{i}]", item, "an object")
            yield Record(item, f"{self.place}, {field}[{i}]")


def unquoted(value: Any) -> Any:
    """Databases export 64-bit integers as text, and in a table every number is text."""
    if not isinstance(value, str):
        return value
    return int(value) if _WHOLE.fullmatch(value) else float(value) if _DECIMAL.fullmatch(value) else value
