"""What a profile measures. A clock that only the branches advance makes the times exact."""

import copy
import gc
import io
import itertools
import json
import pickle
import random
import re
import threading
import weakref
from collections import Counter, deque
from contextlib import nullcontext, suppress
from pathlib import Path
from queue import SimpleQueue
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from branchpar import (
    BranchGraph,
    CapturedStep,
    Each,
    Node,
    ParallelBranches,
    ParallelTrainer,
    describe,
    parallelize,
    profile,
)
from branchpar.branches.execution.workers import is_beside_other_threads
from branchpar.core.placement import visible_accelerators
from branchpar.report.profiling import stopwatch, suggestion
from tests.loop import Apply, assert_close, mlp, state_of

SAVED = Path(__file__).parents[1] / "data"
ODD_NAME = "[bold]<b>x"
X = torch.ones(3, 4)
real = pytest.mark.real_devices


@pytest.fixture
def takes(monkeypatch):
    """Return a maker of branches that take so many milliseconds, and twice that in backward."""
    clock = [0]
    monkeypatch.setattr(stopwatch, "now", lambda: clock[0] / 1000)
    monkeypatch.setattr("time.process_time", lambda: 0.0)
    monkeypatch.setattr(suggestion, "usable_devices", lambda: [torch.device("cpu")])

    class Spend(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, time):
            ctx.time = time
            clock[0] += time
            return x * 1

        @staticmethod
        def backward(ctx, gradient):
            clock[0] += 2 * ctx.time
            return gradient, None

    return lambda time: Apply(lambda self, *xs: Spend.apply(self.linear(sum(xs)), time).tanh())


def milliseconds(report, *fields):
    return {b.name: [round(getattr(b, f) * 1000, 6) for f in fields] for b in report.branches}


def totals(report):
    return [round(1000 * t, 6) for t in (report.seconds, report.loop_seconds, report.best_seconds)]


@pytest.fixture
def report(takes):
    branches = ParallelBranches({ODD_NAME: takes(4), "b": takes(3), "c": takes(2)}, merge="sum")
    return profile(nn.Sequential(takes(1), branches), X, steps=2)


@real
def test_each_branch_gets_its_own_time(report):
    expected = {ODD_NAME: [4, 8, 12], "b": [3, 6, 9], "c": [2, 4, 6]}
    assert milliseconds(report, "forward", "backward", "host") == expected
    assert totals(report) == [30, 30, 15]
    assert (report.overlap, report.possible_overlap) == pytest.approx((1, 2))


@real
@pytest.mark.parametrize("strategy", ["auto", "sequential", "threads"])
def test_the_critical_path_follows_a_graphs_edges(takes, strategy):
    nodes = {"a": (1, "x"), "b": (5, "x"), "c": (3, "a"), "d": (1, "b", "c")}
    nodes = {name: Node(takes(time), *inputs) for name, (time, *inputs) in nodes.items()}
    graph = BranchGraph(nodes, inputs=["x"], outputs="d", strategy=strategy)
    assert totals(profile(graph, X, steps=1)) == [30, 30, 18]
    assert totals(profile(graph, kwargs={"x": X}, backward=False, steps=1)) == [10, 10, 6]


@real
def test_shared_nested_and_repeated_branches(takes):
    shared, inner = takes(2), ParallelBranches([takes(1), takes(2)], merge="sum")
    first = ParallelBranches([shared, shared, inner], merge="sum")
    second = ParallelBranches({"p": takes(1), "q": takes(5)}, merge="sum")
    model = Apply(lambda m, x: m.second(m.second(m.first(x))), first=first, second=second)
    found = profile(model, X, backward=False, steps=1)
    expected = {"first.0": [2], "first.1": [2], "first.2": [3], "second.p": [2], "second.q": [10]}
    assert milliseconds(found, "forward") == expected
    assert totals(found) == [19, 19, 14]
    assert list(found.suggested_devices) == ["first", "second"]
    assert len(set(found.suggest_devices({"cuda:0": 1e9, "cuda:1": 1e9})["first"][:2])) == 1


@real
def test_a_trainer_and_a_captured_step(takes):
    trainer = ParallelTrainer({"a": takes(1), "b": takes(3)}, torch.optim.Adam, nn.MSELoss())
    found = profile(trainer, (X, X), steps=1)
    assert milliseconds(found, "forward", "backward") == {"a": [1, 2], "b": [3, 6]}
    assert totals(found) == [12, 12, 9] and found.verdict.kind == "one branch"
    model = ParallelBranches([takes(1), takes(1)], merge="sum")
    found = profile(CapturedStep(lambda x: model(x).sum().backward()), X, steps=1)
    assert milliseconds(found, "forward", "backward") == {"0": [1, 2], "1": [1, 2]}


@real
def test_threads_get_a_lane_each():
    barrier = threading.Barrier(2)

    def meet(self, x):
        if is_beside_other_threads():
            barrier.wait(60)
        return self.linear(x)

    model = ParallelBranches([Apply(meet), Apply(meet)], strategy="threads")
    spans = [s for s in profile(model, X, steps=1).timeline if s.phase == "forward"]
    assert [(s.lane, s.branch) for s in spans] == [("host", "0"), ("host thread 1", "1")]
    assert max(s.start for s in spans) < min(s.end for s in spans)


class Two(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = mlp(nn.BatchNorm1d(4)), mlp(nn.Dropout())

    def forward(self, x):
        return self.a(x) + self.b(x)


def test_memory_is_the_weights_and_the_peak_of_what_a_branch_makes():
    wide = Apply(lambda self, x: self.linear(x).repeat(1000, 1).exp().sum())
    found = profile(ParallelBranches([wide, nn.Identity()]), X, backward=False, steps=1)
    assert found.branches[0].memory == pytest.approx(80 + 2 * 48_000, abs=100)
    assert found.branches[1].memory == 0


def test_copied_bytes_count_each_crossing_once(placement):
    x = torch.ones(3, 4, device=placement[0], requires_grad=True)
    model = ParallelBranches([nn.Linear(4, 2) for _ in placement], placement)
    expected = [
        (own != placement[0]) * 2 * (24 + 48 * (own not in placement[:index]))
        for index, own in enumerate(placement)
    ]
    assert [own.copied for own in profile(model, x * 1, steps=1).branches] == expected
    assert x.grad is None


@pytest.mark.accelerators(1)
@pytest.mark.parametrize(
    ("wait", "words"),
    [
        (lambda x: x.sum().item(), "Tensor.item()"),
        (lambda x: x[x > 0], "indexing with a mask"),
        (lambda x: x.tolist(), "a copy between the CPU and the GPU"),
        (lambda x: torch.accelerator.synchronize(), "synchronize()"),
    ],
)
def test_a_wait_is_named_with_its_line(wait, words, device):
    branches = {"calm": mlp(), "waits": Apply(lambda self, x: (wait(x), self.linear(x))[1])}
    found = profile(ParallelBranches(branches, device), X, steps=1)
    text = " ".join([found.verdict.finding, *found.notes])
    line = wait.__code__.co_firstlineno
    assert f"{words} at test_profile.py:{line}, in branch 'waits', waits for the GPU" in text
    assert text.count("waits for the GPU") == 1


@pytest.mark.parametrize("kind", ["branches", "graph", "parallelized"])
def test_the_suggestion_can_be_placed(kind, device):
    two = Two().to(device).eval()
    nodes = {"a": Node(two.a, "x"), "b": Node(two.b, "x"), "sum": Node(torch.add, "a", "b")}
    model = {
        "branches": lambda: ParallelBranches([two.a, two.b], merge="sum"),
        "graph": lambda: BranchGraph(nodes, inputs=["x"], outputs="sum"),
        "parallelized": lambda: parallelize(two),
    }[kind]()
    x = X.to(device)
    expected, found = two(x), profile(model, x, steps=1)
    assert len(found.branches) == {"branches": 2, "graph": 3, "parallelized": 0}[kind]
    if found.branches:
        free = {"cuda:5": found.branches[0].memory + 99, "cuda:6": found.branches[0].memory + 99}
        planned = found.suggest_devices(free)
        assert set(planned.values() if isinstance(planned, dict) else planned) == set(free)
    assert_close(model.place(found.suggested_devices)(x), expected)


@real
def test_a_placement_that_cannot_fit_says_which_branch_needs_how_much(report):
    with pytest.raises(ValueError, match=r"branch '\[bold\]<b>x' needs \d+ B, but no device has"):
        report.suggest_devices({"cuda:0": 10, "cuda:1": 20})


@real
def test_a_branch_that_shares_weights_with_the_rest_stays_and_shared_weights_count_once(takes):
    trunk, twice = takes(5), takes(1)
    found = profile(nn.Sequential(trunk, ParallelBranches([twice, trunk, twice])), X, steps=1)
    room = 2 * found.branches[0].memory - 1
    assert found.suggest_devices({"cuda:0": room}) == ["cuda:0", "cpu", "cuda:0"]


@real
def test_a_report_does_not_keep_the_model_and_says_what_it_could_not_see():
    branches = ParallelBranches([mlp(), mlp()], merge="sum")
    model = Apply(lambda self, x: checkpoint(self.inner, x, use_reentrant=False), inner=branches)
    found, reference = profile(model, X, steps=1), weakref.ref(branches)
    assert "Under checkpointing" in found.notes[0]
    del model, branches
    gc.collect()
    assert reference() is None
    assert "no output tensor needs a gradient" in profile(nn.Tanh(), X, steps=1).headline


# State


def generators(device):
    own = torch.get_device_module(device).get_rng_state(device) if device.type != "cpu" else None
    drawn = torch.rand(2), torch.tensor([random.random(), np.random.rand()])
    return (*drawn, *[own] * (own is not None))


def assert_leaves_no_trace(build, device):
    """``build`` returns the object, its arguments, a step, and a function for its state."""
    results = []
    for is_profiled in (True, False):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        obj, args, step, state = build()
        found = []
        for _ in range(2):  # Before any step, and between steps.
            if is_profiled:
                profile(obj, args, steps=1)
            found += [copy.deepcopy(state()), generators(device)]
            found += [step() for _ in range(3)]
        results.append([found, state()])
    assert_close(*results, rtol=1e-4, atol=1e-5)


def test_a_module_is_left_as_it_was(options, device):
    def restless(self, x):
        self.calls += 1
        self.average = 0.9 * self.average + x.mean().detach()
        self.log.append(random.random() + np.random.rand())
        return self.linear(x) * loose * counter.add_(1)

    def build():
        nonlocal loose, counter
        loose, counter = torch.ones(4, device=device).requires_grad_(), X[0].to(device, copy=True)
        odd = Apply(restless, calls=0, log=[])
        odd.register_buffer("average", torch.zeros(()))
        calm = [mlp(nn.BatchNorm1d(4)), *[mlp(nn.Dropout())] * ("static" not in options)]
        model = nn.Sequential(
            odd.to(device), ParallelBranches(calm, device, merge="sum", **options)
        )
        x = torch.randn(3, 4).to(device).requires_grad_()

        def step():
            (y := model(x)).sum().backward()
            return y

        def state():
            return state_of(model), x.grad, loose.grad, counter, odd.calls, odd.log

        return model, (x,), step, state

    loose = counter = None
    assert_leaves_no_trace(build, device)


@pytest.mark.parametrize("settings", [{}, {"static": True}, {"static": True, "accumulate": 2}])
def test_a_trainer_is_left_as_it_was(settings, device):
    def build():
        models = [mlp() for _ in range(3)]
        trainer = ParallelTrainer(
            models, torch.optim.Adam, nn.MSELoss(), devices=device, **settings
        )
        args = torch.randn(3, 4).to(device), Each(torch.randn(3, 3, 4).to(device))

        def state():
            steps = [own.state_dict()["state"] for own in trainer.optimizers]
            return list(map(state_of, models)), steps

        return trainer, args, lambda: trainer.step(*args), state

    assert_leaves_no_trace(build, device)


def test_a_captured_step_is_left_as_it_was(device):
    def build():
        model = ParallelBranches([mlp(nn.BatchNorm1d(4)), mlp()], device, merge="sum")
        optimizer, x = torch.optim.SGD(model.parameters(), 0.1, 0.9), torch.randn(3, 4).to(device)
        average = torch.zeros((), device=device)

        def train(x):
            optimizer.zero_grad()
            (loss := model(x).square().mean()).backward()
            optimizer.step()
            average.lerp_(loss.detach(), 0.1)
            return loss.detach()

        step = CapturedStep(train, optimizer)
        return step, x, lambda: step(x), lambda: (state_of(model), average, momenta(optimizer))

    assert_leaves_no_trace(build, device)


def momenta(optimizer):
    return optimizer.state_dict()["state"]


@real
def test_what_only_the_step_knows_of_is_left_as_it_was():
    class Hidden:
        __slots__ = ("model", "optimizer", "scheduler")

    own = Hidden()
    own.model = mlp(nn.BatchNorm1d(4))
    own.optimizer = torch.optim.Adam(own.model.parameters())
    own.scheduler = torch.optim.lr_scheduler.StepLR(own.optimizer, 1)

    def train(x):
        own.model(x).sum().backward()
        own.optimizer.step()
        own.scheduler.step()

    def state():
        return state_of(own.model), momenta(own.optimizer), own.optimizer.param_groups[0]["lr"]

    before = copy.deepcopy(state())
    profile(CapturedStep(train), torch.randn(3, 4), steps=1)
    assert_close(state(), before, rtol=0, atol=0)
    assert own.scheduler.last_epoch == 0


@real
@pytest.mark.filterwarnings("ignore::branchpar.FallbackWarning")
def test_odd_state_is_restored_and_what_has_not_changed_is_not_written():
    def forward(self, x, jagged):
        self.recent.append(1), self.seen.add(len(self.seen)), self.counts.update("a")
        self.array += 1
        return self.linear(x.nan_to_num()).sum() + self.linear(jagged).values().sum()

    model = Apply(forward, recent=deque([0]), seen={0}, counts=Counter("a"), array=np.zeros(1))
    model.sparse = torch.eye(4).to_sparse()
    model.linear.bias.requires_grad_(False).grad = gradient = torch.ones(4)
    pending = torch.sparse.mm(model.sparse, model.linear.weight).sum()
    scaler, optimizer = (
        torch.amp.GradScaler("cpu", 8, 2, 0.5, 1),
        torch.optim.SGD(model.parameters()),
    )
    jagged = torch.nested.nested_tensor([X, X[:1]], layout=torch.jagged)
    args = torch.tensor(torch.nan).expand(3, 4), jagged
    profile(model, args, steps=1)
    pending.backward()

    def train(*args):
        scaler.scale(model(*args)).backward()
        scaler.step(optimizer)
        scaler.update()

    profile(CapturedStep(train), args, steps=1)
    assert (list(model.recent), model.seen, model.counts, model.array) == ([0], {0}, {"a": 1}, 0)
    assert model.linear.bias.grad is gradient and scaler.get_scale() == 8


@pytest.mark.parametrize("call", [1, 3, 12, 20])
@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
@real
def test_state_is_restored_when_the_model_raises(call, error, device):
    calls = io.StringIO()  # What is written to a file stays.

    def fail(self, x):
        calls.write(".")
        if calls.tell() == call:
            raise error
        return self.linear(x)

    model = ParallelBranches([mlp(nn.BatchNorm1d(4), nn.Dropout()), Apply(fail)], device)
    x = torch.randn(3, 4)
    before = copy.deepcopy(state_of(model)), torch.get_rng_state()
    with pytest.raises(error):
        profile(model, x, steps=1)
    assert_close((state_of(model), torch.get_rng_state()), before, rtol=0, atol=0)
    assert len(profile(model, x, steps=1).branches) == 2


class Counting:
    count = -1

    def __next__(self):
        self.count += 1
        return self.count


ITERATORS = {
    "list": lambda: iter(list(range(99))),
    "generator": lambda: (number for number in range(99)),
    "cycle": lambda: itertools.cycle(range(99)),
    "loader": lambda: iter(DataLoader(range(99), None)),
    "class": Counting,
}


@real
@pytest.mark.filterwarnings("ignore::branchpar.FallbackWarning")
@pytest.mark.parametrize("kind", ITERATORS)
@pytest.mark.parametrize("place", ["attribute", "argument", "closure", "loss", "caught", "unused"])
def test_an_iterator_loses_no_item(kind, place):
    source = ITERATORS[kind]()

    def draw():
        return next(source)

    def catching(self, x):
        with suppress(ValueError):
            x = x * draw()
        return x

    def loss(model, x):
        return model(x).sum() * draw()

    obj, *args = {
        "attribute": (Apply(lambda self, x: x * next(self.held["a"]), held={"a": source}), X),
        "argument": (Apply(lambda self, x, numbers: x * next(numbers)), X, source),
        "closure": (CapturedStep(lambda x: x * draw()), X),
        "loss": (ParallelTrainer([mlp()], torch.optim.Adam, loss), X),
        "caught": (Apply(catching), X),
        "unused": (Apply(lambda self, x: self.linear(x), held=source), X),
    }[place]
    is_refused = kind != "class" and place != "unused"
    with pytest.raises(ValueError, match="can use the iterator") if is_refused else nullcontext():
        profile(obj, tuple(args), steps=1)
    assert [next(source) for _ in range(3)] == [0, 1, 2]


@real
def test_a_file_and_a_queue_lose_no_item(tmp_path):
    (path := tmp_path / "numbers").write_bytes(bytes(range(200)))
    with path.open("rb") as file:
        profile(Apply(lambda self, x: self.linear(x) * file.read(1)[0]), X, steps=1)
        assert file.read(1) == b"\0"
    (queue := SimpleQueue()).put(1)
    with pytest.raises(ValueError, match="profiling would use up"):
        profile(Apply(lambda self, x: x * queue.get_nowait()), X, steps=1)
    assert queue.qsize() == 1


LATE_PROGRAM = """
import collections, functools, torch
numbers, count, log, options = iter(range(99)), 0, [], {"first": 0, "late": 0}
total, generator, table = torch.zeros(2), torch.Generator(), collections.UserDict(a=0)
norm = torch.nn.BatchNorm1d(4)
optimizer = torch.optim.SGD(norm.parameters(), 0.1)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)

def helper():
    global count
    TAKE
    count += 1
    log.append(1), total.add_(torch.rand(2, generator=generator)), table.update(a=1)
    options["late"] += 1
    norm(torch.randn(3, 4)).sum().backward(), optimizer.step(), scheduler.step()

def closing_over(function):
    return lambda: function()

class Made:
    def __init__(self):
        helper()

class Tools:
    value = property(lambda self: helper())
    def __getitem__(self, key):
        helper()
    def phase_late(self):
        helper()
    def never_called(self):
        next(numbers)

tools, closure, by_key = Tools(), closing_over(helper), {"late": functools.partial(helper)}
decorated, phase = torch.enable_grad()(helper), "late"

class Model(torch.nn.Module):
    calls = 0
    def forward(self, x):
        self.calls += 1 + options["first"]
        torch.rand(1, generator=generator)
        if self.calls == 3:
            CALL
        return x
"""
LATE_CALLS = [
    *("helper()", "closure()", "decorated()", "by_key[phase]()", "Made()", "tools.value"),
    *("tools[0]", "tools.phase_late()", "getattr(tools, f'phase_{phase}')()"),
    *("[helper() for _ in 'a']", "alias = tools; alias.phase_late()"),
]


@real
@pytest.mark.parametrize("takes_an_item", [False, True])
@pytest.mark.parametrize("call", LATE_CALLS)
def test_what_only_a_later_step_reaches_is_restored_or_refused(call, takes_an_item):
    def state():
        plain = [program[name] for name in ("count", "log", "options", "total")]
        rate = program["optimizer"].param_groups[0]["lr"], program["scheduler"].last_epoch
        drawn = program["generator"].get_state()
        return plain, dict(program["table"]), state_of(program["norm"]), rate, drawn

    source = LATE_PROGRAM.replace("CALL", call)
    source = source.replace("TAKE", "next(numbers)" if takes_an_item else "pass")
    exec(source, program := {"__name__": "program"})
    model, before = program["Model"](), copy.deepcopy(state())
    with pytest.raises(ValueError, match="iterator numbers") if takes_an_item else nullcontext():
        profile(model, X, steps=1)
    assert_close(state(), before, rtol=0, atol=0)
    assert (model.calls, next(program["numbers"])) == (0, 0)


@real
def test_an_iterator_that_only_the_loop_around_the_step_uses_is_no_obstacle():
    class Loop:
        def __init__(self):
            self.batches, self.model = iter([X]), mlp()
            self.optimizer = torch.optim.SGD(self.model.parameters())

        def train(self):
            return self.update(next(self.batches))

        step = train

        def update(self, x):
            self.model.train()(x).sum().backward()
            self.optimizer.step()

    profile(CapturedStep((loop := Loop()).update), X, steps=1)
    assert next(loop.batches) is X


def test_a_pending_backward_and_the_placement_report_survive(device):
    model = ParallelBranches([mlp(nn.BatchNorm1d(4)), mlp()], device, merge="sum")
    step = CapturedStep(torch.no_grad()(lambda x: model(x)))
    x = torch.randn(3, 4).to(device)
    loss, twin = model(x).square().sum(), copy.deepcopy(model)
    for _ in range(6):
        step(x)
    before = str(describe(step))
    profile(step, x, steps=1)
    assert str(describe(step)) == before
    loss.backward()
    twin(x).square().sum().backward()
    assert_close(state_of(model)["gradients"], state_of(twin)["gradients"])


@real
def test_bad_arguments():
    with pytest.raises(TypeError, match="not function"):
        profile(lambda: 0)
    with pytest.raises(ValueError, match="steps must be a positive integer, not 0"):
        profile(mlp(), X, steps=0)
    with pytest.raises(ValueError, match="Call a lazy module once first"):
        profile(nn.LazyLinear(2), X)
    with torch.autograd.profiler.profile(), pytest.raises(RuntimeError, match="another profiler"):
        profile(mlp(), X)


# Showing it


@real
def test_the_printout(report):
    assert str(report) + "\n" == (SAVED / "profile-cpu.txt").read_text("utf-8")
    assert str(pickle.loads(pickle.dumps(report))) == repr(report)
    assert json.loads(json.dumps(report.to_dict()))["branches"][0]["name"] == ODD_NAME


@real
def test_a_name_stays_text_in_html_and_in_the_trace(report, tmp_path):
    page = ElementTree.fromstring(report._repr_html_())
    assert not list(page.iter("b"))
    assert ODD_NAME in page.find("pre").text
    assert f"{ODD_NAME} backward: 8.00 ms" in [own.text for own in page.iter("title")]
    report.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [(e["ts"], e["dur"]) for e in events if e["name"] == f"{ODD_NAME} forward"] == [
        (1e3, 4e3)
    ]


@real
def test_many_long_names_fit_80_columns():
    names = [f"{'塔' * 50}{index}\x1b[31m" for index in range(30)]
    text = str(profile(ParallelBranches({name: mlp() for name in names}), X, steps=1))
    assert max(len(line) + line.count("塔") for line in text.splitlines()) <= 80
    assert "\x1b" not in text and re.search(r"\+ 14 others", text)


# Kernels


def towers(**options):
    widths = 64, 256, 1024
    branches = [nn.Sequential(nn.Linear(64, w), nn.Tanh(), nn.Linear(w, 64)) for w in widths]
    return nn.Sequential(nn.Linear(64, 64), ParallelBranches(branches, **options)).cuda()


@pytest.mark.gpus(1)
@pytest.mark.parametrize("form", ["eager", "threads", "static", "static apart", "captured"])
def test_every_branchs_kernels_are_in_the_timeline(form):
    options = {"threads": {"strategy": "threads"}, "static": {"static": True, "merge": "sum"}}
    model = towers(**(options | {"static apart": {"static": True}}).get(form, {}))
    x, obj = torch.randn(512, 64, device="cuda"), model
    if form == "captured":
        obj = CapturedStep(lambda x: model.zero_grad() or sum(model(x)).sum().backward())
    found = profile(obj, x, steps=3)
    assert {own.runs_as for own in found.branches} == {
        "eager" if form in ("eager", "threads") else "replay"
    }
    for name in "012":
        kernels = [s for s in found.timeline if s.branch == name and s.kernel]
        kernels.sort(key=lambda span: span.start)
        assert [s.phase for s in kernels if "tanh" in s.kernel] == ["forward", "backward"]
    assert len({s.lane for s in found.timeline if s.kernel}) >= (1 if form == "eager" else 3)
    assert all(own.forward > 0 and own.backward > 0 for own in found.branches)
    assert form != "eager" or found.overlap == 1


@pytest.mark.gpus(1)
def test_the_kernels_of_a_trainer_and_of_a_parallelized_model():
    x = torch.randn(512, 64, device="cuda")
    models = list(towers()[1])
    found = profile(ParallelTrainer(models, torch.optim.Adam, nn.MSELoss()), (x, x), steps=3)
    assert all(min(own.forward, own.backward, own.update) > 0 for own in found.branches)
    model = Apply(lambda self, x: self.a(x) + self.b(x), a=models[0], b=models[2]).cuda()
    found = profile(parallelize(model, static=True), x, steps=3)
    assert {span.branch for span in found.timeline if "tanh" in (span.kernel or "")} == {None}


@pytest.mark.gpus(2)
@pytest.mark.separate_gpus("the profiler's device numbers")
def test_two_gpus_have_lanes_and_copies():
    model = ParallelBranches([mlp(), mlp()], visible_accelerators()[:2])
    found = profile(model, X.cuda(), steps=3)
    lanes = {(s.branch, s.lane.split()[0]) for s in found.timeline if s.kernel and s.branch}
    assert lanes == {("0", "cuda:0"), ("1", "cuda:1")}
    assert any(span.phase == "copy" for span in found.timeline)


@pytest.mark.real_devices
@pytest.mark.parametrize(("width", "kind"), [(8, "launch-bound"), (256, "device full")])
def test_on_the_cpu_the_verdict_is_steady_and_can_be_followed(width, kind, monkeypatch):
    monkeypatch.setattr(
        "branchpar.report.profiling.suggestion.usable_devices", lambda: [torch.device("cpu")]
    )
    monkeypatch.setattr(
        "branchpar.report.profiling.analysis._BUSY", 0.01
    )  # Other tests use the cores too.
    nodes = {name: Node(nn.Linear(width, width), "x") for name in "ab"}
    graph = BranchGraph(nodes | {"c": Node(torch.add, "a", "b")}, inputs=["x"], outputs=["c"])
    verdicts = {profile(graph, torch.ones(width, width), steps=1).verdict for _ in range(3)}
    assert [own.kind for own in verdicts] == [kind] and "device" not in verdicts.pop().remedy
