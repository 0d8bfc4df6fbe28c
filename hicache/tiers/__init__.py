"""Moves bytes between the device, the host and a store. Decides nothing."""
