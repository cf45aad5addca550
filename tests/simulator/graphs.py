"""A stand-in for CUDA graphs, so that the logic of replay can be tested without a GPU.

A capture runs each kernel once, to learn the shapes, and keeps it on a tape. At its end it undoes
every write and every draw, and fills what it allocated with NaN. A replay runs the tape on the same
memory, and is logged as one operation.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .ordering import current_lane, launch, record_stream

capturing: "Graph | None" = None


def _host(tensor: Tensor) -> Tensor:
    return torch.ops.simulator.host_alias(tensor)


class Graph:
    """Has the interface of ``branchpar.replay.cuda.CudaGraph``."""

    def __init__(self, device: torch.device, pool: Any, *, draws: bool) -> None:
        self._device = device
        self._tape: list[Callable[[], None]] = []
        self._undo: list[tuple[Tensor, Tensor]] = []
        self._reads: list[Tensor] = []
        self._writes: list[Tensor] = []
        self._created: list[Tensor] = []
        self._broken = False

    @staticmethod
    def new_pool() -> None:
        return None

    def begin(self) -> None:
        global capturing
        self._random_state, capturing = torch.get_rng_state(), self

    def forbid(self) -> None:
        self._broken = True
        raise RuntimeError("operation not permitted when stream is capturing")

    def protect(self, tensors: list[Tensor]) -> None:
        self._undo += [(host, host.clone()) for host in map(_host, tensors)]

    def add(self, kernel, reads: list[Tensor], writes: list[Tensor], created: list[Tensor]) -> None:
        self._tape.append(kernel)
        # Aliases, since a reference to a gradient itself would make autograd copy it.
        for kept, tensors in [
            (self._reads, reads),
            (self._writes, writes),
            (self._created, created),
        ]:
            kept += [tensor.data for tensor in tensors]

    def end(self, forks: Any) -> None:
        global capturing
        capturing = None
        with torch.inference_mode():
            for host, value in reversed(self._undo):
                if not torch.equal(host, value):
                    host.copy_(value)
            for tensor in filter(Tensor.is_floating_point, self._created):
                _host(tensor).fill_(torch.nan)
        torch.set_rng_state(self._random_state)
        if self._broken:
            raise RuntimeError("operation failed due to a previous error during capture")

    def replay(self) -> None:
        with torch.inference_mode(), torch.autocast("cpu", enabled=False):
            for kernel in self._tape:
                kernel()
        stream = torch.accelerator.current_stream(self._device)
        for tensor in self._reads + self._writes + self._created:
            record_stream(tensor, stream)  # A graph's pool is not reused while it may be running.
        launch("graph", current_lane(self._device), self._reads, self._writes + self._created)
