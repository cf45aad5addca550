"""Code under torch.compile keeps its kernels in a replay, and gives the compiled loop's results."""

import copy
import sys
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from branchpar import CapturedStep, Each, FallbackWarning, ParallelBranches, ParallelTrainer
from branchpar.core.placement import visible_accelerators
from branchpar.core.runtime import streams
from tests.compiling import backend_for, compilations, stand_in
from tests.front_ends import ADAM, FRONT_ENDS, WARM, Twins, loss_of, train
from tests.loop import Apply, Unseen, assert_close, mlp, runs_as, seed, state_of

pytestmark = pytest.mark.filterwarnings("ignore:.*(TensorFloat32|torch.jit.script_method)")
replays = pytest.mark.accelerators(1)
MAIN = ["static", "captured", "trainer"]
SCALE = 1.0


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()
    with torch._dynamo.config.patch(recompile_limit=64):
        yield


def twins_of(inner, front_end, device, call=lambda inner, x: inner(x), **options):
    """Return twins whose module makes a note, and then calls ``inner``, which is compiled."""

    def make(note):
        return Apply(lambda self, x: note() or call(self.inner, self.linear(x)), inner=inner)

    twins = Twins(make, front_end, device)
    for model in twins.models:
        model.tested.inner.compile(backend=backend_for(device), **options)
    return twins


def assert_replays(twins):
    twins.run(WARM)
    assert twins.run(3) == []


class Busy(nn.Module):
    """It draws, writes to its input and its buffers, and saves what its backward may overwrite."""

    def __init__(self):
        super().__init__()
        self.layers = mlp(nn.BatchNorm1d(4), nn.Dropout(0.5), nn.GELU(), nn.Linear(4, 4))
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        self.total.add_(x.detach().mean(0))
        return self.layers(x.mul_(0.5)) + 0.1 * self.total


@replays
@pytest.mark.parametrize("front_end", [name for name in FRONT_ENDS if "graph" not in name])
def test_draws_and_writes_are_the_loops_and_nothing_is_compiled_twice(front_end, device):
    twins = twins_of(Busy(), front_end, device)
    twins.run(1)
    before = compilations()
    assert_replays(twins)
    assert compilations() == before


def test_a_trainers_models_draw_the_compilers_masks(device):
    models = [mlp(nn.Dropout(0.5)).to(device) for _ in range(2)]
    twins, x = copy.deepcopy(models), torch.randn(6, 4, device=device)
    compiled = torch.compile(backend=stand_in if device.type == "sim" else "inductor")
    models, twins = list(map(compiled, models)), list(map(compiled, twins))
    trainer = ParallelTrainer(models, ADAM, loss_of, static=True)
    optimizers = [ADAM(twin.parameters()) for twin in twins]
    for number in range(WARM):
        seed(number)
        losses = trainer.step(x)
        seed(number)
        expected = [train(*pair, x) for pair in zip(twins, optimizers, strict=True)]
        assert_close(losses, torch.stack(expected), rtol=1e-4, atol=1e-5, msg=f"step {number}")


def scaled(x, factor=1.0):
    return x * SCALE * factor


class Settings:
    shared = 1.0


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.settings, self.table, self.closed = Settings(), {"rate": 1.0}, [1.0]
        cell = self.closed
        self.helper = lambda x: x * cell[0]
        self.cell = lambda: cell
        self.dropout = nn.Dropout(0.5)

    def forward(self, x):
        x = self.helper(scaled(x)) * self.settings.shared * self.table["rate"]
        return self.dropout(x * getattr(self, "extra", 1.0))


@replays
@pytest.mark.parametrize("front_end", MAIN)
def test_state_that_only_inlined_code_reads_is_guarded(front_end, device, monkeypatch):
    twins = twins_of(Reader(), front_end, device)
    inners = [model.tested.inner for model in twins.models]
    changes = [
        lambda inner: monkeypatch.setattr(sys.modules[__name__], "SCALE", 0.5),
        lambda inner: monkeypatch.setattr(scaled, "__defaults__", (1.5,)),
        lambda inner: monkeypatch.setattr(Settings, "shared", 0.7),
        lambda inner: inner.cell().__setitem__(0, 1.3),
        lambda inner: inner.table.update(rate=0.8),
        lambda inner: inner.table.update(rate=0.9),  # By now it is an input of the graph.
        lambda inner: setattr(inner, "extra", 1.2),
        lambda inner: inner.dropout.eval(),
    ]
    assert_replays(twins)
    for change in changes[MAIN.index(front_end) :: 3]:
        for inner in inners:
            change(inner)
        assert_replays(twins)


@replays
def test_a_write_to_python_state_runs_eagerly(device):
    def forward(self, x):
        self.log.latest = x.detach().sum()
        return self.linear(x)

    twins = twins_of(Apply(forward, log=Settings()), "captured", device)
    with pytest.warns(FallbackWarning, match="changes .*latest"):
        twins.run(WARM)
    assert_close(*(model.tested.inner.log.latest for model in twins.models))


@replays
@pytest.mark.parametrize("front_end", MAIN)
def test_a_layer_that_gets_other_arguments_under_a_capture_is_compiled_outside(front_end, device):
    def call(inner, x):
        is_masked = torch.cuda.is_current_stream_capturing() or x.isnan().any()
        return inner(x, torch.ones_like(x) if is_masked else None)

    inner = Apply(lambda self, x, mask: self.linear(x if mask is None else x * mask).tanh())
    twins = twins_of(inner, front_end, device, call)
    twins.run(WARM)
    assert_replays(twins)


@replays
def test_code_that_would_be_compiled_in_every_capture_runs_eagerly(device):
    def call(inner, x):
        return inner(x, streams.is_capturing())  # It does not ask torch.

    inner = Apply(lambda self, x, flag: self.linear(x + 0.0 if flag else x))
    twins = twins_of(inner, "captured", device, call)
    twins.run(1)
    before = compilations()
    with pytest.warns(FallbackWarning, match="would compile its code"):
        twins.run(WARM)
    assert compilations() == before


def step_pair(device, loss, make=ADAM):
    """Return a captured step and a plain one, their models, a list of runs, and optimizers."""
    ran, first = Unseen(), mlp(nn.Dropout(0.5)).to(device)
    models, steps = [first, copy.deepcopy(first)], []
    optimizers = [make(model.parameters()) for model in models]
    for model, optimizer in zip(models, optimizers, strict=True):

        def step(x, model=model, optimizer=optimizer):
            ran.append(1)
            return loss(model, optimizer, x)

        steps.append(step if steps else CapturedStep(step, optimizer))
    return steps, models, ran, optimizers


def compare_steps(steps, models, ran, batches):
    """Return how often the captured step's code has run on the last batch."""
    for number, batch in enumerate(batches):
        results = []
        for step in reversed(steps):
            seed(number)
            ran.clear()
            results.append(step(batch))
        assert_close(*results, rtol=1e-3, atol=1e-4)
    assert_close(*map(state_of, models), rtol=1e-3, atol=1e-4)
    return len(ran)


@replays
def test_autocast_and_a_batch_on_the_cpu_cost_no_second_compilation(device):
    forward = torch.compile(lambda model, x: model(x), backend=backend_for(device))

    def loss(model, optimizer, x):
        with torch.autocast(device.type, torch.bfloat16):
            return train(lambda x: forward(model, x).float(), optimizer, x.to(device))

    *pair, _ = step_pair(device, loss)
    compare_steps(*pair, torch.randn(1, 6, 4))
    before = compilations()
    assert compare_steps(*pair, torch.randn(WARM, 6, 4)) == 0
    assert compilations() == before


@replays
def test_a_read_of_the_cpu_between_two_graphs_is_not_frozen(device):
    def read(model, x, on_cpu):
        torch._dynamo.skip_frame()
        return model(x) * on_cpu.tolist()[0]

    compiled = torch.compile(read, backend=backend_for(device))

    def loss(model, optimizer, x):
        return train(lambda moved: compiled(model, moved, x[0]), optimizer, x.to(device))

    batches = torch.randn(WARM + 2, 6, 4)
    batches[:WARM, 0] = 1.0
    with pytest.warns(FallbackWarning, match="tolist"):
        compare_steps(*step_pair(device, loss)[:3], batches)


@replays
@pytest.mark.parametrize("is_captured", [False, True], ids=["static", "captured"])
def test_a_write_to_an_argument_reaches_the_caller(device, is_captured):
    add = torch.compile(
        lambda total, x: total.add_(x) * 2, backend=backend_for(device), dynamic=True
    )
    branches = ParallelBranches([Apply(lambda _, *args: add(*args))], device, static=True)
    step = CapturedStep(add) if is_captured else lambda total, x: branches(Each([total]), x)
    total = torch.zeros(4, device=device)
    for _ in range(WARM):
        step(total, torch.ones(4, device=device))
    assert total.tolist() == [WARM] * 4
    assert "replay, 1" in repr(step) if is_captured else runs_as(branches) == ["replay"]


@replays
def test_a_missed_guard_undoes_the_writes_of_compiled_code(device):
    twins = twins_of(Busy(), "captured", device, lambda f, x: f(x * 1) * (2 if x.max() < 50 else 1))
    assert_replays(twins)
    twins.run(1, lambda _: 1000 * torch.randn(6, 4))


@replays
@pytest.mark.parametrize("is_step", [False, True], ids=["loss", "optimizer"])
def test_compiled_code_follows_the_learning_rate(device, is_step):
    compiled, updates = torch.compile(backend=backend_for(device)), {}
    scale = compiled(lambda y, optimizer: y * 100 * optimizer.param_groups[0]["lr"])

    def loss(model, optimizer, x):
        optimizer.zero_grad()
        (result := model(x).sum() if is_step else scale(model(x), optimizer).sum()).backward()
        updates[optimizer]()
        return result.detach()

    *pair, optimizers = step_pair(device, loss, partial(torch.optim.SGD, lr=0.01))
    for optimizer in optimizers:
        updates[optimizer] = compiled(optimizer.step) if is_step else lambda x=optimizer: x.step()
    with pytest.warns(FallbackWarning, match="optimizer") if is_step else nullcontext():
        for rate in (0.01, 0.002):
            for optimizer in optimizers:
                optimizer.param_groups[0]["lr"] = rate
            compare_steps(*pair, torch.randn(WARM, 6, 4, device=device))


@replays
def test_a_whole_compiled_step_and_shapes_that_become_dynamic(device):
    *pair, _ = step_pair(device, torch.compile(train, backend=backend_for(device)))
    batches = [torch.randn(size, 4, device=device) for size in (6, 6, 5, 6, 5) + (6, 5) * 7]
    assert compare_steps(*pair, batches) == 0


@replays
def test_a_retained_graph_and_a_second_backward_are_as_in_the_loop(device):
    branch = Apply(lambda self, x: ((h := self.inner(x).tanh().sin()), h.detach() * self.inner(x)))
    branch.inner = mlp(nn.GELU(), nn.Linear(4, 4))
    twin = copy.deepcopy(branch).to(device)
    model = ParallelBranches([branch], device, static=True)
    for module in (branch, twin):
        module.compile(backend=backend_for(device))
    for x in torch.randn(WARM, 6, 4, device=device):
        outputs = model(x)[0]
        outputs[0].sum().backward()
        twin(x)[0].sum().backward()
    assert_close(state_of(branch), state_of(twin), rtol=1e-4, atol=1e-5)
    with pytest.raises(RuntimeError, match="a second time"):
        outputs[1].sum().backward()

    branch.zero_grad(), twin.zero_grad()
    loss = model(x)[0][0].sum()
    loss.backward(retain_graph=True), loss.backward()
    (2 * twin(x)[0].sum()).backward()
    assert_close(state_of(branch), state_of(twin), rtol=1e-4, atol=1e-5)


@replays
@pytest.mark.filterwarnings("ignore::branchpar.FallbackWarning")
@pytest.mark.parametrize("front_end", MAIN[:2])
def test_a_backward_through_torchs_cond(front_end, device):
    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda x: self.linear(x), lambda x: -self.linear(x), [x])

    Twins(lambda _: Apply(forward), front_end, device).run(6)


@pytest.mark.accelerators(2)
@pytest.mark.parametrize("is_captured", [False, True], ids=["static", "captured"])
def test_compiled_branches_on_two_devices(is_captured):
    devices, ran = visible_accelerators()[:2], Unseen()
    branches = [Busy().to(device) for device in devices]
    twins = nn.ModuleList(copy.deepcopy(branches))
    for module in (*branches, *twins):
        module.compile(backend=backend_for(devices[0]))
    noted = [Apply(lambda self, x: ran.append(1) or self.inner(x), inner=x) for x in branches]
    model = ParallelBranches(noted, devices, merge="sum", static=not is_captured)
    optimizers = [ADAM(module.parameters()) for module in (nn.ModuleList(branches), twins)]

    def loop(x):
        return sum(b(x.to(d, copy=True)).to(x.device) for b, d in zip(twins, devices, strict=True))

    steps = [lambda x: train(model, optimizers[0], x), lambda x: train(loop, optimizers[1], x)]
    steps[0] = CapturedStep(steps[0], optimizers[0]) if is_captured else steps[0]
    batches = torch.randn(WARM, 6, 4, device=devices[0])
    # In torch 2.13, two compiled backwards at once raise, in the plain loop too.
    with torch.autograd.set_multithreading_enabled(torch.__version__ < "2.12"):
        assert compare_steps(steps, [nn.ModuleList(branches), twins], ran, batches) == 0


@pytest.mark.gpus(1)
@pytest.mark.filterwarnings("ignore::branchpar.FallbackWarning")
@pytest.mark.parametrize("front_end", MAIN[:2])
def test_a_checkpoint_with_dropout_inside_compiled_code(front_end, device):
    inner = Apply(lambda self, x: checkpoint(self.block, x, use_reentrant=False))
    inner.block = mlp(nn.Dropout(0.5))
    twins_of(inner, front_end, device).run(WARM)


@pytest.mark.gpus(1)
def test_compiled_code_with_cuda_graphs_of_its_own_runs_as_it_is(device):
    twins = twins_of(
        Apply(lambda self, x: self.linear(x).tanh()), "captured", device, mode="reduce-overhead"
    )
    for index, step in enumerate(twins.steps):
        twins.steps[index] = lambda x, s=step: torch.compiler.cudagraph_mark_step_begin() or s(x)
    with pytest.warns(FallbackWarning, match="CUDA graphs of its own"):
        twins.run(2 * WARM)
