"""L-BFGS against SciPy, and Adam against torch's."""

import copy

import numpy as np
import pytest
import scipy.optimize
import torch
from torch import nn

from branchpar import Each, Status, minimize
from tests.curves import START, T, agrees, close, curves, rosenbrock, scipys, squares

pytestmark = pytest.mark.real_devices


def lbfgsb(function, x0, *args, bounds=None):
    def both(x):
        value, gradient = torch.autograd.functional.vjp(
            lambda x: function(x, *args), torch.tensor(x)
        )
        return value.item(), gradient.numpy()

    options = {"ftol": 1e-15, "gtol": 1e-11}
    return scipy.optimize.minimize(
        both, x0, jac=True, method="L-BFGS-B", bounds=bounds, options=options
    )


def adam_loop(parameters, loss, steps, lr):
    optimizer = torch.optim.Adam(parameters, lr)
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
    return loss().detach()


def test_lbfgs_finds_least_squares_fits(device):
    ys = curves(6)
    agrees(minimize(squares, START, (T, Each(ys.to(device)))), scipys(ys))


@pytest.mark.parametrize(("dtype", "atol"), [(torch.float64, 1e-8), (torch.float32, 1e-3)])
def test_rosenbrock_from_many_starts(dtype, atol):
    starts = 2 * torch.randn(200, 2, dtype=dtype)
    fit = minimize(rosenbrock, Each(starts))
    assert fit.success.all() and fit.steps.max() < 200, fit
    close(fit.x, torch.ones(200, 2), atol=atol)


@pytest.mark.parametrize("bounds", [None, (-0.3, 0.5)])
def test_as_many_unknowns_as_samples(bounds):
    places = torch.arange(48).double()
    blur = torch.softmax(-(((places - places[:, None]) / 3) ** 2) / 2, 1)
    ys = (torch.randn(4, 48).double() @ blur.T).tanh()

    def objective(x, y):
        return ((blur @ x).tanh() - y).square().sum() + 0.1 * x.diff().square().sum()

    fit = minimize(objective, np.zeros(48), (Each(ys),), bounds=bounds)
    expected = [lbfgsb(objective, np.zeros(48), y, bounds=bounds and [bounds] * 48) for y in ys]
    assert fit.success.all() and fit.steps.sum() < 1.5 * sum(r.nfev for r in expected)
    close(fit.cost, [result.fun for result in expected], 1e-9, 0)
    close(fit.x, [result.x for result in expected], atol=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_random_bounded_quadratics(seed):
    torch.manual_seed(seed)
    matrices, ys = torch.randn(12, 9, 7).double(), 3 * torch.randn(12, 9).double()
    lower = -torch.rand(12, 7).double() * (torch.rand(12, 7) > 0.2)
    upper = torch.rand(12, 7).double() * (torch.rand(12, 7) > 0.2)  # Some equal the lower ones.
    fit = minimize(
        lambda x, a, y: (a @ x - y).square().sum(),
        np.zeros(7),
        (Each(matrices), Each(ys)),
        bounds=(Each(lower), Each(upper)),
    )
    assert fit.success.all() and ((lower <= fit.x) & (fit.x <= upper)).all()
    rows = zip(*(t.numpy() for t in (fit.x, matrices, ys, lower, upper)), strict=True)
    for x, a, y, low, high in rows:
        free = low < high  # SciPy refuses the others, which are 0.
        close(x[free], scipy.optimize.lsq_linear(a[:, free], y, (low[free], high[free]), "bvls").x)


@pytest.mark.parametrize("method", ["lbfgs", "adam"])
def test_nothing_is_evaluated_outside_the_bounds(method):
    seen = []

    def objective(x):
        seen.extend(value.item() for value in x)
        return rosenbrock(x)

    options = {"lr": 0.1, "steps": 30} if method == "adam" else {}
    with pytest.warns(match="one problem at a time"):
        minimize(objective, [-0.5, 0.5], bounds=(-0.5, 0.5), method=method, **options)
    assert len(seen) > 20 and -0.5 <= min(seen) <= max(seen) <= 0.5


@pytest.mark.parametrize("unit", [1, 1e-24, 1e20])
@pytest.mark.parametrize("scale", [[1e-9, 1e6, 1], [1e-9] * 3, [1e6] * 3])
def test_units_make_no_difference(scale, unit):
    ys, scale, start = curves(4), torch.tensor(scale).double(), torch.tensor([1, 1, 0.1]).double()
    fit = minimize(lambda p, t, y: squares(p / scale, t, y) * unit, start * scale, (T, Each(ys)))
    assert fit.success.all(), fit
    close(fit.x / scale, [result.x for result in scipys(ys)], 1e-5)


AWKWARD = {
    "at 0": (lambda x: (x * x * torch.arange(1, 3)).sum(), [1.0, -2], [0, 0]),
    "quartic": (lambda x: ((x - 1) ** 4).sum(), [3.0, 0], [1, 1]),
    "a large offset": (lambda x: 1e9 + rosenbrock(x), [-1.2, 1], [1, 1]),
    "negative curvature": (lambda x: -(-x * x).exp().sum(), [4.0], [0]),
    "far away": (lambda x: ((x - 1e7) ** 2).sum(), [1e-3], [1e7]),
    "a tiny start": (lambda x: rosenbrock(x), [1e-8, 2], [1, 1]),
    "NaN on the way": (lambda x: (x - 1e-3 * x.log()).sum(), [5.0], [1e-3]),
    "already there": (lambda x: (x.exp() - 3 * x).sum(), [np.log(3)], [np.log(3)]),
    "no effect": (lambda x: (x[0] - 2) ** 2 + 1, [0.0, 5], [2, 5]),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_optima_are_successes(name):
    function, start, expected = AWKWARD[name]
    fit = minimize(function, np.array(start, float))
    assert fit.success.all() and fit.steps < 400, fit
    close(fit.x[0], expected, atol=1e-3 if name == "a large offset" else 1e-6)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (2 * x.detach() - x - 3).square().sum(),
        lambda x: torch.where(x < 2, (x - 5) ** 2, torch.nan).sum(),
        lambda x: torch.where(x < 2, (x - 5) ** 2, 100).sum(),
        lambda x: -x.sum(),
    ],
    ids=["wrong slope", "a wall of NaN", "a jump", "no minimum"],
)
def test_a_stall_is_no_success(function):
    assert minimize(function, [1.0, 0.5]).status.tolist() == [Status.STALLED]


def test_limits_budgets_and_tolerances():
    call = squares, START, (T, Each(curves(3)))
    full = minimize(*call)
    for method in ("lbfgs", "adam"):
        cut, budget = (
            minimize(*call, method=method, **{name: 3}) for name in ("max_steps", "steps")
        )
        assert (cut.status == Status.MAX_STEPS).all() and not cut.success.any()
        assert (budget.status == Status.BUDGET).all() and budget.success.all()
        assert torch.equal(cut.x, budget.x) and (cut.steps == 3).all()
    for name in ("xtol", "ftol", "gtol"):
        loose = minimize(*call, **{name: 1e-3})
        assert (loose.status == Status[name.upper()]).all() and loose.steps.sum() < full.steps.sum()
        close(loose.cost, full.cost, 0.05)
        assert (
            minimize(*call, method="adam", lr=0.05, **{name: 1e-3}).status == Status[name.upper()]
        ).all()
    close(minimize(*call, method="adam", lr=0.05).x, full.x, 1e-3)


@pytest.mark.parametrize(("dtype", "rtol"), [(torch.float64, 1e-12), (torch.float32, 1e-5)])
@pytest.mark.parametrize("steps", [0, 1, 2, 20])
def test_adam_is_torchs_step_for_step(steps, dtype, rtol):
    t, ys = T.to(dtype), curves(3).to(dtype)
    fit = minimize(squares, START, (t, Each(ys)), method="adam", lr=0.05, steps=steps)
    for row, y in enumerate(ys):
        x = torch.tensor(START, dtype=dtype, requires_grad=True)
        cost = adam_loop([x], lambda x=x, y=y: squares(x, t, y), steps, 0.05)
        close(fit.x[row], x, rtol, rtol)
        close(fit.cost[row], cost, 10 * rtol, 0)


class Model(nn.Module):
    def __init__(self, activation=nn.Tanh, gain=1.0):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(1, 3), activation(), nn.Linear(3, 3), nn.Linear(3, 3))
        self.layers[3].weight = self.layers[2].weight
        self.layers[0].bias.requires_grad_(False)
        self.unused, self.gain, self.plain = (
            nn.Parameter(torch.ones(())),
            gain,
            torch.randn(3).double(),
        )
        self.register_buffer("shift", torch.randn(()))

    def predict(self, t):
        return self.gain * self.layers(t[:, None]) @ self.plain + self.shift


def misfit(model, y):
    return (model.predict(T) - y).square().mean()


def test_modules_get_the_loops_weights():
    models = [Model(), Model(nn.ReLU), Model(), Model(gain=2.0), Model()]
    models, ys = [model.double() for model in models], curves(5)
    twins, before = copy.deepcopy(models), [list(model.parameters()) for model in models]
    fit = minimize(misfit, Each(models), (Each(ys),), method="adam", lr=0.05, steps=20)
    for row, (model, twin, y) in enumerate(zip(models, twins, ys, strict=True)):
        close(
            fit.cost[row],
            adam_loop(twin.parameters(), lambda m=twin, y=y: misfit(m, y), 20, 0.05),
        )
        torch.testing.assert_close(model.state_dict(), twin.state_dict())
        assert list(map(id, model.parameters())) == list(map(id, before[row]))
        assert torch.equal(fit.x["layers.0.weight"][row], model.layers[0].weight)
    assert list(fit.x) == [n for n, p in models[0].named_parameters() if p.requires_grad]


def test_a_module_that_fails_or_is_only_a_start_is_left_alone():
    models, ys = [nn.Linear(1, 1) for _ in range(2)], curves(2).float()
    before, t = copy.deepcopy(models), T.float()[:, None]
    ys[0, 0] = torch.nan

    def objective(model, y):
        return (model(t)[:, 0] - y).square().sum()

    common = minimize(objective, models[1], (Each(ys),))
    assert torch.equal(models[1].weight, before[1].weight)
    fit = minimize(objective, Each(models), (Each(ys),))
    assert fit.status[0] == Status.NOT_FINITE and torch.equal(models[0].weight, before[0].weight)
    close(models[1].weight, common.x["weight"][1], 1e-4)
    close(models[1].weight[0, 0], np.polyfit(T, ys[1], 1)[0], 1e-3)


def test_modules_that_share_a_weight_are_refused():
    models = [nn.Linear(1, 1), nn.Linear(1, 1)]
    models[1].bias = models[0].bias
    with pytest.raises(ValueError, match="x0 has modules that share the parameter 'bias'"):
        minimize(lambda model: model.bias.sum(), Each(models))


def test_an_unknown_that_starts_at_zero_beside_a_tiny_one():
    ys, scale = curves(5), torch.tensor([1e3, 1e-9, 1e3]).double()
    fit = minimize(lambda p, y: squares(p / scale, T, y), [1e3, 1e-9, 0], Each(ys))
    assert fit.success.all()
    close(fit.x / scale, [result.x for result in scipys(ys)], 1e-5)


def test_a_steep_start_does_not_make_adam_succeed():
    t = torch.linspace(0, 10, 40)

    def objective(p):
        return (p[0] * (p[1] * t).exp() - 2 * (0.3 * t).exp()).square().sum()

    assert not minimize(objective, [1, 1], method="adam", lr=0.1, max_steps=50).success.any()


@pytest.mark.parametrize("steepness", [1, 2])
def test_a_derivative_that_overflows_is_named(steepness):
    t = torch.linspace(0, 100, 200)

    def objective(p):
        return (
            (p[0] / (1 + (-p[1] * (t - p[2])).exp()) - 2 * (2.5 * (t - 50)).sigmoid())
            .square()
            .sum()
        )

    assert minimize(objective, [1, steepness, 48]).status.tolist() == [Status.NO_SLOPE]


def test_modules_keep_their_attributes_and_buffers():
    class Keeping(nn.Linear):
        def forward(self, x):
            self.latest = super().forward(x)
            return self.latest

    models, x = [Keeping(1, 1), Keeping(1, 1)], torch.randn(4, 1)
    minimize(lambda model: model(x).square().sum(), Each(models))
    assert not hasattr(models[0], "latest")
    with pytest.raises(ValueError, match="batch norm in eval mode"):
        minimize(lambda model: model(x).sum(), Each([nn.BatchNorm1d(1), nn.BatchNorm1d(1)]))
