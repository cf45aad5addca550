"""Steps under ``DistributedDataParallel``, for one process and for the ranks of a torchrun."""

import copy
import warnings
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.amp import GradScaler
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from branchpar import CapturedStep, FallbackWarning
from tests.loop import Apply, Unseen, assert_close, mlp, on_cpu, pair, seed, state_of


def loss_of(run, x):
    return run.wrapped(x).square().mean()


def usual(run, x):
    run.optimizer.zero_grad()
    (loss := loss_of(run, x)).backward()
    run.optimizer.step()
    return loss.detach()


def no_sync_inside(run, x):
    run.optimizer.zero_grad(set_to_none=False)
    with run.wrapped.no_sync():
        loss_of(run, x).backward()
    (loss := loss_of(run, x * 2)).backward()
    run.optimizer.step()
    return loss.detach()


def only_backward(run, x):
    (loss := loss_of(run, x)).backward()
    return loss.detach()


def clipped(run, x):
    run.optimizer.zero_grad()
    loss_of(run, x).backward()
    norm = nn.utils.clip_grad_norm_(run.model.parameters(), 0.05)
    run.optimizer.step()
    return norm


def scaled(run, x):
    run.optimizer.zero_grad()
    run.scaler.scale(loss := loss_of(run, x)).backward()
    run.scaler.step(run.optimizer)
    run.scaler.update()
    return loss.detach()


def mean_loss(run, x):
    dist.all_reduce(loss := usual(run, x))
    return loss


def branching(run, x):
    """It reads a value after each of its collectives, and the ranks take different sides."""
    run.optimizer.zero_grad()
    loss = loss_of(run, x)
    (loss if x[0, 0] < 5 else loss * 2).backward()
    run.optimizer.step()
    return loss.detach() if x[0, 1] < 5 else loss.detach() * 3


def evaluating(run, x):
    with torch.no_grad():
        return usual_with_grad(run, x) + loss_of(run, x)


usual_with_grad = torch.enable_grad()(usual)


def normalised():
    return [mlp(nn.Dropout(0.2)), mlp(nn.BatchNorm1d(4))]


def channels_last():
    layers = nn.Unflatten(1, (2, 2, 1)), nn.Conv2d(2, 2, 3, padding=1), nn.Flatten()
    return [mlp(), mlp(*layers).to(memory_format=torch.channels_last)]


def in_checkpoint(self, x):
    return checkpoint(self.linear, x, use_reentrant=True)


def sharded_sgd(parameters):
    from torch.distributed.optim import ZeroRedundancyOptimizer  # It is slow to import.

    return ZeroRedundancyOptimizer(parameters, torch.optim.SGD, lr=0.1)


def own_hook(_, bucket):
    return default_hooks.allreduce_hook(None, bucket)


@dataclass
class Case:
    """``eager`` is a part of the reason why it is not replayed."""

    body: Any = usual
    branches: Any = lambda: [mlp(), mlp(nn.ReLU())]
    options: dict[str, Any] = field(default_factory=dict)
    hook: Any = None
    wrap: Any = lambda model: model
    optimizer: Any = lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.5)
    between: Any = lambda run, call, x: None
    strategy: str = "auto"
    names_device: bool = False
    accumulates: int = 0
    eager: str | None = None
    calls: int = 10


SMALL, VIEWS = {"bucket_cap_mb": 1e-4}, {"gradient_as_bucket_view": True}
CASES = {
    "usual": Case(),
    "device_ids": Case(names_device=True),
    "small buckets": Case(branches=channels_last, options=SMALL),
    "streams": Case(options=SMALL, strategy="streams"),
    "buffers": Case(branches=normalised),
    "no_sync inside": Case(no_sync_inside, normalised),
    "no_sync around": Case(only_backward, normalised, accumulates=3, calls=21),
    "bucket views": Case(clipped, options=VIEWS | SMALL, calls=11),
    "bucket views, no_sync": Case(no_sync_inside, options=VIEWS, calls=11),
    "static_graph": Case(options={"static_graph": True}, eager="static_graph"),
    "clipping": Case(clipped),
    "evaluation": Case(evaluating, normalised),
    "scaler": Case(scaled, normalised, calls=12),
    "branching": Case(branching, normalised, calls=24),
    "like branches": Case(branches=lambda: [mlp() for _ in range(4)], calls=12),
    "eager optimizer": Case(optimizer=lambda parameters: torch.optim.Adagrad(parameters, 0.1)),
    "sharded optimizer": Case(optimizer=sharded_sgd),
    "fp16 hook": Case(hook=default_hooks.fp16_compress_hook),
    "checkpoint": Case(branches=lambda: [mlp(), Apply(in_checkpoint)]),
    "own hook": Case(hook=own_hook, eager="communication hook"),
    "own collective": Case(mean_loss, eager="c10d.allreduce_"),
    "unused": Case(
        branches=lambda: [mlp(), Apply(lambda _, x: x * 2)],
        options={"find_unused_parameters": True},
        eager="find_unused_parameters",
    ),
}


class Run:
    """A model, its optimizer and its step. ``ran`` counts the calls that ran Python."""

    def __init__(self, case, model, *, is_captured=False, is_wrapped=True):
        self.case, self.model, self.ran = case, model, Unseen()
        device = next(model.parameters()).device
        options = case.options | {"device_ids": [device] if case.names_device else None}
        self.wrapped = DistributedDataParallel(model, **options) if is_wrapped else model
        if not is_wrapped:
            model.no_sync = nullcontext
        if case.hook:
            self.wrapped.register_comm_hook(None, case.hook)
        self.optimizer = case.optimizer(model.parameters())
        self.scaler = GradScaler(device.type, growth_interval=3)

        def step(x):
            self.ran.append(1)
            return case.body(self, x)

        self.step = CapturedStep(step, self.optimizer) if is_captured else step

    def __call__(self, call, x):
        seed(call)
        if not (count := self.case.accumulates):
            return self.step(x)
        with self.wrapped.no_sync() if (call + 1) % count else nullcontext():
            loss = self.step(x)
        if not (call + 1) % count:
            self.optimizer.step()
            self.optimizer.zero_grad()
        self.case.between(self, call, x)
        return loss


def models(case, devices):
    """Return a model with ``ParallelBranches``, and a copy of it with a loop."""
    branches = case.branches()
    devices = [devices[index % len(devices)] for index in range(len(branches))]
    trunk = nn.Linear(4, 4).to(devices[0])
    middles = pair(branches, devices, "cat", strategy=case.strategy)
    return [case.wrap(nn.Sequential(copy.deepcopy(trunk), middle)) for middle in middles]


def batches(case, device):
    """Return each call's batches of all ranks. In some calls, one rank's has a large value."""
    data = torch.randn(case.calls, dist.get_world_size(), 6, 4)
    if case.body is branching:
        data[8::4, 0, 0, 0] = data[10::4, -1, 0, 1] = 6
    if case.body is scaled:
        data[9, 0, 0, 0] = 1e36
    return data.to(device)


def assert_acts_as_the_loop(case, devices, *, is_captured=True):
    """Compare with an eager step on a loop, which is wrapped too."""
    if devices[0].type == "sim" and case.options.keys() & {
        "static_graph",
        "find_unused_parameters",
    }:
        pytest.skip("simulated devices have no pinned memory")
    ours, loop = models(case, devices)
    runs = Run(case, ours, is_captured=is_captured), Run(case, loop)
    data, results = batches(case, devices[0])[:, dist.get_rank()], []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FallbackWarning)
        for run in runs:
            results.append([run(call, x) for call, x in enumerate(data[:-1])])
            run.ran.clear()
            results[-1].append(run(len(data) - 1, data[-1]))
    tolerances = {"rtol": 1e-2, "atol": 1e-3} if case.hook else {"rtol": 1e-4, "atol": 1e-5}
    assert_close(*results, **tolerances)
    assert_close(*on_cpu([state_of(ours), state_of(loop)]), **tolerances)
    reasons = [str(own.message) for own in caught if own.category is FallbackWarning]
    if is_captured and case.eager:
        assert reasons and all(case.eager in reason for reason in reasons), reasons
    elif is_captured:
        assert not reasons and not runs[0].ran, (reasons, runs[0].step)
    return runs
