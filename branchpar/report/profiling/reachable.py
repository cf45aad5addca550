"""Find all that a step could use on a later call, from one watched call and the names in its code.

Timed steps cannot be watched, since that would slow them. So a function counts as soon as code
that counts names it, whether or not the first step has called it.
"""

from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ...core.state.bytecode import accesses_of, nested_codes
from ...core.state.kinds import MISSING, is_ours, is_users, names_like
from ...core.state.reads import Reads, UsersCode
from ...core.state.tables import fixed_parts
from ...core.state.walker import MOST_ITEMS_ONCE, Place, Walk
from ...train.resume.uses import is_users as is_of_program

Reached = list[tuple[Any, Place]]
_CONSTRUCTORS = frozenset({"__new__", "__init__", "__post_init__"})
_NOT_OF_STEPS = frozenset(
    {"__del__", "__init_subclass__", "__getstate__", "__setstate__", "__reduce__", "__repr__"}
)
# A library's other special methods stay out: a loader's __iter__ names the iterator of its workers.
_OPERATORS = frozenset({"__call__", "__getitem__", "__setitem__", "__delitem__"})


class Reachable(Reads):
    """Records what watched code uses, and extends that to the functions that it could call."""

    def note_frame(self, frame: FrameType, *, is_users: bool) -> None:
        super().note_frame(frame, is_users=is_users)
        for path in accesses_of(frame.f_code).paths if is_users else ():
            if not path.is_global and path.variable not in frame.f_locals:  # Not on this call.
                self.loose_names.update(path.attributes)

    def _open(self, owner: Any, *, is_users: bool) -> None:
        if owner is not MISSING:  # Or one getattr in an installed package would name everything.
            self._note([None], owner)

    def objects(self, roots: Reached) -> Reached:
        """Return what the roots and the functions lead to, and count the functions among that."""
        while True:
            size = self.size
            for function in list(self.users_code.values()):
                for code in nested_codes(function.code):
                    self._assume(code, function.scope)
            self.loose_names -= _CONSTRUCTORS  # Or super().__init__() would name all of them.
            self.loose_methods -= _CONSTRUCTORS
            reached = list(Walk(roots, self, MOST_ITEMS_ONCE).objects.values())
            self._assume_functions(reached)
            for function in self.users_code.values():
                if is_of_program(function.scope.get("__name__")):
                    self.loose_names.update(_computed_names(function.code, reached))
            if self.size == size:
                return reached

    def _assume_functions(self, reached: Reached) -> None:
        """Count the functions among some objects, and the methods of the others, as having run."""
        calls: list[tuple[FunctionType, type | None]]
        calls = [(value, None) for value, _ in reached if type(value) is FunctionType]
        made = {value for value, place in reached if issubclass(type(value), type) and place.name}
        for kind in made | {type(value) for value, _ in reached}:
            calls += [(method, kind) for method in self._methods_of(kind, is_made=kind in made)]
        # All of an installed package would lead on to its downloads, logs and so forth.
        in_use = {id(function.scope) for function in self.users_code.values()}
        for function, kind in calls:
            code, scope = function.__code__, function.__globals__
            if id(scope) in in_use or is_of_program(scope.get("__name__")):
                self._assume(code, scope)
            elif kind is not None:
                self._note(code.co_names, kind)
            else:
                self.codes.add(code)  # Its closure may hold a function of the program's.

    def _assume(self, code: CodeType, scope: dict[str, Any]) -> None:
        """Count some code as having run. Its attributes may be those of any object."""
        if (key := (code, id(scope))) not in self.users_code:
            self.users_code[key], accesses = UsersCode(code, scope, None, ""), accesses_of(code)
            self.codes.add(code)
            self._include(accesses, is_users=True)
            self.loose_names.update(name for path in accesses.paths for name in path.attributes)

    def _methods_of(self, kind: type, *, is_made: bool) -> Iterator[FunctionType]:
        """Yield the methods that are named, or that Python calls without their name."""
        names, is_saved_whole = (
            self.names_for(kind),
            issubclass(kind, nn.Module | Optimizer | Tensor),
        )
        for base in kind.__mro__:
            if is_ours(base) or (is_saved_whole and not is_users(base)):
                continue
            is_own = is_of_program(base.__module__)
            for name, member in vars(base).items():
                if name in _CONSTRUCTORS:
                    counts = is_own and is_made
                elif name.startswith("__"):
                    counts = name not in _NOT_OF_STEPS if is_own else name in _OPERATORS
                else:
                    counts = names is None or name in names
                parts = [member, *fixed_parts(member)] if counts else []
                yield from (part for part in parts if type(part) is FunctionType)


def _computed_names(code: CodeType, reached: Reached) -> Iterator[str]:
    """Yield the attributes that some code may ask for by a computed name, as with ``getattr``."""
    accesses = accesses_of(code)
    sites = [(path, prefix) for path, _, prefix in accesses.computed.values()]
    for path, prefix in sites + [(path, "") for path in accesses.opened]:
        variable = path and (path.variable, *path.attributes)[-1]
        owners = [value for value, place in reached if place.name == variable]
        for owner in owners or (value for value, _ in reached if _is_of_program(value)):
            yield from (name for name in names_like(owner, prefix) if not name.startswith("__"))


def _is_of_program(value: Any) -> bool:
    kind = type(value)
    return is_of_program(value.__name__ if kind is ModuleType else kind.__module__)
