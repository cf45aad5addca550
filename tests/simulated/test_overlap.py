"""No branch waits for another, forward or backward, however the threads are timed.

conftest.py also fails each of these tests on a race or an early reuse of memory.
"""

import threading
from contextlib import ExitStack
from itertools import combinations

import pytest
import torch
from torch import nn

from branchpar import Each, ParallelBranches
from branchpar.replay.graphs.workspace import BACKENDS
from tests import simulator
from tests.loop import CALLS, assert_acts_alike, mlp, pair, training
from tests.simulator import kernels

HOME = torch.device("sim:0")
PLACEMENTS = [(0, 1), (1, 0), (1, 2), (0, 1, 2), (0, 1, 1), (1, 1, 2, 2), (0, 1, 2, 3), (3, 2, 1)]
placements = pytest.mark.parametrize("indices", PLACEMENTS, ids=str)


def devices_of(indices):
    return [f"sim:{index}" for index in indices]


class Probe(nn.Module):
    """Marks the start and the end of its forward and of its backward.

    In line, what follows the input's gradient may wait for the copies that take those back.
    """

    def __init__(self, is_in_line=False):
        super().__init__()
        self.is_in_line = is_in_line
        self.weight = nn.Parameter(torch.ones(2))
        self.marks = {"forward": [], "backward": []}
        self.finished = threading.Event()

    def mark(self, phase):
        self.marks[phase].append(simulator.mark(phase, self.weight.device))

    def forward(self, x):
        self.marks = {"forward": [], "backward": []}
        self.finished.clear()
        self.mark("forward")
        weight = self.weight * 1
        output = (x := x * 1) * weight
        self.mark("forward")
        output.register_hook(lambda _: self.mark("backward"))
        (x if self.is_in_line and x.requires_grad else weight).register_hook(
            lambda _: self.mark("backward") or self.finished.set()
        )
        return output


def any_ordered(probes, phase, *, across_devices=False):
    return any(
        simulator.ordered(early, late)
        for first, second in combinations(probes, 2)
        if not across_devices or first.weight.device != second.weight.device
        for early in first.marks[phase]
        for late in second.marks[phase]
    )


def step(model, *, stall=False):
    """With ``stall``, the last branch ends its backward before the one before it has begun."""
    x = torch.ones(2, device=HOME, requires_grad=True)
    outputs = model(x * 1)
    if stall:
        outputs[-2].register_hook(lambda _: None if model[-1].finished.wait(60) else pytest.fail())
    torch.cat(outputs).sum().backward()
    assert x.grad.tolist() == [len(model)] * 2


@placements
@pytest.mark.parametrize("strategy", ["auto", "streams", "threads"])
@pytest.mark.parametrize("stall", [False, True])
def test_no_branch_waits_for_another(indices, strategy, stall):
    is_in_line = strategy == "auto"
    probes = [Probe(is_in_line) for _ in indices]
    model = ParallelBranches(probes, devices_of(indices), strategy=strategy)
    for _ in range(3):
        # The home device's thread cannot wait for a branch that it has to run itself.
        step(model, stall=stall and indices[-1] != 0)
        assert not any_ordered(model, "forward", across_devices=is_in_line)
        # In line, a second gradient for a device may queue behind what the first has started there.
        if not is_in_line or len(set(indices)) == len(indices):
            assert not any_ordered(model, "backward")


@placements
def test_sequential_means_sequential(indices):
    model = ParallelBranches([Probe() for _ in indices], devices_of(indices), strategy="sequential")
    step(model)
    for first, second in combinations(model, 2):
        assert first.marks["forward"][-1].precedes(second.marks["forward"][0])


def test_sequential_branches_with_streams_of_their_own_take_turns_in_backward_too():
    streams = [torch.Stream(HOME) for _ in range(3)]
    model = ParallelBranches([Probe() for _ in streams], streams, strategy="sequential")
    step(model)
    for first, second in combinations(model, 2):
        assert second.marks["backward"][-1].precedes(first.marks["backward"][-1])


@pytest.mark.parametrize(("strategy", "ordered"), [("auto", True), ("streams", False)])
def test_one_device_runs_in_line_unless_asked(strategy, ordered):
    model = ParallelBranches([Probe(), Probe()], HOME, strategy=strategy)
    step(model)
    assert any_ordered(model, "forward") == any_ordered(model, "backward") == ordered


def test_nested_branches_get_streams_of_their_own():
    inner = [
        ParallelBranches([Probe(), Probe()], HOME, merge="sum", strategy="streams") for _ in "ab"
    ]
    model = ParallelBranches(inner, strategy="streams")
    model(torch.ones(2, device=HOME))
    assert not any_ordered([*inner[0], *inner[1]], "forward")


def test_own_inputs_are_copied_before_any_branch_starts():
    model = ParallelBranches([Probe() for _ in range(3)], devices_of((0, 1, 2)))
    model(Each(torch.ones(3, 2, device=HOME)))
    assert not any_ordered(model, "forward")


def test_the_home_branch_does_not_wait_for_the_gradient_of_anothers_own_input():
    """The home branch gets its gradient, and then the other's goes home before it launches."""
    begun, returned = threading.Event(), threading.Event()

    def wait_for(event):
        assert event.wait(60)

    class Home(Probe):
        def forward(self, x):
            output = super().forward(x) * 1
            output.register_hook(lambda _: begun.set() or wait_for(returned))
            return output

    class Away(Probe):
        def forward(self, x):
            x.grad_fn.register_hook(lambda *_: returned.set())
            output = super().forward(x) * 1
            output.register_hook(lambda _: wait_for(begun))
            return output

    model = ParallelBranches([Home(), Away()], devices_of((0, 1)))
    inputs = [torch.ones(2, device=HOME, requires_grad=True) * 1 for _ in model]
    torch.cat(model(Each(inputs))).sum().backward()
    assert not any_ordered(model, "backward")


def test_a_shared_input_is_copied_once_for_each_device(monkeypatch):
    model = ParallelBranches([Probe() for _ in range(5)], devices_of((1, 1, 0, 2, 2)), home=HOME)
    x, copied, launch = torch.ones(2, device=HOME, requires_grad=True), [], kernels.launch

    def noting(name, lane, reads=(), writes=()):
        if name == "peer_copy" and reads[0].device == HOME:
            copied.append(writes[0].device.index)
        return launch(name, lane, reads, writes)

    monkeypatch.setattr(kernels, "launch", noting)
    for _ in range(2):
        model(x)
    assert copied == [1, 2, 1, 2]


def test_the_cpu_starts_once_the_accelerator_has_its_work():
    order = []
    model = ParallelBranches([mlp(), mlp()], ["cpu", HOME])
    for name, branch in model.items():
        branch.register_forward_hook(lambda *_, name=name: order.append(name))
    for _ in range(2):
        model(torch.ones(1, 4, device=HOME))
    assert order[2:] == ["1", "0"]


@pytest.mark.parametrize("merge", [None, "cat"])
@pytest.mark.parametrize("indices", [(0, 1), (1, 2, 3)], ids=str)
def test_replays_on_different_devices_do_not_wait(monkeypatch, merge, indices):
    replays = []

    class Marking(simulator.Graph):
        def replay(self):
            super().replay()
            replays.append(simulator.mark("replay", self._device))

    monkeypatch.setitem(BACKENDS, "sim", Marking)
    model, loop = pair([mlp() for _ in indices], devices_of(indices), merge, static=True)
    assert_acts_alike(model, loop, training(HOME))
    replays.clear()
    training(HOME)(model)
    for phase in (replays[: len(indices)], replays[len(indices) :]):
        assert len(phase) == len(indices)
        assert not any(simulator.ordered(*two) for two in combinations(phase, 2))


def test_a_recording_that_is_called_from_two_streams():
    model = ParallelBranches([mlp(), mlp()], HOME, merge="cat", static=True)
    streams, x = [torch.Stream(HOME), torch.Stream(HOME)], torch.ones(1, 4, device=HOME)
    simulator.reset()
    with torch.no_grad():
        for call in range(CALLS):
            with streams[call % 2]:
                model(x)
    assert simulator.races() == []
    torch.accelerator.synchronize()


# Autograd returns a gradient from another device on the default stream, also in a plain loop.
@pytest.mark.filterwarnings("ignore:.*AccumulateGrad node's stream")
@placements
def test_callers_on_streams_of_their_own(indices, options):
    with ExitStack() as stack:
        for index in reversed(range(4)):
            stack.enter_context(torch.Stream(f"sim:{index}"))
        model = ParallelBranches([mlp() for _ in indices], devices_of(indices), **options)
        for _ in range(CALLS):
            training(HOME)(model)
    assert simulator.races() == []
