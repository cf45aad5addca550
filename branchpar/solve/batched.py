"""Evaluate a task for many problems at once, in the quickest way that is right for it."""

import threading
import warnings
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..fallback import users_line_in
from . import tracing
from .tasks import ForOne, Task
from .trial import Trial, select

_MOST_KEPT = 32
_UNTRACED_COPIES = 16  # A guess at how many results' worth of memory an untraced function needs.


@dataclass(eq=False)
class Batched:
    """``evaluate`` takes x and the inputs, with a row for each problem in those that are its own.

    Attributes:
        elements: The memory of one problem.
        untuned: Why it can be neither compiled nor recorded.
        unbatched: Why it runs one problem at a time.
        compiled: By method and size of batch, a compiled step.
    """

    evaluate: ForOne
    elements: int
    untuned: str | None = None
    unbatched: str | None = None
    compiled: dict[Hashable, Any] = field(default_factory=dict)


_kept: dict[Hashable, Batched] = {}
_lock = threading.Lock()


def batch(task: Task, device: torch.device) -> Batched:
    key = task.key and (task.key, device)
    with _lock:
        if key in _kept:
            return _kept.setdefault(key, _kept.pop(key))
    found = _build(task, device)
    if key and found.untuned is None and not task.function.has_constants:
        with _lock:
            _kept[key] = found
            if len(_kept) > _MOST_KEPT:
                del _kept[next(iter(_kept))]
    return found


def _build(task: Task, device: torch.device) -> Batched:
    function, trial = task.function, Trial(task, device)
    are_own, ways = trial.are_own, task.ways
    dims: Any = tuple(0 if is_own else None for is_own in are_own)
    isolating = partial(partial, _isolating, task.shapes, are_own)
    guess = _UNTRACED_COPIES * (task.size + 1) * task.samples + trial.own_elements
    reason = f"it uses {function.reads[0]}" if function.reads else None
    for way in () if function.reads else ways:
        with _attempt():
            module = tracing.trace(way, select(trial.rows, are_own, 0))
            waits, evaluate = tracing.why_it_waits(module), torch.vmap(module.forward, dims)
            trial.confirm(evaluate := isolating(evaluate) if waits else evaluate)
            return Batched(evaluate, tracing.peak_elements(module, are_own), waits)
    for way in ways:  # What it reads on the host may be the same for all problems.
        with _attempt() as errors:
            trial.confirm(evaluate := isolating(torch.vmap(way, dims)))
            return Batched(evaluate, guess, reason or "it cannot be traced")
    message = str(errors[0]).partition("\n")[0].partition(". ")[0]
    reason = reason or f"vmap fails{users_line_in(errors[0].__traceback__)} ({message})"

    trial = Trial(task, function.home)
    for way in ways:
        with _attempt():
            trial.confirm(evaluate := isolating(partial(_one_by_one, task, way, are_own)))
            return Batched(evaluate, guess, reason, reason)
    return Batched(isolating(partial(_one_by_one, task, None, are_own)), guess, reason, reason)


@contextmanager
def _attempt() -> Iterator[list[Exception]]:
    """The plain function has run, so an error only means that this way does not suit it."""
    errors: list[Exception] = []
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield errors
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        errors.append(error)


def _isolating(
    shapes: list[tuple[int, ...]], are_own: list[bool], evaluate: ForOne, *rows: Tensor
) -> tuple[Tensor, ...]:
    """Give NaN to a problem for which ``torch.linalg`` raises, and results to the others."""
    with suppress(torch.linalg.LinAlgError):
        return evaluate(*rows)
    x, middle = rows[0], len(rows[0]) // 2
    if not middle:
        return tuple(x.new_full((1, *shape), torch.nan) for shape in shapes)
    halves = [
        _isolating(shapes, are_own, evaluate, *select(rows, are_own, half))
        for half in (slice(middle), slice(middle, None))
    ]
    return tuple(map(torch.cat, zip(*halves, strict=True)))


def _one_by_one(
    task: Task, way: ForOne | None, are_own: list[bool], *rows: Tensor
) -> tuple[Tensor, ...]:
    found = [_for_one(task, way, select(rows, are_own, row)) for row in range(len(rows[0]))]
    return tuple(map(torch.stack, zip(*found, strict=True)))


def _for_one(task: Task, way: ForOne | None, tensors: list[Tensor]) -> tuple[Tensor, ...]:
    """A branch that the probe has not seen may write in place, or not allow ``torch.func``."""
    if way is not None:
        with _attempt():
            return way(*map(Tensor.clone, tensors))
    try:
        return task.by_autograd(*map(Tensor.clone, tensors))
    except RuntimeError as error:
        task.function.blame_numpy(error)
        raise
