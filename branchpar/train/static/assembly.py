"""Turn models that have their modes into units, and those into a step for each device."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...core.reasons import Cause, FallbackReason, Unreplayable
from ...core.runtime.generators import AllGenerators
from ...core.runtime.streams import can_capture
from ...replay.graphs.graph import NeedsHost, free_failed_capture
from ..learner import Job, metrics_in
from ..sweep.feed import Feed
from .device_step import DeviceStep, FedDeviceStep, RecordedDeviceStep
from .fused import Failed, FusedUnit
from .model_cache import ModelCache
from .model_call import ExecMode, ModelCall
from .param_store import ParamStore, build_store, find_store
from .solo import SoloUnit
from .step_plan import StepPlan
from .unit import Unit


def build_step_plan(
    job: Job,
    models: Sequence[ModelCall],
    tensors: Sequence[Tensor] | None,
    caches: Sequence[ModelCache],
    before_moving: Callable[[], None],
    feed: Feed | None,
) -> StepPlan | None:
    """With a call's tensors, record graphs. If that fails, note why and return None."""
    groups: dict[Hashable, list[ModelCall]] = {}
    teams: dict[int, list[ModelCall]] = {}
    for model in models:
        if model.exec_mode is ExecMode.FUSED:
            learner = model.learner
            is_clipped = learner.recipe.clip_grad_norm is not None
            how = (learner.phase, model.flat_layout, is_clipped) if job is Job.TRAIN else None
            groups.setdefault((model.group, how), []).append(model)
        elif model.exec_mode is ExecMode.SOLO:
            teams.setdefault(model.team, []).append(model)
    stores = _stores_for(list(groups.values()), caches, before_moving) if job is Job.TRAIN else None

    units: dict[Any, list[Unit]] = {}
    for position, group in enumerate(groups.values()):
        unit = FusedUnit(job, group, stores[position] if stores else None)
        units.setdefault(group[0].learner.device, []).append(unit)
    fusion_groups = [group[0].group for group in groups.values()]
    if tensors is None or not all(fusion_group.has_run for fusion_group in fusion_groups):
        steps = [DeviceStep(device, own) for device, own in units.items()]
        is_complete = not teams and not any(map(can_capture, units))
        return StepPlan(job, steps, models, is_complete=is_complete)

    for team in teams.values():
        units.setdefault(team[0].learner.device, []).append(SoloUnit(job, team))
    steps, fast = [], (ExecMode.FUSED, ExecMode.SOLO)
    if feed is not None and not all(
        own.exec_mode in fast
        and can_capture(own.learner.device)
        and feed.devices[own.learner.index] == own.learner.device
        and not _has_python_metrics(own)
        for own in models
    ):
        feed = None  # The host needs each step's batch too.
    # The CPU's work blocks the host, so it starts once the others have theirs.
    for device in sorted(units, key=lambda device: not can_capture(device)):
        own = [model for model in models if model.learner.device == device]
        step = _recorded(device, units[device], own, tensors if feed is None else feed)
        if step is None:
            return None
        steps.append(step)
    return StepPlan(job, steps, models, is_complete=True)


def _has_python_metrics(model: ModelCall) -> bool:
    metrics = (own for extra in model.group.result[1:] for own in metrics_in(extra).values())
    return not all(isinstance(own, Tensor) for own in metrics)


def _stores_for(
    groups: list[list[ModelCall]], caches: Sequence[ModelCache], before_moving: Callable[[], None]
) -> list[ParamStore]:
    wishes: list[Any] = [([m.learner for m in g], g[0].flat_layout) for g in groups]
    while True:  # A move may take tensors from a store that another group had found.
        stores = [find_store(*wish) for wish in wishes]
        if None not in stores:
            return [store for store in stores if store]
        before_moving()
        for learners, form in wishes:
            if find_store(learners, form) is None:
                build_store(learners, form, caches)


def _recorded(
    device: torch.device, units: list[Unit], models: list[ModelCall], given: Sequence[Tensor] | Feed
) -> DeviceStep | None:
    fast = [model for model in models if model.exec_mode in (ExecMode.FUSED, ExecMode.SOLO)]
    if not can_capture(device):
        return DeviceStep(device, units)
    draws = any(model.group.tape.draws for model in fast)
    generators, workspace = AllGenerators(()), models[0].model_cache.workspaces[(device,)]
    reason = None
    try:
        in_order = sorted(units, key=lambda unit: unit.indices)
        kind: Any = FedDeviceStep if isinstance(given, Feed) else RecordedDeviceStep
        step = kind(workspace, in_order, given, draws=draws)
        if all(unit.is_confirmed for unit in units):
            return step
    except Failed as failure:
        _blame(Cause.BATCHED_FORM_FAILED(str(failure)), units, fast)
    except NeedsHost:
        _set_apart(units, fast)
    except Unreplayable as error:
        _blame(reason := error.fallback_reason, units, fast)
    if reason is not None:
        free_failed_capture(reason)
    generators.restore()  # The models' code is about to be run again.
    return None


def _set_apart(units: list[Unit], models: list[ModelCall]) -> None:
    """Models with the same tape run the same code, so each would break one more capture."""
    culprits = {index for unit in units if unit.has_broken_capture for index in unit.indices}
    groups = {model.group for model in models if model.learner.index in culprits}
    for model in models:
        if model.exec_mode is ExecMode.SOLO and model.group in groups:
            model.model_cache.set_apart(model.job, model.record)


def _blame(fallback: FallbackReason, units: list[Unit], models: list[ModelCall]) -> None:
    """If no unit has raised, suspect the models' own code first, and then the batched forms."""
    culprits = {index for unit in units if unit.has_broken_capture for index in unit.indices}
    suspects = [model for model in models if model.learner.index in culprits]
    for model in suspects or [m for m in models if m.exec_mode is ExecMode.SOLO] or models:
        if model.exec_mode is ExecMode.SOLO:
            model.model_cache.block(model.record, fallback)
        else:
            model.group.refusal = fallback
