"""Cut a module into runs of layers, one for each of several devices."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...core.placement import Slot, connected, device_at, own_weights, training_bytes, weights_of

_STACKS = nn.Sequential, nn.ModuleList
_WORTH_A_CUT = 1.15  # Of the busiest device's load. Each cut costs copies, and adds a bubble.
FINENESS = 4  # A part of more than this fraction of a device's share is cut, if it can be.


class Layer(NamedTuple):
    """Weights that stay on one device, with the names of the submodules that go there."""

    paths: list[str]
    weights: list[Tensor]


def layers_of(module: nn.Module, limit: float) -> list[Layer]:
    """Return a module's layers in the order of their definition, with tied ones joined.

    Parts that need more than ``limit`` bytes are taken apart, down to the blocks of a stack.
    """
    layers, owners = list(_opened("", module, limit)), dict[int, int]()
    ties = [
        (owners.setdefault(id(weight), index), index)
        for index, layer in enumerate(layers)
        for weight in layer.weights
    ]
    return [_joined([layers[index] for index in tied]) for tied in connected(len(layers), ties)]


def _joined(layers: Sequence[Layer]) -> Layer:
    paths = [path for layer in layers for path in layer.paths]
    return Layer(paths, [weight for layer in layers for weight in layer.weights])


def _opened(path: str, module: nn.Module, limit: float) -> Iterator[Layer]:
    own, inner = Layer([path], own_weights(module)), list[Layer]()
    is_stack = isinstance(module, _STACKS)
    for name, child in _children_of(module).items():
        place, weights = f"{path}.{name}" if path else name, weights_of(child)
        if not is_stack and not any(True for _ in child.parameters()):
            # A table of constants, such as of positions, may be defined last and used first.
            own.weights.extend(weights)
        elif training_bytes(weights) > limit and _may_open(child, is_block=is_stack):
            inner += _opened(place, child, limit)
        else:
            inner.append(Layer([place], weights))
    has_parameters = any(isinstance(weight, nn.Parameter) for weight in own.weights)
    yield from [own, *inner] if has_parameters else [_joined([own, *inner[:1]]), *inner[1:]]


def _children_of(module: nn.Module) -> dict[str, nn.Module]:
    """Return the children that have weights, and one that repeats under each of its names."""
    children = module._modules.items()
    return {name: child for name, child in children if child is not None and weights_of(child)}


def _may_open(module: nn.Module, *, is_block: bool) -> bool:
    """Tell whether few tensors are likely to pass between the children, unlike inside a block."""
    has_stack = any(isinstance(m, _STACKS) and len(_children_of(m)) > 1 for m in module.modules())
    return has_stack or not (is_block or any(True for _ in module.parameters(recurse=False)))


def partition(
    loads: Sequence[float],
    sizes: Sequence[float],
    rooms: Mapping[Slot, float],
    *,
    uses_all: bool = False,
) -> list[Slot] | None:
    """Give consecutive items to each slot, so that the largest load is least and the sizes fit.

    Return None if they cannot fit. ``uses_all`` leaves no slot empty.

    >>> partition([2, 2, 1, 3], [0] * 4, {"a": 9, "b": 9})
    ['a', 'a', 'b', 'b']
    """
    slots = list(rooms)

    def filled(cap: float) -> list[Slot] | None:
        chosen: list[Slot] = []
        for position, slot in enumerate(slots):
            end = len(loads) - (len(slots) - 1 - position) * uses_all
            load = size = 0.0
            for index in range(len(chosen), end):
                load, size = load + loads[index], size + sizes[index]
                if load > cap or size > rooms[slot]:
                    break
                chosen.append(slot)
        return chosen if len(chosen) == len(loads) else None

    low, high = max(loads), float(sum(loads))
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (low, middle) if filled(middle) else (middle, high)
    return filled(high * (1 + 1e-9))


def fewest_cuts(
    branches: Sequence[Sequence[tuple[float, float]]],
    rooms: Mapping[Slot, float],
    uncut: float,
    *,
    is_pipeline: bool,
) -> list[list[Slot]] | None:
    """Return a slot for each layer of each branch, or None if no cuts are needed or none fit.

    Args:
        branches: For each, the load and the size of each layer.
        uncut: The busiest slot's load without cuts. Infinite if the branches do not fit whole.
        is_pipeline: Whether a branch is also cut to even out the loads.
    """
    wholes = [(sum(load for load, _ in b), sum(size for _, size in b)) for b in branches]
    even, best, least = sum(load for load, _ in wholes) / len(rooms), None, uncut
    too_large = [s > max(rooms.values()) or (is_pipeline and n > even) for n, s in wholes]
    for may_cut in (too_large, [True] * len(branches)):
        if least < math.inf and (not is_pipeline or least <= _WORTH_A_CUT * even):
            break
        parts = [b if cut else [w] for b, w, cut in zip(branches, wholes, may_cut, strict=True)]
        loads, sizes = zip(*chain(*parts), strict=True)
        by_room = sorted(rooms, key=rooms.__getitem__)
        tries = (
            partition(loads, sizes, {s: rooms[s] for s in order})
            for order in (rooms, by_room, by_room[::-1])
        )
        slots = next(filter(None, tries), None)
        if slots and (most := max(loads_of(loads, slots).values())) * _WORTH_A_CUT < least:
            rest, least = iter(slots), most
            pairs = zip(branches, may_cut, strict=True)
            best = [[next(rest) for _ in b] if cut else [next(rest)] * len(b) for b, cut in pairs]
    return best


def loads_of(loads: Sequence[float], slots: Sequence[Slot]) -> dict[Slot, float]:
    totals = dict.fromkeys(slots, 0.0)
    for load, slot in zip(loads, slots, strict=True):
        totals[slot] += load
    return totals


def cuts_of(layers: Sequence[Sequence[str]], devices: Sequence[Slot]) -> dict[str, Slot]:
    """Return the device under each of the layers' names, unless its parent's implies it."""
    named = {path: d for paths, d in zip(layers, devices, strict=True) for path in paths}
    return {
        path: device
        for path, device in named.items()
        if not path or device != device_at(named, path.rpartition(".")[0])
    }


def balanced_cuts(module: nn.Module, devices: Sequence[torch.device]) -> dict[str, torch.device]:
    """Cut a module into equal shares of training memory. With few layers, some devices get none."""
    layers = layers_of(module, training_bytes(weights_of(module)) / len(devices) / FINENESS)
    sizes = [training_bytes(layer.weights) + 1 for layer in layers]  # A lazy one has no size yet.
    chosen = partition(sizes, sizes, dict.fromkeys(devices[: len(layers)], math.inf), uses_all=True)
    assert chosen is not None
    return cuts_of([layer.paths for layer in layers], chosen)
