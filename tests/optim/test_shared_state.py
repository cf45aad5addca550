"""Optimizers that reach one tensor twice take the plain loop's steps."""

from functools import partial

import pytest
import torch

from branchpar import CapturedStep
from tests.ensemble import ADAM, Both, net, nets
from tests.front_ends import train
from tests.loop import assert_close, section

pytestmark = pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with dupl")


def load_from_first(optimizers):
    optimizers[1].load_state_dict(optimizers[0].state_dict())


def share_within_one(optimizers):
    first, *_, last = optimizers[0].state.values()
    last["step"] = first["step"]


def list_again(optimizers):
    parameters = optimizers[0].param_groups[0]["params"]
    parameters.append(parameters[0])


@pytest.mark.accelerators(1)
@pytest.mark.parametrize("change", [load_from_first, share_within_one, list_again])
def test_in_a_captured_step(device, change):
    def step(models, optimizers, x):
        return [train(*pair, x) for pair in zip(models, optimizers, strict=True)]

    results, steps = [], []
    for wrap in (CapturedStep, lambda step: step):
        torch.manual_seed(0)
        models = [net().to(device) for _ in range(2)]
        optimizers = [ADAM(model.parameters()) for model in models]
        steps.append(wrap(partial(step, models, optimizers)))
        for call in range(12):
            if call == 5:
                change(optimizers)
            losses = steps[-1](torch.randn(3, 4).to(device))
        results.append([losses, [optimizer.state_dict()["state"] for optimizer in optimizers]])
    assert_close(*results)
    assert "listed twice, or a tensor of its state is shared" in str(section(steps[0])["notes"])


@pytest.mark.parametrize("change", [load_from_first, share_within_one, list_again])
def test_in_a_static_trainer(device, change):
    both = Both(nets(4), device).run(4)
    both.change(lambda side: change(side.optimizers)).run(7)
    assert both.runs_as[2:] == ["fused"] * 2


def test_while_one_of_two_that_share_state_is_inactive(device):
    both = Both(nets(4), device).run(5).change(lambda side: load_from_first(side.optimizers))
    for inactive in (0, 1):
        both.change(lambda side, i=inactive: setattr(side, "active", [j != i for j in range(4)]))
        both.run(5)
