"""The learning-rate schedulers of a run."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch.optim.lr_scheduler import ReduceLROnPlateau

from .. import arguments
from ..learner import Learner


def settings_restorer(learners: Sequence[Learner]) -> Callable[[], None]:
    """Return what puts the optimizers' settings back. To build a scheduler changes them."""
    groups = [(own, dict(own)) for learner in learners for own in learner.optimizer.param_groups]

    def restore() -> None:
        for group, before in groups:
            group.clear()
            group.update(before)

    return restore


class Schedulers:
    """``by_model`` has them by the index of their model."""

    def __init__(self, learners: Sequence[Learner], given: Any, interval: str, mode: str) -> None:
        if interval not in ("epoch", "step"):
            raise ValueError(f'scheduler_interval must be "epoch" or "step", not {interval!r}.')
        if callable(given):
            given = [given(learner.optimizer) for learner in learners]
        names = [learner.name for learner in learners]
        each = [] if given is None else arguments.one_each(given, names, "schedulers")
        self.by_model = {index: own for index, own in enumerate(each) if own is not None}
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
        """A plateau is one of the monitored values, unless it expects them to go the other way."""
        for index, scheduler in self.by_model.items():
            if mask[index] and isinstance(scheduler, ReduceLROnPlateau):
                scheduler.step(float((monitored if scheduler.mode == mode else losses)[index]))
            elif mask[index]:
                scheduler.step()
