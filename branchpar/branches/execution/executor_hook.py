"""The hook through which ``profile`` observes the executor, or makes it run tasks one by one."""

import abc
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Literal

import torch
from torch import Tensor

from ...core.each import Call
from ...core.per_thread import PerThread
from ...core.runtime import streams
from ...core.runtime.observation import current_observer
from .plan import Plan

# As the user's settings say; as the plain loop; or as eager tasks, one at a time.
Way = Literal["usual", "loop", "turns"]
# Wraps the call of a task. It gets the task's index, a function that runs it, and its tensors.
Follower = Callable[[int, Callable[[], Any], Sequence[Tensor]], Any]
_hook: "PerThread[ExecutorHook | None]" = PerThread(None)


class ExecutorHook(abc.ABC):
    """Lets a profile listen to the executor.

    ``owner`` is the innermost module or trainer that is scheduling work.
    """

    def __init__(self, way: Way) -> None:
        self.way = way
        self.owner: Any = None

    def listening(self) -> AbstractContextManager[None]:
        return _hook.set_to(self)

    @contextmanager
    def inside(self, owner: Any) -> Iterator[None]:
        previous, self.owner = self.owner, owner
        try:
            yield
        finally:
            self.owner = previous

    @abc.abstractmethod
    def follow(
        self, plan: Plan, calls: Sequence[Call], home: torch.device | None
    ) -> Follower | None:
        """Called before a plan runs. Return a function to wrap each task's call, or None."""

    @abc.abstractmethod
    def mark(self, phase: str) -> None:
        """Record that the running task, a model's training step, begins the named phase."""


def current() -> ExecutorHook | None:
    return _hook.value


def way() -> Way:
    hook = _hook.value
    return "usual" if hook is None else hook.way


def is_how_it_usually_runs() -> bool:
    """Tell whether this is a normal call, and not a traced warm-up or a profile's trial run."""
    return (current_observer() is None or streams.is_capturing()) and way() == "usual"


def mark(phase: str) -> None:
    if (hook := _hook.value) is not None:
        hook.mark(phase)
