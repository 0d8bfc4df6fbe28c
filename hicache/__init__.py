"""A tiered KV cache for LLM serving."""

from hicache.errors import CacheFullError, ClosedError, HiCacheError, InputError
from hicache.spec import FullAttention, ModelSpec, RecurrentState, SlidingWindow

__all__ = [
    "CacheFullError",
    "ClosedError",
    "FullAttention",
    "HiCacheError",
    "InputError",
    "ModelSpec",
    "RecurrentState",
    "SlidingWindow",
]
