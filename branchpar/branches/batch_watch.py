"""Notice when a module's tensors change with each chunk, and refuse work that needs the batch."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ..core import internals
from ..core.placement import is_accelerator, is_plain
from ..core.runtime import streams
from .execution.stand_ins import is_equal


class NeedsWholeBatch(ValueError):
    """Raised for work whose results would change if the batch is split."""

    def __init__(self, what: str, remedy: str = "Do that outside") -> None:
        super().__init__(
            f"{what}, so chunks would change the results.\n{remedy}, or use no chunks."
        )


class HeldTensors:
    """Copies the buffers and other tensors that some modules hold, to tell when they change.

    Args:
        modules: By the title that errors give them.
    """

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self._modules = modules
        self._copies = self._read()

    def _read(self) -> dict[tuple[str, str], tuple[Tensor, Tensor]]:
        held = {
            (title, name): value
            for title, module in self._modules.items()
            for name, value in (vars(module) | dict(module._buffers.items())).items()
            if isinstance(value, Tensor) and is_plain(value) and not value.is_meta
        }
        for device in filter(is_accelerator, {tensor.device for tensor in held.values()}):
            with streams.on_device(device):  # Any stream may be writing to them.
                torch.accelerator.synchronize(device)
        with internals.without_function_modes():
            return {key: (t, t.detach().to("cpu", copy=True)) for key, t in held.items()}

    def first_change(self) -> str | None:
        """Name a tensor whose values differ from the copy's."""
        for (title, name), (_, now) in self._read().items():
            _, then = self._copies.get((title, name), (None, None))
            if then is None or not is_equal(now, then):
                return f"the tensor {name!r} of {title}"
        return None

    def restore(self) -> None:
        for key, (_, now) in self._read().items():
            if key in self._copies:
                (tensor, then), module = self._copies[key], self._modules[key[0]]
                setattr(module, key[1], tensor)
                if now.shape == then.shape:
                    tensor.data.copy_(then)
