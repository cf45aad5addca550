"""Track the devices of the branches' weights and which are tied, at little cost per call."""

from collections.abc import Hashable, Sequence
from operator import attrgetter, is_
from typing import Any

import torch
from torch import nn

from ..core.placement import connected, find_ties, location_of, spread_of, weights_of
from ..core.state.kinds import attributes_of
from .traits import Traits, TraitsWatch, traits_of

_device_of, _mode_of = attrgetter("device"), attrgetter("training")
_NUMBERS = (bool, int, float)


class ModuleIndex:
    """Tracks where each branch's weights are, which branches share state, and their ``Traits``.

    The user can move, replace or tie anything inside a branch without telling its parent.

    Attributes:
        locations: For each branch, the one device of its weights, or None.
        spreads: For each branch, the devices of its weights if there are several.
        weightless: For each branch, whether it has no parameters or buffers.
        teams: The branches that share state, in groups.
    """

    def __init__(self, branches: dict[str, Any]) -> None:
        self.names = tuple(branches)
        self.branches: tuple[nn.Module, ...] = tuple(branches.values())
        modules = [module for branch in self.branches for module in branch.modules()]
        self._children = [branches, *(module._modules for module in modules)]
        self._children_seen = [dict(table.items()) for table in self._children]
        self._weights = [t.values() for m in modules for t in (m._parameters, m._buffers)]
        self._weights_seen: Any = None
        self._traits_watch = TraitsWatch(modules)
        self._traits_seen: Any = None
        self.traits: tuple[Traits, ...] = ()
        self._samples = [weight for branch in self.branches for weight in _first_weight(branch)]
        switches = [
            (vars(module), name)
            for module in modules
            for name, value in vars(module).items()
            if not name.startswith("_") and type(value) in _NUMBERS and not _is_size(value)
        ]
        self._switch_places = [place for place, _ in switches], [name for _, name in switches]
        self._switches: tuple[list[Any], bytes] = [], b""
        self.locations: tuple[torch.device | None, ...] = ()
        self.spreads: tuple[tuple[torch.device, ...], ...] = ()
        self.weightless: tuple[bool, ...] = ()
        self.teams: tuple[tuple[int, ...], ...] = ()
        self.refresh()

    def is_of(self, branches: dict[str, Any]) -> bool:
        """Tell whether ``branches`` still has the indexed modules, with the same submodules."""
        is_same = branches is self._children[0] and tuple(branches) == self.names
        return is_same and self._children == self._children_seen

    def sample(self) -> tuple[Any, ...]:
        """Return the device of one weight per branch and each ``training`` flag, as a cheap key."""
        devices = [getattr(table.get(name), "device", None) for table, name in self._samples]
        return *devices, *map(_mode_of, self.branches)

    def refresh(self) -> bool:
        """Update the index, and tell whether weights, their devices or traits may have changed."""
        if is_new := (watched := self._traits_watch.read()) != self._traits_seen:
            self.traits = tuple(traits_of(branch.modules()) for branch in self.branches)
            self._traits_seen = watched
        tensors = [tensor for table in self._weights for tensor in table if tensor is not None]
        seen = list(map(id, tensors)), list(map(_device_of, tensors))
        if seen == self._weights_seen:
            return is_new
        weights = list(map(weights_of, self.branches))
        self.locations = tuple(map(location_of, weights))
        self.spreads = tuple(map(spread_of, weights))
        self.weightless = tuple(not held for held in weights)
        pairs = [(tie.first, tie.second) for tie in find_ties(self.branches)]
        pairs += _sharing_generators(self.branches)
        self.teams = tuple(map(tuple, connected(len(self.branches), pairs)))
        self._weights_seen = seen
        return True

    def switches(self) -> Hashable:
        """Return a key of which settings are nonzero, such as ``training`` and dropout's ``p``."""
        values = list(map(dict.get, *self._switch_places))
        if len(values) != len(self._switches[0]) or not all(map(is_, values, self._switches[0])):
            self._switches = values, bytes([type(v) in _NUMBERS and v != 0 for v in values])
        return self._switches[1]


def _is_size(value: float) -> bool:
    return type(value) is int and value != 0


def _first_weight(branch: nn.Module) -> list[tuple[Any, str]]:
    tables = [t for module in branch.modules() for t in (module._parameters, module._buffers)]
    live = [table for table in tables if isinstance(table, dict)]  # TorchScript's are proxies.
    return [(table, name) for table in live for name in table if table[name] is not None][:1]


def _sharing_generators(branches: Sequence[nn.Module]) -> list[tuple[int, int]]:
    owners: dict[int, int] = {}
    return [
        (owners.setdefault(id(value), index), index)
        for index, branch in enumerate(branches)
        for module in branch.modules()
        for value in attributes_of(module)
        if isinstance(value, torch.Generator)
    ]
