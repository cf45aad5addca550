"""How shard= scales on single-threaded ranks of one machine. Run `python -m profiles.ranks`."""

import os
import subprocess
import sys
import time
from functools import partial

import torch
import torch.distributed as dist
from torch import nn

from branchpar import Each, ParallelTrainer, least_squares

from .harness import Bar, bars_table, machine, markdown
from .inverse_problems import START, curve, curves
from .networks import mlp

CPU, SECONDS = torch.device("cpu"), 20


def solver(amount, group):
    """Return a call that fits so many thousand curves."""
    t, ys, _ = curves(CPU, 1000 * amount)
    return lambda: least_squares(curve, START, (t, Each(ys)), devices=CPU, shard=group).cost


def trainer(amount, group):
    """Return a call that takes so many steps of 64 models."""
    torch.manual_seed(0)
    models, x, ys = (
        [mlp(64, 128, 128, 1) for _ in range(64)],
        torch.randn(128, 64),
        torch.randn(64, 128, 1),
    )
    own = ParallelTrainer(models, torch.optim.Adam, nn.MSELoss(), devices=CPU, shard=group)
    return lambda: [own.step(x, Each(ys)) for _ in range(amount)][-1]


def timed(make, amount, group):
    call = make(amount, group)
    dist.barrier(group)
    start = time.perf_counter()
    return call(), time.perf_counter() - start


def measure(name, make, trial, unit, groups):
    """The ranks outside a group wait, and use no core."""
    own = partial(timed, make, trial, groups[1])
    amount = [trial]
    timed(make, trial, dist.group.WORLD)  # What is loaded or traced once is left out.
    if not dist.get_rank():
        amount = [round(1.05 * trial * SECONDS / own()[1])]
    dist.broadcast_object_list(amount)
    found = {}
    for size, group in groups.items():
        if dist.get_rank() < size:
            found[size] = timed(make, amount[0], group)
        dist.barrier()
    if dist.get_rank():
        return None
    expected, alone = found[1]
    rows = []
    for size, (result, seconds) in found.items():
        torch.testing.assert_close(result, expected, rtol=1e-3, atol=0)
        rows.append([str(size), f"{seconds:.2f}", f"{(efficiency := alone / seconds / size):.0%}"])
    print(f"\n## {name}: {amount[0]}{unit}\n\n{markdown(['ranks', 'seconds', 'efficiency'], rows)}")
    return Bar(f"{name}, efficiency on {size} ranks", 100 * efficiency, 75, unit="%")


def main():
    if "RANK" not in os.environ:
        count = max(size for size in (1, 2, 4, 8) if size <= os.cpu_count())
        torchrun = (
            "-m",
            "torch.distributed.run",
            "--master-addr=127.0.0.1",
            f"--nproc-per-node={count}",
        )
        variables = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
        command = sys.executable, *torchrun, "-m", "profiles.ranks"
        sys.exit(subprocess.run(command, env=os.environ | variables).returncode)
    dist.init_process_group("gloo")
    groups = {n: dist.new_group(range(n)) for n in (1, 2, 4, 8) if n <= dist.get_world_size()}
    if not dist.get_rank():
        print("# Ranks on one machine's CPUs\n")
        print(f"`python -m profiles.ranks` with gloo. Each rank has {machine(CPU)}.")
    bars = [
        measure("least_squares", solver, 8, ",000 curves", groups),
        measure("ParallelTrainer", trainer, 6, " steps of 64 models", groups),
    ]
    if not dist.get_rank():
        print(f"\n## Bars\n\n{bars_table(bars)}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
