"""``BRANCHPAR_OFF`` turns the solvers' fast paths off, without a warning."""

import logging
from unittest import mock

import pytest
import torch

from branchpar import Each, least_squares
from branchpar.solve import run
from branchpar.solve.function import pure
from tests.curves import close
from tests.solve.kernels import in_a_kernel

pytestmark = pytest.mark.real_devices


def offset(p, y):
    return p - y


@pytest.mark.parametrize("unknowns", [1, 13], ids=["whole solve", "update"])
def test_without_kernels_the_tensor_path_runs_and_says_why(unknowns, device, monkeypatch, caplog):
    monkeypatch.setenv("BRANCHPAR_OFF", "kernels")
    monkeypatch.setattr(run, "kernel_for", None)
    ys = torch.rand(3, unknowns, dtype=torch.float64)
    with caplog.at_level(logging.DEBUG, "branchpar"):
        fit = least_squares(offset, [0.0] * unknowns, Each(ys), compile=True, devices=device)
    close(fit.x, ys)
    note = "Took the tensor path: BRANCHPAR_OFF turns kernels off."
    assert note in fit.notes and note in caplog.text


def test_without_shortcuts_each_call_probes_the_function(device, monkeypatch):
    ys, probes = torch.arange(4.0)[:, None], mock.Mock(wraps=pure.CallProbe)
    in_a_kernel(least_squares, offset, [0.0], Each(ys), devices=device)
    monkeypatch.setattr(pure, "CallProbe", probes)
    for switched_off, calls in (("", 0), ("shortcuts", 1), ("shortcuts", 2)):
        monkeypatch.setenv("BRANCHPAR_OFF", switched_off)
        close(in_a_kernel(least_squares, offset, [0.0], Each(ys), devices=device).x, ys, 1e-5)
        assert probes.call_count == calls
