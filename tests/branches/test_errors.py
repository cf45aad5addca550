"""Errors name the branch, and leave the module usable."""

import _thread
import gc
import importlib
import threading
import weakref

import pytest
import torch
from torch import nn

from branchpar import ParallelBranches
from tests.loop import CALLS, Apply, assert_acts_alike, loss_of, mlp, pair, training

pytestmark = pytest.mark.filterwarnings("ignore::branchpar.FallbackWarning")


class Trouble(Exception):
    pass


def failing(errors):
    def forward(self, x):
        if errors:
            raise errors[0]("on purpose")
        return self.linear(x)

    return Apply(forward)


@pytest.mark.parametrize("kind", [Trouble, KeyboardInterrupt])
@pytest.mark.parametrize("calls_before", range(4))
def test_an_error_in_forward(placement, options, device, kind, calls_before):
    errors = []
    model, loop = pair([mlp(), failing(errors), mlp()], placement, "cat", **options)
    assert_acts_alike(model, loop, training(device), calls=calls_before)
    errors.append(kind)
    with pytest.raises(kind, match="on purpose") as caught:
        training(device)(model)
    assert caught.value.__notes__ == [f"Raised in branch '1' on {placement[1]}."]
    assert caught.traceback[-1].name == "forward"
    errors.clear()
    assert_acts_alike(model, loop, training(device), calls=2)


def test_the_first_listed_error_wins(placement, options, device):
    first, last = [], []
    model = ParallelBranches([failing(first), mlp(), failing(last)], placement, **options)
    x = torch.ones(1, 4, device=device)
    model(x)
    first.append(Trouble), last.append(ValueError)
    with pytest.raises(Trouble):
        model(x)


@pytest.mark.parametrize("source", ["function", "output hook", "module hook"])
def test_an_error_in_backward(placement, options, device, source):
    errors = []

    def maybe_fail(*_):
        if errors:
            raise Trouble

    class Fails(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 1)
        backward = staticmethod(lambda ctx, gradient: maybe_fail() or gradient)

    def forward(self, x):
        output = self.linear(Fails.apply(x) if source == "function" else x)
        if source == "output hook":
            output.register_hook(maybe_fail)
        return output

    model, loop = pair([mlp(), Apply(forward), mlp()], placement, **options)
    if source == "module hook":
        model[1].linear.register_full_backward_hook(maybe_fail)
    for _ in range(2):
        errors.append(True)
        with pytest.raises(Trouble) as caught:
            training(device)(model)
        assert caught.value.__notes__ == [f"Raised in branch '1' on {placement[1]}."]
    errors.clear()
    assert_acts_alike(model, loop, training(device), calls=2)


def test_ctrl_c_while_waiting_for_a_thread():
    armed, finished, first_is_done = [], [], threading.Event()

    def interrupts(self, x):
        if armed:
            first_is_done.wait(30)
            _thread.interrupt_main()
            finished.append(True)
        return x + 1

    first = Apply(lambda self, x: first_is_done.set() if armed else None)
    model = ParallelBranches([first, Apply(interrupts)], strategy="threads")
    model(torch.ones(1))
    armed.append(True)
    with pytest.raises(KeyboardInterrupt):
        model(torch.ones(1))
    assert finished
    armed.clear()
    assert model(torch.ones(1))[1].item() == 2


def test_a_second_backward_is_refused_as_in_the_loop(options, device):
    model = ParallelBranches([mlp(), mlp()], device, merge="cat", **options)
    for _ in range(CALLS):
        total = model(torch.ones(1, 4, device=device)).sum()
        total.backward()
        with pytest.raises(RuntimeError, match="a second time"):
            total.backward()


def test_a_weight_that_changes_before_backward_is_refused_as_in_the_loop(options, device):
    model = ParallelBranches([mlp(), mlp()], device, merge="cat", **options)
    for _ in range(CALLS):
        total = model(torch.ones(1, 4, device=device)).sum()
        with torch.no_grad():
            model[0][2].bias.add_(1)  # Backward does not read this one.
            total.backward(retain_graph=True)
            model[0][2].weight.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            total.backward()
        del total


def test_a_module_is_freed_without_the_garbage_collector(options, device):
    # Torch imports this on demand, which leaves the frames above the import in a cycle.
    importlib.import_module("torch._dynamo")
    model = ParallelBranches([mlp(), nn.Tanh()], device, merge="cat", **options)
    gc.collect()
    gc.disable()
    try:
        for _ in range(CALLS):
            x = torch.ones(1, 4, device=device)
            loss_of(model(x)).backward()
        references = [weakref.ref(value) for value in (x, model, model[0], model[0][0].weight)]
        del x, model
        assert [reference() for reference in references] == [None] * 4
    finally:
        gc.enable()
