"""Tell SciPy's two spellings of bounds apart: (lower, upper), and a pair for each unknown."""

import math
from numbers import Real
from typing import Any

import numpy as np
from torch import Tensor

from ...core import arrays, fallback, trees
from ...core.each import Each


def as_sides(bounds: Any, x0: Any) -> Any:
    """Return ``minimize``'s bounds as (lower, upper), even if they are a pair for each unknown.

    >>> as_sides([(0, 1), (2, None)], [0.5, 3])
    ([0, 2], [1, None])
    """
    if isinstance(bounds, Each) and isinstance(bounds.values, list | dict):
        sides = [as_sides(entry, x0) for entry in bounds]
        is_named = isinstance(bounds.values, dict)
        return Each(dict(zip(bounds.values, sides, strict=True)) if is_named else sides)
    is_array = isinstance(bounds, np.ndarray | Tensor)
    rows = bounds.tolist() if is_array else bounds
    if not _are_pairs(rows):
        return tuple(bounds) if is_array and bounds.shape[:1] == (2,) else bounds
    from_pairs = tuple(map(list, zip(*rows, strict=True)))
    if len(rows) != 2:
        return from_pairs
    if len(start := _start_of(x0)) != 2:
        return tuple(rows)
    fits_sides, fits_pairs = _leave_room(rows, start), _leave_room(from_pairs, start)
    if type(bounds) is tuple and fits_sides and fits_pairs:
        raise ValueError(
            f"bounds={bounds} could be (lower, upper), or a pair for each unknown.\nFor the first, "
            f"write bounds={_as_code(rows)}. For pairs, write bounds={list(map(tuple, rows))}."
        )
    return from_pairs if fits_pairs or not fits_sides else tuple(rows)


def warn_of_pairs(bounds: Any) -> None:
    """Warn if bounds that are read as (lower, upper) look like a pair for each unknown."""
    if type(bounds) is not tuple or len(bounds) != 2 or not _are_pairs(bounds):
        return
    (a, b), (c, d) = bounds
    if not all(limit is None or isinstance(limit, Real) for limit in (a, b, c, d)):
        return
    are_ranges = all(low is None or high is None or low < high for low, high in bounds)
    if are_ranges and (type(bounds[0]) is tuple or None in (a, b, c, d) or a == c or b == d):
        fallback.warn(
            f"bounds={bounds} is read as (lower, upper). To say so, write bounds="
            f"{_as_code(bounds)}. If it is a pair for each unknown, write "
            f"bounds={[a, c], [b, d]}.",
            UserWarning,
        )


def _are_pairs(rows: Any) -> bool:
    is_filled = type(rows) in (tuple, list) and len(rows) > 0
    return is_filled and all(type(row) in (tuple, list) and len(row) == 2 for row in rows)


def _start_of(x0: Any) -> list[Any]:
    """Return the first problem's start as a flat list."""
    values: list[Any] = []
    for leaf in trees.leaves(x0, (Each,)):
        if isinstance(leaf, Each):
            values += _start_of(next(iter(leaf), ()))
        elif isinstance(leaf, Tensor):
            values += leaf.flatten().tolist()
        else:
            values += np.ravel(leaf).tolist() if arrays.is_array(leaf) else [leaf]
    return values


def _leave_room(sides: Any, start: list[Any]) -> bool:
    """Tell whether each unknown has lower < upper, or both bounds equal to its start."""
    return all(
        not (isinstance(low, Real) and isinstance(high, Real)) or low < high or low == high == value
        for low, high, value in zip(*sides, start, strict=True)
    )


def _as_code(sides: Any) -> str:
    filled = [
        [missing if limit is None else limit for limit in side]
        for side, missing in zip(sides, (-math.inf, math.inf), strict=True)
    ]
    return f"(np.array({filled[0]}), np.array({filled[1]}))".replace("inf", "np.inf")
