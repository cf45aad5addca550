"""Start real processes on the loopback interface, for the tests in tests/ranks."""

import copy
import os
import re
import signal
import socket
import subprocess
import sys

import pytest
import torch
from torch import nn

from branchpar import ParallelBranches, ParallelTrainer, minimize
from branchpar.core.placement import visible_accelerators
from branchpar.train.eager import EagerTrainer
from tests.commands import ROOT, run
from tests.loop import CALLS, Apply, Loop, assert_close, mlp

ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def torchrun(count, *arguments, **variables):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        where = "--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"
    command = sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={count}", *where
    return run(*command, *arguments, **ON_LOOPBACK, **variables)


def on_ranks(count, checkpoint, backend="gloo", tests="", *more):
    options = *more, "-x", "-q", "--tb=short", "-p", "no:cacheprovider", "-k", tests
    variables = {"BRANCHPAR_BACKEND": backend, "BRANCHPAR_CHECKPOINT": str(checkpoint)}
    printed = torchrun(count, "-m", "pytest", "tests/ranks", *options, **variables)
    assert printed.count(" passed") == count


@pytest.mark.real_devices
def test_three_ranks_and_then_two(tmp_path):
    on_ranks(3, tmp_path / "run.pt", tests="not replayed_replicas")
    again = "checkpoint or every_rank or branches"
    on_ranks(2, tmp_path / "run.pt", tests=f"({again}) and not replayed_replicas and not fsdp")


@pytest.mark.accelerators(1)
@pytest.mark.parametrize("count", [2, pytest.param(3, marks=pytest.mark.gpus(1))])
def test_ranks_replay_their_steps(count, pytestconfig):
    more = ["--simulator"] if pytestconfig.getoption("--simulator") else []
    on_ranks(count, "", "gloo", "replayed_replicas", *more)


@pytest.mark.separate_gpus("NCCL")
@pytest.mark.parametrize("count", [pytest.param(n, marks=pytest.mark.gpus(n)) for n in (1, 2)])
def test_nccl(count):
    on_ranks(count, "", "nccl", "not checkpoint")


@pytest.mark.real_devices
@pytest.mark.separate_gpus("NCCL")
def test_the_torchrun_example():
    printed = torchrun(2, "-m", "examples.ranks")
    losses = re.findall(r"(?:Data parallel|Fully sharded): a loss of (.*)", printed)
    assert len(losses) == 2 and losses[0] == losses[1] and float(losses[0]) < 0.1
    assert "12 of 12 models have learnt" in printed and "1000 of 1000 problems solved" in printed


def start_three(tmp_path, *arguments):
    """Return the exit codes of tests/ranks/abandoned.py, and what its ranks print."""
    command = sys.executable, "-m", "tests.ranks.abandoned", str(tmp_path / "store")
    options = {"cwd": ROOT, "env": os.environ | ON_LOOPBACK, "text": True}
    ranks = [
        subprocess.Popen([*command, str(rank), "3", *arguments], stdout=subprocess.PIPE, **options)
        for rank in range(3)
    ]
    try:
        printed = [rank.communicate(timeout=280)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    return [rank.returncode for rank in ranks], printed


@pytest.mark.gpus(1)
def test_a_rank_that_raises_for_good_ends_the_replays_of_the_others(tmp_path):
    codes, printed = start_three(tmp_path, "replayed")
    assert codes == [0, 0, 0]
    assert printed == [*["call 10 RuntimeError replay\n"] * 2, "call 10 ArithmeticError replay\n"]


@pytest.mark.real_devices
def test_a_rank_that_stalls_or_is_killed_ends_the_others(tmp_path):
    codes, printed = start_three(tmp_path)
    assert codes == [0, 0, -signal.SIGKILL]
    for own in printed[:2]:
        assert "solve Raised in minimize, as another rank has ended or does not answer" in own
        assert "step Raised in step, as another rank" in own


def test_shard_must_be_a_group():
    with pytest.raises(TypeError, match="shard must be a process group"):
        minimize(torch.sum, [1.0], shard=True)
    with pytest.raises(TypeError, match="shard must be a process group"):
        ParallelTrainer([mlp()], torch.optim.SGD, nn.MSELoss(), shard=2)


@pytest.mark.accelerators(1)
@pytest.mark.parametrize("replaces_a_layer", [False, True])
def test_a_rank_follows_its_own_model_to_another_device(device, replaces_a_layer):
    models, x = [mlp(), mlp()], torch.ones(3, 4)
    trainer = ParallelTrainer(models, torch.optim.SGD, nn.MSELoss())
    trainer._eager, trainer.active = EagerTrainer(trainer._learners, [True, False]), [True, False]
    trainer.step(x, x)
    if replaces_a_layer:
        models[0][1] = nn.ReLU()
    expected = nn.functional.mse_loss(models[0](x), x).detach()
    models[0].to(device)
    assert_close(trainer.step(x, x)[0], expected.to(device))


class Lagging(torch.autograd.Function):
    """Holds its stream back in backward. The simulator sees a missing wait without that."""

    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        if gradient.is_cuda:
            torch.cuda._sleep(20_000_000)
        return gradient * 1


@pytest.mark.accelerators(1)
@pytest.mark.parametrize("has_old_output", [False, True])
@pytest.mark.parametrize(
    "way", ["streams", "static", pytest.param("spread", marks=pytest.mark.accelerators(2))]
)
def test_buckets_wait_for_the_branches_streams(alone, device, way, has_old_output):
    def send(_, bucket):
        """Like a collective, it reads the bucket after the current stream's work."""
        (future := torch.futures.Future()).set_result(bucket.buffer().clone())
        return future

    branches = [mlp(), mlp(Apply(lambda self, x: Lagging.apply(self.linear(x))))]
    options = {"static": True} if way == "static" else {"strategy": "streams"}
    devices = [visible_accelerators()[:2]] * 2 if way == "spread" else device
    plain = Loop(copy.deepcopy(branches), [device] * 2)
    model, x = ParallelBranches(branches, devices, **options), torch.ones(3, 4, device=device)
    kept = model(x) if has_old_output else None
    wrapped = nn.parallel.DistributedDataParallel(model, init_sync=False)
    wrapped.register_comm_hook(None, send)
    del kept
    for call in range(CALLS):
        for own in (wrapped, plain):
            own.zero_grad()
            sum(own(x * call)).square().sum().backward()
        assert_close(*([p.grad.cpu() for p in own.parameters()] for own in (model, plain)))
