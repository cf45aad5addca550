"""Split a trainer's call into a ``ModelCall`` for each model."""

import enum
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...core import trees
from ...core.each import Call, Each, check_fit
from ...core.reasons import FallbackReason
from ...core.state.backup import Backup
from ...replay.fuse.taping import FusionGroup
from ...replay.guards import keys
from ..eager import EagerTrainer
from ..learner import Job, Learner, Outcome
from ..rehearsal import undone
from .model_replayer import ModelRecord, ModelReplayer
from .param_store import FlatLayout, flat_layout


class ExecMode(enum.Enum):
    """How a model runs on one call. All modes but ``SOLO`` and ``FUSED`` run its code eagerly."""

    EAGER = enum.auto()
    WAITING = enum.auto()
    READS_TRACED = enum.auto()
    TAPED = enum.auto()
    VERIFIED = enum.auto()
    OBSERVED = enum.auto()
    SOLO = enum.auto()
    FUSED = enum.auto()


class Source(NamedTuple):
    """Locates a model's input: one of the call's tensors, or with ``dim`` a slice of one."""

    position: int
    dim: int | None = None
    slice: int = 0

    def pick(self, tensors: Any) -> Tensor:
        tensor = tensors[self.position]
        return tensor if self.dim is None else tensor.select(self.dim, self.slice)


@dataclass(eq=False)
class ModelCall:
    """One model's part of a trainer's call: its arguments, its ``ModelRecord`` and its mode.

    Attributes:
        team: The lowest index among the models that have to run in order with this one.
        reason: Why it is not fused, unless its record has a fallback reason.
        has_written: Whether its rehearsal wrote to a tensor that outlasts the call.
    """

    replayer: ModelReplayer
    job: Job
    known: ModelRecord | None  # None if the model is not guarded.
    call: Call
    sources: list[Source]
    exec_mode: ExecMode = ExecMode.WAITING
    team: int = 0
    reason: FallbackReason | None = None
    has_written: bool = False

    @property
    def learner(self) -> Learner:
        return self.replayer.learner

    @property
    def record(self) -> ModelRecord:
        assert self.known is not None
        return self.known

    @property
    def group(self) -> FusionGroup:
        assert self.record.fusion_group is not None
        return self.record.fusion_group

    @cached_property
    def flat_layout(self) -> FlatLayout | None:
        return flat_layout(self.learner)

    @property
    def is_separate(self) -> bool:
        return self.job in self.replayer.separate

    @property
    def fallback_reason(self) -> FallbackReason | None:
        if self.is_separate:  # Its own recordings know.
            return None
        if self.known is None or self.replayer.is_stopped or self.replayer.guards_cache.restless:
            return self.replayer.why_unguarded
        group = self.record.fusion_group
        reasons = *self.replayer.guards.fallback_reasons, *self.record.fallback_reasons
        return next(iter(reasons), group.broken if group else None)

    def run(self, call: Call) -> Outcome:
        """Run the model's step eagerly, and count consecutive steps without a fallback reason."""
        with self._surroundings():
            outcome = self.learner.run(self.job, call, self._compute)
        is_clean = self.known is not None and self.known.is_steady and not self.fallback_reason
        counts = self.learner.plain_calls
        counts[self.job] = counts[self.job] + 1 if is_clean else 0
        return outcome

    def rehearse(self, backup: Backup, call: Call) -> None:
        """Trace the forward and backward as ``run`` does, and then undo their effects."""
        with undone(self.learner) as writes, backup.watching(), self._surroundings():
            self._compute(self.job, call)
        self.has_written = bool(writes)

    @contextmanager
    def _surroundings(self) -> Iterator[None]:
        # Static modules inside learn on this call how to run eagerly, as they will when taped.
        is_first = self.exec_mode is ExecMode.WAITING and self.known and not self.known.is_steady
        # Autograd's own thread would keep a second workspace of cuBLAS, for the warm-up alone.
        on_this_thread = torch.autograd.set_multithreading_enabled(False)
        with keys.eagerly() if is_first else nullcontext(), on_this_thread:
            yield

    def _compute(self, job: Job, call: Call) -> Outcome:
        mode, replayer = self.exec_mode, self.replayer
        if mode is ExecMode.READS_TRACED:
            return replayer.trace_reads(call)
        if mode is ExecMode.OBSERVED:
            return replayer.observe_for_capture(call)
        if mode not in (ExecMode.TAPED, ExecMode.VERIFIED):
            return replayer.run_unwatched(call) if self.known else replayer.run_plainly(call)
        group, outcome = self.record.fusion_group, replayer.tape(call)
        if group and (reason := self.fallback_reason):
            group.broken = reason  # The others are taken to run the same code.
        return outcome


def model_calls_of(
    replayers: Sequence[ModelReplayer],
    eager: EagerTrainer,
    job: Job,
    call: Call,
    tensors: list[Tensor],
    chosen: Sequence[int],
    modes: Hashable,
) -> list[ModelCall]:
    """Split a call into a ``ModelCall`` for each chosen model. ``tensors`` are all its tensors."""
    eager.locate()
    sources = {id(tensor): Source(position) for position, tensor in enumerate(tensors)}

    def sliced(leaf: Any) -> Any:
        if not isinstance(leaf, Each):
            return leaf
        check_fit(leaf, eager.names, "model")
        if not isinstance(leaf.values, Tensor):
            return Each(trees.map_leaves(sliced, leaf.values, (Each,)))
        slices, position = leaf.values.unbind(leaf.dim), sources[id(leaf.values)].position
        sources.update({id(part): Source(position, leaf.dim, i) for i, part in enumerate(slices)})
        return Each(slices)

    split = trees.map_leaves(sliced, call, (Each,))  # It keeps the slices' ids from being reused.
    calls, _ = eager.split(split, chosen)
    models = []
    for index, model_call in calls.items():
        form, inputs = keys.describe_call(model_call)
        record = replayers[index].select(job, (form, modes))
        places = [sources[id(tensor)] for tensor in inputs]
        models.append(ModelCall(replayers[index], job, record, model_call, places))
    return models
