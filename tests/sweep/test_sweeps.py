"""Metrics, stopping, the history, and models that differ in their settings."""

import copy
import io
import pickle
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from branchpar import Batches, Each, History, ParallelBranches, ParallelTrainer, describe
from branchpar.core.placement import visible_accelerators
from tests.ensemble import ADAM, SGD, Both, net, nets, squared_error
from tests.loop import Apply, assert_close, on_cpu, section

X, Y = torch.linspace(-1, 1, 40).view(10, 4).sin(), torch.linspace(0, 1, 10)[:, None]
nan = torch.nan


def scripted(scores):
    """A trainer whose metric on each epoch is given, with ``fit``'s arguments for it."""
    now = {"epoch": 0, "weights": []}

    def loss(scores_by_epoch, model, x, y):
        return squared_error(model, x, y), {
            "score": scores_by_epoch[min(now["epoch"], len(scores_by_epoch) - 1)]
        }

    models = dict(zip(scores, nets(len(scores)), strict=True))
    trainer = ParallelTrainer(
        models, ADAM, Each([partial(loss, values) for values in scores.values()])
    )

    def on_epoch(history):
        now["epoch"] = len(history.train)
        now["weights"].append(
            copy.deepcopy({name: model.state_dict() for name, model in models.items()})
        )

    return (
        trainer,
        {"batches": [(X, Y)], "monitor": "score", "mode": "max", "on_epoch": on_epoch},
        now["weights"],
    )


@pytest.mark.parametrize("validation", [None, [(X, Y)]])
def test_the_monitored_metric_decides(validation):
    trainer, arguments, weights = scripted({"a": [1, 3, 2, 2, 9], "b": [1, 2, 3, 4, 4], "c": [nan]})
    history = trainer.fit(
        epochs=5, validation=validation, patience=2, restore_best=True, **arguments
    )
    assert history.best_epoch.tolist() == [1, 3, -1] and history.best == "b"
    assert trainer.active.tolist() == [False, True, False] and history.names == ("a", "b", "c")
    assert_close(history.best_values, torch.tensor([3, 4, nan]).double(), equal_nan=True)
    assert_close(trainer.models["a"].state_dict(), weights[1]["a"], rtol=0, atol=0)
    assert trainer.history is history and len(weights) == 5


def test_a_plateau_follows_the_values_of_its_mode():
    trainer, arguments, _ = scripted({"a": [1], "b": [1]})
    pairs = zip(trainer.optimizers.values(), ("max", "min"), strict=True)
    schedulers = [
        ReduceLROnPlateau(optimizer, mode, patience=0, threshold=0) for optimizer, mode in pairs
    ]
    history = trainer.fit(epochs=2, schedulers=schedulers, **arguments)
    assert [scheduler.best for scheduler in schedulers] == [1, history.train[:, 1].min()]


@pytest.mark.parametrize("validation", [None, Batches(X, Y, batch_size=4)])
@pytest.mark.parametrize("static", [False, True])
def test_an_unknown_monitor_is_refused_before_any_training(device, static, validation):
    def loss(model, x, y):
        return squared_error(model, x, y), {"accuracy": y.mean(), "f1": y.max(), "all": y}

    models = [net(nn.BatchNorm1d(4), nn.Dropout()) for _ in "ab"]
    trainer = ParallelTrainer(models, ADAM, loss, devices=device, static=static)
    before, generator = trainer.state_dict(), torch.get_rng_state()
    with pytest.raises(ValueError, match=r"'acc'.*has the metrics \['accuracy', 'f1'\]"):
        trainer.fit(Batches(X, Y, batch_size=4), validation=validation, monitor="acc", mode="max")
    assert_close(
        trainer.state_dict()["models"][0]["model"], before["models"][0]["model"], rtol=0, atol=0
    )
    assert not trainer.optimizers[0].state and torch.equal(torch.get_rng_state(), generator)


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
@pytest.mark.parametrize("where", ["prepare", "on_epoch"])
def test_an_error_restores_the_best_weights_and_keeps_the_history(error, where):
    trainer, arguments, weights = scripted({"a": [5, 1], "b": [5, 1]})
    usual = arguments.get(where, lambda *batch: batch)

    def interrupt(*args):
        result = usual(*args)
        if len(weights) == 5:
            raise error
        return result

    with pytest.raises(error):
        trainer.fit(epochs=9, restore_best=True, **arguments | {where: interrupt})
    assert trainer.history.train.shape == (5, 2) and trainer.history.best_epoch.tolist() == [0, 0]
    assert_close(
        {k: model.state_dict() for k, model in trainer.models.items()}, weights[0], rtol=0, atol=0
    )


def test_successive_halving(device):
    makers = [partial(SGD, lr=0.001 * 2**k) for k in range(8)]
    both = Both([copy.deepcopy(model) for model in [net()] * 8], device, makers)

    def halve(history):
        if len(history.train) % 2 == 0:
            alive = both.trainer.active.nonzero()[:, 0]
            both.trainer.stop(alive[history.train[-1, alive].argsort()[len(alive) // 2 or 1 :]])

    history = both.trainer.fit(Batches(X, Y, batch_size=5), 8, on_epoch=halve)
    epochs = history.train.isfinite().sum(0)
    assert sorted(epochs.tolist()) == [2, 2, 2, 2, 4, 4, 6, 8]
    for index, count in enumerate(epochs.tolist()):
        for batch in list(zip(X.split(5), Y.split(5), strict=True)) * count:
            both.plain.step_one(index, batch)
    both.assert_same_state(rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("choice", ["z", 3, -4, 1.0, True, torch.tensor([True, False, True])])
def test_stop_refuses_what_is_no_model(choice):
    trainer = ParallelTrainer(dict(zip("abc", nets(), strict=True)), ADAM, squared_error)
    with pytest.raises((KeyError, IndexError, TypeError)):
        trainer.stop("a", choice)
    assert trainer.active.all()
    trainer.stop(np.int64(-1), ["a"])
    assert trainer.active.tolist() == [False, True, False]


def test_code_that_is_not_static_runs_once_a_step():
    calls = []

    def loss(model, x, y):
        calls.append((loss := squared_error(model, x, y)).item())
        return loss

    trainer = ParallelTrainer(nets(2), ADAM, loss, static=True)
    with pytest.warns(UserWarning, match="run eagerly"):
        trainer.fit(Batches(X, Y, batch_size=3), 5)
    assert len(calls) == 2 * 4 * 5


@pytest.mark.parametrize("cause", ["monitor", "validation", "missing value"])
def test_the_checks_before_training_leave_counters_and_logs_alone(cause):
    def count(self, x):
        self.calls = getattr(self, "calls", 0) + 1
        return x * self.calls

    def loss(model, x, y):
        nonlocal steps
        steps += 1
        log.append(steps)
        return squared_error(model, x, y.nan_to_num()) / steps, {"error": model[0].bias.sum()}

    both, steps, log = Both([net(Apply(count))], "cpu", loss=loss, static=False), 0, []
    y = Y.where(Y > 0, nan) if cause == "missing value" else Y
    options = {} if cause == "missing value" else {"monitor": "error", "mode": "min"}
    validation = [(X, y)] if cause == "validation" else None
    both.trainer.fit([(X, y)] * 2, validation=validation, **options)
    assert log == [1, 2, 3][: 2 + bool(validation)]
    steps = 0
    both.plain.step(X, y), both.plain.step(X, y)
    both.assert_same_state()


# Shared and frozen weights


def heads():
    base = nn.Linear(512, 512).requires_grad_(False)
    return [nn.Sequential(base, nn.Linear(512, 1)) for _ in range(8)]


def test_a_shared_base_is_stored_once():
    trainer = ParallelTrainer(heads(), ADAM, squared_error)
    torch.save(state := trainer.state_dict(), file := io.BytesIO())
    assert file.tell() < 1.1e6
    other = ParallelTrainer(heads(), ADAM, squared_error)
    other.load_state_dict(state)
    assert_close(other.models[3].state_dict(), trainer.models[3].state_dict(), rtol=0, atol=0)


def test_a_frozen_base_is_copied_once():
    trainer = ParallelTrainer(heads(), ADAM, squared_error)
    with torch.profiler.profile(record_shapes=True) as seen:
        trainer.fit([(torch.randn(2, 512), Y[:2])], 2, restore_best=True)
    copies = [
        e.input_shapes[0]
        for e in seen.events()
        if e.name == "aten::clone" or e.name == "aten::_to_copy"
    ]
    assert copies.count([512, 512]) == 1 and [1, 512] in copies


def test_the_best_state_has_what_was_unfrozen_or_is_averaged():
    trainer, arguments, weights = scripted({"a": [5, 1]})
    model, keep = trainer.models["a"], arguments["on_epoch"]
    model[0].requires_grad_(False)
    model.register_forward_hook(lambda *_: model[0].bias.data.add_(1) is None or None)

    def thaw(history):
        keep(history)
        model[0].weight.requires_grad_()

    trainer.fit(epochs=3, restore_best=True, **arguments | {"on_epoch": thaw})
    assert not torch.equal(weights[0]["a"]["0.weight"], weights[2]["a"]["0.weight"])
    assert_close(model.state_dict(), weights[0]["a"], rtol=0, atol=0)


@pytest.mark.parametrize("through_data", [False, True])
@pytest.mark.parametrize("stop", [None, 1, 3])
def test_a_moving_average_that_starts_after_the_best_epoch(device, through_data, stop, tmp_path):
    def fit(epochs):
        torch.manual_seed(0)
        model = nn.Sequential(net(), nn.Identity())
        model[1].average = copy.deepcopy(model[0]).requires_grad_(False)
        trainer = ParallelTrainer([model], ADAM, squared_error, devices=device)

        def average(history):
            states.append(on_cpu(copy.deepcopy(dict(model.state_dict()))))
            for slow, fast in zip(model[1].parameters(), model[0].parameters(), strict=True):
                if len(history.train) > 1:
                    (slow.data if through_data else slow).lerp_(fast.detach(), 1e-4)

        options = {"checkpoint": tmp_path / "a.pt", "resume": True, "on_epoch": average}
        trainer.fit([(X, Y)], epochs, min_delta=9, restore_best=True, **options)
        return on_cpu(dict(model.state_dict()))

    states = []
    restored = [fit(epochs) for epochs in (stop, 4) if epochs][-1]
    assert not torch.equal(states[-1]["1.average.0.weight"], states[0]["1.average.0.weight"])
    assert_close(restored, states[0], rtol=0, atol=0)


def test_shared_running_statistics_have_no_best_epoch_of_their_own():
    base = nn.BatchNorm1d(4).requires_grad_(False)
    trainer = ParallelTrainer([nn.Sequential(base, net()) for _ in "ab"], ADAM, squared_error)
    with pytest.raises(ValueError, match=r"shares '0\.running_mean'"):
        trainer.fit([(X, Y)], 2, restore_best=True)
    base.eval()
    assert len(trainer.fit([(X, Y)], 2, restore_best=True).train) == 2


# Models that differ in a number


def test_penalties_of_different_strengths_are_fused(device):
    def loss(model, x, y, strength):
        return (
            squared_error(model, x, y)
            + strength * model[0].weight.abs().sum()
            - (strength - y).mean() / (1 + strength)
        )

    both = Both(nets(4), device, loss=loss)
    strengths = Each([0.01, 0.1, 0, 2])
    both.run(18, batch=lambda call: (*both.batch(), strengths))
    assert both.column("lane") == ["group 1"] * 4
    both.trainer.stop(0, 3)
    both.plain.active[0] = both.plain.active[3] = False
    both.run(batch=lambda call: (*both.batch(), strengths))


def test_dropout_rates_that_differ_are_fused(device):
    rates = torch.tensor([0.1, 0.5, 0.8])
    models = [nn.Sequential(nn.Linear(1, 4000, bias=False), nn.Dropout(p)) for p in rates.tolist()]

    def loss(model, x):
        output = model(x)
        return output.sum(), output[0] / model[0].weight[:, 0]

    trainer = ParallelTrainer(models, partial(SGD, lr=0), loss, devices=device, static=True)
    for _ in range(7):
        factors = torch.stack(list(trainer.step(torch.ones(1, 1))[1])).cpu()
    assert {row["lane"] for row in section(trainer)["branches"]} == {"group 1"}
    assert_close((factors == 0).float().mean(1), rates, rtol=0, atol=0.03)
    assert_close(factors, (factors != 0) / (1 - rates[:, None]))
    assert_close(torch.stack([model[0].weight.grad[:, 0].cpu() for model in models]), factors)


def test_a_number_that_changes_in_a_closure_is_noticed(device):
    scales = [1.0, 2.0]
    losses = Each([lambda *args, k=k: squared_error(*args) * scales[k] for k in range(2)])
    both = Both(nets(2), device, loss=losses).run()
    scales[1] = 1.0
    both.run()


@pytest.mark.parametrize(
    ("layers", "words"),
    [
        ((nn.LeakyReLU(0.1), nn.LeakyReLU(0.2)), "gets negative_slope=0.2, not 0.1"),
        ((nn.Tanh(), nn.Sigmoid()), "not tanh"),
        ((nn.Tanh(), Apply(lambda self, x: x.tanh() * 2)), "it runs mul"),
    ],
)
def test_the_first_difference_is_named(layers, words):
    assert words in Both([net(layer) for layer in layers], "cpu").run(4).notes


def test_many_unlike_models_on_the_cpu_are_never_traced():
    def loss(model, x, y):
        traced.append(torch._C._len_torch_dispatch_stack())
        return squared_error(model, x, y)

    models, traced = [net(act(), width=n) for n in (2, 3, 4) for act in (nn.Tanh, nn.ReLU)], []
    both = Both(models, "cpu", loss=loss).run(4)
    assert traced and not any(traced) and "no other model does the same" in both.notes


def test_a_clipping_norm_for_each_model(device):
    norms, models = [0.01, 0.3, None, None], nets(4)
    plain = [
        Both([copy.deepcopy(m)], device, SGD, clip_grad_norm=n).plain
        for m, n in zip(models, norms, strict=True)
    ]
    trainer = ParallelTrainer(
        models, SGD, squared_error, devices=device, static=True, clip_grad_norm=Each(norms)
    )
    for _ in range(7):
        assert_close(
            trainer.step(X, Y).cpu(), torch.cat([reference.step(X, Y) for reference in plain])
        )
    assert {row["runs_as"] for row in section(trainer)["branches"]} == {"fused"}
    if device.type != "sim":
        assert_close(
            pickle.loads(pickle.dumps(trainer)).fit([(X, Y)], 2).train,
            trainer.fit([(X, Y)], 2).train,
            rtol=1e-5,
            atol=1e-6,
        )


def test_the_same_model_several_times_is_refused():
    with pytest.raises(ValueError, match="'0' and '1' share every weight"):
        ParallelTrainer([net()] * 3, ADAM, squared_error)


def test_one_model_may_have_an_optimizer_for_each_part():
    model = net()
    assert (
        len(
            ParallelTrainer(
                [model] * 2, [ADAM(layer.parameters()) for layer in model], squared_error
            )
        )
        == 2
    )


@pytest.mark.accelerators(1)
def test_models_are_spread_over_fewer_devices(device):
    trainer = ParallelTrainer(nets(8), ADAM, squared_error, devices=["cpu", device])
    assert trainer.devices == ["cpu"] * 4 + [str(device)] * 4


@pytest.mark.accelerators(2)
def test_describe_says_what_keeps_models_together():
    trainer = ParallelTrainer(heads(), ADAM, squared_error, devices="auto")
    for module in (trainer, ParallelBranches(heads()).to(visible_accelerators()[0])):
        notes = " ".join(describe(module).to_dict()["sections"][-1]["notes"])
        assert "share the parameter '0.weight', which keeps them" in notes and "auto" not in notes


def test_like_branches_are_printed_once():
    text = repr(ParallelBranches([*nets(10), nn.Tanh()]))
    assert "(0-9): 10 x Sequential(" in text and "(10): Tanh()" in text and text.count("\n") < 14


# The history

HISTORY = History(
    torch.tensor([[3, 2, nan], [1, 4, nan]]).double(),
    torch.tensor([[5, 6, nan], [4, 7, nan]]).double(),
    torch.tensor([1, 0, -1]),
    {},
    {"top 1": torch.tensor([[0.1, 0.8, nan], [0.25, 0.7, nan]]).double()},
    ("[bold]a", "<b>$\\x$", "_c\n"),
    "top 1",
    "max",
)
TABLE = """\
3 models, 2 epochs. The highest validation top 1 is that of model '<b>$\\\\x$'.

                       Validation  Validation  Train
Model    Epochs  Best       top 1        loss   loss
----------------------------------------------------
<b>$\\x$       2     0         0.8           6      2
[bold]a       2     1        0.25           4      1
_c\\n          0     -         nan         nan    nan

Values are those of each model's best epoch."""


def test_the_table():
    assert str(HISTORY) == repr(HISTORY) == TABLE
    assert "<td>&lt;b&gt;$" in HISTORY._repr_html_() and "<b>" not in HISTORY._repr_html_()


def test_the_table_of_many_models_and_metrics_is_short():
    values = torch.rand(2, 300).double()
    metrics = {f"a long metric's name, number {k}": values for k in range(9)}
    names = tuple(f"{'very ' * 9}long {k}" for k in range(300))
    lines = str(
        History(values, values, torch.ones(300).long(), metrics, metrics, names)
    ).splitlines()
    assert len(lines) < 35 and max(map(len, lines)) <= 80 and "other 280" in lines[-1]


def test_columns_for_pandas():
    frame = pytest.importorskip("pandas").DataFrame(HISTORY.to_dict())
    assert list(frame) == ["model", "epoch", "train", "validation", "validation_top 1"]
    assert len(frame) == 6 and frame.iloc[3].tolist() == ["[bold]a", 1, 1, 4, 0.25]


def test_the_plot():
    ax = pytest.importorskip("matplotlib.figure").Figure().subplots()
    assert HISTORY.plot(ax=ax) is ax
    ax.figure.savefig(io.BytesIO())
    assert ax.lines[0].get_ydata().tolist() == pytest.approx([0.8, 0.7])
    assert [text.get_text() for text in ax.get_legend().get_texts()] == [
        "<b>$\\x$",
        "[bold]a",
        "_c\\n",
    ]
    with pytest.raises(ValueError, match="Choose from"):
        HISTORY.plot("top 5")


def test_a_history_without_epochs():
    history = ParallelTrainer(nets(), ADAM, squared_error).fit([(X, Y)], 0)
    assert history.best is None and history.to_dict()["model"] == [] and "0 epochs" in str(history)
