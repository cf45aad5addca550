"""Kernels are reused only where they are right, and their folder may be in any state."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from branchpar import Each, least_squares
from branchpar.solve.function import pure as function
from branchpar.solve.kernel import build, store
from tests.commands import ROOT
from tests.curves import close
from tests.solve.kernels import in_a_kernel

pytestmark = pytest.mark.real_devices

PROGRAM = """
import hashlib, sys, torch
from branchpar import Each, least_squares
from branchpar.solve.kernel import build

if sys.argv[1:]:
    build.Program = None
torch.manual_seed(0)
t, ys = torch.linspace(0, 1, 40), torch.rand(4000, 40)
fit = least_squares(lambda p, y: (p[0] * t.T).exp() * 0.3 - y, [0.0], Each(ys))
assert not {"torch._dynamo", "sympy"} & sys.modules.keys(), "they take seconds to import"
print(fit.notes, hashlib.sha256(fit.x.numpy().tobytes() + fit.stderr.numpy().tobytes()).hexdigest())
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("BRANCHPAR_CACHE", str(tmp_path / "kernels"))
    monkeypatch.setattr(build, "_kept", type(build._kept)(32))
    return tmp_path / "kernels"


@pytest.fixture
def traces(folder, monkeypatch):
    made, make = [], build.Program
    monkeypatch.setattr(build, "Program", lambda *args: made.append(None) or make(*args))
    return made


def test_processes_share_a_folder_and_get_the_same_bits_from_it(folder):
    def run(*arguments):
        command = [sys.executable, "-c", PROGRAM, *arguments]
        return subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True).stdout

    with ThreadPoolExecutor() as pool:
        cold = [future.result() for future in [pool.submit(run), pool.submit(run)]]
    assert cold[0] == cold[1] == run("without tracing") and "one kernel" in cold[0]
    assert len(list(folder.iterdir())) == 1


def test_numbers_and_counts_are_arguments(traces, device):
    fits = []
    for count, scale, power in ((3, 2.5, 1.3), (70, 4, 0.7), (1, -0.125, 2.2)):
        y = torch.rand(count, 1, dtype=torch.float64) + 1

        def residual(p, y, power):
            return (p * scale).clamp(min=scale - 9) - y**power  # noqa: B023

        fits.append(
            in_a_kernel(
                least_squares,
                residual,
                [0.0],
                (Each(y), power),
                sigma=1,
                absolute_sigma=True,
                devices=device,
            )
        )
        close(fits[-1].x, y**power / scale)
    assert len(traces) == 1
    close(fits[0].stderr, torch.full((3, 1), 1 / 2.5))  # The closure has changed since that fit.


def test_what_has_changed_meets_no_old_kernel(traces, device, monkeypatch):
    held = {"function": torch.sin, "index": 0}

    def check():
        build._kept.clear()
        y, function = (
            torch.rand(2, 2, dtype=torch.float64),
            lambda y: held["function"](y[held["index"]]),
        )
        fit = in_a_kernel(
            least_squares, lambda p, y: p - function(y), [0.0], Each(y), devices=device
        )
        close(fit.x[:, 0], function(y.T))

    for change in ({}, {}, {"function": torch.cos}, {"index": 1}):
        held.update(change)
        check()
    assert len(traces) == 3
    monkeypatch.setattr(store, "_versions", lambda: b"another")
    check()
    assert len(traces) == 4


def test_a_function_that_makes_new_tensors_of_an_array_is_traced_each_time(traces, device):
    values = torch.ones(1, dtype=torch.float64).numpy()
    for value in (2.0, 3.0):
        values[0] = value
        fit = in_a_kernel(
            least_squares, lambda p: p - torch.from_numpy(values), [0.0], devices=device
        )
        close(fit.x, [[value]])


OFFSET = 1.0


def offset_of_the_module():
    return OFFSET


class Settings:
    offset = 1.0


@pytest.mark.parametrize("place", ["list", "tensor", "global", "default", "argument", "attribute"])
def test_a_repeated_call_notices_what_has_changed(place, device, monkeypatch):
    ys, held, probes = torch.arange(4.0)[:, None], [1.0], mock.Mock(wraps=function.CallProbe)
    monkeypatch.setattr(function, "CallProbe", probes)
    monkeypatch.setattr(function, "_known", type(function._known)())

    def check(offset, lower=-9):
        held[0] = torch.tensor(offset) if place == "tensor" else offset
        monkeypatch.setitem(globals(), "OFFSET", offset)
        monkeypatch.setattr(Settings, "offset", offset)
        residual = {
            "global": lambda p, y, _: p - y - offset_of_the_module(),
            "default": lambda p, y, _, default=offset: p - y - default,
            "argument": lambda p, y, settings: p - y - settings["offset"],
            "attribute": lambda p, y, _: p - y - Settings.offset,
        }.get(place, lambda p, y, _: p - y - held[0])
        args = Each(ys), {"offset": offset if place == "argument" else 0}
        fit = in_a_kernel(least_squares, residual, [0.0], args, bounds=(lower, 9), devices=device)
        close(fit.x, ys + offset, 1e-5)

    for offset in (1.0, 1.0, 2.0, 3.0, 1.0):
        check(offset)
    assert probes.call_count == {"tensor": 1, "attribute": 5}.get(place, 3)
    with pytest.raises(ValueError, match="outside its bounds"):
        check(1.0, lower=1)


def test_a_repeated_call_notices_an_attribute_of_a_tensor(device):
    scale = torch.ones(1)
    for scale.offset in (1.0, 5.0):
        fit = in_a_kernel(least_squares, lambda p: p * scale - scale.offset, [0.0], devices=device)
        close(fit.x, [[scale.offset]])


def test_kernels_that_differ_only_in_a_table_keep_their_own(device):
    for last in (1, 2, 3):
        fit = in_a_kernel(
            least_squares,
            lambda p, last=last: p - torch.linspace(0, last, 41),
            [0.0],
            devices=device,
        )
        close(fit.x, [[last / 2]])


def test_a_damaged_file_is_not_read(folder):
    store.write("a", (whole := [b"kernel" * 100], 8))
    stored = (folder / "a").read_bytes()
    assert store.read("a") == (whole, 8)
    for damaged in (b"", stored[:20], stored[:-1], stored[:99] + b"!" + stored[100:]):
        (folder / "a").write_bytes(damaged)
        assert store.read("a") is None
    (folder / "b").write_bytes(stored)
    assert store.read("b") is None


def test_the_kernels_used_longest_ago_make_room(folder, monkeypatch):
    monkeypatch.setattr(store, "_MOST_BYTES", 3500)
    names = list(map(store.name_for, "abcd"))
    for age, name in enumerate(names[:3]):
        store.write(name, bytes(1000))
        os.utime(folder / name, (age, age))
    (folder / "notes.txt").write_bytes(bytes(9000))
    store.read(names[0])
    store.write(names[3], bytes(1000))
    assert {path.name for path in folder.iterdir()} == {names[0], *names[2:], "notes.txt"}


@pytest.mark.parametrize("chosen", ["off", "a file/kernels"])
def test_a_solve_needs_no_folder(chosen, traces, tmp_path, device, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BRANCHPAR_CACHE", chosen)
    (tmp_path / "a file").touch()  # Even root cannot write below it.
    for _ in range(2):
        close(in_a_kernel(least_squares, lambda p: p - 2, [0.0], devices=device).x, [[2]])
    assert len(traces) == 1 and [path.name for path in tmp_path.iterdir()] == ["a file"]
