"""How shard= scales on single-threaded ranks of one machine. Run `python -m profiles.ranks`.

With `towers`, it times a CapturedStep on one GPU under DistributedDataParallel instead.
"""

import argparse
import os
import subprocess
import sys
import time
import warnings
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from branchpar import (
    CapturedStep,
    Each,
    FallbackWarning,
    ParallelBranches,
    ParallelTrainer,
    least_squares,
)

from . import harness
from .by_hand import copy_of, made_on
from .harness import Bar, Contender, machine, markdown, print_bars
from .inverse_problems import START, curve, curves
from .networks import mlp
from .real_models import minimise
from .real_workloads import towers

CPU, SECONDS = torch.device("cpu"), 20
APART = "no messages"  # Each rank has a trainer of its own, which shows what the machine allows.


def solver(amount, group):
    """Return a call that fits so many thousand curves."""
    t, ys, _ = curves(CPU, 1000 * amount)
    return lambda: least_squares(curve, START, (t, Each(ys)), devices=CPU, shard=group).cost


def trainer(amount, group, way="step"):
    """Return a call that takes so many steps of 64 models, for their mean losses."""
    torch.manual_seed(0)
    models = [mlp(64, 128, 128, 1) for _ in range(64)]
    x, ys = torch.randn(128, 64), torch.randn(64, 128, 1)
    if way == APART:
        count = len(models) // group.size()
        share = slice(count * group.rank(), count * (group.rank() + 1))
        models, ys, group = models[share], ys[share], None
    own = ParallelTrainer(models, torch.optim.Adam, nn.MSELoss(), devices=CPU, shard=group)
    if way == "fit":
        return lambda: own.fit([(x, Each(ys))] * amount, progress=False).train[0].float()
    return lambda: torch.stack([own.step(x, Each(ys)) for _ in range(amount)]).mean(0)


def timed(make, amount, group):
    call = make(amount, group)
    dist.barrier(group)
    start = time.perf_counter()
    result = call()
    dist.barrier(group)
    return result, time.perf_counter() - start


def measure(name, make, trial, unit, ways, groups):
    """The ranks outside a group wait, and use no core. Further ways run on all ranks."""
    own = partial(timed, make, trial, groups[1])
    amount = [trial]
    timed(make, trial, dist.group.WORLD)  # What is loaded or traced once is left out.
    if not dist.get_rank():
        amount = [round(1.05 * trial * SECONDS / own()[1])]
    dist.broadcast_object_list(amount)
    found = {}
    for size, group in groups.items():
        if dist.get_rank() < size:
            found[size, ""] = timed(make, amount[0], group)
        dist.barrier()
    for way in ways:
        found[size, f", {way}"] = timed(partial(make, way=way), amount[0], group)
    if dist.get_rank():
        return []
    expected, alone = found[1, ""]
    rows, bars = [], []
    for (size, way), (result, seconds) in found.items():
        share = expected[: len(expected) // size] if APART in way else expected
        torch.testing.assert_close(result, share, rtol=1e-3, atol=0)
        efficiency = 100 * alone / seconds / size
        rows.append([f"{size}{way}", f"{seconds:.2f}", f"{efficiency:.0f}%"])
        if size == max(groups) and APART not in way:
            bars.append(Bar(f"{name}{way}, efficiency on {size} ranks", efficiency, 75, unit="%"))
    print(f"\n## {name}: {amount[0]}{unit}\n\n{markdown(['ranks', 'seconds', 'efficiency'], rows)}")
    return bars


def replicated_towers():
    """With one rank nothing is sent, so this shows what a replay adds around its collectives."""
    torch.cuda.set_device(device := torch.device("cuda:0"))
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=device)
    warnings.simplefilter("error", FallbackWarning)
    work = made_on(device, towers)

    def build(wrap_model, wrap_step):
        head = made_on(device, partial(nn.Linear, work.width, 1))
        branches = ParallelBranches(copy_of(work.branches), merge="cat")
        model = wrap_model(nn.Sequential(branches, head))
        optimizer = torch.optim.Adam(model.parameters(), 1e-5, fused=True)

        def step(x):
            return minimise(optimizer, (model(x) - 1).pow(2).mean())

        return partial(wrap_step(step, optimizer), *work.inputs)

    ways = {
        "eager, under DDP": (DistributedDataParallel, lambda step, _: step),
        "CapturedStep": (lambda model: model, CapturedStep),
        "CapturedStep, under DDP": (DistributedDataParallel, CapturedStep),
    }
    results = harness.measure(
        [Contender(n, partial(build, *way)) for n, way in ways.items()], device
    )
    harness.print_heading("ranks", "DistributedDataParallel with NCCL and one rank", device)
    print(f"\n## towers\n\n{harness.table(results)}")
    ratio = results["CapturedStep, under DDP"].median / results["CapturedStep"].median
    print_bars([Bar("towers: CapturedStep under DDP, time against without", ratio, 1.5, True)])
    dist.destroy_process_group()


WORKLOADS = {
    "solver": ("least_squares", solver, 8, ",000 curves", ()),
    "trainer": ("ParallelTrainer", trainer, 6, " steps of 64 models", ("fit", APART)),
}


def main():
    parser = argparse.ArgumentParser(description="Benchmarks: ranks.")
    parser.add_argument("workload", nargs="?", choices=[*WORKLOADS, "towers"], help="only this one")
    chosen = parser.parse_args().workload
    if chosen == "towers":
        return replicated_towers()
    if "RANK" not in os.environ:
        count = max(size for size in (1, 2, 4, 8) if size <= os.cpu_count())
        torchrun = (
            "-m",
            "torch.distributed.run",
            "--master-addr=127.0.0.1",
            f"--nproc-per-node={count}",
        )
        variables = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
        command = sys.executable, *torchrun, "-m", "profiles.ranks", *sys.argv[1:]
        sys.exit(subprocess.run(command, env=os.environ | variables).returncode)
    dist.init_process_group("gloo")
    groups = {n: dist.new_group(range(n)) for n in (1, 2, 4, 8) if n <= dist.get_world_size()}
    if not dist.get_rank():
        print("# Ranks on one machine's CPUs\n")
        command = " ".join(["python -m profiles.ranks", *sys.argv[1:]])
        print(f"`{command}` with gloo. Each rank has {machine(CPU)}.")
    names = [chosen] if chosen else WORKLOADS
    bars = [bar for name in names for bar in measure(*WORKLOADS[name], groups)]
    if not dist.get_rank():
        print_bars(bars)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
