"""Steps that train one of several heads, and serving after ``stop_recording``."""

import copy
import random

import pytest
import torch
from torch import nn

from branchpar import CapturedStep, ParallelBranches, ParallelTrainer, parallelize
from tests.front_ends import ADAM, loss_of
from tests.loop import Apply, Unseen, assert_close, mlp, seed, state_of

pytestmark = pytest.mark.accelerators(1)


def clears_first(model, optimizer, task, x):
    optimizer.zero_grad()
    loss_of(model[task + 1], model[0](x)).backward()
    optimizer.step()


def clears_after_forward(model, optimizer, task, x):
    loss = loss_of(model[task + 1], model[0](x))
    model.zero_grad()
    loss.backward()
    optimizer.step()


def steps_before_clearing(model, optimizer, task, x):
    optimizer.step()
    optimizer.zero_grad()
    loss_of(model[task + 1], model[0](x)).backward()


def clears_for_one_task(model, optimizer, task, x):
    if task:
        optimizer.zero_grad()
    loss_of(model[task + 1], model[0](x)).backward()
    optimizer.step()


def train_tasks(device, body, tasks, calls):
    """Compare with the loop, and return the captured step and the calls that ran its code."""
    template = nn.ModuleList(nn.Linear(4, 4) for _ in range(1 + tasks)).to(device)
    order, states = random.Random(0).choices(range(tasks), k=calls), []
    for is_captured in (False, True):
        model, ran, eager = copy.deepcopy(template), Unseen(), []
        optimizer = ADAM(model.parameters())

        def step(task, x, model=model, optimizer=optimizer, ran=ran):
            ran.append(1)
            body(model, optimizer, task, x)

        step = CapturedStep(step, optimizer) if is_captured else step
        states.append([])
        for call, task in enumerate(order):
            seed(call)
            ran.clear()
            step(task, torch.randn(6, 4).to(device))
            eager += [call] * len(ran)
            states[-1].append([weight.grad is None for weight in model.parameters()])
        states[-1].append(state_of(model))
    assert_close(*states, rtol=1e-3, atol=1e-4)
    return step, eager


@pytest.mark.parametrize(("body", "tasks"), [(clears_first, 8), (clears_after_forward, 3)])
def test_each_task_needs_one_recording(device, body, tasks):
    step, eager = train_tasks(device, body, tasks, calls=25 * tasks + 20)
    assert f"{tasks} recordings" in repr(step) and max(eager) < 25 * tasks


@pytest.mark.parametrize("body", [steps_before_clearing, clears_for_one_task])
def test_gradients_that_the_step_uses_still_count(device, body):
    _, eager = train_tasks(device, body, tasks=2, calls=80)
    assert len(eager) < 60


def counting(ran):
    return mlp(Apply(lambda self, x: ran.append(1) or x))


SERVERS = {
    "captured": lambda model: (step := CapturedStep(model), step),
    "branches": lambda model: (
        module := ParallelBranches([model], merge="sum", static=True),
        module,
    ),
    "only": lambda model: (
        module := ParallelBranches([nn.Tanh(), model], merge="sum", static=True),
        module.only(1),
    ),
    "parallelize": lambda model: (module := parallelize(model, static=True), module),
    "trainer": lambda model: (
        trainer := ParallelTrainer([model], ADAM, loss_of, static=True),
        lambda x: trainer.predict(x)[0],
    ),
}


@pytest.mark.parametrize("server", SERVERS)
@torch.no_grad()
def test_after_stop_recording_new_shapes_run_eagerly(device, server):
    ran = Unseen()
    model = counting(ran).to(device)
    owner, serve = SERVERS[server](model)

    def eager_calls(size, count):
        total = 0
        for x in torch.randn(count, size, 4, device=device):
            ran.clear()
            result, total = serve(x), total + len(ran)
            assert_close(result, model(x))
        return total

    eager_calls(8, 8)
    owner.stop_recording()
    assert (eager_calls(5, 12), eager_calls(8, 2)) == (12, 0)
    owner.reset()
    assert eager_calls(5, 12) < 8
