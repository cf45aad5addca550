"""Put into words what ``parallelize`` has found in a model, and how it runs."""

from collections import Counter
from collections.abc import Iterator
from itertools import takewhile

from torch import nn

from ...branches.explain import lane_name
from ...core.placement import device_totals, is_accelerator, size_of, weights_of, words_for
from ...core.reasons import FallbackReason
from ...core.runtime.streams import can_capture
from ...core.summary import BranchSummary, Edge, Summary, plural
from . import region
from .program import ForkedProgram, Partition
from .region import RegionSettings, Route
from .stages import Stage, Stages


def summarize(stages: Stages, *, static: bool) -> list[Summary]:
    """Return a section for the model, and one for each submodule that runs on its own."""
    found, pending = [], [stages.root]
    for stage in pending:
        route = stage.region.latest
        found.append(_of_stage(stage, stages.settings, static=static))
        pending += filter(None, map(stages.by_module.get, route.parts if route else ()))
    return found


def chains(stages: Stages) -> dict[Partition, BranchSummary]:
    """Return a row for each chain of every kind of call."""
    return {
        partition: _row(name, partition, _state_of(stage)[0])
        for stage in stages.by_module.values()
        for program in stage.region.programs
        for name, partition in zip(
            _names(program, stages.settings), program.partitions, strict=True
        )
    }


def _state_of(stage: Stage) -> tuple[str, FallbackReason | None]:
    static = stage.runner.latest and stage.runner.latest.static
    runs_as, why, _ = static.state_of(0) if static else ("eager", None, None)
    return "replay" if stage.region.was_captured and not why else runs_as, why


def _of_stage(stage: Stage, settings: RegionSettings, *, static: bool) -> Summary:
    runs_as, why = _state_of(stage)
    is_forked = stage.region.has_forked or runs_as == "replay"
    notes = [f"It is not replayed: {why}."] if why else []
    module, route = stage.region.module, stage.region.latest
    return of_route(module, route, settings, runs_as, notes, static=static, is_forked=is_forked)


def of_route(
    module: nn.Module,
    route: Route | None,
    settings: RegionSettings,
    runs_as: str,
    notes: list[str],
    *,
    static: bool,
    is_forked: bool,
) -> Summary:
    name, totals = settings.name_of(module), device_totals(weights_of(module))
    if route is None:
        return Summary(name, "not traced yet", notes=("Its branches are found on its first call.",))
    if route.program is None:
        words = region.words_for(module, route, settings)
        return Summary(name, f"plain forward, {runs_as}", notes=(words, *notes))
    partitions = route.program.partitions
    devices = list(dict.fromkeys(partition.device for partition in partitions if partition.device))
    lanes = len({(partition.device, partition.lane) for partition in partitions})
    if settings.strategy == "sequential":
        notes.append('It runs its plain forward, as strategy="sequential" asks.')
    elif is_forked or route.spans or settings.strategy != "auto":
        notes.append("Each chain waits only for what it takes, and for those that share memory.")
    else:
        notes.append("It runs its plain forward: on one device, lanes pay only in a CUDA graph.")
        if any(map(can_capture, devices)) and not static:
            notes.append("Faster, if shapes repeat: static=True, or CapturedStep around the step.")
    if route.program.depth:
        notes.append(route.program.depth.note("chain"))
    names = list(_names(route.program, settings))
    chains = dict(zip(names, partitions, strict=True))
    rows = tuple(_row(own, chain, runs_as) for own, chain in chains.items())
    edges = tuple(Edge(names[need], own) for own, chain in chains.items() for need in chain.needs)
    headline = f"{plural(len(rows), 'chain')} in {plural(lanes, 'lane')} on {words_for(devices)}"
    return Summary(name, headline, rows, totals, tuple(notes), "chain", edges)


def _names(program: ForkedProgram, settings: RegionSettings) -> Iterator[str]:
    """A chain is named for the module that holds all its layers, or for its operation."""
    counts: Counter[str] = Counter()
    for partition in program.partitions:
        layers = [op.scope[-1] for op in partition.operations if op.scope]
        paths = [settings.name_of(layer).split(".") for layer in layers]
        name = ".".join(parts[0] for parts in takewhile(_are_one, zip(*paths, strict=False)))
        if paths and not name:
            name = f"{paths[0][0]}..{paths[-1][0]}"
        if not paths:
            name = partition.operations[-1].name.strip("_")
        counts[name] += 1
        yield name if counts[name] == 1 else f"{name} #{counts[name]}"


def _are_one(parts: tuple[str, ...]) -> bool:
    return len(set(parts)) == 1


def _row(name: str, partition: Partition, runs_as: str) -> BranchSummary:
    weights = [v.held for op in partition.operations for v in op.reads if v.held is not None]
    number, device = partition.lane, str(partition.device) if partition.device else None
    lane = lane_name(number) if is_accelerator(partition.device) else f"lane {number}"
    title = plural(len(partition.operations), "operation")
    return BranchSummary(name, title, device, lane, runs_as, *size_of(weights))
