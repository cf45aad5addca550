"""Move branches, their arguments and their outputs between devices, keeping tied weights tied."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..core import trees
from ..core.placement import (
    device_at,
    is_accelerator,
    location_of,
    memory_of,
    named_weights,
    weights_of,
)
from .execution.stand_ins import call_with_objects_on
from .execution.transfer import gather

Branches = Mapping[str, nn.Module]


def move(branches: Branches, places: Mapping[str, Any]) -> None:
    """Move the named branches to their devices or their cuts. On failure, move all back."""
    origins = {name: _place_of(branches[name]) for name in places}
    with keeping_ties(branches):
        try:
            for name, place in places.items():
                _move(branches[name], place)
        except BaseException:
            for name, origin in origins.items():
                _move(branches[name], origin)
            raise


def _place_of(branch: nn.Module) -> Any:
    owners = {name.rpartition(".")[0]: weight.device for name, weight in named_weights(branch)}
    return location_of(weights_of(branch)) or owners


def _move(branch: nn.Module, place: Any) -> None:
    if isinstance(place, Mapping):
        convert_by_weight(branch, _by_weight(branch, place), lambda tensor: tensor, always=True)
    elif any(weight.is_meta for weight in weights_of(branch)):
        branch._apply(partial(_to, place))
    elif location_of(weights_of(branch)) != place:
        branch.to(place)  # Its class may do more in there, such as keep a note of its device.
    else:
        announce(branch, place)


def _by_weight(branch: nn.Module, cuts: Mapping[str, torch.device]) -> dict[str, Any]:
    return {name: device_at(cuts, name) for name, _ in named_weights(branch)}


def convert_by_weight(
    model: nn.Module,
    devices: Mapping[str, torch.device],
    function: Callable[[Tensor], Tensor],
    *,
    always: bool,
) -> None:
    """Apply a ``Module._apply`` function, and move each weight to the device under its name.

    Without ``always``, weights that the function leaves on the CPU stay there.
    """
    places: dict[int, torch.device | None] = {}
    for name, tensor in named_weights(model):
        places |= {id(t): devices.get(name) for t in (tensor, tensor.grad) if t is not None}

    def placed(tensor: Tensor) -> Tensor:
        result, device = function(tensor), places.get(id(tensor))
        is_due = is_accelerator(result.device) or (always and not result.is_meta)
        return result.to(device) if device is not None and is_due else result

    with keeping_ties({"": model}):
        model._apply(placed)
        for module in model.modules() if devices else ():
            announce(module, location_of(weights_of(module)))


def announce(module: nn.Module, device: torch.device | None) -> None:
    """Call an overridden ``module.to`` after the weights have moved, so it can note the device."""
    if device is None or device.type == "meta" or type(module).to is nn.Module.to:
        return
    # Some refuse any such call, as quantized ones do, so skip it if the device is noted already.
    if getattr(module, "device", None) != device:
        module.to(device)


def convert(
    branches: Branches, devices: Mapping[str, Any], function: Callable[[Tensor], Tensor]
) -> bool:
    """Apply a ``Module._apply`` function, keeping each branch's device. Tell if memory changed."""
    before = _memory(branches)
    with keeping_ties(branches):
        for name, branch in branches.items():
            if isinstance(place := devices.get(name), Mapping):
                convert_by_weight(branch, _by_weight(branch, place), function, always=False)
                continue
            branch._apply(partial(_then_place, function, place))
            if name in devices:
                announce(branch, location_of(weights_of(branch)))
    return _memory(branches) != before


def _to(device: torch.device, tensor: Tensor) -> Tensor:
    # A meta tensor has no values yet. to_empty or a state dict will place it.
    return tensor if tensor.is_meta else tensor.to(device)


def _then_place(
    function: Callable[[Tensor], Tensor], device: torch.device | None, tensor: Tensor
) -> Tensor:
    result = function(tensor)
    return result.to(device) if device and is_accelerator(result.device) else result


def _memory(branches: Branches) -> list[Any]:
    return [memory_of(tensor) for branch in branches.values() for tensor in weights_of(branch)]


@contextmanager
def keeping_ties(branches: Branches) -> Iterator[None]:
    """Keep tied parameters and buffers tied while the block moves or converts the branches.

    Torch converts a buffer, and between some devices a parameter, once for each owner.
    """
    owners: dict[int, list[tuple[Any, str]]] = {}
    for module in (module for branch in branches.values() for module in branch.modules()):
        for table in (module._parameters, module._buffers):
            for name, tensor in table.items():
                if tensor is not None:
                    owners.setdefault(id(tensor), []).append((table, name))
    try:
        yield
    finally:
        for (first, first_name), *others in owners.values():
            for table, name in others:
                if table[name].device == first[first_name].device:
                    table[name] = first[first_name]


def first_device(tree: Any) -> torch.device | None:
    """Return the device of the tree's first tensor, or None. ``torch.compile`` can trace this."""
    tensors = [leaf for leaf in trees.leaves(tree) if isinstance(leaf, Tensor)]
    return tensors[0].device if tensors else None


def moved_to(tree: Any, device: torch.device | None) -> Any:
    """Return the tree with its tensors moved to a device. ``torch.compile`` can trace this."""
    tensors = [leaf for leaf in trees.leaves(tree) if isinstance(leaf, Tensor)]
    if device is None or all(tensor.device == device for tensor in tensors):
        return tree
    return trees.map_leaves(
        lambda leaf: leaf.to(device) if isinstance(leaf, Tensor) else leaf, tree, always_copy=True
    )


def call_on(device: torch.device | None, home: torch.device | None, branch: Any, call: Any) -> Any:
    """Move a call's arguments to the device and call the branch, in code that compilers can trace.

    A compiler may fail on the search inside plain objects, so that is made only where it matters.
    """
    args, kwargs = moved_to(call, device)
    if device not in (None, home) and _has_objects((args, kwargs)):
        return call_with_objects_on(device, branch, (args, kwargs))
    return branch(*args, **kwargs)


def brought_to(home: torch.device | None, outputs: Any, devices: Iterable[Any]) -> Any:
    """Move the outputs of branches on ``devices`` to ``home``, in code that compilers can trace."""
    is_away = any(device not in (None, home) for device in devices)
    return gather(outputs, home) if is_away and _has_objects(outputs) else moved_to(outputs, home)


def _has_objects(tree: Any) -> bool:
    simple = Tensor, int, float, str, type(None)
    return not all(isinstance(leaf, simple) for leaf in trees.leaves(tree))
