"""A sharded trainer against the plain loop over all models."""

import copy
import os
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

from branchpar import Each, FallbackWarning, ParallelTrainer, describe, profile
from branchpar.core.distributed import ranks
from branchpar.train.resume import saving
from tests.ensemble import ADAM, STEPS, PlainTrainer, net, nets, squared_error
from tests.loop import Apply, assert_close, on_cpu
from tests.sweep.program import build, outcome, start_process
from tests.sweep.test_resume import assert_equal

close = partial(
    torch.testing.assert_close, rtol=1e-4, atol=1e-5, equal_nan=True, check_device=False
)


def both(models, world, loss=squared_error, static=False, **options):
    twins = copy.deepcopy(models)
    plain = PlainTrainer(twins, [ADAM(twin.parameters()) for twin in twins], loss, **options)
    options |= {"devices": "auto", "static": static, "shard": world}
    return ParallelTrainer(models, ADAM, loss, **options), plain


def batch(count, seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(5, 4, generator=generator), Each(
        torch.randn(count, 5, 1, generator=generator)
    )


def weights(trainer):
    return [dict(own["model"]) for own in trainer.state_dict()["models"]]


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("count", [1, 2, 7])
def test_every_rank_gets_all_results(count, static, world, device, rank, last):
    trainer, plain = both(nets(count), world, static=static)
    shares = [trainer.ranks.count(own) for own in range(last + 1)]
    assert max(shares) - min(shares) <= 1
    assert trainer.devices == [str(device) if own == rank else "cpu" for own in trainer.ranks]
    for step in range(STEPS):
        trainer.active[0] = plain.active[0] = step != 2
        losses = trainer.step(*batch(count, step))
        close(losses, plain.step(*batch(count, step)))
        assert losses.device == device
    close(weights(trainer), [dict(model.state_dict()) for model in plain.models])
    assert [bool(own.state) for own in trainer.optimizers] == [r == rank for r in trainer.ranks]

    x, ys = batch(count, 0)
    expected = torch.stack([model(x) for model in plain.models]).detach()
    close(trainer.predict(x, merge="stack"), expected)
    close(trainer.evaluate(x, ys), (expected - ys.values).square().mean((1, 2)))


def test_extras_stay_with_their_rank(world, rank):
    def loss(cell, x, hidden):
        return (hidden := cell(x, hidden)).square().mean(), hidden

    trainer, plain = both([nn.GRUCell(4, 3).double() for _ in range(2)], world, loss, static=True)
    ours = theirs = Each(torch.zeros(2, 5, 3).double())
    for step in range(STEPS):
        x = batch(2, step)[0].double()
        (losses, ours), (expected, theirs) = trainer.step(x, ours), plain.step(x, theirs)
        close(losses, expected)
    close(
        list(ours),
        [own if r == rank else None for own, r in zip(theirs, trainer.ranks, strict=True)],
    )


@pytest.mark.filterwarnings("ignore:only . of . ranks get models")
def test_models_that_share_weights_share_a_rank(world, rank):
    trunk = nn.Linear(4, 4)
    trainer, plain = both([nn.Sequential(trunk, net()), net(), nn.Sequential(trunk, net())], world)
    assert trainer.ranks[0] == trainer.ranks[2]
    for step in range(3):
        close(trainer.step(*batch(3, step)), plain.step(*batch(3, step)))
    rows = describe(trainer).to_dict()["sections"][0]["branches"]
    assert [row["runs_as"] for row in rows] == [
        "eager" if own == rank else f"rank {own}" for own in trainer.ranks
    ]
    if not rank:  # A profile needs no other rank.
        assert len(profile(trainer, batch(3, 0), steps=1).branches) == trainer.ranks.count(0)


@pytest.mark.parametrize("pulse", [0, 9])
def test_fit_is_that_of_one_process(pulse, world, monkeypatch):
    monkeypatch.setattr(ranks, "_PULSE_SECONDS", pulse)
    models = nets(4)
    loaders = Each([[(batch(1, s)[0], batch(1, s)[1][0]) for s in range(i + 1)] for i in range(4)])
    found = []
    for shard in (None, world):
        trainer = ParallelTrainer(copy.deepcopy(models), ADAM, squared_error, shard=shard)
        schedulers = partial(torch.optim.lr_scheduler.StepLR, step_size=2)
        options = {"patience": 1, "min_delta": 0.02, "restore_best": True, "schedulers": schedulers}
        history = trainer.fit(loaders, 6, validation=[batch(4, 9)], **options)
        found.append(
            [
                history.train,
                history.validation,
                history.best_epoch,
                trainer.active,
                weights(trainer),
            ]
        )
    assert history.train.isnan().any() and not history.train[1].isnan().all()
    close(*found)


@pytest.mark.parametrize("fails", [False, True])
def test_after_fit_every_rank_has_all_weights(fails, world):
    def states(models):
        return [on_cpu(copy.deepcopy(dict(model.state_dict()))) for model in models]

    def on_epoch(history):
        plain.step(*batch(4, 0))
        seen.append((states(trainer.models), states(plain.models)))
        if fails and len(seen) == 2:
            raise OSError

    (trainer, plain), seen = both([net(nn.BatchNorm1d(4)) for _ in range(4)], world), []
    with pytest.raises(OSError) if fails else nullcontext():
        trainer.fit([batch(4, 0)], 2, on_epoch=on_epoch, min_delta=9, restore_best=True)
    close(*zip(*seen, strict=True))
    close(states(trainer.models), seen[0][1])


def test_a_checkpoint_has_each_ranks_own_frozen_weights(world, rank, tmp_path, monkeypatch):
    def fit(epochs, seed, **options):
        start_process(10 * seed + rank)
        bases = [nn.Linear(4, 300).requires_grad_(False) for _ in range(3)]
        models = [nn.Sequential(base, nn.Linear(300, 1)) for base in bases]
        trainer = ParallelTrainer(models, ADAM, squared_error, shard=world)
        return outcome(trainer, trainer.fit([batch(3, 0)], epochs, **options))

    monkeypatch.setattr(saving, "_MOST_FROZEN_BYTES", 0)
    options = {"checkpoint": tmp_path / f"sweep-{rank}.pt", "resume": True}
    fit(1, 0, **options)
    assert_equal(fit(2, 1, **options), fit(2, 0))
    assert (tmp_path / f"sweep-{rank}.pt.frozen").exists() == (rank == 0)


def test_a_checkpoint_resumes_on_another_number_of_ranks(world, rank, last):
    """The run on 3 ranks writes it after 3 steps, and the others go on from there."""
    path = Path(os.environ["BRANCHPAR_CHECKPOINT"])
    trainer, plain = both(nets(5), world, static=True, accumulate=2)
    expected = [plain.step(*batch(5, step)) for step in range(6)]
    if last == 2:
        for step in range(3):
            trainer.step(*batch(5, step))
        state = trainer.state_dict()
        if not rank:
            torch.save(state, path)
    else:
        trainer.load_state_dict(state := torch.load(path, weights_only=True))
    alone = ParallelTrainer(nets(5), ADAM, squared_error, accumulate=2)
    alone.load_state_dict(state)
    for own in (trainer, alone):
        close([own.step(*batch(5, step)) for step in range(3, 6)], expected[3:])
        close(weights(own), [dict(model.state_dict()) for model in plain.models])


class Odd(ValueError):
    """Pickle cannot rebuild it."""

    def __init__(self, first, second):
        super().__init__(f"{first} {second}")


@pytest.mark.parametrize("error", [KeyError, Odd, KeyboardInterrupt])
@pytest.mark.parametrize("call", ["step", "fit"])
def test_an_error_on_one_rank_is_raised_on_all(error, call, world, rank):
    def loss(model, x, y):
        if failing and model is models[-1]:
            raise error("lost", "too")
        return squared_error(model, x, y)

    models, failing = nets(3), True
    trainer = ParallelTrainer(models, ADAM, loss, shard=world)
    with pytest.raises(error) as e:
        trainer.step(*batch(3, 0)) if call == "step" else trainer.fit([batch(3, 0)])
    assert str(e.value) == str(error("lost", "too"))
    notes = " ".join(e.value.__notes__)
    assert "model '2'" in notes
    assert (f"on rank {trainer.ranks[2]}" in notes) == (rank != trainer.ranks[2])
    failing = False
    assert trainer.step(*batch(3, 0)).isfinite().all()


def test_ranks_that_disagree_get_an_error(world, rank, last):
    if not last:
        pytest.skip("it takes two to disagree")
    with pytest.raises(ValueError, match="were given different models"):
        ParallelTrainer(nets(2 + (rank == last)), ADAM, squared_error, shard=world)
    with pytest.raises(ValueError, match="accumulate must be"):
        ParallelTrainer(nets(), ADAM, squared_error, accumulate=rank, shard=world)
    trainer = ParallelTrainer(nets(), ADAM, squared_error, shard=world)
    with pytest.raises(RuntimeError, match="different calls: state_dict on rank 0, evaluate on"):
        trainer.evaluate(*batch(3, 0)) if rank else trainer.state_dict()
    before = on_cpu(weights(trainer))
    other = ParallelTrainer(nets(3 + (rank == last)), ADAM, squared_error).state_dict()
    with pytest.raises(ValueError, match="the state has 4 models"):
        trainer.load_state_dict(other)
    assert_close(weights(trainer), before, rtol=0, atol=0)
    with pytest.raises(TypeError, match="Call state_dict"):
        copy.deepcopy(trainer)


@pytest.mark.parametrize("static", [False, True])
def test_ranks_with_one_seed_give_their_models_different_dropout(static, world, last):
    model = net(nn.Dropout(), width=64)
    models, frozen = [copy.deepcopy(model) for _ in range(6)], partial(torch.optim.SGD, lr=0)
    trainer = ParallelTrainer(
        models, frozen, squared_error, devices="auto", static=static, shard=world
    )
    x, y, before = torch.randn(5, 4), torch.randn(5, 1), torch.get_rng_state()
    losses = torch.stack([trainer.step(x, y) for _ in range(STEPS)])
    assert len(losses.unique()) == losses.numel()
    assert not last or torch.equal(torch.get_rng_state(), before)


def test_a_trained_tensor_outside_the_models_keeps_them_on_one_rank(world, last):
    models, scale = nets(2), torch.ones((), requires_grad=True)
    optimizers = [ADAM([*model.parameters(), scale]) for model in models]
    with pytest.warns(FallbackWarning, match="only 1 of") if last else nullcontext():
        assert ParallelTrainer(models, optimizers, squared_error, shard=world).ranks == [0, 0]


def test_a_load_that_fails_on_one_rank_is_undone_on_all(world, rank, last):
    def refuse(*_):
        if rank == last and not refused:
            refused.append(True)
            raise ZeroDivisionError

    trainer, refused = ParallelTrainer(nets(), ADAM, squared_error, shard=world), []
    trainer.models[2].register_load_state_dict_post_hook(refuse)
    before = weights(trainer)
    with pytest.raises(ZeroDivisionError):
        trainer.load_state_dict(ParallelTrainer(nets(), ADAM, squared_error).state_dict())
    assert_close(weights(trainer), before, rtol=0, atol=0)


def test_odd_predictions_arrive(world):
    def odd(x):
        return {"wide": x.abs().to(torch.uint16).T, "one": x[:1, 0].bfloat16(), "none": x[:0] > 0}

    models, x = [Apply(lambda _, x: odd(x)) for _ in range(2)], torch.randn(3, 4) * 99
    trainer = ParallelTrainer(models, ADAM, squared_error, shard=world)
    assert_close(list(trainer.predict(x)), [odd(x)] * 2)


@pytest.mark.parametrize("static", [False, True])
def test_a_sweep_resumes_and_is_that_of_one_process(static, world, device, rank, tmp_path):
    path = tmp_path / f"sweep-{rank}.pt"  # Only that of rank 0 is used.
    options = {"checkpoint": path, "resume": True}
    found = []
    for seed, epochs, more in ((0, 2, options), (1, 5, options), (0, 5, {})):
        trainer, arguments = build(static, "auto", seed, shard=world)
        found.append(outcome(trainer, trainer.fit(epochs=epochs, **arguments, **more)))
    if device.type == "cpu":
        assert_equal(found[1], found[2])
    assert path.exists() == (rank == 0) and not found[1][0]["active"][1]

    histories = []
    for shard in (world, None):
        trainer, arguments = build(static, "auto", shard=shard)
        for model in trainer.models.values():
            model[3].p = 0  # Each rank draws in its own way.
        histories.append(trainer.fit(epochs=3, **arguments).validation)
        histories.append(trainer.evaluate(arguments["validation"]))
        histories.append(list(trainer.predict(arguments["validation"])))
    close(histories[:3], histories[3:], rtol=1e-3, atol=1e-4)
