"""Count a task's operations, and notice what would not be safe beside another thread."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from ...core import internals
from ...core.dispatch.ops import Op
from ...core.dispatch.tracer import traced_by
from ...core.runtime import observation
from ...core.state.reads import Reads
from ...core.state.shared import SharedState


@dataclass
class Workload:
    """What one call of a task was seen to do.

    Attributes:
        shared: The Python state to look at as it runs.
        devices: Those whose tensors its operations touch.
        switches: Whether it seeds torch, or changes a setting that holds for all threads.
    """

    shared: SharedState
    reads: Reads = field(default_factory=Reads)
    operations: int = 0
    devices: set[torch.device] = field(default_factory=set)
    draws: bool = False
    is_checkpointed: bool = False
    switches: bool = False


def _process_wide_settings() -> tuple[Any, ...]:
    return internals.kernel_choices(), torch.initial_seed()


@contextmanager
def measuring(workload: Workload) -> Iterator[None]:
    settings = _process_wide_settings()

    def count(op: Op) -> Any:
        workload.operations += not op.info.is_view
        workload.devices.update(
            tensor.device for tensor in op.tensors if tensor.dim() or not tensor.is_cpu
        )
        workload.draws |= op.draws and not op.has_own_generator
        workload.is_checkpointed |= internals.saved_tensor_hooks() is not None
        workload.switches |= _process_wide_settings() != settings
        if workload.operations.bit_count() <= 1:
            workload.shared.look()  # A change may be undone before the task ends.
        return op.run()

    with (
        observation.is_counting.set_to(True),
        traced_by(count, sees_compiled_code=False),
        workload.reads.watching(),
    ):
        yield
    workload.shared.look()
