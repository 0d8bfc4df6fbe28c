"""Raises an exception at a chosen point inside hicache, as a signal or a failed allocation would."""

import gc
import inspect
import sys
from pathlib import Path

import hicache
from tests.rig.executor import SimExecutor

PACKAGE = str(Path(hicache.__file__).parent)


class Interrupt(BaseException):
    """Like `KeyboardInterrupt`, which would stop pytest if it got away."""


def interrupted(call, point, error=Interrupt):
    """Make the call, with `error` raised at the `point`-th entry to a function or a line of hicache.

    Returns whether it got that far. The call may still have returned, if it took the error for a failed copy.
    What a simulated executor runs meanwhile does not count: on a real one, that is in other threads.
    """
    left, raised = point, None

    def trace(frame, event, _):
        nonlocal left, raised
        if event == "call" and not (frame.f_code.co_filename.startswith(PACKAGE) and _is_callers(frame)):
            return None
        # A generator is also entered to be finalized, and Python ignores an exception there.
        enters = event == "call" and not frame.f_code.co_flags & inspect.CO_GENERATOR
        if (enters or event == "line") and (left := left - 1) == 0:
            raised = error()
            raise raised
        return trace

    before = sys.gettrace()
    gc.disable()  # The finalizers that it runs would use up points, and a seed would not replay.
    sys.settrace(trace)
    try:
        call()
    except BaseException as caught:
        if caught is not raised:
            raise
    finally:
        sys.settrace(before)
        gc.enable()
    return raised is not None


def _is_callers(frame):
    while frame := frame.f_back:
        if frame.f_code is SimExecutor.step.__code__:
            return False
        if frame.f_code is interrupted.__code__:
            break
    return True
