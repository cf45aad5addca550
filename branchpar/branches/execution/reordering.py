"""Issue a call's tasks out of their listed order: the CPU's last, or on several threads.

Deep tasks get threads in three steps, a call each. One sees that a device lags behind the host.
The next counts the tasks' operations. The third watches the Python state that they share.
"""

import threading
from collections.abc import Hashable, Iterable, Sequence
from functools import partial
from itertools import chain
from typing import Any, Protocol

import torch

from ...core import fallback, switches, trees
from ...core.each import Call
from ...core.runtime import generators, streams
from ...core.state.reads import Reads
from ...core.state.shared import SharedState
from . import host_order, workers
from .plan import Plan
from .schedule import Action, Schedule
from .side_effects import SideEffects

_MOST_THREADS = 32
# The calls that look for a lag. A first one may set things up, and tasks may grow later.
_LOOKS = frozenset({1, 2, 64, 1024, 16384})


class CallState(Protocol):
    """The part of the executor's state that reordering needs."""

    plan: Plan
    schedule: Schedule
    calls: Sequence[Call]
    effects: SideEffects
    measure: Any

    def go_through(self, actions: Iterable[Action]) -> None: ...

    @property
    def task_streams(self) -> list[torch.Stream | None]: ...


def is_in_listed_order(plan: Plan, effects: SideEffects) -> bool:
    """Count a call, and tell whether it simply issues its tasks one after another."""
    is_listed = plan.host == "listed"
    if not plan.may_thread:
        return is_listed or not workers.can_reorder()
    is_settled = effects.draws is not None and not effects.considers_threads
    if is_listed and is_settled and effects.calls + 1 not in _LOOKS:
        effects.calls += 1
        return True
    if not workers.is_unnoticed():
        return is_listed or not workers.can_reorder()
    effects.calls += 1
    return False


class Reordering:
    """Issues the tasks of one call."""

    def __init__(self, execution: CallState) -> None:
        self.execution, self.plan, self.effects = execution, execution.plan, execution.effects
        self.may_thread = self.plan.may_thread and workers.is_unnoticed()
        is_due = self.effects.calls in _LOOKS and not self.effects.considers_threads
        self.looks = self.may_thread and is_due and switches.is_on("threads")
        self.errors: dict[int, BaseException] = {}
        self.last_allowed = len(self.plan.tasks)
        needed = (index for index, later in enumerate(self.plan.dependents) if later)
        self.issued = {index: threading.Event() for index in needed}

    def issue(self) -> None:
        effects, draws = self.effects, self.effects.draws
        if draws is None:
            self.learn_draws()
            effects.calls = min(effects.calls, 1)
        elif self.may_thread and effects.threads is not None:
            self.run_reordered(draws, effects.threads)
        elif self.may_thread and effects.considers_threads:
            self.consider_threads(draws)
        else:
            self.run_as_planned(draws)
        self.raise_first_error()

    def run_as_planned(self, draws: host_order.Draws) -> None:
        if self.plan.host == "listed":
            self.run_in_order(range(len(self.plan.tasks)))
        else:
            self.run_reordered(draws, None)

    def consider_threads(self, draws: host_order.Draws) -> None:
        """Count the operations and propose threads, or watch the state for those proposed."""
        from .workload import Workload, measuring  # Only deep tasks need the tracer.

        effects, proposal = self.effects, self.effects.proposal
        shared = SharedState([*map(self.reached_by, proposal or ())])
        workloads = [Workload(shared) for _ in self.plan.tasks]
        self.execution.measure = lambda index: measuring(workloads[index])
        self.run_as_planned(draws)
        if self.errors or effects.draws is not draws:
            return
        groups = host_order.threads_for_depth(self.plan.tasks, workloads, draws)
        effects.is_behind, effects.proposal = False, None
        effects.conflict = host_order.conflict_in(workloads, draws) if groups else None
        if effects.conflict is not None:
            switches.logger.debug("deep tasks stay on one thread: %s", effects.conflict)
        elif groups == proposal:
            effects.threads = groups
            switches.logger.debug("threads by the depth of the tasks: %s", groups)
        elif proposal is None:
            effects.proposal, effects.reads = groups, [workload.reads for workload in workloads]

    def reached_by(self, indices: list[int]) -> tuple[list[Any], Reads]:
        tasks, calls = self.plan.tasks, self.execution.calls
        roots = [(tasks[index].run, tasks[index].reaches, calls[index]) for index in indices]
        reads = Reads()
        for index in indices:
            reads.update(self.effects.reads[index])
        return trees.leaves(roots), reads

    def generator_states(self) -> dict[Hashable, Hashable]:
        return generators.generator_states(self.plan.devices)

    def learn_draws(self) -> None:
        draws, after = {}, self.generator_states()
        for index, task in enumerate(self.plan.tasks):
            self.run_in_order([index])
            before, after = after, self.generator_states()
            draws[index] = generators.advanced(before, after)
            if task.leads:
                draws[index].discard(task.device)
            elif task.traits.has_rnn_dropout:  # Such draws move no generator.
                draws[index].add(task.device)
        if not self.errors:
            self.effects.draws = draws

    def run_reordered(self, draws: host_order.Draws, threads: list[list[int]] | None) -> None:
        """Issue the tasks out of their listed order, or on threads.

        Tasks that share state, a stream or a random generator keep their listed order.
        """
        tasks, uses = self.plan.tasks, [set(drawn) for drawn in draws.values()]
        groups = threads or []
        if threads is not None:  # A device's own thread may draw from its generator as it likes.
            uses.append(set(map(host_order.queue_of, tasks)))
        else:
            for index, task in enumerate(tasks if self.plan.host == "threads" else ()):
                stream = self.execution.task_streams[index]
                uses[index].update(host_order.uses_on_threads(task, stream))
            groups = host_order.groups_of(tasks, uses)
            self.run_in_order(sorted(early := host_order.leading(tasks, groups, draws)))
            groups = list(filter(None, ([i for i in group if i not in early] for group in groups)))

        before = self.generator_states()
        if threads is None and self.plan.host != "threads":
            self.run_in_order(host_order.cpu_last(tasks, groups))
        elif groups:
            shares = [sorted(chain(*groups[n::_MOST_THREADS])) for n in range(_MOST_THREADS)]
            jobs = [
                workers.WorkerJob(
                    partial(self.run_in_order, share), [tasks[i].device for i in share]
                )
                for share in filter(None, shares)
            ]
            with streams.near(self.plan.devices):
                workers.run_together(jobs, self.cancel)
        if generators.advanced(before, self.generator_states()).difference(*uses):
            self.effects.draws, self.effects.threads, self.effects.calls = None, None, 0
            fallback.warn(
                "a branch drew random numbers, which it did not do on its first call in this "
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
                    self.execution.go_through(self.execution.schedule.by_task[index])
                    self.look_for_lag(index)
            except BaseException as error:
                self.errors[index] = error
                self.last_allowed = min(self.errors) if self.last_allowed >= 0 else -1
                if not isinstance(error, Exception):
                    self.cancel()
            if index in self.issued:
                self.issued[index].set()

    def look_for_lag(self, index: int) -> None:
        is_last = index + 1 == len(self.plan.tasks)  # It holds up no other task.
        if self.looks and not is_last and (stream := self.execution.task_streams[index]):
            self.effects.is_behind = host_order.is_behind(stream)
            self.looks = not self.effects.is_behind

    def raise_first_error(self) -> None:
        if self.errors:
            index = min(self.errors, key=lambda i: (isinstance(self.errors[i], Exception), i))
            try:
                raise self.errors[index]
            finally:
                self.errors.clear()  # Their tracebacks lead back here, and hold tensors.
