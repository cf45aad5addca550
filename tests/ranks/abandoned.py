"""One rank of a run whose last rank is killed, stops or raises. It prints how its call ends."""

import os
import signal
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn

from branchpar import CapturedStep, Each, ParallelTrainer, minimize


def replayed(rank, size):
    model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1).cuda())

    def train(x):
        model.zero_grad()
        if (loss := model(x).sum()).isnan():
            raise ArithmeticError
        loss.backward()

    step, x = CapturedStep(train), torch.ones(12, 2, 1).cuda()
    x[10] = torch.nan if rank == size - 1 else 1
    for call in range(len(x)):
        was_replay = "replay," in repr(step)
        try:
            step(x[call])
        except (RuntimeError, ArithmeticError) as error:
            kind = RuntimeError if isinstance(error, RuntimeError) else ArithmeticError
            return print("call", call, kind.__name__, "replay" if was_replay else "eager")


def sharded(rank, size):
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
    store, rank, size = sys.argv[1], *map(int, sys.argv[2:4])
    options = {"init_method": f"file://{store}", "rank": rank, "world_size": size}
    dist.init_process_group("gloo", timeout=timedelta(seconds=300), **options)
    (replayed if "replayed" in sys.argv else sharded)(rank, size)
