"""Run independent PyTorch work at the same time, with the results of a plain loop."""

from .each import Args, Each
from .fallback import FallbackWarning
from .graphs.graph import BranchGraph
from .graphs.wiring import Node
from .modules.branches import ParallelBranches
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
