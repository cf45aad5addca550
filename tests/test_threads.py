"""Every entry point may be called from several threads, and leaves the process's state alone."""

import gc
import math
import os
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils import _python_dispatch

from branchpar import Each, ParallelTrainer, least_squares, minimize, profile
from tests.commands import run
from tests.curves import START, T, agrees, curves, decay, scipys
from tests.ensemble import ADAM, nets, squared_error
from tests.front_ends import FRONT_ENDS, WARM, Pair, is_capturing, train
from tests.loop import Apply, Unseen, assert_close, mlp, pair, state_of


def together(works):
    """Start all at one moment, and switch between them often."""
    start, interval = threading.Barrier(len(works)), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(len(works)) as threads:
            futures = [threads.submit(lambda w: (start.wait(), w())[1], work) for work in works]
            return [future.result() for future in futures]
    finally:
        sys.setswitchinterval(interval)


def process_state():
    return (
        list(warnings.filters),
        nn.Module.__call__,
        nn.Module.__getattr__,
        math.sqrt,
        gc.isenabled(),
        torch.distributions.Distribution._validate_args,
        len(nn.modules.module._global_forward_pre_hooks),
        len(sys.modules["torch.optim.optimizer"]._global_optimizer_pre_hooks),
        _python_dispatch.is_in_torch_dispatch_mode(),
    )


def switches_that_torch_has_once():
    stance = torch._dynamo.eval_frame._stance.stance
    level = torch.autograd.forward_ad._current_level
    return stance, level, torch._C._warn_on_accumulate_grad_stream_mismatch()


def solve_in_threads(device="cpu"):
    ys, scales = curves(6), (1.0, 2.0, 3.0, 4.0)

    def solve(scale):
        def residual(p, t, y):
            return decay(p, t, y) * scale + 0 * torch.distributions.Normal(p[0], 1.0).mean

        return least_squares(residual, START, (T, Each(ys)), devices=device)

    fits = together([partial(solve, scale) for scale in scales])
    for fit, scale in zip(fits, scales, strict=True):
        assert not any("slow" in note for note in fit.notes)
        agrees(fit, scipys(ys, function=lambda *args, scale=scale: decay(*args) * scale))


@pytest.mark.real_devices
def test_four_threads_solve_functions_of_their_own(device):
    least_squares(decay, START, (T, curves(1)[0]))  # Torch's lazy imports add filters.
    before = process_state(), switches_that_torch_has_once()
    solve_in_threads(device)
    assert (process_state(), switches_that_torch_has_once()) == before


@pytest.mark.real_devices
def test_processes_of_threaded_solves_end_clean(device):
    code = f"from tests.test_threads import solve_in_threads; solve_in_threads('{device}')"
    count = int(os.environ.get("BRANCHPAR_PROCESSES", 1))
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        outputs = threads.map(lambda _: run(sys.executable, "-c", code), range(count))
        assert list(outputs) == [""] * count


@pytest.mark.real_devices
@pytest.mark.parametrize("solver", [least_squares, minimize])
def test_nothing_is_changed_while_a_function_is_traced(solver):
    def function(p):
        seen.append(process_state())
        return (p - 2).square().sum()

    seen = []
    solver(lambda p: p.square().sum(), [1.0])
    before = process_state()
    solver(function, [1.0])
    assert len(seen) > 2 and all(state == before for state in seen)


@pytest.mark.parametrize("front_end", [*FRONT_ENDS, "profile"])
@pytest.mark.filterwarnings("ignore:parallelize")
def test_nothing_is_changed_while_a_model_runs(device, front_end):
    def steps(seen):
        model = Pair(Apply(lambda self, x: seen.append(process_state()) or self.linear(x)))
        model, x = model.to(device), torch.ones(6, 4, device=device)
        if front_end == "profile":
            return profile(model, x, steps=1)
        step = FRONT_ENDS[front_end](model, ADAM(model.parameters()))
        return [step(x) for _ in range(6)]

    steps(Unseen())
    before, seen = process_state(), Unseen()
    steps(seen)
    assert seen and all(state == before for state in seen)


@pytest.mark.filterwarnings("ignore:parallelize")
def test_threads_warm_up_record_and_replay_models_of_their_own(device):
    def steps(make, model):
        step = make(model, ADAM(model.parameters()))
        return [step(x) for x in batches], state_of(model)["state"]

    batches, before = torch.randn(WARM, 6, 4).to(device), switches_that_torch_has_once()
    models = [[torch.manual_seed(1) and Pair(mlp()).to(device) for _ in FRONT_ENDS] for _ in "ab"]
    found = together(
        [partial(steps, *own) for own in zip(FRONT_ENDS.values(), models[0], strict=True)]
    )
    expected = [steps(lambda *given: partial(train, *given), model) for model in models[1]]
    assert_close(found, expected, rtol=1e-4, atol=1e-5)
    assert switches_that_torch_has_once() == before


def test_threads_share_one_module(placement, options, device):
    def calls(module, x):
        with torch.no_grad():
            return [module(x + call) for call in range(6)]

    model, loop = pair([mlp(), mlp(), mlp()], placement, "cat", **options)
    inputs = [torch.randn(3, 4).to(device) for _ in range(3)]
    assert_close(
        together([partial(calls, model, x) for x in inputs]), [calls(loop, x) for x in inputs]
    )


def test_two_threads_predict_at_once(device, static):
    trainer = ParallelTrainer(nets(3), ADAM, squared_error, devices=device, static=static)
    x = torch.ones(2, 4, device=device)
    found = together([lambda: [trainer.predict(x, merge="stack") for _ in range(12)]] * 2)
    assert all(module.training for model in trainer.models for module in model.modules())
    assert_close(found, [[torch.stack([model(x) for model in trainer.models])] * 12] * 2)


@pytest.mark.accelerators(1)
def test_another_threads_work_on_streams_of_its_own_is_not_recorded(device):
    def count():
        for counter in counters:  # Torch's pool has 32.
            with torch.Stream(device, priority=-1):
                counter.add_(1)

    def forward(self, x):
        if is_capturing() and not calls:
            calls.append(None)
            thread.submit(count).result()
        return self.linear(x)

    calls, counters = Unseen(), [torch.zeros(1, device=device) for _ in range(32)]
    torch.accelerator.synchronize()
    model = Pair(Apply(forward)).to(device)
    step = FRONT_ENDS["captured"](model, ADAM(model.parameters()))
    with ThreadPoolExecutor(1) as thread:
        for _ in range(WARM):
            step(torch.ones(6, 4, device=device))
    torch.accelerator.synchronize()
    assert [counter.item() for counter in counters] == [1] * 32
