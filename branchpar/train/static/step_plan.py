"""Run all models on one kind of call, for as long as one set of guards holds."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor

from ...core import internals
from ...core.reasons import Cause
from ...replay.guards.guards import Guards
from ...replay.optim.settings import SettingsWatch
from ..learner import Job
from ..results import Results
from ..sweep.feed import Feed
from .device_step import DeviceStep
from .fused import Failed, FusedUnit
from .model_call import ModelCall
from .status import statuses_of
from .unit import Unit


class StepPlan:
    """Launches a ``DeviceStep`` on each device, and guards all that they depend on.

    Attributes:
        eager: The indices of the models that run eagerly beside it.
        is_complete: Whether all that can be recorded has been.
        is_spoilt: Whether a fused group has turned out not to work.
        is_fed: Whether its graphs gather their own batches.
        restless: The models that have changed too often to be guarded.
        made_at: How many calls the trainer had made when the plan was built.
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
        self.statuses = statuses_of(steps, models)
        self.is_spoilt, self.is_fed = False, is_fed
        self._states = [state for unit in self.units for state in unit.states]
        unguarded = (m.replayer for m in models if m.known is None and not m.is_separate)
        self.restless = [replayer for replayer in unguarded if not replayer.is_stopped]
        self.made_at = 0

    def guard(self, models: Sequence[ModelCall]) -> None:
        """Build one set of guards for all models and optimizers, so that later calls can use it."""
        self._guards = Guards()
        for model in models:
            if model.known is not None and not model.replayer.is_stopped:
                self._guards.include(model.replayer.guards)
        for replayer in self.restless:
            self._guards.watch_value(replayer.guards_cache.has_writing_hooks)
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
        """Tell whether the plan is valid for the next call, and adopt new optimizer settings."""
        if self.is_spoilt or not self._guards.holds():
            return False
        if not self._settings.is_unchanged():
            self.is_spoilt = True  # Until all of this is done, in case of an interrupt.
            for unit in self.units:
                unit.note_new_settings()
            if not self._settings.accept_change():
                return False
            self.is_spoilt = False
        return all([state.is_current() for state in self._states])

    def launch_fed(self, feed: Feed, results: Results) -> None:
        """Replay the feed's steps back to back, until they end or one needs work on the host."""
        may_repeat = all(unit.is_self_contained for unit in self.units)
        updates = [state for step in self.device_steps for state in step.updates]
        results.steps = 0
        with ExitStack() as stack:
            for step in self.device_steps:
                stack.enter_context(step.feeding(feed, results))
            while True:
                for step in self.device_steps:
                    step.next_step()
                results.steps += 1
                goes_on = may_repeat and feed.step + results.steps < feed.stop
                if not goes_on or not all([update.is_current() for update in updates]):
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
        for step, inputs in zip(self.device_steps, fetched, strict=True):
            failures.update(step.launch(inputs, results))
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
