"""Long runs with changing batches, modes and errors. Run `python -m profiles.soak`."""

import gc
import multiprocessing
import random
import resource
import threading
import warnings
from contextlib import suppress
from functools import partial
from itertools import count

import torch
from torch import nn

from branchpar import CapturedStep, FallbackWarning, ParallelBranches, ParallelTrainer

from .harness import Bar, begin, markdown, print_bars
from .networks import mlp

STEPS, SAMPLES = 20_000, 10
KINDS = ["static", "threads", "CapturedStep", "trainer"]


class Injected(Exception):
    pass


def fail(*_):
    raise Injected


def build(kind, device):
    """Return some modules, and a function that trains or evaluates on a batch."""
    towers = [nn.Sequential(mlp(64, 64), nn.BatchNorm1d(64), nn.Dropout(0.1)) for _ in range(2)]
    if kind == "trainer":
        towers = [mlp(64, 64, 64) for _ in range(4)]
        obj = ParallelTrainer(towers, torch.optim.Adam, nn.MSELoss(), devices=device, static=True)
        return towers, lambda x, trains: (obj.step if trains else obj.evaluate)(x, x)
    options = {"static": {"static": True}, "threads": {"strategy": "threads"}}.get(kind, {})
    model = ParallelBranches(towers, device, merge="sum", **options)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9)

    def work(x):
        loss = nn.functional.mse_loss(model(x), x)
        if model.training:
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return loss.detach()

    captured = CapturedStep(work, optimizer) if kind == "CapturedStep" else work

    def step(x, trains):
        if model.training != trains:
            model.train(trains)
        with torch.set_grad_enabled(trains):
            return captured(x)

    return towers, step


def run(kind, device, steps, sample):
    """One step in 20 has an odd batch size, and one in 100 raises. Return the samples."""
    generator, samples, errors = random.Random(0), [], 0
    modules, step = build(kind, device)
    for number in range(1, steps + 1):
        size = generator.randint(2, 256) if number % 20 == 0 else generator.choice([64, 128, 256])
        x, trains = torch.randn(size, 64, device=device), number // 50 % 4 != 3
        if number % 100 != 99:
            loss = step(x, trains)
        else:  # A hook that raises, or a batch of the wrong width.
            hooks = [modules[1].register_forward_hook(fail)] if number % 200 == 99 else []
            with suppress(Injected, RuntimeError):
                errors += 1
                step(x if hooks else x[:, :7], trains)
                errors -= 1
            for hook in hooks:
                hook.remove()
        if number % (steps // SAMPLES) == 0:
            samples.append(sample())
    assert errors == (steps + 1) // 100 and loss.isfinite().all()
    return samples


def usage(device):
    """Return MiB allocated and reserved on the GPU, the host's peak, and the count of threads."""
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
    sizes = torch.cuda.memory_allocated(device), torch.cuda.memory_reserved(device)
    return *(size / 2**20 for size in sizes), host, threading.active_count()


def soak(device, kind):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", FallbackWarning)  # The failing calls may cause some.
    launches, replay = count(), torch.cuda.CUDAGraph.replay
    torch.cuda.CUDAGraph.replay = lambda graph: (next(launches), replay(graph))[1]
    samples = run(kind, device, STEPS, partial(usage, device))
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()  # They are torch's, one for each stream.
    torch.cuda.empty_cache()
    return samples, next(launches) / STEPS, usage(device)


def main():
    device, kinds, _ = begin("soak", "Long runs", KINDS, [], "nothing")
    with multiprocessing.get_context("spawn").Pool(len(kinds), maxtasksperchild=1) as pool:
        found = pool.map(partial(soak, device), kinds, 1)
    rows, growth = [], []
    for kind, (samples, replays, after) in zip(kinds, found, strict=True):
        # The first part fills the caches.
        early, late = (list(map(max, zip(*own, strict=True))) for own in (samples[:3], samples[3:]))
        growth.append([b / a for a, b in zip(early, late, strict=True)])
        pairs = [f"{a:.0f}, {b:.0f}" for a, b in zip(early, late, strict=True)]
        rows.append([kind, f"{replays:.2f}", *pairs, f"{after[0]:.2f}, {after[1]:.0f}"])
    print(f"\nThe most in the first 30% of {STEPS:,} steps, and in the rest:\n")
    titles = "MiB allocated", "MiB reserved", "host's MiB", "threads"
    print(
        markdown(["", "replays a step", *titles, "MiB allocated and reserved once dropped"], rows)
    )
    most = map(max, zip(*growth, strict=True))
    bars = [
        Bar(f"Growth: {title}", own, 1.1, True) for title, own in zip(titles, most, strict=True)
    ]
    left = max(after[0] for *_, after in found)
    bars.append(Bar("Allocated once dropped", left, 0.1, True, " MiB"))
    print_bars(bars)


if __name__ == "__main__":
    main()
