"""Paged attention in Triton, and its check at start. Only `attention` and `programs` import Triton."""
