"""What is known about each model, and about each kind of work that several may share."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

from ...core.cache import BoundedCache
from ...core.reasons import Cause, FallbackReason
from ...core.runtime.generators import States
from ...replay.fuse.tape import FusionTape
from ...replay.graphs.workspace import Workspaces
from ...replay.guards.cache import MOST_MISSES, GuardsCache
from ...replay.guards.guards import Guards
from ...replay.optim.update import parameters_of
from ...replay.step.gradients import guard_leaves
from ...replay.trace.signature import Trace
from ..learner import Job, Learner, Outcome
from .separate import SeparateStep

_MOST_RECORDS = 32


@dataclass(eq=False)
class FusionGroup:
    """A tape, and all that the models which gave it have in common.

    Attributes:
        columns: For each external, its place among the trained parameters, or None.
        result: One model's outcome, for the containers in it.
        refusal: Why these models are not fused.
        broken: How the work of one of them was seen to change between calls.
        is_verified: Whether the tape was seen to give what a model gives.
        has_run: Whether it has run for a whole group, which loads the kernels for a capture.
        attempts: How often it has been verified, which says whose turn it is.
    """

    tape: FusionTape
    columns: tuple[int | None, ...]
    result: Outcome
    refusal: FallbackReason | None
    broken: FallbackReason | None = None
    is_verified: bool = False
    has_run: bool = False
    attempts: int = 0

    @property
    def is_fusable(self) -> bool:
        return self.refusal is None and self.broken is None


@dataclass(eq=False)
class ModelRecord:
    """One model, in one state, doing one job on one form of arguments.

    Attributes:
        externals: The model's own tensors for the tape's externals.
        written: Those of them that the call writes to.
        graded: The ids of the parameters that get a gradient.
        numbers: Its own values for the numbers in which the models of a group may differ.
        trace: The signature to hold a capture of the model's own code to.
        captured: That of an earlier capture, if the code takes another path under one.
        is_proven: Whether a call has been seen to change nothing of all that its code uses.
    """

    guards: Guards
    fallback_reason: FallbackReason | None
    calls: int = 0
    fusion_group: FusionGroup | None = None
    externals: list[Tensor] = field(default_factory=list)
    written: list[Tensor] = field(default_factory=list)
    graded: frozenset[int] = frozenset()
    numbers: tuple[float, ...] = ()
    trace: Trace | None = None
    captured: Trace | None = None
    observations: int = 0
    is_proven: bool = False
    draws: tuple[States, States] | None = None  # Before and after the latest observed call.


class ModelCache:
    """The records of one model. A change to it starts new ones, and leaves other models alone."""

    def __init__(self, learner: Learner, workspaces: Workspaces) -> None:
        self.learner, self.workspaces = learner, workspaces
        self.separate: dict[Job, SeparateStep] = {}
        self.stopped: FallbackReason | None = None
        self.reads: list[Tensor] | None = None  # The parameters that its training was seen to use.
        self._guards_cache = GuardsCache(retry=MOST_MISSES)
        self._records: BoundedCache[ModelRecord] = BoundedCache(_MOST_RECORDS)
        self._parameters: list[Tensor] = []
        if learner.needs_closure:
            self.stopped = Cause.LINE_SEARCH(type(learner.optimizer).__name__)

    @property
    def why_unguarded(self) -> FallbackReason:
        known = self._guards_cache.kept[0].fallback_reasons if self._guards_cache.kept else ()
        return self.stopped or next(iter(known), self._guards_cache.restless) or Cause.UNSETTLED()

    def record_for(self, key: Hashable) -> ModelRecord | None:
        guards = None if self.stopped else self._find_guards()
        if guards is None:
            return None
        new = partial(ModelRecord, guards, next(iter(guards.fallback_reasons), None))
        return self._records.get_or_make((guards, key), new)

    def _find_guards(self) -> Guards | None:
        parameters = parameters_of(self.learner.optimizer)
        if list(map(id, parameters)) != list(map(id, self._parameters)):
            self._parameters = parameters
            self._forget()
        guards = self._guards_cache.find(self.build_guards)
        if self._guards_cache.misses:
            self._drop_orphans()
        return guards

    @property
    def roots(self) -> list[Any]:
        return [*self.learner.modules, self.learner.loss]

    def build_guards(self) -> Guards:
        guards = Guards([(None, root) for root in self.roots], self._guards_cache.reads)
        for parameter in self._parameters:
            guards.watch_tensor(parameter)
        guard_leaves(guards)
        return guards

    def _drop_orphans(self) -> None:
        self._records.drop(lambda key: key[0] not in self._guards_cache.kept)

    def _forget(self) -> None:
        self._guards_cache.kept.clear()
        self._records.clear()

    def try_again(self) -> None:
        """Build guards on the next calls, since what kept changing may have come to rest."""
        self._guards_cache.misses = 0

    def set_apart(self, job: Job, record: ModelRecord) -> None:
        """Give this job recordings of its own from now on."""
        if job not in self.separate:
            modules = record.guards.modules
            self.separate[job] = SeparateStep(self.learner, job, modules, self.workspaces)

    def stop(self, fallback: FallbackReason) -> None:
        """Run plainly from now on."""
        self.stopped = fallback
        self._forget()

    def block(self, record: ModelRecord, fallback: FallbackReason) -> None:
        record.fallback_reason = fallback
        if fallback.lasting:
            self.stop(fallback)

    def after_call(self, record: ModelRecord) -> None:
        """Count an eager call that has left Python's state as it was, and guard what it used."""
        guards, modules = record.guards, len(record.guards.modules)
        if not self._guards_cache.survived(guards):
            record.calls = 0
            if not guards.fallback_reasons and self._guards_cache.keep_changing:
                self.stop(guards.change())
            return
        record.calls += 1
        record.is_proven = not guards.extend() and record.fusion_group is not None
        record.fallback_reason = next(iter(guards.fallback_reasons), record.fallback_reason)
        if len(guards.modules) > modules:  # A teacher's layers decide how a call is taped.
            record.fusion_group, record.is_proven = None, False

    @contextmanager
    def moving(self) -> Iterator[None]:
        """Keep what is known while the weights get other memory. A trace knows their addresses."""
        self._guards_cache.drop_obsolete()
        self._drop_orphans()
        for record in self._records.values():
            record.trace, record.captured, record.observations = None, None, 0
        yield
        for guards in self._guards_cache.kept:
            guards.follow_tensors()


def trained_by(learner: Learner) -> list[Tensor]:
    return [parameter for parameter in parameters_of(learner.optimizer) if parameter.requires_grad]
