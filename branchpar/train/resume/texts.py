"""Describe one value as a short text that is equal for equal values, in any process."""

import enum
import inspect
import re
import zlib
from collections import deque
from collections.abc import Collection, Hashable, Mapping
from contextlib import suppress
from math import prod
from pathlib import PurePath
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...core import arrays, objects
from ...core.placement import is_plain, memory_of

_DEVICE = re.compile(r"(cpu|cuda|mps|xpu)(:\d+)?")
_LONGEST_TEXT, _FEWEST_REMEMBERED = 80, 2**18

# By id: the data, its count of writes, and its text.
Checksums = dict[int, tuple[Any, int | None, str]]


class NotData(Exception):
    pass


class Describer:
    """Describes plain data by its contents or their checksum, and other values by their kind.

    Args:
        weights: The memory of the tensors that the trainer's own state holds.
        earlier: Earlier checksums of data, which is read again only if torch has written to it.

    Attributes:
        checksums: Those of all large data that it has read.
    """

    def __init__(self, weights: Collection[Hashable], earlier: Checksums) -> None:
        self._weights, self._earlier = weights, earlier
        self.checksums: Checksums = {}
        self._known: dict[int, tuple[Any, str]] = {}

    def is_data(self, value: Any) -> bool:
        with suppress(NotData):
            return bool(self.text_of(value))
        return False

    def is_state(self, tensor: Tensor) -> bool:
        """Tell whether a tensor is saved with the trainer, or computed anew on each step."""
        is_lazy = nn.parameter.is_lazy(tensor)
        return is_lazy or not tensor.is_leaf or memory_of(tensor) in self._weights

    def text_of(self, value: Any, depth: int = 0) -> str:
        """Describe numbers, strings, tensors and arrays in plain containers, or raise."""
        kind = type(value)
        if kind is torch.device or (kind is str and _DEVICE.fullmatch(value)):
            raise NotData  # A run may resume on other devices.
        if kind is deque and depth:
            raise NotData  # It is saved as a list, and so needs a path of its own.
        if value is None or kind in (bool, int, float, complex, str, bytes, torch.dtype):
            return repr(value)
        if isinstance(value, np.number | np.bool_):
            return repr(value.item())
        if id(value) in self._known:
            return self._known[id(value)][1]
        if isinstance(value, np.ndarray) or (isinstance(value, Tensor) and is_plain(value)):
            text = self._text_of_array(value)
        elif kind in (list, tuple, torch.Size, set, deque, dict) and depth < 20:
            parts = [self.text_of(x, depth + 1) for x in (value.items() if kind is dict else value)]
            text = ", ".join(sorted(parts) if kind is set else parts)
            text = f"[{text}]" if kind is list else f"({text},)" if kind is tuple else f"<{text}>"
            if len(text) > _LONGEST_TEXT:
                text = f"{len(value)} items with the checksum {zlib.crc32(text.encode()):08x}"
        else:
            raise NotData
        self._known[id(value)] = value, text
        return text

    def _text_of_array(self, value: Any) -> str:
        if isinstance(value, Tensor) and (value.is_meta or self.is_state(value)):
            raise NotData
        writes = objects.writes_to(value) if isinstance(value, Tensor) else None
        if (known := self._earlier.get(id(value))) and known[1] == writes:
            return known[2]
        # What can be read in slices may be larger than the memory.
        is_sliced = isinstance(value, Tensor) or (hasattr(value, "dtype") and value.shape)
        data = value if is_sliced else np.asarray(value)
        text = f"{str(data.dtype).removeprefix('torch.')} data of shape {tuple(data.shape)}"
        text += f" with the checksum {arrays.checksum(data):08x}"
        if prod(data.shape) >= _FEWEST_REMEMBERED:
            self.checksums[id(value)] = value, writes, text
        return text

    def kind_of(self, value: Any) -> str:
        """Describe a value that is not plain data by its type or name, without its parts."""
        if isinstance(value, torch.device | str) and not isinstance(value, enum.Enum):
            return "a device" if _DEVICE.fullmatch(str(value)) else repr(value)
        if isinstance(value, enum.Enum | range | slice | PurePath):
            return repr(value)
        if is_array(value):
            return self._text_of_array(value)
        if inspect.isroutine(value) or isinstance(value, type | ModuleType):
            return f"the {type(value).__name__} {getattr(value, '__name__', '')}"
        kind = getattr(type(value), "cls_to_become", None) or type(value)
        layers = value._modules.items() if isinstance(value, nn.Module) else ()
        return f"a {kind.__name__}" + f" of {', '.join(name for name, _ in layers)}" * bool(layers)


def is_array(value: Any) -> bool:
    """Tell whether NumPy can convert the value to an array, as with a data frame or an image."""
    is_image = hasattr(type(value), "__array_interface__")
    return is_image or (arrays.is_array(value) and not isinstance(value, Mapping))
