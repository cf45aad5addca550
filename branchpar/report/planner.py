"""Choose a device for each branch so that a step ends soonest, from measured times and sizes.

This is arithmetic on plain data. A device runs its branches (*pieces*) one at a time, in listed
order. A piece starts once the pieces that it needs have ended and their results have arrived.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ..core.summary import in_bytes

_MOST_SEARCHED = 4**8
_MOST_WORK = 15_000  # In pieces scheduled, for improving a placement that is too large to search.
_WORTH_A_MOVE = 1.03


@dataclass(frozen=True)
class Piece:
    """Describes one branch to the planner: its time, memory and traffic. Sizes are in bytes.

    Attributes:
        choices: The devices that it may go to.
        needs: The bytes that it takes from earlier pieces, by their positions.
        ties: The bytes that it exchanges with other work, by that work's device.
        follows: An earlier piece whose device it has to share.
    """

    title: str
    seconds: float
    memory: int
    choices: Sequence[str]
    needs: Mapping[int, int] = field(default_factory=dict)
    ties: Mapping[str, int] = field(default_factory=dict)
    follows: int | None = None


class NoRoom(ValueError):
    """Raised when no device has enough free memory for a branch."""


class Planner:
    """Searches for the assignment of branches to devices that gives the shortest step.

    ``free`` is the memory of each device, and ``bandwidth`` the bytes a second between two.

    >>> pieces = [Piece("a branch", seconds, 1, "xy") for seconds in (3, 1, 2)]
    >>> Planner(pieces, {"x": 9, "y": 9}, 1e9).best()
    ['x', 'y', 'y']
    """

    def __init__(
        self, pieces: Sequence[Piece], free: Mapping[str, float], bandwidth: float
    ) -> None:
        self._pieces, self._free, self._bandwidth = pieces, free, bandwidth
        self._leaders: list[int] = []
        self._teams: dict[int, list[int]] = {}
        for index, piece in enumerate(pieces):
            self._leaders.append(index if piece.follows is None else self._leaders[piece.follows])
            self._teams.setdefault(self._leaders[index], []).append(index)
        self._sizes = {i: sum(pieces[m].memory for m in team) for i, team in self._teams.items()}

    def best(self, present: Sequence[str] | None = None) -> list[str]:
        """Return a device for each piece. ``present`` is kept unless a move is clearly faster."""
        candidates, errors = [], []
        for attempt in (self._earliest_first, self._longest_first, self._largest_first):
            try:
                candidates.append(attempt())
            except NoRoom as error:
                errors.append(error)
        count = math.prod(len(self._pieces[leader].choices) for leader in self._teams)
        if count <= _MOST_SEARCHED and len(self._pieces) < 100:
            best = self._searched(min(candidates, key=self.seconds, default=None))
        else:
            best = min(map(self._improved, candidates), key=self.seconds, default=None)
        limit = math.inf if best is None else _WORTH_A_MOVE * self.seconds(best)
        if present is not None and self._fits(present) and self.seconds(present) <= limit:
            return list(present)
        if best is None:
            raise errors[-1]
        return best

    def seconds(self, placement: Sequence[str]) -> float:
        """Return how long a step would take with this placement."""
        ends: list[float] = []
        clocks: dict[str, float] = {}
        for index, device in enumerate(placement):
            clocks[device] = self._end(index, device, placement, ends, clocks)
            ends.append(clocks[device])
        return max(ends, default=0.0)

    def _end(
        self,
        index: int,
        device: str,
        placement: Sequence[str],
        ends: Sequence[float],
        clocks: Mapping[str, float],
    ) -> float:
        """Return when a piece would end on a device, given the ends of the earlier ones."""
        piece, start = self._pieces[index], clocks.get(device, 0.0)
        for need, size in piece.needs.items():
            start = max(start, ends[need] + (placement[need] != device) * size / self._bandwidth)
        crossing = sum(size for other, size in piece.ties.items() if other != device)
        return start + piece.seconds + crossing / self._bandwidth

    def _fits(self, placement: Sequence[str]) -> bool:
        room = dict(self._free)
        for piece, device in zip(self._pieces, placement, strict=True):
            if device not in piece.choices:
                return False
            room[device] -= piece.memory
        return all(room[device] >= 0 for device in placement)

    def _choices(self, index: int, placement: Sequence[str], room: dict[str, float]) -> list[str]:
        """Return the devices with room for a piece and its followers, or raise ``NoRoom``."""
        if (leader := self._leaders[index]) != index:
            return [placement[leader]]
        piece, size = self._pieces[leader], self._sizes[leader]
        if roomy := [device for device in piece.choices if room[device] >= size]:
            return roomy
        most = max(piece.choices, key=room.__getitem__)
        beside = " with those that share its weights" * (len(self._teams[leader]) > 1)
        left = "free" if room[most] == self._free[most] else "left beside the others"
        raise NoRoom(
            f"{piece.title} needs {in_bytes(size)}{beside}, but no device has more than "
            f"{in_bytes(max(0, int(room[most])))} {left}"
        )

    # Greedy placements

    def _earliest_first(self) -> list[str]:
        placement: list[str] = []
        ends: list[float] = []
        room, clocks = dict(self._free), dict.fromkeys(self._free, 0.0)
        for index in range(len(self._pieces)):
            choices = self._choices(index, placement, room)
            options = {name: self._end(index, name, placement, ends, clocks) for name in choices}
            placement.append(device := min(options, key=options.__getitem__))
            ends.append(options[device])
            clocks[device] = options[device]
            room[device] -= self._sizes.get(index, 0)
        return placement

    def _longest_first(self) -> list[str]:
        times = {i: sum(self._pieces[m].seconds for m in team) for i, team in self._teams.items()}
        return self._dealt(times, dict.fromkeys(self._free, 0.0))

    def _largest_first(self) -> list[str]:
        """Place the largest piece first, on the fullest device with room, for tight memory."""
        return self._dealt(self._sizes, None)

    def _dealt(self, weights: Mapping[int, float], loads: dict[str, float] | None) -> list[str]:
        room, chosen = dict(self._free), {}
        for leader in sorted(weights, key=weights.__getitem__, reverse=True):
            device = chosen[leader] = min(self._choices(leader, (), room), key=(loads or room).get)  # type: ignore[arg-type]
            room[device] -= self._sizes[leader]
            if loads is not None:
                loads[device] += weights[leader]
        return [chosen[leader] for leader in self._leaders]

    # Searches that improve on them

    def _searched(self, best: list[str] | None) -> list[str] | None:
        """Search all placements by branch and bound. Return the fastest, or else ``best``."""
        limit = math.inf if best is None else self.seconds(best)
        pending: list[Any] = [([], [], {}, dict(self._free))]
        while pending:
            placement, ends, clocks, room = pending.pop()
            if max(ends, default=0.0) >= limit:
                continue
            if (index := len(placement)) == len(self._pieces):
                best, limit = placement, max(ends, default=0.0)
                continue
            with suppress(NoRoom):
                for device in reversed(self._choices(index, placement, room)):
                    end = self._end(index, device, placement, ends, clocks)
                    left = room | {device: room[device] - self._sizes.get(index, 0)}
                    pending += [([*placement, device], [*ends, end], clocks | {device: end}, left)]
        return best

    def _improved(self, best: list[str]) -> list[str]:
        """Move or swap pieces for as long as that shortens the step, within a budget of tries."""
        limit, neighbours = self.seconds(best), self._neighbours(best)
        for _ in range(_MOST_WORK // len(best)):
            if (other := next(neighbours, None)) is None:
                break
            if (seconds := self.seconds(other)) < limit and self._fits(other):
                best, limit, neighbours = other, seconds, self._neighbours(other)
        return best

    def _neighbours(self, placement: list[str]) -> Iterator[list[str]]:
        """Yield the placements one move or one swap away. Pieces move with those they follow."""
        teams = self._teams
        moves = ({i: device} for i in teams for device in self._pieces[i].choices)
        swaps = ({i: placement[j], j: placement[i]} for i in teams for j in teams if i < j)
        for changes in (moves, swaps):
            for change in changes:
                if all(placement[i] != device for i, device in change.items()):
                    pairs = zip(self._leaders, placement, strict=True)
                    yield [change.get(leader, device) for leader, device in pairs]
