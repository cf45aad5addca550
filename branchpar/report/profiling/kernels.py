"""Trace the GPU kernels of some steps with ``torch.profiler``, and attribute each to a branch."""

import json
import os
import tempfile
import time
from bisect import bisect_right
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from . import stopwatch
from .stopwatch import Interval, Key, Stopwatch, Thread

_ON_DEVICE = ("kernel", "gpu_memcpy", "gpu_memset")
_CROSSINGS = ("HtoD", "DtoH", "PtoP")


@dataclass
class TracedKernel:
    """Describes a kernel, a fill or a copy that a GPU ran. Times are those of the stopwatch.

    Attributes:
        signature: The kernel's name and grid. None for fills and copies, which a graph renames.
        graph: The id of the CUDA graph launch that ran it, if any.
        fill: The share of the multiprocessors that it has work for.
        copied: Its bytes, if it is a copy to or from another device.
        launch: The thread that launched it, and when.
    """

    name: str
    device: torch.device
    stream: int
    start: float
    end: float
    signature: Hashable = None
    graph: int | None = None
    fill: float = 1.0
    copied: int = 0
    key: Key | None = None
    phase: str = "other"
    launch: tuple[int, float] = 0, 0.0


@dataclass
class ProfiledStep:
    """One profiled step: when the host worked on each branch, and the kernels that the GPUs ran.

    ``waits`` has the thread, start and end of each wait for a device.
    """

    watch: Stopwatch
    kernels: list[TracedKernel] = field(default_factory=list)
    waits: list[tuple[int, float, float]] = field(default_factory=list)


def traced(work: Callable[[], list[Stopwatch]], *, on_gpu: bool) -> list[ProfiledStep]:
    """Run the steps in ``work``, and return each with its kernels, traced only if ``on_gpu``."""
    if not on_gpu:
        return list(map(ProfiledStep, work()))
    # Only the devices are traced. Tracing torch's operators too would slow the host by half.
    with tempfile.TemporaryDirectory() as folder:
        activities = [torch.profiler.ProfilerActivity.CUDA]
        with torch.profiler.profile(activities=activities, acc_events=True) as profiler:
            epoch = time.time_ns() - round(stopwatch.now() * 1e9)
            watches = work()
        profiler.export_chrome_trace(path := os.path.join(folder, "trace.json"))
        with open(path, encoding="utf-8", errors="replace") as file:
            trace = json.load(file, strict=False)
    return read(trace["traceEvents"], (trace["baseTimeNanoseconds"] - epoch) / 1e9, watches)


def read(
    events: Sequence[dict[str, Any]], origin: float, watches: list[Stopwatch]
) -> list[ProfiledStep]:
    """Split a profiler trace into steps, and label each kernel with the branch that launched it."""
    runs, starts = list(map(ProfiledStep, watches)), [watch.start for watch in watches]
    finders = [_Finder(watch.intervals) for watch in watches]
    launches = {}
    for event in events:
        if event.get("cat") in ("cuda_runtime", "cuda_driver"):
            start = origin + event["ts"] / 1e6
            number = bisect_right(starts, start) - 1
            if number >= 0 and start <= watches[number].end:
                launches[event["args"]["correlation"]] = number, start, event
                if event["name"].endswith("Synchronize"):
                    runs[number].waits.append((event["tid"], start, start + event["dur"] / 1e6))
    for event in sorted((e for e in events if e.get("cat") in _ON_DEVICE), key=lambda e: e["ts"]):
        if (launched := launches.get(event["args"].get("correlation"))) is not None:
            number, start, launch = launched
            kernel = _kernel(event, origin, launch)
            kernel.launch = launch["tid"], start
            if interval := finders[number](start, launch["tid"], kernel.device):
                kernel.key, kernel.phase = interval.key, interval.phase
            runs[number].kernels.append(kernel)
    return runs


def _kernel(event: dict[str, Any], origin: float, launch: dict[str, Any]) -> TracedKernel:
    name, details, start = event["name"], event["args"], origin + event["ts"] / 1e6
    device = torch.device("cuda", details.get("device", details.get("inDevice", event["pid"])))
    kernel = TracedKernel(name, device, event["tid"], start, start + event["dur"] / 1e6)
    if "GraphLaunch" in launch["name"]:
        kernel.graph = details["correlation"]
    if event["cat"] == "kernel" and not name.startswith(("memcpy", "memset")):
        kernel.signature = name, *details.get("grid", ())
        kernel.fill = min(1.0, details.get("blocks per SM", 1.0))
    elif any(kind in name for kind in _CROSSINGS):
        kernel.copied = details.get("bytes", 0)
    return kernel


class _Finder:
    def __init__(self, intervals: Sequence[Interval]) -> None:
        self._by_thread: dict[Thread, list[Interval]] = {}
        for interval in sorted(intervals, key=lambda interval: interval.start):
            self._by_thread.setdefault(interval.thread, []).append(interval)

    def __call__(self, moment: float, traced_id: int, device: torch.device) -> Interval | None:
        """Return the interval in which a thread launched a kernel at this moment.

        A model's backward is timed on the thread that waits, and launched by another.
        """
        is_known = any(thread.is_traced_as(traced_id) for thread in self._by_thread)
        for thread, intervals in self._by_thread.items():
            position = bisect_right(intervals, moment, key=lambda interval: interval.start) - 1
            interval = intervals[position]
            fits = thread.is_traced_as(traced_id) if is_known else interval.device in (device, None)
            if position >= 0 and moment <= interval.end and fits:
                return interval
        return None
