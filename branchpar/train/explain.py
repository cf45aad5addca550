"""Put into words where a trainer's models run, which are fused, and why others are not."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain

import torch

from ..branches.execution.history import Depth, Pace
from ..core.placement import spread_of, weights_of, words_for
from ..core.runtime.streams import can_capture
from ..core.summary import (
    BranchSummary,
    StreamUse,
    Summary,
    device_totals,
    group_note,
    listed,
    named,
    plural,
    size_of,
    unused_gpus,
)
from .learner import Job, Learner
from .sharding import Shard
from .static.status import RunStatus

_EAGER = "Model {} runs eagerly", "Models {} run eagerly"
_NOT_FUSED = "Model {} is not fused", "Models {} are not fused"
_EAGER_STEP = "Model {}'s optimizer steps eagerly", "For models {}, the optimizer steps eagerly"


def summarize(
    learners: Sequence[Learner],
    home: torch.device,
    active: Sequence[bool],
    latest: Mapping[Job, Mapping[int, RunStatus]] | None,
    shard: Shard,
    depth: Depth | None,
    pace: Pace,
) -> Summary:
    """Describe the latest step. ``latest`` is None without ``static``."""
    known = next((latest[job] for job in Job if job in latest), {}) if latest else {}
    unknown = RunStatus("eager" if latest is None else "warm-up")
    statuses = [
        known.get(learner.index, unknown) if active[learner.index] else RunStatus("inactive")
        for learner in learners
    ]
    statuses = [
        status if is_own else RunStatus(f"rank {rank}")
        for status, is_own, rank in zip(statuses, shard.own, shard.owners, strict=True)
    ]
    rows = [
        BranchSummary(
            learner.name,
            type(learner.model).__name__,
            None if learner.device is None else str(learner.device),
            _lane(status),
            status.runs_as,
            *size_of(weights_of(learner.model)),
        )
        for learner, status in zip(learners, statuses, strict=True)
    ]
    local = [learner for learner in learners if shard.own[learner.index]]
    spreads = {x.name: spread_of(weights_of(x.model)) for x in local if x.device is None}
    devices = list(filter(None, dict.fromkeys(chain((x.device for x in local), *spreads.values()))))
    share = f"Rank {shard.ranks.rank} of {shard.ranks.size} trains {plural(len(local), 'model')}."
    notes = [
        *[f"{share} The others' weights here are not current."] * (shard.ranks.size > 1),
        *(["Shared arguments are copied once to each device."] if len(devices) > 1 else []),
        *(f"Model {n} is spread over {listed(on)}." for n, on in spreads.items() if on),
        *([depth.note("model")] if depth else []),
        *_groups(learners, statuses),
        *_reasons(learners, statuses),
        *_advice(local, devices, pace, is_static=latest is not None),
    ]
    places = words_for(devices if local else [home])
    return Summary(
        "ParallelTrainer",
        f"{plural(len(rows), 'model')} on {places}, losses on {home}",
        tuple(rows),
        device_totals([tensor for learner in learners for tensor in weights_of(learner.model)]),
        tuple(notes),
        "model",
    )


def _lane(status: RunStatus) -> str:
    if status.group is None:
        return "-" if status.runs_as.startswith(("inactive", "rank")) else "in line"
    return f"{'group' if status.runs_as == 'fused' else 'stream'} {status.group}"


def _groups(learners: Sequence[Learner], statuses: Sequence[RunStatus]) -> Iterator[str]:
    groups: dict[int | None, list[str]] = {}
    for learner, status in zip(learners, statuses, strict=True):
        if status.runs_as == "fused":
            groups.setdefault(status.group, []).append(learner.name)
    for number, names in groups.items():
        first = next(
            status for status in statuses if status.runs_as == "fused" and status.group == number
        )
        yield group_note(number, names, "model", first.unbatched)
    if recorded := [status.stream_use for status in statuses if status.stream_use]:
        yield "On each GPU, the groups and streams are replayed as one CUDA graph."
        yield from StreamUse.of_all(list({id(use): use for use in recorded}.values())).notes()
    if any(status.runs_as == "warm-up" for status in statuses):
        yield "Static models are fused or recorded once a call has come a few times."


def _reasons(learners: Sequence[Learner], statuses: Sequence[RunStatus]) -> Iterator[str]:
    names_by_note: dict[tuple[str, str, str], list[str]] = {}
    for learner, status in zip(learners, statuses, strict=True):
        if status.reason is not None:
            verbs = _EAGER if status.runs_as == "eager" else _NOT_FUSED
            names_by_note.setdefault((*verbs, str(status.reason)), []).append(learner.name)
        if status.eager_step is not None:
            names_by_note.setdefault((*_EAGER_STEP, str(status.eager_step)), []).append(
                learner.name
            )
    for (one, several, reason), names in names_by_note.items():
        yield f"{(one if len(names) == 1 else several).format(named(names))}: {reason}."


def _advice(
    learners: Sequence[Learner],
    devices: list[torch.device],
    pace: Pace,
    *,
    is_static: bool,
) -> Iterator[str]:
    yield from unused_gpus(devices, len(learners), {x.name: x.model for x in learners}, "model")
    if not is_static and (len(learners) > 1 or any(map(can_capture, devices))):
        yield pace.advice("static=True")
