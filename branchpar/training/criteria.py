"""Keep a criterion's copies on further devices equal to the user's own."""

import copy
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .. import internals, objects, trees
from ..branches.moving import move
from ..placement import location_of, weights_of

_APART = {"_parameters", "_buffers", "_modules"}  # A module's other attributes are its settings.
_DATA = int, float, str, bytes, type(None), np.ndarray, np.generic, torch.dtype
_EDITABLE = Tensor, dict, list, tuple
_DEEPEST = 4


def is_trained(loss: Callable[..., Any]) -> bool:
    return isinstance(loss, nn.Module) and any(p.requires_grad for p in loss.parameters())


class Criteria:
    """Moves a criterion with tensors to its first model's device, and copies it to any other.

    Attributes:
        given: Each model's loss, as the user gave it.
        placed: What each model calls.
    """

    def __init__(self, models: Sequence[nn.Module], losses: Sequence[Any]) -> None:
        self.given, self.placed = list(losses), list(losses)
        self._replicas: list[_Replica] = []
        by_device: dict[int, dict[torch.device, nn.Module]] = {}
        for index, (model, loss) in enumerate(zip(models, losses, strict=True)):
            device = location_of(weights_of(model))
            if device and isinstance(loss, nn.Module) and weights_of(loss) and not is_trained(loss):
                known = by_device.setdefault(id(loss), {})
                if device not in known:
                    if known:
                        self._replicas.append(_Replica(loss, device))
                    else:
                        move({"": loss}, {"": device})
                    known[device] = self._replicas[-1].module if known else loss
                self.placed[index] = known[device]

    def refresh(self) -> None:
        """Before a step, pass on whatever the user has changed."""
        for replica in self._replicas:
            replica.refresh()

    def check(self) -> None:
        """After a step, raise if a copy has changed itself, which the next refresh would undo."""
        for replica in self._replicas:
            replica.check()


def _settings_of(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in _APART}


def _is_data(value: Any, depth: int = _DEEPEST) -> bool:
    """Tell whether a setting leads to no tensor, module or code, so that copies can share it."""
    for leaf in trees.leaves(value):
        kind: Any = type(leaf)
        if depth and objects.is_plain_class(kind):
            if not _is_data(objects.attributes_by_name(leaf), depth - 1):
                return False
        elif not isinstance(leaf, _DATA):
            return False
    return True


class _Contents:
    """What a tensor or a container holds at one time. Two are equal if nothing was edited."""

    def __init__(self, setting: Any) -> None:
        self._leaves = trees.leaves(setting)  # Kept, so that nothing else takes their ids.
        writes = [objects.writes_to(leaf) for leaf in self._leaves if isinstance(leaf, Tensor)]
        self._marks = list(map(id, self._leaves)), writes

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Contents) and self._marks == other._marks


class _Leftover(Tensor):
    """A tensor that the last step stored in an attribute. If the next one uses it, it is state."""

    is_used = False

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = nn.Parameter.__torch_function__(func, types, args, kwargs or {})  # No subclass.
        if isinstance(result, Tensor | float):  # To ask for its shape or device is no use of it.
            for leaf in trees.leaves((args, kwargs)):
                if isinstance(leaf, cls):
                    leaf.is_used = True
        return result


class _Replica:
    """A criterion's copy. It is changed in place, since recordings read and guard its parts."""

    def __init__(self, original: nn.Module, device: torch.device) -> None:
        self._original, self._device = original, device
        self.module = self._copy(original, {})
        move({"": self.module}, {"": device})
        self._duplicates = dict(zip(original.modules(), self.module.modules(), strict=True))
        self._note_settings()
        self._state: list[Any] = []
        self._tensors: list[tuple[nn.Module, str, Tensor, int | None]] = []

    @staticmethod
    def _copy(value: Any, memo: dict[int, Any]) -> Any:
        """Copy deeply, but share data and plain tensors, so that edits to those are seen."""
        modules = value.modules() if isinstance(value, nn.Module) else ()
        settings = [setting for module in modules for setting in _settings_of(module).values()]
        weights = set(map(id, weights_of(value))) if isinstance(value, nn.Module) else set()
        for setting in (*settings, value):
            for shared in [setting] if _is_data(setting) else trees.tensors_in(setting):
                if id(shared) not in weights:
                    memo.setdefault(id(shared), shared)
        return copy.deepcopy(value, memo)

    def _unshared(self, original: nn.Module) -> dict[str, Any]:
        """Return a layer's tensors and containers of which the copy has its own."""
        copied = vars(self._duplicates[original]) if original in self._duplicates else {}
        unshared = {k: v for k, v in vars(original).items() if v is not copied.get(k, v)}
        return {k: v for k, v in unshared.items() if k not in _APART and isinstance(v, _EDITABLE)}

    def _note_settings(self) -> None:
        self._settings = {module: _settings_of(module) for module in self._original.modules()}
        self._contents = {
            (module, name): _Contents(setting)
            for module in self._settings
            for name, setting in self._unshared(module).items()
        }

    @torch.no_grad()
    def refresh(self) -> None:
        self._duplicates = dict(self._pairs(self._original, self.module))
        for original, duplicate in self._duplicates.items():
            for name in ("_parameters", "_buffers"):
                self._follow_weights(getattr(original, name), getattr(duplicate, name))
            now, before = _settings_of(original), self._settings.get(original, {})
            for name in before.keys() - now.keys():
                duplicate.__dict__.pop(name, None)
            for name, setting in now.items():
                contents = self._contents.get((original, name))
                is_edited = contents is not None and contents != _Contents(setting)
                if is_edited or before.get(name, before) is not setting:
                    self._follow_setting(duplicate, name, setting)
        self._note_settings()
        self._state = self._read()
        self._tensors = [
            (duplicate, name, tensor, objects.writes_to(tensor))
            for original, duplicate in self._duplicates.items()
            for name, tensor in vars(duplicate).items()
            if isinstance(tensor, Tensor) and tensor is not vars(original).get(name)
        ]

    def _follow_setting(self, duplicate: nn.Module, name: str, setting: Any) -> None:
        memo: dict[int, Any] = {id(layer): copied for layer, copied in self._duplicates.items()}
        present, new = vars(duplicate).get(name), self._copy(setting, memo)
        # The criterion has moved the last one, so it expects this one there too.
        was_moved = isinstance(present, Tensor) and present.device == self._device
        is_due = was_moved and isinstance(new, Tensor) and not new.is_cpu
        vars(duplicate)[name] = new.to(self._device) if is_due else new

    def _pairs(self, original: nn.Module, duplicate: nn.Module) -> Iterator[tuple[Any, Any]]:
        """Yield each layer with its copy. A layer that is new gets one."""
        yield original, duplicate
        children: Any = duplicate._modules
        for name in children.keys() - original._modules.keys():
            del children[name]
        for name, child in original._modules.items():
            if child is None:
                children[name] = None
                continue
            if child not in self._settings or children.get(name) is None:
                children[name] = self._copy(child, {}).to(self._device)
                self._settings |= {module: _settings_of(module) for module in child.modules()}
            yield from self._pairs(child, children[name])

    def _follow_weights(self, source: dict[str, Any], target: dict[str, Any]) -> None:
        for name in target.keys() - source.keys():
            del target[name]
        for name, value in source.items():
            present = target.get(name)
            if value is None:
                target[name] = None
            elif (
                present is not None
                and present.shape == value.shape
                and present.dtype == value.dtype
            ):
                present.copy_(value)  # Always, since a write through .data leaves no trace.
            else:
                with torch.inference_mode(False):
                    moved = value.detach().to(self._device, copy=True)
                    is_parameter = isinstance(value, nn.Parameter)
                    target[name] = nn.Parameter(moved, False) if is_parameter else moved

    def _read(self) -> list[Any]:
        """Return its weights with their counts of writes, and its numbers."""
        weights = [(id(weight), internals.version(weight)) for weight in weights_of(self.module)]
        settings = chain(*(_settings_of(module).values() for module in self.module.modules()))
        return [weights, list(map(repr, filter(_is_number, settings)))]

    def _carries_tensors_over(self) -> bool:
        """Tell whether a plain tensor attribute is state, as a running mean is.

        A cache is read and stays, and a note of the latest loss is replaced unread. Neither is.
        """
        for module, name, before, writes in self._tensors:
            now = vars(module).get(name)
            if now is before:
                if objects.writes_to(before) != writes:
                    return True
            elif isinstance(now, Tensor) and now.shape == before.shape:
                if isinstance(before, _Leftover) and before.is_used:
                    return True
                vars(module)[name] = now.as_subclass(_Leftover)
        return False

    def check(self) -> None:
        self._note_settings()  # What the original has just done to itself is no edit to pass on.
        if self._read() != self._state or self._carries_tensors_over():
            raise ValueError(
                f"the criterion {type(self._original).__name__} changes its own state as it runs, "
                f"which the models on {self._device} cannot share with those elsewhere.\n"
                "Give each model its own with Each, or keep the models on one device."
            )


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
