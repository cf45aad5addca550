"""Run contenders on the same work in one process: check that they agree, then time them."""

import argparse
import gc
import os
import platform
import random
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from branchpar import FallbackWarning

Step = Callable[[], torch.Tensor]

COLD_STEPS = 1000


@dataclass
class Contender:
    """One way to do the work.

    Attributes:
        build: Returns a step, starting from the same state as the other contenders'.
        checked: Whether its results must be those of the first contender.
        cold: Whether to time 1,000 steps from the start, with any recording.
    """

    name: str
    build: Callable[[], Step]
    checked: bool = True
    cold: bool = False


@dataclass
class Result:
    """Seconds and bytes. ``times`` has the time of a step in each round."""

    first_call: float
    warm_up: float
    cold: float | None
    allocated: int | None
    reserved: int | None
    times: list[float] = field(default_factory=list)

    @property
    def median(self) -> float:
        return statistics.median(self.times)


@dataclass
class Bar:
    what: str
    ratio: float
    limit: float
    at_most: bool = False
    unit: str = "x"

    @property
    def met(self) -> bool:
        return self.ratio <= self.limit if self.at_most else self.ratio >= self.limit


def measure(
    contenders: Sequence[Contender],
    device: torch.device,
    *,
    warm_up: int = 20,
    rounds: int = 21,
    round_seconds: float = 0.1,
    rtol: float = 1e-3,
    start_once: bool = False,
) -> dict[str, Result]:
    """Start each contender alone, for its results and memory. Then time them in turns.

    For the timing they are built anew, unless ``start_once`` says that this takes too long.
    """
    results, steps, expected = {}, {}, None
    for contender in contenders:
        if not steps:
            _clean(device)
        elif device.type == "cuda":
            torch.cuda.empty_cache()  # Or it would get, uncounted, what the others have cached.
        step, outputs, results[contender.name] = _start(contender, device, warm_up)
        if start_once:
            steps[contender.name] = step
        del step
        if contender.checked:
            expected = outputs if expected is None else expected
            torch.testing.assert_close(
                outputs,
                expected,
                rtol=rtol,
                atol=0,
                msg=lambda text, c=contender: f"{c.name}: {text}",
            )
    if not start_once:
        _clean(device)
        for contender in contenders:
            steps[contender.name] = contender.build()
            timed(steps[contender.name], device, warm_up)
    for step in steps.values() if start_once else ():
        timed(step, device, 8)  # A later one's compiler may have set off a new warm-up.
    _time_in_turns(steps, results, device, rounds, round_seconds)
    return results


def _start(contender: Contender, device: torch.device, warm_up: int):
    on_gpu = device.type == "cuda"
    if on_gpu:
        _on_all_gpus(torch.cuda.reset_peak_memory_stats)
        before = _on_all_gpus(torch.cuda.memory_allocated, torch.cuda.memory_reserved)
    step, outputs = contender.build(), []

    def keeping() -> None:
        result = step()
        is_torchs = isinstance(result, torch.Tensor)
        outputs.append(result.detach().clone() if is_torchs else torch.tensor(result.tolist()))

    first_call = timed(keeping, device, 1)
    total = first_call + timed(keeping, device, warm_up - 1)
    cold = total + timed(step, device, COLD_STEPS - warm_up) if contender.cold else None
    memory = None, None
    if on_gpu:
        peaks = _on_all_gpus(torch.cuda.max_memory_allocated, torch.cuda.max_memory_reserved)
        memory = [peak - base for peak, base in zip(peaks, before, strict=True)]
    return step, torch.stack(outputs).cpu(), Result(first_call, total, cold, *memory)


def _time_in_turns(steps, results, device, rounds: int, round_seconds: float) -> None:
    """Taking turns spreads the machine's slow moments over all contenders."""
    counts = {
        name: max(1, round(round_seconds / (timed(step, device, 2) / 2)))
        for name, step in steps.items()
    }
    generator = random.Random(0)
    for _ in range(rounds):
        for name in generator.sample(list(steps), len(steps)):
            results[name].times.append(timed(steps[name], device, counts[name]) / counts[name])


def timed(step: Callable[[], object], device: torch.device, count: int) -> float:
    _wait(device)
    start = time.perf_counter()
    for _ in range(count):
        result = step()
    if hasattr(result, "block_until_ready"):  # One of JAX's arrays.
        result.block_until_ready()
    _wait(device)
    return time.perf_counter() - start


def _on_all_gpus(*functions: Callable[[int], int | None]) -> list[int]:
    """Return each function's sum over the GPUs that are in use."""
    used = list(filter(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count())))
    return [sum(function(index) or 0 for index in used) for function in functions]


def synchronize() -> None:
    _on_all_gpus(torch.cuda.synchronize)


def _wait(device: torch.device) -> None:
    if device.type == "cuda":
        synchronize()


def _clean(device: torch.device) -> None:
    torch.compiler.reset()
    gc.collect()
    if device.type == "cuda":
        synchronize()
        # Each stream keeps a workspace, which must count for the contender that needs it.
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()


def graphed(step):
    """The first two calls are eager, and the others replay one graph, with no checks or copies."""
    stream, graph, kept = torch.cuda.Stream(), torch.cuda.CUDAGraph(), []

    def call():
        with torch.autograd.set_multithreading_enabled(False):
            if len(kept) < 2:
                torch.cuda.synchronize()
                with torch.cuda.stream(stream):
                    kept.append(step())
                torch.cuda.synchronize()
                return kept[-1]
            if len(kept) == 2:
                with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                    kept.append(step())
        graph.replay()
        return kept[2]

    return call


def begin(
    module: str, title: str, on_gpu: Sequence[str], on_cpu: Sequence[str], peers: str, gpus: int = 1
) -> tuple[torch.device, Sequence[str], bool]:
    """Read the command line and print the heading. Return device, workloads and use of peers."""
    parser = argparse.ArgumentParser(description=f"Benchmarks: {title.lower()}.")
    names = ", ".join(dict.fromkeys([*on_gpu, *on_cpu]))
    parser.add_argument("workloads", nargs="*", help=f"any of {names}")
    parser.add_argument("--cpu", action="store_true", help="use the CPU even if there is a GPU")
    parser.add_argument("--no-peers", action="store_true", help=f"leave out {peers}")
    options = parser.parse_args()
    device = torch.device("cuda:0" if torch.cuda.is_available() and not options.cpu else "cpu")
    known = on_gpu if device.type == "cuda" else on_cpu
    if unknown := set(options.workloads) - set(known):
        parser.error(f"cannot run {sorted(unknown)} on {device}; choose from {known}")
    if gpus > max(1, torch.cuda.device_count()):
        parser.error(f"it needs {gpus} GPUs; on one, put tests/virtual_gpus/run {gpus} before it")
    warnings.simplefilter("error", FallbackWarning)

    print_heading(module, title, device, gpus)
    return device, options.workloads or known, not options.no_peers


def print_heading(module: str, title: str, device: torch.device, gpus: int = 1) -> None:
    virtual = os.environ.get("VIRTUAL_GPUS")
    kind = "virtual GPU" if virtual else "GPU"
    place = f"{gpus} {kind}s" if gpus > 1 else f"one {kind}"
    prefix = [f"tests/virtual_gpus/run {virtual}"] if virtual else []
    command = " ".join([*prefix, f"python -m profiles.{module}", *sys.argv[1:]])
    print(f"# {title} on {'the CPU' if device.type == 'cpu' else place}\n")
    print(f"`{command}` on {machine(device)}.")


def machine(device: torch.device) -> str:
    gpu = ""
    if device.type == "cuda":
        gpus, name = torch.cuda.device_count(), torch.cuda.get_device_name()
        gpu = f"one {name}, " if gpus == 1 else f"{gpus} x {name}, "
        if "VIRTUAL_GPUS" in os.environ:
            size = torch.cuda.get_device_properties(0).multi_processor_count
            gpu = f"one {name} shown as {gpus} virtual GPUs of {size} multiprocessors, "
    count = torch.get_num_threads()
    threads = f"{count} thread{'s' * (count > 1)} on {os.cpu_count()} {platform.machine()} cores"
    return f"{gpu}{threads}, torch {torch.__version__}, Python {platform.python_version()}"


def table(results: dict[str, Result], unit: str = "step") -> str:
    """Return Markdown, with speeds relative to the first contender."""
    header = ["", f"ms a {unit}", "quartiles", "speed", "first call, ms", "1,000 steps, s"]
    rows, baseline = [], next(iter(results.values())).median
    for name, result in results.items():
        low, _, high = statistics.quantiles(result.times, n=4)
        memory = [result.allocated, result.reserved]
        rows.append(
            [
                name,
                f"{result.median * 1e3:.3f}",
                f"{low * 1e3:.3f} to {high * 1e3:.3f}",
                f"{baseline / result.median:.2f}x",
                f"{result.first_call * 1e3:.0f}",
                "" if result.cold is None else f"{result.cold:.2f}",
                *("" if size is None else f"{size / 2**20:.0f}" for size in memory),
            ]
        )
    return markdown([*header, "peak MiB", "reserved MiB"], rows)


def print_sections(names: Sequence[str], run: Callable[[str], tuple[str, list[Bar]]]) -> None:
    """Run each workload and print its text under its name, and then all their bars."""
    bars = []
    for name in names:
        text, new_bars = run(name)
        bars += new_bars
        print(f"\n## {name}\n\n{text}", flush=True)
    print_bars(bars)


def print_bars(bars: Sequence[Bar]) -> None:
    """Print the figures with the results. How they compare with their bars goes to stderr."""
    rows = [
        [bar.what, f"{bar.ratio:.{0 if isinstance(bar.ratio, int) else 2}f}{bar.unit}"]
        for bar in bars
    ]
    print(f"\n## Summary\n\n{markdown(['', 'measured'], rows)}", flush=True)
    for bar, (what, figure) in zip(bars, rows, strict=True):
        limit = f"at {'most' if bar.at_most else 'least'} {bar.limit}{bar.unit}"
        print(f"{'met' if bar.met else 'MISSED':6} {what}: {figure}, for {limit}", file=sys.stderr)


def markdown(header: list[str], rows: list[list[str]]) -> str:
    used = [index for index in range(len(header)) if any(row[index] for row in rows)]
    rule = ["---", *["--:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(row[i] for i in used)} |" for row in (header, rule, *rows))
