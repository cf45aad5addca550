"""Run an eager backward through a captured forward, so that it finds what it would in a graph.

A checkpoint repeats its part of the forward in backward. It has to take the capture's path, and to
draw what the latest replay drew, although the random state that it has kept is the capture's.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ...core import internals
from ...core.dispatch.compiled import saying_captured
from ...core.dispatch.ops import Op
from ...core.dispatch.tracer import traced_by
from ...core.runtime.generators import TorchGenerators
from ..graphs.workspace import BACKENDS


class AsCaptured:
    """Adjusts the draws and the attention of one eager backward.

    Args:
        start: The generators as the forward's latest replay found them, if it draws.

    Attributes:
        draws_anew: Whether the backward has made a draw that repeats none of the forward's.
    """

    def __init__(self, device: torch.device, start: TorchGenerators | None) -> None:
        self._device, self._start = device, start
        self.draws_anew = False

    @contextmanager
    def running(self, *, hides_capture: bool) -> Iterator[None]:
        with saying_captured(not hides_capture), traced_by(self._on_op, compiled="inside"):
            yield

    def _on_op(self, op: Op) -> Any:
        # Attention keeps its seed on the GPU in a capture, and otherwise on the CPU.
        if op.named.get("dropout_p") and (seeds := op.seeds_taken):
            with internals.without_dispatch_modes():  # It would follow a GPU's address on the host.
                on_cpu = {id(seed): seed.cpu() for seed in seeds}
            op = op.with_tensors(lambda tensor: on_cpu.get(id(tensor), tensor))
        result = self._draw(op) if op.draws else op.run()
        if not (made := set(map(id, op.seeds_in(result)))):
            return result
        with internals.without_dispatch_modes():  # A checkpoint compares their devices.
            return tuple(x.to(self._device) if id(x) in made else x for x in result)

    def _draw(self, op: Op) -> Any:
        if self._start is None or not op.accelerators:
            self.draws_anew = True
            return op.run()
        backend = BACKENDS[self._device.type]
        with backend.as_in_replay(self._device, self._start.restore_devices) as is_repeat:
            self.draws_anew |= not is_repeat
            return op.run()
