"""What the library has to know of ``torch.compile``."""

from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar

import torch

from .fail_safe import optional

_Function = TypeVar("_Function", bound=Callable[..., Any])


@optional("tracing imports the compiler, and is slower", torch.compiler.disable)
def hidden_from_compiler(function: _Function) -> _Function:
    """Keep ``torch.compile`` from taking a callback, and all that it calls, for the user's code.

    ``torch.compiler.disable`` does the same, but imports the compiler, which takes seconds.
    """
    frames = torch._C._dynamo.eval_frame
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    frames.set_code_exec_strategy(function.__code__, strategy)
    return function


@optional("a solver that cannot be compiled raises", tuple)
def compile_errors() -> tuple[type[Exception], ...]:
    """Return what ``torch.compile`` raises before it has run anything."""
    return torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit


def replays_graphs(value: Any) -> bool | None:
    """Tell whether a compiled or graphed function replays CUDA graphs. None for anything else."""
    if not isinstance(value, FunctionType):
        return isinstance(value, torch.cuda.CUDAGraph) or None
    if value.__code__.co_qualname.startswith("make_graphed_callables.<locals>"):
        return True
    if (settings := vars(value).get("get_compiler_config")) is None:
        return None
    return bool((settings() or {}).get("triton.cudagraphs", True))  # Other backends do not say.
