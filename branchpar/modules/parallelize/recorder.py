"""Watch one real call of a module, and write down its calls of torch with what they touch.

Tracing with stand-ins would take other paths than the model does: ``torch.fx`` turns ``x += y``
into a new tensor, and loses ``isinstance`` and ``no_grad``. Here the model's own code runs on its
own tensors, so nothing happens twice, and the memory itself shows views and writes.
"""

import sys
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from types import EllipsisType, NoneType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ...core import internals, trees
from ...core.dispatch.ops import PRINTS, UNTRACED_READS, Op, untraced_read
from ...core.dispatch.tracer import FunctionTracer, traced_by
from ...core.each import Call
from ...core.fallback import users_line
from ...core.placement import is_accelerator, is_plain
from ...core.reasons import Cause, FallbackReason
from ...core.runtime.generators import OUTSIDE_TORCH, advanced, generator_states
from ...replay.trace.tape import Operation, Tape

# They read values, or hand out memory, without an operation that a dispatch mode would see.
_ESCAPES = {*UNTRACED_READS, *PRINTS, "untyped_storage", "storage", "record_stream"}
_ESCAPES |= {"__set__", "register_hook", "retain_grad", "grad", "grad_fn"}
_NUMBERS = bool, int, float, complex
_PLAIN = *_NUMBERS, NoneType, EllipsisType, str, torch.Size, torch.dtype, torch.device
_AUTOCAST = ("cpu", "cuda")


@dataclass(eq=False)
class Value:
    """A tensor, from the operation that made or last changed it.

    Attributes:
        maker: That operation's position. None for an input, or a tensor that the module has.
        memory: The number of its storage.
        held: The tensor, if the module has it.
    """

    maker: int | None
    memory: int
    device: torch.device
    held: Tensor | None = None


class Modes(NamedTuple):
    """What the model's code may switch, and a replay of its operations switches too."""

    grad: bool
    autocast: tuple[tuple[str, bool, torch.dtype], ...]

    @classmethod
    def now(cls) -> "Modes":
        casts = ((k, torch.is_autocast_enabled(k), torch.get_autocast_dtype(k)) for k in _AUTOCAST)
        return cls(torch.is_grad_enabled(), tuple(casts))


@dataclass
class TorchCall(Operation):
    """``call`` has a ``Value`` for each tensor, and ``scope`` the modules that it ran in.

    Attributes:
        is_work: Whether it launches anything, as a view does not.
    """

    function: Callable[..., Any]
    call: Call
    reads: list[Value]
    modes: Modes
    scope: tuple[nn.Module, ...]
    results: list[Value] = field(default_factory=list)
    writes: set[int] = field(default_factory=set)
    is_work: bool = False


class GraphBreak(NamedTuple):
    """Why a call cannot be repeated from its operations, and the modules that this happened in."""

    reason: FallbackReason
    scope: tuple[nn.Module, ...] = ()


@dataclass
class ForwardTape(Tape[TorchCall]):
    inputs: list[Value]
    modes: Modes
    graph_breaks: list[GraphBreak] = field(default_factory=list)
    result: Any = None

    def difference_from(self, earlier: Any, end: int | None = None) -> FallbackReason | None:
        is_same = _described(self.result) == _described(earlier.result)
        other = None if is_same else Cause.WORK_CHANGES(Cause.OTHER_TENSORS())
        return super().difference_from(earlier, end) or other


def _described(tree: Any) -> list[Any]:
    return [
        (leaf.maker, leaf.memory, id(leaf.held)) if isinstance(leaf, Value) else repr(leaf)
        for leaf in leaves_of(tree)
    ]


def leaves_of(tree: Any) -> list[Any]:
    return trees.leaves(tree, (Value,))


def record(forward: Callable[..., Any], call: Call, within: Any) -> tuple[Any, ForwardTape]:
    """Make the call inside the context ``within``, and return its result and its record."""
    recorder = _CallRecorder(trees.tensors_in(call))
    before = trees.leaves(call)
    with traced_by(recorder.on_op), FunctionTracer(recorder.on_function), within:
        result = _run_recorded(forward, call)
    found = recorder.record
    found.result = trees.map_leaves(recorder.value_of, result, always_copy=True)
    if reason := recorder.generators_moved():
        found.graph_breaks.append(GraphBreak(reason))
    if list(map(id, before)) != list(map(id, trees.leaves(call))):
        found.graph_breaks.append(GraphBreak(Cause.CHANGES_ARGUMENTS()))
    for leaf in leaves_of(found.result):
        if not isinstance(leaf, (Value, *_PLAIN)):
            found.graph_breaks.append(GraphBreak(Cause.RETURNS(type(leaf).__name__)))
    return result, found


def _run_recorded(forward: Callable[..., Any], call: Call) -> Any:
    return forward(*call[0], **call[1])


def _scope() -> tuple[nn.Module, ...]:
    """Return the modules that are being called, outermost first. A hook would change them."""
    found = []
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code is not _run_recorded.__code__:
        if frame.f_code is internals.module_call():
            found.append(frame.f_locals["self"])
        frame = frame.f_back
    return tuple(reversed(found))


def _surroundings(devices: list[torch.device]) -> Hashable:
    return (
        torch.is_inference_mode_enabled(),
        internals.kernel_choices(),
        internals.saved_tensor_hooks(),
        internals.under_transform(),
        internals.function_mode_count(),
        *(torch.accelerator.current_stream(device.index) for device in devices),
    )


class _CallRecorder:
    def __init__(self, inputs: list[Tensor]) -> None:
        self._values = WeakIdKeyDictionary()
        self._memories = WeakIdKeyDictionary()
        self._count = 0
        self.current: TorchCall | None = None
        self.record = ForwardTape([], Modes.now())
        self.record.inputs = [self._note(tensor, None) for tensor in inputs]
        self._devices = list(filter(is_accelerator, {tensor.device for tensor in inputs}))
        self._around = _surroundings(self._devices)
        self._generators: dict[Hashable, Hashable] = {}
        self.generators_moved()

    def generators_moved(self, devices: Iterable[torch.device] = ()) -> FallbackReason | None:
        """Tell how the random generators have changed since the last look, if they have."""
        known = [key for key in self._generators if isinstance(key, torch.device)]
        with internals.without_dispatch_modes():
            now = generator_states([*self._devices, *known, *devices])
        moved, self._generators = advanced(self._generators, now), now
        if moved & OUTSIDE_TORCH:
            return Cause.DRAWS_OUTSIDE_TORCH()
        return Cause.SEEDS() if moved else None

    def break_graph(self, reason: FallbackReason) -> None:
        self.record.graph_breaks.append(GraphBreak(reason, _scope()))

    def memory_of(self, tensor: Tensor) -> int:
        if not is_plain(tensor) or internals.is_transformed(tensor):
            self.break_graph(Cause.USES("a sparse, nested or subclassed tensor"))
            return -1
        storage = tensor.untyped_storage()
        if storage not in self._memories:
            self._memories[storage] = self._count = self._count + 1
        return self._memories[storage]

    def _note(self, tensor: Tensor, maker: int | None) -> Value:
        value = self._values[tensor] = Value(maker, self.memory_of(tensor), tensor.device)
        return value

    def value_of(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        if leaf not in self._values:
            self._note(leaf, None).held = leaf
            if leaf.grad_fn is not None:
                self.break_graph(Cause.USES("a tensor with a history from outside the call"))
        return self._values[leaf]

    def on_function(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        call = trees.map_leaves(self.value_of, (args, kwargs), always_copy=True)
        reads = [leaf for leaf in leaves_of(call) if isinstance(leaf, Value)]
        name, place = getattr(func, "__name__", type(func).__name__), (Modes.now(), _scope())
        operation = TorchCall(name, _described(call), func, call, reads, *place, line=users_line())
        self.current = operation
        try:
            result = func(*args, **kwargs)
        except Exception:
            self.break_graph(Cause.CAUGHT_ERROR(name + operation.line))
            raise
        finally:
            self.current = None
        what = getattr(func.__self__, "__name__", name) if name == "__get__" else name
        if what in _ESCAPES or untraced_read(name, [*args, *kwargs.values()]):
            self.break_graph(Cause.USES(f"Tensor.{what}"))
        if internals.in_custom_function():
            self.break_graph(Cause.USES("a custom autograd.Function"))
        if name.endswith("_") and not name.endswith("__") and reads:
            operation.writes.add(reads[0].memory)  # Also if it only changes a shape or a flag.
        made = [leaf for leaf in trees.leaves(result) if isinstance(leaf, Tensor)]
        if made or operation.writes or name.startswith("_assert"):
            self._keep(operation, made)
        return result

    def _keep(self, operation: TorchCall, made: list[Tensor]) -> None:
        if _surroundings(self._devices) != self._around:
            self.break_graph(Cause.SWITCHES())
        if any(isinstance(own, np.ndarray | torch.Generator) for own in leaves_of(operation.call)):
            self.break_graph(Cause.PASSES_ARRAY(operation.name))
        position = len(self.record.operations)
        for tensor in made:
            # A tensor that comes back untouched, as from .contiguous(), is the value that it was.
            is_same = tensor in self._values and not operation.writes
            value = self._values[tensor] if is_same else self._note(tensor, position)
            operation.results.append(value)
        if operation.writes or not made or any(v.maker == position for v in operation.results):
            self.record.operations.append(operation)

    def on_op(self, op: Op) -> Any:
        """See what a call of torch does underneath."""
        if op.info.is_opaque:
            self.break_graph(Cause.CALLS(op.name))
            return op.run()
        self._inspect(op)
        if not op.info.is_seeded:
            return op.run()
        # Only such operations may move a generator, since only they are repeated.
        if reason := self.generators_moved([tensor.device for tensor in op.tensors]):
            self.record.graph_breaks.append(GraphBreak(reason))
        result = op.run()
        self.generators_moved()
        return result

    def _inspect(self, op: Op) -> None:
        if (operation := self.current) is None or internals.in_backward():
            if op.name != "detach":
                self.break_graph(Cause.OUTSIDE_API(op.name))
            return
        if op.depends_on_values:
            self.break_graph(Cause.DEPENDS_ON_VALUES(op.label))
        operation.is_work |= not op.operator.is_view
        written = {self.memory_of(tensor) for _, tensor in op.written}
        operation.writes |= written & {value.memory for value in operation.reads}
