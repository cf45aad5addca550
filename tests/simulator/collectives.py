"""Collectives on simulated devices: gloo runs each at once, on the tensors' bytes on the CPU."""

import warnings
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map_only

from branchpar.core.internals import hidden_from_compiler

from . import graphs
from .library import host_alias
from .ordering import current_lane, launch

_library = torch.library.Library("c10d", "IMPL")
_NAMES = "allreduce_", "broadcast_", "allgather_"


@hidden_from_compiler
def _run(operator: OpOverload, /, *args: Any) -> Any:
    tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
    if graph := graphs.capturing(device := tensors[0].device):
        graph.forbid()
    dist.Work.unbox(operator(*tree_map_only(torch.Tensor, host_alias, args))[1]).wait()
    launch(operator.__name__, current_lane(device), tensors, tree_leaves(args[0]))
    (future := torch.futures.Future()).set_result(args[0])
    return args[0], torch._C._distributed_c10d._create_work_from_future(future).boxed()


def register() -> None:
    with warnings.catch_warnings(action="ignore"):  # Torch's own kernels want a backend.
        for name in _NAMES:
            operator = getattr(torch.ops.c10d, name).default
            _library.impl(operator, partial(_run, operator), "PrivateUse1", allow_override=True)
