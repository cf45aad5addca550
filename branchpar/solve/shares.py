"""Cut the groups of problems into a share for each rank, and join the outcomes again."""

from collections.abc import Sequence
from typing import Any

import torch

from .. import trees
from ..placement import CPU
from .data import Data
from .driver import Outcome
from .held import Held
from .problems import Group


def own_rows(counts: Sequence[int], rank: int, size: int) -> list[slice]:
    """Return a rank's rows of each group. The ranks take turns at what does not divide.

    >>> [[(rows.start, rows.stop) for rows in own_rows([3, 1], rank, 2)] for rank in range(2)]
    [[(0, 2), (0, 0)], [(2, 3), (0, 1)]]
    """
    found, first = [], 0
    for count in counts:
        sizes = [count // size + ((own - first) % size < count % size) for own in range(size)]
        found.append(slice(sum(sizes[:rank]), sum(sizes[: rank + 1])))
        first += count
    return found


def part_of(group: Group, rows: slice) -> Group:
    def cut(leaf: Any) -> Any:
        if isinstance(leaf, Held):
            modules = leaf.modules[rows] if len(leaf.modules) == group.count else leaf.modules
            return Held(modules, leaf.form, *trees.map_leaves(cut, (leaf.trained, leaf.fixed)))
        return leaf.subset(rows) if isinstance(leaf, Data) else leaf

    members = torch.arange(group.count, device=CPU) if group.members is None else group.members
    return Group(trees.map_leaves(cut, group.parts), rows.stop - rows.start, members[rows])


def on_cpu(outcome: Outcome) -> Outcome:
    return Outcome(*(tensor.cpu() for tensor in outcome))


def joined(parts: Sequence[Outcome], device: torch.device) -> Outcome:
    return Outcome(*(torch.cat(column).to(device) for column in zip(*parts, strict=True)))
