"""Repeat on the host, on each replay, the operations that a CUDA graph cannot hold."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...core.dispatch.memory import address_of, bytes_of, layout_of
from ...core.dispatch.ops import Op, tensors_among
from ..trace.observer import outcome_of


class GuardMiss(Exception):
    """Raised when a replay reads a truth value or a size that differs from the recorded one."""

    def __init__(self, read: int | None, outcome: Hashable) -> None:
        super().__init__(read, outcome)
        self.read, self.outcome = read, outcome


def check_count(count: Tensor, expected: int, axes: int, read: int) -> None:
    """Raise ``GuardMiss`` unless a ``nonzero`` has the count that the graph was captured with."""
    if (actual := int(count)) != expected:
        raise GuardMiss(read, torch.Size([actual, axes]))


class Rerun:
    """Reruns an op outside the graph to refill its results. A new outcome raises ``GuardMiss``."""

    def __init__(self, op: Op, result: Any, read: int | None) -> None:
        self._op, self._outcome, self._read = op, outcome_of(result), read
        arguments = set(map(address_of, op.tensors))
        made = enumerate(tensors_among([result]))
        self._results = [
            (at, tensor.data) for at, tensor in made if address_of(tensor) not in arguments
        ]

    def __call__(self) -> None:
        try:
            result = self._op.run()
        except (RuntimeError, IndexError, ValueError):  # The eager call will raise it in its place.
            raise GuardMiss(self._read, "an error") from None
        if (outcome := outcome_of(result)) != self._outcome:
            raise GuardMiss(self._read, outcome)
        if self._results:
            made = tensors_among([result])
            for position, kept in self._results:
                kept.copy_(made[position])


class HostWork:
    """Repeats a call's CPU operations and uploads on each replay, as a graph cannot hold them.

    None of it depends on the GPU's results, so a replay does it all first.
    """

    def __init__(self) -> None:
        self.steps: list[Callable[[], Any]] = []
        self._stand_ins: dict[int, Tensor] = {}
        self._needed: set[int] = set()
        self._inputs: list[Tensor] = []  # The inputs of the replay that is under way.

    @property
    def is_needed(self) -> bool:
        return bool(self.steps or self._needed)

    def add_input(self, index: int, stand_in: Tensor) -> None:
        self._stand_ins[index] = stand_in.data

    def note_use(self, tensors: Sequence[Tensor]) -> None:
        """Mark the CPU inputs behind these tensors to be copied on replay, not just uploaded."""
        used = set(map(address_of, tensors))
        self._needed.update(
            i for i, tensor in self._stand_ins.items() if address_of(tensor) in used
        )

    def add(
        self, op: Op, run: Callable[[], Any], varying: Sequence[Tensor], read: int | None
    ) -> Any:
        self.note_use(varying)
        live = set(map(id, varying))
        for _, tensor in op.written:
            if id(tensor) not in live:  # A constant so far, which every replay starts from.
                live.add(id(tensor))
                self.steps.append(partial(bytes_of(tensor).copy_, bytes_of(tensor).clone()))
        kept = op.with_tensors(lambda tensor: tensor.data if id(tensor) in live else tensor.clone())
        result = run()
        if "out" in op.named:  # It may have been resized.
            kept.named["out"].data = op.named["out"].data
        self.steps.append(Rerun(kept, result, read))
        return result

    def add_upload(self, staged: Tensor, source: Tensor, *, non_blocking: bool) -> None:
        for index, stand_in in self._stand_ins.items():
            if layout_of(stand_in) == layout_of(source):
                self.steps.append(partial(_upload_input, self._inputs, staged, index, non_blocking))
                return
        self.note_use([source])
        self.steps.append(partial(_upload, staged, source.data, False))

    def __call__(self, inputs: Sequence[Tensor]) -> None:
        for index in self._needed:
            self._stand_ins[index].copy_(inputs[index])
        self._inputs[:] = inputs
        try:
            for step in self.steps:
                step()
        finally:
            self._inputs.clear()


def _upload_input(inputs: list[Tensor], staged: Tensor, index: int, non_blocking: bool) -> None:
    _upload(staged, inputs[index], non_blocking)


def _upload(staged: Tensor, source: Tensor, non_blocking: bool) -> None:
    # Ordinary memory has been read when the copy returns. Pinned memory might be refilled too soon.
    is_safe = staged.is_cuda and not source.is_pinned()
    staged.copy_(source, non_blocking=non_blocking or is_safe)
