"""A compiled kernel on one device, and the stepper that lets the driver use it."""

from collections.abc import Sequence
from ctypes import c_int64
from typing import Any

import torch
from torch import Tensor

from ...codegen.cpp import CpuKernel
from ...codegen.nvrtc import CudaKernel
from ..methods.method import Method, State
from ..stepper import Batch
from ..tasks import SolverTask

_BLOCK = 64
_WORK_A_THREAD = 200_000
# A launch does about this many operations, in a few tenths of a second. Then the host reports
# progress, and can be interrupted. Fewer problems than fill a GPU take as long as that many.
_BURST_ON_GPU, _BURST_A_THREAD, _FILLS_A_GPU = 10**12, 2 * 10**9, 16_384


class Kernel:
    """All tensors are contiguous, and on its device.

    Attributes:
        elements: The memory of one problem's state.
        is_confirmed: Whether it has passed a trial in which some problem was finite.
    """

    def __init__(
        self,
        stored: tuple[list[bytes], int, int],
        task: SolverTask,
        method: Method,
        device: torch.device,
    ) -> None:
        binaries, self._lanes, self._work = stored
        self._is_cpu, self._shapes, self.is_confirmed = device.type == "cpu", task.shapes, False
        self._entries: list[Any] = [
            CpuKernel(own, "run") if self._is_cpu else CudaKernel(own, "run", device)
            for own in binaries
        ]
        point = task.unknowns.load(slice(0, 1), torch.device("cpu"), task.function.precision)
        self._like = method.start(*point)
        self._forms = [(tensor.shape[1:], tensor.dtype) for tensor in self._like]
        self.elements = sum(tensor.nbytes for tensor in self._like) // point[0].element_size()

    def _launch(
        self, entry: int, count: int, steps: int, is_first: bool, tensors: Sequence[Any]
    ) -> None:
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        # Room for the results, which only an evaluation has.
        argument = (c_int64 * (3 + len(tensors) + len(self._shapes)))(
            count, steps, is_first, *addresses
        )
        if self._is_cpu:
            threads = min(torch.get_num_threads(), count, 1 + count * self._work // _WORK_A_THREAD)
            self._entries[entry].launch(threads, argument)
        else:
            self._entries[entry].launch((-(-count * self._lanes // _BLOCK), 1), _BLOCK, argument)

    def blank_state(self, x: Tensor, lower: Tensor, upper: Tensor) -> State:
        """The first launch fills it in."""
        count, given = x.shape[0], {"x": x, "lower": lower, "upper": upper}
        return self._like._make(
            given[name] if name in given else x.new_empty((count, *shape), dtype=dtype)
            for name, (shape, dtype) in zip(self._like._fields, self._forms, strict=True)
        )

    def step(
        self, state: State, inputs: Sequence[Tensor], steps: int, *, is_first: bool = False
    ) -> None:
        """Take up to this many steps, in place. Of a problem that ends, only results are kept."""
        self._launch(0, state.x.shape[0], steps, is_first, [*state, *inputs])

    def evaluate(self, x: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        results = tuple(x.new_empty(len(x), *shape) for shape in self._shapes)
        state = [x.contiguous() if name == "trial" else None for name in self._like._fields]
        self._launch(1, len(x), 0, False, [*state, *inputs, *results])
        return results

    def burst(self, count: int) -> int:
        if self._is_cpu:
            threads = torch.get_num_threads()
            return 1 + _BURST_A_THREAD * threads // (self._work * max(count, threads))
        return 1 + _BURST_ON_GPU // (self._work * max(count, _FILLS_A_GPU))


class KernelStepper:
    """It has what the driver needs of a ``Stepper``."""

    untuned, ways = None, ("compiled into one kernel",)

    def __init__(self, task: SolverTask, kernel: Kernel, device: torch.device) -> None:
        self._task, self._kernel, self._shared = task, kernel, task.load(None, device)
        self._is_first = False

    def start(self, rows: Tensor, point: list[Tensor], inputs: list[Tensor]) -> Batch:
        self._is_first = True
        return Batch(rows, self._kernel.blank_state(*point), inputs)

    def __call__(self, batch: Batch, steps: int) -> Batch:
        inputs = self._task.merge(batch.inputs, self._shared)
        self._kernel.step(batch.state, inputs, steps, is_first=self._is_first)
        self._is_first = False
        return batch

    def burst(self, batch: Batch, steps: int) -> int:
        return self._kernel.burst(batch.size)

    def size_for(self, left: int, size: int) -> int:
        return left

    def note_end(self, batch: Batch) -> None:
        pass

    def close(self) -> None:
        pass
