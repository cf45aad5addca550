"""Judge from shapes whether fusion beats streams. profiles/results has the measurements."""

from math import prod

from ...core.reasons import Cause, FallbackReason
from .members import for_each
from .rules import rule_for
from .tape import FusionTape, KernelCall

# Fusing saves launches. Beyond these mean sizes of an operation, there is little of that to save,
# and a whole group's activations fall out of the cache.
_LARGEST_ON_CPU = 2**16
_LARGEST_ON_GPU = 2**20
_LARGEST_CONVOLUTION = 2**19
# A few long chains of kernels overlap as well on streams, where they keep their best kernels.
_FEWEST_IF_LONG = 4
_LONG = 100
_MOST_UNBATCHED = 1 / 3


def _unbatched(tape: FusionTape) -> list[KernelCall]:
    """Return the operations that would run once for each model."""
    return [op for op in tape.operations if rule_for(op.operator, tape.device) is for_each]


def unbatched_names(tape: FusionTape) -> tuple[str, ...]:
    return tuple(dict.fromkeys(op.name for op in _unbatched(tape)))


def why_not_worth(tape: FusionTape, count: int) -> FallbackReason | None:
    """Say why fusing ``count`` models or branches would not be faster, or return None."""
    is_on_gpu = tape.device.type != "cpu"
    convolutions = [op for op in tape.operations if op.name == "convolution" and is_on_gpu]
    largest = max((prod(view.shape) for op in convolutions for view in op.views()), default=0)
    if count == 1:
        return Cause.ALONE()
    if tape.mean_size > (_LARGEST_ON_GPU if is_on_gpu else _LARGEST_ON_CPU):
        return Cause.TOO_LARGE()
    if largest > _LARGEST_CONVOLUTION:
        return Cause.TOO_LARGE()
    if len(apart := _unbatched(tape)) > _MOST_UNBATCHED * len(tape.operations):
        return Cause.NO_BATCHED_FORM(apart[0].name, apart[0].line)
    if is_on_gpu and count < _FEWEST_IF_LONG and len(tape.operations) > _LONG:
        return Cause.TOO_FEW()
    return None
