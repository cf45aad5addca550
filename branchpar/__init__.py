"""Run independent PyTorch work at the same time, with the results of a plain loop."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .branches.parallel_branches import ParallelBranches
from .each import Args, Each
from .fallback import FallbackWarning
from .pickles import register_moved_modules

if TYPE_CHECKING:
    from .branches.graph.graph import BranchGraph
    from .branches.graph.wiring import Node
    from .modules.parallelize.wrapper import Parallelized, parallelize
    from .report.describe import describe
    from .report.placement_report import PlacementReport
    from .report.profile_report import BranchProfile, ProfileReport, Verdict
    from .report.profiling.measure import profile
    from .report.timeline import Span
    from .solve.api import least_squares, minimize
    from .solve.curves import curve_fit
    from .solve.solution import Solution
    from .solve.status import Status
    from .summary import BranchSummary, DeviceSummary, Edge, Summary
    from .training.captured_step import CapturedStep
    from .training.sweep.batches import Batches
    from .training.sweep.history import History
    from .training.trainer import ParallelTrainer

__version__ = "0.1.0"

__all__ = [
    "Args",
    "Batches",
    "BranchGraph",
    "BranchProfile",
    "BranchSummary",
    "CapturedStep",
    "DeviceSummary",
    "Each",
    "Edge",
    "FallbackWarning",
    "History",
    "Node",
    "ParallelBranches",
    "ParallelTrainer",
    "Parallelized",
    "PlacementReport",
    "ProfileReport",
    "Solution",
    "Span",
    "Status",
    "Summary",
    "Verdict",
    "curve_fit",
    "describe",
    "least_squares",
    "minimize",
    "parallelize",
    "profile",
]

# These are loaded on first use, to keep `import branchpar` quick.
_LATER = {
    "BranchGraph": ".branches.graph.graph",
    "Node": ".branches.graph.wiring",
    "describe": ".report.describe",
    "PlacementReport": ".report.placement_report",
    "parallelize": ".modules.parallelize.wrapper",
    "CapturedStep": ".training.captured_step",
    "Batches": ".training.sweep.batches",
    "History": ".training.sweep.history",
    "ParallelTrainer": ".training.trainer",
    "ProfileReport": ".report.profile_report",
    "profile": ".report.profiling.measure",
    "curve_fit": ".solve.curves",
    "least_squares": ".solve.api",
    "minimize": ".solve.api",
    "Solution": ".solve.solution",
    "Status": ".solve.status",
    "Parallelized": ".modules.parallelize.wrapper",
    "BranchProfile": ".report.profile_report",
    "Verdict": ".report.profile_report",
    "Span": ".report.timeline",
    "BranchSummary": ".summary",
    "DeviceSummary": ".summary",
    "Edge": ".summary",
    "Summary": ".summary",
}

register_moved_modules()


def __getattr__(name: str) -> Any:
    if name not in _LATER:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(_LATER[name], __name__), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_LATER})
