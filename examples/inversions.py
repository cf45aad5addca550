"""Magnetotelluric soundings: the resistivities of 30 layers under each station of a profile.

Run `python -m examples.inversions [picture.png]`.
"""

import math
import sys

import torch
from matplotlib.figure import Figure

from branchpar import Each, least_squares

MU = 4e-7 * math.pi
LAYERS, STATIONS, NOISE = 30, 24, 0.02
THICKNESSES = [20 * 1.2**layer for layer in range(LAYERS - 1)]  # In metres. The last has no end.
FREQUENCIES = torch.logspace(-2, 3, 40, dtype=torch.float64)


def response(log_resistivities, frequencies):
    """Return the log apparent resistivities and the phases at the surface, for ONE station."""
    factor = 2j * math.pi * MU * frequencies
    intrinsic = torch.sqrt(factor * log_resistivities[:, None].exp())
    impedance = intrinsic[-1]
    for layer in reversed(range(LAYERS - 1)):
        inside = intrinsic[layer]
        damping = torch.tanh(factor / inside * THICKNESSES[layer])
        impedance = inside * (impedance + inside * damping) / (inside + impedance * damping)
    return torch.cat([torch.log(impedance.abs() ** 2 / factor.imag), impedance.angle()])


def residual(log_resistivities, frequencies, measured):
    misfit = (response(log_resistivities, frequencies) - measured) / NOISE
    return misfit, 3 * log_resistivities.diff()  # The second part keeps the layers smooth.


def survey():
    """Return a conductive bed that dips along the profile, and what the stations measure."""
    torch.manual_seed(0)
    depths = torch.arange(LAYERS) - torch.linspace(10, 18, STATIONS, dtype=torch.float64)[:, None]
    truth = math.log(100) - 2.5 * torch.exp(-((depths / 3) ** 2))
    clean = torch.stack([response(layers, FREQUENCIES) for layers in truth])
    return truth, clean + NOISE * torch.randn_like(clean)


def draw(truth, recovered, path):
    figure = Figure((9, 3.5), layout="constrained")
    edges = torch.tensor([10, *THICKNESSES, THICKNESSES[-1]]).cumsum(0)
    panels = figure.subplots(1, 2, sharey=True)
    for axes, title, layers in zip(panels, ("True", "Recovered"), (truth, recovered), strict=True):
        values = layers.T.cpu() / math.log(10)
        mesh = axes.pcolormesh(range(STATIONS + 1), edges, values, vmin=0.9, vmax=2.2)
        axes.set(title=title, xlabel="station", yscale="log", ylim=(edges[-1], edges[0]))
    panels[0].set_ylabel("depth, m")
    figure.colorbar(mesh, ax=panels, label="log10 of resistivity, Ω m")
    figure.savefig(path, dpi=90)


def main(path="layers.png"):
    truth, measured = survey()
    start = torch.full((LAYERS,), math.log(100), dtype=torch.float64)
    fit = least_squares(residual, start, (FREQUENCIES, Each(measured)))
    print(fit)
    draw(truth, fit.x, path)
    print(f"\nThe layers are in {path}.")
    return fit, truth


if __name__ == "__main__":
    main(*sys.argv[1:])
