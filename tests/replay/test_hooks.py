"""Hooks and checkpoints are replayed on the same terms as any other code."""

from contextlib import nullcontext
from contextvars import ContextVar
from functools import partial
from queue import SimpleQueue
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from branchpar import CapturedStep, FallbackWarning, ParallelBranches
from branchpar.core.runtime import streams
from tests.front_ends import WARM, Twins
from tests.loop import assert_close, seed

pytestmark = pytest.mark.accelerators(1)
MAIN_FRONT_ENDS = ["static merged", "static parallelize", "captured graph", "trainer"]
WHOLE_STEPS = ["captured", "captured graph", "trainer"]
COLLECTED = ContextVar("collected", default=None)


class Layers(nn.Module):
    def __init__(self, note):
        super().__init__()
        self.note, self.first, self.second = note, nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        self.note()
        return self.second(self.first(x).tanh())


def on_both(twins, register):
    return [register(model.tested) for model in twins.models]


@pytest.mark.parametrize("front_end", MAIN_FRONT_ENDS)
def test_forward_hooks_replay_and_obey_their_state(device, front_end):
    twins, settings = Twins(Layers, front_end, device), SimpleNamespace(factor=2.0)
    on_both(twins, lambda m: m.second.register_forward_pre_hook(lambda _, x: x[0] + 1))
    on_both(twins, lambda m: m.first.register_forward_hook(lambda _, x, y: y * settings.factor))
    handles = on_both(twins, lambda m: m.first.register_forward_hook(lambda _, x, y: y.sin()))
    for change in (lambda: None, lambda: vars(settings).update(factor=0.5)):
        change()
        twins.run(WARM)
        assert not twins.run(2)
    for handle in handles:  # The table of hooks stays filled.
        handle.remove()
    assert twins.run(1)


def collect(module, arguments, output):
    if (outputs := COLLECTED.get()) is not None:
        outputs.append(output)


class Collecting(Layers):
    """It gathers its layers' outputs by hooks, which it adds on its first call."""

    def forward(self, x):
        if not self.first._forward_hooks:
            self.first.register_forward_hook(collect)
            self.second.register_forward_hook(collect)
        token = COLLECTED.set(outputs := [])
        try:
            return super().forward(x) + sum(outputs)
        finally:
            COLLECTED.reset(token)


@pytest.mark.parametrize("front_end", MAIN_FRONT_ENDS)
def test_hooks_that_collect_for_the_call_replay(device, front_end):
    twins = Twins(Collecting, front_end, device)
    twins.run(WARM + 1)
    assert not twins.run(2)


@pytest.mark.parametrize("front_end", MAIN_FRONT_ENDS)
def test_a_hook_that_keeps_something_fires_on_every_call(device, front_end):
    twins, kept = Twins(Layers, front_end, device), {}

    def keep(module, arguments, output):
        kept[module] = output.detach()

    handles = on_both(twins, lambda m: m.first.register_forward_hook(keep))
    with pytest.warns(FallbackWarning, match="it changes kept") as caught:
        twins.run(WARM + 2)
    torch.testing.assert_close(*kept.values(), **twins.tolerances)
    assert not any("remove" in str(warning.message) for warning in caught)
    for handle in handles:
        handle.remove()
    twins.run(WARM)
    assert not twins.run(2)


class Reversing(Layers):
    def forward(self, x):
        hidden = self.first(x)
        hidden.register_hook(torch.neg)
        return super().forward(hidden)


@pytest.mark.parametrize("front_end", [*WHOLE_STEPS[:2], "static", "static parallelize"])
def test_hooks_on_gradients_replay(device, front_end):
    twins, limit = Twins(Reversing, front_end, device), [0.1]
    on_both(twins, lambda m: m.first.weight.register_hook(lambda g: g.clamp(-limit[0], limit[0])))
    on_both(twins, lambda m: m.second.register_full_backward_hook(lambda _, g, __: (g[0] * 3,)))
    for value in (0.1, 0.001):
        limit[0] = value
        twins.run(WARM)
        assert not twins.run(2)


def on_several_gradients(layers):
    total = torch.zeros_like(layers.first.weight)
    weights = layers.first.weight, layers.second.weight
    torch.autograd.graph.register_multi_grad_hook(weights, lambda g: total.add_(g[0]) is None)
    return total.clone


def on_a_node(layers):
    node = torch.autograd.graph.get_gradient_edge(layers.first.weight).node
    node.register_prehook(lambda gradients: (gradients[0] * 0,))
    return lambda: len(node.next_functions)


def into_a_queue(layers):
    queue = SimpleQueue()
    layers.first.register_forward_hook(lambda _, x, y: queue.put(y.detach()))
    return queue.qsize


def by_setattr(layers):
    layers.first.weight.register_hook(partial(setattr, holder := SimpleNamespace(), "gradient"))
    return lambda: holder.gradient.clone()


@pytest.mark.filterwarnings("ignore:.*AccumulateGrad node's stream")  # A hook keeps an old one.
@pytest.mark.parametrize("front_end", WHOLE_STEPS[1:])
@pytest.mark.parametrize("register", [on_several_gradients, on_a_node, into_a_queue, by_setattr])
@pytest.mark.parametrize("calls_before", [0, WARM])
def test_hooks_that_a_replay_would_miss_fire(device, front_end, register, calls_before):
    twins = Twins(Layers, front_end, device)
    if calls_before:
        twins.run(calls_before)
    readers = on_both(twins, register)
    with pytest.warns(FallbackWarning):
        for _ in range(7):
            twins.run(1)
            assert_close(readers[0](), readers[1](), **twins.tolerances)


class Checkpointed(Layers):
    is_reentrant = False

    def block(self, x):
        return nn.functional.dropout(self.second(x).tanh())

    def forward(self, x):
        self.note()
        x = nn.functional.dropout(self.first(x))
        for _ in range(2):
            x = x + checkpoint(self.block, x, use_reentrant=self.is_reentrant)
        return nn.functional.dropout(x)


@pytest.mark.parametrize("front_end", [*WHOLE_STEPS, "static", "static merged"])
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_repeats_its_dropout(device, front_end, is_reentrant):
    twins = Twins(Checkpointed, front_end, device)
    on_both(twins, lambda module: setattr(module, "is_reentrant", is_reentrant))
    twins.run(WARM)
    assert not twins.run(3)


class DrawsOnTheCpu(Checkpointed):
    is_inside = False

    def block(self, x):
        return super().block(x * torch.rand(4).to(x.device) if self.is_inside else x)

    def forward(self, x):
        return super().forward(x) if torch.rand([]) < 1 else x


@pytest.mark.parametrize("is_inside", [False, True])
def test_a_static_checkpoint_replays_unless_it_draws_on_the_cpu(device, is_inside):
    twins = Twins(DrawsOnTheCpu, "static", device)
    on_both(twins, lambda module: setattr(module, "is_inside", is_inside))
    with (
        pytest.warns(FallbackWarning, match="a checkpoint repeats") if is_inside else nullcontext()
    ):
        twins.run(WARM)
    assert bool(twins.run(2)) == is_inside


class Attending(Layers):
    def block(self, x):
        heads = self.second(x).repeat(1, 8).view(1, 2, 6, 16)
        attended = nn.functional.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.3)
        return attended.sum(1)[0, :, :4]

    def forward(self, x):
        self.note()
        return checkpoint(self.block, x, use_reentrant=False)


class Asking(Attending):
    def is_captured(self):
        return torch.cuda.is_current_stream_capturing()

    def block(self, x):
        hidden = self.second(x).tanh()
        return hidden.square() if self.is_captured() else hidden * hidden


class Looking(Asking):
    def forward(self, x):
        assert self.is_captured() or x.isfinite().all()  # So it is told of the capture.
        return super().forward(x)


class Noticing(Asking):
    def is_captured(self):
        return streams.is_capturing()  # An eager call cannot pretend to it.


@pytest.mark.parametrize(
    "kind", [pytest.param(Attending, marks=pytest.mark.gpus(1)), Asking, Looking]
)
def test_a_static_checkpoint_repeats_what_differs_under_a_capture(device, kind):
    twins = Twins(kind, "static", device)
    twins.run(WARM)
    assert not twins.run(3)


def test_a_static_checkpoint_that_a_backward_could_not_repeat_runs_eagerly(device):
    with pytest.warns(FallbackWarning, match="a checkpoint has to repeat it"):
        Twins(Noticing, "static", device).run(WARM)


class WaitsAfterCheckpoint(Checkpointed):
    def forward(self, x):
        x = super().forward(x)
        return x if x.isfinite().all() else x.nan_to_num()


@pytest.mark.parametrize("front_end", ["captured graph", "static"])
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoints_draws_are_not_repeated_across_a_wait(device, front_end, is_reentrant):
    twins = Twins(WaitsAfterCheckpoint, front_end, device)
    on_both(twins, lambda module: setattr(module, "is_reentrant", is_reentrant))
    with pytest.warns(FallbackWarning, match="a checkpoint repeats .* across a wait"):
        twins.run(WARM)


@pytest.mark.accelerators(2)
def test_a_checkpoint_around_branches_on_another_device_repeats_their_draws(device):
    branches = [nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Tanh()) for _ in range(2)]
    model = ParallelBranches(branches, [device, f"{device.type}:1"], merge="sum")

    def gradients(x):
        model.zero_grad()
        checkpoint(model, x, use_reentrant=False).sum().backward()
        return [weight.grad for weight in model.parameters()]

    def run(step):
        seed(0)
        return [step(torch.randn(6, 4).to(device)) for _ in range(WARM)]

    with pytest.warns(FallbackWarning, match="on another device"):
        assert_close(run(CapturedStep(gradients)), run(gradients))
