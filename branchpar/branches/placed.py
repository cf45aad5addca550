"""The base class for modules whose parts keep their assigned devices through moves and loads."""

import abc
import textwrap
from collections import OrderedDict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn

from ..core import internals
from ..core.cache import BoundedCache
from ..core.each import unchunked
from ..core.placement import (
    CPU,
    Devices,
    is_accelerator,
    location_of,
    one_device_each,
    spread_of,
    tied_groups,
    weights_of,
)
from ..core.runtime import generators
from .assigning import assigned, late
from .checkpoints import same_draws
from .execution import executor_hook
from .layout import following
from .moving import convert, move
from .options import Options
from .replay_seam import static_runner
from .task_graph import Runner, TaskGraph

if TYPE_CHECKING:
    from ..core.summary import Inventory

_MOST_SUBSETS = 256


class _Scratch:
    """Holds a module's runner and other mutable run state, hidden from the replay guards."""

    __slots__ = ("assigning", "is_closed", "runner", "subsets")

    def __init__(self) -> None:
        self.runner: Runner | None = None
        self.subsets: BoundedCache[Placed] = BoundedCache(_MOST_SUBSETS)  # By their names.
        self.assigning = self.is_closed = False

    def forget(self) -> None:
        self.runner = None
        self.subsets.clear()


class Placed(nn.Module):
    """The base of ``ParallelBranches`` and ``BranchGraph``: placement, saving and printing."""

    _NOUN, _TITLE = "branch", "ParallelBranches"

    def __init__(self, options: Options) -> None:
        super().__init__()
        self._options, self._scratch = options, _Scratch()
        self.register_load_state_dict_post_hook(_restore_placement)

    @abc.abstractmethod
    def _branches(self) -> dict[str, nn.Module]:
        """Return the branches or nodes by name."""

    @abc.abstractmethod
    def _task_graph(self, known: TaskGraph | None) -> TaskGraph:
        """Return ``known`` if it still matches the modules, or else build a new task graph."""

    @abc.abstractmethod
    def _plain_loop(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run the branches one after another, for compilers and transforms that schedule them."""

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any], owner: Any = None) -> Any:
        """Run the branches. A profile attributes the call to ``owner``, if that is given."""
        if internals.needs_plain_loop():
            return self._plain_loop(*unchunked((args, kwargs)))
        if self._options.chunks == 1 or executor_hook.way() == "loop":
            args, kwargs = unchunked((args, kwargs))
        profile, is_checkpointed = executor_hook.current(), internals.may_be_checkpointed()
        if profile is None and not is_checkpointed:
            return self._runner()(args, kwargs)
        with ExitStack() as stack:
            if is_checkpointed:
                stack.enter_context(
                    same_draws(self, (args, kwargs), self._options.devices.values())
                )
            if profile is not None:
                stack.enter_context(profile.inside(owner or self))
            run = self._plain_loop if executor_hook.way() == "loop" else self._runner()
            return run(args, kwargs)

    def _runner(self) -> Runner:
        runner = self._scratch.runner
        graph = self._task_graph(runner.graph if runner else None)
        if runner is None or graph is not runner.graph:
            make = static_runner if self._options.static else Runner
            runner = self._scratch.runner = make(graph)
            if self._scratch.is_closed:
                runner.stop_recording()
        return runner

    def _devices_of(self, parts: dict[str, nn.Module]) -> list[torch.device | None]:
        """Return each part's device, in code that ``torch.compile`` can trace."""
        weights = {name: weights_of(part) for name, part in parts.items()}
        given = {name: self._options.device_of(name) for name in parts}
        return [
            location_of(held) or (given[name] if not held or name in self._options.cuts else None)
            for name, held in weights.items()
        ]

    def _callable(self, name: str, branch: nn.Module) -> Callable[..., Any]:
        """Return the branch for a plain loop: if it is spread, with its tensors following."""
        is_spread = name in self._options.cuts and spread_of(weights_of(branch))
        return following(branch) if is_spread else branch

    def _separate_generators(self) -> None:
        """Give the branches' devices different seeds, for a replay that skips ``forward``."""
        if (runner := self._scratch.runner) and runner.latest:
            generators.separate(runner.latest.accelerators)
        for subset in self._scratch.subsets.values():
            subset._separate_generators()

    def _groups(self) -> list[list[str]]:
        """Return the branches' names, in groups that "auto" keeps on one device if it can."""
        names, branches = zip(*self._branches().items(), strict=True)
        return [[names[index] for index in team] for team in tied_groups(branches)]

    def _resolve(self, devices: Devices) -> Devices:
        return devices

    @property
    def _is_static(self) -> bool:
        return self._options.static

    @property
    def _named(self) -> bool:
        return self._options.named

    def _add(self, name: Any, branch: Any) -> None:
        self._check(name, branch)
        self.add_module(name, branch)

    def _check(self, name: Any, branch: Any) -> None:
        if not isinstance(branch, nn.Module):
            raise TypeError(
                f"{self._NOUN} {name!r} is a {type(branch).__name__}, not a module.\n"
                "Wrap it in an nn.Module."
            )
        if not isinstance(name, str):
            raise TypeError(f"the name {name!r} is not a string.\nUse strings, or pass a list.")
        if not name or "." in name or (name not in self._modules and hasattr(self, name)):
            raise ValueError(
                f"{name!r} cannot name a {self._NOUN}: it is empty, has a dot, or is an attribute "
                f"of {type(self).__name__}.\nChoose another name."
            )

    def __len__(self) -> int:
        return len(self._modules)

    def keys(self) -> Iterable[str]:
        return self._modules.keys()

    def values(self) -> Iterable[nn.Module]:
        return self._modules.values()  # type: ignore[return-value]

    def items(self) -> Iterable[tuple[str, nn.Module]]:
        return self._modules.items()  # type: ignore[return-value]

    def reset(self) -> None:
        """Free the recordings, and forget what was learnt about the branches."""
        self._scratch.forget()
        self._scratch.is_closed = False

    def stop_recording(self) -> None:
        """Keep the recordings, and until ``reset`` run all other kinds of call eagerly."""
        self._scratch.is_closed = True
        if self._scratch.runner is not None:
            self._scratch.runner.stop_recording()
        for subset in self._scratch.subsets.values():
            subset.stop_recording()

    @property
    def chunks(self) -> int:
        """How many chunks a batch is split into. It can be set, as to 1 for single samples."""
        return self._options.chunks

    @chunks.setter
    def chunks(self, count: int) -> None:
        self._options = replace(self._options, chunks=count)
        self._scratch.forget()

    @property
    def devices(self) -> list[Any] | dict[str, Any]:
        """Each branch's current device or devices, as ``place`` takes them, or else None."""
        branches = self._branches()
        by_name: dict[str, Any] = dict.fromkeys(branches)
        for place in self._runner().graph.placements():
            name, cuts = place.name, self._options.cuts.get(place.name)
            is_planned = place.device is not None and place.device.type == "meta"
            device = (is_planned and self._options.device_of(name)) or place.device
            by_name[name] = device and str(device)
            if place.stages or (is_planned and cuts and not self._options.parked):
                by_name[name] = late("spread.entries").entry_of(branches[name], cuts)
        return by_name if self._named else list(by_name.values())

    def place(self, devices: Devices) -> Self:
        """Move the branches to new devices. Like ``.to()``, this does not move optimizer state."""
        branches, options, noun = self._branches(), replace(self._options, rooms={}), self._NOUN
        if isinstance(devices, str) and devices == "auto":
            groups = [{name: branches[name] for name in group} for group in self._groups()]
            devices, rooms = late("spread.auto").choose_devices(groups, options, noun)
            options = replace(options, rooms=rooms)
        given = one_device_each(self._resolve(devices), list(branches), noun)
        entries = dict(zip(branches, given, strict=True))
        options = assigned(options, branches, entries, noun)
        move(branches, {n: options.place_of(n) for n in branches if entries[n] is not None})
        self._options = options
        self._scratch.forget()
        return self

    def _park(self, device: torch.device | None) -> None:
        """Record that the branches were moved to the CPU or meta, or with None, moved back."""
        if device != self._options.parked:
            self._options = replace(self._options, parked=device)
            self._scratch.forget()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        options = self._options
        anchor = next(filter(is_accelerator, (*options.devices.values(), options.home)), None)
        if anchor is not None and recurse:
            # Only what fn does to a tensor tells a move to the CPU from a change of dtype.
            target = fn(torch.empty(0, device=options.parked or anchor)).device
            self._park(None if is_accelerator(target) else target)
        if recurse and convert(self._branches(), options.devices | options.cuts, fn):
            self._scratch.forget()  # Recordings would keep the old weights' memory.
        return super()._apply(fn, recurse=False)

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, local_metadata: Any, *args: Any, **kwargs: Any
    ) -> None:
        self._scratch.assigning = bool(local_metadata.get("assign_to_params_buffers"))
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        every = self._load_state_dict_post_hooks
        hooks = {key: hook for key, hook in every.items() if hook is not _restore_placement}
        state = super().__getstate__() | {"_options": self._options.to_state(), "_scratch": None}
        return state | {"_load_state_dict_post_hooks": OrderedDict(hooks)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        options = Options.from_state(state["_options"])
        super().__setstate__(state | {"_options": options, "_scratch": _Scratch()})
        self.register_load_state_dict_post_hook(_restore_placement)
        # map_location may have put the weights anywhere. On the CPU, they count as parked.
        weights = {name: weights_of(branch) for name, branch in self._branches().items()}
        saved = state["_options"]["devices"].items()
        was_away = any(place != "cpu" and weights[name] for name, place in saved)
        if was_away and location_of(chain(*weights.values())) == CPU:
            self._park(CPU)

    def __branchpar_inventory__(self) -> "Inventory":
        return late("explain").inventory(self._runner(), self._TITLE, self.devices)

    def extra_repr(self) -> str:
        return late("explain").settings_and_notes(self._runner(), self.devices)

    def __repr__(self) -> str:
        lines = (
            *self.extra_repr().splitlines(),
            *late("explain").folded(self._modules, self._named),
        )
        body = textwrap.indent("\n".join(lines), "  ")
        return f"{type(self).__name__}(\n{body}\n)"


def _restore_placement(module: Placed, incompatible_keys: Any) -> None:
    """Move the weights back to their devices, after ``load_state_dict(assign=True)``."""
    if module._scratch.assigning:
        options = module._options
        if options.parked is not None and options.parked.type == "meta":
            module._park(None)
        places = {name: module._options.place_of(name) for name in module._branches()}
        move(module._branches(), {name: d for name, d in places.items() if d is not None})
        module._scratch.forget()
