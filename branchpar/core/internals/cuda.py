"""Access CUDA's memory pools, the driver and NVRTC through torch's private API."""

import ctypes
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch

from .fail_safe import optional, required


@optional("a capture that fails keeps its memory", lambda graph, device, pool: None)
def abandon_pool(graph: torch.cuda.CUDAGraph, device: torch.device, pool: Any) -> None:
    """Release a graph's memory pool after ``capture_end`` has raised, unless torch will do so."""
    with suppress(RuntimeError):
        graph.pool()
        return  # The capture itself has ended, so the graph knows that it holds the pool.
    with suppress(RuntimeError):  # From 2.12 on, torch has done this already.
        torch._C._cuda_endAllocateToPool(device.index, pool)
    if torch.__version__ < "2.14.0.dev0":
        torch._C._cuda_releasePool(device.index, pool)


class PoolHold:
    """Sends this thread's allocations on a device to a graph's pool, and keeps that pool alive."""

    @required
    def __init__(self, device: torch.device, pool: Any) -> None:
        end, release = torch._C._cuda_endAllocateToPool, torch._C._cuda_releasePool
        torch._C._cuda_beginAllocateCurrentThreadToPool(device.index, pool)
        self._end = [partial(end, device.index, pool)]
        weakref.finalize(self, release, device.index, pool).atexit = False

    def stop_allocating(self) -> None:
        while self._end:
            self._end.pop()()


@required
def driver_function(name: str) -> Callable[..., int]:
    return getattr(_driver(), ("hip" if torch.version.hip else "cu") + name)


@cache
@optional("the driver is loaded by its usual name", partial(ctypes.CDLL, "libcuda.so.1"))
def _driver() -> Any:
    return torch.cuda._utils._get_gpu_runtime_library()


@required
def compiler_function(name: str) -> Callable[..., int]:
    """Return a function of NVRTC, the CUDA runtime compiler that ships with torch."""
    return getattr(_compiler(), "nvrtc" + name)


@cache
def _compiler() -> Any:
    return torch.cuda._utils._get_gpu_rtc_library()


@optional("torch may warn of an empty graph", lambda: None)
def launch_nothing() -> None:
    """Launch a kernel that ends at once, and that no dispatch mode sees."""
    torch.cuda._sleep(0)


@optional("profile does not ask how much memory is free", lambda device: False)
def has_context(device: torch.device) -> bool:
    return bool(torch._C._cuda_hasPrimaryContext(device.index))  # type: ignore[attr-defined]
