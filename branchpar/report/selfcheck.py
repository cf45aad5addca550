"""Train a branched network on every device, and compare results and speed with the plain loop."""

import copy
import platform
import statistics
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise, permutations
from typing import Any

import torch
from rich.console import Console
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .. import CapturedStep, ParallelBranches, PlacementReport, __version__, describe, profile
from ..core.placement import CPU, visible_accelerators
from ..core.runtime.streams import can_capture

_STEPS = 12
_TOLERANCE = 1e-4  # Relative. Gradients may be summed in another order.
_OVERLAPPING = 0.75  # The share of the possible gain that counts as overlap.
_GAIN = 1.1  # Less is within the noise of so short a timing.
_DEEP = 1500  # Layers, which are more launches than a stream can queue.

Findings = dict[str, str]  # For the block at the end.


class _PlainLoop(nn.ModuleList):
    """Runs branches one after another, as the code that ``ParallelBranches`` replaces."""

    def forward(self, x: Tensor) -> Tensor:
        outputs = [branch(x.to(next(branch.parameters()).device)).to(x.device) for branch in self]
        return torch.cat(outputs, 1)


def run() -> bool:
    """Run the self-check, print its findings, and return whether all results were right."""
    console = Console(highlight=False, markup=False, emoji=False)
    accelerators = visible_accelerators()
    console.print(f"branchpar {__version__}, torch {torch.__version__}\n")
    console.print("Devices", style="bold")
    console.print(f"  cpu: {torch.get_num_threads()} threads")
    for device in accelerators:
        console.print(f"  {device}: {_name_of(device)}")

    torch.manual_seed(0)
    findings: Findings = {}
    right = _check_copies(console, findings, [CPU, *accelerators])
    trains_right, example = _check_training(console, findings, accelerators or [CPU])
    right &= trains_right
    if len(accelerators) > 1:
        right &= _check_overlap(console, findings, accelerators)
    right &= _check_depth(console, findings, ([*accelerators, *accelerators] or [CPU, CPU])[:2])
    right &= _check_checkpoint(console, findings, accelerators or [CPU])
    verdict = "All results match the plain loop." if right else "MISMATCH: see above."
    console.print(f"\n{verdict}\n", style="bold")
    console.print(example())
    console.print("\nTo paste into a report", style="bold")
    for line in ("```", *_machine(accelerators), *map(": ".join, findings.items()), verdict, "```"):
        console.print(line, soft_wrap=True)
    return right


def _name_of(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "accelerator"


def _machine(accelerators: Sequence[torch.device]) -> Iterator[str]:
    system = f"Python {platform.python_version()}, {platform.system()}"
    yield f"branchpar {__version__}, torch {torch.__version__}, {system}"
    names = Counter(map(_name_of, accelerators))
    yield f"devices: {', '.join(f'{count} x {name}' for name, count in names.items()) or 'cpu'}"
    if pairs := list(permutations([device for device in accelerators if device.type == "cuda"], 2)):
        direct = sum(torch.cuda.can_device_access_peer(*pair) for pair in pairs)
        yield f"peer access: {direct} of {len(pairs)} pairs"


def _check_copies(console: Console, findings: Findings, devices: Sequence[torch.device]) -> bool:
    """Check and time a copy between each pair of devices.

    Faulty peer-to-peer links can deliver zeros or noise, without any error.
    """
    right, speeds = True, []
    if len(devices) > 1:
        console.print("\nCopies", style="bold")
    for source, target in permutations(devices, 2):
        values = torch.randn(1 << 20)
        sent = values.to(source)
        arrived = torch.equal(sent.to(target).cpu(), values)
        speed = values.nbytes / _seconds([partial(sent.to, target)])[0] / 1e9
        console.print(f"  {source} to {target}: {'ok' if arrived else 'WRONG'}, {speed:.1f} GB/s")
        right &= arrived
        speeds.append(speed)
        spread = f"{min(speeds):.1f} to {max(speeds):.1f} GB/s"
        findings["copies"] = f"{'ok' if right else 'WRONG'}, {spread}"
    return right


def _tower(widths: Sequence[int]) -> nn.Sequential:
    pairs = pairwise(widths)
    return nn.Sequential(*(layer for pair in pairs for layer in (nn.Linear(*pair), nn.Tanh())))


def _train(model: nn.Module, optimizer: torch.optim.Optimizer, x: Tensor) -> Tensor:
    optimizer.zero_grad()
    output = model(x)
    (output - x[:, :1].sin()).pow(2).mean().backward()
    optimizer.step()
    return output


def _check_training(
    console: Console, findings: Findings, devices: Sequence[torch.device]
) -> tuple[bool, Callable[[], Any]]:
    """Train with each available mode of branchpar, and compare with the plain loop.

    Return whether all results were right, and a function that profiles the quickest mode.
    """
    home, count = devices[0], max(8, len(devices))
    trunk, head = nn.Linear(128, 128).to(home), nn.Linear(32 * count, 1).to(home)
    towers = [_tower([128, *[64 + 16 * (i % 8)] * (2 + i % 3), 32]) for i in range(count)]
    placed = ParallelBranches(towers, "auto", merge="cat")
    plain = "plain loop" if len(devices) == 1 else "plain .to()"
    middles: dict[str, nn.Module] = {plain: _PlainLoop(towers), "ParallelBranches": placed}
    if can_capture(home):
        middles["static=True"] = ParallelBranches(towers, placed.devices, merge="cat", static=True)
        middles["CapturedStep"] = placed

    batches = torch.randn(_STEPS, 128, 128).to(home)
    models, steps, results = {}, {}, {}
    for name, middle in middles.items():
        model = nn.Sequential(OrderedDict(trunk=trunk, towers=middle, head=head))
        model = models[name] = copy.deepcopy(model)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        step: Callable[[Tensor], Tensor] = partial(_train, model, optimizer)
        steps[name] = CapturedStep(step, optimizer) if name == "CapturedStep" else step
        results[name] = [[steps[name](x).detach(), *_gradients(model)] for x in batches]
    times = _seconds([partial(step, batches[0]) for step in steps.values()], repeats=5)
    errors = [max(map(_largest_error, result, results[plain])) for result in results.values()]

    quickest = min(list(steps)[1:], key=dict(zip(steps, times, strict=True)).__getitem__)
    subject = steps[quickest] if quickest == "CapturedStep" else models[quickest]
    console.print()
    console.print(_without_advice(describe(subject)))
    console.print(f"\nTraining: outputs and gradients of {_STEPS} steps", style="bold")
    for name, seconds, error in zip(middles, times, errors, strict=True):
        console.print(f"{_timing(name, seconds, times[0])}   {_judged(error)}")
    gain = times[0] / min(times[1:])
    advice = f"{quickest}, at {gain:.2f}x" if gain > _GAIN else f"none is faster than the {plain}"
    console.print(f"  Fastest here: {advice}")
    findings["training"] = f"{advice}, {_judged(max(errors))}"
    return max(errors) <= _TOLERANCE, partial(profile, subject, batches[0])


def _without_advice(report: PlacementReport) -> PlacementReport:
    """Remove a report's hints on what would be faster, since the self-check measures that."""
    return PlacementReport(
        tuple(
            replace(section, notes=tuple(n for n in section.notes if not n.startswith("Faster")))
            for section in report.sections
        )
    )


def _timing(name: str, seconds: float, baseline: float) -> str:
    return f"  {name:<17}{seconds * 1e3:8.2f} ms {baseline / seconds:6.2f}x"


def _judged(error: float) -> str:
    return f"largest error {error:.0e}, {'ok' if error <= _TOLERANCE else 'WRONG'}"


def _check_overlap(console: Console, findings: Findings, devices: Sequence[torch.device]) -> bool:
    """Check that devices overlap, with a branch on each that is too heavy to be launch-bound."""
    width = 4096 if devices[0].type == "cuda" else 16
    branches = [_tower([256, *[width] * 5, 16]).to(device) for device in devices]
    x = torch.randn(width, 256, device=devices[0], requires_grad=True)

    def step(model: nn.Module) -> list[Tensor]:
        model.zero_grad()
        output = model(x * 1)  # As from a trunk. Torch 2.11 warns if a leaf changes device.
        output.pow(2).mean().backward()
        return [output.detach()]

    loop, parallel = _PlainLoop(branches), ParallelBranches(branches, merge="cat")
    error = _largest_error(step(parallel) + _gradients(parallel), step(loop) + _gradients(loop))
    models = [loop, parallel, *(_PlainLoop([branch]) for branch in branches)]
    in_loop, together, *alone = _seconds(partial(step, model) for model in models)
    reached = (sum(alone) - together) / (sum(alone) - max(alone))

    console.print("\nOverlap: a heavy branch on each device, forward and backward", style="bold")
    times = {"one by one": sum(alone), "plain loop": in_loop, "ParallelBranches": together}
    for name, seconds in (times | {"the slowest alone": max(alone)}).items():
        console.print(_timing(name, seconds, sum(alone)))
    verdict = "overlap" if reached >= _OVERLAPPING else "do NOT overlap fully"
    console.print(f"  The devices {verdict}: {max(reached, 0):.0%} of the possible gain")
    console.print(f"  {_judged(error)}")
    findings["heavy branches"] = f"{max(reached, 0):.0%} of the possible gain, {_judged(error)}"
    return error <= _TOLERANCE


class _Deep(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(width, width) * 1.1 / width**0.5)

    def forward(self, x: Tensor) -> Tensor:
        for _ in range(_DEEP):
            x = torch.tanh(x @ self.weight)
        return x


@torch.no_grad()
def _check_depth(console: Console, findings: Findings, devices: Sequence[torch.device]) -> bool:
    """Check and time two branches with more kernels than a launch queue holds.

    Issued from one thread, the second branch would start when the first has nearly ended.
    """
    width = 1024 if devices[0].type == "cuda" else 2
    branches = [_Deep(width).to(device) for device in devices]
    x = torch.randn(width, width, device=devices[0])
    loop, parallel = _PlainLoop(branches), ParallelBranches(branches, merge="cat")
    outputs = [parallel(x) for _ in range(5)]  # By the fifth, they have their threads.
    error = _largest_error(outputs, [loop(x)] * 5)
    console.print(f"\nDepth: two branches of {2 * _DEEP:,} kernels, forward", style="bold")
    words = "one device, so nothing to overlap"
    if devices[0] != devices[1]:
        works = [partial(loop, x), partial(parallel, x)]
        in_loop, together = _seconds(works, repeats=1, rounds=5 if x.is_cuda else 2)
        console.print(_timing("plain loop", in_loop, in_loop))
        console.print(_timing("ParallelBranches", together, in_loop))
        words = f"{in_loop / together:.2f}x of a possible 2x"
    findings["deep branches"] = f"{words}, {_judged(error)}"
    console.print(f"  {findings['deep branches']}")
    return error <= _TOLERANCE


def _check_checkpoint(
    console: Console, findings: Findings, devices: Sequence[torch.device]
) -> bool:
    """Check that dropout under a checkpoint gives the gradients that it does without one.

    The input is on the CPU, so torch's checkpoint rewinds none of the devices' generators.
    """
    towers = [nn.Sequential(_tower([16, 16]), nn.Dropout(), _tower([16, 4])) for _ in "ab"]
    model = ParallelBranches(towers, [devices[0], devices[-1]], merge="cat")
    x, results = torch.randn(32, 16, requires_grad=True), []
    calls: list[Any] = [
        partial(checkpoint, model, use_reentrant=reentrant) for reentrant in (False, True)
    ]
    for call in (model, *calls):
        torch.manual_seed(0)
        model.zero_grad()
        call(x * 1).pow(2).mean().backward()
        results.append(_gradients(model))
    error = max(_largest_error(gradients, results[0]) for gradients in results[1:])
    console.print("\nDropout under checkpoint: gradients against those without", style="bold")
    findings["dropout under checkpoint"] = _judged(error)
    console.print(f"  {_judged(error)}")
    return error <= _TOLERANCE


def _gradients(model: nn.Module) -> list[Tensor]:
    return [
        torch.full_like(p, torch.nan) if p.grad is None else p.grad.clone()
        for p in model.parameters()
    ]


def _largest_error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    errors = [((a - e).norm() / e.norm()).cpu() for a, e in zip(actual, expected, strict=True)]
    return float(torch.stack(errors).nan_to_num(torch.inf).max())


def _seconds(works: Iterable[Callable[[], Any]], repeats: int = 2, rounds: int = 10) -> list[float]:
    """Time each function in interleaved rounds, and return its median seconds per synced call."""
    times: dict[Callable[[], Any], list[float]] = {work: [] for work in works}
    for _ in range(rounds):
        for work, taken in times.items():
            start = time.perf_counter()
            for _ in range(repeats):
                work()
            for device in visible_accelerators():
                torch.accelerator.synchronize(device)
            taken.append((time.perf_counter() - start) / repeats)
    return [statistics.median(taken[1:]) for taken in times.values()]
