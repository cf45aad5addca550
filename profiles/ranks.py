"""How shard= scales on single-threaded ranks of one machine. Run `python -m profiles.ranks`."""

import argparse
import os
import subprocess
import sys
import time
from functools import partial

import torch
import torch.distributed as dist
from torch import nn

from branchpar import Each, ParallelTrainer, least_squares

from .harness import Bar, machine, markdown, print_bars
from .inverse_problems import START, curve, curves
from .networks import mlp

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


WORKLOADS = {
    "solver": ("least_squares", solver, 8, ",000 curves", ()),
    "trainer": ("ParallelTrainer", trainer, 6, " steps of 64 models", ("fit", APART)),
}


def main():
    parser = argparse.ArgumentParser(description="Benchmarks: ranks.")
    parser.add_argument("workload", nargs="?", choices=WORKLOADS, help="only this one")
    chosen = parser.parse_args().workload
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
