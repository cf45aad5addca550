"""The model of ``curve_fit`` as a function of tensors, whether it is written in torch or not."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...core import arrays, trees
from ...core.each import Each
from ...core.placement import CPU
from ..data.arrays import data_of, widened
from ..data.unknowns import UnknownsLayout
from ..function.probe import CallProbe, DeviceAndDtypeMode
from .data import of_one
from .differences import BlackBox, Derivative

_LEAVES = (Each, list)  # A list in xdata is an array.
_AS_TENSOR = object()
# What these read from a parameter is constant in pieces, so no derivative is lost.
_STEPWISE = "__bool__", "__int__", "__index__"
_OPERATORS = "add sub mul truediv pow matmul radd rsub rmul rtruediv rpow rmatmul lt le gt ge"


def by_position(f: Any, names: Sequence[str], positional: int) -> Callable[..., Any]:
    """Wrap ``f`` to take all parameters by position. Those after ``positional`` go by keyword."""
    if positional == len(names):
        return f
    return lambda x, *p: f(
        x, *p[:positional], **dict(zip(names[positional:], p[positional:], strict=True))
    )


def in_torch(f: Any, p: dict[str, Tensor], x: Any) -> Any:
    return f(x, *p.values())


def as_tensors(
    values: Any, device: torch.device, dtype: torch.dtype, *, keeps_integers: bool = False
) -> Any:
    """Convert the arrays in one problem's arguments to tensors of at least this precision."""

    def converted(leaf: Any) -> Any:
        if (data := data_of(leaf, "xdata")) is None:
            return leaf
        kind = data.tensor.dtype
        is_kept = kind is torch.bool or keeps_integers
        wanted = widened(kind, dtype) if is_kept else torch.promote_types(kind, dtype)
        return data.tensor.to(device, wanted, copy=True)

    return trees.map_leaves(converted, values, _LEAVES)


class _GradientProbe(CallProbe):
    """Notes whether a call uses NumPy, or takes a value out of torch that needs a gradient."""

    leaves_torch = False

    def run(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        name, reads = getattr(func, "__name__", ""), len(self.reads)
        result = super().run(func, args, kwargs)
        if len(self.reads) > reads and name not in _STEPWISE and torch.is_grad_enabled():
            is_lost = any(tensor.requires_grad for tensor in trees.tensors_in(args))
            self.leaves_torch |= is_lost or name == "__array__"
        return result


def foreign_model(
    model: Callable[..., Any], x: Any, start: dict[str, Any], step: Any
) -> "ForeignModel | None":
    """Wrap a model that torch cannot differentiate in a ``ForeignModel``, or else return None.

    The model is tried on the first curve.
    """
    leaves = trees.leaves((x, start), _LEAVES)
    if any(isinstance(leaf, Each) and not len(leaf) for leaf in leaves):
        return None
    first_x, first_p = trees.map_leaves(of_one, (x, start), _LEAVES)
    try:
        p = {
            name: torch.as_tensor(value, dtype=torch.float64, device=CPU)
            for name, value in as_tensors(first_p, CPU, torch.float64).items()
        }
    except (TypeError, ValueError, RuntimeError):  # The solver says what is wrong with the start.
        return None
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        for keeps_integers in (False, True):  # They may be indices.
            tensors = as_tensors(first_x, CPU, torch.float64, keeps_integers=keeps_integers)
            if (failure := _failure_in_torch(model, p, tensors)) is None:
                return None
        errors = []
        for convert in (_as_arrays, _as_in_scipy, _as_mixing_tensors):
            try:
                foreign = ForeignModel(model, convert, x, first_x, p, step)
            except Exception as error:
                errors.append(error)
                continue
            if not foreign.is_pure:
                raise ValueError(
                    "f gives other values each time that it is called.\nIt must be pure: draw "
                    "random numbers once, outside it."
                )
            return foreign
    # A model in NumPy that fails with arrays too has a mistake, which torch's error would hide.
    if "numpy" in str(failure).lower() and "Tensor" not in str(errors[1]):
        raise errors[1]
    return None


def _failure_in_torch(model: Callable[..., Any], p: dict[str, Tensor], x: Any) -> Exception | None:
    """Run the model on tensors, and return why torch cannot differentiate it, or None."""
    with torch.inference_mode(False), torch.enable_grad():
        p = {name: value.detach().clone().requires_grad_().clone() for name, value in p.items()}
        probe = _GradientProbe(CPU, torch.float64, trees.tensors_in((p, x)))
        try:
            with probe:
                result = model(x, *p.values())
        except Exception as error:
            return None if isinstance(error, torch.linalg.LinAlgError) else error
    is_torchs = isinstance(result, Tensor) and not probe.leaves_torch
    return None if is_torchs else TypeError("it takes values out of torch")


class ForeignModel:
    """Wraps a model that is not in torch, such as one in NumPy, with finite-difference gradients.

    Args:
        convert: Converts the predictors to the form that the model needs.
        x: The predictors. Any that all curves share are passed from here, and not as tensors.
        first_x, p: The first curve's predictors and start, on which the model is tried.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        convert: Callable[[Any], Any],
        x: Any,
        first_x: Any,
        p: dict[str, Tensor],
        step: Any,
    ) -> None:
        self._model, self._convert = model, convert
        self.layout = UnknownsLayout(tuple(p), tuple(tuple(value.shape) for value in p.values()))
        marked = trees.map_leaves(_marked, x, _LEAVES)
        self._are_own = [leaf is _AS_TENSOR for leaf in trees.leaves(marked, _LEAVES)]
        self._x = marked if any(self._are_own) else convert(x)
        ends = np.cumsum([value.numel() for value in p.values()]).tolist()
        self._places = [
            slice(end - len(value), end) if value.dim() else end - 1
            for value, end in zip(p.values(), ends, strict=True)
        ]
        leaves = self._own_leaves(as_tensors(first_x, CPU, torch.float64))
        point = _flat(p).detach().numpy(), *[leaf.detach().numpy() for leaf in leaves]
        values = self._call(*point)
        if values.dtype.kind not in "biufc":
            raise TypeError(f"f must return numbers, but returns {values.dtype}.")
        self.is_pure = np.array_equal(values, self._call(*point), equal_nan=True)
        self.dtype = torch.float32 if values.dtype in ("f4", "c8") else torch.float64
        self.box = BlackBox(self._call, torch.finfo(self.dtype).eps, step)

    @property
    def note(self) -> str:
        how = "for many curves at once" if self.box.broadcasts else "for one curve at a time"
        return (
            f"f is not written in torch alone, so it ran on the CPU, {how}, with differences for "
            f"derivatives. That takes {2 * self.layout.size + 1} evaluations a step. In torch it "
            "would be faster, and from thousands of curves on many times so."
        )

    def _own_leaves(self, x: Any) -> list[Tensor]:
        if not any(self._are_own):
            return []
        pairs = zip(trees.leaves(x), self._are_own, strict=True)
        return [torch.as_tensor(leaf) for leaf, is_own in pairs if is_own]

    def _call(self, p: np.ndarray, *leaves: np.ndarray) -> np.ndarray:
        """Call the model on arrays. The first axis of ``p`` runs over the parameters."""
        x = self._x
        if leaves:
            rest = iter(leaves)
            filled = trees.map_leaves(lambda v: next(rest) if v is _AS_TENSOR else v, x, _LEAVES)
            x = self._convert(filled)
        parameters = [p[place] for place in self._places]
        if self._convert is not _as_mixing_tensors:
            return np.array(self._model(x, *parameters))  # A copy: it may use its buffer again.
        with DeviceAndDtypeMode(CPU, torch.float64, {}, {}):
            result = self._model(x, *map(_mixing, parameters))
        return np.array(result.resolve_conj().numpy() if isinstance(result, Tensor) else result)

    def __call__(self, p: dict[str, Tensor], x: Any, limits: Any = None) -> Tensor:
        """Evaluate the model. Finite differences stay within ``limits``, the bounds by name."""
        sides = None
        if limits:
            named = [{n: _side(limits, n, side, v) for n, v in p.items()} for side in (0, 1)]
            sides = torch.stack(list(map(_flat, named)), -1)
        return Derivative.apply(self.box, 0, None, _flat(p), sides, *self._own_leaves(x))


def _marked(leaf: Any) -> Any:
    """Replace by a placeholder each array that differs between curves or needs a gradient."""
    needs_tensor = isinstance(leaf, Each) or (isinstance(leaf, Tensor) and leaf.requires_grad)
    return trees.map_leaves(lambda _: _AS_TENSOR, of_one(leaf), _LEAVES) if needs_tensor else leaf


def _flat(p: dict[str, Tensor]) -> Tensor:
    return torch.cat([value.reshape(-1) for value in p.values()])


def _side(limits: Any, name: str, side: int, like: Tensor) -> Tensor:
    limit: Any = limits[name][side] if name in limits else None
    if isinstance(limit, Tensor):
        return limit.detach().expand(like.shape)
    filled = [(-np.inf, np.inf)[side] if entry is None else entry for entry in np.ravel(limit)]
    return torch.tensor(filled, dtype=like.dtype, device=like.device).squeeze(0).expand(like.shape)


def _as_array(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        leaf = leaf.detach().cpu().numpy()
    if isinstance(leaf, list) or arrays.is_array(leaf):
        with suppress(TypeError, ValueError):  # The model may know what to do with it.
            array = np.ma.getdata(arrays.array_of(leaf, "xdata"))
            return array.astype(np.result_type(array, float))
    return leaf


def _as_arrays(x: Any) -> Any:
    """Convert arrays and tables to arrays of floats, which are quicker and broadcast."""
    return trees.map_leaves(_as_array, x, _LEAVES)


def _as_in_scipy(x: Any) -> Any:
    """Convert xdata as SciPy does: a sequence becomes one float array, and a table stays."""
    if isinstance(x, tuple | list | np.ndarray | Tensor):
        return np.array(_as_arrays(x))
    return trees.map_leaves(lambda v: _as_array(v) if isinstance(v, Tensor) else v, x, _LEAVES)


class _MixingTensor(Tensor):
    """A tensor that takes arrays as operands, for a model that mixes torch and NumPy."""

    def __array_wrap__(self, array: np.ndarray, *_: Any) -> Tensor:
        return _mixing(array)


def _mixing(value: Any) -> Any:
    is_numeric = isinstance(value, np.ndarray | np.floating)
    return arrays.tensor_of(np.asarray(value)).as_subclass(_MixingTensor) if is_numeric else value


def _with_arrays(method: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, other: method(self, _mixing(other))


for _name in _OPERATORS.split():
    setattr(_MixingTensor, f"__{_name}__", _with_arrays(getattr(Tensor, f"__{_name}__")))


def _as_mixing_tensors(x: Any) -> Any:
    return trees.map_leaves(lambda leaf: _mixing(_as_array(leaf)), x, _LEAVES)
