"""``static=True``: the loop's results from recordings, and eager running where they cannot be."""

import random
import threading
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from branchpar import Each, FallbackWarning, ParallelBranches
from branchpar.replay.cache import MOST_RECORDINGS
from tests.front_ends import is_capturing
from tests.loop import (
    CALLS,
    Apply,
    Unseen,
    assert_acts_alike,
    assert_close,
    loss_of,
    mlp,
    pair,
    runs_as,
    training,
)

pytestmark = pytest.mark.accelerators(1)


@pytest.fixture(params=[None, "cat"])
def make(request, device):
    return lambda *branches: pair(list(branches), device, request.param, static=True)


def counted(ran):
    return Apply(lambda self, x: ran.append(1) or self.linear(x))


def test_python_runs_only_for_the_warm_up(make, device):
    ran, eager_calls = Unseen(), []
    model, _ = make(counted(ran), mlp())
    for call in range(1, 20):
        ran.clear()
        training(device)(model)
        eager_calls += [call] * len(ran)
    assert eager_calls == [1, 2, 3, 4]
    assert runs_as(model) == ["replay", "replay"]
    model.reset()
    training(device)(model)
    assert ran


def test_backward_is_replayed_too(make, device):
    ran = Unseen()

    class Counted(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 1)
        backward = staticmethod(lambda ctx, gradient: ran.append(1) or gradient)

    model, loop = make(Apply(lambda self, x: Counted.apply(self.linear(x))), mlp())
    assert_acts_alike(model, loop, training(device))
    ran.clear()
    training(device)(model)
    assert not ran


def test_each_device_replays_its_own_graphs(placement, device):
    model, loop = pair([mlp(), mlp(), mlp()], placement, "cat", static=True)
    assert_acts_alike(model, loop, training(device))
    assert runs_as(model) == ["eager" if name == "cpu" else "replay" for name in placement]


def test_gradients_accumulate(device):
    model = ParallelBranches([nn.Linear(1, 1, bias=False)], device, merge="sum", static=True)
    for _ in range(CALLS):
        model.zero_grad()
        for value in (1.0, 10.0):
            model(torch.full((1, 1), value, device=device)).sum().backward()
        assert model[0].weight.grad.item() == 11


def test_two_forwards_before_one_backward(make, device):
    def scenario(module):
        first, second = (module(torch.randn(5, 4).to(device)) for _ in range(2))
        (loss_of(first) + 2 * loss_of(second)).backward()
        return first, second

    assert_acts_alike(*make(mlp(nn.BatchNorm1d(4)), mlp()), scenario)


def test_a_retained_graph_outlasts_the_next_forward(make, device):
    def scenario(module):
        loss = loss_of(module(torch.randn(3, 4).to(device)))
        loss.backward(retain_graph=True)
        loss_of(module(torch.randn(3, 4).to(device))).backward()
        loss.backward()

    assert_acts_alike(*make(mlp(), mlp()), scenario)


def test_outputs_that_get_no_gradient(device):
    def two(self, x):
        # A zero standing in for the second output's gradient would give 0 * inf.
        return self.linear(x), (self.other(x) * 0).sqrt(), x.argmax(1)

    def scenario(module):
        module.zero_grad()
        x = torch.randn(3, 4).to(device).requires_grad_()
        ((used, _, indices),) = module(x)
        used.sum().backward()
        return x.grad, indices

    model, loop = pair([Apply(two, other=nn.Linear(4, 4))], device, static=True)
    assert_acts_alike(model, loop, scenario)
    assert model[0].other.weight.grad is None
    assert runs_as(model) == ["replay"]


def test_a_backward_for_each_output_of_one_branch(device):
    def scenario(module):
        ((first, second),) = module(torch.randn(3, 4).to(device))
        first.sum().backward()
        second.sum().backward()

    branch = Apply(lambda self, x: (self.linear(x), self.other(x)), other=mlp())
    model, loop = pair([branch], device, static=True)
    assert_acts_alike(model, loop, scenario, calls=9)
    ((first, second),) = model(torch.ones(3, 4, device=device))
    first.sum().backward()
    model(torch.zeros(3, 4, device=device))
    with pytest.raises(RuntimeError, match="retain_graph=True"):
        second.sum().backward()


class Recurrent(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x)[0]


LAYERS = {
    "batch norm": lambda: nn.Sequential(nn.Conv1d(2, 2, 3, padding=1), nn.BatchNorm1d(2)),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)),
    "attention": lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0.1, batch_first=True),
    "gru": lambda: Recurrent(nn.GRU(4, 4)),
    "lstm": lambda: Recurrent(nn.LSTM(4, 4)),
    "embedding": lambda: Apply(lambda self, x: self.table(x.argmax(2)), table=nn.Embedding(4, 4)),
    "constants": lambda: Apply(lambda self, x: self.linear(x) / torch.tensor(4.0).sqrt()),
    "checkpoint": lambda: Apply(
        lambda self, x: checkpoint(self.net, x, use_reentrant=False),
        net=mlp(),
    ),
}


@pytest.mark.parametrize("layer", LAYERS)
def test_layers(make, device, layer):
    model, loop = make(LAYERS[layer](), mlp())
    for module in (*model.modules(), *loop.modules()):
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()
    assert_acts_alike(model, loop, training(device, (3, 2, 4)), calls=8)
    assert runs_as(model) == ["replay", "replay"]


def test_a_lazy_module(device):
    model = ParallelBranches([nn.LazyLinear(4, device=device)], static=True)
    for _ in range(CALLS):
        x = torch.randn(2, 3).to(device)
        assert_close(model(x)[0], model[0](x))
    assert runs_as(model) == ["replay"]


def test_second_derivatives_start_from_the_buffers_of_their_forward(make, device):
    def penalty(module):
        x = torch.randn(5, 4).to(device).requires_grad_()
        (slope,) = torch.autograd.grad(loss_of(module(x)), x, create_graph=True)
        slope.pow(2).sum().backward()

    def scaled(self, x):
        self.count.add_(1)
        return self.linear(x).tanh() * self.count.sqrt()

    branch = Apply(scaled)
    branch.register_buffer("count", torch.zeros(()))
    model, loop = make(branch, mlp())
    with pytest.warns(FallbackWarning, match="create_graph=True.* CapturedStep"):
        assert_acts_alike(model, loop, penalty, calls=12, rtol=1e-4, atol=1e-5)
    assert runs_as(model) == ["eager", "eager"]


@dataclass(slots=True)
class Config:
    scale: float = 1.0


class Settings:
    def __init__(self):
        self.scale = 1.0


def replace_weight(module):
    module[0][0].weight = nn.Parameter(module[0][0].weight.detach() * 2)


def replace_data(module):
    module[0][0].weight.data = module[0][0].weight.data * 2


CHANGES = {
    "reloaded": lambda m: m.load_state_dict({k: v * 2 for k, v in m.state_dict().items()}),
    "assigned": lambda m: m.load_state_dict(
        {k: v * 2 for k, v in m.state_dict().items()}, assign=True
    ),
    "replaced": replace_weight,
    "data": replace_data,
    "frozen": lambda m: m[0][0].requires_grad_(False),
    "eval": lambda m: m.eval(),
    "one layer in eval": lambda m: m[0][1].eval(),
    "rate": lambda m: setattr(m[0][1], "p", 0.1),
    "layer": lambda m: m[0].__setitem__(2, nn.Sigmoid()),
    "list": lambda m: m[1].scales.__setitem__(0, 3.0),
    "config": lambda m: setattr(m[1].config, "scale", 3.0),
    "object": lambda m: setattr(m[1].settings, "scale", 3.0),
    "array": lambda m: m[1].array.fill(3.0),
    "tensor": lambda m: setattr(m[1], "offset", m[1].offset + 1),
    "equal tensor": lambda m: setattr(m[1], "offset", m[1].offset.clone()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_takes_effect_on_the_next_call(make, device, change):
    def scaled(self, x):
        scale = self.scales[0] * self.config.scale * self.settings.scale * self.array[0]
        return self.linear(x) * float(scale) + self.offset

    offset = torch.zeros(1, device=device)
    model, loop = make(
        mlp(nn.Dropout()),
        Apply(
            scaled,
            scales=[1.0],
            config=Config(),
            settings=Settings(),
            array=np.ones(1),
            offset=offset,
        ),
    )

    def scenario(module):
        module[1].offset += 0.1
        return training(device)(module)

    assert_acts_alike(model, loop, scenario, calls=6)
    for module in (model, loop):
        CHANGES[change](module)
    assert_acts_alike(model, loop, scenario, calls=5)
    assert runs_as(model) == ["replay", "replay"]


def test_a_hook_is_obeyed_while_it_is_there(make, device):
    model, loop = make(mlp(), mlp())
    assert_acts_alike(model, loop, training(device))
    handles = [m[0][0].register_forward_hook(lambda _, x, y: 2 * y) for m in (model, loop)]
    assert_acts_alike(model, loop, training(device))
    assert runs_as(model) == ["replay", "replay"]
    for handle in handles:
        handle.remove()
    assert_acts_alike(model, loop, training(device))
    assert runs_as(model) == ["replay", "replay"]


def test_hooks_on_parameters_fire(make, device):
    model, loop = make(mlp(), mlp())
    for module in (model, loop):
        module[0][0].weight.register_hook(lambda gradient: 2 * gradient)
    assert_acts_alike(model, loop, training(device))
    assert runs_as(model) == ["replay", "replay"]


def test_arguments_and_modes_have_recordings_of_their_own(make, device):
    ran = Unseen()
    branch = Apply(lambda self, x, scale: ran.append(1) or self.linear(x) * scale)
    model, loop = make(branch)

    def scenario(module):
        x = torch.randn(4, 4).to(device)
        results = [module(x, 1.0), module(x, scale=2.0), module(x.T, 1.0), module(x[:1], 1.0)]
        loss_of(results).backward()
        with torch.no_grad():
            results.append(module(x, 1.0))
        with torch.inference_mode():
            results.append(module(x.expand(2, 4, 4), 1.0))
        return results

    assert_acts_alike(model, loop, scenario, calls=5)
    ran.clear()
    scenario(model)
    assert not ran


def test_ever_changing_shapes(device):
    observed = Unseen()

    def forward(self, x):
        observed.append(torch._C._len_torch_dispatch_stack())
        return self.linear(x)

    model, generator = ParallelBranches([Apply(forward)], device, static=True), random.Random(0)
    lengths = [*range(1, 501), *(generator.randrange(40) for _ in range(500))]
    with torch.no_grad():
        for length in lengths:
            x = torch.randn(length, 4).to(device)
            assert_close(model(x)[0], model[0].linear(x))
    assert sum(observed) < 50  # Only these calls are slower than the loop's.
    (replayer,) = model._scratch.runner.latest.static.replayers.values()
    assert replayer.recordings <= MOST_RECORDINGS


def replaces_a_buffer(self, x):
    self.total = self.total + 1
    return x * self.total


def registers_a_hook(self, x):
    self.linear.weight.register_hook(lambda gradient: 0.9 * gradient)
    return self.linear(x)


def has_a_hook_that_counts(self, x):
    y, factors = self.linear(x), [2, 3]
    y.register_hook(lambda gradient: factors.pop() * gradient)
    return y.tanh()


def has_a_hook_that_goes(self, x):
    y = self.linear(x)
    handle = y.register_hook(lambda gradient: handle.remove() or 2 * gradient)
    return y.tanh()


class Waits(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, gradient: gradient * gradient.sum().item())


def here(message):
    return rf"{message}.* at test_static\.py:\d+"


OBSTACLES = {
    "item": (lambda self, x: x * x.sum().item(), here(r"Tensor.item\(\)")),
    "nonzero": (lambda self, x: x * len(x.relu().nonzero()), here("nonzero")),
    "mask": (lambda self, x: x * x[x > 0].sum(), here("index")),
    "to cpu": (lambda self, x: x.cpu().to(x.device), "between the CPU and the GPU"),
    "tolist": (lambda self, x: x * x.tolist()[0][0], "between the CPU and the GPU"),
    "seed": (lambda self, x: torch.manual_seed(9) and x * torch.rand_like(x), "seeds"),
    "buffer": (replaces_a_buffer, "changes Apply.total"),
    "hook": (registers_a_hook, "changes .*weight.hooks"),
    "backward": (lambda self, x: Waits.apply(x), here(r"in its backward, Tensor.item")),
    "hook that counts": (has_a_hook_that_counts, "changes itself"),
    "hook that goes": (has_a_hook_that_goes, "removes or changes itself"),
    "other masks in backward": (
        lambda self, x: checkpoint(
            nn.functional.dropout, x, use_reentrant=False, preserve_rng_state=False
        ),
        "its backward draws",
    ),
}


@pytest.mark.parametrize("kind", OBSTACLES)
def test_a_branch_that_cannot_be_replayed_runs_eagerly_alone(make, device, kind):
    function, message = OBSTACLES[kind]
    branch = Apply(function)
    branch.register_buffer("total", torch.zeros(()))
    model, loop = make(mlp(), branch, mlp())
    with pytest.warns(FallbackWarning, match=f"branch '1' runs eagerly: .*{message}") as caught:
        assert_acts_alike(model, loop, training(device), calls=12)
    assert [warning.category for warning in caught].count(FallbackWarning) == 1
    assert runs_as(model) == ["replay", "eager", "replay"]


def test_large_and_small_gradients_outlast_the_next_replay(device):
    branch = nn.Sequential(nn.Linear(4, 2**15), nn.Linear(2**15, 1, bias=False))
    model, loop = pair([branch], device, static=True)
    gradients = [[], []]
    for x in torch.randn(CALLS + 2, 3, 4, device=device):
        for module, kept in zip((model, loop), gradients, strict=True):
            kept.append(torch.autograd.grad(module(x)[0].sum(), list(module.parameters())))
    assert_close(*gradients)
    assert runs_as(model) == ["replay"]


def hooked(tensor, hook):
    tensor.register_hook(hook)
    return tensor


def twice_reentrant(self, x):
    return checkpoint(
        self.linear, checkpoint(self.linear, x, use_reentrant=True), use_reentrant=True
    )


SELECTIVE = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
BACKWARD_OBSTACLES = {
    "an argument": lambda self, x: self.linear(hooked(x, torch.neg)),
    "or a result": lambda self, x: hooked(self.linear(x), torch.neg),
    "changes .*kept": lambda self, x: hooked(self.linear(x), self.kept.append).tanh(),
    "NumPy": lambda self, x: hooked(x * 1, lambda g: g * (np.random.rand() < 2)).tanh(),
    "selective": lambda self, x: checkpoint(
        self.linear, x, use_reentrant=False, context_fn=SELECTIVE
    ),
    "several times": twice_reentrant,
}


@pytest.mark.parametrize("message", BACKWARD_OBSTACLES)
def test_a_backward_that_a_replay_would_change_runs_eagerly(device, message):
    model, loop = pair([Apply(BACKWARD_OBSTACLES[message], kept=[])], device, static=True)
    for module in (model, loop):
        module[0].linear.weight.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))

    def step(module):
        module.zero_grad(), module[0].kept.clear()
        x = torch.randn(3, 4).to(device).requires_grad_()
        hooked(module(x * 1)[0], torch.relu).square().sum().backward()
        return x.grad, module[0].kept[:]

    with pytest.warns(FallbackWarning, match=message):
        assert_acts_alike(model, loop, step)


def test_a_sync_is_found_in_inference_mode(make, device):
    model, loop = make(Apply(lambda self, x: x * x.sum().item()), mlp())
    with torch.inference_mode(), pytest.warns(FallbackWarning, match=here(r"Tensor.item")):
        assert_acts_alike(model, loop, lambda module: module(torch.randn(3, 4).to(device)))


def test_a_trained_tensor_in_a_closure(device):
    scale = torch.ones(4, device=device, requires_grad=True)
    model = ParallelBranches([Apply(lambda self, x: x * scale)], device, static=True)
    with pytest.warns(FallbackWarning, match="not one of its parameters"):
        for _ in range(CALLS):
            model(torch.ones(4, device=device))[0].sum().backward()
    assert scale.grad.tolist() == [CALLS] * 4


def test_objects_that_hide_tensors(device):
    normal = Apply(lambda self, x: torch.distributions.Normal(x + 1, 1, validate_args=False))
    model = ParallelBranches([normal], device, static=True)
    results = [model(torch.full((1,), float(i), device=device))[0] for i in range(CALLS)]
    assert runs_as(model) == ["replay"]
    assert [result.mean.item() for result in results] == list(range(1, CALLS + 1))

    model = ParallelBranches([Apply(lambda self, d: d.mean * 2)] * 2, device, static=True)
    with pytest.warns(FallbackWarning, match="an argument is a Normal"):
        assert [model(result)[0].item() for result in results] == list(range(2, 2 * CALLS + 1, 2))


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.weight = weight
        return x * 1

    backward = staticmethod(lambda ctx, gradient: (-ctx.weight * gradient, None))


@pytest.mark.parametrize("changes_at", [2, 3, 4, 7])
@pytest.mark.parametrize("kind", ["number", "tensor", "layer", "backward"])
def test_a_change_in_a_closure_counts_at_once(make, device, kind, changes_at):
    now = {}

    def forward(self, x):
        y = self.linear(x)
        if kind == "layer":
            return y.tanh() if now["number"] > 1 else y
        return Reverse.apply(y, now["number"]) if kind == "backward" else y * now[kind]

    model, loop = make(mlp(), Apply(forward))
    for number, calls in [(1.0, changes_at), (2.0, CALLS)]:
        now.update(number=number, tensor=torch.full((1,), number, device=device))
        assert_acts_alike(model, loop, training(device), calls=calls)
    assert runs_as(model) == ["replay", "replay"]


@pytest.mark.parametrize("changes_at", [2, 3])
def test_the_warm_up_finds_a_change_that_no_guard_sees(make, device, changes_at):
    scale = Unseen([1.0])
    model, loop = make(mlp(), Apply(lambda self, x: self.linear(x) * scale[0]))
    assert_acts_alike(model, loop, training(device), calls=changes_at)
    scale[0] = 2.0
    with pytest.warns(FallbackWarning, match="its work changes between calls"):
        assert_acts_alike(model, loop, training(device), calls=3)
    assert runs_as(model)[1] == "eager"


def test_dropout_differs_between_branches_and_calls_and_repeats_under_a_seed(make, device):
    model, _ = make(nn.Dropout(), nn.Dropout())
    x = torch.ones(1, 256, device=device)

    def masks():
        torch.manual_seed(1)
        outputs = [torch.cat(tuple(model(x))).view(2, 256) for _ in range(CALLS)]
        return [tuple(row) for output in outputs for row in output.tolist()]

    first = masks()
    assert len(set(first)) == 2 * CALLS
    assert masks() == first
    assert runs_as(model) == ["replay", "replay"]


def test_each_gives_each_branch_a_recording(device):
    model, loop = pair([mlp(), mlp()], device, "cat", static=True)
    for _ in range(CALLS):
        x = torch.randn(2, 3, 4).to(device)
        assert_close(model(Each(x)), torch.cat([loop[0](x[0]), loop[1](x[1])], 1))
    assert runs_as(model) == ["replay", "replay"]


def test_two_threads_call_one_module(make, device):
    model, loop = make(mlp(), mlp())
    inputs, results = torch.randn(2, 10, 3, 4).to(device), [[], []]

    def work(index):
        with torch.no_grad():
            results[index] += [model(x) for x in inputs[index]]

    threads = [threading.Thread(target=work, args=(index,)) for index in range(2)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    assert_close(results, [[loop(x) for x in batch] for batch in inputs])


@pytest.mark.accelerators(1)
def test_a_thread_runs_a_call_eagerly_before_it_records_one(device):
    captured = Unseen()
    branch = Apply(lambda self, x: captured.append(is_capturing()) or self.linear(x))
    model, x = ParallelBranches([branch], device, static=True), torch.ones(2, 4, device=device)

    def call(count):
        with torch.no_grad():
            for _ in range(count):
                model(x)

    for count in (3, 4, 3):  # The second thread records, and the third only replays.
        (thread := threading.Thread(target=call, args=(count,))).start()
        thread.join()
    assert captured == [False] * 4 + [True]


def test_a_vectorised_jacobian(make, device):
    def scenario(module):
        def function(x):
            return torch.cat(tuple(module(x))).flatten()

        return torch.autograd.functional.jacobian(
            function, torch.randn(1, 4).to(device), vectorize=True
        )

    assert_acts_alike(*make(mlp(), mlp()), scenario)


def test_a_graph_of_gradients_when_the_input_depends_on_the_weights(device):
    def scenario(module):
        output = module(module(torch.randn(3, 4).to(device))[0])[0]
        return torch.autograd.grad(output.sum(), list(module.parameters()), create_graph=True)

    with pytest.warns(FallbackWarning, match="create_graph=True"):
        assert_acts_alike(*pair([mlp()], device, static=True), scenario)


def test_a_number_that_only_backward_reads(make, device):
    weight = [1.0]

    class Scaled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 1)
        backward = staticmethod(lambda ctx, gradient: gradient * weight[0])

    model, loop = make(Apply(lambda self, x: Scaled.apply(self.linear(x))))
    for weight[0] in (1.0, 2.0):
        assert_acts_alike(model, loop, training(device), calls=CALLS + 1)
        assert runs_as(model) == ["replay"]

    def changes_before_backward(module):
        weight[0] = 2.0
        loss = loss_of(module(torch.randn(3, 4).to(device)))
        weight[0] = 3.0
        return torch.autograd.grad(loss, list(module.parameters()))

    assert_acts_alike(model, loop, changes_before_backward, calls=3)


def test_a_backward_that_keeps_a_log(make, device):
    log = []

    class Logged(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 1)
        backward = staticmethod(lambda ctx, gradient: log.append(1) or gradient)

    model, loop = make(Apply(lambda self, x: Logged.apply(self.linear(x))))

    def scenario(module):
        log.clear()
        return training(device)(module), len(log)

    with pytest.warns(FallbackWarning, match=here("in its backward, it changes log")):
        assert_acts_alike(model, loop, scenario, calls=10)


def test_the_gradient_of_an_output_that_feeds_another_is_refused(device):
    branch = Apply(lambda self, x: ((features := self.linear(x)), features.tanh()))
    model, loop = pair([branch], device, static=True)
    assert_acts_alike(model, loop, training(device))
    ((features, output),) = model(torch.ones(3, 4, device=device, requires_grad=True))
    features.retain_grad()
    with pytest.raises(RuntimeError, match="static=False"):
        output.sum().backward()


@pytest.mark.gpus(1)
def test_the_dropout_of_a_recurrent_layer_has_a_generator_of_its_own(device):
    model = ParallelBranches([Recurrent(nn.LSTM(4, 4, 2, dropout=0.5))], device, static=True)
    outputs = []
    with pytest.warns(FallbackWarning, match="generator of its own"), torch.no_grad():
        for _ in range(CALLS):
            torch.manual_seed(0)
            outputs.append(model(torch.ones(3, 2, 4, device=device)))
    assert_close(outputs[0], outputs[-1])
