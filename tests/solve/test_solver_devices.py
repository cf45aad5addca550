"""The solvers on accelerators: replay, compilation, and several devices."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch

from branchpar import Each, FallbackWarning, least_squares, minimize
from branchpar.core.placement import visible_accelerators
from branchpar.solve import stepper
from tests.curves import START, T, close, curves, decay, squares

SOLVERS = {
    "least_squares": partial(least_squares, decay, ftol=1e-8),
    "lbfgs": partial(minimize, squares, steps=9),
    "adam": partial(minimize, squares, method="adam", steps=9),
}


@pytest.mark.accelerators(1)
@pytest.mark.parametrize("method", SOLVERS)
def test_replayed_steps_are_the_cpus(method, device, monkeypatch):
    monkeypatch.setattr(stepper, "_SMALLEST_ON_GPU", 0)
    solve, ys = partial(SOLVERS[method], START, bounds=(0, 2)), curves(12)
    ys[:7] = torch.nan  # So that the batch shrinks.
    fit, expected = solve((T, Each(ys)), devices=device), solve((T, Each(ys)), devices="cpu")
    assert fit.x.is_cpu and fit.notes[0].endswith("replayed.")
    assert torch.equal(fit.success, expected.success)
    close(fit.x, expected.x, 1e-5)


@pytest.mark.parametrize(
    "places",
    [
        pytest.param(["cpu", 0], marks=pytest.mark.accelerators(1)),
        pytest.param([0, 1], marks=pytest.mark.accelerators(2)),
    ],
    ids=str,
)
def test_chunks_are_dealt_to_all_devices(places, monkeypatch):
    used, call = [], stepper.Stepper.__call__
    monkeypatch.setattr(
        stepper.Stepper, "__call__", lambda s, b, n: used.append(b.rows.device) or call(s, b, n)
    )
    devices = [torch.device(p) if p == "cpu" else visible_accelerators()[p] for p in places]
    ys, solve = curves(7), partial(minimize, lambda p, y: squares(p, T, y), method="adam", steps=6)
    fit = solve(START, Each(ys.to(devices[1])), devices=devices, chunk_size=2)
    assert used[:2] == devices and fit.x.device == devices[1]
    close(fit.x, solve(START, Each(ys), devices="cpu").x)


@pytest.mark.gpus(1)
def test_tensors_made_inside_or_taken_from_a_closure_follow_to_the_gpu():
    def residual(p, y):
        weights = torch.ones(len(y))
        weights[0] = 2.0
        scaled = p[[0, 1, 2]] * torch.tensor([1.0, 0.5, 1.0]) * 2
        return decay(scaled, T + torch.linspace(0, 0.1, len(y)), y) * weights

    ys = curves(4)
    fit, expected = (least_squares(residual, START, Each(ys), devices=d) for d in ("cuda", "cpu"))
    assert fit.notes[0] == "Ran on cuda:0, replayed."
    close(fit.x, expected.x)
    close(fit.stderr, expected.stderr)


@pytest.mark.gpus(1)
@pytest.mark.parametrize("compile", [None, False])
def test_a_gpu_that_runs_out_of_memory(compile):
    t, ys = (
        T.float().cuda(),
        curves(1).float().cuda().expand(2_000_000 if compile is False else 6_000_000, -1),
    )
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**30) / total)
    try:
        fit = least_squares(decay, START, (t, Each(ys)), compile=compile)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert fit.success.all() and "chunks" in fit.notes[-1]
    close(fit.x[-1:], least_squares(decay, START, (t, ys[0])).x, 1e-4)


@pytest.mark.real_devices
@pytest.mark.parametrize("compile", [True, None])
def test_the_reason_for_the_tensor_path_is_the_true_one(compile):
    with pytest.warns(FallbackWarning, match="over .* unknowns") if compile else nullcontext():
        fit = least_squares(lambda p: p - 1, [0] * 260, compile=compile)
    assert "unknowns" in fit.notes[1] and "4,000" not in str(fit.notes)
    close(fit.x, torch.ones(1, 260))
