"""Seeded random groups of models, optimizers and options, against the plain loop."""

import random
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW, RMSprop

from branchpar.core.placement import visible_accelerators
from tests.ensemble import Both

LAYERS = [
    nn.Tanh,
    nn.GELU,
    partial(nn.ELU, inplace=True),
    partial(nn.Softmax, 0),
    partial(nn.Linear, 4, 4),
    partial(nn.Linear, 4, 4, bias=False),
    lambda: nn.Linear(4, 4).requires_grad_(False),
    partial(nn.LayerNorm, 4),
    partial(nn.BatchNorm1d, 4),
    lambda: nn.BatchNorm1d(4).eval(),
    partial(nn.GRUCell, 4, 4),
    nn.PReLU,
]


def random_optimizer(draw):
    lr, decay = draw.choice([0.0, 0.01, 0.03]), draw.choice([0, 0.1])
    make = draw.choice(
        [
            partial(SGD, momentum=draw.choice([0, 0.5, 0.9])),
            partial(Adam, eps=1e-3, betas=(draw.random(), 0.9), amsgrad=draw.random() < 0.3),
            partial(AdamW, eps=1e-3),
            partial(RMSprop, eps=1e-2),
        ]
    )
    if draw.random() < 0.3:
        return lambda p: make([{"params": p[1:]}, {"params": p[:1], "lr": 0.02}], lr)
    return partial(make, lr=lr, weight_decay=decay)


@pytest.mark.parametrize("seed", range(30))
def test_a_random_trainer(device, seed):
    if device.type == "sim" and seed >= 6:
        pytest.skip("simulated devices are slow")
    draw, models = random.Random(seed), []
    for _ in range(draw.randint(1, 3)):
        layers = draw.choices(LAYERS, k=draw.randint(1, 3))
        models += [
            nn.Sequential(nn.Linear(4, 4), *(make() for make in layers), nn.Linear(4, 1)).double()
            for _ in range(draw.randint(1, 4))
        ]
    draw.shuffle(models)
    places = [*visible_accelerators()[:2] * 2, torch.device("cpu")]
    usual = random_optimizer(draw)
    both = Both(
        models,
        draw.choices(places, k=len(models)),
        [usual if draw.random() < 0.6 else random_optimizer(draw) for _ in models],
        clip_grad_norm=draw.choice([None, 0.3]),
        accumulate=draw.choice([1, 1, 2]),
    )
    masks = {call: [draw.random() < 0.7 for _ in models] for call in draw.sample(range(20), 3)}
    sizes = draw.choices([5, 3], [4, 1], k=20)

    def after(side, call):
        if call in masks and any(masks[call]):
            side.active = masks[call]

    both.run(20, lambda call: both.batch(sizes[call]), after, rtol=1e-7, atol=1e-9)
