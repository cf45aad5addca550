"""Calls that were written for SciPy's curve_fit, made as they are."""

import math
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.special
import torch

from branchpar import Each, curve_fit
from tests.curves import close

pytestmark = pytest.mark.real_devices
X = np.linspace(0, 4, 50)
GRID = np.meshgrid(X[:10], X[::10])
BACKGROUND = np.cos(3 * X)


def func(x, a, b, c):
    return a * np.exp(-b * x) + c


def noisy(values, count=3):
    return values + 0.02 * np.random.default_rng(0).normal(size=(count, len(values)))


def as_in_scipy(f, x, ys, *arguments, **options):
    fit = curve_fit(f, x, ys, *arguments, **options)
    assert fit.success.all(), fit
    for row, y in enumerate(ys):
        own_x, tight = x[row] if isinstance(x, Each) else x, {"ftol": 1e-14, "xtol": 1e-14}
        p, covariance = scipy.optimize.curve_fit(f, own_x, y, *arguments, **options | tight)
        close(fit.x[row], p, 1e-5, 1e-6)
        close(fit.stderr[row], np.diag(covariance) ** 0.5, 1e-3)
    return fit


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        ((), {}),
        ((), {"bounds": (0, [3.0, 1.0, 0.5])}),
        ((), {"bounds": np.array([[0, 0, 0], [3, 1, 0.5]]), "method": "dogbox", "max_nfev": 999}),
        (([2, 1, 0], 0.1 + X, True, True, (-9, 9), "trf", "3-point"), {"x_scale": [9, 1, 1]}),
        ((), {"nan_policy": None, "maxfev": 5000, "full_output": False, "epsfcn": 1e-12}),
        ((), {"method": "trf", "loss": "soft_l1", "f_scale": 0.02}),
    ],
)
def test_scipys_arguments(arguments, options):
    as_in_scipy(func, X, noisy(func(X, 2.5, 1.3, 0.5)), *arguments, **options)


@pytest.mark.parametrize("options", [{"x_scale": [1000, 1, 1]}, {"diag": [1e-3, 1, 1]}])
def test_scales_lead_to_parameters_of_very_different_sizes(options):
    fit = curve_fit(func, X, func(X, 500000, 0.01, 15), **options)
    assert fit.success
    close(fit.x, [500000, 0.01, 15], 1e-5)
    for wrong, message in (([1, 1], "one for each"), ([1, 0, 1], "positive")):
        with pytest.raises(ValueError, match=message):
            curve_fit(func, X, X, **dict.fromkeys(options, wrong))


def test_redundant_parameters_and_too_few_evaluations():
    y = noisy(func(X, 2.5, 1.3, 0.5))
    fit, plain = curve_fit(lambda x, a, b, c, d: func(x, a * d, b, c), X, y), curve_fit(func, X, y)
    assert fit.success.all() and (fit.stderr[:, [0, 3]] > 1e4).all()
    close(fit["a"] * fit["d"], plain["a"])
    assert not curve_fit(func, X, y, maxfev=1).success.any()


MODELS = {
    "a default": (lambda x, a, tau=1.0: a * np.exp(-x / tau), X, True),
    "Voigt": (lambda x, a, b: scipy.special.voigt_profile(x - 2, a / 4, b / 4), X, True),
    "interp": (lambda x, a, b: a * np.interp(x - b, X, BACKGROUND), X, True),
    "closure": (lambda x, a, b: BACKGROUND * a + b * x, X, True),
    "Each of pairs": (lambda x, a, b: a * np.sin(x[0]) + b * x[1], Each([(X, X**2)] * 3), True),
    "Each xdata": (lambda x, a, b: np.sin(a * x / 4) + b, Each(X * [[1], [1.01], [0.99]]), True),
    "math": (lambda x, a, b: math.exp(a) * x + b, X, False),
    "if": (lambda x, a, b: np.sqrt(x) * a + (b if b > 0 else -b), X, False),
    "mixes curves": (lambda x, a, b: a * np.exp(-b * x) / np.exp(-b * x).mean(), X, False),
    "meshgrids": (lambda xy, a, b: (a * np.cos(xy[0]) + b * xy[1]).ravel(), tuple(GRID), False),
    "stacked": (lambda x, a, b: x.T @ [a, b], (X, X**2), False),
    "dict": (lambda x, a, b: a * x["t"] + b * x["u"], {"t": X, "u": BACKGROUND, "n": "A"}, None),
    "frame": (lambda x, a, b: a * x.t + b * x["u"], pd.DataFrame({"t": X, "u": X**2}), False),
    "object": (lambda x, a, b: a * x.t + b, SimpleNamespace(t=X), True),
    "None": (lambda _, a, b: a * X + b, None, True),
    "twice as long": (lambda x, a, b: np.hstack([a * x, b + a * x]), X, True),
}


@pytest.mark.parametrize("name", MODELS)
def test_models_and_xdata(name):
    f, x, broadcasts = MODELS[name]
    first = np.array(x[0] if isinstance(x, Each) else x) if isinstance(x, Each | tuple) else x
    fit = as_in_scipy(f, x, noisy(np.array(f(first, 1.2, 0.9))))
    notes = " ".join(fit.notes)
    assert ("In torch it would be faster" in notes) == (broadcasts is not None)
    assert ("many curves at once" in notes) == bool(broadcasts)


def test_omitted_samples():
    x, ys = np.stack([X, X**2]), noisy(X)
    x[1, 3], ys[1, 7] = np.nan, np.nan
    as_in_scipy(lambda x, a, b: x.T @ [a, b], x, ys, nan_policy="omit")
    with pytest.raises(ValueError, match="masked_invalid"):
        curve_fit(lambda x, a, b: a * (x - x.mean()) + b, X, ys, nan_policy="omit")


def test_a_model_that_mixes_torch_and_numpy(device):
    def f(x, a, b, lib=torch):
        return BACKGROUND * lib.exp(-a * x) + scipy.special.erf(x / b) - BACKGROUND

    def in_numpy(x, a, b):
        return f(x, a, b, np)

    ys = noisy(in_numpy(X, 1.2, 0.9))
    fit = curve_fit(f, X, torch.tensor(ys, device=device), devices=device)
    close(fit.x, [scipy.optimize.curve_fit(in_numpy, X, y)[0] for y in ys], 1e-5)
    assert "many curves at once" in fit.notes[-1]


def test_differences_stay_within_each_curves_bounds():
    def f(x, a, b):
        assert np.all(b >= 0.5) and np.all(a == 2)
        return a * np.exp(-b * x)

    ys, lowest = noisy(f(X, 2, 0.6)), [0.5, 0.7, 0.8]
    fit = curve_fit(f, X, ys, [2, 1], bounds=([2, Each(lowest)], [2, 1]))
    close(
        fit["b"],
        [scipy.optimize.curve_fit(lambda x, b: func(x, 2, b, 0), X, ys[0])[0][0], 0.7, 0.8],
    )
    assert (
        curve_fit(f, X, noisy(2 * np.exp(-X / 9)), bounds=([2, 0.5], [2, 1])).at_bound[:, 1].all()
    )


def test_steps_suit_an_origin_and_a_parameter_near_zero():
    def peak(x, height, centre, floor, lib=np):
        return height * lib.exp(-((x - centre) ** 2) * 4) + floor

    x, start = 1e6 + X, [1, 1e6 + 1.8, 1e-30]
    ys = noisy(peak(x, 2, 1e6 + 2, 0.1))
    fit, exact = (curve_fit(f, x, ys, start) for f in (peak, lambda *p: peak(*p, torch)))
    assert fit.success.all()
    close(fit.x, exact.x, 0, 1e-6)
    close(fit.stderr, exact.stderr, 1e-6, 0)


def test_gradients_through_a_model_in_numpy():
    ys, gradients = torch.tensor(noisy(func(X, 2.5, 1.3, 0.5)), requires_grad=True), []
    for f in (func, lambda x, a, b, c: a * torch.exp(-b * x) + c):
        fit = curve_fit(f, X, ys, differentiable=True)
        gradients += torch.autograd.grad(fit["b"].sum(), ys)
    close(*gradients, 1e-4, 1e-6)
    x = torch.tensor(X, requires_grad=True)
    with pytest.raises(RuntimeError, match="no gradient by xdata"):
        curve_fit(func, x, ys, differentiable=True).x.sum().backward()
