"""Random graphs, and the oracle for them: a loop in topological order."""

import copy

import torch
from hypothesis import strategies as st
from torch import nn

from branchpar import BranchGraph, Node


class Mixer(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.linear = kind, nn.Linear(4, 4)
        self.norm = nn.BatchNorm1d(4) if kind == "norm" else nn.Identity()

    def forward(self, first, *others, last=0):
        first = first.mul_(0.5) if self.kind == "writes" else first
        value = self.linear(self.norm(sum(others, first) + last)).tanh() * 1
        return {"value": value, "parts": (value * 2, first)}


def mix(first, *others, last=0):
    value = sum(others, (first * 1).sin()) * 0.5 + last
    return {"value": value, "parts": (value * 2, first)}


@st.composite
def specs(draw, most=6):
    """Each node has a kind, wires to earlier nodes or to x, and a device's number."""
    found = {}
    for index in range(draw(st.integers(1, most))):
        paths = ("value", "parts.0", "parts.1")
        wires = st.sampled_from(["x", *(f"{name}.{path}" for name in found for path in paths)])
        found[f"n{index}"] = (
            draw(st.sampled_from(["plain", "writes", "norm", "function", "again"])),
            # A node that takes one tensor twice would see its own write.
            draw(
                st.lists(wires, min_size=1, max_size=3, unique_by=lambda wire: wire.split(".")[0])
            ),
            draw(st.integers(0, 4)),
        )
    return found


class Topological(nn.ModuleDict):
    def __init__(self, modules, wires, outputs, devices):
        super().__init__(modules)
        self.wires, self.outputs, self.places = wires, outputs, devices

    def forward(self, x):
        values = {"x": x}

        def get(wire, device):
            name, *path = wire.split(".")
            value = values[name]
            for step in path:
                value = value[int(step) if step.isdigit() else step]
            return value.to(device, copy=True)

        for name, wires in self.wires.items():
            given = [get(wire, self.places[name]) for wire in wires]
            run = self[name] if name in self else mix  # noqa: SIM401
            values[name] = run(*given[:2], **dict(zip(["last"], given[2:], strict=False)))
        return tuple(get(wire, x.device) for wire in self.outputs)


def build(spec, devices, **options):
    """Return the graph and its loop. A node of the kind "again" reuses the latest module."""
    modules, places, latest = {}, {}, None
    for name, (kind, _, number) in spec.items():
        places[name] = devices[number % len(devices)]
        if kind == "again" and latest:
            modules[name], places[name] = modules[latest], places[latest]
        elif kind != "function":
            modules[latest := name] = Mixer(kind).to(places[name])
    wires = {name: own for name, (_, own, _) in spec.items()}
    used = {wire.split(".")[0] for own in wires.values() for wire in own}
    outputs = [f"{name}.value" for name in spec if name not in used or name == "n1"]
    loop = Topological(copy.deepcopy(modules), wires, outputs, places)
    nodes = {
        name: Node(modules.get(name, mix), *own[:2], **dict(zip(["last"], own[2:], strict=False)))
        for name, own in wires.items()
    }
    return BranchGraph(nodes, inputs=["x"], outputs=outputs, devices=places, **options), loop


class Joined(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, *parts):
        return super().forward(sum(parts)).tanh()


FIVE = {"a": ["x"], "b": ["x"], "c": ["a", "b"], "d": ["a", "b"], "f": ["c", "d"]}


class FiveInOrder(nn.ModuleDict):
    def forward(self, x):
        values = {"x": x}
        for name, sources in FIVE.items():
            device = next(self[name].parameters()).device
            values[name] = self[name](*(values[source].to(device) for source in sources))
        return values["f"].to(x.device)


def five(make=Joined, **options):
    torch.manual_seed(1)
    nodes = {name: Node(make(), *sources) for name, sources in FIVE.items()}
    graph = BranchGraph(nodes, inputs=["x"], outputs="f", **options)
    return graph, FiveInOrder(copy.deepcopy(dict(graph.items())))
