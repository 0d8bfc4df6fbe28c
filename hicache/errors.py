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
