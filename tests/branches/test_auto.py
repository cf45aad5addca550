"""``devices="auto"`` counts what training takes, against each device's free memory."""

import copy
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from branchpar import BranchGraph, Node, ParallelBranches, describe, parallelize
from branchpar.core import placement
from tests.commands import run
from tests.loop import section, training
from tests.spreading import Decoder, assert_same_values, gpus, places, stack, whole_loop

LAYER = 4 * 80  # The bytes that training takes for one layer of a stack.
pytestmark = pytest.mark.accelerators(4)


@pytest.fixture
def rooms(monkeypatch):
    """A list to fill with each device's free memory, in layers."""
    sizes = [100] * 4
    monkeypatch.setattr(placement, "free_memory", lambda d, may_open=False: sizes[d.index] * LAYER)
    monkeypatch.setattr(
        placement, "usable_devices", lambda: list(map(torch.device, gpus(*range(len(sizes)))))
    )
    return sizes


def layers_on(branch):
    return places(branch)[::2]


def test_frozen_weights_count_as_such(rooms):
    rooms[:] = 3, 3
    branches = [stack(4).requires_grad_(False), stack(3), stack(4).requires_grad_(False)]
    assert ParallelBranches(branches, "auto").devices == gpus(1, 0, 1)


def test_a_full_device_is_left_out(rooms):
    rooms[:] = 0, 5, 0, 5
    assert ParallelBranches([stack(4), stack(2), stack(2)], "auto").devices == gpus(1, 3, 3)


def test_only_what_fits_nowhere_is_spread(rooms, device):
    rooms[:] = 4, 4, 4
    loop = whole_loop(branches := [stack(9), stack(3)], device)
    model = ParallelBranches(branches, "auto", merge="cat")
    assert list(map(layers_on, model)) == [[0] * 4 + [1] * 4 + [2], [2] * 3]
    assert [(d["need"], d["room"]) for d in section(model)["devices"]] == [(4 * LAYER,) * 2] * 3
    text = " ".join(str(describe(model)).split())
    assert f"{device} needs 1.2 KiB of its 1.2 KiB" in text and f"has 0 to 3 on {device};" in text
    assert_same_values(model, loop, training(device))


def test_devices_are_taken_in_another_order_if_only_that_fits(rooms):
    rooms[:] = 9, 3
    branch = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 36))
    assert layers_on(ParallelBranches([branch], "auto")) == [1, 1, 0]


def test_the_weights_own_memory_counts_as_room(rooms):
    rooms[:] = (3,)
    assert ParallelBranches([stack(4).to(gpus(0)[0])], "auto").devices == gpus(0)


@pytest.mark.parametrize(
    ("depths", "chunks", "expected"),
    [
        ((6, 2), 1, [[0] * 6, [1] * 2]),
        ((6, 2), 4, [[0, 0, 1, 1, 2, 2], [3, 3]]),
        ((9, 8, 8, 8), 4, [[0] * 9, [1] * 8, [2] * 8, [3] * 8]),
    ],
)
def test_with_chunks_a_branch_is_cut_if_devices_would_idle(rooms, depths, chunks, expected):
    model = ParallelBranches(list(map(stack, depths)), "auto", chunks=chunks)
    assert list(map(layers_on, model)) == expected


def test_a_chain_of_nodes_is_cut(rooms, device):
    rooms[:] = 3, 3
    loop = nn.Sequential(stack(2), nn.Tanh(), stack(2), nn.Sigmoid(), stack(2))
    nodes = {f"n{i}": Node(m, f"n{i - 1}") for i, m in enumerate(copy.deepcopy(loop), 1)}
    graph = BranchGraph(nodes, inputs=["n0"], outputs="n5", devices="auto")
    assert layers_on(graph) == [0, 0, 0, 1, 1, 1]
    assert_same_values(graph, loop.to(device), training(device))


@pytest.mark.parametrize("chunks", [1, 2])
def test_parallelize_cuts_a_model_that_is_too_large(rooms, chunks, device):
    rooms[:] = 4, 4
    loop = Decoder()
    model = parallelize(copy.deepcopy(loop), devices="auto", chunks=chunks)
    assert set(places(model)) == {0, 1}
    assert_same_values(model, loop.to(device), training(device))


def test_nothing_moves_if_nothing_fits(rooms):
    rooms[:] = 4, 3
    branches = nn.ModuleDict({"large": stack(7), "small": stack(1)})
    with pytest.raises(ValueError, match="finds no room") as error:
        ParallelBranches(branches, "auto")
    rows = [" ".join(line.split()) for line in str(error.value).splitlines()]
    assert {"branch 'large' needs 2.2 KiB", f"{gpus(1)[0]} has 960 B"} <= set(rows)
    assert set(places(branches)) == {None}


@given(
    st.lists(st.integers(1, 9), min_size=1, max_size=4),
    st.lists(st.integers(0, 9), min_size=1, max_size=4),
    st.sampled_from([1, 4]),
)
def test_a_plan_on_the_meta_device_fits_whenever_one_exists(rooms, depths, sizes, chunks):
    rooms[:] = sizes
    with torch.device("meta"):
        branches = list(map(stack, depths))
    if sum(depths) > sum(sizes):
        with pytest.raises(ValueError, match="finds no room"):
            ParallelBranches(branches, "auto", chunks=chunks)
        return
    model = ParallelBranches(branches, "auto", chunks=chunks)
    needs = {d["device"]: d["need"] for d in section(model)["devices"] if d["need"]}
    used = layers_on(model.to_empty(device=gpus(0)[0]))
    assert needs == {gpus(index)[0]: used.count(index) * LAYER for index in used}
    assert all(used.count(index) <= size for index, size in enumerate(sizes))


CAPPED = """
import torch, pytest
from torch import nn
from branchpar import ParallelBranches, describe

total = torch.cuda.get_device_properties(0).total_memory
for index in range(4):
    torch.cuda.set_per_process_memory_fraction(min(1.0, 2**30 / total), index)

def train(devices):
    with torch.device("meta"):
        branches = [nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(n))) for n in (36, 6)]
    model = ParallelBranches(branches, devices, merge="sum").to_empty(device="cuda")
    for layer in model.modules():
        getattr(layer, "reset_parameters", int)()
    optimizer, losses = torch.optim.Adam(model.parameters(), 1e-5, fused=True), []
    x = torch.randn(16, 2048, device="cuda")
    for _ in range(3):
        optimizer.zero_grad()
        (loss := model(x).square().mean()).backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[2] < losses[0]
    return model, optimizer

with pytest.raises(torch.OutOfMemoryError):
    train("cuda:0")
import gc; gc.collect()
model, optimizer = train("auto")
totals = describe(model).sections[0].devices
held = [t for p in model.parameters() for t in (p, p.grad, *optimizer.state[p].values())]
ratios = [t.need / sum(x.nbytes for x in held if str(x.device) == t.device) for t in totals]
print(*ratios)
"""


@pytest.mark.gpus(4)
def test_a_model_trains_that_fits_on_no_one_gpu():
    *_, ratios = run(sys.executable, "-c", CAPPED).splitlines()
    assert len(ratios.split()) > 2 and all(0.8 < float(ratio) < 1.2 for ratio in ratios.split())
