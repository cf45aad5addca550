"""Benchmarks of ParallelTrainer. Run `python -m profiles.models`."""

import sys
from functools import partial
from unittest import mock

import torch
from torch import nn

from branchpar import Each, ParallelTrainer
from branchpar.train.static import policy

from .ensembles import ensemble, graphed, loop, mapped, on_streams, recurrent, with_jax
from .harness import Bar, Contender, begin, measure, print_bars, table

OURS = "static=True"
FUSED_ADAM = partial(torch.optim.Adam, fused=True)


def trainer(work, static=True):
    own = ParallelTrainer(work.models, torch.optim.Adam, nn.MSELoss(), static=static)
    x = Each(work.x) if isinstance(work.x, list) else work.x
    return lambda: own.step(x, Each(work.targets))


def compare(make, ways, device, cold=(), **options):
    contenders = [
        Contender(name, lambda way=way: way(make()), cold=name in cold)
        for name, way in ways.items()
    ]
    options = {"warm_up": 7, "rounds": 11, "round_seconds": 0.03, "start_once": True} | options
    results = measure(contenders, device, **options)
    return results, lambda name, other: results[name].median / results[other].median


def ensemble_on_the_cpu(device, with_peers):
    device = torch.device("cpu")
    ways = {
        "plain loop": loop,
        "ParallelTrainer": partial(trainer, static=False),
        "vmap": mapped,
        OURS: trainer,
    }
    make = partial(ensemble, device, 64, (16, 32, 32, 1), 32)
    results, time = compare(make, ways, device, [OURS], rounds=21, round_seconds=0.15)
    return results, [
        Bar("64 models on the CPU, speed against the loop", time("plain loop", OURS), 15)
    ]


def ensemble_of_64(device, with_peers):
    peers = {
        "vmap, compiled": partial(mapped, adam=FUSED_ADAM, wrap=torch.compile),
        "JAX": with_jax,
    }
    ways = {
        "plain loop": loop,
        "ParallelTrainer": partial(trainer, static=False),
        "vmap": partial(mapped, adam=FUSED_ADAM),
        **(peers if with_peers else {}),
        "graph and streams": partial(graphed, on_streams),
        "by hand": partial(graphed, mapped),
        OURS: trainer,
    }
    return compare(partial(ensemble, device, 64), ways, device, [OURS])[0], []


def ensemble_of_1024(device, with_peers):
    fewer, _ = compare(partial(ensemble, device, 128), {OURS: trainer}, device, rounds=2)
    ways = {
        "graph and streams": partial(graphed, on_streams),
        "by hand": partial(graphed, mapped),
        OURS: trainer,
    }
    results, time = compare(partial(ensemble, device, 1024), ways, device)
    memory = results[OURS].allocated / fewer[OURS].allocated
    return results, [
        Bar(
            "1024 models, time against graph and streams", time(OURS, "graph and streams"), 1, True
        ),
        Bar(
            "1024 models, the first 7 steps (3 are replays)", results[OURS].warm_up, 30, True, " s"
        ),
        Bar("1024 models, peak memory against 128", memory, 8, True),
    ]


def three_cells(width, dtype, device, with_peers):
    ways = {"plain loop": loop, "by hand": partial(graphed, on_streams), OURS: trainer}
    make = partial(recurrent, device, width, dtype)
    results, time = compare(make, ways, device, [OURS] if width < 1000 else [], rounds=7)
    return results, [
        Bar(f"3 GRU cells of {width}, time against by hand", time(OURS, "by hand"), 1.15, True)
    ]


def forced(fuses, work):
    """Take the decision whether to fuse out of the trainer's hands."""
    step = trainer(work)
    reason = None if fuses else "of this benchmark"
    patch = mock.patch.object(policy, "why_not_worth", lambda kind, count: reason)
    calls = iter(range(sys.maxsize))

    def call():
        if next(calls) > 6:  # Only the warm-up decides.
            return step()
        with patch:
            return step()

    return call


def crossover(device):
    """Where fusing stops paying, which is what the trainer's rule rests on."""
    shapes = [(2, 128, 128), (8, 128, 128), (8, 256, 256), (8, 512, 512), (8, 1024, 1024)]
    works = {
        f"{count} MLPs of width {width}, batch {batch}": partial(
            ensemble, device, count, (64, width, width, 1), batch
        )
        for count, width, batch in shapes
    }
    for count in (2, 4, 8):
        works[f"{count} GRU cells of 256"] = partial(recurrent, device, 256, torch.float32, count)
    print("\n## Fused or not\n\n| | fused, ms | not fused, ms |\n| --- | --: | --: |")
    for name, make in works.items():
        ways = {"fused": partial(forced, True), "not fused": partial(forced, False)}
        results, _ = compare(make, ways, device, rounds=5, round_seconds=0.02)
        times = " | ".join(f"{result.median * 1e3:.3f}" for result in results.values())
        print(f"| {name} | {times} |", flush=True)


ON_A_GPU = {
    "ensemble-64": ensemble_of_64,
    "recurrent-256": partial(three_cells, 256, torch.float32),
    "recurrent-1000": partial(three_cells, 1000, torch.float64),
    "recurrent-5000": partial(three_cells, 5000, torch.float64),
    "ensemble-1024": ensemble_of_1024,
}


def main():
    workloads = ON_A_GPU | {"ensemble-cpu": ensemble_on_the_cpu}
    on_gpu, on_cpu = [*ON_A_GPU, "crossover"], ["ensemble-cpu", "crossover"]
    device, chosen, with_peers = begin(
        "models", "Many models", on_gpu, on_cpu, "JAX and torch.compile"
    )
    bars = []
    for name in filter(workloads.__contains__, chosen):
        results, found = workloads[name](device, with_peers)
        bars += found
        print(f"\n## {name}\n\n{table(results)}", flush=True)
    if bars:
        print_bars(bars)
    if "crossover" in chosen:
        crossover(device)


if __name__ == "__main__":
    main()
