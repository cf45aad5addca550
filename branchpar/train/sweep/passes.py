"""One pass over some batches: to train, to evaluate or to predict."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.modules.lazy import LazyModuleMixin
from torch.utils.data import DataLoader

from ...branches.execution.transfer import gather
from ...core import trees
from ...core.each import Args, Call, Each
from ...core.placement import weights_of
from ...core.runtime.generators import generators_kept
from ...core.state.backup import Backup
from ...replay.guards import keys
from ..handle import TrainerHandle
from ..learner import Job, Learner, is_criterion, metrics_in
from ..rehearsal import undone
from .batches import Batches
from .feed import Feed
from .loaders import Loaders, Turn
from .means import Averager, Means

Progress = Callable[[int, np.ndarray], None]  # Told how many steps some models have made.


def averaged(trainer: TrainerHandle, job: Job, turns: Iterator[Turn], after: Progress) -> Means:
    """Train or evaluate on all of an epoch's steps. Return each model's mean loss and metrics."""
    averager = Averager(len(trainer.learners))
    for turn in turns:
        for results in trainer.run(job, turn.inputs, turn.mask):
            averager.add(results, turn.samples)
            after(results.steps, turn.mask)
    return averager.means()


def with_monitor_checked(
    trainer: TrainerHandle, turns: Iterator[Turn], monitor: str, validation: Loaders | None
) -> Iterator[Turn]:
    """Check that each loss returns the monitored metric, and return the epoch's steps intact.

    Each loss is called once on the first batch, and its effects are undone.
    """
    first = next(turns)
    if validation is None:
        lacking = _lacking(trainer, first, monitor)
    else:
        with trainer.evaluating():
            # To start the validation's loader may move its generator, so it comes second.
            lacking = _lacking(trainer, first, monitor, may_fail=True)
            if lacking is not None:
                others = validation.epoch(trainer.active, trainer.shard.own)
                lacking = _lacking(trainer, next(others), monitor)
    if lacking is not None:
        raise unknown_monitor(monitor, *lacking)
    return chain([first], turns)


def _lacking(
    trainer: TrainerHandle, turn: Turn, monitor: str, *, may_fail: bool = False
) -> tuple[Learner, list[str]] | None:
    """Return a model whose loss does not give the metric, with the names of those that it does."""
    chosen = [x for x in trainer.learners if turn.mask[x.index] and not _is_lazy(x)]
    for learner in {id(x.loss): x for x in chosen}.values():
        try:
            with undone(learner), _python_state_kept([learner]):
                _, *extra = trainer.compute(learner, Job.EVALUATE, turn.call)
        except Exception:
            if not may_fail:
                raise
            extra = []  # The validation's batches may have another form.
        if monitor not in (names := list(metrics_in(extra[0])) if extra else []):
            return learner, names
    return None


@contextmanager
def _python_state_kept(learners: Sequence[Learner]) -> Iterator[None]:
    """Undo what the models and losses do to counters and logs, as the loop makes no such call."""
    backup = Backup()
    backup.add(root for learner in learners for root in (learner.model, learner.loss))
    try:
        with backup.watching():
            yield
    finally:
        backup.restore()


def with_lazy_hooks_run(trainer: TrainerHandle, turns: Iterator[Turn]) -> Iterator[Turn]:
    """Call resumed lazy models once, with no effect, so that their first step can be fused.

    They have their weights, but keep until their first call the hook that would make them.
    """
    first = next(turns)
    for learner in trainer.learners:
        was_warm = first.mask[learner.index] and learner.plain_calls[Job.TRAIN]
        if was_warm and any(isinstance(m, LazyModuleMixin) for m in learner.model.modules()):
            with undone(learner):
                trainer.compute(learner, Job.EVALUATE, first.call)
    return chain([first], turns)


def _is_lazy(learner: Learner) -> bool:
    """Tell whether a model makes its weights on its first call, which cannot be undone."""
    return any(map(torch.nn.parameter.is_lazy, weights_of(learner.model)))


def refuse_nan_data(trainer: TrainerHandle, loaders: Loaders) -> None:
    """Raise if the data holds a NaN or an infinity that reaches a loss. A loss may mask them."""
    place, mask = loaders.first_not_finite(), trainer.active & trainer.shard.own
    if place is None or not mask.any() or any(map(_is_lazy, trainer.learners)):
        return
    state, losses = loaders.state_dict(), np.zeros(len(mask))
    # Some losses cannot be evaluated without gradients. The history then tells of their NaNs.
    with (
        suppress(Exception),
        trainer.evaluating(),
        generators_kept(x.device for x in trainer.learners if x.device),
        keys.eagerly(),
        _python_state_kept(trainer.learners),
    ):
        losses = averaged(trainer, Job.EVALUATE, loaders.epoch(mask, mask), lambda *_: None)[None]
    loaders.load_state_dict(state)
    for index in np.flatnonzero(mask & ~np.isfinite(losses)).tolist():
        raise ValueError(
            f"{place}, and the loss of model {trainer.learners[index].name!r} is {losses[index]}. "
            "Nothing was changed.\nFill such values, leave their rows out, or have the loss mask "
            "them."
        )


def unknown_monitor(monitor: str, learner: Learner, names: Sequence[str]) -> ValueError:
    has = f"has the metrics {list(names)}" if names else "has no metrics"
    return ValueError(
        f"monitor is {monitor!r}, but the loss of model {learner.name!r} {has}.\n"
        f"Have it return (loss, {{{monitor!r}: scalar}}), or pass monitor=None for the loss."
    )


# evaluate and predict, given batches


def are_batches(learners: Sequence[Learner], job: Job, call: Call) -> bool:
    """Tell whether ``evaluate`` or ``predict`` was given loaders, and not one batch.

    A loss that takes one batch argument may be meant to go through a loader by itself.
    """
    args, kwargs = call
    if kwargs or len(args) != 1:
        return False
    loaders = list(args[0]) if type(args[0]) is Each and _is_listed(args[0]) else [args[0]]
    if all(isinstance(loader, Batches) for loader in loaders):
        return True
    if job is Job.PREDICT:
        return all(isinstance(loader, DataLoader) for loader in loaders)
    if not all(isinstance(loader, DataLoader | list | Iterator) for loader in loaders):
        return False
    return all(is_criterion(x.loss) or not _takes(x.loss, 2) for x in learners)


def _is_listed(each: Each) -> bool:
    return isinstance(each.values, list | dict) and bool(each.values)


def _takes(function: Any, count: int) -> bool:
    try:
        inspect.signature(function).bind(*[None] * count)
    except TypeError:
        return False
    except ValueError:  # It has no signature.
        pass
    return True


def evaluate_all(trainer: TrainerHandle, batches: Any) -> tuple[Tensor, None]:
    loaders, is_local = Loaders("batches", batches, trainer), trainer.shard.own
    losses = np.full(len(is_local), np.nan)
    if is_local.any():
        turns = loaders.epoch(is_local, is_local)
        losses = averaged(trainer, Job.EVALUATE, turns, lambda *_: None)[None]
    return torch.tensor(losses, dtype=trainer.learners[0].dtype, device=trainer.home()), None


def predict_all(trainer: TrainerHandle, batches: Any) -> dict[int, Any]:
    """Return the outputs of this rank's models, joined along their samples."""
    is_local, parts = trainer.shard.own, dict[int, list[tuple[Any, int]]]()
    loaders = Loaders("batches", batches, trainer, is_for_predictions=True)
    learners = [learner for learner in trainer.learners if is_local[learner.index]]
    counts: set[int] = set()
    for turn in loaders.epoch(is_local, is_local) if is_local.any() else ():
        assert not isinstance(turn.inputs, Feed)
        args = turn.inputs[0]
        counts = counts or {_inputs_among(width_of(args), x) for x in learners}
        if len(counts) > 1:
            raise ValueError(
                f"some models take {min(counts)} columns of a batch, and others {max(counts)}.\n"
                "Call predict with Each of Args."
            )
        for inner in _spliced(args):
            inner.args = inner.args[: min(counts)]
        for results in trainer.run(Job.PREDICT, (args[: min(counts)], {}), turn.mask):
            for index, output in results.extras.items():
                parts.setdefault(index, []).append((output, turn.samples[index]))
    return {index: _joined(*zip(*pairs, strict=True)) for index, pairs in parts.items()}


def _spliced(args: tuple[Any, ...]) -> list[Args]:
    """Return each model's ``Args`` if the models have separate loaders, or else an empty list."""
    values = args[0].values if len(args) == 1 and type(args[0]) is Each else None
    return [value for value in values if isinstance(value, Args)] if type(values) is list else []


def width_of(args: tuple[Any, ...]) -> int:
    """Return how many positional arguments a model's loss gets."""
    spliced = _spliced(args)
    return len(spliced[0].args if spliced else args)


def _inputs_among(width: int, learner: Learner) -> int:
    """Return how many of a batch's columns are the model's inputs. The others are targets."""
    forward, loss = learner.model.forward, learner.loss
    counts = [count for count in range(1, width + 1) if _takes(forward, count)] or [width]
    if len(counts) == 1 or width < learner.width:
        return counts[-1]
    if is_criterion(loss):
        return min(counts[-1], width - 1)
    if not _takes(loss, width + 1):
        return counts[-1]
    # The columns that forward can do without are inputs if the loss has the same names for them.
    optional, offered = _names(forward)[counts[0] : counts[-1]], _names(loss)[counts[0] + 1 :]
    if len(optional) == len(counts) - 1 and optional == offered[: len(optional)]:
        return counts[-1]
    raise ValueError(
        f"model {learner.name!r} takes {counts[0]} to {counts[-1]} of a batch's {width} columns, "
        "so predict cannot tell its inputs from the targets.\nLeave the targets out, or give the "
        "inputs the same names in the loss as in forward."
    )


def _names(function: Any) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]


def _joined(outputs: Sequence[Any], samples: Sequence[int]) -> Any:
    columns = zip(*map(trees.leaves, outputs), strict=True)

    def join(first: Any) -> Any:
        column = next(columns)
        if not isinstance(first, Tensor):
            return first
        shapes = [tuple(part.shape) for part in column]
        # Time-major outputs and a recurrent layer's state have the samples on their second axis.
        sizes = list(zip(*shapes, strict=False))[:2]
        axis = sizes.index(tuple(samples)) if tuple(samples) in sizes else 0
        if first.dim() == 0 or len({shape[:axis] + shape[axis + 1 :] for shape in shapes}) > 1:
            raise ValueError(
                f"outputs of the shapes {list(dict.fromkeys(shapes))} cannot be joined along "
                "their samples.\nCall predict on one batch at a time."
            )
        return torch.cat(gather(list(column), first.device), axis)

    return trees.map_leaves(join, outputs[0])
