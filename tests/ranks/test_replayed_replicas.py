"""``CapturedStep`` under ``DistributedDataParallel``, on ranks that replay or do not."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from branchpar import FallbackWarning, ParallelBranches
from branchpar.core.placement import visible_accelerators
from tests.loop import assert_close, mlp, state_of
from tests.replicas import CASES, SMALL, Case, Run, assert_acts_as_the_loop, batches, models, usual

pytestmark = pytest.mark.accelerators(1)


@pytest.fixture
def devices(request, device):
    others = [own for own in visible_accelerators() if own != device]
    return [device, *others][: getattr(request, "param", 1)]


@pytest.mark.parametrize("name", CASES)
def test_a_step_acts_as_the_loop_beside_an_eager_rank(name, device, rank):
    assert_acts_as_the_loop(CASES[name], [device], is_captured=rank != 1)


@pytest.mark.parametrize(
    "devices", [1, pytest.param(2, marks=pytest.mark.accelerators(2))], indirect=True
)
@pytest.mark.parametrize("name", ["small buckets", "no_sync inside"])
def test_weights_are_those_of_one_process_on_the_whole_batch(name, devices, rank):
    case = replace(CASES[name], branches=CASES["small buckets"].branches)
    ours, loop = models(case, devices)
    run, alone = Run(case, ours, is_captured=True), Run(case, loop, is_wrapped=False)
    for call, x in enumerate(batches(case, devices[0])):
        run(call, x[rank]), alone(call, x.flatten(0, 1))
    assert len(run.ran) <= case.calls - 2
    assert_close(state_of(ours), state_of(loop))


@pytest.mark.accelerators(2)
@pytest.mark.parametrize("devices", [2], indirect=True)
@pytest.mark.parametrize("name", ["no_sync around", "branching"])
def test_branches_on_two_devices_act_as_the_loop(name, devices, rank):
    assert_acts_as_the_loop(CASES[name], devices, is_captured=rank != 1)


@pytest.mark.accelerators(2)
@pytest.mark.parametrize("devices", [2], indirect=True)
def test_a_spread_branch_in_chunks_acts_as_the_loop(devices, rank):
    def pipelined(model):
        if isinstance(model[1], ParallelBranches):
            model[1].place([devices, devices[1]]).chunks = 2
        return model

    assert_acts_as_the_loop(Case(wrap=pipelined), devices[:1], is_captured=rank != 1)


def test_a_forward_without_a_backward_between_steps(device, rank):
    """It makes the reducer reduce in the next backward, even under ``no_sync``."""

    def between(run, call, x):
        if call == 19:
            run.wrapped(x)

    case = replace(CASES["no_sync around"], accumulates=2, calls=24, between=between)
    assert_acts_as_the_loop(case, [device], is_captured=rank != 1)


def raising(run, x):
    loss = usual(run, x)
    if x[0, 0] > 5:
        raise ArithmeticError("too large")
    return loss


def test_a_rank_that_raises_or_falls_back_leaves_the_others_replaying(device, rank, last):
    """It raises in a capture and in a replay, after its reduction. Then it stops replaying."""
    case = Case(raising, options=SMALL, calls=16)
    ours, loop = models(case, [device])
    run, alone = Run(case, ours, is_captured=True), Run(case, loop, is_wrapped=False)
    data, raised = batches(case, device), []
    data[[5, 11], last, 0, 0] = 6
    for call, x in enumerate(data):
        if call == 10:
            run.ran.clear()
        if call == 13 and rank == last:
            ours[0].weight.register_post_accumulate_grad_hook(lambda _: None)
            with pytest.warns(FallbackWarning, match="hook"):
                run(call, x[rank])
        else:
            try:
                run(call, x[rank])
            except ArithmeticError:
                raised.append(call)
        usual(alone, x.flatten(0, 1))
    assert (raised, len(run.ran)) == (([5, 11], 4) if rank == last else ([], 0))
    assert_close(state_of(ours), state_of(loop))


def test_a_capture_that_fails_after_its_reduction_does_not_repeat_it(device, rank, last):
    def failing(run, x):
        loss = raising(run, x)
        if torch.cuda.is_current_stream_capturing() and rank == last:
            torch.rand(1, generator=torch.Generator())
        return loss

    case = Case(failing, CASES["buffers"].branches, eager="generator" if rank == last else None)
    assert_acts_as_the_loop(case, [device])


def test_ranks_with_fewer_batches_join(device, rank):
    runs = [
        Run(Case(), model, is_captured=is_ours)
        for model, is_ours in zip(models(Case(), [device]), (True, False), strict=True)
    ]
    data = batches(Case(), device)[:, rank]
    with pytest.warns(FallbackWarning, match=r"join\(\)"):
        for run in runs:
            for call, x in enumerate(data):
                run(call, x)
            with run.wrapped.join():
                for call, x in enumerate(data[: 4 + rank]):
                    run(call, x)
    assert_close(*(dict(run.model.state_dict()) for run in runs))


@pytest.mark.gpus(1)
def test_synchronised_batch_norm_acts_as_the_loop(device, last):
    case = Case(branches=lambda: [mlp(), mlp(nn.SyncBatchNorm(4))], eager="c10d" if last else None)
    assert_acts_as_the_loop(case, [device])
