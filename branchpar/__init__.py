"""Run independent PyTorch work at the same time, with the results of a plain loop."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .each import Args, Each
from .fallback import FallbackWarning
from .modules.branches import ParallelBranches

if TYPE_CHECKING:
    from .graphs.graph import BranchGraph
    from .graphs.wiring import Node
    from .report.describe import describe
    from .report.placement_report import PlacementReport
    from .report.profile_report import ProfileReport
    from .report.profiling.measure import profile
    from .solve.api import least_squares, minimize
    from .solve.solution import Solution
    from .solve.status import Status
    from .traced.wrapper import parallelize
    from .training.captured_step import CapturedStep
    from .training.fit import History
    from .training.trainer import ParallelTrainer

__version__ = "0.1.0"

__all__ = [
    "Args",
    "BranchGraph",
    "CapturedStep",
    "Each",
    "FallbackWarning",
    "History",
    "Node",
    "ParallelBranches",
    "ParallelTrainer",
    "PlacementReport",
    "ProfileReport",
    "Solution",
    "Status",
    "describe",
    "least_squares",
    "minimize",
    "parallelize",
    "profile",
]

# These are loaded on first use, to keep `import branchpar` quick.
_LATER = {
    "BranchGraph": ".graphs.graph",
    "Node": ".graphs.wiring",
    "describe": ".report.describe",
    "PlacementReport": ".report.placement_report",
    "parallelize": ".traced.wrapper",
    "CapturedStep": ".training.captured_step",
    "History": ".training.fit",
    "ParallelTrainer": ".training.trainer",
    "ProfileReport": ".report.profile_report",
    "profile": ".report.profiling.measure",
    "least_squares": ".solve.api",
    "minimize": ".solve.api",
    "Solution": ".solve.solution",
    "Status": ".solve.status",
}


def __getattr__(name: str) -> Any:
    if name not in _LATER:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(_LATER[name], __name__), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_LATER})
