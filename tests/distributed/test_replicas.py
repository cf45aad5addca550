"""``CapturedStep`` under ``DistributedDataParallel``, in a group of one process."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from branchpar import CapturedStep, FallbackWarning, ParallelBranches
from tests.loop import CALLS, Apply, Unseen, assert_close, mlp, section, seed, state_of
from tests.replicas import (
    Case,
    Run,
    assert_acts_as_the_loop,
    in_checkpoint,
    models,
    only_backward,
    own_hook,
    usual,
)

pytestmark = pytest.mark.accelerators(1)


def assert_reduces(run, x):
    """An eager backward has to reach the reducer's hooks, which a capture must leave in place."""
    calls = []
    run.wrapped.register_comm_hook(None, lambda _, bucket: calls.append(1) or own_hook(_, bucket))
    usual(run, x)
    assert calls


@pytest.mark.parametrize("is_around", [True, False], ids=["wrapper", "inner module"])
def test_the_reducer_works_after_a_capture(alone, device, is_around):
    run, x = Run(Case(), models(Case(), [device])[0]), torch.ones(3, 4, device=device)
    model, seen = run.wrapped if is_around else run.model, Unseen()
    run.model[0].bias.register_hook(lambda gradient: seen.append(1) or gradient * 0)
    step = CapturedStep(lambda x: model.zero_grad() or model(x).sum().backward())
    for _ in range(CALLS + 1):
        step(x)
    assert section(step)["headline"] == "replay, 1 recording" and not run.model[0].bias.grad.any()
    seen.clear()
    assert_reduces(run, x)
    assert seen == [1]


def test_a_hook_that_comes_later_takes_effect(alone, device):
    run = assert_acts_as_the_loop(Case(), [device])[0]
    with pytest.warns(FallbackWarning, match="communication hook"):
        run.wrapped.register_comm_hook(None, lambda _, bucket: own_hook(_, bucket).then(zeroed))
        for _ in range(2):
            run.step(torch.ones(6, 4, device=device))
    assert not any(parameter.grad.any() for parameter in run.model.parameters())


def zeroed(future):
    return future.value() * 0


def test_accumulation_from_the_start_waits_for_the_final_buckets(alone, device):
    assert_acts_as_the_loop(Case(only_backward, accumulates=8, calls=23), [device])


def test_a_static_branch_with_a_wrapper_of_its_own_is_not_replayed(alone, device):
    wrapped, calls = DistributedDataParallel(mlp().to(device)), Unseen()
    wrapped.register_comm_hook(None, lambda _, bucket: calls.append(1) or own_hook(_, bucket))
    model = ParallelBranches([wrapped, mlp()], device, merge="sum", static=True)
    with pytest.warns(FallbackWarning, match="only a CapturedStep replays"):
        for _ in range(CALLS):
            model(torch.ones(3, 4, device=device)).sum().backward()
    assert len(calls) == CALLS


def test_two_wrappers_take_turns(alone, device):
    def build(wrap):
        seed(0)
        maker, critic = (DistributedDataParallel(mlp(nn.BatchNorm1d(4)).to(device)) for _ in "ab")
        optimizers = [torch.optim.SGD(own.parameters(), 0.1) for own in (maker, critic)]

        def step(x):
            for optimizer, made in zip(optimizers, (maker(x), x), strict=True):
                optimizer.zero_grad()
                critic(made).square().mean().backward()
                optimizer.step()

        wrapped = wrap(step, optimizers)
        for x in torch.randn(CALLS + 2, 6, 4).to(device):
            wrapped(x)
        return wrapped, state_of(maker), state_of(critic)

    (step, *ours), (_, *theirs) = build(CapturedStep), build(lambda step, _: step)
    assert section(step)["headline"] == "replay, 1 recording"
    assert_close(ours, theirs, rtol=1e-4, atol=1e-5)


def test_a_last_gradient_in_a_reentrant_checkpoint_prevents_replay(alone, device):
    def body(run, x):
        return usual(run, x.clone().requires_grad_())

    def wrap(model):
        return nn.Sequential(Apply(in_checkpoint, linear=model[0]), model[1])

    assert_acts_as_the_loop(Case(body, wrap=wrap, eager="reentrant checkpoint"), [device])


def test_a_public_model_is_replayed(alone, device):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 4, "num_attention_heads": 1, "intermediate_size": 4, "vocab_size": 4}
    config = transformers.BertConfig(num_hidden_layers=1, max_position_embeddings=4, **sizes)

    def encode(self, x):
        return self.bert((x > 0).long()).pooler_output + self.linear(x)

    case = Case(branches=lambda: [mlp(), Apply(encode, bert=transformers.BertModel(config))])
    assert_acts_as_the_loop(case, [device])


def with_buffer_hook(model):
    wrapped = DistributedDataParallel(model)
    wrapped._register_buffer_comm_hook(None, lambda _, buffers: [])
    return wrapped


def with_delay(model):
    delayed, last = list(model[0].named_parameters("0")), model[0].bias
    return DistributedDataParallel(
        model, [last.device], delay_all_reduce_named_params=delayed, param_to_hook_all_reduce=last
    )


def with_complex(model):
    model[2] = Apply(lambda self, x: (self.linear(x) * self.phase).real).to(model[0].bias.device)
    model[2].phase = nn.Parameter(torch.ones_like(model[0].bias, dtype=torch.complex64))
    return DistributedDataParallel(model)


def joining(model):
    wrapped = DistributedDataParallel(model)
    wrapped.join()
    return wrapped


RARE = {
    "join": joining,
    "a hook for its buffers": with_buffer_hook,
    "delay_all_reduce_named_params": with_delay,
    "complex parameters": with_complex,
}


def trained(distribute, wrap, device):
    seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)).to(device)
    wrapped = distribute(model)
    run = SimpleNamespace(wrapped=wrapped, optimizer=torch.optim.SGD(model.parameters(), 0.1))
    step = wrap(lambda x: usual(run, x), run.optimizer)
    return [step(x).item() for x in torch.randn(2 * CALLS, 6, 4).to(device)], state_of(model)


@pytest.mark.parametrize("option", RARE)
def test_rare_options_run_eagerly(alone, device, option, monkeypatch):
    if device.type == "sim" and option == "complex parameters":
        pytest.skip("DDP itself cannot do that on a simulated device")
    if option == "delay_all_reduce_named_params":  # DDP never waits for it, so no two runs agree.
        reduce = torch.distributed.all_reduce
        monkeypatch.setattr(torch.distributed, "all_reduce", lambda x, **_: reduce(x))
    expected = trained(RARE[option], lambda step, _: step, device)
    with pytest.warns(FallbackWarning, match=option):
        assert_close(trained(RARE[option], CapturedStep, device), expected)


@pytest.mark.gpus(1)
def test_mixed_precision_runs_eagerly(alone, device):
    """There is no oracle: on a busy GPU, two plain runs with that option differ."""
    precision = torch.nn.parallel.distributed._MixedPrecision(*[torch.bfloat16] * 3)
    with pytest.warns(FallbackWarning, match="runs eagerly: it changes DistributedDataParallel"):
        trained(partial(DistributedDataParallel, mixed_precision=precision), CapturedStep, device)
