"""Intercept the torch operations of the user's code, with a dispatch mode or a function mode."""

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
    """The dispatch mode that passes each operation to a listener. Enter it with ``traced_by``."""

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
        # Pause the profiler hook: no user code runs here, and to watch ours would take most of a
        # warm-up. Any quick C callable will do. None would have Python instrument all code anew.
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
                # Inference mode does not decompose these, which would hide a sync inside them.
                with internals.pushed(self):
                    return op.info.composite(*args, **op.kwargs)
            if getattr(func, "namespace", None) == "profiler":
                return op.run()
            return self._listener(op)


@contextmanager
def traced_by(listener: Callable[[Op], Any], *, sees_compiled_code: bool = True) -> Iterator[None]:
    """Call ``listener(op)`` in place of each torch operation in the block, and use its result.

    With ``sees_compiled_code``, ``torch.compile``d code runs eagerly. Torch has only one switch for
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
    """A function mode that runs ``listener(function, args, kwargs)`` for each torch API call.

    Some calls read values without any operation. But torch's transformer layers leave their fast
    path under any function mode, so it is used only where such a read is possible.
    """

    def __init__(self, listener: Callable[[Any, Any, dict[str, Any]], Any]) -> None:
        super().__init__()
        self._listener = listener

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return self._listener(func, args, kwargs or {})
