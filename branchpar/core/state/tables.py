"""Present an object's mutable state as tables: key-value views that can be read and restored."""

import abc
import gc
import io
import pickle
import random
import sys
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from functools import cache, partial
from operator import attrgetter, call, methodcaller
from queue import SimpleQueue
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    MappingProxyType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any

import numpy as np
import torch

from .kinds import MISSING, dict_of, is_users, slots_of

# These never change, but what they hold may.
_HOLDERS: tuple[type, ...] = (
    *(tuple, frozenset, MappingProxyType, type({}.keys()), type({}.values()), type({}.items())),
    *(partial, MethodType, BuiltinMethodType, MethodWrapperType, property, staticmethod),
    classmethod,
)
_CACHED_FUNCTION = type(cache(print))
_MOST_CACHED = 256  # A larger cache is taken for a table of constants.
_CLASS_CACHES = {"__slotnames__", "__annotations__", "__annotations_cache__"}  # Python fills these.
_cell_contents = attrgetter("cell_contents")
_context_value = methodcaller("get", MISSING)
_OF_FUNCTIONS = {name: attrgetter(name) for name in ("__code__", "__defaults__", "__kwdefaults__")}


class Table(abc.ABC):
    """A key-value view of mutable state, such as a dict or a list, to be read and restored."""

    __slots__ = ("owner",)
    owner: Any

    @abc.abstractmethod
    def read(self) -> dict[Any, Any]:
        """Return a shallow copy of the current keys and values."""

    @abc.abstractmethod
    def restore(self, saved: dict[Any, Any]) -> None:
        """Restore the contents that an earlier ``read`` returned."""

    def covers(self, key: Any) -> bool:
        return True

    @property
    def key(self) -> Hashable:
        """An id that is equal for tables of the same object, even if they cover other keys."""
        return id(self.owner)

    @property
    def part(self) -> Hashable:
        """An id that is equal for tables that cover the same keys of the same object."""
        return self.key


class Entries(Table):
    """A table of a dict's entries: all of them, or only those with the keys in ``names``.

    Attributes:
        is_quiet: Whether the dict's entries outside ``names`` seldom change.
    """

    __slots__ = ("is_quiet", "names")

    def __init__(self, owner: Any, names: frozenset[str] | None = None, *, is_quiet: bool = False):
        self.owner, self.names, self.is_quiet = owner, names, is_quiet or names is None

    def read(self) -> dict[Any, Any]:
        items = list(self.base.items(self.owner))  # A key may hide the method, in a subclass.
        names = self.names
        return dict(items if names is None else [item for item in items if item[0] in names])

    @property
    def base(self) -> Any:
        return OrderedDict if isinstance(self.owner, OrderedDict) else dict

    def restore(self, saved: dict[Any, Any]) -> None:
        for key in self.read().keys() - saved.keys():
            self.base.__delitem__(self.owner, key)
        if self.names is None and list(self.read()) != list(saved):
            self.base.clear(self.owner)
        for key, value in saved.items():
            self.base.__setitem__(self.owner, key, value)

    def covers(self, key: Any) -> bool:
        return self.names is None or key in self.names

    @property
    def part(self) -> Hashable:
        return self.key, self.names


class ClassEntries(Entries):
    """A table of a class's attributes, restored with ``setattr`` so that the class notices."""

    __slots__ = ("_kind",)

    def __init__(self, kind: type, names: frozenset[str] | None) -> None:
        super().__init__(gc.get_referents(vars(kind))[0], names, is_quiet=True)
        self._kind = kind

    def read(self) -> dict[Any, Any]:
        return {name: value for name, value in super().read().items() if name not in _CLASS_CACHES}

    def restore(self, saved: dict[Any, Any]) -> None:
        present = self.read()
        for name in present.keys() - saved.keys():
            type.__delattr__(self._kind, name)
        for name, value in saved.items():
            if present.get(name, MISSING) is not value:
                type.__setattr__(self._kind, name, value)


class Items(Table):
    """A table of the items of a list, a deque or a set, keyed by position."""

    __slots__ = ()

    def __init__(self, owner: Any) -> None:
        self.owner = owner

    def read(self) -> dict[Any, Any]:
        return dict(enumerate(list(self.owner)))

    def restore(self, saved: dict[Any, Any]) -> None:
        self.owner.clear()
        (self.owner.update if isinstance(self.owner, set) else self.owner.extend)(saved.values())


class Probe(Table):
    """A table of the single value ``get(owner)``. ``name`` is None for the owner's contents.

    Attributes:
        is_copy: Whether ``get`` makes a new object each time, so identity cannot be compared.
    """

    __slots__ = ("_put", "get", "is_copy", "name")

    def __init__(
        self,
        owner: Any,
        get: Callable[[Any], Any],
        name: str | None = None,
        put: Callable[[Any, Any], Any] | None = None,
        *,
        is_copy: bool = False,
    ) -> None:
        self.owner, self.get, self.name, self._put, self.is_copy = owner, get, name, put, is_copy

    @property
    def key(self) -> Hashable:
        return id(self.owner), self.get

    def read(self) -> dict[Any, Any]:
        with suppress(AttributeError, ValueError):  # A slot or a cell may be empty.
            return {self.name: self.get(self.owner)}
        return {}

    def restore(self, saved: dict[Any, Any]) -> None:
        for value in saved.values() if self._put else ():
            self._put(self.owner, value)  # type: ignore[misc]


class Cached(Probe):
    """A table that changes if an ``lru_cache`` function loses a result. New ones do not count."""

    __slots__ = ()

    def __init__(self, function: Any) -> None:
        kept = {id(part): part for part in _cached_parts(function)}
        super().__init__(function, lambda f: kept.keys() <= set(map(id, _cached_parts(f))))

    @property
    def key(self) -> Hashable:
        return id(self.owner), Cached


def _cached_parts(function: Any) -> list[Any]:
    """Return the results that an ``lru_cache`` function holds, mixed with keys and other parts."""
    parts = [part for part in gc.get_referents(function) if part is not vars(function)]
    caches = [part for part in parts if type(part) is dict][-1:]
    results = [result for table in caches for result in table.values()]
    return [part for part in parts if not any(part is table for table in caches)] + results


def _is_small_cache(value: Any) -> bool:
    return type(value) is _CACHED_FUNCTION and value.cache_info().currsize <= _MOST_CACHED


def contents_of(value: Any) -> Table | None:
    """Return a table of a container's items or an object's non-attribute state, or None."""
    kind = type(value)
    if issubclass(kind, dict):
        return Entries(value)
    if issubclass(kind, list | deque | set):
        return Items(value)
    if issubclass(kind, weakref.ref):
        return Probe(value, call)
    if kind is ContextVar:
        return Probe(value, _context_value, put=ContextVar.set)
    if issubclass(kind, SimpleQueue):
        return Probe(value, SimpleQueue.qsize, is_copy=True)
    if _is_small_cache(value):
        return Cached(value)
    if kind is CellType:
        return _cell(value, None)
    if issubclass(kind, threading.local):
        return Probe(value, _of_this_thread, put=_set_for_this_thread, is_copy=True)
    if is_generator(value) and not issubclass(kind, random.SystemRandom | torch.Generator):
        return Probe(value, _random_state, put=_set_random_state, is_copy=True)
    if array_size(value) is not None:
        return Probe(value, _array_contents, put=_set_array_contents, is_copy=True)
    return None


def is_generator(value: Any) -> bool:
    """Tell whether a value is a random generator, without making NumPy load ``numpy.random``."""
    numpys = (np.random.RandomState, np.random.Generator) if "numpy.random" in sys.modules else ()
    return issubclass(type(value), (torch.Generator, random.Random, *numpys))


def is_iterator(value: Any) -> bool:
    """Tell whether a value is an iterator written in C, whose position cannot be inspected."""
    kind = type(value)
    is_stream = issubclass(kind, io.IOBase)
    return not is_stream and type(getattr(kind, "__next__", None)) is WrapperDescriptorType


def attribute_tables(value: Any, names: frozenset[str] | None) -> Iterator[Table]:
    """Yield the tables of an object's attributes: of all, or of those with these names."""
    for name, slot in slots_of(type(value)).items():  # type: ignore[arg-type]
        if names is None or name in names:
            yield Probe(value, slot.__get__, name, slot.__set__)
    if isinstance(attributes := dict_of(value), dict) and not isinstance(value, threading.local):
        yield Entries(attributes, names)


def variables_of(function: FunctionType) -> Iterator[Table]:
    """Yield the tables of a function's closure and defaults, but not of its globals."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        yield _cell(cell, name)
    for name, get in _OF_FUNCTIONS.items() if is_users(function) else ():
        if get(function) is not None:  # To give it defaults changes no call that has worked.
            yield Probe(function, get, name)


def fixed_parts(value: Any) -> Iterable[Any]:
    """Return the contents of an immutable holder, such as a tuple, a partial or a bound method."""
    kind = type(value)
    if issubclass(kind, tuple | frozenset):
        return value
    if issubclass(kind, _HOLDERS):
        return [part for part in gc.get_referents(value) if type(part) is not ModuleType]
    if _is_small_cache(value):  # It may hand out an object with settings.
        return _cached_parts(value)
    if issubclass(kind, np.ndarray) and value.dtype == object:
        return value.flat  # type: ignore[no-any-return]
    return ()


def array_size(value: Any) -> int | None:
    """Estimate the bytes of a NumPy-like array or a buffer. Return None for anything else."""
    size = getattr(value, "size", None) if hasattr(type(value), "__array__") else None
    if isinstance(size, int | np.integer):
        return 8 * int(size)
    with suppress(TypeError, ValueError):
        return memoryview(value).nbytes
    return None


def _array_contents(value: Any) -> tuple[Any, ...]:
    array = np.asarray(value)
    data = repr(array.tolist()) if array.dtype.hasobject else array.tobytes()
    contents = array.shape, str(array.dtype), data, np.ma.getmask(value).tobytes()
    if isinstance(value, np.ndarray):
        return contents
    # The labels of a frame, a series or an xarray.
    axes = getattr(value, "axes", None) or getattr(value, "indexes", {}).values()
    labels = [(getattr(axis, "names", None), list(axis)) for axis in axes]
    return *contents, repr((labels, getattr(value, "dims", None)))


def _set_array_contents(array: Any, contents: tuple[Any, ...]) -> None:
    if isinstance(array, np.ndarray) and not array.dtype.hasobject:
        np.copyto(array, np.frombuffer(contents[2], array.dtype).reshape(array.shape))


def _cell(cell: CellType, name: str | None) -> Probe:
    return Probe(cell, _cell_contents, name, lambda c, value: setattr(c, "cell_contents", value))


def _of_this_thread(local: threading.local) -> tuple[Any, ...]:
    return tuple(vars(local).items())


def _set_for_this_thread(local: threading.local, attributes: tuple[Any, ...]) -> None:
    Entries(vars(local)).restore(dict(attributes))


def _random_state(generator: Any) -> bytes:
    if hasattr(generator, "bit_generator"):
        return pickle.dumps(generator.bit_generator.state)
    is_pythons = isinstance(generator, random.Random)
    return pickle.dumps(generator.getstate() if is_pythons else generator.get_state(legacy=False))


def _set_random_state(generator: Any, state: bytes) -> None:
    if hasattr(generator, "bit_generator"):
        generator.bit_generator.state = pickle.loads(state)
    else:
        is_pythons = isinstance(generator, random.Random)
        (generator.setstate if is_pythons else generator.set_state)(pickle.loads(state))
