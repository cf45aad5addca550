"""Several devices: their generators, their contexts, and calls that follow one another."""

import copy
import sys
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from branchpar import (
    BranchGraph,
    CapturedStep,
    Each,
    Node,
    ParallelBranches,
    ParallelTrainer,
    least_squares,
    parallelize,
    profile,
)
from branchpar.core.placement import CPU, visible_accelerators
from branchpar.solve.stepper import Stepper
from tests.commands import run
from tests.curves import START, T, curves, decay
from tests.ensemble import ADAM, Both, alone, net, nets, squared_error
from tests.front_ends import train
from tests.loop import Apply, assert_close, mlp, pair, section, state_of

one_device, two_devices = pytest.mark.accelerators(1), pytest.mark.accelerators(2)


def dropping():
    return mlp(nn.Dropout())


class Two(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = dropping(), dropping()

    def forward(self, x):
        return self.a(x) + self.b(x)


def placed(kind, places):
    two = Two()
    if kind == "parallelize":
        return parallelize(two, devices=dict(zip("ab", places, strict=True)))
    if kind == "graph":
        nodes = {"a": Node(two.a, "x"), "b": Node(two.b, "x"), "c": Node(torch.add, "a", "b")}
        return BranchGraph(nodes, inputs=["x"], outputs="c", devices=[*places, None])
    return ParallelBranches([two.a, two.b], places, merge="sum", static=kind == "static")


def twice(model, x):
    return model(torch.dropout(model(x), 0.5, True))


CHECKPOINTS = {
    "plain": lambda wrap, model, x: wrap(model, x),
    "two in a row": lambda wrap, model, x: wrap(model, wrap(model, x)),
    "two calls in one": lambda wrap, model, x: wrap(partial(twice, model), x),
    "nested": lambda wrap, model, x: wrap(lambda x: model(wrap(model, x).tanh()), x),
}


@pytest.mark.parametrize(
    "where", [pytest.param(1, marks=one_device), pytest.param(2, marks=two_devices)]
)
@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize(
    ("kind", "form"),
    [
        *(("branches", form) for form in CHECKPOINTS),
        *((k, "plain") for k in ("static", "graph", "parallelize")),
    ],
)
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_a_checkpoint_repeats_the_masks_of_every_device(where, is_reentrant, kind, form):
    found = visible_accelerators()
    model, home = placed(kind, [found[0], found[where - 1]]), CPU if where == 1 else found[0]
    results = []
    for wrap in (partial(checkpoint, use_reentrant=is_reentrant), lambda f, x: f(x)):
        torch.manual_seed(1)
        model.zero_grad()
        for _ in range(2):
            x = torch.randn(16, 4).to(home).requires_grad_()
            loss = CHECKPOINTS[form](wrap, model, x * 1).pow(2).mean()
            loss.backward(retain_graph=True)
            loss.backward()
            del loss  # It would tie the gradients to this call's streams.
        afterwards = [torch.rand(2, device=device) for device in (CPU, *found[:where])]
        results.append(copy.deepcopy((x.grad, state_of(model), afterwards)))
    assert_close(*results)


def repeated(function, x):
    """Another library's checkpoint, which rewinds only the CPU's generator."""

    class Repeat(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            context.state = torch.get_rng_state()
            return function(x)

        @staticmethod
        def backward(context, gradient):
            with torch.enable_grad(), torch.random.fork_rng([]):
                torch.set_rng_state(context.state)
                function(x := context.saved_tensors[0].detach().requires_grad_()).backward(gradient)
            return x.grad

    return Repeat.apply(x)


@one_device
@pytest.mark.parametrize("kind", ["branches", "static", "graph", "parallelize"])
@pytest.mark.filterwarnings("ignore:.*AccumulateGrad node's stream")
def test_another_librarys_checkpoint_gets_the_right_gradients(device, kind):
    model, results = placed(kind, [device, visible_accelerators()[-1]]), []
    for wrap in (repeated, lambda function, x: function(x)):
        torch.manual_seed(1)
        model.zero_grad()
        x = torch.randn(16, 4, requires_grad=True)
        wrap(model, wrap(model, x)).pow(2).mean().backward()
        results.append(copy.deepcopy((x.grad, state_of(model), torch.rand(2, device=device))))
    assert_close(*results)


@one_device
def test_one_whose_repeats_cannot_be_told_apart_is_an_error(device):
    model = placed("branches", [device, device])
    with pytest.raises(RuntimeError, match="checkpoint inside each branch"):
        repeated(partial(twice, model), torch.ones(2, 4, requires_grad=True)).sum().backward()


class Dropping(nn.Linear):
    def forward(self, x):
        return torch.dropout(x, 0.5, True)


def masks_from(kind, static):
    """Return a function from a tensor to its dropout by each of four like parts."""
    parts = [Dropping(1, 1) for _ in range(4)]
    if kind == "trainer":
        loss = lambda model, x: (model.weight.sum(), model(x))  # noqa: E731
        trainer = ParallelTrainer(parts, ADAM, loss, devices="auto", static=static)
        return lambda x: trainer.step(x)[1]
    if kind == "graph":
        nodes = {str(index): Node(part, "x") for index, part in enumerate(parts)}
        return BranchGraph(nodes, inputs=["x"], outputs=list(nodes), devices="auto", static=static)
    return ParallelBranches(parts, "auto", static=static)


@two_devices
@pytest.mark.parametrize("kind", ["branches", "graph", "trainer"])
def test_like_parts_draw_independently_and_repeat_under_one_seed(device, static, kind):
    masks, x, results = masks_from(kind, static), torch.ones(64, device=device), []
    for number in (0, 0, 0, 1):
        torch.manual_seed(number)
        results.append([tuple(mask.tolist()) for _ in range(6) for mask in masks(x)])
    assert len({*results[2], *results[3]}) == 2 * 6 * 4
    assert results[1] == results[2]


@two_devices
def test_the_chains_of_a_parallelized_model_draw_independently(device):
    model = Apply(lambda self, x: (self.a(x * self.a.bias), self.b(x * self.b.bias)))
    model.a, model.b = Dropping(1, 1), Dropping(1, 1)
    model = parallelize(model, devices=dict(zip("ab", visible_accelerators(), strict=False)))
    for _ in range(4):
        torch.manual_seed(0)
        first, second = model(torch.ones(64, device=device))
        assert not torch.equal(first == 0, second == 0)


@two_devices
@pytest.mark.parametrize("how", ["compiled", "transformed"])
def test_the_plain_loop_that_stands_in_draws_independently_too(device, how):
    model = ParallelBranches([nn.Dropout(), nn.Dropout()], visible_accelerators()[:2])
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    run = compiled if how == "compiled" else lambda x: torch.func.vjp(model, x)[0]
    runs = [(torch.manual_seed(0), run(torch.ones(64, device=device)))[1] for _ in range(3)]
    assert not torch.equal(*runs[0])
    assert_close(runs[1:], runs[:2])


@one_device
def test_the_seed_of_a_device_that_works_alone_is_kept(device):
    last = visible_accelerators()[-1]
    models = pair([mlp(nn.Dropout()), mlp(nn.Dropout())], last)
    outputs = [(torch.manual_seed(0), model(torch.ones(8, 4, device=last)))[1] for model in models]
    assert_close(*outputs)


# Placement


class Noting(nn.Linear):
    """Keeps a note of its device, as Lightning's modules do."""

    device = CPU

    def to(self, device):
        self.device = torch.device(device)
        return super().to(device)

    def forward(self, x):
        return super().forward(x) + torch.ones(4, device=self.device)


@one_device
@pytest.mark.parametrize("kind", ["branches", "graph", "parallelize", "trainer"])
@pytest.mark.filterwarnings("ignore::branchpar.FallbackWarning")
def test_a_branch_that_overrides_to_is_told_where_it_is(kind):
    last, branch, x = visible_accelerators()[-1], Noting(4, 4), torch.ones(1, 4)
    expected = branch(x)
    if kind == "trainer":
        model = ParallelTrainer([branch], ADAM, nn.MSELoss(), devices=last)
        assert_close(model.predict(x)[0].cpu(), expected)
        return
    nodes = {"a": Node(branch, "x")}
    model = {
        "branches": lambda: ParallelBranches([branch], last, merge="sum"),
        "graph": lambda: BranchGraph(nodes, inputs="x", outputs="a", devices=last),
        "parallelize": lambda: parallelize(nn.Sequential(branch), devices={"0": last}),
    }[kind]()
    for move, place in [(None, last), (CPU, CPU), (visible_accelerators()[0], last)]:
        nn.Sequential(model).to(move)
        assert branch.device == place
        assert_close(model(x), expected)


class Weighted(nn.CrossEntropyLoss):
    def forward(self, scores, target):
        return self.scale * super().forward(scores, target)


@two_devices
@pytest.mark.filterwarnings("ignore:.*has a hook")
def test_a_criterions_changes_reach_every_device(static):
    criterion, devices = Weighted(torch.ones(4)), visible_accelerators()[:2]
    models, criterion.scale = [mlp() for _ in range(4)], 1.0
    frozen = partial(torch.optim.SGD, lr=0)
    trainer = ParallelTrainer(models, frozen, criterion, devices=devices, static=static)
    x, y = torch.randn(8, 4), torch.arange(8) % 4
    changes = [
        lambda: None,
        lambda: criterion.weight[0].fill_(5),
        lambda: criterion.weight.data[1].fill_(3),
        lambda: setattr(criterion, "weight", criterion.weight.flip(0)),
        lambda: setattr(criterion, "scale", 2.0),
        lambda: setattr(criterion, "weight", None),
        lambda: criterion.register_forward_hook(lambda module, args, loss: loss + 1),
    ]
    for change in changes:
        change()
        reference = copy.deepcopy(criterion).cpu()
        expected = torch.stack([reference(copy.deepcopy(m).cpu()(x), y) for m in models]).detach()
        for _ in range(6):
            assert_close(trainer.step(x, y).cpu(), expected)


class Scaled(nn.MSELoss):
    """Has a buffer, so that it is copied, and holds its scale as a plain attribute."""

    def __init__(self, way):
        super().__init__()
        self.register_buffer("unused", torch.ones(1))
        self.way, self.scale, self.scales = way, torch.ones(4), {"a": torch.ones(4)}

    def _apply(self, function):
        if self.way == "moved along":
            self.scale = function(self.scale)
        return super()._apply(function)

    def forward(self, output, target):
        if self.way == "moved when called":
            self.scale = self.scale.to(output.device)
        scale = self.scale.to(output.device) * self.scales["a"].to(output.device)
        return super().forward(scale * output, target)


@two_devices
@pytest.mark.filterwarnings("ignore::branchpar.FallbackWarning")
@pytest.mark.parametrize("way", ["left", "moved along", "moved when called"])
def test_edits_to_a_criterions_plain_tensors_reach_every_device(way, static):
    criterion, models, (x, y) = Scaled(way), [mlp(), mlp()], torch.randn(2, 8, 4)
    outputs, devices = [model(x).detach() for model in models], visible_accelerators()[:2]
    frozen = partial(torch.optim.SGD, lr=0)
    trainer = ParallelTrainer(models, frozen, criterion, devices=devices, static=static)
    changes = [
        lambda: None,
        lambda: criterion.scale[0].fill_(5),
        lambda: criterion.scales["a"].data[1].fill_(3),
        lambda: criterion.scales.update(a=torch.arange(4.0)),
        lambda: setattr(criterion, "scale", criterion.scale.flip(0)),
    ]
    for change in changes:
        change()
        scale = criterion.scale.cpu() * criterion.scales["a"]
        expected = torch.stack([(scale * output - y).square().mean() for output in outputs])
        for _ in range(5):
            assert_close(trainer.step(x, y).cpu(), expected)


class Centred(nn.CrossEntropyLoss):
    """Subtracts a running mean, which it keeps in one of several ways."""

    def __init__(self, way):
        super().__init__(torch.ones(4))
        self.way, self.calls = way, 0
        self.register_buffer("centre", torch.zeros(4))

    def forward(self, scores, target):
        mean = scores.detach().mean(0)
        if self.way == "assigned":
            self.centre = self.centre.lerp(mean, 0.5)
        elif self.way == "created":
            self.plain = getattr(self, "plain", mean).lerp(mean, 0.5)
        elif self.way == "counted":
            self.calls += 1
        else:
            (self.centre.data if self.way == "through data" else self.centre).lerp_(mean, 0.5)
        centre = getattr(self, "plain", self.centre).clone()
        return super().forward(scores - centre, target) + self.calls


@two_devices
@pytest.mark.filterwarnings("ignore::branchpar.FallbackWarning")
@pytest.mark.parametrize("way", ["assigned", "created", "counted", "in place", "through data"])
@pytest.mark.parametrize("first", [0, 1])
def test_a_criterion_that_changes_itself_gives_the_loops_losses(way, first, static):
    criterion, reference, models = Centred(way), Centred(way), [mlp(), mlp()]
    x, y = torch.randn(8, 4), torch.arange(8) % 4
    outputs, devices = [model(x).detach() for model in models], visible_accelerators()[:2]
    frozen = partial(torch.optim.SGD, lr=0)
    trainer = ParallelTrainer(models, frozen, criterion, devices=devices, static=static)
    for step in range(7):
        chosen = range(0 if step else first, 2)  # The copy may be the first to change.
        trainer.active = [index in chosen for index in range(2)]
        expected = torch.stack([reference(outputs[index], y) for index in chosen])
        assert_close(trainer.step(x, y).cpu()[chosen.start :], expected)
    assert_close(criterion.centre.cpu(), reference.centre)
    loaded = ParallelTrainer([mlp(), mlp()], frozen, fresh := Centred(way), devices=devices[0])
    loaded.load_state_dict(trainer.state_dict())
    assert_close(fresh.centre.cpu(), reference.centre)


class Perceptual(nn.Module):
    """Reaches its frozen layers through a list, a hook and a bound method, and notes its loss."""

    def __init__(self):
        super().__init__()
        self.net = mlp().requires_grad_(False)
        self.net[0].register_forward_hook(self.keep)
        self.taps, self.distance = [self.net[0]], self.squared

    def keep(self, module, args, output):
        self.features = output

    def squared(self, output, target):
        self.net(output)
        return (self.features - self.taps[0](target)).square().mean()

    def forward(self, output, target):
        self.latest = (loss := self.distance(output, target)).detach()
        return loss


@two_devices
@pytest.mark.filterwarnings("ignore::branchpar.FallbackWarning")
def test_a_criterions_copy_refers_to_its_own_parts(static):
    criterion, models, (x, y) = Perceptual(), [mlp(), mlp()], torch.randn(2, 8, 4)
    expected = torch.stack([criterion(model(x), y) for model in models]).detach()
    frozen = partial(torch.optim.SGD, lr=0)
    devices = visible_accelerators()[:2]
    trainer = ParallelTrainer(models, frozen, criterion, devices=devices, static=static)
    for _ in range(6):
        assert_close(trainer.step(x, y).cpu(), expected)


@one_device
def test_auto_places_a_branch_that_is_partly_on_the_cpu(device):
    branch, x = mlp(), torch.ones(2, 4)
    expected = branch(x)
    branch[0].to(device)
    assert_close(ParallelBranches([branch], "auto")(x)[0], expected)


class Halved(nn.Module):
    def __init__(self, first, second):
        super().__init__()
        self.a, self.b = nn.Linear(4, 4).to(first), nn.Linear(4, 4).to(second)

    def forward(self, x):
        return self.b(self.a(x.to(self.a.weight.device)).to(self.b.weight.device))


@two_devices
@pytest.mark.parametrize("kind", ["branches", "graph", "trainer"])
def test_branches_that_are_spread_by_hand_are_reported_and_left_so(device, kind):
    first, second = visible_accelerators()[:2]
    parts, x = [Halved(first, second), Halved(second, first)], torch.ones(2, 4, device=device)
    expected = [part(x).detach().cpu() for part in parts]
    if kind == "trainer":
        model = ParallelTrainer(parts, ADAM, nn.MSELoss(), devices="auto")
    elif kind == "graph":
        nodes = {str(index): Node(part, "x") for index, part in enumerate(parts)}
        model = BranchGraph(nodes, inputs=["x"], outputs=list(nodes), devices="auto")
    else:
        model = ParallelBranches(parts, "auto")
    assert_close([own.cpu() for own in getattr(model, "predict", model)(x)], expected)
    assert [part.b.weight.device for part in parts] == [second, first]
    notes = " ".join(section(model)["notes"])
    assert " on 2 " in section(model)["headline"] and "CPU" not in notes and "auto" not in notes
    assert f"0 is spread over {first} and {second}" in notes


@one_device
@pytest.mark.parametrize("merge", ["sum", None])
@pytest.mark.parametrize("count", [1, 2])
def test_static_branches_inside_a_static_trainer_make_one_replay(device, merge, count):
    def model():
        branches = ParallelBranches([mlp(), mlp(nn.ReLU(inplace=True))], merge=merge, static=True)
        return net(branches, *[] if merge else [Apply(lambda self, xs: self.linear(sum(xs)))])

    both = Both([model() for _ in range(count)], device).run(8)
    assert both.runs_as == [alone(device) if count == 1 else "fused"] * count
    assert "one CUDA graph" in both.notes


# Contexts


def work_on(device):
    """Use every entry point, with all tensors on one device, which is never made current."""
    x, y = torch.randn(4, 4).to(device), torch.randn(4, 1).to(device)
    for options in ({}, {"strategy": "streams"}, {"strategy": "threads"}, {"static": True}):
        nodes = {"a": Node(mlp(), "x"), "b": Node(mlp(), "x"), "c": Node(torch.add, "a", "b")}
        for model in (
            ParallelBranches([mlp(), mlp()], device, merge="sum", **options),
            BranchGraph(nodes, inputs=["x"], outputs="c", devices=device, **options),
            parallelize(Two().to(device), **options),
        ):
            step = partial(train, model, ADAM(model.parameters()))
            for call in [step] * 6 + [CapturedStep(step)] * 6 * (not options):
                call(x)
    profile(model, x, steps=1)
    trainer = ParallelTrainer([*nets(2), net()], ADAM, squared_error, devices=device, static=True)
    for _ in range(7):
        trainer.step(x, y)
    least_squares(
        decay, START, (T.to(device), Each(curves(2).to(device))), max_steps=8, devices=device
    )


@two_devices
def test_work_on_the_second_device_opens_no_context_on_the_first(device):
    if device.type == "cuda":
        code = "import torch; from tests.branches.test_devices import work_on; "
        code += "work_on(torch.device('cuda:1')); print(torch._C._cuda_hasPrimaryContext(0))"
        assert run(sys.executable, "-c", code).split()[-1] == "False"
        return
    from tests import simulator

    torch.ones(1, device=device, requires_grad=True).sum().backward()  # Its threads start.
    simulator.take_contexts()
    work_on(visible_accelerators()[1])
    assert simulator.take_contexts() == {1}


@two_devices
def test_the_device_that_the_group_is_bound_to_is_used(alone, monkeypatch):
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    dist.group.WORLD.bound_device_id = second = visible_accelerators()[1]
    assert ParallelBranches([mlp(), mlp()], "auto").devices == [str(second)] * 2
    trainer = ParallelTrainer(nets(2), ADAM, squared_error, devices="auto", shard=dist.group.WORLD)
    assert trainer.devices == [str(second)] * 2


# Calls that follow one another


class Order:
    """Tells whether work had to wait for some earlier work, which on a GPU takes a second."""

    def __init__(self, device):
        self.is_real, self.is_on, self.marks = device.type == "cuda", False, {}

    def mark(self, name, device, *, is_slow=False):
        if self.is_on and name not in self.marks and self.is_real:
            with torch.cuda.device(device):
                torch.cuda._sleep(2_000_000_000 * is_slow)
                self.marks[name] = torch.cuda.current_stream().record_event()
        elif self.is_on and name not in self.marks:
            from tests import simulator

            self.marks[name] = simulator.mark(name, device)

    def waited(self):
        if not self.is_real:
            return self.marks["early"].precedes(self.marks["late"])
        self.marks["late"].synchronize()
        return self.marks["early"].query()


@two_devices
@pytest.mark.parametrize("shares_a_mask", [False, True])
@pytest.mark.parametrize("needs_grad", [False, True])
def test_a_call_does_not_wait_for_the_last_stage_of_the_one_before(
    device, shares_a_mask, needs_grad
):
    def first(self, x, mask):
        if "early" in order.marks:
            order.mark("late", x.device)
        return self.linear(x) * mask

    def second(self, x, mask=1):
        order.mark("early", x.device, is_slow=True)
        return self.linear(x) * mask

    order, devices = Order(device), visible_accelerators()[:2]
    nodes = {
        "a": Node(Apply(first), "x", "mask"),
        "b": Node(Apply(second), "a", *["mask"] * shares_a_mask),
    }
    graph = BranchGraph(nodes, inputs=["x", "mask"], outputs="b", devices=devices, home=devices[1])
    x = torch.ones(2, 4, device=device)
    mask = torch.ones(2, 4, device=device, requires_grad=needs_grad) * 2
    for order.is_on in (False, False, False, True, True):
        y = graph(x, mask)
    assert not order.waited()
    y.sum().backward()
    hidden = (graph["a"].linear(x) * 2).to(devices[1])
    assert_close(y, graph["b"].linear(hidden) * (2 if shares_a_mask else 1))
    assert section(graph)["headline"].startswith("2 nodes on 2")


@two_devices
def test_a_solvers_copies_do_not_wait_behind_the_first_devices_work(device, monkeypatch):
    def step(self, batch, steps, real=Stepper.__call__):
        is_home = batch.rows.device == device
        order.mark("early" if is_home else "late", batch.rows.device, is_slow=is_home)
        if not is_home and not answers:
            answers.append(order.waited())
        return real(self, batch, steps)

    order, answers, ys = Order(device), [], curves(4)
    # With more than the first evaluation, the first device's queue would fill.
    solve = partial(
        least_squares, decay, torch.tensor(START, dtype=T.dtype).to(device), max_steps=0
    )
    data, devices = (T.to(device), Each(ys.to(device))), visible_accelerators()[:2]
    solve(data, devices=devices)  # Loading a kernel waits for all virtual GPUs.
    order.is_on = True
    monkeypatch.setattr(Stepper, "__call__", step)
    found = solve(data, devices=devices)
    assert answers == [False]
    monkeypatch.undo()
    assert_close(found.x.cpu(), solve((T, Each(ys)), devices="cpu").x.cpu())
