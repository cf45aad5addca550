"""Query and change torch's ambient state: transforms, modes, a running backward, backend flags."""

import os
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
from torch import nn

from .compiler import hidden_from_compiler
from .fail_safe import NO_TRACING, optional, required

_forward_mode_lock = threading.RLock()
_forward_mode_users: list[None] = []


def under_transform() -> bool:
    """Tell whether tensors may be wrappers of ``torch.func``, dual numbers or traced values."""
    return (
        torch._C._are_functorch_transforms_active()
        or (torch.autograd.forward_ad._current_level >= 0 and not _forward_mode_users)
        or torch._C._is_tracing()
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
    )


@cache
def _load_forward_mode() -> None:
    """Import what forward-mode AD loads on first use, without its warnings about ``torch.jit``."""
    if os.environ.get("PYTORCH_JIT", "1") == "1" and __debug__:  # Torch's own condition.
        with warnings.catch_warnings(), suppress(ImportError):
            warnings.filterwarnings("ignore", r".*torch\.jit")
            import_module("torch._decomp.decompositions_for_jvp")


@contextmanager
def forward_mode_turn() -> Iterator[None]:
    """Hold a lock for forward-mode AD, since all threads share torch's one dual level."""
    with _forward_mode_lock:
        _load_forward_mode()
        try:
            _forward_mode_users.append(None)
            yield
        finally:
            _forward_mode_users.pop()


@optional(NO_TRACING, lambda: object)
def _torchs_dispatch_mode() -> Any:
    return torch.utils._python_dispatch.TorchDispatchMode


class DispatchMode(_torchs_dispatch_mode()):  # type: ignore[misc]
    """A ``TorchDispatchMode`` that ``torch.compile`` skips, without importing the compiler."""

    def __init__(self) -> None:
        super().__init__(None)  # No dispatch key. It also fails if torch lacks the base class.
        _hide_handler(type(self))  # type: ignore[arg-type]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


@cache
def _hide_handler(mode: Any) -> None:
    if handler := vars(mode).get("__torch_dispatch__"):
        mode.__torch_dispatch__ = hidden_from_compiler(handler)


def under_dispatch_mode() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


@required
def without_dispatch_modes() -> AbstractContextManager[Any]:
    return torch.utils._python_dispatch._disable_current_modes()


@required
def without_transforms() -> AbstractContextManager[Any]:
    """Disable ``torch.func`` transforms in the block, since they hide every tensor's memory."""
    return torch._C._DisableFuncTorch()


@contextmanager
def pushed(mode: DispatchMode) -> Iterator[None]:
    """Enter a dispatch mode on this thread only, without setting torch's process-wide flags."""
    depth, pop = torch._C._len_torch_dispatch_stack(), torch._C._pop_torch_dispatch_stack
    try:
        torch._C._push_on_torch_dispatch_stack(mode)
        yield
    finally:
        while torch._C._len_torch_dispatch_stack() > depth:
            pop(None)


@required
def dispatch_modes() -> list[Any]:
    """Return this thread's dispatch modes, from the outermost to the innermost."""
    return torch.utils._python_dispatch._get_current_dispatch_mode_stack()


@required
def function_modes() -> list[Any]:
    return torch.overrides._get_current_function_mode_stack()


@contextmanager
def without_modes(modes: Sequence[Any]) -> Iterator[None]:
    """Take some dispatch modes, or some function modes, off their stack, and leave the others."""
    if not modes:
        yield
        return
    read, push, pop = _stack_of(modes[0])
    places = [(place, mode) for place, mode in enumerate(read()) if mode in modes]

    def rebuild(stack: list[Any]) -> None:
        for _ in read()[places[0][0] :]:
            pop()
        for mode in stack[places[0][0] :]:
            push(mode)

    try:
        rebuild([mode for mode in read() if mode not in modes])
        yield
    finally:
        stack = [mode for mode in read() if mode not in modes]
        for place, mode in places:
            stack.insert(place, mode)
        rebuild(stack)


@required
def _stack_of(mode: Any) -> tuple[Callable[..., Any], ...]:
    core = torch._C
    if isinstance(mode, DispatchMode):
        pop = partial(core._pop_torch_dispatch_stack, None)
        return dispatch_modes, core._push_on_torch_dispatch_stack, pop
    return function_modes, core._push_on_torch_function_stack, core._pop_torch_function_stack


def under_function_mode() -> bool:
    return torch._C._len_torch_function_stack() > 0


@required
def without_function_modes() -> AbstractContextManager[Any]:
    return torch._C.DisableTorchFunction()


def saved_tensor_hooks() -> Any:
    """Return the innermost pair of saved-tensor hooks, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def under_users_saved_tensor_hooks() -> bool:
    hooks = saved_tensor_hooks()
    return hooks is not None and not _is_ours(hooks[0])


def _is_ours(hook: Any) -> bool:
    return str(getattr(hook, "__module__", None)).startswith("branchpar.")


@optional("profile cannot tell whether another profiler runs", lambda: False)
def under_profiler() -> bool:
    return torch.autograd._profiler_enabled() or torch.autograd.profiler._is_profiler_enabled


def under_data_parallel() -> bool:
    return nn.parallel.DistributedDataParallel._active_ddp_module is not None


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def keeps_graph() -> bool:
    """Tell whether the running backward was called with ``retain_graph``."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


@required
def in_custom_function() -> bool:
    """Tell whether this is the forward of an ``autograd.Function``, as in reentrant checkpoints."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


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
    """In the block, ``torch.tensor`` builds on the CPU, so a dispatch mode sees the device copy."""
    previous = torch._C._only_lift_cpu_tensors()
    torch._C._set_only_lift_cpu_tensors(True)
    try:
        yield
    finally:
        torch._C._set_only_lift_cpu_tensors(previous)
