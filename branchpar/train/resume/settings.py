"""Identify a sweep by the settings that it began with, and restore those that changed since."""

import ast
import random
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...core import trees
from ...core.placement import memory_of
from ...core.state.tables import is_generator
from ...replay.optim.update import parameters_of
from ..learner import Learner
from .readings import Reading
from .texts import Checksums, Describer


class Settings:
    """Saves, compares and restores a run's settings, so that only the same sweep resumes."""

    def __init__(self, learners: Sequence[Learner]) -> None:
        self._learners = learners
        self._checksums: Checksums = {}

    def read(self, roots: Mapping[str, Any], *, widens: bool = True) -> Reading:
        tensors: list[Tensor] = []
        for learner in self._learners if roots else ():
            tensors += parameters_of(learner.optimizer)
            tensors += trees.tensors_in(learner.model.state_dict(keep_vars=True))
        weights = {memory_of(t) for t in tensors if not torch.nn.parameter.is_lazy(t)}
        return Reading(roots, Describer(weights, self._checksums), widens=widens)

    def remember(self, data: Mapping[str, Any]) -> None:
        """Checksum some data now, so that each checkpoint need not read it again."""
        self._checksums = {}
        self._checksums = self.read(data).describer.checksums

    def begin(self, roots: Mapping[str, Any]) -> None:
        self._first = self.read(roots)
        self.start = self._first.texts

    def state_dict(self, roots: Mapping[str, Any]) -> dict[str, Any]:
        """Return the settings at the start, the data that changed, and the objects replaced."""
        now, first = self.read(roots), self._first
        changed: dict[str, Any] = {}
        replaced: dict[str, str] = {}
        # A library's flags must not be restored without an object that it has made since.
        made = (path for path in now.private & now.objects.keys() if path not in first.objects)
        unfinished = {path.rpartition(".")[0] for path in made}
        for path, text in now.texts.items():
            holder, key, value = now.data.get(path, (None, None, None))
            if path in now.objects and is_generator(value):
                changed[path] = holder, key, _state_of(value), []
            elif text == self.start.get(path) or (
                path in now.private and (holder is None or holder in unfinished)
            ):
                continue
            elif holder is not None:
                value = list(value) if isinstance(value, deque) else value  # No file has those.
                changed[path] = holder, key, value, [t.is_cpu for t in trees.tensors_in(value)]
            # An object in the place of None is a step's leftover, such as its latest distribution.
            elif path in self.start and (path not in first.data or callable(now.objects[path])):
                replaced[path] = text
        return {"start": self.start, "changed": changed, "replaced": replaced}

    def differences(self, saved: Mapping[str, Any], left: Mapping[str, str]) -> Iterator[str]:
        """Yield a sentence for each setting in which this run differs from the saved one.

        ``left`` has the settings at the end of an earlier run in this process, whose objects this
        one may be using again.
        """
        start, texts, replaced = saved["start"], self._first.texts, saved["replaced"]
        for path, text in replaced.items():
            if texts.get(path, text) != text:
                yield f"{path} became {text} in that run. No file can hold that, so set it first"
        parts_of_replaced = tuple(f"{path}." for path in replaced)
        for path in dict.fromkeys((*texts, *start)):
            before, now = start.get(path), texts.get(path)
            if before == now or path in replaced or path.startswith(parts_of_replaced):
                continue
            live = self._first.data.get(path, (None, None, None))[2]
            if isinstance(live, nn.Parameter) and path in saved["changed"]:
                continue  # As with the models' own weights, a random start is simply replaced.
            can_go_back = before is None or path in saved["changed"] or _is_literal(before)
            if left and now == left.get(path) and (can_go_back or path in self._first.private):
                continue
            holder, _, key = path.rpartition(".")
            is_complete = holder in self._first.complete or key.startswith("hook ")
            if (before and now) or (is_complete and holder in start):
                yield f"{path} was {before or 'missing'}, not {now or 'missing'}"

    def load(self, start: dict[str, str], changed: Mapping[str, Any], home: torch.device) -> None:
        first, self.start = self._first, start
        for path, (holder, key, _) in first.data.items():
            is_ahead = start.get(path, first.texts[path]) != first.texts[path]
            if is_ahead and path not in changed and _is_literal(start[path]):
                self._put(path, holder, key, ast.literal_eval(start[path]))
        for path, (holder, key, value, on_cpu) in changed.items():
            pairs = zip(trees.tensors_in(value), on_cpu, strict=False)
            moved = {id(tensor): tensor.to(home) for tensor, is_cpu in pairs if not is_cpu}
            self._put(path, holder, key, trees.substitute(value, moved))

    def _put(self, path: str, holder: str, key: Any, saved: Any) -> None:
        live = self._first.data.get(path, (None, None, self))[2]
        if (value := _filled(live, saved)) is not live and holder in self._first.setters:
            self._first.setters[holder](key, value)


def _is_literal(text: str) -> bool:
    with suppress(ValueError, SyntaxError):
        ast.literal_eval(text)
        return True
    return False


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _filled(live: Any, saved: Any) -> Any:
    """Load saved contents in place and return the shared ``live``, or else return ``saved``."""
    if isinstance(live, np.random.Generator):
        live.bit_generator.state = saved
    elif isinstance(live, random.Random):
        live.setstate(saved)
    elif isinstance(live, torch.Generator | np.random.RandomState):
        live.set_state(saved)
    elif isinstance(live, Tensor | np.ndarray):
        if (live.shape, live.dtype) != (getattr(saved, "shape", None), getattr(saved, "dtype", 0)):
            return saved
        (live.detach() if isinstance(live, Tensor) else live)[...] = saved
    elif isinstance(live, list | tuple | deque) and isinstance(saved, list | tuple):
        items = list(map(_filled, live, saved)) if len(live) == len(saved) else saved
        if isinstance(live, tuple):
            return type(saved)(items)
        live.clear()
        live.extend(items)
    elif isinstance(live, dict | set) and type(saved) is type(live):
        live.clear()
        live.update(saved)
    else:
        return saved
    return live
