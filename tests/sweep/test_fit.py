"""``ParallelTrainer.fit``, against epochs that are written out by hand."""

import copy
from functools import partial, reduce

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

from branchpar import Batches, Each, ParallelBranches, ParallelTrainer, least_squares
from tests.ensemble import ADAM, SGD, Both, net, nets, squared_error
from tests.loop import assert_close

nan = torch.nan


def batches_of(*sizes):
    return [(torch.randn(size, 4), torch.randn(size, 1)) for size in sizes]


def epoch_by_hand(plain, index, batches, validation, after_step=lambda: None):
    def mean(losses, loader):
        sizes = torch.tensor([len(x) for x, _ in loader])
        return (torch.tensor(losses) * sizes).sum().item() / sizes.sum().item()

    losses = []
    for batch in batches:
        losses.append(plain.step_one(index, batch)[0].item())
        after_step()
    plain.models[index].eval()
    held_out = [plain.loss_of(index, batch)[0].item() for batch in validation]
    plain.models[index].train()
    return mean(losses, batches), mean(held_out, validation)


def assert_history(history, expected):
    losses = torch.stack([history.train, history.validation], -1)
    assert_close(losses, torch.tensor(expected).double(), rtol=1e-4, atol=1e-5, equal_nan=True)


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("has_own_loaders", [False, True], ids=["one loader", "a loader each"])
def test_epochs_are_weighted_by_samples(device, has_own_loaders, static):
    both = Both([net(nn.BatchNorm1d(4), nn.Tanh()) for _ in range(3)], device, static=static)
    loaders, held_out = [batches_of(6, 3)] * 3, [batches_of(4, 2)] * 3
    if has_own_loaders:
        loaders = [batches_of(6, 3), batches_of(6), batches_of(6, 3, 2)]
        held_out = [batches_of(4), batches_of(4, 1), batches_of(4)]
    data = [Each(x) if has_own_loaders else x[0] for x in (loaders, held_out)]
    history = both.trainer.fit(data[0], 5, validation=data[1])
    expected = [
        [epoch_by_hand(both.plain, i, loaders[i], held_out[i]) for i in range(3)] for _ in range(5)
    ]
    assert_history(history, expected)
    assert torch.equal(history.best_epoch, history.validation.argmin(0))
    both.assert_same_state(rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("static", [False, True])
def test_early_stopping_restores_each_models_best(device, static):
    makers = [partial(SGD, lr=lr) for lr in (0.003, 0.05, 0.2, 0.0)]
    both = Both(nets(4), device, makers, static=static)
    batches, held_out = ([(x, x[:, :1].sin())] for x in torch.randn(2, 8, 4))
    epochs = 14
    history = both.trainer.fit(
        batches, epochs, validation=held_out, patience=2, min_delta=1e-3, restore_best=True
    )

    expected, best_epochs = [[(nan, nan)] * 4 for _ in range(epochs)], []
    for index, model in enumerate(both.plain.models):
        best, waited = torch.inf, 0
        for epoch in range(epochs):
            expected[epoch][index] = epoch_by_hand(both.plain, index, batches, held_out)
            waited += 1
            if expected[epoch][index][1] < best - 1e-3:
                best, waited = expected[epoch][index][1], 0
                kept = epoch, copy.deepcopy(model.state_dict())
            if waited == 2:
                both.plain.active[index] = False
                break
        best_epochs.append(kept[0])
        model.load_state_dict(kept[1])
    assert_history(history, expected[: history.epochs.max()])
    assert history.best_epoch.tolist() == best_epochs and len(set(best_epochs)) > 2
    assert both.trainer.active.tolist() == both.plain.active
    both.run(2)


@pytest.mark.parametrize("interval", ["epoch", "step"])
def test_schedulers(device, interval):
    both = Both(nets(), device, accumulate=2)
    makers = [partial(lr_scheduler.ExponentialLR, gamma=0.7), lambda optimizer: None]
    plateau = partial(lr_scheduler.ReduceLROnPlateau, patience=0, threshold=0.5)
    makers.append(plateau if interval == "epoch" else partial(lr_scheduler.StepLR, step_size=2))
    ours, theirs = (
        [make(optimizer) for make, optimizer in zip(makers, side.optimizers, strict=True)]
        for side in both.sides
    )
    batches = batches_of(5, 5, 5, 5)
    both.trainer.fit(batches, 4, validation=batches, schedulers=ours, scheduler_interval=interval)
    for index, scheduler in enumerate(theirs):

        def after_step(index=index, scheduler=scheduler):
            if scheduler and interval == "step" and both.plain.calls[index] % 2 == 0:
                scheduler.step()

        for _ in range(4):
            _, loss = epoch_by_hand(both.plain, index, batches, batches, after_step)
            if scheduler and interval == "epoch":
                scheduler.step(*[loss] * (index == 2))
    both.assert_same_state(rtol=1e-4, atol=1e-5)
    assert both.trainer.optimizers[2].param_groups[0]["lr"] < 0.02


def test_a_data_loader_with_prepare_and_no_validation():
    x, y = torch.randn(10, 4), torch.randn(10, 3, 1)
    both = Both(nets(), "cpu")
    history = both.trainer.fit(
        DataLoader(TensorDataset(x, y), batch_size=4),
        prepare=lambda x, y: (x, Each(y, dim=1)),
        schedulers=partial(lr_scheduler.StepLR, step_size=1),
    )
    per_model = [list(zip(x.split(4), y[:, index].split(4), strict=True)) for index in range(3)]
    assert_history(
        history,
        [[(epoch_by_hand(both.plain, i, per_model[i], per_model[i])[0], nan) for i in range(3)]],
    )
    assert history.best_epoch.tolist() == [0, 0, 0]
    assert both.trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.002)


def test_a_model_that_is_nan_never_improves():
    losses = Each([squared_error, lambda *args: squared_error(*args) * nan])
    trainer = ParallelTrainer(nets(2), ADAM, losses)
    history = trainer.fit(batches_of(4), 5, patience=2, restore_best=True)
    assert history.best_epoch.tolist() == [4, -1] and trainer.active.tolist() == [True, False]


@pytest.mark.parametrize("progress", [None, False, True])
def test_the_bar_shows_when_asked(capsys, monkeypatch, progress):
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    ParallelTrainer(nets(), ADAM, squared_error).fit(batches_of(4), 2, progress=progress)
    printed = capsys.readouterr()
    shown = all(words in printed.out for words in ("2/2", "best loss", "3 of 3 active"))
    assert shown if progress else not any(printed)


def with_gap(value, column=0):
    (batch,) = batches_of(4)
    batch[column][2, 1 - column] = value
    return batch


def test_a_loss_may_mask_what_is_not_finite():
    def loss(model, x, y):
        return ((model(x) - y.nan_to_num()) * y.isfinite()).pow(2).mean()

    both, batch = Both(nets(), "cpu", loss=loss, static=False), with_gap(nan, 1)
    loader = DataLoader(TensorDataset(*batch), 2, shuffle=True)
    torch.manual_seed(1)
    both.trainer.fit(loader)
    torch.manual_seed(1)
    for batch in loader:
        both.plain.step(*batch)
    both.assert_same_state()


def test_the_history_tells_of_a_loss_that_is_not_finite():
    history = ParallelTrainer(nets(), ADAM, squared_error).fit(iter([with_gap(nan)]))
    assert history.epochs.tolist() == [1, 1, 1]
    assert "1 epoch. The training loss of 3 models was not finite" in str(history)


def test_a_history_has_only_the_epochs_that_ran():
    trainer = ParallelTrainer(nets(), partial(SGD, lr=0), squared_error)
    assert trainer.fit(batches_of(4), 10**12, patience=3).train.shape == (4, 3)
    with pytest.raises(ValueError, match="patience or stop"):
        trainer.fit(batches_of(4))


def time_major(samples):
    return (torch.stack([sample[0] for sample in samples], 1),)


@pytest.mark.parametrize("steps", [3, 4])
@pytest.mark.parametrize("way", ["loader", "each", "prepare", "list", "iterator", "labels"])
def test_time_major_batches_count_by_their_samples(way, steps):
    x = torch.tensor([0.0] * 8 + [9.0])[:, None].expand(9, steps)
    trainer = ParallelTrainer(nets(2), ADAM, lambda m, x, *_: x.mean() + 0 * m[0].bias.sum())
    loader = DataLoader(TensorDataset(x), 4, collate_fn=time_major)
    if way in ("loader", "each"):
        means = trainer.fit(loader if way == "loader" else Each([loader] * 2)).train[0]
    elif way == "prepare":
        means = trainer.fit(Each([Batches(x, batch_size=4)] * 2), prepare=torch.t).train[0]
    else:
        uneven = [(part.T, part[:, 0]) for part in x.split([2, 1, 6])]
        with pytest.raises(ValueError, match="samples seem to lie on the second axis"):
            trainer.fit({"list": list(loader), "iterator": iter(loader), "labels": uneven}[way])
        assert way == "iterator" or not trainer.optimizers[0].state
        means = trainer.fit(loader).train[0]
    assert means.tolist() == pytest.approx([1, 1])


def test_padded_batches_with_labels_count_by_their_first_axis():
    trainer = ParallelTrainer(nets(1), ADAM, lambda m, x, y: x.mean() + 0 * m[0].bias.sum())
    batches = [(torch.full((4, size), float(size)), torch.ones(4)) for size in (5, 5, 2)]
    assert trainer.fit(batches).train.item() == pytest.approx(4)


@pytest.mark.parametrize("wrap", [lambda x: [x], lambda x: {"a": x}], ids=["list", "dict"])
def test_arguments_that_are_nested_too_deeply(wrap):
    trainer, static = (
        ParallelTrainer(nets(), ADAM, lambda model, x: model[0].bias.sum(), static=is_static)
        for is_static in (False, True)
    )
    shallow, deep = (reduce(lambda x, _: wrap(x), range(n), torch.ones(1)) for n in (190, 600))
    solve = lambda x: least_squares(lambda p, x: p, [1.0], (x,))  # noqa: E731
    branches = ParallelBranches([nn.Identity(), nn.Identity()])
    for call in (trainer.step, static.step, lambda x: trainer.fit([(x,)]), branches, solve):
        with pytest.raises(ValueError, match="more than 200 containers deep"):
            call(deep)
    assert trainer.step(shallow).shape == (3,)


REFUSED = {
    "empty after the first of 2 epochs": lambda t: {"batches": iter(batches_of(4))},
    "validation is a generator": lambda t: {"validation": (b for b in batches_of(4))},
    "the same iterator": lambda t: {"batches": Each([iter(batches_of(4))] * 3), "epochs": 1},
    "a single batch": lambda t: {"batches": batches_of(4)[0]},
    "gave no batch.\n": lambda t: {"batches": []},
    "gave no batch for model '1'": lambda t: {"batches": Each([batches_of(4), [], []])},
    "batches holds 2 values": lambda t: {"batches": Each([batches_of(4)] * 2)},
    "which end of it is best": lambda t: {"monitor": "accuracy"},
    "no model is active": lambda t: t.stop(0, 1, 2) or {},
    "a value that is to fall": lambda t: {
        "schedulers": partial(lr_scheduler.ReduceLROnPlateau, mode="max")
    },
    "the same persistent workers": lambda t: {
        "batches": Each([DataLoader(range(3), num_workers=1, persistent_workers=True)] * 3)
    },
    r"argument 0 of batches holds nan at \[2, 1\]": lambda t: {
        "batches": Batches(*with_gap(nan), batch_size=2, shuffle=True)
    },
    "batch 0 of validation holds inf": lambda t: {"validation": [with_gap(torch.inf, 1)]},
    "tensor 0 of batches holds nan": lambda t: {
        "batches": DataLoader(TensorDataset(*with_gap(nan)))
    },
    "epochs must be": lambda t: {"epochs": 1.5},
    "patience must be": lambda t: {"patience": -1},
    "min_delta must be": lambda t: {"min_delta": nan},
    "progress must be": lambda t: {"progress": "yes"},
    "scheduler_interval must be": lambda t: {"scheduler_interval": "batch"},
    "schedulers holds 1 values": lambda t: {"schedulers": [None]},
    "belongs to another optimizer": lambda t: {
        "schedulers": [lr_scheduler.StepLR(optimizer, 1) for optimizer in t.optimizers[::-1]]
    },
    "needs an epoch's loss": lambda t: {
        "schedulers": lr_scheduler.ReduceLROnPlateau,
        "scheduler_interval": "step",
    },
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_arguments_are_refused_before_any_step(message):
    trainer = ParallelTrainer(nets(), ADAM, squared_error)
    with pytest.raises((TypeError, ValueError), match=message):
        trainer.fit(**{"batches": batches_of(4), "epochs": 2} | REFUSED[message](trainer))
    assert not any(optimizer.state for optimizer in trainer.optimizers)


def test_a_shared_trunk_has_no_best_epoch_of_its_own():
    trunk = nn.Linear(4, 4)
    trainer = ParallelTrainer([nn.Sequential(trunk, net()) for _ in "ab"], ADAM, squared_error)
    with pytest.raises(ValueError, match="share a trained parameter"):
        trainer.fit(batches_of(4), restore_best=True)
