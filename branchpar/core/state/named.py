"""Find the objects that a function refers to, without running the function."""

from collections.abc import Callable, Hashable, Iterator
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn

from ..trees import ATOMS
from .kinds import target_of
from .tables import Entries, attribute_tables, contents_of, fixed_parts, variables_of

_DEEPEST = 5
_LONGEST = 1024  # A longer container is data.


def named_by(function: Callable[..., Any], kinds: tuple[type, ...] = (nn.Module,)) -> list[Any]:
    """Return the instances of ``kinds`` that a function refers to, without running it."""
    return [value for value in reached_from(function, kinds) if isinstance(value, kinds)]


def reached_from(function: Callable[..., Any], ends: tuple[type, ...] = ()) -> Iterator[Any]:
    """Yield the objects within a few references of a function, without entering ``ends`` types."""
    seen: dict[Hashable, Any] = {}
    level = [(root, frozenset[str]()) for root in (function, getattr(function, "__call__", None))]  # noqa: B004
    for _ in range(_DEEPEST):
        current, level = level, []
        for held, names in current:
            value = target_of(held)
            if type(value) not in ATOMS and (id(value), names) not in seen:
                seen[id(value), names] = value
                yield value
                level += () if isinstance(value, ends) else _named_parts(value, names)


def _named_parts(value: Any, names: frozenset[str]) -> list[tuple[Any, frozenset[str]]]:
    """Return the objects that a value refers to, each with the attributes to follow from it."""
    tables: list[Any] = []
    parts: list[Any] = []
    if isinstance(value, partial | MethodType | FunctionType):
        code = getattr(value.func if isinstance(value, partial) else value, "__code__", None)
        names = frozenset(getattr(code, "co_names", ()))
    if isinstance(value, FunctionType):
        tables = [Entries(value.__globals__, names), *variables_of(value)]
    elif isinstance(value, partial):
        parts = [value.func, *value.args, *value.keywords.values()]
    elif type(value) in (MethodType, list, tuple, dict):
        if isinstance(value, MethodType) or len(value) <= _LONGEST:
            tables, parts = [*filter(None, [contents_of(value)])], [*fixed_parts(value)]
    elif not isinstance(value, ModuleType | type):
        tables = list(attribute_tables(value, names))
    parts += [part for table in tables for part in table.read().values()]
    return [(part, names) for part in parts]
