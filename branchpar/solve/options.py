"""The options of a solver's call, and their checks."""

import math
from numbers import Integral, Real
from typing import Any, NamedTuple

from .methods.losses import LOSSES

MOST_STEPS_OF_A_FIT, MOST_STEPS_TO_MINIMIZE = 1000, 10_000


class SolveOptions(NamedTuple):
    """The options of ``least_squares`` and ``minimize``, and ``x_scale`` from ``curve_fit``."""

    max_steps: Any = None
    xtol: float | None = None
    ftol: float | None = None
    gtol: float | None = None
    devices: Any = "auto"
    compile: bool | None = None
    progress: bool | None = None
    shard: Any = None
    chunk_size: int | None = None
    differentiable: bool | None = None
    absolute_sigma: bool = False
    loss: str = "linear"
    f_scale: float = 1.0
    x_scale: tuple[float, ...] | None = None

    @property
    def limits(self) -> tuple[int, float | None, float | None, float | None]:
        """``max_steps`` and the three tolerances, which are the first arguments of a ``Method``."""
        return self.max_steps, self.xtol, self.ftol, self.gtol

    def checked(self, default_steps: int) -> "SolveOptions":
        """Return the options as plain Python values, or raise if one is wrong."""
        if not isinstance(self.loss, str) or self.loss not in LOSSES:
            raise ValueError(f"loss must be one of {list(LOSSES)}, not {self.loss!r}.")
        values: dict[str, Any] = {
            "f_scale": as_number("f_scale", self.f_scale, may_be_zero=False),
            "absolute_sigma": _as_flag("absolute_sigma", self.absolute_sigma),
            "max_steps": default_steps,
            "shard": None,  # A solution keeps these options, and must not keep the group alive.
        }
        for name, check in _OPTIONAL.items():
            if (value := getattr(self, name)) is not None:
                values[name] = check(name, value)
        return self._replace(**values)


def as_number(name: str, value: Any, *, may_be_zero: bool = True) -> float:
    if not isinstance(value, Real) or isinstance(value, bool):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}.")
    if not 0 <= float(value) < math.inf or not (value or may_be_zero):
        least = "0 or more" if may_be_zero else "positive"
        raise ValueError(f"{name} must be finite and {least}, not {value!r}.")
    return float(value)


def as_count(name: str, value: Any, least: int = 0) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}.")
    return int(value)


def _as_flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


_OPTIONAL: dict[str, Any] = {
    "max_steps": as_count,
    **dict.fromkeys(["xtol", "ftol", "gtol"], as_number),
    **dict.fromkeys(["differentiable", "compile"], _as_flag),
    "chunk_size": lambda name, value: as_count(name, value, 1),
}
