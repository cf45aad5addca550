"""Watch a real call, to learn whether and how it can be replayed.

The observer gives each call a signature, so that two calls which should be the same can be
compared. During a capture, it also hands over the operations that a CUDA graph cannot hold.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from ...core import internals
from ...core.dispatch.compiled import CompiledOp
from ...core.dispatch.memory import Address, address_of, layout_of
from ...core.dispatch.modes import WarmUpTracer
from ...core.dispatch.ops import (
    MASKING,
    PRINTS,
    SCALAR_READS,
    HostWait,
    Op,
    OpInfo,
    tensors_among,
    untraced_read,
)
from ...core.dispatch.tracer import traced_by
from ...core.fallback import users_line
from ...core.placement import is_accelerator, is_plain
from ...core.reasons import Cause, FallbackReason, Unreplayable, first_line
from ...core.runtime import observation
from . import masks
from .origins import Origins, digest_of
from .signature import Read, Trace
from .tape import Operation

# They launch nothing, and autograd and the allocator add them as they see fit.
_BOOKKEEPING = {"detach", "alias", "record_stream"}
_UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"
_HALVES = torch.float16, torch.bfloat16


class Capture(Protocol):
    """The interface through which an ``Observer`` controls a CUDA graph capture in progress."""

    def protect(self, tensors: Sequence[Tensor]) -> None:
        """Note tensors that outlast the call and are about to be written, to undo that later."""

    def note_draw(self) -> None: ...

    def note_checkpointed_draw(self) -> bool:
        """Note a random op that checkpointing may repeat. Tell whether all are in this graph."""

    def paused(self, where: str) -> AbstractContextManager[None]:
        """Return a context that runs what was captured so far, and then lets work run eagerly."""

    def run_between_graphs(self, op: Op, read: int, where: str) -> Any:
        """Run an op that reads from the GPU, now and at this point of each replay, as ``read``."""

    def run_on_host(self, op: Op, varying: Sequence[Tensor], read: int | None) -> Any:
        """Run a CPU operation now, and again before every replay."""

    def upload(self, op: Op, tensor: Tensor, *, varies: bool) -> Tensor:
        """Return a GPU copy of an op's CPU argument. With ``varies``, each replay refreshes it."""


class _WouldCompile(BaseException):
    """Ends a capture from inside ``torch.compile``, which would blame the code for an Exception."""


def outcome_of(result: Any) -> Any:
    """Return what Python can branch on in an op's result: tensors' shapes, and other values."""
    if isinstance(result, list | tuple):
        return tuple(map(outcome_of, result))
    return result.shape if isinstance(result, Tensor) else repr(result)


class Observer:
    """Writes a call's operations to a ``Trace``, with any reasons why it cannot be replayed.

    During a capture, such an operation raises before it runs.

    Args:
        expected: What an eager call of the captured code did.
        has_backward: Whether any backward of the call is part of it, and repeats its checkpoints.
        is_whole_step: Implies ``has_backward``. It allows several GPUs: in a capture, as expected.
        forward: For a backward that is observed on its own, what its forward did.
    """

    def __init__(
        self,
        inputs: Sequence[Tensor] = (),
        capture: Capture | None = None,
        *,
        expected: Trace | None = None,
        forward: Trace | None = None,
        has_backward: bool = False,
        is_whole_step: bool = False,
    ) -> None:
        self.trace = Trace(masks=dict(forward.masks) if forward else {})
        self.trace.compilations = len(internals.compiled_codes())
        if not all(is_accelerator(tensor.device) for tensor in inputs):
            self._note_varying_data()
        self.branch: str | None = None
        self.own_copy = False  # The library's own copies vary between calls.
        self._capture, self._forward = capture, forward
        self._is_whole_step, self._expected = is_whole_step, expected
        self._has_backward = has_backward or is_whole_step
        self.can_rewind = True
        self._traces_functions = expected is not None and expected.uses_host
        self._origins = Origins(self.trace, inputs)
        self.describe, self.outlasts_call = self._origins.describe, self._origins.outlasts_call
        self._overflow_flags: dict[Address, Tensor] = {}
        self._is_inside_torch = False
        self._saved_tensor_hooks = internals.saved_tensor_hooks()

    @contextmanager
    def watching(self) -> Iterator["Observer"]:
        hooks = internals.hooks_registered()
        functions = WarmUpTracer(self._on_function) if self._traces_functions else nullcontext()
        current = observation.observer.set_to(self)
        try:
            with current, internals.constants_made_on_cpu(), functions, traced_by(self._on_op):
                yield self
        except _WouldCompile as error:
            self.refuse(Cause.RECOMPILES(where=error.args[0]))
        self.trace.registers_hooks = hooks != internals.hooks_registered()

    def before_compiling(self) -> None:
        """End a capture, which cannot hold a compilation."""
        if self._capture is not None:
            raise _WouldCompile(users_line())
        self.trace.compilations = None

    def sign(self, name: str, details: Any) -> None:
        operation = Operation(name, details, branch=self.branch, line=users_line())
        self.trace.operations.append(operation)

    def refuse(self, reason: FallbackReason) -> None:
        fallback = reason._replace(branch=self.branch, general=False)
        if all(known.branch != self.branch for known in self.trace.fallback_reasons):
            self.trace.fallback_reasons.append(fallback)
        if self._capture is not None:
            raise Unreplayable(fallback)

    def note_devices(self, devices: Iterable[torch.device]) -> None:
        trace, expected = self.trace, self._expected
        trace.devices.update(filter(is_accelerator, devices))
        if not self._is_whole_step and len(trace.devices) > 1:
            self.refuse(trace.spans())
        elif self._is_whole_step and expected and (others := trace.devices - expected.devices):
            self.refuse(Cause.NEW_DEVICE(others.pop()))

    def has_made(self, tensor: Tensor) -> bool:
        return id(tensor) in self._origins.made and address_of(tensor) not in self.trace.external

    def note_escape(self, reason: FallbackReason) -> None:
        self.trace.uses_host = True
        if all(known.branch != self.branch for known in self.trace.escapes):
            self.trace.escapes.append(reason._replace(branch=self.branch))

    def _note_varying_data(self) -> None:
        self.trace.uses_host = self.trace.has_varying_data = True

    def _varies(self, tensor: Tensor) -> bool:
        """Tell whether a tensor on the CPU may have other values on another call."""
        address = address_of(tensor)
        if address in self.trace.varying or not self.outlasts_call(tensor):
            return address in self.trace.varying
        forward = self._forward
        return forward is None or address in forward.varying or address not in forward.made_on_cpu

    # Calls of torch's Python API

    def _on_function(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = getattr(function, "__name__", "")
        read = ("printing", args[:1]) if name in PRINTS else None
        read = read or untraced_read(name, [*args, *kwargs.values()])
        if read is not None and self._capture is not None:
            where, tensors = read[0] + users_line(), list(filter(is_plain, read[1]))
            is_on_gpu = name != "data_ptr" and any(is_accelerator(t.device) for t in tensors)
            if is_on_gpu or any(tensor.is_cpu and self._varies(tensor) for tensor in tensors):
                self.note_escape(Cause.GIVES_VALUES(where))
            if is_on_gpu and name != "tolist":  # That one is a copy, which the tracer sees.
                with internals.without_dispatch_modes(), self._capture.paused(where):
                    return function(*args, **kwargs)
        if name == "__bool__" and args[0].dtype is not torch.bool:
            args = (args[0] != 0,)
        # A number that torch reads for its own use never reaches the user's code.
        self._is_inside_torch = read is None and name not in SCALAR_READS
        try:
            return function(*args, **kwargs)
        finally:
            self._is_inside_torch = False

    # Operations

    def _on_op(self, op: Op) -> Any:
        if op.info.is_opaque and not isinstance(op, CompiledOp):
            self.refuse(Cause.OPAQUE(op.name))
            return op.run()
        if op.name in _BOOKKEEPING:
            result = op.run()
            self._origins.made.add(id(result))
            return result
        if not all(map(is_plain, op.tensors)):
            self.refuse(Cause.ODD_OPERAND(op.name))
            return op.run()
        if op.name == "lift_fresh" and not is_accelerator(op.args[0].device):
            # Memory that torch does not own, such as an array's, may be refilled between calls.
            if op.args[0].untyped_storage().resizable():
                self._origins.note_origin(op.args[0], ("constant", digest_of(op.args[0])))
            return op.run()
        accelerators = op.accelerators
        if op.has_mask and is_accelerator(op.args[0].device) and masks.fits_its_masks(op):
            return masks.run_without_masks(op, self._on_op, self._positions_in)

        # A backward's arguments are not compared, but it matters which outside tensors it uses.
        details = self.describe(
            op.tensors if internals.in_backward() else [*op.named, *op.named.values()]
        )
        if not accelerators <= self.trace.devices:
            self.note_devices(op.devices)
        if op.info.is_seeded and op.draws:
            self._note_draw(op)
        if not self._has_backward and internals.saved_tensor_hooks() != self._saved_tensor_hooks:
            self._note_checkpointed(op)
        if op.name == _UNSCALE:
            self._overflow_flags[address_of(op.args[1])] = op.args[1]
            self.trace.scalers += internals.running_scalers()
        lasting = self._origins.note_writes(op) if op.info.written else []
        # Before it runs, since it may give an empty ``out=`` tensor its memory.
        origin, known = self._sign_op(op, details), set(map(address_of, op.tensors))
        if isinstance(op, CompiledOp):
            result = self._run_compiled(op, lasting)
        else:
            result = (self._run_on_gpu if accelerators else self._run_on_cpu)(op, lasting)
        self._note_results(op, origin, tensors_among([result]), known)
        return result

    def _positions_in(self, mask: Tensor) -> Tensor:
        if (key := layout_of(mask)) not in self.trace.masks:
            search = Op(torch.ops.aten.nonzero.default, (mask,))
            search.label = MASKING
            positions = self._on_op(search)
            self.trace.masks[key] = mask.data, positions
        return self.trace.masks[key][1]

    def _note_checkpointed(self, op: Op) -> None:
        """Refuse what an eager backward could not repeat as the captured forward has done it."""
        if self._forward is not None:
            return
        names, expected = self.trace.checkpointed, self._expected
        at = len(names)
        if expected and expected.checkpointed[at : at + 1] != [op.name]:
            self.refuse(Cause.CHECKPOINTED_CHANGE(op.label))
        names.append(op.name)

    def _note_draw(self, op: Op, *, is_compiled: bool = False) -> None:
        self.trace.draws = True
        self.trace.saves_seeds |= op.saves_seed
        self.trace.draws_on_cpu |= not op.accelerators
        if op.has_own_generator:
            self.refuse(Cause.OWN_GENERATOR(op.label))
        is_repeat = internals.in_backward()
        is_checkpointed = is_repeat or internals.saved_tensor_hooks() != self._saved_tensor_hooks
        is_checkpointed |= internals.in_custom_function() and not is_compiled
        self.trace.rewinds |= is_checkpointed
        if is_checkpointed and not op.accelerators and not self._has_backward:
            self.can_rewind = False  # The CPU's state that the checkpoint keeps is the capture's.
        # In a capture, torch saves and restores a GPU's generator by its place in the one graph.
        is_in_reach = bool(op.accelerators) and self.can_rewind
        if self._capture is not None and (is_checkpointed or internals.in_custom_function()):
            is_in_reach &= self._capture.note_checkpointed_draw()
        if is_repeat and not is_in_reach:
            self.refuse(Cause.REWINDS_TOO_FAR(op.label))

    def _run_compiled(self, op: CompiledOp, lasting: list[Tensor]) -> Any:
        """Run a compiled graph, and check the operations inside that it leaves to torch."""
        capture, inside = self._capture, list[OpInfo]()
        if op.replays_graphs:
            self.refuse(Cause.COMPILED_GRAPHS())
            return op.run()
        if any(tensor.is_cpu and tensor.numel() and self._varies(tensor) for tensor in op.tensors):
            self._note_varying_data()
            if capture is not None:  # In an eager backward, it may only be attention's seed.
                self.refuse(Cause.COMPILED_HOST("an argument"))
        if capture is not None and lasting:
            capture.protect(lasting)

        def on_op(inner: Op) -> Any:
            inside.append(inner.info)
            if inner.info.is_opaque:
                self.refuse(Cause.OPAQUE(inner.name))
                return inner.run()
            is_on_gpu = bool(inner.accelerators)
            uploads = is_on_gpu and inner.is_copy and any(x.is_cpu for x in inner.tensors)
            if (inner.wait or inner.downloads or uploads) if is_on_gpu else inner.draws:
                self.refuse(Cause.COMPILED_HOST(inner.label))
            if inner.draws:
                self._note_draw(inner, is_compiled=True)
                if capture is not None:
                    capture.note_draw()
            if is_on_gpu and not inner.info.is_view:
                reads = set(inner.tensors).difference(tensor for _, tensor in inner.written)
                self.trace.sizes.append(sum(tensor.nbytes for tensor in reads))
                if not internals.in_backward():
                    self.sign(inner.name, None)
            return inner.run()

        with traced_by(on_op, compiled="inside"):
            result = op.run()
        op.learn(inside)
        self.note_devices(tensor.device for tensor in tensors_among([result]))
        return result

    def _run_on_cpu(self, op: Op, lasting: list[Tensor]) -> Any:
        varying = [tensor for tensor in op.tensors if tensor.numel() and self._varies(tensor)]
        if not varying and not op.draws:
            return op.run()
        self._note_varying_data()
        if lasting or any(tensor.requires_grad and torch.is_grad_enabled() for tensor in varying):
            self.refuse(Cause.ON_CPU(op.label))
        if op.info.is_view:
            return op.run()
        run: Callable[[], Any] = op.run
        wait = op.wait if op.depends_on_values else None
        if self._capture is not None:
            number = None if wait is None else len(self.trace.reads)
            run = partial(self._capture.run_on_host, op, varying, number)
        result = run() if wait is None else self._read(op, wait, run)
        for tensor in (*tensors_among([result]), *(tensor for _, tensor in op.written)):
            self.trace.varying[address_of(tensor)] = tensor.data
        return result

    def _run_on_gpu(self, op: Op, lasting: list[Tensor]) -> Any:
        capture = self._capture
        if not op.info.is_view:
            self.trace.sizes.append(sum(tensor.nbytes for tensor in op.tensors))
        if capture is not None and lasting:
            capture.protect(lasting)
        on_cpu = [t for t in op.tensors if not is_accelerator(t.device) and t.numel()]
        if op.name == "lift_fresh" or any(tensor.requires_grad for tensor in on_cpu):
            self.refuse(Cause.UPLOADS(op.label))
        elif op.downloads:
            return self._download(op)
        elif on_cpu:
            op = self._with_uploads(op, on_cpu)

        if (wait := op.wait) is not None:
            if internals.in_backward():
                self.refuse(Cause.WAITS_IN_BACKWARD(op.label))
            if capture is None:
                return self._read(op, wait, op.run)
            number, where = len(self.trace.reads), op.label + users_line()
            return self._read(op, wait, partial(capture.run_between_graphs, op, number, where))
        if capture is None:
            return op.run()
        if op.draws:
            capture.note_draw()
        try:
            return op.run()
        except RuntimeError as error:
            # It may only have failed for being captured. An eager call will tell.
            self.refuse(Cause.RECORDING_FAILED(first_line(error)))
            raise

    def _read(self, op: Op, wait: HostWait, run: Callable[[], Any]) -> Any:
        where, trace = op.label + users_line(), self.trace
        trace.uses_host = True
        if wait is HostWait.NUMBER and address_of(op.args[0]) in self._overflow_flags:
            wait = HostWait.TRUTH  # A GradScaler asks whether to skip the step.
        if wait is HostWait.NUMBER and not self._is_inside_torch:
            how = "waits for the GPU" if op.accelerators else "reads a tensor's values"
            self.note_escape(Cause.GIVES_NUMBER(f"{where} {how}"))
        outcome = "an error"
        try:
            outcome = outcome_of(result := run())
        except RuntimeError:
            self.note_escape(Cause.CAUGHT_ERROR(where))
            raise
        finally:
            trace.reads.append(Read(len(trace.operations) - 1, outcome, wait, self.branch, where))
        return result

    def _download(self, op: Op) -> Any:
        where = f"a copy to the CPU{users_line()}"
        reason = Cause.DOWNLOADS(where)
        needs_gradient = torch.is_grad_enabled() and any(t.requires_grad for t in op.tensors)
        if needs_gradient or internals.in_backward():
            self.refuse(reason)
        self.note_escape(reason)
        # Whatever follows may depend on these values, so no two calls can be compared from here on.
        position = len(self.trace.operations) - 1
        self.trace.reads.append(Read(position, object(), HostWait.NUMBER, self.branch, where))
        if self._capture is None:
            return op.run()
        with self._capture.paused(where):
            return op.run()

    def _with_uploads(self, op: Op, on_cpu: list[Tensor]) -> Op:
        """Return the operation with copies on the GPU in place of its tensors on the CPU."""
        uploads: dict[int, Tensor] = {}
        takes_data = op.is_copy or op.is_indexing or op.name == "where"
        for tensor in on_cpu:
            if varies := self._varies(tensor):
                self._note_varying_data()
            if tensor.dim() and not takes_data:
                self.refuse(Cause.UPLOADS_IN_KERNEL(op.label))
            if not varies and not takes_data:
                continue  # A kernel takes this number as an argument.
            if not takes_data and any(t.dtype in _HALVES for t in op.tensors if t is not tensor):
                # A number on the CPU keeps its precision, but a copy on the GPU would be rounded.
                self.note_escape(Cause.MIXES_PRECISIONS(op.label))
                continue
            if not varies:
                self.sign("a constant", digest_of(tensor))
            if self._capture is not None:
                uploads[id(tensor)] = self._capture.upload(op, tensor, varies=varies)
        return op.with_tensors(lambda tensor: uploads.get(id(tensor), tensor)) if uploads else op

    def _sign_op(self, op: Op, details: Any) -> Any:
        """Add the operation to the trace, and return a label that identifies its results."""
        if internals.in_backward():
            # Backward follows from forward, except for numbers that a custom Function brings in.
            # Its sums depend on the streams in use, so only those numbers are compared.
            self.trace.differentiates_twice |= torch.is_grad_enabled()
            self.trace.backward_nodes.add(internals.running_node_number())
            numbers = [repr(value) for value in op.named.values() if type(value) in (int, float)]
            if numbers and not op.operator.is_view:  # A compiled graph has its numbers in a list.
                self.sign(op.name, numbers)
            return "backward"
        if self.own_copy:
            return self._origins.of(op.tensors[0]) if op.tensors else None
        self.sign(op.name, details)
        return "step", len(self.trace.operations)

    def _note_results(
        self, op: Op, origin: Any, results: list[Tensor], known: set[Address]
    ) -> None:
        self._origins.made.update(map(id, results))
        for position, result in enumerate(results):
            if not is_plain(result):
                self.refuse(Cause.ODD_OPERAND(op.name))
            elif address_of(result) not in known:
                self._origins.note_origin(result, origin if self.own_copy else (origin, position))
