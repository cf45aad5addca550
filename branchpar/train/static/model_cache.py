"""Keep what the warm-up has shown about each model, and about each group of like ones."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

from ...core.cache import BoundedCache
from ...core.reasons import Cause, FallbackReason
from ...core.runtime.generators import States
from ...replay.fuse.taping import FusionGroup
from ...replay.graphs.workspace import Workspaces
from ...replay.guards.cache import MOST_MISSES, GuardsCache
from ...replay.guards.guards import Guards
from ...replay.optim.update import parameters_of
from ...replay.step.gradients import guard_leaves
from ...replay.trace.signature import Trace
from ..learner import Job, Learner
from .separate import SeparateStep

_MOST_RECORDS = 32


@dataclass(eq=False)
class ModelRecord:
    """What is known about one job of one model, in one state and on one form of arguments.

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
    """Finds one model's record for a call. A change to the model starts new ones for it alone.

    Attributes:
        may_record: Whether CUDA graphs are switched on.
        separate: The jobs that have recordings of their own.
        stopped: Why the model runs eagerly from now on.
        reads: The parameters that its training was seen to use.
    """

    def __init__(self, learner: Learner, workspaces: Workspaces, *, may_record: bool) -> None:
        self.learner, self.workspaces, self.may_record = learner, workspaces, may_record
        self.separate: dict[Job, SeparateStep] = {}
        self.stopped: FallbackReason | None = None
        self.reads: list[Tensor] | None = None
        self._records: BoundedCache[ModelRecord] = BoundedCache(_MOST_RECORDS)
        self._guards_cache = GuardsCache(self._records.drop, retry=MOST_MISSES)
        self._parameters: list[Tensor] = []
        if learner.needs_closure:
            self.stop(Cause.LINE_SEARCH(type(learner.optimizer).__name__))

    @property
    def why_unguarded(self) -> FallbackReason:
        known = self._guards_cache.kept[0].fallback_reasons if self._guards_cache.kept else ()
        return self.stopped or next(iter(known), self._guards_cache.restless) or Cause.UNSETTLED()

    def record_for(self, kind: Hashable) -> ModelRecord | None:
        """Return the record for this kind of call, or None if the model is not guarded."""
        parameters = parameters_of(self.learner.optimizer)
        if list(map(id, parameters)) != list(map(id, self._parameters)):
            self._parameters = parameters
            self._guards_cache.keep_only([])
        if self.stopped or (guards := self._guards_cache.find(self._build_guards)) is None:
            return None
        new = partial(ModelRecord, guards, next(iter(guards.fallback_reasons), None))
        return self._records.get_or_make((guards, kind), new)

    @property
    def roots(self) -> list[Any]:
        return [*self.learner.modules, self.learner.loss]

    def _build_guards(self) -> Guards:
        guards = Guards([(None, root) for root in self.roots], self._guards_cache.reads)
        for parameter in self._parameters:
            guards.watch_tensor(parameter)
        guard_leaves(guards)
        return guards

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
        self._guards_cache.keep_only([])

    def block(self, record: ModelRecord, fallback: FallbackReason) -> None:
        """Run this kind of call plainly from now on, or all if the reason is lasting."""
        record.fallback_reason = fallback
        if fallback.lasting:
            self.stop(fallback)

    def after_call(self, record: ModelRecord) -> None:
        """Count an eager call that has left Python's state as it was, and guard what it used."""
        guards, modules = record.guards, len(record.guards.modules)
        if self._guards_cache.changed_itself(guards, self.stop):
            record.calls = 0
            return
        record.calls += 1
        record.is_proven = not guards.extend() and record.fusion_group is not None
        record.fallback_reason = next(iter(guards.fallback_reasons), record.fallback_reason)
        if len(guards.modules) > modules:  # A teacher's layers decide how a call is taped.
            record.fusion_group, record.is_proven = None, False

    @contextmanager
    def moving(self) -> Iterator[None]:
        """Keep what is known while the weights are moved to other memory."""
        self._guards_cache.drop_obsolete()
        for record in self._records.values():  # A trace has the weights' addresses in it.
            record.trace, record.captured, record.observations = None, None, 0
        yield
        for guards in self._guards_cache.kept:
            guards.follow_tensors()


def trained_by(learner: Learner) -> list[Tensor]:
    return [parameter for parameter in parameters_of(learner.optimizer) if parameter.requires_grad]
