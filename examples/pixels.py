"""Fit a decay to every pixel of a stack of images, and draw the maps with their error bars.

Run `python -m examples.pixels`. The stack is synthetic, so that the truth is known.
"""

import sys

import torch
from matplotlib.figure import Figure

from branchpar import curve_fit

NOISE = 4.0


def decay(t, amplitude, lifetime, background):
    return amplitude * torch.exp(-t / lifetime) + background


def record(size=96, frames=32):
    """Return the times, a stack of the shape (frames, size, size), and the true maps."""
    torch.manual_seed(0)
    rows, columns = torch.meshgrid(*[torch.linspace(-1, 1, size)] * 2, indexing="ij")
    radius = rows.hypot(columns)
    truth = {
        "amplitude": 60 + 200 * torch.exp(-2 * radius**2),
        "lifetime": 1.2 + 1.3 * (((rows + 0.2).hypot(columns - 0.3) < 0.35) | (rows > 0.6)),
        "background": 12 + 6 * columns,
    }
    t = torch.linspace(0, 12, frames)
    stack = decay(t[:, None, None], **truth) + NOISE * torch.randn(frames, size, size)
    stack[:, 10, 20] = torch.nan  # A dead pixel fails alone.
    return t, stack, truth


def draw(fit, path):
    figure = Figure(figsize=(10, 5.6), layout="constrained")
    for index, (column, name) in enumerate(
        zip(figure.subplots(2, 3).T, fit.parameters, strict=True)
    ):
        maps = {name: fit[name], f"{name}: standard error": fit.stderr[..., index]}
        for axes, (title, values) in zip(column, maps.items(), strict=True):
            figure.colorbar(axes.imshow(values.where(fit.success, torch.nan)), ax=axes)
            axes.set(title=title, xticks=[], yticks=[])
    figure.savefig(path, dpi=90)


def main(path="pixels.png"):
    t, stack, truth = record()
    fit = curve_fit(
        decay,
        t,
        stack,
        p0={"amplitude": 100, "lifetime": 2, "background": 10},
        dim=0,
        bounds={"amplitude": (0, None), "lifetime": (0.1, 10), "background": (0, None)},
        sigma=NOISE,
        absolute_sigma=True,
    )
    print(fit)
    draw(fit, path)
    print(f"\nThe maps are in {path}.")
    return fit, truth


if __name__ == "__main__":
    main(*sys.argv[1:])
