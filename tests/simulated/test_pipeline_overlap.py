"""No stage of a pipeline waits for a later one's work on the previous chunk, nor in backward.

conftest.py also fails each of these tests on a race or an early reuse of memory.
"""

import pytest
import torch
from torch import nn

from branchpar import BranchGraph, Node, ParallelBranches, parallelize
from tests import simulator

CHUNKS, DEVICES = 3, ["sim:0", "sim:1", "sim:2"]


class Stage(nn.Module):
    """Marks its forward and its backward, for each chunk."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(2))
        self.marks = {"forward": [], "backward": []}

    def mark(self, phase):
        self.marks[phase].append(simulator.mark(phase, self.weight.device))

    def forward(self, x, table=1):
        y = x * self.weight * table
        self.mark("forward")
        y.register_hook(lambda _: self.mark("backward"))
        return y * 1


class Stages(nn.ModuleList):
    def forward(self, x):
        table = x.cos()  # It goes from the first device to all others.
        for stage in self:
            x = stage(x, table)
        return x


def pipeline(kind, stages):
    if kind == "branch":
        return ParallelBranches([stages], [DEVICES], merge="sum", chunks=CHUNKS)
    if kind == "parallelize":
        return parallelize(stages, devices=DEVICES, chunks=CHUNKS)
    parts, devices = list(stages), [*DEVICES[:2], DEVICES[0] if kind == "and back" else DEVICES[2]]
    if kind == "spread and back":
        parts, devices = [Stages(stages[:2]), stages[2]], [DEVICES[:2], DEVICES[0]]
    nodes = {f"n{index + 1}": Node(part, f"n{index}") for index, part in enumerate(parts)}
    return BranchGraph(
        nodes, inputs=["n0"], outputs=f"n{len(parts)}", devices=devices, chunks=CHUNKS
    )


@pytest.mark.parametrize("kind", ["branch", "parallelize", "nodes", "and back", "spread and back"])
def test_stages_overlap(kind):
    stages = Stages([Stage() for _ in DEVICES])
    model = pipeline(kind, stages)
    for _ in range(2):
        for stage in stages:
            stage.marks = {"forward": [], "backward": []}
        model(torch.ones(6, 2, device=DEVICES[0])).sum().backward()
    for phase, order in (("forward", stages), ("backward", stages[::-1])):
        marks = [stage.marks[phase] for stage in order]
        assert list(map(len, marks)) == [CHUNKS] * 3
        for early, late in ((0, 1), (0, 2), (1, 2)):
            for chunk in range(CHUNKS):
                waits = [simulator.ordered(marks[late][chunk], mark) for mark in marks[early]]
                assert waits == [other <= chunk for other in range(CHUNKS)], (phase, early, late)
