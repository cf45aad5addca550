"""Whole solves in generated kernels, against SciPy and the tensor path."""

from ctypes import c_int64
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from branchpar import Each, FallbackWarning, Status, least_squares, minimize
from branchpar.codegen import cpp, nvrtc
from branchpar.core import internals
from branchpar.solve import run
from branchpar.solve.kernel import build, launch, rules
from profiles import nist
from tests.curves import START, T, agrees, close, curves, decay, rosenbrock, scipys, squares
from tests.solve.kernels import IN_A_KERNEL, assert_same_bits, both_paths, in_a_kernel

pytestmark = pytest.mark.real_devices


@pytest.mark.parametrize("samples", [7, 24, 301, 1500])
def test_fits_and_error_bars_are_scipys(samples, device):
    t = torch.linspace(0, 3, samples, dtype=torch.float64)
    ys = curves(5, t=t)
    fit, expected = both_paths(least_squares, decay, START, (t, Each(ys)), devices=device)
    agrees(fit, scipys(ys, t))
    close(fit.covariance, expected.covariance, 1e-5, 1e-12)
    close(fit.fun, expected.fun)


@pytest.mark.parametrize("loss", ["soft_l1", "huber", "cauchy", "arctan"])
def test_bounds_and_robust_losses(loss, device):
    ys, options = curves(6), {"loss": loss, "f_scale": 0.5, "bounds": ([0, 0, -1], [9, 1.4, 9])}
    ys[:, 5] += 1
    fit = in_a_kernel(least_squares, decay, START, (T, Each(ys)), devices=device, **options)
    agrees(fit, scipys(ys, **options), rtol=1e-5)
    assert (fit.x[:, 1] == 1.4).any()


def test_missing_ragged_and_structured_problems_in_float32(device):
    def model(p, t, y):
        return decay([*p["shape"], p["offset"]], t, y)

    def doubled(p, t, y):
        return {"twice": 2 * model(p, t, y)}

    lengths, ys = [24, 17, 24, 17], curves(4).float()
    ys[:, 3] = torch.nan
    times, ys = [T[:n].float() for n in lengths], [y[:n] for y, n in zip(ys, lengths, strict=True)]
    sigma = Each([torch.where(y.isnan(), torch.inf, 0.1 + y.abs()) for y in ys])
    arguments = Each([model, doubled] * 2), {"shape": [1, 1], "offset": 0}, (Each(times), Each(ys))
    fit, expected = both_paths(least_squares, *arguments, sigma=sigma, devices=device)
    assert fit.success.all() and fit.cost.dtype is torch.float32
    for name in ("shape", "offset"):
        close(fit.x[name], expected.x[name], 1e-3, 1e-4)
        close(fit.stderr[name], expected.stderr[name], 1e-3)


def test_correlated_samples(device):
    sigma, ys = 0.8 ** (T - T[:, None]).abs().mul(8) / 100, curves(3)
    root = torch.linalg.cholesky(sigma).inverse()
    fit = in_a_kernel(least_squares, decay, START, (T, Each(ys)), sigma=sigma, devices=device)
    agrees(fit, scipys(ys, function=lambda *args: root @ decay(*args)))


def test_differences_stand_in_for_derivatives_that_are_not_finite(device):
    ys = torch.exp(-((T / torch.tensor([[0.8], [1.5]])) ** 0.6))
    with pytest.warns(FallbackWarning, match="Differences"):
        fit = in_a_kernel(
            least_squares,
            lambda p, y: torch.exp(-((T / p) ** 0.6)) - y,
            [1.0],
            Each(ys),
            devices=device,
        )
    close(fit.x, [[0.8], [1.5]])


@pytest.mark.parametrize("bounds", [None, (0, 1.4)])
def test_lbfgs(bounds, device):
    ys = curves(5)
    fit = in_a_kernel(minimize, squares, START, (T, Each(ys)), bounds=bounds, devices=device)
    agrees(fit, scipys(ys, bounds=bounds or (-np.inf, np.inf)), rtol=1e-5, atol=1e-6)


def test_adam(device):
    options = {"method": "adam", "lr": 0.03, "steps": 40, "devices": device}
    fit, expected = both_paths(minimize, squares, START, (T, Each(curves(5))), **options)
    close(fit.x, expected.x, 1e-10)
    assert (fit.status == Status.BUDGET).all() and (fit.steps == 40).all()


@pytest.mark.parametrize(
    "options", [{}, {"bounds": (-2, 0.9)}, {"method": "adam", "steps": 30}], ids=str
)
def test_the_update_of_wide_problems_is_one_kernel(options, device, monkeypatch):
    monkeypatch.setattr(run, "LEAST_FOR_A_KERNEL", 1)
    starts = torch.rand(5, 45, dtype=torch.float64) / 2 + 0.3
    starts[2, 7] = torch.nan
    solve = partial(minimize, rosenbrock, Each(starts), devices=device, **options)
    fit, expected = solve(), solve(compile=False)
    assert "update as one kernel" in fit.notes[0] and "over 12 unknowns" in fit.notes[1]
    assert fit.success.tolist() == [True, True, False, True, True]
    close(fit.x, expected.x, 1e-5)


@pytest.mark.parametrize("solve", [partial(least_squares, decay), partial(minimize, squares)])
def test_a_problem_does_not_depend_on_others_or_on_how_the_work_is_cut(solve, device, monkeypatch):
    ys = curves(150)
    ys[1::4], ys[2::8], ys[4::8] = torch.nan, torch.inf, 1e300
    whole = in_a_kernel(solve, START, (T, Each(ys)), devices=device)
    assert whole.success[3::4].all() and (whole.status[1::4] == Status.NOT_FINITE).all()
    assert_same_bits(
        whole, in_a_kernel(solve, START, (T, Each(ys[3::4])), devices=device), slice(3, None, 4)
    )
    monkeypatch.setattr(launch.SolverKernel, "burst", lambda *_: 3)
    assert_same_bits(in_a_kernel(solve, START, (T, Each(ys)), devices=device, chunk_size=70), whole)


@pytest.mark.parametrize(
    "places",
    [
        pytest.param(["cpu", 0], marks=pytest.mark.gpus(1)),
        pytest.param([0, 1], marks=pytest.mark.gpus(2)),
    ],
    ids=str,
)
def test_several_devices(places):
    ys = curves(9)
    fit = in_a_kernel(
        least_squares, decay, START, (T, Each(ys.cuda())), devices=places, chunk_size=2
    )
    assert "5 chunks" in fit.notes[0] and fit.x.is_cuda
    agrees(fit, scipys(ys))


def test_the_size_of_the_job_decides(device):
    args = [(T, Each(curves(count))) for count in (3999, 4000)]
    few, many = (least_squares(decay, START, data, devices=device) for data in args)
    assert "from 4,000 problems on" in few.notes[1] and IN_A_KERNEL in many.notes[0]
    assert (
        IN_A_KERNEL in least_squares(decay, START, args[0], compile=True, devices=device).notes[0]
    )
    assert "kernel" not in str(least_squares(decay, START, args[1], compile=False, devices=device))


def test_an_endless_solve_reports_progress_and_can_be_interrupted(device, monkeypatch):
    steps = []

    def report(self, finished, step):
        steps.append(step)
        if len(steps) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(run.SolveProgress, "report", report)
    with pytest.raises(KeyboardInterrupt):
        in_a_kernel(
            minimize, squares, START, (T, curves(1)[0]), method="adam", steps=10**15, devices=device
        )
    assert 0 < steps[0] < steps[1]


@pytest.mark.parametrize(("operation", "wrong"), [("exp", "exp2"), ("rsqrt", "reciprocal")])
def test_a_wrong_kernel_is_not_trusted(operation, wrong, device, monkeypatch):
    """The function has the first operation, and only the method has the second."""
    monkeypatch.setitem(rules._REAL, operation, rules._REAL[wrong])
    monkeypatch.setattr(run, "LEAST_FOR_A_KERNEL", 1)
    monkeypatch.setattr(build, "_kept", type(build._kept)())
    monkeypatch.setenv("BRANCHPAR_CACHE", "off")
    fit = least_squares(decay, START, (T, Each(ys := curves(3))), devices=device)
    assert "gives other values in a trial" in fit.notes[1]
    agrees(fit, scipys(ys))


@pytest.mark.parametrize(
    ("compiler", "reason"), [("no-such", r"no C++ compiler"), ("false", "ended with 1")]
)
def test_without_a_compiler_the_cpu_takes_the_tensor_path(compiler, reason, monkeypatch):
    monkeypatch.setattr(build, "_kept", type(build._kept)())
    monkeypatch.setenv("CXX", compiler)
    fit = least_squares(lambda p, y: p - y, [0.0], Each(y := torch.randn(4000, 1)), devices="cpu")
    assert reason in fit.notes[1]
    close(fit.x, y, 1e-5)


@pytest.mark.skipif(not nist.FOLDER, reason="BRANCHPAR_NIST does not name NIST's files")
@pytest.mark.parametrize("name", ["Bennett5", "MGH10", "Lanczos3", "Thurber"])
def test_certified_values(name, device):
    problem, tight = nist.read(name), dict.fromkeys(["xtol", "ftol", "gtol"], 1e-15)
    arguments = problem.residual, Each(problem.starts), (problem.x, problem.y)
    fit = in_a_kernel(least_squares, *arguments, max_steps=10_000, devices=device, **tight)
    assert fit.success.all() and nist.digits(fit.x, problem.certified).min() > 6
    close(fit.stderr[1], problem.deviations, 1e-4, 0)


@pytest.mark.real_devices
def test_a_compiler_with_a_launcher_and_with_messages_in_any_encoding(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "env c++")
    kernel = cpp.CpuKernel(cpp.compiled('extern "C" void run() {}', cpp.command()), "run")
    libraries = Path("/proc/self/maps").read_text().count("(deleted)")
    del kernel
    assert Path("/proc/self/maps").read_text().count("(deleted)") < libraries
    (script := tmp_path / "c++").write_bytes(b"echo 'error: d\xe9j\xe0' >&2; exit 1")
    monkeypatch.setenv("CXX", f"sh {script}")
    with pytest.raises(RuntimeError, match="error: d"):
        cpp.compiled("", cpp.command())


@pytest.mark.real_devices
def test_a_function_with_constants_of_its_own_is_loaded_once():
    weights, loaded = np.arange(1.0, 4.0), []
    for _ in range(2):
        fit = in_a_kernel(
            least_squares, lambda p: torch.from_numpy(weights) * (p - 1), [0.0], devices="cpu"
        )
        loaded.append(launch._loaded.cache_info().misses)
    assert loaded[0] == loaded[1] and fit.success.all()


@pytest.mark.gpus(1)
def test_a_cuda_module_is_unloaded_once_nothing_uses_it(device):
    source = 'extern "C" __global__ void run(int *count) { ++*count; }'
    count = torch.zeros((), dtype=torch.int32, device=device)
    kept = nvrtc.kernel_from(source, "run", device)
    with mock.patch.object(internals, "driver_function", wraps=internals.driver_function) as find:
        for _ in range(4):
            kernel = nvrtc.kernel_from(source, "run", device)
            kernel.launch((1, 1), 1, (c_int64 * 1)(count.data_ptr()))
    kept.launch((1, 1), 1, (c_int64 * 1)(count.data_ptr()))
    assert count == 5 and find.call_args_list.count(mock.call("ModuleUnload")) >= 2
