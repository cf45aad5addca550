"""Every strategy and placement gives what the plain loop gives."""

import threading
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.checkpoint import checkpoint

from branchpar import BranchGraph, Each, FallbackWarning, Node, ParallelBranches, ParallelTrainer
from branchpar.core.dispatch.tracer import traced_by
from tests.loop import CALLS, Apply, assert_acts_alike, assert_close, loss_of, mlp, pair, training

merges = pytest.mark.parametrize("merge", [None, "cat"])


@merges
def test_training(placement, options, device, merge):
    branches = [mlp(nn.Dropout()), mlp(nn.BatchNorm1d(4, affine=False), nn.Dropout()), nn.Tanh()]
    assert_acts_alike(*pair(branches, placement, merge, **options), training(device))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@merges
def test_a_write_to_a_shared_input_stays_in_its_branch(placement, options, device, mode, merge):
    branches = [nn.ReLU(inplace=True), nn.Identity(), nn.Flatten()]
    model = ParallelBranches(branches, placement, merge=merge, **options)
    for _ in range(CALLS):
        with mode():
            x = torch.tensor([[-1.0, 2.0]]).to(device)
            outputs = model(x)
        merged = outputs if merge else torch.cat(outputs, 1)
        assert merged.tolist() == [[0, 2, -1, 2, -1, 2]]
        assert x.tolist() == [[-1, 2]]


@merges
def test_gradients_through_a_branch_that_writes(placement, options, device, merge):
    branches = [mlp(), nn.Sequential(nn.ReLU(inplace=True), mlp()), mlp()]
    assert_acts_alike(*pair(branches, placement, merge, **options), training(device))


def test_a_write_through_data_is_seen(placement, device):
    def doubles(self, x):
        x.data.mul_(2)
        return self.linear(x)

    assert_acts_alike(*pair([mlp(), Apply(doubles), mlp()], placement), training(device), calls=3)


def test_an_input_that_comes_back_is_a_copy(options, device):
    model = ParallelBranches([nn.Identity(), nn.Flatten()], device, **options)
    x = torch.ones(2, 2, device=device)
    for _ in range(CALLS):
        first, second = model(x)
        first.zero_()
        assert second.sum().item() == x.sum().item() == 4


def test_torchs_layers_that_only_read_share_the_input_and_other_code_gets_a_copy(device):
    def clones_in(*branches):
        model, x = ParallelBranches(branches, device), torch.ones(1, 4, device=device)
        names = [op.name for op in operations_of(lambda: model(x))]
        return names.count("clone")

    assert clones_in(mlp(), nn.Sequential(nn.Flatten(), nn.Sequential(mlp())), nn.Tanh()) == 0
    assert clones_in(mlp(), Apply(lambda self, x: self.linear(x)), nn.Identity()) == 2


def operations_of(function):
    operations = []
    with traced_by(lambda op: operations.append(op) or op.run()):
        function()
    return operations


WRITERS = {
    "a hook": lambda layer: layer.register_forward_pre_hook(lambda _, args: args[0].zero_()),
    "a forward": lambda layer: setattr(layer, "forward", torch.Tensor.zero_),
    "a global hook": lambda _: register_module_forward_pre_hook(
        lambda layer, args: args[0].zero_() if isinstance(layer, nn.Tanh) else None
    ),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_a_layer_of_torchs_that_is_given_code_gets_a_copy(kind):
    model, x = ParallelBranches([nn.Tanh(), nn.Sigmoid()]), torch.ones(2)
    model(x), model(x)
    with WRITERS[kind](model[0]) or nullcontext():
        assert_close(model(x), (torch.zeros(2), torch.ones(2).sigmoid()))
    assert x.tolist() == [1, 1]


def test_a_layer_that_starts_to_write_is_noticed_beforehand():
    model = ParallelBranches([nn.Sequential(nn.ReLU()), nn.Sequential(nn.Tanh())])
    x = torch.tensor([-1.0, 2.0])
    model(x), model(x)
    model[0][0].inplace = True
    model(x), model(x)
    model[1][0] = nn.ReLU(inplace=True)
    model(x), model(x)
    assert x.tolist() == [-1, 2]


def through(kind, branches, placement, **options):
    """Return a function from a shared input to each branch's output."""
    if kind == "branches":
        return ParallelBranches(branches, placement, **options)
    if kind == "graph":
        nodes = {str(index): Node(branch, "x") for index, branch in enumerate(branches)}
        return BranchGraph(nodes, inputs=["x"], outputs=list(nodes), devices=placement, **options)
    trainer = ParallelTrainer(branches, torch.optim.SGD, nn.MSELoss(), devices=placement, **options)
    return trainer.predict


front_ends = pytest.mark.parametrize("kind", ["branches", "graph", "trainer"])


@front_ends
@pytest.mark.parametrize("way", ["counted", "through data"])
@pytest.mark.filterwarnings("ignore::branchpar.FallbackWarning")
def test_nobody_sees_a_write_that_comes_only_with_large_values(placement, static, kind, way):
    def clamps(self, x):
        if x.max() > 5:
            (x if way == "counted" else x.data).clamp_(max=5)
        return x + 0

    branches = [Apply(clamps), Apply(lambda self, x: x + 0), Apply(clamps)]
    model = through(kind, branches, placement, static=static)
    for value in [1.0] * CALLS + [9.0, 1.0] * 2:
        x = torch.full((2,), value, device=placement[0])
        assert [output.tolist() for output in model(x)][:2] == [[min(value, 5)] * 2, [value] * 2]
        assert x.tolist() == [value] * 2


@front_ends
@pytest.mark.filterwarnings("ignore::branchpar.FallbackWarning")
def test_an_input_that_a_branch_keeps_outlasts_the_callers_refill(placement, static, kind):
    def difference(self, x):
        before, self.kept = self.kept, x
        return x - before

    model = through(kind, [Apply(difference, kept=0) for _ in placement], placement, static=static)
    x = torch.zeros(1, device=placement[0])
    for call in range(1, CALLS):
        assert [output.item() for output in model(x.fill_(call))] == [1] * 3


def test_a_write_to_a_branchs_own_input_reaches_the_caller(options, device):
    model = ParallelBranches([nn.ReLU(inplace=True), nn.Tanh()], device, **options)
    for _ in range(CALLS):
        leaf = torch.tensor([-1.0, 2.0]).to(device).requires_grad_()
        own = leaf * 1
        output, _ = model(Each([own, leaf * 2]))
        (own + 2 * output).sum().backward()
        assert (own.tolist(), leaf.grad.tolist()) == ([0, 2], [0, 3])


@pytest.mark.parametrize(
    "mode",
    [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu", torch.bfloat16)],
    ids=["no_grad", "inference", "autocast"],
)
def test_threads_run_in_the_callers_mode(mode):
    def modes(self, x):
        flags = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        return threading.get_ident(), (*flags, self.linear(x).dtype)

    model = ParallelBranches([Apply(modes) for _ in range(3)], strategy="threads")
    with mode():
        _, expected = model[0](torch.ones(4))
        model(torch.ones(4))
        threads, seen = zip(*model(torch.ones(4)), strict=True)
    assert len(set(threads)) > 1
    assert seen == (expected,) * 3
    assert {found for _, found in model(torch.ones(4))} == {(True, False, torch.float32)}


@merges
def test_autocast(options, device, merge):
    def scenario(module):
        x = torch.randn(3, 4, device=device, requires_grad=True)
        module.zero_grad()
        with torch.autocast(device.type, torch.bfloat16):
            outputs = module(x)
        loss_of(outputs).backward()
        with torch.no_grad():
            for parameter in module.parameters():
                parameter.mul_(0.9)
        return outputs, x.grad

    assert_acts_alike(*pair([mlp(), mlp()], device, merge, **options), scenario)


def test_threads_overlap():
    barrier, waits = threading.Barrier(3, timeout=30), []
    meet = Apply(lambda self, x: barrier.wait() if waits else -1)
    model = ParallelBranches([meet, Apply(meet.function), Apply(meet.function)], strategy="threads")
    model(torch.ones(1))
    waits.append(True)
    assert sorted(model(torch.ones(1))) == [0, 1, 2]


def test_a_backward_for_each_output_and_one_unused(placement, options, device):
    def scenario(module):
        x = torch.randn(3, 4).to(device).requires_grad_()
        first, second, _ = module(x)
        first.sum().backward()
        second.pow(2).sum().backward()
        return x.grad

    model, loop = pair([mlp(), mlp(), mlp()], placement, **options)
    assert_acts_alike(model, loop, scenario)
    assert all(parameter.grad is None for parameter in model[2].parameters())


def test_a_backward_for_each_output_of_separate_encoders(placement, options, device):
    model, loop = pair([mlp(), mlp(), mlp()], placement, **options)

    def scenario(module):
        leaves = [torch.randn(3, 4).to(device).requires_grad_() for _ in placement]
        encoded = [leaf.exp() for leaf in leaves]
        if module is model:
            outputs = model(Each(encoded))
        else:
            outputs = [
                b(x.to(d)).to(device) for b, x, d in zip(loop, encoded, placement, strict=True)
            ]
        for output in outputs:
            output.sum().backward()
        return [leaf.grad for leaf in leaves]

    assert_acts_alike(model, loop, scenario)


@merges
def test_shared_modules_and_tied_weights(options, device, merge):
    twice, first, second = mlp(nn.BatchNorm1d(4)), mlp(), mlp()
    second[0].weight = first[0].weight
    model, loop = pair([twice, first, twice, second], device, merge, **options)
    loop[3][0].weight = loop[1][0].weight  # A move to a simulated device unties them.
    assert_acts_alike(model, loop, training(device, (8, 4)))
    assert model.cpu()[3][0].weight is model[1][0].weight
    assert model[0][1].num_batches_tracked.item() == 2 * CALLS


@pytest.mark.parametrize("where", ["nowhere", "inside", "around", "reentrant"])
def test_dropout_gets_the_loops_masks(placement, device, where):
    def branch():
        layers = mlp(nn.Dropout(), nn.Linear(4, 4), nn.Dropout())
        if where != "inside":
            return layers
        return Apply(lambda self, x: checkpoint(self.layers, x, use_reentrant=False), layers=layers)

    def scenario(module):
        x = torch.randn(16, 4).to(device).requires_grad_()
        # Around the loop, a checkpoint would repeat it with other masks on the other devices.
        if where in ("around", "reentrant") and isinstance(module, ParallelBranches):
            outputs = checkpoint(module, x, use_reentrant=where == "reentrant")
        else:
            outputs = module(x)
        # Two checkpoints that end on different devices must not rewind a generator at once.
        with torch.autograd.set_multithreading_enabled(where != "inside"):
            loss_of(outputs).backward()
        return outputs, x.grad

    for strategy in ("threads", "auto"):
        models = pair([branch(), branch(), branch()], placement, strategy=strategy)
        assert_acts_alike(*models, scenario, calls=3)


def test_dropout_that_is_switched_on_later():
    model, loop = pair([mlp(nn.Dropout(0)) for _ in range(3)], "cpu", strategy="threads")
    assert_acts_alike(model, loop, training("cpu"), calls=2)
    for branch in (*model, *loop):
        branch[1].p = 0.5
    assert_acts_alike(model, loop, training("cpu"))


def test_an_unforeseen_draw_warns():
    noisy = Apply(lambda self, x: torch.rand(1) if x.sum() > 0 else x + 0)
    model = ParallelBranches([noisy, nn.Tanh()], strategy="threads")
    model(-torch.ones(1))
    with pytest.warns(FallbackWarning, match="drew random numbers"):
        model(torch.ones(1))


@pytest.mark.accelerators(1)
def test_a_gpu_branch_that_draws_on_the_cpu_keeps_its_place(device):
    def noisy(self, x):
        return self.linear(x) + torch.randn(4).to(x.device)

    assert_acts_alike(*pair([Apply(noisy), Apply(noisy)], ["cpu", device]), training(device))


@merges
@pytest.mark.filterwarnings("ignore:.*create_graph=True:branchpar.FallbackWarning")
def test_second_derivatives(placement, options, device, merge):
    def penalty(module):
        x = torch.randn(5, 4).to(device).requires_grad_()
        (slope,) = torch.autograd.grad(loss_of(module(x)), x, create_graph=True)
        slope.pow(2).sum().backward()
        return slope, x.grad

    branches = [mlp(nn.Dropout()), mlp(nn.BatchNorm1d(4)), mlp()]
    assert_acts_alike(*pair(branches, placement, merge, **options), penalty)


def test_nested_branches(placement, options, device):
    inner, inner_loop = pair([mlp(), mlp()], placement[0], "cat", **options)
    model, loop = pair([mlp(), mlp(), mlp()], placement, **options)
    model[0], loop[0] = inner, inner_loop
    assert_acts_alike(model, loop, training(device))


def test_more_branches_than_streams(options, device):
    models = pair([nn.Linear(4, 1) for _ in range(40)], device, "cat", **options)
    assert_acts_alike(*models, training(device), calls=6)


def test_threads_are_reused():
    model = ParallelBranches([mlp() for _ in range(4)], strategy="threads")
    before = threading.active_count()
    for _ in range(50):
        model(torch.ones(1, 4))
    assert threading.active_count() - before < 8


def test_function_transforms(options, device):
    model, loop = pair([mlp(), mlp()], device, "cat", **options)
    x = torch.randn(3, 2, 4).to(device)
    for transform in (lambda m: torch.func.grad(lambda x: m(x).sum()), torch.func.vmap):
        assert_acts_alike(model, loop, lambda m, t=transform: t(m)(x), calls=2)


@pytest.mark.filterwarnings("ignore::branchpar.FallbackWarning")
def test_hooks_fire_once_for_each_call(options, device):
    model, fired = ParallelBranches([mlp(), mlp()], device, merge="cat", **options), []
    model[0].register_forward_pre_hook(lambda *_: fired.append("before"))
    model[0][0].register_forward_hook(lambda *_: fired.append("after"))
    model[0].register_full_backward_hook(lambda *_: fired.append("backward"))
    for _ in range(CALLS):
        training(device)(model)
    assert fired == ["before", "after", "backward"] * CALLS


@pytest.mark.parametrize("strategy", ["auto", "streams"])
def test_an_input_that_comes_back_only_later_is_a_copy(device, strategy):
    skips = []
    model = ParallelBranches(
        [Apply(lambda self, x: x if skips else x + 1)], device, strategy=strategy
    )
    x = torch.ones(1, device=device)
    model(x), model(x)
    skips.append(True)
    model(x)[0].zero_()
    assert x.item() == 1


def test_a_branch_that_asks_for_its_inputs_gradient_does_not_change_the_callers():
    model, x = ParallelBranches([Apply(lambda self, x: x.requires_grad_() * 1)]), torch.ones(1)
    for _ in range(3):
        model(x)
    assert not x.requires_grad


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_it_compiles_to_one_graph():
    model, loop = pair([nn.Sequential(nn.ReLU(inplace=True), mlp()), mlp()], "cpu", "cat")
    model.compile(fullgraph=True, backend="eager")
    assert_acts_alike(model, loop, training("cpu"), calls=2)
