"""Run a model whose layers are on several devices, by moving each operation's tensors to one."""

import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...core import internals, trees
from ...core.dispatch.modes import FunctionTracer
from ...core.dispatch.ops import is_in_place, tensors_among
from ...core.each import Call
from ...core.objects import all_tensors, substitute, writes_to
from ...core.placement import CPU, is_accelerator, weights_of
from ...core.runtime import streams
from ...core.runtime.observation import current_observer, note_draws_out_of_reach
from ..checkpoints import moved_since, rewound_to, states_of
from ..execution.handover import join_after_backward
from .crossing import cross
from .early_copies import EarlyCopies, Route, counted_copy

# Their arguments stay put: they only give a shape or dtype, or are meant to be on other devices.
_CROSSING = {"to", "type_as", "copy_", "expand_as", "view_as", "reshape_as"}
_CROSSING |= {"broadcast_tensors", "atleast_1d", "atleast_2d", "atleast_3d"}  # They return views.
_CROSSING |= {"__get__", "__set__", "backward", "grad"}
_OTHER_ORDER = (
    "a checkpoint inside a spread model repeats its layers in another order, so their random "
    "draws cannot be repeated, and the gradients would be wrong.\n"
    "Use torch.utils.checkpoint, or put those layers on one device and call them there."
)
# Each device has an autograd thread, but repeats share the generators, so they take turns.
_repeat_lock = threading.RLock()


class SpreadModel:
    """Calls the methods of a model whose weights are on several devices.

    Args:
        ends_on: For a stage of a plan, the device that gets the results. Its copies then wait only
            for the sender.
    """

    def __init__(
        self, model: nn.Module, *, copies_early: bool = False, ends_on: torch.device | None = None
    ) -> None:
        self._model, self._copies_early, self._ends_on = model, copies_early, ends_on
        self._routes: dict[str, dict[Route, None]] = {}  # Those of each method's latest call.
        self.__name__ = type(model).__name__  # For warnings.

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.call("__call__", (args, kwargs))

    def call(self, name: str, call: Call) -> Any:
        """Call the model's method ``name``, moving tensors to each layer's device as needed."""
        weights, early = weights_of(self._model), None
        if internals.needs_plain_loop():
            mover = _TensorMover(set(map(id, weights)), (), sees_checkpoints=False)
        else:
            # In a CUDA graph, a copy waits only for its own tensor anyway.
            is_eager = current_observer() is None and not streams.is_capturing()
            if self._copies_early and is_eager:
                early = EarlyCopies(trees.tensors_in(call), self._routes.get(name, ()))
            accelerators = list(filter(is_accelerator, {weight.device for weight in weights}))
            mover = _TensorMover(set(map(id, weights)), accelerators, early)
            if self._ends_on is not None:
                mover.lanes = [torch.accelerator.current_stream(d.index) for d in accelerators]
                mover.copy = cross if is_eager else counted_copy
        with FunctionTracer(mover):
            result = getattr(self._model, name)(*call[0], **call[1])
        if early is not None:
            self._routes[name] = early.routes
        if self._ends_on is None:
            return result
        strays = [t for t in all_tensors(result) if t.device not in (self._ends_on, CPU)]
        copies = {id(tensor): mover.copy(tensor, self._ends_on) for tensor in strays}
        return substitute(result, copies) if copies else result

    def _users_state(self) -> tuple[Any, ...]:
        return (self._model,)


class _TensorMover:
    """The callback of a function mode, which moves the tensors of each call to one device.

    That is the device where the operation writes, or else that of the weight last used.

    Args:
        weights: The ids of the model's parameters and buffers.
        accelerators: The model's GPUs, whose random draws a checkpoint has to repeat.
        early: Copies of the call's inputs that were made beforehand.
        sees_checkpoints: Whether to hook into activation checkpoints, so that their repeats move
            tensors in the same way. Not under a compiler or a transform.

    Attributes:
        lanes: The streams that a plan has given the model, on which a repeat has to run too.
        copy: Copies a tensor to a device.
    """

    def __init__(
        self,
        weights: Collection[int],
        accelerators: Sequence[torch.device],
        early: EarlyCopies | None = None,
        *,
        sees_checkpoints: bool = True,
    ) -> None:
        self.weights, self.accelerators, self._early = weights, accelerators, early
        self.device: torch.device | None = None
        self.weights_used: list[int] = []
        self.lanes: list[torch.Stream] = []
        self.copy = counted_copy
        self._sees_checkpoints = sees_checkpoints
        if sees_checkpoints:  # A checkpoint around the whole call reruns the wrapper itself.
            self._outer_hooks = internals.saved_tensor_hooks()
            self._outer_functions = dict(_running_functions())

    def __call__(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._sees_checkpoints and internals.may_be_checkpointed():
            self._join_checkpoints()
        name = getattr(function, "__name__", "")
        written = _written_by(name, args, kwargs)
        if self._early is not None:
            self._early.drop_if_exposed(function, args, written)
        if name in _CROSSING:
            return function(*args, **kwargs)
        # A number on the CPU may meet any device, and the lengths of sequences have to stay there.
        tensors = tensors_among([*args, *kwargs.values()])
        tensors = [t for t in tensors if not t.is_cpu or (t.dim() and not _is_lengths(name, t))]
        if weights := [tensor for tensor in tensors if id(tensor) in self.weights]:
            weight = ([t for t in weights if t.is_floating_point()] or weights)[0]
            self.device = weight.device
            self.weights_used.append(id(weight))
        devices = [tensor.device for tensor in (*written, *tensors)]
        if len(set(devices)) < 2:
            return function(*args, **kwargs)
        stays = written or name == "__getitem__"  # An index may give a view, and is the smaller.
        target = self.device if not stays and self.device in devices else devices[0]
        assert target is not None
        copies = [(t, self._copy(t, target)) for t in tensors if t.device != target]
        return _call_with_copies(function, (args, kwargs), copies, written)

    def _copy(self, tensor: Tensor, device: torch.device) -> Tensor:
        copy = None if self._early is None else self._early.take(tensor, device)
        return self.copy(tensor, device) if copy is None else copy

    def _join_checkpoints(self) -> None:
        """Hook into running checkpoints, so that their recomputation also moves its tensors."""
        hooks = internals.saved_tensor_hooks()
        is_new = hooks != self._outer_hooks and internals.under_users_saved_tensor_hooks()
        if is_new and not isinstance(hooks[1], _Repeat):
            # These take the place of the checkpoint's own, until it removes them as it ends.
            ours = torch.autograd.graph.saved_tensors_hooks(hooks[0], _Repeat(self, hooks[1]))
            ours.__exit__()
            ours.__enter__()
        for node, backward in _running_functions():
            is_inner = backward is None and node not in self._outer_functions
            if is_inner and internals.is_python_node(node) and "apply" not in vars(node):
                node.apply = _Repeat(self, partial(_backward_of, weakref.ref(node)))


class _Repeat:
    """Wraps a checkpoint's unpack hook or backward, so that recomputation matches the first run.

    The recomputation gets the same devices and random numbers. A checkpoint itself rewinds only the
    generators of its arguments' devices.
    """

    def __init__(self, mover: _TensorMover, function: Callable[..., Any]) -> None:
        self._function, self._device = function, mover.device
        self._weights, self._accelerators = mover.weights, mover.accelerators
        self._lanes, self._copy = mover.lanes, mover.copy
        self._weights_used, self._position = mover.weights_used, len(mover.weights_used)
        if streams.is_capturing():
            note_draws_out_of_reach()
        self._start = {} if streams.is_capturing() else states_of(self._accelerators)

    def __call__(self, *args: Any) -> Any:
        mover = _TensorMover(self._weights, self._accelerators)
        mover.device, is_rewound = self._device, False
        mover.lanes, mover.copy = self._lanes, self._copy

        def listen(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            nonlocal is_rewound
            # A backward that neither builds a graph nor calls a forward repeats nothing.
            if not is_rewound and (torch.is_grad_enabled() or internals.in_custom_function()):
                is_rewound = True
                undo.enter_context(self._first_runs_draws(mover))
                undo.enter_context(self._first_runs_streams(mover))
            return mover(function, args, kwargs)

        # A backward inside stays on this thread, since another may be waiting for the lock.
        one_thread = partial(torch.autograd.set_multithreading_enabled, False)
        with _repeat_lock, ExitStack() as undo, one_thread(), FunctionTracer(listen):
            return self._function(*args)

    @contextmanager
    def _first_runs_streams(self, mover: _TensorMover) -> Iterator[None]:
        """Make the lanes current. Autograd has done that only on its node's device."""
        present = [torch.accelerator.current_stream(lane.device_index) for lane in self._lanes]
        used: set[torch.device] = set()

        def copy(tensor: Tensor, device: torch.device) -> Tensor:
            used.update((tensor.device, device))
            return self._copy(tensor, device)

        mover.copy = copy
        for lane, current in zip(self._lanes, present, strict=True):
            if lane != current and internals.in_backward():
                lane.wait_stream(current)  # Autograd makes the zeros for an unused output there.
                join_after_backward(lane)
        try:
            # A reentrant checkpoint makes leaves of its inputs, which may be on another lane.
            quiet = internals.no_stream_mismatch_warning() if self._lanes else nullcontext()
            with streams.on_streams(*self._lanes), quiet:
                yield
        finally:
            # Autograd takes all that a node returns to be ready once its own stream is.
            for current in set(present).intersection(self._lanes):
                for lane in (
                    lane for lane in self._lanes if lane.device in used and lane != current
                ):
                    current.wait_stream(lane)

    @contextmanager
    def _first_runs_draws(self, mover: _TensorMover) -> Iterator[None]:
        with rewound_to({} if streams.is_capturing() else self._start) as rewound:
            try:
                yield
            finally:  # A checkpoint ends its repeat early with an exception.
                first = self._weights_used[self._position : self._position + 1]
                if mover.weights_used[:1] not in ([], first) and moved_since(self._start, rewound):
                    raise RuntimeError(_OTHER_ORDER)


def _backward_of(node: weakref.ref[Any], *gradients: Any) -> Any:
    """Run an ``autograd.Function``'s backward. A strong reference would keep its graph alive."""
    context: Any = node()
    return type(context).apply(context, *gradients)


def _running_functions() -> list[tuple[Any, int | None]]:
    return internals.running_checkpoints() if internals.in_custom_function() else []


def _written_by(name: str, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """Return the tensors that a function of torch writes to, as far as its name tells."""
    if is_in_place(name) or kwargs.get("inplace"):
        return tensors_among(args[:1])
    if "batch_norm" in name or "instance_norm" in name:
        others = tensors_among([*args[1:], *kwargs.values()])
        return [tensor for tensor in others if tensor.dim() == 1 and not tensor.requires_grad]
    return tensors_among([kwargs["out"]]) if "out" in kwargs else []


def _call_with_copies(
    function: Any, call: Any, copies: list[tuple[Tensor, Tensor]], written: list[Tensor]
) -> Any:
    """Call a function with copies in place of some tensors, and write its changes back."""
    args, kwargs = trees.substitute(call, {id(tensor): copy for tensor, copy in copies})
    is_counted = not torch.compiler.is_compiling()
    writes = [writes_to(copy) for _, copy in copies if is_counted]
    result = function(*args, **kwargs)
    for index, (tensor, copy) in enumerate(copies):
        if is_counted and writes[index] != writes_to(copy):
            tensor.copy_(copy)
        elif any(tensor is other for other in written):
            tensor.data.copy_(copy)  # Torch does not count the update of a statistic.
    return result


def _is_lengths(name: str, tensor: Tensor) -> bool:
    is_recurrent = "pack" in name or name in ("lstm", "gru", "rnn_tanh", "rnn_relu")
    return is_recurrent and not tensor.is_floating_point()
