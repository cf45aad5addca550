"""Inversions with tens and hundreds of unknowns. Run `python -m profiles.real_inversions`."""

import math
import time
from functools import partial

import numpy as np
import scipy.optimize
import torch
import torch.nn.functional as F
from threadpoolctl import threadpool_limits

from branchpar import Each, least_squares

from .harness import Bar, begin, markdown, print_bars, print_sections
from .inverse_problems import with_optimistix
from .inversions import PEER, TENSORS, compare, on_host

PEAKS, LAYERS, IMPEDANCES = 6, 30, 200
MU = 4e-7 * math.pi


def spectrum(p, t, y, lib=torch):
    """Six pseudo-Voigt peaks and a sloping baseline."""
    total = p[-2] + p[-1] * t
    for index in range(PEAKS):
        height, centre, width, share = (p[4 * index + k] for k in range(4))
        square = ((t - centre) / width) ** 2
        total = total + height * (
            share / (1 + square) + (1 - share) * lib.exp(-math.log(2) * square)
        )
    return total - y


def spectra():
    peaks = [[1.0 + 0.2 * index, 1.5 + 1.4 * index, 0.3, 0.5] for index in range(PEAKS)]
    start = torch.tensor([*sum(peaks, []), 0.1, 0.02], dtype=torch.float64)  # noqa: RUF017
    spread = torch.tensor([0.1, 0.05, 0.03, 0.1] * PEAKS + [0.02, 0.005])
    return spectrum, start, torch.linspace(0, 10, 500, dtype=torch.float64), spread, 0.01


def sounding(p, frequencies, y, lib=torch):
    """The magnetotelluric response of layers with the log resistivities p, and their roughness."""
    factor = 2j * math.pi * MU * frequencies

    def on_top(impedance, logarithm, thickness):
        intrinsic = lib.sqrt(factor * lib.exp(logarithm))
        damping = lib.tanh(factor / intrinsic * thickness)
        return intrinsic * (impedance + intrinsic * damping) / (intrinsic + impedance * damping)

    impedance = lib.sqrt(factor * lib.exp(p[-1]))
    if lib in (torch, np):
        for layer in reversed(range(LAYERS - 1)):
            impedance = on_top(impedance, p[layer], 20 * 1.2**layer)
    else:  # For a GPU, JAX takes over a minute to compile that loop.
        from jax.lax import scan

        layers = p[:-1], 20 * 1.2 ** lib.arange(LAYERS - 1)
        impedance, _ = scan(lambda z, at: (on_top(z, *at), None), impedance, layers, reverse=True)
    resistivity = lib.log(abs(impedance) ** 2 / factor.imag)
    data = lib.concatenate([resistivity, lib.angle(impedance)]) - y
    return lib.concatenate([data, 0.1 * (p[1:] - p[:-1])])


def soundings():
    start = torch.full((LAYERS,), math.log(100), dtype=torch.float64)
    return sounding, start, torch.logspace(-2, 3, 40, dtype=torch.float64), None, 0.02


def trace(p, wavelet, y, lib=torch):
    """The reflections of the log impedances p under a wavelet, with a pull towards 0."""
    reflections = lib.tanh((p[1:] - p[:-1]) / 2)
    if lib is np:
        recorded = np.convolve(reflections, wavelet, "same")
    else:
        recorded = F.conv1d(reflections[None], wavelet.flip(0)[None, None], padding="same")[0]
    return lib.concatenate([recorded - y, 0.05 * p])


def traces():
    square = (math.pi * torch.linspace(-2, 2, 41, dtype=torch.float64)) ** 2
    wavelet = (1 - 2 * square) * torch.exp(-square)
    return trace, torch.zeros(IMPEDANCES, dtype=torch.float64), wavelet, 0.1, 0.002


def lifetime(p, response, y, lib=torch):
    """A decay, convolved with an instrument's response."""
    decay = p[0] * lib.exp(-lib.arange(256) / p[1])
    if lib is np:
        return np.convolve(decay, response)[:256] + p[2] - y
    padded = F.pad(decay, (len(response) - 1, 0))
    return F.conv1d(padded[None], response.flip(0)[None, None])[0] + p[2] - y


def lifetimes():
    response = torch.exp(-(((torch.arange(31, dtype=torch.float64) - 15) / 4) ** 2))
    start = torch.tensor([1.0, 40, 0.05], dtype=torch.float64)
    return lifetime, start, response / response.sum(), 0.1 * start, 0.01


# Each with the number of problems and the least speed against a SciPy loop.
WORKLOADS = {
    "spectra": (spectra, 4000, 10),
    "soundings": (soundings, 4000, 10),
    "traces": (traces, 64, 1.5),
    "lifetimes": (lifetimes, 500, 1),
}


def simulated(make, count):
    """Return the residual, the start, the shared argument, and noisy data for some problems."""
    residual, start, shared, spread, noise = make()
    torch.manual_seed(0)
    draws = torch.randn(count, len(start), dtype=torch.float64)
    truth = start + (0.3 * draws.cumsum(1) if spread is None else spread * draws)
    clean = torch.vmap(lambda p: residual(p, shared, 0))(truth)
    samples = {sounding: 2 * len(shared), trace: IMPEDANCES - 1}.get(residual)
    data = clean[:, :samples]
    return residual, start, shared, data + noise * torch.randn_like(data)


def seconds_of(work):
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def against_scipy(name):
    make, count, limit = WORKLOADS[name]
    residual, start, shared, ys = simulated(make, count)

    def ours():
        return least_squares(residual, start, (shared, Each(ys)), devices="cpu").cost

    def loop():
        calls = [(shared.numpy(), y.numpy(), np) for y in ys[:32]]
        fits = [scipy.optimize.least_squares(residual, start.numpy(), args=args) for args in calls]
        return torch.tensor([fit.cost for fit in fits])

    (first, _), (again, costs), (looped, expected) = map(seconds_of, (ours, ours, loop))
    torch.testing.assert_close(costs[:32], expected, rtol=1e-5, atol=0)
    looped *= count / len(expected)
    rows = [["SciPy, from 32", f"{looped:.2f}", ""], ["defaults", f"{again:.2f}", f"{first:.2f}"]]
    text = markdown([f"{count:,} problems, on one thread", "s a call", "s, the first"], rows)
    return text, [Bar(f"{name}: speed against a SciPy loop", looped / again, limit)]


def on_a_gpu(device, with_peers, name):
    count = 10_000 if name != "traces" else 4000
    residual, start, shared, ys = (
        part.to(device) if torch.is_tensor(part) else part
        for part in simulated(WORKLOADS[name][0], count)
    )

    def ours(**options):
        return least_squares(residual, start, (shared, Each(ys)), devices=device, **options)

    ways = {"defaults": lambda: ours().x}
    if with_peers and name != "traces":
        ways[PEER] = partial(with_optimistix(residual, start, shared, [ys], tolerance=1e-6), 0)
    print(f"\n## {name}\n\n{count:,} problems:\n")
    _, time = compare(ways, device, rounds=3)
    seconds, by_tensors = seconds_of(lambda: ours(compile=False).x)
    cost_at = torch.vmap(lambda x, y: residual(x, shared, y).square().sum())
    ends = [*(way() for way in ways.values()), by_tensors]
    best, *others = (cost_at(on_host(x).to(device), ys) for x in ends)
    excess = max((costs / best - 1).abs().max().item() for costs in others)
    assert ours().success.all() and excess < 1e-5, excess
    print(f"\nOne call with {TENSORS} takes {seconds:.1f} s. All costs agree to {excess:.0e}.")
    what = f"{name}: speed against optimistix"
    return [Bar(what, time(PEER, "defaults"), 10)] if PEER in ways else []


def main():
    on_gpu = ["spectra", "soundings", "traces"]
    device, chosen, with_peers = begin(
        "real_inversions", "Real inversions", on_gpu, [*WORKLOADS], "JAX"
    )
    if device.type != "cpu":
        bars = [bar for name in chosen for bar in on_a_gpu(device, with_peers, name)]
        return print_bars(bars)
    torch.set_num_threads(1)
    with threadpool_limits(1):
        print_sections(chosen, against_scipy)


if __name__ == "__main__":
    main()
