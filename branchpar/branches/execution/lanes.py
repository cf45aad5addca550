"""Assign a graph's tasks to lanes, so that tasks which could overlap get different lanes."""

from collections.abc import Hashable, Sequence


def assign_lanes(
    needs: Sequence[Sequence[int]], places: Sequence[Hashable], teams: Sequence[Sequence[int]] = ()
) -> list[int]:
    """Return a lane number for each task, counted per device. Tasks must be in topological order.

    A task joins a lane whose latest task it depends on, directly if possible. The tasks in each of
    ``teams`` share state, so they share a lane whatever they depend on.

    >>> assign_lanes([[], [], [0, 1], [0, 1], [2, 3]], ["gpu"] * 5)
    [0, 1, 0, 1, 0]
    """
    leaders = {member: team[0] for team in teams for member in team[1:]}
    lanes: list[int] = []
    ancestors: list[int] = []  # Sets of tasks, as bits.
    latest: dict[Hashable, list[int]] = {}
    open_ends: dict[Hashable, int] = {}
    for index, (needed, place) in enumerate(zip(needs, places, strict=True)):
        direct = above = 0
        for need in needed:
            direct |= 1 << need
            above |= ancestors[need]
        ancestors.append(direct | above)
        tails, ends = latest.setdefault(place, []), open_ends.get(place, 0)
        candidates = direct & ends or above & ends
        if index in leaders and places[leaders[index]] == place:
            lane = lanes[leaders[index]]
        elif candidates:
            lane = lanes[(candidates & -candidates).bit_length() - 1]
        else:
            lane = len(tails)
            tails.append(index)
        open_ends[place] = ends & ~(1 << tails[lane]) | 1 << index
        tails[lane] = index
        lanes.append(lane)
    return lanes
