"""Keep an observed call's operations, and all else that decides whether it can be replayed."""

import weakref
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...core.dispatch.memory import Address
from ...core.dispatch.ops import HostWait
from ...core.reasons import Cause, FallbackReason, Unreplayable
from ...core.runtime.generators import States
from .tape import Operation, Tape


class Read(NamedTuple):
    """One read of a tensor's values by the host, such as an ``if`` on it, and the outcome."""

    position: int  # On the tape.
    outcome: Hashable
    wait: HostWait
    branch: str | None
    where: str


@dataclass
class Trace(Tape[Operation]):
    """The record of one observed call. *External* tensors existed before it and are no inputs.

    Attributes:
        reads: The same outcomes lead to the same operations. They are guards of a recording.
        escapes: Where values leave for Python, which a replay would skip. They count only under a
            capture, since code may avoid them there.
        varying: The tensors on the CPU that it makes, and that may differ on another call.
        masks: For each mask that it indexes with, the mask and its indices.
        rewinds: Whether it draws where a checkpoint may repeat that in a later backward.
        result_objects: Weak references to the objects, other than containers, that it returns.
        replaced: By their slots, the tensors that it put in the containers of its arguments.
        sizes: For each operation on a GPU that is no view, the bytes of its arguments.
        scalers: The ``GradScaler`` objects that it used.
        compilations: How much code ``torch.compile`` had written in the process. None if it
            wrote more during the call.
    """

    fallback_reasons: list[FallbackReason] = field(default_factory=list)
    reads: list[Read] = field(default_factory=list)
    escapes: list[FallbackReason] = field(default_factory=list)
    devices: set[torch.device] = field(default_factory=set)
    # Holding these keeps their addresses from being given to other tensors.
    external: dict[Address, Tensor] = field(default_factory=dict)
    trainable: dict[int, Tensor] = field(default_factory=dict)
    in_functions: dict[int, Tensor] = field(default_factory=dict)  # Those in a custom Function.
    written: dict[Address, Tensor] = field(default_factory=dict)
    statistics: dict[Address, Tensor] = field(default_factory=dict)  # Written, but not counted.
    varying: dict[Address, Tensor] = field(default_factory=dict)
    masks: dict[Hashable, tuple[Tensor, Tensor]] = field(default_factory=dict)
    used_inputs: set[int] = field(default_factory=set)
    written_inputs: set[int] = field(default_factory=set)
    made_on_cpu: set[Address] = field(default_factory=set)
    generators: tuple[States, States] = {}, {}  # Before and after the call.
    draws: bool = False
    draws_on_cpu: bool = False
    rewinds: bool = False
    is_reentrant: bool = False  # Whether it has a reentrant checkpoint.
    hides_capture: bool = False  # Whether it is a capture whose code was told that it is none.
    saves_seeds: bool = False
    registers_hooks: bool = False
    differentiates_twice: bool = False
    uses_host: bool = False  # Whether it reads values on the host, or has varying ones there.
    has_varying_data: bool = False  # Whether it has varying values on the host.
    backward_nodes: set[int] = field(default_factory=set)  # The numbers of those that ran.
    result_objects: list[weakref.ref[Any]] = field(default_factory=list)
    replaced: dict[int, Tensor] = field(default_factory=dict)
    checkpointed: list[str] = field(default_factory=list)  # The operations inside checkpoints.
    sizes: list[int] = field(default_factory=list)
    scalers: list[torch.amp.GradScaler] = field(default_factory=list)
    compilations: int | None = 0

    @property
    def ran_backward(self) -> bool:
        return bool(self.backward_nodes)

    @property
    def mean_size(self) -> float:
        """The bytes that an average operation on a GPU has as arguments."""
        return sum(self.sizes) / max(1, len(self.sizes))

    @property
    def has_checkpoints(self) -> bool:
        return bool(self.checkpointed) or self.is_reentrant or self.rewinds

    def sign(self, name: str, details: Any) -> None:
        """Append an entry that calls are compared by, but that has no branch or source line."""
        self.operations.append(Operation(name, details))

    def spans(self) -> FallbackReason:
        return Cause.SPANS(" and ".join(sorted(map(str, self.devices))))

    def raise_if_refused(self) -> None:
        """Raise the first fallback reason again, as the user's code may have caught the error."""
        if self.fallback_reasons:
            raise Unreplayable(self.fallback_reasons[0])

    def departures_from(self, other: "Trace") -> Iterator[Read]:
        """Yield the reads whose outcome differs from the other call's at the same operation."""
        pairs = zip(self.reads, other.reads, strict=False)
        return (a for a, b in pairs if a.position == b.position and a.outcome != b.outcome)

    def departure_from(self, other: "Trace") -> Read | None:
        return next(self.departures_from(other), None)

    def repeats(self, other: "Trace") -> bool:
        return self.operations == other.operations and self.departure_from(other) is None

    def has_operations_of(self, other: "Trace") -> bool:
        """Tell whether both calls ran the same operations, whatever their arguments."""
        return [op.name for op in self.operations] == [op.name for op in other.operations]

    def difference_from(self, earlier: "Trace", end: int | None = None) -> FallbackReason | None:
        """Name the first operation that differs, unless a read before it had another outcome."""
        if self.compilations is None or self.compilations != earlier.compilations:
            return None  # The same code may have other graphs now.
        read = self.departure_from(earlier)
        return super().difference_from(earlier, end if read is None else read.position + 1)
