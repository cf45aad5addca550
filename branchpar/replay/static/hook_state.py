"""Find out whether the hooks that a captured forward has registered can fire more than once.

The loop makes such a hook anew in each call. A recording keeps the one from its capture, which is
only the same if firing leaves it as it was.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ...core import internals
from ...core.state.kinds import is_users_module
from ...core.state.reads import Reads
from ...core.state.snapshot import Snapshot
from ...core.state.walker import Place, Walk


class HookWatch:
    """Notices if a function that autograd calls removes a hook, or changes what it closes over."""

    def __init__(self) -> None:
        self.has_changed = False
        self._running: FrameType | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        with internals.profiling(self._on_event):
            yield

    def _on_event(self, frame: FrameType, event: str, _: Any) -> None:
        if event == "call" and frame.f_code is RemovableHandle.remove.__code__:
            self.has_changed = True
        elif event == "call" and self._running is None and _is_users(frame):
            self._running, self._cells = frame, _cells_of(frame)
            values = frame.f_locals.values()  # The guards see to the modules.
            roots = [(x, Place(None, "")) for x in values if not isinstance(x, Tensor | nn.Module)]
            self._state = Snapshot(Walk(roots, Reads((object,))).state)
        elif event == "return" and frame is self._running:
            is_same = list(map(id, _cells_of(frame))) == list(map(id, self._cells))
            self.has_changed |= not is_same or not self._state.holds()
            self._running = None


def _is_users(frame: FrameType) -> bool:
    return is_users_module(frame.f_globals.get("__name__"))


def _cells_of(frame: FrameType) -> list[Any]:
    return list(map(frame.f_locals.get, frame.f_code.co_freevars))
