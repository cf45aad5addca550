"""Fusion and the update's kernel can be turned off, and say so."""

import logging

import torch

from branchpar.replay.optim import kernel
from branchpar.replay.optim.rules import AdamRule, Form
from tests.ensemble import Both, nets
from tests.loop import assert_acts_alike, mlp, pair, runs_as, section, training

REASON = "BRANCHPAR_OFF turns fusion off"
CUDA = torch.device("cuda", 0)


def test_models_are_not_fused(device, monkeypatch, caplog):
    monkeypatch.setenv("BRANCHPAR_OFF", "fusion")
    with caplog.at_level(logging.DEBUG, "branchpar"):
        both = Both(nets(4), device).run(7)
    assert "fused" not in both.runs_as and REASON in both.notes and REASON in caplog.text


def test_branches_are_not_fused(device, monkeypatch):
    monkeypatch.setenv("BRANCHPAR_OFF", "fusion")
    model, loop = pair([mlp() for _ in range(4)], device, "cat", static=True)
    assert_acts_alike(model, loop, training(device), 7)
    assert "fused" not in runs_as(model) and REASON in " ".join(section(model)["notes"])


def test_an_update_gets_no_kernel(monkeypatch):
    monkeypatch.setattr(kernel, "_loaded", lambda *_: "kernel")
    wish = AdamRule, Form(*[False] * 6), torch.float32, CUDA
    assert kernel.kernel_for(*wish) == "kernel"
    monkeypatch.setenv("BRANCHPAR_OFF", "update")
    assert kernel.kernel_for(*wish) is None
