"""Work out which parts of each object a run's code can read, to know what counts as a setting."""

from collections import deque
from collections.abc import Iterable, Mapping
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from torch import nn
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset, Sampler

from ...core.each import Each
from .uses import Use, Uses, use_of_first_argument, uses_of

# Torch calls these, so it is their own methods that read them.
CALLED = nn.Module, LRScheduler, Dataset, Sampler, DataLoader
_SEQUENCES = list, tuple, deque, Each
_CONTAINERS = (*_SEQUENCES, Mapping, nn.Sequential, nn.ModuleList, nn.ModuleDict)
_CODE = FunctionType, MethodType, partial


class Reach:
    """Infers how much of each object a run's code can read, from its functions and references."""

    def __init__(self) -> None:
        self._by_name = {"__self__": Use.NAMED}
        self._links: list[tuple[Any, Any, Any]] = []  # A holder or None, a key, and the part.
        self._uses: dict[FunctionType, Uses | None] = {}
        self._classes: list[type] = []
        self._opens_modules = False

    def note_part(self, holder: Any, key: Any, part: Any) -> None:
        self._links.append((holder, key, part))

    def note_arguments(self, parameters: Iterable[str], values: Iterable[Any]) -> None:
        self._links += [(None, *pair) for pair in zip(parameters, values, strict=False)]

    def note_class(self, kind: type) -> None:
        self._classes.append(kind)

    def note_function(self, function: FunctionType) -> None:
        """Record how one of the user's functions uses each name in it."""
        uses = uses_of(function, self._uses)
        assert uses is not None
        self._opens_modules |= uses.has_unknown_reflection
        for name, use in uses.by_name.items():
            self._by_name[name] = max(use, self._by_name.get(name, use))
        positional = function.__code__.co_varnames[: function.__code__.co_argcount]
        self.note_arguments(reversed(positional), reversed(function.__defaults__ or ()))
        self._links += [(None, *pair) for pair in (function.__kwdefaults__ or {}).items()]

    def note_call_with_module(self, function: Any) -> None:
        """Record whether a loss or a hook may read all of the module that is its first argument."""
        self._opens_modules |= use_of_first_argument(function, self._uses) is Use.ALL

    def uses(self) -> dict[int, Use]:
        """Return, by each object's id, how much of the object the run's code can read."""
        uses: dict[int, Use] = {}
        for holder, key, part in self._links:
            use = self._by_name.get(key) if type(key) is str else None
            if use is None and id(holder) in uses and _is_item(part, holder):
                use = Use.NOTHING  # It goes by its container's name.
            if use is not None:
                uses[id(part)] = max(use, uses.get(id(part), use))
        whole = {*filter(self._hands_on_self, self._classes), *[nn.Module] * self._opens_modules}
        for *_, part in self._links:
            if not whole.isdisjoint(_classes_of(part)):
                uses[id(part)] = Use.ALL
            elif id(part) not in uses and not callable(part):
                # No code names it, so it arrives in some other way, as in a batch.
                is_passive = not isinstance(part, (*CALLED, *_SEQUENCES, Mapping))
                uses[id(part)] = Use.ALL if is_passive else Use.ITEMS
        while self._hand_down(uses):
            pass
        for *_, part in self._links:
            if uses.get(id(part)) is Use.ALL:
                uses |= dict.fromkeys(map(id, _classes_of(part)), Use.ALL)
        return uses

    def _hands_on_self(self, kind: type) -> bool:
        """Tell whether a reachable method of the class may read any attribute of ``self``."""
        methods = [x.fget if type(x) is property else x for x in vars(kind).values()]
        methods += [x.__func__ for x in methods if type(x) is classmethod]
        for method in methods:
            while type(method) is FunctionType and hasattr(method, "__wrapped__"):
                method = method.__wrapped__
            uses = self._uses.get(method) if type(method) is FunctionType else None
            if uses and uses.of_parameter(0) is Use.ALL:
                return True
        return False

    def _hand_down(self, uses: dict[int, Use]) -> bool:
        """Propagate each object's ``Use`` to its parts, and tell whether any has changed."""
        has_changed = False
        for holder, key, part in self._links:
            use = uses.get(id(holder), Use.NOTHING)
            if use <= uses.get(id(part), Use.NOTHING) or isinstance(holder, _CODE):
                continue
            named = self._by_name.get(key) if type(key) is str else None
            # A log stays a log, and what a module's code names is used as that code says.
            is_apart = named is Use.NOTHING or (named is not None and isinstance(holder, nn.Module))
            is_item = named is None and _is_item(part, holder)
            if is_item or (use is Use.ALL and not is_apart):
                uses[id(part)], has_changed = use, True
        return has_changed


def _is_item(part: Any, holder: Any) -> bool:
    """Tell whether ``part`` is a container's item, or the dict behind a config's attributes."""
    is_store = isinstance(part, dict) and hasattr(type(holder), "__getattr__")
    return isinstance(holder, _CONTAINERS) or (is_store and not isinstance(holder, nn.Module))


def _classes_of(value: Any) -> tuple[type, ...]:
    return (value if isinstance(value, type) else type(value)).__mro__
