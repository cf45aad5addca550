"""Lower a traced call's ATen operations to scalar expressions, kept for each tensor storage."""

from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from ...codegen.complexes import Complex
from ...codegen.partials import Partials
from ...codegen.text import TYPES
from ...core import internals
from ...core.dispatch.memory import Address, address_of
from ...core.dispatch.ops import FILLS, Op, tensors_among
from ...core.dispatch.tracer import traced_by
from ...core.reasons import Cause, FallbackReason
from .elements import ArgumentBuffer, Buffer, Elements, Literal, Mixture, Read, Scope, simplest
from .indexing import INDEXING
from .matrices import FACTORISATIONS, MATRICES
from .rules import RULES, OpCall

MOST_OPERATIONS, MOST_ELEMENTS = 60_000, 2**18
_MOST_HELD = 2**26
_RULES = RULES | INDEXING | MATRICES
# Torch's own decompositions of these need only operations that have a rule.
_COMPOSITES = (
    "addmm addmv baddbmm logsumexp _softmax _log_softmax _softmax_backward_data nansum trace "
    "_log_softmax_backward_data mse_loss mse_loss_backward huber_loss huber_loss_backward "
    "smooth_l1_loss smooth_l1_loss_backward gelu_backward silu_backward elu elu_backward logit "
    "logit_backward hardtanh_backward log_sigmoid_forward log_sigmoid_backward heaviside "
    "linalg_cross special_xlog1py"
)
_DECOMPOSED = frozenset(_COMPOSITES.split())


class NoKernel(Exception):
    """Raised when no kernel can be generated, with the reason."""

    def __init__(self, reason: FallbackReason) -> None:
        super().__init__(reason)
        self.reason = reason


class Lowering:
    """Traces a call, and turns its tensor operations into scalar expressions for a kernel.

    Attributes:
        drops_zeros: Whether the code being traced may treat 0 times infinity as 0, and not NaN.
    """

    def __init__(self, scope: Scope, *, factorises: bool = False) -> None:
        self.scope, self.drops_zeros = scope, False
        self._rules = _RULES | FACTORISATIONS if factorises else _RULES
        self._buffers: dict[Address, Buffer] = {}
        self._seen: list[Tensor] = []  # Holding them keeps their addresses apart.
        self._held = self._operations = 0

    def trace(self, function: Callable[[], Any]) -> Any:
        with traced_by(self._on_op):
            return function()

    def bind(self, tensor: Tensor, memory: int) -> None:
        """Make a contiguous tensor stand for an argument of the kernel."""
        self._keep(tensor, ArgumentBuffer(self.scope, tensor.dtype, memory))

    def jacobian(self, along: Callable[[Tensor], Any], x: Tensor) -> tuple[Tensor, Tensor]:
        """Return a function's values and Jacobian, from a single symbolic directional derivative.

        ``along(direction)`` gives the values, and their derivative in that direction.
        """
        graph, direction = self.scope.graph, torch.ones_like(x)
        parts = [graph.input((len(self._seen), number), x.dtype) for number in range(len(x))]
        self._keep(direction, Buffer(self.scope, x.dtype, parts.__getitem__))
        values, derivative = along(direction)
        elements, partials = self.elements(derivative), Partials(parts)

        def slope(places: Any) -> Any:
            number, sample = simplest(places // len(values)), places % len(values)
            with suppress(NotImplementedError):
                if isinstance(number, int):
                    return partials(elements(sample)).get(number, graph.zero(values.dtype))
            raise NoKernel(Cause.NO_SCALAR_FORM("its Jacobian", ""))

        slopes = torch.ones(len(x), len(values), dtype=values.dtype)
        self._keep(slopes, Buffer(self.scope, values.dtype, slope))
        return values, slopes

    def _keep(self, tensor: Tensor, buffer: Buffer) -> None:
        self._held += tensor.numel()
        if tensor.numel() > MOST_ELEMENTS or self._held > _MOST_HELD:
            raise NoKernel(Cause.LARGE_TENSORS(f"{MOST_ELEMENTS:,}"))
        if tensor.dtype.to_real() not in TYPES:
            refuse = partial(_refuse, Cause.NO_SCALAR_FORM(tensor.dtype))
            buffer = Buffer(self.scope, tensor.dtype, refuse)
        self._buffers[address_of(tensor)] = buffer
        self._seen.append(tensor)

    def _buffer_of(self, tensor: Tensor) -> Buffer:
        if not tensor.numel():
            return self._zeros(tensor)
        if address_of(tensor) not in self._buffers:
            self._keep_values(tensor)
        return self._buffers[address_of(tensor)]

    def _zeros(self, tensor: Tensor, *, drops_zeros: bool = True) -> Buffer:
        zeros = np.broadcast_to(0, 2 * MOST_ELEMENTS)
        return Literal(self.scope, tensor.dtype, zeros, drops_zeros=drops_zeros)

    def _keep_values(self, tensor: Tensor, *, drops_zeros: bool = False) -> None:
        whole = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())
        numbers = np.array(whole.tolist())
        self._keep(tensor, Literal(self.scope, tensor.dtype, numbers, drops_zeros=drops_zeros))

    def elements(self, tensor: Tensor) -> Elements:
        """Return the symbolic elements that a traced tensor holds at this point of the trace."""
        read: Read = (buffer := self._buffer_of(tensor))
        if buffer.dtype != tensor.dtype:
            read = _reinterpreted(buffer, tensor.dtype)
        if tensor.is_conj():
            read = partial(_then, Complex.conj, read)
        if tensor.is_neg():
            read = partial(_then, lambda value: -value, read)
        return Elements(read, _offsets_of(tensor))

    def is_literal(self, tensor: Tensor) -> bool:
        return self._buffer_of(tensor).is_literal

    def _on_op(self, op: Op) -> Any:
        self._operations += 1
        if self._operations > MOST_OPERATIONS:
            raise NoKernel(Cause.LONG_KERNEL())
        if op.name == "_efficientzerotensor":
            return self._zero_tangent(op)
        if op.info.is_view or op.name.endswith(("_same_storage_numel", "is_same_size")):
            return op.run()
        name, reason = op.name.removesuffix("_"), Cause.NO_SCALAR_FORM(op.label)
        is_literal = name in FILLS or all(map(self.is_literal, op.tensors))
        is_foreign = op.info.is_opaque or op.operator.namespace != "aten"
        if is_foreign or op.draws or (op.depends_on_values and not is_literal):
            raise NoKernel(reason)
        if name in _DECOMPOSED and not is_literal and not op.written:
            return self.trace(lambda: internals.decomposition(op.operator)(*op.args, **op.kwargs))
        before = {id(tensor): self.elements(tensor) for tensor in op.tensors if not is_literal}
        literals = {id(t): t.clone() for t in op.tensors if not is_literal and self.is_literal(t)}
        result = op.run()
        changed = [tensor for _, tensor in op.written]
        for index, tensor in enumerate(dict.fromkeys([*tensors_among([result]), *changed])):
            if not tensor.numel():
                continue
            if "empty" in name:
                self._keep(tensor, self._zeros(tensor.zero_(), drops_zeros=False))
            elif is_literal:
                self._keep_values(tensor, drops_zeros=name == "eye")
            else:
                form = tuple(tensor.shape), tensor.dtype, index
                call = OpCall(self.scope, op, name, *form, before, literals, self.drops_zeros)
                read = _lazily(self._rules.get(name), call, reason)
                (self._write if changed else self._define)(tensor, read)
        return result

    def _zero_tangent(self, op: Op) -> Tensor:
        """Use real zeros for torch's ``ZeroTensor``, whose arithmetic imports torch's compiler."""
        zeros = torch.zeros(*op.args, **op.kwargs)
        if zeros.numel():
            self._keep(zeros, self._zeros(zeros))
        return zeros

    def _define(self, tensor: Tensor, read: Read) -> None:
        if tensor.is_contiguous() and not tensor.storage_offset():
            self._keep(tensor, Buffer(self.scope, tensor.dtype, read))
        else:
            self._keep(tensor, self._zeros(tensor))
            self._write(tensor, read)

    def _write(self, tensor: Tensor, read: Read) -> None:
        if address_of(tensor) not in self._buffers:  # An argument called out has been resized.
            self._keep(tensor, self._zeros(tensor))
        old = self._buffer_of(tensor)
        if old.dtype != tensor.dtype or tensor.is_conj() or tensor.is_neg():
            raise NoKernel(Cause.NO_SCALAR_FORM("a write to a part of a complex tensor"))
        size = tensor.untyped_storage().nbytes() // tensor.element_size()
        sources, which, places = [old], np.zeros(size, int), np.arange(size)
        if isinstance(old, Mixture):
            sources, which, places = old.sources, old.which.copy(), old.places.copy()  # type: ignore[assignment]
        offsets = _offsets_of(tensor).ravel()
        which[offsets], places[offsets] = len(sources), np.arange(len(offsets))
        sources = [*sources, Buffer(self.scope, tensor.dtype, read)]
        self._keep(tensor, Mixture(self.scope, tensor.dtype, sources, which, places))


def _lazily(rule: Callable[[OpCall], Read] | None, call: OpCall, reason: FallbackReason) -> Read:
    """Defer a lowering rule until an element is read, so that an unused operation needs no rule."""
    reads: list[Read] = []

    def read(places: Any) -> Any:
        try:
            if rule is None:
                raise NotImplementedError
            if not reads:
                reads.append(rule(call))
            return call.scope.cast(reads[0](places), call.dtype)
        except NotImplementedError:
            raise NoKernel(reason) from None

    return read


def _refuse(reason: FallbackReason, places: Any) -> NoReturn:
    raise NoKernel(reason)


def _then(function: Callable[[Any], Any], read: Read, places: Any) -> Any:
    return function(read(places))


def _reinterpreted(buffer: Buffer, dtype: torch.dtype) -> Read:
    scope = buffer.scope

    def part(places: Any) -> Any:
        value = buffer(places // 2)
        return scope.pick([value.real, value.imag], scope.index(places % 2))

    if buffer.dtype.to_real() != dtype.to_real():
        return partial(_refuse, Cause.NO_SCALAR_FORM(f"a view as {dtype}"))
    if dtype.is_complex:
        return lambda places: Complex(buffer(2 * places), buffer(2 * places + 1))
    return part


def _offsets_of(tensor: Tensor) -> np.ndarray:
    return _offsets(tuple(tensor.shape), tensor.stride(), tensor.storage_offset())


@lru_cache(64)
def _offsets(shape: tuple[int, ...], strides: tuple[int, ...], first: int) -> np.ndarray:
    grids = np.indices(shape, sparse=True)
    return np.array(first + sum(grid * step for grid, step in zip(grids, strides, strict=True)))
