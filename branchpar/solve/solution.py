"""``Solution``: the results of all problems."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core import trees
from ..core.pickles import public
from ..core.printing import preformatted
from . import export
from .data.gather import lined_up
from .data.labels import Labels
from .status import Status
from .summary import one_by_one, summary_of

FORMAT = 1
_FIELDS = ("x", "cost", "status", "steps", "method", "names", "notes")


@public
class Solution:
    """The results of a solver, as tensors on the data's device.

    Each has a row for each problem, or the axes that ``Each`` split.

    Attributes:
        x: The unknowns in the form of x0. For modules, a dict by parameter name.
        cost: The objective at x, or half the sum of squares after ``sigma`` and ``loss``.
        status: The codes of ``Status``.
        steps: How often the function was evaluated after the start.
        names: The problems' names, if an ``Each`` was given a mapping.
        notes: Where and how it ran.
        labels: The names and coordinates of the problems' axes.
        parameters: After ``curve_fit``, the names of the entries along the last axis of ``x``.
            A vector ``a`` has the entries ``a[0]``, ``a[1]`` and so on.
    """

    _curve: Callable[[tuple[int, ...], Tensor], export.Curve] | None = None

    def __init__(
        self,
        x: Any,
        cost: Tensor,
        status: Tensor,
        steps: Tensor,
        method: str,
        names: tuple[Any, ...] | None,
        notes: tuple[str, ...],
        on_demand: Mapping[str, Any],
        labels: Labels | None = None,
        parameters: tuple[str, ...] | None = None,
    ) -> None:
        self.x, self.cost, self.status, self.steps = x, cost, status, steps
        self.method, self.names, self.notes = method, names, notes
        self.labels, self.parameters = labels or Labels((None,) * status.dim(), {}), parameters
        if names is not None and self.labels == ((None,), {}):
            dims = ("problem",)
            self.labels = Labels(dims, {"problem": (dims, np.fromiter(names, object), {})})
        self._on_demand = dict(on_demand)  # A function for each, until its result replaces it.

    @property
    def success(self) -> Tensor:
        return self.status > 0

    @property
    def fun(self) -> Tensor:
        """The flat residuals at x, divided by ``sigma``. They are 0 for omitted samples."""
        return self._demand("fun")

    @property
    def stderr(self) -> Any:
        """The standard errors, in the form of x. Infinite where the data do not determine one."""
        return self._demand("stderr")

    @property
    def covariance(self) -> Tensor:
        """The covariance of the unknowns, flattened in the order of x0."""
        return self._demand("covariance")

    @property
    def dof(self) -> Tensor:
        """The degrees of freedom: the samples that count, less the unknowns that are not fixed."""
        return self._demand("dof")

    @property
    def reduced_chi2(self) -> Tensor:
        """The reduced chi-squared, ``2 * cost / dof``. NaN where ``dof`` is not positive."""
        return torch.where(self.dof > 0, 2 * self.cost / self.dof, torch.nan)

    @property
    def at_bound(self) -> Any:
        """Which unknowns have ended at a bound, in the form of x. Fixed ones do not count."""
        return self._demand("at_bound")

    def _demand(self, name: str) -> Any:
        if name not in self._on_demand:
            if name == "at_bound" or "fun" in self._on_demand:
                raise AttributeError(f"{name} was not stored with this Solution.")
            raise AttributeError(f"{name} exists only for a Solution of least_squares.")
        if callable(value := self._on_demand[name]):
            value = self._on_demand[name] = value()
        return value

    def __getstate__(self) -> dict[str, Any]:
        """Compute all lazy attributes, so that a pickle needs neither the function nor the data."""
        computed = {name: self._demand(name) for name in self._on_demand}
        added = {"labels": tuple(self.labels), "parameters": self.parameters}
        return (
            {"format": FORMAT, "found": computed, **added}
            | {name: getattr(self, name) for name in _FIELDS}
            | {"x": trees.map_leaves(Tensor.detach, self.x), "cost": self.cost.detach()}
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] > FORMAT:
            raise ValueError(
                f"this Solution has format {state['format']}, and this branchpar reads up to "
                f"{FORMAT}.\nUpgrade branchpar."
            )
        # Older files have no labels and no parameters.
        added = state.get("labels") and Labels(*state["labels"]), state.get("parameters")
        Solution.__init__(self, *(state[name] for name in _FIELDS), state["found"], *added)  # type: ignore[call-arg]

    def __str__(self) -> str:
        at_bound = self._named(self.at_bound) if "at_bound" in self._on_demand else {}
        others = {"cost": self.cost, "steps": self.steps}
        unknowns = self._named(self.x)
        return summary_of(self.method, self.status, unknowns, at_bound, others, self.notes)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return preformatted(str(self))

    def _named(self, values: Any) -> dict[Any, Tensor]:
        """Turn values in the form of x into a dict by the unknowns' names."""
        if self.parameters is not None:
            return dict(zip(self.parameters, values.unbind(-1), strict=True))
        if isinstance(values, Tensor):
            return {"x": values}
        return values if isinstance(values, dict) else values._asdict()

    def __getitem__(self, name: Any) -> Tensor:
        named = self._named(self.x)
        if entries := [key for key in self.parameters or () if key.startswith(f"{name}[")]:
            return torch.stack([named[key] for key in entries], -1)
        if name not in named:
            raise KeyError(f"there is no unknown {name!r}. The names are {list(named)}.")
        return named[name]

    def __iter__(self) -> Iterator[Any]:
        raise TypeError(
            "a Solution cannot be unpacked.\nSciPy's popt and pcov are its x and covariance."
        )

    def best(self, dim: int | str = 0) -> "Solution":
        """Keep the lowest-cost problem along one axis, preferring successes to failures."""
        names, axes = self.labels.named(), self.status.dim()
        axis = names.index(dim) if dim in names else dim
        if not isinstance(axis, int) or not -axes <= axis < axes or not self.status.shape[axis]:
            sizes = dict(zip(names, self.status.shape, strict=True))
            raise ValueError(f"dim is {dim!r}, but the problems have the axes {sizes}.")
        axis, cost = axis % axes, self.cost.detach().nan_to_num(torch.inf, torch.inf)
        is_candidate = self.success | ~self.success.any(axis, keepdim=True)
        chosen = torch.where(is_candidate, cost, torch.inf).argmin(axis, keepdim=True)

        def pick(values: Tensor) -> Tensor:
            return values.take_along_dim(lined_up(chosen, values.dim()), axis).squeeze(axis)

        def place_of(index: tuple[int, ...]) -> tuple[int, ...]:
            return *index[:axis], int(chosen.squeeze(axis)[index]), *index[axis:]

        return self._picked(pick, place_of, self.labels.without(axis))

    def _picked(
        self,
        pick: Callable[[Tensor], Tensor],
        place_of: Callable[[tuple[int, ...]], tuple[int, ...]],
        labels: Labels,
    ) -> "Solution":
        """Return a copy with ``pick`` applied to each tensor. ``place_of`` maps an index back."""

        def demand(name: str) -> Any:
            return trees.map_leaves(pick, self._demand(name))

        x = trees.map_leaves(pick, self.x)
        fields = x, pick(self.cost), pick(self.status), pick(self.steps)
        on_demand = {name: partial(demand, name) for name in self._on_demand}
        other = Solution(*fields, self.method, None, self.notes, on_demand, labels, self.parameters)
        if (curve := self._curve) is not None:
            other._curve = lambda index, x: curve(place_of(index), x)
        return other

    def _variables(self) -> dict[str, tuple[Any, Tensor]]:
        """Return the columns to export, as ``{name: (the unknown's name or None, values)}``."""
        others = ["cost", "success", "status", "steps"]
        others += ["dof", "reduced_chi2"] if "dof" in self._on_demand else []
        variables = {str(name): (name, values) for name, values in self._named(self.x).items()}
        for kind in filter(self._on_demand.__contains__, ("stderr", "at_bound")):
            named = self._named(self._demand(kind)).items()
            variables |= {f"{name}_{kind}": (name, values) for name, values in named}
        return variables | {
            f"fit_{name}" if name in variables else name: (None, getattr(self, name))
            for name in others
        }

    def to_pandas(self) -> Any:
        """Return a data frame with a row for each problem, and the labels of the input as index."""
        columns = {name: values for name, (_, values) in self._variables().items()}
        return export.data_frame(columns, self.labels, self.status.shape)

    def to_xarray(self) -> Any:
        """Return a dataset with the dimensions and coordinates of the input."""
        variables = {
            name: ([f"{unknown}_dim_{i}" for i in range(values.dim() - self.status.dim())], values)
            for name, (unknown, values) in self._variables().items()
        }
        return export.dataset(variables, self.labels)

    def plot(self, index: int | Sequence[int] | None = None) -> Any:
        """Plot one problem's residuals, plus data and fit after ``curve_fit``. Return the figure.

        Args:
            index: The problem's index. By default, the problem with the median cost.
        """
        if "fun" not in self._on_demand:
            raise TypeError("only a least-squares fit has residuals to plot.")
        if index is None:
            middle = self.cost.detach().nan_to_num(torch.inf).flatten().argsort()
            place = middle[max(0, int(self.cost.isfinite().sum()) - 1) // 2]
            index = np.unravel_index(int(place), self.status.shape)  # type: ignore[assignment]
        at = tuple(map(int, np.atleast_1d(index)))  # type: ignore[arg-type]
        if len(at) != self.status.dim():
            raise ValueError(
                f"index is {index}, but the problems have shape {tuple(self.status.shape)}."
            )
        title = f"problem {list(at)}: " * bool(at) + Status(int(self.status[at])).name
        if self._curve is not None:
            return export.figure(self._curve(at, self.x[at].detach()), title)
        residuals = export.as_array(self.fun[at])
        return export.figure(export.Curve(np.arange(len(residuals)), residuals), title)


def amended(fit: Solution, note: str, **on_demand: Callable[[], Any]) -> Solution:
    """Return a copy of a fit with one more note, and with some lazy attributes replaced."""
    fields = fit.x, fit.cost, fit.status, fit.steps, fit.method, fit.names, (*fit.notes, note)
    return Solution(*fields, fit._on_demand | on_demand, fit.labels, fit.parameters)


def by_parameter(
    fit: Solution,
    errors: Solution,
    curve: Callable[[tuple[int, ...], Tensor], export.Curve],
    *,
    is_single: bool,
) -> Solution:
    """Build ``curve_fit``'s result: unknowns stacked on a last axis, error bars from ``errors``."""
    is_lost = fit.cost.isnan()

    def stacked(values: Any) -> Tensor:
        if not isinstance(values, dict):
            return values
        return torch.stack(list(one_by_one(values, is_lost.dim()).values()), -1)

    def error_bars(name: str) -> Tensor:
        values = stacked(errors._demand(name))
        return values.masked_fill(lined_up(is_lost, values.dim()), torch.nan)

    on_demand = fit._on_demand | {"at_bound": lambda: stacked(fit.at_bound)}
    on_demand |= {name: partial(error_bars, name) for name in ("stderr", "covariance")}
    fields = stacked(fit.x), fit.cost, fit.status, fit.steps, fit.method, fit.names, fit.notes
    whole = Solution(*fields, on_demand, fit.labels, tuple(one_by_one(fit.x, is_lost.dim())))
    whole._curve = curve
    return whole._picked(itemgetter(0), lambda _: (0,), Labels((), {})) if is_single else whole
