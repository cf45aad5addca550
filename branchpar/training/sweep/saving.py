"""The checkpoint file of ``fit``: written whole or not at all, and checked before it is used."""

import io
import os
import pickle
import zipfile
import zlib
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...placement import CPU, size_in_bytes, values_key
from ...reasons import first_line
from .. import checkpoint
from ..handle import TrainerHandle
from .frozen import FrozenWeights
from .run_state import RunState

KIND, FORMAT = "branchpar.fit", 1
# Frozen weights are left out if they are larger than this, and than the trained ones.
_MOST_FROZEN_BYTES = 2**24
_LEFT_OUT = "frozen, with the CRC-32 "
_DAMAGE = (RuntimeError, OSError, EOFError, pickle.UnpicklingError, zipfile.BadZipFile, zlib.error)


class Checkpoint:
    """Only rank 0 touches the file."""

    def __init__(self, path: Any, trainer: TrainerHandle) -> None:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"checkpoint must be a path, not {type(path).__name__}.")
        self._name, self._path = repr(os.fspath(path)), Path(path).expanduser().resolve()
        self._draft = self._path.with_name(f".{self._path.name}.part")
        self._trainer, self._ranks = trainer, trainer.shard.ranks
        self._frozen = FrozenWeights(())
        self._marks: dict[int, str] = {}  # By a frozen weight's id, what is saved in its place.

    def read(self, resume: bool) -> dict[str, Any] | None:
        """Return what there is to resume from, with the models' own frozen weights filled in."""
        with self._ranks.together("fit") as collective:
            if self._ranks.rank == 0 and self._path.exists():
                if self._path.is_dir():
                    raise IsADirectoryError(f"checkpoint {self._name} is a folder.\nName a file.")
                if not resume:
                    raise FileExistsError(
                        f"checkpoint {self._name} exists.\n"
                        "Pass resume=True to go on from it, or delete it to start anew."
                    )
                collective.result = self._load()
        return collective.results[0]

    def _load(self) -> dict[str, Any]:
        try:
            with zipfile.ZipFile(self._path) as archive:  # Torch checks no checksum.
                if torch.serialization.get_crc32_options() and (part := archive.testzip()):
                    raise zipfile.BadZipFile(f"{part} has changed")
            saved = torch.load(self._path, CPU, weights_only=True)
        except _DAMAGE as error:
            raise ValueError(
                f"checkpoint {self._name} is truncated, damaged or no checkpoint "
                f"({first_line(error)}). Nothing was changed.\nDelete it to start anew."
            ) from error
        if not isinstance(saved, dict) or saved.get("kind") != KIND:
            raise ValueError(
                f"{self._name} is not a checkpoint that fit wrote. Nothing was changed.\n"
                "For the result of state_dict(), use trainer.load_state_dict."
            )
        if saved["format"] > FORMAT:
            raise ValueError(
                f"checkpoint {self._name} has the format {saved['format']}, but this version reads "
                f"formats up to {FORMAT}.\nUpgrade branchpar."
            )
        return saved

    @contextmanager
    def comparing(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise ValueError(
                f"checkpoint {self._name} is of another sweep: {error}\n"
                "Name another file, or delete it to start anew."
            ) from error
        except (KeyError, TypeError, IndexError) as error:
            raise ValueError(
                f"checkpoint {self._name} is damaged ({error!r}). Nothing was changed."
            ) from error

    def fill_in_frozen(self, saved: Mapping[str, Any]) -> None:
        learners = {learner.name: learner for learner in self._trainer.learners}
        for part in (own for own in saved["trainer"]["models"] if own["name"] in learners):
            for module, key in zip(learners[part["name"]].modules, ("model", "loss"), strict=False):
                live = module.state_dict(keep_vars=True)
                for name, mark in part[key].items():
                    if name in live and isinstance(mark, str) and mark.startswith(_LEFT_OUT):
                        if self._mark_of(live[name]) != mark:
                            raise ValueError(
                                f"the frozen {name!r} of model {part['name']!r}, which is not in "
                                "the file, had other values. Nothing was changed."
                            )
                        part[key][name] = live[name].detach()

    def _mark_of(self, tensor: Tensor) -> str:
        if id(tensor) not in self._marks:
            data = tensor.detach().to(CPU).contiguous().view(-1).view(torch.uint8)
            self._marks[id(tensor)] = f"{_LEFT_OUT}{zlib.crc32(data.numpy().data):08x}"
        return self._marks[id(tensor)]

    def start(self, state: RunState, saved: Mapping[str, Any] | None) -> None:
        """Make sure that it can be written, and go on from what was saved."""
        trainer = self._trainer
        with self._ranks.together("fit"):
            state.check_schedulers(None)
            if saved is not None:
                with self.comparing():
                    state.check_schedulers(saved)
            own = [state.model_part(learner.index) for learner in trainer.learners]
            _refuse_objects([own, state.rank_part()])
            if self._ranks.rank == 0:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._draft.touch()
                self._draft.unlink()
        if saved is not None:
            trainer.load_state_dict(saved["trainer"])
            state.load(saved)
        modules = [module for learner in trainer.learners for module in learner.modules]
        frozen = FrozenWeights(modules)
        if saved is not None:  # Others were trained before they were frozen.
            frozen.tensors = {key: own for key, own in frozen.tensors.items() if key in self._marks}
        trained = size_in_bytes(p for m in modules for p in m.parameters() if p not in frozen)
        if size_in_bytes(frozen.tensors.values()) > max(_MOST_FROZEN_BYTES, trained):
            self._frozen = frozen

    def write(self, state: RunState) -> None:
        trainer, own = self._trainer, self._trainer.shard.own
        with self._ranks.together("checkpoint") as collective:
            self._frozen.refresh()
            frozen = self._frozen.tensors.values()
            copies: dict[Hashable, Any] = {values_key(p): self._mark_of(p) for p in frozen}
            models = {
                x.index: (
                    (checkpoint.part_of(x, copies), bool(trainer.active[x.index])),
                    checkpoint.copied(state.model_part(x.index), copies),
                )
                for x in trainer.learners
                if own[x.index]
            }
            collective.result = models, checkpoint.copied(state.rank_part(), {})
        by_rank, ranks = zip(*collective.results, strict=True)
        parts, models = zip(*trainer.shard.merged(list(by_rank)), strict=True)  # type: ignore[assignment]
        whole = {"kind": KIND, "format": FORMAT, "models": list(models), "ranks": list(ranks)}
        whole |= {"trainer": checkpoint.joined(parts, trainer.learners[0].recipe)}
        with self._ranks.together("checkpoint"):
            if self._ranks.rank == 0:
                self._replace_with(whole | state.common_part())

    def _replace_with(self, whole: dict[str, Any]) -> None:
        try:
            with self._draft.open("wb") as file:
                torch.save(whole, file)
                file.flush()
                os.fsync(file.fileno())
            self._draft.replace(self._path)
        except BaseException as error:
            self._draft.unlink(missing_ok=True)
            error.add_note(f"Raised while writing {self._name}, which is as it was.")
            raise


def _refuse_objects(state: Any) -> None:
    try:
        torch.save(checkpoint.copied(state, {}), file := io.BytesIO())
        file.seek(0)
        names = torch.serialization.get_unsafe_globals_in_checkpoint(file)  # type: ignore[arg-type]
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        names = [first_line(error)]
    if names:
        raise TypeError(
            f"the state_dict of a scheduler or a loader holds objects ({', '.join(names)}), but a "
            "checkpoint opens with weights_only=True.\nHave it return tensors and plain data."
        )
