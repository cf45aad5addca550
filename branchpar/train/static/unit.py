"""A unit is the part of a device's work that takes one stream: a fused group, or some models."""

import abc
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from ...core import internals
from ...core.runtime import blame
from ...replay.graphs.recording import HostState, Recording
from ...replay.guards.guards import Guards
from ..learner import Job, Learner
from ..results import Results
from .model_call import ModelCall


class Issued(NamedTuple):
    """A unit's outputs: a loss for each model, or None for predictions, and all other tensors."""

    losses: Tensor | None
    tensors: list[Tensor]


class Unit(abc.ABC):
    """The step of a fused group or of unfused models, launched or captured on one stream.

    Attributes:
        positions: Which of the call's tensors it reads.
        updated: The models whose optimizers' steps are part of what it issues.
        states: The state on the host that is prepared before its work, and concluded after it.
        written: The weights and buffers that its work writes to.
        is_confirmed: Whether its capture has repeated an eager call, or else another capture.
    """

    def __init__(self, job: Job, models: Sequence[ModelCall]) -> None:
        self.job = job
        self.learners = [model.learner for model in models]
        self.indices = tuple(learner.index for learner in self.learners)
        self.positions = {source.position for model in models for source in model.sources}
        self.updated: list[Learner] = []
        self.states: list[HostState] = []
        self.written: list[Tensor] = []
        self.is_confirmed = True

    @abc.abstractmethod
    def issue(self, tensors: Mapping[int, Tensor], recording: Recording | None) -> Issued:
        """Launch the models' work, or add it to the recording. State on the host is not updated."""

    @abc.abstractmethod
    def report(self, tensors: list[Tensor], results: Results) -> None:
        """Add the models' outputs other than their losses to ``results``."""

    def note_new_settings(self) -> None:  # noqa: B027
        """Have the next update upload the optimizers' settings again, since some have changed."""

    def add_guards(self, guards: Guards) -> None:
        for learner in self.updated:
            optimizer = learner.optimizer
            internals.note_step(optimizer)
            guards.watch_entries(vars(optimizer))
            guards.watch_state(optimizer)
            guards.watch_hooks(internals.optimizer_hooks(optimizer))

    @property
    def is_self_contained(self) -> bool:
        """Whether a step needs no ``finish``: no eager optimizer step and no accumulation."""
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
                learner.finish()
            except BaseException as error:
                blame.add_note(error, learner.note)
                raise
