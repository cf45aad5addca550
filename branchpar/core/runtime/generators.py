"""Save, compare and restore the global random generators, and give devices distinct seeds."""

import hashlib
import random
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy as np
import torch

from .. import internals
from ..placement import is_accelerator
from . import streams

States = dict[Hashable, Hashable]

OUTSIDE_TORCH = frozenset({"python", "numpy"})


class TorchGenerators:
    """A snapshot of torch's random generators, for the CPU and the given devices."""

    def __init__(self, devices: Iterable[torch.device | None]) -> None:
        self._host = torch.get_rng_state()
        self._devices = {
            device: torch.get_device_module(device).get_rng_state(device)
            for device in set(devices)
            if device is not None and is_accelerator(device)
        }

    def restore(self) -> None:
        torch.set_rng_state(self._host)
        self.restore_devices()

    def restore_devices(self) -> None:
        for device, state in self._devices.items():
            if device.type == "cuda":  # Or cuDNN would seed its dropout state anew.
                torch.cuda.default_generators[device.index].graphsafe_get_state().set_state(state)
            else:
                torch.get_device_module(device).set_rng_state(state, device)

    def states(self) -> States:
        tensors: list[Any] = [("cpu", self._host), *self._devices.items()]
        return {name: state.numpy().tobytes() for name, state in tensors}


class AllGenerators(TorchGenerators):
    """A snapshot of torch's, Python's and NumPy's generators. The last two are slow to read."""

    def __init__(self, devices: Iterable[torch.device | None]) -> None:
        super().__init__(devices)
        self._python = random.getstate()
        self._numpy: Any = np.random.get_state()

    def restore(self) -> None:
        super().restore()
        random.setstate(self._python)
        np.random.set_state(self._numpy)

    def states(self) -> States:
        numpy = self._numpy[1].tobytes(), *self._numpy[2:]
        return super().states() | {"python": self._python, "numpy": numpy}

    def state_dict(self) -> dict[str, Any]:
        """Return the random states as tensors and plain data. Devices are listed without index."""
        kind, words, *rest = self._numpy
        return {
            "cpu": self._host,
            "devices": [
                [device.type, self._devices[device]] for device in sorted(self._devices, key=str)
            ],
            "python": self._python,
            "numpy": (kind, words.tolist(), *rest),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the random states of torch, Python and NumPy from a ``state_dict``."""
        self._host, self._python, self._numpy = state["cpu"], state["python"], state["numpy"]
        pairs = zip(sorted(self._devices, key=str), state["devices"], strict=False)
        self._devices = {device: saved for device, (kind, saved) in pairs if kind == device.type}
        self.restore()


def generator_states(devices: Iterable[torch.device | None]) -> States:
    """Return the state of each global random generator that work on these devices may use."""
    return AllGenerators(devices).states()


@contextmanager
def generators_kept(devices: Iterable[torch.device]) -> Iterator[None]:
    """Restore the global generators of the host and of these devices afterwards."""
    before = AllGenerators(devices)
    try:
        yield
    finally:
        before.restore()


def in_order(devices: Iterable[torch.device | None]) -> list[torch.device]:
    """Return the distinct accelerators among the devices, sorted by index."""
    accelerators = {device for device in devices if device and is_accelerator(device)}
    return sorted(accelerators, key=lambda device: device.index)


def separate(devices: Sequence[torch.device]) -> None:
    """Reseed each device that has the seed of an earlier one, so that they draw independently.

    ``torch.manual_seed`` gives all GPUs one seed, so equal branches would get equal dropout masks.
    The new seed follows from the old state, so a seed still repeats a run.
    """
    if len(devices) < 2 or streams.is_capturing():
        return
    generators, seeds = torch.get_device_module(devices[0].type).default_generators, set()
    for device in devices:
        generator = generators[device.index]
        if generator.initial_seed() in seeds:
            with internals.without_dispatch_modes(), internals.without_transforms():
                state = generator.get_state().numpy().tobytes()
            digest = hashlib.blake2b(state + b"%d" % device.index, digest_size=7).digest()
            generator.manual_seed(int.from_bytes(digest))
        seeds.add(generator.initial_seed())


class _Separator(ModuleType):
    """Calls ``separate`` whenever an attribute is read, on the devices in the attribute's name.

    ``torch.compile`` cannot trace ``separate``. But it reads a module's attribute again before each
    call of the compiled code, to see whether it has changed.
    """

    def __getattr__(self, name: str) -> bool:
        if not name.startswith("devices"):
            raise AttributeError(name)
        separate(in_order(map(torch.device, name.split()[1:])))
        return True


_separator = _Separator(f"{__name__}.separator")


def separate_even_if_compiled(devices: Iterable[torch.device | None]) -> None:
    """Reseed devices that share a seed, on every call of code that may be compiled."""
    names = [str(device) for device in devices if device is not None]
    if not getattr(_separator, " ".join(["devices", *names])):  # The test makes it a guard.
        raise AssertionError


def advanced(before: States, after: States) -> set[Hashable]:
    return {generator for generator in before if before[generator] != after[generator]}
