"""A success is a minimum, whatever the units, the offset and the precision."""

from functools import partial
from itertools import product

import numpy as np
import pytest
import torch

from branchpar import Each, Status, curve_fit, least_squares, minimize
from profiles import mgh
from tests.curves import START, T, close, curves, decay, scipys
from tests.solve.kernels import in_a_kernel

pytestmark = pytest.mark.real_devices
PATHS = {"tensors": lambda solve, *args, **options: solve(*args, **options), "kernel": in_a_kernel}


@pytest.fixture(params=PATHS)
def run(request, device):
    return partial(PATHS[request.param], devices=device)


def as_objective(residual):
    return lambda *args: residual(*args).square().sum()


def test_ivim_is_found_in_any_units(run):
    def signal(p, b):
        return p[0] * (p[1] * torch.exp(-b * p[2]) + (1 - p[1]) * torch.exp(-b * p[3]))

    b = 1e6 * np.array([0, 10, 20, 40, 80, 150, 300, 500, 800, 1000])
    units = np.array([[1, 1, unit, unit] for unit in (1, 1e6, 1e9)])
    truth, start = np.array([1400, 0.3, 3e-8, 1e-9]), np.array([1000, 0.1, 2e-8, 1e-9])
    bounds = Each([-np.inf, 0, 3e-9, 0] * units), Each([np.inf, 1, 5e-7, 3e-9] * units)
    args = Each(b / units[:, 2:3]), signal(torch.tensor(truth), torch.tensor(b))
    objective = as_objective(lambda p, b, y: signal(p, b) - y)
    fit = run(minimize, objective, Each(start * units), args, bounds=bounds)
    assert fit.success.all()
    close(fit.x, truth * units, 1e-7, 0)


def test_a_line_far_from_the_origin_in_float32(run):
    t = torch.arange(1990.0, 2020)
    fit = run(minimize, as_objective(lambda p: p[0] + p[1] * t - 0.02 * (t - 2000)), torch.zeros(2))
    assert fit.success and fit.x.dtype is torch.float32 and fit.cost < 1e-9
    close(fit.x, [[-40, 0.02]], 1e-5)


@pytest.mark.parametrize(
    ("solver", "name"),
    [
        *(("least_squares", name) for name in ("Meyer", "Beale", "Osborne 1")),
        *(("minimize", name) for name in ("Wood", "Biggs EXP6", "Penalty II")),
    ],
)
def test_no_false_success_in_float32(solver, name, device):
    problem = mgh.PROBLEMS[name]
    starts, options = Each(torch.tensor(mgh.starts(problem)[:2]).float()), {"devices": device}
    if solver == "minimize":
        fit = minimize(as_objective(problem.residual), starts, **options)
    else:
        fit = least_squares(problem.residual, starts, max_steps=400, **options)
    assert fit.success[0] and mgh.is_solved(problem, fit.x[0])
    assert not any(mgh.can_be_polished(problem, x) for x in fit.x[fit.success])


def test_unknowns_that_cancel_hide_no_gain_in_float32(run):
    fit = run(least_squares, mgh.bard, torch.tensor([0.18890321, 45282.59, -45278.96]))
    assert not fit.success or not mgh.can_be_polished(mgh.PROBLEMS["Bard"], fit.x[0])


def test_a_redundant_unknown_is_no_failure_in_float32(device):
    ys, t = curves(20).float(), T.float()
    fit = least_squares(
        lambda p, y: decay([p[0] * p[3], *p[1:3]], t, y), [*START, 2], Each(ys), devices=device
    )
    assert fit.success.all()
    close(fit.cost, [reference.cost for reference in scipys(ys.double())], 1e-4)


def test_a_stall_goes_on_to_where_the_cost_levels_off(run):
    fit = run(least_squares, mgh.box_3d, [0, 1000, 2000])
    assert fit.status == Status.RUNAWAY and fit.cost < 0.038 and fit.x.max() > 1e6


def test_one_residual_of_ten_unknowns(device):
    starts = np.stack([np.ones(10), np.arange(1, 11), np.linspace(-3, 2, 10)])
    fit = least_squares(lambda x: (x * x).sum(), Each(starts), devices=device)
    assert fit.success.all() and fit.x.abs().max() < 1e-13


@pytest.mark.parametrize("size", [2, 40])
def test_a_plateau_is_told_from_a_minimum_at_the_start(size, device):
    objective = lambda p, weight: weight * (p - 1).pow(4).sum() + 1  # noqa: E731
    fit = minimize(objective, [1.0] * size, Each([0.0, 1.0]), devices=device)
    assert fit.status.tolist() == [Status.STALLED, Status.GTOL] and (fit.x == 1).all()


def test_a_saddle_is_left(run):
    fit = run(minimize, lambda p: (p[0] - 2) ** 2 + (p[1] ** 2 - 1) ** 2, [0.0, 0.0])
    assert fit.success
    close(fit.x.abs(), [[2, 1]])


def test_an_infinite_cost_and_a_fit_to_no_sample_are_failures(run):
    ys = torch.stack([1e160 * (-1) ** torch.arange(24).double(), *curves(2)])
    fit = run(least_squares, decay, START, (T, Each(ys)), sigma=Each([1, torch.inf, 1]))
    assert fit.status[:2].tolist() == [Status.NOT_FINITE] * 2 and fit.success[2]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("solver", ["least_squares", "minimize"])
def test_a_success_is_the_same_minimum_in_any_units_and_with_any_offset(solver, dtype, device):
    count, ys = 40, curves(1)
    powers = partial(torch.randint, -6, 7, dtype=torch.float64)
    units, scales, offsets = (
        10 ** powers((count, 3)),
        10 ** powers((count,)),
        10 ** powers((count,)),
    )

    def residual(p, t, y, unit, scale, offset):
        return torch.cat([scale * decay(p / unit, t, y), (scale * offset.sqrt())[None]])

    start = Each((torch.tensor([1, 1, 0.1]) * units).to(dtype))
    args = (
        T.to(dtype),
        ys[0].to(dtype),
        *(Each(values.to(dtype)) for values in (units, scales, offsets)),
    )
    if solver == "minimize":
        fit = minimize(as_objective(residual), start, args, devices=device)
    else:
        fit = least_squares(residual, start, args, devices=device)
    solved = (fit.x / units)[fit.success]
    assert len(solved) > 0.9 * count
    close(
        solved, np.tile(scipys(ys)[0].x, (len(solved), 1)), 1e-3 if dtype is torch.float32 else 1e-5
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_two_equal_components_are_a_saddle(dtype, run):
    def residual(p, t, y):
        return p[0] * torch.exp(-p[1] * t) + p[2] * torch.exp(-p[3] * t) - y

    t, truth = 3 * T, torch.tensor([3, 3, 2, 0.3])
    ys = residual(truth, t, 0) + 0.01 * torch.randn(8, len(t), dtype=t.dtype)
    fit = run(least_squares, residual, [1.0] * 4, (t.to(dtype), Each(ys.to(dtype))))
    assert fit.success.all()
    close(fit.cost, [reference.cost for reference in scipys(ys, t, truth.double(), residual)], 1e-3)


@pytest.mark.parametrize("bounds", [None, (-9, 9)])
def test_an_unknown_without_a_slope_may_be_at_a_saddle(bounds, device):
    def residual(p):
        return p[0] * torch.cos(p[1] * T) - 2 * torch.cos(T / 2)

    fit = least_squares(residual, [1.0, 0.0], bounds=bounds, devices=device)
    assert fit.success
    close(fit.x.abs(), [[2, 0.5]])


def test_a_large_unknown_hides_no_error_of_the_others_in_float32(run):
    def residual(p, t, y):
        return p[0] * torch.exp(-(((t - p[1]) / p[2]) ** 2)) - y

    t, truth = 1_700_000_000 + 60 * np.arange(40), 1.7e9 + np.linspace(900, 1500, 100)
    ys = (200 * np.exp(-(((t - truth[:, None]) / 300) ** 2))).astype(np.float32)
    fit = run(least_squares, residual, [150, 1.7e9 + 1200, 300], (t, Each(ys)))
    assert fit.success.all() and fit.x.dtype is torch.float32
    close(fit.x[:, 1], truth, 0, 64)  # Half a step of float32.
    exact = residual(fit.x.double().T[..., None], torch.tensor(t), torch.tensor(ys))
    close(fit.cost, exact.square().sum(1) / 2, 1e-3, 1e-3)
    for (height, middle, width), y in zip(fit.x.double().numpy(), ys, strict=True):
        shape = np.exp(-(((t - middle) / width) ** 2))
        errors = height / 200 - 1, height * (shape @ shape) / (shape @ y) - 1
        assert min(map(abs, errors)) < 1e-3  # It is best for the true middle, or the rounded one.


def test_a_large_unknown_makes_no_slope_look_level(device):
    def residual(p, t, y):
        return p[0] * torch.exp(-(((t - p[1]) / p[2]) ** 2)) - y

    t, middles = 10**7 + np.arange(40), 1e7 + np.linspace(15, 16, 20)
    ys = (200 * np.exp(-(((t - middles[:, None]) / 2) ** 2))).astype(np.float32)
    fit = least_squares(residual, [150, 1e7 + 20, 2], (t, Each(ys)), devices=device)
    is_true = ((fit.x.abs() - torch.tensor([200, 0, 2]))[:, ::2].abs() < 1e-3).all(1)
    assert is_true.any()
    close(fit.x[is_true, 1], middles[is_true], 0, 0.5)
    exact = residual(fit.x.double().T[..., None], torch.tensor(t), torch.tensor(ys))
    close(fit.cost, exact.square().sum(1) / 2, 1e-5)  # Rounding the middle costs a lot.
    for row in (fit.success & ~is_true).nonzero()[:, 0]:
        x, y = fit.x[row].double().numpy() - [0, 1e7, 0], torch.tensor(ys[row : row + 1])
        assert scipys(y, torch.arange(40.0), x, residual)[0].cost > 0.999 * fit.cost[row]


def test_a_saddle_without_a_finite_hessian_is_left(device):
    def objective(x, zero):
        return (x[0] ** 2 - 1) ** 2 + (x[1] - 2) ** 2 + (zero * x.abs()).pow(1.5).sum()

    fit = minimize(objective, [0.0, 0.0], np.zeros(1), devices=device)
    assert fit.success
    close(fit.x.abs(), [[1, 2]])


@pytest.mark.parametrize(("path", "dtype"), [("kernel", torch.float32), ("tensors", torch.float64)])
def test_a_line_is_found_through_data_of_any_size(path, dtype, device):
    t = torch.linspace(4000, 7000, 50, dtype=dtype)
    y = torch.linspace(2, 3, 50, dtype=dtype) + 0.01 * torch.randn(50, dtype=dtype)
    # Above that, the cost overflows float32.
    scales = 10 ** torch.arange(-30, 18 if dtype is torch.float32 else 31).double()[:, None]
    fit = PATHS[path](
        curve_fit, lambda t, a, b: a * t + b, t, (scales * y).to(dtype), devices=device
    )
    assert fit.success.all()
    close(fit.x / scales, np.tile(np.polyfit(t.double(), y.double(), 1), (len(scales), 1)), 1e-4, 0)


@pytest.mark.parametrize("bounds", [None, (0, None)])
@pytest.mark.parametrize(
    ("solver", "dtype"), [("least_squares", torch.float32), ("minimize", torch.float64)]
)
def test_a_success_is_the_minimum_for_data_of_any_size(solver, dtype, bounds, device):
    ys, scales = curves(1), 10 ** torch.arange(-30, 31).double()[:, None]
    call = [1, 1, 1], (T.to(dtype), Each((scales * ys).to(dtype)))
    options = {"bounds": bounds, "devices": device, "max_steps": 100}
    if solver == "minimize":
        fit = minimize(as_objective(decay), *call, **options)
    else:
        fit = least_squares(decay, *call, **options)
    unscaled = (fit.x / scales ** torch.tensor([1, 0, 1]))[fit.success]
    assert len(unscaled) > 25
    close(unscaled, np.tile(scipys(ys)[0].x, (len(unscaled), 1)), 1e-3, 0)


@pytest.mark.parametrize(
    ("solver", "size"), [*product(["least_squares", "minimize"], [2, 33, 200]), ("minimize", 301)]
)
def test_a_planted_saddle_is_left(solver, size, device):
    """The start is on a plane of symmetry, along an axis or not. The Jacobian has full rank."""

    def residual(x, turn):
        u = turn @ x
        return torch.cat([u[:1] ** 2 - 1, u[:1] / 2, u[1:] - 1])

    dtype = torch.float32 if size % 2 else torch.float64
    turns = torch.stack([torch.eye(size), torch.linalg.qr(torch.randn(size, size)).Q]).to(dtype)
    call = torch.zeros(size, dtype=dtype), Each(turns)
    if solver == "minimize":
        fit = minimize(as_objective(residual), *call, devices=device)
    else:
        fit = least_squares(residual, *call, devices=device)
    assert fit.success.all()
    close((turns @ fit.x[..., None])[..., 0].abs(), [[(7 / 8) ** 0.5] + [1] * (size - 1)] * 2, 1e-3)


@pytest.mark.parametrize("options", [{}, {"ftol": 1e-10, "bounds": (-9, 9)}])
def test_one_peak_does_not_stay_midway_between_two(options, run):
    def peak(t, height, middle):
        return height * torch.exp(-2 * (t - middle) ** 2)

    t = torch.linspace(-6, 6, 61, dtype=torch.float64)
    fit = run(curve_fit, peak, t, peak(t, 1, 2) + peak(t, 1, -2), [1, 0], **options)
    assert fit.success
    close(fit.x.abs(), [1, 2], 1e-4)


@pytest.mark.parametrize("options", [{}, {"gtol": 1e-9}, {"method": "adam", "lr": 0.2}])
def test_a_saddle_without_curvature_is_left(options, device):
    def objective(x):
        return x[0] ** 6 - x[0] ** 4 + (x[1] - 1) ** 2

    fit = minimize(objective, [0.0, 0.0], devices=device, **options)
    assert fit.success
    close(fit.x.abs(), [[(2 / 3) ** 0.5, 1]])


def test_an_unknown_that_runs_away_is_no_success(device):
    fits = (
        minimize(lambda x: (x[0] - 1) ** 2 + x[1].exp() + 1, [0.0, 0.0], devices=device),
        least_squares(lambda x: [x[0] - 1, 1 / x[1] + 1], [0.0, 1.0], devices=device),
    )
    assert [int(fit.status) for fit in fits] == [Status.RUNAWAY] * 2
    floor = minimize(lambda x: (1 - x).relu().square().sum() + 1, [-3.0], devices=device)
    assert floor.success and floor.cost == 1


def test_a_ratio_whose_sides_both_run_away_is_no_success(device):
    """The cost falls towards that of a line through 0, and has no minimum on the way."""
    y = 1e17 * 2 * T / (0.8 + T)
    fit = least_squares(lambda p: p[0] * T / (p[1] + T) - y, [1, 1], max_steps=100, devices=device)
    assert fit.status == Status.RUNAWAY and fit.x.max() < -1e9
    # A common factor makes no difference at any size, so it is redundant and does not run.
    fit = least_squares(lambda p: p[0] * T / (p[1] + p[2] * T) - y, [1e9] * 3, devices=device)
    assert fit.success
    close(fit.x[0, :2] / fit.x[0, 2], [2e17, 0.8])


def test_unknowns_that_cancel_hide_no_better_point_in_float32(device):
    """Newton's method ends where a huge height and floor make a line, blurred by their rounding."""
    truth = torch.tensor([2.9, 1.8, 0.3], dtype=torch.float64) * torch.tensor([1e-30, 1, 1e-30])
    call = [1, 1, 1], (T.float(), decay(truth, T, 0).float())
    fit = minimize(as_objective(decay), *call, max_steps=100, devices=device)
    assert not fit.success or torch.allclose(fit.x[0].double(), truth, 1e-4, 0)


def test_an_impedance_in_float32_reaches_the_truth(device):
    def model(p):
        return p[0] + p[1] / (1 + p[1] * p[2] * (1j * torch.logspace(0, 6, 30)) ** p[3])

    truth, start = torch.tensor([[30, 400, 6e-5, 0.85], [20, 200, 1e-5, 0.8]])
    fit = minimize(
        lambda p, z: ((model(p) - z) / z).abs().square().sum(), start, model(truth), devices=device
    )
    assert fit.success
    close(fit.x[0], truth, 1e-4, 0)


def test_fewer_samples_than_parameters_are_no_success():
    def model(t, *p):
        return decay(p, t, 0)

    ys = curves(3, noise=0)
    assert curve_fit(model, T[:2], ys[0, :2], START).status == Status.FEW_SAMPLES
    ys[1, 2:], ys[2, 3:] = torch.nan, torch.nan
    fit = curve_fit(model, T, ys, START, nan_policy="omit")
    assert fit.success.tolist() == [True, False, True] and fit.status[1] == Status.FEW_SAMPLES
    fixed = [-np.inf, -np.inf, 0], [np.inf, np.inf, 0]
    assert curve_fit(model, T[:2], ys[0, :2], START, bounds=fixed).success
