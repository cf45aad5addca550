"""``CapturedStep`` against the same step, called plainly on a plain loop."""

import copy
import warnings
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW, lr_scheduler

from branchpar import CapturedStep, Each, FallbackWarning
from tests.loop import Apply, Unseen, assert_close, mlp, pair, runs_as, section, seed, state_of

replays = pytest.mark.accelerators(1)
PLAIN_SGD = partial(SGD, lr=0.1)


class Run:
    """A model, its optimizer and its step. ``ran`` counts the calls that ran Python."""

    def __init__(self, model, make_optimizer, body, captured):
        self.model, self.ran = model, Unseen()
        self.optimizer = make_optimizer(list(model.parameters()))
        ran, optimizer = self.ran, self.optimizer

        def step(*args):
            ran.append(1)
            return body(model, optimizer, *args)

        self.step = CapturedStep(step, [optimizer]) if captured else step


def usual(model, optimizer, x):
    optimizer.zero_grad()
    loss = nn.MSELoss()(model(x), x[:, :1])
    loss.backward()
    optimizer.step()
    return loss


def runs(device, make_optimizer=PLAIN_SGD, body=usual, branches=None, **options):
    """Return a captured run on ParallelBranches, and a plain one on a loop."""
    branches = branches or [mlp(nn.Dropout()), mlp(nn.BatchNorm1d(4, affine=False))]
    ends = nn.Linear(4, 4), nn.Linear(4 * len(branches), 1)
    made = []
    for middle, captured in zip(
        pair(branches, device, "cat", **options), (True, False), strict=True
    ):
        trunk, head = (copy.deepcopy(end).to(device) for end in ends)
        made.append(Run(nn.Sequential(trunk, middle, head), make_optimizer, body, captured))
    return made


def compare(
    both, device, calls=9, between=lambda run, call: None, size=lambda call: 6, **tolerances
):
    results = []
    for run in both:
        results.append([])
        for call in range(calls):
            seed(call)
            results[-1].append(run.step(torch.randn(size(call), 4).to(run.model[0].weight)))
            between(run, call)
    tolerances = tolerances or {"rtol": 1e-4, "atol": 1e-5}
    assert_close(*results, **tolerances)
    assert_close(*(state_of(run.model) for run in both), **tolerances)
    ours, theirs = (run.optimizer.state_dict() for run in both)
    assert ours["param_groups"] == theirs["param_groups"]
    assert_close(ours["state"], theirs["state"], **tolerances)


def assert_replays(both, device):
    both[0].ran.clear()
    compare(both, device, calls=1)
    assert not both[0].ran


def in_groups(kind, **settings):
    return lambda p: kind(
        [{"params": p[:3], "lr": 0.03, "weight_decay": 0}, {"params": p[3:]}], **settings
    )


# With the default eps, Adam scales the rounding noise of a zero gradient up to a full step.
OPTIMIZERS = {
    "sgd": PLAIN_SGD,
    "sgd momentum": partial(SGD, lr=0.1, momentum=0.9, dampening=0.2, weight_decay=0.1),
    "sgd nesterov": partial(SGD, lr=0.01, momentum=0.9, nesterov=True, weight_decay=0.1),
    "sgd maximize": partial(SGD, lr=0.001, maximize=True),
    "adam": partial(Adam, lr=0.01, eps=1e-3),
    "adam amsgrad": in_groups(Adam, eps=1e-3, amsgrad=True, weight_decay=0.1, betas=(0.5, 0.6)),
    "adamw": in_groups(AdamW, lr=0.01, eps=1e-3, weight_decay=0.5, maximize=True),
    "adam fused": partial(Adam, lr=0.01, eps=1e-3, fused=True),
    "rmsprop": partial(torch.optim.RMSprop, eps=1e-3, momentum=0.5),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers(device, name, dtype):
    both = runs(device, OPTIMIZERS[name])
    for run in both:
        run.model.to(dtype)
    # Fused Adam holds its step count in float32, and rounds its corrections accordingly.
    exact = dtype is torch.float64 and name != "adam fused"
    compare(both, device, calls=18, **({"rtol": 1e-10, "atol": 1e-12} if exact else {}))
    if device.type != "cpu":
        assert_replays(both, device)


@replays
@pytest.mark.parametrize("name", ["sgd momentum", "adam", "adamw", "rmsprop"])
@pytest.mark.parametrize("schedule", ["step", "one cycle", "by hand"])
def test_new_settings_need_no_new_recording(device, name, schedule):
    both = runs(device, OPTIMIZERS[name])
    makers = {
        "step": partial(lr_scheduler.StepLR, step_size=2, gamma=0.5),
        "one cycle": partial(lr_scheduler.OneCycleLR, max_lr=0.05, total_steps=20),
    }
    schedulers = {run: makers[schedule](run.optimizer) for run in both if schedule in makers}

    def between(run, call):
        if schedulers:
            schedulers[run].step()
        elif call > 6:
            for group in run.optimizer.param_groups:
                changes = {"lr": 0.1 / call, "momentum": 1 / call, "betas": (1 / call, 0.9)}
                group.update({key: value for key, value in changes.items() if key in group})

    compare(both, device, calls=12, between=between)
    assert len(both[0].ran) <= 6
    stock = OPTIMIZERS[name](list(both[0].model.parameters()))
    stock.load_state_dict(both[0].optimizer.state_dict())
    stock.step()


@replays
@pytest.mark.parametrize("name", ["adam", "adam amsgrad", "adamw"])
def test_in_double_precision(device, name):
    both = runs(device, OPTIMIZERS[name])
    for run in both:
        run.model.double()
    compare(both, device, rtol=1e-10, atol=1e-12)
    assert_replays(both, device)


def zero_last(model, optimizer, x):
    model(x).pow(2).mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def zero_in_place(model, optimizer, x):
    optimizer.zero_grad(set_to_none=False)
    model(x).pow(2).mean().backward()
    optimizer.step()


def clipped(model, optimizer, x):
    optimizer.zero_grad()
    model(x).pow(2).mean().backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    return {"norm": norm, "after": model[0].weight.detach().sum(), "label": None}


def twice(model, optimizer, x):
    return usual(model, optimizer, x), usual(model, optimizer, 2 * x)


def inference(model, optimizer, x):
    with torch.no_grad():
        return model(x)


def penalised(model, optimizer, x):
    optimizer.zero_grad()
    x = x.detach().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    slope.pow(2).mean().backward()
    optimizer.step()


@replays
@pytest.mark.parametrize("body", [zero_last, zero_in_place, clipped, twice, inference, penalised])
@pytest.mark.parametrize("name", ["adam", "rmsprop"])
def test_shapes_of_step(device, body, name):
    both = runs(device, OPTIMIZERS[name], body)
    compare(both, device)
    assert_replays(both, device)


@replays
def test_accumulation_with_the_update_outside(device):
    def between(run, call):
        if call % 3 == 2:
            run.optimizer.step()
            run.optimizer.zero_grad()

    both = runs(device, body=lambda model, _, x: model(x).pow(2).mean().backward())
    compare(both, device, calls=21, between=between)
    assert_replays(both, device)


@replays
def test_a_smaller_last_batch(device):
    both = runs(device, OPTIMIZERS["adam fused"], branches=[mlp(), mlp()])
    compare(both, device, calls=21, size=lambda call: 1 if call % 3 == 2 else 6)
    assert section(both[0].step)["headline"] == "replay, 2 recordings"


def reload_optimizer(run):
    state = copy.deepcopy(run.optimizer.state_dict())
    for entry in state["state"].values():
        entry["exp_avg"] *= 2
    run.optimizer.load_state_dict(state)


CHANGES = {
    "eval": lambda run: run.model.eval(),
    "rate": lambda run: setattr(run.model[1][0][1], "p", 0.1),
    "frozen": lambda run: run.model[0].requires_grad_(False),
    "weights": lambda run: run.model[0].load_state_dict(
        {k: 2 * v for k, v in run.model[0].state_dict().items()}
    ),
    "optimizer state": reload_optimizer,
    "cleared state": lambda run: run.optimizer.state.clear(),
    "one step count": lambda run: run.optimizer.state[run.model[0].bias]["step"].add_(5),
    "weight decay": lambda run: run.optimizer.param_groups[0].update(weight_decay=0.5),
    "optimizer hook": lambda run: run.optimizer.register_step_post_hook(
        lambda *_: run.model[0].bias.data.mul_(0.5)
    ),
    "outer step": lambda run: run.optimizer.step(),
    "moved": lambda run: run.model.double().float(),
}


@replays
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_takes_effect_on_the_next_call(device, change):
    both = runs(device, OPTIMIZERS["adam"])
    compare(both, device, calls=13, between=lambda run, call: call == 6 and CHANGES[change](run))
    assert_replays(both, device)


@replays
def test_an_old_loss_does_not_break_the_capture(device):
    both = runs(device)
    kept = []
    for run in both:
        torch.manual_seed(0)
        kept.append(usual(run.model, run.optimizer, torch.randn(6, 4).to(device)))
    compare(both, device)
    assert_replays(both, device)
    assert runs_as(both[0].model) == ["replay", "replay"]


@replays
def test_an_optimizer_that_was_not_listed_is_found(device):
    both = runs(device, OPTIMIZERS["adam"])
    both[0].step = CapturedStep(both[0].step.step)
    compare(
        both, device, between=lambda run, call: run.optimizer.param_groups[0].update(lr=call / 99)
    )
    assert_replays(both, device)


@replays
def test_a_write_to_an_argument_reaches_the_caller(device):
    step = CapturedStep(lambda state, x: state.add_(x).sum())
    state, one = torch.zeros(2, device=device), torch.ones(2, device=device)
    assert [step(state, one).item() for _ in range(9)] == list(range(2, 20, 2))
    assert section(step)["headline"] == "replay, 1 recording"

    step = CapturedStep(lambda first, second: first.add_(1).sum() + second.sum())
    with pytest.warns(FallbackWarning, match="share memory"):
        assert [step(state.zero_(), state[:]).item() for _ in range(9)] == [4] * 9


@replays
def test_a_parameter_outside_any_module(device):
    weight = torch.zeros(1, device=device, requires_grad=True)
    step = CapturedStep(lambda x: (weight * x).sum().backward())
    for call in range(1, 12):
        step(torch.ones(1, device=device))
        assert weight.grad.item() == call
    assert section(step)["headline"] == "replay, 1 recording"


def logs(model, optimizer, x):
    return usual(model, optimizer, x).item()


def with_closure(model, optimizer, x):
    optimizer.zero_grad()
    return optimizer.step(lambda: model(x).pow(2).mean().backward())


def sets_the_rate(model, optimizer, x):
    optimizer.param_groups[0]["lr"] *= 0.9
    return usual(model, optimizer, x)


def counts(model, optimizer, x):
    model.calls = getattr(model, "calls", 0) + 1
    return usual(model, optimizer, x) * model.calls


@replays
@pytest.mark.parametrize(
    ("body", "message"),
    [
        (logs, r"Tensor.item\(\) at test_captured_step.py:\d+ waits"),
        (with_closure, "takes a closure"),
        (sets_the_rate, "changes an optimizer's settings"),
        (counts, "changes Sequential.calls"),
        (lambda model, _, x: model(x), "needs a backward later"),
        (lambda model, optimizer, x: (usual(model, optimizer, x), model[0](x)), "backward later"),
    ],
)
def test_a_step_that_cannot_be_replayed_runs_eagerly(device, body, message):
    both = runs(device, body=body)
    with pytest.warns(FallbackWarning, match=message) as caught:
        compare(both, device)
    assert [warning.category for warning in caught].count(FallbackWarning) == 1
    assert section(both[0].step)["headline"] == "eager"


@replays
def test_a_scheduler_inside_is_found_before_it_changes_anything(device):
    schedulers = {}

    def body(model, optimizer, x):
        usual(model, optimizer, x)
        schedulers[optimizer].step()

    both = runs(device, body=body)
    schedulers.update({run.optimizer: lr_scheduler.StepLR(run.optimizer, 7) for run in both})
    with pytest.warns(FallbackWarning, match="steps a scheduler"):
        compare(both, device)


@replays
@pytest.mark.parametrize("on", ["module", "parameter"])
def test_a_hook_that_is_added_later_fires(device, on):
    def between(run, call):
        if call == 6 and on == "module":
            run.model[0].register_forward_hook(lambda _, x, y: 2 * y)
        elif call == 6:
            run.model[0].weight.register_hook(lambda gradient: 2 * gradient)

    compare(both := runs(device), device, calls=12, between=between)
    assert_replays(both, device)


@replays
def test_static_modules_keep_their_replay_in_an_eager_step(device):
    both = runs(device, body=logs, static=True)
    with pytest.warns(FallbackWarning):
        compare(both, device)
    assert runs_as(both[0].model) == ["replay", "replay"]


@replays
@pytest.mark.parametrize(
    "options", [{"static": True}, {"strategy": "threads"}, {"strategy": "streams"}]
)
def test_any_strategy_can_be_captured(device, options):
    both = runs(device, **options)
    compare(both, device, calls=18)
    assert_replays(both, device)


@replays
def test_a_step_that_trains_on_the_cpu_too_runs_eagerly(device):
    both = runs(device, static=True)
    both[0].model[1].place([device, "cpu"])
    both[1].model[1][1].cpu()
    both[1].model[1].devices = [device, "cpu"]
    with pytest.warns(FallbackWarning, match="between the CPU and the GPU|works on the CPU"):
        compare(both, device)
    assert runs_as(both[0].model)[0] == "replay"


@replays
@pytest.mark.parametrize("changes_at", [3, 4, 9])
def test_a_weight_annealed_in_a_closure(device, changes_at):
    weight = [1.0]
    step = CapturedStep(lambda x: x * weight[0])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for call in range(1, 20):
            weight[0] = 1.0 if call < changes_at else float(call)
            result = step(torch.ones(1, device=device)).item()
            assert result == weight[0]
    (warning,) = caught
    assert "weight[0] changes between nearly all calls" in str(warning.message)
    assert warning.filename == __file__


@replays
@pytest.mark.parametrize("calls_before", range(5))
def test_an_error_leaves_the_step_usable(device, calls_before):
    errors = Unseen()

    def forward(self, x):
        if errors:
            raise errors.pop()
        return self.linear(x)

    both = runs(device, OPTIMIZERS["adam"], branches=[mlp(), Apply(forward)])
    compare(both, device, calls=calls_before)
    for run in both:
        errors.append(LookupError("on purpose"))
        with pytest.raises(LookupError, match="on purpose"):
            run.step(torch.ones(6, 4, device=device))
    compare(both, device)
    assert_replays(both, device)


def test_on_the_cpu_it_calls_the_step():
    both = runs("cpu")
    compare(both, "cpu", rtol=0, atol=1e-6)
    assert len(both[0].ran) == 9
    assert section(both[0].step)["headline"] == "eager"


def test_bad_arguments():
    optimizer = SGD(mlp().parameters(), 0.1)
    assert CapturedStep(print, optimizer).optimizers == (optimizer,)
    with pytest.raises(TypeError, match="not int"):
        CapturedStep(1)
    with pytest.raises(TypeError, match="StepLR, which is no optimizer"):
        CapturedStep(print, [lr_scheduler.StepLR(optimizer, 1)])


@replays
def test_gradients_that_share_a_storage(device):
    def update(model, optimizer):
        optimizer.step()
        optimizer.zero_grad()

    both = runs(device, body=update, static=True)
    for run in both:
        for call in range(12):
            seed(call)
            run.model(torch.randn(6, 4).to(device)).pow(2).mean().backward()
            run.step()
    assert_close(*(state_of(run.model) for run in both))
    assert len(both[0].ran) < 6


@replays
def test_a_step_that_was_patched_onto_the_optimizer(device):
    def clipping(parameters):
        optimizer = PLAIN_SGD(parameters)
        optimizer.step = lambda: (nn.utils.clip_grad_value_(parameters, 0.01), SGD.step(optimizer))
        return optimizer

    both = runs(device, clipping)
    compare(both, device)
    assert_replays(both, device)


@replays
@pytest.mark.parametrize("route", ["argument", "attribute"])
def test_a_module_that_is_never_called_is_guarded(device, route):
    holder = SimpleNamespace(model=Apply(lambda self, x: x * self.scale, scale=1.0))
    x = torch.ones(1, device=device)
    if route == "argument":
        step = partial(CapturedStep(lambda model, x: model.forward(x)), holder.model)
    else:
        step = CapturedStep(lambda x: holder.model.forward(x))
    assert [step(x).item() for _ in range(7)] == [1] * 7
    holder.model.scale = 2.0
    assert step(x).item() == 2


@replays
def test_each_passes_through(device):
    model, _ = pair([nn.Tanh(), nn.Sigmoid()], device)
    step = CapturedStep(model)
    for x in torch.randn(7, 2, 3).to(device):
        assert_close(step(Each(list(x))), (x[0].tanh(), x[1].sigmoid()))
    assert section(step)["headline"] == "replay, 1 recording"


@replays
def test_changes_to_arguments_reach_the_caller(device):
    step = CapturedStep(lambda state: state.update(total=state["total"] + 1))
    state = {"total": torch.zeros(1, device=device)}
    for _ in range(9):
        step(state)
    assert state["total"].item() == 9 and section(step)["headline"] == "replay, 1 recording"

    step, states = CapturedStep(lambda own: own.update(new=own["total"] + 1)), []
    with pytest.warns(FallbackWarning, match="changes a container"):
        for _ in range(9):
            states.append(dict(state))
            step(states[-1])
    assert [own["new"].item() for own in states] == [10] * 9

    step = CapturedStep(lambda x: x.pow(2).sum().backward())
    x = torch.ones(1, device=device, requires_grad=True)
    with pytest.warns(FallbackWarning, match="an argument needs a gradient"):
        for _ in range(9):
            step(x)
    assert x.grad.item() == 18
