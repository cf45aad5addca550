"""Models to spread and pipeline, and a comparison with the whole batch on one device."""

import copy

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from branchpar.core.placement import visible_accelerators
from tests.loop import Loop, on_cpu, seeded_calls, state_of


def gpus(*indices):
    return [str(visible_accelerators()[index]) for index in indices]


def stack(depth, *between):
    blocks = (
        nn.Sequential(nn.Linear(4, 4), *copy.deepcopy(between), nn.Tanh()) for _ in range(depth)
    )
    return nn.Sequential(*blocks)


class Block(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        # With the usual eps, a norm over four values magnifies rounding from step to step.
        self.norm, self.linear, self.dropout = (
            nn.LayerNorm(4, eps=0.5),
            nn.Linear(4, 4),
            nn.Dropout(dropout),
        )

    def forward(self, x, angles):
        return x + self.dropout(self.linear(self.norm(x.sin()) * angles))


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rates", torch.rand(4))

    def forward(self, x):
        return (x * self.rates.to(x.device)).cos()


class Decoder(nn.Module):
    """As a language model: residual blocks that share a table, which is defined last."""

    def __init__(self, depth=4, *, is_tied=False, dropout=0.0, is_reentrant=None):
        super().__init__()
        self.embed = nn.Linear(4, 4, bias=False)
        self.layers = nn.ModuleList([Block(dropout) for _ in range(depth)])
        self.positions, self.head = Positions(), nn.Linear(4, 4, bias=False)
        self.is_reentrant = is_reentrant
        if is_tied:
            self.head.weight = self.embed.weight

    def forward(self, x):
        angles, x = self.positions(x).detach(), self.embed(x)
        for layer in self.layers:
            if self.is_reentrant is None:
                x = layer(x, angles)
            else:
                x = checkpoint(layer, x, angles, use_reentrant=self.is_reentrant)
        return self.head(x)


def moved(module, device):
    """Return a copy on the device. Between some types of device, ``to`` would untie weights."""
    weights = {id(p): nn.Parameter(p.detach().to(device, copy=True)) for p in module.parameters()}
    return copy.deepcopy(module, weights).to(device)


def whole_loop(branches, device, merge="cat"):
    return Loop(moved(nn.ModuleList(branches), device), [device] * len(branches), merge)


def places(module):
    """Return the index of each parameter's device."""
    return [weight.device.index for weight in module.parameters()]


def assert_same_values(model, oracle, scenario, calls=3, **tolerances):
    """As ``assert_acts_alike``, for an oracle that may be on other devices."""
    results = []
    for module in (model, oracle):
        results.append(seeded_calls(module, scenario, calls))
        state = state_of(module)
        results[-1] += [list(state["state"].values()), list(state["gradients"].values())]
    torch.testing.assert_close(*on_cpu(results), **{"rtol": 1e-4, "atol": 1e-5} | tolerances)
