"""Keep a criterion's copies on further devices equal to the user's own."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import internals
from ..branches.moving import move
from ..placement import location_of, weights_of

# A module's other attributes are its settings, which a copy shares.
_APART = {"_parameters", "_buffers", "_modules", "_compiled_call_impl"}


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
                    known[device] = copy.deepcopy(loss) if known else loss
                    move({"": known[device]}, {"": device})
                    self._replicas += [_Replica(loss, known[device], device)] * (len(known) > 1)
                self.placed[index] = known[device]

    def refresh(self) -> None:
        """Before a step, pass on whatever the user has changed."""
        for replica in self._replicas:
            replica.refresh()

    def check(self) -> None:
        """After a step, raise if a copy has changed itself, which the next refresh would undo."""
        for replica in self._replicas:
            replica.check()


def _tables(module: nn.Module) -> Iterator[tuple[Any, Any]]:
    """Yield where a module keeps its settings and its tensors, with their names there."""
    yield vars(module), vars(module).keys() - _APART
    for table in (module._parameters, module._buffers):
        yield table, set(table)


class _Replica:
    """It is changed in place, since recordings read its tensors and guard its attributes."""

    def __init__(self, original: nn.Module, duplicate: nn.Module, device: torch.device) -> None:
        self._original, self._duplicate, self._device = original, duplicate, device
        self._state: list[Any] = []

    @torch.no_grad()
    def refresh(self) -> None:
        self._follow(self._original, self._duplicate)
        self._state = self._read()

    def _follow(self, original: nn.Module, duplicate: nn.Module) -> None:
        pairs = zip(_tables(original), _tables(duplicate), strict=True)
        for (source, names), (target, present) in pairs:
            for name in present - names:
                del target[name]
            for name in names:
                value = self._value_for(source[name], target.get(name), source is vars(original))
                if name not in target or target[name] is not value:
                    target[name] = value
        children: Any = duplicate._modules
        for name in children.keys() - original._modules.keys():
            del children[name]
        for name, child in original._modules.items():
            if type(children.get(name)) is not type(child):
                children[name] = copy.deepcopy(child)
            if child is not None:
                self._follow(child, children[name])

    def _value_for(self, value: Any, present: Any, is_setting: bool) -> Any:
        if is_setting or value is None:  # Moving a module leaves its settings where they are.
            return value
        form = value.shape, value.dtype, self._device
        if isinstance(present, Tensor) and (present.shape, present.dtype, present.device) == form:
            return present.copy_(value)  # Always, since a write through .data leaves no trace.
        with torch.inference_mode(False):
            moved = value.detach().to(self._device, copy=True)
            return nn.Parameter(moved, False) if isinstance(value, nn.Parameter) else moved

    def _read(self) -> list[Any]:
        tables = [pair for module in self._duplicate.modules() for pair in _tables(module)]
        values = [table[name] for table, names in tables for name in sorted(names)]
        return [(v, internals.version(v) if isinstance(v, Tensor) else 0) for v in values]

    def check(self) -> None:
        marks = [[(id(value), n) for value, n in state] for state in (self._state, self._read())]
        if marks[0] != marks[1]:
            raise ValueError(
                f"the criterion {type(self._original).__name__} changes its own state as it runs, "
                f"which the models on {self._device} cannot share with those elsewhere.\n"
                "Give each model its own with Each, or keep the models on one device."
            )
