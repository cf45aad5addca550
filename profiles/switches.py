"""What each optimisation gains, by turning it off. Run `python -m profiles.switches`."""

import os
import statistics
from unittest import mock

from branchpar.core.switches import VARIABLE

from .guards import WARM_UP, WORKLOADS
from .harness import begin, markdown, timed

# The workloads on which each should gain most. Other benchmarks have contenders for the rest:
# threads in several_gpus, feed in sweeps, and kernels in inversions.
SUITED = {
    "replay": ["towers"],
    "dataflow": ["towers", "bert"],
    "fusion": ["experts", "lenets"],
    "update": ["towers", "experts"],
    "shortcuts": ["static-towers"],
}


def milliseconds(device, workload, name):
    """Return a step's median time with everything on, and with one optimisation off."""
    steps, times = {}, {"": [], name: []}
    for turn in range(12):
        for off in times:
            with mock.patch.dict(os.environ, {VARIABLE: off}):
                if not turn:
                    steps[off] = WORKLOADS[workload](device)
                    timed(steps[off], device, WARM_UP)
                times[off].append(timed(steps[off], device, 5) / 5)
    return [1e3 * statistics.median(seconds) for seconds in times.values()]


def main():
    device, chosen, _ = begin("switches", "What each optimisation gains", [*SUITED], [], "nothing")
    rows = []
    for name in chosen:
        for workload in SUITED[name]:
            on, off = milliseconds(device, workload, name)
            rows.append([name, workload, f"{on:.3f}", f"{off:.3f}", f"{off / on:.2f}x"])
    print(f"\n{markdown(['', 'workload', 'on, ms', 'off, ms', 'gain'], rows)}")


if __name__ == "__main__":
    main()
