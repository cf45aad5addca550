"""What both solvers take and give, and how one problem is kept from another."""

import gc
import io
import math
import pickle
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import scipy.optimize
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from branchpar import Args, Each, FallbackWarning, ParallelBranches, Status, least_squares, minimize
from branchpar.core import internals
from branchpar.solve import stepper
from tests import commands
from tests.curves import START, T, agrees, close, curves, decay, scipys, squares

pytestmark = pytest.mark.real_devices


@pytest.fixture(params=["least_squares", "lbfgs"])
def solve(request):
    """Either solver, for a residual."""
    if request.param == "least_squares":
        return least_squares

    def summed(function):
        return lambda *args, **kwargs: function(*args, **kwargs).square().sum() / 2

    def by_lbfgs(function, *args, **options):
        if isinstance(function, Each):
            objectives = {residual: summed(residual) for residual in function}
            return minimize(Each([objectives[residual] for residual in function]), *args, **options)
        return minimize(summed(function), *args, **options)

    return by_lbfgs


@pytest.mark.parametrize("method", ["least_squares", "lbfgs", "adam"])
def test_a_bad_problem_leaves_the_others_alone(method):
    solve, function = partial(minimize, method=method), squares
    if method == "least_squares":
        solve, function = least_squares, decay
    options = {"steps": 9} if method == "adam" else {}
    ys, starts = curves(1000), torch.tensor(START).double().repeat(1000, 1)
    clean = solve(function, Each(starts), (T, Each(ys.clone())), **options)
    ys[0, 3], ys[500, 0], starts[7, 1], starts[999, 0] = torch.nan, torch.inf, -1e3, torch.nan
    fit = solve(function, Each(starts), (T, Each(ys)), **options)
    bad = fit.status == Status.NOT_FINITE
    assert bad.nonzero()[:, 0].tolist() == [0, 7, 500, 999] and fit.success[~bad].all()
    close(fit.x[~bad], clean.x[~bad])
    close(fit.x[bad], starts[bad], 0, 0)
    assert fit.cost[bad].isnan().all()
    if method == "least_squares":
        assert fit.stderr[bad].isnan().all()
        close(fit.stderr[~bad], clean.stderr[~bad])


def test_a_matrix_that_is_singular_in_one_problem(solve):
    matrices = torch.eye(2).double() * torch.tensor([0, 1, 0, 2, 4])[:, None, None]
    fit = solve(lambda x, a: torch.linalg.solve(a, x) - 1, [0, 0], (Each(matrices),))
    assert fit.success.tolist() == [False, True, False, True, True]
    close(fit.x[:, 0], [0, 1, 0, 2, 4])


@pytest.mark.parametrize(
    "function",
    [
        lambda x, a: torch.linalg.solve(a + x.diag(), a[0]),
        lambda x, a: torch.linalg.solve(torch.eye(3).double() + 0.1, a * x).flatten(),
        lambda x, a: torch.linalg.slogdet(a + x.diag())[1] + x,
        lambda x, a: torch.cdist(x[None], a)[0],
    ],
    ids=["solve", "shared solve", "slogdet", "cdist"],
)
def test_operations_that_vmap_gets_wrong(function, request):
    matrices, truth = torch.rand(4, 3, 3).double() + 2 * torch.eye(3), 1 + torch.rand(4, 3).double()
    ys = torch.stack(list(map(function, truth, matrices)))
    is_batched = "cdist" not in request.node.name
    with (
        nullcontext()
        if is_batched
        else pytest.warns(FallbackWarning, match="differs from autograd")
    ):
        fit = least_squares(
            lambda x, a, y: function(x, a) - y,
            Each(truth + 0.1),
            (Each(matrices), Each(ys)),
            absolute_sigma=True,
        )
    close(fit.x, truth)
    for x, a, covariance in zip(truth, matrices, fit.covariance, strict=True):
        jacobian = torch.autograd.functional.jacobian(partial(function, a=a), x)
        close(covariance, torch.linalg.inv(jacobian.T @ jacobian), 1e-5)


def test_finished_problems_leave_the_batch(solve, monkeypatch):
    rows, step = [], stepper.Stepper.run_plainly
    monkeypatch.setattr(
        stepper.Stepper, "run_plainly", lambda s, call: rows.append(call[0].size) or step(s, call)
    )
    monkeypatch.setattr("branchpar.solve.call.confirm", lambda *_: None)
    starts = torch.ones(256, 2).double()
    starts[::64, 0] = -30

    def valley(p):
        return torch.stack([100 * (p[1] - p[0] ** 2), 1 - p[0]])

    fit = solve(valley, Each(starts), devices="cpu", chunk_size=64)
    alone = solve(valley, starts[0], devices="cpu")
    close(fit.x, torch.ones(256, 2))
    longest = int(alone.steps) + 1
    assert longest > 20 and (fit.steps[::64] == alone.steps).all()
    shortest = int(fit.steps.min()) + 1
    assert rows == [64] * 4 * shortest + [4] * (longest - shortest) + [1] * longest


@settings(max_examples=8)
@given(st.integers(1, 70), st.integers(1, 40), st.booleans())
def test_chunks_change_nothing(count, chunk_size, is_bounded):
    ys, bounds = curves(count), (0, 2) if is_bounded else None
    whole = least_squares(decay, START, (T, Each(ys)), bounds=bounds)
    cut = least_squares(decay, START, (T, Each(ys)), bounds=bounds, chunk_size=chunk_size)
    for name in ("x", "cost", "fun", "covariance"):
        close(getattr(cut, name), getattr(whole, name))


def test_running_out_of_memory_makes_chunks_smaller(monkeypatch):
    step, ys = stepper.Stepper.run_plainly, curves(40)

    def limited(self, call):
        if call[0].size > most:
            raise torch.OutOfMemoryError("no room")
        return step(self, call)

    monkeypatch.setattr(stepper.Stepper, "run_plainly", limited)
    most = 12
    fit = least_squares(decay, START, (T, Each(ys)))
    agrees(fit, scipys(ys))
    assert "in 4 chunks" in str(fit)
    most = 0
    with pytest.raises(torch.OutOfMemoryError):
        least_squares(decay, START, (T, Each(ys)))


def test_no_problem_and_one(solve):
    none = solve(decay, START, (T, Each(curves(0))))
    assert (none.x.shape, none.cost.shape, none.success.shape) == ((0, 3), (0,), (0,))
    assert "0 of 0 problems" in str(none) and solve(decay, Each([]), (T, Each([]))).cost.shape == (
        0,
    )
    if solve is least_squares:
        assert (none.stderr.shape, none.covariance.shape, len(none.fun)) == ((0, 3), (0, 3, 3), 0)
    ys = curves(1)
    agrees(solve(decay, START, (T, ys[0])), scipys(ys))


def test_pixels_keep_their_axes():
    ys = curves(6)
    stack = ys.T.reshape(-1, 2, 3)
    x0 = {"a": Each(stack[0], dim=(0, 1)), "rest": [1, 0]}
    fit = least_squares(
        lambda p, y: decay([p["a"], *p["rest"]], T, y),
        x0,
        (Each(stack, dim=(1, 2)),),
        bounds={"a": (0, Each(10 * stack[0].T, dim=(1, 0)))},
        chunk_size=4,
    )
    flat = least_squares(decay, START, (T, Each(ys)))
    close(fit.x["a"], flat.x[:, 0].view(2, 3))
    close(fit.stderr["rest"], flat.stderr[:, 1:].reshape(2, 3, 2))
    assert (fit.status.shape, fit.covariance.shape) == ((2, 3), (2, 3, 3, 3))
    assert torch.equal(torch.stack(list(Each(stack, dim=(1, 2)))), ys)
    with pytest.raises(ValueError, match="branches lie along one axis"):
        ParallelBranches([nn.Identity()] * 6)(Each(stack, dim=(1, 2)))


def test_lengths_and_functions_that_differ(solve):
    def line(p, t, y):
        return p[0] + p[1] * t - y

    def wave(p, t, y):
        return p[0] * t.sin() + p[1] * t.cos() + p[2] - y

    functions, lengths = [decay, line, wave, decay, line, decay], [24, 9, 24, 12, 9, 24]
    data = [(T[:n], y[:n]) for n, y in zip(lengths, curves(6), strict=True)]
    starts = [START[: 2 if function is line else 3] for function in functions]
    fit = solve(Each(functions), Each(starts), Each([Args(t, y=y) for t, y in data]))
    for row, (function, x0, (t, y)) in enumerate(zip(functions, starts, data, strict=True)):
        (expected,) = scipys([y], t, x0, function)
        close(fit.x[row], [*expected.x, np.nan][:3], 1e-5)
        if solve is least_squares:
            close(fit.fun[row], [*expected.fun, *[np.nan] * 24][:24])


def test_functions_that_defeat_batching_get_a_warning():
    with pytest.warns(FallbackWarning, match="9 problems make 9 batches"):
        fit = least_squares(Each([lambda p, c=c: p - c for c in range(9)]), [0.5])
    close(fit.x[:, 0], range(9))


def test_problems_by_name_and_other_values():
    def residual(p, target, options):
        return p - (target if options["way"] == "up" else -target) * options["gain"]

    options = {"b": {"way": "down", "gain": 3.0}, "a": {"way": "up", "gain": 2.0}}
    options["c"] = {"way": "up", "gain": 0.5}
    fit = least_squares(residual, 0, (Each({"a": 1, "b": 2, "c": 8}), Each(options)))
    assert fit.names == ("a", "b", "c")
    close(fit.x, [2, -6, 4])


@pytest.mark.parametrize(
    "bounds",
    [
        (None, [np.inf, 1.2, np.inf]),
        scipy.optimize.Bounds(-np.inf, [9, 1.2, 9]),
        (-9, np.array([9, 1.2, 9])),
        (-9, [None, Each([1.2, 1.2]), 9]),
        Each([(-9, [9, 1.2, 9]), scipy.optimize.Bounds(-8, [8, 1.2, 8])]),
    ],
)
def test_forms_of_bounds(solve, bounds):
    ys = curves(2)
    agrees(solve(decay, START, (T, Each(ys)), bounds=bounds), scipys(ys, bounds=(-9, [9, 1.2, 9])))


@pytest.mark.parametrize(
    ("x0", "t", "y", "expected"),
    [
        (np.ones(3), torch.float32, torch.float32, torch.float64),
        (torch.ones(3), torch.float32, torch.float64, torch.float64),
        ([1, 1, 1], torch.float32, torch.float32, torch.float32),
        (torch.ones(3).long(), torch.int64, torch.int32, torch.float64),
        ([1, 1, 1], torch.uint8, torch.uint16, torch.float64),
        ([1.0, 1, 1], torch.float16, torch.uint16, torch.float32),
    ],
)
@pytest.mark.parametrize("in_closure", [False, True])
def test_the_widest_float_type_is_used(x0, t, y, expected, in_closure):
    def residual(p, t, y):
        return 100 * p[0] * torch.exp(-t * p[1] / 8) + p[2] - y

    times, ys = torch.arange(24).double(), (100 * curves(2) + 50).round()
    samples = times.to(t)
    if in_closure and t.is_floating_point:
        fit = least_squares(lambda p, y: residual(p, samples, y), x0, Each(ys.to(y)))
    else:
        fit = least_squares(residual, x0, (samples, Each(ys.to(y))))
    assert fit.x.dtype == fit.cost.dtype == expected
    agrees(
        fit, scipys(ys, times, function=residual), rtol=1e-6 if expected == torch.float64 else 1e-3
    )


def test_integers_that_are_indices_or_too_large_stay_integers():
    fit = least_squares(lambda p, i, y: p[i] - y, [0, 0], ([1, 0, 1], np.array([1, 5, 3], "u2")))
    close(fit.x, [[5, 2]])
    stamps = torch.arange(5) + 10**10
    close(least_squares(lambda p, t: (p - 2) * (t - t[0]), torch.zeros(1), stamps).x, [[2]])


def test_numpys_arrays_of_any_kind():
    ys = curves(3)
    frozen = ys.numpy().copy()
    frozen.flags.writeable = False
    for array in (frozen, frozen.astype(">f8"), frozen[::-1].copy()[::-1], list(frozen)):
        agrees(least_squares(decay, np.array(START), (T.numpy(), Each(array))), scipys(ys))
    masked = least_squares(decay, START, (T, Each(np.ma.masked_equal(frozen, frozen[1, 4]))))
    assert masked.success.all() and masked.dof.tolist() == [21, 20, 21]


def test_a_function_that_writes_in_place(solve):
    def residual(p, t, y):
        p *= 2
        t *= -1
        model = torch.zeros(len(t))
        model[:] = p[0] / 2 * torch.exp(p[1] / 2 * t)
        y -= model + p[2] / 2
        return y

    ys, t, x0 = curves(3), T.clone(), np.array(START)
    kept = ys.clone()
    agrees(solve(residual, x0, (t, Each(ys))), scipys(kept))
    assert torch.equal(ys, kept) and torch.equal(t, T) and x0.tolist() == START


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, partial(torch.autocast, "cpu")]
)
def test_the_callers_modes_do_not_matter(solve, mode):
    with mode():
        matrix, x0 = torch.tensor([[1.001, 2], [3, 5]]), torch.zeros(2, requires_grad=True)
        fit = solve(lambda p, y: matrix @ p - y, x0, Each(torch.ones(2, 2)))
    close(fit.x[1], np.linalg.solve(matrix, [1, 1]), 1e-4)
    assert not fit.x.requires_grad


def test_a_closure_that_has_changed_is_obeyed(solve):
    state = {"number": 1.0, "tensor": torch.ones(1), "array": np.ones(1), "op": torch.add}

    def residual(p):
        return p - state["op"](state["tensor"], torch.from_numpy(state["array"])) * state["number"]

    changes = [{}, {"number": 3.0}, {"tensor": torch.full((1,), 2.0)}, {"array": np.full(1, 4.0)}]
    for change, expected in zip([*changes, {"op": torch.mul}], [2, 6, 9, 18, 24], strict=True):
        state.update(change)
        close(solve(residual, [0.0]).x, [[expected]])
    layer = nn.Linear(1, 1)
    for bias in (1, 2):
        layer.bias.data.fill_(bias)
        close(solve(lambda p: layer(p), [0.0]).x, -bias / layer.weight, 1e-5)


@pytest.mark.parametrize("read", [bool, lambda test: test.item()])
def test_a_data_dependent_if_is_solved_slowly(solve, read):
    def residual(p, t, y):
        return decay(p, t, y) if read(y[0] > 2.3) else decay(p, t, 2 * y)

    ys = curves(4)
    with pytest.warns(
        FallbackWarning, match=r"one problem at a time.* at test_solver_calls.py:\d+"
    ):
        fit = solve(residual, START, (T, Each(ys)))
    assert len(set((ys[:, 0] > 2.3).tolist())) == 2
    agrees(fit, scipys(ys, function=residual))


def test_an_if_or_a_mask_on_shared_data_stays_batched(solve):
    def residual(p, t, y):
        return decay(p, t, y)[t < 2] * (1 if t[0] == 0 else 2)

    ys = curves(3)
    agrees(solve(residual, START, (T, Each(ys))), scipys(ys, function=residual))


class Exp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.result = torch.from_numpy(np.exp(x.cpu().numpy())).to(x.device)
        return ctx.result.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.result


def test_numpy_inside_a_custom_function_is_fine(solve):
    ys = curves(2)
    with pytest.warns(FallbackWarning, match="one problem at a time"):
        fit = solve(lambda p, y: p[0] * Exp.apply(-p[1] * T) + p[2] - y, START, Each(ys))
    agrees(fit, scipys(ys))


@pytest.mark.parametrize(
    ("rate", "cause"),
    [
        (lambda p: np.exp(p[1:2]), "NumPy"),
        (lambda p: torch.tensor(np.exp(p.detach().numpy()[1])), "NumPy"),
        (lambda p: math.exp(p[1]), "math module"),
        (lambda p: p[1].item(), r"item\(\)"),
        (lambda p: torch.tensor([p[1]]), r"torch.tensor\(\) of tensors"),
    ],
)
@pytest.mark.parametrize("start", [START, [0, 1, 0]], ids=["seen at once", "hidden at first"])
@pytest.mark.filterwarnings("ignore")
def test_a_lost_derivative_is_an_error(solve, rate, cause, start):
    with pytest.raises(TypeError, match=rf"{cause} at test_solver_calls.py:\d+"):
        solve(lambda p, y: decay([p[0], rate(p), p[2]], T, y), start, Each(curves(2)))


@pytest.mark.parametrize("good", [[3, 4], [1]], ids=["found by the trial", "missed by it"])
@pytest.mark.filterwarnings("ignore")
def test_bad_problems_do_not_hide_a_wrong_derivative(good):
    count = 5 if len(good) > 1 else 40
    ys, anchors = torch.full((count, 24), torch.nan).double(), torch.randn(24, 2).double()
    ys[good] = curves(len(good))
    with pytest.raises(TypeError, match="math module"):
        least_squares(lambda p, y: decay([p[0], math.exp(p[1]), p[2]], T, y), START, Each(ys))
    ys[good] = (anchors - 0.5).norm(dim=1)
    fit = least_squares(
        lambda p, y: count * (torch.cdist(p[None], anchors)[0] - y), [0, 0], Each(ys)
    )
    close(fit.x[good], [[0.5, 0.5]] * len(good))


def test_a_length_that_depends_on_the_data(solve):
    ys = torch.full((30, 10), 2.0)
    ys[2, 5:] = torch.nan
    with pytest.warns(FallbackWarning, match="one problem at a time"):
        fit = solve(lambda p, y: p - y.nansum() / len(y[~y.isnan()]), [0.0], Each(ys))
    close(fit.x, torch.full((30, 1), 2))
    with pytest.warns(FallbackWarning), pytest.raises(ValueError, match="infinite sigma"):
        least_squares(lambda p, y: (p - y)[y.isfinite()], [0.0], Each(ys))


def test_a_distribution_fails_only_for_its_own_problem(monkeypatch):
    # Any earlier torch.compile has turned these checks off for the whole process.
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)
    ys = torch.randn(4, 30).double()
    ys[0, 0] = torch.nan
    fit = minimize(lambda p, y: -torch.distributions.Normal(*p).log_prob(y).sum(), [0, 5], Each(ys))
    assert fit.success.tolist() == [False, True, True, True]
    close(fit.x[1:], torch.stack([ys.mean(1), ys.std(1, correction=0)], 1)[1:], 1e-5)
    with pytest.raises(ValueError, match="scale"):
        torch.distributions.Normal(0, -1)


def test_integers_and_arrays_in_a_closure():
    steps, matrix, offsets = torch.arange(24), np.eye(3), np.ones(24)

    def residual(p, y):
        shifts = torch.as_tensor(offsets)
        shifts -= 1
        return decay(torch.from_numpy(matrix) @ p, steps * 3 / 23, y) + shifts

    ys = curves(9, noise=1e-4)
    agrees(least_squares(residual, np.array(START), Each(ys)), scipys(ys), rtol=1e-9, atol=1e-9)
    assert (offsets == 1).all()


def test_a_guard_in_the_frames_of_a_failed_trace_cannot_turn_autograd_off(solve):
    errors = []  # As a reference cycle would keep them, until the next collection.

    def residual(p):
        if internals.is_transformed(p):
            with torch._C._AutoDispatchBelowAutograd():
                guard = internals.dispatch_keys_kept()
                guard.__enter__()  # Once it is destroyed, this state comes back.
            errors.append(RuntimeError("it has no values"))
            raise errors[-1]
        return 2 * p - 1

    with internals.dispatch_keys_kept():  # Or a failure here would spoil all later tests.
        with pytest.warns(FallbackWarning, match="it has no values"):
            close(solve(residual, [0.0]).x, [[0.5]])
        errors.clear()
        gc.collect()
        assert (2 * torch.ones(1, requires_grad=True)).requires_grad


def test_impure_functions_are_refused(solve):
    count = torch.zeros(())
    with pytest.raises(ValueError, match="other values each time"):
        solve(lambda p: p - torch.rand(1), [0.0])
    with pytest.raises(ValueError, match="writes to a tensor"):
        solve(lambda p: p - count.add_(1), [0.0])
    assert count == 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x0": Each(torch.ones(2, 3))}, r"args\[1\] has values for 3 problems, but x0 for 2"),
        ({"sigma": Each([1, 2])}, r"sigma has values for 2 problems, but args\[1\] for 3"),
        ({"sigma": [1, 2]}, r"sigma has shape \(2,\), but the residual has shape \(24,\)"),
        ({"sigma": 0}, "sigma must be positive"),
        ({"sigma": -torch.eye(24)}, "not positive definite"),
        ({"bounds": (0, 0.5)}, r"x0\[0\] is 1, outside its bounds of 0 to 0.5"),
        ({"bounds": (Each([0, 0, 0.5]), 2)}, r"x0\[2\] of problem 2 is 0, outside"),
        ({"bounds": (2, 0)}, "leaves no value"),
        ({"bounds": (torch.nan, 2)}, "leaves no value"),
        ({"bounds": [(0, 1)] * 3}, "bounds is a list"),
        ({"bounds": ((0, 1),) * 3}, r"bounds must be the tuple \(lower, upper\)"),
        ({"bounds": ([0, 0], 2)}, r"lower side has shape \(2,\), but x0 has shape \(3,\)"),
        ({"bounds": {"a": (0, 1)}}, r"bounds names \['a'\], but x0 has no names"),
        ({"x0": []}, "x0 is empty"),
        ({"x0": "1"}, "x0 is a str"),
        ({"x0": [1, [2, 3]]}, "x0 has entries of the shapes"),
        ({"residual": 3}, "residual must be a function"),
        ({"residual": lambda p, t, y: 1.0}, "residual must return tensors"),
        ({"loss": "l1"}, "loss must be one of"),
        ({"f_scale": 0}, "f_scale must be finite and positive"),
        ({"max_steps": 1.5}, "max_steps must be an integer"),
        ({"xtol": -1}, "xtol must be finite"),
        ({"devices": ["cuda:99"]}, "devices names cuda:99"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    call = {"residual": decay, "x0": START, "args": (T, Each(curves(3)))}
    with pytest.raises((TypeError, ValueError), match=message):
        least_squares(**call | changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"objective": decay}, r"objective must return a real scalar, but returns shape \(24,\)"),
        ({"method": "bfgs"}, "method must be"),
        ({"lr": 0.1}, "lr is for"),
        ({"steps": 1, "max_steps": 1}, "steps and max_steps"),
    ],
)
def test_bad_arguments_of_minimize(changes, message):
    with pytest.raises(ValueError, match=message):
        minimize(**{"objective": squares, "x0": START, "args": (T, T)} | changes)


def test_the_functions_own_error_comes_through():
    with pytest.raises(IndexError, match="out of bounds"):
        least_squares(decay, [1, 1], (T, T))


def small_fit():
    ys = torch.tensor([[1.0, 3], [torch.nan, 0], [3, 7], [5, 11]]).double()
    return least_squares(
        lambda p, y: p["[b]<i>"] - y, {"[b]<i>": 0}, Each(ys), devices="cpu", gtol=0.1
    )


def test_the_printed_summary():
    assert str(small_fit()).splitlines() == [
        "Least squares: 3 of 4 problems solved",
        "",
        "        3  GTOL        the gradient is within gtol",
        "        1  NOT_FINITE  the function is NaN or infinite, or no sample is left",
        "",
        "Solved                            5%        median           95%",
        "[b]<i>                         1.998         4.995       7.99201",
        "cost                               1       4.00002       9.00006",
        "steps                              1             1             1",
        "",
        "For NOT_FINITE, look for NaN in the data, and for a start that overflows.",
        "Ran on the CPU.",
        "Took the tensor path: a kernel is tried only from 4,000 problems on.",
    ]
    assert "[b]&lt;i&gt;" in small_fit()._repr_html_()
    wide = minimize(rosen := lambda x: (x - 1).square().sum(), np.zeros(99))
    assert "x (all)" in str(wide) and rosen(wide.x) < 1e-20
    with pytest.raises(AttributeError, match="only for a Solution of least_squares"):
        wide.stderr  # noqa: B018


@pytest.mark.parametrize("progress", [True, None, False])
def test_progress(progress, capsys):
    least_squares(decay, START, (T, Each(curves(5))), progress=progress)
    printed = capsys.readouterr().out
    assert "5/5" in printed if progress else printed == ""


def test_a_stored_solution_is_whole():
    fit, file = small_fit(), io.BytesIO()
    torch.save(fit, file)
    file.seek(0)
    pinned = Path(__file__).parents[1] / "data/solution-format-1.pt"
    for stored in (torch.load(source, weights_only=False) for source in (file, pinned)):
        for name in ("x", "cost", "status", "steps", "fun", "stderr", "covariance"):
            torch.testing.assert_close(getattr(stored, name), getattr(fit, name), equal_nan=True)
    with pytest.raises(ValueError, match="Upgrade branchpar"):
        pickle.loads(pickle.dumps(fit)).__setstate__({"format": 2})


def test_the_first_fit_of_a_process_is_silent():
    """Warnings are recorded, since as errors they would only send the fit another way."""
    program = """
import warnings
from branchpar import least_squares
with warnings.catch_warnings(record=True, action="always") as caught:
    assert least_squares(lambda p: p.exp() - 2, [0.0], devices="cpu").success
    warnings.warn("torch.jit can still warn")
print(*[warning.message for warning in caught])
"""
    assert commands.run(sys.executable, "-c", program) == "torch.jit can still warn\n"
