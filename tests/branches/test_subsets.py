"""``only`` runs some of the branches, and the container grows and shrinks as torch's do."""

import copy
import pickle
import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import branchpar
from branchpar import CapturedStep, Each, ParallelBranches
from branchpar.core.placement import visible_accelerators
from tests.front_ends import ADAM
from tests.loop import Unseen, assert_close, mlp, on_cpu, runs_as, seed, state_of

NAMES = "a", "b", "c"


def heads(devices=None, **options):
    """Return named branches, and the same modules for a plain loop on the CPU."""
    plain = nn.ModuleDict({name: mlp() for name in NAMES})
    return ParallelBranches(copy.deepcopy(plain), devices, **options), plain


@pytest.mark.parametrize("merge", [None, "cat"])
def test_the_named_branches_alone_run_and_get_gradients(placement, static, merge):
    model, plain = heads(dict(zip(NAMES, placement, strict=True)), merge=merge, static=static)
    for names in [("c", "a"), ("b",), NAMES] * 6:
        x = torch.randn(5, 4)
        model.zero_grad(), plain.zero_grad()
        ours, theirs = model.only(*names)(x), {name: plain[name](x) for name in names}
        if merge:
            ours, theirs = {"": ours}, {"": torch.cat(list(theirs.values()), 1)}
        assert list(ours) == list(theirs)
        for outputs in (ours, theirs):
            sum(output.square().sum() for output in outputs.values()).backward()
        assert_close(ours, theirs, rtol=1e-4, atol=1e-5)
        assert_close(on_cpu(state_of(model)), state_of(plain), rtol=1e-4, atol=1e-5)


def test_each_has_values_for_the_named_branches_or_for_all():
    (model, plain), xs = heads(), torch.randn(3, 5, 4)
    expected = {"c": plain["c"](xs[2]), "a": plain["a"](xs[0])}
    by_name = dict(zip(NAMES, xs, strict=True))
    for values in (xs, by_name, [xs[2], xs[0]], {"a": xs[0], "c": xs[2]}):
        assert_close(model.only("c", "a")(Each(values)), expected)
    for values in ({"a": xs[0]}, by_name | {"d": xs[0]}, xs[:1]):
        with pytest.raises(ValueError, match="Each"):
            model.only("c", "a")(Each(values))


def test_a_function_from_only_follows_its_module():
    model, x, calls = ParallelBranches([mlp(), mlp()]), torch.randn(5, 4), []
    last = model.only(-1)
    last(x)
    model.register_forward_hook(lambda _, arguments, outputs: calls.append(len(outputs)))
    model[1] = nn.Tanh()
    assert_close(last(x), (x.tanh(),))
    assert len(model(x)) == 2 and calls == [1, 2]


@pytest.mark.parametrize(("keys", "error"), [((), ValueError), ("aa", ValueError), ("z", KeyError)])
def test_only_refuses_bad_names(keys, error):
    with pytest.raises(error):
        heads()[0].only(*keys)


@pytest.mark.real_devices
def test_only_can_be_compiled_and_profiled():
    (model, plain), x = heads(merge="sum"), torch.randn(5, 4)
    compiled = torch.compile(lambda x: model.only("c", "a")(x), backend="eager", fullgraph=True)
    assert_close(compiled(x), plain["c"](x) + plain["a"](x))
    report = branchpar.profile(CapturedStep(lambda x: model.only("c", "a")(x)), x)
    assert {branch.name for branch in report.branches} == {"a", "c"}


@pytest.mark.real_devices
def test_only_holds_in_a_compiled_module_and_fires_its_hooks():
    (model, plain), x = heads(merge="sum"), torch.randn(5, 4)
    model.register_forward_hook(lambda _, arguments, output: 2 * output)
    outer = torch.compile(lambda x: model.only("b")(x), backend="eager")
    assert_close(outer(x), 2 * plain["b"](x))
    model.compile(backend="eager")
    for names in (NAMES, "a", "c", NAMES):
        call = model if names is NAMES else model.only(names)
        assert_close(call(x), 2 * sum(plain[name](x) for name in names))


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_goes_around_only(is_reentrant):
    class Checkpointing(ParallelBranches):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=is_reentrant)

    (model, plain), x = heads(merge="sum"), torch.randn(5, 4, requires_grad=True)
    checkpoint(model.only("b"), x, use_reentrant=is_reentrant).sum().backward()
    plain["b"](x).sum().backward()
    assert_close(state_of(model), state_of(plain))
    with pytest.raises(RuntimeError, match="Put the checkpoint around only"):
        Checkpointing(plain).only("b")(x)


@pytest.mark.accelerators(1)
def test_a_change_of_the_branches_does_not_lift_stop_recording(device):
    model, _ = heads(device, merge="sum", static=True)
    model.stop_recording()
    del model["a"]
    for x in torch.randn(6, 5, 4, device=device):
        model(x)
    assert runs_as(model) == ["eager"] * 2


@pytest.mark.accelerators(1)
def test_a_captured_step_records_each_task_once(device):
    (model, plain), ran = heads(device, merge="sum"), Unseen()
    optimizers = [ADAM(module.to(device).parameters()) for module in (model, plain)]

    def train(head, optimizer, x):
        ran.append(1)
        optimizer.zero_grad()
        head(x).square().mean().backward()
        optimizer.step()

    step = CapturedStep(lambda task, x: train(model.only(task), optimizers[0], x), optimizers[0])
    for call, task in enumerate(random.Random(0).choices(NAMES, k=50)):
        seed(call)
        train(plain[task], optimizers[1], x := torch.randn(5, 4).to(device))
        ran.clear()
        step(task, x)
        assert call < 40 or not ran
    assert "3 recordings" in repr(step)
    assert_close(state_of(model), state_of(plain), rtol=1e-4, atol=1e-5)


def test_branches_come_and_go_as_in_a_module_list(placement, static):
    plain, x = nn.ModuleList(mlp() for _ in range(3)), torch.randn(5, 4)
    model, new = ParallelBranches(copy.deepcopy(plain), placement, static=static), mlp()
    for change in (
        lambda branches: branches.append(copy.deepcopy(new)),
        lambda branches: branches.__delitem__(0),
        lambda branches: branches.__delitem__(slice(1, None)),
    ):
        change(model), change(plain)
        for _ in range(5):
            assert_close(model(x), tuple(branch(x) for branch in plain), rtol=1e-4, atol=1e-5)
        assert_close(on_cpu(model.state_dict()), plain.state_dict())
    assert model.devices == pickle.loads(pickle.dumps(model)).devices == placement[1:2]


@pytest.mark.accelerators(2)
def test_a_new_branch_goes_to_the_least_loaded_device_unless_it_is_tied():
    first, second = map(str, visible_accelerators()[:2])
    model = ParallelBranches({"a": nn.Linear(4, 64), "b": nn.Linear(4, 4)}, [first, second])
    model["new"], model["tied"] = nn.Linear(4, 4), nn.Sequential(model["a"])
    del model["b"]
    assert model.devices == {"a": first, "new": second, "tied": first}
    assert list(model(torch.randn(5, 4))) == ["a", "new", "tied"]


def test_a_refused_change_leaves_the_branches_alone():
    model = ParallelBranches({"a": mlp()})
    for change, error in [
        (lambda: model.append(mlp()), TypeError),
        (lambda: model.__setitem__("b", torch.tanh), TypeError),
        (lambda: model.__setitem__("keys", mlp()), ValueError),
        (lambda: model.__delitem__("b"), KeyError),
        (lambda: model.__delitem__("a"), ValueError),
    ]:
        with pytest.raises(error):
            change()
    assert list(model) == ["a"]
