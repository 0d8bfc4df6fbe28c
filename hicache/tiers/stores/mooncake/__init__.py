"""Mooncake Store. store.py is the place to start."""

from hicache.tiers.stores.mooncake.store import MooncakeStore

__all__ = ["MooncakeStore"]
