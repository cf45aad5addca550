"""The dispatch mode and the function mode that pass torch's operations to a listener."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, enable_reentrant_dispatch

from .. import internals
from ..per_thread import PerThread
from ..state.reads import is_watched
from ..state.suspension import without_hooks
from .ops import Op, info_of

# The device types for which an operation around this one has had its arguments cast.
_already_cast = PerThread(frozenset[str]())


class Tracer(internals.DispatchMode):
    """The dispatch mode that passes each operation to a listener. Enter it with ``traced_by``.

    With ``sees_inside``, it gets the operations that compiled code leaves to torch, not that code.
    """

    supports_higher_order_operators = True

    def __init__(self, listener: Callable[[Op], Any], *, sees_inside: bool = False) -> None:
        super().__init__()
        self.listener, self.sees_inside = listener, sees_inside

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Or ``torch.compile`` would give up for good on the code that it meets here.

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if types or not is_watched.value or not info_of(func).is_aten:
            return self._dispatch(func, types, args, kwargs)
        # No user code runs here, and to watch ours would take most of a warm-up.
        return without_hooks(self._dispatch, func, types, args, kwargs)

    def _dispatch(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any] | None) -> Any:
        with internals.without_function_modes():  # They are not to see the listener's own calls.
            op = Op(func, args, kwargs)
            if op.info.composite is not None and not types:
                # Inference mode does not decompose these, which would hide a sync inside them.
                with _autocast_inside(func), internals.pushed(self):
                    return op.info.composite(*args, **op.kwargs)
            if getattr(func, "namespace", None) == "profiler":
                return op.run()
            if types or not op.info.has_inner_casts:  # A subclass's queries pass no dispatcher.
                return self.listener(op)
            with _autocast_inside(func):
                return self.listener(op)


@contextmanager
def _autocast_inside(operator: Any) -> Iterator[None]:
    """Let autocast reach the operations that this one calls. Torch turns it off inside a mode."""
    with enable_reentrant_dispatch():
        kinds = set(filter(torch.is_autocast_enabled, ("cpu", "cuda"))) - _already_cast.value
    cast = {kind for kind in kinds if internals.has_autocast_kernel(operator, kind)}
    with ExitStack() as stack, _already_cast.set_to(_already_cast.value | cast):
        for kind in kinds - cast:
            stack.callback(torch.set_autocast_enabled, kind, torch.is_autocast_enabled(kind))
            torch.set_autocast_enabled(kind, True)
        yield


class FunctionTracer(TorchFunctionMode):
    """A function mode that runs ``listener(function, args, kwargs)`` for each torch API call.

    Some calls read values without any operation. But torch's transformer layers leave their fast
    path under any function mode, so it is used only where such a read is possible.
    """

    def __init__(self, listener: Callable[[Any, Any, dict[str, Any]], Any]) -> None:
        super().__init__()
        self.listener = listener

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return self.listener(func, args, kwargs or {})


class WarmUpTracer(FunctionTracer):
    """A function mode that only the traced calls have, and that compiled code must not notice."""
