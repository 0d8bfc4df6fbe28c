"""A tiered KV cache for LLM serving."""

from hicache.cache import HiCache
from hicache.errors import CacheFullError, ClosedError, HiCacheError, InputError, LoadError, RankError
from hicache.learned_state import PolicyKeeper
from hicache.spec import FullAttention, ModelSpec, RecurrentState, SlidingWindow
from hicache.tiers import Worker
from hicache.tiers.stores import Store
from hicache.tiers.stores.page_store import PageStore, Scope
from hicache.tree import Event, Hit, HostIndex, Index, Lease, Mailbox, PageTable, Step
from hicache.uploads import upload

__all__ = [
    "CacheFullError",
    "ClosedError",
    "Event",
    "FullAttention",
    "HiCache",
    "HiCacheError",
    "Hit",
    "HostIndex",
    "Index",
    "InputError",
    "Lease",
    "LoadError",
    "Mailbox",
    "ModelSpec",
    "PageStore",
    "PageTable",
    "PolicyKeeper",
    "RankError",
    "RecurrentState",
    "Scope",
    "SlidingWindow",
    "Step",
    "Store",
    "Worker",
    "upload",
]
