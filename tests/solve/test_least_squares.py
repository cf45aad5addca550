"""Levenberg-Marquardt against SciPy and NIST's certified values."""

from functools import partial

import numpy as np
import pytest
import scipy.optimize
import torch

from branchpar import Each, Status, least_squares
from branchpar.solve.methods import triangular
from profiles import nist
from tests.curves import START, T, agrees, close, curves, decay, scipys
from tests.solve.kernels import in_a_kernel

pytestmark = pytest.mark.real_devices
INF = torch.inf


def test_fits_and_their_residuals(device):
    ys = curves(5)
    fit, expected = least_squares(decay, START, (T, Each(ys.to(device)))), scipys(ys)
    agrees(fit, expected)
    close(fit.fun, [result.fun for result in expected])
    assert {t.device for t in (fit.x, fit.cost, fit.success, fit.fun, fit.stderr)} == {device}


@pytest.mark.skipif(
    not nist.FOLDER, reason="BRANCHPAR_NIST does not name the folder of NIST's files"
)
@pytest.mark.parametrize("name", nist.MODELS)
def test_nist(name):
    problem = nist.read(name)
    call = problem.residual, Each(problem.starts), (problem.x, problem.y)
    default = least_squares(*call)
    is_right = nist.digits(default.x, problem.certified) >= 4
    # From its far start, MGH10 creeps along a valley for thousands of steps.
    assert default.success.tolist() == is_right.tolist() == [name != "MGH10", True]
    # So many steps take half a minute on the tensor path.
    solve = partial(in_a_kernel, least_squares) if name == "MGH10" else least_squares
    tight = solve(*call, xtol=1e-15, ftol=1e-15, gtol=1e-15, max_steps=10_000)
    assert tight.success.all() and nist.digits(tight.x, problem.certified).min() >= 6.5
    # Lanczos1's residuals are 1e-13, so rounding leaves few digits of their size.
    least = 2 if name == "Lanczos1" else 6
    assert nist.digits(tight.stderr, problem.deviations).min() >= least


@pytest.mark.parametrize("absolute", [False, True])
@pytest.mark.parametrize("form", ["none", "number", "shared", "each", "matrix"])
def test_sigma_and_error_bars(form, absolute):
    ys, sigmas = curves(3), 0.01 + torch.rand(3, len(T), dtype=T.dtype) / 20
    matrix = 1e-3 * 0.5 ** (10 * (T - T[:, None]).abs())
    sigma, each = {
        "none": (None, [None] * 3),
        "number": (0.05, [np.full(len(T), 0.05)] * 3),
        "shared": (sigmas[0].numpy(), [sigmas[0].numpy()] * 3),
        "each": (Each(sigmas), sigmas.numpy()),
        "matrix": (matrix, [matrix.numpy()] * 3),
    }[form]
    fit = least_squares(decay, START, (T, Each(ys)), sigma=sigma, absolute_sigma=absolute)
    for row, y in enumerate(ys.numpy()):
        x, covariance, info, *_ = scipy.optimize.curve_fit(
            lambda t, a, b, c: a * np.exp(-b * t) + c,
            *(T.numpy(), y, START, each[row], absolute),
            full_output=True,
            ftol=1e-14,
        )
        close(fit.x[row], x)
        close(fit.covariance[row], covariance, 1e-4, 1e-10)
        close(fit.stderr[row], covariance.diagonal() ** 0.5, 1e-4)
        close(fit.fun[row], info["fvec"], atol=1e-4)
        close(fit.cost[row], (info["fvec"] ** 2).sum() / 2)


@pytest.mark.parametrize("loss", ["soft_l1", "huber", "cauchy", "arctan"])
def test_robust_losses(loss):
    ys, start = curves(4), [2, 1.5, 0.3]
    ys[:, 5::7] += 3
    fit = least_squares(decay, start, (T, Each(ys)), loss=loss, f_scale=0.3)
    expected = scipys(ys, x0=start, loss=loss, f_scale=0.3)
    agrees(fit, expected, rtol=1e-5)
    covariances = [np.linalg.inv(r.jac.T @ r.jac) * 2 * r.cost / (len(T) - 3) for r in expected]
    close(fit.covariance, covariances, 1e-3)


@pytest.mark.parametrize("seed", range(4))
def test_random_bounds(seed):
    torch.manual_seed(seed)
    ys = curves(12)
    lower = torch.tensor([0.5, 0.3, -0.2]).double() + torch.rand(12, 3) * torch.tensor(
        [2, 1.5, 0.6]
    )
    upper = lower + 0.05 + torch.rand(12, 3)
    start = lower.lerp(upper, torch.randint(3, (12, 3)).double() / 2)  # Also on a bound.

    def guarded(p, t, y, low, high):  # NaN would show in `worst`, and not only be stepped around.
        worst.append(torch.maximum(low - p, p - high).max().item())
        return decay(p, t, y)

    call = Each(start), (T, Each(ys))
    fit = least_squares(decay, *call, bounds=(Each(lower), Each(upper)))
    rows = zip(ys, start.numpy(), lower.numpy(), upper.numpy(), strict=True)
    agrees(fit, [scipys([y], x0=x0, bounds=pair)[0] for y, x0, *pair in rows], rtol=1e-5, atol=1e-6)
    assert fit.steps.max() < 40 and ((fit.x == lower) | (fit.x == upper)).any()

    worst = []
    with pytest.warns(match="one problem at a time"):
        pair = lower[seed], upper[seed]
        least_squares(guarded, start[seed], (T, ys[seed], *pair), bounds=pair)
    assert len(worst) > 3 and max(worst) <= 0


def test_an_unknown_whose_bounds_are_equal_is_fixed():
    ys = curves(3)
    fit = least_squares(decay, [1, 1, 0.25], (T, Each(ys)), bounds=([0, 0, 0.25], [9, 9, 0.25]))
    without = least_squares(lambda p, t, y: decay([*p, 0.25], t, y), [1, 1], (T, Each(ys)))
    close(fit.x[:, :2], without.x)
    close(fit.stderr[:, :2], without.stderr)
    assert (fit.x[:, 2] == 0.25).all() and (fit.stderr[:, 2] == 0).all()
    assert least_squares(decay, START, (T, ys[0]), bounds=(START, START)).success.all()


@pytest.mark.parametrize(("target", "expected"), [(2.0, 4.0), (-1.0, 0.0)])
@pytest.mark.parametrize("start", [0.0, 1.0])
def test_a_bound_with_an_infinite_slope(start, target, expected):
    fit = least_squares(lambda p: p.sqrt() - target, [start], bounds=(0, None))
    assert fit.success.all()
    close(fit.x, [[expected]])


def test_unknowns_that_the_data_do_not_determine():
    ys = curves(3)
    plain = least_squares(decay, START, (T, Each(ys)))

    def redundant(p, t, y):  # p[0] and p[3] appear as a product, and p[4] not at all.
        return decay([p[0] * p[3], p[1], p[2]], t, y)

    for dtype, rtol in [(torch.float64, 1e-6), (torch.float32, 1e-3)]:
        fit = least_squares(redundant, [*START, 0.7, 5], (T.to(dtype), Each(ys.to(dtype))))
        assert fit.success.all() and (fit.x[:, 4] == 5).all()
        close(fit.cost, plain.cost, rtol)
        close(fit.stderr[:, 1:3], plain.stderr[:, 1:], rtol)
        assert (fit.stderr[:, [0, 3, 4]] == INF).all() and (fit.covariance[:, 0] == INF).all()


def test_no_degrees_of_freedom():
    def line(p):
        return [p[0] - 1, p[0] + p[1] - 3]

    assert (least_squares(line, [0, 0]).stderr == INF).all()
    close(least_squares(line, [0, 0], sigma=2, absolute_sigma=True).stderr, [[2, 8**0.5]])
    fewer = least_squares(lambda p: p[:2].sum() * p[2] - 4, [1, 2, 3], absolute_sigma=True)
    assert fewer.success.all() and fewer.cost < 1e-20 and (fewer.stderr == INF).all()


@pytest.mark.parametrize("loss", ["linear", "huber"])
def test_a_sample_with_infinite_sigma_is_left_out(loss):
    ys, ts, sigma = curves(3), T.repeat(3, 1), torch.ones(3, len(T))
    kept = [T > -1, T < 2, T > 0.5]
    expected = [
        least_squares(decay, START, (T[k], y[k]), loss=loss) for k, y in zip(kept, ys, strict=True)
    ]
    ys[1, ~kept[1]], ts[2, ~kept[2]], sigma[~torch.stack(kept)] = torch.nan, torch.nan, INF
    fit = least_squares(decay, START, (Each(ts), Each(ys)), sigma=Each(sigma), loss=loss)
    for name in ("x", "cost", "stderr"):
        close(getattr(fit, name), torch.cat([getattr(one, name) for one in expected]))
    assert (fit.fun[sigma == INF] == 0).all()


@pytest.mark.parametrize(("dtype", "rtol"), [(torch.float64, 1e-7), (torch.float32, 2e-3)])
@pytest.mark.parametrize("unit", [1, 1e-12, 1e15])
def test_units_make_no_difference(dtype, rtol, unit):
    ys, scale = curves(4), torch.tensor([1e-9, 1e6, 1], dtype=dtype)
    plain = least_squares(decay, START, (T, Each(ys)))
    fit = least_squares(
        lambda p, t, y: decay(p / scale, t, y) * unit,
        torch.tensor(START, dtype=dtype) * scale,
        (T.to(dtype), Each(ys.to(dtype))),
    )
    assert fit.success.all()
    close(fit.x / scale, plain.x, rtol)
    close(fit.stderr / scale, plain.stderr, rtol)


HARD = {
    "zero residual at 0": (lambda p: torch.exp(p) - 1, [1.0, -2], [0, 0]),
    "singular there": (
        lambda p: [p[0] + 10 * p[1], p[2] - p[3], (p[1] - 2 * p[2]) ** 2, (p[0] - p[3]) ** 2],
        [3, -1, 0, 1],
        [0, 0, 0, 0],
    ),
    "singular with a residual": (lambda p: p**2 + 1, [1.5], [0]),
    "a large offset": (lambda p: (1e6 + p * T) - (1e6 + 2 * T), [1.0], [2]),
    "a valley": (lambda p: [10 * (p[1] - p[0] ** 2), 1 - p[0]], [-1.2, 1], [1, 1]),
    "a far start": (lambda p: torch.exp(p * T) - torch.exp(T), [20.0], [1]),
    "NaN on the way": (lambda p: p.log() + 3, [5.0], [np.exp(-3)]),
    "already there": (lambda p: p - torch.tensor([1.0, 3.0]), [2.0], [2]),
}


@pytest.mark.parametrize("name", HARD)
def test_awkward_optima_are_successes(name):
    function, start, expected = HARD[name]
    fit = least_squares(function, np.array(start, float))
    assert fit.success.all(), fit
    close(fit.x[0], expected, atol=1e-6)


@pytest.mark.parametrize(
    "function",
    [
        lambda p: 2 * p.detach() - p - 3,
        lambda p: p.round() - 5,
        lambda p: torch.where(p < 2, p - 5, torch.nan),
        lambda p: torch.where(p < 2, p - 5, 10),
    ],
    ids=["wrong slope", "flat", "a wall of NaN", "a jump"],
)
def test_a_stall_is_no_success(function):
    fit = least_squares(function, [1.0])
    assert fit.status.tolist() == [Status.STALLED] and not fit.success.any()


def test_the_step_limit_and_the_tolerances():
    call = decay, START, (T, Each(curves(3)))
    fit, full = least_squares(*call, max_steps=2), least_squares(*call)
    assert (fit.status == Status.MAX_STEPS).all() and (fit.steps == 2).all()
    close(fit.cost, fit.fun.square().sum(1) / 2)
    assert least_squares(*call, max_steps=0).x.tolist() == [START] * 3
    for name in ("xtol", "ftol", "gtol"):
        loose = least_squares(*call, **{name: 1e-2})
        assert (loose.status == Status[name.upper()]).all() and (loose.steps < full.steps).all()
        close(loose.cost, full.cost, 1e-2)


@pytest.mark.parametrize("by_hand", [True, False])
def test_as_many_unknowns_as_samples(by_hand, monkeypatch):
    monkeypatch.setattr(triangular, "_MOST_BY_HAND_ON_CPU", 99 if by_hand else 0)
    mixing, ys = torch.eye(20).double() + torch.randn(20, 20) / 10, torch.rand(3, 20).double() - 0.5

    def residual(x, _, y):
        return torch.cat([(mixing @ x).tanh() - y, 0.3 * x.diff()])

    bounds = -0.2, 1
    fit = least_squares(residual, np.zeros(20), (T, Each(ys)), bounds=bounds)
    agrees(fit, scipys(ys, x0=np.zeros(20), function=residual, bounds=bounds), atol=1e-6)


def test_complex_residuals():
    z = torch.polar(2 * torch.ones_like(T), 0.7 * T)
    close(
        least_squares(lambda p, z: p[0] * torch.exp(1j * p[1] * T) - z, [1, 0.5], z).x, [[2, 0.7]]
    )


def test_error_bars_are_refused_after_the_data_have_changed():
    ys = curves(3)
    fit = least_squares(decay, START, (T, Each(ys)))
    expected = least_squares(decay, START, (T, Each(ys))).stderr
    fit.x.zero_()
    close(fit.stderr, expected)
    ys[1] *= 2
    with pytest.raises(RuntimeError, match="changed since the fit"):
        fit.covariance  # noqa: B018


@pytest.mark.parametrize("start", [[1, 1, 0.8, 0], [1, 1, 1, 0]])
def test_differences_stand_in_for_a_derivative_that_is_nan(start):
    def stretched(p, t, y):
        return p[0] * torch.exp(-((t / p[1]) ** p[2])) + p[3] - y

    ys = stretched([2, 1.5, 0.6, 0.1], T, 0.01 * torch.randn(2, len(T)))
    with pytest.warns(match="Differences stand in"):
        fit = least_squares(stretched, start, (T, Each(ys)))
    expected = scipys(ys, x0=start, function=stretched)
    agrees(fit, expected, rtol=1e-5)
    close(fit.covariance, [np.linalg.inv(r.jac.T @ r.jac) * r.cost / 10 for r in expected], 1e-3)


def brown_dennis(p, t, _):
    return (p[0] + t * p[1] - t.exp()) ** 2 + (p[2] + p[3] * t.sin() - t.cos()) ** 2


def penalty(p, *_):
    return torch.cat([1e-5**0.5 * (p - 1), p.square().sum()[None] - 0.25])


@pytest.mark.parametrize(
    ("function", "start"), [(brown_dennis, [25, 5, -5, -1]), (penalty, list(range(1, 11)))]
)
def test_large_residuals(function, start):
    t = torch.arange(1, 21).double() / 5
    fit = least_squares(function, start, (t, None))
    assert fit.success.all()
    close(fit.cost, [scipys([None], t, start, function)[0].cost])


def test_a_steep_start_does_not_make_a_stall_a_success():
    i = torch.arange(1, 11).double()
    fit = least_squares(lambda p: 2 + 2 * i - (i * p[0]).exp() - (i * p[1]).exp(), [3, 4])
    assert fit.success.item() == (fit.cost.item() < 62.2)  # Jennrich and Sampson's minimum.


def test_a_wide_linear_problem_gives_the_solution_of_lstsq(device):
    matrix, targets = torch.randn(150, 110).double(), torch.randn(2, 150).double()
    args = matrix, Each(targets)
    fit = least_squares(lambda p, a, y: a @ p - y, torch.zeros(110), args, devices=device)
    assert fit.success.all() and fit.steps.max() < 10
    close(fit.x, torch.linalg.lstsq(matrix, targets.T).solution.T, 1e-6, 1e-8)


def test_many_unknowns_lose_no_digits_to_a_bad_condition():
    """Products of the Jacobian serve the first problem, and would ruin the errors of the last."""
    left, right = (torch.linalg.qr(torch.randn(rows, 100).double()).Q for rows in (130, 100))
    singular_values = torch.stack([torch.logspace(0, -end, 100).double() for end in (1, 3, 7)])
    matrices, truth = left * singular_values[:, None] @ right.T, torch.randn(100).double()
    args = Each(matrices), Each(matrices @ truth)
    fit = least_squares(lambda x, a, y: a @ x - y, truth * 0, args, absolute_sigma=True)
    assert fit.success.all()
    close(fit.x, truth.expand(3, -1), 0, 1e-7)
    close(fit.stderr, (right / singular_values[:, None]).norm(dim=2), 1e-7)


def test_a_filter_that_all_problems_share():
    signals, taps = torch.randn(3, 12).double(), torch.tensor([0.2, 1, -0.4]).double()
    ys = np.stack([np.correlate(signal, taps.numpy(), "same") for signal in signals.exp().numpy()])

    def residual(x, taps, y):
        return torch.conv1d(x.exp()[None], taps[None, None], padding=1)[0] - y

    fit = least_squares(residual, torch.zeros(12).double(), (taps, Each(ys)), devices="cpu")
    close(fit.x, signals)
