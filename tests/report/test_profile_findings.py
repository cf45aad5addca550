"""From a GPU's trace to named kernels, lanes and a verdict, on invented traces and figures."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

from branchpar import ParallelBranches, profile
from branchpar.report import timeline
from branchpar.report.profiling.kernels import TracedKernel, read
from branchpar.report.profiling.lanes import spans_of
from branchpar.report.profiling.launch_queue import longest_delay
from branchpar.report.profiling.matching import name_kernels
from branchpar.report.profiling.stopwatch import Interval, Key, Stopwatch, Thread
from branchpar.report.profiling.verdict import Evidence, judge
from tests.loop import Apply

pytestmark = pytest.mark.real_devices

GPU, A, B = torch.device("cuda:0"), Key(None, "a"), Key(None, "b")
# Two threads, and the profiler's ids for them.
MAIN, WORKER = (Thread(140521082540352, 652), 652), (Thread(140506473248448, 1138), 913127104)


def traced_step():
    watch = Stopwatch("usual")
    watch.start, watch.end = 0.0, 0.006
    watch.intervals = [
        Interval(A, "forward", GPU, MAIN[0], 0.001, 0.003),
        Interval(B, "forward", GPU, WORKER[0], 0.001, 0.002),
        Interval(A, "backward", GPU, MAIN[0], 0.004, 0.005),
    ]
    work = [
        (MAIN[1], 100, "Memcpy HtoD (Pageable -> Device)", 7, 200, 700),
        (MAIN[1], 1500, "gemm", 8, 1600, 3000),
        (WORKER[1], 1500, "gemm", 9, 1600, 1000),
        (MAIN[1], 3500, "cat", 7, 4600, 400),
        (12345, 4500, "gemm", 8, 5000, 5000),  # Autograd's thread.
        (MAIN[1], 7000, "after the step", 7, 10_000, 10),
    ]
    events = [{"name": "cudaStreamSynchronize", "tid": MAIN[1], "ts": 2000, "dur": 900}]
    events[0] |= {"cat": "cuda_runtime", "args": {"correlation": -1}}
    for number, (thread, launched, name, stream, start, length) in enumerate(work):
        details = {"correlation": number, "device": 0, "bytes": 64}
        kind = "gpu_memcpy" if "Memcpy" in name else "kernel"
        events += [
            {
                "cat": "cuda_runtime",
                "name": "launch",
                "tid": thread,
                "ts": launched,
                "args": details,
            },
            {"cat": kind, "name": name, "pid": 0, "tid": stream, "ts": start, "dur": length},
        ]
        events[-1]["args"] = details
    return read(events, 0.0, [watch])[0]


def test_a_kernel_is_of_the_branch_that_its_thread_was_launching():
    assert [(k.key, k.phase, k.copied) for k in traced_step().kernels] == [
        (None, "other", 64),
        (A, "forward", 0),
        (B, "forward", 0),
        (None, "other", 0),
        (A, "backward", 0),
    ]


def test_the_timeline_of_a_gpu():
    spans = spans_of(traced_step(), {A: "a", B: "b"}, MAIN[0])
    text = "\n".join(timeline.as_text(spans, {"a": "A", "b": "B"}, 80)) + "\n"
    assert text == (Path(__file__).parents[1] / "data/timeline-gpu.txt").read_text("utf-8")
    slices = [(e["name"], e["tid"]) for e in timeline.as_trace(spans)["traceEvents"] if "dur" in e]
    assert [name for name, lane in slices if lane == 4] == [
        "a forward",
        "a backward",
        *["gemm"] * 2,
    ]


def test_a_graphs_kernels_are_named_by_their_order():
    def kernels(text, stream=0, key=None, phase="other"):
        return [TracedKernel(c, GPU, stream, 0, 0, c, key=key, phase=phase) for c in text]

    alone = kernels("m") + kernels("mrm", 0, A, "forward") + kernels("mrmrm", 0, B, "forward")
    alone += kernels("cs") + kernels("wrwrw", 0, B, "backward") + kernels("wrw", 0, A, "backward")
    # The longer branch starts first, and has a kernel more in backward.
    lanes = [kernels("m", 1), kernels("mrmrmwrw+rw", 2), kernels("mrmwrw?", 3), kernels("cs", 1)]
    name_kernels([kernel for lane in lanes for kernel in lane], alone, {A, B})
    marks = {(A, "forward"): "A", (A, "backward"): "a", (B, "forward"): "B", (B, "backward"): "b"}
    found = ["".join(marks.get((k.key, k.phase), "#") for k in lane) for lane in lanes]
    assert found == ["#", "BBBBBbbbbbb", "AAAaaa#", "##"]


def test_also_when_data_flow_has_spread_them_over_streams():
    def kernels(text, stream=0, key=None):
        return [TracedKernel(c, GPU, stream, 0, 0, c, None if key else 1, key=key) for c in text]

    alone = kernels("xwbxwb", key=A) + kernels("ywcywc", key=B)
    lanes = [kernels("xxw", 1), kernels("yyww?", 2), kernels("cbwbc", 3)]
    name_kernels([kernel for lane in lanes for kernel in lane], alone, {A, B})
    found = ["".join({A: "A", B: "B"}.get(kernel.key, "#") for kernel in lane) for lane in lanes]
    assert found == ["AAA", "BBBB#", "BAAAB"]


BUSY = Evidence(0.01, 1.0, 2.0, ("branch 'a'", 0.5), idle=0.02, fill=0.2)
WAIT = "Tensor.item() at model.py:41"


@pytest.mark.parametrize(
    ("changes", "kind", "words"),
    [
        ({"idle": 0.8}, "launch-bound", "static=True, or CapturedStep"),
        ({"idle": 0.8, "replay": "branches"}, "launch-bound", "Use CapturedStep"),
        ({"idle": 0.8, "replay": "step"}, "launch-bound", "replayed already"),
        ({"idle": 0.8, "replay": "step", "is_obstructed": True}, "launch-bound", "notes name"),
        ({"idle": None, "is_in_python": True, "noun": "model"}, "launch-bound", "static=True"),
        ({"idle": 0.8, "wait": WAIT}, "host sync", WAIT),
        ({"wait": WAIT}, "host sync", WAIT),
        ({"possible": 1.1, "largest": ("branch 'a'", 0.9)}, "one branch", "'a' is 90%"),
        ({"copy_seconds": 0.006, "copied": 2**26, "wait": WAIT}, "copies", "64.0 MiB"),
        ({"fill": 0.95, "wait": WAIT}, "device full", "cannot help"),
        ({"fill": 0.95, "has_better_placement": True}, "device full", "suggested_devices"),
        ({"overlap": 1.9, "wait": WAIT}, "overlapping", "1.9 times"),
        ({"is_sequential": True}, "in turn", "Leave out"),
        ({"idle": None}, "in turn", "threads"),
    ],
)
def test_verdicts(changes, kind, words):
    verdict = judge(replace(BUSY, **changes))
    assert verdict.kind == kind
    assert words in f"{verdict.finding} {verdict.remedy}"


@pytest.mark.parametrize(
    ("count", "thread", "has_waited", "is_held"),
    [
        (3000, 1, False, True),
        (800, 1, False, False),
        (3000, 2, False, False),
        (3000, 1, True, False),
    ],
)
def test_a_full_launch_queue_is_found(count, thread, has_waited, is_held):
    """Kernels take a second each, and a launch blocks while 1,020 are unfinished."""
    gpus = [torch.device("cuda", index) for index in range(2)]
    launches = [max(n / 1000, n - 1020) for n in range(count + 1)]
    deep = [
        TracedKernel("k", gpus[0], 7, n, n + 1, key=A, launch=(1, launches[n]))
        for n in range(count)
    ]
    start = count if has_waited else launches[-1]
    late = TracedKernel("k", gpus[1], 7, start, start + 1, key=B, launch=(thread, launches[-1]))
    delay = longest_delay([*deep, late])
    assert (delay and (delay.late, round(delay.seconds))) == ((late, 1979) if is_held else None)


@pytest.mark.gpus(1)
@pytest.mark.parametrize("strategy", ["streams", "auto"])
def test_the_verdict_names_the_launch_queue(device, strategy):
    def deep(self, x):
        for _ in range(1000):
            torch.cuda._sleep(200_000)
            x = x * 1
        return x

    streams, x = [torch.Stream(device) for _ in "ab"], torch.ones(2, 4, device=device)
    model = ParallelBranches([Apply(deep), Apply(deep)], streams, strategy=strategy)
    verdict = profile(model, x, backward=False, steps=1).verdict
    assert (verdict.kind == "launch queue") == (strategy == "streams"), verdict
    assert strategy == "auto" or "behind branch '0', and launched branch '1'" in verdict.finding
