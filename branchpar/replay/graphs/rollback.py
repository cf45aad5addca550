"""Restore tensors and random generators when a replay finds midway that its path differs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...core.dispatch.memory import Address, address_of, bytes_of
from ...core.placement import is_accelerator
from ...core.runtime.generators import TorchGenerators
from .graph import copy_into


class Rollback:
    """Saves and restores the generators, and the tensors written before a replay's last check."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self._devices = devices
        self._known: set[Address] = set()
        self._unsaved: list[Tensor] = []
        # The memory and its copies, by device, since only then does one kernel copy a whole list.
        self._saved: dict[torch.device, tuple[list[Tensor], list[Tensor]]] = {}
        self.save_generators()

    def protect(self, tensors: Sequence[Tensor]) -> None:
        """During a capture, note tensors that the current segment writes to."""
        for tensor in tensors:
            if is_accelerator(tensor.device) and address_of(tensor) not in self._known:
                self._known.add(address_of(tensor))
                self._unsaved.append(tensor.data)

    def save_protected(self) -> None:
        """Back up the tensors given to ``protect``, before the captured writes to them run."""
        for memory in map(bytes_of, self._unsaved):
            originals, copies = self._saved.setdefault(memory.device, ([], []))
            copies.append(memory.clone())
            originals.append(memory)
        self._unsaved.clear()

    def end_capture(self) -> None:
        self._unsaved.clear()

    def save_generators(self) -> None:
        self._generators = TorchGenerators(self._devices)

    def save_memory(self) -> None:
        for originals, copies in self._saved.values():
            copy_into(copies, originals)

    def restore_generators(self) -> None:
        self._generators.restore()

    def restore_memory(self) -> None:
        with torch.inference_mode():
            for originals, copies in self._saved.values():
                copy_into(originals, copies)
