"""Repeat a replayed forward eagerly, for a backward that must itself be differentiable."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...core.dispatch.memory import address_of, bytes_of
from ...core.each import Call
from ...core.runtime.generators import TorchGenerators
from ..graphs.graph import copy_into
from ..guards.guards import Guards
from ..results import Template, with_tensors
from ..trace.signature import Trace
from .aliases import swapped

_REMEDY = "Use static=False for branches that are differentiated twice."


class Recomputation:
    """Reruns a replayed forward eagerly from its starting state, for ``create_graph=True``."""

    def __init__(
        self, function: Callable[..., Any], guards: Guards, trace: Trace, device: torch.device
    ) -> None:
        self._function = function
        self._guards = guards
        self._device = device
        self.draws = trace.draws
        self._written_inputs = sorted(trace.written_inputs)
        self._written = [bytes_of(tensor) for tensor in trace.written.values()]
        self._statistics = [bytes_of(tensor) for tensor in trace.statistics.values()]
        self._known = {*trace.written, *trace.statistics}
        self._before: list[Tensor] = []
        kind = device.type
        self._autocast = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)

    def save_state(self, inputs: Sequence[Tensor]) -> None:
        """Back up the tensors that the forward will overwrite. The copies join its graph."""
        self._known.update(map(address_of, inputs))
        self._before = [torch.empty_like(memory) for memory in self._written]
        copy_into(self._before, self._written)

    def save_also(self, written: Sequence[Tensor]) -> None:
        """Also back up tensors that the capture is about to write to, but no eager call did."""
        for tensor in written:
            if address_of(tensor) not in self._known:
                self._known.add(address_of(tensor))
                self._written.append(bytes_of(tensor))
                self._before.append(self._written[-1].clone())

    def random_state(self) -> TorchGenerators | None:
        return TorchGenerators([self._device]) if self.draws else None

    def run(
        self,
        recorded: tuple[Call, list[Tensor]],
        inputs: list[Tensor],
        parameters: list[Tensor],
        random_state: TorchGenerators | None,
        replayed: list[Tensor],
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Rerun the forward. Return its outputs, and the input and parameter stand-ins it used.

        All state is left as it was.
        """
        if not self._guards.holds():
            raise RuntimeError(
                "a static branch changed between its forward and a backward with "
                f"create_graph=True, which has to repeat that forward.\n{_REMEDY}"
            )
        # Stand-ins, so that no gradient includes what arrives through the history of an input.
        inputs = [tensor.clone() for tensor in inputs]
        aliases = [parameter.view_as(parameter) for parameter in parameters]
        fed = [x.clone() if i in self._written_inputs else x for i, x in enumerate(inputs)]
        args, kwargs = with_tensors(*recorded, fed)
        state = self._written + self._statistics
        present, present_random = [memory.clone() for memory in state], self.random_state()
        try:
            copy_into(self._written, self._before)
            if random_state is not None:
                random_state.restore()
            with (
                swapped(self._guards.modules, parameters, aliases),
                torch.autocast(self._device.type, *self._autocast),
            ):
                outputs = Template(self._function(*args, **kwargs)).tensors[:]
        finally:
            copy_into(state, present)
            if present_random is not None:
                present_random.restore()
        outputs += [fed[index] for index in self._written_inputs]
        if len(outputs) != len(replayed) or not all(map(_agree, outputs, replayed)):
            raise RuntimeError(
                "a backward with create_graph=True has to repeat the forward of a static branch, "
                f"but that gave other values, so its draws cannot be reproduced.\n{_REMEDY}"
            )
        return outputs, inputs + aliases


def _agree(first: Tensor, second: Tensor) -> bool:
    if not first.is_floating_point() or not first.numel():
        return torch.equal(first, second)
    # Kernels that add with atomics differ in rounding from run to run.
    tolerance = torch.finfo(first.dtype).eps ** 0.5
    scale = float(second.detach().nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(first, second, tolerance, tolerance * scale, equal_nan=True)
