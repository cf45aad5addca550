"""Record a call's operations on a tape as it runs, and find what keeps it from being fused."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...core import internals, trees
from ...core.dispatch.memory import Address, address_of, extent_of, is_dense
from ...core.dispatch.ops import Op, untraced_read
from ...core.fallback import users_line
from ...core.placement import is_plain
from ...core.reasons import Cause, FallbackReason
from .members import for_each
from .rules import rule_for
from .tape import EMPTY, FusionTape, KernelCall, View, map_arguments

_LARGEST_CONSTANT = 1024


class _BufferSpan(NamedTuple):
    """A tape buffer's number, and the range of storage covered by the tensor first seen there."""

    buffer: int
    start: int
    stop: int


class Recorder:
    """Writes a call's traced operations to a ``FusionTape``. Inputs must be dense and disjoint.

    Attributes:
        externals: The tensors from outside the call that it uses, such as weights and buffers.
        refusal: The first reason why the tape cannot be fused.
        read_back: The first place where the call reads a tensor's values on the host.
    """

    def __init__(
        self, device: torch.device, inputs: Sequence[Tensor], weights: Sequence[Tensor]
    ) -> None:
        self.tape = FusionTape(device)
        self.externals: list[Tensor] = []
        self.refusal: FallbackReason | None = None
        self.read_back: FallbackReason | None = None
        self._gradients: list[Any] = []
        self._anchors: dict[Address, list[_BufferSpan]] = {}
        self._made: set[Address] = set()
        self._seeds: set[Address] = set()
        self._numbers: dict[Address, Any] = {}
        self._weights: dict[Address, list[Tensor]] = {}
        for weight in weights:
            if weight.numel():
                self._weights.setdefault(address_of(weight), []).append(weight)
        self.tape.inputs = [self._create(tensor) for tensor in inputs]

    def add_input(self, tensor: Tensor) -> View:
        self.tape.inputs.append(self._create(tensor))
        return self.tape.inputs[-1]

    def refuse(self, reason: FallbackReason) -> None:
        self.refusal = self.refusal or reason

    def close(self, outputs: Sequence[Tensor], gradients: Sequence[Tensor | None]) -> FusionTape:
        """Add the call's outputs and gradients to the tape, and return the finished tape."""
        tape = self.tape
        tape.outputs = list(map(self._locate, outputs))
        tape.gradients = [None if grad is None else self._locate(grad) for grad in gradients]
        blank = {op.results[0] for op in tape.operations if "empty" in op.name}
        blank_buffers = {view.buffer for view in blank if view} - tape.written
        for operation in tape.operations:
            reads = not operation.name.endswith("_like") and not operation.name.startswith("new_")
            if reads and any(view.buffer in blank_buffers for view in operation.operands()):
                self.refuse(Cause.READS_UNWRITTEN(operation.name, operation.line))
        return tape

    def graded_externals(self) -> list[Tensor]:
        """Return the outside tensors that the call gave a gradient, or may have passed one to."""
        pairs = zip(self.externals, self._gradients, strict=True)
        return [x for x, before in pairs if not x.is_leaf or _gradient_state(x) != before]

    def note_read_back(self, name: str) -> None:
        self.read_back = self.read_back or Cause.READS_VALUES(name)
        self.refuse(self.read_back)

    def on_function(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Call a torch function, and note reads like ``tolist`` that dispatch no op on a CPU."""
        if read := untraced_read(getattr(function, "__name__", ""), [*args, *kwargs.values()]):
            self.note_read_back(read[0])
        return function(*args, **kwargs)

    def on_op(self, op: Op) -> Any:
        if op.info.is_opaque:
            self.refuse(Cause.NO_BATCHED_FORM(op.name))
            # Its weights and writes still decide which models have to run in order.
            views = {id(tensor): self._locate(tensor) for tensor in op.tensors}
            self.tape.written.update(views[id(tensor)].buffer for _, tensor in op.written)
            result = op.run()
            self._create_all(result)
            return result
        if op.name == "lift_fresh":
            self._add_constant(op, op.args[0])
            return op.run()
        if op.info.is_view:
            self._operand(op.args[0])  # An external is to be seen whole, before any part of it.
            return op.run()

        named = internals.default_arguments(op.operator) | op.named
        arguments = map_arguments(self._operand, Tensor, named)
        self._inspect(op)
        result = op.run()
        written = [self._locate(tensor) for _, tensor in op.written]
        self.tape.written.update(view.buffer for view in written)
        values = result if isinstance(result, tuple | list) else [result]
        if rule_for(op.operator, self.tape.device) is for_each:
            self._inspect_unknown(op, values)
        # Attention leaves its seed on the CPU unless it is being captured.
        self._seeds.update(map(address_of, op.seeds_in(result)))
        results = tuple(
            self._create_all(value) if all(value is not old for old in named.values()) else None
            for value in values
        )
        if any(view is not None and view.buffer != EMPTY for view in (*results, *written)):
            self._add(op, arguments, results)
        return result

    def _add(self, op: Op, arguments: dict[str, Any], results: tuple[View | None, ...]) -> None:
        if rule_for(op.operator, self.tape.device) is None:
            self.refuse(Cause.NO_BATCHED_FORM(op.name))
        if self.refusal is None:
            call = op.operator, arguments, results  # As text, NaN equals itself, and 1 is not 1.0.
            self.tape.operations.append(KernelCall(op.name, repr(call), *call, line=users_line()))

    def _add_constant(self, op: Op, tensor: Tensor) -> None:
        if tensor.is_cpu and tensor.dim() == 0 and tensor.device != self.tape.device:
            # This is how a number gets to an accelerator's kernel, as in x[0] = 1.
            self._numbers[address_of(tensor)] = tensor.item()
            return
        if not tensor.is_cpu or tensor.numel() > _LARGEST_CONSTANT:
            self.refuse(Cause.TENSOR_FROM_DATA())
        view = self._create(tensor)
        if self.refusal is None and tensor.numel():
            self._add(op, {"data": tensor.tolist(), "dtype": tensor.dtype}, (view,))

    def _inspect(self, op: Op) -> None:
        if op.depends_on_values:
            self.note_read_back(op.label)
        if op.draws:
            self.tape.draws = True
            if op.has_own_generator:
                self.refuse(Cause.OWN_GENERATOR(op.name))
            if internals.in_backward():
                self.refuse(Cause.USES("checkpointing with random draws"))

    def _inspect_unknown(self, op: Op, results: Sequence[Any]) -> None:
        """Refuse an op with no batching rule if it waits, or returns anything but new tensors."""
        self.tape.draws |= op.operator.namespace != "aten"  # A custom op may draw unflagged.
        new = [x for x in results if x is not None and all(x is not t for t in op.tensors)]
        operands = {address_of(x) for x in op.tensors if is_plain(x) and x.numel()}
        are_tensors = all(isinstance(x, Tensor) and is_plain(x) for x in new)
        if op.wait or not are_tensors or not operands.isdisjoint(map(address_of, new)):
            self.refuse(Cause.NO_BATCHED_FORM(op.name))

    def _is_seed(self, tensor: Tensor) -> bool:
        return tensor.dim() == 0 and address_of(tensor) in self._seeds

    def _suits(self, tensor: Tensor) -> bool:
        """Tell whether the tensor is plain and not empty. Refuse fusion if no tape can hold it."""
        if not is_plain(tensor) or tensor.is_quantized:
            self.refuse(Cause.USES("a sparse, nested or subclassed tensor"))
            return False
        if tensor.is_complex():
            self.refuse(Cause.USES("complex numbers"))
        elif tensor.device != self.tape.device and tensor.numel() and not self._is_seed(tensor):
            self.refuse(Cause.USES(f"a tensor on {tensor.device}"))
        return tensor.numel() > 0

    def _new_buffer(self, tensor: Tensor) -> _BufferSpan:
        view = View(len(self.tape.buffers), tuple(tensor.shape), tensor.stride(), 0, tensor.dtype)
        if not is_dense(view.shape, view.stride):
            self.refuse(Cause.USES("a tensor with gaps or overlaps in memory"))
        self.tape.buffers.append(view)
        return _BufferSpan(view.buffer, *extent_of(tensor))

    def _create(self, tensor: Tensor) -> View:
        if not self._suits(tensor):
            return _empty(tensor)
        # Whatever had this address before has been freed.
        self._anchors[address_of(tensor)] = [self._new_buffer(tensor)]
        self._made.add(address_of(tensor))
        return self.tape.buffers[-1]

    def _create_all(self, result: Any) -> View | None:
        """Give each tensor in a result a new buffer. Return the view if it is a single tensor."""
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
        spans = [anchor for anchor in anchors if anchor.start < stop and start < anchor.stop]
        if not spans and address in self._made:
            spans = anchors
        elif not spans:
            spans = [self._add_external(tensor, address, start, stop)]
            anchors += spans
        anchor = spans[0]
        is_inside = anchor.start <= start and stop <= anchor.stop
        if not is_inside or tensor.dtype != self.tape.buffers[anchor.buffer].dtype:
            self.refuse(Cause.USES("the same memory in two forms"))
        shape = tuple(tensor.shape)
        return View(anchor.buffer, shape, tensor.stride(), start - anchor.start, tensor.dtype)

    def _add_external(self, tensor: Tensor, address: Address, start: int, stop: int) -> _BufferSpan:
        # A weight may be met through an alias, but its optimizer knows it by its own name.
        extents = [(weight, *extent_of(weight)) for weight in self._weights.get(address, ())]
        owners = [weight for weight, first, last in extents if first < stop and start < last]
        if len(owners) > 1:
            self.refuse(Cause.USES("several weights as one tensor"))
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
