"""Plain objects with tensors in them, as arguments and as results, in every front end."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.distributions import Categorical, Independent, Normal

from branchpar import BranchGraph, Node, ParallelBranches, ParallelTrainer, parallelize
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
