"""Train one trunk with a head for each of several tasks. Run `python -m examples.multitask`.

Each step takes a batch of one task, so only that task's head runs and gets a gradient.
"""

import copy
import random

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy

from branchpar import CapturedStep, ParallelBranches, describe

# By task, the class of each digit.
TASKS = {
    "digit": list(range(10)),
    "parity": [digit % 2 for digit in range(10)],
    "large": [int(digit >= 5) for digit in range(10)],
    "loops": [1, 0, 0, 0, 0, 0, 1, 0, 2, 1],
}
WIDTH, BATCH, HELD_OUT = 128, 64, 360


class Before(nn.Module):
    def __init__(self, trunk, heads):
        super().__init__()
        self.trunk, self.heads = trunk, nn.ModuleDict(heads)

    def forward(self, task, x):
        return self.heads[task](self.trunk(x))


class After(nn.Module):
    def __init__(self, trunk, heads):
        super().__init__()
        self.trunk, self.heads = trunk, ParallelBranches(heads)

    def forward(self, task, x):
        return self.heads.only(task)(self.trunk(x))[task]


def train(model, batches):
    """Return the step and its losses."""
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)

    def step(task, x, labels):
        optimizer.zero_grad()
        loss = cross_entropy(model(task, x), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    run = CapturedStep(step, optimizer) if isinstance(model, After) else step
    return run, torch.stack([run(*batch) for batch in batches]).cpu()


def main(steps=600):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    data, order = load_digits(), torch.randperm(1797)
    pixels = (torch.tensor(data.data, dtype=torch.float32)[order] / 8 - 1).to(device)
    digits = torch.tensor(data.target)[order]
    labels = {task: torch.tensor(classes)[digits].to(device) for task, classes in TASKS.items()}
    batches = []
    for task in random.Random(0).choices(list(TASKS), k=steps):
        rows = torch.randint(HELD_OUT, len(pixels), (BATCH,))
        batches.append((task, pixels[rows], labels[task][rows]))

    trunk = nn.Sequential(nn.Linear(64, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH), nn.GELU())
    heads = {task: nn.Linear(WIDTH, max(classes) + 1) for task, classes in TASKS.items()}
    losses = {}
    for kind in (Before, After):
        model = kind(*copy.deepcopy((trunk, heads))).to(device)
        step, losses[kind.__name__] = train(model, batches)
    print(describe(step))

    with torch.no_grad():
        scores = model.heads(model.trunk(pixels[:HELD_OUT]))  # All heads at once.
    accuracies = {
        task: (scores[task].argmax(1) == labels[task][:HELD_OUT]).float().mean().item()
        for task in TASKS
    }
    for task, accuracy in accuracies.items():
        print(f"{task:7} held-out accuracy {accuracy:.1%}")
    return losses, accuracies, step


if __name__ == "__main__":
    main()
