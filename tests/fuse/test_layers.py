"""Ensembles of real layers against the plain loop: outputs, gradients and running statistics."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from branchpar import ParallelTrainer
from branchpar.replay.fuse import rules
from tests.ensemble import Both
from tests.loop import Apply, runs_as

pytestmark = [pytest.mark.real_devices, pytest.mark.filterwarnings("error:.*performance drop")]
MODELS = 4


class Recurrent(nn.Module):
    def __init__(self, kind, **options):
        super().__init__()
        self.layer = kind(8, 6, **options)

    def forward(self, x):
        output, last = self.layer(x)
        return output.mean() + output + (last if torch.is_tensor(last) else sum(last)).mean()


def encoder(**options):
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, **options)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)


def masked(self, x):
    padding = torch.arange(5, device=x.device) > torch.arange(2, 5, device=x.device)[:, None]
    return self.encoder(x, src_key_padding_mask=padding)


def attention(self, x):
    query, key, value = self.project(x).view(3, 8, 3, 2, 16).permute(2, 0, 3, 1, 4)
    return F.scaled_dot_product_attention(query, key, value, is_causal=True)


def convnet(norm):
    layers = nn.Conv2d(2, 4, 3, padding=1), norm, nn.GELU(), nn.AvgPool2d(2), nn.Conv2d(4, 3, 2)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1))


IMAGES, SEQUENCES = (3, 2, 6, 6), (3, 5, 8)
LAYERS = {
    "batch norm": (lambda: convnet(nn.BatchNorm2d(4)), IMAGES),
    "batch norm in eval mode": (lambda: convnet(nn.BatchNorm2d(4)).eval(), IMAGES),
    "channels last": (
        lambda: convnet(nn.BatchNorm2d(4)).to(memory_format=torch.channels_last),
        IMAGES,
    ),
    "group norm": (lambda: convnet(nn.GroupNorm(2, 4)), IMAGES),
    "instance norm": (lambda: convnet(nn.InstanceNorm2d(4, affine=True)), IMAGES),
    "rms norm": (lambda: nn.Sequential(nn.Linear(8, 8), nn.RMSNorm(8), nn.Linear(8, 2)), SEQUENCES),
    "encoder": (lambda: encoder(batch_first=True, activation="gelu"), (3, 5, 16)),
    "encoder, time first": (lambda: encoder(norm_first=True, activation="gelu"), (5, 3, 16)),
    "encoder with padding": (
        lambda: Apply(masked, encoder=encoder(batch_first=True, activation="gelu")),
        (3, 5, 16),
    ),
    "attention": (lambda: Apply(attention, project=nn.Linear(8, 96)), (3, 8, 8)),
    "LSTM": (partial(Recurrent, nn.LSTM, batch_first=True), SEQUENCES),
    "deep LSTM": (partial(Recurrent, nn.LSTM, num_layers=2, bidirectional=True), SEQUENCES),
    "GRU": (partial(Recurrent, nn.GRU, bias=False), SEQUENCES),
    "deep GRU": (partial(Recurrent, nn.GRU, num_layers=2, bidirectional=True), SEQUENCES),
}
TOLERANCES = {
    "float32": {"rtol": 1e-3, "atol": 3e-5},
    "float64": {},
    "autocast": {"rtol": 0.05, "atol": 0.03},
}


def loss_and_output(model, x):
    output = model(x)
    weights = torch.arange(output.numel(), device=x.device).view(output.shape).cos()
    return (output * weights).sin().mean() + 2, output  # Near zero, rounding would be all of it.


def under_autocast(model, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        return loss_and_output(model, x)


def compare(name, precision, device):
    (make, shape), dtype = LAYERS[name], torch.float64 if precision == "float64" else torch.float32
    loss = under_autocast if precision == "autocast" else loss_and_output
    models = [make().to(dtype) for _ in range(MODELS)]
    both = Both(models, device, partial(torch.optim.SGD, lr=0.02), loss)
    return both.run(
        7, lambda _: [torch.randn(shape, dtype=dtype).to(device)], **TOLERANCES[precision]
    )


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer(device, name, precision):
    is_recurrent = name.endswith(("LSTM", "GRU"))
    if is_recurrent and precision == "autocast" and device.type == "cpu":
        pytest.skip("not every CPU has recurrent kernels for bfloat16")
    both = compare(name, precision, device)
    if not (is_recurrent and precision == "autocast"):  # Those keep their own kernels.
        assert both.runs_as == ["fused"] * MODELS and "runs its own" not in both.notes, both.notes


@pytest.mark.gpus(1)
@pytest.mark.parametrize("kind", ["efficient", "flash", "cudnn"])
def test_each_kernel_of_attention(device, kind, monkeypatch):
    if kind != "efficient" and torch.cuda.get_device_capability(device) < (8, 0):
        pytest.skip("this GPU lacks that kernel")
    seen, name = set(), f"_scaled_dot_product_{kind}_attention"

    def noting(operation, *rest):
        seen.add(operation.name)
        return rules.attention.folded(operation, *rest)

    for phase in ("", "_backward"):
        monkeypatch.setitem(rules.ON_CUDA, name + phase, noting)
    rules.rule_for.cache_clear()
    try:
        with sdpa_kernel(getattr(SDPBackend, f"{kind.upper()}_ATTENTION")):
            both = compare("attention", "autocast", device)
    finally:
        rules.rule_for.cache_clear()
    assert both.runs_as == ["fused"] * MODELS and len(seen) == 2, both.notes


@pytest.mark.parametrize("most", [0, 1024], ids=["kernel", "products"])
@pytest.mark.parametrize("name", ["attention", "encoder", "encoder, time first"])
def test_both_ways_of_attention(device, name, most, monkeypatch):
    monkeypatch.setattr(rules.attention, "_MOST_SCORES", most)
    for own in [own for own in rules.ON_THE_CPU if "attention" in own]:
        monkeypatch.setitem(rules.ON_THE_CPU, own, rules.attention.by_shape)
    rules.rule_for.cache_clear()
    try:
        test_a_layer(device, name, "float32")
    finally:
        rules.rule_for.cache_clear()


def test_dropout_in_attention_differs_between_models_and_repeats_in_backward(device):
    def loss(model, x):
        value = model.weight.view(1, 1, 8, 8)
        output = F.scaled_dot_product_attention(x, x, value, dropout_p=0.5)
        return output.sum(), output

    models = [nn.Linear(8, 8, bias=False) for _ in range(MODELS)]
    for model in models:
        nn.init.eye_(model.weight)
    still = partial(torch.optim.SGD, lr=0)
    trainer, seen = ParallelTrainer(models, still, loss, devices=device, static=True), []
    for _ in range(7):
        outputs = list(trainer.step(torch.zeros(1, 1, 8, 8, device=device))[1])
        for model, output in zip(models, outputs, strict=True):  # The outputs are the masks.
            torch.testing.assert_close(model.weight.grad[:, 0], output[0, 0].sum(0))
        seen += outputs
    assert runs_as(trainer) == ["fused"] * MODELS
    assert len(torch.stack(seen).unique(dim=0)) == len(seen)


@pytest.mark.parametrize("name", ["batch norm", "encoder", "LSTM"])
def test_one_models_nan_reaches_no_other(device, name):
    both, shape = compare(name, "float32", device), LAYERS[name][1]
    both.change(lambda side: next(side.models[1].parameters()).data.fill_(torch.nan))
    losses = both.trainer.step(torch.randn(shape, device=device))[0]
    assert losses.isnan().tolist() == [False, True, False, False]
    assert all(p.isfinite().all() for i in (0, 2, 3) for p in both.trainer.models[i].parameters())


def test_large_convolutions_keep_their_streams(device):
    if device.type == "cpu":
        pytest.skip("the CPU has no streams")
    models = [nn.Sequential(nn.Conv2d(1, 32, 3), nn.AdaptiveAvgPool2d(1)) for _ in range(MODELS)]
    both = Both(models, device, partial(torch.optim.SGD, lr=0.02), loss_and_output)
    both.run(7, lambda _: [torch.randn(32, 1, 32, 32).to(device)], **TOLERANCES["float32"])
    assert both.runs_as == ["replay"] * MODELS and "too large" in both.notes
