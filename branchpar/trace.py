"""What an observed call did, and why it may not be replayed."""

from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor

Address = tuple[torch.device, int]


def address_of(tensor: Tensor) -> Address:
    return tensor.device, tensor.untyped_storage().data_ptr()


def extent_of(tensor: Tensor) -> tuple[int, int]:
    """Return where the tensor starts and stops in its storage, in elements."""
    start = int(tensor.storage_offset())
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return start, start + 1 + sum((size - 1) * stride for size, stride in pairs)


class Obstacle(NamedTuple):
    """Why some work cannot be replayed, and in which branch if that is known.

    A *general* one is no branch's doing. A *lasting* one holds for all later calls.
    """

    branch: str | None
    reason: str
    general: bool = False
    lasting: bool = False


GLOBAL_HOOK = Obstacle(None, "all modules have a hook, and a replay cannot fire hooks", True)
REGISTERS_HOOK = Obstacle(None, "it registers a hook as it runs, and a replay cannot fire hooks")


class Unreplayable(Exception):
    """Stops a capture before it reaches work that would break it."""

    def __init__(self, obstacle: Obstacle) -> None:
        super().__init__(obstacle.reason)
        self.obstacle = obstacle


@dataclass
class Step:
    """One entry of a signature."""

    name: str
    details: Any
    branch: str | None
    line: str = field(compare=False, default="")


@dataclass
class Trace:
    """What one call did. Tensors are *external* if they existed before it and are no inputs."""

    steps: list[Step] = field(default_factory=list)
    obstacles: list[Obstacle] = field(default_factory=list)
    devices: set[torch.device] = field(default_factory=set)
    # Holding these keeps their addresses from being given to other tensors.
    external: dict[Address, Tensor] = field(default_factory=dict)
    trainable: dict[int, Tensor] = field(default_factory=dict)
    written: dict[Address, Tensor] = field(default_factory=dict)
    statistics: dict[Address, Tensor] = field(default_factory=dict)  # Written, but not counted.
    used_inputs: set[int] = field(default_factory=set)
    written_inputs: set[int] = field(default_factory=set)
    draws: bool = False
    backward_nodes: set[int] = field(default_factory=set)  # The numbers of those that ran.

    @property
    def ran_backward(self) -> bool:
        return bool(self.backward_nodes)

    def sign(self, name: str, details: Any) -> None:
        """Add something to the signature that belongs to no branch and no line."""
        self.steps.append(Step(name, details, None))

    def confirm(self, expected: "Trace") -> None:
        """Raise unless a capture that was set up for the expected call can serve for this one."""
        if self.obstacles:  # The user's code caught the exception.
            raise Unreplayable(self.obstacles[0])
        if (self.draws, self.written_inputs) != (expected.draws, expected.written_inputs):
            changed = Obstacle(None, "its work changes between calls", lasting=True)
            raise Unreplayable(self.difference_from(expected) or changed)

    def difference_from(self, earlier: "Trace") -> Obstacle | None:
        """Name the first place where this call departs from an earlier one."""
        for now, before in zip_longest(self.steps, earlier.steps):
            if now == before:
                continue
            if now is not None and before is not None and now.name == before.name:
                what = f"{now.name}{now.line} got other arguments than before"
            else:
                found, expected = (f"{s.name}{s.line}" if s else "nothing" for s in (now, before))
                what = f"it ran {found} where it used to run {expected}"
            # Of two branches, the one that has not ended yet has the extra work.
            order = [step.branch for step in earlier.steps]
            branches = [step.branch for step in (now, before) if step is not None]
            branch = min(branches, key=lambda name: order.index(name) if name in order else -1)
            return Obstacle(branch, f"its work changes between calls: {what}", lasting=True)
        return None
