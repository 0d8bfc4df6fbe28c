"""The limits of sessions and pins. cpp/tree/eviction/hints.hpp keeps them, and scores their pages."""

from hicache.errors import InputError

IDLE_S = 1800.0
MOST_SESSIONS = 65536
MOST_PINS = 1024
_LONGEST_NAME = 1024
_LONGEST_PIN_S = 86400


def session_key(name: object) -> bytes:
    if not isinstance(name, str):
        raise InputError(f"session is {type(name).__name__}; give text")
    if len(name) > _LONGEST_NAME:
        raise InputError(f"session has {len(name)} characters; give at most {_LONGEST_NAME}")
    return name.encode("utf-8", "surrogatepass")


def check_ttl(ttl_s: object) -> None:
    if not isinstance(ttl_s, int | float) or not 0 < ttl_s <= _LONGEST_PIN_S:
        raise InputError(f"ttl_s is {ttl_s!r}; give seconds above 0, up to {_LONGEST_PIN_S}")
