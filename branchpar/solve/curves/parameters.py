"""Find the parameters that ``curve_fit`` fits, and their starting values and bounds by name."""

import inspect
from collections.abc import Iterable, Mapping, Sequence, Sized
from itertools import takewhile
from typing import Any

import numpy as np

from ...core import arrays
from ...core.each import Each
from ..data.arrays import is_number
from ..data.bounds import warn_of_pairs
from ..data.labels import taken
from .data import as_tensor, shape_for_one


def parameters_of(f: Any, p0: Any) -> tuple[tuple[str, ...], int]:
    """Return the names of the fitted parameters, and how many of them ``f`` takes by position."""
    if not callable(f):
        raise TypeError(f"f must be a function, not {type(f).__name__}.")
    signature = list(inspect.signature(f).parameters.values())
    rest = next((arg.name for arg in signature if arg.kind is arg.VAR_POSITIONAL), None)
    named = [arg for arg in signature[1:] if arg.kind not in (arg.VAR_POSITIONAL, arg.VAR_KEYWORD)]
    in_order = [arg.name for arg in named if arg.kind is not arg.KEYWORD_ONLY]
    names = [arg.name for arg in named if arg.default is arg.empty]
    all_names = [arg.name for arg in named]
    if isinstance(p0, Mapping):
        _refuse_unknown("p0", p0, all_names, "f has the parameters")
        names = [name for name in all_names if name in names or name in p0]
    elif p0 is not None:
        count = len(_by_position(p0))
        in_order += [f"{rest}{i}" for i in range(count - len(in_order)) if rest]
        if not set(names) <= set(in_order[:count]) or count > len(in_order):
            raise ValueError(f"p0 has {count} values, but f has the parameters {all_names}.")
        names = in_order[:count]
    else:  # As in SciPy. A default that is no number is a setting, which no fit could change.
        numeric = [arg.name for arg in named if arg.name in names or is_number(arg.default)]
        names = [name for name in numeric if name in names or name in in_order]
    if not names:
        raise ValueError("f has no named parameter after x.\nName them, or give p0 by position.")
    pairs = zip(names, in_order, strict=False)
    return tuple(names), sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def shared_of(shared: Any, names: Sequence[str]) -> tuple[str, ...]:
    chosen = (shared,) if isinstance(shared, str) else tuple(shared or ())
    _refuse_unknown("shared", chosen, names)
    return chosen


def _refuse_unknown(
    what: str, used: Iterable[Any], names: Sequence[str], known: str = "the unknowns are"
) -> None:
    if unknown := [name for name in used if name not in names]:
        raise ValueError(f"{what} names {unknown}, but {known} {list(names)}.")


def by_label(values: Any) -> Any:
    """Turn a labelled series, or ``Each`` of dicts or of a table's rows, into a dict by name."""
    if not isinstance(values, Each):
        return dict(values.items()) if _has_names(values, 0) and values.ndim == 1 else values
    table: Any = values.labelled
    if len(getattr(table, "axes", ())) == 2 and len(values.dims) == 1:
        table = table.T if values.dims[0] % 2 else table
        if not _has_names(table, 1):
            return values
        return {name: Each(column) for name, column in table.items()}
    rows = list(values) if isinstance(values.values, list | dict) else []
    if not rows or not all(isinstance(row, Mapping) for row in rows):
        return values
    if any(row.keys() != rows[0].keys() for row in rows):
        raise ValueError("the dicts in Each differ in their names.\nGive each the same ones.")
    return {name: _like(values, [row[name] for row in rows]) for name in rows[0]}


def _has_names(table: Any, axis: int) -> bool:
    axes = getattr(table, "axes", ())
    return bool(axes) and all(isinstance(label, str) for label in axes[axis])


def _like(each: Each, values: Sequence[Any]) -> Each:
    is_named = isinstance(each.values, dict)
    return Each(dict(zip(each.values, values, strict=True)) if is_named else list(values))


def _by_position(values: Any) -> list[Any]:
    """Return a list with a value for each parameter. ``Each`` of rows is split into columns."""
    if not isinstance(values, Each):
        return [values] if is_number(values) or getattr(values, "ndim", 1) == 0 else list(values)
    if isinstance(values.values, list | dict):
        return [_like(values, column) for column in zip(*map(_by_position, values), strict=True)]
    dims, table = values.dims, values.labelled
    if table is not None and table.ndim == len(dims) + 1:
        (axis,) = set(range(table.ndim)) - {dim % table.ndim for dim in dims}
        rest = tuple(dim % table.ndim - (dim % table.ndim > axis) for dim in dims)
        return [Each(taken(table, axis, column), rest) for column in range(table.shape[axis])]
    array = as_tensor(values.values, "p0 or bounds").movedim(dims, tuple(range(len(dims))))
    if array.ndim == len(dims):
        return [values]
    return [Each(column, tuple(range(len(dims)))) for column in array.unbind(len(dims))]


def limits_by_name(bounds: Any, names: Sequence[str]) -> Any:
    if bounds is None or isinstance(bounds, Mapping):
        _refuse_unknown("bounds", bounds or {}, names)
        for name, pair in (bounds or {}).items():
            if not isinstance(pair, Sized) or (len(pair) != 2 and not isinstance(pair, Each)):
                raise TypeError(f"bounds[{name!r}] must be the pair (lower, upper), not {pair!r}.")
        return bounds or None
    sides = (bounds.lb, bounds.ub) if hasattr(bounds, "lb") else bounds
    if not isinstance(sides, Sized) or isinstance(sides, Each | str) or len(sides) != 2:
        raise TypeError("bounds must be (lower, upper), or a dict of such pairs by name.")
    warn_of_pairs(sides := tuple(sides))  # type: ignore[arg-type]
    columns = []
    for side in map(by_label, sides):
        if isinstance(side, Mapping):
            _refuse_unknown("bounds", side, names)
            side = list(map(side.get, names))
        limits = [None] if side is None else _by_position(side)
        if len(limits) not in (1, len(names)):
            raise ValueError(
                f"bounds has {len(limits)} values on a side, but the unknowns are {list(names)}."
            )
        columns.append(limits * (len(names) // len(limits)))
    return dict(zip(names, zip(*columns, strict=True), strict=True))


def start_by_name(p0: Any, names: Sequence[str], limits: Any) -> dict[str, Any]:
    if p0 is not None and not isinstance(p0, Mapping):
        p0 = dict(zip(names, _by_position(p0), strict=True))
    start = {name: (p0 or {}).get(name) for name in names}
    for name, value in start.items():
        if value is None:
            start[name] = _usual_start(name, *(limits or {}).get(name, (None, None)))
            continue
        shape = shape_for_one(value)
        # Labels say that the values belong to problems.
        is_table = arrays.is_array(value) and not isinstance(value, np.ndarray)
        if len(shape) > (0 if is_table else 1):
            raise ValueError(
                f"p0 for {name!r} has shape {shape}, but a parameter is a number or a plain "
                "vector.\nWrap a start for each problem in Each."
            )
    return start


def _usual_start(name: str, low: Any, high: Any) -> float:
    """Return SciPy's default start: 1, the middle of two bounds, or 1 inside a single bound."""
    if isinstance(low, Each) or isinstance(high, Each):
        raise ValueError(f"the bounds of {name!r} differ between problems, so p0 has to start it.")
    low, high = (side.detach() if hasattr(side, "detach") else side for side in (low, high))
    low, high = float(-np.inf if low is None else low), float(np.inf if high is None else high)
    if np.isfinite(low) and np.isfinite(high):
        return (low + high) / 2
    return low + 1 if np.isfinite(low) else high - 1 if np.isfinite(high) else 1.0
