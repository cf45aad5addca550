"""Watch one call in chunks for work that a chunk does otherwise than the whole batch would."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ..core import internals, trees
from ..core.dispatch.ops import tensors_among
from ..core.fallback import users_line
from ..core.placement import is_accelerator, is_plain, memory_of
from ..core.runtime import streams
from .execution.stand_ins import is_equal

_RECURRENT = "lstm", "gru", "rnn_tanh", "rnn_relu"
_PRODUCTS = "matmul", "__matmul__", "mm", "linear", "cdist"
_REDUCTIONS = "sum", "mean", "logsumexp", "softmax", "log_softmax", "cumsum"
_REDUCTIONS += ("var", "std", "var_mean", "std_mean")  # type: ignore[assignment]
_RESHAPING = "view", "reshape", "flatten"
_REORDERING = "stack", "einsum", "tensordot"
_TEMPLATED = "to", "type_as", "expand_as", "view_as"  # A second tensor gives them no values.


class NeedsWholeBatch(ValueError):
    """Raised for work whose results would change if the batch is split."""

    def __init__(self, what: str, remedy: str = "Do that outside") -> None:
        super().__init__(
            f"{what}, so chunks would change the results.\n{remedy}, or use no chunks."
        )


def batch_norm_error(what: str) -> NeedsWholeBatch:
    remedy = "Put it in eval mode, take another norm such as GroupNorm"
    return NeedsWholeBatch(f"{what} normalises with the statistics of the batch", remedy)


class SampleAxes:
    """Raises before an operation mixes the samples, as the callback of a function mode.

    It follows the axis of the samples through each operation that clearly keeps it.
    """

    def __init__(self, chunks: list[Tensor]) -> None:
        self.axes = WeakIdKeyDictionary(dict.fromkeys(chunks, 0))

    def __call__(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, tensors = getattr(function, "__name__", ""), tensors_among([*args, *kwargs.values()])
        if name == "batch_norm" and (kwargs.get("training") or any(args[5:6])):
            raise batch_norm_error(f"batch_norm{users_line()}")
        known = [t for t in (tensors[:1] if name in _TEMPLATED else tensors) if t in self.axes]
        if known:
            self._check(name, args, kwargs)
        result = function(*args, **kwargs)
        for position, output in enumerate(trees.tensors_in(result) if known else ()):
            if name in _RECURRENT and position:  # A state has its layers first.
                self.axes[output] = 1
            elif (
                output not in self.axes and (axis := self._axis(name, known[0], output)) is not None
            ):
                self.axes[output] = axis
        return result

    def _check(self, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        first, second, *_ = (
            self.axes.get(x) if isinstance(x, Tensor) else None for x in (*args, 0, 0)
        )
        if first is None:
            return
        if name in (*_RECURRENT, "multi_head_attention_forward"):
            if first == int(name in _RECURRENT and args[-1] is True):
                what = f"{name}{users_line()} takes the axis that is split for time"
                raise NeedsWholeBatch(what, "Put the samples first, with batch_first=True")
        elif name in _PRODUCTS and second is not None:
            if first >= args[0].dim() - 2 and second >= args[1].dim() - 2:
                raise NeedsWholeBatch(f"{name}{users_line()} combines pairs of samples")
        elif name in _REDUCTIONS and args[0].is_floating_point():
            dims = kwargs.get("dim", kwargs.get("axis", args[1] if len(args) > 1 else None))
            dims = (
                [dims] if type(dims) is int else dims if isinstance(dims, tuple | list) else [first]
            )
            if first in (dim % args[0].dim() for dim in dims):
                raise NeedsWholeBatch(f"{name}{users_line()} goes over the samples")

    def _axis(self, name: str, source: Tensor, output: Tensor) -> int | None:
        """Return the axis of a result that has the source's samples, or None if that is unclear."""
        axis = self.axes[source]
        if not is_plain(output) or not is_plain(source) or name.startswith("new_"):
            return None
        is_view = memory_of(output) == memory_of(source)
        is_there = output.shape[axis : axis + 1] == source.shape[axis : axis + 1]
        if not axis and is_there and name in (*_RESHAPING, *_REDUCTIONS, "embedding", "one_hot"):
            return 0
        if is_view:
            layout = list(zip(output.shape, output.stride(), strict=True))
            wanted = source.shape[axis], source.stride(axis)
            if layout.count(wanted) == 1 or (is_there and output.dim() < source.dim()):
                return layout.index(wanted) if wanted in layout else None
            return (
                axis
                if output.shape == source.shape and output.stride() == source.stride()
                else None
            )
        is_kept = output.dim() == source.dim() or (not axis and name == "__getitem__")
        return axis if is_there and is_kept and name not in _REORDERING else None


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
