"""``ParallelTrainer``: its options, arguments, placement and errors, with and without static."""

import copy
import pickle
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam

from branchpar import Args, Each, ParallelBranches, ParallelTrainer, describe
from branchpar.core.placement import visible_accelerators
from tests.ensemble import ADAM, Both, alone, net, nets, squared_error
from tests.loop import assert_close, section, state_of


def test_steps_are_the_loops(placement, static):
    both = Both(nets(6), placement * 2, static=static, clip_grad_norm=0.5).run()
    assert set(both.runs_as) == {"fused" if static else "eager"}
    home = next((device for device in placement if device != "cpu"), "cpu")
    losses = both.trainer.step(*both.batch())
    assert (str(losses.device), losses.shape, losses.requires_grad) == (home, (6,), False)


def test_without_static_even_the_draws_are_the_loops(placement):
    Both(nets(3, nn.Dropout), placement, static=False).run(3, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["fused", "unlike"])
def test_accumulation(device, static, kind):
    models = nets() if kind == "fused" else [net(width=width) for width in (2, 3, 4)]
    both = Both(models, device, static=static, accumulate=3, clip_grad_norm=0.5)

    def pause(side, call):  # A model that pauses keeps its place between two updates.
        side.active[1] = call not in (21, 22)

    both.run(21)
    if static:
        assert set(both.runs_as) == {"fused" if kind == "fused" else alone(device)}
    both.run(7, after=pause)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(device, static, dtype):
    if device.type == "sim":
        pytest.skip("simulated devices do not cast")
    models = [net(nn.BatchNorm1d(4, affine=False), nn.LayerNorm(4), nn.Tanh()) for _ in range(3)]
    both = Both(models, device, partial(SGD, lr=0.01), static=static, autocast=dtype)
    both.run(12, lambda call: both.batch(32), **({"rtol": 0.05, "atol": 0.01} if static else {}))
    assert set(both.runs_as) == {"fused" if static else "eager"}, both.notes
    assert both.trainer.predict(both.batch()[0])[0].dtype is dtype


def test_each_model_has_a_scaler_of_its_own(device, static):
    if device.type == "sim":
        pytest.skip("simulated devices do not cast")
    losses = Each([squared_error, lambda *args: squared_error(*args) * 1e4, squared_error])
    both = Both(nets(), device, partial(SGD, lr=1e-7), losses, static, autocast=torch.float16)
    both.run(8, rtol=0.05, atol=0.01)
    scales = [own["window"]["scaler"]["scale"] for own in both.trainer.state_dict()["models"]]
    assert scales == [scaler.get_scale() for scaler in both.plain.scalers]
    assert scales[1] < scales[0]


def test_a_criterion_for_each_model(device, static):
    losses = Each([nn.MSELoss(), nn.L1Loss(), nn.MSELoss(), nn.L1Loss()])
    Both(nets(4), device, loss=losses, static=static).run()


def test_a_criterions_weights_go_where_the_models_are(placement):
    models, criterion = [nn.Linear(4, 3) for _ in range(3)], nn.CrossEntropyLoss(torch.rand(3))
    x, y = torch.randn(5, 4), torch.randint(3, (5,))
    expected = torch.stack([criterion(model(x), y) for model in models]).detach()
    trainer = ParallelTrainer(models, Adam, criterion, devices=placement)
    torch.testing.assert_close(trainer.step(x, y).cpu(), expected)
    assert str(criterion.weight.device) == placement[0]


def test_a_functional_criterion():
    models, (x, y) = nets(2), torch.randn(2, 5, 4)
    expected = torch.stack([(model(x) - y[:, :1]).pow(2).mean() for model in models]).detach()
    losses = Each([nn.functional.mse_loss, partial(nn.functional.mse_loss, reduction="mean")])
    torch.testing.assert_close(ParallelTrainer(models, Adam, losses).step(x, y[:, :1]), expected)


def test_a_criterion_stays_live(device, static):
    criterion = nn.CrossEntropyLoss(torch.rand(3))
    models = [nn.Linear(4, 3) for _ in range(3)]
    trainer = ParallelTrainer(models, partial(SGD, lr=0), criterion, devices=device, static=static)
    x, y = torch.randn(5, 4).to(device), torch.randint(3, (5,)).to(device)
    for call in range(8):
        criterion.weight[0].add_(1)
        criterion.reduction = "mean" if call < 7 else "sum"
        expected = torch.stack([criterion(model(x), y) for model in models])
        assert_close(trainer.step(x, y), expected.detach())


@pytest.mark.filterwarnings("ignore:.*TorchScript", "ignore:.*torch.jit")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.parametrize("is_traced", [False, True])
def test_torchscript_models(static, is_traced):
    how = (
        partial(torch.jit.trace, example_inputs=torch.ones(2, 4)) if is_traced else torch.jit.script
    )
    both = Both(nets(4), "cpu")
    models = [*both.trainer.models[:2], *map(how, both.trainer.models[2:])]
    both.trainer = ParallelTrainer(models, ADAM, squared_error, static=static)
    assert both.run().runs_as == ["fused" if static else "eager"] * 2 + ["eager"] * 2
    branches = ParallelBranches(both.trainer.models[2:], merge="cat")
    x = torch.randn(3, 4)
    assert_close(branches(x), torch.cat([model(x) for model in both.plain.models[2:]], 1))


def test_named_models_with_arguments_of_their_own(device, static):
    models = {"a": net(), "b": net(), "c": net()}
    plain = copy.deepcopy(models)

    def loss(model, batch, *, scale):
        return model(batch["x"]).mean() * scale, {"name": batch["name"], "x": batch["x"] * 2}

    frozen = partial(SGD, lr=0)
    trainer = ParallelTrainer(models, frozen, loss, devices=device, static=static)
    for _ in range(6):
        xs = dict(zip("cab", torch.randn(3, 5, 4), strict=True))
        calls = {
            n: Args({"x": x, "name": "all"}, scale=3 if n == "b" else 2) for n, x in xs.items()
        }
        losses, extras = trainer.step(Each(calls))
        expected = [plain[n](xs[n]).mean().detach() * (3 if n == "b" else 2) for n in "abc"]
        torch.testing.assert_close(losses.cpu(), torch.stack(expected))
        assert extras["c"]["name"] == "all"
        assert torch.equal(extras["c"]["x"].cpu(), xs["c"] * 2)
    assert trainer.optimizers["b"].param_groups[0]["params"][0] is models["b"][0].weight
    assert trainer.devices == dict.fromkeys("abc", str(device))


def test_each_along_another_axis_and_with_gaps(device, static):
    def batch(call):
        x, y = torch.randn(5, 3, 8).to(device), torch.randn(1, 2).to(device)
        return Each(x[..., ::2], dim=1), y[:, :1].expand(5, 1)

    Both(nets(), device, static=static).run(batch=batch)


@pytest.mark.filterwarnings("ignore:.*writes to an argument")
def test_a_model_that_writes_to_the_shared_input(placement, static):
    models = [nn.Sequential(nn.ReLU(inplace=True), net()), net(), net()]
    x = torch.randn(5, 4).to(placement[0])
    original = x.clone()
    Both(models, placement, static=static).run(batch=lambda call: (x, x[:, :1]))
    assert torch.equal(x, original)


@pytest.mark.filterwarnings("ignore:.*an argument needs a gradient")
def test_an_argument_that_needs_a_gradient(device, static):
    models, x = nets(), torch.randn(5, 4).to(device).requires_grad_()
    trainer = ParallelTrainer(
        models, partial(SGD, lr=0), lambda m, x: m(x).sum(), devices=device, static=static
    )
    expected = torch.autograd.grad(sum(model(x).sum() for model in models), x)[0]
    for _ in range(6):
        trainer.step(x)
    assert_close(x.grad, expected * 6)


def test_inactive_models_stand_still(device, static):
    both = Both(nets(4), device, partial(SGD, lr=0.05, momentum=0.9), static=static).run()
    for mask in ([True, False, True, True], [False, False, True, True], [True] * 4):
        before = copy.deepcopy(both.trainer.models[1].state_dict())
        both.change(lambda side, mask=mask: setattr(side, "active", mask)).run(5)
        assert torch.equal(before["0.bias"], both.trainer.models[1][0].bias) != mask[1]
        wanted = "fused" if static else "eager"
        assert both.runs_as == [wanted if is_active else "inactive" for is_active in mask]
    both.trainer.active[:] = False
    assert both.trainer.step(*both.batch()).isnan().tolist() == [True] * 4


@pytest.mark.parametrize("spoiler", [1e3, torch.nan, torch.inf])
@pytest.mark.parametrize("victim", [0, 1])
def test_one_models_trouble_stays_its_own(device, static, spoiler, victim):
    def run(factor):
        torch.manual_seed(0)
        models = [net(nn.BatchNorm1d(4), nn.LayerNorm(4), nn.ReLU()) for _ in range(3)]
        trainer = ParallelTrainer(
            models, ADAM, squared_error, devices=device, static=static, clip_grad_norm=1
        )
        for call in range(8):
            x, y = torch.randn(2, 3, 5, 4).to(device)
            if call >= 5 * victim:  # From the start, or once the models are fused.
                x[victim], y[victim] = x[victim] * factor, y[victim] * factor
            losses = trainer.step(Each(x), Each(y[..., :1]))
        assert {row["runs_as"] for row in section(trainer)["branches"]} == {
            "fused" if static else "eager"
        }
        return losses[2], state_of(models[2]), state_of(models[1 - victim])

    # A NaN from the start delays fusion by a call, which changes the rounding.
    assert_close(
        run(spoiler), run(1), **({"rtol": 0, "atol": 0} if victim else {"rtol": 1e-3, "atol": 1e-4})
    )


def test_evaluate_and_predict(placement, static):
    models = [net(nn.BatchNorm1d(4), nn.Dropout()) for _ in range(6)]
    models[1][1].eval()
    both = Both(models, placement * 2, static=static)
    trainer, plain = both.trainer, [model.eval() for model in both.plain.models]
    trainer.active[0] = False
    modes, state = (
        [[m.training for m in model.modules()] for model in models],
        torch.get_rng_state(),
    )
    found, expected = [], []
    for x, y in [both.batch() for _ in range(6)]:
        state = torch.get_rng_state()
        outputs = [m(x.to(d)).detach() for m, d in zip(plain, both.devices, strict=True)]
        losses = torch.stack(
            [(o.cpu() - t.cpu()).pow(2).mean() for o, t in zip(outputs, y, strict=True)]
        )
        expected.append((losses, outputs))
        found.append((trainer.evaluate(x, y).cpu(), list(trainer.predict(x))))
        assert torch.equal(state, torch.get_rng_state())
    assert_close(found, expected)
    stacked = torch.stack([output.cpu() for output in outputs])
    assert_close(trainer.predict(x, merge="stack").cpu(), stacked)
    assert_close(trainer.predict(x, merge="mean").cpu(), stacked.mean(0))
    assert not trainer.predict(x, merge="cat").requires_grad
    assert modes == [[m.training for m in model.modules()] for model in models]
    both.assert_same_state()
    assert set(both.runs_as[1:]) == {"fused" if static else "eager"}


def test_modes_are_restored_after_an_error():
    trainer = ParallelTrainer(nets(), Adam, squared_error)
    with pytest.raises(RuntimeError):
        trainer.predict(torch.ones(2, 9))
    assert all(module.training for model in trainer.models for module in model.modules())


def test_models_with_branches_inside(device, static):
    def model(width):
        branches = ParallelBranches([net(width=width), net(nn.Tanh())], merge="sum")
        return nn.Sequential(nn.Linear(4, 4), branches)

    both = Both([model(2), model(2), model(3)], device, static=static).run(9)
    assert both.runs_as == (["fused", "fused", alone(device)] if static else ["eager"] * 3)


def test_auto_spreads_the_models_and_their_optimizers_follow():
    models, visible = nets(8), visible_accelerators() or [torch.device("cpu")]
    optimizers = [ADAM(model.parameters()) for model in models]
    x, y = torch.randn(5, 4), torch.randn(5, 1)
    ParallelTrainer(models, optimizers, squared_error).step(x, y)
    stayed = ParallelTrainer(*copy.deepcopy((models, optimizers)), squared_error)
    trainer = ParallelTrainer(models, optimizers, squared_error, devices="auto")
    assert set(trainer.devices) == set(map(str, visible))
    assert trainer.devices == sorted(trainer.devices)
    for _ in range(2):
        assert_close(trainer.step(x, y).cpu(), stayed.step(x, y))


@pytest.mark.accelerators(1)
def test_one_copy_of_shared_data_is_alive_at_a_time(device):
    seen = []

    def loss(model, x):
        assert x.device == device and not any(earlier() is not None for earlier in seen)
        seen.append(weakref.ref(x))
        return model(x).sum()

    ParallelTrainer(nets(), Adam, loss, devices=device).step(torch.randn(5, 4))
    assert len(seen) == 3


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_independent(static, duplicate):
    both = Both(nets(), "cpu", static=static, accumulate=2).run(11)
    original, before = both.trainer, copy.deepcopy(both.trainer.models[0].state_dict())
    both.trainer = duplicate(original)
    both.run(10)
    assert_close(dict(original.models[0].state_dict()), dict(before))


def test_an_exception_names_its_model(placement, static):
    def loss(model, x, y):
        if model is broken[0]:
            raise KeyError("mine")
        return squared_error(model, x, y)

    both = Both(nets(), placement, loss=loss, static=static)
    broken = [both.trainer.models[1]]
    with pytest.raises(KeyError, match="mine") as caught:
        both.trainer.step(*both.batch())
    assert caught.value.__notes__ == [f"Raised in model '1' on {placement[1]}."]
    assert [bool(optimizer.state) for optimizer in both.trainer.optimizers] == [True, False, False]
    broken[0] = None
    assert both.trainer.step(*both.batch()).isfinite().all()


def optimizers_of(models):
    return [Adam(model.parameters()) for model in models]


REFUSED = {
    "holds 2 values, but there are 3 models": lambda m: {"optimizers": optimizers_of(m[:2])},
    "model '0' has the parameter '0.weight' of model '2'": lambda m: {
        "optimizers": optimizers_of(m[::-1])
    },
    "has none of that model's parameters": lambda m: {"optimizers": optimizers_of(nets())},
    "one value for each model, but is a Adam": lambda m: {"optimizers": Adam(m[0].parameters())},
    "which is no optimizer": lambda m: {"optimizers": lambda parameters: None},
    "the same optimizer": lambda m: {"models": m[:1] * 2, "optimizers": optimizers_of(m[:1]) * 2},
    "evaluates the loss by itself": lambda m: {"optimizers": torch.optim.LBFGS, "accumulate": 2},
    "there are no models": lambda m: {"models": []},
    "Put a single model in a list": lambda m: {"models": m[0]},
    "model '1' is a str": lambda m: {"models": [m[0], "other"]},
    "loss holds 2 values": lambda m: {"loss": Each([squared_error] * 2)},
    "a criterion such as": lambda m: {"loss": nn.MSELoss},
    "there are 3 models": lambda m: {"devices": ["cpu"] * 4},
    "model '2' is assigned to cuda:9": lambda m: {"devices": ["cpu", "cpu", "cuda:9"]},
    "accumulate must be an integer": lambda m: {"accumulate": 0},
    "clip_grad_norm must be positive": lambda m: {"clip_grad_norm": -1},
    "autocast must be": lambda m: {"autocast": True},
    "static must be": lambda m: {"static": "yes"},
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_arguments_are_refused_before_anything_moves(device, message):
    models = nets()
    given = {"models": models, "optimizers": Adam, "loss": squared_error, "devices": device}
    with pytest.raises((TypeError, ValueError), match=message):
        ParallelTrainer(**given | REFUSED[message](models))
    assert all(p.device.type == "cpu" for model in models for p in model.parameters())


@pytest.mark.parametrize(
    ("loss", "args", "message"),
    [
        (squared_error, [Each(torch.ones(2, 5, 4))] * 2, r"holds 2 values \(shape.*3 models"),
        (lambda model, x: model(x), [torch.ones(5, 4)], r"shape \(5, 1\), but must be a scalar"),
        (lambda model: 1.0, [], "the loss is a float"),
        (nn.MSELoss(), [torch.ones(5, 4)], "needs the model's input and a target"),
    ],
)
def test_bad_calls(static, loss, args, message):
    trainer = ParallelTrainer(nets(), Adam, loss, static=static)
    with pytest.raises((TypeError, ValueError), match=message):
        trainer.step(*args)
    assert not any(optimizer.state for optimizer in trainer.optimizers)
    with pytest.raises(ValueError, match="active must be 3 booleans"):
        trainer.active = [0, 1, 2]


REPORT = """\
ParallelTrainer: 11 models on the CPU, losses on cpu

Model  Module          Device  Lane     Runs as   Params  Weights
-----------------------------------------------------------------
0..4   5 x Sequential  cpu     group 1  fused         25    100 B
5      Sequential      cpu     group 2  fused         25    100 B
6      Sequential      cpu     group 2  fused         25    100 B
7      Sequential      cpu     in line  eager         55    220 B
8      Sequential      cpu     group 3  fused         26    104 B
9      Sequential      cpu     group 3  fused         26    104 B
10     Sequential      cpu     -        inactive      25    100 B
-----------------------------------------------------------------
                       cpu                           307  1.2 KiB

Group 1 runs 5 models as one: 0, 1, 2, 3 and 4.
Group 2 runs 2 models as one: 5 and 6.
Group 3 runs 2 models as one: 8 and 9. Each runs its own _prelu_kernel and
_prelu_kernel_backward.
Model 7 runs eagerly: no other model does the same operations; unlike model '0',
its addmm at ensemble.py:20 gets a tensor of float32 (9,), not float32 (4,)."""


def test_the_report(monkeypatch):
    monkeypatch.setattr("branchpar.core.placement.usable_devices", list)
    models = [*nets(5), *nets(2, nn.ReLU), net(width=9), *nets(2, nn.PReLU), net()]
    both = Both(models, "cpu")
    both.trainer.active[-1] = both.plain.active[-1] = False
    assert str(describe(both.run().trainer)) == REPORT
    assert repr(both.trainer).startswith("<ParallelTrainer: 11 models on the CPU")
