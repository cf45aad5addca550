"""What fused groups and single models have in common as parts of a device's work."""

import abc
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...core import internals
from ...core.runtime import blame
from ...replay.graphs.graph import Graph
from ...replay.guards.guards import Guards
from ...replay.optim.update import parameters_of
from ...replay.step.gradients import set_gradients
from ..learner import Job, Learner
from ..results import Results
from .model_call import ModelCall


class Issued(NamedTuple):
    """A loss for each model, unless it is a prediction, and the tensors of the other results."""

    losses: Tensor | None
    tensors: list[Tensor]


class Unit(abc.ABC):
    """On each call: ``is_current``, ``prepare``, ``issue`` or its replay, and ``conclude``.

    Attributes:
        positions: Which of the call's tensors it reads.
        updated: The models whose optimizers' steps are part of what it issues.
        is_confirmed: Whether its capture has repeated an eager call, or else another capture.
    """

    def __init__(self, job: Job, models: Sequence[ModelCall]) -> None:
        self.job = job
        self.learners = [model.learner for model in models]
        self.indices = tuple(learner.index for learner in self.learners)
        self.positions = {source.position for model in models for source in model.sources}
        self.updated: list[Learner] = []
        self.has_broken_capture, self.is_confirmed = False, True
        self._written: list[Tensor] = []

    @abc.abstractmethod
    def is_current(self) -> bool: ...

    @abc.abstractmethod
    def prepare(self) -> None:
        """Do on the host what has to come before the work."""

    @abc.abstractmethod
    def issue(self, tensors: Mapping[int, Tensor]) -> Issued:
        """Launch the work, or add it to a capture. It leaves the host's state alone."""

    def capture(self, graph: Graph, tensors: Mapping[int, Tensor]) -> Issued:
        # Once a capture is broken, later errors take the place of the one that broke it.
        self.has_broken_capture = True
        issued = self.issue(tensors)
        self.has_broken_capture = False
        return issued

    @abc.abstractmethod
    def conclude(self) -> None:
        """Bring the host's state up to date."""

    @abc.abstractmethod
    def report(self, tensors: list[Tensor], results: Results) -> None:
        """Hand on the models' results other than their losses."""

    def note_new_settings(self) -> None:  # noqa: B027
        """An optimizer's numbers have changed."""

    def add_guards(self, guards: Guards) -> None:
        for learner in self.updated:
            optimizer = learner.optimizer
            internals.note_step(optimizer)
            guards.watch_entries(vars(optimizer))
            guards.watch_state(optimizer)
            guards.watch_hooks(internals.optimizer_hooks(optimizer))

    def count_writes(self) -> None:
        if self._written:
            torch.autograd.graph.increment_version(self._written)

    @property
    def is_self_contained(self) -> bool:
        """Whether it leaves nothing for ``finish`` to do."""
        is_updated = len(self.updated) == len(self.learners)
        return self.job is not Job.TRAIN or (is_updated and self.learners[0].recipe.accumulate == 1)

    def finish(self) -> None:
        """Count the call, and take the optimizers' steps that were not part of the work."""
        if self.is_self_contained:
            return
        updated = set(self.updated)
        for learner in self.learners:
            try:
                if learner in updated or not learner.phase.is_last:
                    learner.count_call()
                    continue
                # An optimizer may keep a gradient, which the next call must not overwrite.
                own = parameters_of(learner.optimizer)
                set_gradients([(p, p.grad.clone()) for p in own if p.grad is not None])
                learner.finish()
            except BaseException as error:
                blame.add_note(error, learner.note)
                raise
