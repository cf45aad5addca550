"""``ParallelBranches``: independent branches of a model, placed and run at the same time."""

import operator
import textwrap
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from .. import internals, trees
from ..each import call_for
from ..placement import (
    CPU,
    DeviceLike,
    Devices,
    is_accelerator,
    location_of,
    parse_device,
    plan_placement,
    weights_of,
)
from ..runtime import streams
from ..summary import Summary
from .explain import summarize
from .layout import Strategy
from .merge import Merge
from .moving import convert, move
from .options import Options
from .runner import Runner


class _Scratch:
    """What changes as the module runs, out of sight of the guards on its attributes."""

    __slots__ = ("assigning", "runner")

    def __init__(self) -> None:
        self.runner: Runner | None = None
        self.assigning = False


class ParallelBranches(nn.Module):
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
        static: A promise that, for the same shapes, the branches do the same tensor work on
            every call. They are then replayed as CUDA graphs.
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
        super().__init__()
        named = isinstance(branches, Mapping | nn.ModuleDict) or getattr(branches, "_named", False)
        gathered_on = None if home is None else parse_device(home, "home is")
        self._options = Options(named, Merge.checked(merge, dim), strategy, static, gathered_on)
        self._scratch = _Scratch()
        for name, branch in _by_name(branches, named):
            self._add(name, branch)
        if not self._modules:
            raise ValueError(
                "there are no branches.\nPass a list or a dict of at least one module."
            )
        self.register_load_state_dict_post_hook(_restore_placement)
        self.place(devices)

    def _add(self, name: Any, branch: Any) -> None:
        if not isinstance(branch, nn.Module):
            raise TypeError(
                f"branch {name!r} is a {type(branch).__name__}, not a module.\n"
                "Wrap it in an nn.Module."
            )
        if not isinstance(name, str):
            raise TypeError(f"the name {name!r} is not a string.\nUse strings, or pass a list.")
        if not name or "." in name or (name not in self._modules and hasattr(self, name)):
            raise ValueError(
                f"{name!r} cannot name a branch: it is empty, has a dot, or is an attribute of "
                "ParallelBranches.\nChoose another name."
            )
        self.add_module(name, branch)

    # Running

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or internals.under_transform():
            return self._plain_loop(args, kwargs)
        return self._current_runner()(args, kwargs)

    def _current_runner(self) -> Runner:
        runner = self._scratch.runner
        if runner is None or not runner.census.is_of(self._modules):
            runner = self._scratch.runner = Runner(self._modules, self._options)
        return runner

    def _plain_loop(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The specification, for compilers and transforms, which schedule the work themselves."""
        options, names = self._options, list(self._modules)
        given = [leaf for leaf in trees.leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        home, outputs = options.current_home or (given[0].device if given else None), []
        for index, (name, branch) in enumerate(self._branches().items()):
            weights = weights_of(branch)
            device = location_of(weights) if weights else options.device_of(name)
            home = home or device
            call = call_for(args, kwargs, names, index, torch.clone)
            own_args, own_kwargs = _moved(call, device)
            outputs.append(branch(*own_args, **own_kwargs))
        return options.merge(_moved(outputs, home), names, named=options.named)

    def train(self, mode: bool = True) -> Self:
        # A merge that is a module is no submodule, since it must not count as a branch.
        if isinstance(self._options.merge.how, nn.Module):
            self._options.merge.how.train(mode)
        return super().train(mode)

    def reset(self) -> None:
        """Free the recordings, and forget what was learnt about the branches."""
        self._scratch.runner = None

    # Placement

    @property
    def devices(self) -> list[str | None] | dict[str, str | None]:
        """Where each branch is now, as ``place`` takes it. None if it has no single device."""
        seats = self._current_runner().seats()
        found = {seat.name: None if seat.device is None else str(seat.device) for seat in seats}
        return found if self._named else list(found.values())

    def place(self, devices: Devices) -> Self:
        """Change the placement. Like ``.to()``, this does not move optimizer state."""
        branches = self._branches()
        chosen, lanes = plan_placement(devices, branches)
        assigned = {name: d for name, d in zip(branches, chosen, strict=True) if d is not None}
        move(branches, assigned)
        pinned = {
            name: streams.generic(stream)
            for name, stream in zip(branches, lanes, strict=True)
            if stream is not None and is_accelerator(stream.device)
        }
        self._change(devices=assigned, streams=pinned, parked=None)
        self.reset()
        return self

    def _change(self, **changes: Any) -> None:
        changed = replace(self._options, **changes)
        if changed != self._options:
            self._options = changed
            self.reset()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        options = self._options
        anchor = next(filter(is_accelerator, (*options.devices.values(), options.home)), None)
        if anchor is not None and recurse:
            # Only what fn does to a tensor tells a move to the CPU from a change of dtype.
            target = fn(torch.empty(0, device=options.parked or anchor)).device
            self._change(parked=None if is_accelerator(target) else target)
        if recurse and convert(self._branches(), options.devices, fn):
            self.reset()  # Recordings would keep the old weights' memory.
        return super()._apply(fn, recurse=False)

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, local_metadata: Any, *args: Any, **kwargs: Any
    ) -> None:
        self._scratch.assigning = bool(local_metadata.get("assign_to_params_buffers"))
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        hooks = {
            k: v for k, v in self._load_state_dict_post_hooks.items() if v is not _restore_placement
        }
        state = super().__getstate__() | {"_options": self._options.to_state(), "_scratch": None}
        return state | {"_load_state_dict_post_hooks": OrderedDict(hooks)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        options = Options.from_state(state["_options"])
        super().__setstate__(state | {"_options": options, "_scratch": _Scratch()})
        self.register_load_state_dict_post_hook(_restore_placement)
        # map_location may have put the weights anywhere. On the CPU, they count as parked.
        places = {location_of(weights_of(b)) for b in self._branches().values() if weights_of(b)}
        saved = state["_options"]["devices"].items()
        if places == {CPU} and any(
            d != "cpu" and weights_of(self._branches()[n]) for n, d in saved
        ):
            self._change(parked=CPU)

    # The container

    @property
    def _named(self) -> bool:
        return self._options.named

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

    def __len__(self) -> int:
        return len(self._modules)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._modules if self._named else self._modules.values())

    def keys(self) -> Iterable[str]:
        return self._modules.keys()

    def values(self) -> Iterable[nn.Module]:
        return self._branches().values()

    def items(self) -> Iterable[tuple[str, nn.Module]]:
        return self._branches().items()

    # Reports

    def _summary(self) -> Summary:
        return summarize(self._current_runner())

    def extra_repr(self) -> str:
        options, summary = self._options, self._summary()
        settings = [f"devices={self.devices}", f"strategy={options.strategy!r}"]
        if options.home is not None:
            settings.append(f"home={str(options.home)!r}")
        if options.merge.how is not None:
            settings.append(f"merge={getattr(options.merge.how, '__name__', options.merge.how)!r}")
        if options.static:
            settings.append("static=True")
        notes = [line for note in summary.notes for line in textwrap.wrap(note, 72)]
        return "\n".join(
            [*textwrap.wrap(", ".join(settings), 74), *(f"# {line}" for line in notes)]
        )


def _moved(tree: Any, device: torch.device | None) -> Any:
    tensors = [leaf for leaf in trees.leaves(tree) if isinstance(leaf, Tensor)]
    if device is None or all(tensor.device == device for tensor in tensors):
        return tree
    return trees.map_leaves(
        lambda leaf: leaf.to(device) if isinstance(leaf, Tensor) else leaf, tree, always_copy=True
    )


def _by_name(branches: Any, named: bool) -> list[tuple[Any, Any]]:
    if named:
        return list(branches.items())
    # A Sequential can be iterated, but its layers are anything but independent.
    if not isinstance(branches, Iterable) or isinstance(branches, nn.Sequential | set | str):
        raise TypeError(
            f"branches is a {type(branches).__name__}.\nPass a list or a dict of modules."
        )
    return [(str(index), branch) for index, branch in enumerate(branches)]


def _restore_placement(module: ParallelBranches, incompatible_keys: Any) -> None:
    """After ``load_state_dict(assign=True)``, the weights are wherever the state dict had them."""
    if module._scratch.assigning:
        options = module._options
        if options.parked is not None and options.parked.type == "meta":
            module._change(parked=None)
        places = {name: module._options.device_of(name) for name in module.keys()}  # noqa: SIM118
        move(module._branches(), {name: d for name, d in places.items() if d is not None})
        module.reset()
