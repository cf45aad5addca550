"""Move branches, their arguments and their outputs between devices, keeping tied weights tied."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..core import trees
from ..core.placement import is_accelerator, location_of, memory_of, weights_of
from .execution.stand_ins import call_with_objects_on
from .execution.transfer import gather

Branches = Mapping[str, nn.Module]


def move(branches: Branches, devices: Mapping[str, torch.device]) -> None:
    """Move each branch that is named in ``devices`` to its device. On failure, move all back."""
    origins = {name: location_of(weights_of(branches[name])) for name in devices}
    with keeping_ties(branches):
        try:
            for name, device in devices.items():
                _move(branches[name], origins[name], device)
        except BaseException:
            for name, origin in origins.items():
                if origin is not None:
                    _move(branches[name], location_of(weights_of(branches[name])), origin)
            raise


def _move(branch: nn.Module, origin: torch.device | None, device: torch.device) -> None:
    if any(weight.is_meta for weight in weights_of(branch)):
        branch._apply(partial(_to, device))
    elif origin != device:
        branch.to(device)  # Its class may do more in there, such as keep a note of its device.
    else:
        announce(branch, device)


def announce(module: nn.Module, device: torch.device | None) -> None:
    """Call an overridden ``module.to`` after the weights have moved, so it can note the device."""
    if device is None or device.type == "meta" or type(module).to is nn.Module.to:
        return
    # Some refuse any such call, as quantized ones do, so skip it if the device is noted already.
    if getattr(module, "device", None) != device:
        module.to(device)


def convert(
    branches: Branches, devices: Mapping[str, torch.device], function: Callable[[Tensor], Tensor]
) -> bool:
    """Apply a ``Module._apply`` function, keeping each branch's device. Tell if memory changed."""
    before = _memory(branches)
    with keeping_ties(branches):
        for name, branch in branches.items():
            branch._apply(partial(_then_place, function, devices.get(name)))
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
