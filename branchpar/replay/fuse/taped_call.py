"""Tape one real call of a module, with a backward for each of its outputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from ...core import internals, trees
from ...core.dispatch.memory import address_of, is_dense
from ...core.dispatch.ops import Op, is_statistic
from ...core.dispatch.tracer import FunctionTracer, on_this_thread, traced_by
from ...core.placement import weights_of
from ...core.reasons import Cause, FallbackReason
from ...core.runtime import blame
from ...core.runtime.generators import generator_states
from ...core.runtime.observation import unsigned
from ...core.state.reads import Reads
from ...core.state.snapshot import Snapshot
from ...core.state.walker import Place, Walk, name_of
from .recorder import Recorder
from .recurrent import unrolled
from .tape import EMPTY, FusionTape, View
from .tape_check import TapeCheck

_MOST_BACKWARDS = 4


@dataclass
class TapedCall:
    """The tape's inputs are the call's, and then a gradient for each differentiable output.

    Attributes:
        ends: Where the forward ends among the operations, and then each backward.
        differentiable: The outputs that have a backward.
        leaves: What each backward gives a gradient, by position among inputs and externals.
    """

    tape: FusionTape
    externals: list[Tensor]
    refusal: FallbackReason | None = None
    ends: list[int] = field(default_factory=list)
    differentiable: list[int] = field(default_factory=list)
    leaves: list[int] = field(default_factory=list)
    reads: Reads = field(default_factory=Reads)

    @property
    def signature(self) -> tuple[Any, ...]:
        return self.tape.signature, *self.ends, None, *self.differentiable, None, *self.leaves

    def sections(self) -> list[FusionTape]:
        """Return tapes for the forward and each backward. They give all their results as outputs.

        The forward's end with the buffers that backwards read, which are those tapes' externals.
        """
        tape, count = self.tape, len(self.tape.inputs) - len(self.differentiable)
        forward, backwards = tape.operations[: self.ends[0]], []
        early = {view.buffer for own in forward for view in own.views()} - {EMPTY}
        early.update(view.buffer for view in (*tape.inputs[:count], *tape.externals))
        for number, incoming in enumerate(tape.inputs[count:]):
            outputs = list(filter(None, self.gradients_of(number)))
            operations = tape.operations[self.ends[number] : self.ends[number + 1]]
            ends: Any = {"inputs": [incoming], "outputs": outputs, "gradients": []}
            backwards.append(replace(tape, operations=operations, **ends))
        read = [view for own in backwards for op in own.operations for view in op.operands()]
        read += [view for own in backwards for view in own.outputs]
        saved = [tape.buffers[buffer] for buffer in sorted(early & {own.buffer for own in read})]
        ends = {"inputs": tape.inputs[:count], "outputs": tape.outputs + saved, "gradients": []}
        first = replace(tape, operations=forward, **ends)
        return [first, *(replace(own, externals=saved) for own in backwards)]

    def gradients_of(self, number: int) -> list[View | None]:
        return self.tape.gradients[number * len(self.leaves) : (number + 1) * len(self.leaves)]


def tape_call(
    module: nn.Module,
    run: Callable[[list[Tensor]], Any],
    given: Sequence[Tensor],
    earlier: TapedCall | None,
    *,
    verifies: bool,
) -> tuple[Any, TapedCall]:
    """Return ``run(tensors)``, with all its effects and no others, and its tape.

    ``earlier`` is what the same call gave before. With ``verifies``, its tape has to repeat this.
    """
    weights, hooks = weights_of(module), internals.hooks_registered()
    device, saved_hooks = weights[0].device, internals.saved_tensor_hooks()
    with unsigned():  # A backward that ends at these fires no hook of the caller's tensors.
        inputs = [x.view_as(x) if is_dense(x.shape, x.stride()) else x.clone() for x in given]
    recorder = Recorder(device, inputs, weights)
    taped = TapedCall(recorder.tape, recorder.externals)
    with internals.without_dispatch_modes():
        incoming = _gradients_like(earlier.tape.inputs[len(inputs) :], device) if earlier else []
        checked = earlier if verifies else None
        check = checked and TapeCheck(checked.tape, inputs + incoming, checked.externals)
    generators = generator_states([device])
    # The caller may use what the module leaves, and undo it before any guard looks.
    walk = earlier and Walk([(module, Place(None, name_of(module)))], earlier.reads)
    state = Snapshot(walk.state if walk else ())

    def on_op(op: Op) -> Any:
        if internals.saved_tensor_hooks() != saved_hooks or internals.in_backward():
            recorder.refuse(Cause.USES("checkpointing or a backward of its own"))
        return recorder.on_op(op)

    first_node = internals.next_node_number()
    with (
        on_this_thread(),
        FunctionTracer(recorder.on_function),
        FunctionTracer(unrolled),
        traced_by(on_op, sees_compiled_code=False),
        taped.reads.watching(),
    ):
        result = run(inputs)
    outputs = trees.tensors_in(result)
    for own, tensor, view in zip(inputs, given, recorder.tape.inputs, strict=True):
        if view.buffer in recorder.tape.written or own.shape != tensor.shape:
            recorder.refuse(Cause.WRITES_ARGUMENT())
            if address_of(own) != address_of(tensor):
                tensor.copy_(own)
    if what := _odd_use(given, inputs, outputs, weights, first_node):
        recorder.refuse(Cause.USES(what, ""))
    if hooks != internals.hooks_registered():
        recorder.refuse(Cause.REGISTERS_HOOK())
    if generators != generator_states([device]):
        recorder.refuse(Cause.DRAWS())
    if place := state.change():
        line = taped.reads.line_of(place.name, is_write=True)
        recorder.refuse(Cause.CHANGES_ITSELF(place.path, line))

    with internals.without_dispatch_modes(), internals.without_function_modes():
        gradients = _tape_backwards(recorder, taped, inputs, outputs, weights)
        recorder.close(outputs, gradients)
        taped.refusal = recorder.refusal or _why_unfit(taped)
        if earlier and check and not taped.refusal and taped.signature == earlier.signature:
            taped.refusal = check.objection(outputs, gradients)
    return result, taped


def _odd_use(
    given: Sequence[Tensor],
    inputs: list[Tensor],
    outputs: list[Tensor],
    weights: list[Tensor],
    first_node: int,
) -> str | None:
    """Name what one autograd node for all modules could not repeat."""
    upstream = {id(getattr(node, "variable", None)) for node in blame.nodes_between(inputs)}
    if len(set(map(address_of, given))) < len(given):
        return "arguments that share memory"
    if not upstream.isdisjoint(map(id, weights)):  # Its backward would go on past the arguments.
        return "an argument that was computed from its own weights"
    if any(map(internals.is_python_node, blame.nodes_between(outputs, inputs, first_node))):
        return "an autograd.Function of its own"
    return "one output to compute another" if blame.feeding_others(outputs, first_node) else None


def _gradients_like(forms: Sequence[Any], device: torch.device) -> list[Tensor]:
    """Return irregular values, without a draw."""
    counts = [torch.arange(torch.Size(own.shape).numel(), device=device) for own in forms]
    pairs = zip(counts, forms, strict=True)
    return [(count + 1.0).sin().to(own.dtype).view(own.shape) for count, own in pairs]


def _tape_backwards(
    recorder: Recorder,
    taped: TapedCall,
    inputs: list[Tensor],
    outputs: list[Tensor],
    weights: list[Tensor],
) -> list[Tensor | None]:
    """One for each output, so that an unused output never stands in as zeros."""
    sources, gradients = [*inputs, *recorder.externals], list[Tensor | None]()
    taped.ends.append(len(recorder.tape.operations))
    taped.differentiable = [i for i, own in enumerate(outputs) if own.requires_grad]
    taped.leaves = [
        i for i, own in enumerate(sources) if own.requires_grad and taped.differentiable
    ]
    leaves, own_ids = [sources[i] for i in taped.leaves], set(map(id, (*inputs, *weights)))
    if not own_ids.issuperset(map(id, leaves)) or (taped.differentiable and not leaves):
        recorder.refuse(Cause.FOREIGN_LEAF())
    if any(internals.gradient_hooks(leaves)):
        recorder.refuse(Cause.PARAMETER_HOOK())
    if len(taped.differentiable) > _MOST_BACKWARDS or any(
        outputs[i].is_leaf for i in taped.differentiable
    ):
        recorder.refuse(Cause.USES("too many outputs, or a weight as an output", ""))
    device, before = recorder.tape.device, (len(recorder.externals), set(recorder.tape.written))
    first_buffer = len(recorder.tape.buffers)
    for index in () if recorder.refusal else taped.differentiable:
        (incoming,) = _gradients_like([outputs[index]], device)
        recorder.add_input(incoming)
        with (
            on_this_thread(),
            torch.autocast(device.type, enabled=False),
            traced_by(recorder.on_op, sees_compiled_code=False),
        ):
            options: Any = {"retain_graph": True, "allow_unused": True}
            gradients += torch.autograd.grad(outputs[index], leaves, incoming, **options)
        taped.ends.append(len(recorder.tape.operations))
    written = recorder.tape.written - before[1]
    if len(recorder.externals) > before[0] or min(written, default=first_buffer) < first_buffer:
        recorder.refuse(Cause.BACKWARD_WRITES())
    return gradients


def _why_unfit(taped: TapedCall) -> FallbackReason | None:
    """A second derivative repeats the forward, so that may only update what no output reads."""
    tape = taped.tape
    written = tape.written & {view.buffer for view in tape.externals}
    for operation in tape.operations:
        for name, value in operation.arguments.items():
            views = [own for own in trees.leaves(value, (View,)) if isinstance(own, View)]
            is_updated = operation.arguments.get("training", True) and is_statistic(name)
            is_counted = (operation.name, name) == ("add_", "self")
            if any(own.buffer in written for own in views) and not (is_updated or is_counted):
                return Cause.USES("state that it also writes", operation.line)
    return None
