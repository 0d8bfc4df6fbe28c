"""Gives freed memory back to the system.

Batches differ in size from step to step, and so do their logits. glibc serves blocks of up to 32 MiB from its
heap, where small objects that live longer come to lie between them. It returns only the heap's top by itself,
so the holes would stay resident, and under load they grow to several times the memory in use.
"""

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# Pages that were given back cost a fault when they are used again, so this is not done at every step.
PERIOD_S = 2.0


@contextmanager
def trimming() -> Iterator[None]:
    """Does nothing where the C library is not glibc."""
    trim, stopped = getattr(ctypes.CDLL(None), "malloc_trim", None), threading.Event()

    def run() -> None:
        while trim and not stopped.wait(PERIOD_S):
            trim(ctypes.c_size_t(0))

    threading.Thread(target=run, name="hicache-heap", daemon=True).start()
    try:
        yield
    finally:
        stopped.set()
