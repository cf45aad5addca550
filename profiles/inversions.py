"""Benchmarks of least_squares and minimize. Run `python -m profiles.inversions`."""

import itertools
from functools import partial

import numpy as np
import scipy.optimize
import torch
from torch import nn

from branchpar import Each, least_squares, minimize
from branchpar.solve import batched

from . import inverse_problems as problems
from . import nist
from .harness import Bar, Contender, bars_table, begin, markdown, measure, table
from .inverse_problems import ADAM_STEPS, RATE, START, WIDTH, curve, curves, misfit, wide

COMPILED, PEER = "compile=True", "optimistix"


def compare(ways, device, scaled=None, rounds=7):
    """``scaled`` says by name how many times as many problems a contender stands for."""
    contenders = [Contender(name, lambda way=way: way, checked=False) for name, way in ways.items()]
    options = {"warm_up": 2, "rounds": rounds, "round_seconds": 0.02, "start_once": True}
    results = measure(contenders, device, **options)
    for name, factor in (scaled or {}).items():
        results[name].times = [time * factor for time in results[name].times]
        results[name].first_call *= factor
    print(table(results, "call"))
    return results, lambda name, other: results[name].median / results[other].median


def on_host(values):
    return values.cpu() if isinstance(values, torch.Tensor) else torch.tensor(np.array(values))


def check_errors(found, truth):
    """Print each contender's median error. On the problems that all solve, they must agree."""
    errors = {name: (on_host(x) - truth[: len(x)].cpu()).abs() for name, x in found.items()}
    common = [own[: min(map(len, errors.values()))].median() for own in errors.values()]
    assert max(common) < 1.01 * min(common), common
    shown = "; ".join(f"{name} {own.median():.5f}" for name, own in errors.items())
    print(f"\nMedian error: {shown}.")


def fit(t, ys, **options):
    return least_squares(curve, START, (t, Each(ys)), devices=ys.device, **options).x


def first_calls(device, with_peers):
    t, ys, truth = curves(device, 10_000)
    torch.func.jacfwd(torch.func.grad(lambda x: (2 * x.sin()).sum()))(t[:3])

    def anew():
        batched._kept.clear()
        return fit(t, ys)

    ways = {
        "SciPy, from 500": partial(problems.scipy_curves, t, ys[:500]),
        "a new function": anew,
        "a known function": partial(fit, t, ys),
    }
    results, time = compare(ways, device, {"SciPy, from 500": 20}, rounds=3)
    check_errors({name: way() for name, way in ways.items()}, truth)
    limit = 20 if device.type == "cuda" else 15
    very_first = results["SciPy, from 500"].median / results["a new function"].first_call
    print(f"The very first call of the process was {very_first:.1f} times as fast as SciPy.")
    return [Bar("A new function, speed against SciPy", time(*list(ways)[:2]), limit)]


def repeated_calls(count, device, with_peers):
    data = [curves(device, count, seed) for seed in range(3)]
    t, datasets = data[0][0], [ys for _, ys, _ in data]
    solvers = {PEER: problems.with_optimistix(t, datasets)} if with_peers else {}
    solvers["defaults"] = lambda number: fit(t, datasets[number])
    solvers[COMPILED] = lambda number: fit(t, datasets[number], compile=True)

    def in_turns(solve):
        numbers = itertools.cycle(range(len(data)))
        return lambda: solve(next(numbers))

    _, time = compare({name: in_turns(solve) for name, solve in solvers.items()}, device, rounds=11)
    check_errors({name: solve(0) for name, solve in solvers.items()}, data[0][2])
    what = f"{count:,} curves compiled, speed against optimistix"
    return [Bar(what, time(PEER, COMPILED), 3)] if with_peers else []


def scaling(device, with_peers):
    few = 200_000 if device.type == "cuda" else 10_000
    t, ys, _ = curves(device, 10 * few)
    ways = {f"{count:,} curves": partial(fit, t, ys[:count]) for count in (few, 10 * few)}
    _, time = compare(ways, device, rounds=3)
    return [Bar("Ten times the curves, time", time(*list(ways)[::-1]), 11, True)]


def wide_adam(device, with_peers):
    blur, ys = wide(device, 4096, torch.float32)
    options = {"method": "adam", "lr": RATE, "steps": ADAM_STEPS, "devices": device}
    modules = [nn.ParameterDict({"x": ys.new_zeros(WIDTH)}) for _ in ys]

    def with_modules():
        with torch.no_grad():
            torch._foreach_zero_([module["x"] for module in modules])
        found = minimize(lambda m, y: misfit(m["x"], blur, y), Each(modules), Each(ys), **options)
        return found.x["x"]

    ways = {
        "the loop, from 16": partial(problems.adam_loop, blur, ys[:16]),
        "minimize": lambda: minimize(misfit, ys.new_zeros(WIDTH), (blur, Each(ys)), **options).x,
        "minimize, Each of modules": with_modules,
    }
    _, time = compare(ways, device, {"the loop, from 16": 256}, rounds=3)
    expected, *others = (way() for way in ways.values())
    for x in others:
        # Adam divides by the gradient's size, which magnifies rounding where that is near 0.
        assert (x[:16] - expected).abs().quantile(0.99) < 1e-5
    return [Bar("Wide, 20 Adam steps, speed against the loop", time(*list(ways)[:2]), 2000)]


def wide_lbfgs(device, with_peers):
    blur, ys = wide(device, 4096, torch.float64)

    def ours(**options):
        return minimize(
            misfit, ys.new_zeros(WIDTH), (blur, Each(ys)), devices=device, **options
        ).cost

    best, scipys = ours().cpu(), problems.scipy_wide(blur, ys[:16])
    errors = {"defaults against SciPy, on 16": (best[:16] / scipys - 1).abs().max()}
    ways = {}
    if with_peers:
        optax = problems.with_optax(blur, ys)
        fewest = next(n for n in range(12, 60) if (on_host(optax(n)) / best).max() < 1 + 1e-6)
        ways[f"optax, {fewest} iterations"] = partial(optax, fewest)
    # Both are stopped as early as the accuracy allows.
    ftol = next(f for f in (1e-6, 1e-7, 1e-8) if (ours(ftol=f).cpu() / best).max() < 1 + 1e-6)
    ways |= {"defaults": ours, f"ftol={ftol}": partial(ours, ftol=ftol)}
    ways[f"ftol={ftol}, {COMPILED}"] = partial(ours, ftol=ftol, compile=True)
    _, time = compare(ways, device, rounds=5)
    for name in [name for name in ways if name != "defaults"]:
        errors[f"{name} against defaults"] = (on_host(ways[name]()) / best - 1).abs().max()
    assert max(errors.values()) < 1e-6, errors
    shown = "; ".join(f"{name} {error:.1e}" for name, error in errors.items())
    print(f"\nLargest relative difference in cost: {shown}.")
    what = "Wide, L-BFGS to 1e-6, compiled, time against optax"
    return [Bar(what, time(list(ways)[-1], next(iter(ways))), 1, True)] if with_peers else []


def certified(device, with_peers):
    if not nist.FOLDER:
        print("Not run: BRANCHPAR_NIST does not name the folder of NIST's files.")
        return []

    def scipys(problem, exact=False, max_steps=None, **tolerances):
        data = torch.from_numpy(problem.x), torch.from_numpy(problem.y)

        def residual(b):
            return problem.residual(torch.from_numpy(b), *data).numpy()

        def jacobian(b):
            return torch.func.jacrev(problem.residual)(torch.from_numpy(b), *data).numpy()

        options = {"jac": jacobian if exact else "2-point", "max_nfev": max_steps, **tolerances}
        with np.errstate(all="ignore"):
            return [
                scipy.optimize.least_squares(residual, x0, **options).x for x0 in problem.starts
            ]

    def ours(problem, **options):
        return least_squares(
            problem.residual,
            Each(problem.starts),
            (problem.x, problem.y),
            devices=device,
            **options,
        ).x

    tight = {"xtol": 1e-15, "ftol": 1e-15, "gtol": 1e-15, "max_steps": 10_000}
    ways = {
        "SciPy": scipys,
        "SciPy, tight": partial(scipys, **tight),
        "SciPy, exact Jacobian": partial(scipys, exact=True),
        "SciPy, exact Jacobian, tight": partial(scipys, exact=True, **tight),
        "defaults": ours,
        "tight": partial(ours, **tight),
    }
    every = list(map(nist.read, nist.MODELS))
    digits = {
        n: np.ravel([nist.digits(way(p), p.certified) for p in every]) for n, way in ways.items()
    }
    rows = [[name, str((own >= 4).sum()), f"{own.mean():.2f}"] for name, own in digits.items()]
    print(markdown(["", "runs of 54 right to 4 digits", "mean digits"], rows))
    return [
        Bar("NIST, defaults, runs right", (digits["defaults"] >= 4).sum(), 52, unit=""),
        Bar("NIST, tight, runs right", (digits["tight"] >= 4).sum(), 53, unit=""),
        Bar("NIST, tight, mean digits", digits["tight"].mean(), 9.4, unit=""),
    ]


WORKLOADS = {
    "first-calls": first_calls,
    "curves-10000": partial(repeated_calls, 10_000),
    "curves-100000": partial(repeated_calls, 100_000),
    "scaling": scaling,
    "wide-adam": wide_adam,
    "wide-lbfgs": wide_lbfgs,
    "nist": certified,
}


def main():
    on_gpu, on_cpu = list(WORKLOADS)[:-1], ["first-calls", "scaling", "nist"]
    device, chosen, with_peers = begin("inversions", "Inversions", on_gpu, on_cpu, "JAX")
    bars = []
    for name in chosen:
        print(f"\n## {name}\n", flush=True)
        bars += WORKLOADS[name](device, with_peers)
    if bars:
        print(f"\n## Bars\n\n{bars_table(bars)}")


if __name__ == "__main__":
    main()
