"""The oracle for the trainer: a plain loop over models, and a helper that runs both."""

import copy
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from branchpar import Each, ParallelTrainer
from tests.loop import assert_close, on_cpu, section, seed, state_of

STEPS = 7  # Enough for warm-up, a first fused call, a recording and replays.
# With the default eps, Adam scales the rounding noise of a zero gradient up to a full step.
ADAM = partial(torch.optim.Adam, lr=0.02, eps=1e-3)
SGD = partial(torch.optim.SGD, lr=0.05, momentum=0.9)


def squared_error(model, x, y):
    return (model(x) - y).pow(2).mean()


def net(*between, width=4):
    return nn.Sequential(nn.Linear(4, width), *between, nn.Linear(width, 1))


def nets(count=3, between=lambda: nn.Tanh()):
    return [net(between()) for _ in range(count)]


class PlainTrainer:
    """What a user would write. Of branchpar, it only reads the values out of an ``Each``."""

    def __init__(self, models, optimizers, loss, clip_grad_norm=None, autocast=None, accumulate=1):
        self.models, self.optimizers = models, optimizers
        self.losses = list(loss) if isinstance(loss, Each) else [loss] * len(models)
        self.clip, self.autocast, self.accumulate = clip_grad_norm, autocast, accumulate
        self.active, self.calls = [True] * len(models), [0] * len(models)
        self.scalers = [
            torch.amp.GradScaler(self.device_of(i).type, enabled=autocast is torch.float16)
            for i in range(len(models))
        ]

    def device_of(self, index):
        return next(self.models[index].parameters()).device

    def loss_of(self, index, args):
        model, loss, device = self.models[index], self.losses[index], self.device_of(index)
        own = [value[index] if isinstance(value, Each) else value for value in args]
        own = tree_map_only(Tensor, lambda x: x.to(device, copy=True), own)
        with torch.autocast(device.type, self.autocast, enabled=self.autocast is not None):
            result = (
                loss(model(own[0]), own[1]) if isinstance(loss, nn.Module) else loss(model, *own)
            )
        return result if isinstance(result, tuple) else (result, None)

    def step_one(self, index, args):
        optimizer, scaler, found = self.optimizers[index], self.scalers[index], []
        parameters = [p for group in optimizer.param_groups for p in group["params"]]

        def closure():
            if self.calls[index] % self.accumulate == 0:
                optimizer.zero_grad()
            loss, extra = self.loss_of(index, args)
            found.append(tree_map_only(Tensor, lambda x: x.detach().clone(), (loss, extra)))
            scaler.scale(loss / self.accumulate).backward()
            return loss

        if isinstance(optimizer, torch.optim.LBFGS):
            optimizer.step(closure)
            return found[0]
        closure()
        self.calls[index] += 1
        if self.calls[index] % self.accumulate == 0:
            scaler.unscale_(optimizer)
            if self.clip is not None:
                nn.utils.clip_grad_norm_(parameters, self.clip)
            scaler.step(optimizer)
            scaler.update()
        return found[0]

    def step(self, *args):
        found = [
            self.step_one(index, args) if is_active else (torch.tensor(torch.nan), None)
            for index, is_active in enumerate(self.active)
        ]
        losses, extras = torch.stack([loss.cpu() for loss, _ in found]), [e for _, e in found]
        return losses if all(extra is None for extra in extras) else (losses, Each(extras))


class Both:
    """A trainer, and the plain loop on copies of its models."""

    def __init__(self, models, devices, optimizer=ADAM, loss=squared_error, static=True, **options):
        self.devices = devices if isinstance(devices, list) else [devices] * len(models)
        makers = optimizer if isinstance(optimizer, list) else [optimizer] * len(models)
        sides = []
        for own in (models, copy.deepcopy(models)):
            own = [model.to(device) for model, device in zip(own, self.devices, strict=True)]
            pairs = zip(makers, own, strict=True)
            sides.append((own, [make(list(model.parameters())) for make, model in pairs]))
        self.trainer = ParallelTrainer(*sides[0], loss, static=static, **options)
        self.plain = PlainTrainer(*sides[1], loss, **options)
        self.dtype = next(models[0].parameters()).dtype
        self.calls = 0

    @property
    def sides(self):
        return self.trainer, self.plain

    def batch(self, size=5):
        x, y = torch.randn(size, 4), torch.randn(len(self.devices), size, 1)
        return x.to(self.devices[0], self.dtype), Each(y.to(self.devices[0], self.dtype))

    def run(self, steps=STEPS, batch=None, after=lambda side, call: None, **tolerances):
        """Compare at the end, so that a result which a later call overwrites is found too."""
        results, calls = ([], []), range(self.calls, self.calls + steps)
        for side, found in zip(self.sides, results, strict=True):
            for call in calls:
                seed(call)
                result = side.step(*(batch(call) if batch else self.batch()))
                found.append((result[0], list(result[1])) if isinstance(result, tuple) else result)
                after(side, call)
        self.calls += steps
        exact = self.dtype is torch.float64
        default = {"rtol": 1e-9, "atol": 1e-11} if exact else {"rtol": 1e-4, "atol": 1e-5}
        tolerances = default | {"equal_nan": True} | tolerances
        assert_close(*map(_plain_data, results), **tolerances)
        self.assert_same_state(**tolerances)
        return self

    def assert_same_state(self, **tolerances):
        assert_close(*([state_of(m) for m in side.models] for side in self.sides), **tolerances)
        for ours, theirs in zip(*(side.optimizers for side in self.sides), strict=True):
            ours, theirs = ours.state_dict(), theirs.state_dict()
            assert ours["param_groups"] == theirs["param_groups"]
            assert_close(ours["state"], theirs["state"], **tolerances)

    def change(self, function):
        for side in self.sides:
            torch.manual_seed(1)
            function(side)
        return self

    def column(self, name):
        return [row[name] for row in section(self.trainer)["branches"]]

    @property
    def runs_as(self):
        return self.column("runs_as")

    @property
    def notes(self):
        return " ".join(section(self.trainer)["notes"])


def _plain_data(results):
    return on_cpu([r if isinstance(r, tuple) else (r,) for r in results])


def alone(device):
    """How a model runs that is not fused."""
    return "eager" if torch.device(device).type == "cpu" else "replay"
