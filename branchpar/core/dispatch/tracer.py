"""Intercept the torch operations of the user's code."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, Literal

import torch

from .. import internals
from ..per_thread import Shared
from .compiled import following_compiled_code, users_autocast_cache
from .modes import Tracer
from .ops import Op

_eager_stance = Shared(partial(torch.compiler.set_stance, "force_eager"))


@contextmanager
def traced_by(
    listener: Callable[[Op], Any], *, compiled: Literal["whole", "inside", "off"] = "whole"
) -> Iterator[None]:
    """Call ``listener(op)`` in place of each torch operation in the block, and use its result.

    Args:
        compiled: What it sees of ``torch.compile``d code: each graph as a ``CompiledOp``, or only
            the operations inside that are left to torch. "off" runs that code as it is written, on
            all threads and with other draws, so it is only for a call whose results are dropped.
    """
    internals.check_tracing()
    with ExitStack() as stack:
        if compiled == "off":
            with suppress(RuntimeError):  # Inside compiled code, the stance is fixed.
                stack.enter_context(_eager_stance.held())
        tracer = Tracer(listener, sees_inside=compiled == "inside")
        with internals.pushed(tracer), following_compiled_code():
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
        with (
            torch.autograd.set_multithreading_enabled(False),
            users_autocast_cache.set_to(cached or users_autocast_cache.value),
        ):
            yield
    finally:
        torch.set_autocast_cache_enabled(cached)
