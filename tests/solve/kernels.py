"""Get at the kernel of a solve, and at the tensor path beside it."""

from unittest import mock

import torch

from branchpar import least_squares
from branchpar.solve import run
from branchpar.solve.function import batched

IN_A_KERNEL = "compiled into one kernel"


def in_a_kernel(solve, *args, **options):
    with mock.patch.object(run, "LEAST_FOR_A_KERNEL", 1):
        fit = solve(*args, **options)
    assert all(IN_A_KERNEL in note for note in fit.notes if "Ran on" in note), fit.notes
    return fit


def both_paths(solve, *args, **options):
    return in_a_kernel(solve, *args, **options), solve(*args, compile=False, **options)


def evaluations(function, points, args, device, solve=least_squares):
    """Return the function's values and derivatives at some points, by kernel and by tensors."""
    with mock.patch.object(run, "KernelStepper", wraps=run.KernelStepper) as made:
        in_a_kernel(solve, function, points[0], args, max_steps=0, devices=device)
    task, kernel, device = made.call_args.args
    inputs_by_row = [
        rows.expand(len(points), *rows.shape[1:]) for rows in task.load(slice(0, 1), device)
    ]
    inputs = task.merge(list(map(torch.Tensor.contiguous, inputs_by_row)), task.load(None, device))
    ways = kernel.evaluate, batched.batch(task, device).evaluate
    return [[result.cpu() for result in way(points.to(device), *inputs)] for way in ways]


def assert_same_bits(fit, expected, rows=slice(None)):
    for name in ("x", "cost", "status", "steps"):
        torch.testing.assert_close(
            getattr(fit, name)[rows], getattr(expected, name), rtol=0, atol=0, equal_nan=True
        )
