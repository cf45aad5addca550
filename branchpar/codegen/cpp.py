"""Compile C++ source for the CPU, and run it on several threads."""

import os
import shlex
import shutil
import subprocess
import tempfile
import weakref
from concurrent.futures import ThreadPoolExecutor
from ctypes import CDLL, Array, byref, c_int64, c_void_p
from pathlib import Path
from typing import Any

import torch

# No flag changes a result. Merging sin and cos would keep a loop from being vectorised.
_FLAGS = (
    "-std=c++17 -O2 -shared -fPIC -w -fopenmp-simd -ffp-contract=off -fno-math-errno "
    "-fno-trapping-math -fno-builtin-sin -fno-builtin-sinf -fno-builtin-cos -fno-builtin-cosf"
)


def command() -> list[str] | None:
    """Return the C++ compiler's command line, or None if no compiler is installed."""
    program, *words = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    if (compiler := shutil.which(program)) is None:
        return None
    has_vectors = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return [compiler, *words, *_FLAGS.split(), *["-mavx2", "-mfma"] * has_vectors]


def compiled(source: str, compiler: list[str]) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "kernel.so")
        words = [*compiler, "-x", "c++", "-", "-o", str(library), "-lm"]
        ended = subprocess.run(words, input=source, capture_output=True, errors="replace")
        if ended.returncode:
            errors = (line for line in ended.stderr.splitlines() if "error" in line)
            raise RuntimeError(next(errors, f"{compiler[0]} ended with {ended.returncode}"))
        return library.read_bytes()


class CpuKernel:
    """A compiled function, loaded from a shared library's bytes and run on several threads.

    The function takes its argument's address, and a counter by which the threads share the work.
    """

    def __init__(self, binary: bytes, name: str) -> None:
        with tempfile.NamedTemporaryFile(suffix=".so") as file:
            file.write(binary)
            file.flush()
            library = CDLL(file.name)
        self._function = getattr(library, name)
        weakref.finalize(self, CDLL(None).dlclose, c_void_p(library._handle)).atexit = False

    def launch(self, threads: int, argument: Array[Any]) -> None:
        counter = byref(c_int64())
        with ThreadPoolExecutor(threads) as pool:  # Leaving it waits for the other threads.
            for _ in range(threads - 1):
                pool.submit(self._function, argument, counter)
            self._function(argument, counter)
