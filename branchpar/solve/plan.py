"""Choose the devices that solve a group of problems, and the size of its chunks."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeVar

import numpy as np
import torch

from ..core.placement import CPU, has_float64, parse_device, usable_devices

# On the CPU, a chunk that fits in the caches is quicker than a larger one.
_BYTES_A_THREAD = 2**24
_MOST_BYTES = 2**32
_LEAST_BYTES_A_DEVICE = 2**26  # Less keeps no GPU busy.
_Result = TypeVar("_Result")


def chosen_devices(devices: Any, home: torch.device) -> list[torch.device]:
    """Resolve the ``devices`` option to a list. For ``"auto"``, the data's device comes first.

    Minima are confirmed in float64, so the CPU stands in for a device that lacks it.
    """
    named = _named_devices(devices, home)
    return list(dict.fromkeys(device if has_float64(device) else CPU for device in named))


def _named_devices(devices: Any, home: torch.device) -> list[torch.device]:
    if devices is None:
        return [home]
    if isinstance(devices, str) and devices == "auto":
        return sorted(usable_devices(), key=lambda device: device != home)
    is_list = isinstance(devices, Sequence) and not isinstance(devices, str)
    entries = devices if is_list else [devices]
    parsed = list(dict.fromkeys(parse_device(entry, "devices names") for entry in entries))
    if not parsed or any(device.type == "meta" for device in parsed):
        raise ValueError(f'devices is {devices!r}, where nothing can run.\nPass "auto".')
    return parsed


def worth_using(devices: list[torch.device], count: int, size: int) -> list[torch.device]:
    """Return as many of the devices as ``count`` problems of ``size`` bytes can keep busy."""
    return devices[: max(1, count * size // _LEAST_BYTES_A_DEVICE)]


def largest_chunk(devices: Sequence[torch.device], size: int) -> int:
    """Return how many problems of ``size`` bytes each device can take at once."""
    return max(1, min(map(_budget, devices)) // size)


def _budget(device: torch.device) -> int:
    if device.type == "cpu":
        return _BYTES_A_THREAD * max(2, torch.get_num_threads())
    return _gpu_budget(device)


@cache
def _gpu_budget(device: torch.device) -> int:
    """Return the bytes that a chunk may take on a GPU.

    It ignores how much is free, so that repeated calls have chunks of the recorded sizes.
    """
    is_cuda = device.type == "cuda"
    total = torch.cuda.get_device_properties(device).total_memory if is_cuda else _MOST_BYTES
    return min(_MOST_BYTES, total // 8)


def shrinking_chunks(work: Callable[[int], _Result], chunk_size: int) -> _Result:
    """Return ``work(chunk_size)``, with a smaller size each time that memory runs out."""
    while True:
        try:
            return work(chunk_size)
        except torch.OutOfMemoryError:
            if chunk_size == 1:
                raise
        chunk_size = max(1, chunk_size // 4)


@cache
def keep_freed_memory() -> None:
    """Make glibc's malloc reuse a step's temporaries, instead of getting new pages each time.

    Malloc keeps twice the largest block that was ever freed, if that is below 32 MiB. The block
    freed here is never touched, so it costs nothing.
    """
    np.empty(2**25 - 2**16, np.uint8)


def cut(count: int, largest: int, devices: int = 1) -> list[slice]:
    """Split ``count`` rows into near-equal slices of up to ``largest``, to spread over devices.

    >>> [chunk.stop for chunk in cut(10, 4, devices=2)]
    [3, 6, 9, 10]
    """
    chunks = -(-count // (largest * devices)) * devices
    size = -(-count // chunks)
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]
