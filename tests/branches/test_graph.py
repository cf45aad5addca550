"""BranchGraph against a loop in topological order."""

import copy
import io
import sys
import warnings
import weakref
from collections import namedtuple
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from torch import nn

from branchpar import BranchGraph, CapturedStep, FallbackWarning, Node, describe
from branchpar.core.placement import CPU, visible_accelerators
from branchpar.core.runtime.streams import can_capture
from tests.graphs import FIVE, Joined, build, five, specs
from tests.loop import (
    CALLS,
    Apply,
    assert_acts_alike,
    assert_close,
    mlp,
    runs_as,
    section,
    training,
)


def states(graph):
    return [state for state in runs_as(graph) if state != "input"]


@settings(max_examples=10)
@given(spec=specs())
@pytest.mark.parametrize("spread", [False, True], ids=["one device", "all devices"])
def test_random_graphs(options, spread, device, spec):
    devices = [*visible_accelerators(), CPU] if spread else [device]
    graph, loop = build(spec, devices, **options)
    calls = 6 if options.get("static") and device != CPU else 2
    assert_acts_alike(graph, loop, training(device, (5, 4)), calls, rtol=1e-3, atol=1e-4)


def test_five_models(options, device):
    graph, loop = five(devices="auto", **options)
    assert_acts_alike(graph, loop, training(device))
    assert list(graph.state_dict()) == list(loop.state_dict())
    assert set(states(graph)) == {
        "replay" if options.get("static") and can_capture(device) else "eager"
    }
    with torch.inference_mode():
        assert_acts_alike(graph, loop, lambda net: net(torch.randn(3, 4).to(device)))


@pytest.mark.accelerators(2)
def test_auto_parts_nodes_that_can_overlap_and_keeps_chains():
    first, second = map(str, visible_accelerators()[:2])
    assert list(five(devices="auto")[0].devices.values()) == [first, second, first, second, first]
    nodes = {"a": Node(mlp(), "x"), "b": Node(mlp(), "x"), "b2": Node(torch.sin, "b")}
    nodes |= {"b3": Node(mlp(), "b2"), "a2": Node(mlp(), "a")}
    graph = BranchGraph(nodes, inputs=["x"], outputs=["a2", "b3"], devices="auto")
    assert list(graph.devices.values()) == [first, second, second, second, first]


@pytest.mark.parametrize("several", [False, True], ids=["one optimizer", "several"])
def test_inside_a_captured_step(device, several):
    def stepper(net, wrap):
        groups = [module.parameters() for module in net.values()] if several else [net.parameters()]
        optimizers = [torch.optim.Adam(group, 0.01) for group in groups]

        def step(x):
            net.zero_grad()
            (loss := net(x).square().mean()).backward()
            for optimizer in optimizers:
                optimizer.step()
            return loss.detach()

        return wrap(step, optimizers)

    graph, loop = five(devices=device)
    steps = {graph: stepper(graph, CapturedStep), loop: stepper(loop, lambda step, _: step)}
    assert_acts_alike(graph, loop, lambda net: steps[net](torch.randn(3, 4).to(device)), 18)
    if can_capture(device):
        assert section(steps[graph])["headline"] == "replay, 1 recording"
        lanes = [row["lane"] for row in section(graph)["branches"][1:]]
        assert lanes == [f"stream {lane}" for lane in (0, 1, 0, 1, 0)]


def test_names_parts_and_any_order():
    Pair = namedtuple("Pair", "logits extra")
    nodes = {
        "last": Node(lambda a, *, scale: a * scale, "pair.extra.k.-1", scale="config.scale"),
        "pair": Node(lambda x: Pair(x + 1, {"k": [x, 2 * x], 3: -x}), "x"),
    }
    outputs = ["last", "pair.logits", "pair.1.3", "x"]
    graph, x = BranchGraph(nodes, inputs=["x", "config"], outputs=outputs), torch.ones(1)
    for result in (graph(x, {"scale": 5}), graph(config={"scale": 5}, x=x)):
        assert [value.item() for value in result] == [10, 2, -1, 1]
    with pytest.raises(
        LookupError, match=r"'config\.scale' selects 'scale' from a dict with the keys"
    ):
        graph(x, {"size": 5})
    with pytest.raises(TypeError, match=r"takes \['x', 'config'\], but got 1 by position"):
        graph(x, x=x)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"nodes": {"a": Node(abs, "x", "c"), "b": Node(abs, "a"), "c": Node(abs, "b")}},
            "cycle: 'a' takes 'c' takes 'b' takes 'a'",
        ),
        ({"nodes": {"a": Node(abs, "a")}}, "cycle: 'a' takes 'a'"),
        ({"nodes": {"a": Node(abs, "y.0")}}, "node 'a' takes 'y', which is neither"),
        ({"outputs": ["a", "z"]}, "outputs names 'z'"),
        ({"nodes": {"a": Node(abs, "x"), "b": Node(abs, "a")}}, "no output needs 'b'"),
        ({"inputs": ["x", "a"]}, "'a' cannot name an input"),
        ({"nodes": {"a": nn.ReLU()}}, "node 'a' is a ReLU"),
        ({"nodes": {"train": Node(nn.ReLU(), "x")}}, "'train' cannot name a node"),
        ({"nodes": {}}, "at least one Node"),
        ({"devices": {"b": "cpu"}}, "devices has the names"),
        ({"devices": "cuda:99"}, "node 'a' is assigned to cuda:99"),
    ],
)
def test_a_wrong_graph_is_an_error_that_names_its_place(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        BranchGraph(**{"nodes": {"a": Node(abs, "x")}, "inputs": ["x"], "outputs": "a"} | changes)


def test_a_function_with_parameters_of_its_own_is_refused():
    layer, x = nn.Linear(4, 4), torch.ones(1, 4)
    graph = BranchGraph({"f": Node(lambda x: layer(x), "x")}, inputs=["x"], outputs="f")
    for _ in range(2):
        with (
            pytest.raises(ValueError, match="node 'f' is a function that uses a trainable"),
            torch.no_grad(),
        ):
            graph(x)
    layer.requires_grad_(False)
    assert torch.equal(graph(x), layer(x))
    passed = BranchGraph({"f": Node(torch.mul, "x", "w")}, inputs=["x", "w"], outputs="f")
    assert passed(x, nn.Parameter(x.clone())).requires_grad


@pytest.mark.filterwarnings("ignore:.*AccumulateGrad")  # The first call does not know of it yet.
def test_a_function_that_borrows_a_nodes_weights_shares_its_lane(options, device):
    class Loop(nn.ModuleDict):
        def forward(self, x):
            return self["a"](x), self["a"](2 * x)

    layer = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).to(device)
    loop, nodes = Loop({"a": copy.deepcopy(layer)}), {"a": Node(layer, "x")}
    nodes["b"] = Node(lambda x: layer(2 * x), "x")
    graph = BranchGraph(nodes, inputs=["x"], outputs=["a", "b"], **options)
    assert_acts_alike(graph, loop, training(device), rtol=1e-3, atol=1e-4)
    assert "a and b share state, so they share a lane." in section(graph)["notes"]


@pytest.mark.accelerators(1)
@pytest.mark.filterwarnings("error:.*AccumulateGrad node's stream")
@pytest.mark.parametrize("kind", ["function", "plain"])
def test_a_replayed_node_keeps_its_stream_on_calls_that_run_eagerly(kind, device):
    """Torch warns if a weight changes streams while an earlier output is alive."""
    spec = {"n0": ("plain", ["x"], 0), "n1": (kind, ["x"], 1)}
    graph, loop = build(spec, [device, CPU], static=True)

    def scenario(net):
        first = training(device)(net)  # The very first one vets the function.
        with torch.autograd.set_detect_anomaly(True):
            return first, training(device)(net)

    assert_acts_alike(graph, loop, scenario)


def test_a_backward_for_each_output(options, device):
    nodes = {"a": Node(mlp(), "x"), "b": Node(mlp(), "y")}
    graph = BranchGraph(nodes, inputs=["x", "y"], outputs=["a", "b"], devices=device, **options)
    loop = nn.ModuleDict(copy.deepcopy(dict(graph.items())))

    def scenario(net):
        leaves = [torch.randn(2, 4).to(device).requires_grad_() for _ in "xy"]
        x, y = (leaf.exp() for leaf in leaves)
        for output in graph(x, y) if net is graph else (net["a"](x), net["b"](y)):
            output.sum().backward()
        return [leaf.grad for leaf in leaves]

    assert_acts_alike(graph, loop, scenario)


def test_an_error_names_its_node(options, device):
    bad = Apply(lambda self, x: self.linear(x))
    nodes = {"a": Node(nn.Identity(), "x"), "bad": Node(bad, "a"), "c": Node(mlp(), "bad")}
    graph = BranchGraph(nodes, inputs=["x"], outputs="c", devices=device, **options)
    with pytest.raises(RuntimeError) as raised:
        graph(torch.ones(1, 3, device=device))
    assert raised.value.__notes__ == [f"Raised in node 'bad' on {device}."]
    assert graph(torch.ones(1, 4, device=device)).shape == (1, 4)


@pytest.mark.accelerators(1)
def test_a_node_that_waits_for_the_device_leaves_the_others_replayed(device):
    kinds = iter(
        [
            Joined(),
            Apply(lambda self, x: self.linear(x) * x.max().item()),
            *(Joined() for _ in "cdf"),
        ]
    )
    graph, loop = five(kinds.__next__, devices=device, static=True)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always", FallbackWarning)
        assert_acts_alike(graph, loop, training(device), 2 * CALLS)
    assert [str(w.message)[:36] for w in seen] == ["node 'b' runs eagerly: Tensor.item()"]
    assert states(graph) == ["replay", "eager", "replay", "replay", "replay"]


@pytest.mark.accelerators(2)
def test_nodes_that_move_their_own_tensors(options):
    first, second = visible_accelerators()[:2]
    split = Apply(
        lambda self, x: self.other(self.linear(x.to(first)).to(second)), other=nn.Linear(4, 4)
    )
    split.linear.to(first), split.other.to(second)
    nodes = {
        "a": Node(split, "x"),
        "b": Node(mlp().to(second), "a"),
        "c": Node(lambda b: b.to(first) * 2, "b"),
    }
    graph = BranchGraph(
        nodes | {"d": Node(mlp().to(first), "c")}, inputs=["x"], outputs="d", **options
    )
    loop = nn.ModuleDict(copy.deepcopy(dict(graph.items())))
    loop.forward = lambda x: loop["d"](loop["b"](loop["a"](x)).to(first) * 2)
    assert_acts_alike(graph, loop, training(first))


def test_values_are_freed_after_their_last_use():
    references = []

    def source(x):
        references.append(weakref.ref(value := x + 1))
        return value

    nodes = {"a": Node(source, "x"), "b": Node(torch.neg, "a"), "c": Node(torch.add, "a", "b")}
    nodes["freed"] = Node(lambda _: references[-1]() is None, "c")
    graph = BranchGraph(nodes, inputs=["x"], outputs="freed")
    assert [graph(torch.ones(1)) for _ in range(3)][1:] == [True, True]


def test_the_cpus_nodes_come_last_as_far_as_they_can(device):
    order = []

    def noting(name):
        return lambda x, *_: order.append(name) or x + 1

    wires = {"cpu": ["x"], "after": ["cpu"], "free": ["x"], "end": ["after", "free"]}
    nodes = {name: Node(noting(name), *own) for name, own in wires.items()}
    graph = BranchGraph(nodes, inputs=["x"], outputs="end", devices=[CPU, *[device] * 3])
    assert [graph(torch.zeros(1)).item() for _ in range(3)] == [3] * 3
    assert order[-4:] == (list(wires) if device == CPU else ["free", "cpu", "after", "end"])


def test_transforms_and_compilers_see_the_loop():
    graph, loop = five()
    x = torch.randn(2, 3, 4)
    assert_close(torch.vmap(graph)(x), torch.vmap(loop)(x))
    assert_close(torch.compile(graph, backend="eager", fullgraph=True)(x), loop(x))
    assert_close(torch.export.export(graph, (x,)).module()(x), loop(x))


def test_placement_survives_and_copies_work(device):
    graph, loop = five(devices={name: CPU if name == "b" else device for name in FIVE}, static=True)
    placed, x = graph.devices, torch.randn(3, 4).to(device)
    graph(x)
    assert nn.Sequential(graph).cpu().to(device)[0].devices == placed
    assert_close(copy.deepcopy(graph)(x), loop(x))
    assert set(graph.place(CPU).devices.values()) == {"cpu"}


def small_graph():
    nodes = {"a": Node(nn.Linear(2, 2), "x"), "b": Node(torch.add, "a", other="x")}
    return BranchGraph(nodes, inputs=["x"], outputs=["b"], devices="cpu", static=True)


def test_a_pickled_graph_opens():
    file, x = io.BytesIO(), torch.ones(1, 2)
    torch.save(small_graph(), file)
    file.seek(0)
    for source in (file, Path(__file__).parents[1] / "data/graph-format-1.pt"):
        graph = torch.load(source, weights_only=False)
        assert_close(graph(x), (graph["a"](x) + x,))
        assert "static=True" in repr(graph)


@pytest.mark.parametrize("strategy", ["auto", "threads"])
@pytest.mark.parametrize("shape", ["chain", "star"])
def test_the_work_is_linear_in_the_nodes(shape, strategy, device):
    def note(frame, *_):
        events.append(frame.f_globals.get("__name__", "").startswith("branchpar"))

    def calls_for(count):
        """Count the calls of our functions, since a clock would depend on the machine."""
        nodes = {
            f"n{i}": Node(nn.Identity(), f"n{i - 1}" if i and shape == "chain" else "x")
            for i in range(count)
        }
        nodes["sum"] = Node(lambda *parts: sum(parts), *nodes)
        events.clear()
        sys.setprofile(note)
        try:
            graph = BranchGraph(nodes, inputs=["x"], outputs="sum", devices="auto", **options)
            assert [graph(x).item() for _ in range(3)] == [count] * 3
        finally:
            sys.setprofile(None)
        return sum(events)

    events, options, x = [], {"strategy": strategy}, torch.ones(1, device=device)
    calls_for(2)
    assert calls_for(300) < 11 * calls_for(30)


def test_the_drawing():
    graph, _ = five(devices="cpu")
    graph(torch.ones(1, 4))
    assert str(describe(graph)).splitlines()[:12] == [
        "BranchGraph: 5 nodes on the CPU, gathered on cpu",
        "",
        "       Node  Module  Device  Lane     Runs as  Params",
        "-----------------------------------------------------",
        "o      x     input   cpu",
        "+-o    a     Joined  cpu     in line  eager        20",
        "o |    b     Joined  cpu     in line  eager        20",
        "+-+-o  c     Joined  cpu     in line  eager        20",
        "o-' |  d     Joined  cpu     in line  eager        20",
        "o---'  f     Joined  cpu     in line  eager        20",
        "-----------------------------------------------------",
        "                     cpu                          100",
    ]


@pytest.mark.parametrize("count", [3, 30])
def test_a_wide_drawing_fits_and_names_stay_text(count):
    nodes = {f"[bold]<b>{'x' * 60 * (i == 1)}{i}": Node(nn.Identity(), "x") for i in range(count)}
    nodes["sum"] = Node(lambda *parts: sum(parts), *nodes)
    report = describe(BranchGraph(nodes, inputs=["x"], outputs="sum"))
    assert max(map(len, str(report).splitlines())) <= 80
    assert "[bold]<b>0" in str(report) and "&lt;b&gt;0" in report._repr_html_()


@pytest.mark.accelerators(2)
def test_the_drawing_names_edges_that_cross_devices():
    first, second = visible_accelerators()[:2]
    assert f"a -> d: crosses once, from {first} to {second}." in str(
        describe(five(devices="auto")[0])
    )
