"""Read the hooks of modules, optimizers and tensors, and watch calls without adding hooks."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from itertools import chain
from operator import attrgetter
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as _module
from torch.optim import optimizer as _optimizer
from torch.utils.hooks import RemovableHandle

from ..per_thread import PerThread
from .compiler import hidden_from_compiler
from .fail_safe import optional, required
from .surroundings import without_dispatch_modes

_gradient_hooks = attrgetter("_backward_hooks")
_accumulation_hooks = attrgetter("_post_accumulate_grad_hooks")
_watching = PerThread(False)
_probing_hooks = [0]  # How many were registered only to get at a node's table.


def hooks_registered() -> int:
    """Return a number that grows whenever any hook is registered."""
    return RemovableHandle.next_id - _probing_hooks[0]


@required
def module_hooks(module: nn.Module) -> list[dict[int, Any]]:
    """Return the module's dicts of forward and backward hooks, and not copies of them."""
    return [
        module._forward_hooks,
        module._forward_pre_hooks,
        module._backward_hooks,
        module._backward_pre_hooks,
    ]


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def has_global_module_hooks() -> bool:
    return bool(
        _module._global_forward_hooks
        or _module._global_forward_pre_hooks
        or _module._global_backward_hooks
        or _module._global_backward_pre_hooks
    )


@cache
@required
def module_call() -> CodeType:
    """Return the code object of ``nn.Module._call_impl``, whose ``self`` is the called module."""
    return _code_with("self", nn.Module._call_impl)


@required
def step_code() -> CodeType:
    return _code_with("args", torch.optim.Optimizer.profile_hook_step(print))


def _code_with(variable: str, function: Any) -> CodeType:
    if variable not in function.__code__.co_varnames + function.__code__.co_cellvars:
        raise AttributeError(f"{function.__code__.co_qualname} has no variable {variable!r}")
    return function.__code__


@contextmanager
def watching_calls(
    listener: Callable[[Any], None], on_frame: Callable[[FrameType], object] = id
) -> Iterator[None]:
    """Call ``listener`` with each module that this thread calls and each optimizer that it steps.

    Torch's global hooks would affect all threads, so this uses ``sys.setprofile``.
    ``on_frame`` sees every function that begins to run.
    """
    call, step = module_call(), step_code()

    def on_call(frame: Any, event: str, _: Any) -> None:
        if event != "call":
            return
        on_frame(frame)
        if (code := frame.f_code) is call:
            listener(frame.f_locals["self"])
        elif code is step:
            listener(frame.f_locals["args"][0])

    with _watching.set_to(True), profiling(on_call):
        yield


def is_watching_calls() -> bool:
    return _watching.value


@contextmanager
def profiling(hook: Callable[[Any, str, Any], None]) -> Iterator[None]:
    """Install a ``sys.setprofile`` hook on this thread for the block, beside any existing hook."""
    previous: Any = sys.getprofile()

    def both(frame: Any, event: str, argument: Any) -> None:
        previous(frame, event, argument)
        hook(frame, event, argument)

    hidden = hidden_from_compiler(both if callable(previous) else hook)
    try:
        sys.setprofile(hidden)
        yield
    finally:
        sys.setprofile(previous if callable(previous) else None)
        if not callable(previous) and hasattr(previous, "enable"):  # That of cProfile is in C.
            previous.enable()


@optional("optimizers are taken to have hooks", lambda optimizer: [{0: None}])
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
    """Yield each tensor's dicts of gradient hooks and post-accumulate hooks, or None if unset."""
    return chain(map(_gradient_hooks, tensors), accumulation_hooks(tensors))


def accumulation_hooks(tensors: list[Tensor]) -> Iterator[Any]:
    return filter(_has_users_hook, filter(None, map(_accumulation_hooks, tensors)))


class OwnHook(partial[None]):
    """A hook of the library's on a leaf or its node, which is no reason to leave a fast path."""


def _has_users_hook(table: dict[int, Any]) -> bool:
    return any(type(hook) is not OwnHook for hook in table.values())


def node_hooks(node: Any) -> dict[int, Any]:
    """Return the dict that holds an autograd node's post-hooks, and not a copy of it."""
    return _table_behind(node.register_hook)


def _table_behind(register: Callable[..., Any]) -> dict[int, Any]:
    handle = register(lambda *_: None)
    _probing_hooks[0] += 1
    handle.remove()
    return handle.hooks_dict_ref()


def accumulator_hooks(leaves: list[Tensor]) -> list[dict[int, Any]]:
    """Return the tables of the hooks that depend on the leaves' ``AccumulateGrad`` nodes."""
    tables: list[dict[int, Any]] = []
    with torch.inference_mode(False), without_dispatch_modes():
        for leaf in (leaf for leaf in leaves if leaf.requires_grad):
            node, of_leaf = torch.autograd.graph.get_gradient_edge(leaf).node, tensor_hooks(leaf)
            tables += map(_table_behind, (node.register_hook, node.register_prehook))
            names = (getattr(hook, "__qualname__", "") for hook in (of_leaf or {}).values())
            if of_leaf and any(name.startswith("register_multi_grad_hook") for name in names):
                tables.append(of_leaf)
    return list(filter(_has_users_hook, tables))
