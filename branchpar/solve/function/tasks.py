"""Solver tasks: the user's function with the Jacobian, gradient or Hessian that a method needs."""

import abc
import copy
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial, reduce
from math import prod
from operator import or_
from typing import Any

import torch
from torch import Tensor

from ...core import internals
from .. import plan
from ..data.arrays import Data, is_number, number_as_data
from ..data.unknowns import broadcasts, moved
from ..methods.levenberg import Levenberg
from ..methods.method import Method
from .pure import PureFunction

ForOne = Callable[..., tuple[Tensor, ...]]
# Some problems' start with its lower and upper bounds, and all their inputs.
Chunk = tuple[list[Tensor], list[Tensor]]


def _plain(tensor: Tensor) -> Tensor:
    """Return a contiguous tensor without a lazy conjugation or sign, as a kernel needs."""
    return tensor.resolve_conj().resolve_neg().contiguous()


def _in_all_directions(along: Callable[[Tensor], Any], x: Tensor) -> tuple[Tensor, Tensor]:
    values, slopes = torch.vmap(along)(torch.eye(len(x), dtype=x.dtype, device=x.device))
    return values[0], slopes


class SolverTask(abc.ABC):
    """A group's function with the derivatives that a method needs, and the group's inputs.

    Its functions take ``(x, *inputs)``, for one problem.

    Attributes:
        ways: Alternative functions for ``vmap`` that compute values and derivatives, best first.
        shapes: The shapes of the tensors that they return.
        sample: The index of a problem that the function can be called on.
    """

    ways: list[ForOne]
    shapes: list[tuple[int, ...]]

    def __init__(self, function: PureFunction) -> None:
        self.function, self.unknowns = function, function.unknowns
        self.inputs, self.dtypes = list(function.inputs), list(function.dtypes)
        self.size, self.samples = self.unknowns.layout.size, prod(function.shape)
        self.group = self.unknowns.group
        self.count, self.sample = self.group.count, function.sample
        self._rows: Tensor | None = None

    def at(self, point: Sequence[Tensor], rows: Tensor | None = None) -> "SolverTask":
        """Return a copy of the task with another start and bounds, limited to ``rows`` if given."""
        other = copy.copy(self)
        other.unknowns, other.count, other.sample = self.unknowns.at(point), len(point[0]), 0
        other._rows = rows
        return other

    @property
    def key(self) -> Hashable:
        """A cache key that is equal for tasks which can share a trace, or None if there is none."""
        forms = [(data.shape, bool(data.axes)) for data in self.inputs]
        return self.function.signature and (type(self), self.function.signature, *forms)

    @property
    def own_elements(self) -> int:
        """The number of input elements per problem, not counting the shared inputs."""
        return sum(data.shape.numel() for data in self.inputs if data.axes)

    def load(self, index: slice | None, device: torch.device) -> list[Tensor]:
        """Load the per-problem inputs at ``index`` on a device, or with None the shared inputs."""
        rows = index if index is None or self._rows is None else self._rows[index]
        return [
            _plain(moved(data.tensor if rows is None else data.rows(rows), device, dtype))
            for data, dtype in zip(self.inputs, self.dtypes, strict=True)
            if bool(data.axes) == (index is not None)
        ]

    @property
    def are_own(self) -> list[bool]:
        """For x and then each input, whether it differs between problems."""
        return [True, *(bool(data.axes) for data in self.inputs)]

    @property
    def dims(self) -> Any:
        """``are_own`` as the ``in_dims`` of ``vmap``."""
        return tuple(0 if is_own else None for is_own in self.are_own)

    def merge(self, own: list[Tensor], shared: list[Tensor]) -> list[Tensor]:
        """Interleave the per-problem inputs and the shared inputs, in the function's order."""
        sources = iter(shared), iter(own)
        return [next(sources[bool(data.axes)]) for data in self.inputs]

    def chunks(self, size: int, device: torch.device, rows: range | None = None) -> Iterator[Chunk]:
        """Yield the start, bounds and inputs of ``rows``, or of all, up to ``size`` at a time."""
        rows, shared = rows or range(self.count), self.load(None, device)
        for part in plan.cut(len(rows), size):
            index = slice(rows.start + part.start, rows.start + part.stop)
            point = self.unknowns.load(index, device, self.function.precision)
            yield point, self.merge(self.load(index, device), shared)

    def problem(self, row: int, device: torch.device) -> Chunk:
        """Load one problem, as a chunk with one row."""
        return next(self.chunks(1, device, range(row, row + 1)))

    @abc.abstractmethod
    def values(self, x: Tensor, *inputs: Tensor) -> Tensor:
        """Return the function's values for one problem as a vector, without derivatives."""

    def cost(self, method: Method, x: Tensor, *inputs: Tensor) -> Tensor:
        return method.cost_of(self.values(x, *inputs))

    @abc.abstractmethod
    def by_autograd(self, x: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Compute values and derivatives by plain autograd, which runs any differentiable code."""

    @abc.abstractmethod
    def slopes_and_values(self, results: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        """Split one problem's results into derivatives (unknowns, values) and values (values,)."""


class Objective(SolverTask):
    """Computes the value and the gradient of a scalar objective, for ``minimize``."""

    def __init__(self, function: PureFunction) -> None:
        super().__init__(function)
        if self.samples != 1:
            raise ValueError(
                f"objective must return a real scalar, but returns shape {tuple(function.shape)}.\n"
                "Write it for one problem, and sum it up. For residuals, use least_squares."
            )
        if any(data.has_gaps for data in self.inputs):
            raise ValueError(
                "args has a masked array, but an objective has no samples to leave out.\nUse "
                "least_squares, or pass the filled array and its mask."
            )
        self.ways, self.shapes = [self._reverse], [(), (self.size,)]

    def values(self, x: Tensor, *inputs: Tensor) -> Tensor:
        return self.function(x, *inputs).reshape(1)

    def _scalar(self, x: Tensor, *inputs: Tensor) -> Tensor:
        return self.function(x, *inputs).reshape(())

    def _reverse(self, x: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        return torch.func.grad_and_value(self._scalar)(x, *inputs)[::-1]

    def by_autograd(self, x: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        return torch.autograd.functional.vjp(lambda x: self._scalar(x, *inputs), x)

    def slopes_and_values(self, results: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        return results[1][:, None], results[0][None]


class Residuals(SolverTask):
    """Computes the weighted residual and its Jacobian, for least squares.

    The result is one matrix, with a row for the derivative by each unknown and the residual last.

    With ``sigma``, the last input is each sample's sigma, or the matrix that whitens the samples.
    """

    def __init__(self, function: PureFunction) -> None:
        super().__init__(function)
        if not self.samples:
            raise ValueError(f"residual returns no values: its shape is {tuple(function.shape)}.")
        self._sigma_shape: tuple[int, ...] | None = None
        self._gaps = {
            i: self._gap_shape(data) for i, data in enumerate(self.inputs) if data.has_gaps
        }
        self._has_sigma = self.group.parts.sigma is not None
        if self._has_sigma:
            with torch.enable_grad():  # It may need a gradient through the fit.
                self.inputs.append(self._checked(self.group.parts.sigma))
            self.dtypes.append(function.precision)
        forward: ForOne = partial(self.with_jacobian, _in_all_directions)
        self.ways = [forward, self._reverse][:: -1 if self.size > 2 * self.samples else 1]
        self.shapes = [(self.size + 1, self.samples)]

    @property
    def key(self) -> Hashable:
        return super().key and (super().key, self._sigma_shape, *self._gaps.items())

    def _fitting_shape(self, data: Data) -> tuple[int, ...] | None:
        """Return the shape of the samples that the data broadcasts to, or None."""
        shape, size = tuple(self.function.shape), self.samples
        pairs = [shape[:-1], (size // 2,)] if self.function.is_complex else []
        return next(filter(partial(broadcasts, data.shape), (*pairs, shape, (size,))), None)

    def _by_sample(self, values: Tensor, shape: tuple[int, ...]) -> Tensor:
        """Broadcast values to one for each residual, and so twice for a complex sample."""
        flat = values.expand(shape).reshape(-1, 1)
        return flat.expand(-1, self.samples // prod(shape)).reshape(-1)

    def _gap_shape(self, data: Data) -> tuple[int, ...]:
        if (shape := self._fitting_shape(data)) is None:
            raise ValueError(
                f"args has a masked array of shape {tuple(data.shape)}, but the residual has shape "
                f"{tuple(self.function.shape)}, so no samples belong to the mask.\nFill it, and "
                "leave samples out with an infinite sigma."
            )
        return shape

    def _checked(self, sigma: object) -> Data:
        """Check ``sigma``, and return it as data. A covariance becomes its whitening matrix."""
        data = number_as_data(sigma) if is_number(sigma) else sigma
        shape, size = tuple(self.function.shape), self.samples
        if not isinstance(data, Data):
            raise TypeError(
                f"sigma must be a number, an array or Each, not {type(sigma).__name__}."
            )
        if data.has_gaps:
            data = Data(data.live.nan_to_num(torch.inf, torch.inf, -torch.inf), data.axes)
        self._sigma_shape = self._fitting_shape(data)
        if self._sigma_shape is not None:
            if not data.axes and not (data.tensor.double() > 0).all():
                raise ValueError("sigma must be positive. An infinite one leaves its sample out.")
            return data
        if data.shape != (size, size):
            raise ValueError(
                f"sigma has shape {tuple(data.shape)}, but the residual has shape {shape}.\nGive "
                "one for each sample, or their covariance matrix. Use Each if it differs."
            )
        if self._gaps:
            raise ValueError(
                "sigma is a covariance matrix, so no sample can be left out.\nDelete those samples "
                "from the data and the matrix, and pass Each of lists if they differ."
            )
        root, failures = torch.linalg.cholesky_ex(data.live.double())
        if not data.axes and failures.any():
            raise ValueError("sigma is a covariance matrix, but is not positive definite.")
        identity = torch.eye(size, dtype=root.dtype, device=root.device)
        inverse = torch.linalg.solve_triangular(root, identity, upper=False)
        return Data(inverse.masked_fill(failures[..., None, None] != 0, torch.nan), data.axes)

    def _left_out(self, inputs: Sequence[Tensor]) -> Tensor | None:
        masks = [self._by_sample(inputs[i].isnan(), shape) for i, shape in self._gaps.items()]
        if self._sigma_shape is not None:
            masks.append(self._by_sample(inputs[-1] == torch.inf, self._sigma_shape))
        return reduce(or_, masks) if masks else None

    def counted(self, inputs: list[Tensor]) -> Tensor | int:
        """Return how many samples each problem of a batch has, less those that are left out."""
        if self._sigma_shape is None and not self._gaps:
            return self.samples

        def count(*inputs: Tensor) -> Tensor:
            return self.samples - self._left_out(inputs).sum()  # type: ignore[union-attr]

        dims = self.dims[1:]
        return torch.vmap(count, dims)(*inputs) if 0 in dims else count(*inputs)

    def degrees_of_freedom(self, rows: range, chunk_size: int) -> Tensor:
        """Return each problem's number of samples in use, minus its number of free unknowns."""
        counts = [
            (lower == upper).sum(1) + self.counted(inputs)
            for (_, lower, upper), inputs in self.chunks(chunk_size, self.function.home, rows)
        ]
        return torch.cat(counts) - self.size

    def _flat(self, inputs: tuple[Tensor, ...], x: Tensor) -> Tensor:
        return self.function(x, *inputs[: len(self.function.inputs)]).reshape(-1)

    def _weighted(
        self, slopes: Tensor, values: Tensor, inputs: tuple[Tensor, ...]
    ) -> tuple[Tensor]:
        rows = torch.cat([slopes.to(values.dtype), values[None]])
        if self._sigma_shape is not None:
            sigma = self._by_sample(inputs[-1], self._sigma_shape)
            rows = rows / torch.where(sigma > 0, sigma, torch.nan)
        elif self._has_sigma:
            rows = rows @ inputs[-1].mT
        if (is_out := self._left_out(inputs)) is None:
            return (rows,)
        # Without any sample, a cost of 0 would pass for a perfect fit.
        filler = torch.where(is_out.all(), torch.nan, rows.new_zeros(()))
        return (torch.where(is_out, filler, rows),)

    def values(self, x: Tensor, *inputs: Tensor) -> Tensor:
        return self._weighted(x.new_empty(0, self.samples), self._flat(inputs, x), inputs)[0][0]

    def with_jacobian(
        self, jacobian: Callable[..., tuple[Tensor, Tensor]], x: Tensor, *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        """Return the weighted Jacobian and residual. ``jacobian`` builds the former from a JVP."""

        def along(direction: Tensor) -> tuple[Tensor, ...]:
            return torch.func.jvp(partial(self._flat, inputs), (x,), (direction,))

        with internals.forward_mode_turn():
            values, slopes = jacobian(along, x)
        return self._weighted(slopes, values, inputs)

    def _reverse(self, x: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        both = torch.func.jacrev(lambda x: (self._flat(inputs, x),) * 2, has_aux=True)
        jacobian, values = both(x)
        return self._weighted(jacobian.mT, values, inputs)

    def by_autograd(self, x: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        flat = partial(self._flat, inputs)
        return self._weighted(torch.autograd.functional.jacobian(flat, x).mT, flat(x), inputs)

    def slopes_and_values(self, results: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        return results[0][:-1], results[0][-1]


class Curvature(SolverTask):
    """Computes the cost, gradient and Hessian of another task, for Newton's method."""

    def __init__(self, task: SolverTask, method: Method) -> None:
        super().__init__(task.function)
        self.inputs, self.dtypes, self.samples = task.inputs, task.dtypes, task.size
        self._cost = partial(task.cost, method)
        loss = (method.loss, method.f_scale) if isinstance(method, Levenberg) else None
        self._key = task.key and (type(self), task.key, loss)
        self.ways = [self._forward, self._reverse]
        self.shapes = [(), (self.size,), (self.size, self.size)]

    @property
    def key(self) -> Hashable:
        return self._key

    def values(self, x: Tensor, *inputs: Tensor) -> Tensor:
        """Return the gradient, since the Hessian is the derivative to be checked."""
        return torch.autograd.grad(self._cost(x, *inputs), x, create_graph=True)[0]

    def _reverse(self, x: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        def gradient(x: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
            both = torch.func.grad_and_value(self._cost)(x, *inputs)
            return both[0], both[::-1]

        hessian, others = torch.func.jacrev(gradient, has_aux=True)(x)
        return *others, hessian.to(x.dtype)

    def _forward(self, x: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        def along(direction: Tensor) -> tuple[Any, ...]:
            both = torch.func.grad_and_value(lambda x: self._cost(x, *inputs))
            (gradient, cost), (row, _) = torch.func.jvp(both, (x,), (direction,))  # type: ignore[misc]
            return cost, gradient, row

        directions = torch.eye(self.size, dtype=x.dtype, device=x.device)
        with internals.forward_mode_turn():
            cost, gradient, hessian = torch.vmap(along)(directions)
        return cost[0], gradient[0], hessian.to(x.dtype)

    def by_autograd(self, x: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        def cost(x: Tensor) -> Tensor:
            return self._cost(x, *inputs)

        functional = torch.autograd.functional
        return *functional.vjp(cost, x), functional.hessian(cost, x)

    def slopes_and_values(self, results: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        return results[2], results[1]
