"""One pass over some batches: to train, to evaluate or to predict."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from ... import trees
from ...branches.execution.transfer import gather
from ...each import Args, Call, Each
from ..handle import TrainerHandle
from ..learner import Job, Learner, is_criterion, metrics_in
from ..rehearsal import undone
from .batches import Batches
from .feed import Feed
from .loaders import Loaders, Turn
from .means import Averager, Means

Progress = Callable[[int, np.ndarray], None]  # Told how many steps some models have made.


def averaged(trainer: TrainerHandle, job: Job, turns: Iterator[Turn], after: Progress) -> Means:
    averager = Averager(len(trainer.learners))
    for turn in turns:
        for results in trainer.run(job, turn.given, turn.mask):
            averager.add(results, turn.samples)
            after(results.steps, turn.mask)
    return averager.means()


def with_monitor_checked(
    trainer: TrainerHandle, turns: Iterator[Turn], monitor: str, validation: Loaders | None
) -> Iterator[Turn]:
    """Call each loss once on the first batch, with no effect, to see which metrics it has."""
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
    chosen = [learner for learner in trainer.learners if turn.mask[learner.index]]
    call = turn.given.call() if isinstance(turn.given, Feed) else turn.given
    for learner in {id(own.loss): own for own in chosen}.values():
        try:
            with undone(learner):
                _, *extra = trainer.compute(learner, Job.EVALUATE, call)
        except Exception:
            if not may_fail:
                raise
            extra = []  # The validation's batches may have another form.
        if monitor not in (names := list(metrics_in(extra[0])) if extra else []):
            return learner, names
    return None


def unknown_monitor(monitor: str, learner: Learner, names: Sequence[str]) -> ValueError:
    has = f"has the metrics {list(names)}" if names else "has no metrics"
    return ValueError(
        f"monitor is {monitor!r}, but the loss of model {learner.name!r} {has}.\n"
        f"Have it return (loss, {{{monitor!r}: scalar}}), or pass monitor=None for the loss."
    )


# evaluate and predict, given batches


def are_batches(learners: Sequence[Learner], job: Job, call: Call) -> bool:
    """A loss of one argument may be meant to go through a loader by itself."""
    args, kwargs = call
    if kwargs or len(args) != 1:
        return False
    loaders = list(args[0]) if type(args[0]) is Each and _is_listed(args[0]) else [args[0]]
    if all(isinstance(own, Batches) for own in loaders):
        return True
    if job is Job.PREDICT:
        return all(isinstance(own, DataLoader) for own in loaders)
    if not all(isinstance(own, DataLoader | list | Iterator) for own in loaders):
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
    loaders, own = Loaders("batches", batches, trainer), trainer.shard.own
    losses = np.full(len(own), np.nan)
    if own.any():
        losses = averaged(trainer, Job.EVALUATE, loaders.epoch(own, own), lambda *_: None)[None]
    return torch.tensor(losses, dtype=trainer.learners[0].dtype, device=trainer.home()), None


def predict_all(trainer: TrainerHandle, batches: Any) -> dict[int, Any]:
    """Return the outputs of this rank's models, joined along their first axis."""
    own, parts = trainer.shard.own, dict[int, list[Any]]()
    loaders = Loaders("batches", batches, trainer, is_for_predictions=True)
    forwards = [learner.model.forward for learner in trainer.learners if own[learner.index]]
    count = 0
    for turn in loaders.epoch(own, own) if own.any() else ():
        assert not isinstance(turn.given, Feed)
        args = turn.given[0]
        spliced = [] if len(args) > 1 or type(args[0]) is not Each else args[0].values
        spliced = [x for x in spliced if isinstance(x, Args)] if type(spliced) is list else []
        count = count or _inputs_among(len(spliced[0].args if spliced else args), forwards)
        for inner in spliced:
            inner.args = inner.args[:count]
        for results in trainer.run(Job.PREDICT, (args[:count], {}), turn.mask):
            for index, output in results.extras.items():
                parts.setdefault(index, []).append(output)
    return {index: _joined(outputs) for index, outputs in parts.items()}


def _inputs_among(count: int, forwards: Sequence[Any]) -> int:
    """The last columns may be targets, which no model takes."""
    fitting = (n for n in range(count, 0, -1) if all(_takes(own, n) for own in forwards))
    return next(fitting, count)


def _joined(outputs: list[Any]) -> Any:
    columns = zip(*map(trees.leaves, outputs), strict=True)

    def join(first: Any) -> Any:
        column = next(columns)
        if not isinstance(first, Tensor):
            return first
        if first.dim() == 0 or len({own.shape[1:] for own in column}) > 1:
            shapes = list(dict.fromkeys(tuple(own.shape) for own in column))
            raise ValueError(
                f"outputs of the shapes {shapes} cannot be joined along their first axis.\n"
                "Call predict on one batch at a time."
            )
        return torch.cat(gather(list(column), first.device))

    return trees.map_leaves(join, outputs[0])
