"""Watch a step operation by operation: where it waits for a device, and what memory it takes."""

import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import flop_registry

from ...core import internals, trees
from ...core.dispatch.ops import Op
from ...core.dispatch.tracer import traced_by
from ...core.fallback import users_line
from ...core.placement import is_accelerator, is_plain, memory_of, size_in_bytes
from . import stopwatch
from .restorer import StateRestorer
from .stopwatch import Key, Stopwatch

_LONG_ON_CPU = 1e-4  # A shorter operation is mostly its launch.
_FLOPS_A_BYTE = 50  # About what a GPU computes in the time in which it reads a byte.
_COPY = "a copy between the CPU and the GPU"
_SYNCHRONIZE = ("synchronize", "_cuda_synchronize", "_accelerator_synchronizeDevice")


class NotedWait(NamedTuple):
    key: Key | None
    what: str  # With the user's file and line.


class Inspection:
    """Runs a step under the tracer, and notes its waits, its memory and its operations' sizes.

    The restorer is also given each pre-existing tensor before the step first writes to it.

    Attributes:
        peaks: By branch, the peak bytes of the tensors that it created.
        on_cpu: By branch, the seconds in long operations of the CPU.
        work: By branch and by the id of a parameter, an estimate of the forward's work from its use
            to the next one's. ``activations`` has the bytes that this work has made.
        elements: The size of each operation's largest tensor, summed over all ``operations``.
    """

    def __init__(self, restorer: StateRestorer | None) -> None:
        self.watch, self._restorer = Stopwatch("turns", maps=True), restorer
        self.waits: dict[NotedWait, None] = {}
        self.devices: set[torch.device] = set()
        self.peaks: Counter[Key | None] = Counter()
        self.on_cpu: dict[Key | None, float] = defaultdict(float)
        self.operations = self.elements = 0
        self.work: dict[Key | None, Counter[int]] = defaultdict(Counter)
        self.activations: dict[Key | None, Counter[int]] = defaultdict(Counter)
        self._weight: dict[Key | None, int] = {}  # The latest that each branch has used.
        self._held: Counter[Key | None] = Counter()
        self._made: dict[Hashable, Any] = {}

    def run(self, step: Callable[[], Any]) -> "Inspection":
        self._caller = users_line()
        with traced_by(self._on_op, compiled="off"), self._noting_synchronize():
            self.watch.run(step)
        return self

    def _noting_synchronize(self) -> AbstractContextManager[None]:
        """Return a context that notes calls of ``synchronize``, which are no operators."""

        def note(frame: FrameType, event: str, function: Any) -> None:
            if event == "c_call" and getattr(function, "__name__", "") in _SYNCHRONIZE:
                self._note_wait(self.watch.running(), "synchronize()")

        return internals.profiling(note) if torch.accelerator.is_available() else nullcontext()

    def _on_op(self, op: Op) -> Any:
        if op.info.is_opaque:
            return op.run()
        tensors, key = op.tensors, self.watch.running()
        if self._restorer is not None:
            self._keep(self._restorer, op)
        start = stopwatch.now()
        result = op.run()
        seconds, results = stopwatch.now() - start, trees.tensors_in(result)

        devices = {tensor.device for tensor in (*tensors, *results)}
        self.devices |= devices
        if not op.info.is_view:
            self.operations += 1
            self.elements += max(
                (tensor.numel() for tensor in (*tensors, *results) if is_plain(tensor)), default=0
            )
        if key is not None and not internals.in_backward():
            self._note_layer(op, key, result)
        if any(map(is_accelerator, devices)):
            if what := self._why_it_waits(op, key, devices):
                self._note_wait(key, what)
        elif seconds > _LONG_ON_CPU:
            self.on_cpu[key] += seconds
        operands = set(map(memory_of, tensors)) if op.name != "lift_fresh" else ()
        for tensor in filter(is_plain, results):
            if memory_of(tensor) not in operands and memory_of(tensor) not in self._made:
                self._count(tensor, key)
        return result

    def _note_layer(self, op: Op, key: Key, result: Any) -> None:
        for tensor in op.tensors:
            if isinstance(tensor, nn.Parameter):
                self._weight[key] = id(tensor)
        if op.info.is_view or key not in self._weight or not all(map(is_plain, op.tensors)):
            return
        made = size_in_bytes(trees.tensors_in(result))
        formula = flop_registry.get(getattr(op.operator, "overloadpacket", None))
        flops = formula(*op.args, **op.kwargs, out_val=result) if formula else 0
        moved = made + size_in_bytes(op.tensors)
        self.work[key][self._weight[key]] += max(moved, flops // _FLOPS_A_BYTE)
        self.activations[key][self._weight[key]] += made

    def _note_wait(self, key: Key | None, what: str) -> None:
        """Record a host sync with the user's source line, unless it is a copy by branchpar."""
        if (line := users_line()) != self._caller:
            self.waits[NotedWait(key, what + line)] = None
        elif what != _COPY:
            self.waits[NotedWait(key, f"{what} inside torch")] = None

    def _keep(self, restorer: StateRestorer, op: Op) -> None:
        for tensor in op.tensors:
            if tensor.requires_grad and tensor.is_leaf and memory_of(tensor) not in self._made:
                restorer.keep(tensor)
        for _, tensor in op.written:
            if memory_of(tensor) not in self._made and is_plain(tensor):
                restorer.keep_values(tensor)

    def _why_it_waits(self, op: Op, key: Key | None, devices: set[Any]) -> str | None:
        if op.wait is not None:
            return op.label
        if op.name == "lift_fresh":
            return "torch.tensor()"
        is_ours = key is None and (self.watch.owner is not None or internals.in_backward())
        is_copy = op.is_copy and not op.named.get("non_blocking")
        if is_copy and not is_ours and not all(map(is_accelerator, devices)):
            return _COPY
        return None

    def _count(self, tensor: Tensor, key: Key | None) -> None:
        storage, memory = tensor.untyped_storage(), memory_of(tensor)
        size, held, made = storage.nbytes(), self._held, self._made

        def release(_: Any) -> None:
            held[key] -= size
            made.pop(memory, None)

        made[memory] = weakref.ref(storage, release)
        held[key] += size
        self.peaks[key] = max(self.peaks[key], held[key])
