"""Check once that torch has all the private names that scheduling and tracing need."""

from functools import cache
from operator import attrgetter

import torch
from torch import Tensor, nn

from . import hooks, operators, scalers, surroundings, tensors
from .fail_safe import NO_TRACING, optional, required


@cache
@required
def check_scheduling() -> bool:
    """Raise unless torch has the private names needed to run tasks on streams and threads."""
    for probe in (
        surroundings.under_transform,
        surroundings.under_dispatch_mode,
        surroundings.under_function_mode,
        surroundings.under_data_parallel,
        surroundings.saved_tensor_hooks,
        surroundings.in_backward,
        surroundings.in_custom_function,
        tensors.next_node_number,
        hooks.has_global_module_hooks,
        hooks.has_global_optimizer_hooks,
        hooks.hooks_registered,
    ):
        probe()
    hooks.module_hooks(nn.Module())
    # These cannot be called here, where a mode may be watching and no backward runs.
    attrgetter("_version", "_backward_hooks", "_indices", "_values")(Tensor)
    attrgetter(
        "_C._functorch.is_legacy_batchedtensor",
        "_C._FunctionBase._sequence_nr",
        "autograd.Variable._execution_engine.queue_callback",
        "ops.aten._unsafe_view",
    )(torch)
    return True


@cache
@required
def check_tracing() -> bool:
    """Raise unless torch has the private names needed to schedule, trace and record operations."""
    check_scheduling()
    with (
        surroundings.without_dispatch_modes(),
        surroundings.without_function_modes(),
        surroundings.without_autocast(),
        surroundings.constants_made_on_cpu(),
        surroundings.pushed(surroundings.DispatchMode()),
    ):
        surroundings.kernel_choices()
    tensors.running_node_number()
    scalers.running_scalers()
    operators.composite_kernel(torch.ops.aten.add_.Tensor)
    operators.has_autocast_kernel(torch.ops.aten.add_.Tensor, "cpu")
    operators.written_parameters(torch.ops.aten.add_.Tensor)
    hooks.module_call()
    hooks.step_code()
    attrgetter(
        "Tensor._post_accumulate_grad_hooks",
        "_C._autograd._get_current_graph_task_keep_graph",
        "_C._functorch.is_functorch_wrapped_tensor",
        "ops.aten.add.Tensor._op_dk",
    )(torch)
    return True


can_schedule = cache(optional("the work runs as a plain loop", lambda: False)(check_scheduling))
_can_trace = cache(optional(NO_TRACING, lambda: False)(check_tracing))


def can_trace() -> bool:
    """Tell whether ``check_tracing`` passes. If not, the user gets one warning."""
    return can_schedule() and _can_trace()


def needs_plain_loop() -> bool:
    """Tell whether to run a plain loop: under a compiler or transform, or on unsupported torch."""
    return torch.compiler.is_compiling() or not can_schedule() or surroundings.under_transform()
