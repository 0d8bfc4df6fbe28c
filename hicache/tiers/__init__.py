"""Moves bytes between the device, the host and a store. Decides nothing.

The worker is imported when it is first used, since it needs torch and the stores do not.
"""

from typing import TYPE_CHECKING

__all__ = ["Worker"]

if TYPE_CHECKING:
    from hicache.tiers.worker import Worker
else:

    def __getattr__(name: str) -> object:
        if name != "Worker":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from hicache.tiers.worker import Worker

        return Worker
