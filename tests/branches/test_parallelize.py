"""parallelize against the model that it was given."""

import copy
import io
import random
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from branchpar import CapturedStep, FallbackWarning, ParallelBranches, parallelize
from branchpar.core.placement import CPU, visible_accelerators
from branchpar.core.runtime.streams import can_capture
from tests.loop import (
    Unseen,
    assert_acts_alike,
    assert_close,
    mlp,
    on_cpu,
    runs_as,
    section,
    seed,
    training,
)


class Net(nn.Module):
    """``function(self, x)``, with three layers, a norm and a buffer at hand."""

    def __init__(self, function=lambda self, x: self.a(x).tanh() + self.b(x), **attributes):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(4, 4) for _ in range(3))
        self.norm, self.function = nn.BatchNorm1d(4), function
        self.register_buffer("total", torch.zeros(4))
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def both(model, device, **options):
    model = model.to(device)
    return parallelize(copy.deepcopy(model), **options), model


def through_a_view(self, x):
    y, z = self.a(x), self.b(x)
    early = y + 1
    y[:, :2] += z[:, 2:]
    return early, self.c(y), z.t()


def through_an_alias(self, x):
    y = alias = self.a(x)
    y += self.b(x)
    return alias * 2 if isinstance(y, torch.Tensor) else None


def into_a_buffer(self, x):
    before = self.a(x) + self.total
    with torch.no_grad():
        self.total += self.b(x).mean(0)
    return {"before": before, "after": [self.c(x) + self.total, 3, None]}


def with_autocast(self, x):
    with torch.autocast("cpu" if x.is_cpu else "cuda", torch.bfloat16, x.device.type != "sim"):
        low = self.a(x)
    return low, self.b(x)


def into_the_input(self, x):
    x = x * 1
    first = self.a(x * 2)
    out = torch.zeros(len(x), 8, device=x.device)
    out[:, :4] = first
    out[:, 4:] = self.b(x.relu_())
    return out, (x + 1).unsqueeze_(0)


FORWARDS = {
    "view": through_a_view,
    "alias": through_an_alias,
    "buffer": into_a_buffer,
    "autocast": with_autocast,
    "writes": into_the_input,
    "shared": lambda self, x: (
        self.norm(self.a(x)),
        self.norm(self.a(x * 2)) + self.b(x),
        self.c.bias + 0,
    ),
    "weights": lambda self, x: x @ (self.a.weight * 2).t() + self.b(x.flip(0)).chunk(1)[0],
}


@pytest.mark.parametrize("name", FORWARDS)
def test_what_orders_operations(options, device, name):
    fast, model = both(Net(FORWARDS[name]), device, **options)
    assert_acts_alike(fast, model, training(device), rtol=1e-3, atol=1e-4)
    if options.get("static") and can_capture(device):
        assert set(runs_as(fast)) == {"replay"}
    for net in (fast, model):
        net.eval()
    with torch.inference_mode():
        assert_acts_alike(
            fast, model, lambda net: net(torch.randn(3, 4).to(device)), rtol=1e-3, atol=1e-4
        )


@st.composite
def programs(draw):
    kinds = st.sampled_from(["layer", "layer", "add", "write", "view", "move"])
    return draw(st.lists(st.tuples(kinds, *[st.integers(0, 20)] * 3), min_size=2, max_size=9))


class Programmed(nn.Module):
    def __init__(self, program, devices):
        super().__init__()
        self.program, self.places = program, devices
        self.layers = nn.ModuleList(nn.Linear(4, 4).to(devices[i % len(devices)]) for i in range(5))

    def forward(self, x):
        values = [x * 2, x * 3]
        for kind, *numbers in self.program:
            first, second = (values[number % len(values)] for number in numbers[:2])
            layer = self.layers[numbers[2] % 5]
            if kind == "layer":
                values.append(layer((first + 1).to(layer.weight.device)))
            elif kind == "add":
                values.append(first + second.to(first.device))
            elif kind == "write":
                first += (second * 0.5).to(first.device)
            elif kind == "view":
                values.append(first[:, :])
            else:
                values.append(first.to(self.places[numbers[2] % len(self.places)]))
        return [value.to(x.device) for value in values]


@settings(max_examples=20)
@given(program=programs())
@pytest.mark.parametrize("is_by_hand", [False, True])
def test_random_programs_on_all_devices(is_by_hand, device, program):
    model = Programmed(program, [*visible_accelerators()[:2], CPU])
    devices = {f"layers.{i}": layer.weight.device for i, layer in enumerate(model.layers)}
    fast = parallelize(copy.deepcopy(model), devices=None if is_by_hand else devices)
    assert_acts_alike(fast, model, training(device), 4, rtol=1e-3, atol=1e-4)


def test_draws_are_the_models(device):
    model = Net(lambda self, x: self.drop(self.a(x)) + self.drop(self.b(x)), drop=nn.Dropout())
    assert_acts_alike(*both(model, device), training(device))


def test_the_models_own_forward_runs(device):
    calls = Unseen()
    fast = parallelize(
        Net(lambda self, x: calls.append(1) or self.a(x) + self.b(x)).to(device), strategy="streams"
    )
    for _ in range(15):
        fast(torch.ones(2, 4, device=device))
    assert len(calls) == 15


CHANGES = {
    "eval": lambda net: net.eval(),
    "attribute": lambda net: setattr(net, "gain", 3.0),
    "layer": lambda net: setattr(net, "b", nn.Tanh()),
    "parameter": lambda net: setattr(net.a, "bias", nn.Parameter(net.a.bias.detach() * 2)),
    "frozen": lambda net: net.a.requires_grad_(False),
    "loaded": lambda net: net.load_state_dict({k: 2 * v for k, v in net.state_dict().items()}),
    "own hook": lambda net: net.register_forward_hook(lambda module, args, output: 2 * output),
}


@pytest.mark.parametrize("name", CHANGES)
@pytest.mark.parametrize("options", [{"strategy": "streams"}, {"static": True}], ids=str)
def test_a_change_takes_effect_on_the_next_call(options, device, name):
    def forward(self, x):
        return self.norm(self.a(x)) * self.gain + (self.b(x) if self.training else self.c(x))

    fast, model = both(Net(forward, gain=1.0), device, **options)
    for _ in range(2):
        assert_acts_alike(fast, model, training(device), 6, rtol=1e-3, atol=1e-4)
        CHANGES[name](fast), CHANGES[name](model)


def test_shapes_and_other_arguments(options, device):
    def forward(self, x, *, swaps=False):
        first, second = (self.b, self.a) if swaps or len(x) > 3 else (self.a, self.b)
        return first(x) - second(x) * len(x)

    fast, model = both(Net(forward), device, **options)
    for call in range(18):
        x, swaps = torch.randn(2 + call % 3, 4).to(device), call % 2 == 0
        assert_close(fast(x, swaps=swaps), model(x, swaps=swaps))


class Twice(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, gradient: 2 * gradient)


def counting(self, x):
    self.count += 1
    return x * self.count


UNTRACEABLE = {
    "depends on a tensor's values": lambda self, x: x if x.sum() > 0 else -x,
    "tolist": lambda self, x: x * x.tolist()[0][0],
    "custom autograd.Function": lambda self, x: Twice.apply(x),
    "checkpoint": lambda self, x: checkpoint(self.a, x, use_reentrant=False),
    "random generator": lambda self, x: x * (random.random() < 2),
    "seeds or rewinds": lambda self, x: (torch.manual_seed(99), x + torch.rand(4).to(x))[1],
    "Tensor.grad": lambda self, x: x * (1 if self.a.bias.grad is None else 2),
    "changes Net.count": counting,
}


@pytest.mark.accelerators(2)
@pytest.mark.parametrize("name", UNTRACEABLE)
def test_any_code_may_stand_before_towers_that_are_spread(device, name):
    def forward(self, x):
        x = UNTRACEABLE[name](self, x)
        return self.b(x) + self.c(x)

    fast, model = both(Net(forward, count=0), device, devices="auto")
    results = [
        [(seed(call), training(device)(net)[:2])[1] for call in range(3)] for net in (fast, model)
    ]
    assert_close(*results, rtol=1e-3, atol=1e-3)
    assert fast.b.weight.device != fast.c.weight.device and fast.count == model.count


def test_hooks_fire_once_a_call(device):
    model, fired = Net(lambda self, x: self.block(x), block=Net()).to(device), []
    fast, x = parallelize(model, strategy="streams"), torch.ones(2, 4, device=device)
    model.register_forward_hook(lambda *_: fired.append("model"))
    for _ in range(4):
        fast(x)
    model.block.register_forward_hook(lambda *_: fired.append("block"))
    for _ in range(4):
        assert_close(fast(x), model.block.function(model.block, x))
    assert (fired.count("model"), fired.count("block")) == (8, 4)


def test_a_change_that_no_guard_sees_counts_at_once():
    gain = Unseen([1.0])
    model = Net(lambda self, x: self.a(x) * gain[0] + self.b(x))
    fast, x = parallelize(model, strategy="threads"), torch.ones(2, 4)
    for gain[0] in range(5):
        assert_close(fast(x), model(x))


def test_an_argument_that_is_one_of_the_models_tensors():
    model = Net(lambda self, x, state: (self.a(x) + self.total, self.b(state)))
    fast, x = parallelize(model, strategy="threads"), torch.ones(2, 4)
    for state in [model.total] * 3 + [torch.ones(4)] * 3:
        assert_close(fast(x, state), model(x, state))


def test_a_call_of_its_own_is_kept():
    class Doubling(Net):
        def __call__(self, x):
            return super().__call__(2 * x)

    assert_acts_alike(*both(Doubling(), CPU, strategy="threads"), training(CPU))


@pytest.mark.filterwarnings("ignore")
def test_an_example_for_a_model_that_is_hard_to_copy():
    model = Net()
    nn.utils.weight_norm(model.a)
    model.forward = lambda x: (model.norm(x), model.a(x))
    parallelize(model, torch.randn(3, 4), devices=["cpu", "meta"])
    assert model.norm.num_batches_tracked == 0 and (model.norm.running_mean == 0).all()


def test_a_model_without_branches_says_so():
    model, x = mlp(), torch.ones(2, 4)
    with pytest.warns(FallbackWarning, match="Sequential stays on cpu: it has no indep"):
        fast = parallelize(model, (x,), devices=["cpu", "meta"])
    assert_close(fast(x), model(x))


def test_a_model_with_branches_of_its_own_keeps_them():
    model = nn.Sequential(ParallelBranches([Net(), Net()], merge="sum"))
    x = torch.randn(3, 4)
    fast = parallelize(model, x, strategy="threads")
    for _ in range(4):
        assert_close(fast(x), model(x))


@pytest.mark.accelerators(1)
def test_an_example_changes_nothing(device):
    model, x = (
        Net(lambda self, x: self.norm(self.a(x.mul_(2))) + torch.rand(4) * self.b(x)),
        torch.ones(3, 4),
    )
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    fast = parallelize(model, (x,), devices=["cpu", device])
    assert_close(on_cpu(model.state_dict()), before)
    assert torch.equal(torch.get_rng_state(), state) and (x == 1).all()
    assert fast.a.weight.device != fast.b.weight.device


def test_it_is_the_model():
    model = Net(gain=2)
    fast = parallelize(model)
    assert list(map(id, fast.parameters())) == list(map(id, model.parameters()))
    parent = nn.Sequential(fast).eval().double()
    assert not model.training and not fast.training and model.total.dtype == torch.float64
    assert list(parent.state_dict()) == [f"0.{key}" for key in model.state_dict()]
    parent.load_state_dict({key: torch.ones_like(v) for key, v in parent.state_dict().items()})
    fast.gain += 1
    assert (model.total == 1).all() and model.gain == 3 and model.train() and fast.training
    x = torch.randn(2, 3, 4).double()
    assert_close(torch.vmap(fast)(x), torch.vmap(model)(x))
    assert_close(
        torch.func.functional_call(fast, {"a.bias": torch.zeros(4).double()}, x),
        (model.a(x) - 1).tanh() + model.b(x),
    )


def small_model():
    return parallelize(nn.MultiheadAttention(4, 1), devices="cpu", strategy="threads")


def test_copies_and_pickles_work():
    fast, file, xs = small_model(), io.BytesIO(), torch.randn(3, 2, 4).unbind()
    torch.save(fast, file)
    file.seek(0)
    pinned = Path(__file__).parents[1] / "data/parallelized-format-1.pt"
    for twin in (copy.deepcopy(fast), *(torch.load(f, weights_only=False) for f in (file, pinned))):
        model = nn.MultiheadAttention(4, 1)
        model.load_state_dict(twin.state_dict())
        assert twin.in_proj_weight is not fast.in_proj_weight
        assert_close(twin(*xs), model(*xs))


@pytest.mark.accelerators(2)
@pytest.mark.parametrize("name", FORWARDS)
@pytest.mark.parametrize("has_example", [False, True])
def test_chains_are_spread_over_devices(name, has_example, device):
    model, x = Net(FORWARDS[name]), torch.ones(3, 4)
    fast = parallelize(copy.deepcopy(model), (x,) * has_example, devices="auto")
    model.to(device)
    results = [
        [(seed(call), training(device)(net)[:2])[1] for call in range(5)] for net in (fast, model)
    ]
    assert_close(*results, rtol=1e-3, atol=1e-4)
    assert_close(
        *({k: v.cpu() for k, v in net.state_dict().items()} for net in (fast, model)),
        rtol=1e-3,
        atol=1e-4,
    )
    placed = [parameter.device for parameter in fast.parameters()]
    assert fast.a.weight.device != fast.b.weight.device
    assert [p.device for p in nn.Sequential(fast).cpu().to(device).parameters()] == placed


def test_devices_by_name(device):
    model, x = Net(), torch.randn(3, 4)
    expected, fast = model(x), parallelize(model, devices={"": "cpu", "b": device})
    for _ in range(4):
        assert_close(fast(x), expected)
    assert (model.a.weight.device, model.b.weight.device) == (CPU, device)
    with pytest.raises(ValueError, match=r"devices names \['d'\], but the model has no such"):
        parallelize(model, devices={"d": "cpu"})


def test_inside_a_captured_step(device):
    def stepper(net, wrap):
        optimizer = torch.optim.SGD(net.parameters(), 0.1, 0.9)

        def step(x):
            optimizer.zero_grad()
            (loss := sum(part.square().mean() for part in net(x))).backward()
            optimizer.step()
            return loss.detach()

        return wrap(step, optimizer)

    fast, model = both(Net(through_a_view), device)
    steps = {fast: stepper(fast, CapturedStep), model: stepper(model, lambda step, _: step)}
    assert_acts_alike(fast, model, lambda net: steps[net](torch.randn(3, 4).to(device)), 18)
    if can_capture(device):
        assert section(steps[fast])["headline"] == "replay, 1 recording"
        assert set(runs_as(fast)) == {"replay"}


@pytest.mark.accelerators(1)
def test_one_shape_that_does_not_pay_leaves_the_others_their_replay(device):
    net = parallelize(Net().to(device), static=True)
    with pytest.warns(FallbackWarning, match="create_graph"):
        for _ in range(10):
            x = torch.ones(2, 4, device=device, requires_grad=True)
            torch.autograd.grad(net(x).sum(), x, create_graph=True)[0].sum().backward()
    for _ in range(8):
        net(torch.ones(3, 4, device=device)).sum().backward()
    assert set(runs_as(net)) == {"replay"}


@pytest.mark.accelerators(1)
def test_many_hooks_give_one_warning_about_replay(device):
    model, fired = parallelize(Net().to(device), static=True), []
    for layer in (model.a, model.b, model.c):
        layer.register_forward_hook(lambda *_: fired.append(1))
    with pytest.warns(FallbackWarning) as caught:
        for x in torch.ones(8, 2, 4, device=device):
            model(x)
    assert sum("not replayed" in str(warning.message) for warning in caught) == 1
