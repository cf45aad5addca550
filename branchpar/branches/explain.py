"""Put into words where a module's tasks run, how and why, and what would be faster."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import torch

from ..core.placement import is_accelerator, plural_of, weights_of, words_for
from ..core.reasons import FallbackReason
from ..core.runtime.streams import can_capture
from ..core.summary import (
    BranchSummary,
    Edge,
    Inventory,
    Summary,
    group_note,
    listed,
    named,
    plural,
    size_of,
    unused_gpus,
)
from .execution.plan import Task
from .graph.functions import title_of
from .layout import Layout
from .replay_seam import FusionStatus
from .spread.notes import layers_note, pipeline_notes, planned, totals
from .task_graph import RunInfo, Runner, TaskGraph

_MOST_LISTED = 4
_META = torch.device("meta")


def inventory(runner: Runner, name: str, devices: Any) -> Inventory:
    """Return a module's data for reports. ``devices`` is the module's ``devices`` attribute."""
    options, parts = runner.graph.options, runner.graph.parts
    weights = {key: weights_of(part) for key, part in parts.items()}
    how: Any = {"strategy": options.strategy, "is_static": options.static, "chunks": options.chunks}
    return Inventory.of_rows(_summarize(runner, name), weights, devices, parts=parts, **how)


def settings_and_notes(runner: Runner, devices: Any) -> str:
    """Return the first lines of a module's ``repr``."""
    options = runner.graph.options
    names = list(devices.values() if isinstance(devices, dict) else devices)
    is_folded = len(names) > _MOST_LISTED and names.count(names[0]) == len(names)
    settings = f"devices={names[0] if is_folded else devices!r}, strategy={options.strategy!r}"
    if options.home is not None:
        settings += f", home={str(options.home)!r}"
    if options.merge.how is not None:
        settings += f", merge={getattr(options.merge.how, '__name__', options.merge.how)!r}"
    if options.static:
        settings += ", static=True"
    if options.chunks > 1:
        settings += f", chunks={options.chunks}"
    notes = [line for note in _summarize(runner, "").notes for line in textwrap.wrap(note, 72)]
    return "\n".join([*textwrap.wrap(settings, 74), *(f"# {note}" for note in notes)])


def folded(modules: Mapping[str, Any], are_named: bool) -> Iterator[str]:
    """Yield each module's ``repr``, collapsing runs of equal ones as ``nn.ModuleList`` does."""
    for text, run in groupby(modules, lambda name: repr(modules[name])):
        if len(names := list(run)) == 1:
            yield f"({names[0]}): {text}"
        else:
            label = named(names) if are_named else f"{names[0]}-{names[-1]}"
            yield f"({label}): {len(names)} x {text}"


def _summarize(runner: Runner, name: str) -> Summary:
    """Summarise the latest call, or the plan for the first call if none has run. Run nothing."""
    graph, info, (layout, sources) = runner.graph, runner.latest, runner.graph.locate(())
    pairs = zip(layout.placements, info.layout.placements if info else (), strict=False)
    if info is None or any(now.device not in (None, then.device) for now, then in pairs):
        info = RunInfo(_as_planned(graph, layout), graph.options.current_home, sources)
    layout, rows, reasons = info.layout, [], dict[str, None]()
    is_one = bool(graph.edges and info.static and info.static.is_whole)
    for index, (runs_as, why, task) in enumerate(_states(graph, info)):
        task_name, part = graph.module_index.names[index], graph.module_index.branches[index]
        device = str(task.device) if task.device and not task.stages else None
        place = device, _lane(task, graph, layout, index)
        rows.append(
            BranchSummary(task_name, title_of(part), *place, runs_as, *size_of(weights_of(part)))
        )
        if why is not None:
            reasons[f"{'The graph' if is_one else task_name} runs eagerly: {why}."] = None
    statuses = {
        row.name: graph.fusion[row.name]
        for row in rows
        if row.name in graph.fusion and (row.runs_as == "replay" or runner.fuses_on_cpu)
    }
    groups = {status.group: status for status in statuses.values() if status.group}
    numbers = {name: number for number, group in enumerate(groups, 1) for name in group}
    rows = [
        replace(row, lane=f"group {numbers[row.name]}", runs_as="fused")
        if row.name in numbers
        else row
        for row in rows
    ]
    notes = (
        *_spreading(graph, layout),
        *_copies(graph, info),
        *_schedule(graph, layout, rows),
        *_fusion(statuses),
        *reasons,
    )
    notes += tuple(info.static.stream_use().notes() if info.static else ())
    notes += tuple(_advice(graph, info, rows))
    headline = f"{plural(len(rows), graph.noun)} on {words_for(layout.all_devices)}"
    headline += f", gathered on {info.home}" if info.home else ""
    edges = [
        Edge(s, row.name) for row, needs in zip(rows, graph.edges, strict=False) for s in needs
    ]
    inputs = [
        BranchSummary(input_name, "input", str(device) if device else None, "", "input", 0, 0)
        for input_name, device in zip(graph.inputs, info.sources, strict=False)
    ]
    options, weights = graph.options, []
    for key, part in graph.parts.items():
        weights += planned(part, options.cuts.get(key) or {"": options.devices.get(key)})  # type: ignore[dict-item]
    return Summary(
        name, headline, (*inputs, *rows), totals(weights, options), notes, graph.noun, tuple(edges)
    )


def _as_planned(graph: TaskGraph, layout: Layout) -> Layout:
    """Return the layout of the first call, with tasks on the meta device where they will be."""
    placements, options = list(layout.placements), graph.options
    for index, place in enumerate(placements):
        if place.device == _META and place.name in options.devices and not options.parked:
            stages = tuple(dict.fromkeys(options.cuts.get(place.name, {}).values()))
            device = None if stages else options.devices[place.name]
            placements[index] = place._replace(device=device, spread=stages, stages=stages)
    layout = replace(layout, placements=tuple(placements))
    copies_midway = bool(graph.edges) or any(place.stages for place in placements)
    return replace(layout, copies_midway=copies_midway and layout.spans_accelerators)


def _states(graph: TaskGraph, info: RunInfo) -> Iterator[tuple[str, FallbackReason | None, Task]]:
    layout, static = info.layout, info.static
    in_graph = graph.plan(replace(layout.only(range(len(graph.parts))), capturing=True)).tasks
    for index, task in enumerate(graph.plan(layout).tasks[: len(graph.parts)]):
        if layout.capturing:
            yield "replay", None, task
        elif static is None:
            will_record = graph.options.static and can_capture(task.device) and not task.stages
            yield "warm-up" if will_record else "eager", None, task
        else:
            runs_as, reason, stand_in = static.state_of(index)
            stand_in = (
                in_graph[index] if runs_as == "replay" and stand_in.name is None else stand_in
            )
            yield ("eager", reason, task) if info.has_given_up else (runs_as, reason, stand_in)


def _lane(task: Task, graph: TaskGraph, layout: Layout, index: int) -> str:
    has_thread = layout.host == "threads" and not layout.capturing and not task.leads and task.name
    if has_thread and not graph.edges and not isinstance(task.lane, torch.Stream):
        return f"thread {next(i for i, team in enumerate(layout.teams) if index in team)}"
    if isinstance(task.lane, torch.Stream):
        return "own stream"
    return "in line" if task.lane is None else f"stream {task.lane}"


def _fusion(statuses: dict[str, FusionStatus]) -> Iterator[str]:
    groups = {status.group: status.unbatched for status in statuses.values() if status.group}
    for number, (names, unbatched) in enumerate(groups.items(), 1):
        yield group_note(number, list(names), "branch", unbatched)
    by_reason: dict[str, list[str]] = {}
    for name, status in statuses.items():
        if status.reason is not None:
            by_reason.setdefault(str(status.reason), []).append(name)
    for reason, unfused in by_reason.items():
        yield f"{named(unfused)} {'is' if len(unfused) == 1 else 'are'} not fused: {reason}."


def _spreading(graph: TaskGraph, layout: Layout) -> Iterator[str]:
    options, tasks = graph.options, graph.plan_one_chunk(layout).tasks
    for place in layout.placements:
        if place.stages:
            yield layers_note(place.name, graph.parts[place.name], options.cuts[place.name])
        elif place.spread:
            yield f"{place.name} is spread over {listed(place.spread)}, and moves its own inputs."
    if options.static and not layout.capturing and any(task.stages for task in tasks):
        yield f"A spread {graph.noun} runs eagerly: only a CapturedStep replays several devices."
    yield from pipeline_notes(options.chunks, tasks, graph.noun)


def _copies(graph: TaskGraph, info: RunInfo) -> Iterator[str]:
    moving = [
        branch for branch in info.layout.placements if branch.moves_inputs and not graph.edges
    ]
    targets = list(dict.fromkeys(placement.device for placement in moving))
    if not info.sources and len(targets) > 1:
        yield "Inputs are copied once to each other device, before any branch starts."
    elif away := [device for device in targets if set(info.sources) - {device}]:
        yield f"Inputs are copied once to {listed(away)}, before any branch starts."


def _modes(rows: Sequence[BranchSummary]) -> set[str]:
    """Return the set of the rows' run modes. Fused counts as "replay", or "eager" on the CPU."""
    return {
        row.runs_as if row.runs_as != "fused" else "eager" if row.device == "cpu" else "replay"
        for row in rows
    }


def _schedule(graph: TaskGraph, layout: Layout, rows: Sequence[BranchSummary]) -> Iterator[str]:
    modes, tasks = _modes(rows), plural_of(graph.noun)
    waits = "each waits only for its own inputs" if graph.edges else "none waits for another"
    if layout.capturing:
        yield f"The {tasks} are part of the CUDA graph that was captured around them."
    elif "replay" in modes:
        yield f"Static {tasks} are replayed as CUDA graphs."
    elif "warm-up" in modes:
        yield f"Static {tasks} are recorded once a call has come a few times."
    elif layout.strategy == "sequential":
        yield f'The {tasks} run one after another, as strategy="sequential" asks.'
    elif layout.strategy == "threads":
        yield f"{tasks.title()} run on threads; those that draw from one generator share a thread."
    elif any(row.lane != "in line" and row.runs_as != "fused" for row in rows):
        yield f"{tasks.title()} run on side streams, so that {waits}."
    elif layout.host == "listed" and layout.spans_accelerators:
        yield f"Each device runs its {tasks} in line, and no device waits for another."
    elif layout.host == "listed" and any(map(is_accelerator, layout.all_devices)):
        yield f"{tasks.title()} run in line: on one GPU, eager streams cost more than they gain."
    elif layout.host == "listed":
        yield f"{tasks.title()} run in line: on the CPU, each operation can use all cores."
    if (depth := graph.histories.latest.depth) and layout.may_thread and modes == {"eager"}:
        yield depth.note(graph.noun)
    elif layout.host == "cpu last":
        yield f"The CPU's {tasks} start once the others are launched, and overlap them."
    for team in layout.teams:
        if len(team) > 1:
            yield f"{listed([rows[i].name for i in team])} share state, so they share a lane."


def _advice(graph: TaskGraph, info: RunInfo, rows: Sequence[BranchSummary]) -> Iterator[str]:
    options, layout, used = graph.options, info.layout, info.layout.accelerators
    tasks, modes = plural_of(graph.noun), _modes(rows)
    if options.parked is not None and any(map(is_accelerator, options.devices.values())):
        placed = listed(sorted(set(map(str, options.devices.values()))))
        yield f"The {tasks} are parked. A move to an accelerator puts them back on {placed}."
    elif not options.devices:
        yield from unused_gpus(used, 2 if graph.edges else len(rows), graph.parts, graph.noun)
    if not used and not options.static and graph.like_tasks(layout):
        yield "Faster, if shapes repeat: static=True, which fuses like branches."
    elif layout.capturing or not any(map(can_capture, used)):
        if not used and layout.strategy == "auto" and len(layout.teams) > 1 and not graph.edges:
            yield 'If branches wait for something else, strategy="threads" overlaps them.'
    elif not options.static:
        yield graph.pace.advice("static=True or CapturedStep")
    elif "replay" in modes:
        could_group = not graph.edges and len(layout.teams) > len(used)
        if could_group and info.static and not info.static.grouped:
            yield "Faster: with shared inputs and a built-in merge, each device gets one graph."
        if modes == {"replay"}:
            yield "Faster, if batches are small: CapturedStep around the whole step."
