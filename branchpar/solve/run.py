"""Solve one group of problems: choose a kernel or tensors, devices and chunks, and say why."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from ..core import fallback
from ..core.placement import words_for
from ..core.progress import Bar
from ..core.reasons import Cause, FallbackReason
from ..core.summary import plural
from ..core.switches import is_on, logger
from . import plan
from .driver import GroupResult, Worker, copy_stream_for, drive
from .function.audit import audit
from .function.batched import batch, from_kernel
from .function.tasks import SolverTask
from .kernel.build import kernel_for, suits_update, why_no_kernel
from .kernel.launch import KernelStepper, SolverKernel
from .methods.levenberg import Levenberg
from .methods.method import Method, choose
from .status import RUNNING, Status
from .stepper import Stepper

_MOST_AUDITED = 3
# Fewer are solved before a kernel is compiled. The rule must not depend on what is cached.
LEAST_FOR_A_KERNEL = 4000


@dataclass
class SolveOptions:
    """Where and how a call's groups are solved.

    Attributes:
        spreads: Whether the devices were named, so that all are used even for little work.
        has_kernel: Whether to use a kernel if there can be one. With None, the job's size decides.
        warns_without_kernel: Whether the user has asked for one.
    """

    devices: list[torch.device]
    spreads: bool
    has_kernel: bool | None
    chunk_size: int | None
    warns_without_kernel: bool = False

    def want_kernel(self, count: int) -> bool:
        return count >= LEAST_FOR_A_KERNEL if self.has_kernel is None else self.has_kernel


class SolveProgress:
    """Shows the progress of all groups, and collects the notes and warnings of their solves."""

    def __init__(self, bar: Bar, pulse: Callable[[], None]) -> None:
        self._bar, self._pulse, self.done = bar, pulse, 0
        self.notes: dict[str, None] = {}
        self._warn: Callable[[str], None] = fallback.WarnOnce()

    def report(self, finished: int, step: int) -> None:
        self.done += finished
        self._bar.show(self.done, f"step {step}")
        self._pulse()

    def note(self, message: str) -> None:
        logger.debug("solver: %s", message)
        self.notes[message] = None

    def warn(self, message: str) -> None:
        self.note(message)
        self._warn(message)

    def muted(self) -> "SolveProgress":
        """Return a progress without a bar or warnings, for problems that are counted already."""
        silent = SolveProgress(Bar("", 0, wanted=False), self._pulse)
        silent._warn = lambda message: None
        return silent


def _first_finite(outcome: GroupResult) -> list[int]:
    return outcome.cost.isfinite().nonzero()[:_MOST_AUDITED, 0].tolist()


class GroupSolver:
    """Solves some rows of one group when it is called. Under ``shard``, those of this rank.

    Attributes:
        lowest_status: No problem has ended with a lower one.
    """

    def __init__(
        self,
        task: SolverTask,
        method_for: Callable[[SolverTask], Method],
        options: SolveOptions,
        rows: range,
    ) -> None:
        self.rows, self.lowest_status = rows, RUNNING
        self.task, self.method, self.options = task, method_for(task), options
        self._prepare(())

    def _prepare(self, problems: Sequence[int]) -> None:
        """Choose the evaluation, the devices and the chunk size, checking on these problems."""
        task, options = self.task, self.options
        self._problems, self._kernels = problems, self._find_kernels(problems)
        if isinstance(self._kernels, list):
            is_confirmed = all(kernel.is_confirmed for kernel in self._kernels)
            self.batched = from_kernel(self._kernels[0].evaluate, task, is_confirmed=is_confirmed)
            if is_confirmed:
                task.function.remember()
        else:
            self.batched = batch(task, options.devices[0], problems)
        size = self._bytes(self.batched.elements + self.method.elements(task.size, task.samples))
        if self.batched.unbatched:
            self.devices = [task.function.home]
            audit(task, self.batched.evaluate, task.sample)
        elif not isinstance(self._kernels, list):
            self.devices = self._devices_for(size)
        self._size = size
        size = self._kernel_bytes(self._kernels[0]) if isinstance(self._kernels, list) else size
        self._most = options.chunk_size or plan.largest_chunk(self.devices, size)

    @property
    def chunk_size(self) -> int:
        """How many problems the tensor path takes at once."""
        return min(
            self._most, self.options.chunk_size or plan.largest_chunk(self.devices, self._size)
        )

    @property
    def has_kernel(self) -> bool:
        return isinstance(self._kernels, list)

    def _bytes(self, elements: int) -> int:
        return elements * self.task.function.precision.itemsize

    def _kernel_bytes(self, kernel: SolverKernel) -> int:
        return self._bytes(kernel.elements + self.task.own_elements)

    def _devices_for(self, size: int) -> list[torch.device]:
        devices = self.options.devices
        return devices if self.options.spreads else plan.worth_using(devices, len(self.rows), size)

    def _find_kernels(self, problems: Sequence[int]) -> list[SolverKernel] | FallbackReason | None:
        """Return a kernel for each device, or why there is none. None if ``compile=False``."""
        if self.options.has_kernel is False:
            return None
        if not is_on("kernels"):
            return Cause.SWITCHED_OFF("kernels")
        if not self.options.want_kernel(self.task.group.count):
            reason = why_no_kernel(self.task, self.method)
            return reason or Cause.SMALL_JOB(f"{LEAST_FOR_A_KERNEL:,}")
        kernels: list[SolverKernel] = []
        self.devices = self.options.devices
        while len(kernels) < len(self.devices):
            kernel = kernel_for(self.task, self.method, self.devices[len(kernels)], problems)
            if not isinstance(kernel, SolverKernel):
                return kernel
            kernels.append(kernel)
            self.devices = self._devices_for(self._kernel_bytes(kernel))
        return kernels

    def __call__(self, progress: SolveProgress) -> GroupResult:
        task, done = self.task, progress.done
        outcome = self._attempt(progress, done)
        if not self.batched.is_confirmed and (finite := _first_finite(outcome)):
            self._prepare([self.rows[row] for row in finite])  # The check met only bad problems.
            outcome = self._attempt(progress, done)
        may_patch = isinstance(self.method, Levenberg) and self.lowest_status <= Status.NO_SLOPE
        if may_patch and (lost := outcome.status == Status.NO_SLOPE).any():
            progress.warn(
                "residual has derivatives that are not finite, as x ** 0.5 has at 0. Differences "
                "stand in for them, which is slower and less exact."
            )
            self.method = replace(self.method, patches=True)  # type: ignore[call-arg]
            self._prepare(self._problems)
            pairs = zip(self._attempt(progress, done), outcome, strict=True)
            self.lowest_status = RUNNING
            outcome = GroupResult(*(choose(lost, new, old) for new, old in pairs))
        for row in _first_finite(outcome) if self.batched.unbatched else ():
            audit(task, self.batched.evaluate, self.rows[row], outcome.x[row])
        return outcome

    def _attempt(self, progress: SolveProgress, done: int) -> GroupResult:
        """Solve all rows once, with smaller chunks whenever memory runs out."""
        task, function = self.task, self.task.function
        if self.batched.unbatched:
            progress.warn(
                f"{function.name} runs on one problem at a time, which is slow: "
                f"{self.batched.unbatched}. Use torch.where for a choice."
            )
        outcome = GroupResult.empty(len(self.rows), task.size, function.precision, function.home)
        while True:
            progress.done = done
            if self._fits(outcome, progress):
                return outcome
            self._most = max(1, min(self._most, len(self.rows)) // 4)

    def _fits(self, outcome: GroupResult, progress: SolveProgress) -> bool:
        """Try to solve, and tell whether the memory was enough."""
        try:
            self._solve(outcome, progress)
        except torch.OutOfMemoryError:
            if min(self._most, len(self.rows)) == 1:
                raise
            return False
        return True

    def _solve(self, outcome: GroupResult, progress: SolveProgress) -> None:
        task, first = self.task, self.rows.start
        chunks = plan.cut(len(self.rows), self._most, len(self.devices))
        devices = self.devices[: len(chunks)]
        steppers = list(map(self._stepper, range(len(devices))))
        with copy_stream_for(task.function.home, devices) as stream:
            rest = outcome, first, progress.report, stream
            pairs = zip(steppers, devices, strict=True)
            workers = [Worker(task, stepper, device, *rest) for stepper, device in pairs]
            drive(workers, chunks)
        self.lowest_status = min(worker.lowest_status for worker in workers)

        for stepper in steppers:
            if stepper.untuned:
                name = task.function.name
                progress.warn(f"{name} runs more slowly than it could: {stepper.untuned}.")
        pieces = f" in {plural(len(chunks), 'chunk')}" if len(chunks) > 1 else ""
        progress.note(", ".join([f"Ran on {words_for(devices)}{pieces}", *steppers[0].ways]) + ".")
        if isinstance(self._kernels, FallbackReason):
            is_denied = self.options.warns_without_kernel and not steppers[0].has_update
            is_denied &= self._kernels.cause is not Cause.SWITCHED_OFF
            (progress.warn if is_denied else progress.note)(
                f"Took the tensor path: {self._kernels}."
            )

    def _stepper(self, index: int) -> Stepper | KernelStepper:
        task, method, device = self.task, self.method, self.devices[index]
        if isinstance(self._kernels, list):
            return KernelStepper(task, self._kernels[index], device)
        batched, update = batch(task, device) if index else self.batched, None
        wants_kernel = self.options.want_kernel(task.group.count)
        if wants_kernel and suits_update(task, method, device) and is_on("kernels"):
            kernel = kernel_for(task, method, device, self._problems, batched.evaluate)
            update = kernel.update if isinstance(kernel, SolverKernel) else None
        return Stepper(task, method, batched, device, update)
