"""The plan of a step for one kind of call, and the guards that invalidate it."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import count
from typing import Any, NamedTuple

from torch import Tensor

from ...core import internals
from ...core.reasons import Cause, FallbackReason
from ...core.summary import StreamUse
from ...replay.fuse.choice import unbatched_names
from ...replay.guards.guards import Guards
from ...replay.optim.settings import SettingsWatch
from ..learner import Job
from ..results import Results
from ..sweep.feed import Feed
from .device_step import DeviceStep
from .fused import Failed, FusedUnit
from .model_call import ExecMode, ModelCall
from .param_store import why_stepped_eagerly
from .unit import Unit


class RunStatus(NamedTuple):
    """How one model runs, for reports.

    Attributes:
        group: The number of its fused group, or of its stream.
        reason: Why it is not fused.
        eager_step: Why its optimizer's step is not part of the recorded work.
        stream_use: That of the graph which it is part of.
        unbatched: The operations that each member of its group runs on its own.
    """

    runs_as: str
    group: int | None = None
    reason: FallbackReason | None = None
    eager_step: FallbackReason | None = None
    stream_use: StreamUse | None = None
    unbatched: tuple[str, ...] = ()


class StepPlan:
    """A ``DeviceStep`` for each device, and the models that run eagerly beside them.

    Attributes:
        is_complete: Whether all that can be recorded has been.
        is_spoilt: Whether a fused group has turned out not to work.
        is_fed: Whether its graphs gather their own batches.
        restless: The models that have changed too often to be guarded.
        made_at: How many calls the trainer had made then.
    """

    def __init__(
        self,
        job: Job,
        steps: Sequence[DeviceStep],
        models: Sequence[ModelCall],
        *,
        is_complete: bool,
        is_fed: bool = False,
    ) -> None:
        self._job, self.device_steps, self.is_complete = job, steps, is_complete
        self.units = [unit for step in steps for unit in step.units]
        fast = {index for unit in self.units for index in unit.indices}
        self.eager = [m.learner.index for m in models if m.learner.index not in fast]
        self.statuses = self.statuses_with(models)
        self.is_spoilt, self.is_fed = False, is_fed
        self._states = [state for unit in self.units for state in unit.states]
        unguarded = (m.model_cache for m in models if m.known is None and not m.is_separate)
        self.restless = [cache for cache in unguarded if not cache.stopped]
        self.made_at = 0

    def statuses_with(self, models: Sequence[ModelCall]) -> dict[int, RunStatus]:
        found, groups = {}, count(1)
        for step in self.device_steps:
            for stream, unit in enumerate(step.units):
                status = RunStatus("replay", stream, stream_use=step.stream_use)
                if isinstance(unit, FusedUnit):
                    apart = unbatched_names(unit.fusion_group.tape)
                    status = status._replace(runs_as="fused", group=next(groups), unbatched=apart)
                found.update(dict.fromkeys(unit.indices, status))
        for model in models:
            learner, fallback = model.learner, model.fallback_reason
            if learner.index not in found:
                runs_as = "eager" if fallback or model.exec_mode is ExecMode.EAGER else "warm-up"
                found[learner.index] = RunStatus(runs_as, reason=fallback or model.reason)
                continue
            why = None
            if self._job is Job.TRAIN and learner.phase.is_last:
                why = why_stepped_eagerly(learner, model.record.graded)
            status = found[learner.index]
            found[learner.index] = status._replace(reason=model.reason, eager_step=why)
        return found

    def guard(self, models: Sequence[ModelCall]) -> None:
        """Get ready to serve later calls too."""
        self._guards = Guards()
        for model in models:
            if model.known is not None and not model.model_cache.stopped:
                self._guards.include(model.record.guards)
        for unit in self.units:
            unit.add_guards(self._guards)
        trains = [x for unit in self.units for x in unit.learners if self._job is Job.TRAIN]
        updated = {learner for unit in self.units for learner in unit.updated}
        self._settings = SettingsWatch([learner.optimizer for learner in trains])
        for learner in trains:
            if learner not in updated:  # Its other attributes may change on every step.
                self._guards.watch_value(partial(_groups_of, learner.optimizer))
        self._guards.watch_value(internals.has_global_optimizer_hooks)
        self._guards.seal()

    def holds(self) -> bool:
        if self.is_spoilt or not self._guards.holds():
            return False
        if not self._settings.is_unchanged():
            self.is_spoilt = True  # Until all of this is done, in case of an interrupt.
            for unit in self.units:
                unit.note_new_settings()
            if not self._settings.accept_change():
                return False
            self.is_spoilt = False
        return self._is_current()

    def _is_current(self) -> bool:
        return all([state.is_current() for state in self._states])

    def launch_fed(self, feed: Feed, results: Results) -> None:
        """Make as many of the feed's steps as can follow one another with no other code between."""
        may_repeat = all(unit.is_self_contained for unit in self.units)
        results.steps = 0
        with ExitStack() as stack:
            for step in self.device_steps:
                stack.enter_context(step.feeding(feed, results))
            while True:
                for step in self.device_steps:
                    step.next_step()
                results.steps += 1
                goes_on = may_repeat and feed.step + results.steps < feed.stop
                if not goes_on or not self._is_current():
                    break
        for unit in self.units:
            unit.finish()

    def launch(
        self, tensors: Sequence[Tensor], results: Results, run_eagerly: Callable[[list[int]], Any]
    ) -> None:
        """Run each device's step. A group whose batched work raises goes to ``run_eagerly``."""
        # A copy between devices is a barrier for both, so all come before any launch.
        fetched = [step.fetch(tensors) for step in self.device_steps]
        failures: dict[Unit, Failed] = {}
        for step, own in zip(self.device_steps, fetched, strict=True):
            failures.update(step.launch(own, results))
        for unit in self.units:
            if unit not in failures:
                unit.finish()
        if failures:
            run_eagerly([index for unit in failures for index in unit.indices])
            # The models' own code has not raised, so the fault lies with the batched form.
            self.is_spoilt = True
            for unit, failure in failures.items():
                assert isinstance(unit, FusedUnit)
                unit.fusion_group.refusal = Cause.BATCHED_FORM_FAILED(str(failure))


def _groups_of(optimizer: object) -> int:
    return id(vars(optimizer)["param_groups"])
