"""Moves bytes between the device, the host and a store. Decides nothing."""

from hicache.tiers.worker import Worker

__all__ = ["Worker"]
