"""A list of devices spreads one branch, which then gives the results of the loop on one device."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn

from branchpar import BranchGraph, CapturedStep, Node, ParallelBranches, describe, parallelize
from branchpar.branches.spread.layers import balanced_cuts
from tests.loop import CALLS, assert_close, mlp, runs_as, training
from tests.spreading import Decoder, assert_same_values, gpus, places, stack, whole_loop

two, three = pytest.mark.accelerators(2), pytest.mark.accelerators(3)


def spread_pair(branch, device, indices=(0, 1), **options):
    branches = [branch, mlp()]
    loop, devices = whole_loop(branches, device), [gpus(*indices), gpus(indices[0])[0]]
    return ParallelBranches(branches, devices, merge="cat", **options), loop


def test_cuts_are_balanced_and_in_the_order_of_the_layers():
    assert balanced_cuts(stack(6), "abc") == {"": "a", "2": "b", "3": "b", "4": "c", "5": "c"}
    assert balanced_cuts(stack(3), "abc") == {"": "a", "1": "b", "2": "c"}
    uneven = nn.Sequential(nn.Linear(16, 16), *(nn.Linear(8, 8) for _ in range(4)))
    assert balanced_cuts(uneven, "ab") == {"": "a"} | dict.fromkeys("1234", "b")


def test_frozen_layers_count_for_a_quarter():
    branch = stack(5)
    branch[:4].requires_grad_(False)
    assert balanced_cuts(branch, "ab") == {"": "a", "4": "b"}


def test_blocks_stay_whole_tied_weights_together_and_tables_first():
    later = {"layers.2": "b", "layers.3": "b"}
    assert balanced_cuts(Decoder(), "ab") == {"": "a", **later, "head": "b"}
    assert balanced_cuts(Decoder(is_tied=True), "ab") == {"": "a", **later}


@three
@pytest.mark.parametrize("kind", ["stack", "decoder", "tied"])
def test_results(kind, options, device):
    branch = stack(3) if kind == "stack" else Decoder(is_tied=kind == "tied")
    model, loop = spread_pair(branch, device, (1, 2, 0), **options)
    assert list(dict.fromkeys(places(branch))) == [1, 2, 0]
    assert_same_values(model, loop, training(device), CALLS)


@pytest.mark.accelerators(1)
def test_the_cpu_may_take_some_layers(device):
    loop = whole_loop(branches := [stack(4)], device)
    model = ParallelBranches(branches, [["cpu", device]], merge="cat")
    assert places(model) == [None] * 4 + [0] * 4
    assert_same_values(model, loop, training(device))


@two
def test_a_spread_node_between_others(options, device):
    loop = nn.Sequential(mlp(), Decoder(), mlp())
    first, middle, last = copy.deepcopy(loop)
    nodes = {"a": Node(first, "x"), "b": Node(middle, "a"), "c": Node(last, "b")}
    devices = {"a": gpus(1)[0], "b": gpus(0, 1), "c": device}
    graph = BranchGraph(nodes, inputs=["x"], outputs="c", devices=devices, **options)
    assert_same_values(graph, loop.to(device), training(device), CALLS)


@two
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_inside_repeats_its_draws(is_reentrant, device):
    plain = Decoder(dropout=0.5)
    checkpointed = copy.deepcopy(plain)
    checkpointed.is_reentrant = is_reentrant
    models = (ParallelBranches([branch], [gpus(0, 1)]) for branch in (checkpointed, plain))
    assert_same_values(*models, training(device))


@two
def test_in_a_captured_step(device):
    model, loop = spread_pair(Decoder(), device)
    steps = {}
    for module in (model, loop):

        def train(x, module=module, optimizer=torch.optim.SGD(module.parameters(), 0.1)):  # noqa: B008
            optimizer.zero_grad()
            (loss := module(x).square().mean()).backward()
            optimizer.step()
            return loss.detach()

        steps[module] = CapturedStep(train, train.__defaults__[1]) if module is model else train
    assert_same_values(model, loop, lambda m: steps[m](torch.randn(3, 4).to(device)), 8)
    assert "replay" in repr(steps[model])


@two
def test_under_a_compiler(device):
    model, loop = spread_pair(Decoder(2), device, chunks=2)
    model.compile(backend="eager")
    assert_same_values(model, loop, training(device), 2)


@two
def test_under_a_transform(device):
    model, loop = spread_pair(Decoder(), device)
    x = torch.randn(3, 4).to(device)
    assert_close(torch.vmap(model)(x[:, None]), loop(x)[:, None])


@two
def test_the_cuts_outlast_conversions_and_copies(device):
    model, loop = spread_pair(Decoder(is_tied=True), device)
    expected, stream = places(model), io.BytesIO()
    torch.save(model, stream)
    stream.seek(0)
    parked = torch.load(stream, "cpu", weights_only=False)
    assert set(places(parked)) == {None}
    assert_close(parked(torch.ones(3, 4)), loop(torch.ones(3, 4).to(device)).cpu())
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), parked):
        other.to(device).double().float().cpu().to(device)
        assert places(other) == expected
        other.load_state_dict(copy.deepcopy(loop).state_dict(), assign=True)
        assert other.devices[0] == {"": gpus(0)[0]} | dict.fromkeys(
            ["layers.2", "layers.3"], gpus(1)[0]
        )
        assert_close(*(module(torch.ones(3, 4).to(device)) for module in (other, loop)))


@two
def test_a_pickle_opens_where_a_device_is_missing(device, monkeypatch):
    model, loop = spread_pair(Decoder(), device, chunks=2)
    torch.save(model, stream := io.BytesIO())
    stream.seek(0)
    monkeypatch.setattr("branchpar.branches.options.visible_accelerators", lambda: [device])
    opened = torch.load(stream, device, weights_only=False)
    assert set(places(opened)) == {0} and opened.chunks == 2
    assert_same_values(opened, loop, training(device))


@two
def test_it_is_planned_on_the_meta_device(device):
    loop = whole_loop([Decoder(), mlp()], device)
    with torch.device("meta"):
        branches = [Decoder(), mlp()]
    model = ParallelBranches(branches, [gpus(0, 1), device], merge="cat")
    assert "layers.2, layers.3 and head on" in " ".join(str(describe(model)).split())
    model.to_empty(device=device).load_state_dict(loop.state_dict())
    assert set(places(model[0])) == {0, 1}
    assert_same_values(model, loop, training(device))


@three
def test_devices_gives_what_place_takes(device):
    model, loop = spread_pair(stack(4), device)
    assert model.devices == [gpus(0, 1), str(device)]
    model.place([{"": gpus(2)[0], "3": gpus(1)[0]}, None])
    expected = places(model)
    assert expected == [2] * 6 + [1] * 2 + [0] * 4
    assert places(model.place(devices := model.devices)) == places(model.place(None)) == expected
    assert places(model.place(device).place(devices)) == expected
    assert_same_values(model, loop, training(device))


@two
def test_a_branch_that_the_user_has_spread_stays(device):
    branch = stack(4).to(device)
    loop = whole_loop([branch], device)
    branch[3].to(gpus(1)[0])
    model = ParallelBranches([branch], [gpus(0, 1)], merge="cat")
    assert places(model) == [0] * 6 + [1] * 2
    assert_same_values(model, loop, training(device))


@two
def test_a_new_branch_takes_the_old_ones_devices(device):
    model, _ = spread_pair(stack(4), device)
    model[0] = stack(2)
    assert places(model[0]) == [0, 0, 1, 1]
    model.append(mlp())
    assert set(places(model[2])) == {1}
    del model[1]
    assert_same_values(model, whole_loop(list(model), device), training(device))
    model[0] = nn.Identity()
    assert model.devices == gpus(0, 1)


def shared_layers():
    return nn.Sequential(*[nn.Linear(4, 4)] * 3)


@two
@pytest.mark.parametrize(
    ("make", "entry", "message"),
    [
        (lambda: nn.Linear(4, 4), [0, 1], "cannot be cut over 2 devices: it has only 1 layer"),
        (shared_layers, [0, 1], "1 layer, since '0' and '1' share a parameter"),
        (lambda: Decoder(is_tied=True), {"": 0, "head": 1}, "'b.embed.weight' and 'b.head.weight'"),
        (Decoder, {"": 0, "tail": 1}, "no such submodule"),
        (Decoder, [0, 99], "branch 'b' is assigned to .*:99"),
        (Decoder, [], "an empty list"),
    ],
)
def test_bad_entries_move_nothing(make, entry, message):
    branches = nn.ModuleDict({"a": mlp(), "b": make()})
    with pytest.raises(ValueError, match=message):
        ParallelBranches(branches, {"a": 1, "b": entry})
    assert set(places(branches)) == {None}


@two
def test_a_weight_tied_to_another_branch(device):
    branches = [stack(2), mlp()]
    branches[1][0].weight = branches[0][1][0].weight
    loop = whole_loop(branches, device)
    with pytest.raises(ValueError, match="are one tensor"):
        ParallelBranches(branches, [gpus(0, 1), device])
    model = ParallelBranches(branches, [gpus(0, 1), gpus(1)], merge="cat", chunks=2)
    assert_same_values(model, loop, training(device))


@two
@pytest.mark.parametrize("wrap", ["branches", "parallelize"])
@pytest.mark.parametrize("has_parent", [False, True])
def test_a_plan_on_the_meta_device_outlasts_place_and_assignment(wrap, has_parent):
    with torch.device("meta"):
        branch = Decoder()
    if wrap == "branches":
        model, values = ParallelBranches([branch], [gpus(0, 1)]), nn.ModuleList([Decoder()])
        model.place(model.devices).place(None)
    else:
        model, values = parallelize(branch, devices=gpus(0, 1), chunks=2), Decoder()
    loader, values = (nn.Sequential(m) if has_parent else m for m in (model, values))
    loader.load_state_dict(saved := values.state_dict(), assign=True)
    assert set(places(model)) == {0, 1} and all(value.is_cpu for value in saved.values())
    assert_close([weight.cpu() for weight in model.parameters()], list(values.parameters()))


@three
def test_none_leaves_a_spread_branch_where_the_user_has_moved_it(device):
    model, _ = spread_pair(stack(4), device)
    model[0].to(gpus(2)[0])
    assert set(places(model.place([None, device]).float()[0])) == {2}


@two
def test_a_static_module_says_that_a_spread_branch_is_eager(device):
    model = ParallelBranches([stack(4)], [gpus(0, 1)], static=True)
    model(torch.ones(2, 4).to(device))
    assert runs_as(model) == ["eager"]
