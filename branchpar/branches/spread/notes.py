"""Put into words how layers are spread, what memory that takes, and how chunks flow."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby

import torch
from torch import Tensor, nn

from ...core.placement import device_at, named_weights, own_weights, training_bytes, weights_of
from ...core.summary import DeviceSummary, device_totals, listed
from ..execution.pipeline import crossings_before
from ..execution.plan import Task
from ..options import Options

Planned = list[tuple[Tensor, torch.device]]
STAYS_WHOLE = "The batch stays whole: a CUDA graph inside may overwrite an earlier chunk's output."


def planned(module: nn.Module, devices: Mapping[str, torch.device]) -> Planned:
    """Return each weight with its device. One on the meta device has that of its name."""
    return [
        (weight, (weight.is_meta and device_at(devices, name)) or weight.device)
        for name, weight in named_weights(module)
    ]


def totals(weights: Planned, options: Options) -> tuple[DeviceSummary, ...]:
    """Return each device's weights, with its need and room if "auto" has counted those."""
    present = {total.device: total for total in device_totals([weight for weight, _ in weights])}
    for device, room in options.rooms.items():
        need = training_bytes(weight for weight, place in weights if place == device)
        if need and room != float("inf"):
            total = present.get(str(device), DeviceSummary(str(device), 0, 0))
            present[total.device] = replace(total, need=need, room=int(room))
    return tuple(present[name] for name in sorted(present))


def layers_note(name: str, module: nn.Module, cuts: Mapping[str, torch.device]) -> str:
    """Say which layers of a spread branch are on which device."""
    devices = {id(weight): device for weight, device in planned(module, cuts)}
    parts = [(path, devices[id(held[0])]) for path, _, held in largest_parts("", module, devices)]
    runs: dict[torch.device, list[str]] = {}
    for device, run in groupby(parts, lambda part: part[1]):
        first, *others = (path or "its own weights" for path, _ in run)
        words = [f"{first} to {others[-1]}"] if len(others) > 1 else [first, *others]
        runs.setdefault(device, []).extend(words)
    return f"{name} has " + "; ".join(f"{listed(r)} on {d}" for d, r in runs.items()) + "."


def largest_parts(
    path: str, module: nn.Module, devices: Mapping[int, torch.device]
) -> Iterator[tuple[str, nn.Module, list[Tensor]]]:
    """Yield the largest modules that lie on one device, each with its name and its weights.

    ``devices`` has each weight's device, by its id.
    """
    weights = weights_of(module)
    is_whole = len({devices[id(weight)] for weight in weights}) < 2
    if held := weights if is_whole else own_weights(module):
        yield path, module, held
    for name, child in () if is_whole else module.named_children():
        yield from largest_parts(f"{path}.{name}" if path else name, child, devices)


def pipeline_notes(chunks: int, tasks: Sequence[Task], noun: str) -> Iterator[str]:
    """Say how chunks flow through the tasks of one chunk, or that they could."""
    counts = zip(tasks, crossings_before(tasks), strict=True)
    stages = max((n + (len(task.stages) or 1) for task, n in counts if task.device), default=1)
    if chunks == 1:
        if any(task.stages for task in tasks):
            yield f"A spread {noun} uses one device at a time. Faster: chunks=8, for a pipeline."
    elif any(task.traits.replays_graphs for task in tasks):
        yield STAYS_WHOLE
    elif stages < 2:
        yield f"A batch is split into {chunks} chunks, but none passes from one GPU to another."
    else:
        yield f"A batch is split into {chunks} chunks, which flow through {stages} stages."
        if any(len(set(task.stages)) < len(task.stages) for task in tasks):
            yield "Tied weights take a chunk back to an earlier device, where the next one waits."
        else:
            yield f"Equal stages idle for {(stages - 1) / (chunks + stages - 1):.0%} of a call."
