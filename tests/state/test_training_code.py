"""Training steps as people write them give the loop's weights, on the fast path or off it."""

import copy
import dataclasses
import gc
import itertools
import sys
import warnings
import weakref
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from branchpar import (
    CapturedStep,
    FallbackWarning,
    ParallelBranches,
    ParallelTrainer,
    parallelize,
    profile,
)
from tests.front_ends import ADAM, WARM, Pair, loss_of, train
from tests.loop import (
    Apply,
    assert_acts_alike,
    assert_close,
    mlp,
    pair,
    runs_as,
    section,
    seed,
    training,
)

pytestmark = pytest.mark.accelerators(1)


def plain(step, optimizers=()):
    return step


def compare(script, device, *, warns=None):
    """Run ``script(model, wrap, batches)`` with both wrappers, and compare all that it leaves."""
    first, outcomes, steps = mlp().to(device), [], []

    def captured(*args):
        steps.append(CapturedStep(*args))
        return steps[-1]

    for wrap in (captured, plain):
        seed(0)
        model, batches = copy.deepcopy(first), torch.randn(32, 6, 4).to(device)
        is_warned = warns and wrap is captured
        with pytest.warns(FallbackWarning, match=warns) if is_warned else nullcontext():
            outcomes.append((script(model, wrap, batches), dict(model.state_dict())))
    assert_close(*outcomes, rtol=1e-4, atol=1e-5)
    assert all(section(step)["headline"].startswith("replay") != bool(warns) for step in steps)
    return outcomes[0][0]


def updates_of(optimizer):
    return int(next(iter(optimizer.state_dict()["state"].values()))["step"])


@pytest.mark.parametrize("is_inside", [True, False])
def test_accumulation_with_accelerate(device, is_inside):
    accelerate = pytest.importorskip("accelerate")

    def script(model, wrap, batches):
        accelerator = accelerate.Accelerator(gradient_accumulation_steps=4, device_placement=False)
        model, optimizer = accelerator.prepare(model, ADAM(model.parameters()))

        def work(x):
            with accelerator.accumulate(model) if is_inside else nullcontext():
                accelerator.backward(loss := loss_of(model, x))
                optimizer.step()
                optimizer.zero_grad()
            return loss.detach()

        step, losses = wrap(work, optimizer.optimizer), []
        for x in batches:
            with nullcontext() if is_inside else accelerator.accumulate(model):
                losses.append(step(x))
        return losses, updates_of(optimizer)

    warns = r"changes accelerator\.step .*called at test_training_code" if is_inside else None
    assert compare(script, device, warns=warns)[1] == 8


@pytest.mark.filterwarnings("ignore:.*GPU available")
def test_a_step_with_fabric(device):
    lightning = pytest.importorskip("lightning")

    def script(model, wrap, batches):
        fabric = lightning.Fabric(accelerator="cuda" if device.type == "cuda" else "cpu", devices=1)
        model, optimizer = fabric.setup(model, ADAM(model.parameters()), move_to_device=False)

        def work(x):
            optimizer.zero_grad()
            fabric.backward(loss := loss_of(model, x))
            fabric.clip_gradients(model, optimizer, max_norm=0.5, error_if_nonfinite=False)
            optimizer.step()
            return loss.detach()

        return list(map(wrap(work, optimizer.optimizer), batches)), updates_of(optimizer)

    assert compare(script, device)[1] == 32


class Meter:
    def __init__(self):
        self.total, self.count = 0.0, 0

    def update(self, value, count):
        self.total += value * count
        self.count += count


class Trainer:
    def __init__(self, model, wrap, meters_inside):
        self.model, self.optimizer = model, ADAM(model.parameters())
        self.config, self.meters_inside = SimpleNamespace(beta=1.0), meters_inside
        self.meters, self.steps, self.history = {"loss": Meter()}, 0, []
        self.step = wrap(self.train_step, self.optimizer)

    def train_step(self, x):
        loss = train(self.model, self.optimizer, x * self.config.beta)
        if self.meters_inside:
            self.meters["loss"].update(loss, len(x))
        return loss

    def fit(self, batches):
        for x in batches:
            self.config.beta = 0.5 ** (self.steps // 12)
            self.history.append(loss := self.step(x))
            self.steps += 1
            if not self.meters_inside:
                self.meters["loss"].update(loss, len(x))
        return vars(self.meters["loss"]), self.history


@pytest.mark.parametrize("meters_inside", [True, False])
def test_a_trainer_class_with_meters(device, meters_inside):
    warns = r"changes self\.meters\['loss'\]\.\w+ as it runs at test_training_code\.py:\d+"
    compare(
        lambda model, wrap, batches: Trainer(model, wrap, meters_inside).fit(batches),
        device,
        warns=warns if meters_inside else None,
    )


def test_a_counter_that_switches_the_loss(device):
    def script(model, wrap, batches):
        optimizer, count = ADAM(model.parameters()), 0

        def work(x):
            nonlocal count
            count += 1
            return train(model, optimizer, x if count < 20 else x.tanh())

        return list(map(wrap(work, optimizer), batches)), count

    compare(script, device, warns="it changes count as it runs at test_training_code")


def test_a_log_of_losses(device):
    def script(model, wrap, batches):
        optimizer, log = ADAM(model.parameters()), SimpleNamespace(losses=[])
        list(map(wrap(lambda x: log.losses.append(train(model, optimizer, x)), optimizer), batches))
        return log.losses

    assert len(compare(script, device, warns=r"it changes log\.losses as it runs")) == 32


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: itertools.cycle([1.0] * 20 + [2.0]).__next__, "uses the iterator"),
        (lambda: (1.0 + (n > 20) for n in range(99)).__next__, "uses the iterator"),
        (lambda: ([2.0] * 12 + [1.0] * 20).pop, "it changes draw"),
        (lambda: partial(np.random.default_rng(0).binomial, 1, 0.9), "it changes draw"),
    ],
)
def test_a_source_of_values_that_seldom_change(device, make, message):
    def script(model, wrap, batches):
        draw = make()
        return list(map(wrap(torch.no_grad()(lambda x: model(x) * draw())), batches))

    compare(script, device, warns=message)


def test_a_step_that_gives_back_its_argument(device):
    def script(model, wrap, batches):
        @torch.no_grad()
        def work(record):
            record["h"] = model(record["h"]) + 1
            return record, [record["inner"], SimpleHolder(record)]

        step, seen = wrap(work), []
        for x in batches[:WARM]:
            record = {"h": x, "inner": [x]}
            result, (inner, holder) = step(record)
            assert result is record and inner is record["inner"]
            seen.append((result["h"], holder.record["h"]))
        return seen

    compare(script, device)


class SimpleHolder:
    def __init__(self, record):
        self.record = record


@dataclasses.dataclass
class Batch:
    x: torch.Tensor


@pytest.mark.parametrize("where", ["a dataclass", "an object in a dataclass", "a tensor"])
def test_an_attribute_beside_an_arguments_contents(device, where):
    def script(model, wrap, batches):
        def work(batch):
            holder = batch.x if where == "a tensor" else batch
            scale = holder.extra.record if "object" in where else holder.extra
            return model(batch.x) * scale

        step, results = wrap(torch.no_grad()(work)), []
        for call, x in enumerate(batches[:20]):
            batch, scale = Batch(x), 1.0 + call // 10
            holder = x if where == "a tensor" else batch
            holder.extra = SimpleHolder(scale) if "object" in where else scale
            results.append(step(batch))
        return results

    compare(script, device, warns=None if where == "a dataclass" else r"it reads \w+\.extra")


def frame():
    return pytest.importorskip("pandas").DataFrame({"a": [1.0], "b": [2.0]})


# A setting, how the code reads it, and a change that looks like none.
SUBTLE = {
    "an empty dict": (dict, lambda c: c.get("scale", 1), lambda m: m.cfg.update(scale=3)),
    "2 to 2.0": (lambda: 2, lambda c: len(str(c)), lambda m: setattr(m, "cfg", 2.0)),
    "1 to True": (lambda: 1, lambda c: 1 + (c is True), lambda m: setattr(m, "cfg", True)),
    "0.0 to -0.0": (lambda: [0.0], lambda c: np.copysign(2, c[0]), lambda m: m.cfg.insert(0, -0.0)),
    "renamed columns": (
        frame,
        lambda c: float(c["a"].iloc[0]),
        lambda m: setattr(m.cfg, "columns", ["b", "a"]),
    ),
}


@pytest.mark.parametrize("kind", SUBTLE)
def test_a_change_that_looks_like_none(device, kind):
    make, read, change = SUBTLE[kind]

    def script(model, wrap, batches):
        # The array is never read, and so costs nothing.
        layer = Apply(lambda m, x: model(x) * read(m.cfg), cfg=make(), data=np.zeros(2**18))
        step = wrap(torch.no_grad()(layer))
        results = list(map(step, batches[:6]))
        change(layer)
        return results + list(map(step, batches[6:12]))

    compare(script, device)


def test_a_step_inside_a_step(device):
    def script(model, wrap, batches):
        scale = [1.0]
        inner = wrap(torch.no_grad()(lambda x: model(x) * scale[0]))
        outer, results = wrap(lambda x: inner(x) + 1), []
        for call, x in enumerate(batches[:14]):
            scale[0] = 1.0 + call // 7
            results += [outer(x), inner(x)]
        return results

    compare(script, device)


def test_a_trainer_inside_a_step(device):
    def script(model, wrap, batches):
        trainer = ParallelTrainer([model], ADAM, loss_of, accumulate=8)
        step = wrap(lambda x: trainer.step(x), trainer.optimizers)
        return list(map(step, batches))

    compare(script, device, warns="it changes trainer")


def test_a_function_among_the_arguments(device):
    def script(model, wrap, batches):
        scale, results = [1.0], []
        step, scaled = wrap(torch.no_grad()(lambda f, x: f(model(x)))), lambda x: x * scale[0]
        for call, x in enumerate(batches[:14]):
            scale[0] = 1.0 + call // 7
            results.append(step(scaled, x))
        return results

    compare(script, device)


CALLS = []


@pytest.mark.filterwarnings("ignore::branchpar.FallbackWarning")
def test_a_profile_leaves_arguments_and_globals_as_they_were(device):
    def forward(self, x, cache):
        CALLS.append(1)
        cache.rows = torch.cat([cache.rows, x.detach()])
        cache.stats.seen[0] += 1
        return self.linear(x) + cache.rows.mean()

    x = torch.ones(1, 4, device=device)
    cache = SimpleNamespace(rows=x, stats=SimpleHolder(None))
    cache.stats.seen = np.zeros(1)
    profile(Apply(forward).to(device), (x, cache), steps=1)
    assert cache.rows is x and cache.stats.seen[0] == 0 and not CALLS


@pytest.mark.gpus(1)
@pytest.mark.separate_gpus("the cap is the whole GPU's")
@pytest.mark.parametrize("cap", [1.3, 2.0, 2.6, 5.0])
@pytest.mark.parametrize("front_end", ["static", "captured"])
def test_under_a_memory_cap(device, front_end, cap):
    def run(is_fast):
        seed(0)
        stacks = [nn.Sequential(*(wide() for _ in range(6))) for _ in range(2)]
        is_static = is_fast and front_end == "static"
        model = ParallelBranches(stacks, device, merge="sum", static=is_static)
        optimizer = ADAM(model.parameters())
        step = partial(train, model, optimizer)
        step = CapturedStep(step, optimizer) if is_fast and not is_static else step
        sizes = [2**16] * 12 + [2**16 - 8] * 2  # The last batches are short.
        return [step(torch.randn(size, 64, device=device)).item() for size in sizes]

    def wide():
        return nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64))

    torch.cuda.init()
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    before, expected = torch.cuda.memory_reserved(device), run(False)
    limit = before + cap * (torch.cuda.max_memory_reserved(device) - before)
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info(device)[1], device)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert run(True) == pytest.approx(expected, rel=1e-3)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, device)
    is_refused = any("memory" in str(warning.message) for warning in caught)
    assert is_refused if cap < 2 else cap < 5 or not is_refused


def test_results_that_are_views_of_one_another(device):
    def script(model, wrap, batches):
        step = wrap(torch.no_grad()(lambda x: ((h := model(x)), h[1:, 0], h[0, 0].expand(3))))
        results = list(map(step, batches[:7]))
        return [(first.mul_(2), others) for first, *others in results]

    compare(script, device)


@pytest.mark.parametrize("options", [{"static": True}, {"strategy": "streams"}])
def test_a_write_to_an_output_that_another_views_is_not_lost(device, options):
    branch = Apply(lambda self, x: ((h := self.linear(x)), h[:, 0]))
    apart = Apply(lambda self, x: ((h := self.linear(x))[:, :2], h[:, 2:]))
    model, loop = pair([branch, apart], device, **options)
    assert_acts_alike(model, loop, training(device))
    outputs = model(torch.ones(3, 4, device=device, requires_grad=True))
    outputs[1][0].mul_(2)
    with pytest.raises(RuntimeError, match="is a view and is being modified inplace"):
        outputs[0][0].mul_(2)


def test_weights_in_numpys_memory_follow_a_fused_training():
    arrays, models = np.ones((3, 4, 4), np.float32), [mlp() for _ in range(3)]
    for model, array in zip(models, arrays, strict=True):
        model[0].weight = nn.Parameter(torch.from_numpy(array))
    trainer = ParallelTrainer(models, ADAM, loss_of, static=True)
    for _ in range(6):
        trainer.step(torch.randn(6, 4))
    assert runs_as(trainer) == ["fused"] * 3
    assert_close(torch.tensor(arrays), torch.stack([model[0].weight for model in models]))


def test_the_example_for_parallelize_leaves_no_trace(device):
    calls = []
    model = Pair(Apply(lambda self, x: calls.append(1) or x)).to(device)
    parallelize(model, (torch.ones(2, 4, device=device),), devices=[device, "meta"])
    assert not calls


def test_calls_that_cannot_be_watched_are_not_recorded(device):
    def script(model, wrap, batches):
        def work(x):
            return model(x) * scale[0]

        def at_a_prompt(*_):  # Python calls no hook while one is running.
            sys.setprofile(None)
            results.extend(map(step, batches[:6]))

        scale, results, step = [1.0], [], wrap(torch.no_grad()(work))
        sys.setprofile(at_a_prompt)
        len(scale)
        results.extend(map(step, batches[:4]))
        scale[0] = 2.0
        return results + list(map(step, batches[:6]))

    compare(script, device)


def test_a_step_that_sets_training_mode_after_each_evaluation(device):
    def script(model, wrap, batches):
        optimizer, losses = ADAM(model.parameters()), []
        step = wrap(lambda x: train(model.train(), optimizer, x), optimizer)
        for count in (6, 2, 2, 2, 2):
            model.eval()
            losses += map(step, batches[:count])
        return losses

    compare(script, device)


@pytest.mark.parametrize("has_cycle", [False, True])
def test_a_teacher_that_is_replaced_is_freed(device, has_cycle):
    model, holder, teachers = mlp().to(device), SimpleNamespace(), []
    step = CapturedStep(torch.no_grad()(lambda x: model(holder.teacher(x))))
    for _ in range(3):
        holder.teacher = copy.deepcopy(model)
        holder.teacher.describe = holder.teacher.extra_repr if has_cycle else None
        teachers.append(weakref.ref(holder.teacher))
        for x in torch.ones(5, 6, 4, device=device):
            step(x)
    gc.collect()
    assert [teacher() is None for teacher in teachers] == [True, True, False]
