"""The epochs of ``fit``: training, validation, early stopping and what follows each."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from ...core.distributed.ranks import Collective
from ...core.progress import Bar
from ...core.reasons import first_line
from ...core.summary import printable
from ..arguments import checked_count
from ..handle import TrainerHandle
from ..learner import Job
from ..resume.run_state import FitState
from ..resume.saving import Checkpoint
from .best_weights import BestWeights, refuse_shared_training
from .history import History
from .loaders import Loaders
from .means import Means
from .passes import (
    averaged,
    refuse_nan_data,
    unknown_monitor,
    with_lazy_hooks_run,
    with_monitor_checked,
)
from .schedulers import Schedulers, settings_restorer
from .stopping import Stopping


@dataclass(frozen=True)
class FitOptions:
    """The arguments of ``ParallelTrainer.fit``."""

    batches: Any
    epochs: int
    validation: Any
    prepare: Callable[..., Any] | None
    schedulers: Any
    scheduler_interval: str
    patience: int | None
    min_delta: float
    restore_best: bool
    progress: bool | None
    monitor: str | None
    mode: str | None
    on_epoch: Callable[[History], Any] | None
    checkpoint: Any
    resume: bool


class Fit:
    """Runs one call of ``fit``. It checks every argument before the first step."""

    def __init__(self, trainer: TrainerHandle, options: FitOptions) -> None:
        self._trainer, self._options, ranks = trainer, options, trainer.shard.ranks
        with ranks.together("fit") as collective:
            self._check_and_open()
            collective.result = (
                *(self._epochs, options.patience, options.min_delta, options.validation is None),
                *(options.monitor, self._mode, options.checkpoint is None, options.resume),
                *(options.on_epoch is None, options.restore_best),
            )
        what = "epochs, patience, validation, monitor, on_epoch or checkpoint"
        collective.check_agreement(what, "Give all ranks the same.")
        saved = self._checkpoint.read(options.resume) if self._checkpoint else None
        if saved is None and self._epochs:
            self._refuse_hopeless()
        are_built = callable(options.schedulers) and saved is None
        restore = settings_restorer(trainer.learners if callable(options.schedulers) else ())
        self._undo_schedulers = restore if are_built else lambda: None
        try:
            with ranks.together("fit"):
                self._state = self._begin()
            if self._checkpoint is not None:
                self._checkpoint.start(self._state, saved)
        except BaseException:
            restore()
            raise
        self._resumed_at = None if saved is None else self._state.tables.done
        kept = [x for x in trainer.learners if options.restore_best and trainer.shard.own[x.index]]
        self._best = BestWeights(kept, self._state.best_states)

    def _refuse_hopeless(self) -> None:
        """Raise if no model is active, or if a NaN in the data would reach a loss."""
        trainer = self._trainer
        with trainer.shard.ranks.together("fit") as collective:
            for loaders in filter(None, (self._batches, self._validation)):
                refuse_nan_data(trainer, loaders)
            collective.result = bool((trainer.active & trainer.shard.own).any())
        if not any(collective.results):
            raise ValueError(
                "no model is active: patience or stop() has stopped them all.\n"
                "Set trainer.active[:] = True to train them further."
            )

    def _check_and_open(self) -> None:
        trainer, options = self._trainer, self._options
        for name in ("prepare", "on_epoch"):
            if (callback := getattr(options, name)) is not None and not callable(callback):
                raise TypeError(f"{name} must be a function, not {type(callback).__name__}.")
        if not isinstance(options.monitor, str | None):
            raise TypeError(f"monitor must be a metric's name or None, not {options.monitor!r}.")
        if not isinstance(options.resume, bool):
            raise TypeError(f"resume must be True or False, not {options.resume!r}.")
        if options.resume and options.checkpoint is None:
            raise ValueError("resume=True needs a file to resume from.\nPass checkpoint=path.")
        self._epochs = checked_count("epochs", options.epochs, 0)
        self._monitor = None if options.monitor == "loss" else options.monitor
        if self._monitor is not None and options.mode is None:
            raise ValueError(
                f"monitor is {self._monitor!r}, but nothing says which end of it is best.\n"
                'Pass mode="max" or mode="min".'
            )
        self._mode = "min" if options.mode is None else options.mode
        by_step = options.scheduler_interval == "step" and options.schedulers is not None
        self._batches = Loaders(
            "batches", options.batches, trainer, options.prepare, is_stepwise=by_step
        )
        self._validation: Loaders | None = None
        if options.validation is not None:
            self._validation = Loaders("validation", options.validation, trainer, options.prepare)
        for loaders in filter(None, (self._batches, self._validation)):
            loaders.check(self._epochs)
        count = len(trainer.learners)
        self._stopping = Stopping(count, options.patience, options.min_delta, self._mode)
        if options.restore_best:
            refuse_shared_training(trainer.learners)
        self._bar = Bar(
            "Training", self._epochs, False if trainer.shard.ranks.rank else options.progress
        )
        self._checkpoint: Checkpoint | None = None
        if options.checkpoint is not None:
            self._checkpoint = Checkpoint(options.checkpoint, trainer)

    def _begin(self) -> FitState:
        trainer, options, interval = self._trainer, self._options, self._options.scheduler_interval
        shared = vars(options) | {
            "monitor": self._monitor,
            "mode": self._mode,
            "interval": interval,
        }
        loaders = {"batches": self._batches, "validation": self._validation}
        state = FitState(trainer, shared, loaders, self._stopping)
        group_options = state.group_options() if self._checkpoint else {}
        state.schedulers = Schedulers(trainer.learners, options.schedulers, interval, self._mode)
        if self._checkpoint is not None:
            state.watch(group_options)
        return state

    def history(self) -> History:
        tables, trainer = self._state.tables, self._trainer
        train, validation = tables.tensors()
        return History(
            train.pop(None),
            validation.pop(None),
            torch.tensor(self._stopping.best_epoch, device="cpu"),
            train,  # type: ignore[arg-type]
            validation,  # type: ignore[arg-type]
            tuple(learner.name for learner in trainer.learners) if trainer.is_named else None,
            self._monitor,
            self._mode,
            torch.tensor(tables.epochs, device="cpu"),
        )

    def run(self) -> None:
        try:
            with self._bar, self._trainer.fitting():
                self._run_epochs()
        except BaseException as error:
            error.add_note("trainer.history has the epochs that were finished.")
            try:
                self._finish()
            except Exception as failure:  # As after an error of the GPU, or the end of a rank.
                error.add_note(f"The weights may not be the final ones: {first_line(failure)}")
            raise
        self._finish()

    def _finish(self) -> None:
        with self._trainer.shard.ranks.together("fit"):
            self._best.restore()
        self._trainer.shard.share_weights(self._trainer.learners)
        if self._checkpoint is not None:
            self._checkpoint.leave(self._state)

    def _run_epochs(self) -> None:
        trainer, tables, on_epoch = self._trainer, self._state.tables, self._options.on_epoch
        self._bar.show(tables.done, self._status())
        for epoch in range(tables.done, self._epochs):
            # Ranks need nothing of one another within an epoch.
            with trainer.shard.ranks.together("fit") as collective:
                collective.result = (
                    *self._local_epoch(epoch, collective),
                    trainer.active,
                )
            *means, active = zip(*collective.results, strict=True)
            trainer.active[:] = trainer.shard.merged_rows(active)
            if not trainer.active.any():
                break
            self._conclude(epoch, *map(self._merged, means))
            if on_epoch is not None:
                self._call(on_epoch)
            if self._checkpoint is not None:
                self._checkpoint.write(self._state)
            self._bar.show(epoch + 1, self._status())

    def _call(self, on_epoch: Callable[[History], Any]) -> None:
        """Call ``on_epoch``, which may read any model and write to any data."""
        self._trainer.shard.share_weights(self._trainer.learners)
        with self._trainer.shard.ranks.together("on_epoch"):
            for loaders in self._state.loaders.values():
                loaders.is_stale = True
            on_epoch(self.history())
            self._best.follow_frozen()
            if self._checkpoint is not None:
                self._state.settings.remember(self._state.data())

    def _local_epoch(self, epoch: int, collective: Collective) -> tuple[Means, Means]:
        """Train and validate this rank's models for one epoch, and return the means of both."""
        trainer, is_local, state = self._trainer, self._trainer.shard.own, self._state
        if not (trainer.active & is_local).any():
            return {}, {}
        turns = self._batches.epoch(trainer.active, is_local)
        if epoch == 0 and self._monitor is not None:
            try:
                turns = with_monitor_checked(trainer, turns, self._monitor, self._validation)
            except ValueError:
                self._undo_schedulers()
                raise
        elif epoch == self._resumed_at:
            turns = with_lazy_hooks_run(trainer, turns)
        self._steps, length = 0, self._batches.length()
        after = partial(self._after_steps, epoch, length, collective)
        train, validation = averaged(trainer, Job.TRAIN, turns, after), Means()
        if self._validation is not None and (trainer.active & is_local).any():
            with trainer.evaluating():
                turns = self._validation.epoch(trainer.active, is_local)
                validation = averaged(trainer, Job.EVALUATE, turns, lambda *_: collective.pulse())
        watched, mask = validation if self._validation else train, trainer.active & is_local
        if mask.any() and self._monitor not in watched:
            names = [name for name in watched if name is not None]
            raise unknown_monitor(str(self._monitor), trainer.learners[mask.argmax()], names)
        if mask.any() and not state.schedulers.by_step:
            values = {"losses": watched[None], "monitored": watched[self._monitor]}
            state.schedulers.step(mask, **values, mode=self._mode)
        return train, validation

    def _after_steps(
        self, epoch: int, length: int | None, collective: Collective, steps: int, mask: np.ndarray
    ) -> None:
        if self._state.schedulers.by_step:
            self._state.schedulers.step(mask & [not x.pending for x in self._trainer.learners])
        self._steps += steps
        self._bar.show(epoch + (min(1, self._steps / length) if length else 0))
        collective.pulse()

    def _merged(self, by_rank: tuple[Means, ...]) -> Means:
        lacking = np.full(len(self._trainer.learners), np.nan)
        names = dict.fromkeys([None, *(name for means in by_rank for name in means)])
        merge = self._trainer.shard.merged_rows
        return {name: merge([means.get(name, lacking) for means in by_rank]) for name in names}

    def _conclude(self, epoch: int, train: Means, validation: Means) -> None:
        """Record an epoch's means, keep the best weights, and stop the models that have stalled."""
        active, is_local = self._trainer.active, self._trainer.shard.own
        values = (validation if self._validation else train)[self._monitor]
        if self._options.restore_best:
            with self._trainer.shard.ranks.together("fit"):
                improved = self._stopping.improved(values, active) & is_local
                self._best.keep(np.flatnonzero(improved).tolist())
        self._state.tables.append(active, train, validation)
        active &= ~self._stopping.after(epoch, values, active)

    def _status(self) -> str:
        best, active = self._stopping.best_value, self._trainer.active
        start = "" if best is None else f"best {printable(self._monitor or 'loss')} {best:.4g}, "
        return f"{start}{active.sum()} of {len(active)} active"
