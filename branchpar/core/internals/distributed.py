"""Read and drive the parts of ``DistributedDataParallel``, and recognise FSDP's modules."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .fail_safe import optional, required

_LOSS = "steps under DistributedDataParallel are not replayed"
# FSDP sets this on each module whose weights it gathers and frees, through it or through a parent.
SHARDED = "_is_fsdp_managed_module"
_DEFAULT_HOOKS = "torch.distributed.algorithms.ddp_comm_hooks.default_hooks"
# The attributes that a forward writes, and the methods that stand around the wrapped module.
WORKING_STATE = "modules_buffers", "named_module_buffers", "_has_rebuilt_buckets"
FORWARD_PARTS = "_pre_forward", "_post_forward", "_sync_buffers"


class Bucket(NamedTuple):
    """A buffer laid out as one of a reducer's buckets, with a view for each of its parameters."""

    handle: Any
    flat: Tensor
    parameters: list[Tensor]
    views: list[Tensor]


@optional(_LOSS, lambda module, trains: "has changed in this version of torch")
def unusual_option(module: Any, trains: bool) -> str | None:
    """Name an option with which DDP does more than send its buffers and reduce its buckets."""
    attrgetter(*WORKING_STATE, *FORWARD_PARTS, "_get_ddp_logging_data")(module)
    attrgetter("_get_zeros_like_grad_buckets", "_run_comm_hook")(module.reducer)
    hooks = [hook for hook, _ in module._comm_hooks]
    options = {
        "join()": module._join_config.enable,
        "mixed_precision": module.mixed_precision,
        "a hook for its buffers": hasattr(module, "buffer_hook"),
        "a reducer in Python": module._use_python_reducer,
        "delay_all_reduce_named_params": module._delay_all_reduce_params,
        "find_unused_parameters": trains and module.find_unused_parameters,
        # Nothing then shows whether an earlier forward has left its reducer waiting.
        "static_graph": trains and module.static_graph,
        "complex parameters": trains and any(map(Tensor.is_complex, module.parameters())),
        # Any other may read a gradient, step an optimizer or draw random numbers.
        "a communication hook that is not one of torch's default_hooks": trains
        and any(h.__module__ != _DEFAULT_HOOKS or "<locals>" in h.__qualname__ for h in hooks),
    }
    return next((f"has {name}" for name, is_used in options.items() if is_used), None)


@optional(_LOSS, lambda module: False)
def is_reducer_at_rest(module: Any) -> bool:
    """Tell whether DDP's buckets are final, and no forward has left it waiting for a backward."""
    if not module._has_rebuilt_buckets or module.static_graph:
        return module._has_rebuilt_buckets
    try:  # Only a reducer that waits looks at the index, and it refuses one that is out of range.
        module.reducer._autograd_hook(2**30)
    except RuntimeError:
        return False
    return True


@optional(_LOSS, lambda module: ())
def replica_settings(module: Any) -> tuple[Any, ...]:
    """Return those of DDP's settings that may change during a run."""
    hooks = len(module._comm_hooks), "buffer_hook" in vars(module)
    options = module._join_config.enable, module.broadcast_buffers, module.find_unused_parameters
    return *hooks, *options, module.static_graph, module.process_group


@required
def hook_takes_mean(module: Any) -> bool:
    """Tell whether DDP leaves it to a communication hook to divide by the number of ranks."""
    return bool(module._get_ddp_logging_data().get("comm_hook"))


@required
def new_buckets(module: Any) -> list[Bucket]:
    buckets = []
    for handle in module.reducer._get_zeros_like_grad_buckets():
        # The reducer keeps a dense parameter's own order of elements.
        views = [
            view.as_strided(p.shape, p.stride())
            if view.shape == p.shape and torch.empty_like(p, device="meta").stride() == p.stride()
            else view
            for p, view in zip(handle.parameters(), handle.gradients(), strict=True)
        ]
        buckets.append(Bucket(handle, handle.buffer(), handle.parameters(), views))
    return buckets


@required
def bucket_reducer(module: Any) -> Callable[[Any], Any]:
    """Return what starts the collective of a bucket's handle, as a backward would, for a future."""
    return module.reducer._run_comm_hook


@required
def buffer_groups(module: Any) -> list[list[Tensor]]:
    """Return DDP's buffers, in one group for each broadcast that it makes."""
    module._assign_modules_buffers()
    buffers, sizes = module.modules_buffers, [module.broadcast_bucket_size]
    assign = torch.distributed._compute_bucket_assignment_by_size
    groups = assign(buffers, sizes)[0] if buffers else []
    return [[buffers[index] for index in group] for group in groups]


@required
def leave_dispatch_modes() -> None:
    """Pop all dispatch modes. Autograd restores them after each node, and after its callbacks."""
    for _ in range(torch._C._len_torch_dispatch_stack()):
        torch._C._pop_torch_dispatch_stack(None)


@required
@torch.inference_mode(False)
def swap_nodes(leaf: Tensor, other: Tensor) -> None:
    """Swap the ``AccumulateGrad`` nodes of a leaf and its alias. All else stays with the leaf."""
    torch.clear_autocast_cache()  # Torch swaps no tensor that this refers to.
    torch._C._swap_tensor_impl(leaf, other)
    leaf.data, leaf.requires_grad = other.data, other.requires_grad
    if leaf.grad_dtype != other.grad_dtype:  # Once set, it no longer follows the leaf's dtype.
        leaf.grad_dtype = other.grad_dtype
    leaf.grad, other.grad = other.grad, None
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if (hooks := getattr(leaf, name)) is not None:  # This ties them to the tensor in C++.
            setattr(leaf, name, hooks)
