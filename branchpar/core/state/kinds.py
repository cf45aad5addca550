"""Tell the user's objects from those of libraries, and read attributes without running code."""

import sys
import weakref
from dataclasses import is_dataclass
from functools import lru_cache
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any

from torch import nn

PACKAGE = __name__.partition(".")[0]
WEIGHT_TABLES = "_parameters", "_buffers", "_modules"
# Their own globals are no part of a program's state. Any other package counts as the user's.
_LIBRARIES = frozenset(
    {*sys.stdlib_module_names, PACKAGE, "torch", "numpy", "pandas", "xarray"}
    | {"optree", "sympy", "triton", "typing_extensions"}  # Torch calls these by itself.
)


class _Missing:
    def __repr__(self) -> str:
        return "nothing"


MISSING: Any = _Missing()


def is_users_module(name: object) -> bool:
    package = str(name).partition(".")[0]
    return package not in _LIBRARIES and not package.startswith("namedtuple_")


def is_users(owner: type | FunctionType | ModuleType) -> bool:
    """Tell whether a class, function or module is from outside torch, NumPy and Python itself."""
    if isinstance(owner, FunctionType):  # Its __module__ may be that of a function which it wraps.
        return is_users_module(owner.__globals__.get("__name__"))
    if isinstance(owner, ModuleType):
        return is_users_module(vars(owner).get("__name__"))
    # types.new_class, make_dataclass and ABCMeta put their own names on the user's classes.
    return is_users_module(owner.__module__) or (
        owner.__module__ in ("types", "abc") and not owner.__flags__ & 1 << 8  # Immutable.
    )


def is_ours(kind: type) -> bool:
    return str(kind.__module__).partition(".")[0] == PACKAGE


def is_machinery(kind: type) -> bool:
    """Tell whether this is a branchpar class with working state: no dataclass and no module."""
    return is_ours(kind) and not is_dataclass(kind) and not issubclass(kind, nn.Module)


def is_extension_method(function: Any) -> bool:
    """Tell whether a C method belongs to a class from outside torch, NumPy and Python itself."""
    kind = type(getattr(function, "__self__", None))
    return function.__name__ in vars(kind) and is_users_module(kind.__module__)


def names_like(value: Any, prefix: str) -> list[str]:
    """Return the names of an object's attributes that start with ``prefix``."""
    attributes = dict_of(value) or {}
    tables = [attributes, *map(vars, (value if isinstance(value, type) else type(value)).__mro__)]
    tables += [attributes.get(name, ()) for name in WEIGHT_TABLES] * isinstance(value, nn.Module)
    return [name for table in tables for name in table if str(name).startswith(prefix)]


def dict_of(value: Any) -> Any:
    """Return an object's ``__dict__`` or None, without asking a ``__getattr__`` of its class."""
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return None


@lru_cache(maxsize=1024)
def slots_of(kind: type) -> dict[str, Any]:
    """Return the descriptors of the ``__slots__`` of a class and its bases."""
    tables = [vars(base) for base in kind.__mro__ if "__slots__" in vars(base)]
    members = (item for table in tables for item in table.items())
    return {name: member for name, member in members if type(member) is MemberDescriptorType}


def target_of(value: Any) -> Any:
    """Unwrap a weak proxy, or return None if it is dead, since even ``isinstance`` would raise."""
    if type(value) not in weakref.ProxyTypes:
        return value
    try:
        return getattr(value.__getattribute__, "__self__", None)
    except ReferenceError:
        return None


def attributes_of(module: nn.Module) -> list[Any]:
    return list(map(target_of, vars(module).values()))


def stored_attribute(value: Any, name: str) -> Any:
    """Look up an attribute without running code. Return ``MISSING`` if it is absent or computed."""
    kind: Any = type(value)
    if isinstance(kind.__getattribute__, FunctionType):
        return MISSING
    if name in slots_of(kind):
        return getattr(value, name, MISSING) if not hasattr(kind, "__getattr__") else MISSING
    is_class = issubclass(kind, type)
    bases = value.__mro__ if is_class else kind.__mro__
    shared = next((vars(base)[name] for base in bases if name in vars(base)), MISSING)
    attributes = {} if is_class or hasattr(type(shared), "__set__") else dict_of(value) or {}
    if name in attributes or shared is not MISSING:
        return dict.get(attributes, name, MISSING if hasattr(type(shared), "__get__") else shared)
    tables = [attributes.get(table, {}) for table in WEIGHT_TABLES] * issubclass(kind, nn.Module)
    return next((table[name] for table in tables if name in table), MISSING)
