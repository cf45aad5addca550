"""Decide which models are fused on a call, which take a stream, and which run eagerly."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import chain

import torch
from torch import Tensor

from ...core.placement import connected, has_float64, memory_of, weights_of
from ...core.reasons import Cause, FallbackReason
from ...core.runtime.streams import can_capture
from ...replay.cache import OBSERVED_CALLS
from ...replay.fuse.choice import why_not_worth
from ...replay.fuse.difference import first_difference
from ...replay.fuse.taping import FusionGroup
from ...replay.optim.update import lacks_state, sharing_tensors, why_eager
from ..learner import Job
from .model_call import ExecMode, ModelCall
from .model_replayer import trained_by
from .param_store import is_updated

_TRUSTED_CALLS = OBSERVED_CALLS + 1  # As many as a warm-up has.
_WATCHED = (ExecMode.READS_TRACED, ExecMode.TAPED, ExecMode.VERIFIED, ExecMode.OBSERVED)


def assign_modes(
    models: Sequence[ModelCall], job: Job, *, may_watch: bool, is_repeatable: bool
) -> None:
    """Give each model its ``ExecMode``. Without ``may_watch``, none is taped or observed.

    With ``is_repeatable``, a group that has shrunk is judged anew, as a new trainer would judge it.
    """
    teams = _teams(models, job)
    like: dict[FusionGroup, list[ModelCall]] = {}
    for team in teams:
        for model in team:
            model.team = team[0].learner.index
            if fusion_group := _assign_untaped(model, job):
                model.reason = _why_alone(model, team, job)
                if model.reason is None:
                    like.setdefault(fusion_group, []).append(model)
                else:
                    _assign_solo(model, job)
    for fusion_group, group in like.items():
        is_settled = fusion_group.is_verified and not is_repeatable
        reason = None if is_settled else why_not_worth(fusion_group.tape, len(group))
        if reason is not None and reason.cause is Cause.ALONE and len(like) > 1:
            reason = _why_unlike(
                group[0], next(other[0] for other in like.values() if other is not group)
            )
        for model in group:
            model.reason = reason
            if reason is not None:
                _assign_solo(model, job)
            elif fusion_group.is_verified and _is_ready(model, job):
                model.exec_mode = ExecMode.FUSED
        if reason is None and not fusion_group.is_verified:
            # They take turns, since a model whose loss is NaN can verify nothing.
            group[fusion_group.attempts % len(group)].exec_mode = ExecMode.VERIFIED
    for team in teams:
        _keep_in_order(team, job)
    for model in models:
        if model.exec_mode in _WATCHED and not may_watch:
            model.exec_mode = ExecMode.WAITING


def may_be_rehearsed(model: ModelCall) -> bool:
    """Tell whether a model's warm-up for fusion may use extra calls whose effects are undone."""
    if model.fallback_reason or model.is_separate or model.reason:
        return False
    record = model.record
    is_due = not (record.fusion_group and record.is_proven) or model.exec_mode is ExecMode.VERIFIED
    return is_due and model.learner.plain_calls[model.job] >= _TRUSTED_CALLS


def _why_unlike(model: ModelCall, other: ModelCall) -> FallbackReason:
    words = first_difference(model.group.tape, other.group.tape)
    return Cause.UNLIKE(words, repr(other.learner.name))


def _assign_untaped(model: ModelCall, job: Job) -> FusionGroup | None:
    """Return the model's fusion group if it has a usable one. Otherwise set its mode."""
    if model.known is not None and model.learner.device is None:
        model.record.fallback_reasons = (Cause.SPANS("several devices"),)
    elif model.known is not None and model.learner.device and not has_float64(model.learner.device):
        model.record.fallback_reasons = (Cause.NO_FLOAT64(model.learner.device),)
    if model.fallback_reason is not None or model.is_separate:
        # It runs after the others, which is wrong if its loss reads their weights.
        is_known = job is not Job.TRAIN or model.replayer.reads is not None
        model.exec_mode = ExecMode.EAGER if is_known else ExecMode.READS_TRACED
        return None
    record = model.record
    if record.fusion_group is None and record.is_steady:
        model.exec_mode = ExecMode.TAPED
    return record.fusion_group


def _why_alone(model: ModelCall, team: list[ModelCall], job: Job) -> FallbackReason | None:
    if len(team) > 1:
        return Cause.SHARES_STATE()
    if model.group.refusal is None and job is Job.TRAIN and not model.flat_layout:
        return Cause.ODD_PARAMETERS()
    return model.group.refusal


def _assign_solo(model: ModelCall, job: Job) -> None:
    if not can_capture(model.learner.device):
        model.exec_mode = ExecMode.EAGER
    elif not model.replayer.may_record:
        model.exec_mode, model.reason = ExecMode.EAGER, Cause.SWITCHED_OFF("replay")
    elif model.record.observations < OBSERVED_CALLS:
        model.exec_mode = ExecMode.OBSERVED
    elif _is_ready(model, job):
        model.exec_mode = ExecMode.SOLO


def _is_ready(model: ModelCall, job: Job) -> bool:
    """Tell whether a model has the guards, gradients and optimizer state that recording needs."""
    learner, graded = model.learner, model.record.graded
    if job is not Job.TRAIN or not model.record.is_proven:
        return model.record.is_proven
    misfits = ((p.grad is not None) != (id(p) in graded) for p in trained_by(learner))
    if not learner.phase.is_first and any(misfits):
        return False
    is_stock = learner.scaler is None and why_eager(learner.optimizer) is None
    return not (learner.phase.is_last and is_stock and lacks_state(learner.optimizer, graded))


def _keep_in_order(team: list[ModelCall], job: Job) -> None:
    """Keep models that share state in order: all in a graph, updates included, or all outside."""
    if len(team) == 1:
        return
    optimizers = [model.learner.optimizer for model in team if job is Job.TRAIN]
    is_stuck = bool(sharing_tensors(optimizers)) or any(
        model.exec_mode is ExecMode.EAGER
        or (
            model.exec_mode is ExecMode.SOLO
            and job is Job.TRAIN
            and model.learner.phase.is_last
            and not is_updated(model.learner, model.record.graded)
        )
        for model in team
    )
    if is_stuck or any(model.exec_mode is not ExecMode.SOLO for model in team):
        for model in team:
            if model.exec_mode is ExecMode.SOLO:
                model.exec_mode = ExecMode.EAGER if is_stuck else ExecMode.WAITING


def _teams(models: Sequence[ModelCall], job: Job) -> list[list[ModelCall]]:
    """Group the models that must run in order, since one writes a tensor that another uses."""
    writers: dict[Hashable, int] = {}
    written = [_memory(_written_by(model, job)) for model in models]
    for position, places in enumerate(written):
        for place in places:
            writers.setdefault(place, position)
    links = [
        (writers[place], position)
        for position, model in enumerate(models)
        for place in written[position] | _memory(_read_by(model))
        if place in writers
    ]
    return [[models[i] for i in team] for team in connected(len(models), links)]


def _memory(tensors: Iterable[Tensor]) -> set[Hashable]:
    return {memory_of(t) for t in tensors if not torch.nn.parameter.is_lazy(t)}


def _read_by(model: ModelCall) -> Iterable[Tensor]:
    if model.known is not None and model.record.fusion_group is not None:
        return model.record.externals
    return chain(model.replayer.reads or (), *map(weights_of, model.learner.modules))


def _written_by(model: ModelCall, job: Job) -> Iterator[Tensor]:
    learner, record = model.learner, model.known
    yield from record.written if record and record.fusion_group else learner.model.buffers()
    if job is Job.TRAIN:
        yield from trained_by(learner)
        for state in learner.optimizer.state.values():
            values = state.values() if isinstance(state, dict) else ()
            yield from (value for value in values if isinstance(value, Tensor))
        if model.fallback_reason or model.is_separate:  # It may leave gradients in others' weights.
            yield from (p for p in learner.model.parameters() if p.requires_grad)
