"""Wide minima are confirmed without a Hessian, and nothing else is."""

from unittest import mock

import pytest
import torch

from branchpar import Each, minimize
from branchpar.solve import confirm
from tests.curves import close

pytestmark = pytest.mark.real_devices


def screened(*args, **options):
    verdicts = []

    def noting(*args, screen=confirm.screen):
        verdicts.extend((passed := screen(*args)).tolist())
        return passed

    with mock.patch.object(confirm, "screen", noting):
        return minimize(*args, **options), verdicts


def test_a_saddle_in_any_direction_is_left(device):
    def objective(x, turn, curvatures):
        z = turn @ (x - 1)
        return 1 + (curvatures * z**2).sum() / 2 + z[0] ** 4 / 4

    weakest = torch.tensor([1, 0.5, -1, -1e-2, -1e-4] * 2, dtype=torch.float64)
    curvatures = 1 + torch.rand(len(weakest), 40, dtype=torch.float64)
    curvatures[:, 0] = weakest
    turns = torch.linalg.qr(torch.randn(len(weakest), 40, 40, dtype=torch.float64)).Q
    args = Each(turns), Each(curvatures)
    fit, verdicts = screened(objective, torch.ones(40).double(), args, devices=device)
    assert verdicts == (weakest > 0).tolist() and fit.success.all()
    close(fit.cost, 1 - weakest.clamp(max=0) ** 2 / 4, 1e-12, 0)


def test_bounds_hold_some_unknowns(device):
    targets = 2 * torch.randn(3, 40, dtype=torch.float64)
    options = {"bounds": (-1, 1), "devices": device}
    fit, verdicts = screened(lambda x, y: (x - y).cosh().sum(), [0] * 40, Each(targets), **options)
    assert verdicts == [True] * 3
    close(fit.x, targets.clamp(-1, 1), 0, 1e-5)


def test_a_slope_that_a_loose_tolerance_has_left_is_no_minimum(device):
    start = torch.full((40,), 3.0, dtype=torch.float64)
    fit, verdicts = screened(lambda x: (x - 1).cosh().sum(), start, gtol=10, devices=device)
    assert verdicts == [False]
    close(fit.cost, [40 * torch.tensor(2.0).double().cosh()])
