"""Watch real calls, to learn which variables and attributes their code can read and write."""

import builtins
import gc
import logging
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from enum import Enum, auto
from functools import lru_cache, partial
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

from torch import nn

from .. import internals
from ..per_thread import PerThread
from .bytecode import INDIRECT, Accesses, Path, accesses_of, nested_codes
from .compiled_reads import calls_compiled_graph, reads_of_compiled
from .kinds import (
    MISSING,
    PACKAGE,
    is_extension_method,
    is_users_module,
    names_like,
    stored_attribute,
    target_of,
)
from .suspension import SUSPENDING

Names = frozenset[str] | None  # None stands for all.

# Code in these modules, and all that it calls, is not watched. Optimizers and scalers
# have guards of their own.
UNWATCHED = [
    *("importlib", "_frozen_importlib", "logging", "warnings", "_py_warnings"),
    *("torch.optim.optimizer", "torch.amp.grad_scaler", "torch._dynamo.convert_frame"),
    *(
        f"{PACKAGE}.{name}"
        for name in ("core.state", "replay.guards.guards", "replay.graphs.cuda", "codegen")
    ),
]
# These have state that is none of the program's, but they may call the user's code.
_RUNTIMES = (
    "torch._inductor",
    "torch._functorch._aot_autograd",
    "torch._functorch.aot_autograd",
    "torch._library.simple_registry",
    "triton",
)
is_watched = PerThread(False)


class _Role(Enum):
    USERS = auto()
    LIBRARY = auto()  # Its reads count only if the user's code or a module has called it.
    MODULE = auto()  # nn.Module's own methods.
    OURS = auto()
    UNWATCHED = auto()


_READERS = _Role.USERS, _Role.LIBRARY
_EXPORTS = "data_ptr", "_to_dlpack"
_INDIRECT = {id(getattr(builtins, name)) for name in INDIRECT}


@lru_cache(maxsize=4096)
def _role_of(module: str) -> _Role:
    if any(f"{module}.".startswith(f"{name}.") for name in UNWATCHED):
        return _Role.UNWATCHED
    if module == nn.Module.__module__:
        return _Role.MODULE
    if any(f"{module}.".startswith(f"{name}.") for name in (PACKAGE, *_RUNTIMES)):
        return _Role.OURS
    return _Role.USERS if is_users_module(module) else _Role.LIBRARY


class UsersCode(NamedTuple):
    """A function of the user's that ran while it was watched, with its globals and its branch.

    Attributes:
        caller: The outermost user line that led to its first call, if that is in another module.
    """

    code: CodeType
    scope: dict[str, Any]
    branch: str | None
    caller: str


class Reads:
    """Watches code run, and records the functions that it calls and the attributes it may read.

    Args:
        whole: Classes whose instances count as having all their attributes read.

    Attributes:
        codes: The code objects of all functions that have run, of libraries too.
        modules: The modules that were called, or asked for their parameters or the like.
        arguments: The functions, classes and enums passed to the code, and the loggers it used.
        unkeyed: By class and name, the attributes of arguments that nothing else compares.
        latest: The ``modules`` and ``arguments`` of the latest call alone.
        loose_names: The attributes that may be read from any object.
        loose_methods: The methods that may be called on any object.
        optional: The attributes that the user's code asks for with ``getattr`` or ``hasattr``.
        missed_calls: How many calls could not be watched, as at a debugger's prompt.
        has_unread_code: Whether compiled code has run, of which it is not known what it reads.
        leaves_torch: Whether the code has called an extension, or taken a tensor's address.
        touched: The modules that were asked for a weight or a submodule by its name.
        settings: The keys that the user's code may use of an optimizer's groups. None is any.
    """

    def __init__(self, whole: tuple[type, ...] = ()) -> None:
        self._whole = whole
        self.codes: set[CodeType] = set()
        self.users_code: dict[tuple[CodeType, int], UsersCode] = {}
        self.modules: WeakSet[nn.Module] = WeakSet()
        self.touched: WeakSet[nn.Module] = WeakSet()
        self.arguments: WeakSet[Any] = WeakSet()
        self.unkeyed: set[tuple[type, str]] = set()
        self.latest: WeakSet[Any] = WeakSet()
        self.settings: set[str | None] = set()
        self.optional: set[str] = set()
        self.loose_methods: set[str] = set()
        self.loose_names: set[str] = set()
        self._by_owner: WeakKeyDictionary[Any, set[str | None]] = WeakKeyDictionary()
        self._keys: dict[str, set[str] | None] = {}
        self._included: set[Accesses] = set()
        self._compiled: dict[int, CodeType] = {}
        self._reads_anything = self.has_unread_code = self.leaves_torch = False
        self.missed_calls = 0

    @property
    def size(self) -> tuple[int, ...]:
        """Counts of all that has been recorded, which change whenever anything is added."""
        tables = self.codes, self.users_code, self.modules, self.touched, self.arguments
        names = len(self.loose_names) + sum(map(len, self._by_owner.values()))
        flags = self._reads_anything, self.has_unread_code
        return *map(len, (*tables, self.unkeyed, self._included)), names, *flags

    @property
    def owners(self) -> list[Any]:
        """The classes and Python modules whose attributes, or whose instances', were read."""
        return list(self._by_owner)

    def names_for(self, owner: Any, *, is_sure: bool = False) -> Names:
        """Return the attributes that may be read from a Python module, or a class and its objects.

        None means all. ``is_sure`` leaves out attributes that are read from unknown objects.
        """
        names: Any = self._by_owner.get(owner, set())
        is_open = self._reads_anything and not is_sure
        if None in names or (
            isinstance(owner, type) and (is_open or issubclass(owner, self._whole))
        ):
            return None
        return frozenset(names if is_sure else names | self.loose_names | self.loose_methods)

    def only_called(self, kind: type) -> set[str]:
        """Return the names that are only ever called, so matter only where they hold a callable."""
        return self.loose_methods - self.loose_names - self._by_owner.get(kind, set())

    def keys_for(self, name: str) -> Names:
        """Return the keys that may be read from a dict variable of this name. None means all."""
        keys = self._keys.get(name)
        return None if keys is None else frozenset(keys)

    def has_run(self, function: FunctionType) -> bool:
        return function.__code__ in self.codes or object in self._whole

    def line_of(self, name: str, *, is_write: bool) -> str:
        """Return " at file:line" for a use of the name in the user's code, if there is one."""
        uses = [
            (line[0] == is_write, line[1], users)
            for users in self.users_code.values()
            if (line := accesses_of(users.code).lines.get(name))
        ]
        if not uses:
            return ""
        _, number, users = max(uses, key=lambda use: use[0])
        caller = f", called at {users.caller}" if users.caller else ""
        return f" at {_place(users.code, number)}{caller}"

    def note_arguments(self, arguments: Iterable[Any]) -> None:
        """Record a new call's function, class and enum arguments, which can hold state."""
        self.latest = WeakSet(a for a in arguments if isinstance(a, FunctionType | type | Enum))
        self.arguments |= self.latest

    def update(self, other: "Reads") -> None:
        self.codes |= other.codes
        self.users_code |= other.users_code
        self.modules |= other.modules
        self.touched |= other.touched
        self.latest |= other.modules
        self.missed_calls += other.missed_calls
        self.loose_names |= other.loose_names
        self._reads_anything |= other._reads_anything
        self.has_unread_code |= other.has_unread_code
        self.leaves_torch |= other.leaves_torch
        for owner, names in other._by_owner.items():
            self._by_owner.setdefault(owner, set()).update(names)
        for accesses in other._included:
            self._include(accesses, is_users=False)
        self.settings |= other.settings
        self.optional |= other.optional

    @contextmanager
    def watching(
        self,
        branch: Callable[[], str | None] = lambda: None,
        before_first_run: Callable[[UsersCode], object] = id,
    ) -> Iterator[None]:
        """Record what this thread's code uses in the block. ``branch`` names the running branch."""
        watch = _Watch(self, branch, before_first_run)
        # They enclose all other callbacks of the garbage collector.
        first, last = partial(watch.on_collection, "start"), partial(watch.on_collection, "stop")
        try:
            gc.callbacks.insert(0, first)
            gc.callbacks.append(last)
            with is_watched.set_to(True), internals.profiling(watch.on_event):
                yield
        finally:
            for callback in filter(gc.callbacks.__contains__, (first, last)):
                gc.callbacks.remove(callback)
            self.missed_calls += not watch.end()

    def note_frame(self, frame: FrameType, *, is_users: bool) -> None:
        """Record the attributes that a returning function used, and on which objects."""
        accesses = accesses_of(frame.f_code)
        if accesses not in self._included:
            self._include(accesses, is_users=is_users)
            if is_users and _may_use_any_setting(frame.f_code):
                self.settings.add(None)
        if accesses.paths or accesses.opened:
            scopes = frame.f_locals, frame.f_globals
            for path in accesses.paths:
                self._follow(path, scopes)
            for opened in accesses.opened:
                self._open(self._follow(opened, scopes), is_users=is_users)

    def note_compiled(self, frame: FrameType) -> CodeType | None:
        """Record what a frame of ``torch.compile`` depends on, the first time that it starts.

        Return code that reads the same global variables, if there is anything new.
        """
        if id(frame.f_code) in self._compiled:
            return None
        self._compiled[id(frame.f_code)] = frame.f_code
        if (compiled := reads_of_compiled(frame)) is None:
            self.has_unread_code = True
            return None
        self.codes |= compiled.functions
        self.loose_names |= compiled.names
        self.optional |= compiled.names
        if "param_groups" in compiled.names:
            self.settings |= compiled.names
        self._keys |= dict.fromkeys(compiled.names)
        for path in accesses_of(compiled.stand_in).paths:
            self._follow(path, ({}, frame.f_globals))
        return compiled.stand_in

    def note_indirect(self, frame: FrameType, *, is_users: bool) -> None:
        """Record what a ``getattr`` or similar call with a computed name reads in this frame."""
        if site := accesses_of(frame.f_code).computed.get(frame.f_lasti):
            scopes, prefix = (frame.f_locals, frame.f_globals), site[2]
            owner, name = (self._follow(path, scopes) for path in site[:2])
            if type(name) is str or (prefix and owner is not MISSING):
                names = [name] if type(name) is str else names_like(owner, prefix)
                self._keys |= dict.fromkeys(names)
                self._note(names, owner)
            else:
                self._open(owner, is_users=is_users)

    def note_extension(self, frame: FrameType) -> None:
        """Count all attributes of the frame's ``self`` as read, since it calls a C extension."""
        owner, self.leaves_torch = frame.f_locals.get("self"), True
        if owner is not None and not isinstance(owner, nn.Module):
            self._note([None], owner)

    def _open(self, owner: Any, *, is_users: bool) -> None:
        if owner is MISSING:
            self._reads_anything |= is_users
        else:
            self._note([None], owner)

    def _include(self, accesses: Accesses, *, is_users: bool) -> None:
        self._included.add(accesses)
        self.loose_names |= accesses.names
        self.loose_methods |= accesses.methods
        if is_users:
            self.optional |= accesses.optional
            self.settings |= accesses.subscripts
        for name, keys in accesses.keys.items():
            known = self._keys.get(name, set())
            self._keys[name] = None if keys is None or known is None else known | keys

    def _follow(self, path: Path | None, scopes: tuple[Any, Any]) -> Any:
        """Note the attributes along a path, and return the object at its end or ``MISSING``."""
        if path is None:
            return MISSING
        value = target_of(scopes[path.is_global].get(path.variable, MISSING))
        if value is MISSING and not path.is_global:  # It was never assigned, and so never read.
            return None
        for name in path.attributes:
            self._note([name], value)
            value = value if value is MISSING else target_of(stored_attribute(value, name))
        return value

    def _note(self, names: Iterable[Any], value: Any) -> None:
        if value is MISSING:
            self.loose_names.update(names)
        else:
            owner = value if issubclass(type(value), type | ModuleType) else type(value)
            self._by_owner.setdefault(owner, set()).update(names)


def _may_use_any_setting(code: CodeType) -> bool:
    """Tell whether code may use any key of ``param_groups``, and not only literal keys."""
    if "param_groups" not in code.co_names or code.co_name == "param_groups":  # A wrapper's getter.
        return False
    parts = list(map(accesses_of, nested_codes(code)))
    return not (any(p.subscripts for p in parts) and all(p.has_literal_keys for p in parts))


def unwatched() -> AbstractContextManager[None]:
    """Pause ``Reads.watching`` on this thread for the block."""
    return is_watched.set_to(False)


class _Watch:
    """The ``sys.setprofile`` hook behind ``Reads.watching``, which passes on relevant frames."""

    def __init__(
        self,
        reads: Reads,
        branch: Callable[[], str | None],
        before_first_run: Callable[[UsersCode], object],
    ) -> None:
        self._reads, self._branch, self._before_first_run = reads, branch, before_first_run
        self._counted: dict[FrameType, _Role] = {}  # Those that are running, from the outside in.
        self._unwatched: FrameType | None = None
        self._is_collecting = False
        self._thread, self._compiled_codes = threading.get_ident(), internals.compiled_codes()

    def end(self) -> bool:
        """Finish, and tell whether the hook was still installed, and so saw this method's frame.

        Drop that frame, since it refers back to this object and to all of its callers' objects.
        """
        frame, self._unwatched = self._unwatched, None
        # Inside another hook, it sees only the frames for which ``without_hooks`` lifts the pause.
        return frame is not None and frame.f_code is not SUSPENDING

    def on_collection(self, awaited: str, phase: str, _: Any) -> None:
        """Pause the watch while the garbage collector runs code that is no part of the call."""
        if phase == awaited and threading.get_ident() == self._thread:
            self._is_collecting = phase == "start"

    def on_event(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call":
            if (caller := self._counted.get(frame)) in _READERS:
                if id(function) in _INDIRECT:
                    self._reads.note_indirect(frame, is_users=caller is _Role.USERS)
                elif caller is _Role.USERS and is_extension_method(function):
                    self._reads.note_extension(frame)
                elif function.__name__ in _EXPORTS or is_users_module(function.__module__ or "sys"):
                    self._reads.leaves_torch = True
        elif event == "call":
            if self._unwatched is None:
                role = _role_of(frame.f_globals.get("__name__", ""))
                if role is not _Role.OURS and not self._is_collecting and is_watched.value:
                    self._enter(frame, role)
            if self._unwatched and id(frame.f_code) in self._compiled_codes and is_watched.value:
                self._reads.has_unread_code = True  # Such as an optimizer's step.
        elif event == "return":
            if frame is self._unwatched:
                self._unwatched = None
            elif (ended := self._counted.pop(frame, None)) in _READERS:
                self._reads.note_frame(frame, is_users=ended is _Role.USERS)

    def _enter(self, frame: FrameType, role: _Role) -> None:
        reads, code = self._reads, frame.f_code
        if role is _Role.UNWATCHED:
            self._unwatched = frame
            if code is logging.Logger.isEnabledFor.__code__ and frame.f_back in self._counted:
                reads.latest.add(logger := frame.f_locals["self"])
                reads.arguments.add(logger)
            return
        is_new = code not in reads.codes
        if id(code) in self._compiled_codes or (is_new and calls_compiled_graph(code)):
            role = _Role.USERS
            if stand_in := reads.note_compiled(frame):
                self._note_users(stand_in, frame)
        reads.codes.add(code)
        if role is _Role.USERS:
            self._note_users(code, frame)
        is_module_call = role is _Role.MODULE and "call_impl" in code.co_name
        if role is _Role.USERS or is_module_call or frame.f_back in self._counted:
            self._counted[frame] = role
            module = frame.f_locals.get("self") if role is _Role.MODULE else None
            if isinstance(module, nn.Module) and code.co_name.startswith("__"):
                reads.touched.add(module)
            elif isinstance(module, nn.Module):
                reads.modules.add(module)
                reads.latest.add(module)

    def _note_users(self, code: CodeType, frame: FrameType) -> None:
        if (key := (code, id(frame.f_globals))) not in (known := self._reads.users_code):
            outer = (f for f, role in self._counted.items() if role is _Role.USERS)
            first = next(outer, frame)
            is_far = first.f_globals is not frame.f_globals
            caller = _place(first.f_code, first.f_lineno) if is_far else ""
            known[key] = UsersCode(code, frame.f_globals, self._branch(), caller)
            self._before_first_run(known[key])


def _place(code: CodeType, line: int) -> str:
    return f"{os.path.basename(code.co_filename)}:{line}"
