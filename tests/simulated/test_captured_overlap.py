"""Inside one graph over several devices, no device waits for another's branch."""

from functools import partial

import pytest
import torch
from torch import nn

from branchpar import CapturedStep, ParallelBranches
from branchpar.replay.graphs import recording
from tests import simulator
from tests.front_ends import ADAM, train
from tests.loop import mlp

DEVICES = ["sim:0", "sim:1"]


class ByHand(nn.ModuleList):
    def forward(self, x):
        return sum(b(x.to(device)).to(x.device) for b, device in zip(self, DEVICES, strict=True))


def captured(kind):
    branches = [mlp().to(device) for device in DEVICES]
    middle = ByHand(branches) if kind == "by hand" else ParallelBranches(branches, merge="sum")
    model = nn.Sequential(nn.Linear(4, 4).to(DEVICES[0]), middle)
    optimizer = ADAM(model.parameters())
    step = CapturedStep(partial(train, model, optimizer), optimizer)
    return partial(step, torch.ones(2, 4, device=DEVICES[0]))


@pytest.mark.parametrize("kind", ["branches", "by hand"])
@pytest.mark.parametrize("filling", [0, 2**22], ids=["narrow", "wide"])
def test_the_branches_overlap_forward_and_backward(monkeypatch, kind, filling):
    monkeypatch.setattr("branchpar.replay.graphs.workspace._FILLING", filling)
    step, replayed, replay = captured(kind), [], simulator.Graph.replay
    monkeypatch.setattr(simulator.Graph, "replay", lambda g: replayed.append(g) or replay(g))
    for _ in range(8):
        step()
    for name in ("tanh.out", "tanh_backward.grad_input"):
        first, second = (kernel for kernel in replayed[-1].kernels if kernel.name == name)
        assert not simulator.ordered(first, second)


def test_without_its_waits_a_launch_races_with_the_second_device(monkeypatch):
    monkeypatch.setattr(recording, "launch", lambda workspace, segment: segment.replay())
    step = captured("branches")
    for _ in range(8):
        step()
    assert simulator.races()
    simulator.reset()
