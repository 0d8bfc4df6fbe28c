"""Raises an exception between two bytecodes of a call, as Ctrl-C can."""

import gc
import sys
from collections import Counter


class Interrupts:
    """Each `run` is cut short at another point of the calling thread, until `exhausted`.

    A bytecode that runs many times is a point on its first `visits` only. Of every `stride` points, one
    is used.
    """

    def __init__(self, error=KeyboardInterrupt, visits=1, stride=1):
        self.exhausted = False
        self.count = 0
        self._error = error
        self._visits = visits
        self._stride = stride
        self._used = set()

    def run(self, call):
        """Return whether the exception came out of the call."""
        visited, before = Counter(), self.count

        def trace(frame, event, _):
            frame.f_trace_opcodes = "/tests/" not in frame.f_code.co_filename
            if event == "opcode":
                place = frame.f_code, frame.f_lasti
                visited[place] += 1
                if visited[place] <= self._visits and (place, visited[place]) not in self._used:
                    self._used.add((place, visited[place]))
                    if len(self._used) % self._stride == 0:
                        self.count += 1
                        raise self._error
            return trace

        outer = sys.gettrace()
        sys._getframe().f_trace_opcodes = True  # Python 3.12 reports no opcodes unless this came first.
        gc.disable()  # Python would swallow an exception in the callbacks of a collection.
        try:
            sys.settrace(trace)
            call()
        except self._error:
            return True
        finally:
            sys.settrace(outer)
            gc.enable()
            self.exhausted = self.count == before
        return False
