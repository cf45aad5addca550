"""Find the modules, optimizers and schedulers behind a step, which is only a function."""

import functools
import gc
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

_DEEPEST = 3
_LONGEST = 1024  # A longer list is data.


def modules_named_by(value: Any, depth: int = 0) -> Iterator[nn.Module]:
    """Yield the modules that a function refers to. It may use them without calling them."""
    if isinstance(value, nn.Module):
        yield value
    elif depth <= _DEEPEST:
        for child in _referents(value, is_step=depth == 0):
            yield from modules_named_by(child, depth + 1)


def _referents(value: Any, *, is_step: bool) -> list[Any]:
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, MethodType):
        owner, names = value.__self__, getattr(value.__func__, "__code__", None)
        attributes = getattr(owner, "__dict__", {})
        named = [attributes[name] for name in getattr(names, "co_names", ()) if name in attributes]
        return [owner, value.__func__, *named]
    if isinstance(value, FunctionType):
        found = [value.__globals__.get(name) for name in value.__code__.co_names]
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # The cell is empty.
                found.append(cell.cell_contents)
        return found
    if type(value) in (list, tuple, dict) and len(value) <= _LONGEST:
        return list(value.values() if isinstance(value, dict) else value)
    return [value.__call__] if is_step and callable(value) else []


@contextmanager
def noting_use(found: list[Any]) -> Iterator[None]:
    """Add to the list the modules that this thread calls and the optimizers that it steps."""
    thread, references = threading.get_ident(), []

    def note(used: nn.Module | Optimizer, *_: Any) -> None:
        if not torch.compiler.is_compiling() and threading.get_ident() == thread:
            references.append(weakref.ref(used))

    with register_module_forward_pre_hook(note), register_optimizer_step_pre_hook(note):
        yield
    # A loss module that is made anew on each call is gone by now.
    found += [used for reference in references if (used := reference()) is not None]


def scheduler_states(optimizer: Optimizer) -> list[dict[str, Any]]:
    """Return the attributes of each learning-rate scheduler of the optimizer."""
    if not any("initial_lr" in group for group in optimizer.param_groups):
        return []
    # An optimizer does not know its schedulers, and a scheduler's step may change no setting.
    states = [
        r if type(r) is dict else getattr(r, "__dict__", {}) for r in gc.get_referrers(optimizer)
    ]
    return [s for s in states if s.get("optimizer") is optimizer and "last_epoch" in s]
