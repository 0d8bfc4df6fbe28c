"""The device and host tiers: their arenas, the plans that copy them, and the executors of those plans."""
