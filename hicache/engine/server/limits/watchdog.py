"""Tells a thread that hangs from one that is in a long step.

A step computes, or spins while it waits for a GPU, so its thread uses processor time. A thread that uses none
waits for something that is not coming. One can also hang while it spins, which only a generous timeout shows.
Time is counted in looks, so a process that was suspended does not wake up to find itself hung.
"""

import threading
import time
from collections.abc import Callable

LOOK_S = 1.0
BLOCKED_S = 20
STEP_TIMEOUT_S = 300
# A thread that polls in its sleep uses less of a processor than this, and a step on a crowded machine more.
_WORKING_PART = 0.02


class Watchdog:
    def __init__(self, timeout_s: int) -> None:
        self._timeout_s = timeout_s
        self._beats = -1
        self._cpu_s: float | None = None
        self._step_s = self._blocked_s = 0.0

    def look(self, beats: int, cpu_s: float | None) -> str | None:
        """Call every `LOOK_S`, with a count that the thread raises as it goes. Returns why it seems hung."""
        blocked = False
        if cpu_s is not None and self._cpu_s is not None:
            blocked = cpu_s - self._cpu_s < _WORKING_PART * LOOK_S
        in_same_step = beats == self._beats
        self._step_s = self._step_s + LOOK_S if in_same_step else 0
        self._blocked_s = self._blocked_s + LOOK_S if in_same_step and blocked else 0
        self._beats, self._cpu_s = beats, cpu_s
        if self._blocked_s >= BLOCKED_S:
            return (
                f"the engine has been blocked for over {BLOCKED_S:g} s; see the log, and restart the server"
            )
        if self._step_s >= self._timeout_s:
            return (
                f"the engine has been in one step for over {self._timeout_s:g} s; "
                "restart the server, and raise --step-timeout if its steps do take so long"
            )
        return None


def processor_clock(thread: threading.Thread) -> Callable[[], float | None]:
    """Reads the processor time of a thread that is alive now. It gives None where the system cannot tell."""
    if thread.ident is None or not hasattr(time, "pthread_getcpuclockid"):
        return lambda: None
    clock = time.pthread_getcpuclockid(thread.ident)

    def read() -> float | None:
        try:
            return time.clock_gettime(clock)
        except OSError:  # The thread has ended.
            return None

    return read
