"""Read the data and the settings that a run depends on, in a form that outlives the process.

The walk starts at the models, losses, schedulers and loaders. Of an object it takes the attributes
that the code on its way names, so that ``args.epochs`` or a run's id is no part of a sweep.
"""

import dis
import enum
import inspect
import re
import sys
import zlib
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Collection, Hashable, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from functools import lru_cache, partial
from math import prod
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset, Sampler

from ...branches.placed import Placed
from ...core import arrays, objects
from ...core.each import Each
from ...core.placement import is_plain, memory_of
from ...core.state.tables import is_generator

_ENTRY_POINTS = "forward __call__ __getitem__ __getitems__ __iter__ __len__ step training".split()  # noqa: SIM905
# The objects of libraries that hold settings. Others, such as a logger, differ in each process.
_OPEN = nn.Module, LRScheduler, Dataset, Sampler, Namespace, SimpleNamespace
_BOOKKEEPING = {*vars(nn.Module()), "_last_lr"} - {"training"}
_DEVICE = re.compile(r"(cpu|cuda|mps|xpu)(:\d+)?")
_LONGEST_TEXT, _FEWEST_REMEMBERED = 80, 2**18
_PYTHON = "{}.{}".format(*sys.version_info)

Setter = Callable[[Any, Any], Any]
# By id: the data, its count of writes, and its text.
Checksums = dict[int, tuple[Any, int | None, str]]


class _NotData(Exception):
    pass


class Reading:
    """A snapshot of all settings that a run can reach, each under a path like ``models['a'].2.p``.

    Args:
        weights: The memory of the tensors that the trainer's own state holds.
        checksums: Those of data that need not be read again, unless torch has written to it.

    Attributes:
        texts: For each path, words that are equal for equal values.
        data: For what a file can hold: its holder's path, its key there, and the value.
        objects: For the other paths, the value.
        mappings: The paths of mappings, in which a new or a missing key is a change too.
        checksums: Those of all large data that it has read.
        setters: By a holder's path, what gives one of its keys a value.
    """

    def __init__(
        self, roots: Mapping[str, Any], weights: Collection[Hashable], checksums: Checksums
    ) -> None:
        self.texts: dict[str, str] = {}
        self.data: dict[str, tuple[str, Any, Any]] = {}
        self.mappings: set[str] = set()
        self.objects: dict[str, Any] = {}
        self.checksums: Checksums = {}
        self.setters: dict[str, Setter] = {"": lambda key, value: None}
        self._weights, self._earlier = weights, checksums
        self._names, self._users_names = set(_ENTRY_POINTS), set[str]()
        self._unnamed: dict[str, list[tuple[str, Any, Any]]] = {}
        self._due = deque[tuple[str, Any, Any]](("", *root) for root in roots.items())
        self._undecided = deque[tuple[str, Mapping[Any, Any]]]()
        self._opened: dict[int, Any] = {}
        self._known: dict[int, tuple[Any, str]] = {}
        while self._due or self._undecided:
            if self._due:
                self._visit(*self._due.popleft())
            else:  # They wait until it is known which keys the code names.
                path, mapping = self._undecided.popleft()
                self._add(path, self._entries_that_count(mapping))

    def _entries_that_count(self, mapping: Mapping[Any, Any]) -> Mapping[Any, Any]:
        """Return a mapping without the options that the code never names. Data always stays.

        If the code names none of its keys, all entries count.
        """
        if self._users_names.isdisjoint(mapping):
            return mapping
        return {
            key: value
            for key, value in mapping.items()
            if key in self._users_names or isinstance(value, Tensor | list) or _is_array(value)
        }

    def _add(self, holder: str, parts: Mapping[Any, Any]) -> None:
        self._due.extend((holder, *part) for part in parts.items())

    def _add_if_named(self, holder: str, parts: Mapping[str, Any]) -> None:
        for name, value in parts.items():
            queue = self._due if name in self._names else self._unnamed.setdefault(name, [])
            queue.append((holder, name, value))

    def _visit(self, holder: str, key: Any, value: Any) -> None:
        path = f"{holder}.{key}" if holder else key
        if isinstance(value, Tensor) and self._is_state(value):
            return
        with suppress(_NotData):
            self.texts[path] = self._text_of(value, 0)
            if holder in self.setters or isinstance(value, Tensor | np.ndarray | list):
                self.data[path] = holder, key, value
            # A dict may be a configuration, of which the code reads only a part.
            if type(value) is not dict or (value and all(type(k) is int for k in value)):
                return
        self.texts[path], self.objects[path] = self._kind_of(value), value
        if is_generator(value):
            self.data[path] = holder, key, value
        elif id(value) not in self._opened and not _is_array(value):
            self._opened[id(value)] = value
            self._open(path, value)

    def _is_state(self, tensor: Tensor) -> bool:
        """Tell whether a tensor is saved with the trainer, or computed anew on each step."""
        is_lazy = nn.parameter.is_lazy(tensor)
        return is_lazy or not tensor.is_leaf or memory_of(tensor) in self._weights

    def _text_of(self, value: Any, depth: int) -> str:
        """Describe numbers, words, tensors and arrays in plain containers. Raise for all else."""
        kind = type(value)
        if kind is torch.device or (kind is str and _DEVICE.fullmatch(value)):
            raise _NotData  # A run may resume on other devices.
        if kind is deque and depth:
            raise _NotData  # It is saved as a list, and so needs a path of its own.
        if value is None or kind in (bool, int, float, complex, str, bytes, torch.dtype):
            return repr(value)
        if isinstance(value, np.number | np.bool_):
            return repr(value.item())
        if id(value) in self._known:
            return self._known[id(value)][1]
        if isinstance(value, np.ndarray) or (isinstance(value, Tensor) and is_plain(value)):
            text = self._text_of_array(value)
        elif kind in (list, tuple, torch.Size, set, deque, dict) and depth < 20:
            parts = [
                self._text_of(x, depth + 1) for x in (value.items() if kind is dict else value)
            ]
            text = ", ".join(sorted(parts) if kind is set else parts)
            text = f"[{text}]" if kind is list else f"({text},)" if kind is tuple else f"<{text}>"
            if len(text) > _LONGEST_TEXT:
                text = f"{len(value)} items with the checksum {zlib.crc32(text.encode()):08x}"
        else:
            raise _NotData
        self._known[id(value)] = value, text
        return text

    def _text_of_array(self, value: Any) -> str:
        if isinstance(value, Tensor) and (value.is_meta or self._is_state(value)):
            raise _NotData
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

    def _kind_of(self, value: Any) -> str:
        """Describe what is not data, without its parts."""
        if isinstance(value, torch.device | str) and not isinstance(value, enum.Enum):
            return "a device" if _DEVICE.fullmatch(str(value)) else repr(value)
        if isinstance(value, enum.Enum | range | slice | PurePath):
            return repr(value)
        if _is_array(value):
            return self._text_of_array(value)
        if inspect.isroutine(value) or isinstance(value, type | ModuleType):
            return f"the {type(value).__name__} {getattr(value, '__name__', '')}"
        kind = getattr(type(value), "cls_to_become", None) or type(value)
        layers = value._modules.items() if isinstance(value, nn.Module) else ()
        return f"a {kind.__name__}" + f" of {', '.join(name for name, _ in layers)}" * bool(layers)

    def _open(self, path: str, value: Any) -> None:
        """Queue the parts of a value that is not plain data."""
        if isinstance(value, FunctionType):
            self._open_function(path, value)
        elif isinstance(value, MethodType):
            self._add(path, {"__self__": value.__self__, "__func__": value.__func__})
        elif isinstance(value, staticmethod | classmethod | property):
            self._add(path, {"get": value.fget if isinstance(value, property) else value.__func__})
        elif isinstance(value, partial):
            self._add(path, {"func": value.func, "args": value.args, **value.keywords})
        elif isinstance(value, Each):
            values = list(value.values.items()) if type(value.values) is dict else value.values
            self._add(path, {"values": values, "dim": value.dim})
        elif isinstance(value, DataLoader):
            names = "dataset", "batch_size", "drop_last", "sampler", "batch_sampler", "collate_fn"
            self._add(path, {name: getattr(value, name) for name in names})
        elif isinstance(value, Tensor):
            if value.layout is not torch.strided and not value.is_nested:
                sparse = value.detach().to_sparse().coalesce()
                self._add(path, {"indices": sparse.indices(), "values": sparse.values()})
        elif isinstance(value, Mapping | list | tuple | deque):
            if hasattr(value, "__setitem__"):
                self.setters[path] = value.__setitem__
            if isinstance(value, Mapping):
                self.mappings.add(path)
                self._undecided.append((path, value))
            else:
                self._add(path, dict(enumerate(value)))
        elif isinstance(value, type | ModuleType):
            self._open_namespace(path, value)
        elif not isinstance(value, torch.optim.Optimizer | enum.Enum):
            self._open_object(path, value)

    def _open_namespace(self, path: str, value: Any) -> None:
        """Queue the attributes of a user's class or module, or the methods of a library's class."""
        is_class = isinstance(value, type)
        if _is_users(value.__module__ if is_class else value.__name__):
            self.setters[path] = partial(setattr, value)
            self._add_if_named(path, vars(value))
        elif is_class and value not in (nn.Module, object):
            kinds = FunctionType, staticmethod, property
            self._add_if_named(path, {k: v for k, v in vars(value).items() if isinstance(v, kinds)})
        for base in value.__bases__ if is_class else ():
            self._open_class(base)

    def _open_class(self, kind: type) -> None:
        if id(kind) not in self._opened:
            self._opened[id(kind)] = kind
            self._open_namespace(f"{kind.__module__}.{kind.__qualname__}", kind)

    def _open_object(self, path: str, value: Any) -> None:
        is_users = _is_users(type(value).__module__)
        is_used = callable(value) or hasattr(type(value), "__getitem__")
        if not (is_users or is_used or isinstance(value, _OPEN) or is_dataclass(value)):
            return
        self._open_class(type(value))
        self._open_class(getattr(type(value), "cls_to_become", None) or type(value))
        has_private = is_users or isinstance(value, LRScheduler | Sampler)
        attributes = {
            name: attribute
            for name, attribute in objects.attributes_by_name(value).items()
            if name not in _BOOKKEEPING and (has_private or not name.startswith("_"))
        }
        self._add_if_named(path, attributes)
        self.setters[path] = partial(_set_attribute, value)
        if isinstance(value, nn.Module):
            for table in (value._modules, value._parameters, value._buffers):
                self._add(path, dict(table.items()))
            hooks = *value._forward_pre_hooks.values(), *value._forward_hooks.values()
            users_hooks = (hook for hook in hooks if _is_users(getattr(hook, "__module__", None)))
            self._add(path, {f"hook {number}": hook for number, hook in enumerate(users_hooks)})
        if isinstance(value, Placed):
            self._add(path, {"merge": (value._options.merge.how, value._options.merge.dim)})

    def _open_function(self, path: str, function: FunctionType) -> None:
        names, global_names, checksum = _read_code(function.__code__)
        for name in names:
            self._names.add(name)
            self._due.extend(self._unnamed.pop(name, ()))
        if hasattr(function, "__wrapped__"):
            self._add(path, {"__wrapped__": function.__wrapped__})
        if not _is_users(function.__globals__.get("__name__")):
            return
        self._users_names.update(names)
        self.texts[f"the code of {path} under Python {_PYTHON}"] = f"{checksum:08x}"
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        variables = {n: function.__globals__[n] for n in global_names if n in function.__globals__}
        for name, cell in cells.items():
            with suppress(ValueError):  # It is empty.
                variables[name] = cell.cell_contents
        defaults = function.__defaults__ or (), *(function.__kwdefaults__ or {}).items()
        self._add(path, variables | {"__defaults__": defaults})
        self.setters[path] = partial(_set_variable, cells, function.__globals__)


def _is_array(value: Any) -> bool:
    """Tell whether NumPy can read it, as it can a frame or an image."""
    is_image = hasattr(type(value), "__array_interface__")
    return is_image or (arrays.is_array(value) and not isinstance(value, Mapping))


def _set_attribute(holder: Any, name: str, value: Any) -> None:
    (setattr if isinstance(holder, nn.Module) else object.__setattr__)(holder, name, value)


def _set_variable(cells: dict[str, Any], namespace: dict[str, Any], name: str, value: Any) -> None:
    if name in cells:
        cells[name].cell_contents = value
    else:
        namespace[name] = value


@lru_cache(maxsize=1024)
def _is_users(module: str | None) -> bool:
    package = str(module).partition(".")[0]
    is_installed = "-packages" in (getattr(sys.modules.get(package), "__file__", None) or "")
    is_known = package in sys.stdlib_module_names or package in ("torch", "branchpar")
    return not is_installed and not is_known


@lru_cache(maxsize=1024)
def _read_code(code: CodeType) -> tuple[list[str], list[str], int]:
    """Return the names and words in some code, the globals that it reads, and a checksum."""
    names, global_names, checksum = list[str](), list[str](), 0
    for instruction in dis.get_instructions(code):
        argument = instruction.argval
        if isinstance(argument, CodeType):
            inner_names, inner_globals, argument = _read_code(argument)
            names, global_names = names + inner_names, global_names + inner_globals
        elif instruction.opname == "LOAD_GLOBAL":
            global_names.append(argument)
        elif isinstance(argument, frozenset):  # Its order differs between processes.
            argument = sorted(map(repr, argument))
        elif isinstance(argument, str) and instruction.opcode in (*dis.hasname, *dis.hasconst):
            names.append(argument)
        checksum = zlib.crc32(f"{instruction.opname} {argument!r}".encode(), checksum)
    return names, global_names, checksum
