"""Arguments as users hold them, and as they may misread them."""

import tracemalloc
import warnings
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import torch
import xarray as xr
from torch import nn

from branchpar import Each, curve_fit, least_squares, minimize
from tests.curves import START, T, agrees, close, curves, decay, scipys, squares
from tests.solve.kernels import both_paths

pytestmark = pytest.mark.real_devices


def test_bounds_that_may_be_pairs_keep_their_meaning_and_warn():
    with pytest.warns(
        UserWarning, match=r"np.array\(\[0, -np.inf\]\).*\(\[0, 0\], \[None, None\]\)"
    ):
        fit = least_squares(lambda p: p - 2, [0, 0], bounds=((0, None), (0, None)))
    close(fit.x, [[0, 2]])
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        for bounds in (([0, 0], [None, None]), ([0, 1], [5, 6]), ((0, 0), (5, 6))):
            close(least_squares(lambda p: p - 2, [1, 1], bounds=bounds).x, [[2, 2]])


@pytest.mark.parametrize(
    ("bounds", "x0"),
    [
        ([(0, 1), (2, 3)], [0.5, 2.5]),
        (np.array([[0, 1], [2, 3]]), [0.5, 2.5]),
        (((0, 9), (0, 1)), [0.5, 0.5]),
        (((0, 1), (None, 1), (2, None)), [0.5, 0.5, 2.5]),
        (((0, 1),), [0.5]),
    ],
)
def test_minimize_reads_pairs_as_scipy_does(bounds, x0):
    def objective(x):
        return ((x - 1.5) ** 2).sum()

    expected = scipy.optimize.minimize(objective, x0, bounds=bounds)
    close(minimize(objective, x0, bounds=bounds).x[0], expected.x)


def test_minimize_refuses_bounds_with_two_readings():
    for bounds in (((0, 1), (2, 3)), ([0, 1], [2, 3]), Each([((0, 1), (2, 3))])):
        with pytest.raises(ValueError, match=r"\(np.array\(\[0, 1\]\).*\[\(0, 1\), \(2, 3\)\]"):
            minimize(torch.sum, [1, 2], bounds=bounds)
    for bounds in ((np.array([0, 1]), np.array([2, 3])), ([0, 1], [9, 2])):
        close(minimize(torch.sum, [1, 2], bounds=bounds).x, [[0, 1]])


@pytest.mark.parametrize("dtype", [">f8", ">i4"])
def test_a_big_endian_file_is_read_in_chunks(dtype, tmp_path, monkeypatch):
    stack = (1000 * curves(16384).abs()).numpy().astype(dtype).reshape(256, 64, 24)
    stack.tofile(tmp_path / "stack")
    mapped = np.memmap(tmp_path / "stack", dtype, "r", shape=stack.shape)
    monkeypatch.setattr("branchpar.solve.data.arrays._VALUES_AT_ONCE", 2**12)
    options = {
        "chunk_size": 2048,
        "compile": False,
        "nan_policy": "omit",
        "dtype": torch.float32,
        "max_steps": 2,
    }
    solve = partial(curve_fit, lambda t, a: a * torch.exp(-t), T, **options)
    expected = solve(stack.astype(dtype[1:]))
    tracemalloc.start()
    fit, (_, peak) = solve(mapped), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert torch.equal(fit.x, expected.x) and torch.equal(fit.stderr, expected.stderr)
    assert peak < stack.nbytes / 2


def test_error_bars_shrink_their_chunks(monkeypatch):
    fit, expected = (least_squares(decay, START, (T, Each(ys))) for ys in [curves(9)] * 2)
    svd, stderr = torch.linalg.svd, expected.stderr

    def short_of_memory(matrices):
        if len(matrices) > 2:
            raise torch.OutOfMemoryError
        return svd(matrices)

    monkeypatch.setattr(torch.linalg, "svd", short_of_memory)
    close(fit.stderr, stderr)


@pytest.mark.parametrize("kind", ["int64", "uint32", "floats", "closure"])
def test_times_of_day_keep_their_digits(kind, device):
    seconds = np.arange(0, 600, 10)
    y, t = torch.tensor(np.exp(-seconds / 100)).float(), 1_700_000_000 + seconds
    held, t = (
        torch.tensor(t),
        (t + 0.0).tolist() if kind == "floats" else t.astype(kind.replace("closure", "int64")),
    )

    def residual(p, t, y):
        return torch.exp((1.7e9 - (held if kind == "closure" else t)) / p[0]) - y

    for fit in both_paths(least_squares, residual, [50], (t, y), devices=device):
        assert fit.success and fit.x.dtype is torch.float32
        close(fit.x, [[100]], 1e-5)


@pytest.mark.parametrize("samples", [2, 5])
def test_each_complex_sample_has_its_own_sigma(samples):
    z, sigma = torch.randn(samples, dtype=torch.complex128), torch.arange(1.0, samples + 1).double()
    fit = least_squares(lambda p: torch.complex(*p) - z, [0, 0], sigma=sigma)
    mean = (z / sigma**2).sum() / (1 / sigma**2).sum()
    close(fit.x[0], torch.view_as_real(mean))
    assert fit.dof == 2 * samples - 2


def test_tables_are_data_like_any_other():
    ys = curves(3)
    frame = pd.DataFrame(ys.numpy(), index=pd.Index(list("abc"), name="well"))
    named = xr.DataArray(ys.T.numpy(), {"well": list("abc")}, ["time", "well"])
    for t, y in (
        (pd.Series(T.numpy()), Each(frame)),
        (xr.DataArray(T.numpy()), Each(named, "well")),
    ):
        agrees(fit := least_squares(decay, pd.Series(START), (t, y)), scipys(ys))
        assert fit.to_pandas().index.equals(frame.index)


def test_a_function_that_needs_a_tables_methods_still_gets_the_table():
    table = pd.DataFrame({"y": [1.0, 3.0]})
    fit = least_squares(lambda p, d: p - torch.tensor(d["y"].to_numpy()), [0], (table,))
    close(fit.x, [[2]])


def test_masked_samples_are_left_out(device):
    ys = np.ma.masked_array(curves(3).numpy(), np.arange(72).reshape(3, 24) % 5 == 0)
    ys.data[ys.mask], ys[2, 1] = 1e9, np.nan
    for fit in both_paths(least_squares, decay, START, (T, Each(ys)), devices=device):
        for row in (0, 1):
            y = torch.tensor(ys[row].compressed())
            close(fit.x[row], scipys([y], T[~ys.mask[row]])[0].x)
        assert not fit.success[2] and fit.dof[:2].tolist() == [16, 16]
    with pytest.raises(ValueError, match="no samples to leave out"):
        minimize(squares, START, (T, ys[0]))
    with pytest.raises(ValueError, match="no samples belong to the mask"):
        least_squares(lambda p, y: p - y[:3], START, (ys[0],))


class Decay(NamedTuple):
    height: float
    rate: float
    floor: float


def test_a_named_tuple_stays_one():
    ys = curves(2)
    fit = least_squares(
        lambda p, y: decay([p.height, p.rate, p[2]], T, y),
        Decay(*START),
        Each(ys),
        bounds={"rate": (0, 9)},
    )
    assert type(fit.x) is type(fit.stderr) is Decay and fit["rate"] is fit.x.rate
    close(torch.stack(fit.x, 1), [reference.x for reference in scipys(ys)])


def test_one_module_is_the_start_of_unlike_problems():
    module, ys = nn.Linear(1, 1).double(), [torch.full((n, 1), float(n)) for n in (2, 3)]
    before = [weight.clone() for weight in module.parameters()]
    functions = Each([lambda m, y: m(y) - y, lambda m, y: m(y) - 2 * y])
    fit = least_squares(functions, module, Each(ys))
    close(fit.x["weight"][:, 0, 0] * torch.tensor([2, 3]) + fit.x["bias"][:, 0], [2, 6])
    assert all(map(torch.equal, before, module.parameters()))


def test_axes_of_size_one_broadcast_to_several_starts():
    t, rates = torch.linspace(0, 3, 40).double(), torch.tensor([1.0, 5.0, 9.0]).double()
    starts = Each(torch.tensor([0.9, 5.2, 8.8, torch.nan])[:, None], (0, 1))
    for y in (Each(torch.sin(rates[:, None] * t)), Each(list(torch.sin(rates[:, None] * t)))):
        fit = least_squares(lambda p, y: torch.sin(p["rate"] * t) - y, {"rate": starts}, y)
        assert fit.cost.shape == (4, 3) and (fit.cost[:3] > 1).sum() == 6
        close(fit.best(0)["rate"], rates)
    close(fit.best(0).covariance, fit.covariance[[0, 1, 2], [0, 1, 2]])
    assert fit.best(-1).success.tolist() == [True, True, True, False]
    with pytest.raises(ValueError, match="have the axes"):
        fit.best(2)


class OnlySingles(torch.autograd.Function):
    identity, generate_vmap_rule = torch.eye(9), True
    forward = staticmethod(lambda x: OnlySingles.identity @ x)
    setup_context = staticmethod(lambda *_: None)
    backward = staticmethod(lambda _, gradient: gradient)


@pytest.mark.parametrize(
    "product",
    [
        lambda a, p: a.float() @ p,
        lambda a, p: a @ p.to(torch.float32),
        lambda a, p: (a @ p) @ torch.eye(9, dtype=torch.float32),
        lambda a, p: OnlySingles.apply(a @ p),
    ],
)
def test_a_function_that_needs_float32_is_confirmed(product):
    a, y = torch.randn(9, 3), torch.randn(9)
    fit = minimize(lambda p: (product(a, p) - y).square().sum(), torch.ones(3), devices="cpu")
    assert fit.success and fit.x.dtype is torch.float32
    torch.testing.assert_close(fit.x[0], torch.linalg.lstsq(a, y).solution, rtol=1e-4, atol=1e-5)
