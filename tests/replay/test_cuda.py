"""What only real streams and real graphs can show."""

import copy
import gc
import os
import subprocess
import sys
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from branchpar import (
    BranchGraph,
    CapturedStep,
    FallbackWarning,
    Node,
    ParallelBranches,
    ParallelTrainer,
)
from branchpar.core.runtime.blame import nodes_between
from branchpar.core.runtime.streams import on_streams
from branchpar.replay.graphs.cuda import CudaGraph
from branchpar.replay.graphs.graph import CapturedGraph
from branchpar.replay.graphs.workspace import Workspace
from branchpar.replay.step.gradients import GradientCapture
from branchpar.replay.step.homes import Home
from tests.front_ends import WARM, Twins, is_capturing
from tests.loop import (
    CALLS,
    Apply,
    Unseen,
    assert_acts_alike,
    assert_close,
    mlp,
    pair,
    runs_as,
    training,
)

pytestmark = pytest.mark.gpus(1)

LONG = 100_000_000  # Cycles, for which a stream stays well behind the host.


class ModuleParams(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        torch.cuda._sleep(LONG // 20)
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        torch.cuda._sleep(LONG // 20)
        return gradient * 1


def held():
    return Apply(lambda self, x: ModuleParams.apply(self.linear(x)))


@pytest.mark.parametrize("slow", ["caller", "first", "last"])
def test_a_stream_that_is_held_back(placement, options, device, slow):
    def scenario(module):
        module.zero_grad()
        leaf = torch.randn(3, 4, device=device, requires_grad=True)
        outputs = module(ModuleParams.apply(leaf) if slow == "caller" else leaf * 1)
        (ModuleParams.apply(outputs) if slow == "caller" else outputs).pow(2).sum().backward()
        # Take over whatever memory was given back too early.
        litter = [torch.full((3, 4), torch.nan, device=device) for _ in range(20)]
        del litter
        return outputs, leaf.grad

    branches = [mlp(), held() if slow == "first" else mlp(), held() if slow == "last" else mlp()]
    assert_acts_alike(*pair(branches, placement, "cat", **options), scenario)


def test_outputs_on_the_cpu_are_complete(options, device):
    model = ParallelBranches([held(), held()], device, home="cpu", **options)
    for _ in range(CALLS):
        x = torch.randn(3, 4, device=device)
        assert_close(model(x)[1].detach().clone(), model[1](x).detach().cpu())


def test_a_call_does_not_wait_for_the_gpu(options, device):
    model = ParallelBranches([mlp(nn.Dropout()), mlp()], device, merge="cat", **options)
    optimizer, x = torch.optim.Adam(model.parameters()), torch.ones(3, 4, device=device)

    def train():
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()

    for step in (train, CapturedStep(train, optimizer)):
        for _ in range(CALLS):
            step()
        torch.cuda._sleep(10 * LONG)
        before = torch.cuda.current_stream().record_event()
        step()
        assert not before.query()


def test_settings_reach_a_gpu_that_lags_behind(device):
    weights = []
    for captured in (True, False):
        weight = torch.zeros(1, device=device, requires_grad=True)
        optimizer = torch.optim.SGD([weight], 1.0)

        def train(weight=weight, optimizer=optimizer):
            optimizer.zero_grad()
            weight.sum().backward()
            optimizer.step()

        step = CapturedStep(train, optimizer) if captured else train
        for call in range(14):
            optimizer.param_groups[0]["lr"] = 2.0**call
            if call == CALLS:
                torch.cuda._sleep(LONG)
            step()
        weights.append(weight.item())
    assert weights == [1 - 2.0**14] * 2


@pytest.mark.parametrize("merge", [None, "cat"])
def test_a_capture_that_breaks_leaves_cuda_usable(device, merge):
    def waits(self, x):
        torch.cuda.synchronize()  # No dispatch mode can see this.
        return self.linear(x)

    model, loop = pair([mlp(nn.Dropout()), Apply(waits)], device, merge, static=True)
    with pytest.warns(FallbackWarning, match=r"branch '1' .*failed at test_cuda.py:\d+"):
        assert_acts_alike(model, loop, training(device), calls=12)
    assert runs_as(model) == ["replay", "eager"]

    x = torch.ones(3, 4, device=device)
    step = CapturedStep(lambda: model(x)[0].sum().backward())
    with pytest.warns(FallbackWarning, match="recording failed"):
        for _ in range(CALLS):
            step()
    assert_acts_alike(model, loop, training(device), calls=2)
    assert torch.ones(1).pin_memory().to(device, non_blocking=True).item() == 1
    torch.cuda.empty_cache()


def test_branches_fork_in_a_capture_of_the_users(device):
    seen = []
    branches = [
        Apply(lambda s, x: seen.append(torch.cuda.current_stream()) or s.linear(x)) for _ in "ab"
    ]
    model, x = ParallelBranches(branches, device, merge="cat"), torch.zeros(3, 4, device=device)
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        model(x)
        with torch.cuda.graph(graph):
            output = model(x)
        x.normal_()
        graph.replay()
        assert_close(output, model(x))
    assert seen[0] == seen[1] and len(set(seen[1:4])) == 3


def test_recordings_give_their_memory_back(device):
    def use():
        model = ParallelBranches(
            [nn.Linear(512, 512) for _ in "ab"], device, merge="cat", static=True
        )
        for _ in range(CALLS):
            model(torch.ones(4096, 512, device=device)).sum().backward()
        return model

    def reserved():
        gc.collect()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    use()  # cuBLAS keeps a workspace for each stream.
    before, model = reserved(), use()
    recorded = reserved()
    model.reset()
    assert reserved() <= recorded - 2**24
    del model
    assert reserved() <= before


def test_large_products_with_dropout_replay_side_by_side(device):
    """Here cuBLAS uses its workspace, and graphs draw at the same time."""

    def branch():
        return nn.Sequential(nn.Dropout(), nn.Linear(16384, 32), nn.Dropout())

    model, loop = pair([branch() for _ in range(4)], device, static=True)
    assert_acts_alike(model, loop, training(device, (32, 16384)), calls=12, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("front_end", ["static", "captured", "trainer"])
@pytest.mark.parametrize(
    ("backend", "dtype"),
    [
        (SDPBackend.EFFICIENT_ATTENTION, torch.float32),
        (SDPBackend.FLASH_ATTENTION, torch.float16),
        (SDPBackend.CUDNN_ATTENTION, torch.float16),
    ],
)
def test_dropout_inside_fused_attention(device, front_end, backend, dtype):
    def attend(self, x):
        heads = self.linear(x).repeat(16, 16)[None, None].to(dtype)
        with sdpa_kernel(backend):
            mixed = nn.functional.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.3)
        return mixed[0, 0, :6, :4].float()

    twins = Twins(lambda note: Apply(lambda s, x: note() or attend(s, x)), front_end, device)
    twins.tolerances = {"rtol": 1e-2, "atol": 1e-3}
    twins.run(WARM)
    assert twins.run(3) == []


def test_a_step_under_autocast(device):
    results = []
    for module in pair([mlp(), mlp()], device, "cat"):
        optimizer = torch.optim.SGD(module.parameters(), 0.1)

        def train(x, module=module, optimizer=optimizer):
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16):
                loss = module(x).float().pow(2).mean()
            loss.backward()
            optimizer.step()
            return loss

        step = CapturedStep(train, optimizer) if isinstance(module, ParallelBranches) else train
        results.append([step(torch.ones(3, 4, device=device)) for _ in range(10)])
    assert_close(*results, rtol=1e-2, atol=0)


SANITIZED = """
import sys, torch
from branchpar.branches.execution.executor import Execution
from tests.loop import assert_acts_alike, mlp, pair, training

# The sanitizer numbers operations with one unguarded counter, so two threads can confuse it.
torch.autograd.set_multithreading_enabled(False)
for devices in (["cuda:0"] * 3, ["cuda:0", "cpu", "cuda:0"]):
    for strategy in ("auto", "sequential", "streams", "threads"):
        writer = torch.nn.Sequential(torch.nn.ReLU(inplace=True), mlp())
        models = pair([mlp(torch.nn.BatchNorm1d(4)), mlp(), writer], devices, strategy=strategy)
        assert_acts_alike(*models, training("cuda:0", (8, 4)), calls=3)
print("clean", flush=True)

run = Execution.go_through
Execution.go_through = lambda self, actions: actions is self.schedule.join or run(self, actions)
training("cuda:0")(pair([mlp(), mlp()], "cuda:0", strategy="streams")[0])
"""


def test_the_sanitizer_finds_no_race_but_a_planted_one(request):
    result = subprocess.run(
        [sys.executable, "-c", SANITIZED],
        env=os.environ | {"TORCH_CUDA_SANITIZER": "1"},
        cwd=request.config.rootpath,
        capture_output=True,
        text=True,
    )
    assert "clean" in result.stdout, result.stderr[-4000:]
    assert "CSAN detected a possible data race" in result.stderr


@pytest.mark.gpus(2)
def test_two_gpus_do_not_wait_for_each_other():
    events = {}

    def slow(self, x):
        torch.cuda._sleep(10 * LONG)
        events["slow"] = torch.cuda.current_stream().record_event()
        return self.linear(x)

    def quick(self, x):
        output = self.linear(x)
        events["quick"] = torch.cuda.current_stream().record_event()
        return output

    model = ParallelBranches([Apply(slow), Apply(quick)], ["cuda:0", "cuda:1"])
    for _ in range(2):
        torch.cuda.synchronize(0), torch.cuda.synchronize(1)
        model(torch.ones(1, 4, device="cuda:0"))
    events["quick"].synchronize()
    assert not events["slow"].query()


@pytest.mark.parametrize("kind", ["branches", "graph"])
def test_autograd_does_not_add_into_a_gradient_that_another_stream_reads(kind):
    def residual(self, x):
        return (hidden := self.linear(x)) + hidden.sin()

    class Sum(nn.ModuleList):
        def forward(self, x):
            return self[0](x) + self[1](x)

    # The sum hands one gradient to both. The second reads it late, and the first adds into it.
    loop = Sum([Apply(residual), Apply(lambda self, x: self.linear(x).flip(0))]).cuda()
    first, second = twin = copy.deepcopy(loop)
    if kind == "graph":
        nodes = {"0": Node(first, "x"), "1": Node(second, "x"), "sum": Node(torch.add, "0", "1")}
        model = BranchGraph(nodes, inputs=["x"], outputs="sum", strategy="streams")
    else:
        model = ParallelBranches(twin, merge="sum", strategy="streams")

    def scenario(net):
        net.zero_grad()
        output = net(torch.randn(3, 4, device="cuda"))
        for node in nodes_between([output]):
            if "Flip" in node.name():
                node.register_prehook(lambda _: torch.cuda._sleep(LONG // 5))
        output.square().sum().backward()
        return [parameter.grad for parameter in net.parameters()]

    assert_acts_alike(model, loop, scenario, 4)


@pytest.mark.filterwarnings("ignore::branchpar.FallbackWarning")
@pytest.mark.parametrize("kind", ["static", "CapturedStep", "trainer"])
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_running_out_of_memory_while_recording(kind, phase, device):
    def exhaust(now):
        if now == phase and is_capturing():
            attempts.append(now)
            torch.empty(2**45, device=device)

    class Greedy(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: exhaust("forward") or x * 2)
        backward = staticmethod(lambda ctx, gradient: exhaust("backward") or gradient * 2)

    def loss_of(module, x):
        return module(x).square().mean()

    def train(module, x):
        optimizers[module].zero_grad()
        (loss := loss_of(module, x)).backward()
        optimizers[module].step()
        return loss.detach()

    attempts, greedy = [], Apply(lambda self, x: Greedy.apply(self.linear(x)))
    model, loop = pair([greedy, mlp()], device, "cat", static=kind == "static")
    optimizers = {own: torch.optim.SGD(own.parameters(), 0.1) for own in (model, loop)}
    steps = {own: partial(train, own) for own in (model, loop)}
    if kind == "CapturedStep":
        steps[model] = CapturedStep(steps[model], optimizers[model])
    elif kind == "trainer":
        trainer = ParallelTrainer([model], [optimizers[model]], loss_of, static=True)
        steps[model] = lambda x: trainer.step(x)[0]
    assert_acts_alike(model, loop, lambda own: steps[own](torch.randn(3, 4).to(device)), calls=12)
    assert attempts
    later = pair([mlp(), mlp()], device, "cat", static=True)
    assert_acts_alike(*later, training(device))
    assert runs_as(later[0]) == ["replay"] * 2


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(8, 8, 2, dropout=0.5)

    def forward(self, x):
        return self.lstm(x)[0]


def seeded_once(scenario, *modules):
    """A seed for each call would hide a dropout state that is seeded anew on each."""
    results = []
    for module in modules:
        torch.manual_seed(0)
        results.append([scenario(module) for _ in range(CALLS + 3)])
    return results


@pytest.mark.parametrize("misses_a_guard", [False, True])
def test_replays_leave_cudnns_dropout_state_alone(device, misses_a_guard):
    def forward(self, x):
        y = torch.dropout(x, 0.5, True)
        return y * 2 if misses_a_guard and bool(x.sum() < 0) else y

    def scenario(module):
        x = torch.full((3, 2, 8), next(signs), device=device)
        return after(module(x)[0])

    after, signs = Recurrent().to(device), iter([*[1.0] * CALLS, -1.0, 1.0, 1.0] * 2)
    model, loop = pair([Apply(forward)], device, static=True)
    assert_close(*seeded_once(scenario, model, loop))
    assert runs_as(model) == ["replay"]


def test_recurrent_layers_with_dropout_keep_their_order_on_threads(device):
    def slow(self, x):
        for _ in range(300):
            x = x * 1
        return self.layer(x)

    model, loop = pair([Apply(slow, layer=Recurrent()), Recurrent()], device, strategy="threads")
    x = torch.randn(3, 2, 8, device=device)
    assert_close(*seeded_once(lambda module: module(x), model, loop))


class Slow(nn.Module):
    """Its hidden values lie in the graph's pool for a long time."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(1024, 1024), nn.Linear(1024, 1024)

    def forward(self, x):
        for _ in range(8):
            x = self.second(self.first(x).tanh()) + x
        return x.mean(1, keepdim=True)


@pytest.mark.filterwarnings("ignore::branchpar.FallbackWarning")
@pytest.mark.filterwarnings("ignore:.*AccumulateGrad node's stream")
@pytest.mark.parametrize("how", ["graphed", "compiled"])
def test_branches_whose_own_graphs_share_a_pool(device, how, options):
    x, streams = torch.randn(256, 1024, device=device), [torch.Stream(device) for _ in "ab"]
    model, loop = pair([Slow(), Slow()], device)
    model = ParallelBranches(
        list(model), streams if options == {"strategy": "auto"} else None, **options
    )
    with torch.no_grad():
        model(x)  # Its branches change after it has met them.
        expected = loop(x)
    for branch in model:
        branch.requires_grad_(False)
        if how == "compiled":
            branch.compile(mode="reduce-overhead")
    if how == "graphed":
        torch.cuda.make_graphed_callables(tuple(model), ((x.clone(),), (x.clone(),)))
    for _ in range(CALLS):
        torch.compiler.cudagraph_mark_step_begin()
        torch.cuda._sleep(LONG // 20)
        assert_close(model(x), expected, rtol=1e-3, atol=1e-4)


def test_a_capture_that_fails_frees_its_pool(device):
    def step(x):
        large = torch.empty(2**26, device=device)
        if is_capturing():
            torch.cuda.synchronize()
        return x + large.zero_()[0]

    def private():
        gc.collect()
        torch.cuda.empty_cache()
        segments = torch.cuda.memory_snapshot()
        return sum(own["total_size"] for own in segments if tuple(own["segment_pool_id"]) != (0, 0))

    before, captured = private(), CapturedStep(step)
    with pytest.warns(FallbackWarning, match="recording failed"):
        assert [captured(torch.ones(1, device=device)).item() for _ in range(6)] == [1] * 6
    del captured
    assert private() - before < 2**26


@pytest.mark.filterwarnings("error")
def test_a_capture_survives_garbage_and_gives_no_warning_for_an_empty_graph(device):
    def step(x):
        gc.collect()
        return x * 2 if flag else x  # Nothing is launched before this read.

    flag, x = torch.tensor(True, device=device), torch.ones(2, device=device)
    garbage = [CapturedStep(lambda x: x + 1)]
    for _ in range(CALLS):
        garbage[0](x)
    captured = CapturedStep(step)
    for call in range(WARM):
        if call == 3:
            garbage.append(garbage)
            garbage = None
        assert captured(x).tolist() == [2, 2]
    assert "replay" in repr(captured)


def test_a_recording_that_is_collected_during_a_users_capture_does_not_break_it(device):
    x, graph = torch.ones(4, device=device), torch.cuda.CUDAGraph()
    step = CapturedStep(torch.sin)
    for _ in range(CALLS):
        step(x)
    with torch.cuda.graph(graph):
        del step
        gc.collect()
        doubled = x * 2
    graph.replay()
    assert doubled.tolist() == [2.0] * 4


def test_a_branchs_gradient_is_not_reused_while_it_is_copied_to_its_home(device):
    workspace, leaf = Workspace(device), torch.ones(4, device=device, requires_grad=True)
    graph = CapturedGraph(workspace, is_short_lived=True)
    side = workspace.stream_pool.acquire(device)
    graph.pool.gradients[id(leaf)] = Home(leaf, torch.empty_like(leaf))
    gradients = GradientCapture(graph, [leaf], [])
    with graph.capture():
        side.wait_stream(workspace.streams[0])
        with on_streams(side):
            leaf.grad = torch.ones_like(leaf)
        address = leaf.grad.data_ptr()
        workspace.streams[0].wait_stream(side)
        gradients.finish([])
        with on_streams(side):
            later = torch.zeros_like(leaf)
    assert later.data_ptr() != address


@pytest.mark.gpus(2)
def test_a_replay_waits_for_the_seeds_of_a_second_gpu_that_lags(device, monkeypatch):
    def replay(graph, real=CudaGraph.replay):
        with torch.cuda.device(1):
            torch.cuda._sleep(LONG // 4)
        real(graph)

    model = ParallelBranches([nn.Dropout(), nn.Dropout()], ["cuda:0", "cuda:1"])
    step, x, results = CapturedStep(model), torch.ones(64, device=device), []
    monkeypatch.setattr(CudaGraph, "replay", replay)
    for function in (step, model):
        torch.manual_seed(0)
        results.append([function(x) for _ in range(CALLS)])
    assert "replay" in repr(step)
    assert_close(*results)


def test_recordings_are_renewed_once_the_compiler_has_freed_the_workspaces_of_cublas(device):
    ran = Unseen()
    model, loop = pair([Apply(lambda s, x: ran.append(1) or s.linear(x))], device, static=True)
    assert_acts_alike(model, loop, training(device))
    compiled = torch.compile(lambda x: x @ x, backend="cudagraphs")
    for _ in range(3):
        compiled(torch.ones(4, 4, device=device))
    ran.clear()
    assert_acts_alike(model, loop, training(device), calls=1)
    assert len(ran) == 2
    assert_acts_alike(model, loop, training(device))
    assert runs_as(model) == ["replay"]
    torch.compiler.reset()
