"""Where replay cannot pay, the library stops trying, and calls take the shortest eager path."""

import itertools
import random
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn

from branchpar import (
    BranchGraph,
    CapturedStep,
    Each,
    FallbackWarning,
    Node,
    ParallelBranches,
    ParallelTrainer,
    describe,
    parallelize,
)
from branchpar.branches.execution import history
from branchpar.branches.task_graph import Runner
from branchpar.replay import replayer
from branchpar.replay.graphs.cuda import Memory
from branchpar.replay.graphs.workspace import BACKENDS
from tests import front_ends
from tests.front_ends import ADAM, WARM, Twins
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
)


@pytest.fixture
def scheduled(monkeypatch):
    """Has an entry for each call that was planned anew, and took no shortcut."""
    calls, locate = [], Runner.locate
    monkeypatch.setattr(Runner, "locate", lambda *args: calls.append(1) or locate(*args))
    return calls


@pytest.mark.accelerators(1)
@pytest.mark.parametrize("keeps_the_loss", [False, True])
def test_small_branches_with_ever_other_sizes(device, scheduled, keeps_the_loss):
    watched, sizes, kept = Unseen(), random.Random(0), []
    expert = partial(
        Apply, lambda s, x: watched.append(torch._C._len_torch_dispatch_stack()) or s.linear(x)
    )
    model, loop = pair([expert(), expert()], device, static=True)
    for call in range(40):
        tokens = [torch.randn(sizes.randint(1, 30), 4).to(device) for _ in range(2)]
        scheduled.clear()
        outputs = model(Each(tokens)), tuple(map(nn.Module.__call__, loop, tokens))
        assert_close(*outputs)
        loss_of(outputs).backward()
        kept[:] = outputs if keeps_the_loss else ()
        del outputs
        assert call < 30 or keeps_the_loss or not scheduled
    assert_close(state_of(model), state_of(loop))
    assert sum(watched) <= 6
    assert "0 runs eagerly: its shapes or settings change too often" in " ".join(
        section(model)["notes"]
    )


@pytest.mark.accelerators(1)
def test_shapes_that_settle_are_replayed_after_all(device, monkeypatch):
    monkeypatch.setattr("branchpar.replay.static.runner._RETRY_CALLS", 16)
    model, loop = pair([mlp(), mlp()], device, static=True)
    for call in range(1, 24):
        x = torch.randn(min(call, 13), 4).to(device)
        outputs = model(x), loop(x)  # The last ones are still alive meanwhile.
        assert_close(*outputs)
        loss_of(outputs).backward()
        assert call != 13 or runs_as(model) == ["eager"] * 2
    assert_close(state_of(model), state_of(loop))
    assert runs_as(model) == ["replay"] * 2


@pytest.mark.accelerators(1)
def test_branches_that_route_are_not_even_captured(device):
    def route(self, x):
        watched.append(torch._C._len_torch_dispatch_stack())
        return x * sum(self.linear(x[x[:, column] > 0]).sum() for column in range(4))

    watched = Unseen()
    model, loop = pair([Apply(route), Apply(route)], device, "cat", static=True)
    with pytest.warns(FallbackWarning, match="outcome of indexing with a mask"):
        assert_acts_alike(model, loop, lambda module: module(torch.randn(99, 4).to(device)))
    assert sum(watched) == 2 * 2


def penalty(device, every=1):
    def scenario(module):
        x = torch.randn(5, 4).to(device).requires_grad_()
        is_penalised = torch.initial_seed() % every == 0
        (slope,) = torch.autograd.grad(loss_of(module(x)), x, create_graph=is_penalised)
        if is_penalised:
            slope.pow(2).sum().backward()
        return slope

    return scenario


@pytest.mark.accelerators(1)
@pytest.mark.parametrize("kind", ["branches", "graph"])
def test_a_gradient_penalty_on_every_step(device, scheduled, kind):
    model, loop = pair([mlp(), mlp()], device, "cat", static=True)
    if kind == "graph":
        nodes = {name: Node(branch, "x") for name, branch in model.named_children()}
        nodes["cat"] = Node(lambda *outputs: torch.cat(outputs, 1), "0", "1")
        model = BranchGraph(nodes, inputs=["x"], outputs="cat", static=True)
    with pytest.warns(FallbackWarning, match="create_graph=True"):
        assert_acts_alike(model, loop, penalty(device), calls=10)
    scheduled.clear()
    assert_acts_alike(model, loop, penalty(device), calls=2)
    assert not scheduled
    assert runs_as(model)[-2:] == ["eager", "eager"]


@pytest.mark.accelerators(1)
def test_a_gradient_penalty_now_and_then_keeps_the_replay(device):
    model, loop = pair([mlp(), mlp()], device, "cat", static=True)
    assert_acts_alike(model, loop, penalty(device, every=4), calls=30)
    assert runs_as(model) == ["replay", "replay"]


def test_a_graph_on_one_device_takes_the_shortcut_and_still_isolates_a_late_write(
    device, scheduled
):
    writes = []

    def first(x, parts):
        parts.append("its own list")
        return (x.add_(1) if writes else x) * parts[0]

    nodes = {
        "hidden": Node(torch.sin, "x"),
        "parts": Node(lambda x: [x.cos()], "x"),
        "first": Node(first, "hidden", "parts"),
        "second": Node(lambda x, parts: x * len(parts), "hidden", parts="parts"),
    }
    graph = BranchGraph(nodes, inputs=["x"], outputs=["first", "second"])
    for x in torch.randn(4, 3).to(device):
        scheduled.clear()
        assert_close(graph(x), (x.sin() * x.cos(), x.sin()))
    assert not scheduled
    writes.append(1)
    assert_close(graph(x), ((x.sin() + 1) * x.cos(), x.sin()))


def test_each_on_one_device_takes_the_shortcut_and_still_isolates_a_late_write(device, scheduled):
    model = ParallelBranches([nn.ReLU(inplace=True), nn.Tanh()], device)
    for _ in range(3):
        scheduled.clear()
        x, y = -torch.ones(2, device=device), -torch.ones(2, device=device)
        assert_close(model(Each([x, y])), (torch.zeros_like(x), y.tanh()))
    assert not scheduled and not x.any()  # A tensor of its own is the branch's to change.
    assert_close(model(Each([y, y])), (torch.zeros_like(y), -torch.ones_like(y).tanh()))
    assert y.tolist() == [-1, -1]


@pytest.mark.accelerators(1)
@pytest.mark.parametrize("asks", [False, True])
def test_large_work_that_notices_a_capture_runs_eagerly(device, monkeypatch, asks):
    def looks_unless_captured(x):
        assert torch.cuda.is_current_stream_capturing() or x.isfinite().all()
        return x.clone()

    monkeypatch.setattr(replayer, "_LARGE_OPERATION", 1024)
    step = CapturedStep(looks_unless_captured if asks else torch.clone)
    for x in torch.randn(6, 8, device=device):
        assert_close(step(x), x)
    assert "replay" in repr(step)
    with pytest.warns(FallbackWarning, match="fill the GPU") if asks else nullcontext():
        for x in torch.randn(6, 2**19, device=device):
            assert_close(step(x), x)
    assert ("2 recordings" in repr(step)) != asks


@pytest.fixture
def counted_memory(monkeypatch, device):
    """Each look finds 1 GiB more reserved, of 64. The peak has 1 GiB of activations."""
    looks = itertools.count(2)
    memory = lambda _: Memory(2**30, next(looks) * 2**30, 2**31, 2**36)  # noqa: E731
    monkeypatch.setattr(BACKENDS[device.type], "memory", memory)


@pytest.mark.accelerators(1)
@pytest.mark.usefixtures("counted_memory")
@pytest.mark.parametrize("front_end", ["static merged", "captured", "trainer"])
def test_recordings_make_room_for_a_much_larger_call(device, front_end):
    twins = Twins(lambda note: Apply(lambda self, x: note() or self.linear(x)), front_end, device)
    twins.run(WARM)
    twins.run(1, lambda _: torch.randn(12, 4))
    assert twins.run(1) == []
    twins.run(1, lambda _: torch.randn(64 * 12, 4))
    assert twins.run(1) != []
    twins.run(WARM)
    assert twins.run(1) == []


@pytest.mark.accelerators(1)
def test_a_call_that_runs_out_of_memory_frees_the_recordings(device):
    def double(x):
        if len(x) == 3:
            raise torch.OutOfMemoryError("out of memory")
        return 2 * x

    step = CapturedStep(double)
    for _ in range(WARM):
        step(torch.ones(4, device=device))
    assert "1 recording" in repr(step)
    with pytest.raises(torch.OutOfMemoryError, match="freed its recordings"):
        step(torch.ones(3, device=device))
    assert "warming up" in repr(step)
    assert step(torch.ones(4, device=device)).tolist() == [2] * 4


@pytest.mark.accelerators(1)
@pytest.mark.parametrize("lags", [False, True])
@pytest.mark.parametrize("kind", ["branches", "parallelize", "trainer"])
def test_replay_is_advised_only_where_the_host_sets_the_pace(device, monkeypatch, kind, lags):
    monkeypatch.setattr(history, "is_behind", lambda _: lags)
    models = [mlp().to(device) for _ in range(2)]
    subject = {
        "branches": lambda: ParallelBranches(models),
        "parallelize": lambda: parallelize(models[0]),
        "trainer": lambda: ParallelTrainer(models, ADAM, front_ends.loss_of),
    }[kind]()
    for _ in range(4):
        (subject.step if kind == "trainer" else subject)(torch.ones(2, 4, device=device))
    report = str(describe(subject))
    assert ("would gain little" in report, "if shapes repeat:" in report) == (lags, not lags)
