"""Triton kernels for the work on the cache, and their check at start. Only `check` does without Triton."""
