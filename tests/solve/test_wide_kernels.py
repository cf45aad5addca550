"""Least squares with over 12 unknowns in kernels, against SciPy and the tensor path."""

import numpy as np
import pytest
import scipy.optimize
import torch

from branchpar import Each, Status, least_squares
from branchpar.solve import run
from branchpar.solve.kernel import launch
from tests.curves import close
from tests.solve.kernels import assert_same_bits, both_paths, in_a_kernel

pytestmark = pytest.mark.real_devices
TIGHT = dict.fromkeys(["xtol", "ftol", "gtol"], 1e-14)


def peaks(p, t, y, lib=torch):
    return sum(p[k] * lib.exp(-((t - p[k + 1]) ** 2)) for k in range(0, len(p), 2)) - y


def spectra(unknowns, count=3, dtype=torch.float64):
    """Each peak's tail takes every size down to an underflow, somewhere."""
    t, start = torch.linspace(0, 2 * unknowns, 6 * unknowns).double(), torch.ones(unknowns).double()
    start[1::2] = torch.arange(2, 2 * unknowns, 4)
    ys = peaks(start + 0.1 * torch.randn(unknowns), t, 0.01 * torch.randn(count, len(t)))
    return start.to(dtype), t.to(dtype), ys.to(dtype)


def scipys(residual, start, t, ys, **options):
    calls = [(t.double().numpy(), y, np) for y in ys.double().numpy()]
    fits = [
        scipy.optimize.least_squares(residual, start.double(), args=args, **TIGHT, **options)
        for args in calls
    ]
    return np.array([fit.x for fit in fits])


def test_bounds_and_a_robust_loss(device):
    start, t, ys = spectra(14)
    ys[:, 7] += 0.5
    options = {"bounds": ((start - 1).numpy(), (start + 0.05).numpy()), "loss": "soft_l1"}
    fit = in_a_kernel(least_squares, peaks, start, (t, Each(ys)), devices=device, **options)
    close(fit.x, scipys(peaks, start, t, ys, **options), 1e-6)
    assert fit.success.all() and fit.at_bound.any()


@pytest.mark.parametrize(("unknowns", "dtype"), [(34, torch.float64), (16, torch.float32)])
def test_a_problem_does_not_depend_on_others_or_on_the_launches(
    unknowns, dtype, device, monkeypatch
):
    start, t, ys = spectra(unknowns, 5, dtype)
    ys[1, 3], ys[3, 3] = torch.nan, torch.inf
    whole = in_a_kernel(least_squares, peaks, start, (t, Each(ys)), devices=device)
    assert whole.success[::2].all() and (whole.status[1::2] == Status.NOT_FINITE).all()
    tolerance = 1e-7 if dtype is torch.float64 else 1e-4
    close(whole.x[::2].double(), scipys(peaks, start, t, ys[::2]), tolerance)
    monkeypatch.setattr(launch.SolverKernel, "burst", lambda *_: 2)
    apart = in_a_kernel(least_squares, peaks, start, (t, Each(ys[::2])), devices=device)
    assert_same_bits(whole, apart, slice(None, None, 2))


def test_fewer_samples_than_unknowns_of_which_the_first_have_no_effect(device):
    def residual(p, y):
        return p[8:13] + p[13] ** 3 - y

    ys = torch.randn(2, 5).double()
    for fit in both_paths(
        least_squares, residual, torch.ones(14).double(), Each(ys), devices=device
    ):
        assert fit.success.all() and fit.fun.abs().max() < 1e-12 and (fit.x[:, :8] == 1).all()


def test_a_saddle_is_no_success(device):
    def residual(p):
        return torch.cat([p[:1] ** 2 + 0.1 * p[:1] * p[1:2] - 1, 0.1 * p[:1], p[1:]])

    start = torch.zeros(13).double()
    fit = in_a_kernel(least_squares, residual, start, devices=device)
    expected = scipy.optimize.least_squares(lambda p: residual(torch.tensor(p)), start + 1, **TIGHT)
    assert fit.success and fit.cost == pytest.approx(expected.cost, rel=1e-9)


@pytest.mark.parametrize("unknowns", [20, pytest.param(130, marks=pytest.mark.gpus(1))])
def test_the_update_is_a_kernel_where_the_function_cannot_be(unknowns, device, monkeypatch):
    def residual(p, t, y, lib=torch):
        return lib.fft.irfft(lib.fft.rfft(lib.tanh(p), 2 * unknowns) * t) - y

    monkeypatch.setattr(run, "LEAST_FOR_A_KERNEL", 1)
    t, start = torch.linspace(1, 0.5, unknowns + 1).double(), torch.zeros(unknowns).double()
    ys = residual(0.5 * torch.randn(unknowns).double(), t, 0.01 * torch.randn(3, 2 * unknowns))
    fit = least_squares(residual, start, (t, Each(ys)), devices=device)
    assert "update as one kernel" in fit.notes[0] and fit.success.all(), fit.notes
    close(fit.x, scipys(residual, start, t, ys), 1e-6, 1e-7)
