"""The status codes that say why a solver stopped on each problem."""

import enum

from ..core.pickles import public

# Internal statuses. UNCONFIRMED is for what looks like a minimum, by a test that can mislead.
RUNNING, UNCONFIRMED = -100, -50


@public
class Status(enum.IntEnum):
    """The codes in ``Solution.status``. A positive one is a success."""

    GTOL = 1
    FTOL = 2
    XTOL = 3
    ROUNDING = 4
    BUDGET = 5
    MAX_STEPS = 0
    STALLED = -1
    NOT_FINITE = -2
    NO_SLOPE = -3
    RUNAWAY = -4
    FEW_SAMPLES = -5

    @property
    def meaning(self) -> str:
        return _MEANINGS[self]


_MEANINGS = {
    Status.GTOL: "the gradient is within gtol",
    Status.FTOL: "the cost cannot fall by more than ftol",
    Status.XTOL: "x is within xtol of the optimum",
    Status.ROUNDING: "at the optimum, as far as rounding lets one tell",
    Status.BUDGET: "took the steps that were asked for",
    Status.MAX_STEPS: "not converged after max_steps",
    Status.STALLED: "no step improves, but this is no optimum",
    Status.NOT_FINITE: "the function is NaN or infinite, or no sample is left",
    Status.NO_SLOPE: "the function is finite, but its derivative is not",
    Status.RUNAWAY: "the cost keeps falling as an unknown goes to infinity",
    Status.FEW_SAMPLES: "there are fewer samples than parameters",
}
