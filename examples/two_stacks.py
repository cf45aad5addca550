"""Train a trunk and two stacks of layers, one on each GPU. Run `python -m examples.two_stacks`.

With one GPU or none, both stacks share it, or the CPU.
"""

import copy
import inspect
import time

import torch
from torch import nn

from branchpar import CapturedStep, ParallelBranches, describe


def stack(width, depth):
    return nn.Sequential(*(m for _ in range(depth) for m in (nn.Linear(width, width), nn.Tanh())))


class Before(nn.Module):
    def __init__(self, trunk, left, right, head, devices):
        super().__init__()
        self.home, self.away = devices
        self.trunk, self.head = trunk.to(self.home), head.to(self.home)
        self.stacks = nn.ModuleList([left.to(self.home), right.to(self.away)])

    def forward(self, x):
        x = self.trunk(x)
        left = self.stacks[0](x)
        right = self.stacks[1](x.to(self.away)).to(self.home)  # This copy waits for the left stack.
        return self.head(torch.cat([left, right], 1))


class After(nn.Module):
    def __init__(self, trunk, left, right, head, devices):
        super().__init__()
        self.trunk, self.head = trunk.to(devices[0]), head.to(devices[0])
        self.stacks = ParallelBranches([left, right], devices, merge="cat")

    def forward(self, x):
        return self.head(self.stacks(self.trunk(x)))


def make_step(model, *, captured):
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)

    def step(x, y):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return CapturedStep(step, optimizer) if captured else step


def train(step, x, y, steps):
    """Return the losses, and the seconds of a step after the warm-up."""
    losses = [step(x, y) for _ in range(20)]
    losses[-1].item()  # It waits for the devices.
    start = time.perf_counter()
    losses += [step(x, y) for _ in range(steps)]
    return torch.stack(losses).cpu(), (time.perf_counter() - start) / steps


def main(steps=100):
    places = [f"cuda:{index}" for index in range(torch.cuda.device_count())[:2]] or ["cpu"]
    devices, width = [places[0], places[-1]], 64 if places == ["cpu"] else 1024
    torch.manual_seed(0)
    parts = nn.Linear(100, width), stack(width, 10), stack(width, 10), nn.Linear(2 * width, 1)
    x = torch.randn(1000, 100).to(devices[0])
    y = x[:, :1].sin() + x[:, 1:2]

    print(f"{inspect.getsource(Before)}\n{inspect.getsource(After)}")
    results = {}
    for name, kind in {"plain .to()": Before, "branches": After, "CapturedStep": After}.items():
        step = make_step(kind(*copy.deepcopy(parts), devices), captured=name == "CapturedStep")
        results[name] = train(step, x, y, steps)
    print(f"{describe(step)}\n")
    for name, (losses, seconds) in results.items():
        print(f"{name:13} loss {losses[0]:.4f} to {losses[-1]:.4f}, {seconds * 1e3:.2f} ms a step")
    return results, step


if __name__ == "__main__":
    main()
