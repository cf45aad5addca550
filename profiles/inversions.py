"""Benchmarks of least_squares and minimize. Run `python -m profiles.inversions`."""

import itertools
import os
import subprocess
import sys
import tempfile
import warnings
from functools import partial

import numpy as np
import scipy.optimize
import torch
from torch import nn

from branchpar import Each, FallbackWarning, least_squares, minimize

from . import inverse_problems as problems
from . import mgh, nist
from .harness import Bar, Contender, begin, markdown, measure, print_bars, table
from .inverse_problems import ADAM_STEPS, RATE, START, WIDTH, curve, curves, misfit, wide

TENSORS, PEER = "compile=False", "optimistix"
FIRST_CALLS = [(name, "least_squares") for name in ("curves", "IVIM", "peaks", "RK4")]
FIRST_CALLS.append(("curves", "minimize"))
FIRST_CALL = """
import sys, time, torch
from branchpar import Each, least_squares, minimize
from profiles.inverse_problems import MODELS, simulated

residual, _, start, options = MODELS[sys.argv[1]]
t, ys, _ = simulated(sys.argv[1], torch.device(sys.argv[2]), 10_000)
ys.sum().item()
is_scalar = sys.argv[3] == "minimize"
solve = minimize if is_scalar else least_squares
function = (lambda *args: residual(*args).square().sum()) if is_scalar else residual
began = time.perf_counter()
fit = solve(function, start, (t, Each(ys)), devices=ys.device, **options)
print(time.perf_counter() - began)
assert "one kernel" in fit.notes[0] and fit.success.float().mean() > 0.99, fit
"""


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
    """Each is a process of its own, and includes the parts of torch that tracing imports."""
    seconds = {}
    with tempfile.TemporaryDirectory() as folder:
        # NVRTC has a cache of its own.
        environment = os.environ | {"BRANCHPAR_CACHE": folder, "CUDA_CACHE_PATH": folder}
        for name, solver in FIRST_CALLS:
            command = [sys.executable, "-c", FIRST_CALL, name, str(device), solver]
            both = [float(subprocess.check_output(command, env=environment)) for _ in "ab"]
            seconds[f"{name}, {solver}"] = both
    rows = [[name, *(f"{own:.2f}" for own in both)] for name, both in seconds.items()]
    print(markdown(["10,000 problems", "s, empty cache", "s, a later process"], rows))
    first, later = seconds["curves, least_squares"]
    return [
        Bar("The first call with a new function", first, 5, True, unit=" s"),
        Bar("The same in a later process", later, 1, True, unit=" s"),
    ]


def against_scipy(device, with_peers):
    t, ys, truth = curves(device, 10_000)
    ways = {
        "SciPy, from 500": partial(problems.scipy_curves, t, ys[:500]),
        "defaults": partial(fit, t, ys),
        TENSORS: partial(fit, t, ys, compile=False),
    }
    _, time = compare(ways, device, {"SciPy, from 500": 20}, rounds=5)
    check_errors({name: way() for name, way in ways.items()}, truth)
    return [Bar("10,000 curves, speed against a SciPy loop", time(*list(ways)[:2]), 150)]


def models(device, with_peers):
    count, bars = 1_000_000 if device.type == "cuda" else 10_000, []
    for name, (residual, _, start, options) in problems.MODELS.items():
        t, ys, truth = problems.simulated(name, device, 10_000 if name == "RK4" else count)
        solve = partial(least_squares, residual, start, (t, Each(ys)), devices=device, **options)
        ways = {TENSORS: lambda s=solve: s(compile=False).x, "defaults": lambda s=solve: s().x}
        print(f"{len(ys):,} of {name}:\n")
        _, time = compare(ways, device, rounds=2)
        check_errors({label: way() for label, way in ways.items()}, truth)
        print(flush=True)
        if len(ys) == 1_000_000:
            bars.append(Bar(f"{name}, speed against {TENSORS}", time(*ways), 10))
    return bars


def repeated_calls(count, device, with_peers):
    data = [curves(device, count, seed) for seed in range(3)]
    t, datasets = data[0][0], [ys for _, ys, _ in data]
    solvers = {}
    if with_peers:
        solvers[PEER] = problems.with_optimistix(curve, torch.tensor(START), t, datasets, 1e-4)
    solvers["defaults"] = lambda number: fit(t, datasets[number])
    solvers[TENSORS] = lambda number: fit(t, datasets[number], compile=False)

    def in_turns(solve):
        numbers = itertools.cycle(range(len(data)))
        return lambda: solve(next(numbers))

    _, time = compare({name: in_turns(solve) for name, solve in solvers.items()}, device, rounds=11)
    check_errors({name: solve(0) for name, solve in solvers.items()}, data[0][2])
    what = f"{count:,} curves, speed against optimistix"
    return [Bar(what, time(PEER, "defaults"), 10 if count == 10_000 else 25)] if with_peers else []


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
    ways[TENSORS] = partial(ours, compile=False)
    _, time = compare(ways, device, rounds=5)
    for name in [name for name in ways if name != "defaults"]:
        errors[f"{name} against defaults"] = (on_host(ways[name]()) / best - 1).abs().max()
    assert max(errors.values()) < 1e-6, errors
    shown = "; ".join(f"{name} {error:.1e}" for name, error in errors.items())
    print(f"\nLargest relative difference in cost: {shown}.")
    what = "Wide, L-BFGS with defaults, speed against optax to 1e-6"
    return [Bar(what, time(next(iter(ways)), "defaults"), 1)] if with_peers else []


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
        "kernels": partial(ours, compile=True),
        "kernels, tight": partial(ours, compile=True, **tight),
    }
    every = list(map(nist.read, nist.MODELS))
    digits = {
        n: np.ravel([nist.digits(way(p), p.certified) for p in every]) for n, way in ways.items()
    }
    rows = [[name, str((own >= 4).sum()), f"{own.mean():.2f}"] for name, own in digits.items()]
    print(markdown(["", "runs of 54 right to 4 digits", "mean digits"], rows))
    right = {name: int((own >= 4).sum()) for name, own in digits.items()}
    return [
        *(Bar(f"NIST, {n}, runs right", right[n], 53, unit="") for n in ("defaults", "kernels")),
        *(
            Bar(f"NIST, {n}, runs right", right[n], 54, unit="")
            for n in ("tight", "kernels, tight")
        ),
        *(
            Bar(f"NIST, {n}, mean digits", digits[n].mean(), 9.83, unit="")
            for n in ("tight", "kernels, tight")
        ),
    ]


def more_garbow_hillstrom(device, with_peers):
    def ours(solver, dtype, compile, problem):
        function = (
            problem.residual
            if solver is least_squares
            else lambda x: problem.residual(x).square().sum()
        )
        starts = Each(torch.tensor(mgh.starts(problem), dtype=dtype))
        fit = solver(function, starts, devices=device, compile=compile)
        return zip(fit.x, fit.success.tolist(), strict=True)

    ways = {"SciPy's trf": lambda p: [(mgh.with_scipy(p, start), False) for start in mgh.starts(p)]}
    for solver, dtype, compile in itertools.product(
        (least_squares, minimize), (torch.float64, torch.float32), (False, True)
    ):
        name = f"{solver.__name__}, {str(dtype)[6:]}{', kernels' * compile}"
        ways[name] = partial(ours, solver, dtype, compile)
    counts = {}
    for name, way in ways.items():
        with warnings.catch_warnings(action="ignore", category=FallbackWarning):
            runs = [(p, x, success) for p in mgh.PROBLEMS.values() for x, success in way(p)]
        false = sum(success and mgh.can_be_polished(p, x) for p, x, success in runs)
        counts[name] = (
            sum(mgh.is_solved(p, x) for p, x, _ in runs),
            sum(run[2] for run in runs),
            false,
        )
    rows = [
        [name, *(map(str, own) if own[1] else (str(own[0]), "", ""))]
        for name, own in counts.items()
    ]
    print(markdown(["", "solved, of 105", "successes", "false successes"], rows))
    more = counts["least_squares, float64"][0] - counts["SciPy's trf"][0]
    return [
        Bar("Moré-Garbow-Hillstrom, runs solved beyond trf's", more, 1, unit=""),
        Bar("False successes there", sum(own[2] for own in counts.values()), 0, True, unit=""),
    ]


WORKLOADS = {
    "first-calls": first_calls,
    "scipy": against_scipy,
    "models": models,
    "curves-10000": partial(repeated_calls, 10_000),
    "curves-100000": partial(repeated_calls, 100_000),
    "scaling": scaling,
    "wide-adam": wide_adam,
    "wide-lbfgs": wide_lbfgs,
    "nist": certified,
    "mgh": more_garbow_hillstrom,
}


def main():
    on_gpu = [name for name in WORKLOADS if name not in ("scipy", "mgh")]
    on_cpu = ["first-calls", "scipy", "models", "scaling", "nist", "mgh"]
    device, chosen, with_peers = begin("inversions", "Inversions", on_gpu, on_cpu, "JAX")
    bars = []
    for name in chosen:
        print(f"\n## {name}\n", flush=True)
        bars += WORKLOADS[name](device, with_peers)
    if bars:
        print_bars(bars)


if __name__ == "__main__":
    main()
