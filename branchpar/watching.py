"""The base of the dispatch modes that watch a user's code."""

import threading
from contextlib import ExitStack, suppress
from typing import Any

import torch

from . import internals

_lock = threading.Lock()


class Watching(internals.TorchDispatchMode):
    """Compiled code runs as it is written while any thread is inside one of these.

    Otherwise ``torch.compile`` would give that code up for good, or raise if it has ``fullgraph``.
    """

    _entered = 0
    _stance = ExitStack()

    def __enter__(self) -> Any:
        with _lock:
            if not Watching._entered:
                with suppress(RuntimeError):  # Inside compiled code, the stance is fixed.
                    Watching._stance.enter_context(torch.compiler.set_stance("force_eager"))
            Watching._entered += 1
        return super().__enter__()

    def __exit__(self, *details: Any) -> None:
        try:
            super().__exit__(*details)
        finally:
            with _lock:
                Watching._entered -= 1
                if not Watching._entered:
                    Watching._stance.close()
