"""A static trainer obeys changes, and falls back where it cannot be exact."""

import copy
import gc
import random
import warnings
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import SGD
from torch.utils.checkpoint import checkpoint

from branchpar import Each, FallbackWarning, ParallelTrainer
from tests.ensemble import ADAM, Both, alone, net, nets, squared_error
from tests.loop import Apply, runs_as


def applying(function, count=3, **attributes):
    return [net(Apply(function, **copy.deepcopy(attributes))) for _ in range(count)]


def replace_data(side):
    side.models[1][0].weight.data = side.models[1][0].weight.data * 2


def replace_state_data(side):
    for state in side.optimizers[1].state.values():
        state["exp_avg"].data = state["exp_avg"] * 0


def replace_state_data_and_keep_the_old(side):
    side.old = [state["exp_avg"].data for state in side.optimizers[1].state.values()]
    replace_state_data(side)


def replace_layer(side):
    old, new = side.models[1][2], nn.Linear(4, 1).to(side.models[1][0].weight.device)
    side.models[1][2] = new
    old.requires_grad_(False)
    side.optimizers[1].add_param_group({"params": list(new.parameters()), "lr": 0.1})


def step_by_hand(side):
    side.optimizers[1].zero_grad()
    side.models[1][0].bias.sum().backward()
    side.optimizers[1].step()


def reload_optimizer(side):
    side.optimizers[1].load_state_dict(copy.deepcopy(side.optimizers[0].state_dict()))


def set_group(**settings):
    return lambda side: side.optimizers[1].param_groups[0].update(settings)


CHANGES = {
    "reloaded": lambda side: side.models[1].load_state_dict(side.models[0].state_dict()),
    "data replaced": replace_data,
    "layer replaced": replace_layer,
    "frozen": lambda side: side.models[1][0].requires_grad_(False),
    "eval": lambda side: side.models[1].eval(),
    "attribute": lambda side: setattr(side.models[1][1][1], "negative_slope", 0.5),
    "learning rate": set_group(lr=0.1),
    "weight decay": set_group(weight_decay=0.5),
    "optimizer reloaded": reload_optimizer,
    "state cleared": lambda side: side.optimizers[1].state.clear(),
    "state data replaced": replace_state_data,
    "state data replaced, the old kept": replace_state_data_and_keep_the_old,
    "stepped by hand": step_by_hand,
    "gradients cleared": lambda side: side.models[1].zero_grad(),
    "to double and back": lambda side: side.models[1].double().float(),
}


@pytest.mark.parametrize("name", CHANGES)
@pytest.mark.parametrize("width", [4, 3], ids=["fused", "alone"])
def test_a_change_takes_effect_on_the_next_call(device, width, name):
    def model(width):
        return net(nn.Sequential(nn.BatchNorm1d(width, affine=False), nn.LeakyReLU()), width=width)

    if width == 3 and (name.endswith("reloaded") or name == "layer replaced"):
        width = 4
    both = Both([model(4), model(width), model(4)], device).run(6)
    both.change(CHANGES[name]).run(1).run(7)
    assert both.runs_as[::2] == ["fused"] * 2 and "warm-up" not in both.runs_as


def test_a_layer_that_is_thawed_trains(device):
    both = Both(nets(), device)
    both.change(lambda side: [model[0].requires_grad_(False) for model in side.models]).run(7)
    assert both.runs_as == ["fused"] * 3
    both.change(lambda side: side.models[1][0].requires_grad_(True)).run(1).run(6)


@pytest.mark.parametrize("where", ["module", "parameter", "optimizer"])
def test_a_hook_that_is_added_later_fires(device, where):
    both, fired = Both(nets(), device).run(), []
    model, optimizer = both.trainer.models[1], both.trainer.optimizers[1]
    register = {
        "module": model[0].register_forward_hook,
        "parameter": model[0].weight.register_hook,
        "optimizer": optimizer.register_step_post_hook,
    }[where]
    with register(lambda *_: fired.append(1)), warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always", FallbackWarning)
        both.run(6)
    assert (len(fired), len(seen)) == (6, where != "optimizer")
    assert both.run(3).runs_as == ["fused"] * 3


def test_batches_of_other_sizes(device):
    both = Both(nets(), device)
    both.run(15, lambda call: both.batch([5, 5, 1][call % 3]))
    assert both.runs_as == ["fused"] * 3

    def ragged(call):
        xs = [torch.randn(size, 4).to(device) for size in (2, 3, 2)]
        return Each(xs), Each([x[:, :1] * 2 for x in xs])

    assert both.run(batch=ragged).runs_as == ["fused", alone(device), "fused"]
    both.run(2)


@pytest.mark.real_devices
def test_ever_changing_shapes_are_not_watched(monkeypatch):
    both = Both(nets(2), "cpu")
    both.run(40, lambda call: both.batch(call + 1))
    monkeypatch.setattr("branchpar.train.static.replayer.model_calls_of", None)
    both.run(460, lambda call: both.batch(call + 1), rtol=1e-3)
    assert "change too often" in both.notes


@pytest.mark.parametrize("count", [1, 3])
def test_a_weight_that_is_annealed_in_a_closure(device, count):
    if count == 1 and device.type == "cpu":
        pytest.skip("a single model on the CPU is never replayed")
    weight = [1.0]
    both = Both(nets(count), device, loss=lambda *args: squared_error(*args) * weight[0]).run(8)
    fast, weight[0] = both.runs_as, 0.5
    assert both.run(8).runs_as == fast == ["fused" if count > 1 else "replay"] * count


def test_a_layer_that_pythons_random_skips(device):
    models = applying(lambda self, x: self.linear(x) if random.random() < 0.99 else x)
    both = Both(models, device)
    with pytest.warns(FallbackWarning, match="Python's or NumPy's random"):
        both.run(batch=lambda call: random.seed(call) or both.batch())


def scaled_by(read):
    return lambda self, x: self.linear(x) * read(x.detach().abs())


READS = {
    "item": lambda x: x.sum().item(),
    "if": lambda x: 2 if x.sum() > 0 else 3,
    "mask": lambda x: x[x > 0.5].sum(),
    "tolist": lambda x: 2 if x.tolist()[0][0] < 100 else 3,
    "numpy": lambda x: 2 if x.cpu().numpy().max() < 100 else 3,
}


@pytest.mark.parametrize("name", READS)
def test_reading_values_on_the_host(device, name):
    read = READS[name]
    if name in ("if", "mask"):  # On a GPU these are guards.
        device = torch.device("cpu")
    both = Both([*nets(2), *applying(scaled_by(read), 2)], device)
    with pytest.warns(FallbackWarning, match="eagerly: .* at test_trainer_guards.py:") as seen:
        both.run(10)
    assert len(seen) == 1
    assert both.runs_as == ["fused", "fused", "eager", "eager"]


def test_work_that_bypasses_the_dispatcher_is_not_fused():
    def forward(self, x):
        output = self.linear(x) * 1
        with torch._C._DisableTorchDispatch(), torch.no_grad():
            output.data.mul_(3)
        return output

    both = Both(applying(forward), "cpu").run()
    assert "its operations do not account for its results" in both.notes


def test_memory_that_no_operation_fills_is_not_fused():
    def forward(self, x):
        zeros = torch.empty(4)
        with torch._C._DisableTorchDispatch():
            zeros.zero_()
        return x + zeros

    assert "reads what no operation wrote" in Both(applying(forward), "cpu").run().notes


@pytest.mark.filterwarnings("ignore::branchpar.FallbackWarning")
@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: checkpoint(
            lambda x: torch.dropout(x, 0.01, True).sin(), x, use_reentrant=False
        ),
        lambda self, x: torch.manual_seed(5) and torch.dropout(x, 0.5, True),
    ],
    ids=["checkpointed", "seeded"],
)
def test_draws_that_are_rewound_are_the_loops(device, forward):
    assert "fused" not in Both(applying(forward), device).run(8).runs_as


def test_a_gradient_outside_the_optimizer(device):
    both = Both(nets(), device, lambda parameters: ADAM(parameters[2:]))
    with pytest.warns(FallbackWarning, match="not in its optimizer gets a gradient"):
        both.run()


def test_large_models_are_not_fused():
    both = Both([net(width=256) for _ in range(2)], "cpu", partial(SGD, lr=1e-3))
    assert "too large to gain" in both.run(batch=lambda call: both.batch(2048)).notes


def test_dropping_a_trainer_frees_it_and_another_takes_over(device):
    both = Both(nets(), device).run()
    models, optimizers, reference = (
        both.trainer.models,
        both.trainer.optimizers,
        weakref.ref(both.trainer),
    )
    both.trainer = ParallelTrainer(models, optimizers, squared_error, static=True)
    gc.collect()
    assert reference() is None
    assert runs_as(both.run().trainer) == ["fused"] * 3
    both.trainer.reset()
    assert both.run(1).runs_as == ["warm-up"] * 3


@pytest.mark.real_devices
def test_one_model_of_a_group_that_reads_values_on_the_cpu_runs_eagerly():
    def hook(module, arguments, output):
        return output * 0 if max(output.flatten().tolist()) > 20 else None

    both = Both(nets(4), "cpu")
    both.change(lambda side: side.models[2][0].register_forward_hook(hook))
    with pytest.warns(FallbackWarning, match="model '2' runs eagerly: Tensor.tolist"):
        both.run(8)
    assert both.runs_as == ["fused", "fused", "eager", "fused"]
