"""Undo a blur in many traces: a module, Adam and 20 iterations for each, as one call.

Run `python -m examples.inversions`.
"""

import time

import torch
from torch import nn

from branchpar import Each, minimize

SAMPLES, TRACES = 64, 100
places = torch.arange(SAMPLES)
BLUR = torch.softmax(-(((places - places[:, None]) / 3) ** 2) / 2, 1)


class Source(nn.Module):
    """The unknowns are its parameters, one for each sample."""

    def __init__(self):
        super().__init__()
        self.x = nn.Parameter(torch.zeros(SAMPLES))

    def forward(self):
        return torch.tanh(BLUR @ self.x)


def misfit(source, trace):
    return (source() - trace).square().sum() + 0.1 * source.x.diff().square().sum()


def before(traces):
    found = []
    for trace in traces:
        source = Source()
        optimizer = torch.optim.Adam(source.parameters(), lr=0.05)
        for _ in range(20):
            optimizer.zero_grad()
            misfit(source, trace).backward()
            optimizer.step()
        found.append(source.x.detach())
    return torch.stack(found)


def after(traces, **options):
    sources = [Source() for _ in traces]  # Each gets its own result written back.
    return minimize(misfit, Each(sources), (Each(traces),), **options)


def main():
    torch.manual_seed(0)
    traces = torch.tanh(torch.randn(TRACES, SAMPLES) @ BLUR.T)
    before(traces[:1])  # Torch loads parts of itself on first use.

    start = time.perf_counter()
    looped = before(traces)
    middle = time.perf_counter()
    adam = after(traces, method="adam", lr=0.05, steps=20)
    print(
        f"The loop took {middle - start:.2f} s, and minimize {time.perf_counter() - middle:.2f} s."
    )
    print(f"Their results differ by at most {(adam.x['x'] - looped).abs().max():.1e}.\n")

    lbfgs = after(traces)  # The default method goes on to the optimum.
    print(adam, lbfgs, sep="\n\n")
    return {"loop": looped, "adam": adam.x["x"]}, {"adam": adam.cost, "lbfgs": lbfgs.cost}


if __name__ == "__main__":
    main()
