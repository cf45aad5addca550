"""What a release has stored still opens, and what is stored now names only public paths."""

import io
import pickletools
import sys
import zipfile

import pytest
import torch
from torch.utils._pytree import tree_flatten, tree_map

import branchpar
from tests import stored
from tests.commands import ROOT, run

pytestmark = pytest.mark.real_devices

DATA = ROOT / "tests/data"
RELEASES = "e0f2f6f", "a7b0719"
EXPECTED = {name: torch.load(DATA / name / "expected.pt", weights_only=True) for name in RELEASES}


def as_released(value):
    """Leave out the count of unused parameters, which a trainer's state has gained since."""
    is_window = lambda part: isinstance(part, dict) and "pending" in part  # noqa: E731
    strip = lambda part: {key: part[key] for key in part if key != "unused"}  # noqa: E731
    return tree_map(lambda part: strip(part) if is_window(part) else part, value, is_leaf=is_window)


def assert_same(found, expected):
    (leaves, form), (right_leaves, right_form) = map(
        tree_flatten, map(as_released, (found, expected))
    )
    assert form == right_form
    for own, right in zip(leaves, right_leaves, strict=True):
        if isinstance(right, torch.Tensor):
            torch.testing.assert_close(own, right, equal_nan=True)
        else:
            assert own == right


def saved(value):
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    return file


@pytest.mark.parametrize(("release", "name"), [(r, name) for r in RELEASES for name in EXPECTED[r]])
@pytest.mark.parametrize("is_saved_again", [False, True])
def test_a_file_of_the_release_behaves_as_it_did(release, name, is_saved_again):
    value = torch.load(DATA / release / f"{name}.pt", weights_only=name.endswith("state"))
    if is_saved_again:
        value = torch.load(saved(value), weights_only=False)
    assert_same(stored.behaviour(name, value), EXPECTED[release][name])


def test_a_trainer_with_one_model_twice_opens():
    """The release a7b0719 only warned of `ParallelTrainer([stored.layer(1)] * 2, ...)`."""
    trainer = torch.load(DATA / "a7b0719/trainer-repeated.pt", weights_only=False)
    first, second = trainer.step(stored.X, stored.Y)
    assert trainer.models[0] is trainer.models[1] and second < first


@pytest.mark.parametrize("release", RELEASES)
def test_the_release_s_state_dicts_load(release):
    for name, module in (stored.modules() | {"trainer": stored.trainer()}).items():
        state = torch.load(DATA / release / f"{name}-state.pt", weights_only=True)
        module.load_state_dict(state)
        assert_same(module.state_dict(), state)


@pytest.mark.parametrize("name", ["graph-used", "parallelized-used"])
def test_a_moved_class_opens_before_the_package_is_imported(name):
    path = str(DATA / RELEASES[0] / f"{name}.pt")
    code = f"import torch; print(type(torch.load({path!r}, weights_only=False)))"
    assert "<class 'branchpar." in run(sys.executable, "-c", code)


def test_a_pickle_names_only_public_paths():
    named = set()
    later = branchpar.NoChunk(1), branchpar.ParallelBranches([torch.nn.ReLU()], chunks=2)
    for _, value in [*stored.everything(), (None, later)]:
        archive = zipfile.ZipFile(saved(value))
        (data,) = (archive.read(own) for own in archive.namelist() if own.endswith("data.pkl"))
        named |= {what for code, what, _ in pickletools.genops(data) if code.name == "GLOBAL"}
    ours = {name for name in named if name.startswith("branchpar")}
    assert ours == {f"branchpar {name}" for name in branchpar.__all__}
