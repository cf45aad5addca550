"""Find the modules, optimizers and schedulers that a step uses as it runs."""

import gc
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.optim import Optimizer

from ...core import internals


@contextmanager
def noting_use(noted: list[Any], before_step: Callable[[Optimizer], Any] = id) -> Iterator[None]:
    """Add to the list the modules that this thread calls and the optimizers that it steps."""
    references: dict[int, Any] = {}

    def note(used: nn.Module | Optimizer) -> None:
        references[id(used)] = weakref.ref(used)
        if isinstance(used, Optimizer):
            before_step(used)

    with internals.watching_calls(note):
        yield
    # A loss module that is made anew on each call is gone by now.
    noted += [used for reference in references.values() if (used := reference()) is not None]


def scheduler_states(optimizer: Optimizer) -> list[dict[str, Any]]:
    """Return the attributes of each learning-rate scheduler of the optimizer."""
    if not any("initial_lr" in group for group in optimizer.param_groups):
        return []
    # An optimizer does not know its schedulers, and a scheduler's step may change no setting.
    referrers = gc.get_referrers(optimizer)
    states = [
        referrer if type(referrer) is dict else getattr(referrer, "__dict__", {})
        for referrer in referrers
    ]
    return [s for s in states if s.get("optimizer") is optimizer and "last_epoch" in s]
