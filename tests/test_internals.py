"""Torch's private API still means what ``branchpar.core.internals`` takes it to mean."""

import collections
import contextlib
import cProfile
import ctypes
import itertools
import sys
import warnings
from unittest import mock

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from branchpar.core import internals
from branchpar.core.dispatch.modes import FunctionTracer, Tracer
from tests.loop import Apply


def inside(context, probe):
    with context:
        return probe()


def inside_vmap(probe):
    seen = []
    torch.vmap(lambda x: seen.append(probe()) or x)(torch.ones(1))
    return seen[0]


def inside_function(probe, phase):
    seen = {}

    class Probe(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: seen.update(forward=probe()) or x * 1)
        backward = staticmethod(lambda ctx, gradient: seen.update(backward=probe()) or gradient)

    Probe.apply(torch.ones((), requires_grad=True)).backward()
    return seen[phase]


@pytest.mark.parametrize(
    ("probe", "surround"),
    [
        (internals.under_transform, inside_vmap),
        (internals.under_profiler, lambda p: inside(torch.autograd.profiler.profile(), p)),
        (internals.under_transform, lambda p: inside(torch.autograd.forward_ad.dual_level(), p)),
        (internals.under_dispatch_mode, lambda p: inside(FlopCounterMode(display=False), p)),
        (internals.under_function_mode, lambda p: inside(torch.device("meta"), p)),
        (
            internals.under_users_saved_tensor_hooks,
            lambda p: inside(torch.autograd.graph.save_on_cpu(), p),
        ),
        (internals.in_custom_function, lambda p: inside_function(p, "forward")),
        (internals.in_backward, lambda p: inside_function(p, "backward")),
        (
            internals.has_global_module_hooks,
            lambda p: inside(nn.modules.module.register_module_forward_pre_hook(print), p),
        ),
        (
            internals.has_global_optimizer_hooks,
            lambda p: inside(register_optimizer_step_pre_hook(print), p),
        ),
    ],
)
def test_surroundings_are_seen(probe, surround):
    assert (probe(), surround(probe), probe()) == (False, True, False)


def test_no_feature_is_off():
    assert internals.check_scheduling() and internals.check_tracing()


@pytest.mark.real_devices
def test_data_parallel_is_seen(alone):
    model = Apply(lambda self, _: internals.under_data_parallel())
    assert (model(0), nn.parallel.DistributedDataParallel(model)(0), model(0)) == (
        False,
        True,
        False,
    )


@pytest.mark.real_devices
def test_buckets_are_laid_out_as_the_reducers(alone):
    def keep(_, bucket):
        sent.append(bucket.buffer().clone())
        (future := torch.futures.Future()).set_result(bucket.buffer())
        return future

    layers = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last), nn.BatchNorm2d(3)
    model, sent = nn.parallel.DistributedDataParallel(nn.Sequential(*layers)), []
    assert not internals.hook_takes_mean(model) and not internals.unusual_option(model, True)
    model.register_comm_hook(None, keep)
    assert internals.hook_takes_mean(model) and internals.unusual_option(model, True)
    for is_settled in (False, True):
        model(torch.randn(2, 2, 3, 3)).pow(3).sum().backward()
        assert internals.is_reducer_at_rest(model) == is_settled
    (bucket,) = internals.new_buckets(model)
    for view, parameter in zip(bucket.views, bucket.parameters, strict=True):
        view.copy_(parameter.grad)
    internals.bucket_reducer(model)(bucket.handle)
    assert len(sent) == 3 and torch.equal(sent[1], sent[2])
    assert [len(group) for group in internals.buffer_groups(model)] == [2, 1]
    output = model(torch.randn(2, 2, 3, 3))
    assert not internals.is_reducer_at_rest(model)
    output.sum().backward()
    assert internals.is_reducer_at_rest(model) and len(sent) == 4


def test_autograd_restores_the_modes_that_a_hook_or_a_callback_leaves():
    def leave(_):
        seen.append(internals.under_dispatch_mode())
        internals.leave_dispatch_modes()
        internals.after_backward(internals.leave_dispatch_modes)
        seen.append(internals.under_dispatch_mode())

    leaves, seen = [torch.ones(1, requires_grad=True) for _ in "ab"], []
    for leaf in leaves:
        leaf.register_post_accumulate_grad_hook(leave)
    with internals.pushed(Tracer(lambda op: op.run())):
        (leaves[0] * leaves[1]).backward()
        assert seen == [True, False] * 2 and internals.under_dispatch_mode()


def test_a_leaf_keeps_all_but_its_node_in_a_swap():
    leaf, seen = nn.Parameter(torch.ones(1)), []
    node, alias = torch.autograd.graph.get_gradient_edge(leaf).node, leaf.detach()
    node.register_hook(lambda *_: seen.append("node"))
    leaf.register_hook(lambda _: seen.append("leaf"))
    for _ in range(2):
        internals.swap_nodes(leaf, alias)
        (leaf * 2).backward()
    assert seen == ["leaf", "leaf", "node"] and leaf.grad == 4
    leaf.data, leaf.grad = leaf.data.double(), None
    assert leaf.grad_dtype is torch.float64


def test_the_stream_warning_is_off_for_one_backward():
    def switch_off():
        if internals.in_backward():
            internals.no_stream_mismatch_warning_in_this_backward()
        return is_on()

    is_on = torch._C._warn_on_accumulate_grad_stream_mismatch
    assert (is_on(), inside_function(switch_off, "backward"), is_on()) == (True, False, True)


def test_modes_can_be_set_aside():
    with FlopCounterMode(display=False), internals.without_dispatch_modes():
        assert not internals.under_dispatch_mode()


def test_kernel_choices_follow_the_switches():
    before = internals.kernel_choices()
    torch.set_float32_matmul_precision("high")
    try:
        assert internals.kernel_choices() != before
    finally:
        torch.set_float32_matmul_precision("highest")


def test_hooks_are_found():
    layer, count = nn.Linear(1, 1), internals.hooks_registered()
    optimizer = torch.optim.SGD(layer.parameters())
    assert not any(internals.module_hooks(layer) + internals.optimizer_hooks(optimizer))
    assert not any(internals.gradient_hooks([layer.weight, layer.bias]))

    for kind in ("forward", "forward_pre", "full_backward", "full_backward_pre"):
        getattr(layer, f"register_{kind}_hook")(print)
    optimizer.register_step_pre_hook(print), optimizer.register_step_post_hook(print)
    layer.weight.register_hook(print), layer.bias.register_post_accumulate_grad_hook(print)
    node = (layer.weight * 2).grad_fn
    node.register_hook(print)
    assert internals.hooks_registered() == count + 9
    assert all(internals.module_hooks(layer) + internals.optimizer_hooks(optimizer))
    assert all(any(internals.gradient_hooks([own])) for own in (layer.weight, layer.bias))
    for table in (internals.tensor_hooks(layer.weight), internals.node_hooks(node)):
        assert list(table.values()) == [print]


def test_versions_and_node_numbers():
    x, number = torch.ones(2, requires_grad=True), internals.next_node_number()
    y = x * 2
    assert internals.node_number(y.grad_fn) == number
    assert not internals.is_python_node(y.grad_fn)
    y.detach()[0].zero_()
    assert internals.version(y) == 1


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_dense_parts():
    assert len(internals.dense_parts(torch.eye(2).to_sparse())) == 2
    assert len(internals.dense_parts(torch.eye(2).to_sparse_csr())) == 3


def test_operators():
    aten = torch.ops.aten
    assert internals.composite_kernel(aten.item.default)(torch.tensor(3)) == 3
    assert internals.composite_kernel(aten.add.Tensor) is None
    assert internals.has_autocast_kernel(aten.mm.default, "cuda")
    assert not internals.has_autocast_kernel(aten.add.Tensor, "cpu")
    assert internals.written_parameters(aten.add_.Tensor) == [(0, "self")]
    written = internals.written_parameters(aten.native_batch_norm.default)
    assert [name for _, name in written] == ["running_mean", "running_var"]


def test_untracked_views_share_memory():
    base = torch.zeros(2)
    with internals.without_view_tracking():
        view = base.as_strided((1,), (1,), 1)
    view.add_(1)
    assert (base.tolist(), view._base) == ([0, 1], None)


def test_the_running_node_and_direct_application():
    class Probe(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 1)
        backward = staticmethod(lambda ctx, gradient: gradient * internals.running_node_number())

    x = torch.ones((), dtype=torch.float64, requires_grad=True)
    y = internals.direct_apply(Probe)(x)
    y.backward()
    assert x.grad == internals.node_number(y.grad_fn)


def test_fused_subtraction():
    tensors = [torch.full((2,), 7.0)]
    internals.fused_subtract_(tensors, [torch.full((2,), 2.0)], torch.tensor(3.0))
    assert tensors[0].tolist() == [1, 1]


def test_writes_to_dicts_show():
    module = nn.Linear(1, 1)
    stamp = internals.dict_stamp([vars(module), module._buffers])
    stamps = [stamp(), stamp()]
    for write in (module.eval, lambda: module.register_buffer("a", None), module._buffers.clear):
        write()
        stamps.append(stamp())
    assert [old == new for old, new in itertools.pairwise(stamps)] == [True, False, False, False]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "change",
    [
        lambda weight: setattr(weight, "data", weight.data.t()),
        lambda weight: setattr(weight, "data", weight.data[:1]),
        lambda weight: setattr(weight, "data", weight.data.double()),
        lambda weight: setattr(weight, "data", weight.data.clone()),
        lambda weight: weight.requires_grad_(False),
    ],
)
def test_a_tensors_form_is_checked(change, mode):
    weights = [nn.Parameter(torch.ones(2, 2)) for _ in range(2)]
    with mode():
        check = internals.tensor_check(weights)
        assert check()
    change(weights[1])
    with mode():
        assert not check()


def test_users_of_a_storage():
    tensor = torch.ones(2)
    assert internals.is_sole_user(tensor)
    view = tensor.detach()
    assert not internals.is_sole_user(tensor)
    del view
    assert internals.is_sole_user(tensor)


def test_arguments_and_out_variants():
    aten = torch.ops.aten
    assert internals.default_arguments(aten.add.Tensor) == {"self": None, "other": None, "alpha": 1}
    assert internals.parameter_names(aten.add.Tensor) == ["self", "other", "alpha"]
    assert internals.cpu_out_variant(aten.add.Tensor) == (aten.add.out, "out")
    assert internals.cpu_out_variant(aten.relu.default) is None  # It would allocate all the same.
    assert internals.has_out_argument(aten.add.out) > internals.has_out_argument(aten.add_.Tensor)
    assert internals.is_symbolic_zero(torch._efficientzerotensor(1))


@pytest.mark.accelerators(1)
def test_a_constant_is_copied_where_a_dispatch_mode_sees_it(device):
    def operations():
        seen = []
        with Tracer(lambda op: seen.append(op.name) or op.run()):
            torch.tensor([1.0], device=device)
        return seen

    assert inside(internals.constants_made_on_cpu(), operations) == ["lift_fresh", "_to_copy"]
    assert operations() == ["lift_fresh"]


def test_an_alias_without_ownership_shares_memory_but_does_not_hold_it():
    tensor = torch.arange(6.0).view(2, 3)[:, 1:].clone().T
    alias = internals.alias_without_ownership(tensor)
    tensor.add_(1)
    assert torch.equal(alias, tensor) and alias.stride() == tensor.stride()
    assert alias.untyped_storage() is not tensor.untyped_storage()


def test_a_view_without_a_base_is_differentiable():
    leaf = torch.ones(2, 3, requires_grad=True)
    view = internals.view_without_base(leaf.T)
    view.sum().backward()
    assert view._base is None and view.data_ptr() == leaf.data_ptr() and leaf.grad.all()


def test_autocast_is_switched_off():
    square = torch.ones(2, 2)
    with torch.autocast("cpu"), internals.without_autocast():
        assert (square @ square).dtype is torch.float32


def test_a_scaler_is_found_and_its_stage_is_known():
    scaler, weight, found = torch.amp.GradScaler("cpu"), torch.ones(1, requires_grad=True), []
    optimizer = torch.optim.SGD([weight])
    scaler.scale(weight.sum()).backward()
    at_rest = internals.scaler_settings(scaler)
    with Tracer(lambda op: found.extend(internals.running_scalers()) or op.run()):
        scaler.unscale_(optimizer)
    assert set(found) == {scaler} and internals.scaler_settings(scaler) != at_rest
    assert internals.is_scaler_mid_step(scaler)
    internals.forget_scaler_step(scaler)
    assert not internals.is_scaler_mid_step(scaler)
    scaler.step(optimizer)
    scaler.update()
    assert internals.scaler_settings(scaler) == at_rest
    scaler.set_backoff_factor(0.1)
    assert internals.scaler_settings(scaler) != at_rest


def test_function_modes_are_seen_and_set_aside():
    with torch.device("meta"), torch.device("meta"):
        assert internals.under_function_mode()
        assert inside(internals.without_function_modes(), lambda: torch.ones(1)).is_cpu
    assert not internals.under_function_mode()


def test_the_innermost_saved_tensor_hooks():
    hooks = torch.autograd.graph.saved_tensors_hooks
    with hooks(abs, abs), hooks(min, max):
        assert internals.saved_tensor_hooks() == (min, max)
    assert internals.saved_tensor_hooks() is None


def test_a_noted_step_keeps_a_scheduler_from_warning():
    def scheduler():
        optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
        return torch.optim.lr_scheduler.StepLR(optimizer, 1)

    with pytest.warns(UserWarning, match="before `optimizer.step"):
        scheduler().step()
    noted = scheduler()
    internals.note_step(noted.optimizer)
    with warnings.catch_warnings(action="error"):
        noted.step()


def test_wrapped_tensors_are_told_apart():
    seen, x = [], torch.ones(2, requires_grad=True)

    def look(tensor):
        seen.append((internals.is_batched(tensor), internals.is_transformed(tensor)))
        return tensor

    y = look(x * 2)
    torch.vmap(look)(y)
    y.register_hook(look)
    torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)
    assert seen == [(False, False), (False, True), (True, False)]


def test_a_callback_runs_after_the_last_node():
    x, seen = torch.ones((), requires_grad=True), []
    y = x * 2
    y.register_hook(lambda _: internals.after_backward(lambda: seen.append(x.grad.item())))
    y.backward()
    assert seen == [2]


def test_dispatch_keys_are_put_back():
    with internals.dispatch_keys_kept():
        torch.set_autocast_enabled("cpu", True)
    assert not torch.is_autocast_enabled("cpu")


def test_checks_are_off_for_a_while():
    is_on = torch._C._warn_on_accumulate_grad_stream_mismatch
    assert (inside(internals.no_stream_mismatch_warning(), is_on), is_on()) == (False, True)


def test_distributions_check_their_arguments_through_one_function():
    def says_yes(function, args, kwargs):
        return internals.is_validity_check(function) or function(*args, **kwargs)

    with FunctionTracer(says_yes):
        torch.distributions.Normal(0.0, -1.0)
        torch.distributions.Exponential(1.0).log_prob(torch.tensor(-1.0))
    with pytest.raises(ValueError, match="scale"):
        torch.distributions.Normal(0.0, -1.0)


@pytest.mark.filterwarnings("ignore:.*a kernel for each tensor")
@pytest.mark.parametrize("is_missing", [False, True])
@pytest.mark.parametrize("name", [name for name in vars(internals) if name.startswith("foreach_")])
def test_operations_on_lists(monkeypatch, name, is_missing):
    if is_missing:
        monkeypatch.delattr(torch, f"_{name}")
    method = name.removeprefix("foreach_").replace("maximum_", "clamp_min_")
    tensors, expected = ([torch.tensor([1.0, 9.0])] for _ in range(2))
    others = [] if method in ("neg", "sqrt") else [torch.tensor([4.0, 3.0])]
    result = getattr(internals, name)(tensors, *[others][: len(others)])
    found = tensors if name.endswith("_") else result
    assert torch.equal(found[0], getattr(expected[0], method)(*others))


def test_a_registered_container_is_opened_and_rebuilt():
    node, queue = internals.registered_pytree(collections.deque), collections.deque([1, 2], 3)
    children, context = node.flatten_fn(queue)
    assert children == [1, 2] and node.unflatten_fn(children, context).maxlen == 3
    assert internals.registered_pytree(int) is None


@pytest.mark.gpus(1)
def test_an_abandoned_pool_is_given_back():
    torch.cuda.init()
    device, pool = torch.device("cuda", 0), torch.cuda.graph_pool_handle()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    torch._C._cuda_beginAllocateToPool(0, pool)
    torch.empty(2**24, device=device)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() > before
    internals.abandon_pool(torch.cuda.CUDAGraph(), device, pool)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= before


@pytest.mark.parametrize(
    ("version", "ends_allocation", "has_ended", "releases"),
    [
        ("2.11.0", False, False, 1),
        ("2.12.0", True, False, 1),
        ("2.13.1", True, False, 1),
        ("2.13.0", True, True, 0),
        ("2.14.0", True, False, 0),
    ],
)
def test_a_failed_captures_pool_is_released_once(
    monkeypatch, version, ends_allocation, has_ended, releases
):
    """What each version's ``capture_end`` leaves behind is taken from its source."""
    graph = mock.Mock(pool=mock.Mock(side_effect=None if has_ended else RuntimeError))
    end, release = mock.Mock(side_effect=RuntimeError if ends_allocation else None), mock.Mock()
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", end, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_releasePool", release, raising=False)
    internals.abandon_pool(graph, torch.device("cuda", 0), (0, 1))
    assert release.call_count == releases


@pytest.mark.gpus(1)
def test_the_driver_and_the_contexts(device):
    internals.launch_nothing()
    assert internals.has_context(device)
    assert internals.driver_function("DriverGetVersion")(ctypes.byref(ctypes.c_int())) == 0


def test_a_mode_is_pushed_for_this_thread_alone():
    seen = []
    with internals.pushed(Tracer(lambda op: seen.append(op.name) or op.run())):
        torch.ones(1).neg()
        assert not torch.utils._python_dispatch.is_in_torch_dispatch_mode()
    assert seen == ["ones", "neg"] and not internals.under_dispatch_mode()


def test_the_compiler_leaves_the_tracer_and_its_listener_alone():
    compiled = []

    def backend(graph, inputs):
        compiled.extend(node.target for node in graph.graph.nodes if node.op == "call_method")
        return graph.forward

    def note(tensor):
        return tensor.cos()

    def listener(op):
        note(torch.ones(2))
        return op.run()

    # The generator keeps rand out of the graphs, so it runs while the compiler watches all frames.
    function = torch.compile(lambda x, g: x.sin() + torch.rand(1, generator=g), backend=backend)
    with internals.pushed(Tracer(listener)):
        function(torch.ones(2), torch.Generator())
    assert compiled == ["sin"]


@pytest.mark.parametrize("surround", [contextlib.nullcontext, cProfile.Profile])
def test_calls_of_modules_and_steps_of_optimizers_are_seen(surround):
    layer, seen = nn.Linear(1, 1), []
    compiled = torch.compile(nn.Sequential(nn.Tanh()), backend="eager", fullgraph=True)
    optimizer = torch.optim.SGD(layer.parameters())
    with surround():
        before = sys.getprofile()
        with internals.watching_calls(seen.append):
            compiled(layer(torch.ones(1)))
            optimizer.step()
        assert sys.getprofile() is before
    assert [own for own in seen if own in (layer, compiled, optimizer)] == [
        layer,
        compiled,
        optimizer,
    ]


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_and_its_repeat_are_found(is_reentrant):
    def function(x):
        seen.append((internals.may_be_checkpointed(), *internals.running_checkpoints()))
        return x.sin()

    seen = []
    checkpoint(function, torch.ones(1, requires_grad=True), use_reentrant=is_reentrant).backward()
    function(torch.ones(1))
    (_, (first, none)), (_, (again, number)), _ = seen
    assert first is again and none is None and number >= 0
    assert [own[0] for own in seen] == [True, True, False]


def test_compiled_functions_say_whether_they_replay_graphs():
    functions = [torch.compile(lambda x: x, mode=mode) for mode in ("default", "reduce-overhead")]
    assert list(map(internals.replays_graphs, [*functions, inside, 1])) == [False, True, None, None]


def test_a_storage_that_no_tensor_uses():
    storage = (tensor := torch.ones(2)).untyped_storage()
    assert not internals.is_only_reference(storage)
    del tensor
    assert internals.is_only_reference(storage)


def test_addresses_are_checked(device):
    tensors = [torch.ones(2, device=device) for _ in range(3)]
    check, kept = internals.address_check(tensors), tensors[2].data
    assert check(tensors)
    tensors[2].data = kept.clone()
    assert not check(tensors)


def test_references_are_counted_in_python_and_in_torch():
    tensor, holders = torch.ones(2), [torch.ones(2), torch.ones(2)]
    count, counts = internals.reference_counter([tensor.untyped_storage()]), []
    for hold in (holders.append, lambda x: holders.append(x.detach())):
        hold(tensor)
        counts.append(count([tensor]))
    for holder in holders[:2]:
        holder.grad = tensor
        counts.append(count([tensor]))
    assert counts == sorted(set(counts))


@pytest.mark.gpus(1)
def test_the_compiler_is_there():
    major, minor = ctypes.c_int(), ctypes.c_int()
    assert internals.compiler_function("Version")(ctypes.byref(major), ctypes.byref(minor)) == 0
    assert major.value == int(torch.version.cuda.split(".")[0])


@pytest.mark.gpus(1)
def test_the_gates_of_the_cells(device):
    zeros, state = torch.zeros(1, 4, device=device), torch.ones(1, 1, device=device)
    assert internals.fused_gates("lstm")(zeros, zeros, state)[1].item() == 0.5
    assert internals.fused_gates("gru")(zeros[:, :3], zeros[:, :3], state)[0].item() == 0.5


@pytest.mark.parametrize("retains", [False, True])
def test_a_backward_says_whether_it_keeps_the_graph(retains):
    seen, output = [], torch.ones((), requires_grad=True) * 1
    output.register_hook(lambda _: seen.append(internals.keeps_graph()))
    output.backward(retain_graph=retains)
    assert seen == [retains]


def test_tf32_and_the_backward_of_softmax():
    assert not internals.multiplies_in_tf32()
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        assert internals.multiplies_in_tf32()
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False
    found = internals.softmax_backward(torch.eye(2)[0], torch.full((2,), 0.5), 0, torch.float32)
    assert found.tolist() == [0.25, -0.25]


def test_memory_can_be_read_beside_a_transform():
    def read():
        with internals.without_transforms():
            return torch.ones(1).numpy().tolist()

    seen = []
    torch.func.grad(lambda x: seen.append(read()) or x)(torch.ones(()))
    assert seen == [[1]]
