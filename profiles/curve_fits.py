"""Benchmarks of curve_fit against SciPy's, on one thread. Run `python -m profiles.curve_fits`."""

import statistics
import time
from functools import partial

import numpy as np
import scipy.optimize
import scipy.sparse
import torch
from threadpoolctl import threadpool_limits

from branchpar import Each, curve_fit

from .harness import Bar, begin, markdown, print_sections

START, ROUNDS = [1.0, 1.0, 0.0], 15


def decay(t, height, rate, floor):
    return height * torch.exp(-rate * t) + floor


def numpy_decay(t, height, rate, floor):
    return height * np.exp(-rate * t) + floor


def lifetimes(t, a, b, fast, slow, lib=torch):
    return a * lib.exp(-t / fast) + b * lib.exp(-t / slow)


def decays(ts):
    generator = np.random.default_rng(0)
    truths = [2, 1.5, 0.3] * generator.uniform(0.5, 1.5, (len(ts), 3))
    pairs = zip(ts, truths, strict=True)
    return [numpy_decay(t, *p) + 0.02 * generator.normal(size=len(t)) for t, p in pairs]


def scipy_loop(ts, ys):
    pairs = zip(ts, ys, strict=True)
    return np.array([scipy.optimize.curve_fit(numpy_decay, t, y, START)[0] for t, y in pairs])


def compare(ways):
    """Check that the parameters agree. Return a table, and each way's median process time."""
    expected, *others = (np.asarray(way()) for way in ways.values())
    for parameters in others:
        np.testing.assert_allclose(parameters, expected, rtol=1e-3, atol=1e-4)
    times = {name: [] for name in ways}
    for _ in range(ROUNDS):
        for name, way in ways.items():
            began = time.process_time()
            way()
            times[name].append(time.process_time() - began)
    medians, rows = [statistics.median(seconds) for seconds in times.values()], []
    for (name, seconds), median in zip(times.items(), medians, strict=True):
        low, _, high = statistics.quantiles(seconds, n=4)
        spread = f"{low * 1e3:.0f} to {high * 1e3:.0f}"
        rows.append([name, f"{median * 1e3:.0f}", spread, f"{medians[0] / median:.2f}x"])
    return markdown(["", "ms of process time", "quartiles", "speed"], rows), medians


def unequal_lengths():
    ts = [np.linspace(0, 4, n) for n in np.random.default_rng(1).integers(20, 201, 500)]
    ys = decays(ts)

    def by_hand():
        t, y, sigma = np.zeros((500, 200)), np.zeros((500, 200)), np.full((500, 200), np.inf)
        for row, n in enumerate(map(len, ts)):
            t[row, :n], y[row, :n], sigma[row, :n] = ts[row], ys[row], 1
        return curve_fit(decay, Each(t), y, START, sigma, devices="cpu").x

    def each(**options):
        return curve_fit(decay, Each(ts), Each(ys), START, devices="cpu", **options).x

    text, (loop, padded, ours, _) = compare(
        {
            "a SciPy loop": lambda: scipy_loop(ts, ys),
            "padded by hand": by_hand,
            "Each of lists": each,
            "the same, compile=True": partial(each, compile=True),
        }
    )
    return f"500 curves of 20 to 200 samples.\n\n{text}", [
        Bar("Unequal lengths, speed against a SciPy loop", loop / ours, 1),
        Bar("Unequal lengths, time against padding by hand", ours / padded, 1.3, at_most=True),
    ]


def sparse_fit(t, ys, start):
    """Fit the amplitudes of all curves and then the lifetimes, with the Jacobian's pattern."""
    count = len(ys)
    blocks = scipy.sparse.kron(scipy.sparse.eye(count), np.ones((len(t), 2)))
    pattern = scipy.sparse.hstack([blocks, np.ones((ys.size, 2))]).tocsr()

    def residuals(p):
        return (lifetimes(t, p[:-2:2, None], p[1:-2:2, None], *p[-2:], np) - ys).ravel()

    p = scipy.optimize.least_squares(
        residuals, start[:2] * count + start[2:], jac_sparsity=pattern, x_scale="jac"
    ).x
    return np.hstack([p[:-2].reshape(count, 2), np.tile(p[-2:], (count, 1))])


def shared_lifetimes():
    t, start, texts, times = np.linspace(0, 10, 128), [1.0, 1.0, 0.3, 5.0], [], []
    for count in (200, 2000):
        generator = np.random.default_rng(0)
        ys = lifetimes(t, *generator.uniform(0.5, 3, (2, count, 1)), 0.6, 3, np)
        ys += 0.02 * generator.normal(size=ys.shape)
        options = {"shared": ("fast", "slow"), "devices": "cpu"}
        text, medians = compare(
            {
                "SciPy's sparse solver": lambda ys=ys: sparse_fit(t, ys, start),
                "shared": lambda ys=ys, o=options: curve_fit(lifetimes, t, ys, start, **o).x,
            }
        )
        texts.append(f"Two lifetimes shared by {count:,} curves of 128 samples.\n\n{text}")
        times.append(medians)
    (sparse, few), (_, many) = times
    return "\n\n".join(texts), [
        Bar("Shared lifetimes, speed against SciPy's sparse solver", sparse / few, 1),
        Bar("Shared lifetimes, time for ten times the curves", many / few, 12, at_most=True),
    ]


def numpy_model():
    t = np.linspace(0, 4, 64)
    ys = np.array(decays([t] * 1000))
    text, (loop, ours, _) = compare(
        {
            "a SciPy loop": lambda: scipy_loop([t] * 1000, ys),
            "the same model": lambda: curve_fit(numpy_decay, t, ys, START).x,
            "the model in torch": lambda: curve_fit(decay, t, ys, START, devices="cpu").x,
        }
    )
    bar = Bar("A model in NumPy, speed against a SciPy loop", loop / ours, 1)
    return f"1,000 curves of 64 samples.\n\n{text}", [bar]


WORKLOADS = {"unequal": unequal_lengths, "shared": shared_lifetimes, "numpy": numpy_model}

if __name__ == "__main__":
    torch.set_num_threads(1)
    _, names, _ = begin("curve_fits", "Curve fits", list(WORKLOADS), list(WORKLOADS), "nothing")
    with threadpool_limits(1):  # An idle thread of BLAS spins, and would count as process time.
        print_sections(names, lambda name: WORKLOADS[name]())
