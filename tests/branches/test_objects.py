"""Plain objects with tensors in them, as arguments and as results, in every front end."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.distributions import Categorical, Independent, Normal
from torch.nn.utils.rnn import pack_sequence
from torch.utils.checkpoint import checkpoint

from branchpar import (
    BranchGraph,
    CapturedStep,
    Node,
    ParallelBranches,
    ParallelTrainer,
    parallelize,
)
from branchpar.core.placement import visible_accelerators
from tests.ensemble import SGD
from tests.loop import CALLS, Apply, assert_close

pytestmark = pytest.mark.accelerators(1)


def front_end(kind, branch, device):
    if kind == "parallelize":
        return parallelize(branch, devices=device, home="cpu")
    if kind == "graph":
        nodes = {"a": Node(branch, "x")}
        return BranchGraph(nodes, inputs=["x"], outputs="a", devices=device, home="cpu")
    branches = ParallelBranches([branch], device, home="cpu", static=kind == "static")
    return lambda x: branches(x)[0]


front_ends = pytest.mark.parametrize("kind", ["branches", "static", "graph", "parallelize"])
falls_back = pytest.mark.filterwarnings("ignore::branchpar.FallbackWarning")


@front_ends
@falls_back
def test_a_distribution_is_gathered_with_its_gradient(device, kind):
    def policy(self, x):
        mean = self.linear(x)
        return Independent(Normal(mean, mean.exp(), validate_args=False), 1, validate_args=False)

    branch, x = Apply(policy), torch.randn(3, 4)
    (expected := branch(x).log_prob(x)).sum().backward()
    gradient, model = branch.linear.weight.grad.clone(), front_end(kind, branch, device)
    for _ in range(CALLS):
        branch.zero_grad()
        (actual := model(x).log_prob(x)).sum().backward()
        assert_close((actual, branch.linear.weight.grad.cpu()), (expected, gradient))


class Slotted:
    __slots__ = ("extra", "tensor")


@front_ends
@falls_back
def test_an_argument_reaches_the_device_and_the_callers_is_unchanged(device, kind):
    def read(self, state):
        assert state.inner.extra is state and state.module is untouched
        return self.linear(state.inner.tensor + state.pairs[0][1] + state.prior.mean)

    x, untouched = torch.randn(2, 4), nn.Linear(1, 1)
    state = SimpleNamespace(inner=Slotted(), pairs=[("x", x)], prior=Normal(x, 1), module=untouched)
    state.inner.tensor, state.inner.extra = x, state
    expected = (branch := Apply(read))(state)
    model = front_end(kind, branch, device)
    for _ in range(3):
        assert_close(model(state), expected)
    assert state.inner.tensor is state.pairs[0][1] is x and state.prior.loc.is_cpu
    assert untouched.weight.is_cpu


def test_what_a_branch_writes_to_an_object_reaches_the_caller(device):
    def note(self, log, prior):
        log.calls += 1
        log.rows.append(log.rows[0] + 1)
        del log.spare
        log.spare = None
        return prior.probs

    log = SimpleNamespace(calls=0, rows=(rows := [torch.zeros(1)]), spare=1)
    prior = Categorical(logits=torch.zeros(2))
    ParallelBranches([Apply(note), Apply(note)], device)(log, prior)
    assert log.calls == 2 and log.rows is rows
    assert_close(rows, [torch.zeros(1), torch.ones(1), torch.ones(1)])
    assert_close(prior.probs, torch.full((2,), 0.5))  # It was cached on the branch's copy.


def test_an_object_with_nothing_to_move_is_passed_as_it_is(device):
    state = SimpleNamespace(tensor=torch.ones(1, device=device), data=[torch.ones(1)] * 2000)
    model = ParallelBranches([Apply(lambda self, given: given is state)], device)
    assert model(state) == (True,)


def test_a_trainers_models_get_objects_on_their_devices(device):
    def loss(model, prior):
        return -prior.log_prob(model(prior.mean)).sum()

    models, prior = [nn.Linear(2, 2), nn.Linear(2, 2)], Normal(torch.ones(2), 2)
    expected = torch.stack([loss(model, prior) for model in models]).detach()
    assert_close(ParallelTrainer(models, SGD, loss, devices=device).step(prior).cpu(), expected)


@front_ends
@falls_back
def test_a_write_into_an_objects_tensor_reaches_the_caller(device, kind):
    def count(self, meter):
        meter.counts += 1
        return self.linear.bias * 1

    meter = SimpleNamespace(counts=(counts := torch.zeros(2)))
    model = front_end(kind, Apply(count), device)
    for _ in range(CALLS):
        model(meter)
    assert meter.counts is counts and counts.tolist() == [CALLS] * 2


UNCOUNTED = {
    "data": lambda meter: meter.mean.data.add_(1),
    "a view's data": lambda meter: meter.mean[1:].data.add_(1),
    "new data": lambda meter: setattr(meter.mean, "data", meter.mean.repeat(2)),
    "batch_norm": lambda meter: nn.functional.batch_norm(
        meter.rows, meter.mean, meter.variance, training=True
    ),
}


@pytest.mark.parametrize("kind", ["branches", "static", "graph", "parallelize", "trainer"])
@pytest.mark.parametrize("way", UNCOUNTED)
@falls_back
def test_a_write_that_cannot_be_passed_on_is_an_error(device, kind, way):
    def note(self, meter):
        if meter.is_due:
            UNCOUNTED[way](meter)
        return self.linear.bias + meter.variance.data.sum()

    meter = SimpleNamespace(mean=torch.zeros(2), variance=torch.ones(2), rows=torch.ones(3, 2))
    meter.gap, meter.is_due, branch = torch.full((1,), torch.nan), False, Apply(note)
    if kind == "trainer":
        model = ParallelTrainer([branch], SGD, nn.MSELoss(), devices=device).predict
    else:
        model = front_end(kind, branch, device)
    for _ in range(CALLS):
        model(meter)
    meter.is_due = True
    with pytest.raises(RuntimeError, match="that write would be lost"):
        model(meter)
    assert meter.mean.tolist() == [0, 0]


def test_such_a_write_is_an_error_at_home_only_if_another_branch_has_a_copy(device):
    def branches():
        return [Apply(lambda self, meter: UNCOUNTED["data"](meter)), Apply(lambda self, meter: 0)]

    meter = SimpleNamespace(mean=torch.zeros(2))
    ParallelBranches(branches(), "cpu")(meter)
    assert meter.mean.tolist() == [1, 1]
    with pytest.raises(RuntimeError, match="that write would be lost"):
        ParallelBranches(branches(), ["cpu", device])(meter)


@pytest.mark.accelerators(2)
def test_a_step_that_moves_an_object_is_still_replayed(device):
    def step(x):
        return model(SimpleNamespace(x=x * 2)).detach()

    branches = [Apply(lambda self, batch: self.linear(batch.x)) for _ in "ab"]
    model = ParallelBranches(branches, visible_accelerators()[:2], merge="sum")
    captured = CapturedStep(step)
    for x in torch.randn(CALLS, 2, 4).to(device):
        assert_close(captured(x), step(x))
    assert "replay" in repr(captured)


@pytest.mark.parametrize("is_in_place", [False, True])
def test_each_branch_sees_what_the_one_before_left_in_an_object(device, is_in_place):
    def count(self, meter):
        meter.total = meter.total.add_(1) if is_in_place else meter.total + 1

    meter = SimpleNamespace(total=torch.zeros(1))
    model = ParallelBranches([Apply(count) for _ in range(4)], device)
    for _ in range(20):  # Enough for a new tensor to get the id of a dead one.
        model(meter)
    assert meter.total.tolist() == [80]


def test_an_object_keeps_its_identity_and_what_was_written_before_an_error(device):
    def touch(self, state):
        state.calls += 1
        return [state][state.calls - 1]

    state = SimpleNamespace(tensor=torch.ones(1), calls=0)
    model = ParallelBranches([Apply(touch)], device, home="cpu")
    assert model(state)[0] is state
    with pytest.raises(IndexError):
        model(state)
    assert state.calls == 2


def test_tensors_that_belong_on_the_cpu_stay_there(device):
    def places(self, batch):
        return batch.lengths.device, batch.packed.batch_sizes.device, batch.packed.data.device

    last, packed = visible_accelerators()[-1], pack_sequence([torch.ones(2, 4)])
    batch = SimpleNamespace(lengths=torch.tensor([2]), packed=packed.to(device))
    found = ParallelBranches([Apply(places)], last)(batch)[0]
    assert [place.type for place in found[:2]] == ["cpu", "cpu"] and found[2] == last


def test_torchs_named_tuples_inside_an_object_are_gathered(device):
    branch, x = Apply(lambda self, x: SimpleNamespace(top=self.linear(x).topk(2))), torch.eye(4)
    expected = branch(x).top
    assert_close(ParallelBranches([branch], device, home="cpu")(x)[0].top, expected)


def policies():
    def policy(self, x):
        return Normal(self.linear(x).tanh(), self.linear(x).exp(), validate_args=False)

    return [Apply(policy), Apply(policy)]


def gradient_through(run, x):
    x = x.clone().requires_grad_()
    sum((normal.loc * normal.scale).sum() for normal in run(x)).backward()
    return x.grad.cpu()


@pytest.mark.parametrize("strategy", ["auto", "streams"])
@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_distributions_are_ordered_like_tensors(device, strategy, is_checkpointed):
    branches, x = policies(), torch.randn(3, 4)
    expected = gradient_through(lambda x: [branch(x) for branch in branches], x)
    model = ParallelBranches(branches, (visible_accelerators() * 2)[-2:], strategy=strategy)
    run = partial(checkpoint, model, use_reentrant=False) if is_checkpointed else model
    for _ in range(4):
        assert_close(gradient_through(run, x.to(device)), expected)


def test_a_distribution_is_gathered_under_a_transform(device):
    branches, x = policies(), torch.randn(3, 4)
    expected = branches[1](x).log_prob(x)
    model = ParallelBranches(branches, visible_accelerators()[-1], home="cpu")
    assert_close(torch.func.vjp(lambda x: model(x)[1].log_prob(x), x)[0], expected)


@pytest.mark.parametrize("mode", ["compiled", "inference"])
def test_an_object_reaches_its_branch_and_a_lost_write_is_found_in_other_modes(device, mode):
    def note(self, meter, writes):
        if writes:
            meter.mean.data.add_(1)
        return meter.mean + 1

    model = ParallelBranches([Apply(note)], device, home="cpu", merge="sum")
    run = torch.compile(model, backend="eager") if mode == "compiled" else model
    meter = SimpleNamespace(mean=torch.zeros(2))
    with torch.inference_mode(mode == "inference"):
        assert run(meter, False).tolist() == [1, 1]
        with pytest.raises(RuntimeError, match="that write would be lost"):
            run(meter, True)
