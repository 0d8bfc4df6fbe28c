"""Numbers of bytes, as users write and read them."""

import re
from fractions import Fraction

from hicache.errors import InputError, require_type

_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgtp", 1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}
QUANTITY = re.compile(r"\s*([0-9]{1,30}(?:\.[0-9]{1,30})?)\s*([a-z]*)\s*")


def parse_bytes(name: str, value: object) -> int:
    """Read a number of bytes, such as 4096, "512MB" or "1.5GiB". `name` is the setting, for the error."""
    return read_bytes(name, value, "")


def format_bytes(size_bytes: int) -> str:
    require_type("size_bytes", size_bytes, int, "format_bytes(4096)")
    power = min(5, max(0, size_bytes.bit_length() - 1) // 10)
    return f"{size_bytes / 1024**power:.4g}{('B', 'KiB', 'MiB', 'GiB', 'TiB', 'PiB')[power]}"


def read_bytes(name: str, value: object, other_forms: str) -> int:
    """`other_forms` ends the error, for a setting that takes more than bytes."""
    if isinstance(value, int) and not isinstance(value, bool) and value >= 0:
        return value
    match = QUANTITY.fullmatch(value.lower()) if isinstance(value, str) else None
    if match and match[2] in _UNITS and (_UNITS[match[2]] > 1 or "." not in match[1]):
        return int(Fraction(match[1]) * _UNITS[match[2]])
    raise InputError(f"{name} is {value!r}; give bytes, such as 4096, '512MB' or '20GiB'{other_forms}")
