"""Suggest devices for the branches, by giving the planner their measured times and sizes."""

import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import torch
from torch import nn

from ...branches.spread.layers import cuts_of, fewest_cuts, layers_of, loads_of
from ...core.placement import (
    connected,
    distinct,
    free_memory,
    is_accelerator,
    size_in_bytes,
    spread_of,
    training_bytes,
    usable_devices,
)
from ..planner import NoRoom, Piece, Planner
from .inspection import Inspection
from .sections import Section
from .stopwatch import Branch, Key


@dataclass
class Problem:
    """The planner's input for one module or trainer, as plain data that keeps no model alive.

    Attributes:
        pieces: The branches. A piece whose ``choices`` are set already cannot move.
        kept: The bytes that each piece holds between steps.
        form: The present placement, as a list or a dict.
        layers: For each piece, the names, seconds and bytes of its layers. Empty to cut none.
        spread: By device, the bytes of spread branches, which ``kept`` leaves out.
        slots: For each entry of ``form`` that may move, the index of its piece.
    """

    path: str
    pieces: list[Piece]
    present: list[str]
    kept: list[int]
    form: Any
    slots: dict[Any, int]
    layers: Sequence[Sequence[tuple[list[str], float, float]]] = ()
    spread: Sequence[tuple[str, int]] = ()
    is_pipeline: bool = False

    def placement(self, devices: Sequence[Any]) -> Any:
        form = self.form.copy()
        for entry, index in self.slots.items():
            form[entry] = devices[index]
        return form


class _Network:
    """Builds the dependency graph of one module's or trainer's branches, with the bytes passed.

    A branch that is called several times is one node. A branch that spans devices is left out.
    """

    def __init__(self, owner: Any, rounds: Sequence[Sequence[Branch]]) -> None:
        self.places: dict[Key, int] = {}
        self.present: list[str] = []
        self.needs: list[Counter[int]] = []
        self.ties: list[Counter[str]] = []
        self.links: list[tuple[int, int]] = []
        for branches in rounds:
            earlier = len(self.places)
            for branch in branches:
                if branch.key.owner is owner and branch.device is not None:
                    self._add(branch, earlier)

    def _add(self, branch: Branch, earlier: int) -> None:
        places = self.places
        if (index := places.setdefault(branch.key, len(places))) == len(self.present):
            self.present.append(str(branch.device))
            self.needs.append(Counter({earlier - 1: 0} if earlier else {}))
            self.ties.append(Counter())
        needs = self.needs[index]
        needs.update({places[key]: 0 for key in branch.needs if places.get(key, index) < index})
        for (other, device), size in branch.traffic.items():
            if other is not None and places.get(other, index) < index:
                needs[places[other]] += size
            elif device is not None:
                self.ties[index][str(device)] += size
        if branch.follows in places:
            self.links.append((places[branch.follows], index))


def problem_of(
    section: Section,
    rounds: Sequence[Sequence[Branch]],
    seconds: Mapping[Key, float],
    inspection: Inspection,
) -> Problem:
    """Turn a section's measurements into the planner's input."""
    network, form = _Network(section.owner, rounds), section.inventory.placement
    users: dict[Hashable, int] = {}  # By a weight's id, the first piece that has it.
    kept, fixed = [], set()
    for key, index in network.places.items():
        weights = distinct(section.inventory.weights[key.part])
        shared = [weight for weight in weights if users.setdefault(id(weight), index) != index]
        network.links += [(users[id(weight)], index) for weight in shared]
        kept.append(section.kept[key.part] - size_in_bytes(shared))
        if not section.outside.isdisjoint(map(id, weights)):
            fixed.add(index)
    entry: Any = str if isinstance(form, dict) else int
    slots = {entry(key.part): index for key, index in network.places.items()}
    teams = {index: team for team in connected(len(kept), network.links) for index in team}
    pieces = [
        Piece(
            f"{section.noun} {section.rows[key.part].name!r}",
            seconds[key],
            kept[index] + inspection.peaks[key],
            () if fixed.isdisjoint(teams[index]) else [network.present[index]],
            network.needs[index],
            network.ties[index],
            None if teams[index][0] == index else teams[index][0],
        )
        for key, index in network.places.items()
    ]
    spread = Counter[str]()
    for key, index in network.places.items():
        if spread_of(weights := distinct(section.inventory.weights[key.part])):
            for weight in weights:
                spread[str(weight.device)] += size_in_bytes([weight])
            # It may be spread for the sake of its optimizer.
            memory, kept[index] = training_bytes(weights) + inspection.peaks[key], 0
            pieces[index] = replace(pieces[index], memory=memory)
    may_cut = section.inventory.parts and all(len(team) == 1 for team in teams.values())
    keys = network.places if may_cut and not fixed else ()
    layers = [_layers(section.inventory.parts[k.part], seconds[k], k, inspection) for k in keys]
    how = layers, list(spread.items()), section.inventory.chunks > 1
    return Problem(section.path, pieces, network.present, kept, form, slots, *how)


def _layers(
    module: nn.Module, seconds: float, key: Key, inspection: Inspection
) -> list[tuple[list[str], float, float]]:
    """Divide a branch's measured time and peak memory among its layers, by what each has done."""
    layers = layers_of(module, 0)

    def shares(counts: Counter[int]) -> list[float]:
        sums = [1 + sum(counts[i] for i in set(map(id, layer.weights))) for layer in layers]
        total = sum(sums)
        return [part / total for part in sums]

    rows = zip(
        layers, shares(inspection.work[key]), shares(inspection.activations[key]), strict=True
    )
    return [
        (layer.paths, work * seconds, training_bytes(layer.weights) + made * inspection.peaks[key])
        for layer, work, made in rows
    ]


def _free_memory(problems: Sequence[Problem]) -> dict[str, float]:
    """Return the bytes that each device would have free if it held none of the branches."""
    free = {str(device): free_memory(device) for device in usable_devices()}
    for problem in problems:
        for name, size in (
            *zip(problem.present, problem.kept, strict=True),
            *problem.spread,
        ):
            free[name] = (free[name] if name in free else free_memory(torch.device(name))) + size
    return free


def suggest(
    problems: Sequence[Problem], bandwidth: float, free: Mapping[str, float] | None
) -> tuple[Any, bool]:
    """Propose a device for each branch, and tell whether that would move any of them.

    ``free`` is each device's free memory. By default it is that of this machine's devices.

    A branch is taken to be as quick on any accelerator as where it was measured. So none moves to
    the CPU, and a branch may stay on the CPU only if others are on accelerators.
    """
    free = _free_memory(problems) if free is None and problems else free or {}
    room, placements, moves = dict(free), {}, False
    accelerators = [name for name in free if is_accelerator(torch.device(name))]
    for problem in problems:
        is_mixed = len({device == "cpu" for device in problem.present}) > 1 and "cpu" in free
        pieces = []
        for piece, device in zip(problem.pieces, problem.present, strict=True):
            choices = [*accelerators, *[device] * (is_mixed and device == "cpu")] or list(free)
            pieces.append(replace(piece, choices=piece.choices or choices))
            room |= {name: math.inf for name in piece.choices if name not in free}
        best = _best(problem, pieces, room, accelerators, bandwidth)
        moves |= (
            best != problem.present and not problem.spread and len(free) + len(accelerators) > 1
        )
        placements[problem.path] = problem.placement(best)
    return _unwrapped(placements), moves


def _best(
    problem: Problem,
    pieces: list[Piece],
    room: dict[str, float],
    accelerators: list[str],
    bandwidth: float,
) -> list[Any]:
    """Return each piece's device or cuts, and take the memory for them from ``room``."""
    whole, error, uncut = list[str](), None, math.inf
    try:
        whole = Planner(pieces, dict(room), bandwidth).best(problem.present)
        uncut = max(loads_of([piece.seconds for piece in pieces], whole).values(), default=0)
    except NoRoom as no_room:
        error = no_room
    costs, cut = [[layer[1:] for layer in layers] for layers in problem.layers], None
    if costs and accelerators and "cpu" not in whole:
        rooms = {name: room[name] for name in accelerators}
        cut = fewest_cuts(costs, rooms, uncut, is_pipeline=problem.is_pipeline)
    if cut is None:
        if error is not None:
            raise error
        for piece, device in zip(pieces, whole, strict=True):
            room[device] -= piece.memory
        return whole
    for (_, size), device in zip(chain(*costs), chain(*cut), strict=True):
        room[device] -= size
    entries = map(cuts_of, ([layer[0] for layer in layers] for layers in problem.layers), cut)
    return [cuts if len(cuts) > 1 else cuts[""] for cuts in entries]


def to_state(problems: Sequence[Problem], bandwidth: float) -> dict[str, Any]:
    """Return the arguments of ``suggest`` as plain data, for a pickled report."""
    plain = [vars(problem) | {"pieces": list(map(vars, problem.pieces))} for problem in problems]
    return {"problems": plain, "bandwidth": bandwidth}


def from_state(state: dict[str, Any]) -> tuple[list[Problem], float]:
    problems = [
        Problem(**problem | {"pieces": [Piece(**piece) for piece in problem["pieces"]]})
        for problem in state["problems"]
    ]
    return problems, state["bandwidth"]


def as_it_is(problems: Sequence[Problem]) -> Any:
    return _unwrapped({problem.path: problem.form for problem in problems})


def _unwrapped(placements: dict[str, Any]) -> Any:
    return placements if len(placements) > 1 else next(iter(placements.values()), None)
