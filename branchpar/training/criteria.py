"""Keep a criterion's copies on further devices equal to the user's own."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .. import internals, objects, trees
from ..branches.moving import move
from ..placement import location_of, weights_of

_APART = {"_parameters", "_buffers", "_modules"}  # A module's other attributes are its settings.
_DATA = int, float, str, bytes, type(None), np.ndarray, np.generic, torch.dtype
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


class _Replica:
    """A criterion's copy. It is changed in place, since recordings read and guard its parts."""

    def __init__(self, original: nn.Module, device: torch.device) -> None:
        self._original, self._device = original, device
        self.module = self._copy(original, {})
        move({"": self.module}, {"": device})
        self._note_settings()
        self._state: list[Any] = []

    @staticmethod
    def _copy(value: Any, memo: dict[int, Any]) -> Any:
        """Copy deeply, but share the settings that are data, so that edits to those are seen."""
        modules = value.modules() if isinstance(value, nn.Module) else ()
        settings = [own for module in modules for own in _settings_of(module).values()]
        for setting in (*settings, value):
            if _is_data(setting) or (isinstance(setting, Tensor) and not setting.is_leaf):
                memo.setdefault(id(setting), setting)
        return copy.deepcopy(value, memo)

    def _note_settings(self) -> None:
        self._settings = {module: _settings_of(module) for module in self._original.modules()}

    @torch.no_grad()
    def refresh(self) -> None:
        pairs = list(self._pairs(self._original, self.module))
        for original, duplicate in pairs:
            for name in ("_parameters", "_buffers"):
                self._follow_weights(getattr(original, name), getattr(duplicate, name))
            now, before = _settings_of(original), self._settings.get(original, {})
            for name in before.keys() - now.keys():
                vars(duplicate).pop(name, None)
            for name in (name for name in now if before.get(name, before) is not now[name]):
                vars(duplicate)[name] = self._copy(now[name], {id(a): b for a, b in pairs})
        self._note_settings()
        self._state = self._read()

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
            elif present is not None and (present.shape, present.dtype) == (
                value.shape,
                value.dtype,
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
        settings = (_settings_of(module).values() for module in self.module.modules())
        return [weights, [repr(own) for values in settings for own in values if _is_number(own)]]

    def check(self) -> None:
        self._note_settings()  # What the original has just done to itself is no edit to pass on.
        if self._read() != self._state:
            raise ValueError(
                f"the criterion {type(self._original).__name__} changes its own state as it runs, "
                f"which the models on {self._device} cannot share with those elsewhere.\n"
                "Give each model its own with Each, or keep the models on one device."
            )


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
