"""Split a trainer's call by model, and find what is known about each model's part."""

import enum
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor

from ...core import trees
from ...core.each import Call, Each, check_fit
from ...core.reasons import FallbackReason
from ...replay.fuse.taping import FusionGroup
from ...replay.guards import keys
from ..eager import EagerTrainer
from ..learner import Job, Learner
from .model_cache import ModelCache, ModelRecord
from .param_store import FlatLayout, flat_layout


class ExecMode(enum.Enum):
    """How a model runs on one call. All but the last two run its own code eagerly."""

    EAGER = enum.auto()
    WAITING = enum.auto()
    READS_TRACED = enum.auto()
    TAPED = enum.auto()
    VERIFIED = enum.auto()
    OBSERVED = enum.auto()
    SOLO = enum.auto()
    FUSED = enum.auto()


class Source(NamedTuple):
    """Where a model's input is found: in one of a call's tensors, or with ``dim`` in a slice."""

    position: int
    dim: int | None = None
    slice: int = 0

    def pick(self, tensors: Any) -> Tensor:
        tensor = tensors[self.position]
        return tensor if self.dim is None else tensor.select(self.dim, self.slice)


@dataclass(eq=False)
class ModelCall:
    """One model's part of a call: its arguments, what is known of it, and how it runs.

    Attributes:
        team: The lowest index among the models that have to run in order with this one.
        reason: Why it is not fused, unless its record has a fallback reason.
        has_written: Whether its rehearsal wrote to a tensor that outlasts the call.
    """

    model_cache: ModelCache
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
        return self.model_cache.learner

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
        return self.job in self.model_cache.separate

    @property
    def fallback_reason(self) -> FallbackReason | None:
        if self.is_separate:  # Its own recordings know.
            return None
        if self.known is None or self.model_cache.stopped:
            return self.model_cache.why_unguarded
        group = self.record.fusion_group
        return self.record.fallback_reason or (group.broken if group else None)


def model_calls_of(
    caches: Sequence[ModelCache],
    eager: EagerTrainer,
    job: Job,
    call: Call,
    tensors: list[Tensor],
    chosen: Sequence[int],
    modes: Hashable,
) -> list[ModelCall]:
    """Return the chosen models' parts of a call, of which ``tensors`` are all tensors."""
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
        cache = caches[index]
        form, inputs = keys.describe_call(model_call)
        record = None if job in cache.separate else cache.record_for((job, form, modes))
        models.append(ModelCall(cache, job, record, model_call, [sources[id(t)] for t in inputs]))
    return models
