"""A model that parallelize has spread over two devices, against the same model on one."""

import copy
import gc
import logging
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from branchpar import CapturedStep, FallbackWarning, ParallelBranches, parallelize
from branchpar.branches.task_graph import Runner
from branchpar.core.placement import visible_accelerators
from branchpar.core.runtime.streams import can_capture
from tests.branches.test_devices import repeated
from tests.branches.test_parallelize import Net
from tests.branches.test_parallelize_models import clip
from tests.front_ends import ADAM, train
from tests.loop import assert_close, loss_of, mlp, on_cpu, runs_as, seed, state_of

CLOSE = {"rtol": 1e-3, "atol": 1e-4}
two_devices = pytest.mark.accelerators(2)


def spread(model, *far, **options):
    """Return a copy with the named submodules on a second device, and the model on the first."""
    first, second = visible_accelerators()[:2]
    devices = {"": first} | dict.fromkeys(far, second)
    return parallelize(copy.deepcopy(model), devices=devices, **options), model.to(first)


def assert_same_steps(models, step, calls=3):
    results = []
    for model in models:
        outputs = [(seed(call), model.zero_grad(), step(model))[2] for call in range(calls)]
        results.append((outputs, on_cpu(state_of(model))))
    assert_close(*results, **CLOSE)


def with_backward(device):
    def step(model):
        x = torch.randn(6, 4).to(device).requires_grad_()
        loss_of(output := model(x * 1)).backward()
        return output, x.grad

    return step


@torch.library.custom_op("spread_test::accumulate", mutates_args=["total"])
def accumulate(x: torch.Tensor, weight: torch.Tensor, total: torch.Tensor) -> None:
    total += (x * weight).sum(0)


def on_slices(self, x, function):
    return function(x[:, :2], self.norm.running_mean[:2], self.norm.running_var[:2])


WRITES = {
    "batch_norm": partial(on_slices, function=partial(functional.batch_norm, training=True)),
    "instance_norm": partial(
        on_slices, function=lambda x, *stats: functional.instance_norm(x.t()[None], *stats)
    ),
    "statistics apart": lambda self, x: functional.batch_norm(
        x, self.total, self.norm.running_var.data[:], self.norm.weight, training=True
    ),
    "in place": lambda self, x: self.norm.running_mean[:2].add_(x[0, :2]) * 1,
    "out": lambda self, x: torch.add(x[0], self.a.bias, out=self.norm.running_var[:]) * 1,
    "lists": lambda self, x: (
        torch._foreach_add_([self.total, self.norm.running_var], [x[0], x[1]])[0] * 1
    ),
    "broadcast": lambda self, x: (
        torch.broadcast_tensors(self.total, self.norm.running_var)[1].add_(1) * 1
    ),
    "operator": lambda self, x: accumulate(x, self.norm.weight, self.total[:]),
}


@two_devices
@pytest.mark.parametrize("name", WRITES)
def test_a_write_reaches_its_tensor_on_any_device(device, name):
    for mode in (torch.no_grad, torch.inference_mode):
        step = mode()(lambda model: model(torch.randn(6, 4).to(device)))
        assert_same_steps(spread(Net(WRITES[name]), "norm"), step)


CHANGES = {
    "in place": lambda x: x.mul_(2),
    "a view": lambda x: x[0].zero_(),
    "data": lambda x: x.data.mul_(2),
    "a flag": partial(functional.relu, inplace=True),
    "an operator": lambda x: accumulate(x, x[1], x[0]),
}


@two_devices
@pytest.mark.parametrize("name", CHANGES)
def test_an_input_that_changes_is_copied_again(device, name):
    model = Net(lambda self, x: (self.b(x), CHANGES[name](x), self.b(x))[::2])
    for mode in (torch.no_grad, torch.inference_mode):
        step = mode()(lambda model: model(torch.randn(6, 4).to(device)))
        assert_same_steps(spread(model, "b"), step)


@torch.no_grad()
def frozen(layer, x):
    return layer(x)


CHECKPOINTS = {
    "reentrant": partial(checkpoint, use_reentrant=True),
    "hooks": partial(checkpoint, use_reentrant=False),
    "foreign": repeated,
}
FORMS = {
    "a tower": lambda wrap, self, x: self.a(x) + wrap(self.b, x),
    "each tower": lambda wrap, self, x: wrap(self.b, x) * wrap(self.a, x),
    "both towers": lambda wrap, self, x: wrap(lambda x: self.a(x) * self.b(x).tanh() + x, x),
    "frozen first": lambda wrap, self, x: wrap(lambda x: frozen(self.b, x) * self.a(x), x),
    "nested": lambda wrap, self, x: wrap(lambda x: self.a(wrap(self.b, x)) * x, x),
}


@two_devices
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", CHECKPOINTS)
@pytest.mark.filterwarnings("ignore:None of the inputs", "ignore:.*AccumulateGrad node's stream")
def test_a_checkpoint_inside_repeats_its_devices_and_draws(device, kind, form):
    wrapped, plain = (partial(FORMS[form], wrap) for wrap in (CHECKPOINTS[kind], lambda f, x: f(x)))
    assert_same_steps(spread(Net(wrapped), "b"), with_backward(device), 2)

    def step(model):
        afterwards = (torch.rand(2, device=d).cpu() for d in visible_accelerators()[:2])
        return with_backward(device)(model), list(afterwards)

    model = Net(wrapped, a=mlp(nn.Dropout()), b=mlp(nn.Dropout()))
    checkpointed, unwrapped = (spread(model, "b")[0] for _ in range(2))
    unwrapped.function = plain
    assert_same_steps((checkpointed, unwrapped), step, 2)


class Reversing(torch.autograd.Function):
    """Repeats its second layer before its first, as a reversible network does."""

    @staticmethod
    def forward(ctx, layers, x):
        ctx.layers, ctx.x = layers, x.detach()
        return layers[0](x) + layers[1](x)

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            output = ctx.layers[1](x := ctx.x.requires_grad_()) + ctx.layers[0](x)
        return None, *torch.autograd.grad(output, x, gradient.to(output.device))


@two_devices
def test_draws_that_cannot_be_repeated_are_an_error(device):
    towers = {name: mlp(nn.Dropout()) for name in "ab"}
    model = Net(lambda self, x: Reversing.apply((self.a, self.b), x), **towers)
    with pytest.raises(RuntimeError, match="repeats its layers in another order"):
        with_backward(device)(spread(model, "a", "b")[0])


def llama():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 30}
    config = transformers.LlamaConfig(
        num_hidden_layers=2, num_attention_heads=2, attn_implementation="eager", **sizes
    )
    return spread(transformers.LlamaForCausalLM(config), "model.layers.1", "model.norm", "lm_head")


@two_devices
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_llama_that_is_split_by_layers_trains_with_checkpoints(device, is_reentrant):
    def step(model):
        model.train().gradient_checkpointing_enable({"use_reentrant": is_reentrant})
        tokens = torch.randint(30, (2, 5)).to(device)
        (loss := model(tokens, labels=tokens, use_cache=False).loss).backward()
        return loss.detach()

    assert_same_steps(llama(), step, 1)


@two_devices
def test_a_llama_that_is_split_by_layers_generates(device):
    def step(model):
        tokens = torch.randint(3, 30, (2, 5)).to(device)
        return model.eval().generate(tokens, max_new_tokens=3, do_sample=False, pad_token_id=0)

    assert_same_steps(llama(), step, 1)


@two_devices
def test_the_towers_of_clip_get_a_device_each(device):
    model, inputs = clip()
    inputs["attention_mask"] = (torch.arange(7) < torch.tensor([[7], [4]])).long()
    inputs = {name: x.to(device) if torch.is_tensor(x) else x for name, x in inputs.items()}
    fast = parallelize(copy.deepcopy(model), devices=visible_accelerators()[:2])

    def step(model):
        (loss := model(**inputs).loss).backward()
        return loss.detach()

    assert_same_steps((fast, model.to(device)), step, 2)
    text, vision = (
        {p.device for p in t.parameters()} for t in (fast.text_model, fast.vision_model)
    )
    assert len(text) == len(vision) == 1 and text != vision


def test_towers_are_found_inside_a_chain_and_stay_whole():
    towers = Net(lambda self, x: self.a(x) + self.b(x), a=Net(), b=Net())
    head = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
    model = nn.Sequential(nn.Linear(4, 4), towers, head)
    parallelize(model, torch.ones(2, 4), devices=["cpu", "meta"])
    assert {name for name, weight in model.named_parameters() if weight.is_meta} == {
        f"1.b.{name}" for name, _ in towers.b.named_parameters()
    }


@two_devices
def test_static_replays_over_devices_only_without_gradients(device):
    models = spread(Net(), "b", static=True)
    infer = torch.no_grad()(lambda model: model(torch.randn(6, 4).to(device)))
    for function in (models[1].function, lambda self, x: self.a(x) * self.b(x)):
        models[0].function = models[1].function = function
        assert_same_steps(models, infer, 8)
        assert set(runs_as(models[0])) == {"replay" if can_capture(device) else "eager"}
    with pytest.warns(
        FallbackWarning, match="spans devices; put a training step in a CapturedStep"
    ):
        assert_same_steps(models, with_backward(device))
    assert set(runs_as(models[0])) == {"eager"}


@two_devices
def test_a_spread_model_inside_a_captured_step(device):
    fast, model = spread(Net(), "b")
    steps = {net: partial(train, net, ADAM(net.parameters())) for net in (fast, model)}
    captured = steps[fast] = CapturedStep(steps[fast], steps[fast].args[1])
    assert_same_steps(steps, lambda net: steps[net](torch.randn(6, 4).to(device)), 9)
    assert "replay, 1 recording" in repr(captured)


@two_devices
def test_tensors_follow_under_a_transform(device):
    x = torch.randn(2, 3, 4).to(device)
    assert_close(*(torch.vmap(net)(x).cpu() for net in spread(Net(), "b")), **CLOSE)


@two_devices
def test_a_spread_model_is_freed_without_the_garbage_collector(device):
    checkpoint(torch.sin, torch.ones(1, requires_grad=True), use_reentrant=True)  # It imports.
    fast = spread(Net(lambda self, x: checkpoint(self.b, x, use_reentrant=True)), "b")[0]
    gc.disable()
    try:
        with_backward(device)(fast)
        reference = weakref.ref(fast.b)
        del fast
        assert reference() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("is_off", [False, True])
def test_shortcuts_can_be_switched_off(device, static, is_off, monkeypatch, caplog):
    monkeypatch.setenv("BRANCHPAR_OFF", "shortcuts" * is_off)
    caplog.set_level(logging.DEBUG, "branchpar")
    planned, locate = [], Runner.locate
    monkeypatch.setattr(Runner, "locate", lambda *args: planned.append(1) or locate(*args))
    model = ParallelBranches([mlp(), nn.Linear(4, 4)], device, merge="sum", static=static)
    for _ in range(8):
        planned.clear()
        with torch.no_grad():
            model(torch.ones(2, 4, device=device))
    assert bool(planned) == is_off == ("shortcuts is off" in caplog.text)
