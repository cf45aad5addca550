"""Check that a tape is all that a model does.

A kernel that is launched past torch's dispatcher, or a generator that is seeded along the way,
leaves no mark on a tape. So the tape is run once, on copies, and has to repeat a real call.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...core.reasons import Cause, FallbackReason, first_line
from ...core.runtime.generators import OUTSIDE_TORCH, TorchGenerators, advanced, generator_states
from . import program
from .tape import FusionTape

# Work that is missing shows at full size. Rounding can flip a ReLU, which shows at 1 / batch.
_TOLERANCE = 0.05
_NOISE = {torch.float16: 0.02, torch.bfloat16: 0.02}  # Of the largest gradient.


class TapeCheck:
    """Made just before the real call, and asked just after it. It changes nothing."""

    def __init__(
        self, tape: FusionTape, inputs: Sequence[Tensor], externals: Sequence[Tensor]
    ) -> None:
        self._tape, self._inputs = tape, inputs
        self._externals = [
            tensor.detach().clone() if view.buffer in tape.written else tensor
            for view, tensor in zip(tape.externals, externals, strict=True)
        ]
        self._others = generator_states([])
        self._start = TorchGenerators([tape.device])

    def uses_other_generators(self) -> bool:
        return bool(advanced(self._others, generator_states([])) & OUTSIDE_TORCH)

    @torch.no_grad()
    def objection(
        self, outputs: list[Tensor], gradients: list[Tensor | None]
    ) -> FallbackReason | None:
        """Say how the tape departs from the real call's results, or return None."""
        end = TorchGenerators([self._tape.device])
        self._start.restore()
        try:
            inputs = [tensor.detach()[None] for tensor in self._inputs]
            externals = [tensor.detach()[None] for tensor in self._externals]
            rows = program.BatchedProgram(self._tape, 1)(inputs, externals)
            if TorchGenerators([self._tape.device]).states() != end.states():
                return Cause.SEEDS()
        except program.FAILURES as error:
            return Cause.BATCHED_FORM_FAILED(first_line(error))
        finally:
            end.restore()

        dtypes = {view.dtype for view in self._tape.buffers}
        noise = max((_NOISE.get(dtype, 1e-4) for dtype in dtypes), default=0)
        is_alike = _agree(_finite(rows.gradients), _finite(gradients), noise) and all(
            _agree([ours], [real], noise) for ours, real in zip(rows.outputs, outputs, strict=True)
        )
        return None if is_alike else Cause.UNEXPLAINED()


def _finite(gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
    """An output that nobody differentiates may have an infinite slope."""
    return [None if own is None else own.nan_to_num(0, 0, 0) for own in gradients]


def _agree(rows: Sequence[Tensor | None], real: Sequence[Tensor | None], noise: float) -> bool:
    pairs = [(a[0], b) for a, b in zip(rows, real, strict=True) if a is not None and b is not None]
    sizes = [expected.double().norm().item() for _, expected in pairs]
    errors = [(found.double() - expected.double()).norm().item() for found, expected in pairs]
    floor = noise * max(sizes, default=0)
    return all(e <= _TOLERANCE * size + floor for e, size in zip(errors, sizes, strict=True))
