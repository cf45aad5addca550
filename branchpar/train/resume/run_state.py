"""Collect, check and restore the state that ``fit`` carries from one epoch to the next."""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from ...core.runtime.generators import AllGenerators
from ...core.state.tables import is_generator
from .. import checkpoint
from ..arguments import is_number
from ..handle import TrainerHandle
from ..sweep.loaders import Loaders
from ..sweep.means import Means
from ..sweep.schedulers import Schedulers
from ..sweep.stopping import Stopping
from ..sweep.workers import PersistentWorkers
from .first_weights import Moments, chosen_seed, generator_mark, moments_of, other_weights
from .settings import Settings

_OPTIONS = "monitor", "mode", "restore_best", "interval"


class Tables:
    """Stores each epoch's mean training and validation losses and metrics. ``done`` counts rows."""

    def __init__(self, count: int) -> None:
        self._count, self.done = count, 0
        self.epochs = np.zeros(count, np.int64)  # Those in which each model was trained.
        self._tables: tuple[Means, Means] = {}, {}
        self._room = 0

    def append(self, active: np.ndarray, *rows: Means) -> None:
        self.epochs += active
        if self.done == self._room:  # Epochs may be far more than early stopping will allow.
            self._room = 2 * self._room + 16
            for tables in self._tables:
                tables.update({name: self._padded(tables[name], self._room) for name in tables})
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

    def tensors(self) -> list[dict[str | None, Tensor]]:
        """Return copies of the training and the validation tables, with a row for each epoch."""
        return [
            {k: torch.from_numpy(self._padded(tables.get(k), self.done)) for k in (None, *tables)}
            for tables in self._tables
        ]

    def load(self, saved: list[dict[str | None, Tensor]], epochs: Tensor | None) -> None:
        self._room = self.done = len(saved[0][None])
        self.epochs[:] = ((~saved[0][None].isnan()).sum(0) if epochs is None else epochs).numpy()
        for tables, tensors in zip(self._tables, saved, strict=True):
            tables.update({name: values.numpy() for name, values in tensors.items()})


class FitState:
    """Collects the state of a run of ``fit`` for a checkpoint, and checks and loads a saved one.

    ``options`` are those of ``fit`` that a resumed run has to share.
    """

    schedulers: Schedulers

    def __init__(
        self,
        trainer: TrainerHandle,
        options: dict[str, Any],
        loaders: Mapping[str, Loaders | None],
        stopping: Stopping,
    ) -> None:
        self._trainer, self._options, self._stopping = trainer, options, stopping
        self.loaders = {what: x for what, x in loaders.items() if x is not None}
        self.tables = Tables(len(trainer.learners))
        self.best_states: dict[int, list[dict[str, Any]]] = {}
        self._workers: dict[int, PersistentWorkers] = {}
        self._helpers: dict[str, Any] = {}
        self.settings = Settings(trainer.learners)

    def group_options(self) -> dict[str, Any]:
        """Return the options of all optimizers' groups, by name."""
        return {
            f"{name} in group {number} of optimizers[{learner.name!r}]": (
                value.tolist() if isinstance(value, Tensor) else value
            )
            for learner in self._trainer.learners
            for number, group in enumerate(learner.optimizer.param_groups)
            for name, value in group.items()
            if name not in ("params", "param_names", "initial_lr", *checkpoint.KERNEL_SETTINGS)
        }

    def roots(self) -> dict[str, Any]:
        """Return by name the objects from which all settings of the run can be reached."""
        roots = {name: self._options[name] for name in ("patience", "min_delta", "prepare")}
        for learner in self._trainer.learners:
            name, named = f"[{learner.name!r}]", dict(learner.model.named_parameters())
            paths = {id(parameter): path for path, parameter in named.items()}
            groups = learner.optimizer.param_groups
            roots |= {
                f"models{name}": learner.model,
                f"loss{name}": learner.loss,
                f"optimizers{name}": learner.optimizer,
                f"schedulers{name}": self.schedulers.by_model.get(learner.index),
                f"the frozen part of models{name}": [
                    k for k in named if not named[k].requires_grad
                ],
                f"the grouping of optimizers{name}": [
                    [paths.get(id(parameter)) for parameter in group["params"]] for group in groups
                ],
            }
            roots |= {f"{k} of models{name}": value for k, value in vars(learner.recipe).items()}
        return roots | self.data() | self.group_options() | self._helpers

    def data(self) -> dict[str, Any]:
        """Return the loaders and their parts, by name."""
        return {k: v for loaders in self.loaders.values() for k, v in loaders.settings().items()}

    def _helpers_of(self, on_epoch: Any) -> dict[str, Any]:
        """Return the schedulers, generators and modules that only ``on_epoch`` reaches.

        Whatever else it reaches, such as a log, is no setting.
        """
        kinds, roots = (LRScheduler, nn.Module), {"on_epoch": on_epoch} if on_epoch else {}
        reached = self.settings.read(roots, widens=False).objects.items()
        helpers = {path: x for path, x in reached if isinstance(x, kinds) or is_generator(x)}
        roots = self.roots() if helpers else {}
        known = set(map(id, self.settings.read(roots, widens=False).objects.values()))
        return {path: helper for path, helper in helpers.items() if id(helper) not in known}

    def watch(self, group_options: Mapping[str, Any]) -> None:
        """Snapshot the run's initial settings. ``group_options`` predate any scheduler."""
        self.settings.remember(self.data())
        self._helpers = self._helpers_of(self._options["on_epoch"])
        self.settings.begin({**self.roots(), **group_options})
        self._first_weights: dict[str, Any] = {
            "seed": chosen_seed(),
            "generator": generator_mark(),
            "moments": self.moments(),
        }
        for loaders in self.loaders.values():
            loaders.workers = self._workers
            self._workers |= {
                id(x): PersistentWorkers(x) for x in loaders.with_persistent_workers()
            }

    def moments(self) -> list[Moments]:
        return [moments_of(dict(x.model.named_parameters())) for x in self._trainer.learners]

    def _other_first_weights(self, saved: Mapping[str, Any], left: list[Moments]) -> Iterator[str]:
        """Yield a sentence for each model that is initialised otherwise than in the saved run.

        It may also have the file's weights, or those that an earlier run in this process ``left``.
        """
        before, now = self._part_of_this_rank(saved).get("first_weights", {}), self._first_weights
        seeds = before.get("seed"), now["seed"]
        is_new_rank = self._trainer.shard.ranks.rank >= len(saved["ranks"])
        is_reseeded = None not in seeds and seeds[0] != seeds[1] and not is_new_rank
        for learner in self._trainer.learners if before else ():
            at, is_seeded = learner.index, before["generator"] == now["generator"]
            compare = partial(other_weights, now=now["moments"][at], is_seeded_alike=is_seeded)
            name = next(compare(before["moments"][at]), None)
            if name or is_reseeded:
                state = saved["trainer"]["models"][at]["model"]
                stored = moments_of({k: state.get(k) for k, _ in learner.model.named_parameters()})
                if now["moments"][at] in (stored, *left[at : at + 1]):
                    continue
                if is_reseeded:
                    yield "torch's seed was {}, not {}".format(*seeds)
                else:
                    yield f"the {name} of model {learner.name!r} began with other values"

    def common_part(self) -> dict[str, Any]:
        """Return the checkpoint part that all ranks share: options, history and early stopping."""
        return {
            "settings": {name: self._options[name] for name in _OPTIONS},
            "history": self.tables.tensors(),
            "epochs": torch.from_numpy(self.tables.epochs),
            "stopping": self._stopping.state_dict(),
        }

    def rank_part(self) -> dict[str, Any]:
        devices = {learner.device for learner in self._trainer.learners}
        return {
            "generators": AllGenerators(devices).state_dict(),
            "draws": self._trainer.shard.calls,
            "first_weights": self._first_weights,
            "loaders": {what: loaders.state_dict() for what, loaders in self.loaders.items()},
            "workers": [workers.passes for workers in self._workers.values()],
            "settings": self.settings.state_dict(self.roots()),
        }

    def model_part(self, index: int) -> dict[str, Any]:
        """Return what a checkpoint holds for one model, beside the trainer's state."""
        learner, scheduler = self._trainer.learners[index], self.schedulers.by_model.get(index)
        return {
            "trained": [p.requires_grad for m in learner.modules for p in m.parameters()],
            "scheduler_class": None if scheduler is None else type(scheduler).__name__,
            "scheduler": None if scheduler is None else scheduler.state_dict(),
            "best": self.best_states.get(index),
            "plain_calls": {job.name: count for job, count in learner.plain_calls.items()},
        }

    def _part_of_this_rank(self, saved: Mapping[str, Any]) -> Mapping[str, Any]:
        return saved["ranks"][self._trainer.shard.ranks.rank % len(saved["ranks"])]

    def began_with(self, saved: Mapping[str, Any], start: Mapping[str, str]) -> bool:
        return saved["format"] > 1 and self._part_of_this_rank(saved)["settings"]["start"] == start

    def check(
        self, saved: Mapping[str, Any], left: Mapping[str, str], weights: list[Moments]
    ) -> None:
        """Raise unless this run can resume the saved one.

        ``left`` and ``weights`` are what an earlier run of it in this process has left, if any.
        """
        checkpoint.checked(self._trainer.learners, saved["trainer"])
        self.check_schedulers(saved)
        for difference in chain(
            self._differences(saved, left), self._other_first_weights(saved, weights)
        ):
            raise ValueError(f"{difference}. Nothing was changed.")

    def _differences(self, saved: Mapping[str, Any], left: Mapping[str, str]) -> Iterator[str]:
        names = [model["name"] for model in saved["trainer"]["models"]]
        if names != [learner.name for learner in self._trainer.learners]:
            yield "it has the models in another order"
        for name in _OPTIONS:
            before, value = saved["settings"][name], self._options[name]
            if before != value and (name != "restore_best" or value):
                yield f"it was run with {name}={before!r}, not {value!r}"
        part = self._part_of_this_rank(saved)
        if part["loaders"].keys() != self.loaders.keys():
            yield f"it was run with{'' if 'validation' in part['loaders'] else 'out'} validation"
        for what, loaders in self.loaders.items():
            if not loaders.fits(part["loaders"][what]):
                yield f"its {what} had other data, rows or options"
        if saved["format"] > 1:
            if len(part["workers"]) != len(self._workers):
                yield "its loaders had another value of persistent_workers"
            yield from self.settings.differences(part["settings"], left)
            return
        for learner, model in zip(self._trainer.learners, saved["models"], strict=True):
            for name, value in _numbers_in(learner.optimizer.defaults).items():
                if (before := model["defaults"].get(name, value)) != value:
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
        """Restore the run from a checkpoint. The trainer's own state must be loaded first."""
        trainer, rank_part = self._trainer, self._part_of_this_rank(saved)
        self.tables.load(saved["history"], saved.get("epochs"))
        self._stopping.load_state_dict(saved["stopping"])
        for learner, part in zip(trainer.learners, saved["models"], strict=True):
            parameters = [p for module in learner.modules for p in module.parameters()]
            for parameter, is_trained in zip(parameters, part["trained"], strict=True):
                parameter.requires_grad = is_trained
            if part["scheduler"] is not None:
                self.schedulers.by_model[learner.index].load_state_dict(part["scheduler"])
            if part["best"] and self._options["restore_best"] and trainer.shard.own[learner.index]:
                self.best_states[learner.index] = part["best"]
            for job in learner.plain_calls:
                learner.plain_calls[job] = part["plain_calls"][job.name]
        if saved["format"] > 1:
            # Workers keep the dataset as it was when they started, so they come first.
            for workers, passes in zip(self._workers.values(), rank_part["workers"], strict=True):
                workers.repeat(passes)
            parts = [part["settings"]["changed"] for part in (*saved["ranks"], rank_part)]
            changed = {path: value for part in parts for path, value in part.items()}
            self.settings.load(rank_part["settings"]["start"], changed, trainer.home())
            if changed:
                self.settings.remember(self.data())
        for what, loaders in self.loaders.items():
            loaders.load_state_dict(rank_part["loaders"][what])
        trainer.shard.calls = rank_part["draws"]
        # An older file does not say how its run began, and this run's models may be trained ones.
        self._first_weights = rank_part.get("first_weights", {})
        AllGenerators({x.device for x in trainer.learners}).load_state_dict(rank_part["generators"])


def _numbers_in(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return an optimizer's numeric defaults, as checkpoints of format 1 have them."""
    numbers = {name: float(value) for name, value in settings.items() if is_number(value)}
    pairs = {name: value for name, value in settings.items() if isinstance(value, tuple | list)}
    return numbers | {
        k: list(map(float, value)) for k, value in pairs.items() if all(map(is_number, value))
    }
