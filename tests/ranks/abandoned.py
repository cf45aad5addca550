"""One rank of a run in which the last one is killed or stopped. It prints how its call ends."""

import os
import signal
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn

from branchpar import Each, ParallelTrainer, minimize


def main(store, rank, size):
    options = {"init_method": f"file://{store}", "rank": rank, "world_size": size}
    dist.init_process_group("gloo", timeout=timedelta(seconds=300), **options)
    x, models = torch.ones(2, 1), [nn.Linear(1, 1) for _ in range(size)]
    for call in ("solve", "step"):  # What is slow to load must not count against a timeout.
        minimize(lambda x: x.square().sum(), [1.0], devices="cpu")
        ParallelTrainer(models, torch.optim.SGD, nn.MSELoss()).step(x, x)
        dist.barrier()
        group = dist.new_group(timeout=timedelta(seconds=5))
        is_victim = rank == size - 1

        def loss(model, x, is_victim=is_victim):
            if is_victim:
                os.kill(os.getpid(), signal.SIGKILL)
            return model(x).sum()

        try:
            if call == "step":
                ParallelTrainer(models, torch.optim.SGD, loss, shard=group).step(x)
            elif not is_victim:  # It is alive, but never comes.
                minimize(lambda x, y: (x - y).square().sum(), [1.0], Each(x), shard=group)
        except RuntimeError as error:
            print(call, error.__notes__[0])


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
