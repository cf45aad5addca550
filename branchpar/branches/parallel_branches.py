"""``ParallelBranches``: independent branches of a model, placed and run at the same time."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

import torch
from torch import nn

from ..core.each import call_for
from ..core.pickles import public
from ..core.placement import DeviceLike, Devices, plan_placement
from ..core.runtime.generators import separate_even_if_compiled
from .branch_tasks import BranchTasks
from .layout import Strategy
from .merge import Merge
from .moving import brought_to, call_on, first_device, move
from .options import Options, parse_home
from .placed import Placed
from .task_graph import TaskGraph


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
            accelerators. Otherwise one device, or a device or ``torch.Stream`` for each branch.
        home: Where outputs are gathered. By default, the device of the first tensor argument.
        merge: ``"cat"``, ``"stack"``, ``"sum"``, ``"mean"``, or a function of the tuple or dict.
        dim: The axis for ``"cat"`` (1 by default) or ``"stack"`` (0).
        strategy: ``"auto"``, ``"sequential"``, ``"streams"``, or ``"threads"`` for branches that
            block the host.
        static: Whether to replay the branches as CUDA graphs, where that gives the same results.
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
    ) -> None:
        named = isinstance(branches, Mapping | nn.ModuleDict) or getattr(branches, "_named", False)
        how = Merge.checked(merge, dim)
        super().__init__(Options(strategy, static, parse_home(home), named, how))
        for name, branch in _by_name(branches, named):
            self._add(name, branch)
        if not self._modules:
            raise ValueError(
                "there are no branches.\nPass a list or a dict of at least one module."
            )
        self.place(devices)

    # Running

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._run(args, kwargs)

    def _task_graph(self, known: TaskGraph | None) -> TaskGraph:
        if known is not None and known.module_index.is_of(self._modules):
            return known
        return BranchTasks(self._branches(), self._options)

    def _plain_loop(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        options, names = self._options, list(self._modules)
        devices = self._devices_of(self._branches())
        home = options.current_home or first_device((args, kwargs))
        home = home or next((device for device in devices if device is not None), None)
        separate_even_if_compiled((home, *devices))
        outputs = [
            call_on(devices[index], home, branch, call_for(args, kwargs, names, index, torch.clone))
            for index, branch in enumerate(self._branches().values())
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
        """Replace a branch. The new one moves to the old one's assigned device."""
        name, options = self._name_of(key), self._options
        if isinstance(branch, nn.Module):
            places = {other: options.device_of(other) for other in self._modules}
            plan_placement(places, self._branches() | {name: branch})
            if (device := places[name]) is not None:
                move({name: branch}, {name: device})
        self._add(name, branch)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._modules if self._named else self._modules.values())


def _by_name(branches: Any, named: bool) -> list[tuple[Any, Any]]:
    if named:
        return list(branches.items())
    # A Sequential can be iterated, but its layers are anything but independent.
    if not isinstance(branches, Iterable) or isinstance(branches, nn.Sequential | set | str):
        raise TypeError(
            f"branches is a {type(branches).__name__}.\nPass a list or a dict of modules."
        )
    return [(str(index), branch) for index, branch in enumerate(branches)]
