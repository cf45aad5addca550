"""Call the CUDA driver directly, to create streams and to count a capture's nodes."""

from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

import torch

from .. import internals

_NON_BLOCKING = 1  # Such a stream is not ordered with the default one.
_CAPTURING = 1


@contextmanager
def in_context_of(device: torch.device) -> Iterator[None]:
    with torch.accelerator.device_index(device.index):
        if not torch.cuda.is_current_stream_capturing():
            torch.accelerator.current_stream().query()  # It makes the device's context current.
        yield


def new_stream(device: torch.device, priority: int) -> torch.Stream:
    """Return a stream that is not in torch's pool. It is never destroyed."""
    handle = c_void_p()
    with in_context_of(device):
        create = internals.driver_function("StreamCreateWithPriority")
        if status := create(byref(handle), _NON_BLOCKING, priority):
            raise RuntimeError(f"the driver could not create a stream on {device}: error {status}")
    return torch.cuda.ExternalStream(handle.value, device)


def captured_nodes(stream: torch.cuda.Stream) -> int | None:
    """Return how many nodes, such as kernels and copies, the stream has captured so far.

    Return None if the stream is in no valid capture, or if the driver does not answer.
    """
    try:
        get_capture = internals.driver_function("StreamGetCaptureInfo_v2")
        get_nodes = internals.driver_function("GraphGetNodes")
    except internals.UnsupportedTorch:
        return None
    status, graph, count = c_int(), c_void_p(), c_size_t()
    answers = byref(status), byref(c_uint64()), byref(graph), None, None
    if get_capture(c_void_p(stream.cuda_stream), *answers) or status.value != _CAPTURING:
        return None
    return None if get_nodes(graph, None, byref(count)) else count.value
