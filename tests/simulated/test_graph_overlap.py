"""Nodes without a path between them are not ordered, unless they share a lane.

conftest.py also fails each of these tests on a race or an early reuse of memory.
"""

from itertools import combinations

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from branchpar import BranchGraph, Node, parallelize
from tests import simulator
from tests.graphs import FIVE
from tests.loop import section
from tests.simulated.test_overlap import HOME, Probe, any_ordered
from tests.simulator import kernels


class Summing(Probe):
    def forward(self, *parts):
        return super().forward(sum(parts))


@st.composite
def wirings(draw):
    return [
        (
            draw(st.lists(st.integers(0, max(0, i - 1)), max_size=min(i, 3), unique=True)),
            draw(st.integers(0, 3)),
        )
        for i in range(draw(st.integers(2, 8)))
    ]


@given(wirings(), st.booleans())
def test_random_graphs(wiring, is_auto):
    probes, above = [Summing() for _ in wiring], []
    for needs, _ in wiring:
        above.append(set(needs).union(*(above[need] for need in needs)))
    nodes = {
        f"n{i}": Node(probes[i], *[f"n{n}" for n in needs] or "x")
        for i, (needs, _) in enumerate(wiring)
    }
    devices = "auto" if is_auto else [f"sim:{number}" for _, number in wiring]
    graph = BranchGraph(
        nodes, inputs=["x"], outputs=list(nodes), devices=devices, strategy="streams"
    )
    for _ in range(2):
        sum(graph(torch.ones(2, device=HOME, requires_grad=True))).sum().backward()
    for first, second in combinations(range(len(wiring)), 2):
        assert any_ordered([probes[first], probes[second]], "forward") == (first in above[second])


@pytest.mark.parametrize("devices", ["auto", "sim:1"])
def test_five_models_overlap_in_both_directions(devices):
    nodes = {name: Node(Summing(), *sources) for name, sources in FIVE.items()}
    graph = BranchGraph(nodes, inputs=["x"], outputs="f", devices=devices, strategy="streams")
    for _ in range(3):
        graph(torch.ones(2, device=HOME, requires_grad=True) * 1).sum().backward()
    for pair in ("ab", "cd"):
        for phase in ("forward", "backward"):
            assert not any_ordered([graph[name] for name in pair], phase)


@pytest.fixture
def launches(monkeypatch):
    """Marks around every matrix product, which needs no code in the model, and the copies."""
    found, launch = {"addmm": [], "peer_copy": []}, kernels.launch

    def noting(name, lane, reads=(), writes=()):
        launch(name, lane, reads=reads, writes=writes)
        if (kind := name.split(".")[0]) in found:
            found[kind].append(simulator.mark(kind, writes[0].device))

    monkeypatch.setattr(kernels, "launch", noting)
    with kernels.all_in_python():
        yield found


def test_a_value_goes_to_each_device_once(launches):
    nodes = {"a": Node(nn.Tanh(), "x")} | {name: Node(nn.Tanh(), "a") for name in "bcd"}
    graph = BranchGraph(nodes, inputs=["x"], outputs=list("bcd"), devices=[0, 1, 1, 2], home="cpu")
    for _ in range(2):
        launches["peer_copy"].clear()
        graph(torch.ones(2, device=HOME))
    assert len(launches["peer_copy"]) == 2


class ByHand(nn.Module):
    """Each branch is copied in, run and copied out before the next, which serialises them."""

    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(nn.Linear(4, 4).to(f"sim:{index}") for index in range(3))

    def forward(self, x):
        return sum([b(x.to(b.weight.device)).to("sim:0") for b in self.branches])


class Towers(nn.ModuleList):
    def forward(self, x):
        return sum([tower(x if x.requires_grad else x.view(2, 4)) for tower in self])


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("strategy", ["auto", "sequential"])
def test_inputs_reach_spread_towers_before_any_runs(launches, mode, strategy):
    towers = Towers(nn.Linear(4, 4) for _ in range(3))
    net = parallelize(towers, devices="auto", strategy=strategy)
    for _ in range(2):
        launches["addmm"].clear()
        with mode():
            net(torch.ones(2, 4, device=HOME, requires_grad=True) * 1)
    ordered = [simulator.ordered(*pair) for pair in combinations(launches["addmm"], 2)]
    assert any(ordered) == (strategy == "sequential")


def test_hand_written_copies_come_out_overlapped_with_static(monkeypatch):
    model, replayed, replay = ByHand(), [], simulator.Graph.replay
    monkeypatch.setattr(simulator.Graph, "replay", lambda g: replayed.append(g) or replay(g))
    assert "use static=True" in " ".join(section(parallelize(model))["notes"])
    net = parallelize(model, static=True)
    for _ in range(7):
        with torch.no_grad():
            net(torch.ones(2, 4, device=HOME))
    products = [kernel for kernel in replayed[-1].kernels if kernel.name.startswith("addmm")]
    assert [simulator.ordered(*pair) for pair in combinations(products, 2)] == [False] * 3
