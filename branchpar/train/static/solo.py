"""Capture the models that are not fused, by running their own code."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...core import trees
from ...replay.fuse.program import laid_out
from ...replay.graphs.recording import Recording
from ...replay.optim.update import Update, parameters_of
from ...replay.results import with_tensors
from ...replay.step.gradients import GradientCapture, new_nodes
from ...replay.step.homes import set_gradients
from ..learner import Job, Outcome
from ..results import Results
from .model_call import ModelCall
from .param_store import is_updated
from .unit import Issued, Unit


class SoloUnit(Unit):
    """Captures an unfused model, or in order several that share state. Call ``issue`` once."""

    def __init__(self, job: Job, models: Sequence[ModelCall]) -> None:
        super().__init__(job, models)
        self._model_calls = models
        self._updates: dict[int, Update] = {}
        for model in models if job is Job.TRAIN else ():
            learner, graded = model.learner, model.record.graded
            if learner.phase.is_last and is_updated(learner, graded):
                update = self._updates[learner.index] = Update(learner.optimizer, graded)
                update.is_current()  # It reads the step counts.
                self.updated.append(learner)
        self._templates: dict[int, tuple[Any, list[Tensor]]] = {}

    def issue(self, tensors: Mapping[int, Tensor], recording: Recording | None) -> Issued:
        assert recording is not None
        models, self._model_calls = self._model_calls, ()  # They hold a call's arguments.
        trains = self.learners if self.job is Job.TRAIN else []
        leaves = [p for learner in trains for p in parameters_of(learner.optimizer)]
        adding = [p for x in trains if not x.phase.is_first for p in parameters_of(x.optimizer)]
        cleared = [p for x in trains if x.phase.is_first for p in parameters_of(x.optimizer)]
        capture = GradientCapture(recording, leaves, adding)
        try:
            with new_nodes(leaves):
                outcomes = [self._capture(model, tensors, recording) for model in models]
            gradients = capture.finish(adding, cleared)
        finally:
            capture.restore()  # Nothing has run yet.
        self.states = [gradients, *self._updates.values()]

        for index, (_, *extra) in zip(self.indices, outcomes, strict=True):
            if extra:
                self._templates[index] = extra[0], trees.tensors_in(extra[0])
        losses = None if self.job is Job.PREDICT else torch.stack([loss for loss, *_ in outcomes])
        return Issued(losses, [t for _, extras in self._templates.values() for t in extras])

    def _capture(
        self, model: ModelCall, tensors: Mapping[int, Tensor], recording: Recording
    ) -> Outcome:
        learner, record = model.learner, model.record
        inputs = [
            laid_out(source.pick(tensors)[None], view)[0].detach()
            for source, view in zip(model.sources, model.group.tape.inputs, strict=True)
        ]
        call = with_tensors(model.call, trees.tensors_in(model.call), inputs)
        parameters = parameters_of(learner.optimizer) if self.job is Job.TRAIN else []
        if learner.phase.is_first:
            set_gradients([(parameter, None) for parameter in parameters])
        outcome, is_confirmed = model.replayer.capture_into(recording, call)
        self.is_confirmed &= is_confirmed
        self.written += record.written
        if (update := self._updates.get(learner.index)) is not None:
            learner.clip()
            update.apply()
            self.written += update.written
        return outcome

    def report(self, tensors: list[Tensor], results: Results) -> None:
        copies = iter(tensors)
        for index, (template, old) in self._templates.items():
            results.add_extra(index, with_tensors(template, old, [next(copies) for _ in old]))
