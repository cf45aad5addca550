"""Wrap the user's function as a pure function of a flat vector of unknowns and some tensors."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from itertools import compress, product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...core import internals, trees
from ...core.cache import BoundedCache
from ...core.each import splice
from ...core.switches import is_on, logger
from ..data.arrays import Data, precision_of, precisions_that_round, widened
from ..data.unknowns import Unknowns
from .fingerprint import Fingerprint
from .probe import CallProbe, DeviceAndDtypeMode, tied

_MOST_SAMPLES = 64
# The attributes of a ``PureFunction`` that probing sets, beside its externals.
_FINDINGS = "precision dtypes shape eps signature calls is_complex _numbers _writes _widens_casts"
# By fingerprint: those attributes, and the externals' places among the fingerprint's tensors.
_known: BoundedCache[tuple[dict[str, Any], list[int]]] = BoundedCache(32)


def spread(count: int, most: int) -> list[int]:
    """Return up to ``most`` evenly spaced indices, since bad problems tend to be neighbours.

    >>> spread(100, 3)
    [0, 49, 99]
    """
    taken = min(count, most)
    return [step * (count - 1) // max(1, taken - 1) for step in range(taken)]


class PureFunction:
    """Wraps the user's function as ``f(x, *inputs)``, with every tensor it reads as an input.

    It is called once on one problem, to find its precision, its result's shape, and the tensors of
    its closure.

    Attributes:
        inputs: The data of the arguments, the tensors of its closure and globals, and any
            numbers in its arithmetic.
        dtypes: The dtype in which the function gets each input.
        shape: The shape of its result.
        is_complex: Whether its result is pairs of a real and an imaginary part.
        eps: The rounding error of its result.
        sample: The index of a problem that it can be called on.
        has_constants: Whether the latest call used tensors that are not among the inputs.
    """

    precision: torch.dtype
    dtypes: list[torch.dtype]
    signature: Hashable
    _numbers: tuple[str, ...]
    _widens_casts: bool

    def __init__(
        self, unknowns: Unknowns, home: torch.device, precision: torch.dtype | None = None
    ) -> None:
        """Probe the function, unless its findings are cached. Infer ``precision`` if None."""
        self.unknowns, self.home, group = unknowns, home, unknowns.group
        self.name, precision = group.parts.name, precision or group.parts.precision
        if not callable(group.parts.function):
            raise TypeError(
                f"{self.name} must be a function, or Each of functions, not "
                f"{type(group.parts.function).__name__}."
            )
        modules = unknowns.module_params
        self._tree = group.parts.function, group.parts.args, modules.fixed if modules else {}
        self._arrays = [*group.arrays, *self._tree[2].values()]
        self.sample, self.has_constants = 0, False
        self.reads: list[str] = []
        self._rounded_in = tuple([precisions_that_round(data, precision) for data in self._arrays])
        key = None
        if not modules and is_on("shortcuts"):
            forms = self._tree, unknowns.data, precision, torch.get_default_dtype()
            self._fingerprint = Fingerprint(forms)
            key = self._fingerprint.key
        self._key = key and (key, unknowns.layout, self._rounded_in)
        if (remembered := _known.use(self._key)) is None:
            self._study_with_tables(precision)
        else:
            findings, places = remembered
            vars(self).update(findings)
            self._key = None  # It is remembered already.
            self._externals = [self._fingerprint.tensors[place] for place in places]
            unknowns.check_bounds(home, self.precision)
        self.inputs = [*self._arrays, *map(Data, self._externals), *_as_data(self._numbers)]

    def remember(self) -> None:
        """Cache the probe's findings, so that later solves need not call the function.

        Only do so once a kernel has shown that its operations depend on no values.
        """
        if not self._key or not self.signature:
            return
        places = {id(tensor): place for place, tensor in enumerate(self._fingerprint.tensors)}
        if all(id(tensor) in places for tensor in self._externals):
            findings = {name: getattr(self, name) for name in _FINDINGS.split()}
            externals = [places[id(tensor)] for tensor in self._externals]
            _known.put(self._key, (findings, externals))
            logger.debug("solver: %s is not probed again until what it reads changes", self.name)

    def _study_with_tables(self, wanted: torch.dtype | None) -> None:
        """Probe the function with pandas and xarray inputs as tensors, or if that fails, as is."""
        tables = {id(data): data.table for data in self._arrays if data.table is not None}
        try:
            return self._study(wanted)
        except (AttributeError, TypeError, IndexError):
            if not tables:
                raise
        kept = [id(data) not in tables for data in self._arrays]
        self._tree, self._key = trees.substitute(self._tree, tables), None
        self._arrays = list(compress(self._arrays, kept))
        self._rounded_in = tuple(compress(self._rounded_in, kept))
        return self._study(wanted)

    def _study(self, wanted: torch.dtype | None) -> None:
        """Probe the function to settle the precision, and probe again if the precision changed."""
        unknowns, home = self.unknowns, self.home
        seen = [data.tensor.dtype for data in (*unknowns.data, *self._arrays) if not data.is_weak]
        self.precision = wanted or precision_of(seen) or torch.float32
        unknowns.check_bounds(home, self.precision)
        result = self._examine()
        # Python's numbers alone are doubles.
        seen += [tensor.dtype for tensor in self._externals]
        is_widened = precision_of(seen) and torch.float64 in self.dtypes
        seen += [result.dtype] if result.dtype is torch.float64 and not is_widened else []
        if (precision := wanted or precision_of(seen) or torch.float64) != self.precision:
            self.precision = precision
            unknowns.check_bounds(home, precision)
            result = self._examine()
        self.shape = result.shape
        self.eps = max(torch.finfo(dtype).eps for dtype in (self.precision, result.dtype))
        self.dtypes += [widened(tensor.dtype, self.precision) for tensor in self._externals]
        self.dtypes += [self.precision] * bool(self._numbers)

    def _examine(self) -> Tensor:
        """Probe the function on the first problem for which ``torch.linalg`` does not raise."""
        *rows, last = spread(self.unknowns.group.count, _MOST_SAMPLES)
        for self.sample in rows:
            with suppress(torch.linalg.LinAlgError):
                return self._examine_with_integers()
        self.sample = last
        return self._examine_with_integers()

    def _examine_with_integers(self) -> Tensor:
        """Probe the function with integers as floats, or as integers if it needs them as indices.

        Data that the precision would round becomes float64, and so does the arithmetic on it. A
        function written for float32 may need its casts widened too, in order to run in float64.
        """
        may_widen = {False, self.precision is torch.float64}
        *choices, last = product(sorted(may_widen), dict.fromkeys(self._choices_of_types()))
        for self._widens_casts, dtypes in choices:
            with suppress(RuntimeError, IndexError, TypeError):
                return self._probe(dtypes)
        self._widens_casts, dtypes = last
        return self._probe(dtypes)

    def _choices_of_types(self) -> Iterator[tuple[torch.dtype, ...]]:
        dtypes = [widened(data.tensor.dtype, self.precision) for data in self._arrays]
        floats = [self._float_type(place, dtype) for place, dtype in enumerate(dtypes)]
        pairs = list(zip(dtypes, floats, strict=True))
        yield tuple(floats)
        yield tuple(new if new is self.precision else old for old, new in pairs)
        for most_bytes in (2, 0):
            yield tuple(new if old.itemsize <= most_bytes else old for old, new in pairs)

    def _float_type(self, place: int, dtype: torch.dtype) -> torch.dtype:
        """Return the narrowest float dtype that keeps an argument's digits, or else ``dtype``."""
        rounded_in = self._rounded_in[place]
        if dtype is torch.bool or dtype.is_complex or torch.float64 in rounded_in:
            return dtype
        return torch.float64 if self.precision in rounded_in else self.precision

    def _probe(self, dtypes: Sequence[torch.dtype]) -> Tensor:
        row = slice(self.sample, self.sample + 1)
        tensors = [self.unknowns.start(row, self.home, self.precision)[0]]
        for data, dtype in zip(self._arrays, dtypes, strict=True):
            tensor = data.rows(row)[0] if data.axes else data.tensor
            tensors.append(tensor.to(self.home, dtype, copy=True))
        fixed = tensors[len(tensors) - len(self._tree[2]) :]
        versions = list(map(internals.version, fixed))
        probe = CallProbe(self.home, self.precision, tensors, widens_casts=self._widens_casts)
        try:
            result = self._run(probe, tensors[0], tensors[1:])
        except Exception as error:
            self.reads = probe.reads
            self.blame_numpy(error)
            raise
        if probe.changed_externals() or versions != list(map(internals.version, fixed)):
            raise ValueError(
                f"{self.name} writes to a tensor of its closure, or to a buffer.\nIt must be "
                "pure. Put a module with batch norm in eval mode."
            )
        self.dtypes, self._externals = list(dtypes), probe.externals
        self._numbers, self.calls = tuple(probe.numbers), probe.calls
        self.reads, self._writes = probe.reads, probe.writes
        probe.signature.append(probe.describe(result))
        self.signature = tuple(probe.signature) if probe.is_complete else None
        return result

    def blame_numpy(self, error: Exception) -> None:
        """Raise a clearer error in place of ``error`` if the function has called NumPy."""
        where = next((read for read in self.reads if read.startswith("NumPy")), None)
        if where is not None:
            raise TypeError(
                f"{self.name} calls {where}, which cannot be differentiated.\nWrite it in torch, "
                "as torch.exp for np.exp. Pass arrays in args, where they become tensors."
            ) from error

    def _run(
        self, mode: AbstractContextManager[Any], x: Tensor, arrays: Sequence[Tensor]
    ) -> Tensor:
        by_id = dict(zip(map(id, self._arrays), arrays, strict=True))
        function, args, fixed = trees.substitute(self._tree, by_id, always_copy=True)
        args, kwargs = splice(args, {})
        with mode:
            unknowns, modules = self.unknowns.layout.like_x0(x), self.unknowns.module_params
            if modules is None:
                result = function(unknowns, *args, **kwargs)
            else:
                result = modules.call(lambda m: function(m, *args, **kwargs), unknowns | fixed)
            return self._joined(result)

    def _joined(self, result: Any) -> Tensor:
        parts = trees.leaves(result)
        if not parts or not all(isinstance(part, Tensor) for part in parts):
            odd = next((part for part in parts if not isinstance(part, Tensor)), result)
            raise TypeError(
                f"{self.name} must return tensors, but returns {type(odd).__module__}."
                f"{type(odd).__name__}.\nCompute it in torch, without NumPy, float() or .item()."
            )
        self.is_complex = all(part.is_complex() for part in parts)
        parts = [torch.view_as_real(p.resolve_conj()) if p.is_complex() else p for p in parts]
        joined = parts[0] if len(parts) == 1 else torch.cat([part.flatten() for part in parts])
        if not joined.is_floating_point():
            raise TypeError(f"{self.name} must return floats, but returns {joined.dtype}.")
        return joined

    def unguarded(self, x: Tensor, *inputs: Tensor) -> Tensor:
        """Call the function on inputs of any length, without ``DeviceAndDtypeMode``."""
        if self._writes:
            x, inputs = x.clone(), tuple(map(Tensor.clone, inputs))
        return self._run(nullcontext(), x, inputs[: len(self._arrays)])

    def __call__(self, x: Tensor, *inputs: Tensor) -> Tensor:
        if self._writes:
            x, inputs = x.clone(), tuple(tied(tensor, x) for tensor in inputs)
        values = inputs[-1].unbind() if self._numbers else ()
        numbers = dict(zip(self._numbers, values, strict=True))
        inputs = inputs[: len(inputs) - bool(numbers)]
        arrays, externals = inputs[: len(self._arrays)], inputs[len(self._arrays) :]
        stand_ins = dict(zip(map(id, self._externals), externals, strict=True))
        anchor = x if self._writes else None
        mode = DeviceAndDtypeMode(
            x.device, self.precision, stand_ins, numbers, anchor, widens_casts=self._widens_casts
        )
        result = self._run(mode, x, arrays)
        if result.shape != self.shape:
            raise ValueError(
                f"{self.name} returns shape {tuple(result.shape)} for one problem or point, and "
                f"{tuple(self.shape)} for another.\nKeep all samples, and leave some out with an "
                "infinite sigma or torch.where."
            )
        self.has_constants = len(mode.used) < len(stand_ins)
        return result.to(self.precision)


def _as_data(numbers: Sequence[str]) -> list[Data]:
    return [Data(torch.from_numpy(np.array(numbers, float)), is_weak=True)] if numbers else []
