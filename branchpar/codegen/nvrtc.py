"""Compile CUDA source with NVRTC, and launch the kernel.

Torch's own ``_compile_kernel`` needs an installed CUDA toolkit, which most users do not have.
"""

import weakref
from collections.abc import Callable
from contextlib import suppress
from ctypes import Array, addressof, byref, c_char_p, c_size_t, c_void_p, create_string_buffer
from typing import Any

import torch

from ..core import internals
from ..core.runtime.driver import in_context_of

# Garbage collection may run during a capture, so unused modules are unloaded at the next load.
_unused: list[tuple[torch.device, c_void_p]] = []


def _call(find: Callable[[str], Callable[..., int]], name: str, *arguments: Any) -> None:
    if status := find(name)(*arguments):
        raise RuntimeError(f"CUDA's {name} failed with error {status}")


def compiled(source: str, capability: tuple[int, int]) -> bytes:
    program, size, find = c_void_p(), c_size_t(), internals.compiler_function
    # Only an explicit fma rounds once.
    flags = "--gpu-architecture=sm_{}{}".format(*capability).encode(), b"--fmad=false"
    options = (c_char_p * len(flags))(*flags)
    _call(find, "CreateProgram", byref(program), source.encode(), b"kernel.cu", 0, None, None)
    try:
        _call(find, "CompileProgram", program, len(options), options)
        _call(find, "GetCUBINSize", program, byref(size))
        _call(find, "GetCUBIN", program, binary := create_string_buffer(size.value))
    finally:
        find("DestroyProgram")(byref(program))
    return binary.raw


def kernel_from(source: str, name: str, device: torch.device) -> "CudaKernel":
    return CudaKernel(compiled(source, torch.cuda.get_device_capability(device)), name, device)


class CudaKernel:
    """A compiled CUDA kernel, loaded on one device. It takes one argument, by value.

    Make it outside any capture, and keep it for as long as a graph may launch it.
    """

    def __init__(self, binary: bytes, name: str, device: torch.device) -> None:
        module, self._function, self._device = c_void_p(), c_void_p(), device
        find = internals.driver_function
        with suppress(IndexError):
            while True:  # Other threads may be emptying it too.
                owner, unused = _unused.pop()
                with in_context_of(owner):
                    _call(find, "ModuleUnload", unused)
        with in_context_of(device):
            _call(find, "ModuleLoadData", byref(module), binary)
            _call(find, "ModuleGetFunction", byref(self._function), module, name.encode())
        weakref.finalize(self, _unused.append, (device, module))

    def launch(self, grid: tuple[int, int], threads: int, argument: Array[Any]) -> None:
        with torch.accelerator.device_index(self._device.index):
            stream = c_void_p(torch.cuda.current_stream(self._device.index).cuda_stream)
            arguments = (c_void_p * 1)(addressof(argument))
            form = *grid, 1, threads, 1, 1, 0
            find = internals.driver_function
            _call(find, "LaunchKernel", self._function, *form, stream, arguments, None)
