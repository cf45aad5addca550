"""Find the activation checkpoints that a call is inside."""

import sys
import traceback
from types import GeneratorType
from typing import Any

import torch
from torch.utils import checkpoint as _checkpoint

from .fail_safe import optional
from .tensors import is_python_node


def may_be_checkpointed() -> bool:
    """Tell quickly whether the caller may be in a checkpoint's forward or its recomputation."""
    return (
        torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
        or not torch._C._is_fwd_grad_enabled()
        or torch._C._current_graph_task_id() != -1
    ) and not torch.is_inference_mode_enabled()


@optional("a checkpoint cannot repeat the draws of other devices", list)
def running_checkpoints() -> list[tuple[Any, int | None]]:
    """Return the activation checkpoints that this thread may be inside, innermost first.

    Any ``autograd.Function`` counts as a possible checkpoint. Each is paired with None, except that
    a checkpoint which is recomputing its forward is paired with the backward's id, and comes last.
    """
    checkpoints: dict[Any, int | None] = {}
    for frame, _ in traceback.walk_stack(sys._getframe()):
        code = frame.f_code
        first = code.co_varnames[0] if code.co_argcount else ""
        is_forward = code.co_name == "forward" and first != "self"
        is_backward = frame.f_globals is vars(torch.autograd.function) and first == "self"
        if (is_forward or is_backward) and is_python_node(context := frame.f_locals.get(first)):
            begun, repeated = ([], [context]) if is_backward else ([context], [])
        elif frame.f_globals is vars(_checkpoint):
            # A first run waits in a generator, and a repeat starts from the hook that unpacks.
            # Both are found by their types, since torch is free to rename its variables.
            waiting = [x.gi_frame for x in frame.f_locals.values() if isinstance(x, GeneratorType)]
            begun, repeated = _checkpoints_in(waiting), _checkpoints_in([frame])
        else:
            continue
        checkpoints |= dict.fromkeys(begun)
        if repeated:
            return [*checkpoints.items(), (repeated[0], torch._C._current_graph_task_id())]
    return list(checkpoints.items())


def _checkpoints_in(frames: list[Any]) -> list[Any]:
    values = (value for frame in frames if frame for value in frame.f_locals.values())
    return [value for value in values if type(value) is _checkpoint._CheckpointFrame]


def is_torchs_checkpoint(checkpoint: Any) -> bool:
    """Tell whether an object from ``running_checkpoints`` is of ``torch.utils.checkpoint``."""
    kind = getattr(checkpoint, "_forward_cls", type(checkpoint))
    return kind.__module__ == _checkpoint.__name__
