"""Read and reset the private state of a ``GradScaler``."""

import sys
import traceback
from typing import Any

import torch

from .fail_safe import required


def running_scalers() -> list[torch.amp.GradScaler]:
    """Return the ``GradScaler`` objects whose methods this thread is inside."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    code = torch.amp.GradScaler._unscale_grads_.__code__
    return [frame.f_locals["self"] for frame in frames if frame.f_code is code]


@required
def scaler_settings(scaler: torch.amp.GradScaler) -> tuple[Any, ...]:
    """Return the scaler's settings that a recording depends on, but not its tensors' values."""
    return (
        scaler._enabled,
        scaler._enabled and (id(scaler._scale), id(scaler._growth_tracker)),
        scaler._enabled and (scaler._growth_factor, scaler._backoff_factor),
        scaler._enabled and (scaler._growth_interval, is_scaler_mid_step(scaler)),
    )


@required
def is_scaler_mid_step(scaler: torch.amp.GradScaler) -> bool:
    """Tell whether the scaler has unscaled or stepped since its last ``update``."""
    return scaler._enabled and bool(scaler._per_optimizer_states)


@required
def forget_scaler_step(scaler: torch.amp.GradScaler) -> None:
    if scaler._enabled:
        scaler._per_optimizer_states.clear()
