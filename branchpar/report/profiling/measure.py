"""``profile``: run a step in several ways, and report on what was seen.

1. Under a dispatch mode: what it changes, where it waits, and its memory.
2. As the plain loop, and with the user's settings, timed by events on the devices.
3. With the branches taking turns: each one's time on the host, and then its kernels.
4. With the user's settings, and its kernels traced: the timeline.

Tracing comes last, since it slows the host.
"""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch

from ...branches.execution import executor_hook
from ...core import internals
from ...core.pickles import public
from ...core.placement import is_accelerator
from ...core.runtime import streams
from ..profile_report import ProfileReport
from . import stopwatch
from .analysis import Analysis, Measurements
from .inspection import Inspection
from .kernels import ProfiledStep, traced
from .restorer import StateRestorer
from .stopwatch import Stopwatch
from .subjects import subject_for

_WARM_UP = 7  # Enough for a recording, also if the first call creates an optimizer's state.
_TRACED = 3


@public
def profile(
    obj: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    backward: bool = True,
    steps: int = 10,
) -> ProfileReport:
    """Measure whether the branches overlap, and say why if they do not.

    >>> from torch import nn
    >>> from branchpar import ParallelBranches
    >>> model = ParallelBranches({"a": nn.Linear(4, 2), "b": nn.Linear(4, 2)}, "auto")
    >>> report = profile(model, (torch.randn(8, 4),), steps=2)
    >>> [branch.name for branch in report.branches]
    ['a', 'b']
    >>> model = model.place(report.suggested_devices)

    Weights, gradients, buffers, optimizer state and the random stream are left as they were.

    Args:
        obj: A module, a ``ParallelTrainer`` or a ``CapturedStep``.
        args: The arguments of one call, with ``kwargs``. For a trainer, those of ``step``.
        backward: Whether a module's call is followed by a backward. Without it, a module runs
            under ``no_grad``, and a trainer evaluates.
        steps: How many calls to time. The report gives their median.
    """
    if not isinstance(steps, int) or isinstance(steps, bool) or steps < 1:
        raise ValueError(f"steps must be a positive integer, not {steps!r}.")
    if not isinstance(backward, bool):
        raise TypeError(f"backward must be True or False, not {backward!r}.")
    if internals.under_profiler() or executor_hook.current() is not None:
        raise RuntimeError("another profiler is running.\nCall profile outside it.")
    call = args if isinstance(args, tuple) else (args,), dict(kwargs or {})
    with StateRestorer() as restorer, internals.no_stream_mismatch_warning():
        subject = subject_for(obj, call, restorer, backward=backward)
        with restorer.watching():
            first = Inspection(restorer).run(subject.step)
        devices = sorted(filter(is_accelerator, first.devices), key=str)
        with streams.near(devices):  # Events and the profiler open a context on the current one.
            measured = _measure(subject.step, steps, devices)
        return Analysis(subject, restorer.modules, measured).report()


def _measure(step: Callable[[], Any], steps: int, devices: list[torch.device]) -> Measurements:
    on_gpu = any(device.type == "cuda" for device in devices)

    def watched(way: executor_hook.Way, count: int, warm_up: int) -> list[Stopwatch]:
        watches = []
        for _ in range(warm_up + count):
            watches.append(Stopwatch(way).run(step))
            _finish(devices)
        return watches[warm_up:]

    turns = watched("turns", steps, 2)
    inspection = Inspection(None).run(step)
    with Stopwatch("loop").listening():
        loop_seconds, _ = _timed(step, steps, 2, devices)
    seconds, cores = _timed(step, steps, _WARM_UP, devices)
    in_turns = partial(watched, "turns", _TRACED, 1)
    alone = traced(in_turns, on_gpu=True) if on_gpu else [ProfiledStep(turns[0])]
    usual = traced(partial(watched, "usual", _TRACED, 2), on_gpu=on_gpu)
    return Measurements(devices, seconds, loop_seconds, cores, inspection, turns, alone, usual)


def _finish(devices: Sequence[torch.device]) -> None:
    for device in devices:
        with streams.on_device(device):
            torch.accelerator.synchronize(device)


def _timed(
    step: Callable[[], Any], count: int, warm_up: int, devices: Sequence[torch.device]
) -> tuple[float, float]:
    """Return the seconds of a step, and how many cores it keeps busy.

    Steps follow one another without a wait, as in training. So the host or a device sets the pace.
    """
    for _ in range(warm_up):
        step()
    _finish(devices)
    gpus = [device for device in devices if device.type == "cuda"]
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(count + 1)] for _ in gpus]
    moments, used = [], time.process_time()
    for number in range(count + 1):
        if number:
            step()
        _finish([device for device in devices if device not in gpus])
        for gpu, gpu_events in zip(gpus, events, strict=True):
            gpu_events[number].record(torch.cuda.current_stream(gpu))
        moments.append(stopwatch.now())
    cores = (time.process_time() - used) / max(moments[-1] - moments[0], 1e-9)
    _finish(devices)
    paces = [[a.elapsed_time(b) / 1e3 for a, b in pairwise(gpu_events)] for gpu_events in events]
    return max(map(statistics.median, [*paces, [b - a for a, b in pairwise(moments)]])), cores
