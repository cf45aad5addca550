"""Write a tape while a real call runs, and find what keeps it from being fused."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .. import internals, observe, trees
from ..fallback import users_line
from ..placement import is_plain
from ..trace import Address, address_of, extent_of
from ..watching import Watching
from .rules import rule_for
from .tape import EMPTY, Operation, Tape, View, is_dense, map_arguments

_RESHAPES_IN_PLACE = {
    "as_strided_",
    "detach_",
    "set_",
    "squeeze_",
    "t_",
    "transpose_",
    "unsqueeze_",
}
_UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "record_stream"}
_LARGEST_CONSTANT = 1024


class _Anchor(NamedTuple):
    """The tensor that a buffer was first seen as, and where it lies in its storage."""

    buffer: int
    start: int
    stop: int


@cache
def _only_views(operator: internals.OpOverload) -> bool:
    name = operator.overloadpacket.__name__
    return operator.is_view or name in _RESHAPES_IN_PLACE or name in _UNDECLARED_VIEWS


class Recorder(Watching):
    """The inputs must be dense tensors with memory of their own.

    Attributes:
        externals: The tensors behind the tape's externals.
        refusal: The first reason why the tape cannot be fused.
        read_back: The first place where the call reads a tensor's values on the host.
    """

    supports_higher_order_operators = True

    def __init__(
        self, device: torch.device, inputs: Sequence[Tensor], weights: Sequence[Tensor]
    ) -> None:
        super().__init__()
        self.tape = Tape(device)
        self.externals: list[Tensor] = []
        self.refusal: str | None = None
        self.read_back: str | None = None
        self._gradients: list[Any] = []
        self._anchors: dict[Address, list[_Anchor]] = {}
        self._made: set[Address] = set()
        self._numbers: dict[Address, Any] = {}
        self._weights: dict[Address, list[Tensor]] = {}
        for weight in weights:
            if weight.numel():
                self._weights.setdefault(address_of(weight), []).append(weight)
        self.tape.inputs = [self._create(tensor) for tensor in inputs]

    def refuse(self, reason: str) -> None:
        self.refusal = self.refusal or reason

    def close(self, outputs: Sequence[Tensor], gradients: Sequence[Tensor | None]) -> Tape:
        """Note what the call gave, and return the finished tape."""
        tape = self.tape
        tape.outputs = list(map(self._locate, outputs))
        tape.gradients = [None if found is None else self._locate(found) for found in gradients]
        blank = {op.results[0] for op in tape.operations if "empty" in op.name}
        blank_buffers = {view.buffer for view in blank if view} - tape.written
        for operation in tape.operations:
            reads = not operation.name.endswith("_like") and not operation.name.startswith("new_")
            if reads and any(view.buffer in blank_buffers for view in operation.operands()):
                self.refuse(f"{operation.name}{operation.line} reads what no operation wrote")
        return tape

    def graded_externals(self) -> list[Tensor]:
        """Return the externals that the call has given a gradient, or may have passed one on to."""
        return [
            tensor
            for tensor, before in zip(self.externals, self._gradients, strict=True)
            if not tensor.is_leaf or _gradient_state(tensor) != before
        ]

    def note_read_back(self, name: str) -> None:
        self.read_back = self.read_back or f"{name}{users_line()} reads a tensor's values"
        self.refuse(self.read_back)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, internals.OpOverload):
            self.refuse(f"{func}{users_line()} has no batched form")
            result = func(*args, **kwargs)
            self._create_all(result)
            return result
        facts = observe.facts_of(func)
        if facts.composite is not None and not types:
            with self:  # Inference mode hands these over whole.
                return facts.composite(*args, **kwargs)
        if func.namespace == "profiler":
            return func(*args, **kwargs)
        if facts.name == "lift_fresh":
            self._add_constant(func, args[0])
            return func(*args, **kwargs)
        if _only_views(func):
            self._operand(args[0])  # An external is to be seen whole, before any part of it.
            return func(*args, **kwargs)

        named = internals.default_arguments(func) | kwargs
        named.update(zip(facts.parameters, args, strict=False))
        arguments = map_arguments(self._operand, Tensor, named)
        self._inspect(func, facts, named)
        result = func(*args, **kwargs)
        written = [
            self._locate(tensor)
            for _, name in facts.written
            if named.get("training", True)
            for tensor in trees.tensors_in(named[name])
        ]
        self.tape.written.update(view.buffer for view in written)
        results = tuple(
            self._create_all(value) if all(value is not old for old in named.values()) else None
            for value in (result if isinstance(result, tuple | list) else [result])
        )
        if any(view is not None and view.buffer != EMPTY for view in (*results, *written)):
            self._add(Operation(func, arguments, results, users_line()))
        return result

    def _add(self, operation: Operation) -> None:
        if rule_for(operation.operator, self.tape.device) is None:
            self.refuse(f"{operation.name}{operation.line} has no batched form")
        if self.refusal is None:
            self.tape.operations.append(operation)

    def _add_constant(self, func: Any, tensor: Tensor) -> None:
        if tensor.is_cpu and tensor.dim() == 0 and tensor.device != self.tape.device:
            # This is how a number gets to an accelerator's kernel, as in x[0] = 1.
            self._numbers[address_of(tensor)] = tensor.item()
            return
        if not tensor.is_cpu or tensor.numel() > _LARGEST_CONSTANT:
            self.refuse(f"it makes a tensor from Python's data{users_line()}")
        view = self._create(tensor)
        if self.refusal is None and tensor.numel():
            arguments = {"data": tensor.tolist(), "dtype": tensor.dtype}
            self._add(Operation(func, arguments, (view,), users_line()))

    def _inspect(self, func: Any, facts: observe.Facts, named: dict[str, Any]) -> None:
        if facts.waits or observe.indexes_with_mask(facts, named):
            self.note_read_back(facts.label)
        if facts.seeded and not observe.is_switched_off(named):
            self.tape.draws = True
            if named.get("generator") is not None:
                self.refuse(f"{facts.name}{users_line()} draws from a generator of its own")
            if internals.in_backward():
                self.refuse("it draws in its backward, as under activation checkpointing")

    def _suits(self, tensor: Tensor) -> bool:
        """Tell whether the tensor has a place in memory, and refuse what a tape cannot hold."""
        if not is_plain(tensor) or tensor.is_quantized:
            self.refuse(f"it uses a sparse, nested or subclassed tensor{users_line()}")
            return False
        if tensor.is_complex():
            self.refuse(f"it uses complex numbers{users_line()}")
        elif tensor.device != self.tape.device and tensor.numel():
            self.refuse(f"it uses a tensor on {tensor.device}{users_line()}")
        return tensor.numel() > 0

    def _new_buffer(self, tensor: Tensor) -> _Anchor:
        view = View(len(self.tape.buffers), tuple(tensor.shape), tensor.stride(), 0, tensor.dtype)
        if not is_dense(view.shape, view.stride):
            self.refuse(f"it uses a tensor with gaps or overlaps in memory{users_line()}")
        self.tape.buffers.append(view)
        return _Anchor(view.buffer, *extent_of(tensor))

    def _create(self, tensor: Tensor) -> View:
        if not self._suits(tensor):
            return _empty(tensor)
        # Whatever had this address before has been freed.
        self._anchors[address_of(tensor)] = [self._new_buffer(tensor)]
        self._made.add(address_of(tensor))
        return self.tape.buffers[-1]

    def _create_all(self, result: Any) -> View | None:
        """Return the view of a result that is a single tensor."""
        views = list(map(self._create, trees.tensors_in(result)))
        return views[0] if isinstance(result, Tensor) else None

    def _operand(self, tensor: Tensor) -> Any:
        if self._numbers and is_plain(tensor) and address_of(tensor) in self._numbers:
            return self._numbers[address_of(tensor)]
        return self._locate(tensor)

    def _locate(self, tensor: Tensor) -> View:
        if not self._suits(tensor):
            return _empty(tensor)
        address, (start, stop) = address_of(tensor), extent_of(tensor)
        anchors = self._anchors.setdefault(address, [])
        found = [anchor for anchor in anchors if anchor.start < stop and start < anchor.stop]
        if not found and address in self._made:
            found = anchors
        elif not found:
            found = [self._add_external(tensor, address, start, stop)]
            anchors += found
        anchor = found[0]
        is_inside = anchor.start <= start and stop <= anchor.stop
        if not is_inside or tensor.dtype != self.tape.buffers[anchor.buffer].dtype:
            self.refuse(f"it uses the same memory in two forms{users_line()}")
        shape = tuple(tensor.shape)
        return View(anchor.buffer, shape, tensor.stride(), start - anchor.start, tensor.dtype)

    def _add_external(self, tensor: Tensor, address: Address, start: int, stop: int) -> _Anchor:
        # A weight may be met through an alias, but its optimizer knows it by its own name.
        extents = [(weight, *extent_of(weight)) for weight in self._weights.get(address, ())]
        owners = [weight for weight, first, last in extents if first < stop and start < last]
        if len(owners) > 1:
            self.refuse(f"it uses several weights as one tensor{users_line()}")
        self.externals.append(owners[0] if owners else tensor)
        self._gradients.append(_gradient_state(self.externals[-1]))
        anchor = self._new_buffer(self.externals[-1])
        self.tape.externals.append(self.tape.buffers[-1])
        return anchor


def _gradient_state(tensor: Tensor) -> tuple[int, int] | None:
    gradient = tensor.grad if tensor.is_leaf else None
    return None if gradient is None else (id(gradient), internals.version(gradient))


def _empty(tensor: Tensor) -> View:
    shape = tuple(tensor.shape) if is_plain(tensor) else (0,)
    return View(EMPTY, shape, (1,) * len(shape), 0, tensor.dtype)


class ReadWatch(TorchFunctionMode):
    """On the CPU, a tensor's values can be read without any operation that a tape would show."""

    _READS = frozenset({"tolist", "numpy", "__array__", "__dlpack__", "data_ptr"})

    def __init__(self, note: Callable[[str], None]) -> None:
        super().__init__()
        self._note = note

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in self._READS:
            self._note(f"Tensor.{name}()")
        elif name in ("tensor", "as_tensor", "new_tensor", "tensor_split"):
            given = [*args, *kwargs.values()]
            read = given[1:] if name == "tensor_split" else [v for v in given if type(v) is list]
            if trees.tensors_in(read):
                self._note(f"torch.{name}()")
        return func(*args, **kwargs)
