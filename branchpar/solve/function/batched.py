"""Batch a function and its derivatives over problems, in the fastest way that matches autograd."""

import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ...core import internals
from ...core.cache import BoundedCache
from ...core.fallback import users_line_in
from ...core.reasons import Cause, FallbackReason
from ..methods.method import Evaluate
from . import tracing
from .grad_check import BatchedGradCheck, select
from .tasks import ForOne, SolverTask

_MOST_KEPT = 32
_UNTRACED_COPIES = 16  # A guess at how many results' worth of memory an untraced function needs.


@dataclass(eq=False)
class Batched:
    """A function and its derivatives, vectorised over problems, with its memory use and limits.

    ``evaluate`` takes x and the inputs. Those that differ between problems have a row for each.

    Attributes:
        elements: How many tensor elements one problem needs.
        untuned: Why it cannot be captured in a CUDA graph, or None.
        unbatched: Why it runs one problem at a time, or None.
        is_confirmed: Whether the check against autograd had a finite problem to compare.
    """

    evaluate: ForOne
    elements: int
    untuned: FallbackReason | None = None
    unbatched: FallbackReason | None = None
    is_confirmed: bool = False

    def given(self, inputs: Sequence[Tensor]) -> Evaluate:
        """Return ``evaluate`` as a function of x alone."""
        return lambda x: self.evaluate(x, *inputs)


_kept: BoundedCache[Batched] = BoundedCache(_MOST_KEPT)


def batch(task: SolverTask, device: torch.device, problems: Sequence[int] = ()) -> Batched:
    """Return the quickest batched evaluation of a task that agrees with autograd.

    It is checked on the given problems, or on some from all over the group.
    """
    key = task.key and (task.key, device)
    if (known := _kept.use(key)) is not None:
        return known
    check = BatchedGradCheck(task, device, problems)
    batched = _build(task, check)
    batched.is_confirmed = check.is_telling
    if key and batched.is_confirmed and batched.untuned is None and not task.function.has_constants:
        _kept.put(key, batched)
    return batched


def _build(task: SolverTask, check: BatchedGradCheck) -> Batched:
    """Try a traced graph under ``vmap``, then plain ``vmap``, and last a loop over the problems."""
    function, are_own, dims, ways = task.function, task.are_own, task.dims, task.ways
    isolating = partial(partial, _isolating, task.shapes, are_own)
    guess = _UNTRACED_COPIES * (task.size + 1) * task.samples + task.own_elements
    reason = Cause.USES(function.reads[0], "") if function.reads else None
    for way in () if function.reads else ways:
        with attempt():
            module = tracing.trace(way, select(check.rows, are_own, 0), are_own)
            waits, evaluate = tracing.why_it_waits(module), torch.vmap(module.forward, dims)
            check.confirm(evaluate := isolating(evaluate) if waits else evaluate)
            elements = tracing.peak_elements(module, are_own)
            for node in module.graph.nodes:  # The example's tensors are not to be kept.
                node.meta.clear()
            return Batched(evaluate, elements, waits)
    for way in ways:  # What it reads on the host may be the same for all problems.
        with attempt() as errors:
            check.confirm(evaluate := isolating(torch.vmap(way, dims)))
            return Batched(evaluate, guess, reason or Cause.UNTRACEABLE())
    reason = reason or Cause.FAILS("vmap", errors[0])

    check = BatchedGradCheck(task, function.home, check.problems)
    for way in ways:
        with attempt():
            check.confirm(isolating(partial(_one_by_one, way, are_own)))
            break
    else:
        way = task.by_autograd
    looped = partial(_one_by_one, partial(_for_one, task, way), are_own)
    return Batched(isolating(looped), guess, reason, reason)


@contextmanager
def attempt() -> Iterator[list[str]]:
    """Suppress any error but out-of-memory, and append its description to the yielded list.

    The plain function has run by then, so an error only rules out the approach being tried.
    """
    errors: list[str] = []
    with internals.dispatch_keys_kept():
        try:
            yield errors
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            message = str(error).partition("\n")[0].partition(". ")[0]
            errors.append(f"{users_line_in(error.__traceback__)} ({message})")
            _clear_frames(error)


def _clear_frames(error: BaseException | None) -> None:
    """Clear the locals of an error's traceback now, before a late release can do harm.

    A frame may hold a guard of torch's, as that of a failed ``print(tensor)`` does.

    Whenever it is destroyed, it brings back the dispatcher's state of its time, with autograd off.
    """
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def _isolating(
    shapes: list[tuple[int, ...]], are_own: list[bool], evaluate: ForOne, *rows: Tensor
) -> tuple[Tensor, ...]:
    """Evaluate a batch, bisecting it on a ``LinAlgError`` so that only failing problems get NaN."""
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


def _one_by_one(way: ForOne, are_own: list[bool], *rows: Tensor) -> tuple[Tensor, ...]:
    """Loop over the problems, with cloned inputs in case an untraced ``if`` writes to them."""
    results = [way(*map(Tensor.clone, select(rows, are_own, row))) for row in range(len(rows[0]))]
    return tuple(map(torch.stack, zip(*results, strict=True)))


def _for_one(task: SolverTask, way: ForOne, *tensors: Tensor) -> tuple[Tensor, ...]:
    """Evaluate one problem, by plain autograd if it takes a path that ``torch.func`` cannot run."""
    with attempt():
        return way(*map(Tensor.clone, tensors))
    try:
        return task.by_autograd(*tensors)
    except RuntimeError as error:
        task.function.blame_numpy(error)
        raise
