"""PyTorch's tools and its neighbours, around branches and around the plain loop.

Hooks, second derivatives, nesting and checkpoints are in test_loop_equivalence.py too.
"""

import copy
import io
import pickle
import threading
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from branchpar import (
    Args,
    BranchGraph,
    CapturedStep,
    Each,
    Node,
    ParallelBranches,
    ParallelTrainer,
    parallelize,
    profile,
)
from tests.loop import (
    CALLS,
    Apply,
    assert_acts_alike,
    assert_close,
    loss_of,
    mlp,
    pair,
    runs_as,
    state_of,
    training,
)

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
real = pytest.mark.real_devices


class Joined(nn.ModuleList):
    def forward(self, x):
        return torch.cat([branch(x) for branch in self], 1)


@pytest.fixture(params=["branches", "graph", "parallelized"])
def build(request, static, device):
    """Return a maker of a model with a trunk and branches, all with the loop's state-dict keys."""

    def middle(branches, place):
        if request.param == "branches":
            return ParallelBranches(branches, place, merge="cat", static=static)
        if request.param == "parallelized":
            return parallelize(Joined(branches), devices=place, static=static)
        nodes = {str(index): Node(branch, "x") for index, branch in enumerate(branches)}
        nodes["cat"] = Node(cat, *nodes)
        return BranchGraph(nodes, inputs=["x"], outputs="cat", devices=place, static=static)

    def make(place=device, norm=nn.BatchNorm1d):
        trunk, branches = nn.Linear(4, 4), [mlp(norm(4)), mlp()]
        loop = copy.deepcopy(nn.Sequential(trunk, Joined(branches)))
        models = nn.Sequential(trunk, middle(branches, place)), loop
        return models if trunk.weight.is_meta else [model.to(device) for model in models]

    return make


def cat(*outputs):
    return torch.cat(outputs, 1)


def warm(models, device):
    assert_acts_alike(*models, training(device, (6, 4)), rtol=1e-4, atol=1e-5)
    return models


@pytest.mark.parametrize("tool", ["grad", "vmap", "functional_call", "reentrant", "checkpoint"])
def test_transforms_and_checkpoints_after_a_warm_up(build, tool, device):
    def scenario(module):
        module.zero_grad()
        x = torch.randn(3, 4).to(device).requires_grad_()
        if tool == "grad":
            weights = {name: p.detach() for name, p in module.named_parameters()}
            return torch.func.grad(lambda w: torch.func.functional_call(module, w, x).sum())(
                weights
            )
        if tool == "vmap":
            y = torch.func.vmap(module)(x[:, None])
        elif tool == "functional_call":
            y = torch.func.functional_call(
                module, {n: 2 * p for n, p in module.named_parameters()}, x
            )
        else:
            y = checkpoint(module, x, use_reentrant=tool == "reentrant")
        y.square().sum().backward()
        return y, x.grad

    models = warm(build(norm=nn.Identity), device)
    assert_acts_alike(*models, scenario, calls=2 if tool != "functional_call" else CALLS)


@real
@pytest.mark.parametrize("how", ["deepcopy", "pickle", "torch.save"])
def test_a_copy_after_some_calls_is_independent(build, how, device):
    def duplicate(module):
        if how != "torch.save":
            return (
                copy.deepcopy(module) if how == "deepcopy" else pickle.loads(pickle.dumps(module))
            )
        torch.save(module, file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()), weights_only=False)

    models = warm(build(), device)
    warm(list(map(duplicate, models)), device)
    warm(models, device)


@real
def test_two_threads_call_one_model(build, device):
    model, loop = (own.eval() for own in build())
    inputs, found = torch.randn(2, 20, 3, 4).to(device), {}

    def work(number):
        with torch.no_grad():
            found[number] = [model(x) for x in inputs[number]]

    threads = [threading.Thread(target=work, args=(number,)) for number in range(2)]
    for method in ("start", "join"):
        for thread in threads:
            getattr(thread, method)()
    assert_close(found, {number: [loop(x) for x in inputs[number]] for number in range(2)})


@real
def test_compiling_the_parent(build, device):
    model, loop = warm(build(), device)
    torch.compiler.reset()
    model.compile(fullgraph=True, backend="aot_eager")
    warm((model, loop), device)


@real
@pytest.mark.parametrize("strategy", ["auto", "threads"])
def test_compiling_single_branches(static, strategy, device):
    torch.compiler.reset()
    model, loop = pair([mlp(), mlp(), mlp()], device, "cat", static=static, strategy=strategy)
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    model[0].compile(backend=backend)
    model[1], loop[1] = (torch.compile(own[1], backend=backend) for own in (model, loop))
    assert_acts_alike(model, loop, training(device), calls=18, rtol=1e-4, atol=1e-5)


@real
@pytest.mark.filterwarnings("ignore::branchpar.FallbackWarning", "ignore:.*global hooks")
@pytest.mark.parametrize("tool", ["static", "CapturedStep", "trainer", "parallelize", "profile"])
def test_code_that_was_watched_stays_compiled(tool, device):
    def counting(graph, _):
        return lambda *args: calls.append(1) or graph(*args)

    torch.compiler.reset()
    calls, x = [], torch.randn(3, 4).to(device)
    branches = [Apply(lambda self, x: self.linear(x).tanh()).to(device), mlp().to(device)]
    branches[0].compile(backend=counting, fullgraph=True)
    model = ParallelBranches(branches, merge="cat", static=tool == "static")
    trainer = ParallelTrainer(branches, torch.optim.SGD, nn.MSELoss(), static=True)
    use = {
        "static": model,
        "CapturedStep": CapturedStep(torch.no_grad()(lambda x: model(x))),
        "trainer": lambda x: trainer.step(x, x),
        "parallelize": parallelize(Joined(branches), strategy="threads"),
        "profile": partial(profile, model, steps=1),
    }[tool]
    for _ in range(2 if tool == "profile" else CALLS):
        use(x)
    calls.clear()
    branches[0](x)
    assert calls == [1]


@real
@pytest.mark.parametrize("strict", [False, True])
def test_the_exported_program_is_the_plain_loop(build, strict, device):
    model, loop = (own.eval() for own in warm(build(), device))
    x, shapes = torch.randn(5, 4).to(device), ({0: torch.export.Dim("batch")},)
    programs = [
        torch.export.export(own, (x,), dynamic_shapes=shapes, strict=strict)
        for own in (model, loop)
    ]
    ours, theirs = (
        [n.target for n in own.graph.nodes if n.op == "call_function" and "clone" not in n.name]
        for own in programs
    )
    assert ours == theirs and programs[0].state_dict.keys() == programs[1].state_dict.keys()
    assert_close(programs[0].module()(x[:3]), loop(x[:3]))
    warm((model.train(), loop.train()), device)


def test_mixed_precision_with_accumulation_and_clipping(placement, static, device):
    if device.type == "sim" and placement != ["sim:1", "sim:2", "sim:3"]:
        pytest.skip("one placement is enough where autocast casts nothing")
    model, loop = pair([mlp(), mlp(), mlp()], placement, "cat", static=static)
    # Torch's scaler serves devices of one type.
    scales = len({torch.device(own).type for own in placement}) == 1 and device.type != "sim"
    kind, tools = torch.device(placement[0]).type, {}
    for module in (model, loop):
        scaler = torch.amp.GradScaler(kind, 2.0**18, growth_interval=2, enabled=scales)
        tools[module] = scaler, torch.optim.SGD(module.parameters(), 0.1, 0.9)

    def step(module):
        scaler, optimizer = tools[module]
        optimizer.zero_grad()
        for _ in range(2):
            with torch.autocast(kind, torch.float16):
                y = module(torch.randn(3, 4).to(placement[0]))
            scaler.scale(loss_of(y) * 9).backward()
        scaler.unscale_(optimizer)
        norm = nn.utils.clip_grad_norm_(module.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
        return y, norm.nan_to_num(0, 0), scaler.get_scale()

    assert_acts_alike(model, loop, step, calls=8, rtol=2e-3, atol=1e-4, equal_nan=True)
    assert tools[model][0].get_scale() < 2.0**18


@real
def test_safetensors(build, device, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    (model, loop), others = warm(build(), device), warm(build(), device)
    safetensors.save_model(model, tmp_path / "model.safetensors")
    for other in others:
        safetensors.load_model(other, tmp_path / "model.safetensors")
    assert_close(*(state_of(own)["state"] for own in (others[0], loop)), rtol=1e-4, atol=1e-5)
    warm(others, device)


def test_built_on_meta_and_made_by_to_empty(build, device):
    with torch.device("meta"):
        model, _ = build()
    loop = build()[1]
    model.to_empty(device=device).load_state_dict(loop.state_dict())
    warm((model, loop), device)


@pytest.mark.accelerators(3)
def test_to_empty_keeps_the_placement(static):
    with torch.device("meta"):
        model = ParallelBranches([mlp(), mlp()], [1, 2], static=static)
    assert [own[-1] for own in model.to_empty(device=0).devices] == ["1", "2"]


@real
@pytest.mark.filterwarnings("ignore:.*(num_workers|GPU available|LeafSpec)")
def test_lightning(static, device):
    pytest.importorskip("lightning")
    from examples.lightning_trainer import fit, towers

    branches = towers()
    loop, expected = fit(Joined(copy.deepcopy(branches)))
    model, error = fit(ParallelBranches(branches, "auto", merge="cat", static=static))
    assert error == pytest.approx(expected, rel=1e-3) and error < 0.1
    torch.testing.assert_close(model.state_dict(), loop.state_dict(), rtol=1e-3, atol=1e-4)


@real
def test_hugging_face_encoders(static, device):
    pytest.importorskip("transformers")
    from examples import two_towers

    encoders = {name: own.to(device) for name, own in two_towers.make_towers().items()}
    loop, model = nn.ModuleDict(copy.deepcopy(encoders)), ParallelBranches(encoders, static=static)

    def step(module):
        module.zero_grad()
        tokens, pixels = two_towers.tokenise(["a one", "the digit two"]), torch.randn(2, 1, 8, 8)
        tokens, pixels = {name: own.to(device) for name, own in tokens.items()}, pixels.to(device)
        if module is loop:
            outputs = {"image": loop["image"](pixel_values=pixels), "text": loop["text"](**tokens)}
        else:
            outputs = model(Each({"text": Args(**tokens), "image": Args(pixel_values=pixels)}))
        two_towers.similarity(*(own.pooler_output for own in outputs.values())).pow(
            2
        ).mean().backward()
        kinds.append([(type(own), list(own)) for own in outputs.values()])
        return [(own.last_hidden_state, own[1]) for own in outputs.values()]

    kinds = []
    assert_acts_alike(model, loop, step, rtol=1e-4, atol=1e-4)
    assert all(own == kinds[0] for own in kinds)
    assert set(runs_as(model)) == {"replay" if static and device.type != "cpu" else "eager"}
