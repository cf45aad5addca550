"""Run models one by one, each on its own device, with one copy of the shared data on each."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, compress
from operator import or_
from typing import Any

import torch
from torch import Tensor

from ..branches.execution import executor_hook
from ..branches.execution.executor import execute
from ..branches.execution.history import Depth, HistoryByMode, Pace
from ..branches.execution.plan import Plan, Task
from ..branches.execution.stand_ins import ArgumentMover
from ..branches.module_index import ModuleIndex
from ..branches.traits import Traits, traits_of
from ..core import internals, trees
from ..core.each import Call, Each, call_for, check_fit, split_tensors
from ..core.placement import CPU, is_accelerator
from ..core.runtime import generators
from ..core.runtime.blame import add_note
from .learner import Job, Learner, Outcome

Work = Mapping[int, Callable[[Call], Outcome]]


class EagerTrainer:
    """Runs the models eagerly, in order. No step synchronizes, so GPUs overlap without streams."""

    def __init__(self, learners: Sequence[Learner], is_own: Iterable[bool]) -> None:
        """Take all models, and the mask of those that this rank runs."""
        self._learners = learners
        self._models = {learner.name: learner.model for learner in learners}
        self._share = dict(compress(self._models.items(), is_own))
        self._share_index = ModuleIndex(self._share) if len(self._share) < len(learners) else None
        self.names = tuple(self._models)
        self.module_index = ModuleIndex(self._models)
        self._histories, self.pace = HistoryByMode(), Pace()
        self._loss_traits: dict[int, Traits] = {}
        self.locate()

    def locate(self) -> None:
        """Look up each model's device again, since the user may have moved or changed it."""
        if not self.module_index.is_of(self._models):
            self.module_index = ModuleIndex(self._models)
        self.module_index.refresh()
        for learner, device in zip(self._learners, self.module_index.locations, strict=True):
            learner.device = device
        spreads = self.module_index.spreads
        self.accelerators = generators.in_order([*self.module_index.locations, *chain(*spreads)])
        devices = [device for device in self.module_index.locations if device is not None]
        devices = devices or [next(self._learners[0].model.parameters()).device]
        # Losses that were gathered on the CPU would make every step wait for the GPU.
        self.home = next(filter(is_accelerator, devices), devices[0])

    def _may_have_moved(self) -> bool:
        """Tell whether ``locate`` must run: always, or under ``shard`` if local models changed."""
        if self._share_index is None:
            return True
        if self._share_index.is_of(self._share):
            return self._share_index.refresh()
        self._share_index = ModuleIndex(self._share)
        return True

    def split(self, call: Call, indices: Sequence[int]) -> tuple[dict[int, Call], set[int]]:
        """Split a call's arguments by model. Also return the ids of the tensors that all share."""
        args, kwargs = call
        # Splitting for all models is quicker unless few of them run.
        are_most = 2 * len(indices) > len(self.names)
        if not kwargs and are_most and (rows := split_tensors(args, self.names)):
            return {i: (rows[i], {}) for i in indices}, {id(x) for x in args if type(x) is Tensor}
        for leaf in trees.leaves(call, (Each,)):
            if isinstance(leaf, Each):
                check_fit(leaf, self.names, "model")
        common: set[int] = set()

        def note(tensor: Tensor) -> Tensor:
            common.add(id(tensor))
            return tensor

        return {index: call_for(*call, self.names, index, note) for index in indices}, common

    def run_plainly(
        self, job: Job, call: Call, chosen: Iterable[int], instead: Work | None = None
    ) -> dict[int, Outcome]:
        """Train, evaluate or predict with the chosen models, or call their entry in ``instead``."""
        if self._may_have_moved():
            self.locate()
            generators.separate(self.accelerators)
        work = {index: partial(self._learners[index].run, job) for index in chosen}
        outcomes = self.run({**work, **(instead or {})}, call, job, may_thread=not instead)
        self.pace.after_call(self.accelerators)
        return outcomes

    def run(
        self, work: Work, call: Call, kind: Hashable, *, may_thread: bool = False
    ) -> dict[int, Outcome]:
        """Call each model's function in order. ``kind`` separates work whose draws may differ."""
        learners = [self._learners[index] for index in sorted(work)]
        if len(devices := {learner.device for learner in learners}) == 1:
            call = _with_stacks_on(learners[0].device, call)
        calls, common = self.split(call, [learner.index for learner in learners])
        supply = _Supply(learners, calls, common)
        runs = [partial(supply.lend, learner, work[learner.index]) for learner in learners]
        if (listener := executor_hook.current()) is not None:
            with listener.inside(self):
                follow = listener.follow(
                    self._plan(learners, runs, calls), list(calls.values()), None
                )
            if follow is not None:
                runs = [partial(follow, position, run, ()) for position, run in enumerate(runs)]
        if len(set(filter(None, devices))) > 1 and any(map(is_accelerator, devices)):
            # The executor knows when models may change places or threads.
            plan = self._plan(learners, runs, calls)
            traits = tuple(task.traits for task in plan.tasks)
            if may_thread and None not in devices and not any(t.is_compiled for t in traits):
                plan = replace(plan, may_thread=True)
            mode = (kind, *work), self.module_index.switches(), self.module_index.locations, traits
            history = self._histories.of((), mode)
            outcomes = execute(plan, [((), {})] * len(runs), history, home=None)
        else:
            outcomes = list(map(_run_as, learners, runs))
        supply.mover.raise_if_write_was_lost()
        return {learner.index: outcome for learner, outcome in zip(learners, outcomes, strict=True)}

    def _plan(
        self,
        learners: Sequence[Learner],
        runs: Sequence[Callable[[], Outcome]],
        calls: Mapping[int, Call],
    ) -> Plan:
        tasks: list[Task] = []
        firsts: dict[int, int] = {}
        team_of = {index: team[0] for team in self.module_index.teams for index in team}
        for position, (learner, run) in enumerate(zip(learners, runs, strict=True)):
            first = firsts.setdefault(team_of[learner.index], position)
            follows = None if first == position else first
            how: Any = {"follows": follows, "noun": "model", "traits": self._traits_of(learner)}
            reaches = learner.model, learner.loss, calls[learner.index]
            tasks.append(Task(run, learner.name, learner.device, reaches=reaches, **how))
        has_cpu = any(learner.device == CPU for learner in learners)
        return Plan(tuple(tasks), tuple(range(len(tasks))), "cpu last" if has_cpu else "listed")

    def _traits_of(self, learner: Learner) -> Traits:
        if (of_loss := self._loss_traits.get(id(learner.loss))) is None:
            of_loss = self._loss_traits[id(learner.loss)] = traits_of((), learner.loss)
        traits = Traits(*map(or_, self.module_index.traits[learner.index], of_loss))
        has_hooks = any(internals.optimizer_hooks(learner.optimizer))
        return traits._replace(has_hooks=True) if has_hooks else traits

    @property
    def depth(self) -> Depth | None:
        return self._histories.latest.depth


def _run_as(learner: Learner, run: Callable[[], Outcome]) -> Outcome:
    try:
        return run()
    except BaseException as error:
        add_note(error, learner.note)
        raise


def _with_stacks_on(device: torch.device | None, call: Call) -> Call:
    """Move each tensor that ``Each`` splits as a whole, rather than slice by slice."""
    stacks = [leaf.values for leaf in trees.leaves(call, (Each,)) if isinstance(leaf, Each)]
    away = [stack for stack in stacks if isinstance(stack, Tensor) and stack.device != device]
    if device is None or not away:
        return call
    return trees.substitute(call, {id(stack): stack.to(device) for stack in away})


class _Supply:
    """Moves the arguments of one call to the models' devices, and hands them out.

    Each model gets its copy of a shared tensor as it starts, so only one is alive at a time.
    """

    def __init__(
        self, learners: Sequence[Learner], calls: Mapping[int, Call], common: set[int]
    ) -> None:
        self._calls, self.mover = calls, ArgumentMover()
        devices = {learner.index: learner.device for learner in learners}
        self._tensors = self.mover.tensors_by_task(calls, devices)
        users = Counter(id(tensor) for tensors in self._tensors.values() for tensor in tensors)
        self._shared = common | {key for key, count in users.items() if count > 1}
        # A copy between devices is a barrier for both, so all come before any model starts.
        self._moved: dict[Hashable, Tensor] = {}
        for learner in learners:
            for tensor in self._tensors[learner.index]:
                if (key := (id(tensor), learner.device)) not in self._moved:
                    is_there = learner.device in (tensor.device, None)
                    self._moved[key] = tensor if is_there else tensor.to(learner.device)

    def lend(self, learner: Learner, work: Callable[[Call], Outcome]) -> Outcome:
        tensors = {id(t): self._moved[id(t), learner.device] for t in self._tensors[learner.index]}
        tensors.update({key: tensors[key].clone() for key in tensors if key in self._shared})
        call = self._calls[learner.index]
        return self.mover.call(partial(_with_call, work), call, tensors, learner.device)


def _with_call(work: Callable[[Call], Outcome], /, *args: Any, **kwargs: Any) -> Outcome:
    return work((args, kwargs))
