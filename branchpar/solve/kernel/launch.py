"""Launch a compiled solver kernel on one device, and adapt it to the driver's stepper interface."""

from collections.abc import Sequence
from ctypes import c_int64
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...codegen.cpp import CpuKernel
from ...codegen.nvrtc import CudaKernel
from ...core.placement import CPU
from ..function.tasks import SolverTask
from ..methods.method import Method, State
from ..stepper import Batch
from .source import WORD, packing

_BLOCK = 64
_WORK_A_THREAD = 200_000
# A launch does about this many operations, in a few tenths of a second. Then the host reports
# progress, and can be interrupted. Fewer problems than fill a GPU take as long as that many.
_BURST_ON_GPU, _BURST_A_THREAD, _FILLS_A_GPU = 10**12, 2 * 10**9, 16_384


class PackedState(NamedTuple):
    """A batch's solver state in a kernel. ``rest`` packs the fields that only the method reads.

    Those are written only for problems that need more launches.
    """

    x: Tensor
    cost: Tensor
    status: Tensor
    steps: Tensor
    lower: Tensor
    upper: Tensor
    rest: Tensor


@lru_cache(maxsize=64)
def _loaded(binary: bytes, device: torch.device) -> Any:
    """Load a compiled kernel, with a cache: a function with constants is rebuilt for each solve."""
    return CpuKernel(binary, "run") if device.type == "cpu" else CudaKernel(binary, "run", device)


class SolverKernel:
    """Launches a compiled solver on one device. All tensors must be contiguous and on that device.

    Attributes:
        elements: How many tensor elements one problem needs, beside its inputs.
        is_confirmed: Whether it has passed a trial in which some problem was finite.
    """

    def __init__(
        self,
        stored: tuple[list[bytes], int, int, int],
        task: SolverTask,
        method: Method,
        device: torch.device,
    ) -> None:
        binaries, self._lanes, self._work, self._scratch = stored
        self._device, self._shapes, self.is_confirmed = device, task.shapes, False
        self._is_cpu = device.type == "cpu"
        self._entries = [_loaded(binary, device) for binary in binaries]
        point = task.unknowns.load(slice(0, 1), CPU, task.function.precision)
        like = method.start(*point)
        self._fields, (self._packed, self._row) = like._fields, packing(like)
        self.elements = (self._row + self._scratch) // point[0].element_size() + 3 * task.size + 5

    def _launch(
        self, entry: int, count: int, steps: int, is_first: bool, memories: list[int]
    ) -> None:
        address, block = 0, _BLOCK
        if self._scratch:
            scratch = torch.empty(count * self._scratch, dtype=torch.uint8, device=self._device)
            address, block = scratch.data_ptr(), self._lanes
        # There is room for the results, which only an evaluation has.
        words = 4 + len(memories) + len(self._shapes)
        argument = (c_int64 * words)(count, steps, is_first, address, *memories)
        if self._is_cpu:
            threads = min(torch.get_num_threads(), count, 1 + count * self._work // _WORK_A_THREAD)
            self._entries[entry].launch(threads, argument)
        else:
            self._entries[entry].launch((-(-count * self._lanes // block), 1), block, argument)

    def blank_state(
        self, point: Sequence[Tensor], results: Sequence[Tensor] | None = None
    ) -> PackedState:
        """Allocate a state for the first launch to fill in, from the start and its bounds.

        If ``results`` are given, the state uses those tensors, and the first must hold the start.
        """
        x, count = point[0], point[0].shape[0]
        rest = x.new_empty((count, self._row // WORD), dtype=torch.int64)
        if results is None:
            results = x, x.new_empty(count), rest.new_empty(count), rest.new_empty(count)
        return PackedState._make([*results, *point[1:], rest])

    def step(
        self, state: PackedState, inputs: Sequence[Tensor], steps: int, *, is_first: bool
    ) -> None:
        """Take up to ``steps`` steps in place. A finished problem keeps only its results."""
        rest, packed = state.rest.data_ptr(), self._packed
        fields = [
            rest + packed[name] if name in packed else getattr(state, name).data_ptr()
            for name in self._fields
        ]
        self._launch(0, state.x.shape[0], steps, is_first, fields + _addresses(inputs))

    def update(self, state: State, results: Sequence[Tensor]) -> None:
        """Take one step, in place, with a kernel that is given the function's results."""
        results = [result.contiguous() for result in results]
        self._launch(0, state.x.shape[0], 1, False, _addresses([*state, *results]))

    def evaluate(self, x: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        x, results = x.contiguous(), tuple(x.new_empty(len(x), *shape) for shape in self._shapes)
        fields = [x.data_ptr() if name == "trial" else 0 for name in self._fields]
        self._launch(1, len(x), 0, False, fields + _addresses([*inputs, *results]))
        return results

    def burst(self, count: int) -> int:
        """Return how many steps one launch may take for this many problems."""
        if self._is_cpu:
            threads = torch.get_num_threads()
            return 1 + _BURST_A_THREAD * threads // (self._work * max(count, threads))
        return 1 + _BURST_ON_GPU // (self._work * max(count, _FILLS_A_GPU))


def _addresses(tensors: Sequence[Tensor]) -> list[int]:
    return list(map(Tensor.data_ptr, tensors))


class KernelStepper:
    """Steps batches by launching a kernel, with the interface of a ``Stepper``."""

    untuned, has_update, ways = None, True, ("compiled into one kernel",)

    def __init__(self, task: SolverTask, kernel: SolverKernel, device: torch.device) -> None:
        self._task, self._kernel, self._shared = task, kernel, task.load(None, device)
        self._is_first = False

    def start(self, rows: Tensor, point: list[Tensor], inputs: list[Tensor], results: Any) -> Batch:
        self._is_first = True
        return Batch(rows, self._kernel.blank_state(point, results), inputs)

    def __call__(self, batch: Batch, steps: int) -> Batch:
        inputs = self._task.merge(batch.inputs, self._shared)
        self._kernel.step(batch.state, inputs, steps, is_first=self._is_first)
        self._is_first = False
        return batch

    def burst(self, batch: Batch, steps: int) -> int:
        return self._kernel.burst(batch.size)

    def size_for(self, left: int, size: int) -> int:
        return left
