"""Replay modules under autograd: graphs for the forward and the backward, as one node."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import create_selective_checkpoint_contexts

from ...core import internals
from ...core.dispatch.memory import address_of
from ...core.each import Call
from ...core.reasons import Cause, Unreplayable
from ...core.runtime import blame
from ...core.runtime.generators import TorchGenerators
from ..graphs.recording import Recording
from ..graphs.workspace import Workspace
from ..guards.guards import Guards
from ..paths import Replayable
from ..replayer import Replayer
from ..results import Template, sign_result, with_tensors
from ..trace.observer import Observer
from ..trace.signature import Trace
from .aliases import swapped
from .backward import Backward, Pattern, gradients_of
from .recompute import Recomputation
from .saved import SavedTensors, release

# A replay's guards and copies cost the host about as much as this many operations.
_FEWEST_STEPS = 24
_MOST_RECOMPUTED = 3


class ModuleReplayer(Replayer):
    """Replays a function of some modules on one device, forward and backward."""

    def __init__(
        self,
        function: Callable[..., Any],
        modules: Mapping[str, nn.Module],
        device: torch.device,
        first_stream: int = 0,
        *,
        has_neighbours: bool = False,
    ) -> None:
        super().__init__(function)
        self.modules = modules
        self.device = device
        self._first_stream, self._has_neighbours = first_stream, has_neighbours
        self.workspace: Workspace | None = None

    def share_workspace(self, other: "ModuleReplayer") -> None:
        """Use the other's streams and pools, so that both backwards need the memory of one."""
        self.workspace = other.workspace = other._workspace()

    def _workspace(self) -> Workspace:
        return self.workspace or Workspace(self.device, first_stream=self._first_stream)

    def build_guards(self) -> Guards:
        return Guards(self.modules.items(), self.guards_cache.reads)

    def trace(self, call: Call, inputs: list[Tensor]) -> tuple[Any, Trace]:
        return _observe(Observer(inputs), self.function, call, inputs, self.device)

    def is_worth_many_recordings(self, trace: Trace) -> bool:
        return len(trace.operations) >= _FEWEST_STEPS

    def capture(self, call: Call, inputs: list[Tensor], guards: Guards, trace: Trace) -> Replayable:
        if create_selective_checkpoint_contexts.__code__ in guards.reads.codes:
            raise Unreplayable(Cause.SELECTIVE())
        self.workspace = self._workspace()
        self.workspace.serves_many_shapes |= self.cache.has_varied_shapes
        self.workspace.measure_work(trace, has_neighbours=self._has_neighbours)
        return RecordedForward(self.function, call, inputs, guards, trace, self.workspace)


def _observe(
    observer: Observer,
    function: Callable[..., Any],
    call: Call,
    inputs: list[Tensor],
    device: torch.device,
) -> tuple[Any, Trace]:
    first_node = internals.next_node_number()
    observer.trace.devices.add(device)
    with observer.watching():
        result = function(*call[0], **call[1])
    outputs = sign_result(observer, result)
    if observer.trace.ran_backward:
        observer.refuse(Cause.BACKWARD_IN_FORWARD())
    for node in filter(internals.is_python_node, blame.nodes_between(outputs, inputs, first_node)):
        if "Checkpoint" in node.name():  # Other libraries name theirs so too.
            observer.trace.is_reentrant, observer.trace.rewinds = True, observer.trace.draws
        # Numbers that a custom Function keeps for backward, such as an annealed weight.
        numbers = {k: repr(v) for k, v in vars(node).items() if isinstance(v, int | float)}
        if numbers:
            observer.trace.sign(node.name(), numbers)
    return result, observer.trace


class RecordedForward:
    """Replays a captured forward as one autograd node.

    Its pool holds the activations, and so serves no other forward until the backward has run.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        call: Call,
        tensors: list[Tensor],
        guards: Guards,
        expected: Trace,
        workspace: Workspace,
    ) -> None:
        differentiable = torch.is_grad_enabled()
        self.recording = recording = Recording(
            workspace, awaits_backward=differentiable, marks_states=expected.has_checkpoints
        )
        self._pool = recording.pool
        self._is_check = False
        self._expected, previous = expected, self._pool.latest()
        if previous is not None and previous._expected is expected:
            # This one's eager backward would need its memory beside that of the other's graph.
            self._pool.latest = lambda: None
        self._finish_previous()
        self._pool.generation += 1  # The capture may run, and overwrite activations.
        if self._pool.graphs and any("mm" in op.name for op in expected.operations):
            workspace.prepare_streams()
        self._written_inputs = sorted(expected.written_inputs)
        self._recomputed = 0  # Up 3 for a backward with create_graph=True, down 1 for others.
        parameters = [t for t in guards.tensors if t.requires_grad and differentiable]
        # Parameters have autograd nodes that are tied to the streams of earlier calls.
        aliases = [nn.Parameter(parameter.detach()) for parameter in parameters]
        saved = SavedTensors()
        self._recomputation = Recomputation(function, guards, expected, workspace.device)
        self._first_draws: TorchGenerators | None = TorchGenerators([workspace.device])

        with (
            swapped(guards.modules, parameters, aliases),
            recording.capturing(tensors) as stand_ins,
            saved.noting(),
        ):
            inputs = [
                stand_in.detach().requires_grad_(tensor.requires_grad and differentiable)
                for stand_in, tensor in zip(stand_ins, tensors, strict=True)
            ]
            fed = [x.clone() if i in self._written_inputs else x for i, x in enumerate(inputs)]
            if differentiable:
                self._recomputation.save_state(fed)
                recording.before_write = self._recomputation.save_also
            self._call = with_tensors(call, tensors, fed), fed
            observer = Observer(fed, recording, expected=expected)
            result, self.trace = _observe(observer, function, *self._call, workspace.device)
            self._result = Template(result)
            # What the function wrote to its inputs leaves as further outputs.
            outputs = self._result.tensors + [fed[index] for index in self._written_inputs]
            reached = _leaves_of(outputs)
            # A custom Function that uses weights which autograd does not see has its own backward.
            hides_weights = bool(reached) and not reached.keys() >= self.trace.in_functions.keys()
            is_reentrant = self.trace.is_reentrant or hides_weights
            self._reentered = parameters if is_reentrant else []
            self._refuse_hooks_of_reentered()
            if is_reentrant:
                reached |= self.trace.in_functions
            self._refuse_surprises(expected, observer, reached, [*inputs, *aliases], outputs)
            self._feeding = blame.feeding_others(self._result.tensors)
            outputs = [internals.view_without_base(output) for output in outputs]

        recording.keep_outputs(outputs)
        recording.written = list(self.trace.written.values())
        recording.host.note_use(inputs)  # Backward may read them.
        self._recomputation.draws |= self.trace.draws
        self._result.hold(outputs[: len(self._result.tensors)])
        used = [index for index, alias in enumerate(aliases) if id(alias) in reached]
        self._parameters = [parameters[index] for index in used]
        self._unused_inputs = [i for i, leaf in enumerate(inputs) if id(leaf) not in reached]
        self._differentiable = bool(reached)
        leaves = inputs + [aliases[index] for index in used]
        # An inner backward repeats the forward, and gives gradients to the modules' parameters.
        swap = partial(swapped, guards.modules, parameters, aliases) if is_reentrant else None
        self._backward = Backward(recording, guards, self.trace, leaves, swap)
        addresses = set(map(address_of, saved.tensors))
        self._saved = [tensor for tensor in guards.tensors if address_of(tensor) in addresses]
        held = *saved.tensors, *outputs
        saved.end_capture(self.trace)
        release(recording, [tensor for tensor in held if not observer.outlasts_call(tensor)])

    def _refuse_surprises(
        self,
        expected: Trace,
        observer: Observer,
        reached: dict[int, Tensor],
        known_leaves: list[Tensor],
        outputs: list[Tensor],
    ) -> None:
        """Raise if the capture wrote to unexpected inputs, or used an unknown autograd leaf."""
        self.trace.raise_if_refused()
        if not self.trace.written_inputs <= expected.written_inputs:
            raise Unreplayable(Cause.WRITES_ARGUMENT(" on some calls only"))
        trace = self.trace
        is_in_reach = len(self.recording.segments) == 1 and observer.can_rewind
        is_in_reach &= expected.has_checkpoints
        if trace.rewinds and reached and not is_in_reach:
            raise Unreplayable(Cause.REWINDS_TOO_FAR("a draw", ""))
        hooks = internals.gradient_hooks, internals.accumulation_hooks, internals.accumulator_hooks
        # Those would fire inside the replay's node, and so after the caller's own.
        on_results = any(map(internals.tensor_hooks, outputs))
        if trace.registers_hooks and (on_results or any(any(of(known_leaves)) for of in hooks)):
            raise Unreplayable(Cause.REGISTERS_HOOK())
        strangers = reached.keys() - map(id, known_leaves)
        # Nobody can ask for the gradient of a leaf that the call makes and keeps to itself.
        private = {key for key in strangers if observer.has_made(reached[key])}
        private -= set(map(id, outputs))
        if strangers - private or (private and len(private) == len(reached)):
            raise Unreplayable(Cause.FOREIGN_LEAF())

    def _refuse_hooks_of_reentered(self) -> None:
        weights = self._reentered
        if any(internals.gradient_hooks(weights)) or any(internals.accumulation_hooks(weights)):
            raise Unreplayable(Cause.REENTRANT_HOOK())

    def is_ready(self) -> bool:
        if self._reentered:
            self._refuse_hooks_of_reentered()
        if is_free := not self._pool.is_busy:
            self._finish_previous()
        if self._backward.checks.fallback_reason is not None:
            raise Unreplayable(self._backward.checks.fallback_reason)
        if self._recomputed > _MOST_RECOMPUTED:
            raise Unreplayable(Cause.DIFFERENTIATED_TWICE(general=True))
        return is_free

    def _finish_previous(self) -> None:
        """Capture the backward of the pool's latest forward, while its activations are there."""
        previous, self._pool.latest = self._pool.latest(), lambda: None
        if previous is not None and previous._backward.awaits_capture:
            with torch.inference_mode(False):
                previous._backward.capture_next()

    def check_against(self, held: "RecordedForward") -> None:
        self._backward.checks, self._is_check = held._backward.checks, True

    def __call__(self, call: Call, tensors: list[Tensor]) -> Any:
        if not self._differentiable:
            with torch.no_grad():
                outputs: Sequence[Tensor] = self.run_forward(tensors)
        else:
            inputs = list(tensors)
            for index in self._written_inputs:
                inputs[index] = inputs[index].clone()  # Autograd keeps the value before the write.
            for index in self._unused_inputs:
                inputs[index] = inputs[index].detach()
            outputs = _apply_replay(self, len(inputs), *inputs, *self._parameters)
            if not self._is_check and not self.trace.escapes:
                self._pool.latest = weakref.ref(self)
        count = len(self._result.tensors)
        for index, value in zip(self._written_inputs, outputs[count:], strict=True):
            tensors[index].copy_(value)
        return self._result.fill(outputs[:count])

    def random_state(self) -> TorchGenerators | None:
        """Return the generators' state at the start of this call, before any capture moved them."""
        first, self._first_draws = self._first_draws, None
        return first or self._recomputation.random_state()

    def run_forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        self._pool.generation += 1
        return tuple(self.recording.replay(inputs))

    def begin_use(self, ctx: Any, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        """Save what backward needs in ``ctx``, and reserve the pool while a backward may come."""
        sentinel = torch.empty(0, device="cpu")
        ctx.save_for_backward(sentinel, *inputs)
        ctx.pending = self._pool.pending = weakref.ref(sentinel)
        ctx.replayed, ctx.generation, ctx.spent = self, self._pool.generation, set()
        ctx.feeding = [weakref.ref(outputs[index]) for index in self._feeding]
        ctx.versions = list(map(internals.version, self._saved))

    def run_backward(self, ctx: Any, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
        pattern: Pattern = tuple(i for i, gradient in enumerate(gradients) if gradient is not None)
        if ctx.pending() is None and not ctx.spent.isdisjoint(pattern):
            _ = ctx.saved_tensors  # Raises torch's own error about a second backward.
        ctx.spent.update(pattern)
        if ctx.generation != self._pool.generation:
            raise RuntimeError(
                "this backward comes after an earlier one through another output of the same "
                "static branch, and after a later forward, which has reused its activations.\n"
                "Pass retain_graph=True to the earlier backward."
            )
        if ctx.versions != list(map(internals.version, self._saved)):
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                "inplace operation: a weight of a static branch changed after its forward."
            )
        for output in (reference() for reference in ctx.feeding):
            if output is not None and (output.retains_grad or internals.tensor_hooks(output)):
                raise RuntimeError(
                    "an output of a static branch has a hook or retains its gradient, but another "
                    "output is computed from it, and a replay cannot show that part of its "
                    "gradient.\nUse static=False to look at it."
                )
        present = [gradient for gradient in gradients if gradient is not None]
        self._recomputed = max(0, self._recomputed + (3 if torch.is_grad_enabled() else -1))
        if not torch.is_grad_enabled():
            return self._backward(pattern, present, ctx.random_state)

        # With create_graph=True, gradients need a history that leads to the real tensors.
        inputs = list(ctx.saved_tensors[1:])
        with self.recording.workspace.turn():
            outputs, leaves = self._recomputation.run(
                self._call, inputs, self._parameters, ctx.random_state, self.recording.outputs
            )
        return gradients_of([outputs[i] for i in pattern], leaves, present, create_graph=True)


class _Replay(torch.autograd.Function):
    """The autograd node of a ``RecordedForward``."""

    @staticmethod
    def forward(ctx: Any, replayed: RecordedForward, count: int, *tensors: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.random_state = replayed.random_state()
        outputs = replayed.run_forward(tensors[:count])
        pairs = zip(outputs, replayed.recording.outputs, strict=True)
        ctx.mark_non_differentiable(*(new for new, old in pairs if not old.requires_grad))
        replayed.begin_use(ctx, tensors[:count], outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        return None, None, *ctx.replayed.run_backward(ctx, gradients)


_apply_replay = internals.direct_apply(_Replay)


def _leaves_of(outputs: list[Tensor]) -> dict[int, Tensor]:
    """Return, by id, the leaf tensors that a backward from the outputs would give a gradient."""
    variables = [n.variable for n in blame.nodes_between(outputs) if hasattr(n, "variable")]
    return {id(t): t for t in (*variables, *outputs) if t.is_leaf and t.requires_grad}
