"""All that a run of ``fit`` carries from one epoch to the next, as plain data."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...runtime.generators import AllGenerators
from .. import checkpoint
from ..arguments import is_number
from ..handle import TrainerHandle
from .loaders import Loaders
from .means import Means
from .schedulers import Schedulers
from .stopping import Stopping


class Tables:
    """The means of each epoch's training and validation. ``done`` counts the epochs."""

    def __init__(self, count: int, epochs: int) -> None:
        self._count, self._epochs, self.done = count, epochs, 0
        self._tables: tuple[Means, Means] = {}, {}
        self._room = 0

    def append(self, *rows: Means) -> None:
        if self.done == self._room:  # Epochs may be far more than early stopping will allow.
            self._room = 2 * self._room + 16
            for tables in self._tables:
                tables.update({name: self._padded(own, self._room) for name, own in tables.items()})
        for tables, row in zip(self._tables, rows, strict=True):
            for name, values in row.items():
                if name not in tables:
                    tables[name] = self._padded(None, self._room)
                tables[name][self.done] = values
        self.done += 1

    def _padded(self, table: np.ndarray | None, rows: int) -> np.ndarray:
        padded = np.full((rows, self._count), np.nan)
        if table is not None:
            padded[: self.done] = table[: self.done]
        return padded

    def tensors(self, *, is_whole: bool = False) -> list[dict[str | None, Tensor]]:
        """Return copies, with a row for each epoch that is done or, if whole, was asked for."""
        rows = max(self.done, self._epochs * is_whole)
        return [
            {name: torch.from_numpy(self._padded(own.get(name), rows)) for name in (None, *own)}
            for own in self._tables
        ]

    def load(self, saved: list[dict[str | None, Tensor]]) -> None:
        self._room = self.done = len(saved[0][None])
        for tables, own in zip(self._tables, saved, strict=True):
            tables.update({name: values.numpy() for name, values in own.items()})


class RunState:
    """``settings`` are the options of ``fit`` that a resumed run has to share."""

    schedulers: Schedulers

    def __init__(
        self,
        trainer: TrainerHandle,
        settings: dict[str, Any],
        loaders: Mapping[str, Loaders | None],
        stopping: Stopping,
        tables: Tables,
    ) -> None:
        self._trainer, self._settings, self._stopping = trainer, settings, stopping
        self._loaders = {what: own for what, own in loaders.items() if own is not None}
        self.tables = tables
        self.best_states: dict[int, list[dict[str, Any]]] = {}

    def common_part(self) -> dict[str, Any]:
        """Return what is the same on all ranks."""
        return {
            "settings": self._settings,
            "history": self.tables.tensors(),
            "stopping": self._stopping.state_dict(),
        }

    def rank_part(self) -> dict[str, Any]:
        devices = {learner.device for learner in self._trainer.learners}
        return {
            "generators": AllGenerators(devices).state_dict(),
            "draws": self._trainer.shard.calls,
            "loaders": {what: own.state_dict() for what, own in self._loaders.items()},
        }

    def model_part(self, index: int) -> dict[str, Any]:
        """Return what a model has beside its part of the trainer's state."""
        learner, scheduler = self._trainer.learners[index], self.schedulers.by_model.get(index)
        return {
            "defaults": _numbers_in(learner.optimizer.defaults),
            "trained": [p.requires_grad for m in learner.modules for p in m.parameters()],
            "scheduler_class": None if scheduler is None else type(scheduler).__name__,
            "scheduler": None if scheduler is None else scheduler.state_dict(),
            "best": self.best_states.get(index),
            "plain_calls": {job.name: count for job, count in learner.plain_calls.items()},
        }

    def _own_rank(self, saved: Mapping[str, Any]) -> Mapping[str, Any]:
        return saved["ranks"][self._trainer.shard.ranks.rank % len(saved["ranks"])]

    def check(self, saved: Mapping[str, Any]) -> None:
        """Raise unless this run can go on from the saved one."""
        checkpoint.checked(self._trainer.learners, saved["trainer"])
        for difference in self._differences(saved):
            raise ValueError(f"{difference}. Nothing was changed.")

    def _differences(self, saved: Mapping[str, Any]) -> Iterator[str]:
        names = [own["name"] for own in saved["trainer"]["models"]]
        if names != [learner.name for learner in self._trainer.learners]:
            yield "it has the models in another order"
        for name, value in self._settings.items():
            if saved["settings"][name] != value and (name != "restore_best" or value):
                yield f"it was run with {name}={saved['settings'][name]!r}, not {value!r}"
        loaders = self._own_rank(saved)["loaders"]
        if loaders.keys() != self._loaders.keys():
            yield f"it was run with{'' if 'validation' in loaders else 'out'} validation"
        for what, own in self._loaders.items():
            if not own.fits(loaders[what]):
                yield f"its {what} had other data, rows or options"
        for learner, own in zip(self._trainer.learners, saved["models"], strict=True):
            for name, value in _numbers_in(learner.optimizer.defaults).items():
                if (before := own["defaults"].get(name, value)) != value:
                    yield f"model {learner.name!r} began with {name}={before}, not {value}"

    def check_schedulers(self, saved: Mapping[str, Any] | None) -> None:
        for learner in self._trainer.learners:
            scheduler = self.schedulers.by_model.get(learner.index)
            name, subject = type(scheduler).__name__, f"the scheduler of model {learner.name!r}"
            if scheduler is not None and not hasattr(scheduler, "load_state_dict"):
                raise TypeError(f"{subject} is a {name}, which has no state_dict to save.")
            before = saved and (saved["models"][learner.index]["scheduler_class"] or "NoneType")
            if before and before != name:
                words = f"{subject} was {before}, not {name}".replace("NoneType", "None")
                raise ValueError(f"{words}. Nothing was changed.")

    def load(self, saved: Mapping[str, Any]) -> None:
        """The trainer has been loaded already."""
        trainer, own = self._trainer, self._own_rank(saved)
        self.tables.load(saved["history"])
        self._stopping.load_state_dict(saved["stopping"])
        for learner, part in zip(trainer.learners, saved["models"], strict=True):
            parameters = [p for module in learner.modules for p in module.parameters()]
            for parameter, is_trained in zip(parameters, part["trained"], strict=True):
                parameter.requires_grad_(is_trained)
            if part["scheduler"] is not None:
                self.schedulers.by_model[learner.index].load_state_dict(part["scheduler"])
            if part["best"] and self._settings["restore_best"] and trainer.shard.own[learner.index]:
                self.best_states[learner.index] = part["best"]
            for job in learner.plain_calls:
                learner.plain_calls[job] = part["plain_calls"][job.name]
        for what, loaders in self._loaders.items():
            loaders.load_state_dict(own["loaders"][what])
        trainer.shard.calls = own["draws"]
        AllGenerators({x.device for x in trainer.learners}).load_state_dict(own["generators"])


def _numbers_in(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Tensors are left out, since a scheduler writes to them."""
    found = {name: float(own) for name, own in settings.items() if is_number(own)}
    pairs = {name: own for name, own in settings.items() if isinstance(own, tuple | list)}
    return found | {
        k: list(map(float, own)) for k, own in pairs.items() if all(map(is_number, own))
    }
