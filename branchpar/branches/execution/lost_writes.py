"""Raise if a write to an object's tensor cannot be passed on between devices.

``objects.call_with`` finds writes by a tensor's count of them. A write through ``.data``, or that
of ``batch_norm`` to its statistics, is not counted, and shows only in the values. To read those
after each task would make the devices take turns, so they are read once, after the last.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ...core import internals, objects, trees
from ...core.each import Call
from ...core.placement import is_plain
from ...core.runtime import streams

_LOST = (
    "a tensor inside an argument was changed by a write that torch does not count, as through "
    ".data or by batch_norm. The argument is copied to another device, so that write would be "
    "lost.\nWrite to the tensor itself under torch.no_grad(), or make it a buffer of the branch."
)


class WriteCheck:
    """Makes the tasks' calls, and compares the tensors of their moved objects before and after."""

    def __init__(self) -> None:
        self._are_unchanged: list[Tensor] = []  # A boolean for each tensor, on its device.

    def call_with(
        self,
        function: Callable[..., Any],
        call: Call,
        by_id: Mapping[int, Any],
        device: torch.device | None,
        copied: objects.Copied,
    ) -> Any:
        """Call a function through ``objects.call_with``, and queue the comparisons."""
        may_move = device is not None and not trees.is_flat(call)
        originals = set(map(id, objects.tensors_inside(call))) if may_move else ()
        # A capture cannot read values, and follows eager calls that were checked.
        if not originals or streams.is_capturing() or internals.under_transform():
            return objects.call_with(function, call, by_id, device, copied)

        def compared(*args: Any, **kwargs: Any) -> Any:
            tensors = filter(is_plain, objects.tensors_inside((args, kwargs)))
            # The copies, and those originals of which another task has a copy.
            moved = [t for t in tensors if id(t) not in originals or id(t) in copied]
            with _unobserved():
                before = [(t, objects.writes_to(t), t.clone()) for t in moved]
            result = function(*args, **kwargs)
            with _unobserved():
                for tensor, writes, values in before:
                    if writes is not None and writes == objects.writes_to(tensor):
                        self._are_unchanged.append(_is_equal(tensor, values))
            return result

        return objects.call_with(compared, call, by_id, device, copied)

    def raise_if_lost(self) -> None:
        """Raise if a write went uncounted. If any tensor was compared, it waits for its device."""
        if self._are_unchanged:
            with _unobserved():
                if not all(self._are_unchanged):
                    raise RuntimeError(_LOST)


def checked_call(function: Callable[..., Any], call: Call, device: torch.device | None) -> Any:
    """Call one function with its objects on a device, and raise if a write to them was lost."""
    check = WriteCheck()
    result = check.call_with(function, call, {}, device, {})
    check.raise_if_lost()
    return result


@contextmanager
def _unobserved() -> Iterator[None]:
    """Hide the comparison from tracers, which would take it for the user's read of a value."""
    with internals.without_dispatch_modes(), internals.without_function_modes(), torch.no_grad():
        yield


def _is_equal(now: Tensor, before: Tensor) -> Tensor:
    if (now.shape, now.dtype, now.device) != (before.shape, before.dtype, before.device):
        return torch.tensor(False, device="cpu")
    return ((now == before) | ((now != now) & (before != before))).all()  # NaN stays NaN.
