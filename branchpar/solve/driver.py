"""Solve one group: cut it into chunks, give them to the devices, and drop finished problems.

1. Each device takes the next chunk, and steps it in bursts. It looks at the statuses only between
   bursts, and only after every other device has been given its own burst.
2. When enough problems have finished, their results are copied out and the batch shrinks.
3. A chunk's last few problems are set aside, and resume with those of later chunks. So a few
   hard problems in each chunk cost one long run, not one for each chunk.
"""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.placement import is_accelerator
from ..core.runtime import streams
from .function.tasks import SolverTask
from .kernel.launch import KernelStepper
from .status import RUNNING, Status
from .stepper import Batch, Stepper

_PARKED_SHARE = 32


class GroupResult(NamedTuple):
    """The results of one group of problems, with a row for each."""

    x: Tensor
    cost: Tensor
    status: Tensor
    steps: Tensor

    @classmethod
    def empty(
        cls, count: int, size: int, dtype: torch.dtype, device: torch.device
    ) -> "GroupResult":
        x = torch.empty(count, size, dtype=dtype, device=device)
        return cls(x, x.new_empty(count), *(x.new_empty(count, dtype=torch.int64) for _ in "ab"))


@dataclass
class Worker:
    """Solves chunks of problems on one device, and writes their results to ``outcome``.

    ``report`` is told how many more problems have finished, and the step.

    Chunks and the outcome count from the group's row ``first``. A copy between devices is a barrier
    for both, so on the home device it goes to ``copy_stream``, and not behind the work there.
    """

    task: SolverTask
    stepper: Stepper | KernelStepper
    device: torch.device
    outcome: GroupResult
    first: int
    report: Callable[[int, int], None]
    copy_stream: torch.Stream | None
    lowest_status: int = max(Status).value

    def run(self, chunks: Iterator[slice], total: int) -> Iterator[None]:
        """Solve the chunks. Yield before each wait for the device, to let other workers go on."""
        parked: list[Batch] = []
        for chunk in chunks:
            batch = self._load(chunk)
            size = batch.size
            keep = 0 if size == total else size // _PARKED_SHARE
            parked += yield from self._advance(batch, keep)
            del batch
            if sum(batch.size for batch in parked) > size // 2:
                parked = yield from self._advance(_joined(parked), keep)
        if parked:
            yield from self._advance(_joined(parked), 0)

    def _load(self, chunk: slice) -> Batch:
        task, device, outcome, stepper = self.task, self.device, self.outcome, self.stepper
        index = slice(self.first + chunk.start, self.first + chunk.stop)
        is_away = self.copy_stream is not None and self.copy_stream.device != device
        is_all = chunk == slice(0, outcome.x.shape[0]) and device == task.function.home
        results = outcome if is_all and isinstance(stepper, KernelStepper) else None
        with streams.on_streams(*filter(None, [self.copy_stream] * is_away)):
            start = None if results is None else results.x
            point = task.unknowns.load(index, device, task.function.precision, start)
            inputs = task.load(index, device)
        rows = torch.arange(chunk.start, chunk.stop, device=device)
        return stepper.start(rows, point, inputs, results)

    def _advance(self, batch: Batch, keep: int) -> Generator[None, None, list[Batch]]:
        """Step a batch until at most ``keep`` problems are unfinished, and return those."""
        running, steps = batch.size, 0
        while True:
            burst = self.stepper.burst(batch, steps)
            batch = self.stepper(batch, burst)
            steps += burst
            yield
            # Most solves in a kernel are over now, and this is their one wait.
            lowest = int(batch.state.status.min())
            left = int((batch.state.status == RUNNING).sum()) if lowest == RUNNING else 0
            self.report(running - left, steps - 1)
            running = left
            size = left if left <= keep else self.stepper.size_for(left, batch.size)
            if size < batch.size:
                self.lowest_status = min(self.lowest_status, lowest)
                self._send_home(batch)
                if not size:
                    return []
                order = (batch.state.status != RUNNING).to(torch.uint8).argsort(stable=True)[:size]
                batch = batch.like([tensor.index_select(0, order) for tensor in batch.tensors()])
                if left <= keep:
                    return [batch]

    def _send_home(self, batch: Batch) -> None:
        """Copy a batch's results to the outcome. Problems that still run are copied again later."""
        home, stream = self.outcome.x.device, self.copy_stream
        values = [getattr(batch.state, name) for name in self.outcome._fields]
        if values[-1] is self.outcome[-1]:  # A kernel has written them there.
            return
        # The host has just read the statuses, so the values are complete for any stream.
        with streams.on_streams(*filter(None, [stream])):
            rows = batch.rows.to(home)
            for results, value in zip(self.outcome, values, strict=True):
                results.index_copy_(0, rows, value.to(home))
        if stream is not None and self.device == home:
            # Or a replay could overwrite them first, or their memory be used again.
            torch.accelerator.current_stream(home).wait_stream(stream)


def _joined(batches: Sequence[Batch]) -> Batch:
    columns = zip(*(batch.tensors() for batch in batches), strict=True)
    return batches[0].like(list(map(torch.cat, columns)))


@contextmanager
def copy_stream_for(
    home: torch.device, devices: Sequence[torch.device]
) -> Iterator[torch.Stream | None]:
    """Yield a side stream for copies, if the home device is one of several that solve."""
    if not is_accelerator(home) or home not in devices or len(devices) == 1:
        yield None
        return
    with streams.near([home]):
        stream, caller = streams.StreamPool().acquire(home), torch.accelerator.current_stream(home)
        stream.wait_stream(caller)  # Or it could copy data that is still being written.
        try:
            yield stream
        finally:
            caller.wait_stream(stream)  # Or the caller could read results that have yet to arrive.


def drive(workers: Sequence[Worker], chunks: Sequence[slice]) -> None:
    """Run the devices' workers round-robin until all chunks are solved."""
    queue = iter(chunks)
    runs = [worker.run(queue, chunks[-1].stop) for worker in workers]
    while runs:
        runs = [run for run in runs if next(run, False) is None]
