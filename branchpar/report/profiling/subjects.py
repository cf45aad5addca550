"""Define the step that ``profile`` runs for a module, a trainer or a ``CapturedStep``."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...branches.spread.wrapper import Parallelized, awaits_placement, place_for
from ...core import trees
from ...core.each import Call
from ...core.state.named import named_by
from ...replay.step.captured_step import CapturedStep
from ...train.learner import Job
from ...train.trainer import ParallelTrainer, handle_of
from .restorer import KINDS, StateRestorer


@dataclass
class Subject:
    """The object to profile, a function that runs one step, and that step's label (``work``)."""

    obj: Any
    name: str
    step: Callable[[], Any]
    work: str


def subject_for(obj: Any, call: Call, restorer: StateRestorer, *, backward: bool) -> Subject:
    """Build the ``Subject`` for profiling ``obj``, and save the state that it is known to use."""
    if isinstance(obj, Parallelized) and awaits_placement(obj):
        place_for(obj, call)  # Its weights move on its first call, which must not be undone.
    restorer.keep(trees.leaves(call))
    if isinstance(obj, nn.Module):
        return _of_module(obj, call, restorer, backward=backward)
    if isinstance(obj, ParallelTrainer):
        return _of_trainer(obj, call, restorer, backward=backward)
    if not isinstance(obj, CapturedStep):
        raise TypeError(
            "profile takes a module, a ParallelTrainer or a CapturedStep, "
            f"not {type(obj).__name__}."
        )
    inventory = obj.__branchpar_inventory__()
    for used in (*named_by(obj.step, KINDS), *inventory.modules, *obj.optimizers, obj.step):
        restorer.keep(used)
    name = inventory.summaries[0].name
    return Subject(obj, name, lambda: _called(obj, _fresh(call, {})), "whole step")


def _roots(call: Call) -> dict[int, Tensor]:
    """Return a detached leaf for each non-leaf argument, whose graph a backward would free."""
    tensors = [tensor for tensor in trees.tensors_in(call) if tensor.grad_fn is not None]
    return {id(tensor): tensor.detach().requires_grad_() for tensor in tensors}


def _fresh(call: Call, roots: dict[int, Tensor]) -> Call:
    """Copy the arguments' containers for one step, with clones of ``roots`` swapped in by id."""
    return trees.substitute(call, {key: x.clone() for key, x in roots.items()}, always_copy=True)


def _called(function: Callable[..., Any], call: Call) -> Any:
    return function(*call[0], **call[1])


def _of_module(
    module: nn.Module, call: Call, restorer: StateRestorer, *, backward: bool
) -> Subject:
    if any(map(awaits_placement, module.modules())):
        raise ValueError(
            "a parallelized model in here places its weights on its first call.\n"
            "Call it once first, or give parallelize an example."
        )
    restorer.keep(module)
    roots = _roots(call)
    leaves = [*module.parameters(), *roots.values()]
    leaves += [t for t in trees.tensors_in(call) if t.is_leaf and t.requires_grad]

    def step() -> None:
        for leaf in leaves:
            leaf.grad = None
        with torch.set_grad_enabled(backward and torch.is_grad_enabled()):
            result = _called(module, _fresh(call, roots))
        if outputs := [t for t in trees.tensors_in(result) if t.grad_fn is not None] * backward:
            subject.work = "forward and backward"
            torch.autograd.backward(outputs, list(map(torch.ones_like, outputs)))

    wrapped = module.__branchpar_inventory__().modules if isinstance(module, Parallelized) else ()
    name = type(next(iter(wrapped), module)).__name__
    no_gradient = " only: no output tensor needs a gradient" * backward
    subject = Subject(module, name, step, f"forward{no_gradient}")
    return subject


def _of_trainer(
    trainer: ParallelTrainer, call: Call, restorer: StateRestorer, *, backward: bool
) -> Subject:
    handle = handle_of(trainer)
    if backward and not handle.active.any():
        raise ValueError("no model is active, so a step does nothing.\nSet trainer.active.")
    for learner in handle.learners:
        for used in (learner.model, *named_by(learner.loss, KINDS), vars(learner)):
            restorer.keep(used)
    calls, roots = handle.learners[0].recipe.accumulate if backward else 1, _roots(call)

    job, mask = (Job.TRAIN, handle.active) if backward else (Job.EVALUATE, handle.shard.own)

    def step() -> None:
        for _ in range(calls):
            arguments = _fresh(call, roots)
            with nullcontext() if backward else handle.evaluating():
                handle.run(job, arguments, mask)  # Other ranks take no part.

    work = f"{calls} calls of step" if calls > 1 else "step" if backward else "evaluate"
    return Subject(trainer, "ParallelTrainer", step, work)
