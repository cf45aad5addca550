"""Waits and uses of ``record_stream`` that ordinary calls pass without. Each test needs one.

A missing ``record_stream`` shows only when the stream that made a tensor allocates again.
"""

from collections import deque

import pytest
import torch

from branchpar import BranchGraph, CapturedStep, Node, ParallelBranches
from branchpar.core.runtime import streams
from branchpar.replay.graphs import dataflow, trial
from branchpar.replay.graphs.workspace import PRIORITY
from branchpar.solve.driver import copy_stream_for
from tests import simulator
from tests.loop import Apply, assert_close, mlp, runs_as
from tests.simulator import graphs

HOME, AWAY = torch.device("sim:0"), torch.device("sim:1")


def hazards_after_allocating(*owners):
    for stream in owners:
        with stream:
            torch.empty(1, device=stream.device)
    return simulator.reuse_hazards()


def test_an_output_is_not_reused_while_the_caller_reads_it():
    stream = torch.Stream(HOME)
    with torch.no_grad():
        ParallelBranches([mlp()], [stream])(torch.ones(4, device=HOME))[0].neg()
    assert hazards_after_allocating(stream) == 0


def test_a_result_that_was_left_on_another_device_is_not_reused_while_it_is_copied():
    nodes = {
        "stray": Node(Apply(lambda self, x: x.to(AWAY)).to(HOME), "x"),
        "there": Node(mlp().to(AWAY), "stray"),
        "here": Node(mlp().to(HOME), "stray"),
        "allocates": Node(
            Apply(lambda self, *_: torch.ones(1, device=AWAY)).to(HOME), "there", "here"
        ),
    }
    graph = BranchGraph(nodes, inputs=["x"], outputs="allocates", strategy="streams")
    with torch.no_grad():
        graph(torch.ones(4, device=HOME))
    assert simulator.reuse_hazards() == 0


def test_a_shared_inputs_gradient_is_summed_before_it_is_used():
    with torch.Stream(HOME):
        model = ParallelBranches([mlp(), mlp(), mlp()], [AWAY, HOME, HOME], strategy="streams")
        x = torch.ones(4, device=HOME, requires_grad=True)
        sum(model(x * 2)).sum().backward()
    assert simulator.races() == []


def replayed_with_a_new_backward(branch):
    """Return the output whose backward has yet to be captured, and so runs eagerly."""
    model = ParallelBranches([branch], HOME, static=True)
    x = torch.ones(3, 4, device=HOME, requires_grad=True)
    for _ in range(6):
        model(x)[0][0].sum().backward()
    assert runs_as(model) == ["replay"]
    return model(x)[0][1]


def test_gradients_of_an_eager_backward_are_not_reused_while_they_are_copied():
    output = replayed_with_a_new_backward(Apply(lambda self, x: (x * 2, self.linear(x))))
    output.sum().backward()
    assert hazards_after_allocating(*(streams.ring(HOME, PRIORITY, n) for n in range(3))) == 0


def test_an_eager_backward_that_raises_still_precedes_the_next_replay():
    class Failing(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 1)

        @staticmethod
        def backward(ctx, gradient):
            if fails:
                marks.append(simulator.mark("backward", HOME))
                raise ZeroDivisionError
            return gradient

    fails, marks = False, []
    output = replayed_with_a_new_backward(
        Apply(lambda self, x: (x * 2, Failing.apply(self.linear(x))))
    )
    fails = True
    with pytest.raises(ZeroDivisionError):
        output.sum().backward()
    assert marks[0].precedes(simulator.mark("caller", HOME))


def test_an_operation_on_two_devices_precedes_the_readers_of_both():
    def step(x, y):
        tensors = [x.exp(), y.exp()]
        torch._foreach_add_(tensors, 1)
        return [(tensor.sin(), tensor.cos()) for tensor in tensors]

    captured, inputs = CapturedStep(step), [torch.ones(2, device=d) for d in (HOME, AWAY)]
    for _ in range(5):
        assert_close(captured(*inputs), step(*inputs))
    assert "replay" in repr(captured) and simulator.races() == []


def test_a_large_block_is_let_go_after_a_wait_for_its_reader():
    owner, reader = (dataflow._Lane(torch.Stream(HOME)) for _ in range(2))
    with reader.stream:
        read = simulator.mark("read", HOME)
    node = dataflow._Node(reader, {reader: 1}, 0.0, reader.stream.record_event())
    block = torch.empty(2**18, device=HOME).untyped_storage()
    owner.held[reader], owner.end = deque([(node, block)]), 100.0
    owner.release()
    with owner.stream:
        assert read.precedes(simulator.mark("reuse", HOME))
    assert len(owner.held[reader]) == 0


def test_the_trial_finds_an_allocator_that_fails_on_a_second_stream(monkeypatch):
    def record_stream(_, stream):
        with stream:
            if graphs.capturing().start.precedes(simulator.mark("use", stream.device)):
                raise RuntimeError("not during a capture")

    monkeypatch.setattr(torch.Tensor, "record_stream", record_stream)
    assert "not during a capture" in str(trial.why_not_across.__wrapped__((HOME, AWAY)))


def test_a_solvers_copies_come_after_the_callers_work():
    written = simulator.mark("data", HOME)
    with copy_stream_for(HOME, [HOME, AWAY]) as stream, stream:
        assert written.precedes(simulator.mark("copy", HOME))
