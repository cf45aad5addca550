"""Find a task's kernel in memory or on disk, or else generate, compile and check it."""

import os
import platform
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...codegen import cpp, nvrtc
from ...core.cache import BoundedCache
from ...core.placement import CPU
from ...core.reasons import Cause, FallbackReason, first_line
from ...core.switches import logger
from ..function.batched import attempt
from ..function.grad_check import BatchedGradCheck, select
from ..function.tasks import ForOne, Residuals, SolverTask
from ..methods.levenberg import Levenberg
from ..methods.method import Method
from . import store
from .launch import SolverKernel
from .lowering import MOST_OPERATIONS, NoKernel
from .source import MOST_UNKNOWNS, Memories, Program
from .wide import MOST_COLUMNS, MOST_COLUMNS_OF_AN_UPDATE, WideProgram

_TRIAL_STEPS = 4
_kept: BoundedCache[SolverKernel | FallbackReason] = BoundedCache(32)


def kernel_for(
    task: SolverTask,
    method: Method,
    device: torch.device,
    problems: Sequence[int],
    evaluate: ForOne | None = None,
) -> SolverKernel | FallbackReason:
    """Return the kernel that solves a task on a device, or the reason why there is none.

    Given ``evaluate``, the function stays outside, and the kernel is the method's update alone.

    A new kernel is tried on the given problems, or on some from all over the group.
    """
    function = task.function
    what = (task.size, *task.shapes, function.precision) if evaluate else task.key
    key = what and (what, method, device)
    if (kernel := _kept.use(key)) is not None:
        return kernel
    try:
        kernel = _build(task, method, device, problems, evaluate, what and _text_of((what, method)))
    except NoKernel as error:
        kernel = error.reason
    is_lasting = not isinstance(kernel, SolverKernel) or kernel.is_confirmed
    return _kept.put(key, kernel) if key and is_lasting and not function.has_constants else kernel


def _build(
    task: SolverTask,
    method: Method,
    device: torch.device,
    problems: Sequence[int],
    evaluate: ForOne | None,
    description: Any,
) -> SolverKernel:
    target, compile_source = _compiler_for(device)
    name = description and store.name_for(target + description)
    if name and (stored := store.read(name)):
        kernel = _loaded(lambda: SolverKernel(stored, task, method, device))
        kernel.is_confirmed = True
        logger.debug("solver: loaded the kernel %s for %s", name, device)
        return kernel

    program = _update(task, method) if evaluate else _whole(task, method)
    texts, *form = program.sources(for_gpu=device.type != "cpu")
    if not name or task.function.has_constants:  # Only its source tells it from others.
        name = store.name_for(target + "".join(texts))
    with ThreadPoolExecutor() as pool:
        stored = store.read(name) or _loaded(lambda: (list(pool.map(compile_source, texts)), *form))
    kernel = _loaded(lambda: SolverKernel(stored, task, method, device))
    # On the CPU, the reference needs none of torch's CUDA kernels, which take long to load.
    check = BatchedGradCheck(task, CPU, problems)
    if not _agrees(kernel, device, method, check, evaluate):
        raise NoKernel(Cause.KERNEL_DIFFERS())
    if check.is_telling:
        kernel.is_confirmed = True
        store.write(name, stored)
    logger.debug("solver: generated and checked the kernel %s for %s", name, device)
    return kernel


def _loaded(make: Callable[[], Any]) -> Any:
    try:
        return make()
    except (OSError, RuntimeError) as error:
        raise NoKernel(Cause.FAILS("compiling a kernel", f" ({first_line(error)})")) from None


def _compiler_for(device: torch.device) -> tuple[str, Callable[[str], bytes]]:
    """Return a text that identifies the device's compiler and target, and the compiler."""
    if device.type == "cuda" and not torch.version.hip:
        capability = torch.cuda.get_device_capability(device)
        return str(capability), partial(nvrtc.compiled, capability=capability)
    if device.type != "cpu":
        raise NoKernel(Cause.OTHER_DEVICE())
    if (command := cpp.command()) is None:
        raise NoKernel(Cause.NO_COMPILER())
    system = platform.machine(), platform.libc_ver(), os.stat(command[0]).st_mtime_ns
    return f"{command} {system}", partial(cpp.compiled, compiler=command)


def _has_loops(task: SolverTask, method: Method) -> bool:
    return task.size > MOST_UNKNOWNS and isinstance(method, Levenberg) and not method.patches


def suits_update(task: SolverTask, method: Method, device: torch.device) -> bool:
    """Tell whether to compile the method's update alone, with the function outside the kernel."""
    most = MOST_COLUMNS if device.type == "cpu" else MOST_COLUMNS_OF_AN_UPDATE
    if isinstance(method, Levenberg):
        return _has_loops(task, method) and task.size <= most
    return task.size > MOST_UNKNOWNS


def why_no_kernel(task: SolverTask, method: Method) -> FallbackReason | None:
    """Return a reason, known without tracing, why the solve cannot be one kernel, or None."""
    function = task.function
    if task.size > (most := MOST_COLUMNS if _has_loops(task, method) else MOST_UNKNOWNS):
        return Cause.TOO_WIDE(most)
    if function.reads:
        return Cause.USES(function.reads[0], "")
    return Cause.LONG_KERNEL() if function.calls > MOST_OPERATIONS // 8 else None


def _program(
    task: SolverTask, method: Method, memories: Memories, way: ForOne | None
) -> Program | WideProgram:
    if isinstance(method, Levenberg) and _has_loops(task, method):
        return WideProgram(method, memories, way)
    return Program(method, memories, way)


def _whole(task: SolverTask, method: Method) -> Program | WideProgram:
    """Trace the function and the method into one program."""
    if reason := why_no_kernel(task, method):
        raise NoKernel(reason)
    point, rows = task.problem(task.sample, CPU)
    inputs = select(rows, are_own := task.are_own[1:], 0)
    refusal = None
    is_wide = isinstance(task, Residuals) and task.size > MOST_UNKNOWNS
    for way in [task.with_jacobian] if is_wide else task.ways:  # type: ignore[attr-defined]
        with attempt() as errors:
            try:
                return _program(task, method, Memories(method, point, inputs, are_own), way)
            except NoKernel as error:
                refusal = error.reason
                break
    raise NoKernel(refusal or Cause.FAILS("tracing", errors[0]))


def _update(task: SolverTask, method: Method) -> Program | WideProgram:
    """Trace the method's update alone, which takes the function's results as inputs."""
    point = task.unknowns.load(slice(0, 1), CPU, task.function.precision)
    results = [point[0].new_ones(1, *shape) for shape in task.shapes]
    return _program(task, method, Memories(method, point, results, [True] * len(results)), None)


def _agrees(
    kernel: SolverKernel,
    device: torch.device,
    method: Method,
    check: BatchedGradCheck,
    evaluate: ForOne | None,
) -> bool:
    """Check a kernel's derivatives against autograd, and its first steps against tensor code."""
    x, *inputs = [tensor.to(device, copy=True) for tensor in check.rows]
    point = x, *(bound.to(device) for bound in check.bounds)

    def at(x: Tensor, *_: Tensor) -> tuple[Tensor, ...]:
        return tuple(part.cpu() for part in (evaluate or kernel.evaluate)(x.to(device), *inputs))

    if evaluate:
        state = method.start(*point)
        for _ in range(_TRIAL_STEPS):
            kernel.update(state, evaluate(state.trial, *inputs))
    elif check.agrees(at):
        kernel.step(state := kernel.blank_state(point), inputs, _TRIAL_STEPS, is_first=True)
    else:
        return False
    cost = state.cost.cpu()
    expected = first = method.step(method.start(check.rows[0], *check.bounds), at)
    for _ in range(_TRIAL_STEPS - 1):
        expected = method.step(expected, at)
    tolerance = method.eps ** (1 / 3) * torch.maximum(first.cost.abs(), expected.cost.abs())
    is_alike = ((cost - expected.cost).abs() <= tolerance) | (cost == expected.cost)
    is_alike |= cost.isnan() & expected.cost.isnan()
    # Rounding may send a problem another way, but not most of them.
    return 2 * int(is_alike.sum()) > len(is_alike)


def _text_of(key: Any) -> str | None:
    """Return a cache key as a string that is stable across processes, or None if it has none.

    A key that holds a function from outside torch has no such string.
    """
    if isinstance(key, tuple):
        parts: list[Any] = list(map(_text_of, key))
        return None if None in parts else f"({', '.join(parts)})"
    if not callable(key) or isinstance(key, type):
        return repr(key)
    module, name = getattr(key, "__module__", None), getattr(key, "__qualname__", None)
    owner = getattr(getattr(key, "__self__", None), "__name__", "")
    is_torchs = name and (module or "torch").partition(".")[0] == "torch"
    return f"{module} {name} {owner}" if is_torchs else None
