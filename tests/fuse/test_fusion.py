"""Every operation that may be fused, against the plain loop, gradients included."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from branchpar import Each, ParallelTrainer
from branchpar.core.dispatch.tracer import traced_by
from branchpar.replay.fuse import rules
from branchpar.replay.fuse.recorder import Recorder
from tests.ensemble import SGD, Both, net, squared_error
from tests.loop import runs_as

MODELS = 4
ACTIVATIONS = [
    "relu",
    "sigmoid",
    "tanh",
    "gelu",
    "silu",
    "elu",
    "leaky_relu",
    "softplus",
    "mish",
    "logsigmoid",
]
# Where torch.vmap has no rule of its own, it loops over the models and warns.
pytestmark = pytest.mark.filterwarnings("error:.*performance drop")


def in_place(name, *args):
    return lambda a, b, i: getattr(a * 1, name)(*[b if arg == "b" else arg for arg in args])


def written_through_views(a, b, i):
    made = torch.zeros(4, 6, dtype=a.dtype, device=a.device)
    made[:, :3] = a.t()
    made.view(2, 12)[1].add_(b.sum())
    made[0, 5], made[1, 4] = 2.0, b[0, 0]
    made[2].zero_()
    return made.t().unsqueeze_(0) * made.diagonal().sum()


def narrow_beside_wide_scalar(a, b, i):
    product = (a > 0).float() * b.sum().detach().floor()
    assert product.dtype is torch.float32
    return product + a + i[:, None] * b.mean()


def made_by_size(a, b, i):
    options = {"dtype": a.dtype, "device": a.device}
    made = [
        torch.ones(4, **options),
        torch.full((4,), 3.0, **options),
        a.new_ones(4),
        a.new_zeros(4),
    ]
    made += [
        a.new_empty(4).fill_(2),
        torch.empty(4, **options).fill_(1),
        torch.arange(4, **options),
    ]
    made += [
        torch.zeros_like(a),
        torch.full_like(a, 2),
        a.new_empty_strided((3, 4), (1, 3)).copy_(b),
    ]
    return a * sum(made)


def with_statistics(a, b, i):
    mean, variance = b[0].detach() * 1, b[1].detach().abs()
    trained = F.batch_norm(a, mean, variance, b[0], b[2], training=True)
    return trained + F.batch_norm(a, mean * 1, variance * 1, b[1], None) + mean * variance


CONVOLUTIONS = {
    "conv1d": lambda a, b, i: F.conv1d(a.view(2, 2, 3), b.view(3, 2, 2), b[0, :3], padding=1),
    "conv2d": lambda a, b, i: F.conv2d(
        a.repeat(5, 2).view(2, 2, 5, 6), b.view(1, 2, 3, 2).repeat(3, 1, 1, 1), None, (2, 3), (1, 2)
    ),
    "conv3d": lambda a, b, i: F.conv3d(a.view(1, 1, 2, 2, 3), b.view(3, 1, 1, 2, 2), b[:, 0]),
    "grouped conv": lambda a, b, i: F.conv2d(
        a.view(1, 2, 2, 3), b.view(6, 1, 2, 1), a.view(-1)[:6], groups=2
    ),
    "dilated conv": lambda a, b, i: F.conv1d(a[None], b.view(2, 3, 2), dilation=2),
    "transposed conv": lambda a, b, i: F.conv_transpose1d(
        a.view(2, 2, 3), b.view(2, 3, 2), b[0, :3], stride=2
    ),
}

# a and b have the shape (3, 4) and need gradients. i has 3 indices below 3.
ANYWHERE = {
    "arithmetic": lambda a, b, i: (a + b[0] - 2 * b) / (3 - a.sin()) * -b + a.sub(b, alpha=2),
    "powers": lambda a, b, i: a.abs().sqrt() + (a * a + 1).rsqrt() + 2**a + (a.exp() ** b.cos()),
    "logarithms": lambda a, b, i: a.exp().log1p() + b.abs().log() + a.expm1().erf() + 1 / b.exp(),
    "of three": lambda a, b, i: torch.addcmul(a, b, a[0], value=2) + a.lerp(b, 0.3),
    "rounding": lambda a, b, i: (
        a.floor() + a.detach().sgn() + (b / (a.detach() > 0)).detach().nan_to_num(0, 1, 2)
    ),
    "comparisons": lambda a, b, i: a * ((a > b) | (a <= 0) & ~(b >= 1) | (i != 1)[:, None]),
    "logic": lambda a, b, i: a * (a < b).logical_and(b.isnan().logical_not()).logical_and_(a == a),
    "choices": lambda a, b, i: torch.where(a > 0, b, 0.5) + a.maximum(b) + a.minimum(b[0]),
    "clamps": lambda a, b, i: a.clamp(-0.3, 0.4) + b.clamp_min(0) + F.hardtanh(a + b),
    "masks": lambda a, b, i: (
        a.masked_fill(b > 0, 2) + (a * 1).masked_fill_(b[0] < 0, b.sum().detach())
    ),
    "add_": in_place("add_", "b"),
    "sub_": in_place("sub_", 2),
    "mul_": in_place("mul_", "b"),
    "div_": in_place("div_", 3),
    "writes through views": written_through_views,
    "types": narrow_beside_wide_scalar,
    "made by size": made_by_size,
    **{name: lambda a, b, i, name=name: getattr(F, name)(a + b) for name in ACTIVATIONS},
    **{
        f"{name} in place": lambda a, b, i, name=name: getattr(F, name)(a + b, inplace=True)
        for name in ("relu", "silu", "elu", "leaky_relu")
    },
    "gates in place": lambda a, b, i: (a * 1).sigmoid_() + (b * 1).tanh_(),
    "sums": lambda a, b, i: a.sum(0) + b.mean(-1, keepdim=True) + a.sum().sum(0) + a.cumsum(1),
    "moments": lambda a, b, i: a.var(0) + b.std() + a.logsumexp(0) + F.normalize(b, dim=0),
    "extremes": lambda a, b, i: a.amax(0) + b.max(0)[0] + a.min() + b.min(0)[0] * a.argmax(0),
    "softmax": lambda a, b, i: a.softmax(0) + b.log_softmax(-1),
    "joining": lambda a, b, i: torch.cat([a, b]).flip(0)[1:4] * torch.stack([a, b], -1)[..., 1],
    "splitting": lambda a, b, i: a.chunk(2, 1)[1] * b.unbind(1)[0][:, None],
    "shaping": lambda a, b, i: F.pad(a.tril() + b.triu(1), (1, 2)).repeat(2, 1).t().reshape(-1),
    "gather": lambda a, b, i: a.gather(0, i[:, None].expand(3, 4)).scatter(1, i[:, None], b[:, :1]),
    "indexing": lambda a, b, i: a[i] + b[i, i][:, None] + b[:, i].sum(),
    "products": lambda a, b, i: F.linear(a, b, b[0, :3]) + (a @ b[0]) * a[0].dot(b[1]) + a @ b.t(),
    "outer product": lambda a, b, i: a[:, :1] @ b[:1],
    "batched products": lambda a, b, i: torch.baddbmm(
        a[0, :2], a.view(3, 2, 2) @ b.view(3, 2, 2), b.view(3, 2, 2), beta=2, alpha=3
    ),
    **{
        f"{loss.__name__} {how}": lambda a, b, i, loss=loss, how=how: loss(
            a.sigmoid(), b.sigmoid().detach(), reduction=how
        )
        for loss in (
            F.mse_loss,
            F.smooth_l1_loss,
            F.huber_loss,
            F.binary_cross_entropy,
            F.binary_cross_entropy_with_logits,
        )
        for how in ("none", "mean", "sum")
    },
    "weighted losses": lambda a, b, i: (
        F.binary_cross_entropy_with_logits(a, b.sigmoid(), pos_weight=b[0].detach().exp())
        + F.binary_cross_entropy(a.sigmoid(), b.detach().sigmoid(), b[0].detach().exp())
    ),
    **{
        f"cross entropy {how}": lambda a, b, i, how=how: (
            F.cross_entropy(a, i, reduction=how)
            + F.cross_entropy(b, i, a[0].detach().exp(), ignore_index=3, reduction=how)
        )
        for how in ("none", "mean", "sum")
    },
    "ignored target": lambda a, b, i: F.cross_entropy(
        torch.cat([a, b]), torch.cat([i, i * 0 - 100]), b[0].detach().exp()
    ),
    "embedding": lambda a, b, i: F.embedding(i, a, padding_idx=1) * F.embedding(i[None], b),
    "batch norm": with_statistics,
    "group norm": lambda a, b, i: (
        F.group_norm(a.view(1, 4, 3), 2, b[0], b[1]) + F.group_norm(b.view(1, 4, 3), 1)
    ),
    "hard activations": lambda a, b, i: F.hardswish(a) + F.hardsigmoid(b) + F.relu6(a * b, True),
    "index_select": lambda a, b, i: a.index_select(0, i) * b.index_select(1, i)[:, :1],
    "plain attention": lambda a, b, i: F.scaled_dot_product_attention(a, b, a * b, is_causal=True),
    **CONVOLUTIONS,
    "pools": lambda a, b, i: F.max_pool2d(a.view(1, 1, 3, 4), 2) + F.avg_pool2d(b[None], 2),
    "pools of volumes": lambda a, b, i: (
        F.max_pool3d(a.view(1, 1, 2, 2, 3), 2) + F.avg_pool3d(b.view(1, 1, 3, 2, 2), 2)
    ),
    "adaptive pools": lambda a, b, i: (
        F.adaptive_avg_pool2d(a[None, None], 2) + F.adaptive_max_pool2d(b[None], (2, 2))
    ),
    "no batched form": lambda a, b, i: (a + b).atan().t().sort(0)[0] * a.t().sin().cos().exp(),
    "layer norm": lambda a, b, i: F.layer_norm(a, (4,), b[0], b[1]) + F.layer_norm(b, (3, 4)),
}


def attention(a, b, i):
    query, key = a.view(1, 2, 3, 2), b.view(1, 2, 3, 2)
    mask = (a @ b.t()).detach()
    return F.scaled_dot_product_attention(query, key, key * 2, mask) + (
        F.scaled_dot_product_attention(key, query, query, is_causal=True)
    )


ON_THE_CPU = {
    "constants": lambda a, b, i: a * torch.tensor([1.0, 2, 3, 4]),
    "attention": attention,
}


def cells(a, b, i):
    x, h, weights = a[:, :2], b[:, 2:], torch.cat([a, b, a * b]).t().reshape(18, 2)
    bias = weights[:, 0] * 1
    h = torch.gru_cell(x, h, weights[:6], weights[6:12], bias[:6], bias[6:12])
    h, c = torch.lstm_cell(x, (h, x), weights[:8], weights[8:16], bias[:8], bias[8:16])
    return torch.gru_cell(c, h, weights[:6], weights[6:12])


DRAWS = {
    "dropout": lambda a: F.dropout(a, 0.5),
    "native dropout": lambda a: torch.native_dropout(a, 0.5, True)[0],
    "bernoulli": lambda a: a * torch.empty_like(a).bernoulli_(0.5),
    "uniform": lambda a: a * torch.empty_like(a).uniform_() * torch.rand_like(a),
    "normal": lambda a: a * torch.empty_like(a).normal_() * torch.randn_like(a),
    "by size": lambda a: a * torch.rand(64, device=a.device) * torch.randn(64, device=a.device),
}


class Case(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.a, self.b = (nn.Parameter(torch.randn(3, 4, dtype=torch.float64)) for _ in "ab")
        self.function = function

    def forward(self, x, indices):
        return self.function(self.a * x, self.b + x, indices)


def loss_and_output(model, x, indices):
    output = model(x, indices)
    return output.sin().mean(), output


def cases_for(device):
    return ANYWHERE | {"cells": cells} | (ON_THE_CPU if device.type == "cpu" else {})


@pytest.fixture
def real_device(device):
    if device.type == "sim":
        pytest.skip("simulated devices have the CPU's kernels")
    return device


@pytest.mark.parametrize("name", [*ANYWHERE, "cells", *ON_THE_CPU])
def test_an_operation(real_device, name):
    device = real_device if name in cases_for(real_device) else torch.device("cpu")
    models = [Case(cases_for(device)[name]) for _ in range(MODELS)]

    def batch(call):
        indices = torch.randint(3, (MODELS, 3)).to(device)
        return torch.randn(3, 4, dtype=torch.float64).to(device), Each(indices)

    both = Both(models, device, SGD, loss_and_output).run(6, batch)
    assert both.runs_as == ["fused"] * MODELS, both.notes


@pytest.mark.parametrize("name", DRAWS)
def test_draws_are_independent_fresh_and_repeatable(device, name):
    def loss(model):
        output = DRAWS[name](model.weight[0] * 1)
        return output.sum(), output / model.weight[0]

    def run():
        torch.manual_seed(1)
        models = [nn.Linear(64, 1, bias=False) for _ in range(MODELS)]
        frozen = lambda parameters: torch.optim.SGD(parameters, lr=0)  # noqa: E731
        trainer = ParallelTrainer(models, frozen, loss, devices=device, static=True)
        factors = []
        for _ in range(7):
            factors += trainer.step()[1]
            # Backward has to use the numbers that forward drew.
            gradients = [model.weight.grad[0].cpu() for model in models]
            torch.testing.assert_close(gradients, [own.cpu() for own in factors[-MODELS:]])
        assert runs_as(trainer) == ["fused"] * MODELS
        return torch.stack(factors).cpu()

    factors = run()
    assert len(factors.round(decimals=3).unique(dim=0)) == len(factors)
    assert torch.equal(factors, run())


def test_no_operation_is_fused_without_a_test(real_device):
    seen, indices = set(), torch.arange(3, device=real_device)
    functions = [*cases_for(real_device).values()]
    functions += [lambda a, b, i, f=f: f(a.repeat(1, 16)) for f in DRAWS.values()]
    for function in functions:
        model = Case(function).to(real_device)
        recorder = Recorder(real_device, [], [])
        with traced_by(recorder.on_op):
            loss_and_output(model, 1.0, indices)[0].backward()
        seen |= {operation.name for operation in recorder.tape.operations}
    own = rules.ON_THE_CPU if real_device.type == "cpu" else rules.ON_CUDA
    in_layers = {name for name in rules.ON_CUDA if "attention" in name or "norm" in name}
    assert (rules.ANYWHERE | own).keys() - seen - in_layers == set()  # test_layers.py has those.


@pytest.fixture
def gpu_rules_on_the_cpu(monkeypatch):
    for name in ("convolution", "convolution_backward"):
        monkeypatch.delitem(rules.ON_THE_CPU, name)
    rules.rule_for.cache_clear()
    yield
    rules.rule_for.cache_clear()


@pytest.mark.real_devices
@pytest.mark.parametrize("most", [0, 2**20], ids=["for each", "windows"])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_both_ways_of_a_convolution(device, name, most, gpu_rules_on_the_cpu, monkeypatch):
    monkeypatch.setattr("branchpar.replay.fuse.convolution._MOST_IN_WINDOWS", most)
    test_an_operation(device, name)


def test_a_batched_form_that_fails_falls_back(device, monkeypatch):
    def only_for_one(operation, count, arguments):
        if count > 1:
            raise RuntimeError("too many")
        return rules._pointwise(operation, count, arguments)

    monkeypatch.setitem(rules.ANYWHERE, "tanh", only_for_one)
    rules.rule_for.cache_clear()
    monkeypatch.setattr("branchpar.replay.fuse.program.takes_out", lambda *_: False)
    try:
        models = [net(nn.BatchNorm1d(4), nn.Tanh()) for _ in range(3)]
        both = Both(models, device, loss=squared_error).run(9)
    finally:
        rules.rule_for.cache_clear()
    assert "fused" not in both.runs_as
    assert "its batched form failed (too many)" in both.notes
