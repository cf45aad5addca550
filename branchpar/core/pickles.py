"""Keep pickles independent of where the package's code lives."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any, TypeVar

_Named = TypeVar("_Named")

# Modules that old pickles name and that no longer exist, each with its successor.
MOVED = {
    "branchpar.each": "branchpar.core.each",
    "branchpar.fallback": "branchpar.core.fallback",
    "branchpar.graphs": "branchpar.branches.graph",
    "branchpar.graphs.graph": "branchpar.branches.graph.graph",
    "branchpar.graphs.wiring": "branchpar.branches.graph.wiring",
    "branchpar.modules": "branchpar.branches",
    "branchpar.modules.branches": "branchpar.branches.parallel_branches",
    "branchpar.planner": "branchpar.report.planner",
    "branchpar.summary": "branchpar.core.summary",
    "branchpar.training": "branchpar.train",
    "branchpar.training.captured_step": "branchpar.replay.step.captured_step",
    "branchpar.training.fit": "branchpar.train.sweep.history",
    "branchpar.training.trainer": "branchpar.train.trainer",
    "branchpar.traced": "branchpar.branches.spread",
    "branchpar.traced.wrapper": "branchpar.branches.spread.wrapper",
}


def public(value: _Named) -> _Named:
    """Have pickles name this class or function as ``branchpar.<name>``."""
    value.__module__ = "branchpar"
    return value


class _MovedModule(ModuleType):
    """Stands in for a moved module in old pickles. It imports the new module on first use."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Tools that walk through all modules must not load anything.
            raise AttributeError(name)
        return getattr(import_module(MOVED[self.__name__]), name)


def register_moved_modules() -> None:
    sys.modules.update({name: _MovedModule(name) for name in MOVED})
