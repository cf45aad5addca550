"""Which of a record's operations have to wait for which, and the lanes that follow from that."""

from collections.abc import Hashable, Iterable, Sequence
from itertools import pairwise

import torch

from ...branches.execution.lanes import assign_lanes
from ...core.placement import connected, is_accelerator
from .recorder import ForwardTape, TorchCall, Value

_MOVES = ("to", "cuda", "cpu")


class Flow:
    """Lists are by operation.

    Attributes:
        needs: Those that make its arguments, and those that it must follow to share their memory.
        mutable: The memory that is written after it was made.
        devices: None for an operation that spans devices, and so runs on the caller's streams.
        moves: The operations that only take a value to another device. The executor does that.
        is_fed: Whether it depends on the call's arguments, and not just on weights.
    """

    def __init__(self, record: ForwardTape, *, keeps_weights_together: bool = False) -> None:
        self.operations = operations = record.operations
        self.mutable = {memory for operation in operations for memory in operation.writes}
        self.moves = {index for index, own in enumerate(operations) if self._is_move(own)}
        self.devices = [self._device_of(index) for index in range(len(operations))]
        self.needs = _needs(operations)
        self._teams = self._find_teams(record, always=keeps_weights_together)
        inputs, self.is_fed = set(record.inputs), [False] * len(operations)
        self._ancestors: list[int] = []
        for index, (operation, needs) in enumerate(zip(operations, self.needs, strict=True)):
            self.is_fed[index] = not inputs.isdisjoint(operation.reads) or any(
                self.is_fed[need] for need in needs
            )
            self._ancestors.append(_union(self._ancestors[need] | 1 << need for need in needs))

    def _is_move(self, operation: TorchCall) -> bool:
        if operation.name not in _MOVES or not operation.reads:
            return False
        source = operation.reads[0]
        is_free = source.held is None and source.memory not in self.mutable
        return is_free and source.device != operation.results[0].device

    def _device_of(self, index: int) -> torch.device | None:
        operation = self.operations[index]
        if index in self.moves:
            return operation.results[0].device
        touched = {value.device for value in (*operation.reads, *operation.results)}
        changed = {value.device for value in operation.results}
        changed |= {value.device for value in operation.reads if value.memory in operation.writes}
        accelerators = set(filter(is_accelerator, touched))
        return changed.pop() if len(changed) == 1 and accelerators <= changed else None

    def _find_teams(self, record: ForwardTape, *, always: bool) -> list[list[int]]:
        """A weight's gradient is tied to one stream, and so is the cast that autocast keeps."""
        users: dict[Value, list[int]] = {}
        for index, operation in enumerate(self.operations):
            is_tied = operation.modes.grad or any(is_on for _, is_on, _ in operation.modes.autocast)
            for value in dict.fromkeys(operation.reads):
                if value.held is not None and (always or (is_tied and value.held.requires_grad)):
                    users.setdefault(value, []).append(index)
        pairs = [pair for own in users.values() for pair in pairwise(own)]
        for first, second in pairs:
            self.needs[second].add(first)
        return [team for team in connected(len(self.operations), pairs) if len(team) > 1]

    def forks_among(self, indices: Iterable[int]) -> bool:
        """Tell whether any two of these operations that do work could overlap."""
        work = [index for index in indices if self.is_fed[index] and self.operations[index].is_work]
        return any(not self._ancestors[second] >> first & 1 for first, second in pairwise(work))

    def lanes(self, places: Sequence[Hashable]) -> list[int]:
        """Work on weights alone, such as a count of batches, joins a lane and opens none."""
        in_teams = {index for team in self._teams for index in team}
        fed = [index for index, is_fed in enumerate(self.is_fed) if is_fed or index in in_teams]
        position = {index: at for at, index in enumerate(fed)}
        needs = [[position[need] for need in self.needs[i] if need in position] for i in fed]
        teams = [[position[index] for index in team] for team in self._teams]
        lanes = dict(zip(fed, assign_lanes(needs, [places[i] for i in fed], teams), strict=True))
        wished: dict[int, int] = {}
        following: dict[Hashable, int] = {}
        for index in reversed(range(len(places))):
            lane = lanes.setdefault(index, wished.get(index, following.get(places[index], 0)))
            following[places[index]] = lane
            wished |= {need: lane for need in self.needs[index] if places[need] == places[index]}
        return [lanes[index] for index in range(len(places))]


def _union(sets: Iterable[int]) -> int:
    found = 0
    for bits in sets:
        found |= bits
    return found


def _needs(operations: Sequence[TorchCall]) -> list[set[int]]:
    writers: dict[int, int] = {}
    readers: dict[int, list[int]] = {}
    found = []
    for index, operation in enumerate(operations):
        needs = {value.maker for value in operation.reads if value.maker is not None}
        for memory in {value.memory for value in operation.reads}:
            needs.update([writers[memory]] if memory in writers else [])
            if memory in operation.writes:
                needs.update(readers.pop(memory, ()))
                writers[memory] = index
            else:
                readers.setdefault(memory, []).append(index)
        found.append(needs)
    return found
