"""Run a fusion group of models: its tape on batched kernels, and one update for all optimizers."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import compress, groupby
from typing import Any

import torch
from torch import Tensor

from ...core.reasons import first_line
from ...replay.fuse import program
from ...replay.fuse.flat_params import Selection
from ...replay.fuse.members import stacked
from ...replay.fuse.numbers import with_numbers
from ...replay.fuse.tape import View
from ...replay.graphs.graph import copy_into
from ...replay.graphs.recording import Recording
from ...replay.guards.guards import Guards
from ...replay.optim.stacked import ParamRange, StackedUpdate
from ...replay.optim.update import parameters_of
from ...replay.step.homes import RecordedGradients
from ..learner import Job
from ..results import Results
from .model_call import ModelCall, Source
from .param_store import ParamStore, is_updated
from .unit import Issued, Unit


class Failed(Exception):
    """Raised if a fused group fails before changing anything, so its models can run eagerly."""


class FusedUnit(Unit):
    """Runs a fusion group of models as one batched program.

    Trained weights are rows of a ``ParamStore``. All other tensors are gathered on each call.
    """

    def __init__(self, job: Job, models: Sequence[ModelCall], store: ParamStore | None) -> None:
        super().__init__(job, models)
        self.fusion_group = group = models[0].group
        device = group.tape.device
        sources = zip(*(model.sources for model in models), strict=True)
        self._inputs = [_InputRows(column, device) for column in sources]
        self._externals = [
            rows[:1] if view.buffer not in group.tape.written and _are_one(rows) else rows
            for view, rows in zip(
                group.tape.externals,
                zip(*(model.record.externals for model in models), strict=True),
                strict=True,
            )
        ]
        self.written = [tensor for model in models for tensor in model.record.written]
        tape, self._numbers = with_numbers(group.tape, [model.record.numbers for model in models])
        self._program = program.BatchedProgram(tape, len(models))
        self._training = store and _Training(models, store)
        if self._training:
            self.states.append(self._training.gradients)
        if self._training and self._training.update:
            self.states.append(self._training.update)
            self.updated = self.learners
            self.written += self._training.stepped

    def note_new_settings(self) -> None:
        if self._training and self._training.update:
            self._training.update.is_stale = True

    def add_guards(self, guards: Guards) -> None:
        super().add_guards(guards)
        if self._training:
            guards.watch_value(partial(getattr, self._training.store, "is_intact"))
            for tensor in self._training.unmoved:
                guards.watch_tensor(tensor)

    @torch.no_grad()
    def issue(self, tensors: Mapping[int, Tensor], recording: Recording | None) -> Issued:
        tape, count, training = self.fusion_group.tape, len(self.learners), self._training
        try:
            weights = training.weights() if training else None
            externals = [
                training.flat.column(weights, column)
                if training and weights is not None and column is not None
                else _gathered(members, view, count, is_written=view.buffer in tape.written)
                for view, column, members in zip(
                    tape.externals, self.fusion_group.columns, self._externals, strict=True
                )
            ]
            rows = self._program(
                [take(tensors) for take in self._inputs], externals + self._numbers
            )
            losses = None if self.job is Job.PREDICT else rows.outputs.pop(0).clone()
        except program.FAILURES as error:
            raise Failed(first_line(error)) from None

        for view, members, written in zip(tape.externals, self._externals, externals, strict=True):
            if view.buffer in tape.written:
                copy_into(list(members), written.unbind())
        if training and weights is not None:
            training.issue(weights, rows.gradients)
        return Issued(losses, rows.outputs)

    def report(self, tensors: list[Tensor], results: Results) -> None:
        for template in self.fusion_group.result[1:]:
            results.add_group(self.indices, template, tensors)


def _are_one(tensors: Sequence[Tensor]) -> bool:
    return len(set(map(Tensor.data_ptr, tensors))) == 1


def _gathered(members: Sequence[Tensor], view: View, count: int, *, is_written: bool) -> Tensor:
    if len(members) == 1 and not is_written:
        return members[0].expand(count, *view.shape)
    return program.laid_out(stacked(members), view)


class _InputRows:
    """Stacks one input of all fused models, from the call's shared, sliced or separate tensors."""

    def __init__(self, sources: Sequence[Source], device: torch.device) -> None:
        self._sources, self._slices = sources, None
        self._is_shared = len(set(sources)) == 1
        if not self._is_shared and len({source[:2] for source in sources}) == 1:
            self._slices = Selection([source.slice for source in sources], device)

    def __call__(self, tensors: Mapping[int, Tensor]) -> Tensor:
        first = self._sources[0]
        if self._is_shared:
            tensor = first.pick(tensors)
            return tensor.expand(len(self._sources), *tensor.shape)
        if self._slices is not None:
            return self._slices.take(tensors[first.position].movedim(first.dim or 0, 0))
        return torch.stack([source.pick(tensors) for source in self._sources])


class _Training:
    """Writes a fused group's gradients to its ``ParamStore``, clips them and steps the weights."""

    def __init__(self, models: Sequence[ModelCall], store: ParamStore) -> None:
        learners, first = [model.learner for model in models], models[0]
        self.store, self.flat = store, store.flat
        self._phase = first.learner.phase
        rows = [store.rows[learner.optimizer] for learner in learners]
        like = self.flat.blocks["weights"]
        self._rows = Selection(rows, like.device)
        clips = [learner.recipe.clip_grad_norm for learner in learners]
        self._most: Any = clips[0] if len(set(clips)) == 1 else like.new_tensor(clips)[:, None]
        unmoved = [pair for row in rows for pair in self.flat.unmoved[row]]
        self._places, self.unmoved = [pair[0] for pair in unmoved], [pair[1] for pair in unmoved]

        is_graded = [view is not None for view in first.group.tape.gradients]
        self._runs = self._find_runs(is_graded)
        starts, sizes = self.flat.starts, self.flat.sizes
        gaps = [starts[column + 1] - starts[column] - size for column, size in enumerate(sizes)]
        self._paddings = [[like.new_zeros(len(rows), gap)] if gap else [] for gap in gaps]
        graded = {home.leaf: home for row in rows for home in compress(store.homes[row], is_graded)}
        homes = {p: graded.get(p) for x in learners for p in parameters_of(x.optimizer)}
        if self._phase.is_first:
            self.gradients = RecordedGradients({}, homes, {})
        else:
            self.gradients = RecordedGradients(homes, {}, {p: graded[p].memory for p in graded})
        self.stepped = list(graded)

        self.update: StackedUpdate | None = None
        has_rule = store.form.rule and is_updated(first.learner, first.record.graded)
        if self._phase.is_last and has_rule and self._runs:
            counts = store.counts.blocks["step"] if store.counts else None
            optimizers = [learner.optimizer for learner in learners]
            self.update = StackedUpdate(optimizers, self._runs, like, counts, rows)

    def _find_runs(self, is_graded: list[bool]) -> list[ParamRange]:
        runs, starts, groups = [], self.flat.starts, self.store.form.groups
        kinds = list(zip(groups, is_graded, strict=True))
        for (group, graded), run in groupby(range(len(groups)), kinds.__getitem__):
            columns = list(run)
            first, stop = columns[0], columns[-1] + 1
            widths = tuple(starts[column + 1] - starts[column] for column in columns)
            if graded:
                elements = slice(starts[first], starts[stop])
                runs.append(ParamRange(group, slice(first, stop), elements, widths))
        return runs

    def weights(self) -> Tensor:
        copy_into(self._places, self.unmoved)
        return self._rows.take(self.flat.blocks["weights"])

    def issue(self, weights: Tensor, gradients: list[Any]) -> None:
        blocks = self.flat.blocks
        names = [name for name in blocks if name != "weights"] if self.update else ["gradients"]
        parts = {name: self._rows.take(blocks[name]) for name in names}
        sums = [parts["gradients"][:, run.elements] for run in self._runs]
        for run, total in zip(self._runs, sums, strict=True):
            pieces = []
            for column in range(run.columns.start, run.columns.stop):
                pieces += [self.flat.flattened(gradients[column], column), *self._paddings[column]]
            if self._phase.is_first:
                torch.cat(pieces, 1, out=total)
            else:
                total.add_(torch.cat(pieces, 1))
        if self.update is not None:
            self._clip(sums)
            parts["weights"] = weights
            self.update.apply(parts)
        for name, part in parts.items():
            self._rows.put(blocks[name], part)
        if self.update is not None:
            copy_into(self.unmoved, self._places)

    def _clip(self, sums: list[Tensor]) -> None:
        """Clip each model's row of gradients by its norm, as ``clip_grad_norm_`` does."""
        if self._most is None:
            return
        norms = [torch.linalg.vector_norm(total, dim=1, keepdim=True) for total in sums]
        if len(norms) > 1:
            norms = [torch.linalg.vector_norm(torch.cat(norms, 1), dim=1, keepdim=True)]
        factor = (self._most / (norms[0] + 1e-6)).clamp_(max=1)
        for total in sums:
            total.mul_(factor)
