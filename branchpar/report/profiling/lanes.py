"""Build a step's timeline, with a row for each host thread and each device stream."""

from collections.abc import Iterable, Iterator, Mapping

from ..timeline import Span
from .kernels import ProfiledStep, TracedKernel
from .stopwatch import Key, Thread

_SHORTEST_BUBBLE = 0.005  # Of a step. A shorter gap is that between any two kernels.


def covered(intervals: Iterable[tuple[float, float]]) -> float:
    """Return the length of the union of some intervals.

    >>> covered([(0, 2), (1, 3), (5, 6)])
    4.0
    """
    total, reach = 0.0, -float("inf")
    for start, end in sorted(intervals):
        total += max(0.0, end - max(start, reach))
        reach = max(reach, end)
    return total


def spans_of(run: ProfiledStep, names: Mapping[Key, str], main_thread: Thread) -> tuple[Span, ...]:
    """Return a step's timeline: the spans of the host's threads, and then the devices'."""
    watch, origin = run.watch, run.watch.start
    intervals = sorted(
        (s for s in watch.intervals if s.key in names), key=lambda interval: interval.start
    )
    threads = dict.fromkeys([main_thread, *(interval.thread for interval in intervals)])
    lanes = {thread: f"host thread {n}" if n else "host" for n, thread in enumerate(threads)}
    rows: list[tuple[str, str | None, str, float, float, str | None]] = []
    rows.append(("host", None, "other", watch.start, watch.end, None))
    for thread, lane in lanes.items():
        on_thread = (interval for interval in intervals if interval.thread == thread)
        rows += [(lane, names[s.key], s.phase, s.start, s.end, None) for s in on_thread]
        waits = (times for number, *times in run.waits if thread.is_traced_as(number))
        rows += [(lane, None, "wait", start, end, None) for start, end in waits]
    for lane, kernels in _streams(run.kernels):
        for kernel in kernels:
            name = names.get(kernel.key) if kernel.key else None
            phase = "copy" if kernel.copied else kernel.phase if name is not None else "other"
            rows.append((lane, name, phase, kernel.start, kernel.end, kernel.name))
    return tuple(Span(*row[:3], row[3] - origin, row[4] - origin, row[5]) for row in rows)


def bubbles_of(run: ProfiledStep) -> Iterator[Span]:
    """Yield the spans in which a device runs nothing, from the step's first kernel to its last."""
    for device in sorted({kernel.device for kernel in run.kernels}, key=lambda d: d.index):
        reach, last = min(k.start for k in run.kernels), max(k.end for k in run.kernels)
        busy = sorted((k.start, k.end) for k in run.kernels if k.device == device)
        shortest, origin = _SHORTEST_BUBBLE * (last - reach), run.watch.start
        for start, end in (*busy, (last, last)):
            if start - reach > shortest:
                yield Span(f"{device} idle", None, "bubble", reach - origin, start - origin)
            reach = max(reach, end)


def _streams(kernels: list[TracedKernel]) -> Iterator[tuple[str, list[TracedKernel]]]:
    """Yield the label and the kernels of each device stream's row in the timeline.

    Each CUDA graph brings new streams, so graph streams that are never busy together share a row.
    """
    for device in sorted({kernel.device for kernel in kernels}, key=lambda device: device.index):
        on_device = [kernel for kernel in kernels if kernel.device == device]
        launched = {kernel.stream for kernel in on_device if kernel.graph is None}
        streams: dict[int, list[TracedKernel]] = {}
        for kernel in on_device:
            streams.setdefault(kernel.stream, []).append(kernel)
        rows: list[list[TracedKernel]] = []
        for stream, on_stream in streams.items():
            shared = (row for row in rows if launched.isdisjoint((stream, row[0].stream)))
            row = next((row for row in shared if row[-1].end <= on_stream[0].start), None)
            if row is None:
                rows.append(on_stream)
            else:
                row += on_stream
        yield from ((f"{device} stream {number}", row) for number, row in enumerate(rows))
