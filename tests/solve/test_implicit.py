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
