"""Find the data and settings that a run depends on, each under a path that a checkpoint stores.

The walk starts at the models, losses, schedulers and loaders. Of an object it first takes the
attributes that the code on its way names, so that ``args.epochs`` or a run's id is no part of a
sweep. It then widens, to whatever else that code could read. An object goes by the first path that
reaches it, and checkpoints hold those paths, so the order of the first part must not change.
"""

import enum
import inspect
import os
import re
import sys
import zlib
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from datetime import date, timedelta
from decimal import Decimal
from fractions import Fraction
from functools import partial
from numbers import Number
from operator import attrgetter, itemgetter, methodcaller
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Sampler

from ...branches.placed import Placed
from ...core import internals, objects
from ...core.each import Each
from ...core.state.tables import is_generator
from .function_code import imported_by, read_code
from .reach import CALLED, Reach
from .texts import Describer, NotData, is_array
from .uses import Use, is_basic, is_users, variables_of

_ENTRY_POINTS = "forward __call__ __getitem__ __getitems__ __iter__ __len__ step training".split()  # noqa: SIM905
_IMPLICIT_METHODS = "__getattr__", "__getattribute__", "__missing__", "__next__", "__enter__"
_NAMESPACES = Namespace, SimpleNamespace
_KNOWN_BY_REPR = (
    *(attrgetter, itemgetter, methodcaller, re.Pattern),
    *(date, timedelta, Decimal, Fraction, np.dtype),
)
_BOOKKEEPING = {*vars(nn.Module()), "_last_lr"} - {"training"}
_OF_OPTIMIZERS = "_opt_called", "_zero_grad_profile_name", "_warned_capturable_if_run_uncaptured"
_PYTHON = "{}.{}".format(*sys.version_info)

Setter = Callable[[Any, Any], Any]


class Reading:
    """A snapshot of all settings that a run can reach, each under a path like ``models['a'].2.p``.

    Args:
        describer: Gives the text of each value that the walk reaches.

    Attributes:
        texts: For each path, a description that is equal for equal values.
        data: For what a file can hold: its holder's path, its key there, and the value.
        objects: For the other paths, the value.
        complete: The paths of containers and of the user's objects, in which a new or a missing
            key is a change too. A library's attributes come and go with its versions.
        private: The paths that are inside a library's private attributes.
        setters: By a holder's path, what gives one of its keys a value.
    """

    def __init__(
        self, roots: Mapping[str, Any], describer: Describer, *, widens: bool = True
    ) -> None:
        self.texts: dict[str, str] = {}
        self.data: dict[str, tuple[str, Any, Any]] = {}
        self.complete: set[str] = set()
        self.private: set[str] = set()
        self.objects: dict[str, Any] = {}
        self.setters: dict[str, Setter] = {"": lambda key, value: None}
        self.describer = describer
        self._names, self._users_names = set(_ENTRY_POINTS), set[str]()
        self._unnamed: dict[str, list[tuple[str, Any, Any]]] = {}
        # What only the second part of the walk starts from.
        self._late = [("", *root) for root in roots.items() if isinstance(root[1], Optimizer)]
        self._due = deque[tuple[str, Any, Any]](
            ("", *root) for root in roots.items() if not isinstance(root[1], Optimizer)
        )
        self._undecided = deque[tuple[str, Mapping[Any, Any]]]()
        self._opened: dict[int, Any] = {}
        self._reach, self._classes = Reach(), dict[str, type]()
        # By path, an object and its parts that have not counted so far.
        self._held_back: dict[str, tuple[Any, dict[Any, Any]]] = {}
        self._closed: dict[str, Any] = {}  # The objects of libraries that may be mere outputs.
        self._shadowed: list[tuple[str, str]] = []  # Classes from one factory have one path.
        self._walk()
        self.texts |= {f"{at} (namesake {n})": text for n, (at, text) in enumerate(self._shadowed)}
        for name, root in roots.items():
            if name.startswith("loss[") and not isinstance(root, nn.Module):
                self._reach.note_call_with_module(root)
        self._note_names(_IMPLICIT_METHODS if widens else ())
        while widens and self._widen():
            self._walk()
        if not self._users_names.isdisjoint(("environ", "getenv")):
            variables = [(k, v) for k, v in sorted(os.environ.items()) if k in self._users_names]
            self.texts["the environment"] = f"{zlib.crc32(repr(variables).encode()):08x}"

    def _walk(self) -> None:
        while self._due or self._undecided:
            if self._due:
                self._visit(*self._due.popleft())
            else:  # They wait until it is known which keys the code names.
                path, mapping = self._undecided.popleft()
                self._add(path, entries := self._entries_that_count(mapping))
                others = {key: value for key, value in mapping.items() if key not in entries}
                self._held_back[path] = mapping, others

    def _widen(self) -> bool:
        """Queue the parts that code can read without naming them, and tell if there are any."""
        uses = self._reach.uses()
        self._due += self._late
        self._late = []
        for path in [path for path, value in self._closed.items() if uses.get(id(value))]:
            self._open_attributes(path, self._closed.pop(path))
        for path, (owner, parts) in self._held_back.items():
            use = uses.get(id(owner), Use.NAMED)
            for key in [key for key in parts if self._counts(owner, use, key, parts[key])]:
                value = parts.pop(key)
                if f"{path}.{key}" not in self.texts:
                    self._due.append((path, key, value))
                    if _is_private(owner, key):
                        self.private.add(f"{path}.{key}")
        return bool(self._due)

    def _counts(self, owner: Any, use: Use, key: Any, value: Any) -> bool:
        """Tell whether code that uses an object in some way can read this part of it."""
        if isinstance(owner, Mapping):
            return key in self._users_names or (use >= Use.ITEMS and owner is not os.environ)
        if isinstance(owner, ModuleType) and not is_users(owner.__name__):
            return key in self._users_names
        if isinstance(owner, type | ModuleType):
            return use is Use.ALL and not key.startswith(("__", "_abc_"))
        if isinstance(owner, FunctionType | BuiltinMethodType):
            return True
        if key in self._names or isinstance(owner, _KNOWN_BY_REPR):
            return True
        home = type(owner).__module__
        if is_users(home) or isinstance(owner, _NAMESPACES) or home == "types":
            return use is Use.ALL or (use is Use.ITEMS and _has_library_methods(owner))
        # A library's helper functions are not followed, so all its plain data counts.
        return (use is Use.ALL or not is_basic(home)) and self.describer.is_data(value)

    def _entries_that_count(self, mapping: Mapping[Any, Any]) -> Mapping[Any, Any]:
        """Return a mapping without the options that the code never names. Data always stays.

        If the code names none of its keys, all entries count.
        """
        if self._users_names.isdisjoint(mapping):
            return mapping
        return {
            key: value
            for key, value in mapping.items()
            if key in self._users_names or isinstance(value, Tensor | list) or is_array(value)
        }

    def _add(self, holder: str, parts: Mapping[Any, Any]) -> None:
        self._due.extend((holder, *part) for part in parts.items())

    def _add_if_named(self, holder: str, parts: Mapping[str, Any]) -> None:
        for name, value in parts.items():
            queue = self._due if name in self._names else self._unnamed.setdefault(name, [])
            queue.append((holder, name, value))

    def _visit(self, holder: str, key: Any, value: Any) -> None:
        path = f"{holder}.{key}" if holder else key
        if holder in self.private:
            self.private.add(path)
        if path in self.texts:
            self._shadowed.append((path, self.texts[path]))
        if isinstance(value, Tensor) and self.describer.is_state(value):
            return
        with suppress(NotData):
            self.texts[path] = self.describer.text_of(value)
            if holder in self.setters or isinstance(value, Tensor | np.ndarray | list):
                self.data[path] = holder, key, value
            # A dict may be a configuration, of which the code reads only a part.
            if type(value) is not dict or (value and all(type(k) is int for k in value)):
                return
        self.texts[path], self.objects[path] = self.describer.kind_of(value), value
        self._reach.note_part(self.objects.get(holder, self._classes.get(holder)), key, value)
        if is_generator(value):
            self.data[path] = holder, key, value
        elif id(value) not in self._opened and not is_array(value):
            self._opened[id(value)] = value
            self._open(path, value)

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
            if isinstance(value.func, FunctionType):
                self._reach.note_arguments(value.func.__code__.co_varnames, value.args)
        elif isinstance(value, BuiltinMethodType):
            if not isinstance(value.__self__, ModuleType | type | None):
                self._held_back[path] = value, {"__self__": value.__self__}
        elif isinstance(value, _KNOWN_BY_REPR):
            self._held_back[path] = value, {"repr": repr(value)}
        elif isinstance(value, Each):
            values = list(value.values.items()) if type(value.values) is dict else value.values
            self._add(path, {"values": values, "dim": value.dim})
        elif isinstance(value, DataLoader):
            names = "dataset", "batch_size", "drop_last", "sampler", "batch_sampler", "collate_fn"
            self._add(path, {name: getattr(value, name) for name in names})
            self._late.append((path, "worker_init_fn", value.worker_init_fn))
        elif isinstance(value, Tensor):
            if value.layout is not torch.strided and not value.is_nested:
                sparse = value.detach().to_sparse().coalesce()
                self._add(path, {"indices": sparse.indices(), "values": sparse.values()})
        elif isinstance(value, Mapping | list | tuple | deque):
            if hasattr(value, "__setitem__"):
                self.setters[path] = value.__setitem__
            self.complete.add(path)
            if isinstance(value, Mapping):
                self._undecided.append((path, value))
            else:
                self._add(path, dict(enumerate(value)))
        elif isinstance(value, type | ModuleType):
            self._open_namespace(path, value)
        elif isinstance(value, Optimizer):
            self._open_optimizer(path, value)
        elif not isinstance(value, enum.Enum):
            self._open_object(path, value)

    def _open_optimizer(self, path: str, optimizer: Optimizer) -> None:
        """Queue an optimizer's hooks, and any user code and numbers. The trainer has the rest."""
        self._add_hooks(path, "hook", internals.optimizer_hooks(optimizer))
        if is_users(type(optimizer).__module__):
            self.setters[path] = partial(setattr, optimizer)
            attributes = {k: v for k, v in vars(optimizer).items() if k not in _OF_OPTIMIZERS}
            self._late += [(path, *x) for x in attributes.items() if isinstance(x[1], Number | str)]
            self._late.append((path, "__class__", type(optimizer)))

    def _add_hooks(self, path: str, kind: str, tables: Iterable[Mapping[int, Any] | None]) -> None:
        hooks = _users_hooks(tables)
        self._late += [(path, f"{kind} {number}", hook) for number, hook in enumerate(hooks)]

    def _open_namespace(self, path: str, value: Any) -> None:
        """Queue the attributes of a user's class or module, or the methods of a library's class."""
        is_class = isinstance(value, type)
        if is_users(value.__module__ if is_class else value.__name__):
            self.setters[path] = partial(setattr, value)
            self._add_if_named(path, vars(value))
            self._held_back[path] = value, dict(vars(value))
            if is_class:
                self._reach.note_class(value)
        elif not is_class and not is_basic(value.__name__):  # As with wandb.config.
            parts = {k: v for k, v in vars(value).items() if not inspect.ismodule(v)}
            self._held_back[path] = value, {k: v for k, v in parts.items() if not callable(v)}
        elif is_class and value not in (nn.Module, object):
            kinds = FunctionType, staticmethod, property
            self._add_if_named(path, {k: v for k, v in vars(value).items() if isinstance(v, kinds)})
        for base in value.__bases__ if is_class else ():
            self._open_class(base)

    def _open_class(self, kind: type) -> None:
        if id(kind) not in self._opened:
            self._opened[id(kind)] = kind
            self._classes[path := f"{kind.__module__}.{kind.__qualname__}"] = kind
            self._open_namespace(path, kind)

    def _open_object(self, path: str, value: Any) -> None:
        home = type(value).__module__
        is_used = callable(value) or hasattr(type(value), "__getitem__") or is_dataclass(value)
        if is_users(home) or is_used or isinstance(value, (*CALLED, *_NAMESPACES)):
            self._open_attributes(path, value)
        elif not is_basic(home) or home.startswith(("torch.distributions", "types", "string")):
            self._closed[path] = value

    def _open_attributes(self, path: str, value: Any) -> None:
        home = type(value).__module__
        self._open_class(type(value))
        self._open_class(getattr(type(value), "cls_to_become", None) or type(value))
        attributes = objects.attributes_by_name(value)
        attributes = {name: attributes[name] for name in attributes if name not in _BOOKKEEPING}
        public = {k: v for k, v in attributes.items() if k[:1] != "_" or not _is_private(value, k)}
        self._add_if_named(path, public)
        named = public.keys() & self._names
        if is_users(home) or isinstance(value, _NAMESPACES):
            self.complete.add(path)
        if not home.startswith(("branchpar", "torch._dynamo", "torch.jit")):
            self._held_back[path] = value, {k: v for k, v in attributes.items() if k not in named}
        self.setters[path] = partial(_set_attribute, value)
        if isinstance(value, nn.Module):
            for table in (value._modules, value._parameters, value._buffers):
                self._add(path, dict(table.items()))
            hooks = _users_hooks([value._forward_pre_hooks, value._forward_hooks])
            self._add(path, {f"hook {number}": hook for number, hook in enumerate(hooks)})
            for hook in hooks:
                self._reach.note_call_with_module(hook)
            weights: list[Tensor] = list(value.parameters(recurse=False))
            backward = *internals.module_hooks(value)[2:], *internals.gradient_hooks(weights)
            self._add_hooks(path, "hook of gradients", backward)
        if isinstance(value, Placed):
            self._add(path, {"merge": (value._options.merge.how, value._options.merge.dim)})

    def _note_names(self, names: Iterable[str]) -> None:
        for name in names:
            self._names.add(name)
            self._due.extend(self._unnamed.pop(name, ()))

    def _open_function(self, path: str, function: FunctionType) -> None:
        names, global_names, checksum = read_code(function.__code__)
        home, scope = function.__globals__.get("__name__"), function.__globals__
        self._note_names(names)
        if hasattr(function, "__wrapped__"):
            self._add(path, {"__wrapped__": function.__wrapped__})
        if not is_users(home):
            if not is_basic(home):
                self._held_back[path] = function, variables_of(function)
            return
        self._users_names.update(names)
        self._reach.note_function(function)
        self.texts[f"the code of {path} under Python {_PYTHON}"] = f"{checksum:08x}"
        variables = {name: scope[name] for name in global_names if name in scope}
        defaults = function.__defaults__ or (), *(function.__kwdefaults__ or {}).items()
        self._add(path, variables | variables_of(function) | {"__defaults__": defaults})
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        self.setters[path] = partial(_set_variable, cells, scope)
        self._late += [(path, f"import {m.__name__}", m) for m in imported_by(function)]
        if "globals" in global_names or "eval" in global_names:
            self._held_back[path] = function, {k: v for k, v in scope.items() if k[0] != "_"}


def _users_hooks(tables: Iterable[Mapping[int, Any] | None]) -> list[Any]:
    hooks = (hook for table in tables if table for hook in table.values())
    return [hook for hook in hooks if is_users(getattr(hook, "__module__", None))]


def _is_private(owner: Any, name: Any) -> bool:
    """Tell whether a part of an object is the private state of a library."""
    if isinstance(owner, FunctionType):
        return not is_users(owner.__globals__.get("__name__"))
    is_open = isinstance(owner, LRScheduler | Sampler | Mapping | type | ModuleType)
    return str(name).startswith("_") and not is_open and not is_users(type(owner).__module__)


def _has_library_methods(value: Any) -> bool:
    """Tell whether a user's object inherits methods that may read all of it, as from pydantic."""
    homes = (kind.__module__ for kind in type(value).__mro__)
    return not isinstance(value, CALLED) and not all(is_users(x) or is_basic(x) for x in homes)


def _set_attribute(holder: Any, name: str, value: Any) -> None:
    (setattr if isinstance(holder, nn.Module) else object.__setattr__)(holder, name, value)


def _set_variable(cells: dict[str, Any], namespace: dict[str, Any], name: str, value: Any) -> None:
    if name in cells:
        cells[name].cell_contents = value
    else:
        namespace[name] = value
