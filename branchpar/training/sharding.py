"""Which rank trains which model, and how all ranks come by all results."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .. import trees
from ..placement import CPU, is_accelerator, spread_over, usable_devices
from ..runtime.ranks import Ranks


class Shard:
    """Attributes:
    owners: The rank of each model.
    own: The mask of this rank's models.
    """

    def __init__(self, ranks: Ranks, models: Mapping[str, nn.Module]) -> None:
        self.ranks, self.owners = ranks, [0] * len(models)
        if ranks.size > 1:
            self.owners = spread_over(list(models.values()), range(ranks.size), in_runs=True)
        self.own = np.array(self.owners) == ranks.rank

    def merged(self, values: list[Any]) -> list[Any]:
        """Given each rank's values by model, return each model's from its own rank."""
        return [values[rank][index] for index, rank in enumerate(self.owners)]

    def losses(
        self, name: str, compute: Callable[[], tuple[Tensor, bool | None]]
    ) -> tuple[Tensor, bool | None]:
        """``compute`` also tells whether there were extras, or None if no model ran."""
        with self.ranks.together(name) as meeting:
            losses, has_extras = compute()
            values = losses.tolist()
            own = {index: values[index] for index in np.flatnonzero(self.own).tolist()}
            meeting.result = own, has_extras, losses.dtype, is_accelerator(losses.device)
        found, *others = zip(*meeting.results, strict=True)
        ran = [own for own in zip(*others, strict=True) if own[0] is not None]
        dtype = ran[0][1] if ran else losses.dtype
        for _, other, _ in ran:
            dtype = torch.promote_types(dtype, other)
        home = losses.device if self.own.any() or not any(others[2]) else usable_devices()[0]
        every = torch.tensor(self.merged(list(found)), dtype=dtype, device=home)
        return every, any(own[0] for own in ran) if ran else None

    def outputs(self, compute: Callable[[], dict[int, Any]], home: torch.device) -> dict[int, Any]:
        """Other ranks' outputs arrive on the home device."""
        with self.ranks.together("predict") as meeting:
            own = compute()
            meeting.result = _on(CPU, own)
        theirs = {
            i: value for found in meeting.results for i, value in found.items() if i not in own
        }
        return _on(home, theirs) | own


def _on(device: torch.device, tree: Any) -> Any:
    return trees.substitute(tree, {id(t): t.to(device) for t in trees.tensors_in(tree)})
