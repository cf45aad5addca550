"""Record when the host works on each branch, and how the branches depend on one another."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from ctypes import c_int32
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...branches.execution import workers
from ...branches.execution.executor_hook import ExecutorHook, Follower, Way
from ...branches.execution.plan import Plan, Result
from ...core import internals, trees
from ...core.each import Call
from ...core.runtime import streams
from ...core.runtime.blame import nodes_between
from ...core.runtime.observation import current_observer


def now() -> float:
    return time.perf_counter()


class Thread(NamedTuple):
    ident: int
    native: int

    @classmethod
    def current(cls) -> "Thread":
        return cls(threading.get_ident(), threading.get_native_id())

    def is_traced_as(self, number: int) -> bool:
        """Tell whether ``number``, a thread id in the profiler's trace, refers to this thread.

        The profiler uses the native id of a thread that it knows, or else 32 bits of ``ident``.
        """
        return number == self.native or abs(c_int32(number).value) == abs(c_int32(self.ident).value)


class Key(NamedTuple):
    """Identifies a branch, by the object that runs it and its name there."""

    owner: Any
    part: Hashable


@dataclass
class Interval:
    """A span of time that one host thread spent on one phase of a branch."""

    key: Key
    phase: str
    device: torch.device | None
    thread: Thread
    start: float
    end: float


@dataclass
class Branch:
    """Records a branch's device, the branches that it depends on, and the bytes that it moves.

    Attributes:
        traffic: The bytes of its inputs and outputs with their gradients, by the branch on the
            other side, if any, and that side's device.
        stages: How many devices it is spread over.
        copied: The bytes that cross devices. A copy that serves several branches counts once.
    """

    key: Key
    device: torch.device | None
    needs: list[Key]
    follows: Key | None
    is_pinned: bool
    stages: int = 1
    traffic: Counter[tuple[Key | None, torch.device | None]] = field(default_factory=Counter)
    copied: int = 0


class Stopwatch(ExecutorHook):
    """Times the host's work on each branch in one step. Nested branches count toward their parent.

    Attributes:
        rounds: With ``maps``, a list of branches for each call that ran any.
    """

    def __init__(self, way: Way, *, maps: bool = False) -> None:
        super().__init__(way)
        self.intervals: list[Interval] = []
        self.rounds: list[list[Branch]] = []
        self.start = self.end = now()
        self.is_checkpointed = False
        self._maps = maps
        self._open: dict[Thread, Interval] = {}
        self._in_forward: set[Thread] = set()

    def run(self, step: Callable[[], Any]) -> "Stopwatch":
        with self.listening():
            self.start = now()
            step()
            self.end = now()
        self._close_all()
        return self

    def running(self) -> Key | None:
        """Return the branch that this thread works on, or whose model's backward it runs."""
        interval = self._open.get(Thread.current())
        if interval is None and internals.in_backward():
            interval = next(filter(None, map(self._open.get, list(self._in_forward))), None)
        return interval.key if interval else None

    def _begin(self, key: Key, phase: str, device: torch.device | None) -> None:
        thread = Thread.current()
        last = self._open.get(thread)
        if last is None or (last.key, last.phase) != (key, phase):
            self._close(thread)
            self._open[thread] = Interval(key, phase, device, thread, now(), 0.0)

    def _close(self, thread: Thread) -> None:
        if (interval := self._open.pop(thread, None)) is not None:
            interval.end = now()
            self.intervals.append(interval)

    def _close_all(self) -> None:
        for thread in list(self._open):
            self._close(thread)

    def mark(self, phase: str) -> None:
        if (interval := self._open.get(Thread.current())) is not None:
            self._begin(interval.key, phase, interval.device)

    def follow(
        self, plan: Plan, calls: Sequence[Call], home: torch.device | None
    ) -> Follower | None:
        is_recorded = current_observer() is not None or streams.is_capturing()
        is_inner = Thread.current() in self._in_forward or internals.in_backward()
        if self.owner is None or is_inner or is_recorded:
            return None
        self.is_checkpointed |= (
            internals.in_custom_function() or internals.under_users_saved_tensor_hooks()
        )
        keys = [None if task.name is None else Key(self.owner, task.name) for task in plan.tasks]
        chart = _Chart(plan, keys, calls, home) if self._maps and any(keys) else None
        if chart is not None:
            self.rounds.append(list(chart.branches.values()))

        def follower(index: int, work: Callable[[], Any], tensors: Sequence[Tensor]) -> Any:
            if (key := keys[index]) is None:
                return work()
            result = self._time(key, plan.tasks[index].device, work, tensors)
            if chart is not None:
                chart.note_result(index, result)
            return result

        return follower

    def _time(
        self, key: Key, device: torch.device | None, work: Any, tensors: Sequence[Tensor]
    ) -> Any:
        thread, first_node = Thread.current(), internals.next_node_number()
        self._in_forward.add(thread)
        self._begin(key, "forward", device)
        try:
            result = work()
        finally:
            self._close(thread)
            self._in_forward.discard(thread)
        outputs = trees.tensors_in(result)
        if nodes := set(nodes_between(outputs, tensors, first_node)):
            self._time_backward(key, device, nodes, {tensor.grad_fn for tensor in outputs} & nodes)
        return result

    def _time_backward(
        self, key: Key, device: torch.device | None, nodes: set[Any], heads: set[Any]
    ) -> None:
        """Add hooks that time the backward of a branch's autograd nodes.

        Autograd runs the latest node first, so a branch's nodes come in one piece.

        Each thread numbers its nodes separately, so with threads every node needs a hook.
        """

        def enter(_: Any) -> None:
            internals.after_backward(self._close_all)  # The last node may never run.
            self._begin(key, "backward", device)

        def leave(*_: Any) -> None:
            self._close(Thread.current())

        inner = [node for node in nodes if not hasattr(node, "variable")]  # Not a weight's own.
        is_mixed = workers.is_beside_other_threads()
        for node in inner if is_mixed else heads:
            node.register_prehook(enter)
        for node in inner if is_mixed else sorted(inner, key=internals.node_number)[:1]:
            node.register_hook(leave)


class _Chart:
    """Records the dependencies between one plan's branches, and the bytes that they exchange."""

    def __init__(
        self,
        plan: Plan,
        keys: Sequence[Key | None],
        calls: Sequence[Call],
        home: torch.device | None,
    ) -> None:
        self._plan, self._home = plan, home
        self._copies: set[Hashable] = set()
        self._wishes: dict[int, list[tuple[int, Result]]] = {}
        self.branches: dict[int, Branch] = {}
        latest: dict[int, Key] = {}  # By its first, the latest member of a team.
        for index, (task, key) in enumerate(zip(plan.tasks, keys, strict=True)):
            if key is not None:
                first = index if task.follows is None else task.follows
                needs = [keys[need] for need in task.needs[: -1 if task.takes_turn else None]]
                needs = [*needs, latest.get(first)]
                is_pinned = isinstance(task.lane, torch.Stream)
                self.branches[index] = Branch(
                    key,
                    task.device,
                    list(filter(None, needs)),
                    latest.get(first),
                    is_pinned,
                    len(set(task.stages)) or 1,
                )
                latest[first] = key
                self._take(index, None, calls[index])
            for leaf in trees.leaves(calls[index]):
                if isinstance(leaf, Result):
                    self._wishes.setdefault(leaf.task, []).append((index, leaf))

    def _take(self, index: int, source: int | None, tree: Any) -> None:
        other = None if source is None else self.branches[source].key
        for tensor in trees.tensors_in(tree):
            self.branches[index].traffic[other, tensor.device] += _size(tensor)
            self._count_copy(index, source, tensor, self._plan.tasks[index].destination)

    def _count_copy(self, index: int, source: int | None, tensor: Tensor, target: Any) -> None:
        if target not in (None, tensor.device) and (source, id(tensor), target) not in self._copies:
            self._copies.add((source, id(tensor), target))
            self.branches[index].copied += _size(tensor)

    def note_result(self, index: int, result: Any) -> None:
        outputs = [result] if index in self._plan.outputs else []
        for user, wish in self._wishes.get(index, ()):
            if user in self.branches:
                self._take(user, index, wish.select(result))
            else:
                outputs.append(wish.select(result))
        for tensor in trees.tensors_in(outputs):
            self.branches[index].traffic[None, self._home] += _size(tensor)
            self._count_copy(index, index, tensor, self._home)


def _size(tensor: Tensor) -> int:
    size = sum(part.numel() * part.element_size() for part in internals.dense_parts(tensor))
    return size * (2 if tensor.requires_grad and torch.is_grad_enabled() else 1)
