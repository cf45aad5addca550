"""Work with ``torch.compile``: hide callbacks from it, and detect the CUDA graphs it uses."""

import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar

import torch

from .fail_safe import optional

_Function = TypeVar("_Function", bound=Callable[..., Any])


@optional("tracing imports the compiler, and is slower", torch.compiler.disable)
def hidden_from_compiler(function: _Function) -> _Function:
    """Keep ``torch.compile`` from tracing a callback, or anything that the callback calls.

    ``torch.compiler.disable`` does the same, but imports the compiler, which takes seconds.
    """
    frames = torch._C._dynamo.eval_frame
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def replays_graphs(value: Any) -> bool | None:
    """Tell whether a compiled or graphed function replays CUDA graphs. None for anything else."""
    if not isinstance(value, FunctionType):
        return isinstance(value, torch.cuda.CUDAGraph) or None
    if value.__code__.co_qualname.startswith("make_graphed_callables.<locals>"):
        return True
    if (settings := vars(value).get("get_compiler_config")) is None:
        return None
    return bool((settings() or {}).get("triton.cudagraphs", True))  # Other backends do not say.


_graph_counts: set[str] = set()  # Every state of the compiler's graph counters seen so far.


@optional("a recording does not notice when torch.compile records CUDA graphs", lambda: 0)
def cublas_clearings() -> int:
    """Return a number that grows when ``torch.compile`` has freed all workspaces of cuBLAS.

    It does so whenever it warms up or records a CUDA graph, though other graphs still use them.
    """
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    if trees is not None and torch._C._is_key_in_tls("tree_manager_containers"):
        for container in torch._C._get_obj_in_tls("tree_manager_containers").values():
            manager = container.tree_manager
            counts = manager and (manager.graph_counter, manager.warmup_node_counter)
            _graph_counts.add(f"{id(container)} {id(manager)} {counts}")
    return len(_graph_counts)
