"""What tasks were seen to do on the first call in a mode: write to inputs, or draw."""

import random
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import trees
from ..each import Call
from ..placement import is_accelerator, is_plain
from . import tap

_MOST_MODES = 64


@dataclass
class Habit:
    """The findings for one mode, by task index.

    Attributes:
        writers: The tasks that need a copy of their own of shared inputs. None until known.
        draws: The random generators that each task advances. None until known.
        python_backward: The tasks whose backward runs Python code.
    """

    writers: set[int] | None = None
    draws: dict[int, set[Hashable]] | None = None
    python_backward: set[int] = field(default_factory=set)


class Habits:
    """A bounded table of habits by mode."""

    def __init__(self) -> None:
        self._by_mode: dict[Hashable, Habit] = {}

    def of(self, leaves: Iterable[Any], switches: Hashable) -> Habit:
        """Return the habit for a call with these arguments, of tasks with these settings."""
        # A profile's first call is under a dispatch mode, where some writes cannot be seen.
        mode = mode_of(leaves), switches, tap.current() is None
        habit = self._by_mode.get(mode)
        if habit is None:
            if len(self._by_mode) >= _MOST_MODES:
                self._by_mode.clear()
            habit = self._by_mode[mode] = Habit()
        return habit


def mode_of(leaves: Iterable[Any]) -> Hashable:
    """Return what may decide whether a task writes or draws, apart from its own settings."""
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch.is_autocast_enabled("cuda"),
        *map(_kind_of, leaves),
    )


def leaves_of(calls: Sequence[Call]) -> list[Any]:
    """Return the arguments of all calls, those of a call that several tasks share only once."""
    return trees.leaves(list({id(call): call for call in calls}.values()))


def _kind_of(leaf: Any) -> tuple[Any, ...]:
    if isinstance(leaf, Tensor):
        # These decide whether .float(), .to() or .reshape() copies before a write.
        is_contiguous = is_plain(leaf) and leaf.is_contiguous()
        return leaf.dtype, leaf.device, leaf.requires_grad, leaf.is_leaf, is_contiguous
    return type(leaf), isinstance(leaf, int | float) and bool(leaf)


def generator_states(devices: Iterable[torch.device | None]) -> dict[Hashable, Hashable]:
    """Return the state of each global random generator that work on these devices may use."""
    numpy_state: Any = np.random.get_state()
    states: dict[Hashable, Hashable] = {
        "cpu": torch.get_rng_state().numpy().tobytes(),
        "python": random.getstate(),
        "numpy": (numpy_state[1].tobytes(), *numpy_state[2:]),
    }
    for device in filter(is_accelerator, set(devices)):
        states[device] = torch.get_device_module(device).get_rng_state(device).numpy().tobytes()
    return states


@contextmanager
def generators_kept(devices: Iterable[torch.device]) -> Iterator[None]:
    """Afterwards, the global generators of the host and these devices are as they were."""
    devices = list(filter(is_accelerator, set(devices)))
    states = [torch.get_device_module(device).get_rng_state(device) for device in devices]
    host = torch.get_rng_state(), random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        torch.set_rng_state(host[0])
        random.setstate(host[1])
        np.random.set_state(host[2])
        for device, state in zip(devices, states, strict=True):
            torch.get_device_module(device).set_rng_state(state, device)


def advanced(before: dict[Hashable, Hashable], after: dict[Hashable, Hashable]) -> set[Hashable]:
    return {generator for generator in before if before[generator] != after[generator]}


def memory_of(tensor: Tensor) -> Hashable:
    """Return something that is equal for tensors over the same storage."""
    address = tensor.untyped_storage().data_ptr() if is_plain(tensor) else 0
    return (tensor.device, address) if address else id(tensor)


def was_changed(copy: Tensor, original: Tensor | None) -> bool:
    """Find a write that was not counted, as through ``.data`` or NumPy. It waits for the device."""
    if original is None or not is_plain(copy) or copy.is_meta or copy.is_quantized:
        return False
    return not (torch.equal(copy, original) or torch.allclose(copy, original, 0, 0, equal_nan=True))
