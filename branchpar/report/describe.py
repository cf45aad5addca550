"""``describe``: where each branch is, how it runs and why."""

from dataclasses import replace
from typing import Any

from torch import nn

from ..modules.placed import Placed
from ..summary import Summary
from ..traced.wrapper import Parallelized
from ..training.captured_step import CapturedStep
from ..training.trainer import ParallelTrainer
from .placement_report import PlacementReport


def describe(obj: Any) -> PlacementReport:
    """Report on branches, a graph, a module with some, a trainer or a ``CapturedStep``.

    The model is not run. Print the report, show it in a notebook, or take its ``to_dict()``.

    >>> from branchpar import ParallelBranches
    >>> report = describe(ParallelBranches([nn.Linear(4, 2), nn.ReLU()], "cpu"))
    >>> report.to_dict()["sections"][0]["headline"]
    '2 branches on the CPU'
    """
    if isinstance(obj, CapturedStep):
        inside = [found for module in obj._modules_used() for found in _sections_of(module)]
        return PlacementReport((obj._summary(), *inside))
    if isinstance(obj, ParallelTrainer):
        return PlacementReport((obj._summary(),))
    if not isinstance(obj, nn.Module):
        raise TypeError(
            "describe takes a module, a ParallelTrainer or a CapturedStep, "
            f"not {type(obj).__name__}."
        )
    nothing = Summary(type(obj).__name__, "contains no ParallelBranches")
    return PlacementReport(tuple(_sections_of(obj)) or (nothing,))


def _sections_of(root: nn.Module) -> list[Summary]:
    found = []
    for path, module in root.named_modules():
        if isinstance(module, Placed):
            found.append(replace(module._summary(), name=path or type(module).__name__))
        elif isinstance(module, Parallelized):
            first, *others = module._summaries()
            found += [replace(first, name=path or first.name), *others]
    return found
