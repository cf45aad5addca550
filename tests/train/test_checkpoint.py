"""A trainer's state resumes anywhere, and loads whole or not at all."""

import copy
import io
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

from branchpar import ParallelTrainer
from tests.ensemble import ADAM, SGD, Both, net, nets, squared_error

DATA = Path(__file__).parents[1] / "data"


def models():
    return [net(nn.BatchNorm1d(4), nn.Tanh()) for _ in range(3)]


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def as_text(state):
    with torch._tensor_str.printoptions(precision=10):
        return repr(state)


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("static", [(True, False), (False, True), (True, True)], ids=str)
def test_five_steps_and_five_more_are_ten(device, static, accumulate):
    here, there = (device, "cpu") if static[0] else ("cpu", device)
    options = {"optimizer": [ADAM, ADAM, SGD], "accumulate": accumulate}
    whole = Both(models(), here, static=static[0], **options).run(5)
    whole.change(lambda side: side.active.__setitem__(2, False))
    state = whole.trainer.state_dict()
    whole.run(5)  # The state is a copy, which these steps leave alone.

    # This one has trained on its own, and so has recordings and gradients to be rid of.
    resumed = Both(models(), there, static=static[1], **options).run(7)
    resumed.trainer.load_state_dict(through_a_file(state))
    for call in range(5, 10):
        torch.manual_seed(call)
        resumed.trainer.step(*resumed.batch())
    ends = [both.trainer.state_dict() for both in (resumed, whole)]
    assert ends[0]["active"] == [True, True, False]
    for ours, theirs in zip(ends[0]["models"], ends[1]["models"], strict=True):
        for part in (lambda own: own["model"], lambda own: own["optimizer"]["state"]):
            torch.testing.assert_close(part(ours), part(theirs), rtol=1e-4, atol=1e-5)


def test_loading_shares_nothing_with_the_state():
    trainer = Both(nets(), "cpu").run(2).trainer
    state = trainer.state_dict()
    before = as_text(state)
    trainer.load_state_dict(state)
    trainer.step(torch.ones(2, 4), torch.ones(2, 1))
    assert as_text(state) == before


def test_kernel_settings_stay_those_of_the_live_optimizer():
    state = Both(nets(), "cpu", partial(ADAM, fused=True)).run(2).trainer.state_dict()
    trainer = ParallelTrainer(nets(), partial(torch.optim.Adam, lr=5), squared_error)
    trainer.load_state_dict(state)
    group = trainer.optimizers[0].param_groups[0]
    assert (group["lr"], group["fused"]) == (0.02, None)


def spoil(function):
    def change(state):
        function(state["models"][2])
        return state

    return change


MISFITS = {
    "not the state of a ParallelTrainer": lambda state: state["models"][0]["model"],
    "saved in format 2": lambda state: state | {"format": 2},
    "has 2 models": lambda state: state | {"models": state["models"][:2], "active": [True] * 2},
    r"\('0', '1', 'b'\)": spoil(lambda own: own.update(name="b")),
    "it lacks '0.bias'": spoil(lambda own: own["model"].pop("0.bias")),
    "the model has no 'x'": spoil(lambda own: own["model"].update(x=torch.ones(1))),
    r"'0.bias' has the shape \(9,\)": spoil(
        lambda own: own["model"].update({"0.bias": torch.ones(9)})
    ),
    "trained by SGD, not Adam": spoil(lambda own: own.update(optimizer_class="SGD")),
    r"groups have \[3\] parameters": spoil(
        lambda own: own["optimizer"]["param_groups"][0]["params"].pop()
    ),
    "the exp_avg of parameter 1": spoil(
        lambda own: own["optimizer"]["state"][1].update(exp_avg=torch.ones(9))
    ),
    "between two updates": lambda state: spoil(lambda own: own["window"].update(pending=1))(
        state | {"accumulate": 2}
    ),
    "damaged": spoil(lambda own: own.pop("window")),
}


@pytest.mark.parametrize("message", MISFITS)
@pytest.mark.real_devices
def test_a_state_that_does_not_fit_changes_nothing(message):
    state = Both(nets(), "cpu", static=False).run(1).trainer.state_dict()
    both = Both(nets(), "cpu").run()
    with pytest.raises(ValueError, match=message):
        both.trainer.load_state_dict(MISFITS[message](state))
    both.run(2)


@pytest.mark.parametrize("lose", [list.pop, list.clear, lambda own: own.__setitem__(0, None)])
def test_a_state_that_lacks_a_gradient_is_refused(lose):
    models = nets()
    models[2].unused = nn.Parameter(torch.ones(1))
    both = Both(models, "cpu", static=False, accumulate=2).run(1)
    both.trainer.load_state_dict(state := both.trainer.state_dict())
    lose(state["models"][1]["window"]["gradients"])
    with pytest.raises(ValueError, match="model '1': it lacks a gradient"):
        both.trainer.load_state_dict(state)
    both.run(1)


def test_a_module_that_refuses_its_state_undoes_the_load():
    state, both = Both(nets(), "cpu").run(1).trainer.state_dict(), Both(nets(), "cpu").run()
    refusals = [KeyError("mine")]

    def refuse(*_):
        if refusals:
            raise refusals.pop()

    both.trainer.models[2].register_load_state_dict_pre_hook(refuse)
    with pytest.raises(KeyError, match="mine"):
        both.trainer.load_state_dict(state)
    both.run(2)


def pinned():
    """The run whose state after 3 calls is in the files, with a fourth call's arguments."""
    layers = {name: nn.Linear(2, 1) for name in "ab"}
    for value, layer in enumerate(layers.values(), 1):
        nn.init.constant_(layer.weight, value)
        nn.init.zeros_(layer.bias)
    trainer = ParallelTrainer(layers, torch.optim.Adam, nn.MSELoss(), static=True, accumulate=2)
    return trainer, (torch.eye(2), torch.zeros(2, 1))


def test_format_1_still_loads():
    expected, args = pinned()
    resumed = copy.deepcopy(expected)
    resumed.load_state_dict(torch.load(DATA / "trainer-format-1.pt", weights_only=True))
    unpickled = torch.load(DATA / "trainer-pickle-format-1.pt", weights_only=False)
    for _ in range(3):
        expected.step(*args)
    for _ in range(2):
        losses = expected.step(*args)
        torch.testing.assert_close([resumed.step(*args), unpickled.step(*args)], [losses] * 2)


@pytest.mark.parametrize(
    "optimizer",
    [
        ADAM,
        partial(torch.optim.AdamW, amsgrad=True),
        partial(torch.optim.RMSprop, centered=True, momentum=0.5),
        torch.optim.Adagrad,
        torch.optim.NAdam,
    ],
)
def test_a_state_that_lacks_any_part_of_an_optimizers_is_refused_at_once(optimizer):
    trainer = Both(nets(), "cpu", optimizer, static=False).run(2).trainer
    whole = trainer.state_dict()
    trainer.step(torch.ones(2, 4), torch.ones(2, 1))
    before = as_text(trainer.state_dict())
    for key in (*whole["models"][2]["optimizer"]["state"][1], "lr", "eps"):
        state = copy.deepcopy(whole)
        own = state["models"][2]["optimizer"]
        del (own["param_groups"][0] if key in ("lr", "eps") else own["state"][1])[key]
        with pytest.raises(ValueError, match=f"model '2'.* lacks '{key}'.* Nothing was changed"):
            trainer.load_state_dict(state)
    assert as_text(trainer.state_dict()) == before
    trainer.load_state_dict(whole)
