"""Work with ``torch.compile``: hide callbacks from it, and read its graphs and its guards."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from importlib import import_module
from types import CodeType, FunctionType
from typing import Any, TypeVar

import torch

from .fail_safe import optional, required

_Function = TypeVar("_Function", bound=Callable[..., Any])
_NOT_COMPILED = "code under torch.compile is not replayed"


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


def _compiler_module(name: str) -> Any:
    """Return a module of the compiler. Until something has imported it, nothing can be compiled."""
    return sys.modules.get(f"torch.{name}")


@optional(_NOT_COMPILED, list)
def compiler_entry_points() -> list[tuple[Any, str]]:
    """Return three functions of the compiler, each as (owner, name), or none if it is not loaded.

    They run a graph of Inductor, turn Dynamo on or off for a thread, and enclose each compilation.
    """
    if _compiler_module("_dynamo") is None:
        return []
    points = [
        (import_module("torch._inductor.output_code").CompiledFxGraph, "__call__"),
        (torch._dynamo.eval_frame, "_maybe_set_eval_frame"),
        (type(torch._dynamo.callback_handler), "install_callbacks"),
    ]
    for owner, name in points:
        getattr(owner, name)
    return points


@required
def compiled_graph_effects(graph: Any) -> tuple[list[int], bool]:
    """Return the inputs that a graph of Inductor writes to, and whether it replays CUDA graphs."""
    has_graphs = bool(graph.fx_kwargs.get("cudagraphs")) and not graph.disabled_cudagraphs_reason
    return list(graph.mutated_input_idxs), has_graphs


@optional("a recording does not notice torch.compiler.set_stance", lambda: None)
def compiler_stance() -> str | None:
    frames = _compiler_module("_dynamo.eval_frame")
    return "default" if frames is None else frames._stance.stance


@optional(_NOT_COMPILED, dict)
def compiled_codes() -> dict[int, CodeType]:
    """Return, by the id of each code object that Dynamo has written, the one that it replaces."""
    return torch._dynamo.utils.orig_code_map.values if _compiler_module("_dynamo") else {}


@optional(_NOT_COMPILED, lambda code: None)
def guards_of_compiled(code: CodeType) -> tuple[str, dict[str, Any]] | None:
    """Return the guards of code that Dynamo has written, as text, and the helpers that they name.

    The text has a line for each check and each value, as in ``source=L['self'].config.beta,``.
    """
    if (original := compiled_codes().get(id(code))) is None or not compiler_entry_points():
        return None
    entries = torch._C._dynamo.eval_frame._debug_get_cache_entry_list(original)
    managers = [entry.guard_manager for entry in entries if entry.code is code]
    if not managers or "GuardManager" not in (text := str(managers[0])):
        return None
    return text, dict(managers[0].closure_vars or {})


@required
def overwrites_saved_tensors(node: Any) -> bool:
    """Tell whether an autograd node is a compiled backward that reuses its saved tensors."""
    if type(node).__name__ != "CompiledFunctionBackward":
        return False
    return bool(node._forward_cls.metadata.bw_donated_idxs)


@required
def retaining_compiled_graphs() -> AbstractContextManager[Any]:
    """Allow ``retain_graph=True`` for a backward that ``overwrites_saved_tensors``."""
    return torch._functorch.config.patch(donated_buffer=False)


@optional("code that asks about a capture may replay slower, or run eagerly", list)
def capture_queries() -> list[tuple[Any, str]]:
    """Return (owner, name) of the function behind ``torch.cuda.is_current_stream_capturing``."""
    return [(torch.cuda.graphs, torch.cuda.graphs._cuda_isCurrentStreamCapturing.__name__)]
