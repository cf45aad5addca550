"""Replay a model outside the trainer's shared graph, if its calls need work on the host.

A guard that misses must undo that model alone, so these cannot share a graph with the others.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any

from torch import nn

from ...core.each import Call
from ...replay.graphs.workspace import Workspaces
from ...replay.step.replayer import StepReplayer
from ..learner import Job, Learner, Outcome, Phase


class SeparateStep:
    """Replays one model's training, evaluation or prediction alone, as a ``CapturedStep`` would."""

    def __init__(
        self, learner: Learner, job: Job, modules: Iterable[nn.Module], workspaces: Workspaces
    ) -> None:
        self._learner, self._job = learner, job
        trains = filter(None, (learner.optimizer, learner.scaler) if job is Job.TRAIN else ())
        self.replayer = StepReplayer(
            partial(_work, learner, learner.loss, job), [*modules, *trains], workspaces
        )

    def __call__(self, call: Call) -> Outcome:
        if self._job is not Job.TRAIN:
            return self.replayer(None, *call)
        outcome = self.replayer(self._learner.phase, *call)
        self._learner.count_call()
        return outcome


def _work(learner: Learner, loss: Any, job: Job, phase: Phase | None, *call: Any) -> Outcome:
    """Train, evaluate or predict once. ``loss`` is an argument only so that guards reach it."""
    if phase and phase.is_first:
        learner.optimizer.zero_grad()
    outcome = learner.compute(job, call)
    if phase and phase.is_last:
        learner.update()
    return outcome
