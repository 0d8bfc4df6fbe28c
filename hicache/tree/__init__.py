"""Decides what matches, is evicted and moves. Touches no bytes."""
