"""Share capture streams and memory pools among all the recordings of one owner."""

import threading
import weakref
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch

from ...core.reasons import Cause
from ...core.runtime import streams
from ...core.summary import StreamUse
from ...core.switches import is_on, logger
from ..trace.signature import Trace
from .cuda import CudaGraph, Memory

# By device type, the class that can capture there.
BACKENDS: dict[str, Any] = {"cuda": CudaGraph}

PRIORITY = -1


class _SideStreams(NamedTuple):
    """Limits on the side streams that a capture may add to one stream of the captured code.

    Attributes:
        thresholds: After so many matrix products, it gets one more stream for those. cuBLAS takes
            up to 33 MiB on each, which only much work repays.
        others: How many it gets for all other operations.
    """

    thresholds: tuple[int, ...]
    others: int


_FOR_THE_MAIN = _SideStreams((7, 14, 28, 56, 112, 224, 448), 16)
_FOR_BRANCHES = {4: _SideStreams((7, 28), 8), 12: _SideStreams((), 2)}  # By how many there are.
_ROOM = 3  # With less than this many times the peak memory, a capture takes no side streams.
_FILLING = 4 * 2**20  # Bytes of an average operation.
lock = threading.RLock()
# By capture stream. They are kept, since destroying one opens a context on the current device.
_events: dict[torch.Stream, torch.Event] = {}
# By capture stream: where the last graph that was captured on it was replayed, and its end.
_last_turn: dict[torch.Stream, tuple[torch.Stream, torch.Event]] = {}
# By device, the same for the latest replay, with its capture streams. Most repeat it.
_latest: dict[torch.device, tuple[torch.Event, torch.Stream, list[torch.Stream]]] = {}


@cache
def _side_stream(current: torch.Stream, number: int) -> torch.Stream:
    """Return a capture stream's side stream. No other uses it, so ``turn`` orders it too."""
    return BACKENDS[current.device.type].new_stream(current.device, PRIORITY)


class Pool:
    """A CUDA graph memory pool, shared by graphs that never run at once, and freed with the last.

    A later capture takes whatever an earlier one has freed. So a replay may overwrite all that
    another graph has left here, except what the first one still holds.

    Attributes:
        graphs: How many have been captured here.
        first_segment: Torch does not reuse a pool whose graphs are all gone, so this one stays.
        generation: How many forwards have run here.
        pending: Returns an object while a backward still needs the latest forward's activations.
        latest: Returns the recording whose activations are here, if it may be replayed again.
        gradients: By the id of a parameter, the ``Home`` of its gradient.
        backward: The pool for the backward graphs of the forwards in this one.
    """

    def __init__(self, device: torch.device) -> None:
        self.handle = BACKENDS[device.type].new_pool()
        self.graphs = self.generation = self.bytes = 0
        self.is_broken = False
        self.first_segment: Any = None
        self.pending: Callable[[], Any] = lambda: None
        self.latest: Callable[[], Any] = lambda: None
        self.gradients: dict[int, Any] = {}
        self.backward: Pool | None = None
        _all_pools.setdefault(device, weakref.WeakSet()).add(self)

    @property
    def is_busy(self) -> bool:
        return self.pending() is not None


_all_pools: dict[torch.device, weakref.WeakSet[Pool]] = {}


def pools_are_in_the_way(growth: float) -> bool:
    """Tell whether the graphs' pools may leave no room for ``growth`` times the peak work."""
    for device, pools in list(_all_pools.items()):
        if held := sum(pool.bytes for pool in list(pools)):
            memory = BACKENDS[device.type].memory(device)
            if memory.allocated + growth * (memory.peak - memory.allocated) + held > memory.limit:
                return True
    return False


class Workspace:
    """The streams and memory pools that graphs share, on one device or across several.

    Attributes:
        device: Where its graphs are launched.
        streams: For each device, the stream that is current there during a capture.
    """

    def __init__(self, *devices: torch.device, first_stream: int = 0) -> None:
        self.devices, self.device = devices, devices[0]
        self.stream_pool = streams.StreamPool(PRIORITY, first_stream)
        self.streams = [self.stream_pool.acquire(device) for device in devices]
        self._done = [_events.setdefault(s, torch.Event(s.device)) for s in self.streams]
        self._pools: list[weakref.ref[Pool]] = []
        self.serves_many_shapes = False  # Each would leave blocks of its sizes on every stream.
        self.is_filled = False  # Whether its branches fill the GPU without side streams.
        self.is_narrow = False  # Whether the next capture takes side streams only for copies.
        self.why_plain: str | None = None  # Why the next capture takes no side streams.
        self._for_products: dict[torch.Stream, int] = {}  # The most that each stream has had.
        self.stream_use = StreamUse()  # That of the latest capture.

    def current_streams(self) -> list[torch.Stream]:
        return [torch.accelerator.current_stream(device.index) for device in self.devices]

    def memories(self) -> list[Memory]:
        return list(map(BACKENDS[self.device.type].memory, self.devices))

    def measure_room(self, memories: list[Memory]) -> None:
        """Decide from free memory and settings whether the next capture may use side streams."""
        is_short = any(_ROOM * memory.peak > memory.limit for memory in memories)
        self.why_plain = "Memory is short" if is_short else None
        if self.is_filled:
            self.why_plain = "Its branches fill the GPU"
        if self.serves_many_shapes:
            self.why_plain = "Many shapes share its memory"
        if not is_on("dataflow"):
            self.why_plain = str(Cause.SWITCHED_OFF("dataflow"))
        if self.why_plain:
            logger.debug("A capture takes no side streams. %s", self.why_plain)

    def measure_work(self, trace: Trace, *, has_neighbours: bool = False) -> None:
        """Limit a capture's side streams if its operations are big enough to fill a GPU.

        Across devices, the driver handles a wide graph of such operations worse than a narrow one.
        Where branches overlap anyway, side streams would only cost memory, as each caches its own.
        """
        are_large = trace.mean_size > _FILLING
        branches = {operation.branch for operation in trace.operations} - {None}
        self.is_narrow = are_large and len(self.devices) > 1
        self.is_filled = are_large and not self.is_narrow and (has_neighbours or len(branches) > 1)

    def side_streams(
        self, current: torch.Stream, products: float, *, for_products: bool
    ) -> list[torch.Stream]:
        """Return the side streams that serve ``current``, with those for matmuls last."""
        forks = sum(s.device_index == current.device_index for s in self.stream_pool.acquired) - 1
        rules = [_FOR_THE_MAIN] * (current in self.streams)
        rules += [rule for most, rule in _FOR_BRANCHES.items() if forks <= most]
        if not rules:
            return [current]
        count = 1 + bisect_left(rules[0].thresholds, products)
        self._for_products[current] = max(count, self._for_products.get(current, 0))
        numbers = *range(0 if for_products else -rules[0].others, 0), *reversed(range(count))
        return [_side_stream(current, number) for number in numbers]

    def copy_streams(self, current: torch.Stream) -> list[torch.Stream]:
        """Return the streams for a copy between devices, which must not hold up any matmul."""
        candidates = self.side_streams(current, 0, for_products=False)
        return candidates[:-1] or candidates

    def prepared_streams(self, current: torch.Stream) -> list[torch.Stream]:
        """Return the streams that earlier captures used for matmuls, or else ``current``."""
        numbers = reversed(range(self._for_products.get(current, 0)))
        return [_side_stream(current, number) for number in numbers] or [current]

    def held_bytes(self) -> int:
        pools = [pool for reference in self._pools if (pool := reference())]
        return sum(pool.bytes for pool in {*pools, *(pool.backward for pool in pools)} if pool)

    def backward_pool(self) -> Pool:
        """Return the pool for backward graphs, which take turns and leave nothing in it."""
        pools = (pool.backward for reference in self._pools if (pool := reference()))
        return next((pool for pool in pools if pool and not pool.is_broken), None) or Pool(
            self.device
        )

    def free_pool(self) -> Pool:
        """Return a memory pool that no pending backward needs, creating one if necessary."""
        pools = [pool for reference in self._pools if (pool := reference()) and not pool.is_broken]
        if all(pool.is_busy for pool in pools):
            pools.append(Pool(self.device))
        self._pools = list(map(weakref.ref, pools))
        return next(pool for pool in pools if not pool.is_busy)

    def prepare_streams(self) -> None:
        """Have cuBLAS allocate its workspace for each stream now, outside any graph's pool."""
        for acquired in self.stream_pool.acquired:
            for stream in {acquired, *self.prepared_streams(acquired)}:
                with lock, streams.on_streams(stream):
                    BACKENDS[self.device.type].prepare_stream(acquired.device)

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Make the work in the context wait for replays of graphs captured on the same streams.

        Their kernels use those streams' cuBLAS workspaces, wherever they are replayed. This also
        keeps a pool safe when its graphs are replayed on one stream and then another.
        """
        used = self.stream_pool.acquired
        turns = list(zip(self.devices, self._done, self.current_streams(), strict=True))
        with lock, streams.on_device(self.device):
            for device, done, stream in turns:
                for capture_stream in () if _latest.get(device) == (done, stream, used) else used:
                    last = _last_turn.get(capture_stream)
                    if last and last[0].device == device and last[0] != stream:
                        stream.wait_event(last[1])
            try:
                yield
            finally:
                for device, done, stream in turns:
                    done.record(stream)
                    if _latest.get(device) != (done, stream, used):
                        here = (other for other in used if other.device == device)
                        _last_turn.update(dict.fromkeys(here, (stream, done)))
                        _latest[device] = done, stream, used[:]


class Workspaces(dict[tuple[torch.device, ...], Workspace]):
    """Maps each tuple of devices to its ``Workspace``, which is made on first use."""

    def __missing__(self, devices: tuple[torch.device, ...]) -> Workspace:
        return self.setdefault(devices, Workspace(*devices))
