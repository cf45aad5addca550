"""Shared parameters, against SciPy on the joint problem."""

import pickle

import numpy as np
import pytest
import scipy.optimize
import torch

from branchpar import Each, Status, curve_fit
from tests.curves import close

pytestmark = pytest.mark.real_devices
T = np.linspace(0, 9, 40)
NAMES, START = ("fast", "a", "slow", "b"), [0.7, 1, 4, 1]


def model(t, fast, a, slow, b):
    exp = torch.exp if isinstance(t, torch.Tensor) else np.exp
    return a * exp(-t / fast) + b * exp(-t / slow)


def simulated(count=4):
    generator = np.random.default_rng(0)
    a, b = generator.uniform(1, 3, (2, count, 1))
    return model(T, 0.5, a, 3, b) + 0.01 * generator.normal(size=(count, len(T)))


def check(fit, ys, shared, bounds=(-np.inf, np.inf), **options):
    """Fit all curves as one in SciPy. ``places`` says which unknowns belong to each."""
    places = np.arange(4 * len(ys)).reshape(-1, 4)
    places = np.where(np.isin(NAMES, shared), places[0], places)
    kept, places = np.unique(places, return_inverse=True)

    def joint(_, *p):
        rows = zip(ys, np.array(p)[places], strict=True)
        return np.concatenate([model(T[: len(y)], *row) for y, row in rows])

    start, *sides = (np.broadcast_to(values, 4)[kept % 4] for values in (START, *bounds))
    options |= {"method": "trf", "jac": "3-point", "ftol": 1e-15, "xtol": 1e-15, "gtol": 1e-15}
    x, covariance = scipy.optimize.curve_fit(
        joint, None, np.concatenate(ys), start, bounds=sides, **options
    )
    rows = fit.success.cpu()
    close(fit.x[rows], x[places], 1e-5)
    close(fit.covariance[rows], [covariance[np.ix_(row, row)] for row in places], 1e-3, 1e-10)
    close(fit.stderr[rows], np.diag(covariance)[places] ** 0.5, 1e-3)


@pytest.mark.parametrize(
    ("shared", "options"),
    [
        (("fast", "slow"), {}),
        (("slow",), {"absolute_sigma": True}),
        (NAMES, {}),
        (("fast", "slow"), {"bounds": ([0.55, 0, 0, 0], [9, 2, 9, 9])}),
        (("fast", "slow"), {"loss": "soft_l1", "f_scale": 0.01}),
    ],
)
def test_values_and_errors_are_those_of_the_joint_problem(shared, options, device):
    ys = simulated()
    fit = curve_fit(model, T, ys, START, shared=shared, devices=device, chunk_size=3, **options)
    check(pickle.loads(pickle.dumps(fit)), ys, shared, **options)
    assert len(fit["slow"].unique()) == 1
    assert fit.at_bound[:, 0].all() == ("bounds" in options)


def test_unequal_lengths_a_failed_curve_and_numpy():
    ys = [y[:length] for y, length in zip(simulated(), (40, 25, 31, 25), strict=True)]
    ys[1][3] = np.nan
    for f in (model, lambda t, *p: model(np.array(t), *p), lambda t, *p: model(t, *p) + 0 * t[24]):
        shared = ("fast", "slow") if f is model else ("p0", "p2")
        fit = curve_fit(f, Each([T[: len(y)] for y in ys]), Each(ys), START, shared=shared)
        assert fit.status[1] == Status.NOT_FINITE and fit.stderr[1].isnan().all()
        check(fit, [ys[0], *ys[2:]], ("fast", "slow"))


def test_equal_lifetimes_at_the_start_are_no_solution():
    fit = curve_fit(model, T, simulated(), shared=("fast", "slow"))
    assert fit.success.all()
    close(fit.x[0, ::2].sort().values, [0.5, 3], 0.02)


@pytest.mark.parametrize("scale", [1e-20, 1e12])
def test_the_data_may_be_of_another_size_than_the_start(scale):
    fit, plain = (
        curve_fit(model, T, s * simulated(), START, shared=NAMES[::2]) for s in (scale, 1)
    )
    assert fit.success.all()
    close(fit.x[:, ::2].sort().values, plain.x[:, ::2], 1e-5)


def test_a_shared_centre_midway_between_two_peaks_is_no_solution():
    def peak(t, height, centre):
        return height * torch.exp(-((t - centre) ** 2))

    t = torch.linspace(-6, 6, 61, dtype=torch.float64)
    ys = torch.tensor([[1], [2]]) * (peak(t, 1, -1.5) + peak(t, 1, 1.5))
    fit = curve_fit(peak, t, ys, [1, 0], shared="centre")
    assert fit.success.all()
    close(fit.x.abs(), curve_fit(peak, t, ys, [1, 1]).x, 1e-5)


def test_no_success_without_a_joint_minimum():
    fit = curve_fit(model, T, simulated(), START, shared=("fast", "slow"), max_steps=2)
    assert (fit.status == Status.MAX_STEPS).all()
    idle = curve_fit(lambda t, a, b: a * t + 0 * b, T, simulated(), shared="b")
    assert (idle.status == Status.STALLED).all() and idle.stderr[:, 1].isinf().all()


def test_counts_get_the_joint_fisher_errors():
    counts = np.random.default_rng(0).poisson(np.array([[50], [90]]) * np.exp(-T / 3))
    fit = curve_fit(
        lambda t, a, tau: a * torch.exp(-t / tau), T, counts, [40, 2], noise="poisson", shared="tau"
    )

    def unlikelihood(p):
        means = p[:2, None] * torch.exp(-torch.tensor(T) / p[2])
        return (means - torch.tensor(counts) * means.log()).sum()

    # For an exponential, the Hessian at the optimum is the Fisher information.
    p = torch.cat([fit["a"], fit["tau"][:1]]).cpu()
    close(torch.func.grad(unlikelihood)(p), [0, 0, 0], atol=1e-6)
    errors = torch.func.hessian(unlikelihood)(p).inverse().diagonal().sqrt()
    close(fit.stderr, errors[torch.tensor([[0, 2], [1, 2]])])


def test_options_and_derivatives_are_checked_before_the_joint_steps():
    def detached(t, height, rate):
        return height * torch.exp(-rate * t) + rate.detach() * t if rate > 0 else height * t

    t = torch.linspace(0, 4, 20, dtype=torch.float64)
    stack = torch.stack([2 * torch.exp(-t), torch.exp(-t)])
    with pytest.raises(ValueError, match="chunk_size must be at least 1"):
        curve_fit(detached, t, stack, shared="rate", chunk_size=-1)
    with pytest.raises(TypeError, match="its derivative is wrong"):
        curve_fit(detached, t, stack, shared="rate")
