"""Checks of profile on planted workloads. Run `python -m profiles.verdicts`."""

import random
import time
from functools import partial

import torch
from torch import nn

from branchpar import ParallelBranches, profile
from branchpar.report.planner import Piece, Planner

from .harness import Bar, Contender, begin, markdown, measure, print_bars
from .networks import mlp, towers


class Clipped(nn.Module):
    """It scales an output that is too large, by an `if` or by a mask."""

    def __init__(self, asks):
        super().__init__()
        self.layers, self.asks = nn.ModuleList(nn.Linear(1024, 1024) for _ in range(6)), asks

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
            peak = x.detach().abs().max()
            x = (x / peak if peak > 9 else x) if self.asks else x / torch.where(peak > 9, peak, 1)
        return x


class InBfloat16(nn.Sequential):
    def forward(self, x):
        with torch.autocast(x.device.type, torch.bfloat16):
            return super().forward(x).float()


def heavy(device):
    with device:
        return mlp(4096, 4096, 4096)


def planted(device):
    """Yield the verdict, the workload in words, its model and input, and the remedy's."""
    block = partial(ParallelBranches, devices=device, merge="cat")
    model, x = towers(block)
    replayed = towers(partial(block, static=True))[0]
    yield (
        "launch-bound",
        "static=True",
        (model.to(device), x.to(device)),
        (replayed.to(device), None),
    )

    x = torch.randn(1024, 1024, device=device)
    before, after = (block([Clipped(asks) for _ in range(4)]) for asks in (True, False))
    after = block(list(after), static=True)
    yield "host sync", "torch.where, and so static=True", (before, x), (after, None)

    x, large, small = (
        torch.randn(4096, 4096, device=device),
        heavy(device),
        [mlp(4096, 64) for _ in "abc"],
    )
    before, after = (block([own, *small]) for own in (large, InBfloat16(large)))
    yield "one branch", "that branch in bfloat16", (before, x), (after, None)

    model = block(small, home=device)
    yield "copies", "the input kept on the GPU", (model, x.cpu()), (model, x)

    pair = [large, heavy(device)]
    yield (
        "device full",
        "none: streams tried",
        (block(pair), x),
        (block(pair, strategy="streams"), None),
    )

    if torch.cuda.device_count() > 1:
        apart = partial(ParallelBranches, pair, ["cuda:0", "cuda:1"], merge="cat")
        yield "in turn", "without sequential", (apart(strategy="sequential"), x), (apart(), None)
        yield "overlapping", "none: two devices", (apart(), x), None


def step_of(model, x):
    ones = torch.ones_like(model(x))

    def step():
        model.zero_grad()
        (y := model(x)).backward(ones)
        return y.detach()[0, 0]

    return step


def seconds(pairs, device):
    """Time a step of each model on its input, by the harness and so without profile."""
    contenders = [
        Contender(str(index), partial(step_of, *pair), checked=False)
        for index, pair in enumerate(pairs)
    ]
    options = {"warm_up": 8, "rounds": 5, "round_seconds": 0.05, "start_once": True}
    return [result.median for result in measure(contenders, device, **options).values()]


def verdicts(device):
    rows, bars, reports = [], [], {}
    for kind, remedy, (model, x), after in planted(device):
        report = reports[kind] = profile(model, x, steps=5)
        row = [
            kind,
            report.verdict.kind,
            f"{report.overlap:.2f}",
            f"{report.seconds * 1e3:.2f}",
            remedy,
        ]
        if after is not None:
            slow, fast = seconds(
                [(model, x), (after[0], x if after[1] is None else after[1])], device
            )
            if kind != "device full":
                bars.append(Bar(f"Remedy for {kind}, speed", slow / fast, 1.1))
        rows.append([*row, f"{slow / fast:.2f}x" if after else ""])
    print(markdown(["planted", "verdict", "overlap", "ms a step", "remedy", "its speed"], rows))
    right = sum(row[0] == row[1] for row in rows)
    if "overlapping" in reports:
        bars.append(Bar("Overlap on two devices", reports["overlapping"].overlap, 1.8))
        bars.append(Bar("The same, sequential", reports["in turn"].overlap, 1.01, True))
    return [Bar("Verdicts right", right, len(rows), unit=""), *bars]


def accuracy(device):
    on_gpu = device.type == "cuda"
    width = 4096 if on_gpu else 512
    x, rows = torch.randn(width, width, device=device), []
    with device:
        branches = [mlp(*[width] * depth) for depth in (2, 3, 4)]
    reported = profile(ParallelBranches(branches), x).branches
    for branch, alone in zip(reported, seconds([(b, x) for b in branches], device), strict=True):
        rows.append([f"branch {branch.name}", branch.forward + branch.backward, alone])
    shown = [[name, *(f"{own * 1e3:.2f}" for own in times)] for name, *times in rows]
    print(markdown(["", "ms reported", "ms alone"], shown))
    error = max(abs(reported / alone - 1) for _, reported, alone in rows)
    return [Bar("A branch's time against alone, largest error", 100 * error, 15, True, "%")]


def planner(device):
    generator, devices, times = random.Random(0), "wxyz", []
    for most_needs in (0, 3):
        pieces = []
        for index in range(1000):
            earlier = range(max(0, index - 20), index)
            needs = dict.fromkeys(generator.sample(earlier, min(index, most_needs)), 10**6)
            pieces.append(Piece("", generator.random() / 1e3, 1, devices, needs, {"w": 10**5}))
        start = time.perf_counter()
        Planner(pieces, dict.fromkeys(devices, 400), 16e9).best()
        times.append(time.perf_counter() - start)
    print(
        f"1,000 nodes on 4 devices: {times[0]:.2f} s without edges, {times[1]:.2f} s with 3 each."
    )
    return [Bar("Planning 1,000 nodes", max(times), 1, True, " s")]


WORKLOADS = {"verdicts": verdicts, "accuracy": accuracy, "planner": planner}


def main():
    names = list(WORKLOADS)
    device, chosen, _ = begin("verdicts", "Profiles", names, names[1:], "nothing")
    bars = []
    for name in chosen:
        print(f"\n## {name}\n", flush=True)
        bars += WORKLOADS[name](device)
    print_bars(bars)


if __name__ == "__main__":
    main()
