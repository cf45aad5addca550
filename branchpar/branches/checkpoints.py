"""Make an activation checkpoint's recomputation draw the same random numbers on every device.

A checkpoint rewinds only the generators of the CPU and of its arguments' devices, if any. It
knows nothing of the devices that branches are placed on.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch
from torch import nn

from ..core import internals, trees
from ..core.placement import is_accelerator, weights_of
from ..core.runtime import streams
from ..core.runtime.generators import TorchGenerators
from ..core.runtime.observation import note_draws_out_of_reach

DeviceStates = dict[torch.device, TorchGenerators]
_UNKNOWN_CHECKPOINT = (
    "branches drew random numbers on another device than their input's, inside a backward. A "
    "checkpoint seems to be repeating them, but the draws of their first run cannot be found, so "
    "the gradients would be wrong.\nUse torch.utils.checkpoint, or checkpoint inside each branch."
)


def states_of(devices: Iterable[torch.device]) -> DeviceStates:
    with internals.without_dispatch_modes():
        return {device: TorchGenerators([device]) for device in devices}


def moved_since(start: DeviceStates, devices: Iterable[torch.device]) -> DeviceStates:
    """Return the current RNG states of the devices whose generators have moved since ``start``."""
    present = states_of(devices)
    moved = (key for key in present if present[key].states()[key] != start[key].states()[key])
    return {device: present[device] for device in moved}


@contextmanager
def rewound_to(start: DeviceStates) -> Iterator[DeviceStates]:
    """Rewind the devices' generators to ``start`` for the block, and restore them afterwards.

    A generator that is at ``start`` already, as the checkpoint has rewound it, is not restored.
    """
    moved = moved_since(start, start)
    try:
        _restore(start[device] for device in moved)
        yield moved
    finally:
        _restore(moved.values())


def _restore(states: Iterable[TorchGenerators]) -> None:
    with internals.without_dispatch_modes():
        for state in states:
            state.restore_devices()


@dataclass
class _Log:
    """The RNG states at each call of a module inside one checkpoint, kept for recomputation."""

    starts: list[DeviceStates] = field(default_factory=list)
    positions: dict[int, Iterator[int]] = field(default_factory=dict)


def _log_of(checkpoint: Any, module: nn.Module) -> _Log:
    return vars(checkpoint).setdefault("_branchpar", {}).setdefault(id(module), _Log())


@contextmanager
def same_draws(module: nn.Module, call: Any, assigned: Iterable[Any] = ()) -> Iterator[None]:
    """Make a checkpoint's recomputation of this call reuse its random numbers, on all devices."""
    devices = set(filter(is_accelerator, {*assigned, *(t.device for t in weights_of(module))}))
    away = devices - {tensor.device for tensor in trees.tensors_in(call)}
    if away and streams.is_capturing():
        note_draws_out_of_reach()
    if not away or streams.is_capturing():
        yield
        return
    checkpoints, present = internals.running_checkpoints(), states_of(devices)
    start, is_known = present, not internals.in_backward()
    if checkpoints and (backward := checkpoints[-1][1]) is not None:
        repeated = checkpoints.pop()[0]
        log, is_torchs = _log_of(repeated, module), internals.is_torchs_checkpoint(repeated)
        position = next(log.positions.setdefault(backward, count()))
        starts = [start for start in log.starts if start.keys() == devices]
        # Another library may repeat several calls in any order, as a reversible network does.
        if position < len(starts) and (is_torchs or len(starts) == 1):
            start, is_known = starts[position], True
        else:  # It may have rewound them by itself.
            is_known = any(not moved_since(start, devices) for start in starts)
    for checkpoint, _ in checkpoints:
        _log_of(checkpoint, module).starts.append(start)
    try:
        with rewound_to({} if start is present else start):
            yield
    finally:
        # Also after an exception, with which a checkpoint ends its repeat early.
        if not is_known and moved_since(present, away):
            raise RuntimeError(_UNKNOWN_CHECKPOINT)
