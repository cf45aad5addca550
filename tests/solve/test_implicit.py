"""Gradients through a solve, against differences of solves."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch

from branchpar import Each, FallbackWarning, curve_fit, least_squares, minimize
from branchpar.solve import implicit
from tests.curves import START, T, close, curves, decay, squares

pytestmark = pytest.mark.real_devices
TIGHT = {"ftol": 0, "xtol": 1e-13}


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

    inputs = [data.to(device, copy=True).requires_grad_() for data in (T, curves(2, noise=0.1) + 1)]
    assert torch.autograd.gradcheck(solve, inputs, eps=1e-4, fast_mode=True, nondet_tol=1e-12)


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
    assert not by_ys[1].any() and not any(gradient.any() for gradient in gradients(ys[1:2]))


def test_ragged_data_closures_and_functions_that_are_not_batched():
    ys = [torch.randn(n, dtype=torch.float64, requires_grad=True) for n in (2, 3, 2)]
    scale = torch.tensor(2.0, dtype=torch.float64, requires_grad=True)
    with pytest.warns(FallbackWarning, match="one problem at a time"):
        fit = least_squares(
            lambda p, y: p - y * scale if p[0] < 99 else p, [0.0], Each(ys), differentiable=True
        )
    expected = torch.stack([(y * scale).mean() for y in ys]).sum()
    for pair in zip(
        *(torch.autograd.grad(total, [scale, *ys]) for total in (fit.x.sum(), expected)),
        strict=True,
    ):
        close(*pair)


def test_by_default_a_closure_gets_its_gradient_and_only_in_backward(device):
    scale, y = torch.tensor(2.0, dtype=torch.float64, requires_grad=True), curves(1)[0]

    def solve(**options):
        return least_squares(lambda p: p - scale * y, [0.0], devices=device, **options)

    with mock.patch.object(implicit, "_hessians", side_effect=AssertionError):
        fit = solve()
        assert not copy.deepcopy(fit).x.requires_grad and "1 of 1" in str(fit)
    (fit.x.sum() + fit.cost.sum() + scale).backward()
    close(scale.grad, y.mean() + 2 * (y - y.mean()).square().sum() + 1)
    assert not solve(differentiable=False).x.requires_grad
    with torch.no_grad():
        assert not solve().x.requires_grad


def test_backward_raises_where_it_reaches_no_minimum():
    y = curves(1)[0].requires_grad_()
    fit = minimize(squares, START, (T, y), method="adam", steps=20)
    with pytest.raises(RuntimeError, match=r"(?s)BUDGET.*Leave out steps="):
        fit.x.sum().backward()
    fit = least_squares(lambda p, y: p**3 - y.mean(), Each([[1.0], [1e9]]), y, max_steps=20)
    with pytest.raises(RuntimeError, match=r"(?s)problem 1, .*MAX_STEPS.*fit.success"):
        fit.cost.sum().backward(retain_graph=True)
    (gradient,) = torch.autograd.grad(fit.x[fit.success].sum(), y)
    close(gradient, torch.autograd.grad(y.mean() ** (1 / 3), y)[0])


def test_only_what_the_data_determine_has_a_gradient():
    y = curves(1)[0].requires_grad_()
    x = least_squares(lambda p, y: p[0] * p[1] - y, [1.0, 2.0], y).x
    with pytest.raises(RuntimeError, match="do not determine"):
        x[0, 0].backward(retain_graph=True)
    x.prod().backward()
    close(y.grad, torch.full_like(y, 1 / len(y)))


@pytest.mark.parametrize("change", ["number", "tensor", "array"])
def test_a_change_before_backward_is_an_error_unless_the_gradient_was_prepared(change):
    scale = torch.tensor(2.0, dtype=torch.float64, requires_grad=True)
    state, y = {"number": 3.0, "tensor": scale}, curves(1)[0].numpy()

    def residual(p, y):
        return p - state["number"] * state["tensor"] * y

    late, prepared = (
        least_squares(residual, [0.0], y, differentiable=choice) for choice in (None, True)
    )
    expected = 3 * y.mean()
    if change == "array":
        y += 1
    else:
        state[change] = 5.0 if change == "number" else scale.detach().clone().requires_grad_()
    with pytest.raises(RuntimeError, match=r"(?s)has changed.*differentiable=True"):
        late.x.sum().backward()
    if change != "array":
        close(torch.autograd.grad(prepared.x.sum(), scale)[0], expected)


def test_gradients_through_sinc_at_zero(device):
    def solve(t, y):
        return curve_fit(lambda t, a, b: a * torch.sinc(b * t), t, y, devices=device, **TIGHT).x

    t = torch.arange(-6, 7, dtype=torch.float64) / 4
    y = 2 * torch.sinc(0.8 * t) + 0.05 * torch.randn_like(t)
    close(solve(t, 2 * torch.sinc(0.8 * t)), [2, 0.8], 1e-12, 0)
    assert torch.autograd.gradcheck(solve, (t.requires_grad_(), y), eps=1e-5, fast_mode=True)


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
    gradient = gradient_by_y(model, t, ys, START, nan_policy="omit", **options)
    close(gradient[:, is_kept], gradient_by_y(model, T[is_kept], ys[:, is_kept], START, **options))
    assert not gradient[:, 3].any()


def test_second_derivatives_that_are_not_finite_are_mended_or_refused():
    def model(t, tau, power):
        return torch.exp(-((t / tau) ** power))

    y = model(T, 0.7, 1.3) + 0.01 * torch.sin(9 * T)
    gradient = gradient_by_y(model, T, y, [0.75, 1.25])
    close(gradient, gradient_by_y(model, T + 1e-14, y, [0.75, 1.25]))
    c = torch.zeros(1, requires_grad=True)
    fit = minimize(lambda x, c: (x.square() + (c * x).pow(1.5)).sum(), [0.0], c)
    with pytest.raises(RuntimeError, match="second derivatives that are not finite"):
        fit.x.sum().backward()


def test_a_covariance_gets_a_gradient():
    y = curves(1, noise=0.1)[0]

    def solve(share, **options):
        sigma = share ** (T - T[:, None]).abs()
        return least_squares(decay, START, (T, y), sigma=sigma, **TIGHT | options).x

    share = torch.tensor(0.01, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(solve, share, eps=1e-5)


@pytest.mark.parametrize("form", ["sides", "pair", "fixed"])
def test_a_bound_gets_a_gradient(form, device):
    ys = curves(2, noise=0.1).to(device)

    def solve(limits):
        bounds = {
            "sides": ([0, 0, limits[0]], Each(torch.stack([9 + limits, limits, 9 + limits], 1))),
            "pair": {"rate": limits - torch.tensor([0.1, 0], device=device)},
            "fixed": {"rate": (limits[1], limits[1])},
        }[form]
        start = [1, limits[1].item() if form == "fixed" else 0.45, 0.6]
        fit = with_curve_fit(start, (T, Each(ys)), bounds=bounds, devices=device, **TIGHT)
        return fit.x, fit.cost

    limits = torch.tensor([0.5, 0.6], dtype=torch.float64, device=device, requires_grad=True)
    assert torch.autograd.grad(solve(limits)[0].sum(), limits)[0].any()
    assert torch.autograd.gradcheck(solve, limits, eps=1e-5, fast_mode=True)
