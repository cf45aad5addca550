"""The checkpoint file of ``fit``: written whole or not at all, and checked before it is used."""

import io
import os
import pickle
import zipfile
import zlib
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...core import arrays
from ...core.cache import BoundedCache
from ...core.placement import CPU, size_in_bytes, values_key
from ...core.reasons import first_line
from .. import checkpoint
from ..handle import TrainerHandle
from .first_weights import Moments
from .frozen import FrozenWeights, may_be_drawn_alike
from .run_state import FitState

KIND, FORMAT = "branchpar.fit", 2
# Frozen weights get a file of their own if they are larger than this, and than the trained ones.
_MOST_FROZEN_BYTES = 2**24
_LEFT_OUT = "frozen, with the CRC-32 "
_DAMAGE = (RuntimeError, OSError, EOFError, pickle.UnpicklingError, zipfile.BadZipFile, zlib.error)
_PLAIN = frozenset({Tensor, type(None), bool, int, float, str})

_Place = tuple[str, str, str]  # A model's name, "model" or "loss", and a key of that state dict.
# By file, the settings with which this process's latest run began, and the settings and weights
# that it left behind.
_latest_runs: BoundedCache[tuple[dict[str, str], dict[str, str], list[Moments]]] = BoundedCache(16)


class Checkpoint:
    """Reads and writes the checkpoint of a run. Only rank 0 touches the file."""

    def __init__(self, path: Any, trainer: TrainerHandle) -> None:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"checkpoint must be a path, not {type(path).__name__}.")
        self._name, self._path = repr(os.fspath(path)), Path(path).expanduser().resolve()
        self._frozen_path = self._path.with_name(f"{self._path.name}.frozen")
        self._trainer, self._ranks = trainer, trainer.shard.ranks
        self._frozen = FrozenWeights(())
        self._marks: dict[int, str] = {}  # By a frozen weight's id, what is saved in its place.

    def read(self, resume: bool) -> dict[str, Any] | None:
        """Return the contents of the file on all ranks, or None if there is no file."""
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
            with _arrays_allowed():
                if names := torch.serialization.get_unsafe_globals_in_checkpoint(self._path):
                    raise TypeError(
                        f"checkpoint {self._name} holds objects ({', '.join(names)}). Nothing was "
                        "changed.\nAllow them with torch.serialization.add_safe_globals."
                    )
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
        """Reword errors in the context to say that the file is from another run, or damaged."""
        try:
            yield
        except ValueError as error:
            raise ValueError(
                f"checkpoint {self._name} is of another sweep: {error}\n"
                "Resume with what that run began with, or name another file to start anew."
            ) from error
        except (KeyError, TypeError, IndexError) as error:
            raise ValueError(
                f"checkpoint {self._name} is damaged ({error!r}). Nothing was changed."
            ) from error

    def _weights(self) -> dict[_Place, Any]:
        return {
            (learner.name, part, key): value
            for learner in self._trainer.learners
            for module, part in zip(learner.modules, ("model", "loss"), strict=False)
            for key, value in module.state_dict(keep_vars=True).items()
        }

    def _fill_in_frozen(self, saved: Mapping[str, Any]) -> None:
        """Replace the saved checksums of frozen weights by the live weights, or by stored ones."""
        weights, lacking = self._weights(), {}
        with self._ranks.together("fit") as collective, self.comparing():
            parts = {part["name"]: part for part in saved["trainer"]["models"]}
            for (name, part, key), weight in weights.items():
                mark = parts[name][part].get(key) if name in parts else None
                if isinstance(mark, str) and mark.startswith(_LEFT_OUT):
                    parts[name][part][key] = weight.detach()
                    if self._mark_of(weight) != mark:
                        lacking[name, part, key] = mark
            collective.result = lacking
        wanted = {place: mark for marks in collective.results for place, mark in marks.items()}
        with self._ranks.together("fit") as collective:
            collective.result = self._read_frozen(wanted) if wanted and not self._ranks.rank else {}
        with self._ranks.together("fit"), self.comparing():
            for (name, part, key), mark in lacking.items():
                weight, stored = weights[name, part, key], collective.results[0].get(mark)
                # A random layer is drawn anew in each process, but another base is another sweep.
                if stored is None or not may_be_drawn_alike(stored, weight):
                    where = "is missing from" if stored is None else "is in"
                    raise ValueError(
                        f"the frozen {key!r} of model {name!r} had other values, and {where} "
                        f"{self._frozen_path.name!r}. Nothing was changed."
                    )
                parts[name][part][key], self._marks[id(weight)] = stored, mark

    def _read_frozen(self, marks: Mapping[_Place, str]) -> dict[str, Tensor]:
        """Read these frozen weights from their file, and return the intact ones by checksum."""
        weights: dict[str, Tensor] = {}
        with suppress(KeyError, *_DAMAGE):
            stored = torch.load(self._frozen_path, CPU, weights_only=True, mmap=True)
            for (name, part, key), mark in marks.items():
                if mark not in weights and _mark(stored[name][part][key]) == mark:
                    weights[mark] = stored[name][part][key]
        return weights

    def _write_frozen(self) -> None:
        self._trainer.shard.share_weights(self._trainer.learners)
        with self._ranks.together("fit"):
            stored: dict[str, dict[str, dict[str, Tensor]]] = {}
            for (name, part, key), weight in self._weights().items():
                if weight in self._frozen:
                    stored.setdefault(name, {}).setdefault(part, {})[key] = weight.detach()
            if self._ranks.rank == 0:
                _replace(self._frozen_path, stored)

    def _mark_of(self, tensor: Tensor) -> str:
        if id(tensor) not in self._marks:
            self._marks[id(tensor)] = _mark(tensor)
        return self._marks[id(tensor)]

    def start(self, state: FitState, saved: Mapping[str, Any] | None) -> None:
        """Check that the run can be saved, and resume from the checkpoint ``saved`` if given."""
        trainer = self._trainer
        if saved is not None:
            self._fill_in_frozen(saved)
        with self._ranks.together("fit") as collective:
            state.check_schedulers(None)
            if saved is not None:
                start, left, weights = _latest_runs.use(self._path) or ({}, {}, [])
                with self.comparing():
                    state.check(saved, left if state.began_with(saved, start) else {}, weights)
            parts = [(checkpoint.state_of(x), state.model_part(x.index)) for x in trainer.learners]
            _refuse_objects([parts, state.rank_part()])
            if self._ranks.rank == 0:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                _draft_of(self._path).touch()
                _draft_of(self._path).unlink()
                collective.result = self._frozen_path.exists()
        if saved is not None:
            trainer.load_state_dict(saved["trainer"])
            with self._ranks.together("fit"):
                state.load(saved)
        modules = [module for learner in trainer.learners for module in learner.modules]
        frozen = FrozenWeights(modules)
        if saved is not None:  # Others were trained before they were frozen.
            frozen.tensors = {key: p for key, p in frozen.tensors.items() if key in self._marks}
        parameters = (p for m in modules for p in m.parameters() if not nn.parameter.is_lazy(p))
        trained = size_in_bytes(p for p in parameters if p not in frozen)
        if size_in_bytes(frozen.tensors.values()) > max(_MOST_FROZEN_BYTES, trained):
            self._frozen = frozen
            if saved is None or not collective.results[0]:
                self._write_frozen()

    def leave(self, state: FitState) -> None:
        """Record the settings at a run's end, in case this process resumes with its objects."""
        state.settings.remember({})  # An on_epoch that has raised may have written to the data.
        left = state.settings.read(state.roots()).texts
        _latest_runs.put(self._path, (state.settings.start, left, state.moments()))

    def write(self, state: FitState) -> None:
        trainer, is_local = self._trainer, self._trainer.shard.own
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
                if is_local[x.index]
            }
            collective.result = models, checkpoint.copied(state.rank_part(), {})
        by_rank, ranks = zip(*collective.results, strict=True)
        parts, models = zip(*trainer.shard.merged(list(by_rank)), strict=True)  # type: ignore[assignment]
        whole = {"kind": KIND, "format": FORMAT, "models": list(models), "ranks": list(ranks)}
        whole |= {"trainer": checkpoint.joined(parts, trainer.learners[0].recipe)}
        with self._ranks.together("checkpoint"):
            if self._ranks.rank == 0:
                _refuse_objects(whole)
                _replace(self._path, whole | state.common_part())


def _mark(tensor: Tensor) -> str:
    return f"{_LEFT_OUT}{arrays.checksum(tensor):08x}"


def _draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.part")


def _replace(path: Path, contents: Any) -> None:
    try:
        with _draft_of(path).open("wb") as file:
            torch.save(contents, file)
            file.flush()
            os.fsync(file.fileno())
        _draft_of(path).replace(path)
    except BaseException as error:
        _draft_of(path).unlink(missing_ok=True)
        error.add_note(f"Raised while writing {os.fspath(path)!r}, which is as it was.")
        raise


def _arrays_allowed() -> AbstractContextManager[None]:
    """Have ``weights_only=True`` also open NumPy's arrays, and weights that have no shape yet."""
    array = np.empty(0)
    kinds: list[Any] = [np.ndarray, array.__reduce__()[0], np.dtype]
    kinds += {type(np.dtype(code)) for code in np.typecodes["All"]}
    kinds += nn.UninitializedParameter, nn.UninitializedBuffer
    known = torch.serialization.get_safe_globals()  # Those would be forbidden afterwards.
    return torch.serialization.safe_globals([kind for kind in kinds if kind not in known])


def _unusual_in(value: Any) -> Iterator[Any]:
    if type(value) in (dict, OrderedDict, list, tuple):
        for part in (*value, *value.values()) if isinstance(value, dict) else value:
            if type(part) not in _PLAIN:
                yield from _unusual_in(part)
    else:
        yield value


def _refuse_objects(state: Any) -> None:
    """Raise if ``torch.load`` with ``weights_only=True`` could not open this state."""
    try:
        torch.save(checkpoint.copied(list(_unusual_in(state)), {}), file := io.BytesIO())
        file.seek(0)
        with _arrays_allowed():
            names = torch.serialization.get_unsafe_globals_in_checkpoint(file)  # type: ignore[arg-type]
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        names = [first_line(error)]
    if names:
        raise TypeError(
            f"the state of a model, an optimizer, a scheduler or a loader holds objects "
            f"({', '.join(names)}), but a checkpoint opens with weights_only=True.\n"
            "Have its state_dict return tensors, arrays and plain data."
        )
