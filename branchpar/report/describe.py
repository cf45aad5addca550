"""``describe``: where each branch is, how it runs and why."""

from dataclasses import replace
from typing import Any

from torch import nn

from ..core.pickles import public
from ..core.summary import Summary, inventory_of
from .placement_report import PlacementReport


@public
def describe(obj: Any) -> PlacementReport:
    """Report where each branch of a module, a trainer or a ``CapturedStep`` runs, how and why.

    The model is not run. Print the report, show it in a notebook, or take its ``to_dict()``.

    >>> from branchpar import ParallelBranches
    >>> report = describe(ParallelBranches([nn.Linear(4, 2), nn.ReLU()], "cpu"))
    >>> report.to_dict()["sections"][0]["headline"]
    '2 branches on the CPU'
    """
    if not isinstance(obj, nn.Module) and (inventory := inventory_of(obj)):
        inside = [section for module in inventory.modules for section in _sections_of(module)]
        return PlacementReport((*inventory.summaries, *inside))
    if not isinstance(obj, nn.Module):
        raise TypeError(
            "describe takes a module, a ParallelTrainer or a CapturedStep, "
            f"not {type(obj).__name__}."
        )
    nothing = Summary(type(obj).__name__, "contains no ParallelBranches")
    return PlacementReport(tuple(_sections_of(obj)) or (nothing,))


def _sections_of(root: nn.Module) -> list[Summary]:
    sections = []
    for path, module in root.named_modules():
        if inventory := inventory_of(module):
            first, *others = inventory.summaries
            title = first.name if inventory.modules else type(module).__name__
            sections += [replace(first, name=path or title), *others]
    return sections
