"""Tape a branch's forward for fusion, and then a backward for each output on dummy gradients."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...core import internals, trees
from ...core.dispatch.memory import address_of, is_dense
from ...core.dispatch.ops import Op, is_statistic
from ...core.dispatch.tracer import on_this_thread, traced_by
from ...core.each import Call
from ...core.placement import weights_of
from ...core.reasons import Cause, FallbackReason, Unreplayable
from ...core.runtime import blame
from ...core.runtime.generators import generator_states
from ...core.runtime.observation import own_copies
from ...core.state.reads import Reads
from ...core.state.snapshot import Snapshot
from ...core.state.walker import Place, Walk, name_of
from ..results import with_tensors
from .numbers import numbers_of
from .tape import EMPTY, FusionTape, View
from .taping import Groups, TapedCall, Taping

_MOST_BACKWARDS = 4


class Backwards(NamedTuple):
    """Locates the backward passes on a branch's tape. Their incoming gradients are its last inputs.

    Attributes:
        ends: Where the forward ends among the operations, and then each backward.
        differentiable: The outputs that have a backward.
        leaves: The positions, among inputs and externals, of the tensors that get gradients.
    """

    ends: tuple[int, ...]
    differentiable: tuple[int, ...]
    leaves: tuple[int, ...]

    def sections_of(self, tape: FusionTape) -> list[FusionTape]:
        """Split the tape into the forward and each backward, whose outputs are the gradients.

        The forward's outputs end with the buffers that backwards read, which are their externals.
        """
        count = len(tape.inputs) - len(self.differentiable)
        forward, backwards = tape.operations[: self.ends[0]], []
        early = {view.buffer for operation in forward for view in operation.views()} - {EMPTY}
        early.update(view.buffer for view in (*tape.inputs[:count], *tape.externals))
        for number, incoming in enumerate(tape.inputs[count:]):
            outputs = list(filter(None, self.gradients_of(tape, number)))
            operations = tape.operations[self.ends[number] : self.ends[number + 1]]
            ends: Any = {"inputs": [incoming], "outputs": outputs, "gradients": []}
            backwards.append(replace(tape, operations=operations, **ends))
        read = [view for part in backwards for op in part.operations for view in op.operands()]
        read += [view for part in backwards for view in part.outputs]
        saved = [tape.buffers[buffer] for buffer in sorted(early & {view.buffer for view in read})]
        ends = {"inputs": tape.inputs[:count], "outputs": tape.outputs + saved, "gradients": []}
        first = replace(tape, operations=forward, **ends)
        return [first, *(replace(part, externals=saved) for part in backwards)]

    def gradients_of(self, tape: FusionTape, number: int) -> list[View | None]:
        return tape.gradients[number * len(self.leaves) : (number + 1) * len(self.leaves)]


@dataclass
class TapedBranch(TapedCall):
    """A branch's taped call. ``is_confirmed`` says whether it matched an earlier call's tape."""

    backwards: Backwards
    reads: Reads
    is_confirmed: bool


def tape_branch(
    branch: nn.Module, call: Call, earlier: TapedBranch | None, groups: Groups
) -> tuple[Any, TapedBranch | FallbackReason]:
    """Call the branch, and return its result with its tape, or with why it cannot be fused."""
    if any(isinstance(m, nn.TransformerEncoder) and not m.training for m in branch.modules()):
        # Under a function mode it leaves its fast path, which also zeroes the padding.
        return branch(*call[0], **call[1]), Cause.USES("nn.TransformerEncoder in eval mode", "")
    weights, tensors = weights_of(branch), trees.tensors_in(call)
    device = weights[0].device
    with own_copies():  # A backward that ends at these fires no hook of the caller's tensors.
        inputs = [x.view_as(x) if is_dense(x.shape, x.stride()) else x.clone() for x in tensors]
    with internals.without_dispatch_modes():
        incoming = _gradients_like(earlier.tape.inputs[len(inputs) :], device) if earlier else []
    taping, reads = Taping(device, inputs, weights, earlier, incoming), Reads()
    saved_hooks, generators = internals.saved_tensor_hooks(), generator_states([device])
    # The caller may use what the branch leaves, and undo it before any guard looks.
    walk = earlier and Walk([(branch, Place(None, name_of(branch)))], earlier.reads)
    state = Snapshot(walk.state if walk else ())

    def on_op(op: Op) -> Any:
        if internals.saved_tensor_hooks() != saved_hooks or internals.in_backward():
            taping.refuse(Cause.USES("checkpointing or a backward of its own"))
        return taping.on_op(op)

    first_node = internals.next_node_number()
    watching = taping.watching(on_op, sees_reads=True, unrolls=True)
    with on_this_thread(), watching, reads.watching():
        arguments = trees.Substitution(call, dict(zip(map(id, tensors), inputs, strict=True)))
        result = branch(*arguments.tree[0], **arguments.tree[1])
        changes_arguments = arguments.write_back()
    outputs = trees.tensors_in(result)
    for alias, tensor, view in zip(inputs, tensors, taping.tape.inputs, strict=True):
        if view.buffer in taping.tape.written or alias.shape != tensor.shape:
            taping.refuse(Cause.WRITES_ARGUMENT())
            if address_of(alias) != address_of(tensor):
                tensor.copy_(alias)
    if what := _odd_use(tensors, inputs, outputs, weights, first_node):
        taping.refuse(Cause.USES(what, ""))
    if generators != generator_states([device]):
        taping.refuse(Cause.DRAWS())
    if place := state.change():
        taping.refuse(Cause.CHANGES_ITSELF(place.path, reads.line_of(place.name, is_write=True)))
    if changes_arguments:
        taping.refuse(Cause.CHANGES_ARGUMENTS())

    with internals.without_dispatch_modes(), internals.without_function_modes():
        backwards, gradients = _tape_backwards(taping, inputs, outputs, weights)
        _refuse_used_state(taping)
        key = backwards, repr(numbers_of(taping.tape))  # Branches cannot differ in numbers.
        try:
            taped = taping.finish(groups, result, gradients, key=key)
        except Unreplayable as error:
            return result, error.fallback_reason
        # The group keeps the result's containers, and must keep no activation alive.
        stand_ins = [torch.empty(0, device="cpu") for _ in outputs]
        taped.group.result = with_tensors(result, outputs, stand_ins)
    reason = taped.group.refusal or taping.change
    return result, reason or TapedBranch(
        taped.group, taped.tape, taped.externals, backwards, reads, earlier is not None
    )


def _odd_use(
    arguments: Sequence[Tensor],
    inputs: list[Tensor],
    outputs: list[Tensor],
    weights: list[Tensor],
    first_node: int,
) -> str | None:
    """Describe a use of arguments, weights or autograd that rules out fusion, or return None."""
    upstream = {id(getattr(node, "variable", None)) for node in blame.nodes_between(inputs)}
    if len(set(map(address_of, arguments))) < len(arguments):
        return "arguments that share memory"
    if not upstream.isdisjoint(map(id, weights)):  # Its backward would go on past the arguments.
        return "an argument that was computed from its own weights"
    if any(map(internals.is_python_node, blame.nodes_between(outputs, inputs, first_node))):
        return "an autograd.Function of its own"
    return "one output to compute another" if blame.feeding_others(outputs, first_node) else None


def _gradients_like(forms: Sequence[View | Tensor], device: torch.device) -> list[Tensor]:
    """Return tensors of these shapes and dtypes with irregular values, without a random draw."""
    counts = [torch.arange(torch.Size(form.shape).numel(), device=device) for form in forms]
    pairs = zip(counts, forms, strict=True)
    return [(count + 1.0).sin().to(form.dtype).view(form.shape) for count, form in pairs]


def _tape_backwards(
    taping: Taping, inputs: list[Tensor], outputs: list[Tensor], weights: list[Tensor]
) -> tuple[Backwards, list[Tensor | None]]:
    """Tape a backward for each output, so that an unused output never stands in as zeros."""
    tape, sources, gradients = taping.tape, [*inputs, *taping.externals], list[Tensor | None]()
    differentiable = tuple(i for i, output in enumerate(outputs) if output.requires_grad)
    positions = tuple(i for i, x in enumerate(sources) if x.requires_grad and differentiable)
    leaves, known = [sources[i] for i in positions], set(map(id, (*inputs, *weights)))
    if not known.issuperset(map(id, leaves)) or (differentiable and not leaves):
        taping.refuse(Cause.FOREIGN_LEAF())
    if any(internals.gradient_hooks(leaves)):
        taping.refuse(Cause.HAS_HOOK("a weight or an argument"))
    if len(differentiable) > _MOST_BACKWARDS or any(outputs[i].is_leaf for i in differentiable):
        taping.refuse(Cause.USES("too many outputs, or a weight as an output", ""))
    ends, externals, written = [len(tape.operations)], len(taping.externals), set(tape.written)
    first_buffer = len(tape.buffers)
    for index in () if taping.refusal else differentiable:
        (incoming,) = _gradients_like([outputs[index]], tape.device)
        taping.add_input(incoming)
        with (
            on_this_thread(),
            torch.autocast(tape.device.type, enabled=False),
            traced_by(taping.on_op),
        ):
            options: Any = {"retain_graph": True, "allow_unused": True}
            gradients += torch.autograd.grad(outputs[index], leaves, incoming, **options)
        ends.append(len(tape.operations))
    if len(taping.externals) > externals or any(b < first_buffer for b in tape.written - written):
        taping.refuse(Cause.BACKWARD_WRITES())
    return Backwards(tuple(ends), differentiable, positions), gradients


def _refuse_used_state(taping: Taping) -> None:
    """Refuse to fuse a call that reads state it writes, as a second derivative would rerun it."""
    written = taping.tape.written & {view.buffer for view in taping.tape.externals}
    for operation in taping.tape.operations:
        for name, value in operation.arguments.items():
            views = [leaf for leaf in trees.leaves(value, (View,)) if isinstance(leaf, View)]
            is_updated = operation.arguments.get("training", True) and is_statistic(name)
            is_counted = (operation.name, name) == ("add_", "self")
            if any(view.buffer in written for view in views) and not (is_updated or is_counted):
                taping.refuse(Cause.USES("state that it also writes", operation.line))
