"""Hand the planner a section's measured times, copies and memory."""

import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ...placement import CPU, connected, is_accelerator, usable_devices
from ...planner import Piece, Planner
from .sections import Section
from .stopwatch import Branch, Key


@dataclass
class Problem:
    """One section's branches. Those that span devices are left where they are."""

    section: Section
    parts: list[Hashable]
    pieces: list[Piece]
    present: list[str]


def problem_of(
    section: Section,
    rounds: Sequence[Sequence[Branch]],
    seconds: Mapping[Key, float],
    memory: Mapping[Key, int],
) -> Problem:
    """A branch that is called several times is one piece, with the sum of its work."""
    places: dict[Key, int] = {}
    present: list[str] = []
    needs: list[Counter[int]] = []
    ties: list[Counter[str]] = []
    links: list[tuple[int, int]] = []
    users: dict[Hashable, int] = {}
    for branches in rounds:
        earlier = len(places)
        for branch in branches:
            if branch.key.owner is not section.owner or branch.device is None:
                continue
            if (index := places.setdefault(branch.key, len(places))) == len(present):
                present.append(str(branch.device))
                needs.append(Counter({earlier - 1: 0} if earlier else {}))
                ties.append(Counter())
            needs[index].update(
                {places[k]: 0 for k in branch.needs if places.get(k, index) < index}
            )
            for handover in branch.handovers:
                if handover.other is not None and places.get(handover.other, index) < index:
                    needs[index][places[handover.other]] += handover.size
                elif handover.device is not None:
                    ties[index][str(handover.device)] += handover.size
            links += [(places[branch.follows], index)] if branch.follows in places else []
            links += [
                (users.setdefault(x, index), index) for x in section.layers_of(branch.key.part)
            ]
    leaders = {member: team[0] for team in connected(len(places), links) for member in team[1:]}
    pieces = [
        Piece(
            f"{section.noun} {section.rows[key.part].name!r}",
            seconds[key],
            memory[key],
            (),
            needs[index],
            ties[index],
            leaders.get(index),
        )
        for key, index in places.items()
    ]
    return Problem(section, [key.part for key in places], pieces, present)


def free_memory(problems: Sequence[Problem]) -> dict[str, float]:
    """Return what each device would have without the branches."""
    free = {str(device): _free_on(device) for device in usable_devices()}
    for problem in problems:
        for part, name in zip(problem.parts, problem.present, strict=True):
            free[name] = free.get(name, _free_on(torch.device(name))) + problem.section.kept[part]
    return free


def _free_on(device: torch.device) -> float:
    if device.type != "cuda":
        return math.inf
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def suggest(
    problems: Sequence[Problem], free: Mapping[str, float], bandwidth: float
) -> tuple[Any, bool]:
    """Return the placement, and whether it moves any branch.

    A branch is taken to be as quick on any accelerator as where it was measured. So none goes to
    the CPU, and one that is there stays only beside others that are not.
    """
    room, placements, moves = dict(free), {}, False
    accelerators = [name for name in free if is_accelerator(torch.device(name))]
    for problem in problems:
        is_mixed = len({own == str(CPU) for own in problem.present}) > 1 and str(CPU) in free
        pieces = [
            replace(p, choices=[*accelerators, *[own] * (is_mixed and own == "cpu")] or list(free))
            for p, own in zip(problem.pieces, problem.present, strict=True)
        ]
        best = Planner(pieces, dict(room), bandwidth).best(problem.present)
        moves |= best != problem.present
        for piece, device in zip(pieces, best, strict=True):
            room[device] -= piece.memory
        chosen = dict(zip(problem.parts, best, strict=True))
        placements[problem.section.path] = problem.section.placement(chosen)
    return _unwrapped(placements), moves


def as_it_is(problems: Sequence[Problem]) -> Any:
    return _unwrapped({problem.section.path: problem.section.placement({}) for problem in problems})


def _unwrapped(placements: dict[str, Any]) -> Any:
    return placements if len(placements) > 1 else next(iter(placements.values()), None)
