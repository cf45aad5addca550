"""Solve one group of problems: choose a kernel or tensors, devices and chunks, and say why."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from math import prod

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
from .function.batched import Batched, batch
from .function.tasks import SolverTask
from .kernel.build import kernel_for, suits_update, why_no_kernel
from .kernel.launch import KernelStepper, SolverKernel
from .methods.levenberg import Levenberg
from .methods.method import Method, choose
from .options import SolveOptions
from .status import RUNNING, Status
from .stepper import Stepper

_MOST_AUDITED = 3
# Fewer are solved before a kernel is compiled. The rule must not depend on what is cached.
LEAST_FOR_A_KERNEL = 4000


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
        """Return a ``SolveProgress`` without a bar or warnings, for problems already counted."""
        silent = SolveProgress(Bar("", 0, wanted=False), self._pulse)
        silent._warn = lambda message: None
        return silent


def _first_finite(outcome: GroupResult) -> list[int]:
    return outcome.cost.isfinite().nonzero()[:_MOST_AUDITED, 0].tolist()


class GroupSolver:
    """Solves one group of problems when called. Under ``shard``, ``rows`` is this rank's share.

    Attributes:
        devices: The devices in use, which may be fewer than the call allows.
        kernels: A compiled kernel for each device, if the whole solve is a kernel.
        lowest_status: A lower bound on the statuses that the problems ended with.
    """

    def __init__(
        self,
        task: SolverTask,
        method: Method,
        options: SolveOptions,
        devices: list[torch.device],
        rows: range,
    ) -> None:
        self.task, self.method, self.options, self.all_devices = task, method, options, devices
        self.rows, self.lowest_status = rows, RUNNING
        is_large = task.group.count >= LEAST_FOR_A_KERNEL
        self._wants_kernel = is_large if options.compile is None else options.compile
        self._prepare(())

    def _prepare(self, problems: Sequence[int]) -> None:
        """Choose a kernel or tensor code, devices and chunk size. Checks run on ``problems``."""
        task, self._problems = self.task, problems
        self.kernels: list[SolverKernel] = []
        self._why_no_kernel = None if self.options.compile is False else self._find_kernels()
        if self.kernels:
            # A kernel's evaluation needs no memory beside its inputs and results.
            elements = task.own_elements + sum(map(prod, task.shapes))
            is_confirmed = all(kernel.is_confirmed for kernel in self.kernels)
            self.batched = Batched(self.kernels[0].evaluate, elements, is_confirmed=is_confirmed)
            if is_confirmed:
                task.function.remember()
        else:
            self.batched = batch(task, self.all_devices[0], problems)
            self.devices = self._devices_for(self._elements)
        if self.batched.unbatched:
            self.devices = [task.function.home]
            audit(task, self.batched.evaluate, task.sample)
        elements = self.kernels[0].elements + task.own_elements if self.kernels else self._elements
        self._most = min(len(self.rows), self._largest_chunk(elements))

    @property
    def _elements(self) -> int:
        """How many tensor elements one problem needs when it is solved without a kernel."""
        return self.batched.elements + self.method.elements(self.task.size, self.task.samples)

    @property
    def chunk_size(self) -> int:
        """How many problems are evaluated at once by tensor code, as opposed to a kernel."""
        return min(self._most, self._largest_chunk(self._elements))

    def _largest_chunk(self, elements: int) -> int:
        size = elements * self.task.function.precision.itemsize
        return self.options.chunk_size or plan.largest_chunk(self.devices, size)

    def _devices_for(self, elements: int) -> list[torch.device]:
        if not isinstance(self.options.devices, str):  # Named ones are used even for little work.
            return self.all_devices
        size = elements * self.task.function.precision.itemsize
        return plan.worth_using(self.all_devices, len(self.rows), size)

    def _find_kernels(self) -> FallbackReason | None:
        """Set ``kernels`` and their ``devices``, or return why there are none."""
        task, method = self.task, self.method
        if not is_on("kernels"):
            return Cause.SWITCHED_OFF("kernels")
        if not self._wants_kernel:
            return why_no_kernel(task, method) or Cause.SMALL_JOB(f"{LEAST_FOR_A_KERNEL:,}")
        kernels: list[SolverKernel] = []
        devices = self.all_devices
        while len(kernels) < len(devices):
            kernel = kernel_for(task, method, devices[len(kernels)], self._problems)
            if not isinstance(kernel, SolverKernel):
                return kernel
            kernels.append(kernel)
            devices = self._devices_for(kernel.elements + task.own_elements)
        self.kernels, self.devices = kernels, devices
        return None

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
        plan.shrinking_chunks(partial(self._solve, outcome, progress, done), self._most)
        return outcome

    def _solve(self, outcome: GroupResult, progress: SolveProgress, done: int, most: int) -> None:
        """Solve into ``outcome`` in chunks of up to ``most``. The bar restarts from ``done``."""
        task, first = self.task, self.rows.start
        self._most, progress.done = most, done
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
        if reason := self._why_no_kernel:
            is_denied = self.options.compile and not steppers[0].has_update
            is_switched_off = reason.cause is Cause.SWITCHED_OFF
            tell = progress.warn if is_denied and not is_switched_off else progress.note
            tell(f"Took the tensor path: {reason}.")

    def _stepper(self, index: int) -> Stepper | KernelStepper:
        task, method, device = self.task, self.method, self.devices[index]
        if self.kernels:
            return KernelStepper(task, self.kernels[index], device)
        batched, update = batch(task, device) if index else self.batched, None
        if self._wants_kernel and suits_update(task, method, device) and is_on("kernels"):
            kernel = kernel_for(task, method, device, self._problems, batched.evaluate)
            update = kernel.update if isinstance(kernel, SolverKernel) else None
        return Stepper(task, method, batched, device, update)
