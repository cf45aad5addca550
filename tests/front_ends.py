"""One module, trained through each entry point that replays, and beside it in the plain loop."""

import copy
import sys
from functools import partial

import torch
from torch import nn

from branchpar import (
    BranchGraph,
    CapturedStep,
    Node,
    ParallelBranches,
    ParallelTrainer,
    parallelize,
)
from tests.loop import Unseen, assert_close, mlp, seed, state_of

ADAM = partial(torch.optim.Adam, lr=0.01, eps=1e-3)
WARM = 10  # Calls after which every entry point replays.


def is_capturing():
    """Ask in a way that the library neither notices nor answers."""
    if graphs := sys.modules.get("tests.simulator.graphs"):
        return graphs.capturing() is not None
    return torch._C._cuda_isCurrentStreamCapturing()


class Pair(nn.Module):
    """The module under test feeds a layer, beside another branch."""

    def __init__(self, module):
        super().__init__()
        self.other, self.tested, self.after = mlp(nn.BatchNorm1d(4, affine=False)), module, mlp()

    def forward(self, x):
        return self.other(x) + self.after(self.tested(x))


def _branches(pair, **options):
    chain = nn.Sequential(pair.tested, pair.after)
    return ParallelBranches([pair.other, chain], **options)


def _graph(pair, **options):
    nodes = {
        "other": Node(pair.other, "x"),
        "tested": Node(pair.tested, "x"),
        "after": Node(pair.after, "tested"),
        "sum": Node(torch.add, "other", "after"),
    }
    return BranchGraph(nodes, inputs=["x"], outputs="sum", **options)


def _apart(pair):
    branches = _branches(pair, static=True)
    return lambda x: sum(branches(x))


def loss_of(forward, x):
    return (forward(x) - 1).pow(2).mean()


def train(forward, optimizer, x):
    optimizer.zero_grad()
    loss = loss_of(forward, x)
    loss.backward()
    optimizer.step()
    return loss.detach()


def _eager_step(wrap):
    return lambda pair, optimizer: partial(train, wrap(pair), optimizer)


def _captured(wrap):
    return lambda pair, optimizer: CapturedStep(partial(train, wrap(pair), optimizer), optimizer)


def _trainer(pair, optimizer):
    trainer = ParallelTrainer([pair], [optimizer], loss_of, static=True)
    return lambda x: trainer.step(x)[0]


FRONT_ENDS = {
    "static": _eager_step(_apart),
    "static merged": _eager_step(partial(_branches, merge="sum", static=True)),
    "static graph": _eager_step(partial(_graph, static=True)),
    "static parallelize": _eager_step(partial(parallelize, static=True)),
    "captured": _captured(partial(_branches, merge="sum", static=True)),
    "captured graph": _captured(_graph),
    "trainer": _trainer,
}


class Twins:
    """``make(note)`` returns the module, whose forward calls ``note()``."""

    def __init__(self, make, front_end, device, optimizer=ADAM):
        self.device, self.calls, self.ran = device, 0, Unseen()
        self.tolerances = {"rtol": 1e-4, "atol": 1e-5}
        ran = self.ran
        first = Pair(make(lambda: ran.append(1)))
        self.models = [copy.deepcopy(first).to(device) for _ in range(2)]
        self.optimizers = [optimizer(model.parameters()) for model in self.models]
        self.steps = [
            FRONT_ENDS[front_end](self.models[0], self.optimizers[0]),
            partial(train, self.models[1], self.optimizers[1]),
        ]

    def batch(self, call):
        return torch.randn(6, 4)

    def run(self, count, batch=None):
        """Compare all that the calls return or leave. Return those that ran the module's code."""
        calls, results, in_python = range(self.calls + 1, self.calls + count + 1), [], []
        for step in self.steps:
            results.append([])
            for call in calls:
                seed(call)
                self.ran.clear()
                results[-1].append(self._outcome(step, (batch or self.batch)(call).to(self.device)))
                in_python += [call] * len(self.ran) * (step is self.steps[0])
        self.calls += count
        assert_close(*results, **self.tolerances)
        self.assert_same_state()
        return in_python

    def _outcome(self, step, x):
        """What is drawn next shows where the generators stand."""
        return step(x), torch.rand(2), torch.rand(2, device=self.device)

    def assert_same_state(self):
        states = [
            (state_of(model), optimizer.state_dict()["state"])
            for model, optimizer in zip(self.models, self.optimizers, strict=True)
        ]
        assert_close(*states, **self.tolerances)
