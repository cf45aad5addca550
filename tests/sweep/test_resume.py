"""A resumed run ends as the unbroken one does, and a checkpoint is whole or refused."""

import lzma
import shutil
import sys
from functools import cache, partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR, ReduceLROnPlateau
from torch.utils.data import DataLoader, TensorDataset

from branchpar import Batches, Each, ParallelTrainer
from branchpar.train.resume import saving
from tests.commands import ROOT, run
from tests.ensemble import ADAM, net, nets, squared_error
from tests.loop import Apply, assert_close, section
from tests.sweep.program import build, outcome, start_process
from tests.test_stored import assert_same

EPOCHS = 7
X, Y = torch.linspace(-1, 1, 40).view(10, 4).sin(), torch.linspace(0, 1, 10)[:, None]


def assert_equal(actual, expected):
    (leaves, form), (others, other_form) = map(torch.utils._pytree.tree_flatten, (actual, expected))
    assert form == other_form
    for leaf, other in zip(leaves, others, strict=True):
        if isinstance(leaf, torch.Tensor | float):
            torch.testing.assert_close(leaf, other, rtol=0, atol=0, equal_nan=True)
        else:
            assert np.array_equal(leaf, other) if isinstance(leaf, np.ndarray) else leaf == other


@cache
def unbroken(static, device="cpu"):
    trainer, arguments = build(static, device)
    return outcome(trainer, trainer.fit(epochs=EPOCHS, **arguments))


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("stops", [(3,), (1, 2, 4, EPOCHS)], ids=str)
def test_a_restart_changes_no_bit(device, static, stops, tmp_path):
    for seed, epochs in enumerate((*stops, EPOCHS)):
        trainer, arguments = build(static, device, seed)
        history = trainer.fit(epochs=epochs, checkpoint=tmp_path / "a.pt", resume=True, **arguments)
    actual, expected = outcome(trainer, history), unbroken(static, device)
    if device.type == "cuda":
        assert_close(
            actual[0]["models"][0]["model"], expected[0]["models"][0]["model"], rtol=1e-3, atol=1e-4
        )
    else:
        assert_equal(actual, expected)
    assert not all(actual[0]["active"]) and [file.name for file in tmp_path.iterdir()] == ["a.pt"]
    assert torch.load(tmp_path / "a.pt", weights_only=True)["format"] == 2


def test_a_static_sweep_is_fused(device):
    trainer, arguments = build(True, device)
    trainer.fit(epochs=3, **arguments)
    assert [row["runs_as"] for row in section(trainer)["branches"]].count("fused") >= 4


@pytest.mark.real_devices
@pytest.mark.parametrize("static", [False, True])
def test_killed_at_random_moments(static, tmp_path):
    path = tmp_path / "sweep.pt"
    kills = run(
        sys.executable,
        "-m",
        "tests.sweep.program",
        path,
        str(static),
        str(EPOCHS),
        CUDA_VISIBLE_DEVICES="",
    )
    assert int(kills.split()[-1]) >= 4
    assert_equal(torch.load(f"{path}.outcome"), unbroken(static))


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.real_devices
def test_loaders_accumulation_and_plateaus(static, tmp_path):
    def fit(epochs, seed, **options):
        start_process(seed)
        trainer = ParallelTrainer(
            nets(3, partial(nn.Dropout, 0.2)), ADAM, squared_error, static=static, accumulate=2
        )
        loader = DataLoader(
            TensorDataset(X, Y), 4, True, generator=torch.Generator().manual_seed(seed)
        )
        plateau = partial(ReduceLROnPlateau, patience=0, threshold=0.3)
        return outcome(trainer, trainer.fit(loader, epochs, schedulers=plateau, **options))

    options = {"checkpoint": tmp_path / "a.pt", "resume": True}
    fit(3, 0, **options)
    assert_equal(fit(6, 1, **options), fit(6, 0))


@pytest.mark.real_devices
def test_a_file_of_format_1(tmp_path):
    """It was written by `build(False)` after 3 epochs."""
    path = shutil.copy(ROOT / "tests/data/fit-format-1.pt", tmp_path)
    saved, options = torch.load(path, weights_only=True), {"checkpoint": path, "resume": True}
    trainer, arguments = build(False, seed=5)
    history = trainer.fit(epochs=3, **options, **arguments | {"restore_best": False})
    assert_same(trainer.state_dict(), saved["trainer"])
    assert_same(history.validation_metrics["accuracy"], saved["history"][1]["accuracy"])
    history = trainer.fit(epochs=5, **options, **arguments | {"restore_best": False})
    assert history.train[:, 0].isfinite().all() and history.train[2:, 1].isnan().all()


def released(name, folder):
    """Unpack a checkpoint that the release a7b0719 wrote, and return the options to resume it."""
    packed = (ROOT / f"tests/data/a7b0719/{name}.xz").read_bytes()
    (folder / name).write_bytes(lzma.decompress(packed))
    return {"checkpoint": folder / name, "resume": True}


@pytest.mark.real_devices
def test_the_release_s_file_resumes_as_the_unbroken_run(tmp_path):
    """It was written by `build(False)` after 3 epochs."""
    options = released("fit.pt", tmp_path)
    trainer, arguments = build(False, seed=6, rate=0.1)
    with pytest.raises(ValueError, match=r"began with lr=0\.05"):
        trainer.fit(**options, **arguments)
    for epochs in (4, EPOCHS):
        trainer, arguments = build(False, seed=epochs)
        history = trainer.fit(epochs=epochs, **options, **arguments)
    (state, columns, best), expected = outcome(trainer, history), unbroken(False)
    weights = [[part["model"] for part in saved["models"]] for saved in (state, expected[0])]
    assert_close(*weights, rtol=1e-3, atol=1e-4)
    assert columns["train"] == pytest.approx(expected[1]["train"], abs=1e-4, nan_ok=True)
    assert torch.equal(best, expected[2])


def small(count=2, rate=0.1, width=4):
    return ParallelTrainer(
        [net(width=width) for _ in range(count)], partial(ADAM, lr=rate), squared_error
    )


def cut(path):
    path.write_bytes(path.read_bytes()[:-200])


def flip(path):
    data = bytearray(path.read_bytes())
    data[
        data.index(torch.load(path)["trainer"]["models"][0]["model"]["0.weight"].numpy().tobytes())
    ] ^= 1
    path.write_bytes(data)


REFUSED = {
    "exists": lambda path: {"resume": False},
    "needs a file": lambda path: {"checkpoint": None},
    "is a folder": lambda path: {"checkpoint": path.parent},
    "truncated": cut,
    "has changed": flip,
    "no checkpoint": lambda path: path.write_text("hello") and None,
    "not a checkpoint that fit wrote": lambda path: torch.save(small().state_dict(), path),
    "Upgrade": lambda path: torch.save(torch.load(path) | {"format": 3}, path),
    "is damaged": lambda path: torch.save(torch.load(path) | {"settings": {}}, path),
    "another sweep: the state has 2 models": lambda path: {"trainer": small(3)},
    "another sweep: the state does not fit": lambda path: {"trainer": small(width=5)},
    "lr in group 0 of .* was 0.1, not 0.2": lambda path: {"trainer": small(rate=0.2)},
    "argument 1 of batches was": lambda path: {"batches": Batches(X, -Y, batch_size=4)},
    "rows of batches was": lambda path: {
        "batches": Batches(X, Y, batch_size=4, rows=Each([[0], [1]]))
    },
    "without validation": lambda path: {"validation": [(X, Y)]},
    "mode='min', not 'max'": lambda path: {"mode": "max"},
    "restore_best=False": lambda path: {"restore_best": True},
    "was None, not ExponentialLR": lambda path: {"schedulers": partial(ExponentialLR, gamma=0.5)},
}


@pytest.mark.parametrize("message", REFUSED)
@pytest.mark.real_devices
def test_a_checkpoint_that_does_not_fit(message, tmp_path):
    arguments = {
        "batches": Batches(X, Y, batch_size=4),
        "checkpoint": tmp_path / "a.pt",
        "resume": True,
    }
    small().fit(**arguments)
    arguments |= REFUSED[message](path := tmp_path / "a.pt") or {}
    trainer, written = arguments.pop("trainer", small()), path.read_bytes()
    before = trainer.state_dict()
    with pytest.raises((ValueError, OSError), match=message):
        trainer.fit(epochs=2, **arguments)
    assert_equal(trainer.state_dict(), before)
    assert path.read_bytes() == written


def test_a_failed_write_leaves_the_last_checkpoint(tmp_path, monkeypatch):
    path, trainer = tmp_path / "new" / "a.pt", small()

    def fill_the_disk(history):
        def save(state, file):
            file.write(b"half")
            raise OSError("No space left on device")

        if len(history.train) == 3:
            monkeypatch.setattr(torch, "save", save)

    with pytest.raises(OSError, match="No space"):
        trainer.fit([(X, Y)], 5, checkpoint=path, on_epoch=fill_the_disk)
    assert list(path.parent.iterdir()) == [path] and len(trainer.history.train) == 3
    assert torch.equal(torch.load(path)["history"][0][None], trainer.history.train[:2])


def test_a_scheduler_that_cannot_be_saved_is_refused_at_once(tmp_path):
    class Holding(ExponentialLR):
        def state_dict(self):
            return {"made": Each([1])}

    trainer = small()
    with pytest.raises(TypeError, match=r"branchpar\.Each"):
        trainer.fit([(X, Y)], schedulers=partial(Holding, gamma=0.5), checkpoint=tmp_path / "a.pt")
    assert not trainer.optimizers[0].state and not list(tmp_path.iterdir())


@pytest.mark.real_devices
def test_a_large_frozen_base_is_written_once(tmp_path, monkeypatch):
    def fit(epochs, seed=0, change=lambda weight: None, **options):
        start_process(seed)
        base = nn.Sequential(nn.Linear(4, 300), nn.Linear(300, 300)).requires_grad_(False)
        change(base[1].weight)
        models = [nn.Sequential(base, nn.Linear(300, 1)) for _ in "ab"]
        trainer = ParallelTrainer(models, ADAM, squared_error)
        return outcome(trainer, trainer.fit([(X, Y)], epochs, restore_best=True, **options))

    monkeypatch.setattr(saving, "_MOST_FROZEN_BYTES", 2**16)
    options, frozen = {"checkpoint": tmp_path / "a.pt", "resume": True}, tmp_path / "a.pt.frozen"
    fit(1, **options)
    written = frozen.stat()
    fit(2, seed=1, **options)  # A random base is drawn anew.
    assert_equal(fit(3, seed=2, **options), fit(3))
    assert options["checkpoint"].stat().st_size < 100_000 < written.st_size < 400_000
    assert frozen.stat().st_mtime_ns == written.st_mtime_ns
    for seed, another_base in ((0, lambda w: w.add_(1e-6)), (1, lambda w: w.mul_(1.1))):
        with pytest.raises(ValueError, match=r"the frozen '0\.1\.weight' of model '0'"):
            fit(4, seed, another_base, **options)
    frozen.unlink()
    with pytest.raises(ValueError, match=r"is missing from 'a\.pt\.frozen'"):
        fit(4, seed=1, **options)
    assert_equal(fit(4, **options), fit(4))


def test_tensors_outside_the_state_dict_resume_on_their_devices(device, tmp_path):
    def carry(self, x):
        self.mean = x.detach().mean(0) + getattr(self, "mean", 0)
        self.counts = [*getattr(self, "counts", []), torch.ones(1)]
        return x + self.mean / torch.cat([*self.counts, torch.ones(1)]).sum().item()

    def fit(epochs, **options):
        torch.manual_seed(0)
        scale = torch.ones(1, device=device)
        loss = lambda *args: squared_error(*args) * scale  # noqa: E731
        trainer = ParallelTrainer([net(Apply(carry))], ADAM, loss, devices=device)
        return trainer.fit([(X, Y)], epochs, on_epoch=lambda _: scale.mul_(2), **options).train

    options = {"checkpoint": tmp_path / "a.pt", "resume": True}
    fit(2, **options)
    assert_close(fit(4, **options), fit(4))


def test_a_layer_that_was_unfrozen_stays_so(tmp_path):
    def fit(epochs, **options):
        torch.manual_seed(0)
        trainer = small()
        trainer.models[0][0].requires_grad_(False)

        def thaw(history):
            if len(history.train) == 1:
                trainer.models[0].requires_grad_()

        return outcome(trainer, trainer.fit([(X, Y)], epochs, on_epoch=thaw, **options))

    options = {"checkpoint": tmp_path / "a.pt", "resume": True}
    fit(2, **options)
    assert_equal(fit(4, **options), fit(4))
