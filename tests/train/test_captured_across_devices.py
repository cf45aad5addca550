"""``CapturedStep`` as one graph over several devices, against the plain loop on those devices."""

import copy
import gc
from contextlib import ExitStack
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from torch import nn

from branchpar import CapturedStep, FallbackWarning, ParallelBranches, parallelize
from branchpar.core.placement import visible_accelerators
from branchpar.replay.graphs import trial
from branchpar.replay.graphs.workspace import BACKENDS
from tests.front_ends import ADAM, train
from tests.graphs import build, specs
from tests.loop import Apply, assert_close, loss_of, mlp, pair, runs_as, section, seed, state_of
from tests.train.test_captured_step import (
    OPTIMIZERS,
    PLAIN_SGD,
    Run,
    assert_replays,
    compare,
    usual,
)

pytestmark = pytest.mark.accelerators(2)
four = pytest.mark.accelerators(4)


def runs(indices=(0, 1), make_optimizer=PLAIN_SGD, body=usual, branches=None, **options):
    """Return a captured run on ParallelBranches, and a plain one on a loop."""
    devices = visible_accelerators()
    branches = branches or [mlp(nn.Dropout(), nn.BatchNorm1d(4, affine=False)) for _ in indices]
    ends = nn.Linear(4, 4), nn.Linear(4 * len(branches), 1)
    middles, made = pair(branches, [devices[i] for i in indices], "cat", **options), []
    for middle, captured in zip(middles, (True, False), strict=True):
        trunk, head = (copy.deepcopy(end).to(devices[0]) for end in ends)
        made.append(Run(nn.Sequential(trunk, middle, head), make_optimizer, body, captured))
    return made


@pytest.mark.parametrize(
    "indices", [(0, 1), (1,), (1, 0, 1), pytest.param((3, 1, 2, 0), marks=four)], ids=str
)
def test_placements_with_dropout_and_statistics(device, indices):
    both = runs(indices, OPTIMIZERS["adam"])
    compare(both, device, calls=18)
    assert_replays(both, device)
    assert runs_as(both[0].model) == ["replay"] * len(indices)
    assert f"over {len({0, *indices})} devices" in " ".join(section(both[0].step)["notes"])


def test_every_strategy(device, options):
    both = runs(**options)
    compare(both, device)
    assert_replays(both, device)


@pytest.mark.parametrize("name", ["sgd momentum", "adamw", "adam fused", "rmsprop"])
def test_optimizers_and_their_changing_rates(device, name):
    def decay(run, call):
        for group in run.optimizer.param_groups:
            group["lr"] *= 0.9

    both = runs(make_optimizer=OPTIMIZERS[name])
    compare(both, device, calls=10, between=decay)
    assert_replays(both, device)
    assert ("steps eagerly" in repr(both[0].step)) == (name == "rmsprop")


def test_clipping(device):
    def clipped(model, optimizer, x):
        optimizer.zero_grad()
        loss_of(model(x) - 3).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        return norm

    both = runs(body=clipped)
    compare(both, device)
    assert_replays(both, device)


@pytest.mark.gpus(2)
@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_skips_the_step_when_only_the_second_device_overflows(device, fused):
    def scaled(model, optimizer, x):
        scaler = scalers[id(model)]
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.float16):
            loss = loss_of(model(x))
        scaler.scale(loss).backward()
        model[1][1][0].bias.grad.mul_(poison)
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    poison = torch.ones((), device="cuda:1")
    both = runs(make_optimizer=partial(ADAM, fused=fused), body=scaled, branches=[mlp(), mlp()])
    scalers = {id(run.model): torch.amp.GradScaler(init_scale=64.0) for run in both}
    overflow = lambda run, call: poison.fill_(torch.inf if call == 9 else 1)  # noqa: E731
    compare(both, device, calls=13, between=overflow, rtol=1e-2, atol=1e-3)
    assert [scaler.get_scale() for scaler in scalers.values()] == [32, 32]
    both[0].ran.clear()
    both[0].step(torch.ones(6, 4, device=device))
    assert not both[0].ran


def test_several_shapes_share_their_memory(device):
    both = runs(make_optimizer=OPTIMIZERS["adam"])
    compare(both, device, calls=24, size=lambda call: (6, 3, 9)[call % 3])
    assert "3 recordings" in repr(both[0].step)


def test_a_guard_that_misses_on_the_second_device_undoes_both(device):
    def decides(self, x):
        x = self.layers(x)
        return x * 2 if switch.sum() > 0 else x

    switch = torch.ones(1, device=visible_accelerators()[1])
    layers = [mlp(nn.Dropout(), nn.BatchNorm1d(4, affine=False)) for _ in "ab"]
    both = runs(branches=[layers[0], Apply(decides, layers=layers[1])])
    compare(both, device, calls=14, between=lambda run, call: switch.fill_(call != 9))
    assert_replays(both, device)


def test_like_branches_are_fused_on_each_device(device):
    both = runs((0, 1) * 4, branches=[mlp() for _ in range(8)])
    compare(both, device, calls=18)
    assert_replays(both, device)
    lanes = [(row["runs_as"], row["lane"]) for row in section(both[0].model)["branches"]]
    assert lanes == [("fused", "group 1"), ("fused", "group 2")] * 4


def test_arguments_and_results_on_every_device():
    def step(x, y, on_cpu):
        y.add_(1)
        return x.to(second) * y + on_cpu.to(second), y.to(first) - on_cpu.to(first)

    (first, second), captured, results = visible_accelerators()[:2], CapturedStep(step), []
    for function in (captured, step):
        seed(0)
        calls = [[torch.randn(3).to(place) for place in (first, second, "cpu")] for _ in range(8)]
        results.append([(function(*call), call) for call in calls])
    assert_close(*results)
    assert "replay" in repr(captured)


class ByHand(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = (mlp(nn.Dropout()).to(place) for place in visible_accelerators()[:2])

    def forward(self, x):
        return self.a(x) + self.b(x.to(self.b[0].weight.device)).to(x.device)


@pytest.mark.parametrize("kind", ["plain", "parallelize"])
def test_copies_written_by_hand(device, kind):
    """Without branches nothing is reseeded, so one seed for both devices gives the loop's masks."""
    models, results = [model := ByHand(), copy.deepcopy(model)], []
    optimizers = [ADAM(model.parameters()) for model in models]
    forward = parallelize(models[0]) if kind == "parallelize" else models[0]
    captured = CapturedStep(partial(train, forward, optimizers[0]), optimizers[0])
    for step in (captured, partial(train, models[1], optimizers[1])):
        (seed if kind == "parallelize" else torch.manual_seed)(0)
        results.append([step(torch.randn(6, 4).to(device)) for _ in range(10)])
    assert_close(*results)
    assert "replay" in repr(captured)


def test_replays_draw_independently_and_repeat_under_one_seed(device):
    model = ParallelBranches([nn.Dropout(), nn.Dropout()], visible_accelerators()[:2])
    step, x, results = CapturedStep(model), torch.ones(64, device=device), []
    for function in (step, step, model):
        torch.manual_seed(0)
        results.append([function(x) for _ in range(6)])
    assert "replay" in repr(step)
    assert not any(torch.equal(*masks) for masks in results[1])
    assert_close(results[0], results[2])
    assert_close(results[1], results[2])


@pytest.mark.parametrize("has_own_streams", [False, True])
def test_it_is_ordered_with_the_callers_work_on_the_second_device(device, has_own_streams):
    """The caller writes a weight there just before each step, and reads one just after."""

    def hold_back(place):
        if place.type == "cuda":
            with torch.cuda.device(place):
                torch.cuda._sleep(20_000_000)

    second, results = visible_accelerators()[1], []
    for run in runs():
        weight, seen = run.model[1][1][0].weight, []
        batches = torch.linspace(-1, 1, 240).view(10, 6, 4).to(device)
        for place in (device, second):
            torch.accelerator.synchronize(place)
        seed(0)
        with ExitStack() as stack:
            # Autograd would return the eager calls' gradients on the default streams.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            for place in (second, device) * has_own_streams:
                stack.enter_context(torch.Stream(place))
            for call, x in enumerate(batches):
                hold_back((device, second)[call % 2])
                weight.data.mul_(0.9)
                seen += run.step(x).detach(), weight.detach().clone()
        for place in (device, second):
            torch.accelerator.synchronize(place)
        results.append(seen)
    assert_close(*results, rtol=1e-4, atol=1e-5)


@settings(max_examples=8)
@given(spec=specs())
@pytest.mark.parametrize("filling", [0, 2**22], ids=["narrow", "wide"])
def test_random_graphs_on_random_placements(device, monkeypatch, filling, spec):
    monkeypatch.setattr("branchpar.replay.graphs.workspace._FILLING", filling)

    def step(model, optimizer, x):
        optimizer.zero_grad()
        outputs = model(x)
        (loss_of(outputs) + model.offset.sum()).backward()
        optimizer.step()
        return [output.detach() for output in outputs]

    results = []
    for model, is_captured in zip(build(spec, visible_accelerators()), (True, False), strict=True):
        model.offset = nn.Parameter(torch.zeros(1, device=device))  # All nodes may be functions.
        run = Run(model, partial(torch.optim.SGD, lr=0.01), step, is_captured)
        seed(0)
        outputs = [run.step(torch.randn(5, 4).to(device)) for _ in range(8)]
        results.append((outputs, state_of(model)))
        assert (len(run.ran) < 8) == is_captured
    assert_close(*results, rtol=1e-3, atol=1e-4)


def test_a_path_that_visits_a_further_device_runs_eagerly(device):
    def step(x):
        return (x.to(second) * 2).to(device) if x.sum() > 0 else x + 1

    second, captured = visible_accelerators()[1], CapturedStep(step)
    for sign in [-1.0] * 8 + [1.0, -1.0, -1.0] * 6:
        x = torch.full((2,), sign, device=device)
        assert_close(captured(x), step(x))


@pytest.mark.parametrize("fault", ["wrong values", "an error"])
def test_devices_that_fail_the_trial_run_eagerly_with_graphs_of_their_own(
    device, monkeypatch, request, fault
):
    def replay(self, real=BACKENDS[device.type].replay):
        if len(getattr(self, "devices", ())) < 2:
            return real(self)
        if fault == "an error":
            raise RuntimeError("no peer access")

    trial.why_not_across.cache_clear()
    request.addfinalizer(trial.why_not_across.cache_clear)
    monkeypatch.setattr(BACKENDS[device.type], "replay", replay)
    both = runs(static=True)
    words = "no peer access" if fault == "an error" else "a replay gives other values"
    with pytest.warns(FallbackWarning, match=f"fails a trial .{words}"):
        compare(both, device, calls=12)
    assert runs_as(both[0].model) == ["replay"] * 2 and "fails a trial" in repr(both[0].step)


@pytest.mark.gpus(2)
def test_its_memory_on_the_second_device_is_freed(device):
    def reserved_after_use():
        both = runs(branches=[mlp(), mlp(nn.Linear(4, 2**20), nn.Linear(2**20, 4))])
        for _ in range(8):
            both[0].step(torch.ones(16, 4, device=device))
        assert "replay" in repr(both[0].step)
        del both
        gc.collect()
        torch.cuda.synchronize(1)
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved(1)

    assert reserved_after_use() + 2**22 >= reserved_after_use()
