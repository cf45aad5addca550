"""Hand out side streams, switch the current stream or device, and detect CUDA graph capture."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .. import internals, trees
from ..per_thread import PerThread
from ..placement import is_accelerator
from . import driver

RING_SIZE = 31
# By device type, a function that makes a stream outside torch's pool. Torch reuses its pooled
# streams, so one thread's work could end up in another's capture.
OWN_STREAMS: dict[str, Callable[[torch.device, int], torch.Stream]] = {"cuda": driver.new_stream}

_pool: "PerThread[StreamPool | None]" = PerThread(None)


def can_capture(device: torch.device | None) -> bool:
    """Tell whether work on a device can be replayed, which takes streams of our own."""
    return device is not None and device.type in OWN_STREAMS


@cache
def ring(device: torch.device, priority: int, position: int) -> torch.Stream:
    """Return a cached side stream. All plans share these, as each stream caches its own memory."""
    make = OWN_STREAMS.get(device.type)
    return generic(make(device, priority)) if make else torch.Stream(device, priority=priority)


class StreamPool:
    """Hands out the side streams of a call, so that calls nested in it get other ones.

    Recordings use a priority of their own, and so never share a stream's cuBLAS workspace with
    eager work that runs beside a replay.
    """

    def __init__(self, priority: int = 0, start: int = 0) -> None:
        self.priority = priority
        self.acquired: list[torch.Stream] = []
        self.segments = 0  # How many graphs have been begun on these streams.
        self._in_round = False
        self._start = start
        self._counts: dict[torch.device, int] = {}

    def acquire(self, device: torch.device) -> torch.Stream:
        count = self._counts.get(device, self._start)
        self._counts[device] = count + 1
        stream = ring(device, self.priority, count % RING_SIZE)
        self.include(stream)
        return stream

    def include(self, stream: torch.Stream) -> None:
        """Register a stream, so that a capture waits for it before ending a graph."""
        if stream not in self.acquired:
            self.acquired.append(stream)

    @contextmanager
    def round(self) -> Iterator[None]:
        """Make the streams acquired in the block available again when the outermost block ends."""
        if self._in_round:
            yield
            return
        counts, self._in_round = dict(self._counts), True
        try:
            yield
        finally:
            self._counts, self._in_round = counts, False


def current_stream_pool() -> StreamPool | None:
    return _pool.value


def using_pool(pool: StreamPool | None) -> AbstractContextManager[None]:
    return _pool.set_to(pool)


@contextmanager
def on_streams(*streams: torch.Stream) -> Iterator[None]:
    """Make the streams current, and the last one's device too.

    ``with stream:`` keeps its state on the stream object, which threads and nested calls share.
    """
    if not streams:
        yield
        return
    previous = [torch.accelerator.current_stream(stream.device_index) for stream in streams]
    with on_device(streams[-1].device):
        try:
            for stream in streams:
                torch.accelerator.set_stream(stream)
            yield
        finally:
            for stream in reversed(previous):
                torch.accelerator.set_stream(stream)


def on_device(device: torch.device) -> AbstractContextManager[None]:
    """Make the device current, and come back without opening a context on the previous one.

    An event that is recorded, awaited or destroyed opens a context on whichever device is current.
    """
    return torch.accelerator.device_index(device.index)


def near(devices: Sequence[torch.device | None]) -> AbstractContextManager[None]:
    """Make the first of these accelerators current, unless one of them already is."""
    indices = [device.index for device in devices if device and is_accelerator(device)]
    is_away = bool(indices) and torch.accelerator.current_device_index() not in indices
    return torch.accelerator.device_index(indices[0] if is_away else None)


def generic(stream: torch.Stream) -> torch.Stream:
    """Return the same stream as a plain ``torch.Stream``, which mixes with ``torch.Event``."""
    return torch.Stream(
        stream_id=stream.stream_id,
        device_index=stream.device_index,
        device_type=stream.device_type,  # type: ignore[attr-defined]
    )


def current_segment() -> int:
    """Return a number that changes when a capture ends one graph and begins the next."""
    pool = current_stream_pool()
    return 0 if pool is None else pool.segments


def is_capturing() -> bool:
    """Tell whether the current stream is being recorded into a CUDA graph, by anyone."""
    pool = current_stream_pool()
    if pool is not None and pool.priority:
        return True
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def record_use(tree: Any, stream: torch.Stream) -> None:
    """Keep the allocator from reusing these tensors' memory until the stream is done with it."""
    tensor: Tensor
    for tensor in trees.tensors_in(tree):
        if tensor.device == stream.device and not internals.is_batched(tensor):
            # A backend that lacks this has only one stream, as Apple's does.
            with suppress(NotImplementedError):
                for part in internals.dense_parts(tensor):
                    part.record_stream(stream)
