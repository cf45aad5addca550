"""Copy a loss module to each device that needs it, and keep the copies equal to the original."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..branches.moving import call_on, move
from ..core import objects, trees
from ..core.placement import location_of, weights_of
from ..core.runtime import streams
from ..core.state.kinds import WEIGHT_TABLES

_NUMBERS_AND_WORDS = int, float, str, type(None)
_DATA = *_NUMBERS_AND_WORDS, bytes, np.ndarray, np.generic, torch.dtype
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
        """Before a step, update each criterion's copies with the user's changes to the original."""
        for shared in self._shared:
            if not shared.is_stateful:
                shared.refresh()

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
        self.callers = {at: _CriterionCaller(self, original, at) for at in (home, *others)}
        self.compared: set[tuple[torch.device, bool]] = set()
        self._others = others
        self._copy_anew()

    @torch.inference_mode(False)
    def _copy_anew(self) -> None:
        self._parts = _parts_of(self.original)  # Kept, so that nothing else takes their ids.
        self._form = _form_of(self._parts)
        self._tensor_pairs: list[tuple[Tensor, Tensor]] = []
        for device in self._others:
            duplicate = self.callers[device].criterion = _copy_of(self.original)
            move({"": duplicate}, {"": device})
            copied = _parts_of(duplicate)
            self._tensor_pairs += [
                (source, target)
                for place, parts in self._parts.items()
                for source, target in zip(parts, copied.get(place, ()), strict=False)
                if source is not target and _is_like(source, target)
            ]

    @torch.no_grad()
    def refresh(self) -> None:
        """Update the copies' tensors and numbers in place, since recordings read those.

        After any other change, the criterion is copied anew.
        """
        if _form_of(_parts_of(self.original)) != self._form:
            self._copy_anew()
        for source, target in self._tensor_pairs:
            target.copy_(source)  # Always, since a write through .data leaves no trace.
        numbers = [
            {k: v for k, v in vars(layer).items() if isinstance(v, _NUMBERS_AND_WORDS)}
            for layer in self.original.modules()
        ]
        for device in self._others:
            layers = self.callers[device].criterion.modules()
            for layer, settings in zip(layers, numbers, strict=True):
                vars(layer).update(settings)


class _CriterionCaller(nn.Module):
    """Calls a shared criterion for the models of one device."""

    def __init__(self, shared: _Shared, criterion: nn.Module, device: torch.device) -> None:
        super().__init__()
        self._shared, self.criterion, self._device = shared, criterion, device

    def forward(self, *args: Any) -> Any:
        shared, criterion = self._shared, self.criterion
        if not shared.is_stateful:
            before, mode = _leaves_of(criterion), (self._device, criterion.training)
            # A write through .data shows only in the values, and to read those waits for the GPU.
            is_new = mode not in shared.compared and not streams.is_capturing()
            values = [(t, t.clone()) for t in trees.tensors_in(before)] if is_new else []
            marks, result = _marks_of(before), criterion(*args)
            if is_new:
                shared.compared.add(mode)
            is_same = marks == _marks_of(_leaves_of(criterion))
            if is_same and all(torch.equal(*pair) for pair in values):
                return result
            shared.is_stateful = True
            if criterion is shared.original:
                return result
        result = call_on(shared.home, self._device, shared.original, (args, {}))
        return trees.substitute(
            result, {id(t): t.to(self._device) for t in trees.tensors_in(result)}
        )


def original_of(loss: Callable[..., Any]) -> Callable[..., Any]:
    """Return the loss as the user gave it, without the wrapper that picks a device's copy."""
    return loss._shared.original if isinstance(loss, _CriterionCaller) else loss


def _leaves_of(criterion: nn.Module) -> list[Any]:
    return trees.leaves([vars(layer) for layer in criterion.modules()])


def _marks_of(leaves: list[Any]) -> list[Any]:
    """Return a fingerprint that changes if one of the leaves is replaced or written to."""
    return [(id(leaf), isinstance(leaf, Tensor) and objects.writes_to(leaf)) for leaf in leaves]


def _parts_of(criterion: nn.Module) -> dict[tuple[str, str], list[Any]]:
    """Return the leaves of each submodule's attributes. A plain number or string has none."""
    return {
        (path, name): [] if isinstance(value, _NUMBERS_AND_WORDS) else trees.leaves(value)
        for path, layer in criterion.named_modules()
        for name, value in vars(layer).items()
    }


def _form_of(parts: dict[tuple[str, str], list[Any]]) -> list[Any]:
    """Return a fingerprint that changes with any edit that a copy cannot follow in place."""
    return [
        (place, [(id(x), isinstance(x, Tensor) and (x.shape, x.dtype)) for x in leaves])
        for place, leaves in parts.items()
    ]


def _is_like(first: Any, second: Any) -> bool:
    return isinstance(first, Tensor) and isinstance(second, Tensor) and first.shape == second.shape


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


def _copy_of(criterion: nn.Module) -> nn.Module:
    """Deep-copy a criterion, but share its data and non-weight tensors, so that edits show."""
    weights, shared = set(map(id, weights_of(criterion))), list[Any]()
    for layer in criterion.modules():
        for name, value in vars(layer).items():
            if name not in WEIGHT_TABLES:
                shared += [value] if _is_data(value) else trees.tensors_in(value)
    return copy.deepcopy(criterion, {id(x): x for x in shared if id(x) not in weights})
