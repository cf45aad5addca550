"""A stand-in for CUDA graphs, so that the logic of replay can be tested without a GPU.

A capture runs each kernel once, to learn the shapes, and keeps it on a tape. At its end it undoes
every write and every draw, and fills what it allocated with NaN. A replay runs the tape on the same
memory, and is logged as one operation; races within it are found as it is captured.
It also spoils all that it could overwrite in a real pool:
what later graphs allocated there, and what earlier ones had lent before its capture.

A graph may span devices. As on GPUs, its replay is ordered on the first device's stream alone.
"""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

import torch
from torch import Tensor

from branchpar.replay.graphs.cuda import Memory

from .device import from_capture, generator_of, own_stream
from .library import backend, host_alias
from .ordering import Operation, current_lane, launch, record_stream

_local, _logs = threading.local(), count(1)
_by_lane: dict[int, "Graph"] = {}  # The streams that take part in a capture.


def capturing(device: torch.device | None = None) -> "Graph | None":
    """Return the graph that a launch on the device would go into.

    That is the one which this thread captures, or which the device's current stream is part of.
    """
    graph = getattr(_local, "graph", None)
    if device is None or (graph is None and not _by_lane):
        return graph
    if graph is not None:
        if device not in graph.devices:  # Nothing would keep its memory for a replay.
            graph.forbid()
        _by_lane[current_lane(device)] = graph
    return _by_lane.get(current_lane(device))


def _cuda_isCurrentStreamCapturing() -> bool:
    return capturing() is not None


# Libraries ask this about a capture, whatever the device.
torch.cuda.graphs._cuda_isCurrentStreamCapturing = _cuda_isCurrentStreamCapturing


def _spoil(tensors: list[Tensor]) -> None:
    for tensor in filter(Tensor.is_floating_point, tensors):
        if (host := vars(tensor).get("host")) is None:
            host = vars(tensor)["host"] = host_alias(tensor)
        host.fill_(torch.nan)


class Pool:
    def __init__(self) -> None:
        self.graphs: list[weakref.ref[Graph]] = []
        self.lent: list[Tensor] = []


class Graph:
    """Has the interface of ``branchpar.replay.graphs.cuda.CudaGraph``."""

    def __init__(
        self, devices: list[torch.device], pool: Any, *, draws: bool, marks_states: bool = False
    ) -> None:
        self.marks_states = marks_states
        self.devices, self._device, self._pool, self.draws = devices, devices[0], pool, draws
        self._position, self._lent = len(pool.graphs), pool.lent[:]
        pool.graphs.append(weakref.ref(self))
        self._tape: list[Callable[[], None]] = []
        self._undo: list[tuple[Tensor, Tensor]] = []
        self._reads: list[Tensor] = []
        self._writes: list[Tensor] = []
        self._created: list[Tensor] = []
        self._broken = False
        self._log = next(_logs)
        self.kernels: list[Operation] = []

    @staticmethod
    def allocator() -> str:
        return "native"

    @staticmethod
    def new_pool() -> Pool:
        return Pool()

    @staticmethod
    def free_cached_memory() -> None:
        """Nothing is cached."""

    @staticmethod
    def prepare_stream(device: torch.device) -> None:
        """No library keeps memory for a stream."""

    @staticmethod
    def borrow(pool: Pool, tensor: Tensor) -> Tensor:
        made = (own for graph in pool.graphs if graph() for own in graph()._created)
        address = tensor.untyped_storage().data_ptr()
        pool.lent += [own for own in made if own.untyped_storage().data_ptr() == address][:1]
        return tensor.data

    @staticmethod
    def new_stream(device: torch.device, priority: int) -> torch.Stream:
        return own_stream(device, is_side=True)

    @staticmethod
    def memory(device: torch.device) -> Memory:
        return Memory(1, 1, 1, 2**40)

    @staticmethod
    @contextmanager
    def as_in_replay(device: torch.device, rewind: Callable[[], None]) -> Iterator[bool]:
        replayed = from_capture.get(generator := generator_of(device))
        if replayed:
            generator.set_state(replayed["state"])
        yield replayed is not None
        from_capture[generator] = None if replayed is None else {}  # The next draw goes on.

    def launches(self) -> int:
        return len(self.kernels)

    def begin(self) -> None:
        backend.sim_listen(self._log, True)
        _local.graph = _by_lane[current_lane(self._device)] = self
        self.start = launch("begin", current_lane(self._device))

    def forbid(self) -> None:
        self._broken = True
        raise RuntimeError("operation not permitted when stream is capturing")

    def protect(self, tensors: list[Tensor]) -> None:
        self._undo += [(host, host.clone()) for host in map(host_alias, tensors)]

    def add(
        self,
        name: str,
        lane: int,
        kernel: Callable[[], None],
        reads: list[Tensor],
        writes: list[Tensor],
        created: list[Tensor],
    ) -> None:
        self._tape.append(kernel)
        self.kernels.append(launch(name, lane, reads, writes + created, self._log))
        if not self.start.precedes(self.kernels[-1]):  # Its stream is no part of the capture.
            self.forbid()
        # Aliases, since a reference to a gradient itself would make autograd copy it.
        for kept, tensors in [
            (self._reads, reads),
            (self._writes, writes),
            (self._created, created),
        ]:
            kept += [tensor.data for tensor in tensors]

    def on_replay(self, action: Callable[[], None]) -> None:
        """Add something to the tape that is no kernel."""
        self._tape.append(action)

    def end(self, forks: Any) -> None:
        _local.graph = None
        for lane in [lane for lane, graph in _by_lane.items() if graph is self]:
            del _by_lane[lane]
        backend.sim_listen(self._log, False)
        with torch.inference_mode():
            for host, value in reversed(self._undo):
                if not torch.equal(host, value):
                    host.copy_(value)
            _spoil(self._created)
        if self._broken:
            raise RuntimeError("operation failed due to a previous error during capture")

    def replay(self) -> None:
        with torch.inference_mode(), torch.autocast("cpu", enabled=False):
            later = filter(None, (graph() for graph in self._pool.graphs[self._position + 1 :]))
            _spoil(self._lent + [tensor for graph in later for tensor in graph._created])
            for kernel in self._tape:
                kernel()
        lane, writes = current_lane(self._device), self._writes + self._created
        record_stream(self._reads + writes, lane)  # A pool is not reused while it may be running.
        launch("graph", lane, self._reads, writes)
