"""``ParallelTrainer(static=True)``: what is fused, and what stays live."""

import io
import re
import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.optim import SGD, Adam, AdamW, lr_scheduler
from torch.utils.checkpoint import checkpoint

from branchpar import Each, FallbackWarning, ParallelBranches, ParallelTrainer
from tests.ensemble import ADAM, Both, PlainTrainer, alone, net, nets, squared_error
from tests.loop import Apply, Unseen, assert_close


def test_models_of_one_class_each_run_as_themselves(device):
    def forward(self, x):
        return self.activation(self.linear(x)) * self.scale + self.shift

    def model(activation=torch.tanh, scale=1.0, frozen=False):
        layer = Apply(forward, activation=activation, scale=scale, shift=torch.randn(4).to(device))
        layer.linear.requires_grad_(not frozen)
        return net(layer)

    makers = [
        model,
        partial(model, torch.sin),
        partial(model, scale=2.0),
        partial(model, frozen=True),
    ]
    both = Both([make() for make in makers * 2] + [model(torch.cos)], device).run()
    assert both.column("lane")[:8] == [f"group {number}" for number in (1, 2, 1, 3)] * 2
    assert both.runs_as[8] == alone(device)
    assert re.search(r"unlike model '0', it runs cos at \S+, not tanh", both.notes)
    both.change(lambda side: side.models[0][1].shift.add_(1)).run(2)


def test_replays_run_no_python_of_the_models(device):
    ran = Unseen()

    def loss(*args):
        ran.append(1)
        return squared_error(*args)

    unlike = [] if device.type == "cpu" else [net(width=2), net(width=3)]
    both = Both(nets() + unlike, device, loss=loss).run()
    counts = []
    for _ in range(10):
        ran.clear()
        both.trainer.step(*both.batch())
        counts.append(len(ran))
    assert counts == [0] * 10


def embeddings(device):
    models = [nn.Sequential(nn.Embedding(5, 4, padding_idx=0), net()) for _ in range(3)]

    def batch(call):
        return Each(torch.randint(5, (3, 12)).to(device)), torch.randn(12, 1).to(device)

    return Both(models, device).run(batch=batch), batch


def test_a_padding_row_gets_no_gradient(device):
    both, _ = embeddings(device)
    assert both.runs_as == ["fused"] * 3
    assert not any(model[0].weight.grad[0].any() for model in both.trainer.models)


@pytest.mark.parametrize("index", [5, -1])
def test_an_index_out_of_range_is_the_loops_error(index):
    both, batch = embeddings(torch.device("cpu"))
    indices, y = batch(0)
    indices[1][3] = index
    for side in both.sides:
        with pytest.raises(IndexError, match="index out of range") as caught:
            side.step(indices, y)
        assert side is both.plain or caught.value.__notes__ == ["Raised in model '1' on cpu."]
    assert both.run(3, batch).runs_as == ["fused"] * 3


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * -0.5


def recurrent(kind):
    return lambda: Apply(lambda self, x: self.rnn(x[:, None])[0][:, 0], rnn=kind(4, 4))


def by_assignment(self, x):
    self.mean = 0.9 * self.mean + 0.1 * x.mean(0).detach()
    return x - self.mean


def with_buffer(function):
    layer = Apply(function)
    layer.register_buffer("mean", torch.zeros(4))
    return layer


def twice():
    layer = nn.Linear(4, 4)
    return nn.Sequential(layer, nn.Tanh(), layer)


def penalised(self, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(self.linear(x).tanh().sum(), x, create_graph=True)[0]


FUSED = {
    "batch norm": lambda: nn.BatchNorm1d(4),
    "GRUCell": lambda: Apply(lambda self, x: self.cell(x, self.cell(x)), cell=nn.GRUCell(4, 4)),
    "custom Function": lambda: Apply(lambda self, x: Reversed.apply(x)),
    "checkpoint": lambda: Apply(lambda self, x: checkpoint(self.linear, x, use_reentrant=False)),
    "reentrant": lambda: Apply(lambda self, x: checkpoint(self.linear, x, use_reentrant=True)),
    "buffer in place": lambda: with_buffer(lambda self, x: x - self.mean.add_(x[0].detach())),
    "number as a tensor": lambda: Apply(lambda self, x: x * torch.tensor(2.0)),
    "layer used twice": twice,
    "gradient in forward": lambda: Apply(penalised),
}
EITHER_WAY = {
    "GRU": recurrent(nn.GRU),
    "LSTM": recurrent(nn.LSTM),
    "attention": lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0),
    "weight_norm": lambda: parametrizations.weight_norm(nn.Linear(4, 4)),
    "spectral_norm": lambda: parametrizations.spectral_norm(nn.Linear(4, 4)),
    "convolution": lambda: nn.Conv1d(5, 5, 3, padding=1),
    "sgn": lambda: Apply(lambda self, x: x + x.sgn()),
}
EAGER = {
    "reads a tensor's values|waits for the GPU": lambda: nn.BatchNorm1d(4, momentum=None),
    r"changes Sequential\.1\.mean": lambda: with_buffer(by_assignment),
    r"changes Sequential\.1\.weight": lambda: nn.utils.spectral_norm(nn.Linear(4, 4)),
}


@pytest.mark.filterwarnings("ignore:.*_efficientzerotensor")
@pytest.mark.parametrize("name", FUSED | EITHER_WAY)
def test_layers(device, name):
    dtype = torch.float32 if name in ("attention", "sgn") else torch.float64
    models = [net((FUSED | EITHER_WAY)[name]()).to(dtype) for _ in range(4 if name in FUSED else 2)]
    both = Both(models, device).run(8)
    allowed = {"fused"} if name in FUSED else {"fused", alone(device)}
    allowed |= {"eager"} if name == "sgn" else set()  # Its derivative is a tensor without memory.
    assert set(both.runs_as) <= allowed, both.notes


@pytest.mark.parametrize("reason", EAGER)
def test_layers_that_run_eagerly_leave_the_others_fused(device, reason):
    both = Both([*nets(2), *nets(2, EAGER[reason])], device)
    with pytest.warns(
        FallbackWarning, match=f"models '2' and '3' run eagerly: .*({reason})"
    ) as seen:
        both.run(10)
    assert len(seen) == 1
    assert both.runs_as == ["fused", "fused", "eager", "eager"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("sizes", [(3, 3, 3, 3), (2, 3, 4)], ids=["like", "unlike"])
def test_a_hidden_state_goes_straight_back_in(device, sizes, dtype):
    def loss(cell, sequence, hidden):
        for x in sequence:
            hidden = cell(x, hidden)
        return hidden.pow(2).mean(), hidden

    both = Both([nn.GRUCell(2, size).to(dtype) for size in sizes], device, loss=loss)
    results = []
    for side in both.sides:
        torch.manual_seed(0)
        hidden = Each([torch.zeros(5, size, dtype=dtype) for size in sizes])
        for _ in range(8):
            losses, hidden = side.step(Each(torch.randn(len(sizes), 2, 5, 2, dtype=dtype)), hidden)
            results.append((losses.cpu(), list(hidden)))
    assert_close(results[:8], results[8:])
    assert set(both.runs_as) == {"fused" if len(sizes) == 4 else alone(device)}


def in_groups(kind, lr, **settings):
    return lambda p: kind([{"params": p[:1], "lr": lr * 2}, {"params": p[1:]}], lr, **settings)


OPTIMIZERS = {
    "sgd": lambda i: partial(SGD, lr=0.02 * i),
    "momentum": lambda i: partial(
        SGD, lr=0.02, momentum=0.2 * i, dampening=0.1, weight_decay=0.1 * i
    ),
    "nesterov": lambda i: in_groups(SGD, 0.002, momentum=0.3 * i, nesterov=True, maximize=True),
    "adam": lambda i: partial(Adam, lr=0.01 * (i - 1), betas=(0.3 * i, 1 - 0.1**i), eps=0.1**i),
    "amsgrad": lambda i: in_groups(
        Adam, 0.01, amsgrad=True, weight_decay=0.1 * i, betas=(0.5, 0.6)
    ),
    "adamw": lambda i: in_groups(AdamW, 0.01 * i, weight_decay=0.2 * i, maximize=True),
    "tensor lr": lambda i: (
        lambda p: Adam(p, torch.tensor(0.01 * i, dtype=torch.float64), foreach=False)
    ),
    "adafactor": lambda i: partial(torch.optim.Adafactor, lr=0.01 * i),
    "sgd beside adam": lambda i: ADAM if i % 2 else partial(SGD, lr=0.1),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_settings_of_each_model(device, name):
    models = [model.double() for model in nets()]
    both = Both(models, device, [OPTIMIZERS[name](i) for i in (1, 2, 3)], clip_grad_norm=0.8)
    assert both.run(8).runs_as == ["fused"] * 3
    assert ("steps eagerly" in both.notes) == (name == "adafactor")


def test_adam_with_its_counts_on_the_device(device):
    both = Both(nets(), device, partial(ADAM, fused=True)).run()
    both.change(lambda side: side.active.__setitem__(1, False)).run(5)
    assert both.runs_as == ["fused", "inactive", "fused"]


def test_the_optimizers_of_models_on_streams(device):
    makers = [OPTIMIZERS[name](2) for name in ("adam", "amsgrad", "adamw", "momentum")]
    Both([net(width=width).double() for width in (2, 3, 4, 5)], device, makers).run(8)


def test_weights_in_half_precision(device):
    models = [model.bfloat16() for model in nets()]
    both = Both(models, device, partial(SGD, lr=0.01)).run(rtol=0.05, atol=0.03)
    assert both.runs_as == ["fused"] * 3 and "steps eagerly" in both.notes


def test_lbfgs(device):
    makers = [ADAM, ADAM, partial(torch.optim.LBFGS, max_iter=2, lr=0.1)]
    both = Both([model.double() for model in nets()], device, makers)
    both.assert_same_state = lambda **_: None  # Its state has None and lists in it.
    with pytest.warns(FallbackWarning, match="model '2' runs eagerly: LBFGS"):
        assert both.run().runs_as == ["fused", "fused", "eager"]


def test_schedulers_need_no_new_recording(device):
    both = Both([*nets(3), net(width=2)], device).run()
    makers = [
        partial(lr_scheduler.StepLR, step_size=2),
        partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=20),
        partial(lr_scheduler.ExponentialLR, gamma=0.8),
        partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=20),
    ]
    schedulers = {
        side: [make(optimizer) for make, optimizer in zip(makers, side.optimizers, strict=True)]
        for side in both.sides
    }
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # A scheduler warns if it thinks that no step was taken.
        both.run(8, after=lambda side, call: [own.step() for own in schedulers[side]])
    assert both.runs_as == ["fused"] * 3 + [alone(device)]
    ADAM(net().parameters()).load_state_dict(both.trainer.optimizers[0].state_dict())


@pytest.mark.parametrize("frozen", [False, True])
def test_a_shared_trunk(device, frozen):
    trunk = nn.Linear(4, 4).requires_grad_(not frozen)
    models = [nn.Sequential(trunk, net()) for _ in range(3)]
    both = Both(models, device).run(8)
    assert both.runs_as == ["fused" if frozen else alone(device)] * 3
    assert models[0][0].weight is models[2][0].weight


def test_a_model_that_reads_another_through_a_closure(device):
    both = Both(nets(), device, loss=distilling(lambda: both.sides, lambda side: side.models[0]))
    assert "fused" not in both.run(8).runs_as


def distilling(both, teacher_of):
    def loss(model, x, y):
        side = next(side for side in both() if model in side.models)
        with torch.no_grad():
            target = teacher_of(side)(x)
        return squared_error(model, x, y + target)

    return loss


@pytest.mark.filterwarnings("ignore:.*changes")
def test_a_model_with_a_hook_that_reads_a_later_one(device):
    first, fired = distilling(lambda: both.sides, lambda side: side.models[1]), []
    both = Both(nets(4), device, loss=Each([first, *[squared_error] * 3]))
    both.change(lambda side: side.models[0].register_forward_hook(lambda *_: fired.append(1)))
    assert both.run(8).runs_as == ["eager", "eager", "fused", "fused"]


def test_a_teacher_among_the_models_is_guarded(device):
    loss = distilling(lambda: both.sides, lambda side: side.models[0])
    both = Both(nets(3, nn.LeakyReLU), device, loss=loss)
    both.change(lambda side: side.active.__setitem__(0, False)).run(9)
    assert both.runs_as == ["inactive", "fused", "fused"]
    both.change(lambda side: setattr(side.models[0][1], "negative_slope", 0.9)).run(2)


def test_a_teacher_that_shares_a_frozen_trunk_is_guarded(device):
    trunk = nn.Linear(4, 4).to(device).requires_grad_(False)
    teacher = nn.Sequential(trunk, net(nn.LeakyReLU()).to(device).requires_grad_(False))
    models = [nn.Sequential(trunk, net()) for _ in range(2)]
    both = Both(models, device, loss=lambda model, x, y: squared_error(model, x, teacher(x))).run()
    assert both.runs_as == ["fused"] * 2
    teacher[1][1].negative_slope = 0.9
    both.run(2)


class Optimistic(SGD):
    """It keeps each gradient for the next step, without copying it."""

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            parameter -= 0.1 * (2 * parameter.grad - state.get("previous", parameter.grad))
            state["previous"] = parameter.grad


def test_an_optimizer_that_keeps_gradients(device):
    both = Both([*nets(2), net(width=3)], device, Optimistic).run(14)
    assert both.runs_as == ["fused", "fused", alone(device)]


@pytest.mark.parametrize("same_optimizers", [True, False])
def test_two_trainers_take_turns_with_the_same_models(device, same_optimizers):
    first, second = Both(nets(), device), Both(nets(), device)
    sides = [
        (
            side.models,
            side.optimizers if same_optimizers else [ADAM(m.parameters()) for m in side.models],
        )
        for side in first.sides
    ]
    second.trainer = ParallelTrainer(*sides[0], nn.L1Loss(), static=True)
    second.plain = PlainTrainer(*sides[1], nn.L1Loss())
    for turn in range(14):
        first.run(1), second.run(1)
        assert turn < 10 or first.runs_as == second.runs_as == ["fused"] * 3


@pytest.mark.real_devices
def test_a_number_that_changes_once_an_epoch_keeps_the_models_fused():
    both = Both(
        nets(2), "cpu", partial(SGD, lr=0.01), lambda m, x, y, k: squared_error(m, x, y) * k
    )
    for epoch in range(20):
        both.run(15, lambda call, k=1 + epoch / 20: (*both.batch(), k))
        assert both.runs_as == ["fused"] * 2


def test_models_and_optimizers_stay_live(device):
    models = [net(nn.Tanh(), width=64) for _ in range(8)]
    both = Both(models, device)
    parameters = list(models[3].parameters())

    def size():
        torch.save(
            models[3].cpu().state_dict() if device.type == "sim" else models[3].state_dict(),
            file := io.BytesIO(),
        )
        return file.tell()

    before = None if device.type == "sim" else size()
    x = both.run().batch()[0]
    assert both.runs_as == ["fused"] * 8
    assert_close(models[3](x), both.plain.models[3](x))
    assert all(old is new for old, new in zip(parameters, models[3].parameters(), strict=True))
    output = models[3](x).sum()
    both.run(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.backward()
    assert before is None or size() == before


def test_views_of_the_weights_stay_views(device):
    both = Both(nets(), device)
    held = both.trainer.models[1].state_dict()
    both.run(2)
    moments = both.trainer.optimizers[2].state[both.trainer.models[2][0].weight]["exp_avg"].view(-1)
    assert both.run().runs_as == ["fused"] * 3
    both.change(lambda side: side.active.__setitem__(1, False)).run(5)
    assert_close(dict(held), dict(both.trainer.models[1].state_dict()), rtol=0, atol=0)
    assert_close(moments.view(4, 4), both.trainer.optimizers[2].state_dict()["state"][0]["exp_avg"])


@pytest.mark.accelerators(1)
def test_a_model_with_branches_and_a_custom_function_is_replayed(device):
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, gradient: gradient * 2)

    branches = [Apply(lambda self, x: Double.apply(self.linear(x))), nn.Linear(4, 4)]
    model = nn.Sequential(ParallelBranches(branches, merge="sum"), net())
    assert Both([model], device).run().runs_as == ["replay"]
