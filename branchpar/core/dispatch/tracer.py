"""The one dispatch mode. It shows a listener each operation of the user's code."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .. import internals
from ..per_thread import Shared
from ..state.reads import is_watched
from .ops import Op

_eager_stance = Shared(partial(torch.compiler.set_stance, "force_eager"))


class Tracer(internals.DispatchMode):
    """Use it through ``traced_by``."""

    supports_higher_order_operators = True

    def __init__(self, listener: Callable[[Op], Any]) -> None:
        super().__init__()
        self._listener = listener

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Or ``torch.compile`` would give up for good on the code that it meets here.

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if types or getattr(func, "namespace", None) != "aten" or not is_watched():
            return self._dispatch(func, types, args, kwargs)
        # None of the user's code runs here, and to watch ours would take most of a warm-up. Any
        # quick callable in C will do, where None would have Python instrument all code anew.
        watch = sys.getprofile()
        try:
            sys.setprofile(slice)
            return self._dispatch(func, types, args, kwargs)
        finally:
            sys.setprofile(watch)

    def _dispatch(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any] | None) -> Any:
        with internals.without_function_modes():  # They are not to see the listener's own calls.
            op = Op(func, args, kwargs)
            if op.info.composite is not None and not types:
                # Inference mode hands these over whole, which would hide a wait inside them.
                with internals.pushed(self):
                    return op.info.composite(*args, **op.kwargs)
            if getattr(func, "namespace", None) == "profiler":
                return op.run()
            return self._listener(op)


@contextmanager
def traced_by(listener: Callable[[Op], Any], *, sees_compiled_code: bool = True) -> Iterator[None]:
    """Inside, ``listener(op)`` is called in place of each operation, and returns its result.

    With ``sees_compiled_code``, compiled code runs as it is written. Torch has only one switch for
    that, which holds for all threads.
    """
    internals.check_tracing()
    with ExitStack() as stack:
        if sees_compiled_code:
            with suppress(RuntimeError):  # Inside compiled code, the stance is fixed.
                stack.enter_context(_eager_stance.held())
        with internals.pushed(Tracer(listener)):
            yield


@contextmanager
def on_this_thread() -> Iterator[None]:
    """Run backward on the calling thread, and cast weights afresh under autocast.

    cuDNN's plans and cuBLAS's handles belong to a thread, so a warm-up has to use the thread that
    will capture. A cached cast would be left out of a graph, and go stale.
    """
    cached = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        torch.set_autocast_cache_enabled(cached)


class FunctionTracer(TorchFunctionMode):
    """Shows ``listener(function, args, kwargs)`` the calls of torch's Python API.

    Some of them read values without any operation. But torch's transformer layers leave their fast
    path under any function mode, so it is used only where such a read is possible.
    """

    def __init__(self, listener: Callable[[Any, Any, dict[str, Any]], Any]) -> None:
        super().__init__()
        self._listener = listener

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return self._listener(func, args, kwargs or {})
