"""The learning-rate schedulers of a run."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch.optim.lr_scheduler import ReduceLROnPlateau

from .. import arguments
from ..learner import Learner


def settings_restorer(learners: Sequence[Learner]) -> Callable[[], None]:
    """Return a function that restores the optimizers' options, which a new scheduler changes."""
    groups = [(group, dict(group)) for x in learners for group in x.optimizer.param_groups]

    def restore() -> None:
        for group, before in groups:
            group.clear()
            group.update(before)

    return restore


class Schedulers:
    """Checks and steps the models' schedulers. ``by_model`` has them by the model's index."""

    def __init__(
        self, learners: Sequence[Learner], schedulers: Any, interval: str, mode: str
    ) -> None:
        if interval not in ("epoch", "step"):
            raise ValueError(f'scheduler_interval must be "epoch" or "step", not {interval!r}.')
        if callable(schedulers):
            schedulers = [schedulers(learner.optimizer) for learner in learners]
        names = [learner.name for learner in learners]
        each = [] if schedulers is None else arguments.one_each(schedulers, names, "schedulers")
        self.by_model = {i: scheduler for i, scheduler in enumerate(each) if scheduler is not None}
        self.by_step = interval == "step" and bool(self.by_model)
        for index, scheduler in self.by_model.items():
            self._check(learners[index], scheduler, mode)

    def _check(self, learner: Learner, scheduler: Any, mode: str) -> None:
        subject = f"the scheduler of model {learner.name!r}"
        if not callable(getattr(scheduler, "step", None)):
            raise TypeError(f"{subject} is a {type(scheduler).__name__}, which has no step().")
        if getattr(scheduler, "optimizer", learner.optimizer) is not learner.optimizer:
            raise ValueError(
                f"{subject} belongs to another optimizer.\n"
                "Build them from trainer.optimizers, in that order."
            )
        if self.by_step and isinstance(scheduler, ReduceLROnPlateau):
            raise ValueError(
                f"{subject} is a ReduceLROnPlateau, which needs an epoch's loss.\n"
                'Pass scheduler_interval="epoch".'
            )
        if isinstance(scheduler, ReduceLROnPlateau) and (scheduler.mode, mode) == ("max", "min"):
            raise ValueError(
                f'{subject} has mode="max", but would get a value that is to fall.\n'
                'Give it mode="min", or monitor a metric with mode="max".'
            )

    def step(
        self, mask: np.ndarray, *, losses: Any = None, monitored: Any = None, mode: str = "min"
    ) -> None:
        """Step the schedulers of the models in the mask.

        A ``ReduceLROnPlateau`` gets the monitored value, or the loss if it has the other mode.
        """
        for index, scheduler in self.by_model.items():
            if mask[index] and isinstance(scheduler, ReduceLROnPlateau):
                scheduler.step(float((monitored if scheduler.mode == mode else losses)[index]))
            elif mask[index]:
                scheduler.step()
