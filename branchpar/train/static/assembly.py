"""Build a ``StepPlan``: divide the models into fused and unfused units, and capture each GPU's."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor

from ...core.reasons import Cause, FallbackReason, Unreplayable
from ...core.runtime.generators import AllGenerators
from ...core.runtime.streams import can_capture
from ...core.switches import is_on
from ...replay.graphs.graph import free_failed_capture
from ...replay.graphs.recording import NeedsHost
from ..learner import Job, metrics_in
from ..sweep.feed import Feed
from .device_step import DeviceStep
from .fused import Failed, FusedUnit
from .model_call import ExecMode, ModelCall
from .model_replayer import ModelReplayer
from .param_store import ParamStore, build_store, find_store
from .solo import SoloUnit
from .step_plan import StepPlan
from .unit import Unit

_FAST = ExecMode.FUSED, ExecMode.SOLO


def build_step_plan(
    job: Job,
    models: Sequence[ModelCall],
    tensors: Sequence[Tensor] | None,
    replayers: Sequence[ModelReplayer],
    before_moving: Callable[[], None],
    feed: Feed | None,
) -> StepPlan | None:
    """Build a ``StepPlan`` from the models' ``ExecMode``s. Given ``tensors``, capture its graphs.

    If a capture fails, the models to blame are marked, and None is returned. ``before_moving`` is
    called before any weights move into a store.
    """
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
    stores = (
        _stores_for(list(groups.values()), replayers, before_moving) if job is Job.TRAIN else None
    )

    units: dict[Any, list[Unit]] = {}
    for position, group in enumerate(groups.values()):
        unit = FusedUnit(job, group, stores[position] if stores else None)
        units.setdefault(group[0].learner.device, []).append(unit)
    fusion_groups = [group[0].group for group in groups.values()]
    if tensors is None or not all(fusion_group.has_run for fusion_group in fusion_groups):
        steps = [DeviceStep(device, here) for device, here in units.items()]
        awaits_graphs = replayers[0].may_record and any(map(can_capture, units))
        return StepPlan(job, steps, models, is_complete=not teams and not awaits_graphs)

    if any(model.record.trace is None for team in teams.values() for model in team):
        return None  # Its weights have moved along with a group's, so it has to be observed anew.
    for team in teams.values():
        units.setdefault(team[0].learner.device, []).append(SoloUnit(job, team))
    if feed is not None and not (is_on("feed") and all(_can_be_fed(m, feed) for m in models)):
        feed = None
    steps = []
    # The CPU's work blocks the host, so it starts once the others have theirs.
    for device in sorted(units, key=lambda device: not can_capture(device)):
        steps.append(step := DeviceStep(device, sorted(units[device], key=lambda u: u.indices)))
        here = [m for m in models if m.learner.device == device and m.exec_mode in _FAST]
        if can_capture(device) and not _record(step, here, feed or tensors):
            return None
    return StepPlan(job, steps, models, is_complete=True, is_fed=bool(feed and steps))


def _can_be_fed(model: ModelCall, feed: Feed) -> bool:
    """Tell whether a model's graph can gather its batches and sum its metrics without the host."""
    device = model.learner.device
    if model.exec_mode not in _FAST or not can_capture(device):
        return False
    metrics = (value for extra in model.group.result[1:] for value in metrics_in(extra).values())
    are_tensors = all(isinstance(value, Tensor) for value in metrics)
    return are_tensors and feed.devices[model.learner.index] == device


def _stores_for(
    groups: list[list[ModelCall]],
    replayers: Sequence[ModelReplayer],
    before_moving: Callable[[], None],
) -> list[ParamStore]:
    """Return each fusion group's ``ParamStore``, moving weights into a new one where needed."""
    wishes: list[Any] = [([m.learner for m in g], g[0].flat_layout) for g in groups]
    while True:  # A move may take tensors from a store that another group had found.
        stores = [find_store(*wish) for wish in wishes]
        if None not in stores:
            return [store for store in stores if store]
        before_moving()
        for learners, form in wishes:
            if find_store(learners, form) is None:
                build_store(learners, form, replayers)


def _record(step: DeviceStep, models: list[ModelCall], source: Sequence[Tensor] | Feed) -> bool:
    """Capture a device's step, and tell whether it may be replayed. On failure, mark the models."""
    generators, workspace = AllGenerators(()), models[0].replayer.workspaces[(step.device,)]
    reason = None
    try:
        step.record(workspace, source, draws=any(model.group.tape.draws for model in models))
        if all(unit.is_confirmed for unit in step.units):
            return True
    except Failed as failure:
        _blame(Cause.BATCHED_FORM_FAILED(str(failure)), step, models)
    except NeedsHost:
        # Models with the same tape run the same code, so each would break one more capture.
        groups = {model.group for model in _culprits(step, models)}
        for model in models:
            if model.exec_mode is ExecMode.SOLO and model.group in groups:
                model.replayer.set_apart()
    except Unreplayable as error:
        _blame(reason := error.fallback_reason, step, models)
    if reason is not None:
        free_failed_capture(reason)
    generators.restore()  # The models' code is about to be run again.
    return False


def _culprits(step: DeviceStep, models: list[ModelCall]) -> list[ModelCall]:
    return [m for m in models if step.capturing and m.learner.index in step.capturing.indices]


def _blame(reason: FallbackReason, step: DeviceStep, models: list[ModelCall]) -> None:
    """Take the models that broke a capture off the fast path.

    If no unit has raised, the models' own code is suspected first, and then the batched forms.
    """
    unfused = [model for model in models if model.exec_mode is ExecMode.SOLO]
    for model in _culprits(step, models) or unfused or models:
        if model.exec_mode is ExecMode.SOLO:
            model.replayer.refuse(reason)
        else:
            model.group.refusal = reason
