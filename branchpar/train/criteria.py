"""Keep a criterion's copies on further devices equal to the user's own."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..branches.moving import call_on, move
from ..core import objects, trees
from ..core.placement import location_of, weights_of
from ..core.runtime import streams

_APART = {"_parameters", "_buffers", "_modules"}  # A module's other attributes are its settings.
_DATA = int, float, str, bytes, type(None), np.ndarray, np.generic, torch.dtype
_EDITABLE = Tensor, dict, list, tuple
_DEEPEST = 4


def is_trained(loss: Callable[..., Any]) -> bool:
    return isinstance(loss, nn.Module) and any(p.requires_grad for p in loss.parameters())


class Criteria:
    """Moves a criterion with tensors to its first model's device, and copies it to any other.

    Attributes:
        originals: Each model's loss, as the user gave it.
        placed: What each model calls.
    """

    def __init__(self, models: Sequence[nn.Module], losses: Sequence[Any]) -> None:
        self.originals, self.placed = list(losses), list(losses)
        self._shared: list[_Shared] = []
        users: dict[int, dict[int, torch.device]] = {}  # By criterion, its models' devices.
        for index, (model, loss) in enumerate(zip(models, losses, strict=True)):
            device = location_of(weights_of(model))
            if device and isinstance(loss, nn.Module) and weights_of(loss) and not is_trained(loss):
                users.setdefault(id(loss), {})[index] = device
        for devices in users.values():
            loss = losses[next(iter(devices))]
            home, *others = dict.fromkeys(devices.values())
            move({"": loss}, {"": home})
            if others:
                self._shared.append(shared := _Shared(loss, home, others))
                for index, device in devices.items():
                    self.placed[index] = shared.callers[device]

    def refresh(self) -> None:
        """Before a step, pass on whatever the user has changed."""
        for shared in self._shared:
            for replica in () if shared.is_stateful else shared.replicas:
                replica.refresh()

    def stateful(self) -> nn.Module | None:
        """Return a criterion that changes itself, and so runs on one device for all its models."""
        return next((shared.original for shared in self._shared if shared.is_stateful), None)


class _Shared:
    """Holds the copies of a criterion whose models are on several devices.

    Attributes:
        is_stateful: Whether a call has changed it or a copy. Each model then has to see what the
            one before it left, so the copies are given up.
    """

    def __init__(self, original: nn.Module, home: torch.device, others: list[torch.device]) -> None:
        self.original, self.home, self.is_stateful = original, home, False
        self.replicas = [_Replica(original, device) for device in others]
        copies = {home: original} | {replica.device: replica.module for replica in self.replicas}
        self.callers = {device: _CriterionCaller(self, copies[device], device) for device in copies}
        self.compared: set[tuple[torch.device, bool]] = set()


class _CriterionCaller(nn.Module):
    """Calls a shared criterion for the models of one device."""

    def __init__(self, shared: _Shared, criterion: nn.Module, device: torch.device) -> None:
        super().__init__()
        self._shared, self.criterion, self._device = shared, criterion, device

    def forward(self, *args: Any) -> Any:
        shared, criterion = self._shared, self.criterion
        if not shared.is_stateful:
            before, mode = _state_of(criterion), (self._device, criterion.training)
            # A write through .data shows only in the values, and to read those waits for the GPU.
            is_new = mode not in shared.compared and not streams.is_capturing()
            values = [(tensor, tensor.clone()) for tensor in before.tensors] if is_new else []
            result = criterion(*args)
            if is_new:
                shared.compared.add(mode)
            if before == _state_of(criterion) and all(torch.equal(*pair) for pair in values):
                return result
            shared.is_stateful = True
            if criterion is shared.original:
                return result
        result = call_on(shared.home, self._device, shared.original, (args, {}))
        return trees.substitute(
            result, {id(t): t.to(self._device) for t in trees.tensors_in(result)}
        )


def original_of(loss: Callable[..., Any]) -> Callable[..., Any]:
    """Return the user's own loss, given what a model calls."""
    return loss._shared.original if isinstance(loss, _CriterionCaller) else loss


def _state_of(criterion: nn.Module) -> "_Contents":
    return _Contents([vars(module) for module in criterion.modules()])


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
    """A snapshot of a tensor or a container. Two are equal if nothing was edited between them."""

    def __init__(self, setting: Any) -> None:
        self._leaves = trees.leaves(setting)  # Kept, so that nothing else takes their ids.
        self.tensors = [leaf for leaf in self._leaves if isinstance(leaf, Tensor)]
        self._marks = list(map(id, self._leaves)), list(map(objects.writes_to, self.tensors))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Contents) and self._marks == other._marks


class _Replica:
    """Keeps a criterion's copy on one device current, in place, since recordings read its parts."""

    def __init__(self, original: nn.Module, device: torch.device) -> None:
        self._original, self.device = original, device
        self.module = self._copy(original, {})
        move({"": self.module}, {"": device})
        self._duplicates = dict(zip(original.modules(), self.module.modules(), strict=True))
        self._note_settings()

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

    def _follow_setting(self, duplicate: nn.Module, name: str, setting: Any) -> None:
        memo: dict[int, Any] = {id(layer): copied for layer, copied in self._duplicates.items()}
        present, new = vars(duplicate).get(name), self._copy(setting, memo)
        # The criterion has moved the last one, so it expects this one there too.
        was_moved = isinstance(present, Tensor) and present.device == self.device
        is_due = was_moved and isinstance(new, Tensor) and not new.is_cpu
        vars(duplicate)[name] = new.to(self.device) if is_due else new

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
                children[name] = self._copy(child, {}).to(self.device)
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
                    moved = value.detach().to(self.device, copy=True)
                    is_parameter = isinstance(value, nn.Parameter)
                    target[name] = nn.Parameter(moved, False) if is_parameter else moved
