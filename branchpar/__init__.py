"""Run independent PyTorch work at the same time, with the results of a plain loop."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .branches.parallel_branches import ParallelBranches
from .core.each import Args, Each, NoChunk
from .core.fallback import FallbackWarning
from .core.pickles import register_moved_modules

if TYPE_CHECKING:
    from .branches.graph.graph import BranchGraph
    from .branches.graph.wiring import Node
    from .branches.spread.wrapper import Parallelized, parallelize
    from .core.summary import BranchSummary, DeviceSummary, Edge, Summary
    from .replay.step.captured_step import CapturedStep
    from .report.describe import describe
    from .report.placement_report import PlacementReport
    from .report.profile_report import BranchProfile, ProfileReport, Verdict
    from .report.profiling.measure import profile
    from .report.timeline import Span
    from .solve.api import least_squares, minimize
    from .solve.curves.api import curve_fit
    from .solve.solution import Solution
    from .solve.status import Status
    from .train.sweep.batches import Batches
    from .train.sweep.history import History
    from .train.trainer import ParallelTrainer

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
    "NoChunk",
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
    "parallelize": ".branches.spread.wrapper",
    "CapturedStep": ".replay.step.captured_step",
    "Batches": ".train.sweep.batches",
    "History": ".train.sweep.history",
    "ParallelTrainer": ".train.trainer",
    "ProfileReport": ".report.profile_report",
    "profile": ".report.profiling.measure",
    "curve_fit": ".solve.curves.api",
    "least_squares": ".solve.api",
    "minimize": ".solve.api",
    "Solution": ".solve.solution",
    "Status": ".solve.status",
    "Parallelized": ".branches.spread.wrapper",
    "BranchProfile": ".report.profile_report",
    "Verdict": ".report.profile_report",
    "Span": ".report.timeline",
    "BranchSummary": ".core.summary",
    "DeviceSummary": ".core.summary",
    "Edge": ".core.summary",
    "Summary": ".core.summary",
}

register_moved_modules()


def __getattr__(name: str) -> Any:
    if name not in _LATER:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(_LATER[name], __name__), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_LATER})
