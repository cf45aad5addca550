"""Every use of torch's private API, other than the attributes of modules and optimizers.

tests/test_internals.py exercises each one, so that a change in torch fails there first.
"""

import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cache, partial
from itertools import chain
from operator import attrgetter, methodcaller
from types import FunctionType, GeneratorType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._ops import OpOverload
from torch.cuda import _utils as _cuda_utils
from torch.nn.modules import module as _module
from torch.optim import optimizer as _optimizer
from torch.utils import _pytree
from torch.utils import checkpoint as _checkpoint
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils.hooks import RemovableHandle

from .per_thread import PerThread, Shared

__all__ = ["OpOverload"]

_Function = TypeVar("_Function", bound=Callable[..., Any])
_gradient_hooks = attrgetter("_backward_hooks")
_accumulation_hooks = attrgetter("_post_accumulate_grad_hooks")
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_OWN_KERNELS = ("CPU", "CUDA", "CompositeExplicitAutograd")
_MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_watching = PerThread(False)
forward_mode_lock = threading.RLock()
_forward_mode_users: list[None] = []

# What ``torch.distributions`` asks whether its arguments are valid.
IS_ALL_TRUE = torch._is_all_true
# The code of the frame in which a module's hooks and forward run.
MODULE_CALL = nn.Module._call_impl.__code__


# What surrounds the current call


def under_transform() -> bool:
    """Tell whether tensors may be wrappers of ``torch.func``, dual numbers or traced values."""
    return (
        torch._C._are_functorch_transforms_active()
        or (torch.autograd.forward_ad._current_level >= 0 and not _forward_mode_users)
        or torch._C._is_tracing()
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
    )


@contextmanager
def forward_mode_turn() -> Iterator[None]:
    """Torch has one level of forward differentiation for all threads, so they take turns."""
    with forward_mode_lock:
        try:
            _forward_mode_users.append(None)
            yield
        finally:
            _forward_mode_users.pop()


class DispatchMode(TorchDispatchMode):
    """Torch does not wrap a subclass's handler. Decorate it with ``hidden_from_compiler``."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def under_dispatch_mode() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def without_dispatch_modes() -> AbstractContextManager[Any]:
    return _disable_current_modes()


def without_transforms() -> AbstractContextManager[Any]:
    """Leave ``torch.func``'s transforms, under which no tensor's memory can be read."""
    return torch._C._DisableFuncTorch()


@contextmanager
def pushed(mode: TorchDispatchMode) -> Iterator[None]:
    """Enter a mode on this thread, without the flags that torch sets for the whole process."""
    depth = torch._C._len_torch_dispatch_stack()
    try:
        torch._C._push_on_torch_dispatch_stack(mode)
        yield
    finally:
        while torch._C._len_torch_dispatch_stack() > depth:
            torch._C._pop_torch_dispatch_stack(None)


def under_function_mode() -> bool:
    return torch._C._len_torch_function_stack() > 0


def function_mode_count() -> int:
    return torch._C._len_torch_function_stack()


def without_function_modes() -> AbstractContextManager[Any]:
    return torch._C.DisableTorchFunction()


def saved_tensor_hooks() -> Any:
    """Return the innermost pair of saved-tensor hooks, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def under_users_saved_tensor_hooks() -> bool:
    hooks = saved_tensor_hooks()
    return hooks is not None and not _is_ours(hooks[0])


def _is_ours(hook: Any) -> bool:
    return str(getattr(hook, "__module__", None)).startswith(f"{__package__}.")


def under_profiler() -> bool:
    return torch.autograd._profiler_enabled() or torch.autograd.profiler._is_profiler_enabled


def under_data_parallel() -> bool:
    return nn.parallel.DistributedDataParallel._active_ddp_module is not None


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def keeps_graph() -> bool:
    """During a backward, tell whether it has ``retain_graph``."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def in_custom_function() -> bool:
    """Tell whether this is the forward of an ``autograd.Function``, as in reentrant checkpoints."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def may_be_checkpointed() -> bool:
    """Tell quickly whether this could be the forward of a checkpoint, or its repeat."""
    return (
        torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
        or not torch._C._is_fwd_grad_enabled()
        or torch._C._current_graph_task_id() != -1
    ) and not torch.is_inference_mode_enabled()


def kernel_choices() -> tuple[Any, ...]:
    """Return the global switches that decide which kernel an operation runs."""
    return (
        torch._C._get_fp32_precision_getter("cuda", "matmul"),
        torch._C._get_fp32_precision_getter("cuda", "conv"),
        torch._C._get_fp32_precision_getter("cuda", "rnn"),
        torch._C._get_cudnn_enabled(),
        torch._C._get_cudnn_deterministic(),
        torch._C._get_deterministic_algorithms(),
        torch._C._get_flash_sdp_enabled(),
        torch._C._get_mem_efficient_sdp_enabled(),
        torch._C._get_cudnn_sdp_enabled(),
        torch._C._get_math_sdp_enabled(),
        torch.get_default_dtype(),
    )


def multiplies_in_tf32() -> bool:
    return torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32"


def without_autocast() -> AbstractContextManager[Any]:
    return torch._C._DisableAutocast()


@contextmanager
def constants_made_on_cpu() -> Iterator[None]:
    """Inside, ``torch.tensor(data, device=...)`` makes its copy where a dispatch mode sees it."""
    previous = torch._C._only_lift_cpu_tensors()
    torch._C._set_only_lift_cpu_tensors(True)
    try:
        yield
    finally:
        torch._C._set_only_lift_cpu_tensors(previous)


def running_scalers() -> list[torch.amp.GradScaler]:
    """Return the ``GradScaler`` objects whose methods this thread is inside."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    code = torch.amp.GradScaler._unscale_grads_.__code__
    return [frame.f_locals["self"] for frame in frames if frame.f_code is code]


def running_checkpoints() -> Iterator[tuple[Any, int | None]]:
    """Yield, from the inside out, an object for each checkpoint that this thread may be in.

    Any ``autograd.Function`` may be one. One that is repeating its forward comes with the number
    of that backward, and is the last.
    """
    for frame, _ in traceback.walk_stack(sys._getframe()):
        code = frame.f_code
        first = code.co_varnames[0] if code.co_argcount else ""
        is_forward = code.co_name == "forward" and first != "self"
        is_backward = frame.f_globals is vars(torch.autograd.function) and first == "self"
        if (is_forward or is_backward) and is_python_node(context := frame.f_locals.get(first)):
            yield context, torch._C._current_graph_task_id() if is_backward else None
            if is_backward:
                return
        if frame.f_globals is not vars(_checkpoint):
            continue
        name, own = code.co_name, frame.f_locals
        if isinstance(steps := own.get("gen"), GeneratorType) and steps.gi_frame is not None:
            if "new_frame" in steps.gi_frame.f_locals:
                yield steps.gi_frame.f_locals["new_frame"], None
        elif name == "unpack_hook" and "frame" in own:
            yield own["frame"], torch._C._current_graph_task_id()
            return


def is_torchs_checkpoint(checkpoint: Any) -> bool:
    """Tell whether an object from ``running_checkpoints`` is of ``torch.utils.checkpoint``."""
    kind = getattr(checkpoint, "_forward_cls", type(checkpoint))
    return kind.__module__ == _checkpoint.__name__


def scaler_settings(scaler: torch.amp.GradScaler) -> tuple[Any, ...]:
    """Return what a recorded use of the scaler depends on, other than its tensors' values."""
    return (
        scaler._enabled,
        scaler._enabled and (id(scaler._scale), id(scaler._growth_tracker)),
        scaler._enabled and (scaler._growth_factor, scaler._backoff_factor),
        scaler._enabled and (scaler._growth_interval, is_scaler_mid_step(scaler)),
    )


def is_scaler_mid_step(scaler: torch.amp.GradScaler) -> bool:
    """Tell whether it has unscaled or stepped since its last ``update``."""
    return scaler._enabled and bool(scaler._per_optimizer_states)


def forget_scaler_step(scaler: torch.amp.GradScaler) -> None:
    if scaler._enabled:
        scaler._per_optimizer_states.clear()


# Hooks


def hooks_registered() -> int:
    """Return a number that grows whenever any hook is registered."""
    return RemovableHandle.next_id


def module_hooks(module: nn.Module) -> list[dict[int, Any]]:
    """Return the live tables of the hooks that a call of the module fires."""
    return [getattr(module, name) for name in _MODULE_HOOKS]


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def has_global_module_hooks() -> bool:
    return bool(
        _module._global_forward_hooks
        or _module._global_forward_pre_hooks
        or _module._global_backward_hooks
        or _module._global_backward_pre_hooks
    )


@contextmanager
def watching_calls(listener: Callable[[Any], None]) -> Iterator[None]:
    """Show the listener each module that this thread calls, and each optimizer that it steps.

    Torch's hooks for that would be the whole process's, so this uses Python's hook for profilers.
    """
    step = torch.optim.Optimizer.profile_hook_step(print).__code__

    def on_call(frame: Any, event: str, _: Any) -> None:
        if frame.f_code is MODULE_CALL and event == "call":
            listener(frame.f_locals["self"])
        elif frame.f_code is step and event == "call":
            listener(frame.f_locals["args"][0])

    with _watching.set_to(True), profiling(on_call):
        yield


def is_watching_calls() -> bool:
    return _watching.value


def hidden_from_compiler(function: _Function) -> _Function:
    """Keep ``torch.compile`` from taking a callback, and all that it calls, for the user's code.

    ``torch.compiler.disable`` does the same, but imports the compiler, which takes seconds.
    """
    frames = torch._C._dynamo.eval_frame
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    frames.set_code_exec_strategy(function.__code__, strategy)
    return function


@contextmanager
def profiling(hook: Callable[[Any, str, Any], None]) -> Iterator[None]:
    """Set this thread's hook for profilers, beside any that it has."""
    previous: Any = sys.getprofile()

    def both(frame: Any, event: str, argument: Any) -> None:
        previous(frame, event, argument)
        hook(frame, event, argument)

    own = hidden_from_compiler(both if callable(previous) else hook)
    try:
        sys.setprofile(own)
        yield
    finally:
        sys.setprofile(previous if callable(previous) else None)
        if not callable(previous) and hasattr(previous, "enable"):  # That of cProfile is in C.
            previous.enable()


def optimizer_hooks(optimizer: torch.optim.Optimizer) -> list[dict[int, Any]]:
    return [optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks]


def note_step(optimizer: torch.optim.Optimizer) -> None:
    """Let the optimizer's scheduler, if it has one, know that it has stepped."""
    if "step" in vars(optimizer):
        vars(optimizer)["_opt_called"] = True


def has_global_optimizer_hooks() -> bool:
    return bool(_optimizer._global_optimizer_post_hooks or _optimizer._global_optimizer_pre_hooks)


def tensor_hooks(tensor: Tensor) -> dict[int, Any] | None:
    return tensor._backward_hooks


def gradient_hooks(tensors: list[Tensor]) -> Iterator[Any]:
    """Yield the live tables of the hooks on their gradients, or None where there is none yet."""
    return chain(map(_gradient_hooks, tensors), map(_accumulation_hooks, tensors))


def node_hooks(node: Any) -> dict[int, Any]:
    """Return the live table of an autograd node's post-hooks."""
    handle = node.register_hook(lambda *_: None)
    handle.remove()
    return handle.hooks_dict_ref()


# Tensors and autograd


# The count of in-place writes to a tensor and its views.
version: Callable[[Tensor], int] = attrgetter("_version")


# Some derivatives, such as that of sgn, are zeros without any memory.
is_symbolic_zero: Callable[[Tensor], bool] = Tensor._is_zerotensor


def is_sole_user(tensor: Tensor) -> bool:
    """Tell whether no other tensor lies in the same storage."""
    storage = tensor.untyped_storage()  # This object is the second user.
    return torch._C._storage_Use_Count(storage._cdata) <= 2


def is_only_reference(storage: torch.UntypedStorage) -> bool:
    """Tell whether no tensor lies in the storage any longer."""
    return torch._C._storage_Use_Count(storage._cdata) <= 1


def alias_without_ownership(tensor: Tensor) -> Tensor:
    """Return a tensor over the same memory that does not keep it from being freed."""
    own = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        own.data_ptr(), tensor.device, own.nbytes()
    )
    place = tensor.storage_offset(), tensor.shape, tensor.stride()
    return tensor.detach().new_empty(0).set_(storage, *place)


def view_without_base(tensor: Tensor, shape: tuple[int, ...] | None = None) -> Tensor:
    """Return a differentiable alias that holds no reference to the tensor itself."""
    return torch.ops.aten._unsafe_view(tensor, shape or tensor.shape)


def is_batched(tensor: Tensor) -> bool:
    """Tell whether this is a gradient of ``autograd.grad(is_grads_batched=True)``."""
    return torch._C._functorch.is_legacy_batchedtensor(tensor)


def is_transformed(tensor: Tensor) -> bool:
    """Tell whether this is a wrapper of ``torch.func``."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def decomposition(operator: OpOverload) -> Callable[..., Any]:
    """Return a function that does the same with simpler operations."""
    return torch._decomp.decomposition_table[operator]


def compile_errors() -> tuple[type[Exception], ...]:
    """Return what ``torch.compile`` raises before it has run anything."""
    return torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit


def replays_graphs(value: Any) -> bool | None:
    """Tell whether a compiled or graphed function replays CUDA graphs. None for anything else."""
    if not isinstance(value, FunctionType):
        return isinstance(value, torch.cuda.CUDAGraph) or None
    if value.__code__.co_qualname.startswith("make_graphed_callables.<locals>"):
        return True
    if (settings := vars(value).get("get_compiler_config")) is None:
        return None
    return bool((settings() or {}).get("triton.cudagraphs", True))  # Other backends do not say.


def after_backward(callback: Callable[[], Any]) -> None:
    """During a backward, have this called when it ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def next_node_number() -> int:
    """Return the number that this thread's next autograd node will get."""
    return torch._C._autograd._get_sequence_nr()


node_number: Callable[[Any], int] = methodcaller("_sequence_nr")


def running_node_number() -> int:
    """During backward, return the number of the node that is running."""
    node = torch._C._current_autograd_node()
    return -1 if node is None else node._sequence_nr()


def without_view_tracking() -> AbstractContextManager[Any]:
    """Inside, views are plain tensors over the same memory, which are quicker to make."""
    return torch._C._AutoDispatchBelowADInplaceOrView()


def dispatch_keys_kept() -> AbstractContextManager[Any]:
    """Afterwards, this thread's dispatcher is as it was before."""
    return torch._C._PreserveDispatchKeyGuard()


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Return ``function.apply`` without its pass over the arguments for ``torch.func``."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def is_python_node(node: Any) -> bool:
    return isinstance(node, torch.autograd.function.BackwardCFunction)


@contextmanager
def _stream_mismatch_warning_off() -> Iterator[None]:
    previous = torch._C._warn_on_accumulate_grad_stream_mismatch()  # type: ignore[attr-defined]
    try:
        torch.autograd.graph.set_warn_on_accumulate_grad_stream_mismatch(False)
        yield
    finally:
        torch.autograd.graph.set_warn_on_accumulate_grad_stream_mismatch(previous)


no_stream_mismatch_warning = Shared(_stream_mismatch_warning_off).held


def no_stream_mismatch_warning_in_this_backward() -> None:
    """If the backward raises, the callback is dropped, and that ends the context too."""
    stack = ExitStack()
    stack.enter_context(no_stream_mismatch_warning())
    after_backward(stack.close)


def dense_parts(tensor: Tensor) -> list[Tensor]:
    """Return the ordinary tensors that hold a tensor's memory."""
    if tensor.is_sparse:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.detach().values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.detach().values()]
    if tensor.is_nested:
        return [tensor.detach().values()]
    if hasattr(tensor, "__tensor_flatten__"):
        return [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    return [tensor]


# Operators


def composite_kernel(operator: OpOverload) -> Callable[..., Any] | None:
    """Return the kernel that expresses the operator through others, if that is how it runs."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    name = operator.name()
    if not torch._C._dispatch_has_kernel(name) or not has_kernel(name, _COMPOSITE):
        return None
    if any(has_kernel(name, key) for key in _OWN_KERNELS):
        return None
    return lambda *args, **kwargs: operator._op_dk(_COMPOSITE, *args, **kwargs)


def written_parameters(operator: OpOverload) -> list[tuple[int, str]]:
    """Return the position and name of each argument that the operator writes to."""
    arguments = operator._schema.arguments
    # Batch normalisation updates its statistics without saying so in its schema.
    undeclared: tuple[str, ...] = (
        ("running_mean", "running_var") if "backward" not in operator.name() else ()
    )
    undeclared += ("reserve",) if "rnn_backward" in operator.name() else ()
    return [
        (position, argument.name)
        for position, argument in enumerate(arguments)
        if (argument.alias_info and argument.alias_info.is_write) or argument.name in undeclared
    ]


def parameter_names(operator: OpOverload) -> list[str]:
    return [argument.name for argument in operator._schema.arguments]


@cache
def default_arguments(operator: OpOverload) -> dict[str, Any]:
    """Return all arguments in order, with their defaults or None. Do not change the result."""
    return {argument.name: argument.default_value for argument in operator._schema.arguments}


def has_out_argument(operator: OpOverload) -> bool:
    return any(argument.is_out for argument in operator._schema.arguments)


@cache
def cpu_out_variant(operator: OpOverload) -> tuple[OpOverload, str] | None:
    """Return the overload whose CPU kernel fills a given tensor, and that argument's name."""
    own = [(argument.name, str(argument.type)) for argument in operator._schema.arguments]
    for name in operator.overloadpacket.overloads():
        other = getattr(operator.overloadpacket, name)
        *given, last = other._schema.arguments
        fits = last.is_out and [(argument.name, str(argument.type)) for argument in given] == own
        if fits and torch._C._dispatch_has_kernel(other.name()):
            has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key(other.name(), "CPU")
            return (other, last.name) if has_kernel else None
    return None


softmax_backward = torch.ops.aten._softmax_backward_data
# The gates of a recurrent cell as one CUDA kernel, given both products and the state.
lstm_gates = torch.ops.aten._thnn_fused_lstm_cell
gru_gates = torch.ops.aten._thnn_fused_gru_cell


# Operations on lists of tensors, a few kernels for the whole list

foreach_add_ = torch._foreach_add_
foreach_copy_ = torch._foreach_copy_
foreach_div = torch._foreach_div
foreach_div_ = torch._foreach_div_
foreach_maximum_ = torch._foreach_maximum_
foreach_mul = torch._foreach_mul
foreach_mul_ = torch._foreach_mul_
foreach_neg = torch._foreach_neg
foreach_sqrt = torch._foreach_sqrt


def fused_subtract_(tensors: list[Tensor], others: list[Tensor], scale: Tensor) -> None:
    """Do ``tensor -= scale * other`` in one pass, with a float32 scale read on the device."""
    settings: Any = dict.fromkeys(("weight_decay", "momentum", "dampening"), 0.0)
    settings |= dict.fromkeys(("nesterov", "maximize", "is_first_step"), False)
    torch._fused_sgd_(tensors, others, [], lr=scale, **settings)


# Guards in C++


# Where the C++ object of a tensor or a storage lies.
header_address: Callable[[Any], int] = attrgetter("_cdata")
is_view: Callable[[Tensor], bool] = Tensor._is_view


def dispatch_keys(tensor: Tensor) -> int:
    return torch._C._dispatch_keys(tensor).raw_repr()


def tensor_check(tensors: Sequence[Tensor]) -> Callable[[], bool]:
    """Return a quick test that distinct tensors keep their memory, layout, types and flags.

    It also fails while autocast or inference mode differ from what they are now.
    """
    guards = torch._C._dynamo.guards.TensorGuards(
        *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
    )
    has_forms, has_addresses = partial(guards.check, *tensors), address_check(tensors)
    return lambda: has_forms() and has_addresses()


def address_check(tensors: Sequence[Tensor]) -> Callable[[], bool]:
    tensors, addresses = list(tensors), list(map(Tensor.data_ptr, tensors))
    if not torch.backends.cuda.is_built():
        return lambda: list(map(Tensor.data_ptr, tensors)) == addresses
    indices = list(range(len(tensors)))
    return partial(torch._C._tensors_data_ptrs_at_indices_equal, tensors, addresses, indices)  # type: ignore[arg-type]


_dict_version = torch._C._dynamo.guards.dict_version
_probe = {"reads": 0}
_probe_lock = threading.Lock()


def dict_stamp(tables: list[dict[Any, Any]]) -> Callable[[], Any]:
    """Return a quick function whose result changes with any write to the dicts.

    Torch has a version for each dict. From Python 3.12 on, it takes them from one counter for all
    the dicts that it was asked about, and then a write of ours shows where that counter stands.
    """
    is_seen, is_counted = _how_writes_show()
    _versions_of(tables)
    return _read_counter if is_counted else partial(_versions_of, tables) if is_seen else object


def _versions_of(tables: list[dict[Any, Any]]) -> list[int]:
    return list(map(_dict_version, tables))


def _read_counter() -> int:
    with _probe_lock:
        _probe["reads"] += 1
        return _dict_version(_probe) - _probe["reads"]


@cache
def _how_writes_show() -> tuple[bool, bool]:
    watched, other = nn.Identity(), nn.Identity()
    before, _ = _versions_of([vars(watched), _probe])
    counts = [_read_counter()]
    for module in (other, watched):
        module.training = False
        counts.append(_read_counter())
    return _dict_version(vars(watched)) != before, counts[0] == counts[1] < counts[2]


# Containers and memory pools


def registered_pytree(kind: type) -> Any:
    """Return an object with ``flatten_fn`` and ``unflatten_fn``, if the type is registered."""
    return _pytree.SUPPORTED_NODES.get(kind)


def abandon_pool(graph: torch.cuda.CUDAGraph, device: torch.device, pool: Any) -> None:
    """After ``capture_end`` has raised, release the graph's hold on its pool, unless torch will."""
    with suppress(RuntimeError):
        graph.pool()
        return  # The capture itself has ended, so the graph knows that it holds the pool.
    with suppress(RuntimeError):  # From 2.12 on, torch has done this already.
        torch._C._cuda_endAllocateToPool(device.index, pool)
    if torch.__version__ < "2.14.0.dev0":
        torch._C._cuda_releasePool(device.index, pool)


class PoolHold:
    """Sends this thread's allocations on a device to a graph's pool, and keeps that pool alive."""

    def __init__(self, device: torch.device, pool: Any) -> None:
        torch._C._cuda_beginAllocateCurrentThreadToPool(device.index, pool)
        self._end = [partial(torch._C._cuda_endAllocateToPool, device.index, pool)]
        weakref.finalize(self, torch._C._cuda_releasePool, device.index, pool).atexit = False

    def stop_allocating(self) -> None:
        while self._end:
            self._end.pop()()


# CUDA


def driver_function(name: str) -> Callable[..., int]:
    return getattr(_driver(), ("hip" if torch.version.hip else "cu") + name)


@cache
def _driver() -> Any:
    return _cuda_utils._get_gpu_runtime_library()


def compiler_function(name: str) -> Callable[..., int]:
    """Return a function of NVRTC, which torch brings along."""
    return getattr(_compiler(), "nvrtc" + name)


@cache
def _compiler() -> Any:
    return _cuda_utils._get_gpu_rtc_library()


def launch_nothing() -> None:
    """Launch a kernel that ends at once, and that no dispatch mode sees."""
    torch.cuda._sleep(0)


def has_context(device: torch.device) -> bool:
    return bool(torch._C._cuda_hasPrimaryContext(device.index))  # type: ignore[attr-defined]
