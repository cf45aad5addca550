"""Train one model eagerly, with its optimizer and its loss. The fast path has to match this."""

import enum
import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..branches.execution import executor_hook
from ..core import trees
from ..core.each import Call
from ..core.runtime.blame import note_for
from ..replay.optim.update import parameters_of
from .criteria import original_of

# The loss, which a prediction lacks, and then the extra value or the prediction if there is one.
Outcome = tuple[Any, ...]


class Job(enum.Enum):
    """What a trainer asks of its models on a call."""

    TRAIN = enum.auto()
    EVALUATE = enum.auto()
    PREDICT = enum.auto()


class Phase(NamedTuple):
    """Whether a call is the first or the last of those whose gradients make one update."""

    is_first: bool
    is_last: bool


@dataclass(frozen=True)
class Recipe:
    """The options of a model's step. Only ``clip_grad_norm`` may differ between models."""

    clip_grad_norm: float | None
    autocast: torch.dtype | None
    accumulate: int


def is_criterion(loss: Any) -> bool:
    loss = loss.func if isinstance(loss, partial) else loss
    home = getattr(loss, "__module__", None)
    return isinstance(loss, nn.Module) or home in ("torch.nn.functional", "torch._C._nn")


def metrics_in(extra: Any) -> dict[str, Any]:
    """Return the metrics in a loss's extra value: the real scalars with string keys in a dict."""
    return {
        name: value
        for name, value in (extra.items() if isinstance(extra, Mapping) else ())
        if isinstance(name, str)
        and (
            value.dim() == 0 and not value.is_complex()
            if isinstance(value, Tensor)
            else isinstance(value, Real)
        )
    }


def needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is inspect.Parameter.empty


class Learner:
    """Runs one model's eager step, in parts that the fast path can record one by one.

    Attributes:
        device: Where the model's weights are, or None if they are on several devices.
        pending: How many calls have added their gradients since the last update.
        width: How many positional arguments its latest step had, or 0 before the first.
        plain_calls: By job, how many calls in a row its own code has made in a static trainer,
            with no reason to fall back.
    """

    def __init__(
        self,
        index: int,
        name: str,
        model: nn.Module,
        optimizer: Optimizer,
        loss: Callable[..., Any],
        recipe: Recipe,
    ) -> None:
        self.index, self.name = index, name
        self.model, self.optimizer, self.loss, self.recipe = model, optimizer, loss, recipe
        self.device: torch.device | None = None
        self.pending, self.plain_calls = 0, dict.fromkeys(Job, 0)
        self.width = 0
        self.needs_closure = needs_closure(optimizer)
        self._is_criterion = is_criterion(loss)
        self.scaler: Any = None
        if recipe.autocast is torch.float16:
            self.scaler = torch.amp.GradScaler(self._device_type())

    def _device_type(self) -> str:
        return (self.device or parameters_of(self.optimizer)[0].device).type

    @property
    def modules(self) -> list[nn.Module]:
        loss = original_of(self.loss)
        return [self.model, loss] if isinstance(loss, nn.Module) else [self.model]

    @property
    def dtype(self) -> torch.dtype:
        """The floating-point dtype of the model's weights, and so of the data that it takes."""
        for group in self.optimizer.param_groups:
            for parameter in group["params"]:
                if (dtype := parameter.dtype).is_floating_point:
                    return dtype
        return torch.get_default_dtype()

    @property
    def phase(self) -> Phase:
        return Phase(self.pending == 0, self.pending + 1 == self.recipe.accumulate)

    @property
    def note(self) -> str:
        return note_for("model", self.name, self.device)

    def run(
        self, job: Job, call: Call, compute: Callable[[Job, Call], Outcome] | None = None
    ) -> Outcome:
        """Train, evaluate or predict on one batch. A warm-up passes a traced ``compute``."""
        compute = compute or self.compute
        if job is not Job.TRAIN:
            return compute(job, call)
        if self.needs_closure:
            return self._step_with_closure(call)
        if self.pending == 0:
            self.optimizer.zero_grad()
        outcome = compute(job, call)
        self.finish()
        return outcome

    def compute(self, job: Job, call: Call) -> Outcome:
        """Run the forward, and in training the backward, without clipping or the optimizer."""
        with self._autocast():
            if job is Job.PREDICT:
                return None, _detached_copy(self.model(*call[0], **call[1]))
            loss, *extra = self._checked(self._call_loss(*call))
        if job is Job.EVALUATE:
            return loss.detach(), *(
                _detached_copy(metrics) for metrics in map(metrics_in, extra) if metrics
            )
        outcome = loss.detach(), *map(_detached_copy, extra)
        if self.recipe.accumulate > 1:
            loss = loss / self.recipe.accumulate
        executor_hook.mark("backward")
        (loss if self.scaler is None else self.scaler.scale(loss)).backward()
        executor_hook.mark("update")
        return outcome

    def finish(self) -> None:
        """After a backward, count the call, and step the optimizer if the accumulation is full."""
        if self.count_call():
            self.update()

    def update(self) -> None:
        if self.scaler is None:
            self.clip()
            self.optimizer.step()
        else:
            self.scaler.unscale_(self.optimizer)
            self.clip()
            self.scaler.step(self.optimizer)
            self.scaler.update()

    def count_call(self) -> bool:
        self.pending = (self.pending + 1) % self.recipe.accumulate
        return self.pending == 0

    def clip(self) -> None:
        if self.recipe.clip_grad_norm is not None:
            nn.utils.clip_grad_norm_(parameters_of(self.optimizer), self.recipe.clip_grad_norm)

    def _step_with_closure(self, call: Call) -> Outcome:
        outcomes = []

        def closure() -> Any:
            self.optimizer.zero_grad()
            outcomes.append(self.compute(Job.TRAIN, call))
            self.clip()
            return outcomes[-1][0]

        self.optimizer.step(closure)
        return outcomes[0]

    def _autocast(self) -> AbstractContextManager[Any]:
        dtype = self.recipe.autocast
        return nullcontext() if dtype is None else torch.autocast(self._device_type(), dtype)

    def _call_loss(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._is_criterion:
            return self.loss(self.model, *args, **kwargs)
        if len(args) < 2:
            raise TypeError(
                f"a criterion needs the model's input and a target, but got {len(args)} "
                "positional arguments.\nPass (x, y), or use a function loss(model, *args)."
            )
        return self.loss(self.model(*args[:-1], **kwargs), args[-1])

    @staticmethod
    def _checked(result: Any) -> tuple[Any, ...]:
        loss, *extra = result if isinstance(result, tuple) and len(result) == 2 else (result,)
        if not isinstance(loss, Tensor):
            raise TypeError(
                f"the loss is a {type(loss).__name__}, not a tensor.\n"
                "Return a scalar tensor, or a pair (scalar, extra)."
            )
        if loss.numel() != 1:
            raise ValueError(
                f"the loss has the shape {tuple(loss.shape)}, but must be a scalar.\n"
                "Reduce it, as with .mean()."
            )
        return loss.reshape(()) if loss.dim() else loss, *extra


def _detached_copy(tree: Any) -> Any:
    """Detach and copy, since a result may be a weight or an input that is about to change."""
    return trees.substitute(tree, {id(t): t.detach().clone() for t in trees.tensors_in(tree)})
