"""Gradients through a solve, against differences of solves."""

from functools import partial

import pytest
import torch

from branchpar import Each, FallbackWarning, curve_fit, least_squares, minimize
from tests.curves import START, T, close, curves, decay, squares

pytestmark = pytest.mark.real_devices
TIGHT = {"differentiable": True, "ftol": 0, "xtol": 1e-13}


def with_curve_fit(start, args, **options):
    def model(t, height, rate, floor):
        return decay([height, rate, floor], t, 0)

    return curve_fit(model, args[0], args[1].values, start, **options)


SOLVERS = {
    "least_squares": partial(least_squares, decay, loss="soft_l1", f_scale=0.1, sigma=1 + T),
    "minimize": partial(minimize, squares),
    "curve_fit": with_curve_fit,
    "counts": partial(with_curve_fit, noise="poisson"),
}


@pytest.mark.parametrize("is_bounded", [False, True])
@pytest.mark.parametrize("solver", SOLVERS)
def test_gradcheck(solver, is_bounded, device):
    bounds = (0, [9, 0.6, 9]) if is_bounded else None

    def solve(t, ys):
        fit = SOLVERS[solver]([1, 0.5, 0.1], (t, Each(ys)), bounds=bounds, devices=device, **TIGHT)
        assert fit.success.all() and fit.at_bound[:, 1].all() == is_bounded
        return fit.x, fit.cost

    given = [own.to(device, copy=True).requires_grad_() for own in (T, curves(2, noise=0.1) + 1)]
    assert torch.autograd.gradcheck(solve, given, eps=1e-4, fast_mode=True, nondet_tol=1e-12)


def test_a_failed_problem_has_no_gradient_and_spoils_no_other():
    def gradients(ys):
        t, ys = T.clone().requires_grad_(), ys.clone().requires_grad_()
        fit = least_squares(decay, START, (t, Each(ys)), differentiable=True)
        return torch.autograd.grad(fit.x.sum() + fit.cost.sum(), [t, ys])

    ys = curves(3)
    ys[1, 4] = torch.nan
    (by_t, by_ys), expected = gradients(ys), gradients(ys[::2])
    close(by_t, expected[0])
    close(by_ys[::2], expected[1])
    assert not by_ys[1].any() and not any(own.any() for own in gradients(ys[1:2]))


def test_ragged_data_closures_and_functions_that_are_not_batched():
    ys = [torch.randn(n, dtype=torch.float64, requires_grad=True) for n in (2, 3, 2)]
    scale = torch.tensor(2.0, dtype=torch.float64, requires_grad=True)
    with pytest.warns(FallbackWarning, match="one problem at a time"):
        fit = least_squares(
            lambda p, y: p - y * scale if p[0] < 99 else p, [0.0], Each(ys), differentiable=True
        )
    expected = torch.stack([(y * scale).mean() for y in ys]).sum()
    for pair in zip(
        *(torch.autograd.grad(own, [scale, *ys]) for own in (fit.x.sum(), expected)), strict=True
    ):
        close(*pair)


def test_without_it_an_argument_that_needs_a_gradient_gets_a_warning():
    y = curves(1)[0].requires_grad_()
    with pytest.warns(UserWarning, match="differentiable=True"):
        assert not least_squares(decay, START, (T, y)).x.requires_grad


def test_a_second_derivative_is_refused():
    y = curves(1)[0].requires_grad_()
    x = least_squares(decay, START, (T, y), differentiable=True).x
    (gradient,) = torch.autograd.grad(x.square().sum(), y, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        gradient.sum().backward()


def gradient_by_y(model, t, y, start, **options):
    y = y.clone().requires_grad_()
    fit = curve_fit(model, t, y, start, differentiable=True, **options)
    return torch.autograd.grad(fit.x.sum(), y)[0]


@pytest.mark.parametrize("loss", ["linear", "soft_l1"])
def test_a_gap_in_xdata_spoils_no_gradient(loss, device):
    def model(t, *p):
        return decay(p, t, 0)

    t, ys, is_kept = T.clone(), curves(2, noise=0.1), torch.arange(len(T)) != 3
    t[3], options = torch.nan, {"loss": loss, "f_scale": 0.1, "devices": device}
    found = gradient_by_y(model, t, ys, START, nan_policy="omit", **options)
    close(found[:, is_kept], gradient_by_y(model, T[is_kept], ys[:, is_kept], START, **options))
    assert not found[:, 3].any()


def test_second_derivatives_that_are_not_finite_get_a_warning():
    def model(t, tau, power):
        return torch.exp(-((t / tau) ** power))

    y = model(T, 0.7, 1.3) + 0.01 * torch.sin(9 * T)
    with pytest.warns(FallbackWarning, match="second derivatives"):
        found = gradient_by_y(model, T, y, [0.75, 1.25])
    close(found, gradient_by_y(model, T + 1e-14, y, [0.75, 1.25]))
    c = torch.zeros(1, requires_grad=True)
    with pytest.warns(FallbackWarning, match="gradients will be NaN"):
        minimize(lambda x, c: (x.square() + (c * x).pow(1.5)).sum(), [0.0], c, differentiable=True)


def test_a_covariance_gets_a_gradient_and_a_bound_a_warning():
    y = curves(1, noise=0.1)[0]

    def solve(share, **options):
        sigma = share ** (T - T[:, None]).abs()
        return least_squares(decay, START, (T, y), sigma=sigma, **TIGHT | options).x

    share = torch.tensor(0.01, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(solve, share, eps=1e-5)
    with pytest.warns(UserWarning, match="differentiable=True"):
        solve(share, differentiable=False)
    with pytest.warns(UserWarning, match="bounds has a tensor"):
        solve(share, bounds=(share - 1, None))
