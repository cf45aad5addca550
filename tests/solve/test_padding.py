"""Problems of unequal length are one batch only where that changes no result."""

import numpy as np
import pytest
import scipy.optimize
import torch

from branchpar import Each, curve_fit, least_squares
from branchpar.solve import padding
from tests.curves import START, T, agrees, close, curves, decay, scipys

pytestmark = pytest.mark.real_devices
LENGTHS = 24, 11, 17, 11


def ragged(rows):
    return [row[:length] for row, length in zip(rows, LENGTHS, strict=True)]


@pytest.mark.parametrize(
    ("residual", "is_padded"),
    [
        (decay, True),
        (lambda p, t, y: decay(p, t, y).cumsum(0), True),
        (lambda p, t, y: decay(p, t - t.mean(), y), False),
        (lambda p, t, y: decay(p, t, y) / len(t), False),
        (lambda p, t, y: decay(p, t, y).flip(0), False),
        (lambda p, t, y: decay(p, t, y)[1:], False),
        # Neither the start nor the shortest problem shows these.
        (lambda p, t, y: decay(p, t, y) + (p[2] - 0.05).relu() * t.mean(), False),
        (lambda p, t, y: decay(p, t, y) * (2 if len(t) == 17 else 1), False),
    ],
)
def test_each_problem_gets_its_own_result(residual, is_padded, device):
    ts, ys = ragged([T] * 4), ragged(curves(4))
    fit = least_squares(residual, START, (Each(ts), Each(ys)), devices=device)
    expected = [scipys([y], t, function=residual)[0] for t, y in zip(ts, ys, strict=True)]
    agrees(fit, expected, rtol=1e-5, atol=1e-6)
    assert ("Padded" in fit.notes[-1]) == is_padded
    assert fit.dof.tolist() == (~fit.fun.isnan()).sum(1).sub(3).tolist()


@pytest.mark.parametrize("lib", [torch, np])
def test_sigma_gaps_and_names(lib):
    def model(t, height, rate, floor, lib=lib):
        return height * lib.exp(-rate * t) + floor

    ts, ys = ragged([T.numpy()] * 4), ragged(curves(4).numpy())
    sigmas, ys[2][-1] = [1 + t for t in ts], np.nan
    t, y, sigma = (dict(zip("abcd", values, strict=True)) for values in (ts, ys, sigmas))
    backwards = dict(reversed(sigma.items()))
    fit = curve_fit(model, Each(t), Each(y), START, Each(backwards), nan_policy="omit")
    assert any("Padded" in note for note in fit.notes) and fit.names == tuple("abcd")
    for row, name in enumerate("abcd"):
        data = t[name], y[name], START, sigma[name]
        x, covariance = scipy.optimize.curve_fit(
            lambda *p: model(*p, np), *data, nan_policy="omit", ftol=1e-14
        )
        close(fit.x[row], x, 1e-5, 1e-6)
        close(fit.covariance[row], covariance, 1e-3)


@pytest.mark.parametrize(
    "term", [torch.mean, lambda t: 9 / len(t), lambda t: t[-2], lambda t: t.flip(0)]
)
def test_a_term_that_acts_in_only_one_of_many_problems(term, device):
    def residual(p, t, y, weight):
        return decay(p, t, y) + weight * term(t)

    ts, weights = [T[: 12 + 12 * (row % 2)] for row in range(100)], np.zeros(100)
    ys, weights[2] = [y[: len(t)] for t, y in zip(ts, curves(100), strict=True)], 0.1
    fit = least_squares(residual, START, (Each(ts), Each(ys), Each(weights)), devices=device)
    (expected,) = scipys(ys[2:3], ts[2], function=lambda *args: residual(*args, 0.1))
    close(fit.x[2], expected.x, 1e-5)


def test_an_elementwise_model_needs_no_check_of_each_curve(monkeypatch):
    def model(t, height, rate, floor):
        return height * torch.exp(-rate * t) + torch.where(t > 9, 1 / (1 + t**2), floor)

    monkeypatch.delattr(padding._Padding, "is_exact_for")
    fit = curve_fit(model, Each(ragged([T] * 4)), Each(ragged(curves(4))), START)
    assert "Padded" in fit.notes[-1]
