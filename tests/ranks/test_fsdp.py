"""Branches under FSDP's ``fully_shard`` give the results of one process."""

import copy
import threading
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

from branchpar import CapturedStep, FallbackWarning, ParallelBranches
from branchpar.core.placement import visible_accelerators
from tests.loop import CALLS, Apply, Loop, Unseen, assert_close, mlp
from tests.ranks.test_data_parallel import middle

pytestmark = pytest.mark.real_devices


@pytest.fixture
def shard(device, last):
    with torch.accelerator.device_index(device.index):  # FSDP takes the current one.
        mesh = init_device_mesh(device.type, (last + 1,))
        yield lambda module, **options: fully_shard(module, mesh=mesh, **options)


def whole(model):
    """Gather the weights through the CPU, since gloo gathers no DTensor on a GPU."""
    parts = [None] * dist.get_world_size()
    dist.all_gather_object(parts, [p.detach().to_local().cpu() for p in model.parameters()])
    return list(map(torch.cat, zip(*parts, strict=True)))


def assert_trains_as_one_process(model, plain, device, wrap=None):
    """Return the warnings of its fallbacks."""
    optimizers = [torch.optim.SGD(own.parameters(), 0.1) for own in (model, plain)]

    def step(x, own=model, optimizer=optimizers[0]):
        optimizer.zero_grad()
        (output := own(x)).square().mean().backward()
        optimizer.step()
        return output.detach()

    ours = wrap(step, optimizers[0]) if wrap else step
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FallbackWarning)
        for x in torch.randn(CALLS, dist.get_world_size(), 5, 4).to(device):
            expected = step(x.flatten(0, 1), plain, optimizers[1]).split(5)
            assert_close(ours(x[dist.get_rank()]), expected[dist.get_rank()])
    assert_close(whole(model), [p.detach().cpu() for p in plain.parameters()])
    return [str(own.message) for own in caught if own.category is FallbackWarning]


@pytest.mark.parametrize(
    ("kind", "sharded", "options"),
    [
        ("branches", "each", {}),
        ("branches", "each", {"strategy": "threads"}),
        ("branches", "each", {"static": True}),
        ("branches", "root", {"strategy": "streams"}),
        ("branches", "root", {"static": True}),
        ("branches", "middle", {"strategy": "threads"}),
        ("branches", "layers", {"strategy": "streams"}),
        ("branches", "each", {"chunks": 2}),
        ("branches", "each", CapturedStep),
        ("graph", "each", {"strategy": "streams"}),
        ("graph", "root", {"static": True}),
        ("graph", "root", {"chunks": 2}),
        ("graph", "root", CapturedStep),
        ("parallelized", "each", {"static": True}),
    ],
    ids=str,
)
def test_weights_are_those_of_one_process(kind, sharded, options, device, shard):
    wrap, options = (None, options) if isinstance(options, dict) else (options, {})
    trunk, branches = mlp().to(device), [mlp().to(device) for _ in range(3)]
    plain = copy.deepcopy(nn.Sequential(trunk, Loop(branches, [device] * 3, "cat")))
    model = nn.Sequential(trunk, middle(kind, branches, options))
    model(torch.ones(5, 4, device=device))  # What it has learnt before must not count.
    parts = {"each": branches, "middle": [model[1]], "layers": [own[0] for own in branches]}
    for part in (*parts.get(sharded, ()), model):
        shard(part)
    reasons = assert_trains_as_one_process(model, plain, device, wrap)
    assert all("FSDP gathers and frees" in reason for reason in reasons), reasons
    assert bool(reasons) == bool(device.type != "cpu" and (wrap or "static" in options))


@pytest.mark.parametrize(("strategy", "chunks"), [("streams", 2), ("threads", 1)])
def test_branches_run_where_their_caller_does(strategy, chunks, device, shard):
    def place():
        stream = device.type != "cpu" and torch.accelerator.current_stream(device)
        return threading.get_ident(), stream

    places = Unseen()
    branches = [Apply(lambda self, x: places.append(place()) or self.linear(x)) for _ in "abc"]
    model = shard(ParallelBranches(branches, device, strategy=strategy, chunks=chunks))
    with torch.no_grad():
        for _ in range(3):
            model(torch.ones(5, 4, device=device))
    assert places == [place()] * 9 * chunks


def test_branches_as_the_root_are_built_on_meta_and_offloaded(device, shard):
    plain = Loop([mlp() for _ in range(4)], [device] * 4, "cat")
    model = ParallelBranches(
        list(copy.deepcopy(plain).to("meta")), device, merge="cat", home=device
    )
    policy = CPUOffloadPolicy(pin_memory=False)
    for part in (*model, model):
        shard(part, offload_policy=policy)
    model.to_empty(device="cpu")
    size, rank = dist.get_world_size(), dist.get_rank()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        if len(local := ours.detach().to_local()):
            local.copy_(theirs.detach().chunk(size)[rank])
    assert not assert_trains_as_one_process(model, plain, device)


@pytest.mark.accelerators(1)
@pytest.mark.parametrize("is_spread", [False, pytest.param(True, marks=pytest.mark.gpus(2))])
def test_a_ranks_branches_on_several_devices_are_an_error(is_spread, device, shard):
    other = next((own for own in visible_accelerators() if own != device), "cpu")
    model = ParallelBranches([mlp(), mlp()], [device, [device, other] if is_spread else other])
    for part in (*model, model):
        shard(part)
    with pytest.raises(ValueError, match=f"FSDP keeps .* on one device.* {device} and {other}"):
        model(torch.ones(5, 4, device=device))
