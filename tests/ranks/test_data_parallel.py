"""DistributedDataParallel around branches gives the gradients of one process."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from branchpar import BranchGraph, Node, ParallelBranches, parallelize
from tests.loop import CALLS, Apply, Loop, assert_close, mlp, state_of


def middle(kind, branches, options):
    if kind == "branches":
        return ParallelBranches(branches, "auto", merge="cat", **options)
    if kind == "graph":
        nodes = {str(i): Node(branch, "x") for i, branch in enumerate(branches)}
        nodes["cat"] = Node(lambda *outputs: torch.cat(outputs, 1), *nodes)
        return BranchGraph(nodes, inputs=["x"], outputs="cat", devices="auto", **options)
    return parallelize(
        Loop(branches, [next(branches[0].parameters()).device] * 3, "cat"), **options
    )


@pytest.mark.parametrize("kind", ["branches", "graph", "parallelized"])
@pytest.mark.parametrize("options", [{"strategy": "streams"}, {"static": True}], ids=str)
def test_gradients_are_those_of_one_process(kind, options, device, rank, last):
    trunk, branches = mlp().to(device), [mlp().to(device) for _ in range(3)]
    plain = copy.deepcopy(nn.Sequential(trunk, Loop(branches, [device] * 3, "cat")))
    model = nn.Sequential(trunk, middle(kind, branches, options))
    wrapped = DistributedDataParallel(model, bucket_cap_mb=1e-4)
    optimizers = [torch.optim.SGD(own.parameters(), 0.1) for own in (model, plain)]
    for call in range(2 * CALLS):
        x, is_last = torch.randn(last + 1, 5, 4).to(device), call % 2
        with nullcontext() if is_last else wrapped.no_sync():
            wrapped(x[rank]).square().mean().backward()
        plain(x.flatten(0, 1)).square().mean().backward()
        if is_last:
            assert_close(state_of(model), state_of(plain))
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()


@pytest.mark.parametrize("options", [{"strategy": "threads"}, {"static": True}], ids=str)
def test_a_branch_that_is_not_used(options, device, rank, last):
    branches = ParallelBranches([mlp(), mlp()], device, **options)
    model = Apply(lambda self, x: self.branches(self.linear(x))[0], branches=branches).to(device)
    wrapped, plain = (
        DistributedDataParallel(model, find_unused_parameters=True),
        copy.deepcopy(model),
    )
    for _ in range(CALLS):
        x = torch.randn(last + 1, 5, 4).to(device)
        model.zero_grad(), plain.zero_grad()
        wrapped(x[rank]).mean().backward()
        plain.branches[0](plain.linear(x)).mean().backward()
        assert_close(state_of(model), state_of(plain))
