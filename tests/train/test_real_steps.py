"""Training steps as people write them, inside ``CapturedStep`` and a static trainer."""

import copy
from collections import UserDict
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributions import Normal
from torch.optim import RMSprop

from branchpar import CapturedStep, Each, FallbackWarning, ParallelBranches
from tests.ensemble import Both, net, nets
from tests.front_ends import ADAM, is_capturing
from tests.loop import Apply, Unseen, assert_close, mlp, section, state_of

pytestmark = pytest.mark.accelerators(1)


class Steps:
    """``make(model, optimizer, note)`` returns a step. One copy is captured, and one is not."""

    def __init__(self, make, device, model=None, optimizer=ADAM):
        model, self.device, self.ran = (
            model or mlp(nn.BatchNorm1d(4, affine=False)),
            device,
            Unseen(),
        )
        self.models = [copy.deepcopy(model).to(device) for _ in range(2)]
        self.optimizers = [optimizer(own.parameters()) for own in self.models]
        notes = partial(self.ran.append, 1), lambda: None
        self.steps = list(map(make, self.models, self.optimizers, notes))
        self.steps[0] = CapturedStep(self.steps[0], self.optimizers[0])
        self.calls = 0

    def run(self, count, batch=None, **tolerances):
        """Compare after every call. Return the calls that ran the step's Python code."""
        in_python, tolerances = [], tolerances or {"rtol": 1e-4, "atol": 1e-5}
        for call in range(self.calls + 1, self.calls + count + 1):
            self.ran.clear()
            found = []
            for step, model, optimizer in zip(
                self.steps, self.models, self.optimizers, strict=True
            ):
                torch.manual_seed(call)
                result = step(batch(call) if batch else torch.randn(6, 4).to(self.device))
                state = state_of(model), optimizer.state_dict()["state"]
                found.append((result, *state, torch.rand(2), torch.rand(2, device=self.device)))
            assert_close(*found, equal_nan=True, **tolerances)
            in_python += [call] * len(self.ran)
        self.calls += count
        return in_python


def minimise(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


@pytest.mark.parametrize("fused", [False, True])
def test_a_miss_after_an_update_undoes_the_update(device, fused):
    def make(model, optimizer, note):
        def step(x):
            note()
            loss = minimise(optimizer, (model(x) * torch.rand_like(x) - 1).pow(2).mean())
            with torch.no_grad():
                return loss, model(x) if x.sum() < 50 else -x

        return step

    steps = Steps(make, device, optimizer=partial(ADAM, fused=fused))
    steps.run(9)
    assert steps.run(4, lambda call: torch.randn(6, 4).to(device) + 10 * (call == 10)) == [10]


def test_a_skipped_step_keeps_the_old_gradients(device):
    def make(model, optimizer, note):
        def step(x):
            note()
            loss = model(x).pow(2).mean() / x.std()
            return minimise(optimizer, loss) if loss.isfinite() else None

        return step

    steps = Steps(make, device, mlp())
    steps.run(9)
    assert steps.run(3, lambda call: torch.randn(6, 4).to(device) * (call != 10)) == [10]


def test_a_miss_undoes_what_was_added_to_the_gradients(device):
    def make(model, optimizer, note):
        def step(x):
            model(x).pow(2).mean().backward()
            return note() or bool(x.sum() > 50)

        return step

    steps = Steps(make, device)
    steps.run(9)
    assert steps.run(3, lambda call: torch.randn(6, 4).to(device) + 10 * (call == 10)) == [10]


def test_an_exception_while_recording_comes_after_the_work_before_it(device):
    def make(model, optimizer, note):
        def step(x):
            minimise(optimizer, model(x).pow(2).mean())
            try:
                Normal(x, x.sum() + 50)
            finally:
                model(x)

        return step

    steps = Steps(make, device)
    steps.run(4)
    for step in steps.steps:
        with pytest.raises(ValueError, match="Expected parameter scale"):
            step(torch.arange(-24.0, 0, device=device).view(6, 4))
    assert_close(*map(state_of, steps.models), rtol=1e-4, atol=1e-5)
    steps.run(4)


def test_a_capture_that_fails_after_a_read_is_undone(device):
    def make(model, optimizer, note):
        def step(x):
            minimise(optimizer, (model(x) * torch.rand(4).to(device)).pow(2).mean())
            if x.sum() < 50 and is_capturing():
                torch.rand(1, generator=torch.Generator())

        return step

    with pytest.warns(FallbackWarning, match="generator of its own"):
        Steps(make, device).run(7)


def test_a_read_after_an_eager_optimizer_is_refused(device):
    def make(model, optimizer, note):
        return lambda x: bool(minimise(optimizer, model(x).pow(2).mean()) > 9)

    with pytest.warns(FallbackWarning, match="after an eager step of RMSprop"):
        Steps(make, device, optimizer=partial(RMSprop, eps=1e-3)).run(7)


def scaled(device, scalers, *, clips=True, updates=True):
    def make(model, optimizer, note):
        scaler = torch.amp.GradScaler(device.type, init_scale=256.0, growth_interval=4)
        scalers.append(scaler)

        def step(x):
            note()
            optimizer.zero_grad()
            with torch.autocast(device.type, torch.float16):
                loss = (model(x).float() * x).pow(2).mean()
            scaler.scale(loss).backward()
            if clips:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            if updates:
                scaler.update()
            return loss.detach()

        return step

    return make


@pytest.mark.parametrize("clips", [False, True])
@pytest.mark.parametrize("optimizer", [ADAM, partial(ADAM, fused=True), partial(RMSprop, eps=0.1)])
def test_autocast_with_a_scaler_that_overflows_once(device, optimizer, clips):
    def batch(call):
        return torch.randn(6, 4).to(device) * (1e30 if call == 10 else 1)

    scalers, tolerances = [], {"rtol": 2e-2, "atol": 2e-3}
    steps = Steps(scaled(device, scalers, clips=clips), device, mlp(), optimizer)
    steps.run(9, **tolerances)
    assert steps.run(5, batch, **tolerances) == [10]
    for scaler in scalers:
        scaler.set_growth_factor(3.0)
    steps.run(6, **tolerances)
    assert scalers[0].state_dict() == scalers[1].state_dict()


def test_a_scaler_that_is_updated_outside(device):
    scalers = []
    steps = Steps(scaled(device, scalers, updates=False), device, mlp())
    with pytest.warns(FallbackWarning, match="GradScaler, whose step and update"):
        for _ in range(8):
            steps.run(1, rtol=2e-2, atol=2e-3)
            for scaler in scalers:
                scaler.update()


class Tokens(UserDict):
    """Like a tokeniser's output, it moves in place."""

    def to(self, device):
        self.data = {name: value.to(device) for name, value in self.data.items()}
        return self


MOVES = {
    "to": lambda batch, device: (batch["x"].to(device), batch["y"].to(device, non_blocking=True)),
    "in place": lambda batch, device: tuple(batch.to(device).values()),
    "prepared": lambda batch, device: ((batch["x"] / 2).to(device), batch["y"][:, :1].to(device)),
    "cast": lambda batch, device: [
        own.double().to(device, torch.float32) for own in batch.values()
    ],
}


@pytest.mark.parametrize("move", MOVES)
def test_a_batch_that_is_moved_inside(device, move):
    def make(model, optimizer, note):
        def step(batch):
            x, y = note() or MOVES[move](batch, device)
            return minimise(optimizer, (model(x) - y).pow(2).mean()), batch["y"]

        return step

    def batch(call):
        given.append(Tokens(x=torch.randn(6, 4), y=torch.randn(6, 4)))
        return given[-1]

    given, steps = [], Steps(make, device)
    steps.run(6, batch)
    assert steps.run(3, batch) == []
    assert_close([dict(own) for own in given[::2]], [dict(own) for own in given[1::2]])


@pytest.mark.gpus(1)
@pytest.mark.parametrize("pins", ["before", "inside"])
def test_a_pinned_batch_may_be_refilled_while_the_gpu_lags(device, pins):
    x = torch.empty(4).pin_memory() if pins == "before" else torch.empty(4)
    step = CapturedStep(
        lambda x: (x.pin_memory() if pins == "inside" else x).to(device) * 2,
    )
    found = []
    for call in range(9):
        torch.cuda._sleep(10_000_000)
        found.append(step(x.fill_(call)))
    assert torch.stack(found)[:, 0].tolist() == list(range(0, 18, 2))
    assert section(step)["headline"] == "replay, 1 recording"


def test_values_of_a_batch_on_the_cpu_that_python_reads(device):
    step = CapturedStep(lambda x: torch.ones(1, device=device) * (x.tolist()[0] > 6))
    with pytest.warns(FallbackWarning, match=r"Tensor.tolist\(\)"):
        assert [step(torch.tensor([n])).item() for n in range(9)] == [0] * 7 + [1] * 2


def test_gradients_outlast_the_replay_of_another_kind_of_call(device):
    def make(model, optimizer, note):
        def step(x):
            if len(x) == 9:
                return model(x).detach()
            model(x).pow(2).mean().backward()
            if len(x) % 2:
                optimizer.step()
                optimizer.zero_grad()

        return lambda x: note() or step(x)

    def batch(call):
        return torch.randn([9, 2, 9, 4, 3, 6, 5][call % 7], 4).to(device)

    steps = Steps(make, device)
    steps.run(56, batch)
    assert steps.run(7, batch) == []


@pytest.mark.real_devices
@pytest.mark.filterwarnings("error:Using `torch.compile")
def test_a_compiled_submodule(device):
    def make(model, optimizer, note):
        model[0].compile(backend="aot_eager")
        last = torch.compile(model[2], fullgraph=True)
        return lambda x: note() or minimise(optimizer, last(model[1](model[0](x))).pow(2).mean())

    steps = Steps(make, device, mlp())
    steps.run(6)
    assert steps.run(3) == []


@pytest.mark.gpus(1)
def test_a_model_of_transformers_with_its_own_batch_and_output(device):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=1)

    def make(model, optimizer, note):
        def step(batch):
            output = note() or model(**batch.to(device), labels=batch["input_ids"])
            minimise(optimizer, output.loss)
            return output

        return step

    def batch(call):
        mask = (torch.arange(5) < 4 + call % 2).long().expand(2, 5)
        return transformers.BatchEncoding(
            {"input_ids": torch.randint(9, (2, 5)), "attention_mask": mask}
        )

    steps = Steps(make, device, transformers.GPT2LMHeadModel(config))
    for call in range(9):
        steps.ran.clear()
        found = [torch.manual_seed(call) and step(batch(call)) for step in steps.steps]
        assert type(found[0]) is type(found[1])
        parts = [(own.loss, own.logits, own.past_key_values.layers[0].keys) for own in found]
        assert_close(*parts, rtol=1e-3, atol=1e-4)
    assert not steps.ran


@pytest.mark.parametrize("count", [1, 3])
def test_static_branches_inside_a_static_trainer(device, count):
    models = [net(ParallelBranches([mlp(), mlp()], merge="sum", static=True)) for _ in range(count)]
    both = Both(models, device)
    for model in both.plain.models:
        model[1] = ParallelBranches(list(model[1]), merge="sum")
    assert both.run(8).runs_as == ["replay" if count == 1 else "fused"] * count


def test_a_miss_in_one_model_leaves_the_others_replayed(device):
    def guarded():
        return Apply(lambda self, x: ran.append(1) or (self.linear(x) if x.sum() < 50 else x.sin()))

    def batch(call):
        x = torch.randn(5, 5, 4)
        x[3] += 10 * (call == 11)
        return Each(x.abs().to(device)), torch.randn(5, 1).to(device)

    ran, models = (
        Unseen(),
        [*nets(2), net(width=2), *(nn.Sequential(guarded(), net()) for _ in "ab")],
    )
    both = Both(models, device, clip_grad_norm=1.0).run(11, batch)
    ran.clear()
    both.run(1, batch)
    assert len(ran) == 2 + 1  # The plain loop's two, and the one that missed.
    assert both.runs_as == ["fused"] * 2 + ["replay"] * 3
    assert "graphs of its own" in both.notes


def test_a_trainer_with_reads_accumulates_evaluates_and_predicts(device):
    models = nets(2, lambda: Apply(lambda self, x: self.linear(x) if x.sum() < 99 else x))
    both = Both(models, device, accumulate=2).run(24)
    assert both.runs_as == ["replay"] * 2
    for _ in range(10):
        x, y = both.batch()
        outputs = [model(x).detach() for model in both.plain.models]
        assert_close(list(both.trainer.predict(x)), outputs, rtol=1e-4, atol=1e-5)
        losses = torch.stack([(o - own).pow(2).mean() for o, own in zip(outputs, y, strict=True)])
        assert_close(both.trainer.evaluate(x, y), losses, rtol=1e-4, atol=1e-5)
    both.run(4)


def test_gradients_are_attached_again_after_an_eager_call(device):
    def make(model, optimizer, note):
        return lambda x: optimizer.zero_grad() or model(x).sin().mean().backward()

    sizes = [5] * 6 + [5, 6] * 6 + [3, 6, 2, 5]
    Steps(make, device).run(len(sizes), lambda call: torch.randn(sizes[call - 1], 4).to(device))


@pytest.mark.parametrize("optimizer", [ADAM, partial(RMSprop, eps=0.1)])
def test_a_step_that_uses_and_returns_the_previous_gradient(device, optimizer):
    def make(model, optimizer, note):
        def step(x):
            old = model[0].weight.grad
            minimise(optimizer, model(x).pow(2).mean())
            return None if old is None else (old, old * model[0].weight.grad)

        return step

    steps = Steps(make, device, mlp(), optimizer)
    steps.run(18, lambda call: torch.randn(5 + call % 2, 4).to(device))


def now_and_then(device):
    """Batches whose sum is large on every fourth call, once the usual path has been recorded."""
    return lambda call: torch.randn(6, 4).to(device) + 10 * (call > 7 and call % 4 == 0)


@pytest.mark.filterwarnings("ignore:.*changes scheduler.last_epoch")
def test_a_scheduler_on_a_later_path_takes_every_step(device):
    def make(model, optimizer, note):
        schedulers.append(scheduler := torch.optim.lr_scheduler.StepLR(optimizer, 4))

        def step(x):
            is_last = bool(x.sum() > 50)
            minimise(optimizer, model(x).pow(2).mean())
            return scheduler.step() if is_last else None

        return step

    schedulers = []
    Steps(make, device).run(40, now_and_then(device))
    assert schedulers[0].last_epoch == schedulers[1].last_epoch == 9


def test_a_module_on_a_later_path_is_guarded(device):
    def make(model, optimizer, note):
        parts.append(own := Unseen([nn.LeakyReLU()]))
        return lambda x: model(own[0](x - 10) if x.sum() > 50 else x).detach()

    parts = []
    steps = Steps(make, device)
    steps.run(44, now_and_then(device))
    for own in parts:
        own[0].negative_slope = 0.5
    steps.run(4, now_and_then(device))


def test_a_step_under_inference_mode(device):
    model = mlp(Apply(lambda self, x: self.linear(x) if x.sum() < 99 else x)).to(device)
    step = CapturedStep(model)
    with torch.inference_mode():
        for x in torch.randn(7, 3, 4).to(device):
            assert_close(step(x), model(x))
    assert section(step)["headline"] == "replay, 1 recording"


def test_a_tensor_beside_the_fields_of_a_dataclass_is_the_callers(device):
    @dataclass
    class Output:
        logits: torch.Tensor

        def __post_init__(self):
            self.probabilities = self.logits.sigmoid()

    step, batches = CapturedStep(lambda x: Output(2 * x)), torch.randn(7, 3).to(device)
    assert_close(
        [own.probabilities for own in list(map(step, batches))], list((2 * batches).sigmoid())
    )
