"""Find where a full launch queue blocked the host, and so kept another branch from starting."""

from bisect import bisect_right
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from .kernels import TracedKernel

_FULL = 900  # CUDA blocks at about 1,020 unfinished launches on one stream.


class Delay(NamedTuple):
    """A kernel that met a full launch queue, the other branch's kernel it delayed, and how long."""

    blocked: TracedKernel
    late: TracedKernel
    seconds: float


def longest_delay(kernels: Sequence[TracedKernel]) -> Delay | None:
    """Return the longest time by which a full queue kept another branch from starting."""
    streams: dict[Hashable, list[TracedKernel]] = {}
    for kernel in kernels:
        if kernel.graph is None and kernel.key is not None:
            streams.setdefault((kernel.device, kernel.stream), []).append(kernel)
    delays = []
    for queued in streams.values():
        ends = [kernel.end for kernel in queued]
        full = (k for n, k in enumerate(queued) if n - bisect_right(ends, k.launch[1]) >= _FULL)
        if (blocked := next(full, None)) is None:
            continue
        for first, *_ in streams.values():
            # A kernel that started before the full queue had drained did not need its results.
            is_free = first.launch[0] == blocked.launch[0] and first.start < ends[-1]
            if is_free and (seconds := first.launch[1] - blocked.launch[1]) > 0:
                delays.append(Delay(blocked, first, seconds))
    return max(delays, key=lambda delay: delay.seconds, default=None)
