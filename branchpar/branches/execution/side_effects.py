"""What earlier calls in a mode have shown of the tasks: what they draw, and how deep they are."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ...core import trees
from ...core.cache import BoundedCache
from ...core.each import Call
from ...core.state.reads import Reads
from ...core.summary import Depth
from . import executor_hook

_MOST_MODES = 64


@dataclass
class SideEffects:
    """What the tasks do in one mode, by task index.

    Attributes:
        is_new: Whether no call has ended yet.
        draws: The random generators that each task advances. None until known.
        calls: How many there have been that could have used threads.
        is_behind: Whether a device lagged behind the host, so the next call counts operations.
        threads: If some are deep, the tasks for each thread. The caller's come first.
        proposal: The same, until the next call has shown that they share no Python state.
        reads: Meanwhile, what each task's Python code has used.
        conflict: Why deep tasks have to stay on one thread.
        python_backward: The tasks whose backward runs Python code.
    """

    is_new: bool = True
    draws: dict[int, set[Hashable]] | None = None
    calls: int = 0
    is_behind: bool = False
    threads: list[list[int]] | None = None
    proposal: list[list[int]] | None = None
    reads: Sequence[Reads] = ()
    conflict: str | None = None
    python_backward: set[int] = field(default_factory=set)

    @property
    def considers_threads(self) -> bool:
        return self.is_behind or self.proposal is not None or self.threads is not None

    @property
    def depth(self) -> Depth | None:
        return Depth(self.conflict) if self.threads is not None or self.conflict else None


class SideEffectsCache:
    """The side effects of each recent mode."""

    def __init__(self) -> None:
        self._by_mode: BoundedCache[SideEffects] = BoundedCache(_MOST_MODES)
        self.latest = SideEffects()

    def of(self, leaves: Iterable[Any], switches: Hashable) -> SideEffects:
        """Return those of a call with these arguments, of tasks with these settings."""
        # A profile runs the tasks in ways of its own, which say nothing about the usual calls.
        mode = mode_of(leaves), switches, executor_hook.current() is None
        effects = self._by_mode.get_or_make(mode, SideEffects)
        self.latest = effects if mode[-1] else self.latest
        return effects


def mode_of(leaves: Iterable[Any]) -> Hashable:
    """Return what may decide what a task does, apart from its own settings."""
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch.is_autocast_enabled("cuda"),
        *map(_kind_of, leaves),
    )


def leaves_of(calls: Sequence[Call]) -> Sequence[Any]:
    """Return the arguments of all calls, those of a call that all tasks share only once."""
    if calls and calls[0] is calls[-1]:
        return trees.leaves_of_call(calls[0])
    return [leaf for call in calls for leaf in trees.leaves_of_call(call)]


def _kind_of(leaf: Any) -> tuple[Any, ...]:
    if isinstance(leaf, Tensor):
        return leaf.dtype, leaf.device, leaf.requires_grad
    return type(leaf), isinstance(leaf, int | float) and bool(leaf)
