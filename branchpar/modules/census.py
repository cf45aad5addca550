"""Where the branches' weights are and what they share, kept current at little cost per call."""

from collections.abc import Hashable, Iterable, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import nn

from ..placement import connected, find_ties, location_of, weights_of

_device_of = attrgetter("device")
_NUMBERS = (bool, int, float)


class Census:
    """The user can move, replace or tie anything inside a branch without telling its parent.

    Attributes:
        locations: For each branch, the one device of its weights, or None.
        weightless: For each branch, whether it has no parameters or buffers.
        teams: The branches that share state, in groups.
    """

    def __init__(self, branches: dict[str, Any]) -> None:
        self.names = tuple(branches)
        self.branches: tuple[nn.Module, ...] = tuple(branches.values())
        self._modules = [module for branch in self.branches for module in branch.modules()]
        self._children = [branches.values(), *(m._modules.values() for m in self._modules)]
        self._child_ids = self._ids(self._children)
        self._table = branches
        self._weights = [t.values() for m in self._modules for t in (m._parameters, m._buffers)]
        self._weights_seen: Any = None
        self._switches = [
            (vars(module), name)
            for module in self._modules
            for name, value in vars(module).items()
            if type(value) in _NUMBERS and not name.startswith("_")
        ]
        self.locations: tuple[torch.device | None, ...] = ()
        self.weightless: tuple[bool, ...] = ()
        self.teams: tuple[tuple[int, ...], ...] = ()
        self.refresh()

    @staticmethod
    def _ids(tables: Iterable[Iterable[Any]]) -> list[int]:
        return list(map(id, chain.from_iterable(tables)))

    def is_of(self, branches: dict[str, Any]) -> bool:
        """Tell whether these are still the same modules, down to the last layer."""
        return branches is self._table and self._ids(self._children) == self._child_ids

    def refresh(self) -> None:
        tensors = [tensor for table in self._weights for tensor in table if tensor is not None]
        seen = list(map(id, tensors)), list(map(_device_of, tensors))
        if seen == self._weights_seen:
            return
        weights = list(map(weights_of, self.branches))
        self.locations = tuple(map(location_of, weights))
        self.weightless = tuple(not found for found in weights)
        pairs = [(tie.first, tie.second) for tie in find_ties(self.branches)]
        pairs += _sharing_generators(self.branches)
        self.teams = tuple(map(tuple, connected(len(self.branches), pairs)))
        self._weights_seen = seen

    def switches(self) -> Hashable:
        """Return which flags and rates are on, such as ``training``, ``inplace`` and ``p``."""
        values = [attributes.get(name) for attributes, name in self._switches]
        return bytes([type(value) in _NUMBERS and value != 0 for value in values])


def _sharing_generators(branches: Sequence[nn.Module]) -> list[tuple[int, int]]:
    owners: dict[int, int] = {}
    return [
        (owners.setdefault(id(value), index), index)
        for index, branch in enumerate(branches)
        for module in branch.modules()
        for value in vars(module).values()
        if isinstance(value, torch.Generator)
    ]
