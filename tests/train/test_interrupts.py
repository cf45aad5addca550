"""After Ctrl-C at any point of a step, the next steps are a loop's from the visible state."""

import copy
import os
import random
import sys
from functools import partial

import pytest
import torch
from torch import nn

import branchpar
from branchpar import CapturedStep, ParallelBranches, ParallelTrainer
from tests.ensemble import ADAM, SGD, PlainTrainer, net, nets, squared_error
from tests.loop import assert_close, mlp

PACKAGE = os.path.dirname(branchpar.__file__)


def interrupted(step, number):
    """Raise at the library's Python call with that number. Return the place of each call."""
    calls = []

    def trace(frame, *_):
        if frame.f_code.co_filename.startswith(PACKAGE) and frame.f_code.co_name != "__del__":
            calls.append((frame.f_code, frame.f_lineno, frame.f_back.f_code, frame.f_back.f_lineno))
            if len(calls) == number:
                raise KeyboardInterrupt

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        with torch.autograd.set_multithreading_enabled(False):  # For the calls in backward.
            step()
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(previous)
    return calls


def one_step(model, optimizer, x, y):
    optimizer.zero_grad()
    (loss := squared_error(model, x, y)).backward()
    optimizer.step()
    return loss.detach()


def build(kind, device):
    """Return models, their optimizers, and a step of all."""
    if kind in ("captured", "static"):
        branches = ParallelBranches([mlp(), mlp()], merge="sum", static=kind == "static")
        models = [net(branches).to(device).double()]
        optimizers = [ADAM(models[0].parameters())]
        step = partial(one_step, models[0], optimizers[0])
        return models, optimizers, CapturedStep(step, optimizers) if kind == "captured" else step
    models = [net(nn.ReLU())] if kind == "alone" else nets(2)
    make = {"fused SGD": SGD, "counts on the device": partial(ADAM, fused=True)}.get(kind, ADAM)
    models = [model.to(device).double() for model in models]
    trainer = ParallelTrainer(models, make, squared_error, static=True)
    return models, trainer.optimizers, trainer.step


def assert_goes_on_like_the_loop(models, optimizers, step, batch, count):
    twins, own = copy.deepcopy((models, list(optimizers)))
    loop = PlainTrainer(twins, own, squared_error)
    for _ in range(count):
        step(*batch)
        loop.step(*batch)
    states = [[dict(model.state_dict()) for model in side] for side in (models, twins)]
    assert_close(*states, rtol=1e-6, atol=1e-7)
    assert torch.is_grad_enabled() and not torch._C._len_torch_dispatch_stack()


KINDS = [
    "fused Adam",
    "fused SGD",
    pytest.param("counts on the device", marks=pytest.mark.real_devices),
    *(
        pytest.param(own, marks=pytest.mark.accelerators(1))
        for own in ("alone", "captured", "static")
    ),
]


def batch_on(device):
    return [torch.randn(5, size, dtype=torch.float64).to(device) for size in (4, 1)]


@pytest.mark.parametrize("kind", KINDS)
def test_at_every_call_of_a_steady_step(device, kind):
    (models, optimizers, step), batch = build(kind, device), batch_on(device)
    for _ in range(17):
        step(*batch)

    def scheduled():
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] *= 0.99
        step(*batch)

    for number in range(1, len(interrupted(scheduled, 0)) + 1, 7 if device.type == "sim" else 1):
        interrupted(scheduled, number)
        assert_goes_on_like_the_loop(models, optimizers, step, batch, 2)


@pytest.mark.filterwarnings("ignore::branchpar.FallbackWarning")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("steps_before", range(6))
def test_at_some_calls_of_the_warm_up(device, kind, steps_before):
    def after(number):
        models, optimizers, step = build(kind, device)
        for _ in range(steps_before):
            step(*batch)
        return interrupted(partial(step, *batch), number), models, optimizers, step

    batch, tries = batch_on(device), int(os.environ.get("BRANCHPAR_INTERRUPTS", 1))
    numbers = list({place: number for number, place in enumerate(after(0)[0], 1)}.values())
    for number in random.Random(kind).sample(numbers, min(tries, len(numbers))):
        places, *state = after(number)
        print("interrupted at", places[-1])
        assert_goes_on_like_the_loop(*state, batch, 7 - steps_before)
