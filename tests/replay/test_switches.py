"""``BRANCHPAR_OFF`` turns replay and its parts off, without a warning, and reports say so."""

import logging

import pytest
import torch
from torch import nn

from branchpar import Batches, CapturedStep, Each, ParallelBranches, describe, least_squares
from branchpar.train.static.device_step import DeviceStep
from tests.ensemble import Both, net, nets
from tests.loop import assert_close

pytestmark = [pytest.mark.accelerators(1), pytest.mark.filterwarnings("error")]


def words_of(subject):
    return " ".join(str(describe(subject)).split())


@pytest.mark.parametrize(
    ("name", "note"), [("replay", "turns replay off"), ("dataflow", "turns dataflow off")]
)
@pytest.mark.parametrize("kind", ["static", "captured"])
def test_modules_and_steps(device, monkeypatch, kind, name, note):
    monkeypatch.setenv("BRANCHPAR_OFF", name)
    layers, x = [nn.Linear(4, size).to(device) for size in (2, 3)], torch.randn(5, 4).to(device)
    subject = ParallelBranches(layers, merge="cat", static=kind == "static")
    subject = CapturedStep(subject) if kind == "captured" else subject
    with torch.no_grad():
        for _ in range(7):
            assert_close(subject(x), torch.cat([layer(x) for layer in layers], 1))
    assert note in words_of(subject)


def test_a_trainer_still_fuses_without_replay(device, monkeypatch, caplog):
    monkeypatch.setenv("BRANCHPAR_OFF", "replay")
    monkeypatch.setattr(DeviceStep, "record", None)
    with caplog.at_level(logging.DEBUG, "branchpar"):
        both = Both([*nets(2), net(width=2)], device).run(7)
    assert both.runs_as == ["fused", "fused", "eager"]
    assert "turns replay off" in words_of(both.trainer)
    assert "Model '2' (TRAIN): eager, since BRANCHPAR_OFF turns replay off" in caplog.text


def test_a_sweep_is_replayed_step_by_step_without_feeds(device, monkeypatch):
    monkeypatch.setenv("BRANCHPAR_OFF", "feed")
    monkeypatch.setattr(DeviceStep, "next_step", None)
    trainer = Both(nets(2), device).trainer
    trainer.fit(Batches(torch.randn(16, 4), torch.randn(16, 1), batch_size=2), progress=False)
    assert "one CUDA graph" in words_of(trainer)


def test_a_solver(device, monkeypatch):
    monkeypatch.setenv("BRANCHPAR_OFF", "replay")
    targets = torch.tensor([[1.0], [2.0]]).to(device)
    fit = least_squares(lambda p, y: p - y, [0.0], Each(targets), compile=False)
    assert "turns replay off" in fit.notes[0] and "replayed" not in fit.notes[0]
    assert_close(fit.x.cpu().float(), targets.cpu())
