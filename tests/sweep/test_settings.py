"""A checkpoint knows its sweep by all of its data and settings, and follows those that change."""

import random
from argparse import Namespace
from collections import deque
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

from branchpar import Batches, Each, ParallelBranches, ParallelTrainer
from tests.commands import ROOT
from tests.ensemble import ADAM, net, squared_error
from tests.sweep.program import outcome, start_process
from tests.sweep.test_resume import X, Y, assert_equal, released

pytestmark = pytest.mark.real_devices  # Those on accelerators are in test_resume.py.

IMAGES = np.pad(np.random.default_rng(0).uniform(1, 255, (300, 2, 2)), [(0, 0), (13, 13), (13, 13)])
ONE_PIXEL = IMAGES.copy()
ONE_PIXEL[101, 13, 14] += 1
weight_of_penalty = 0.1


class Scaled(nn.Module):
    def __init__(self, args, options=None, activation=torch.tanh, shift=0.0):
        super().__init__()
        self.args, self.options, self.activation = args, options or {}, activation
        self.register_buffer("shift", torch.tensor(shift), persistent=False)
        self.run_id = random.SystemRandom().random()

    def forward(self, x):
        return self.activation(x + self.shift) * self.args.scale * self.options.get("gain", 1)


class Noisy(Dataset):
    def __init__(self, noise=0.1):
        self.noise, self.rng = noise, np.random.default_rng(0)

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        draw = torch.rand(()).item() + random.random() + self.rng.random()
        return X[index] + self.noise * draw, Y[index]


class Encoded(Dataset):
    """Its code names one column of several, as that of a tokenised text does."""

    def __init__(self, x):
        self.columns = {"features": x, "labels": Y}

    def __len__(self):
        return len(self.columns["labels"])

    def __getitem__(self, index):
        return [torch.tensor(np.asarray(x))[index].float() for x in self.columns.values()]


class Picture:
    """NumPy reads it as it reads PIL's images."""

    __module__ = "numpy"

    def __init__(self, values):
        self._values = values.numpy()

    __array_interface__ = property(lambda self: self._values.__array_interface__)


def penalised(model, x, y, strength=1.0):
    return squared_error(model, x, y) + strength * weight_of_penalty * model(x).abs().mean()


def closing_over(strength):
    return lambda model, x, y: squared_error(model, x, y) * strength


def scaled(scale=1.0, epochs=1, **options):
    return Scaled(Namespace(scale=scale, epochs=epochs), **options)


def hooked(gain):
    (module := nn.Tanh()).register_forward_hook(lambda module, args, output: output * gain)
    return module


def in_groups(rate, cut=2):
    return lambda ps: ADAM([{"params": ps[:cut]}, {"params": ps[cut:], "lr": rate}])


def images(data):
    return {
        "batches": Batches(data, np.zeros((300, 1)), batch_size=300),
        "prepare": lambda x, y: (x[:, 13:15, 13:15].flatten(1), y),
    }


def sweep(layer=nn.Tanh, optimizer=ADAM, loss=squared_error, trainer=None, **options):
    models = [net(layer()) for _ in "ab"]
    options.setdefault("batches", [(X, Y)])
    return ParallelTrainer(models, optimizer, loss, **trainer or {}), options


def loader(dataset, batch_size=5, **options):
    return {"batches": DataLoader(dataset, batch_size, **options)}


def layer(make, *args, **options):
    return {"layer": partial(make, *args, **options)}


def scheduled(make, **options):
    return {"schedulers": partial(make, **options)}


def in_stages(optimizer, gamma):
    stages = [lr_scheduler.LinearLR(optimizer), lr_scheduler.ExponentialLR(optimizer, gamma)]
    return lr_scheduler.SequentialLR(optimizer, stages, [1])


# The words of the error, how a value enters the sweep, and the two values.
CHANGES = {
    "blank borders": ("argument 0 of batches", images, IMAGES, IMAGES / 255),
    "one pixel": ("argument 0 of batches", images, IMAGES, ONE_PIXEL),
    "a list": ("batches.0.1.values was", lambda y: {"batches": [(X, Each([Y, y]))]}, Y, -Y),
    "validation": ("validation was", lambda y: {"validation": [(X, y)]}, Y, -Y),
    "a dataset": ("dataset.tensors", lambda y: loader(TensorDataset(X, y)), Y, -Y),
    "a subset": ("indices", lambda at: loader(Subset(TensorDataset(X, Y), at)), [0, 1], [0, 2]),
    "a column": ("features was", lambda x: loader(Encoded(x)), X, -X),
    "a picture": ("features was", lambda x: loader(Encoded(Picture(x))), X, -X),
    "a path": ("was .*Path", lambda path: {"prepare": lambda *xy: path and xy}, ROOT, ROOT / "a"),
    "batch_size": ("batch_size was 5", partial(loader, TensorDataset(X, Y)), 5, 4),
    "shuffle": ("sampler was", lambda on: loader(TensorDataset(X, Y), shuffle=on), False, True),
    "augmentation": ("dataset.noise was 0.1", lambda noise: loader(Noisy(noise)), 0.1, 0.2),
    "prepare": ("prepare.k", lambda k: {"prepare": lambda x, y: (x / k, y)}, 1, 255),
    "dropout": (r"models\['0'\].1.p was 0.1, not 0.2", partial(layer, nn.Dropout), 0.1, 0.2),
    "a class": ("was a Tanh, not a ReLU", layer, nn.Tanh, nn.ReLU),
    "eval mode": ("training", lambda on: {"layer": lambda: nn.Dropout().train(on)}, True, False),
    "a frozen layer": (
        "the frozen part",
        lambda on: {"layer": lambda: nn.PReLU().requires_grad_(on)},
        *(True, False),
    ),
    "a config": ("args.scale was 1", partial(layer, scaled), 1, 2),
    "a new key": (
        "gain was missing",
        lambda options: layer(scaled, options=options),
        {},
        {"gain": 2},
    ),
    "a function": ("activation", lambda f: layer(scaled, activation=f), torch.tanh, torch.sin),
    "a hook": ("hook 0.gain was 1", partial(layer, hooked), 1, 2),
    "an unsaved buffer": ("shift was", lambda shift: layer(scaled, shift=shift), 0.0, 1.0),
    "a merge": (
        "merge",
        lambda how: layer(ParallelBranches, [nn.Tanh(), nn.ReLU()], merge=how),
        *("sum", "mean"),
    ),
    "amsgrad": ("amsgrad", lambda on: {"optimizer": partial(ADAM, amsgrad=on)}, False, True),
    "a group's rate": ("lr in group 1", lambda lr: {"optimizer": in_groups(lr)}, 0.1, 0.2),
    "a tensor's rate": (
        "lr in group 0",
        lambda lr: {"optimizer": lambda ps: ADAM(ps, lr=torch.tensor(lr))},
        *(0.1, 0.2),
    ),
    "gamma": ("gamma was", lambda g: scheduled(lr_scheduler.ExponentialLR, gamma=g), 0.5, 0.6),
    "a later stage": ("gamma was", lambda g: scheduled(in_stages, gamma=g), 0.5, 0.6),
    "a lambda": (
        "lr_lambdas.0.k",
        lambda k: scheduled(lr_scheduler.LambdaLR, lr_lambda=lambda epoch: k**epoch),
        *(0.5, 0.6),
    ),
    "a criterion": ("delta was", lambda delta: {"loss": nn.HuberLoss(delta=delta)}, 1.0, 0.1),
    "class weights": (
        "pos_weight",
        lambda weight: {"loss": nn.BCEWithLogitsLoss(pos_weight=torch.tensor(weight))},
        *(1.0, 3.0),
    ),
    "a partial": ("strength was", lambda k: {"loss": partial(penalised, strength=k)}, 1, 2),
    "a closure": ("strength was", lambda k: {"loss": closing_over(k)}, 1, 2),
    "the loss's code": (
        "the code of loss",
        lambda loss: {"loss": loss},
        *(lambda m, x, y: (m(x) - y).abs().mean(), lambda m, x, y: (m(x) + y).abs().mean()),
    ),
    "clipping": ("clip_grad_norm", lambda norm: {"trainer": {"clip_grad_norm": norm}}, None, 1),
    "accumulate": ("accumulate", lambda count: {"trainer": {"accumulate": count}}, 1, 2),
    "patience": ("patience was 3", lambda epochs: {"patience": epochs}, 3, 9),
}


@pytest.mark.filterwarnings("ignore:The epoch parameter")
@pytest.mark.parametrize("name", CHANGES)
def test_only_the_same_sweep_resumes(name, tmp_path):
    words, arguments_for, first, second = CHANGES[name]
    saving = {"checkpoint": tmp_path / "a.pt", "resume": True}
    for epochs in (1, 2):
        trainer, options = sweep(**arguments_for(first))
        assert len(trainer.fit(epochs=epochs, **options, **saving).train) == epochs
    trainer, options = sweep(**arguments_for(second))
    before, written = trainer.state_dict(), saving["checkpoint"].read_bytes()
    with pytest.raises(ValueError, match=f"is of another sweep: .*{words}"):
        trainer.fit(epochs=2, **options, **saving)
    assert_equal(trainer.state_dict(), before)
    assert saving["checkpoint"].read_bytes() == written


def test_a_global_counts_but_not_what_no_step_reads(tmp_path, monkeypatch):
    def fit(epochs):
        trainer, options = sweep(partial(scaled, epochs=epochs), loss=penalised)
        return trainer.fit(epochs=epochs, checkpoint=tmp_path / "a.pt", resume=True, **options)

    assert torch.equal(fit(1).train[0], fit(2).train[0])
    assert len(fit(0).train) == 2  # It only loads the file.
    monkeypatch.setitem(globals(), "weight_of_penalty", 0.2)
    with pytest.raises(ValueError, match=r"weight_of_penalty was 0\.1, not 0\.2"):
        fit(3)


class Counting(nn.Module):
    """It carries state of every kind from step to step, outside its buffers."""

    def __init__(self):
        super().__init__()
        self.calls, self.mean, self.sizes, self.notes = 0, None, [deque(maxlen=2)], None
        self.rng, self.seen = random.Random(0), np.zeros(2)

    def forward(self, x):
        self.calls, self.seen = self.calls + 1, self.seen + 1
        self.sizes[0].append(self.rng.random())
        self.notes = {"sum": sum(self.sizes[0]) + (self.notes or {"sum": 0})["sum"]}
        self.mean = x.detach().mean(0) + (0 if self.mean is None else self.mean / 2)
        return x + self.mean * self.notes["sum"] / (self.calls + float(self.seen[0]))


class WithExtraState(nn.Module):
    def __init__(self, state=None):
        super().__init__()
        self.state = {"sums": np.zeros(2), "unit": np.array(["m"])} if state is None else state

    def forward(self, x):
        self.state["sums"] += 0.1
        return x + self.state["sums"][0].item()

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


def annealing(**options):
    """Return a sweep whose ``on_epoch`` changes its models, its loss and its data."""
    config, x = {"beta": 1.0, "epochs": random.SystemRandom().random()}, X.numpy().copy()
    trainer, options = sweep(
        lambda: nn.Sequential(nn.Dropout(0.1), scaled()),
        loss=lambda model, x, y: squared_error(model, x, y) * config["beta"],
        batches=Batches(x, Y, batch_size=4, shuffle=True),
        schedulers=lr_scheduler.LinearLR,
        **options,
    )

    def on_epoch(history):
        config["beta"] *= 0.9
        np.multiply(x, 1.1, out=x)
        for dropout, layer in (model[1] for model in trainer.models):
            dropout.p, layer.options["gain"] = dropout.p + 0.1, 1 / len(history.train)
            layer.shift += 0.1
            layer.args.scale *= 1.1

    return trainer, options | {"on_epoch": on_epoch}


def with_helpers():
    """Return a sweep whose ``on_epoch`` has a scheduler, a generator and an average of its own."""
    (trainer, options), rng, average = sweep(), np.random.default_rng(0), nn.Linear(4, 4)
    model, schedulers = trainer.models[0], [lr_scheduler.StepLR(trainer.optimizers[1], 2)]
    started = random.SystemRandom().random()

    @torch.no_grad()
    def on_epoch(history):
        assert started
        schedulers[0].step()
        for slow, fast in zip(average.parameters(), model[0].parameters(), strict=True):
            fast.copy_(slow.lerp_(fast, rng.random()))

    return trainer, options | {"on_epoch": on_epoch}


def with_a_bank():
    """Return a sweep whose steps write to large data in ways that torch does not count."""
    array, tensor = np.zeros(2**18), torch.zeros(2**18)

    def loss(model, x, y):
        array[-1] += 1
        tensor.data[-1] += 1
        return squared_error(model, x, y) * tensor[-1].item() * array[-1]

    return sweep(loss=loss)


def lazy(static):
    models = [
        nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.Dropout(), net()) for _ in "abc"
    ]
    trainer = ParallelTrainer(models, ADAM, penalised, static=static)
    trainer.stop(2)  # It never gets its shapes.
    return trainer, {"batches": Batches(X, Y, batch_size=2), "restore_best": True}


def with_workers(generator):
    options = {"num_workers": 1, "persistent_workers": True, "generator": generator}
    return sweep(**loader(Noisy(), shuffle=True, **options))


RUNS = {
    "on_epoch": annealing,
    "on_epoch's own objects": with_helpers,
    "uncounted writes": with_a_bank,
    "plain attributes": partial(sweep, Counting),
    "an array as extra state": partial(sweep, WithExtraState, restore_best=True),
    "lazy modules": partial(lazy, False),
    "lazy modules, static": partial(lazy, True),
    "a dataset's generator": lambda: sweep(**loader(Noisy())),
    "persistent workers": partial(with_workers, None),
    "persistent workers with a generator": lambda: with_workers(torch.Generator().manual_seed(0)),
}


def fit_anew(build, epochs, seed=0, **more):
    start_process(seed), random.seed(seed)
    trainer, options = build()
    state, *rest = outcome(trainer, trainer.fit(epochs=epochs, **options, **more))
    return [(part["model"], part["optimizer"]["state"]) for part in state["models"][:2]], rest


@pytest.mark.parametrize("name", RUNS)
def test_a_resumed_run_is_the_unbroken_one(name, tmp_path):
    for seed, epochs in enumerate((1, 2, 4)):
        resumed = fit_anew(RUNS[name], epochs, seed, checkpoint=tmp_path / "a.pt", resume=True)
    assert_equal(resumed, fit_anew(RUNS[name], 4))


@pytest.mark.parametrize("at", [2, 3])
def test_the_same_objects_resume_after_an_error(at, tmp_path):
    def fail_once(history):
        usual(history)
        if len(history.train) == at and not failures:
            failures.append(at)
            raise OSError

    torch.manual_seed(0)
    (trainer, options), failures = annealing(scheduler_interval="step"), []
    usual = options.pop("on_epoch")
    options |= {"on_epoch": fail_once, "checkpoint": tmp_path / "a.pt", "resume": True}
    with pytest.raises(OSError):
        trainer.fit(epochs=4, **options)
    history = trainer.fit(epochs=4, **options)
    _, (columns, _) = fit_anew(partial(annealing, scheduler_interval="step"), 4)
    assert history.to_dict()["train"] == columns["train"]
    trainer.models[0][1][0].p = 0.05
    with pytest.raises(ValueError, match=r"p was 0\.1, not 0\.05"):
        trainer.fit(epochs=5, **options)


def test_a_layer_that_was_replaced_has_to_be_replaced_again(tmp_path):
    def build(is_replaced=False):
        trainer, options = sweep(nn.ReLU if is_replaced else nn.Tanh)
        replace = lambda history: [m.__setitem__(1, nn.ReLU()) for m in trainer.models]  # noqa: E731
        return trainer, options | {"on_epoch": replace}

    saving = {"checkpoint": tmp_path / "a.pt", "resume": True}
    fit_anew(build, 2, **saving)
    with pytest.raises(ValueError, match="became a ReLU in that run"):
        fit_anew(build, 3, **saving)
    assert_equal(fit_anew(partial(build, True), 3, **saving), fit_anew(build, 3))


def test_state_that_no_checkpoint_can_hold_is_refused_before_training(tmp_path):
    trainer, options = sweep(partial(WithExtraState, {"sums": np.zeros(2), "made": Each([1])}))
    with pytest.raises(TypeError, match=r"branchpar\.Each"):
        trainer.fit(checkpoint=tmp_path / "a.pt", **options)
    assert not trainer.optimizers[0].state and not list(tmp_path.iterdir())


def test_the_release_s_file_with_an_array_resumes(tmp_path):
    """The release a7b0719 wrote it with `fit_anew` after 2 epochs, but could not read it."""
    build, options = RUNS["an array as extra state"], released("fit-with-array.pt", tmp_path)
    resumed, unbroken = fit_anew(build, 4, 1, **options), fit_anew(build, 4)
    assert resumed[1][0]["train"] == pytest.approx(unbroken[1][0]["train"], rel=1e-4)


def initialised(seed, change=lambda model: None):
    start_process(seed)
    models = [nn.Sequential(nn.Linear(4, 300), nn.PReLU(), nn.Linear(300, 1)) for _ in range(3)]
    with torch.no_grad():
        change(models[2])
    return ParallelTrainer(models, ADAM, squared_error)


@pytest.mark.parametrize(
    ("seed", "change"),
    [
        (1, lambda model: nn.init.normal_(model[0].weight)),
        (1, lambda model: nn.init.zeros_(model[2].weight)),
        (0, lambda model: model[0].weight.mul_(1.01)),
        (0, lambda model: model[1].weight.fill_(0.1)),
    ],
)
def test_another_initialisation_is_another_sweep(seed, change, tmp_path):
    saving = {"checkpoint": tmp_path / "a.pt", "resume": True}
    old = initialised(0).fit([(X, Y)], **saving).train
    assert not torch.equal(initialised(seed, change).fit([(X, Y)]).train, old)
    for other_seed in range(20):
        assert torch.equal(initialised(other_seed).fit([(X, Y)], 2, **saving).train[:1], old)
    with pytest.raises(ValueError, match="of model '2' began with other values"):
        initialised(seed, change).fit([(X, Y)], **saving)
    trainer = initialised(seed, change)
    trainer.load_state_dict(torch.load(tmp_path / "a.pt")["trainer"])
    assert len(trainer.fit([(X, Y)], 3, **saving).train) == 3


def test_another_seed_is_another_sweep(tmp_path):
    def fit(seed, epochs):
        torch.manual_seed(seed)
        trainer, options = sweep()
        return trainer, trainer.fit(epochs=epochs, **options, **saving)

    saving = {"checkpoint": tmp_path / "a.pt", "resume": True}
    fit(1, 1)
    with pytest.raises(ValueError, match="torch's seed was 1, not 2"):
        fit(2, 2)
    trainer, _ = fit(1, 2)
    torch.manual_seed(2)  # As another cell of a notebook may.
    assert len(trainer.fit([(X, Y)], 3, **saving).train) == 3
