"""Issue a call's tasks out of their listed order: the CPU's last, or on several threads.

Tasks that fill a launch queue get threads after three calls. The first sees a device lag behind
the host, the second counts operations, and the third watches the Python state that tasks share.
"""

import threading
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch

from ...core import fallback, switches, trees
from ...core.each import Call
from ...core.placement import is_accelerator
from ...core.runtime import streams
from ...core.runtime.generators import advanced, generator_states
from ...core.state.reads import Reads
from ...core.state.shared import SharedState
from . import depth, workers
from .executor_hook import Follower
from .history import CallHistory
from .plan import Plan, Task

_MOST_THREADS = 32


class Reordering:
    """Issues the tasks of one call with the CPU's last or on threads, where that is safe.

    Args:
        task_streams: The stream that each task runs on.
        issue_task: Runs one task's actions, given its index and an optional wrapper for its call.
    """

    def __init__(
        self,
        plan: Plan,
        history: CallHistory,
        task_streams: Sequence[torch.Stream | None],
        issue_task: Callable[[int, Follower | None], None],
    ) -> None:
        self.plan, self.history = plan, history
        self.task_streams, self.issue_task = task_streams, issue_task
        self.follower: Follower | None = None
        self.errors: dict[int, BaseException] = {}
        self.last_allowed = len(plan.tasks)
        needed = (index for index, later in enumerate(plan.dependents) if later)
        self.issued = {index: threading.Event() for index in needed}

    def issue(self, calls: Sequence[Call], *, considers_threads: bool) -> None:
        if not considers_threads:
            self.run_as_planned()
        elif self.history.threads is None or self.history.draws is None:
            self.measure_depth(calls)
        else:
            self.run_reordered(self.history.draws, self.history.threads)
        if self.errors:
            index = min(self.errors, key=lambda i: (isinstance(self.errors[i], Exception), i))
            try:
                raise self.errors[index]
            finally:
                self.errors.clear()  # Their tracebacks lead back here, and hold tensors.

    def run_as_planned(self) -> None:
        if self.history.draws is None or self.plan.host == "listed":
            self.learn_draws()
        else:
            self.run_reordered(self.history.draws, None)

    def measure_depth(self, calls: Sequence[Call]) -> None:
        """Run the tasks under a tracer, to propose threads or to check an earlier proposal."""
        history, proposal = self.history, self.history.proposal
        shared = SharedState([self.reached_by(indices, calls) for indices in proposal or ()])
        workloads = [depth.Workload(shared) for _ in self.plan.tasks]
        self.follower = lambda index, work, _: workloads[index].measure(work)
        self.run_as_planned()
        if self.errors or history.draws is None:
            return
        groups = depth.threads_for(self.plan.tasks, workloads, history.draws)
        history.is_behind, history.proposal = False, None
        history.conflict = depth.conflict_in(workloads, history.draws) if groups else None
        if history.conflict is not None:
            switches.logger.debug("deep tasks stay on one thread: %s", history.conflict)
        elif groups == proposal:
            history.threads = groups
            switches.logger.debug("threads by the depth of the tasks: %s", groups)
        elif proposal is None:
            history.proposal, history.reads = groups, [workload.reads for workload in workloads]

    def reached_by(self, indices: list[int], calls: Sequence[Call]) -> tuple[list[Any], Reads]:
        """Return these tasks' functions and arguments, and what their code was seen to use."""
        tasks, reads = self.plan.tasks, Reads()
        for index in indices:
            reads.update(self.history.reads[index])
        return trees.leaves([(tasks[i].run, tasks[i].reaches, calls[i]) for i in indices]), reads

    def learn_draws(self) -> None:
        """Issue the tasks in their listed order, and note which generators each advances."""
        draws, after = {}, generator_states(self.plan.devices)
        for index, task in enumerate(self.plan.tasks):
            self.run_in_order([index])
            before, after = after, generator_states(self.plan.devices)
            draws[index] = advanced(before, after)
            if task.leads:
                draws[index].discard(task.device)
            elif task.traits.has_rnn_dropout:  # Such draws move no generator.
                draws[index].add(task.device)
        if not self.errors:
            self.history.draws = draws

    def run_reordered(self, draws: depth.Draws, threads: list[list[int]] | None) -> None:
        """Issue the tasks out of their listed order, or on threads.

        Tasks that share state, a stream or a random generator keep their listed order.
        """
        tasks, uses = self.plan.tasks, [set(drawn) for drawn in draws.values()]
        groups = threads or []
        if threads is not None:  # A device's own thread may draw from its generator as it likes.
            uses.append(set(map(depth.queue_of, tasks)))
        else:
            for index, task in enumerate(tasks if self.plan.host == "threads" else ()):
                uses[index].update(filter(None, [self.task_streams[index]]))
                uses[index].update([depth.CALLER] * task.traits.replays_graphs)
            groups = depth.groups_of(tasks, uses)
            self.run_in_order(sorted(early := _leading(tasks, groups, draws)))
            groups = list(filter(None, ([i for i in group if i not in early] for group in groups)))

        before = generator_states(self.plan.devices)
        if threads is None and self.plan.host != "threads":
            self.run_in_order(_cpu_last(tasks, groups))
        elif groups:
            shares = filter(None, (groups[n::_MOST_THREADS] for n in range(_MOST_THREADS)))
            jobs = [
                (partial(self.run_in_order, share), [tasks[index].device for index in share])
                for share in (sorted(chain(*share)) for share in shares)
            ]
            with streams.near(self.plan.devices):
                workers.run_together(jobs, self.cancel)
        if advanced(before, generator_states(self.plan.devices)).difference(*uses):
            self.history.draws, self.history.threads, self.history.calls = None, None, 0
            fallback.warn(
                "a branch drew random numbers, which it did not do on an earlier call in this "
                "mode, so this call's draws may not be in the plain loop's order. Later ones are."
            )

    def cancel(self) -> None:
        self.last_allowed = -1
        for event in self.issued.values():
            event.set()

    def run_in_order(self, indices: Iterable[int]) -> None:
        for index in indices:
            try:
                for need in self.plan.tasks[index].needs:
                    self.issued[need].wait()
                # After an error, earlier tasks still run: the loop would have raised theirs.
                if index < self.last_allowed:
                    self.issue_task(index, self.follower)
            except BaseException as error:
                self.errors[index] = error
                self.last_allowed = min(self.errors) if self.last_allowed >= 0 else -1
                if not isinstance(error, Exception):
                    self.cancel()
            if index in self.issued:
                self.issued[index].set()


def _leading(tasks: Sequence[Task], groups: Sequence[list[int]], draws: depth.Draws) -> set[int]:
    """Return the tasks to run first: graph replays, and tasks that must precede their CPU draws."""
    early: set[int] = set()
    for group in groups:
        last = max((i for i in group if tasks[i].leads and draws[i]), default=-1)
        early.update(i for i in group if tasks[i].leads or i < last)
    return early


def _cpu_last(tasks: Sequence[Task], groups: Sequence[list[int]]) -> list[int]:
    """Order the tasks so that the CPU's, which block the host, and their dependents come last."""
    group_of = {index: group for group in groups for index in group}
    late = {i for g in groups if not any(is_accelerator(tasks[i].device) for i in g) for i in g}
    for index, group in sorted(group_of.items()):
        if not late.isdisjoint(tasks[index].needs):
            late.update(member for member in group if member >= index)
    return sorted(group_of, key=lambda index: (index in late, index))
