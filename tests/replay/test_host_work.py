"""Code that needs the CPU as it runs: constants, reads, draws, and a look at the capture."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributions import Categorical, Normal

from branchpar import CapturedStep, FallbackWarning, ParallelBranches
from tests.front_ends import FRONT_ENDS, WARM, Twins, is_capturing
from tests.loop import Apply, Unseen, assert_acts_alike, assert_close, mlp, pair, runs_as, training

pytestmark = pytest.mark.accelerators(1)


@pytest.fixture(params=FRONT_ENDS)
def front_end(request):
    return request.param


@pytest.fixture(params=["static", "captured", "trainer"])
def main_front_end(request):
    return request.param


def twins_of(function, front_end, device, **attributes):
    def make(note):
        return Apply(lambda self, x: note() or function(self, x), **attributes)

    return Twins(make, front_end, device)


def skips_a_mask(self, x):
    """As transformers does: the eager path changes from call to call, and the captured does not."""
    mask = x > -1.7
    if not is_capturing() and mask.all():
        return self.linear(x)
    return self.linear(x) * mask


def reads_a_number_unless_captured(self, x):
    if not is_capturing():
        assert x.abs().max().item() < 100 and x.tolist()
    return self.linear(x)


def writes_with_masks(self, x):
    y, mask = self.linear(x) * 1, x >= x.max(1, keepdim=True).values
    y[mask] = 2 * x[mask] + y[mask]
    y[x < -1] = 0.5
    y[:, x[0] > 1] = x.mean()
    return y


def changes_a_mask(self, x):
    mask = torch.arange(6, device=x.device) < 2
    first = x[mask].sum()
    mask[4:] = True
    return self.linear(x) * first + self.linear(x)[mask].mean()


def builds_on_the_cpu(self, x):
    scale = torch.ones(4)
    scale[1:3] += torch.rand(2)
    first = scale.to(x.device)
    scale.mul_(2)
    return self.linear(x) * first + scale.to(x.device)


def changes_a_constant(self, x):
    offset = torch.tensor([1.0, 2.0, 3.0, 4.0], device=x.device)
    return self.linear(x) * offset.add_(x[0])


def trains_a_leaf_of_its_own(self, x):
    return self.linear(x.detach().clone().requires_grad_())


HABITS = {
    "skips a mask": skips_a_mask,
    "constant": lambda self, x: self.linear(x).maximum(torch.tensor(0.0, device=x.device)),
    "validated": lambda self, x: Normal(self.linear(x), x.exp()).log_prob(x * 0.1).clamp(min=-3),
    "mask": lambda self, x: x + self.linear(x)[x >= x.max(1, keepdim=True).values][:, None],
    "layerdrop of 0": lambda self, x: x if torch.rand([]) < 0.0 else self.linear(x),
    "noise": lambda self, x: self.linear(x) + torch.randn(4).to(x.device),
}
VARIANTS = {
    "number unless captured": reads_a_number_unless_captured,
    "scale": lambda self, x: self.linear(x) * (torch.arange(4.0) + 1).sqrt().to(x),
    "array": lambda self, x: self.linear(x) + torch.from_numpy(np.arange(4.0)).to(x),
    "list of indices": lambda self, x: self.linear(x)[:, [3, 0, 0, 1]],
    "constant mask": lambda self, x: x + self.linear(x)[:, torch.arange(4) == 2],
    "changes a constant": changes_a_constant,
    "truth of a float": lambda self, x: self.linear(x) if x.abs().sum() else x,
    "equal": lambda self, x: x if torch.equal(x, x + 1) else self.linear(x),
    "nonzero": lambda self, x: self.linear(x)[(x[:, 0] < 100).nonzero()[:, 0]],
    "unique": lambda self, x: self.linear(x) * x[0].unique(),
    "size for torch": lambda self, x: self.linear(x)[:, : (x[0] < 100).sum()],
    "cholesky": lambda self, x: self.linear(x) @ torch.linalg.cholesky(x.T @ x + x[0].exp().diag()),
    "writes with masks": writes_with_masks,
    "changes a mask": changes_a_mask,
    "sample": lambda self, x: self.linear(x) * Normal(x, x.sigmoid()).sample(),
    "random scale": lambda self, x: self.linear(x) * torch.rand(()),
    "permutation": lambda self, x: self.linear(x)[torch.randperm(6)],
    "builds on the CPU": builds_on_the_cpu,
    "leaf of its own": trains_a_leaf_of_its_own,
}


@pytest.mark.parametrize("habit", HABITS)
def test_a_habit_replays_in_every_front_end(habit, front_end, device):
    twins = twins_of(HABITS[habit], front_end, device)
    twins.run(WARM)
    assert twins.run(3) == []


@pytest.mark.parametrize("habit", VARIANTS)
@pytest.mark.parametrize("front_end", ["static", "captured"])
def test_its_variants_replay(habit, front_end, device):
    twins = twins_of(VARIANTS[habit], front_end, device)
    twins.run(6)
    assert twins.run(2) == []


def test_the_code_runs_once_a_call_and_a_second_capture_confirms_the_first(device):
    assert twins_of(skips_a_mask, "captured", device).run(18) == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("eager_work", ["plain", "a read", "an address", "a failure"])
def test_code_is_told_of_a_capture_only_if_its_eager_path_needs_that(
    eager_work, main_front_end, device
):
    def forward(self, x):
        if torch.cuda.is_current_stream_capturing():
            told.append(True)
        elif eager_work == "a read":
            assert x.isfinite().all()
        elif eager_work == "an address":
            x.data_ptr()
        elif eager_work == "a failure" and is_capturing():
            raise RuntimeError("this is not permitted in a capture")
        return self.linear(x)

    told = Unseen([])
    twins = twins_of(forward, main_front_end, device)
    twins.run(WARM + 4)
    assert twins.run(1) == []
    assert bool(told) == (eager_work != "plain")


@pytest.mark.filterwarnings("ignore:.*its work changes")  # To eager calls, it is unseen.
def test_state_that_code_uses_only_under_a_capture(main_front_end, device):
    scale = [1.0]

    def scaled(x):
        return x * scale[0]

    def forward(self, x):
        return scaled(x) if is_capturing() else x * outside[0]

    outside = Unseen([1.0])
    twins = twins_of(forward, main_front_end, device)
    twins.run(WARM)
    assert twins.run(1) == []
    scale[0] = outside[0] = 2.0
    twins.run(2)


@pytest.mark.parametrize("scale", [torch.ones(4), np.ones(4, np.float32)], ids=["tensor", "array"])
def test_memory_on_the_cpu_is_read_on_every_call(scale, main_front_end, device):
    def forward(self, x):
        return self.linear(x) * torch.as_tensor(scale, device=x.device)

    scale[:] = 1
    twins = twins_of(forward, main_front_end, device)
    twins.run(WARM)
    scale[:] = 3
    assert bool(twins.run(2)) == isinstance(scale, np.ndarray)  # Python may read that one.


@pytest.mark.parametrize("strategy", ["auto", "threads"])
def test_draws_on_the_cpu_keep_their_order_beside_a_branch_there(strategy, device):
    noisy = Apply(lambda self, x: self.linear(x) * torch.rand(4).to(x))
    model, loop = pair([mlp(nn.Dropout()), noisy], ["cpu", device], static=True, strategy=strategy)
    assert_acts_alike(model, loop, training(device), calls=9)
    assert runs_as(model) == ["eager", "replay"]


def branching(self, x):
    """It writes a buffer and draws, before its guard and after."""
    y = self.norm(nn.functional.dropout(self.linear(x), 0.2))
    y = y.tanh() if x.sum() > 50 else y.sin()
    return self.norm(nn.functional.dropout(y, 0.2))


def shifted_on(*calls):
    return lambda call: torch.randn(6, 4) + 10 * (call in calls)


def test_a_guard_that_misses_leaves_all_as_the_loop_does(front_end, device):
    twins = twins_of(branching, front_end, device, norm=nn.BatchNorm1d(4, affine=False))
    twins.run(9)
    assert twins.run(1, shifted_on(10)) == [10]
    assert twins.run(3) == []


@pytest.mark.parametrize("call", range(2, 7))
def test_a_rare_path_during_the_warm_up(call, device):
    twins = twins_of(branching, "captured", device, norm=nn.BatchNorm1d(4, affine=False))
    twins.run(12, shifted_on(call))
    assert twins.run(2) == []


def test_a_common_path_gets_a_recording_of_its_own(main_front_end, device):
    twins = twins_of(branching, main_front_end, device, norm=nn.BatchNorm1d(4, affine=False))
    batch = shifted_on(*range(0, 99, 3))
    twins.run(24, batch)
    assert twins.run(6, batch) == []


def test_a_mask_whose_count_comes_and_goes(main_front_end, device):
    def batch(call):
        return torch.randn(6, 4) + 20 * (torch.arange(6)[:, None] < [2, 2, 2, 2, 0, 2, 3][call % 7])

    twins = twins_of(lambda s, x: x + s.linear(x)[x > 10].sum() / 99, main_front_end, device)
    twins.run(9, lambda call: batch(0))
    twins.run(28, batch)
    assert twins.run(7, batch) == []


def test_a_draw_on_the_cpu_decides_anew_on_each_call(main_front_end, device):
    def forward(self, x):
        y = self.linear(x)
        return y if torch.rand([]) < 0.25 else y.tanh()

    twins = twins_of(forward, main_front_end, device)
    twins.run(36)
    assert twins.run(10) == []


@pytest.mark.parametrize("call", [5, 6, 7, WARM + 1])
def test_an_invalid_argument_raises_the_loops_exception(call, main_front_end, device):
    def forward(self, x):
        return Normal(self.norm(self.linear(x)), x.abs().mean() - x.mean()).rsample()

    twins, messages = twins_of(forward, main_front_end, device, norm=nn.BatchNorm1d(4)), []
    twins.run(call - 1)
    for step in twins.steps:
        with pytest.raises(ValueError, match="Expected parameter scale") as caught:
            step(torch.arange(24.0, device=device).view(6, 4))
        messages.append(str(caught.value))
    assert messages[0] == messages[1]
    twins.assert_same_state()
    twins.run(5)
    assert len(twins.run(2)) <= 1


def test_a_failed_factorisation_raises_the_loops_exception(device):
    twins = twins_of(
        lambda self, x: self.linear(x) @ torch.linalg.cholesky((x[0] + 9).diag()), "static", device
    )
    twins.run(6)
    with pytest.raises(torch.linalg.LinAlgError, match="not positive-definite"):
        twins.steps[0](torch.full((6, 4), -10.0, device=device))


def catches_an_error(self, x):
    try:
        return self.linear(x) @ torch.linalg.cholesky((x[0] - 5).diag())
    except torch.linalg.LinAlgError:
        return self.linear(x)


ESCAPES = {
    r"Tensor.item\(\) at test_host_work.py:\d+ waits .* keep the value as a tensor": (
        lambda self, x: self.linear(x) * (x > 0).sum().item()
    ),
    r"Tensor.item\(\) .* reads a tensor's values": lambda self, x: x * torch.rand(()).item(),
    r"Tensor.tolist\(\) .* gives Python": lambda self, x: x * (torch.rand(2).tolist()[0] < 2),
    "NumPy .* gives Python": lambda self, x: x * bool(torch.rand(2).numpy()[0] < 2),
    r"torch.tensor\(\) of tensors": lambda self, x: x * torch.tensor([torch.rand(()) < 2]).to(x),
    "raises an error that the code catches": catches_an_error,
    "outcome of indexing with a mask .* use torch.where": lambda self, x: x * x[x > 0].mean(),
    "Python's or NumPy's random": lambda self, x: x if random.random() < 2 else -x,
    "generator of its own": lambda self, x: x * torch.rand((), generator=torch.Generator()),
}


@pytest.mark.parametrize("message", ESCAPES)
def test_what_a_replay_would_skip_runs_eagerly_and_once(message, main_front_end, device):
    twins = twins_of(ESCAPES[message], main_front_end, device)
    with pytest.warns(FallbackWarning, match=message):
        assert twins.run(WARM + 2) == list(range(1, WARM + 3))


def test_lengths_in_random_order_all_replay(main_front_end, device):
    def forward(self, x):
        for _ in range(6):
            x = self.linear(x).tanh()
        return x

    twins, lengths = twins_of(forward, main_front_end, device), list(range(2, 12))
    order = random.Random(0)
    rounds = [length for _ in range(14) for length in order.sample(lengths, len(lengths))]
    twins.run(130, lambda call: torch.randn(rounds[call - 1], 4))
    assert twins.run(10, lambda call: torch.randn(rounds[call - 1], 4)) == []


def test_two_shapes_that_were_recorded_apart_wait_for_one_backward(device):
    ran = Unseen()
    model, loop = pair(
        [Apply(lambda s, x: ran.append(1) or s.linear(x).tanh())], device, static=True
    )
    for length in (3, 5):
        assert_acts_alike(model, loop, training(device, (length, 4)), calls=6)

    def scenario(module):
        outputs = [module(torch.randn(length, 4).to(device))[0] for length in (3, 5)]
        (outputs[0].sum() * outputs[1].sum()).backward()
        return outputs

    assert_acts_alike(model, loop, scenario, calls=6)
    ran.clear()
    scenario(model)
    assert not ran


def test_a_distribution_as_the_result(device):
    policy = Apply(lambda self, x: Categorical(logits=self.linear(x)))
    model, loop = pair([policy, mlp()], device, static=True)

    def scenario(module):
        found = module(torch.randn(3, 4).to(device))[0]
        found.entropy().sum().backward()
        return found.probs

    assert_acts_alike(model, loop, scenario)
    assert runs_as(model) == ["replay", "replay"]


def test_an_object_that_outlasts_the_call_is_not_copied(device):
    class Memory:
        pass

    memory = Memory()
    memory.x = torch.zeros(2, device=device)
    branch = Apply(lambda s, x: (memory.x.copy_(x * 2), memory)[1])
    model = ParallelBranches([branch], device, static=True)
    with pytest.warns(FallbackWarning, match="a result is a Memory that outlasts the call"):
        for x in torch.randn(7, 2).to(device):
            assert model(x)[0] is memory
            assert_close(memory.x, x * 2)


def test_a_second_derivative_repeats_the_draws_of_its_forward(device):
    noisy = Apply(lambda s, x: (s.linear(x) * torch.rand(4).to(x)).tanh() if x.sum() < 99 else x)
    model, loop = pair([noisy], device, static=True)

    def scenario(module):
        x = torch.randn(3, 4).to(device).requires_grad_()
        (output,) = module(x)
        is_penalised = torch.initial_seed() % 4 == 3
        (slope,) = torch.autograd.grad(output.sum(), x, create_graph=is_penalised)
        if is_penalised:
            slope.pow(2).sum().backward()
        return slope

    assert_acts_alike(model, loop, scenario, calls=13)
    assert runs_as(model) == ["replay"]


def test_a_read_on_a_stream_of_the_users(device):
    streams = [torch.Stream(device) for _ in range(2)]
    reads = Apply(lambda self, x: self.linear(x) if x.sum() < 99 else x)
    model, loop = pair([mlp(), reads], device, "cat")
    model.place(streams)
    step = CapturedStep(model)
    with torch.no_grad():
        for x in torch.randn(7, 3, 4).to(device):
            assert_close(step(x), loop(x))
    assert "replay, 1 recording" in repr(step)


LATER_PATHS = {
    "changes between calls": lambda x: x * float(np.random.beta(1, 1)),
    "NumPy's random": lambda x: x * (np.random.rand() < 2),
    "seeds": lambda x: torch.default_generator.manual_seed(5) and x * torch.rand(4).to(x),
}


@pytest.mark.parametrize("message", LATER_PATHS)
def test_a_later_path_is_held_to_the_promise_too(message, main_front_end, device):
    def forward(self, x):
        return self.linear(LATER_PATHS[message](x - 10) if x.sum() > 50 else x)

    def batch(call):
        np.random.seed(call)
        return shifted_on(*range(11, 99, 3))(call)

    with pytest.warns(FallbackWarning, match=message):
        twins_of(forward, main_front_end, device).run(30, batch)


def test_a_second_derivative_on_a_later_path_updates_its_buffers_once(device):
    def forward(self, x):
        return self.norm(self.linear(x)) * self.count.add_(1) if x.sum() > 50 else self.linear(x)

    def scenario(module):
        call = torch.initial_seed()
        x = (torch.randn(6, 4) + 10 * (call > 5 and call % 2)).to(device).requires_grad_()
        return torch.autograd.grad(module(x)[0].sin().sum(), x, create_graph=call == 21)

    branch = Apply(forward, norm=nn.BatchNorm1d(4))
    branch.register_buffer("count", torch.zeros(()))
    model, loop = pair([branch], device, static=True)
    assert_acts_alike(model, loop, scenario, calls=23, rtol=1e-3, atol=1e-3)
    assert runs_as(model) == ["replay"]


@pytest.mark.parametrize(
    "read",
    [
        lambda weight, x: weight.tolist()[0],
        lambda weight, x: torch.tensor([weight[0]] * 4, device=x.device),
        lambda weight, x: weight.clone().apply_(abs).to(x.device),
    ],
    ids=["tolist", "tensor", "apply_"],
)
def test_an_attribute_on_the_cpu_that_python_reads(read, main_front_end, device):
    def forward(self, x):
        return self.linear(x) * read(self.weight, x)

    twins = twins_of(forward, main_front_end, device, weight=torch.ones(4))
    with pytest.warns(FallbackWarning, match="gives Python a tensor's values"):
        twins.run(WARM)
    for model in twins.models:
        model.tested.weight.fill_(-2)
    twins.run(2)


def test_a_tensor_on_the_cpu_that_only_backward_reads(main_front_end, device):
    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 1)
        backward = staticmethod(lambda ctx, gradient: gradient * -strength)

    strength = torch.ones(())
    twins = twins_of(lambda self, x: Reversed.apply(self.linear(x)), main_front_end, device)
    twins.run(WARM)
    strength.fill_(0.1)
    assert twins.run(2) == []


def test_a_number_on_the_cpu_keeps_its_precision_beside_half(device):
    scale, x = torch.tensor(1e5), torch.full((2,), 1e-2, dtype=torch.float16, device=device)
    step = CapturedStep(lambda x: x * scale)
    with pytest.warns(FallbackWarning, match="mixes half precision"):
        assert_close([step(x) for _ in range(6)], [x * scale] * 6)
