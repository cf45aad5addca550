"""Function modes that run the user's function on one device and dtype, and record what it does."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from types import EllipsisType, NoneType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...core import internals
from ...core.dispatch.modes import FunctionTracer
from ...core.dispatch.ops import SCALAR_READS, is_in_place, tensors_among, untraced_read
from ...core.fallback import users_line
from ..data.arrays import is_number, widened
from .sinc import sinc

_VALUES = (NoneType, EllipsisType, bool, int, str, torch.dtype, torch.device, torch.memory_format)
_CASTS = ("to", "type", "view", "double")
_WIDER_CASTS = {"float": Tensor.double, "cfloat": Tensor.cdouble}  # type: ignore[attr-defined]
# These give the same result for a number as for a tensor that holds it.
_ARITHMETIC = (
    "add sub mul div truediv radd rsub rmul rdiv rtruediv iadd isub imul idiv itruediv "
    "lt le gt ge clamp clip clamp_min clamp_max where pow rpow"
)
_TAKE_TENSORS = frozenset(_ARITHMETIC.split())


class DeviceAndDtypeMode(FunctionTracer):
    """A function mode that puts the tensors a function creates or captures on one device and dtype.

    Args:
        stand_ins: By id, what to use for each tensor of the function's closure or globals.
        numbers: By ``repr``, the tensors that stand for Python's numbers in arithmetic.
        anchor: For a function that writes in place: any tensor that differs between problems. New
            tensors are tied to it, since ``vmap`` cannot write a problem's values to a shared one.
        widens_casts: Whether float64 stands in wherever the function itself asks for float32.
    """

    def __init__(
        self,
        device: torch.device,
        precision: torch.dtype,
        stand_ins: Mapping[int, Tensor],
        numbers: Mapping[str, Tensor],
        anchor: Tensor | None = None,
        *,
        widens_casts: bool = False,
    ) -> None:
        super().__init__(self._on_function)
        self.device, self.precision, self._widens_casts = device, precision, widens_casts
        self._stand_ins, self._lifted, self._anchor = stand_ins, numbers, anchor
        self.used: set[int] = set()

    def adopt(self, tensor: Tensor) -> Tensor:
        if id(tensor) in self._stand_ins:
            self.used.add(id(tensor))
            return self._stand_ins[id(tensor)]
        is_at_home = tensor.device == self.device or internals.in_custom_function()
        return tensor if is_at_home else tensor.to(self.device)

    def _on_function(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if internals.is_validity_check(func):
            return True  # A distribution would raise for all problems, where one should get NaN.
        operands: list[Tensor] = []

        def adopt(tensor: Tensor) -> Tensor:
            operands.append(self.adopt(tensor))
            return operands[-1]

        args, kwargs = _map_tensors(adopt, args), _map_tensors(adopt, kwargs) if kwargs else {}
        name = getattr(func, "__name__", "")
        if self._widens_casts and name != "view":
            func, args = _WIDER_CASTS.get(name, func), tuple(map(_wider, args))
            kwargs = {key: _wider(value) for key, value in kwargs.items()}
        if name.strip("_") in _TAKE_TENSORS and self._is_precise(operands):
            args, kwargs = self._with_numbers_lifted(name, args, kwargs)
        is_power_of_tensors = name.strip("_") == "pow" and len(operands) == len(args) == 2
        if is_power_of_tensors and operands[0].is_complex():
            # With a real exponent, torch's forward mode drops the derivative's imaginary part.
            args = args[0], self.run(Tensor.to, (args[1], operands[0].dtype), {})
        if name in ("sinc", "special_sinc") and args and not kwargs and args[0].is_floating_point():
            func = sinc
        result = self.run(func, args, kwargs)
        if not isinstance(result, Tensor):
            return result
        if not operands:
            dtype = kwargs.get("dtype") or widened(result.dtype, self.precision)
            if (result.dtype, result.device) != (dtype, self.device):
                result = self.run(func, args, kwargs | {"dtype": dtype, "device": self.device})
            if any(isinstance(value, np.ndarray) for value in args):
                result = self.run(Tensor.clone, (result,), {})  # It may share the array's memory.
        elif self._is_narrow(result, name, operands) and "dtype" not in kwargs:
            result = self.run(func, _map_tensors(self._as_float, args), kwargs)
            result = self.run(Tensor.to, (result, self.precision), {})
        is_new = not operands or name.startswith("new_") or name.endswith("_like")
        is_new |= name == "clone"
        return tied(result, self._anchor) if is_new and self._anchor is not None else result

    def _is_precise(self, tensors: list[Tensor]) -> bool:
        dtypes = {tensor.dtype.to_real() for tensor in tensors} - {torch.bool}
        return dtypes == {self.precision} and not internals.in_custom_function()

    def _with_numbers_lifted(self, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """Replace Python's numbers by tensors, so that they can change without a new trace.

        Simple exponents stay numbers, since such powers become products.
        """

        def lifted(value: Any) -> Any:
            is_kept = not is_number(value) or ("pow" in name and value % 0.5 == 0)
            return value if is_kept else self.lift(value)

        limits = {key: lifted(kwargs[key]) for key in ("min", "max") if key in kwargs}
        # An addition's third argument is a factor, which has to be a number.
        count = 3 if name.startswith(("cl", "where")) else 2
        return (*map(lifted, args[:count]), *args[count:]), kwargs | limits

    def lift(self, number: Any) -> Any:
        return self._lifted.get(repr(float(number)), number)

    def _is_narrow(self, result: Tensor, name: str, inputs: list[Tensor]) -> bool:
        """Tell whether arithmetic on integers gave a float result that may have lost digits."""
        return (
            result.is_floating_point()
            and (result.dtype != self.precision or any(t.element_size() >= 4 for t in inputs))
            and name not in _CASTS
            and not any(t.is_floating_point() or t.is_complex() for t in inputs)
        )

    def _as_float(self, tensor: Tensor) -> Tensor:
        """Convert integers to floats: long ones, such as times, to float64 to keep their digits."""
        dtype = torch.float64 if tensor.element_size() >= 4 else self.precision
        return tensor if tensor.dtype is torch.bool else self.run(Tensor.to, (tensor, dtype), {})

    def run(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)


def _wider(value: Any) -> Any:
    return widened(value, torch.float64) if isinstance(value, torch.dtype) else value


def tied(tensor: Tensor, anchor: Tensor) -> Tensor:
    """Return a copy that ``vmap`` batches like ``anchor``, so that each problem can write to it."""
    is_float = tensor.is_floating_point() or tensor.is_complex()
    return tensor + anchor.new_zeros((), dtype=tensor.dtype) if is_float else tensor.clone()


def _map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if type(value) in (tuple, list):
        return type(value)([_map_tensors(function, item) for item in value])
    if type(value) is dict:
        return {name: _map_tensors(function, item) for name, item in value.items()}
    return value


class _Lifted(float):
    """A Python float in the function's arithmetic, which later calls receive as a tensor input."""

    place: int


class CallProbe(DeviceAndDtypeMode):
    """Records the torch operations, captured tensors and host reads of one call of a function.

    Attributes:
        signature: Its operations with all their numbers. Equal signatures mean equal functions of
            the inputs and externals, so a trace is never reused after a closure has changed.
        is_complete: Whether the signature fully describes the call.
        externals: The tensors that the function took from its closure or globals.
        numbers: By ``repr``, the places of the numbers that can be inputs.
        calls: How many of torch's functions it called.
        reads: How and where it took values out of torch.
        writes: Whether it changed any tensor in place.
    """

    def __init__(
        self,
        device: torch.device,
        precision: torch.dtype,
        inputs: Sequence[Tensor],
        *,
        widens_casts: bool = False,
    ) -> None:
        super().__init__(device, precision, {}, {}, widens_casts=widens_casts)
        self.numbers: dict[str, int] = {}
        self.calls = 0
        self.signature: list[Hashable] = []
        self.is_complete = True
        self.externals: list[Tensor] = []
        self.reads: list[str] = []
        self.writes = False
        self._copies: dict[int, Tensor] = {}
        self._versions: list[int] = []
        self._places: dict[int, int] = {}
        self._seen: list[Tensor] = []  # Holding them keeps their ids apart.
        for tensor in inputs:
            self._note(tensor)

    def _note(self, tensor: Tensor) -> Tensor:
        self._places[id(tensor)] = len(self._seen)
        self._seen.append(tensor)
        self.signature.append((tensor.shape, tensor.dtype))
        return tensor

    def adopt(self, tensor: Tensor) -> Tensor:
        is_known = id(tensor) in self._places
        if is_known or internals.is_transformed(tensor) or internals.in_custom_function():
            return tensor
        if id(tensor) not in self._copies:
            dtype = widened(tensor.dtype, self.precision)
            self._copies[id(tensor)] = self._note(tensor.detach().to(self.device, dtype, copy=True))
            self._versions.append(internals.version(self._copies[id(tensor)]))
            self.externals.append(tensor)
        return self._copies[id(tensor)]

    def lift(self, number: Any) -> Any:
        lifted = _Lifted(number)
        lifted.place = self.numbers.setdefault(repr(float(number)), len(self.numbers))
        return lifted

    def changed_externals(self) -> bool:
        return list(map(internals.version, self._copies.values())) != self._versions

    def run(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        name = getattr(func, "__name__", "")
        self.calls += 1
        if name in SCALAR_READS:
            self.reads.append(SCALAR_READS[name] + users_line())
        elif read := untraced_read(name, args):
            self.reads.append(read[0] + users_line())
        self.writes |= "out" in kwargs or bool(kwargs.get("inplace")) or is_in_place(name)
        # A custom Function's derivative is its own affair.
        self.is_complete &= not internals.in_custom_function()
        keywords = self.describe(list(kwargs.items())) if kwargs else None
        self.signature.append((func, self.describe(args), keywords))
        for tensor in tensors_among([result := func(*args, **kwargs)]):
            self._note(tensor)
        return result

    def describe(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            self.is_complete &= id(value) in self._places
            return Tensor, self._places.get(id(value))
        if isinstance(value, list | tuple):
            return type(value), *map(self.describe, value)
        if isinstance(value, slice):
            return slice, self.describe((value.start, value.stop, value.step))
        if isinstance(value, _Lifted):
            return float, value.place
        if isinstance(value, float | complex | np.generic):
            return repr(value)
        if isinstance(value, np.ndarray):
            return value.shape, value.dtype, value.tobytes()
        self.is_complete &= isinstance(value, _VALUES)
        return type(value), value if isinstance(value, _VALUES) else None
