"""The oracle: a plain loop that uses nothing of branchpar, and helpers to compare with it."""

import copy
import io

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

import branchpar

CALLS = 7  # Enough for warm-up, recording, and replays of forward and backward.


def seed(number):
    """Seed torch, and each further device differently, so that branchpar leaves the seeds alone."""
    torch.manual_seed(number)
    if (count := torch.accelerator.device_count()) > 1:
        module = torch.get_device_module(torch.accelerator.current_accelerator())
        module._lazy_init()
        for index in range(1, count):
            module.default_generators[index].manual_seed(number + 1000 * index)


class Loop(nn.ModuleList):
    """Runs the branches one after another, each on its own copy of the inputs."""

    def __init__(self, branches, devices, merge=None):
        super().__init__([b.to(device) for b, device in zip(branches, devices, strict=True)])
        self.devices = devices
        self.merge = merge

    def forward(self, *args, **kwargs):
        home = next(x.device for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor))
        outputs = []
        for branch, device in zip(self, self.devices, strict=True):
            own = tree_map_only(Tensor, lambda x, d=device: x.to(d, copy=True), (args, kwargs))
            outputs.append(tree_map_only(Tensor, lambda x: x.to(home), branch(*own[0], **own[1])))
        return torch.cat(outputs, 1) if self.merge == "cat" else tuple(outputs)


class Apply(nn.Module):
    """A branch that calls ``function(self, *args)``, with a linear layer at hand."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def mlp(*between):
    return nn.Sequential(nn.Linear(4, 4), *between, nn.Tanh(), nn.Linear(4, 4))


def pair(branches, devices, merge=None, **options):
    """Return the branches in a ParallelBranches, and copies of them in a Loop."""
    if not isinstance(devices, list):
        devices = [devices] * len(branches)
    loop = Loop(copy.deepcopy(branches), devices, merge)
    return branchpar.ParallelBranches(branches, devices, merge=merge, **options), loop


def on_cpu(tree):
    return tree_map(lambda x: x.detach().cpu() if isinstance(x, Tensor) else x, tree)


def assert_close(actual, expected, **tolerances):
    places = [
        [x.device for x in tree_leaves(t) if isinstance(x, Tensor)] for t in (actual, expected)
    ]
    assert places[0] == places[1]
    torch.testing.assert_close(on_cpu(actual), on_cpu(expected), **tolerances)


def state_of(module):
    gradients = {name: p.grad for name, p in module.named_parameters()}
    return {"state": dict(module.state_dict()), "gradients": gradients}


def loss_of(outputs):
    return sum(x.float().pow(2).mean() for x in tree_leaves(outputs) if isinstance(x, Tensor))


def seeded_calls(module, scenario, calls):
    """Return the results of ``scenario(module)``, with each call's number as its seed."""
    results = []
    for call in range(calls):
        seed(call)
        results.append(scenario(module))
    return results


def assert_acts_alike(model, loop, scenario, calls=CALLS, **tolerances):
    """Run ``scenario(module)`` on both under one seed, and compare all that it returns or leaves.

    Results are compared at the end, so one that a later call overwrites is found too.
    """
    results = [seeded_calls(module, scenario, calls) for module in (model, loop)]
    assert_close(*results, **tolerances)
    assert_close(state_of(model), state_of(loop), **tolerances)


def training(device, shape=(3, 4)):
    """Return a scenario of one SGD step on random data."""

    def step(module):
        module.zero_grad()
        x = torch.randn(shape).to(device).requires_grad_()
        outputs = module(x)
        loss_of(outputs).backward()
        gradients = [p.grad for p in module.parameters()]
        with torch.no_grad():
            for parameter in module.parameters():
                if parameter.grad is not None:
                    parameter -= 0.1 * parameter.grad
        return outputs, x.grad, gradients

    return step


def section(obj):
    return branchpar.describe(obj).to_dict()["sections"][0]


def runs_as(module):
    return [branch["runs_as"] for branch in section(module)["branches"]]


class Unseen(io.IOBase):
    """A list that passes for a file. Guards do not look inside, so code may note its calls here."""

    def __init__(self, items=()):
        self.items = list(items)

    def __getattr__(self, name):
        return getattr(vars(self).get("items"), name)

    def append(self, item):
        self.items.append(item)

    def __len__(self):
        return len(self.items)

    def __iter__(self):
        return iter(self.items)

    def __getitem__(self, index):
        return self.items[index]

    def __setitem__(self, index, item):
        self.items[index] = item

    def __eq__(self, other):
        return self.items == other

    def __repr__(self):
        return repr(self.items)

    def __deepcopy__(self, memo):
        return Unseen(self.items)
