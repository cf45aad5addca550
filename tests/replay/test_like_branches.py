"""Like branches are fused, on any device, and give the plain loop's results."""

import copy
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from branchpar import CapturedStep, Each, ParallelBranches
from tests.loop import (
    Apply,
    Unseen,
    assert_acts_alike,
    assert_close,
    loss_of,
    mlp,
    pair,
    runs_as,
    section,
    state_of,
    training,
)

COUNT, CALLS = 4, 9
FUSED = ["fused"] * COUNT
EXACT = {"rtol": 1e-4, "atol": 1e-5}


@pytest.fixture(params=["cpu", pytest.param("accelerator", marks=pytest.mark.accelerators(1))])
def place(request, device):
    if request.param == "cpu" and device.type == "sim":
        pytest.skip("it runs without the simulator")
    return torch.device("cpu") if request.param == "cpu" else device


def like(make=mlp, count=COUNT):
    return [make() for _ in range(count)]


def notes_of(model):
    return " ".join(section(model)["notes"])


def applying(function, **attributes):
    return lambda: Apply(function, **copy.deepcopy(attributes))


def frozen():
    branch = mlp()
    branch[0].requires_grad_(False)
    return branch


FUSABLE = {
    "mlp": mlp,
    "layer norm": lambda: mlp(nn.LayerNorm(4)),
    "batch norm": lambda: mlp(nn.BatchNorm1d(4)),
    "partly frozen": frozen,
    "unused weights": applying(lambda self, x: self.linear(x), spare=nn.Linear(2, 2)),
    "detach": applying(lambda self, x: self.linear(x).detach() * self.linear(x.detach())),
    "one gradient for two weights": lambda: Apply(
        lambda self, x: x * (self.linear.bias + self.other), other=nn.Parameter(torch.randn(4))
    ),
    "an operation for each": applying(lambda self, x: self.linear(x).tanh().atan().exp() * x),
    "GRU": lambda: Apply(lambda self, x: self.cell(x[None])[0][0], cell=nn.GRU(4, 4)),
}


@pytest.mark.parametrize("kind", FUSABLE)
def test_static_branches(place, kind):
    model, loop = pair(like(FUSABLE[kind]), place, "cat", static=True)
    assert_acts_alike(model, loop, training(place, (6, 4)), 18 if kind == "mlp" else CALLS, **EXACT)
    assert runs_as(model) == FUSED, notes_of(model)
    assert "Group 1 runs 4 branches as one: 0, 1, 2 and 3." in notes_of(model)
    assert ("Each runs its own atan" in notes_of(model)) == (kind == "an operation for each")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(place, mode):
    model, loop = pair(like(), place, "cat", static=True)
    assert_acts_alike(model, loop, mode()(lambda own: own(torch.randn(3, 4).to(place))), CALLS)
    assert runs_as(model) == FUSED


@pytest.mark.parametrize(
    ("merge", "dim"),
    [("cat", 0), ("cat", -1), ("stack", None), ("stack", -1), ("sum", None), ("mean", None)],
)
def test_each_merge(place, merge, dim):
    def step(module):
        output = module(torch.randn(3, 4).to(place)).mul_(2)
        output.sin().sum().backward()
        return output, output.stride()

    branches = like(lambda: mlp(nn.Tanh()).append(nn.Tanh()))
    loop = ParallelBranches(copy.deepcopy(branches), place, merge=merge, dim=dim)
    model = ParallelBranches(branches, place, merge=merge, dim=dim, static=True)
    assert_acts_alike(model, loop, step, CALLS, **EXACT)
    assert runs_as(model) == FUSED


def test_two_groups_and_a_stranger(place):
    branches = [*like(), nn.Linear(4, 2), *like(lambda: mlp(nn.LayerNorm(4)))]
    model, loop = pair(
        [branches[i] for i in (0, 5, 1, 4, 6, 2, 7, 8, 3)], place, "cat", static=True
    )
    assert_acts_alike(model, loop, training(place), CALLS, **EXACT)
    assert "0, 2, 5 and 8" in notes_of(model) and "1, 4, 6 and 7" in notes_of(model)


class Reverse(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, gradient: -gradient)


UNFUSABLE = {
    "it draws random numbers": lambda: mlp(nn.Dropout(0.3)),
    "an autograd.Function": applying(lambda self, x: Reverse.apply(self.linear(x))),
    "checkpointing": applying(lambda self, x: checkpoint(self.linear, x, use_reentrant=False)),
    "writes to an argument": applying(lambda self, x: self.linear(x.mul_(2))),
    "state that it also writes": lambda: counting(
        Apply(lambda m, x: m.linear(x) * m.count.add_(1))
    ),
}


def counting(branch):
    branch.register_buffer("count", torch.zeros(()))
    return branch


@pytest.mark.parametrize("reason", UNFUSABLE)
def test_what_cannot_be_fused_says_why(place, reason):
    model, loop = pair(like(UNFUSABLE[reason]), place, "cat", static=True)
    assert_acts_alike(model, loop, training(place), CALLS, rtol=1e-3, atol=1e-4)
    assert "fused" not in runs_as(model) and reason in notes_of(model), notes_of(model)


def test_branches_with_other_numbers_are_not_one_group(place):
    model, loop = pair([mlp(nn.LeakyReLU(i / 5)) for i in range(4)], place, "cat", static=True)
    assert_acts_alike(model, loop, training(place), CALLS)
    assert "fused" not in runs_as(model)


def test_a_change_takes_effect_at_once(place):
    model, loop = pair(like(lambda: mlp(nn.LeakyReLU()), 5), place, "cat", static=True)
    assert_acts_alike(model, loop, training(place), CALLS, **EXACT)
    for own in (model, loop):
        own[2][1].negative_slope = 0.5
    assert_acts_alike(model, loop, training(place), CALLS, **EXACT)
    assert "0, 1, 3 and 4" in notes_of(model)


def test_a_changed_closure(place):
    scale = [1.0]
    make = applying(lambda self, x: self.linear(x) * scale[0])
    model, loop = pair(like(make), place, "cat", static=True)
    for scale[0] in (1.0, 2.0):
        assert_acts_alike(model, loop, training(place), 7, **EXACT)
        assert set(runs_as(model)) == {"fused"}


@pytest.mark.filterwarnings("ignore::branchpar.FallbackWarning")
@pytest.mark.parametrize("warm", [3, CALLS])
def test_a_second_derivative(place, warm):
    def penalty(own):
        x = torch.randn(5, 4).to(place).requires_grad_()
        (slope,) = torch.autograd.grad(own(x).sin().sum(), x, create_graph=True)
        own.zero_grad()
        slope.pow(2).sum().backward()
        return slope

    model, loop = pair(like(FUSABLE["batch norm"]), place, "cat", static=True)
    assert_acts_alike(model, loop, training(place, (5, 4)), warm, **EXACT)
    assert_acts_alike(model, loop, penalty, 2, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("merge", ["cat", "stack"])
def test_inputs_of_their_own_get_their_gradients(device, merge):
    results, original = [], nn.ModuleList(like()).to(device)
    for is_ours in (True, False):
        branches = copy.deepcopy(original)
        model = ParallelBranches(branches, merge=merge, static=is_ours and device.type == "cpu")

        def step(x, model=model):
            x = x.clone().requires_grad_()
            return torch.autograd.grad(model(Each([x, x * 2, x, x.flip(0)])).sin().sum(), x)

        wrapped = CapturedStep(step) if is_ours else step
        results.append([wrapped(torch.full((3, 4), i / 9).to(device)) for i in range(CALLS)])
        assert (runs_as(model) == FUSED) == is_ours
    assert_close(*results, **EXACT)


@pytest.mark.real_devices
def test_a_second_derivative_of_a_chain():
    def chained(own):
        loss = own(own(torch.randn(3, 4, requires_grad=True))[:, :4].contiguous()).sin().sum()
        return torch.autograd.grad(loss, list(own.parameters()), create_graph=True)

    model, loop = pair(like(), "cpu", "cat", static=True)
    assert_acts_alike(model, loop, training("cpu"), CALLS, **EXACT)
    assert_acts_alike(model, loop, chained, 1, **EXACT)


@pytest.mark.real_devices
def test_evaluations_under_autocast_follow_the_weights():
    def epoch(own):
        with torch.no_grad(), torch.autocast("cpu"):
            outputs = [own(torch.randn(3, 4)) for _ in range(5)]
        for weight in own.parameters():
            weight.data.add_(0.3)
        return outputs

    model, loop = pair(like(), "cpu", "cat", static=True)
    assert_acts_alike(model, loop, epoch, 3, rtol=0.03, atol=0.03)
    assert runs_as(model) == FUSED


@pytest.mark.real_devices
def test_a_late_hook_on_an_unused_branch_does_not_fire():
    model, fired = ParallelBranches(like(), static=True), []
    for call in range(CALLS):
        if call == CALLS - 1:
            model[1][0].weight.register_hook(fired.append)
        model(torch.ones(3, 4))[0].sum().backward()
    assert fired == [] and "has a hook" in notes_of(model)


@pytest.mark.real_devices
@pytest.mark.parametrize("merge", [None, "cat"])
def test_a_kept_loss_keeps_no_activations(merge):
    model = ParallelBranches(like(), merge=merge, static=True)
    for _ in range(CALLS):
        storage = weakref.ref((x := torch.ones(3, 4)).untyped_storage())
        (loss := loss_of(model(x))).backward()
    del x
    assert runs_as(model) == FUSED and storage() is None
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


@pytest.mark.real_devices
def test_half_precision_scaled_by_a_large_number():
    make = applying(lambda self, x: self.linear(x).mul(1e4).half() / (x.abs().sum() + 1e5))
    model, loop = pair(like(make), "cpu", "cat", static=True)
    with torch.no_grad():
        assert_acts_alike(model, loop, lambda own: own(torch.randn(3, 4)), rtol=2e-3, atol=1e-4)
    assert runs_as(model) == FUSED


def test_a_weight_that_changes_before_backward_is_an_error(place):
    model = ParallelBranches(like(), place, merge="cat", static=True)
    for _ in range(CALLS):
        training(place)(model)
    output = model(torch.ones(3, 4, device=place, requires_grad=True))
    with torch.no_grad():
        model[1][2].weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


@pytest.mark.real_devices
def test_bad_data_raises_the_loops_error():
    model = ParallelBranches(like(lambda: nn.Embedding(3, 2)), merge="cat", static=True)
    for _ in range(CALLS):
        model(torch.tensor([0, 2]))
    with pytest.raises(IndexError, match="index out of range in self") as caught:
        model(torch.tensor([0, 3]))
    assert "branch '0'" in caught.value.__notes__[0]
    model(torch.tensor([0, 1]))
    assert runs_as(model) == FUSED


# Inside a larger step


def two_outputs(self, x):
    hidden = self.linear(x).tanh()
    steep = (hidden * 0).sqrt()  # A gradient of zeros for it would turn into NaN.
    found = {"mean": self.mean(hidden), "scale": self.scale(hidden).sigmoid()}
    return found | {"steep": steep, "sign": hidden > 0}


def head_pair():
    return Apply(two_outputs, mean=nn.Linear(4, 1), scale=nn.Linear(4, 1))


def all_at_once(branches, hidden, log):
    loss_of(branches(hidden)).backward()


def some_outputs(branches, hidden, log):
    first, _, third, _ = branches(hidden)
    (first["mean"].sum() + third["mean"].sum() * first["scale"].sum()).backward()


def one_by_one(branches, hidden, log):
    for output in branches(hidden.detach()):
        output.pow(2).mean().backward()


def own_inputs(branches, hidden, log):
    loss_of(branches(Each([hidden, hidden * 2, hidden, hidden.flip(0)]))).backward()


def own_data(branches, hidden, log):
    loss_of(
        branches(Each(torch.stack([hidden.detach() * i for i in range(4)], 1), dim=1))
    ).backward()


def own_encoders(branches, hidden, log):
    leaves = [hidden.detach().clone().requires_grad_() for _ in range(4)]
    for output in branches(Each([leaf.tanh() for leaf in leaves])):
        output.sum().backward()


def written_to(branches, hidden, log):
    loss_of([torch.relu_(output) for output in branches(hidden)]).backward()


def from_own_weights(branches, hidden, log):
    loss_of(branches(hidden + sum(branches(hidden)))).backward()


def through_an_output(branches, hidden, log):
    features, outputs = zip(*branches(hidden), strict=True)
    slopes = torch.autograd.grad(loss_of(outputs), features, retain_graph=True)
    loss_of([a * b for a, b in zip(features, slopes, strict=True)]).backward()


def slices(branches, hidden, log):
    loss_of(branches(Each(torch.stack([hidden * i for i in range(4)], 1), dim=1))).backward()


def twice(branches, hidden, log):
    with torch.no_grad():
        goal = torch.stack(branches(hidden * 2)).amin(0)
    loss_of([output - goal for output in branches(hidden)]).backward()


def collected(branches, hidden, log):
    loss = loss_of(branches(hidden)) + sum(log)
    log.clear()
    loss.backward()


def penalised(branches, hidden, log):
    (slope,) = torch.autograd.grad(loss_of(branches(hidden)), hidden, create_graph=True)
    slope.pow(2).sum().backward()


USES = {
    all_at_once: (mlp, True),
    some_outputs: (head_pair, True),
    one_by_one: (mlp, True),
    own_inputs: (mlp, False),
    own_data: (mlp, True),
    own_encoders: (mlp, False),
    written_to: (mlp, True),
    from_own_weights: (mlp, None),
    through_an_output: (applying(lambda self, x: ((h := self.linear(x)), h.sin())), False),
    slices: (mlp, False),
    twice: (mlp, True),
    collected: (None, False),
    penalised: (mlp, None),
}


def in_a_loop(branches, x):
    if not isinstance(x, Each):
        return tuple(branch(x) for branch in branches)
    values = x.values.unbind(x.dim) if torch.is_tensor(x.values) else x.values
    return tuple(branch(own) for branch, own in zip(branches, values, strict=True))


@pytest.mark.parametrize("use", USES, ids=lambda use: use.__name__)
def test_in_a_step(place, use):
    """On a GPU the step is captured, and on the CPU the branches are static."""
    (make, is_fused), results, log = USES[use], [], []
    make = make or applying(lambda self, x: log.append(self.linear(x).mean()) or self.linear(x))
    original = nn.ModuleList([nn.Linear(4, 4), nn.ModuleList(like(make))]).to(place)
    for is_ours in (True, False):
        trunk, branches = modules = copy.deepcopy(original)
        optimizer = torch.optim.SGD(modules.parameters(), 0.05, 0.5)
        ours = ParallelBranches(branches, static=place.type == "cpu")
        call = ours if is_ours else partial(in_a_loop, branches)

        def step(x, optimizer=optimizer, trunk=trunk, call=call):
            optimizer.zero_grad()
            use(call, trunk(x), log)
            optimizer.step()

        wrapped = CapturedStep(step, optimizer) if is_ours else step
        for number in range(18):
            torch.manual_seed(number)
            wrapped(torch.randn(3, 4).to(place))
        results.append(state_of(modules))
        if is_ours and is_fused is not None:
            assert ("fused" in runs_as(ours)) == is_fused, notes_of(ours)
            assert place.type == "cpu" or section(wrapped)["headline"].startswith("replay")
    assert_close(*results, **EXACT)


@pytest.mark.accelerators(1)
def test_a_decision_of_the_step_that_reaches_the_branches(device):
    def step(model, x):
        scale[0] = 2.0 if x.sum() > 0 else 3.0
        return model(x)

    scale = Unseen([1.0])
    model, loop = pair(like(applying(lambda self, x: self.linear(x) * scale[0])), device, "cat")
    captured = CapturedStep(partial(step, model))
    with torch.no_grad():
        for sign in [1] * 7 + [-1, 1] * 8:
            x = torch.full((2, 4), float(sign)).to(device)
            assert_close(captured(x), step(loop, x))


def test_batched_gradients(place):
    def normalising():
        return nn.Sequential(nn.LayerNorm(4), nn.BatchNorm1d(4), nn.GroupNorm(1, 4))

    def jacobians(module):
        x = torch.randn(3, 4).to(place).requires_grad_()
        output = module(x)
        rows = torch.randn(2, *output.shape).to(place)
        grad = partial(torch.autograd.grad, output, [x, *module.parameters()], retain_graph=True)
        # Autograd cannot hand a gradient of vmap's from one stream to another.
        return grad(rows, is_grads_batched=True), torch.vmap(grad)(rows) if x.is_cpu else None

    model, loop = pair(like(normalising), place, "cat", static=True)
    assert_acts_alike(model, loop, training(place), 6, **EXACT)
    assert_acts_alike(model, loop, jacobians, 2, **EXACT)
    assert runs_as(model) == FUSED
