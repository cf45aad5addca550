"""Streams by data flow give the plain loop's results, whatever a program does with its memory.

On the simulator, any race within a capture fails a test. On a GPU, streams are held back.
"""

import random
from functools import partial

import pytest
import torch
from torch import nn

from branchpar import CapturedStep
from branchpar.replay.graphs import dataflow
from branchpar.replay.graphs.accesses import LatestAccesses
from branchpar.replay.graphs.cuda import Memory
from branchpar.replay.graphs.workspace import BACKENDS
from tests.loop import assert_close, section

pytestmark = pytest.mark.accelerators(1)
SIZE = 8


@torch.library.custom_op("tests::doubled_in_place", mutates_args=["x"])
def doubled_in_place(x: torch.Tensor) -> None:
    x.mul_(2)


class Cubed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return (gradient * ctx.saved_tensors[0] ** 2).mul_(3)


def _differentiated(a, b):
    with torch.enable_grad():
        leaf = a.clone().requires_grad_()
        return torch.autograd.grad((Cubed.apply(leaf.tanh()) @ b.clone()).mean(), leaf)[0]


# Each takes two square tensors, which may be the same, and returns another or None.
STATEMENTS = [
    lambda a, b: (a + b).tanh(),
    lambda a, b: (a @ b.t()).sin(),
    lambda a, b: a.t(),
    lambda a, b: torch.cat([a[:3], b[3:]]),
    lambda a, b: a.softmax(0) * b[0],
    lambda a, b: a.mul_(0.5),
    lambda a, b: a[2:5].add_(b[:3].cos()).mean() * b,
    lambda a, b: a[:, 1].copy_(b[0].clone())[:, None] * b,
    lambda a, b: torch.sub(b.cos(), 1, out=a),
    lambda a, b: torch.neg(b, out=a.new_empty(0)),
    lambda a, b: torch.empty_like(a).fill_(1).add_(b),
    lambda a, b: torch.zeros(SIZE, SIZE, device=a.device).addmm_(a.tanh(), b.tanh(), alpha=0.1),
    lambda a, b: a + torch.rand_like(b) / 4,
    lambda a, b: torch._foreach_mul_([a], 0.9)[0],
    lambda a, b: nn.functional.batch_norm(a.t() * 1, b[0], b[1].abs_(), training=True),
    _differentiated,
]


def program(seed, statements=STATEMENTS):
    """Values are dropped as it goes, so that their memory is used again."""

    def run(state, x):
        chooser, values = random.Random(seed), [x * 1, *state]
        for _ in range(60):
            made = chooser.choice(statements)(chooser.choice(values), chooser.choice(values))
            values += [made] if made is not None else []
            if len(values) > 7:
                values.pop(chooser.randrange(len(values)))
        return torch.stack(values)

    return run


@pytest.fixture
def held_back(monkeypatch, device):
    release, chooser = dataflow._Lane.release, random.Random(0)

    def slowly(lane):
        release(lane)
        if chooser.random() < 0.3:
            with dataflow.streams.on_streams(lane.stream):
                torch.cuda._sleep(200_000)

    if device.type == "cuda":
        monkeypatch.setattr(dataflow._Lane, "release", slowly)


def both_results(run, device, calls=6):
    results, steps = [], []
    for wrap in (CapturedStep, lambda step: step):
        torch.manual_seed(0)
        state = list(torch.randn(3, SIZE, SIZE).to(device))
        steps.append(wrap(partial(run, state)))
        results.append(
            [[steps[-1](torch.randn(SIZE, SIZE).to(device)) for _ in range(calls)], state]
        )
    return results, " ".join(section(steps[0])["notes"])


@pytest.mark.parametrize("seed", range(12))
def test_a_random_program(device, held_back, seed):
    results, notes = both_results(program(seed), device)
    assert_close(*results)
    assert "by their data flow" in notes and "keep the streams" not in notes


@pytest.mark.parametrize("seed", range(3))
def test_a_custom_operation_is_a_barrier(device, held_back, seed):
    statements = [*STATEMENTS, lambda a, b: doubled_in_place(a)]
    results, notes = both_results(
        lambda *args: program(seed, statements)(*args) + _last(args), device
    )
    assert_close(*results)
    assert "After doubled_in_place, operations keep the streams" in notes


def _last(args):
    doubled_in_place(made := args[1] + 1)
    return made


def with_an_unseen_kernel(state, x):
    first, second = program(0)(state, x), x.exp()
    with torch.utils._python_dispatch._disable_current_modes():
        second.add_(first[0])
    return program(1)([second, *state], x)


def test_so_is_a_kernel_that_no_mode_sees(device, held_back):
    results, notes = both_results(with_an_unseen_kernel, device)
    assert_close(*results)
    assert "After a kernel that is none of torch's operations" in notes


def goes_wrong(device):
    found = [both_results(program(seed), device)[0] for seed in range(4)]
    if device.type == "sim":
        from tests import simulator

        races = simulator.races()
        simulator.reset()
        return bool(races)
    return any(not torch.allclose(ours[0][-1], loop[0][-1], 1e-4, 1e-4) for ours, loop in found)


def test_the_programs_catch_a_write_that_does_not_wait_for_readers(device, held_back, monkeypatch):
    monkeypatch.setattr(LatestAccesses, "before_write", LatestAccesses.before_read)
    assert goes_wrong(device)


@pytest.mark.gpus(1)
def test_the_programs_catch_memory_that_is_used_again_too_soon(device, held_back, monkeypatch):
    release = dataflow._Lane.release
    monkeypatch.setattr(dataflow._Lane, "release", lambda lane: (lane.held.clear(), release(lane)))
    assert goes_wrong(device)


def test_with_little_memory_a_capture_is_a_plain_one(device, monkeypatch):
    monkeypatch.setattr(BACKENDS[device.type], "memory", lambda _: Memory(1, 1, 60, 100))
    results, notes = both_results(program(0), device)
    assert_close(*results)
    assert "Memory is short" in notes and "data flow" not in notes


def test_so_is_one_of_many_shapes(device):
    step = CapturedStep(lambda x: x.sin() + x.cos())
    for size in [*range(1, 11)] * 12:
        x = torch.ones(size, device=device)
        assert_close(step(x), x.sin() + x.cos())
    assert "Many shapes share its memory" in " ".join(section(step)["notes"])


def test_a_layers_two_gradients_do_not_wait_for_each_other(device, monkeypatch):
    nodes, note = [], dataflow.DataFlow._note
    monkeypatch.setattr(
        dataflow.DataFlow,
        "_note",
        lambda flow, node, read, *rest: (
            nodes.append((node, len(read))) or note(flow, node, read, *rest)
        ),
    )
    layers = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(8))).to(device)

    def step(x):
        layers.zero_grad()
        layers(x).sum().backward()

    captured = CapturedStep(step)
    for _ in range(6):
        captured(torch.ones(2, 4, device=device))
    of_weight, of_input, _ = [node for node, operands in nodes if operands == 2][-3:]
    assert not of_weight.precedes(of_input.clock) and not of_input.precedes(of_weight.clock)


def test_without_the_drivers_count_operations_keep_their_streams(device, monkeypatch):
    monkeypatch.setattr(BACKENDS[device.type], "launches", lambda _: -1)
    results, notes = both_results(with_an_unseen_kernel, device)
    assert_close(*results)
    assert "After a failed query of the driver" in notes
