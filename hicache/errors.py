"""The errors that callers can catch. A message names the value, the limit and the way out."""

from collections.abc import Sequence
from typing import Any


class HiCacheError(Exception):
    """The base of every error that hicache raises on purpose."""


class InputError(HiCacheError, ValueError):
    """A setting, a token or a call is wrong. Nothing was changed, and trying again will not help."""


class CacheFullError(HiCacheError):
    """Open leases hold the room that a step needs. Suspend or close one, and try again."""


class ClosedError(HiCacheError):
    """The cache, lease or step has already ended."""


class LoadError(HiCacheError):
    """A load failed under layerwise leases that were running. Discard their results, and resume them."""

    leases: Sequence[Any] = ()
    """The leases that it concerns."""


class RankError(HiCacheError):
    """Another rank has failed, or made other calls. Close the cache on every rank, and start again."""


def require_type(name: str, value: object, kind: Any, call: str) -> None:
    """Refuse a value that is not of a type, and show a right call.

    Code that runs for every step calls this only from an `except`, where it costs right calls nothing.
    """
    if not isinstance(value, kind):
        raise wrong_type(name, value, call) from None


def wrong_type(name: str, value: object, call: str) -> InputError:
    """Only a number is shown as it is, since text and lists may hold a prompt or a password."""
    found = repr(value) if isinstance(value, int | float | None) else f"of type {type(value).__name__}"
    return InputError(f"{name} is {found}; a right call is {call}")
