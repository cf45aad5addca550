"""A three-branch convolutional classifier on scikit-learn's digits, before and after branchpar.

Run it with `python examples/digits.py`. It needs `pip install -e ".[examples]"`.
"""

import time

import torch
from rich.progress import track
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

from branchpar import CapturedStep, ParallelBranches, describe

EPOCHS = 12
BATCH = 64


def convolution(inputs, outputs, size):
    layer = nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), nn.ReLU())


def make_branches():
    return {
        "fine": nn.Sequential(convolution(16, 16, 3), convolution(16, 16, 3)),
        "coarse": convolution(16, 16, 5),
        "pooled": nn.Sequential(nn.AvgPool2d(3, 1, 1), convolution(16, 16, 1)),
    }


def make_head():
    return nn.Sequential(nn.AvgPool2d(2), nn.Flatten(), nn.Linear(48 * 4 * 4, 10))


class Before(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = convolution(1, 16, 3)
        self.branches = nn.ModuleDict(make_branches())
        self.head = make_head()

    def forward(self, images):
        features = self.trunk(images)
        return self.head(torch.cat([branch(features) for branch in self.branches.values()], 1))


class After(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = convolution(1, 16, 3)
        self.branches = ParallelBranches(make_branches(), "auto", merge="cat", static=True)
        self.head = make_head()

    def forward(self, images):
        return self.head(self.branches(self.trunk(images)))


def train(model, images, labels, *, capture):
    optimizer = torch.optim.AdamW(model.parameters())
    batches = len(images) // BATCH
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, EPOCHS * batches)

    def step(images, labels):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    if capture:
        step = CapturedStep(step, [optimizer])
    for _ in track(range(EPOCHS), description=f"{type(model).__name__:<6}"):
        order = torch.randperm(len(images)).to(images.device)
        for batch in order.split(BATCH)[:batches]:
            step(images[batch], labels[batch])
            scheduler.step()
    return step


def load(device):
    """Return training images, held-out images, and the labels of both."""
    digits = load_digits()
    images = (digits.images[:, None] / 16).astype("float32")
    parts = train_test_split(images, digits.target, random_state=0, stratify=digits.target)
    return [torch.as_tensor(part, device=device) for part in parts]


def main():
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    images, held_out, labels, answers = load(device)
    accuracies = {}
    for kind in (Before, After):
        torch.manual_seed(0)
        model = kind().to(device)
        # One graph cannot span GPUs. On several, static=True replays each one's branches.
        capture = kind is After and torch.cuda.device_count() <= 1
        start = time.perf_counter()
        step = train(model, images, labels, capture=capture)
        report = describe(step if capture else model)
        with torch.no_grad():
            accuracy = (model.eval()(held_out).argmax(1) == answers).float().mean().item()
        print(
            f"{accuracy:.1%} of {len(answers)} held-out digits, {time.perf_counter() - start:.1f} s"
        )
        accuracies[kind.__name__] = accuracy
    print(f"\n{report}")
    return accuracies, report


if __name__ == "__main__":
    main()
