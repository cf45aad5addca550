"""Give the repeat of a checkpointed call the draws of its first run, on every device.

A checkpoint rewinds only the generators of the CPU and of its arguments' devices, if any. It
knows nothing of the devices that branches are placed on.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch

from ..core import internals, trees
from ..core.placement import is_accelerator
from ..core.runtime import streams
from ..core.runtime.generators import TorchGenerators

_UNKNOWN_CHECKPOINT = (
    "branches drew random numbers on another device than their input's, inside a backward. A "
    "checkpoint seems to be repeating them, but the draws of their first run cannot be found, so "
    "the gradients would be wrong.\nUse torch.utils.checkpoint, or checkpoint inside each branch."
)


@dataclass
class _Log:
    """The generators' states at a module's calls in one checkpoint, for each backward to repeat."""

    starts: list[dict[torch.device, TorchGenerators]] = field(default_factory=list)
    positions: dict[int, Iterator[int]] = field(default_factory=dict)


def _log_of(checkpoint: Any, owner: Any) -> _Log:
    return vars(checkpoint).setdefault("_branchpar", {}).setdefault(id(owner), _Log())


def _states(devices: Collection[torch.device]) -> dict[torch.device, TorchGenerators]:
    with internals.without_dispatch_modes():
        return {device: TorchGenerators([device]) for device in devices}


def _restore(states: dict[torch.device, TorchGenerators]) -> None:
    with internals.without_dispatch_modes():
        for state in states.values():
            state.restore_devices()


def _differ(first: Any, second: Any) -> set[torch.device]:
    return {
        device
        for device in first
        if first[device].states()[device] != second[device].states()[device]
    }


@contextmanager
def same_draws(owner: Any, devices: Collection[torch.device], call: Any) -> Iterator[None]:
    """Make a checkpoint's repeat of the call inside draw as it first did, on these devices."""
    devices = set(filter(is_accelerator, devices))
    away = devices - {tensor.device for tensor in trees.tensors_in(call)}
    if not away or streams.is_capturing():
        yield
        return
    checkpoints, present = internals.running_checkpoints(), _states(devices)
    start, is_known = present, not internals.in_backward()
    if checkpoints and (backward := checkpoints[-1][1]) is not None:
        repeated = checkpoints.pop()[0]
        log, is_torchs = _log_of(repeated, owner), internals.is_torchs_checkpoint(repeated)
        position = next(log.positions.setdefault(backward, count()))
        starts = [start for start in log.starts if start.keys() == devices]
        # Another library may repeat several calls in any order, as a reversible network does.
        if position < len(starts) and (is_torchs or len(starts) == 1):
            start, is_known = starts[position], True
        else:
            is_known = any(not _differ(start, present) for start in starts)  # It has rewound them.
    for checkpoint, _ in checkpoints:
        _log_of(checkpoint, owner).starts.append(start)
    # One that the checkpoint has rewound by itself goes on from where this call leaves it.
    moved = _differ(start, present) if start is not present else set()
    try:
        _restore({device: start[device] for device in moved})
        yield
    finally:
        _restore({device: present[device] for device in moved})
        # Also after an exception, with which a checkpoint ends its repeat early.
        if not is_known and _differ(_states(away), present):
            raise RuntimeError(_UNKNOWN_CHECKPOINT)
