"""Detect, without calling the user's function, that it is unchanged since an earlier solve.

Each solve calls the function once, to see whether a closure has changed it. That takes the host
longer than a GPU needs for 10,000 fits. The call is skipped if all that the function can reach, by
its arguments, closure and globals, is plain data and unchanged.
"""

import builtins
from collections.abc import Hashable
from functools import lru_cache, partial
from types import BuiltinFunctionType, CodeType, EllipsisType, FunctionType, ModuleType, NoneType
from typing import Any

import torch
from torch import Tensor

from ...core.state.bytecode import accesses_of, nested_codes
from ..data.arrays import Data

_MOST_VALUES = 256
_PLAIN = frozenset([NoneType, EllipsisType, bool, int, float, complex, str, torch.dtype])
_PURE_LIBRARIES = "torch", "math", "cmath", __package__.partition(".")[0]
_NAMES = "abs all any bool dict enumerate float int isinstance len list map max min pow range "
_PURE_BUILTINS = {getattr(builtins, name) for name in (_NAMES + "reversed sum tuple zip").split()}


class _Opaque(Exception):
    pass


class Fingerprint:
    """A hashable key for a value, which covers the code, closures and globals of its functions.

    Attributes:
        key: The description, or None if some object could change without the key showing it.
        tensors: The tensors of closures and globals. The key has their metadata, not their values.
    """

    def __init__(self, value: Any) -> None:
        self.tensors: list[Tensor] = []
        self._places: dict[int, int] = {}
        self._count = 0
        try:
            self.key: Hashable = self._of(value)
        except (_Opaque, ValueError):  # A cell of a closure may be empty.
            self.key = None

    def _of(self, value: Any) -> Any:
        kind, self._count = type(value), self._count + 1
        if self._count > _MOST_VALUES:
            raise _Opaque
        if kind in _PLAIN:
            return repr(value)
        if kind in (tuple, list, dict):
            return kind, *map(self._of, value.items() if kind is dict else value)
        if kind is Data:
            return value.shape, bool(value.axes), value.tensor.dtype, value.is_weak, value.has_gaps
        if kind is partial:
            return kind, self._of((value.func, value.args, value.keywords))
        if _is_pure(value):
            return value
        if id(value) in self._places:
            return self._places[id(value)]
        self._places[id(value)] = len(self._places)
        if kind is Tensor:
            self.tensors.append(value)
            return value.shape, value.dtype, value.device, value.layout, self._of(vars(value))
        if kind is not FunctionType:
            raise _Opaque
        reached = [cell.cell_contents for cell in value.__closure__ or ()]
        for name in _globals_of(value.__code__):
            reached.append(value.__globals__.get(name, getattr(builtins, name, _Opaque)))
        defaults = value.__defaults__, value.__kwdefaults__, vars(value)
        return value.__code__, *map(self._of, (*reached, *defaults))


def _is_pure(value: Any) -> bool:
    """Tell whether a value is a function, class or module of a stateless library, such as torch.

    A function with a closure does not count, since it may wrap one of the user's.
    """
    if type(value) is FunctionType:
        home = "" if value.__closure__ else value.__globals__.get("__name__", "")
    elif type(value) in (BuiltinFunctionType, type):
        home = "math" if value in _PURE_BUILTINS else value.__module__ or ""
    else:
        home = value.__name__ if type(value) is ModuleType else ""
    return home.partition(".")[0] in _PURE_LIBRARIES


@lru_cache(256)
def _globals_of(code: CodeType) -> tuple[str, ...]:
    """Return the global names that code and its inner functions use, and any ``__import__``."""
    parts = list(map(accesses_of, nested_codes(code)))
    imports = ["__import__"] * any(part.imports for part in parts)
    return *sorted({name for part in parts for name in part.globals}), *imports
