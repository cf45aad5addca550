"""Planning a placement, keeping it, and saving it."""

import copy
import io
import json
import pickle
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from branchpar import ParallelBranches
from branchpar.core import placement
from tests.loop import CALLS, assert_acts_alike, assert_close, mlp, pair, training


def where(model):
    return [str(next(branch.parameters()).device) for branch in model.values()]


@pytest.fixture
def found():
    return list(map(str, placement.visible_accelerators()))


@given(st.lists(st.integers(0, 100), min_size=1, max_size=12), st.integers(1, 4))
def test_balance_leaves_no_slot_more_than_one_item_ahead(sizes, count):
    slots = placement.balance(sizes, range(count))
    shares = [[size for size, s in zip(sizes, slots, strict=True) if s == i] for i in range(count)]
    fullest = max(filter(None, shares), key=sum)
    assert sum(fullest) - min(fullest) <= min(map(sum, shares))
    assert len(set(slots)) == min(count, len(sizes))


def test_auto_balances_bytes_and_keeps_ties_together(monkeypatch):
    invented = [torch.device("cuda", index) for index in range(2)]
    monkeypatch.setattr(placement, "visible_accelerators", lambda: invented)
    branches = {
        name: nn.Linear(10, width, bias=False)
        for name, width in zip("abcde", (5, 2, 5, 6, 1), strict=True)
    }
    branches["c"].weight = branches["a"].weight
    devices, _ = placement.plan_placement("auto", branches)
    assert [device.index for device in devices] == [1, 1, 1, 0, 0]

    with pytest.raises(ValueError, match=r"parameter 'c.weight'.*cuda:0 and cuda:1"):
        placement.plan_placement([invented[i] for i in (0, 0, 1, 0, 0)], branches)
    with pytest.raises(
        ValueError, match=r"'b' is assigned to cuda:5, but 2 GPUs are visible \(cuda:0"
    ):
        placement.plan_placement(["cuda:0", "cuda:5", *["cuda:0"] * 3], branches)

    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert set(placement.plan_placement("auto", branches)[0]) == {invented[1]}


def test_auto_uses_what_is_there(found):
    model = ParallelBranches([mlp() for _ in range(4)], "auto")
    assert model.devices == where(model) == ((found or ["cpu"]) * 4)[:4]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (lambda d: {"devices": [d, "cuda:99"]}, ValueError, "'b' is assigned to cuda:99, but"),
        (lambda d: {"devices": [d, "gpu"]}, ValueError, "'gpu', which is no device"),
        (lambda d: {"devices": [d, 1.5]}, TypeError, "1.5, which is no device"),
        (lambda d: {"devices": [d]}, ValueError, "1 entries .* 2 branches"),
        (lambda d: {"devices": {"a": d, "c": d}}, ValueError, r"\['a', 'c'\].*\['a', 'b'\]"),
        (lambda d: {"devices": d, "home": "cuda:99"}, ValueError, "home is cuda:99"),
        (lambda d: {"devices": d, "strategy": "fast"}, ValueError, "'fast' is unknown"),
        (lambda d: {"devices": d, "merge": "concat"}, ValueError, "'concat' is unknown"),
        (lambda d: {"devices": d, "merge": "sum", "dim": 1}, ValueError, "dim=1"),
        (lambda d: {"devices": d, "merge": nn.Linear(1, 1)}, ValueError, "next layer"),
        (lambda d: {"devices": d, "static": "yes"}, TypeError, "'yes'"),
    ],
)
def test_bad_options_move_nothing(arguments, error, message, device):
    branches = nn.ModuleDict({"a": mlp(), "b": mlp()})
    with pytest.raises(error, match=message):
        ParallelBranches(branches, **arguments(device))
    assert where(branches) == ["cpu", "cpu"]


@pytest.mark.parametrize(
    ("branches", "error", "message"),
    [
        ([], ValueError, "no branches"),
        (nn.Tanh(), TypeError, "is a Tanh"),
        (mlp(), TypeError, "is a Sequential"),
        ([torch.tanh], TypeError, "branch '0' is a builtin"),
        ({"place": nn.Tanh()}, ValueError, "'place' cannot name"),
        ({"devices": nn.Tanh()}, ValueError, "'devices' cannot name"),
        ({"a.b": nn.Tanh()}, ValueError, "'a.b' cannot name"),
        ({1: nn.Tanh()}, TypeError, "not a string"),
    ],
)
def test_bad_branches(branches, error, message):
    with pytest.raises(error, match=message):
        ParallelBranches(branches)


@pytest.mark.accelerators(1)
def test_splitting_a_shared_buffer_names_it(device):
    shared = nn.BatchNorm1d(4, affine=False)
    model = ParallelBranches([mlp(shared), mlp(shared)])
    with pytest.raises(ValueError, match=r"buffer '1\.1\.running_mean'"):
        model.place([device, "cpu"])
    assert where(model) == model.devices == ["cpu", "cpu"]


@pytest.mark.accelerators(1)
def test_a_move_that_fails_is_undone(device):
    class Immovable(nn.Linear):
        def _apply(self, fn, recurse=True):
            if fn(torch.ones(1)).device == device:
                raise torch.OutOfMemoryError
            return super()._apply(fn)

    branches = nn.ModuleDict({"a": mlp(), "b": Immovable(1, 1)})
    with pytest.raises(torch.OutOfMemoryError):
        ParallelBranches(branches, device)
    assert where(branches) == ["cpu", "cpu"]


def test_it_is_a_container():
    branches = [mlp(), mlp(), nn.Tanh()]
    listed = ParallelBranches(branches)
    assert (len(listed), list(listed), listed[-1]) == (3, branches, branches[2])
    assert type(listed[1:]) is nn.ModuleList and list(listed[1:]) == branches[1:]
    assert list(listed.state_dict()) == list(nn.ModuleList(branches).state_dict())
    with pytest.raises(IndexError):
        listed[3]

    names = dict(zip(["home", "merge", "static"], branches, strict=True))
    named = ParallelBranches(names)
    assert (list(named), dict(named.items()), named["home"]) == (list(names), names, named.home)
    assert "merge" in named and "other" not in named
    assert list(named.state_dict()) == list(nn.ModuleDict(names).state_dict())
    assert named.devices == {"home": "cpu", "merge": "cpu", "static": None}
    assert named.place(json.loads(json.dumps(named.devices))) is named


def test_a_placement_survives_its_parent(placement, device):
    model = ParallelBranches([mlp(), mlp(), mlp()], placement)
    parent = nn.Sequential(nn.Linear(4, 4), model)
    on_cpu = copy.deepcopy(parent).cpu().state_dict()
    for change in (
        lambda: parent.to(device),
        lambda: parent.half().double().float(),
        lambda: parent.cpu().to(device),
        lambda: parent.cpu().double().to(device, torch.float32),
        lambda: parent.load_state_dict(on_cpu),
        lambda: parent.to("meta").to_empty(device=device),
        lambda: parent.load_state_dict(on_cpu, assign=True),
    ):
        change()
        assert where(model) == model.devices == placement
    assert_close(parent.cpu().state_dict(), on_cpu)
    assert where(model) == model.devices == ["cpu"] * 3


@pytest.mark.accelerators(1)
def test_parking_takes_home_and_branches_without_weights_along(device):
    model = ParallelBranches([mlp(), nn.Tanh()], device, home=device).cpu().double()
    assert {y.device.type for y in model(torch.ones(1, 4).double())} == {"cpu"}
    assert {y.device for y in model.to(device)(torch.ones(1, 4).double())} == {device}
    assert model.devices == [str(device)] * 2


@pytest.mark.accelerators(1)
def test_without_devices_to_is_the_ordinary_one(device):
    model = ParallelBranches([mlp(), mlp()])
    assert model.to(device).devices == [str(device)] * 2
    model(torch.ones(1, 4))
    model[1].cpu()
    assert model.devices == [str(device), "cpu"]
    assert_close(model(torch.ones(1, 4))[1], model[1](torch.ones(1, 4)))


def test_built_on_meta_and_then_assigned(placement):
    with torch.device("meta"):
        model = ParallelBranches([mlp(), mlp(), mlp()], placement)
    model.load_state_dict(nn.ModuleList([mlp(), mlp(), mlp()]).state_dict(), assign=True)
    assert where(model) == placement


@pytest.mark.accelerators(1)
def test_a_stream_as_an_entry(device, options):
    stream, seen = torch.Stream(device), []
    model, loop = pair([mlp(), mlp()], device, "cat", **options)
    model.place([stream, device])
    assert_acts_alike(model, loop, training(device))
    assert model.devices == copy.deepcopy(model).devices == [str(device)] * 2
    if "static" not in options:
        model[0].register_forward_hook(lambda *_: seen.append(torch.accelerator.current_stream()))
        model(torch.ones(1, 4, device=device))
        assert seen == [stream]


def test_a_deep_copy_is_independent(placement, options, device):
    model, loop = pair([mlp(), mlp(), nn.Tanh()], placement, "cat", **options)
    assert_acts_alike(model, loop, training(device))
    before, duplicate = copy.deepcopy(model.state_dict()), copy.deepcopy(model)
    assert_acts_alike(duplicate, loop, training(device))
    assert_close(model.state_dict(), before)
    assert duplicate.cpu().to(device).devices == placement


def test_a_pickle_keeps_the_placement(placement, options, device):
    model = ParallelBranches([mlp(), mlp(), mlp()], placement, merge="sum", **options)
    x = torch.randn(2, 4).to(device)
    outputs = [model(x).detach() for _ in range(CALLS)]
    saved = pickle.dumps(model.cpu())
    assert saved.count(b"branchpar") == 1  # Only the public class, so the rest may change.
    restored = pickle.loads(saved).to(device)
    assert where(restored) == placement
    assert_close(restored(x), outputs[-1])


def test_a_module_from_a_machine_with_other_gpus():
    model = ParallelBranches([mlp(), nn.Tanh()], "cpu")
    state = model.__getstate__()
    state["_options"] |= {"devices": {"0": "cuda:98", "1": "cuda:99"}, "home": "cuda:98"}
    restored = ParallelBranches.__new__(ParallelBranches)
    restored.__setstate__(state)
    assert_close(restored(torch.ones(1, 4)), model(torch.ones(1, 4)))

    state["_options"]["format"] = 99
    with pytest.raises(RuntimeError, match="format 99"):
        restored.__setstate__(state)


@pytest.mark.parametrize(
    "devices",
    [
        pytest.param(["cuda:0", "cpu"], marks=pytest.mark.gpus(1)),
        pytest.param(["cuda:0", "cuda:1"], marks=pytest.mark.gpus(2)),
    ],
)
def test_saved_on_gpus_and_opened_on_the_cpu(devices):
    model, file = ParallelBranches([mlp(), mlp()], devices), io.BytesIO()
    torch.save({"module": model, "state": model.state_dict()}, file)
    file.seek(0)
    loaded = torch.load(file, map_location="cpu", weights_only=False)
    plain, x = nn.ModuleList([mlp(), mlp()]), torch.randn(2, 4)
    plain.load_state_dict(loaded["state"])
    assert_close(tuple(branch(x) for branch in plain), model(x))
    assert_close(loaded["module"](x), model(x))
    assert loaded["module"].cuda().devices == devices


def test_a_module_saved_in_format_1_opens():
    path = Path(__file__).parents[1] / "data/branches-format-1.pt"
    model = torch.load(path, weights_only=False)
    assert model(torch.ones(1, 2)).tolist() == [[[2.5], [4.5]]]
    assert model.devices == {"a": "cpu", "b": "cpu"}
    assert "strategy='threads', home='cpu'" in repr(model) and "static=True" in repr(model)
