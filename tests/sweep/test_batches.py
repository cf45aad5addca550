"""``Batches`` gives the rows that indexing would, and ``fit`` on them is the plain loop."""

import copy
import gc
import pickle
import weakref
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from branchpar import Batches, Each, ParallelTrainer
from branchpar.core.placement import visible_accelerators
from branchpar.train.static.device_step import DeviceStep
from branchpar.train.sweep import feed
from tests.ensemble import ADAM, Both, net, nets, squared_error
from tests.loop import assert_close

COUNT = 4
X, Y = (torch.randn(23, size, generator=torch.Generator().manual_seed(size)) for size in (4, 1))
IDS = torch.arange(23)
FOLDS = [IDS[fold != IDS % COUNT] for fold in range(COUNT)]
UNEQUAL = [range(9), range(3, 23), [5, 5, 1], range(14, 23)]


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def rows_seen(batches, model):
    parts = [
        batch[0] if isinstance(batch[0], torch.Tensor) else batch[0][model] for batch in batches
    ]
    return [part.tolist() for part in parts if part is not None]


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("shuffle", [False, True, "each"])
def test_each_row_comes_once_an_epoch(shuffle, drop_last):
    rows = [range(9), range(3, 23), [5, 5, 1, -1], range(9)]
    batches = Batches(IDS, batch_size=4, rows=Each(rows), shuffle=shuffle, drop_last=drop_last)
    epochs = list(batches), list(batches)
    assert len(batches) == len(epochs[0]) == 5
    for model, model_rows in enumerate(rows):
        seen, expected = rows_seen(epochs[0], model), IDS[list(model_rows)]
        sizes = [len(part) for part in expected.split(4) if len(part) == 4 or not drop_last]
        assert list(map(len, seen)) == sizes
        seen_rows = [row for batch in seen for row in batch]
        if not shuffle:
            assert seen_rows == expected.tolist()[: len(seen_rows)]
        elif not drop_last:
            assert sorted(seen_rows) == sorted(expected.tolist())
    assert (rows_seen(epochs[0], 1) != rows_seen(epochs[1], 1)) == bool(shuffle)
    assert (rows_seen(epochs[0], 0) != rows_seen(epochs[0], 3)) == (shuffle == "each")


def test_every_order_is_as_likely():
    batches = Batches(
        torch.arange(3), batch_size=3, rows=Each([None] * 600), shuffle="each", generator=seeded()
    )
    orders = torch.cat([next(iter(batches))[0].values for _ in range(10)])
    counts = orders.unique(dim=0, return_counts=True)[1]
    assert len(counts) == 6 and ((counts - 1000) ** 2 / 1000).sum() < 20  # Chi-square, p = 0.001.


@pytest.mark.parametrize(
    "rows",
    [
        slice(2, 9, 2),
        range(2, 9, 2),
        np.array([2, 4, 6, 8], np.uint8),
        (IDS % 2 == 0) & (IDS > 0) & (IDS < 9),
    ],
    ids=lambda rows: type(rows).__name__,
)
def test_rows_of_any_kind(rows):
    assert rows_seen(Batches(IDS, batch_size=3, rows=rows), 0) == [[2, 4, 6], [8]]


DATA = {
    "common": lambda: ((X, Y), {}),
    "one order": lambda: ((X, Y), {"shuffle": True, "rows": range(2, 21)}),
    "an order each": lambda: ((X, Y), {"shuffle": "each"}),
    "folds": lambda: ((X, Y), {"shuffle": "each", "rows": Each(FOLDS)}),
    "unequal": lambda: ((X, Y), {"shuffle": True, "rows": Each(UNEQUAL)}),
    "targets": lambda: ((X, Each(torch.stack([Y, -Y, 2 * Y, Y], 1), dim=1)), {"shuffle": True}),
    "data each": lambda: (
        [Each([data[:9], data, data[4:], data]) for data in (X, Y)],
        {"drop_last": True},
    ),
}


def with_metric(model, x, y):
    error = model(x) - y
    return error.pow(2).mean(), {"error": error.abs().mean(), "logits": error}


def plain_epoch(plain, batches, is_training):
    """Return for each model its mean loss and mean error."""
    sums = torch.zeros(len(plain.models), 3, dtype=torch.float64)
    for batch in batches:
        for index, model in enumerate(plain.models):
            model_batch = [
                part if isinstance(part, torch.Tensor) else part[index] for part in batch
            ]
            if model_batch[0] is not None and plain.active[index]:
                model.train(is_training)
                loss, extra = (plain.step_one if is_training else plain.loss_of)(index, model_batch)
                sums[index] += torch.tensor([loss.item(), extra["error"].item(), 1]) * len(
                    model_batch[0]
                )
                model.train()
    return sums[:, :2] / sums[:, 2:]


def check_fit(both, name, epochs=6, batch_size=4, **more):
    tensors, options = DATA[name]()
    ours, theirs = (
        Batches(*tensors, batch_size=batch_size, generator=seeded(), **options) for _ in "ab"
    )
    held_out = Batches(
        X, Y, batch_size=5, rows=Each([range(k, 6 + k + k % 2) for k in range(COUNT)])
    )
    history = both.trainer.fit(ours, epochs, validation=held_out, **more)
    expected = [
        torch.cat(
            [plain_epoch(both.plain, theirs, True), plain_epoch(both.plain, held_out, False)], 1
        )
        for _ in range(epochs)
    ]
    tables = history.train, history.train_metrics["error"], history.validation
    tables = torch.stack([*tables, history.validation_metrics["error"]], -1)
    assert_close(tables, torch.stack(expected), rtol=1e-4, atol=1e-5, equal_nan=True)
    assert list(history.train_metrics) == ["error"]
    both.assert_same_state(rtol=1e-4, atol=1e-5)


@pytest.fixture
def replays(monkeypatch):
    """The graphs that have gathered their own batch, once for each step."""
    found, replay = [], DeviceStep.next_step
    monkeypatch.setattr(DeviceStep, "next_step", lambda self: found.append(self) or replay(self))
    return found


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("name", DATA)
def test_fit_is_the_plain_loop(device, name, static, replays):
    check_fit(Both(nets(COUNT), device, loss=with_metric, static=static), name)
    assert bool(replays) == (static and device.type != "cpu")


@pytest.mark.parametrize(
    "options", [{}, {"accumulate": 2}, {"optimizer": torch.optim.RMSprop}], ids=str
)
def test_models_that_are_not_all_alike(device, options):
    models = [net(nn.BatchNorm1d(4, eps=0.1)), net(width=3), *nets(2)]
    check_fit(Both(models, device, loss=with_metric, **options), "an order each", batch_size=5)


@pytest.mark.parametrize("static", [False, True])
def test_a_stopped_model_is_left_out(device, static):
    both = Both(nets(COUNT), device, loss=with_metric, static=static)
    check_fit(both, "folds", 2)
    both.trainer.stop(1)
    both.plain.active[1] = False
    check_fit(both, "folds", 4)


@pytest.mark.accelerators(2)
@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("name", ["one order", "folds"])
def test_on_two_devices(name, static):
    devices = [gpu for gpu in visible_accelerators()[:2] for _ in "ab"]
    check_fit(Both(nets(COUNT), devices, loss=with_metric, static=static), name, 4)


@pytest.mark.accelerators(1)
def test_beside_the_cpu(device):
    check_fit(Both(nets(COUNT), ["cpu", "cpu", device, device], loss=with_metric), "folds", 3)


@pytest.mark.gpus(1)
def test_no_step_of_an_epoch_waits_for_the_gpu(device, monkeypatch):
    trainer = ParallelTrainer(nets(COUNT), ADAM, with_metric, devices=device, static=True)
    batches = Batches(X, Y, batch_size=4, rows=Each(FOLDS), shuffle="each")
    trainer.fit(batches, 8)
    means = "branchpar.train.sweep.means.Averager.means"
    monkeypatch.setattr(means, lambda self: {None: np.zeros(COUNT)})  # The one read of an epoch.
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert trainer.fit(batches, 3).train.shape == (3, COUNT)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("name", ["an order each", "unequal"])
def test_a_loop_of_the_users(device, name):
    both, (tensors, options) = Both(nets(COUNT), device, loss=with_metric), DATA[name]()
    ours, theirs = (Batches(*tensors, batch_size=4, generator=seeded(), **options) for _ in "ab")
    for _ in range(2):
        losses = [both.trainer.step(*batch)[0] for batch in ours]
        plain_epoch(both.plain, theirs, True)
    assert losses[-1].isnan().tolist() == [
        name == "unequal" and index != 1 for index in range(COUNT)
    ]
    both.assert_same_state(rtol=1e-4, atol=1e-5)


def test_prepare_gets_the_gathered_batch(device):
    both = Both(nets(COUNT), device, loss=with_metric)
    batches = Batches(X, -Y, batch_size=4)
    both.trainer.fit(batches, 2, prepare=lambda x, y: (x, -y))
    for _ in range(2):
        plain_epoch(both.plain, Batches(X, Y, batch_size=4), True)
    both.assert_same_state(rtol=1e-4, atol=1e-5)


def test_one_object_as_the_loader_of_each_model():
    seen = {}

    def loss(model, ids):
        seen.setdefault(model, []).extend(ids.tolist())
        return model.weight.sum()

    trainer = ParallelTrainer([nn.Linear(1, 1) for _ in "ab"], ADAM, loss)
    trainer.fit(Each([Batches(IDS, batch_size=4, shuffle=True)] * 2))
    assert [sorted(ids) for ids in seen.values()] == [IDS.tolist()] * 2


def test_names_in_another_order():
    models = dict(zip("ab", nets(2), strict=True))
    trainer = ParallelTrainer(models, ADAM, squared_error)
    losses = trainer.evaluate(
        Batches(X, Y, batch_size=2, rows=Each({"b": range(5), "a": range(5, 9)}))
    )
    expected = [
        squared_error(models["a"], X[5:9], Y[5:9]),
        squared_error(models["b"], X[:5], Y[:5]),
    ]
    assert_close(losses, torch.stack(expected).detach())


def held_as(kind, x, labels):
    if kind in ("frame", "nullable frame"):
        pandas = pytest.importorskip("pandas")
        frame, series = (
            pandas.DataFrame(x.double().numpy()),
            pandas.Series(labels.numpy(), index=(IDS.flip(0) + 5).tolist()),
        )
        return (
            (frame, series) if kind == "frame" else (frame.convert_dtypes(), series.astype("Int32"))
        )
    if kind == "xarray":
        return map(pytest.importorskip("xarray").DataArray, (x.numpy(), labels.numpy()))
    return {
        "lists": (x.tolist(), labels.tolist()),
        "float64": (x.double().numpy(), labels.int().numpy()),
        "reversed": (x.flip(0).numpy()[::-1], labels.numpy().astype(">i2")),
        "unmasked": (np.ma.array(x.numpy()), np.ma.array(labels.numpy(), mask=False)),
        "strided": (x.t().contiguous().t().requires_grad_(), labels.repeat_interleave(2)[::2]),
    }[kind]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "kind",
    ["lists", "float64", "reversed", "unmasked", "strided", "frame", "nullable frame", "xarray"],
)
def test_data_as_users_hold_it(kind):
    labels, models, losses = IDS % 3, [nn.Linear(4, 3) for _ in "ab"], []
    for data in ((X, labels), held_as(kind, X, labels)):
        trainer = ParallelTrainer(copy.deepcopy(models), ADAM, nn.CrossEntropyLoss())
        losses.append(trainer.fit(Batches(*data, batch_size=8, rows=Each(FOLDS[:2])), 2).train)
    assert torch.equal(*losses)


def test_an_array_keeps_its_digits_for_a_float64_model():
    model, x = nn.Linear(4, 1).double(), np.random.default_rng(0).normal(size=(5, 4))
    outputs = ParallelTrainer([model], ADAM, nn.MSELoss()).predict(Batches(x, batch_size=5))[0]
    assert torch.equal(outputs, model(torch.from_numpy(x)))


def test_the_data_is_on_a_device_once_and_follows_writes(device, monkeypatch):
    made, original = [], feed._Source.__init__
    monkeypatch.setattr(
        feed._Source, "__init__", lambda *args: made.append(args[0]) or original(*args)
    )
    trainer, y = ParallelTrainer(nets(COUNT), ADAM, squared_error, devices=device), Y.clone()
    batches = Batches(Each([X] * COUNT), y, batch_size=8, shuffle="each")
    trainer.fit(batches, 2)
    y.add_(1)
    assert_close(trainer.evaluate(batches), trainer.evaluate(X, y))
    assert [column.data.shape for column in made] == [X.shape, Y.shape]


def table(kind):
    """Return data that is no tensor of the user's own, and what adds to it in place."""
    array = Y.numpy().astype(np.float64 if kind == "float64" else np.float32)
    if kind == "frame":
        data = pytest.importorskip("pandas").DataFrame(array)
        return data, lambda: data.__setitem__(0, data[0] + 1)
    if kind == "stack":
        array = np.stack([array] * COUNT, 1)
    wrap = {"from_numpy": torch.from_numpy, "stack": partial(Each, dim=1)}.get(kind, np.asarray)
    return wrap(array), lambda: np.add(array, 1, out=array)


@pytest.mark.parametrize("kind", ["float32", "float64", "from_numpy", "stack", "frame"])
def test_writes_through_numpy_are_followed(device, kind):
    both, (y, add_one) = Both(nets(COUNT), device), table(kind)
    batches = Batches(X, y, batch_size=23)
    both.trainer.fit(batches, 6)
    add_one()
    both.trainer.fit(batches, 2, on_epoch=lambda history: add_one())
    for added in (*[0] * 6, 1, 2):
        both.plain.step(X, Y + added)
    both.assert_same_state(rtol=1e-4, atol=1e-5)
    add_one()
    assert_close(both.trainer.evaluate(batches), both.trainer.evaluate(X, Y + 4))
    add_one()
    assert_close(both.trainer.evaluate(*next(iter(batches))), both.trainer.evaluate(X, Y + 5))


def test_data_that_has_changed_its_form_is_refused():
    batches = Batches(labels := [1, 2, 3], batch_size=2)
    labels[0] = 0.5
    with pytest.raises(ValueError, match="Build the Batches anew"):
        list(batches)


def test_the_state_knows_every_value():
    x = np.zeros((1000, 28, 28), np.float32)
    batches = Batches(x, batch_size=2)
    batches.load_state_dict(state := batches.state_dict())
    x[501, 13, 14] = 1
    with pytest.raises(ValueError, match="other data"):
        batches.load_state_dict(state)


@pytest.mark.parametrize("kind", ["frames", "each", "mask", "xarray", "split", "later"])
def test_the_same_labels_in_another_order_are_refused(kind):
    x = pytest.importorskip("pandas").DataFrame(X.numpy())
    y, other = x[0].copy(), x[0].sort_values()
    array = pytest.importorskip("xarray").DataArray
    batches = make(x, y)
    with pytest.raises(ValueError, match="the same labels in another order"):
        {
            "frames": lambda: make(x.to_numpy(), x, other),
            "each": lambda: make(x, Each([y, other])),
            "mask": lambda: make(x, rows=other > 0),
            "xarray": lambda: make(array(x), array(other)),
            "split": lambda: make(x, Each(array(x[::-1]).expand_dims("model"), "model")),
            "later": lambda: setattr(y, "index", other.index) or list(batches),
        }[kind]()


class Masked(nn.Linear):
    def forward(self, x, mask=None):
        return super().forward(x if mask is None else x * mask)


def test_predict_passes_no_targets_for_an_optional_input():
    def predicted(loss, *columns, trained_on=()):
        trainer = ParallelTrainer([model], partial(ADAM, lr=0), loss)
        if trained_on:
            trainer.fit(make(*trained_on))
            trainer = copy.deepcopy(trainer)
        results = [trainer.predict(data)[0] for data in (make(*columns), Each([make(*columns)]))]
        assert_close(*results)
        return results[0]

    model, mask, criterion = Masked(4, 1), X > 0, nn.MSELoss()
    plain, masked = model(X).detach(), model(X, mask).detach()
    assert_close(predicted(criterion, X), plain)
    assert_close(predicted(criterion, X, Y), plain)
    assert_close(predicted(criterion, X, Y, trained_on=(X, Y)), plain)
    assert_close(predicted(criterion, X, mask, Y), masked)
    assert_close(predicted(criterion, X, mask, trained_on=(X, mask, Y)), masked)
    assert_close(predicted(lambda model, x, mask, y: 0, X, mask, Y), masked)
    assert_close(predicted(lambda model, x, keep, y: 0, X, mask), masked)
    with pytest.raises(ValueError, match="cannot tell its inputs from the targets"):
        predicted(squared_error, X, Y)


def test_predict_joins_a_recurrent_state_along_its_samples():
    model, x = nn.GRU(2, 3, batch_first=True), X[:8].view(8, 2, 2)
    outputs = ParallelTrainer([model], ADAM, squared_error).predict(make(x))[0]
    assert_close(outputs, tuple(part.detach() for part in model(x)))


def test_a_trainer_does_not_keep_the_data(device):
    trainer = ParallelTrainer(nets(), ADAM, squared_error, devices=device, static=True)
    batches = Batches(X.clone(), Y, batch_size=3)
    trainer.fit(batches)
    data = weakref.ref(batches._placement._all[0])
    del batches
    gc.collect()
    assert data() is None


@pytest.mark.parametrize("static", [False, True])
def test_evaluate_and_predict_take_batches(device, static):
    trainer = ParallelTrainer(nets(COUNT), ADAM, nn.MSELoss(), devices=device, static=static)
    trainer.stop(2)
    batches = Batches(X, Y, batch_size=3, rows=Each(UNEQUAL), shuffle="each")
    pairs = zip(trainer.models, UNEQUAL, strict=True)
    outputs = [model(X[list(rows)].to(device)).detach().cpu() for model, rows in pairs]
    losses = [
        (output - Y[list(rows)]).pow(2).mean()
        for output, rows in zip(outputs, UNEQUAL, strict=True)
    ]
    assert_close(trainer.evaluate(batches).cpu(), torch.stack(losses))
    assert_close([output.cpu() for output in trainer.predict(batches)], outputs)
    loader = DataLoader(TensorDataset(X, Y), batch_size=7)
    for source in (loader, Each([loader] * COUNT)):
        assert_close(trainer.evaluate(source), trainer.evaluate(X, Y))
        assert_close(trainer.predict(source, merge="stack"), trainer.predict(X, merge="stack"))
    assert_close(trainer.evaluate(list(loader)), trainer.evaluate(X, Y))


def test_a_loss_that_takes_a_list_still_gets_it():
    trainer = ParallelTrainer(nets(), ADAM, lambda model, pairs: squared_error(model, *pairs[1]))
    expected = [squared_error(model, X, -Y).detach() for model in trainer.models]
    assert_close(trainer.evaluate([(X, Y), (X, -Y)]), torch.stack(expected))


def test_a_copy_goes_on_alike():
    batches = Batches(IDS, batch_size=9, rows=Each(FOLDS), shuffle="each", generator=seeded())
    list(batches)
    twin = pickle.loads(pickle.dumps(batches))
    assert rows_seen(twin, 2) == rows_seen(batches, 2)
    assert repr(twin) == "<Batches: 2 of 9, from 17 to 18 rows for each of 4 models>"


make = partial(Batches, batch_size=4)
REFUSED = {
    "no data": make,
    "argument 0 has 23 samples, but argument 1 has 22": lambda: make(X, Y[1:]),
    "23 samples of model 1, but argument 1 has 5": lambda: make(X, Each([Y, Y[:5]])),
    "has the row 23, out of range for 23": lambda: make(X, rows=[0, 23]),
    "rows of model 'b' has the row -24": lambda: make(X, rows=Each({"a": [0], "b": [-24]})),
    "the data of model 1 has no rows": lambda: make(X, rows=Each([[0], []])),
    "the data has no rows": lambda: make(X[:0]),
    "3 rows, and drop_last leaves no batch": lambda: make(X[:3], drop_last=True),
    "mask of 2 samples": lambda: make(X, rows=[True, False]),
    "Pass integers": lambda: make(X, rows=[0.5]),
    "or Each of indices": lambda: make(X, rows=[[0], [1]]),
    "argument 0 is for 2 models, and rows for 3": lambda: make(Each([X, X]), rows=Each([[0]] * 3)),
    "the same names": lambda: make(Each({"a": X}), Each({"b": Y})),
    "masked values": lambda: make(np.ma.masked_greater(X.numpy(), 0)),
    "array of text": lambda: make(np.array(["a", "b"])),
    "differ in length": lambda: make([[1, 2], [3]]),
    "list of tensors": lambda: make([X, Y]),
    "is a dict": lambda: make({"x": X}),
    "single number": lambda: make(X, Each(torch.ones(3))),
    "batch_size must be": lambda: make(X, batch_size=0),
    "shuffle must be": lambda: make(X, shuffle="all"),
    "generator must be": lambda: make(X, generator=0),
    "batches holds 2 values, but there are 3": lambda: ParallelTrainer(
        nets(), ADAM, squared_error
    ).fit(make(X, Y, rows=Each(FOLDS[:2]))),
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_input(message):
    with pytest.raises((TypeError, ValueError), match=message):
        REFUSED[message]()
