"""A gradient that the user keeps is never overwritten, and sees the writes that the loop makes."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

from branchpar import Batches, CapturedStep, FallbackWarning, ParallelTrainer
from branchpar.replay.step.homes import GradientWatch
from tests.front_ends import ADAM, loss_of
from tests.loop import Unseen, assert_close, mlp, runs_as, seed, state_of

CALLS = 32
KEEPERS = {
    "itself": lambda weight: weight.grad,
    "detached": lambda weight: weight.grad.detach(),
    "view": lambda weight: weight.grad[0],
    "numpy": lambda weight: weight.grad.cpu().numpy(),
}


def moved_to_another_leaf(weight):
    other = torch.zeros_like(weight)
    other.grad, weight.grad = weight.grad, None
    return other


def swapped_data(weight):
    old, weight.grad.data = weight.grad.data, torch.zeros_like(weight)
    return old


def values_of(kept):
    return [getattr(x, "grad", None) if getattr(x, "grad", None) is not None else x for x in kept]


def first(model, optimizer, x):
    optimizer.zero_grad()
    loss_of(model, x).backward()
    optimizer.step()


def in_place(model, optimizer, x):
    optimizer.zero_grad(set_to_none=False)
    loss_of(model, x).backward()
    optimizer.step()


def adding(model, optimizer, x):
    loss_of(model, x).backward()


def halving(model, optimizer, x):
    loss_of(model, x).backward()
    for weight in model.parameters():
        weight.grad = weight.grad / 2
    optimizer.step()


def clears_last(model, optimizer, x):
    loss_of(model, x).backward()
    optimizer.step()
    optimizer.zero_grad()


def twice(model, optimizer, x):
    first(model, optimizer, x)
    first(model, optimizer, -x)


def captured_and_plain(device, body, make_optimizer=ADAM):
    """Yield a model and its step, once captured and once plain, and the calls that ran Python."""
    template = mlp().to(device)
    for is_captured in (True, False):
        model, ran = copy.deepcopy(template), Unseen()
        optimizer = make_optimizer(model.parameters())

        def step(x, model=model, optimizer=optimizer, ran=ran):
            ran.append(1)
            body(model, optimizer, x)

        yield model, CapturedStep(step, optimizer) if is_captured else step, ran


def run(step, device, after=lambda call: None):
    kept = []
    for call in range(CALLS):
        seed(call)
        step(torch.randn(6, 4).to(device))
        kept.append(after(call))
    return [torch.as_tensor(x) for x in values_of(kept) if x is not None]


@pytest.mark.accelerators(1)
@pytest.mark.parametrize("body", [first, in_place, adding, halving])
@pytest.mark.parametrize("keep", [*KEEPERS.values(), moved_to_another_leaf, swapped_data])
def test_a_captured_step(device, body, keep):
    results = []
    for model, step, ran in captured_and_plain(device, body):
        weight = next(model.parameters())
        kept = run(step, device, lambda call, w=weight: keep(w) if call > 9 else None)
        results.append((kept, state_of(model), len(ran)))
    assert_close(results[0][:2], results[1][:2], rtol=1e-4, atol=1e-5)
    assert results[0][2] < CALLS - 8


@pytest.mark.accelerators(1)
@pytest.mark.parametrize("body", [first, in_place, adding, halving])
@pytest.mark.parametrize("optimizer", [ADAM, torch.optim.RMSprop], ids=["adam", "eager"])
def test_gradients_that_nobody_keeps_are_not_copied(device, body, optimizer):
    model, step, _ = next(captured_and_plain(device, body, optimizer))
    run(step, device)
    weights = list(model.parameters())
    for weight in weights:
        weight.grad.is_marked = True
    step(torch.randn(6, 4, device=device))
    assert all(weight.grad.is_marked for weight in weights)


@pytest.mark.accelerators(1)
def test_gradients_that_are_views_of_the_users_buffer_stay_there(device):
    results = []
    for model, step, ran in captured_and_plain(device, in_place):
        weights = list(model.parameters())
        buffer = torch.zeros(sum(map(torch.numel, weights)), device=device)
        for weight, part in zip(weights, buffer.split([w.numel() for w in weights]), strict=True):
            weight.grad = part.view_as(weight)
        results.append((run(step, device, lambda call, b=buffer: b.clone()), len(ran)))
    assert_close(results[0][0], results[1][0], rtol=1e-4, atol=1e-5)
    assert results[0][1] < 10


class Lagging(torch.optim.SGD):
    """It steps by the previous gradient, which it keeps without a copy, and halves this one."""

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.sub_(self.state[weight].get("previous", 0) * 0.1)
            self.state[weight]["previous"] = weight.grad.mul_(0.5)


@pytest.mark.accelerators(1)
@pytest.mark.parametrize("body", [first, in_place, halving, twice, clears_last])
def test_an_optimizer_that_keeps_gradients_in_a_captured_step(device, body):
    results = []
    for model, step, ran in captured_and_plain(device, body, Lagging):
        run(step, device)
        results.append((state_of(model), len(ran)))
    assert_close(results[0][0], results[1][0], rtol=1e-4, atol=1e-5)
    assert results[0][1] < CALLS - 8


@pytest.mark.accelerators(1)
def test_a_kind_of_call_that_ends_without_gradients_spares_a_kept_one(device):
    model, x = mlp().to(device), torch.randn(6, 4, device=device)
    optimizer = torch.optim.RMSprop(model.parameters())
    step = CapturedStep(lambda body: body(model, optimizer, x), optimizer)
    for _ in range(8):
        model.zero_grad()
        step(clears_last)
        step(adding)
    kept, value = model[0].weight.grad, model[0].weight.grad.clone()
    model.zero_grad()
    step(clears_last)
    assert_close(kept, value)


class Clearing(torch.optim.SGD):
    def step(self):
        super().step()
        self.zero_grad()


@pytest.mark.accelerators(1)
def test_an_optimizer_that_clears_the_gradients_itself(device):
    def body(model, optimizer, x):
        loss_of(model, x).backward()
        optimizer.step()

    (ours, captured, _), (theirs, plain, _) = captured_and_plain(device, body, Clearing)
    with pytest.warns(FallbackWarning, match="Clearing replaces or clears gradients"):
        run(captured, device)
    run(plain, device)
    assert_close(state_of(ours), state_of(theirs))


def trainers(device, kind, accumulate):
    models = [mlp(), mlp(), mlp()] if kind == "fused" else [mlp(), mlp(nn.Tanh())]
    make = partial(ParallelTrainer, devices=str(device), accumulate=accumulate)
    return [make(copy.deepcopy(models), ADAM, loss_of, static=static) for static in (True, False)]


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("kind", ["fused", "unlike"])
@pytest.mark.parametrize("keep", [*KEEPERS.values(), swapped_data])
def test_a_trainer(device, keep, kind, accumulate):
    results, both = [], trainers(device, kind, accumulate)
    for trainer in both:
        weight = next(trainer.models[1].parameters())
        kept = run(trainer.step, device, lambda call, w=weight: keep(w) if call > 13 else None)
        results.append((kept, list(map(state_of, trainer.models))))
    assert_close(*results, rtol=1e-4, atol=1e-5)
    unfused = "eager" if device.type == "cpu" else "replay"
    assert set(runs_as(both[0])) == {"fused" if kind == "fused" else unfused}


def test_a_gradient_that_is_kept_during_an_accumulation_gets_the_rest_of_it(device):
    results = []
    for trainer in trainers(device, "fused", accumulate=4):
        weight = next(trainer.models[1].parameters())
        results.append(run(trainer.step, device, lambda call, w=weight: w.grad))
    assert_close(*results, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_trainer_copies_no_gradient_that_nobody_keeps(device, accumulate):
    trainer = trainers(device, "fused", accumulate)[0]
    run(trainer.step, device)
    weights = list(trainer.models[0].parameters())
    for weight in weights:
        weight.grad.is_marked = True
    run(trainer.step, device)
    assert all(weight.grad.is_marked for weight in weights)


@pytest.mark.accelerators(1)
def test_an_epoch_looks_at_the_gradients_once_and_leaves_the_last_ones(device, monkeypatch):
    models, x = [mlp().to(device) for _ in range(2)], torch.randn(60, 4, device=device)
    trainers = [
        ParallelTrainer(copy.deepcopy(models), ADAM, loss_of, static=static)
        for static in (True, False)
    ]
    batches, looks, read = Batches(x, batch_size=2, shuffle=False), [], GradientWatch.read
    for trainer in trainers:
        trainer.fit(batches, 2, progress=False)
    monkeypatch.setattr(GradientWatch, "read", lambda self: looks.append(1) or read(self))
    for trainer in trainers:
        trainer.fit(batches, progress=False)
    assert 1 <= len(looks) <= 3
    assert_close(*([state_of(m) for m in t.models] for t in trainers), rtol=1e-3, atol=1e-4)
