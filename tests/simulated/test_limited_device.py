"""The only accelerator has no float64, no ``record_stream`` and no graphs, like Apple's GPUs."""

import copy

import pytest
import torch
from torch import nn

from branchpar import (
    Batches,
    CapturedStep,
    Each,
    FallbackWarning,
    ParallelTrainer,
    curve_fit,
    least_squares,
    minimize,
    parallelize,
)
from branchpar.core.placement import has_float64
from branchpar.core.runtime.streams import OWN_STREAMS
from branchpar.report import selfcheck
from tests import simulator
from tests.ensemble import ADAM, nets
from tests.graphs import five
from tests.loop import Apply, assert_acts_alike, assert_close, mlp, pair, training
from tests.simulator import kernels

DEVICE = torch.device("sim:0")


@pytest.fixture(autouse=True)
def limited(monkeypatch):
    monkeypatch.setattr(kernels, "LACKS", {torch.float64, "record_stream"})
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    monkeypatch.delitem(OWN_STREAMS, "sim")
    has_float64.cache_clear()
    with kernels.all_in_python():
        yield
    has_float64.cache_clear()
    simulator.reset()  # Such a device has one stream, so its memory needs no record_stream.


def test_branches_and_graphs(options):
    models = pair([mlp(), mlp(), mlp()], [DEVICE, DEVICE, "cpu"], "cat", **options)
    assert_acts_alike(*models, training(DEVICE))
    assert_acts_alike(*five(devices="auto", **options), training(DEVICE))
    model = Apply(lambda self, x: self.linear(x) + self.other(x), other=mlp()).to(DEVICE)
    assert_acts_alike(parallelize(copy.deepcopy(model), **options), model, training(DEVICE))


def test_a_captured_step_is_simply_called():
    step = CapturedStep(lambda x: x * 2)
    assert [step(torch.ones(1).to(DEVICE)).item() for _ in range(6)] == [2] * 6


@pytest.mark.filterwarnings("ignore:.*has no float64:branchpar.FallbackWarning")
def test_fit(static):
    models, x, y, histories = nets(3), torch.randn(12, 4), torch.randn(12, 1), []
    for devices in ("auto", "cpu"):
        options = {"devices": devices, "static": static and devices == "auto"}
        trainer = ParallelTrainer(copy.deepcopy(models), ADAM, nn.MSELoss(), **options)
        batches = Batches(x, y, batch_size=4)
        histories.append(trainer.fit(batches, 3, validation=batches, restore_best=True))
    torch.testing.assert_close(*(history.validation for history in histories), rtol=1e-4, atol=1e-5)


def test_a_static_trainer_says_why_it_does_not_fuse():
    trainer = ParallelTrainer(nets(2), ADAM, nn.MSELoss(), devices="auto", static=True)
    with pytest.warns(FallbackWarning, match="sim:0 has no float64"):
        for _ in range(4):
            trainer.step(torch.ones(2, 4), torch.ones(2, 1))


@pytest.mark.parametrize("place", ["cpu", DEVICE])
def test_the_solvers_run_on_the_cpu(place):
    t, rates = torch.linspace(0, 4, 16), torch.tensor([0.5, 2.0])
    curves = torch.exp(-rates[:, None] * t).to(place)
    fit = curve_fit(lambda t, rate: torch.exp(-rate * t), t.to(place), curves)
    assert_close(fit["rate"], rates)
    assert fit.stderr is not None
    start, targets = torch.zeros(1).to(place), Each(rates.to(place))
    assert_close(least_squares(torch.sub, start, (targets,), devices=place).x[:, 0], rates)
    assert_close(minimize(lambda x, c: ((x - c) ** 2).sum(), start, (targets,)).x[:, 0], rates)


def test_the_self_check(monkeypatch):
    monkeypatch.setattr(selfcheck, "_STEPS", 2)
    monkeypatch.setattr(selfcheck, "_seconds", lambda works, **_: [1.0 for _ in works])
    monkeypatch.setattr(selfcheck, "_DEEP", 3)
    assert selfcheck.run()
