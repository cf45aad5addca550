"""curve_fit, against SciPy and against the statistics of simulated data."""

import datetime
import pickle
from functools import partial

import matplotlib as mpl
import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import torch
import xarray as xr

from branchpar import Each, Status, curve_fit
from tests.curves import START, T, close, curves
from tests.solve.kernels import in_a_kernel

pytestmark = pytest.mark.real_devices
mpl.use("Agg")


def model(t, height, rate, floor, lib=torch):
    return height * lib.exp(-rate * t) + floor


def scipys(y, t=T, **options):
    tight = {"xtol": 1e-15, "ftol": 1e-15, "gtol": 1e-15, "method": "trf", "jac": "3-point"}
    function = partial(model, lib=np)
    return scipy.optimize.curve_fit(function, np.array(t), np.array(y), START, **tight | options)


@pytest.fixture
def stack():
    coords = {"row": [10, 20], "time": ("time", T.numpy(), {"unit": "s"}), "column": list("abc")}
    return xr.DataArray(curves(6).view(2, 3, 24).transpose(1, 2).numpy(), coords, list(coords))


@pytest.mark.parametrize("absolute_sigma", [False, True])
@pytest.mark.parametrize(
    "sigma", [None, 0.1 + T / 9, 0.5 ** (T - T[:, None]).abs()], ids=list("abc")
)
def test_parameters_and_covariance_are_scipys(sigma, absolute_sigma, device):
    ys, options = curves(3), {"sigma": sigma, "absolute_sigma": absolute_sigma}
    fit = curve_fit(model, T, ys.T, START, dim=0, devices=device, **options)
    expected = [scipys(y, **options) for y in ys]
    close(fit.x, [x for x, _ in expected])
    close(fit.covariance, [covariance for _, covariance in expected], 1e-5, 1e-12)
    close(fit.stderr, fit.covariance.diagonal(dim1=1, dim2=2).sqrt())
    close(fit.reduced_chi2, fit.fun.square().sum(1) / 21)


def test_one_curve_has_scipys_shapes():
    y = curves(1)[0]
    fit, (x, covariance) = curve_fit(model, T.tolist(), y.tolist()), scipys(y)
    close(fit.x, x)
    close(fit.covariance, covariance, 1e-5, 1e-12)
    assert fit.success.shape == () and "1 of 1 problem solved" in str(fit)
    assert len(fit.to_pandas()) == 1 and float(fit.to_xarray()["rate"]) == fit["rate"]
    with pytest.raises(TypeError, match="popt and pcov"):
        _, _ = fit


def test_starts_and_bounds_by_position_or_by_name():
    ys, rows = curves(3), torch.tensor(START).repeat(3, 1)
    expected = [scipys(y, bounds=(-np.inf, [9, 1.2, 9]))[0] for y in ys]
    for p0, bounds in (
        (None, {"rate": (None, 1.2)}),
        ({"floor": Each([0.0, 0.1, 0.2]), "rate": 1}, (-9, [9, 1.2, 9])),
        (Each(rows), scipy.optimize.Bounds(-9, [9, 1.2, 9])),
        ([1, Each(rows[:, 1]), 0], (None, {"rate": Each([1.2] * 3)})),
    ):
        close((fit := curve_fit(model, T, ys, p0, bounds=bounds)).x, expected)
        assert fit.at_bound.tolist() == [[False, row[1] > 1.1999, False] for row in expected]
    assert "at a bound" in str(fit)


def test_parameters_with_defaults_stars_and_equal_bounds():
    def optional(t, height, rate=1.5, *, floor=0.3):
        return model(t, height, rate, floor)

    y = curves(1)[0]
    kept = curve_fit(optional, T, y, {"floor": 0})
    fixed = curve_fit(lambda t, *p: model(t, *p), T, y, [1, 1.5, 0], bounds={"p1": (1.5, 1.5)})
    assert kept.parameters == ("height", "floor") and kept.dof == fixed.dof == 22
    close(kept.x, fixed.x[::2])
    close(kept.stderr, fixed.stderr[::2])
    assert not fixed.at_bound.any()


def test_several_predictors_and_ragged_curves():
    u, v = torch.rand(2, 9).double()
    for x in ((u, v), torch.stack([u, v]), (u, Each(v[None]))):
        close(curve_fit(lambda x, a, b: a * x[0] + b * x[1], x, 2 * u - v).x.flatten(), [2, -1])
    ys = [y[:n] for y, n in zip(curves(2), (24, 15), strict=True)]
    fit = curve_fit(model, Each([T, T[:15]]), Each(ys), START)
    close(fit.x, [scipys(y, T[: len(y)])[0] for y in ys])
    assert fit.dof.tolist() == [21, 12]


def test_missing_samples(device):
    ys, t = curves(3).numpy(), T.numpy().copy()
    ys[0, 3], ys[1] = np.nan, np.nan
    assert curve_fit(model, t, ys).success.tolist() == [False, False, True]
    with pytest.raises(ValueError, match="ydata has NaN"):
        curve_fit(model, t, ys, nan_policy="raise")
    masked = curve_fit(model, t, np.ma.masked_invalid(ys), nan_policy="raise")
    close(masked.x[0], scipys(ys[0], nan_policy="omit")[0])
    t[7] = np.nan
    fit = in_a_kernel(curve_fit, model, t, ys, START, nan_policy="omit", devices=device)
    x, covariance = scipys(ys[0], t, nan_policy="omit")
    close(fit.x[0], x)
    close(fit.covariance[0], covariance, 1e-5, 1e-12)
    assert fit.status[1] == Status.NOT_FINITE and fit.dof[[0, 2]].tolist() == [19, 20]


def test_counts_get_the_greatest_likelihood_and_fishers_errors():
    counts = torch.poisson(model(T, 30, 1.5, 0.2).expand(2, -1)).long().numpy()
    fit = curve_fit(model, T, counts, [20, 1, 1], noise="poisson", bounds=(0, None))
    assert (counts == 0).any() and fit.success.all()
    for x, covariance, y in zip(fit.x, fit.covariance, torch.tensor(counts), strict=True):

        def unlikelihood(p, y=y):
            return (
                -torch.distributions.Poisson(model(T, *torch.as_tensor(p))).log_prob(y).sum().item()
            )

        options = {"bounds": [(1e-9, None)] * 3, "options": {"xatol": 1e-9, "fatol": 1e-13}}
        close(
            x,
            scipy.optimize.minimize(unlikelihood, x.numpy(), method="Nelder-Mead", **options).x,
            1e-5,
        )
        slopes = torch.func.jacrev(lambda p: model(T, *p))(x)
        close(covariance, (slopes.T @ (slopes / model(T, *x)[:, None])).inverse())


def test_error_bars_of_counts_cover_the_truth(device):
    truth, count = torch.tensor([200, 1.5, 4]), 8000
    counts = torch.poisson(model(T.float(), *truth).expand(count, -1)).numpy().astype(np.uint16)
    fit = curve_fit(
        model, T, counts, [150, 1, 5], noise="poisson", dtype=torch.float32, devices=device
    )
    assert fit.success.all() and fit.x.dtype is torch.float32 and "one kernel" in fit.notes[0]
    covered = ((fit.x - truth).abs() < fit.stderr).float().mean(0)
    assert ((covered - 0.6827).abs() < 3 * (0.6827 * 0.3173 / count) ** 0.5).all(), covered


def test_labels_come_back_with_the_results(stack):
    sigma = xr.full_like(stack, 0.02).transpose("column", "time", "row")
    start = {"height": stack.isel(time=0).T, "rate": xr.DataArray([0.5, 2], dims="start")}
    every = curve_fit(model, "time", stack, start, dim="time", sigma=sigma)
    assert every.to_xarray()["cost"].dims == ("start", "row", "column")
    for fit in (every.best("start"), pickle.loads(pickle.dumps(every)).best("start")):
        dataset, table = fit.to_xarray(), fit.to_pandas()
        x, covariance = scipys(stack.sel(row=20, column="b"))
        close(dataset["rate"].sel(row=20, column="b"), x[1])
        close(table.loc[(20, "b"), "rate_stderr"], covariance[1, 1] ** 0.5, 1e-5)
        assert dataset.coords.keys() == {"row", "column"} and table.index.names == ["row", "column"]
        assert {"success", "status", "dof", "reduced_chi2", "floor_at_bound"} <= set(table)


def test_a_data_frame_has_a_curve_in_each_column():
    frame = pd.DataFrame(curves(2).T.numpy(), T.numpy(), pd.Index(["a", "b"], name="well"))
    table = curve_fit(model, frame.index, frame, dim=0).to_pandas()
    close(table.loc["b", ["height", "rate", "floor"]].astype(float), scipys(frame["b"])[0])


def test_starts_and_bounds_go_by_their_labels():
    start, ys = {"floor": 0.1, "height": 2.0, "rate": 3.0}, curves(2)
    frame = pd.DataFrame([start] * 2)
    for p0 in (pd.Series(start), Each(frame), Each(frame.T, 1), Each([start] * 2)):
        fit = curve_fit(model, T, ys, p0, bounds=(pd.Series(start), None), max_steps=0)
        close(fit.x, [[2, 3, 0.1]] * 2)
    close(curve_fit(lambda t, a: a * t, T, 2 * T, np.array(1.0)).x, [2])


def test_samples_in_another_order_are_refused():
    frame = pd.DataFrame(curves(2).T.numpy(), T.numpy(), ["a", "b"])
    arguments = {"f": model, "xdata": T, "ydata": frame, "dim": 0}
    for change in (
        {"sigma": frame[::-1].abs()},
        {"sigma": frame["a"][::-1].abs()},
        {"xdata": frame.index.to_series()[::-1]},
    ):
        with pytest.raises(ValueError, match="same labels in another order"):
            curve_fit(**arguments | change)
    assert curve_fit(**arguments | {"xdata": pd.Series(T.numpy())}).success.all()


def test_curves_are_matched_by_label():
    x, slopes = T.numpy(), pd.Series({"A": 10.0, "B": 20.0, "C": 30.0})
    ys = {name: slopes[name] * x for name in "BCA"}
    named = xr.DataArray(np.stack(list(ys.values())), {"well": list(ys)}, ["well", "t"])
    for y, p0 in (
        (Each(ys), [Each(slopes)]),
        (Each(ys), Each(slopes.to_frame())),
        (pd.DataFrame(ys).T, Each(slopes.to_frame("a"))),
        (pd.DataFrame(ys).T, [Each(slopes.to_dict())]),
        (named, [xr.DataArray(slopes.rename_axis("well"))]),
    ):
        fit = curve_fit(lambda x, a: a * x, x, y, p0, max_steps=0)
        assert list(fit.to_pandas()["a"].items()) == [("B", 20), ("C", 30), ("A", 10)]
        assert not fit.cost.any()
    assert curve_fit(lambda x, a: a * x, x, Each(ys), [Each(pd.Series([1, 2, 3]))]).success.all()
    with pytest.raises(ValueError, match=r"one has \['C'\], and the other \['D'\]"):
        curve_fit(lambda x, a: a * x, x, Each(ys), [Each(slopes.rename({"C": "D"}))])


@pytest.mark.parametrize("keys", ["well", ["plate", "well"]])
def test_a_groupby_has_a_curve_for_each_group(keys):
    ys = {"b": curves(1)[0].numpy(), "a": curves(1)[0, :17].numpy()}
    parts = [pd.DataFrame({"plate": 1, "well": k, "t": T[: len(y)], "y": y}) for k, y in ys.items()]
    groups = pd.concat(parts).groupby(keys)
    start = {"rate": Each(groups["y"].max()[::-1])}
    fit = curve_fit(model, Each(groups["t"]), Each(groups["y"]), start)
    assert list(fit.to_pandas().index) == list(groups.size().index)
    close(fit.x, [scipys(ys[name], T[: len(ys[name])])[0] for name in "ab"])


def test_a_frame_is_fitted_along_the_axis_that_xdata_labels():
    ys = curves(24)
    for columns in (None, T.numpy()):
        frame = pd.DataFrame(ys.T.numpy(), T.numpy(), columns)
        close(curve_fit(model, frame.index, frame, START).x[5], scipys(ys[5])[0])
    close(
        curve_fit(model, frame.T.columns, pd.DataFrame(ys, None, T.numpy())).x[5], scipys(ys[5])[0]
    )


def test_parameters_that_are_vectors():
    def polynomial(t, weights, rate, lib=torch):
        return weights[0] * lib.exp(-rate * t) + weights[1]

    ys, bounds = curves(2), {"weights": ([0, -9], 9)}
    expected = [
        scipy.optimize.curve_fit(
            lambda t, a, b, c: polynomial(t, (a, b), c, np), T.numpy(), y, [2, 0, 1], ftol=1e-14
        )
        for y in ys.numpy()
    ]
    for lib, weights in ((torch, [2, 0]), (np, Each(np.array([[2, 0], [2, 0.1]])))):
        fit = curve_fit(partial(polynomial, lib=lib), T, ys, {"weights": weights}, bounds=bounds)
        assert fit.parameters == ("weights[0]", "weights[1]", "rate")
        close(fit["weights"], [x[:2] for x, _ in expected], 1e-4, 1e-5)
        close(fit.covariance, [covariance for _, covariance in expected], 1e-2)
    assert "weights[1]_stderr" in fit.to_pandas()
    close(fit.plot(1).axes[0].lines[1].get_ydata(), polynomial(T, fit.x[1, :2], fit.x[1, 2]))


def test_lists_keep_their_masks_and_their_meaning():
    y = np.ma.masked_array(curves(1)[0].numpy(), np.arange(24) == 3)
    y.data[3] = 99
    fit = curve_fit(model, T, [[y, y]], START, sigma=[[[1.0] * 24] * 2])
    close(fit.x[0], [scipys(y.compressed(), T[~y.mask])[0]] * 2)
    with pytest.warns(UserWarning, match=r"read as \(lower, upper\)"):
        curve_fit(lambda t, a, b: a + b * t, T, y, bounds=[(0, None), (0, None)])


def test_float32_is_not_forced_on_times_that_need_more():
    t, y = 1.7e9 + T.numpy(), model(T, 2, 1.5, 0.3)
    t[3], options = np.nan, {"nan_policy": "omit", "dtype": torch.float32}
    fit = curve_fit(lambda t, *p: model(t - 1.7e9, *p), t, y, START, **options)
    assert fit.x.dtype is torch.float32
    close(fit.x, [2, 1.5, 0.3], 1e-5)


def test_a_name_that_is_taken_gets_a_prefix(stack):
    fit = curve_fit(lambda t, row, cost: row + cost * t, "time", stack, dim="time")
    dataset = fit.to_xarray()
    close(
        [dataset.fit_row, dataset.cost, dataset.fit_cost],
        torch.stack([fit["row"], fit["cost"], fit.cost]),
    )


def test_the_plot_has_data_fit_and_residuals(stack):
    start = {"rate": xr.DataArray([np.nan, 2], dims="start")}
    fit = curve_fit(model, stack.time, stack, start, dim="time").best("start")
    top, bottom = fit.plot((1, 2)).axes
    y, curve = stack[1, :, 2].to_numpy(), model(T, *fit.x[1, 2]).numpy()
    for line, expected in zip([*top.lines, bottom.lines[0]], (y, curve, y - curve), strict=True):
        close(line.get_xydata(), np.stack([T, expected], 1))
    assert len(pickle.loads(pickle.dumps(fit)).plot().axes) == 1
    mpl.pyplot.close("all")


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            {"p0": {"tau": 1}},
            ValueError,
            r"p0 names \['tau'\], but f has the parameters \['height'",
        ),
        ({"p0": [1, 1]}, ValueError, "p0 has 2 values"),
        ({"p0": {"rate": [1, 2]}}, RuntimeError, "Wrap a start for each problem in Each"),
        ({"p0": {"rate": pd.Series([1, 2])}}, ValueError, "Wrap a start for each problem in Each"),
        ({"bounds": {"tau": (0, 1)}}, ValueError, "bounds names"),
        ({"dim": "t"}, ValueError, r"dimensions \['row', 'time', 'column'\]"),
        ({"bounds": {"rate": 3}}, TypeError, "must be the pair"),
        ({"p0": Each([{"rate": 1}, {"floor": 1}])}, ValueError, "differ in their names"),
        ({"p0": pd.Series({"tau": 1})}, ValueError, r"p0 names \['tau'\]"),
        ({"xdata": "time", "dim": -1}, ValueError, "does not vary along 'column'"),
        ({"dim": 3}, ValueError, "ydata has shape"),
        ({"xdata": T[:5]}, ValueError, r"shape \(5,\), but a curve of ydata has shape \(24,\)"),
        ({"xdata": ["a"] * 24}, TypeError, "xdata holds an array of text"),
        ({"xdata": xr.DataArray(T, {"time": T.flip(0)})}, ValueError, "differ along 'time'"),
        ({"ydata": -curves(1), "dim": 1, "noise": "poisson"}, ValueError, "negative"),
        ({"noise": "poisson", "sigma": 1}, ValueError, "takes no sigma"),
        ({"nan_policy": "drop"}, ValueError, "nan_policy must be"),
        ({"max_fev": 9}, TypeError, "no option 'max_fev'"),
        ({"maxfev": 9, "max_steps": 8}, ValueError, "one limit"),
        ({"full_output": True}, TypeError, "fun for fvec"),
        ({"args": (1,)}, TypeError, "functools.partial"),
        ({"method": "newton"}, ValueError, "method must be"),
        ({"ydata": T / 0, "dim": 0, "check_finite": True}, ValueError, "has NaN"),
        ({"ydata": 1 / T, "dim": 0, "check_finite": True}, ValueError, "has infinite values"),
        ({"xdata": pd.date_range("2020", periods=24, tz="UTC")}, TypeError, "np.timedelta64"),
        ({"xdata": np.arange(24).astype("M8[D]")}, TypeError, "np.timedelta64"),
        ({"xdata": Each([[datetime.date(2020, 1, 1)] * 24])}, TypeError, "np.timedelta64"),
        ({"f": lambda t, a: np.exp(a * t) * np.random.rand()}, ValueError, "must be pure"),
        ({"f": lambda t, a: np.exp(a * t)[99]}, IndexError, "index 99"),
        ({"shared": "tau"}, ValueError, r"shared names \['tau'\]"),
        ({"shared": "rate", "differentiable": True}, ValueError, "has no gradients"),
        ({"shared": "rate", "p0": {"rate": xr.DataArray([1, 2])}}, ValueError, "each curve once"),
        ({"f": lambda t, a: a * t[:, None]}, ValueError, r"f returns shape \(24, 1\)"),
    ],
)
def test_bad_input(change, error, message, stack):
    with pytest.raises(error, match=message):
        curve_fit(**{"f": model, "xdata": T, "ydata": stack, "dim": "time"} | change)
