"""Guards tell, in microseconds, whether all that a recording depends on is still as it was."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from copy import copy
from functools import partial
from itertools import chain
from operator import attrgetter, call
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...core import internals, trees
from ...core.placement import is_plain
from ...core.reasons import Cause, FallbackReason
from ...core.runtime.observation import current_observer
from ...core.state.kinds import is_users
from ...core.state.reads import Reads
from ...core.state.snapshot import Snapshot
from ...core.state.tables import ClassEntries, Entries, Items
from ...core.state.walker import Found, Place, Walk, name_of
from . import keys

_ELSEWHERE = Place(None, "its modules or optimizers")
_FUNCTIONS = frozenset(name for name in vars(functional) if not name.startswith("_"))
_requires_grad = attrgetter("requires_grad")


class Guards:
    """Checks that the Python state which some code reads, and its tensors' metadata, are unchanged.

    Args:
        roots: The modules and functions that are called, each with the name of its branch.
        reads: What that code has been seen to use. The guards of one function share it.
        unguarded: By class of module, the attributes that the owner follows by itself.

    Attributes:
        modules: The modules that are used as a whole.
        leaves: The tensors whose hooks count too, since the backward is part of the call.
    """

    def __init__(
        self,
        roots: Iterable[tuple[str | None, Any]] = (),
        reads: Reads | None = None,
        unguarded: Mapping[Any, frozenset[str]] | None = None,
    ) -> None:
        self._roots = [(root, Place(branch, name_of(root))) for branch, root in roots]
        self.reads, self._unguarded = reads or Reads(), unguarded or {}
        self.fallback_reasons: list[FallbackReason] = []
        self.modules: list[nn.Module] = []
        self.tensors: list[Tensor] = []
        self.leaves: list[Tensor] = []
        self._addressed: list[Tensor] = []  # Tensors of which only the address is checked.
        self._hook_tables: list[dict[int, Any]] = []
        self._probes: list[tuple[Callable[[], Any], Place]] = []
        self._places: dict[int, Place] = {}  # Those of the modules and tensors, by their ids.
        self._state_tables: list[Found] = []
        self._weight_tables: list[Found] = []
        self._added_tables: list[Found] = []  # Those that no walk finds.
        self._others: list[Any] = []  # What their calls have used, though nothing leads to it.
        self._missed_calls = self.reads.missed_calls
        self._walk()

    def _walk(self) -> None:
        self._walked_with = self.reads.size
        walk = Walk(self._roots, self.reads, others=self._others, left_out=self._unguarded)
        self._reached = set(walk.objects)
        self._state_tables = [*walk.state, *_torchs_layers(walk)]
        self._weight_tables = walk.weights
        for module, place in walk.modules:
            if self._is_new(module, place):
                self._watch_module(module, place)
        for value, place in walk.objects.values():
            if isinstance(value, Tensor):
                self.watch_tensor(value, place)
        if self.reads.has_unread_code and Cause.COMPILED_UNREAD() not in self.fallback_reasons:
            self.fallback_reasons.append(Cause.COMPILED_UNREAD())
        if walk.excess is not None:
            self._refuse(Cause.TOO_MUCH_STATE, walk.excess)
        for place in walk.iterators:
            self._refuse(Cause.ITERATOR, place)
        for kind, name in self.reads.unkeyed:
            if (names := self.reads.names_for(kind)) is None or name in names:
                self._refuse(Cause.ARGUMENT_ATTRIBUTE, Place(None, kind.__name__).inside(name))

    def _is_new(self, value: Any, place: Place) -> bool:
        is_new = id(value) not in self._places
        self._places.setdefault(id(value), place)
        return is_new

    def _refuse(self, cause: Cause, place: Place, *, lasting: bool = False) -> None:
        where = self._line_of(place, is_write=False)
        reason = cause(place.path, where, branch=place.branch, lasting=lasting)
        if reason not in self.fallback_reasons:
            self.fallback_reasons.append(reason)

    def _watch_module(self, module: nn.Module, place: Place) -> None:
        if isinstance(module, torch.jit.ScriptModule):
            self._refuse(Cause.TORCHSCRIPT, place)
            return
        if internals.SHARDED in vars(module):
            self._refuse(Cause.SHARDED, Place(place.branch, ""), lasting=True)
        is_replica = isinstance(module, nn.parallel.DistributedDataParallel)
        if is_replica and not isinstance(module, tuple(self._unguarded)):
            self._refuse(Cause.REPLICA_INSIDE, place)
        self.modules.append(module)
        self.watch_hooks(internals.module_hooks(module))

    # What the owner adds before it seals them

    def include(self, other: "Guards") -> None:
        """Add all that ``other`` watches, so that hundreds of models need only one check."""
        self.tensors += [t for t in other.tensors if self._is_new(t, _ELSEWHERE)]
        self._addressed += other._addressed
        self.leaves += other.leaves
        self._hook_tables += other._hook_tables
        self._probes += other._probes
        self._state_tables += other._state_tables
        self._added_tables += other._weight_tables + other._added_tables

    def watch_entries(self, table: dict[Any, Any] | list[Any]) -> None:
        """Watch which objects a dict or a list holds, but not their contents."""
        entries = Entries(table) if isinstance(table, dict) else Items(table)
        self._added_tables.append(Found(entries, _ELSEWHERE, has_names=False))

    def watch_tensor(self, tensor: Tensor, place: Place = _ELSEWHERE) -> None:
        if is_plain(tensor) and self._is_new(tensor, place):
            self.tensors.append(tensor)

    def watch_state(self, optimizer: torch.optim.Optimizer) -> None:
        """Guard an optimizer's state against replaced entries and moved tensors.

        A tensor in it has its parameter's shape, so only a square one can change its layout.
        """
        self.watch_entries(optimizer.state)
        for state in optimizer.state.values():
            self.watch_entries(state)
            for tensor in filter(torch.is_tensor, state.values()):
                sizes = [size for size in tensor.shape if size > 1]
                if len(set(sizes)) < len(sizes):
                    self.watch_tensor(tensor)
                elif is_plain(tensor) and self._is_new(tensor, _ELSEWHERE):
                    self._addressed.append(tensor)

    def watch_hooks(self, tables: list[dict[int, Any]]) -> None:
        self._hook_tables += tables

    def watch_value(self, probe: Callable[[], Any], name: str = _ELSEWHERE.path) -> None:
        """Guard the return value of ``probe``, which has to stay equal."""
        self._probes.append((probe, Place(None, name)))

    def seal(self) -> "Guards":
        """Snapshot all watched state, as the baseline that ``holds`` compares with."""
        self._state = Snapshot(self._state_tables)
        self._weights = Snapshot(self._weight_tables + self._added_tables)
        self._getters = [probe for probe, _ in self._probes]
        self._values = list(map(call, self._getters))
        self._needs_grad = list(map(_requires_grad, self.tensors))
        self._hook_count, self._hooked = internals.hooks_registered(), self._find_hooks()
        # Python can read these without any operation.
        self.has_cpu_tensors = any(tensor.is_cpu for tensor in self.tensors)
        self.follow_tensors()
        return self

    def follow_tensors(self) -> None:
        """Accept the watched tensors' present addresses and layouts as the baseline."""
        # Holding the memory keeps a moved tensor from coming back at its old address.
        self._storages = [tensor.untyped_storage() for tensor in (*self.tensors, *self._addressed)]
        self._check_addresses = partial(
            internals.address_check(self._addressed), self._addressed[:]
        )
        self._addresses = list(map(Tensor.data_ptr, self.tensors))
        self._layouts = list(map(_layout_of, self.tensors))
        self._check_tensors: Callable[[], bool] = bool

    # Learning from a call

    def watching(self, arguments: Any = ()) -> AbstractContextManager[None]:
        """Return a context that notes what the code uses, for ``extend`` to guard."""
        self.reads.note_arguments(trees.leaves(arguments))
        self.reads.unkeyed.update(keys.unkeyed_attributes(arguments))
        return self.reads.watching(lambda: getattr(current_observer(), "branch", None))

    def extend(self) -> bool:
        """Also guard the state that watched calls have used, and tell whether any is new.

        Nothing shows whether the latest call has written to what is new, but the next one will.
        The guards must hold.
        """
        was_missed = self._missed_calls != self.reads.missed_calls
        self._missed_calls = self.reads.missed_calls
        unreached = [used for used in self.reads.latest if id(used) not in self._reached]
        self.reads.latest.clear()
        if self._walked_with == self.reads.size and not unreached:
            return was_missed
        extended = copy(self)  # So that an interrupt leaves these whole.
        vars(extended).update(
            (k, copy(v)) for k, v in vars(self).items() if type(v) in (list, dict)
        )
        extended._others += unreached
        extended._walk()
        is_new = not extended.seal()._state.slots() <= self._state.slots()
        is_refused = extended.fallback_reasons != self.fallback_reasons
        vars(self).update(vars(extended))
        return is_new or is_refused or was_missed

    # Checking

    def holds(self) -> bool:
        return (
            self._state.holds()
            and self._weights.holds()
            and self._hooks_hold()
            and list(map(call, self._getters)) == self._values
            and (self._check_tensors() or self._tensors_hold())
            and self._check_addresses()
        )

    def is_obsolete(self) -> bool:
        """Tell whether tensors were replaced or moved, which, unlike a mode, is seldom undone."""
        return not self._weights.holds() or any(self._moved()) or not self._check_addresses()

    def _find_hooks(self) -> list[dict[int, Any]]:
        of_leaves = internals.gradient_hooks(self.leaves), internals.accumulator_hooks(self.leaves)
        return list(filter(None, chain(self._hook_tables, *of_leaves)))

    def hooks(self) -> list[tuple[dict[int, Any], int]]:
        """Return each watched module or gradient hook, as its dict and its key there."""
        return [(table, key) for table in self._find_hooks() for key in table]

    def _hooks_hold(self) -> bool:
        """Tell whether the watched hooks are unchanged. They are searched only after a new one."""
        if (count := internals.hooks_registered()) != self._hook_count:
            if list(chain(*self._find_hooks())) != list(chain(*self._hooked)):
                return False
            self._hook_count = count
        return all(self._hooked)

    def _tensors_hold(self) -> bool:
        """Check each tensor's metadata, since the quick check also fails under autocast."""
        if self._needs_grad != list(map(_requires_grad, self.tensors)) or any(self._moved()):
            return False
        self._check_tensors = internals.tensor_check(self.tensors)
        return True

    def _moved(self) -> Iterator[Place]:
        for tensor, *before in zip(self.tensors, self._addresses, self._layouts, strict=True):
            if [tensor.data_ptr(), _layout_of(tensor)] != before:
                yield self._places[id(tensor)]

    # Naming what has changed

    def changed_place(self) -> Place:
        probes = zip(self._probes, self._values, strict=True)
        others = chain((place for (get, place), value in probes if get() != value), self._moved())
        return self._state.change() or self._weights.change() or next(others, _ELSEWHERE)

    def _line_of(self, place: Place, *, is_write: bool) -> str:
        """Return the user's source line that names this piece of state, or an object holding it."""
        lines = (
            self.reads.line_of(n, is_write=is_write) for n in re.findall(r"\w+", place.path)[::-1]
        )
        return self.reads.line_of(place.name, is_write=is_write) or next(filter(None, lines), "")

    def change(self) -> FallbackReason:
        """Return a fallback reason that names the guarded state which the call has changed."""
        place = self.changed_place()
        where = self._line_of(place, is_write=True)
        return Cause.CHANGES_ITSELF(place.path, where, branch=place.branch, lasting=True)


def _torchs_layers(walk: Walk) -> Iterator[Found]:
    """Yield the tables through which torch's own layers may be patched, where the walk stops."""
    kinds = {type(module) for module, _ in walk.modules}
    for base in {base for kind in kinds for base in kind.__mro__ if "forward" in vars(base)}:
        if not is_users(base):
            yield Found(ClassEntries(base, frozenset({"forward"})), Place(None, base.__name__))
    yield Found(Entries(vars(functional), _FUNCTIONS, is_quiet=True), Place(None, "functional"))


def _layout_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype
