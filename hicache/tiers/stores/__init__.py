"""Where pages outlive the process: disk, Redis and Mooncake, behind one small protocol."""

from hicache.tiers.stores.protocol import Spans, Store, views
from hicache.tiers.stores.url import open_store, redact

__all__ = ["Spans", "Store", "open_store", "redact", "views"]
