"""Branches, many models and many fits on several processes.

Run `torchrun --nproc-per-node=2 -m examples.ranks`. Every rank runs all of this file.
"""

import copy
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from branchpar import CapturedStep, Each, ParallelBranches, ParallelTrainer, least_squares


def tower():
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))


def train(model, x, *, replays):
    optimizer = torch.optim.Adam(model.parameters(), 0.02)

    def step(x):
        optimizer.zero_grad()
        (loss := (model(x) - x[:, :1]).square().mean()).backward()
        optimizer.step()
        return loss.detach()

    run = CapturedStep(step, optimizer) if replays else step
    return [run(x) for _ in range(50)][-1].item()


def main():
    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if has_gpus else "cpu")
    if has_gpus:
        torch.cuda.set_device(device)  # Or each rank would also open a context on cuda:0.
    dist.init_process_group("nccl" if has_gpus else "gloo", device_id=device if has_gpus else None)
    world, rank, size = dist.group.WORLD, dist.get_rank(), dist.get_world_size()
    say = print if rank == 0 else lambda *_: None
    torch.manual_seed(0)
    x = torch.randn(60, 8).to(device)

    # One model, and a part of the batch for each rank.
    branches, own = ParallelBranches([tower(), tower()], device, merge="sum"), x[rank::size]
    loss = train(DistributedDataParallel(copy.deepcopy(branches)), own, replays=True)
    say(f"Data parallel: a loss of {loss:.3f}")

    # The same, with a part of the weights for each rank too.
    mesh = init_device_mesh(device.type, (size,))
    for module in (*branches, branches):
        fully_shard(module, mesh=mesh)
    say(f"Fully sharded: a loss of {train(branches, own, replays=False):.3f}")

    # Twelve models, and some of them for each rank.
    models, targets = [tower() for _ in range(12)], Each(x @ torch.randn(12, 8, 1).to(device) / 3)
    trainer = ParallelTrainer(
        models,
        lambda parameters: torch.optim.Adam(parameters, 0.02),
        nn.MSELoss(),
        devices=device,
        static=True,
        shard=world,
    )
    history = trainer.fit([(x, targets)] * 10, epochs=5)
    state = trainer.state_dict()  # All ranks call it, and any may save it.
    learnt = (history.train[-1] < history.train[0] / 5).sum()
    say(f"{learnt} of {len(state['models'])} models have learnt, on the ranks {trainer.ranks}")

    # A thousand fits, likewise.
    t = torch.linspace(0, 4, 32)
    curves = Each(2 * torch.exp(-torch.rand(1000, 1) * t) + 0.01 * torch.randn(1000, 32))
    options = {"devices": device, "shard": world}
    say(least_squares(lambda p, y: p[0] * torch.exp(-p[1] * t) - y, [1.0, 0.1], curves, **options))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
