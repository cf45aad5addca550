"""Suspend Python's profiler hook for one call, through the interpreter's C API.

To unset the hook instead would have Python instrument all code anew.
"""

import ctypes
import sys
from collections.abc import Callable
from typing import Any, TypeVar

_Result = TypeVar("_Result")
_thread_state = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))
_suspend_hooks = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(
    ("PyThreadState_EnterTracing", ctypes.pythonapi)
)


def without_hooks(function: Callable[..., _Result], /, *args: Any) -> _Result:
    """Call a function with the profiler hook suspended, so that the hook does not slow it."""
    if sys.gettrace() is not None:  # A debugger would be suspended too.
        return function(*args)
    return sys.call_tracing(_suspending, (function, args))  # It undoes the suspension.


def _suspending(function: Callable[..., _Result], args: tuple[Any, ...]) -> _Result:
    _suspend_hooks(_thread_state())
    return function(*args)


SUSPENDING = _suspending.__code__  # The hook sees this code start, and never return.
