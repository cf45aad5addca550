"""Wherever a step keeps Python state, every front end gives the loop's results and state."""

import random
import re
import warnings
from functools import partial

import pytest
import torch

from branchpar import Batches, CapturedStep, ParallelBranches, ParallelTrainer, parallelize
from tests.ensemble import SGD, nets
from tests.front_ends import FRONT_ENDS, WARM, Pair, Twins, train
from tests.loop import (
    Apply,
    Loop,
    Unseen,
    assert_acts_alike,
    assert_close,
    mlp,
    runs_as,
    section,
    seed,
    state_of,
    training,
)
from tests.state.programs import Program

SEEDS = range(4)
CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def scaled_by(factor):
    return Apply(lambda self, x: self.linear(x) * factor())


def change_and_compare(name, number, build):
    """``build(programs)`` returns ``run(count)``, which compares so many calls with the loop.

    It returns whether the last of them had the fast path. A program with an odd number writes.
    """
    chooser, writes = random.Random(f"{name} {number}"), bool(number % 2)
    programs = [Program(f"{name} {number}", writes=writes) for _ in range(2)]
    run = build(programs)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for count in (WARM, chooser.randint(1, 5), 1, 2):
            is_fast = run(count)
            assert count < WARM or is_fast != writes, programs[0].source
            assert programs[0].values() == programs[1].values(), programs[0].source
            index, value = chooser.choice(programs[0].used), chooser.uniform(0.5, 2)
            for program in programs:
                program.put(index, value)
    pattern = r"it changes \S*(place|_value|lazy).* at program\.py:\d+.*move that line"
    named = [bool(re.search(pattern, str(warning.message))) for warning in caught]
    return writes, named


def runner_of(twins):
    def run(count):
        in_python = twins.run(count)
        return twins.calls not in in_python

    return run


@pytest.mark.accelerators(1)
@pytest.mark.parametrize("number", SEEDS)
@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_state_that_a_module_uses(device, front_end, number):
    if device.type == "sim" and number >= 2:
        pytest.skip("simulated devices are slow, so they take half")

    def build(programs):
        twins = Twins(lambda note: Apply(lambda m, x: note() or m.scaled(x)), front_end, device)
        for model, program in zip(twins.models, programs, strict=True):
            model.tested.scaled = partial(lambda factor, x: x * factor(), program.factor)
        return runner_of(twins)

    writes, named = change_and_compare(front_end, number, build)
    assert all(named) and bool(named) == writes


@pytest.mark.accelerators(1)
@pytest.mark.parametrize("number", SEEDS)
def test_state_that_a_captured_step_uses(device, number):
    def build(programs):
        twins = Twins(lambda note: mlp(), "captured", device)

        def step(model, optimizer, factor, x):
            twins.ran.append(1)
            return train(model, optimizer, x * factor())

        sides = zip(twins.models, twins.optimizers, programs, strict=True)
        fast, plain = (partial(step, m, optimizer, p.factor) for m, optimizer, p in sides)
        twins.steps = [CapturedStep(fast, twins.optimizers[0]), plain]
        return runner_of(twins)

    writes, named = change_and_compare("step", number, build)
    assert named == [True] * writes


@pytest.mark.parametrize("number", SEEDS)
@pytest.mark.parametrize("uses_fit", [False, True])
def test_state_that_the_loss_of_fused_models_uses(device, uses_fit, number):
    x = torch.linspace(-1, 1, 8, device=device).view(2, 4)

    def trainer_for(program, static):
        seed(0)
        factor, models = program.factor, [model.to(device) for model in nets(3)]
        return ParallelTrainer(models, SGD, lambda m, x: m(x).mean() * factor(), static=static)

    def build(programs):
        trainers = list(map(trainer_for, programs, (True, False)))

        def run(count):
            for trainer in trainers:
                if uses_fit:
                    trainer.fit(Batches(x.repeat(count, 1), batch_size=2, shuffle=False), epochs=1)
                for _ in range(0 if uses_fit else count):
                    trainer.step(x)
            assert_close(*([state_of(m)["state"] for m in t.models] for t in trainers), **CLOSE)
            return runs_as(trainers[0]) == ["fused"] * 3

        return run

    writes, named = change_and_compare(f"loss {uses_fit}", number, build)
    assert all(named) and bool(named) == writes


@pytest.mark.real_devices
@pytest.mark.parametrize("number", SEEDS)
def test_state_that_like_branches_use_on_the_cpu(number):
    def build(programs):
        sides = []
        for program in programs:
            seed(0)
            sides.append([scaled_by(program.factor) for _ in range(8)])
        model = ParallelBranches(sides[0], "cpu", merge="cat", static=True)
        loop = Loop(sides[1], ["cpu"] * 8, "cat")

        def run(count):
            assert_acts_alike(model, loop, training("cpu"), calls=count)
            return "fused" in str(section(model))

        return run

    change_and_compare("like", number, build)


@pytest.mark.accelerators(1)
@pytest.mark.parametrize("number", SEEDS[:2])
def test_state_that_a_parallelized_forward_uses(placement, number):
    def build(programs):
        ran, models = Unseen(), []
        for program in programs:
            seed(0)
            factor = program.factor
            models.append(Pair(Apply(lambda m, x, f=factor: ran.append(1) or m.linear(x) * f())))
        devices = {"": placement[0], "other": placement[1]}
        model = parallelize(models[0], devices=devices)
        models[1].to(placement[0])

        def run(count):
            for _ in range(count):
                x = torch.randn(6, 4, device=placement[0])
                expected = models[1](x)
                ran.clear()
                assert_close(model(x), expected, **CLOSE)
                assert len(ran) == 1
            return not number % 2  # There is no fast path that a write could cost.

        return run

    assert not any(change_and_compare("parallelize", number, build)[1])


@pytest.mark.filterwarnings("ignore::branchpar.FallbackWarning")
@pytest.mark.parametrize("kind", ["flag", "iterator"])
def test_what_on_epoch_switches_on_happens_once_for_each_real_step(device, kind):
    def calibrated(self, x):
        if self.is_due:
            self.is_due = False
            self.linear.bias.data.copy_(-x.mean(0))
        return self.linear(x) * self.factor()

    def on_epoch(models, _):
        for model in models:
            model.is_due = kind == "flag"
            model.factor = float if kind == "flag" else lambda c=iter(range(99)): next(c) / 9  # noqa: B008

    states, batches = [], [(x,) for x in torch.randn(4, 6, 4).to(device) + 5]
    for static in (True, False):
        seed(0)
        models = [Apply(calibrated, is_due=False, factor=lambda: 1.0).to(device) for _ in range(2)]
        trainer = ParallelTrainer(models, SGD, lambda m, x: m(x).mean(), static=static)
        trainer.fit(batches, 2, on_epoch=partial(on_epoch, models))
        states.append([state_of(model)["state"] for model in models])
    assert_close(*states, **CLOSE)


@pytest.mark.accelerators(1)
@pytest.mark.parametrize("front_end", ["static", "captured", "trainer"])
@pytest.mark.parametrize(
    ("owner", "name"),
    [(torch.nn.functional, "gelu"), (torch.nn.GELU, "forward")],
    ids=["F", "class"],
)
def test_a_patch_of_torchs_own_layer_counts_at_once(owner, name, front_end, device, monkeypatch):
    twins = Twins(lambda _: mlp(torch.nn.GELU()), front_end, device)
    twins.run(WARM)
    monkeypatch.setattr(owner, name, lambda *args, **_: args[-1].sin())
    twins.run(2)
