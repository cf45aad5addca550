"""A recording that autograd can differentiate: graphs for forward and backward, as one node."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import internals, trees
from ..each import Call
from ..observe import Observer
from ..placement import is_plain
from ..runtime import blame
from ..trace import Address, Obstacle, Trace, Unreplayable, address_of
from .aliases import swapped
from .backward import Backward, Pattern, gradients_of
from .graph import Graph, Workspace, copy_into, stand_ins
from .guards import Snapshot
from .recompute import Recomputation
from .replayer import Replayer, sign_result, with_tensors


class ModuleReplayer(Replayer):
    """Replays a function of some modules on one device, forward and backward."""

    def __init__(
        self,
        function: Callable[..., Any],
        modules: Mapping[str, nn.Module],
        device: torch.device,
        first_stream: int = 0,
    ) -> None:
        super().__init__(function)
        self.modules = modules
        self.device = device
        self._first_stream = first_stream

    def take_snapshot(self) -> Snapshot:
        return Snapshot(self.modules.items())

    def observe(self, call: Call, inputs: list[Tensor]) -> tuple[Any, Trace]:
        return _observe(self.function, call, inputs, self.device, strict=False)

    def record(
        self, call: Call, inputs: list[Tensor], snapshot: Snapshot, trace: Trace
    ) -> "Recording":
        workspace = Workspace(self.device, self._first_stream)
        return Recording(self.function, call, inputs, snapshot, trace, workspace)


def _observe(
    function: Callable[..., Any],
    call: Call,
    inputs: list[Tensor],
    device: torch.device,
    *,
    strict: bool,
) -> tuple[Any, Trace]:
    observer, first_node = Observer(inputs, strict=strict), internals.next_node_number()
    observer.trace.devices.add(device)
    with observer.watching():
        result = function(*call[0], **call[1])
    outputs = sign_result(observer, result)
    if observer.trace.ran_backward:
        observer.refuse("it calls backward or autograd.grad in its forward")
    for node in filter(internals.is_python_node, blame.nodes_between(outputs, inputs, first_node)):
        if node.name() == "CheckpointFunctionBackward":
            observer.refuse("it uses reentrant checkpointing; pass use_reentrant=False")
        # Numbers that a custom Function keeps for backward, such as an annealed weight.
        numbers = {k: repr(v) for k, v in vars(node).items() if isinstance(v, int | float)}
        if numbers:
            observer.trace.sign(node.name(), numbers)
    return result, observer.trace


class Recording:
    """One kind of call, captured. It serves one forward at a time, until its backward is over."""

    def __init__(
        self,
        function: Callable[..., Any],
        call: Call,
        tensors: list[Tensor],
        snapshot: Snapshot,
        expected: Trace,
        workspace: Workspace,
    ) -> None:
        self.generation = 0
        self._workspace = workspace
        self._graph = Graph(workspace, draws=expected.draws)
        self._pending: Callable[[], Any] = lambda: None
        self._written_inputs = sorted(expected.written_inputs)
        differentiable = torch.is_grad_enabled()
        parameters = [t for t in snapshot.tensors if t.requires_grad and differentiable]
        # Parameters have autograd nodes that are tied to the streams of earlier calls.
        aliases = [nn.Parameter(parameter.detach()) for parameter in parameters]
        saved: set[Address] = set()
        self.recomputation = Recomputation(function, snapshot, expected, workspace.device)

        with swapped(snapshot, parameters, aliases), self._graph.capture(), _noting_saved(saved):
            self._inputs = stand_ins(tensors)
            inputs = [
                stand_in.detach().requires_grad_(tensor.requires_grad and differentiable)
                for stand_in, tensor in zip(self._inputs, tensors, strict=True)
            ]
            fed = [x.clone() if i in self._written_inputs else x for i, x in enumerate(inputs)]
            if differentiable:
                self.recomputation.save_state()
            self._call = with_tensors(call, tensors, fed), fed
            self._result, self.trace = _observe(
                function, *self._call, workspace.device, strict=True
            )
        self.trace.confirm(expected)

        self._returned = trees.tensors_in(self._result)
        # What the function wrote to its inputs leaves as further outputs.
        self.outputs = self._returned + [fed[index] for index in self._written_inputs]
        reached = _leaves_of(self.outputs)
        if reached - {id(leaf) for leaf in (*inputs, *aliases)}:
            reason = "it uses a tensor that needs a gradient but is not one of its parameters"
            raise Unreplayable(Obstacle(None, reason))
        used = [index for index, alias in enumerate(aliases) if id(alias) in reached]
        self._parameters = [parameters[index] for index in used]
        self._unused_inputs = [i for i, leaf in enumerate(inputs) if id(leaf) not in reached]
        self._feeding = _feeding_others(self._returned)
        self._differentiable = bool(reached)
        self._backward = Backward(workspace, self.outputs, inputs + [aliases[i] for i in used])
        self._saved = [t for t in snapshot.tensors if address_of(t) in saved]
        self._written = list(self.trace.written.values())

    def is_ready(self) -> bool:
        if self._pending() is not None:
            return False
        self._backward.capture_next()
        return True

    def recheck(self) -> None:
        self._backward.is_due = True

    def __call__(self, tensors: list[Tensor]) -> Any:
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
        count = len(self._returned)
        for index, value in zip(self._written_inputs, outputs[count:], strict=True):
            tensors[index].copy_(value)
        return with_tensors(self._result, self._returned, outputs[:count])

    def run_forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        self.generation += 1
        with self._workspace.turn():
            copy_into(self._inputs, inputs)
            self._graph.segments[0].replay()
            if self._written:
                torch.autograd.graph.increment_version(self._written)
            return tuple(output.clone() for output in self.outputs)

    def begin_use(self, ctx: Any, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        """Stay busy for as long as autograd may come back to this node."""
        sentinel = torch.empty(0, device="cpu")
        ctx.save_for_backward(sentinel, *inputs)
        ctx.pending = self._pending = weakref.ref(sentinel)
        ctx.recording, ctx.generation, ctx.spent = self, self.generation, set()
        ctx.feeding = [weakref.ref(outputs[index]) for index in self._feeding]
        ctx.versions = list(map(internals.version, self._saved))

    def run_backward(self, ctx: Any, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
        pattern: Pattern = tuple(i for i, gradient in enumerate(gradients) if gradient is not None)
        if ctx.pending() is None and not ctx.spent.isdisjoint(pattern):
            _ = ctx.saved_tensors  # Raises torch's own error about a second backward.
        ctx.spent.update(pattern)
        if ctx.generation != self.generation:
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
        if not torch.is_grad_enabled():
            return self._backward(pattern, present)

        # With create_graph=True, gradients need a history that leads to the real tensors.
        inputs = list(ctx.saved_tensors[1:])
        with self._workspace.turn():
            outputs, leaves = self.recomputation.run(
                self._call, inputs, self._parameters, ctx.random_state, self.outputs
            )
        return gradients_of([outputs[i] for i in pattern], leaves, present, create_graph=True)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recording: Recording, count: int, *tensors: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.random_state = recording.recomputation.random_state()
        outputs = recording.run_forward(tensors[:count])
        pairs = zip(outputs, recording.outputs, strict=True)
        ctx.mark_non_differentiable(*(new for new, old in pairs if not old.requires_grad))
        recording.begin_use(ctx, tensors[:count], outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        return None, None, *ctx.recording.run_backward(ctx, gradients)


_apply_replay = internals.direct_apply(_Replay)


def _feeding_others(outputs: list[Tensor]) -> list[int]:
    """Return the indices of the outputs from which another output is computed."""
    below = {earlier for node in blame.nodes_between(outputs) for earlier in node.next_functions}
    return [i for i, t in enumerate(outputs) if t.grad_fn and (t.grad_fn, t.output_nr) in below]


def _leaves_of(outputs: list[Tensor]) -> set[int]:
    """Return the ids of the tensors that a backward from these would give a gradient."""
    variables = [
        node.variable for node in blame.nodes_between(outputs) if hasattr(node, "variable")
    ]
    return {
        id(tensor) for tensor in (*variables, *outputs) if tensor.is_leaf and tensor.requires_grad
    }


def _noting_saved(saved: set[Address]) -> Any:
    """Note which memory backward will read. Hooks also turn off autograd's check for later writes,
    which a graph that is refilled on every call would fail."""

    def pack(tensor: Tensor) -> Tensor:
        if is_plain(tensor):
            saved.add(address_of(tensor))
        return tensor.detach()

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor)
