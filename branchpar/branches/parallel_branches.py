"""``ParallelBranches``: independent branches of a model, placed and run at the same time."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch
from torch import nn

from ..core import internals, trees
from ..core.each import Call, Each, call_for, unchunked
from ..core.per_thread import PerThread
from ..core.pickles import public
from ..core.placement import (
    DeviceLike,
    Devices,
    distinct,
    find_ties,
    size_in_bytes,
    weights_of,
)
from ..core.runtime.generators import separate_even_if_compiled
from ..core.runtime.observation import current_observer
from .assigning import assigned, late
from .branch_tasks import BranchTasks
from .execution.transfer import quietly
from .layout import Strategy
from .merge import Merge
from .moving import brought_to, call_on, first_device, move
from .options import Options, parse_home
from .placed import Placed
from .task_graph import TaskGraph

# The module that `only` is calling, the names, and how many checkpoints are around that call.
_NONE_CHOSEN: tuple[Any, tuple[str, ...], int] = None, (), 0
_chosen = PerThread(_NONE_CHOSEN)


@public
class ParallelBranches(Placed):
    """Runs independent branches at the same time, with the results of a plain loop.

    >>> branches = ParallelBranches([nn.Linear(4, 2), nn.Linear(4, 3)], "auto", merge="cat")
    >>> branches(torch.randn(8, 4)).shape
    torch.Size([8, 5])

    Every argument goes to every branch, except for what ``Each`` marks. Without ``merge``, the
    result is a tuple, or a dict for named branches. Indexing, iteration and state-dict keys are
    those of ``nn.ModuleList`` or ``nn.ModuleDict``.

    Args:
        branches: A sequence or a mapping of modules.
        devices: None leaves each branch where it is. ``"auto"`` spreads them over the visible
            accelerators. Otherwise one device, or for each branch a device, a ``torch.Stream``, or
            a list of devices to spread its layers over.
        home: Where outputs are gathered. By default, the device of the first tensor argument.
        merge: ``"cat"``, ``"stack"``, ``"sum"``, ``"mean"``, or a function of the tuple or dict.
        dim: The axis for ``"cat"`` (1 by default) or ``"stack"`` (0).
        strategy: ``"auto"``, ``"sequential"``, ``"streams"``, or ``"threads"`` for branches that
            block the host.
        static: Whether to replay the branches as CUDA graphs, where that gives the same results.
        chunks: How many pieces to split a batch into, to pipeline them through spread branches.
    """

    def __init__(
        self,
        branches: Iterable[nn.Module] | Mapping[str, nn.Module] | nn.ModuleDict,
        devices: Devices = None,
        *,
        home: DeviceLike | None = None,
        merge: str | Callable[[Any], Any] | None = None,
        dim: int | None = None,
        strategy: Strategy = "auto",
        static: bool = False,
        chunks: int = 1,
    ) -> None:
        named = isinstance(branches, Mapping | nn.ModuleDict) or getattr(branches, "_named", False)
        how = Merge.checked(merge, dim)
        super().__init__(Options(strategy, static, parse_home(home), named, how, chunks=chunks))
        for name, branch in _by_name(branches, named):
            self._add(name, branch)
        if not self._modules:
            raise ValueError(
                "there are no branches.\nPass a list or a dict of at least one module."
            )
        self.place(devices)

    # Running

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        owner, names, checkpoints = _chosen.value
        if owner is self and torch.compiler.is_compiling():
            return self._loop_over(names, *unchunked(self._narrowed(names, (args, kwargs))))
        if owner is self:
            if _count_checkpoints() > checkpoints:
                raise RuntimeError(
                    "forward checkpoints the branches that only() has chosen, but its backward "
                    "would repeat all of them.\nPut the checkpoint around only(...) instead."
                )
            with _chosen.set_to(_NONE_CHOSEN):
                result = self._subset(names)._run(*self._narrowed(names, (args, kwargs)), self)
        else:
            result = self._run(args, kwargs)
        if torch.compiler.is_compiling() or not self._scratch.subsets or current_observer():
            return result
        return quietly(result)  # A branch may have had another stream among other branches.

    def only(self, *keys: int | str) -> Callable[..., Any]:
        """Return a function that runs and merges just these branches, in this order.

        >>> heads = ParallelBranches({name: nn.Linear(4, 2) for name in ("a", "b", "c")})
        >>> list(heads.only("c", "a")(torch.randn(8, 4)))
        ['c', 'a']

        The others get no gradient. An ``Each`` has values for these branches, or for all.
        """
        names = tuple(map(self._name_of, keys))
        if not names or len(set(names)) < len(names):
            raise ValueError(f"only{keys!r} has to name one or more branches, each of them once.")
        return partial(self._call_only, names)

    def _call_only(self, names: tuple[str, ...], /, *args: Any, **kwargs: Any) -> Any:
        checkpoints = 0 if torch.compiler.is_compiling() else _count_checkpoints()
        with _chosen.set_to((self, names, checkpoints)):
            return self(*args, **kwargs)  # So that hooks and a subclass's forward run as ever.

    def _subset(self, names: tuple[str, ...]) -> Placed:
        """Return a cached module of just the named branches, with its own plans and recordings."""
        branches = {name: self._modules[name] for name in names}
        subset = self._scratch.subsets.use(names)
        if subset is None or subset._modules != branches or subset._options is not self._options:
            subset = ParallelBranches.__new__(ParallelBranches)
            Placed.__init__(subset, self._options)
            subset._modules.update(branches)
            subset._scratch.is_closed = self._scratch.is_closed
            self._scratch.subsets.put(names, subset)
        return subset

    def _narrowed(self, names: tuple[str, ...], call: Call) -> Call:
        """Return the call with each ``Each`` for all branches cut down to the named ones."""
        everyone = list(self._modules)

        def narrow(leaf: Any) -> Any:
            if not isinstance(leaf, Each):
                return leaf
            if isinstance(leaf.values, dict):
                others = set(everyone).difference(names)
                return Each({key: leaf[key] for key in leaf.values if key not in others})
            if len(leaf) == len(everyone) != len(names):
                return Each([leaf[everyone.index(name)] for name in names])
            return leaf

        return trees.map_leaves(narrow, call, (Each,))

    def _task_graph(self, known: TaskGraph | None) -> TaskGraph:
        if known is not None and known.module_index.is_of(self._modules):
            return known
        return BranchTasks(self._branches(), self._options)

    def _plain_loop(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._loop_over(list(self._modules), args, kwargs)

    def _loop_over(
        self, names: Sequence[str], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        options, branches = self._options, {name: self._branches()[name] for name in names}
        devices = self._devices_of(branches)
        home = options.current_home or first_device((args, kwargs))
        home = home or next((device for device in devices if device is not None), None)
        separate_even_if_compiled((home, *devices))
        outputs = [
            call_on(
                devices[i],
                home,
                self._callable(name, branches[name]),
                call_for(args, kwargs, names, i, torch.clone),
            )
            for i, name in enumerate(names)
        ]
        return options.merge(brought_to(home, outputs, devices), names, named=options.named)

    def train(self, mode: bool = True) -> Self:
        # A merge that is a module is no submodule, since it must not count as a branch.
        if isinstance(self._options.merge.how, nn.Module):
            self._options.merge.how.train(mode)
        return super().train(mode)

    # The container

    def _branches(self) -> dict[str, nn.Module]:
        return self._modules  # type: ignore[return-value]

    def _name_of(self, key: int | str) -> str:
        if self._named:
            if key not in self._modules:
                raise KeyError(f"{key!r} is not among the branches {list(self._modules)}")
            return str(key)
        index = operator.index(key)  # type: ignore[arg-type]
        if not -len(self) <= index < len(self):
            raise IndexError(f"index {index} is out of range for {len(self)} branches")
        return list(self._modules)[index]

    def __getitem__(self, key: int | str | slice) -> nn.Module:
        if isinstance(key, slice):
            return nn.ModuleList(list(self._branches().values())[key])
        return self._branches()[self._name_of(key)]

    def __setitem__(self, key: int | str, branch: nn.Module) -> None:
        """Replace a branch, or add one under a new name. It moves to the old one's devices."""
        if self._named and key not in self._modules:
            return self._add_new(key, branch)
        name = self._name_of(key)
        self._check(name, branch)
        entry: Any = self._options.devices.get(name)
        if cuts := self._options.cuts.get(name):
            entry = late("spread.layers").balanced_cuts(branch, list(dict.fromkeys(cuts.values())))
        self._put(name, branch, entry)

    def append(self, branch: nn.Module) -> Self:
        """Add a branch at the end. This raises if the branches have names."""
        if self._named:
            raise TypeError("these branches have names.\nAdd one with branches[name] = module.")
        self._add_new(str(len(self)), branch)
        return self

    def _add_new(self, name: Any, branch: nn.Module) -> None:
        """Add a branch on the least loaded assigned device, or where weights tied to it are."""
        self._check(name, branch)
        devices, others = self._options.devices, self._branches()
        loads = dict.fromkeys(devices.values(), 0)
        for other, device in devices.items():
            for weight in distinct(weights_of(others[other])):
                place = weight.device if other in self._options.cuts else device
                loads[place] = loads.get(place, 0) + size_in_bytes([weight])
        names, ties = list(others), find_ties([*others.values(), branch])
        tied = [
            devices.get(names[tie.first]) for tie in ties if tie.first < tie.second == len(names)
        ]
        self._put(
            name, branch, tied[0] if tied else min(loads, key=loads.__getitem__, default=None)
        )

    def _put(self, name: str, branch: nn.Module, entry: Any) -> None:
        before, branches = self._options, self._branches() | {name: branch}
        entries = {other: before.cuts.get(other, before.devices.get(other)) for other in branches}
        options = assigned(before, branches, entries | {name: entry}, self._NOUN)
        options = replace(options, streams=before.streams, parked=before.parked)
        if (place := options.place_of(name)) is not None:
            move({name: branch}, {name: place})
        self._options = options
        self.add_module(name, branch)
        self._scratch.forget()

    def __delitem__(self, key: int | str | slice) -> None:
        """Remove branches. Later unnamed ones move up, as in ``nn.ModuleList``."""
        gone = list(self._modules)[key] if isinstance(key, slice) else [self._name_of(key)]
        if not (kept := [name for name in self._modules if name not in gone]):
            raise ValueError("that would leave no branches.\nAdd another one first.")
        renamed = {name: name if self._named else str(index) for index, name in enumerate(kept)}

        def remaining(table: Mapping[str, Any]) -> dict[str, Any]:
            return {new: table[old] for old, new in renamed.items() if old in table}

        options, branches = self._options, remaining(self._modules)
        places: Any = {n: remaining(getattr(options, n)) for n in ("devices", "streams", "cuts")}
        self._options = replace(options, **places)
        self._modules.clear()
        self._modules.update(branches)
        self._scratch.forget()

    def __iter__(self) -> Iterator[Any]:
        return iter(self._modules if self._named else self._modules.values())


def _count_checkpoints() -> int:
    return len(internals.running_checkpoints()) if internals.may_be_checkpointed() else 0


def _by_name(branches: Any, named: bool) -> list[tuple[Any, Any]]:
    if named:
        return list(branches.items())
    # A Sequential can be iterated, but its layers are anything but independent.
    if not isinstance(branches, Iterable) or isinstance(branches, nn.Sequential | set | str):
        raise TypeError(
            f"branches is a {type(branches).__name__}.\nPass a list or a dict of modules."
        )
    return [(str(index), branch) for index, branch in enumerate(branches)]
