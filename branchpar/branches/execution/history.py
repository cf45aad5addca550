"""Remember what earlier calls showed about a plan's tasks, to decide on reordering and threads.

A *deep* task fills its device's launch queue and blocks the host, so other devices start late.
A few calls look for a device that lags. Only if one does is ``reordering.py`` needed.
"""

import time
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ...core import internals, switches, trees
from ...core.cache import BoundedCache
from ...core.each import Call
from ...core.placement import plural_of
from ...core.runtime import streams
from . import executor_hook

_MOST_MODES = 64
# The calls that look for a lag. A first one may set things up, and tasks may grow later.
_LOOKS = frozenset({1, 2, 64, 1024, 16384})
_PACE_LOOKS = frozenset({4, 65, 1025, 16385})
_LAG = 1e-3  # Seconds. A full queue takes longer than this to drain.


@dataclass(frozen=True)
class Depth:
    """Reports that tasks fill a GPU's launch queue, and any conflict that rules out threads."""

    conflict: str | None

    def note(self, noun: str) -> str:
        start = f"The {plural_of(noun)} are deep"
        if self.conflict is None:
            return f"{start}, so each device or given stream gets a thread."
        return f"{start}, but share a thread and so overlap little: {self.conflict}."


@dataclass
class CallHistory:
    """What earlier calls with the same modes and argument types showed about a plan's tasks.

    Attributes:
        is_new: Whether no call has ended yet.
        was_paired: Whether a call has joined two chunks of one sample, to watch them.
        python_backward: The tasks whose backward runs Python code.
        draws: The random generators that each task advances. None until that matters.
        calls: How many calls could have used threads.
        is_behind: Whether a device lagged behind the host, so the next call counts operations.
        threads: If some tasks are deep, the tasks for each thread. The caller's come first.
        proposal: A candidate for ``threads``, until a call shows that no Python state is shared.
        reads: While there is a proposal, what each task's Python code has used.
        conflict: Why deep tasks have to stay on one thread.
    """

    is_new: bool = True
    was_paired: bool = False
    python_backward: set[int] = field(default_factory=set)
    draws: dict[int, set[Hashable]] | None = None
    calls: int = 0
    is_behind: bool = False
    threads: list[list[int]] | None = None
    proposal: list[list[int]] | None = None
    reads: Sequence[Any] = ()
    conflict: str | None = None

    @property
    def considers_threads(self) -> bool:
        return self.is_behind or self.proposal is not None or self.threads is not None

    @property
    def depth(self) -> Depth | None:
        return Depth(self.conflict) if self.threads is not None or self.conflict else None

    def is_time_to_look(self) -> bool:
        """Count a call that could use threads, and tell whether it should check for GPU lag."""
        is_due = self.calls + 1 in _LOOKS and not self.considers_threads
        if is_due and not threads_go_unnoticed():
            return False
        self.calls = 1 if self.is_new else self.calls + 1
        return is_due and switches.is_on("threads")


class HistoryByMode:
    """Keeps a ``CallHistory`` for each recent combination of torch modes and argument types."""

    def __init__(self) -> None:
        self._by_mode: BoundedCache[CallHistory] = BoundedCache(_MOST_MODES)
        self.latest = CallHistory()

    def of(self, calls: Sequence[Call], settings: Hashable) -> CallHistory:
        """Return the history for calls with these argument types and settings, or a new one."""
        # A profile runs the tasks in ways of its own, which say nothing about the usual calls.
        is_usual = executor_hook.current() is None
        history = self._by_mode.get_or_make((mode_of(calls), settings, is_usual), CallHistory)
        self.latest = history if is_usual else self.latest
        return history


def mode_of(calls: Sequence[Call]) -> Hashable:
    """Return a key of the grad and autocast modes, and of the arguments' types and devices."""
    if calls and calls[0] is calls[-1]:  # All tasks share one call.
        leaves = trees.leaves_of_call(calls[0])
    else:
        leaves = [leaf for call in calls for leaf in trees.leaves_of_call(call)]
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch.is_autocast_enabled("cuda"),
        *map(_kind_of, leaves),
    )


def _kind_of(leaf: Any) -> tuple[Any, ...]:
    if isinstance(leaf, Tensor):
        return leaf.dtype, leaf.device, leaf.requires_grad
    return type(leaf), isinstance(leaf, int | float) and bool(leaf)


def is_behind(stream: torch.Stream) -> bool:
    """Wait briefly for a stream that was just given a task, and tell whether it is still busy.

    If it is not, the host sets the pace, and threads would only compete for the interpreter.
    """
    deadline = time.perf_counter() + _LAG
    while not stream.query():
        if time.perf_counter() > deadline:
            return True
    return False


class Pace:
    """Looks on a few eager calls whether the GPUs or the host set the pace, for advice."""

    def __init__(self) -> None:
        self._calls = 0
        self._gpus_lag: bool | None = None

    def after_call(self, devices: Iterable[torch.device]) -> None:
        self._calls += 1
        if self._calls not in _PACE_LOOKS or streams.is_capturing():
            return
        if gpus := list(filter(streams.can_capture, devices)):
            current = (torch.accelerator.current_stream(device.index) for device in gpus)
            self._gpus_lag = all(map(is_behind, current))

    def advice(self, remedy: str) -> str:
        if self._gpus_lag:
            return "The GPU lags behind the host, so replay would gain little."
        condition = " and batches are small" if self._gpus_lag is None else ""
        return f"Faster, if shapes repeat{condition}: {remedy}."


def can_reorder() -> bool:
    """Tell whether tasks may run out of their listed order, or on other threads.

    Modes and saved-tensor hooks belong to one thread, and checkpoints also count on the order.
    """
    return not (
        internals.under_dispatch_mode()
        or internals.under_function_mode()
        or internals.saved_tensor_hooks() is not None
        or streams.is_capturing()
    )


def threads_go_unnoticed() -> bool:
    """Tell whether automatic threads are safe here, with no effect on hooks, modes or autograd."""
    return can_reorder() and not (
        not internals.can_trace()  # Only a trace shows which tasks may have threads.
        or internals.in_backward()
        or internals.in_custom_function()
        or internals.has_global_module_hooks()
        or internals.has_global_optimizer_hooks()
        or internals.is_watching_calls()
    )
