"""Find the modules, optimizers and schedulers that a step uses, and intercept their methods."""

import gc
import inspect
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ...core import internals
from ..optim.update import parameters_of

_ZERO_GRAD = {inspect.unwrap(owner.zero_grad).__code__ for owner in (Optimizer, nn.Module)}
_REPLICA_FORWARD = nn.parallel.DistributedDataParallel.forward.__code__


class StepUse:
    """Collects the modules and optimizers that a step's call uses, and the gradients it clears.

    Attributes:
        objects: The modules that it has called and the optimizers that it has stepped.
        cleared: The parameters whose gradients ``zero_grad`` set to None before any was read.
        has_looked: Whether any of its code may have read a gradient, or added to one.
    """

    def __init__(self, objects: list[Any]) -> None:
        self.objects = objects
        self.cleared: dict[int, Tensor] = {}
        self.has_looked = False

    @contextmanager
    def watching(
        self,
        before_step: Callable[[Optimizer], Any] = id,
        before_replica: Callable[[Any], Any] = id,
    ) -> Iterator[None]:
        references: dict[int, Any] = {}

        def note(used: nn.Module | Optimizer) -> None:
            references[id(used)] = weakref.ref(used)
            if isinstance(used, Optimizer):
                before_step(used)

        def on_frame(frame: FrameType) -> None:
            if frame.f_code is _REPLICA_FORWARD:  # However it was called.
                note(replica := frame.f_locals["self"])
                before_replica(replica)
            self._on_frame(frame)

        with internals.watching_calls(note, on_frame):
            yield
        # A loss module that is made anew on each call is gone by now.
        self.objects += [used for ref in references.values() if (used := ref()) is not None]

    def _on_frame(self, frame: FrameType) -> None:
        if self.has_looked:
            return
        code = frame.f_code
        if code in _ZERO_GRAD and frame.f_locals["set_to_none"]:
            owner = frame.f_locals["self"]
            leaves = parameters_of(owner) if isinstance(owner, Optimizer) else owner.parameters()
            self.cleared.update({id(leaf): leaf for leaf in leaves})
        elif _may_use_gradients(code):
            self.has_looked = True


@lru_cache(maxsize=4096)
def _may_use_gradients(code: CodeType) -> bool:
    words = *code.co_names, *(value for value in code.co_consts if type(value) is str)
    return code.co_name == "backward" or not {"grad", "_grad"}.isdisjoint(words)


@cache
def _call_uncompiled() -> Callable[..., Any]:
    """Return a ``call`` at which ``torch.compile`` stops, in case it compiles the whole step."""
    return torch.compiler.disable(lambda function, /, *args, **kwargs: function(*args, **kwargs))


@contextmanager
def intercepted(owner: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """In the block, a call of this method runs ``replacement(owner, method, *arguments)``."""
    attributes = vars(owner)
    patched = attributes.get(name)  # A scheduler puts a wrapper around its optimizer's step.
    wrapper = partial(_call_uncompiled(), replacement, owner, getattr(owner, name))
    vars(wrapper).update(getattr(patched, "__dict__", {}))
    attributes[name] = wrapper
    try:
        yield
    finally:
        del attributes[name]
        if patched is not None:
            attributes[name] = patched


def scheduler_states(optimizer: Optimizer) -> list[dict[str, Any]]:
    """Return the ``__dict__`` of each learning-rate scheduler attached to the optimizer."""
    if not any("initial_lr" in group for group in optimizer.param_groups):
        return []
    # An optimizer does not know its schedulers, and a scheduler's step may change no setting.
    referrers = gc.get_referrers(optimizer)
    states = [
        referrer if type(referrer) is dict else getattr(referrer, "__dict__", {})
        for referrer in referrers
    ]
    return [s for s in states if s.get("optimizer") is optimizer and "last_epoch" in s]
