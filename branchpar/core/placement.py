"""Decide which device each branch gets. Nothing here moves a tensor."""

import math
import os
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from . import internals

CPU = torch.device("cpu")
Slot = TypeVar("Slot")
DeviceLike = torch.device | str | int
Devices = DeviceLike | torch.Stream | Sequence[Any] | Mapping[str, Any] | None


class Tie(NamedTuple):
    """A weight that branches ``first`` and ``second`` share. ``path`` is its name in the second."""

    first: int
    second: int
    kind: str
    path: str


def is_accelerator(device: torch.device | None) -> bool:
    return device is not None and device.type not in ("cpu", "meta")


@cache
def has_float64(device: torch.device) -> bool:
    """Tell whether a device computes in float64, which Apple's GPUs and some others do not."""
    if device.type in ("cpu", "cuda", "meta"):
        return True
    try:
        with internals.without_dispatch_modes():
            torch.zeros(1, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return False
    return True


def visible_accelerators() -> list[torch.device]:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return []
    return [torch.device(accelerator.type, i) for i in range(torch.accelerator.device_count())]


def plural_of(noun: str) -> str:
    return noun + ("es" if noun.endswith(("nch", "tch")) else "s")


def count_of(devices: Sequence[torch.device]) -> str:
    """Return words such as "2 GPUs" for some accelerators of one type."""
    noun = "GPU" if not devices or devices[0].type == "cuda" else f"{devices[0].type} device"
    return f"{len(devices) or 'no'} {noun}{'' if len(devices) == 1 else 's'}"


def words_for(devices: Sequence[torch.device]) -> str:
    """Return words such as "2 GPUs and the CPU" for some distinct devices."""
    accelerators = list(filter(is_accelerator, devices))
    others = {device.type for device in devices if not is_accelerator(device)}
    parts = [count_of(accelerators)] if len(accelerators) > 1 else list(map(str, accelerators))
    parts += ["the CPU" if kind == "cpu" else "the meta device" for kind in sorted(others)]
    return " and ".join(parts) or "the devices of their inputs and weights"


def parse_device(value: Any, subject: str) -> torch.device:
    """Return the device with its index filled in, or raise if this machine lacks it."""
    if not isinstance(value, DeviceLike) or isinstance(value, bool):
        raise TypeError(f'{subject} {value!r}, which is no device.\nPass one such as "cuda:0".')
    if isinstance(value, int):
        accelerator = torch.accelerator.current_accelerator()
        value = f"{accelerator.type if accelerator else 'cuda'}:{value}"
    device: torch.device | None
    try:
        device = torch.device(value)
    except RuntimeError:
        device = None
    if device is not None and not is_accelerator(device):
        return torch.device(device.type)
    visible = visible_accelerators()
    if device is not None and device.index is None and visible and visible[0].type == device.type:
        device = visible[torch.accelerator.current_device_index()]
    if device is None or device not in visible:
        seen = f"{count_of(visible)} {'is' if len(visible) == 1 else 'are'} visible"
        remedy = '.\nChoose "cpu"'
        if visible:
            remedy = f" ({', '.join(map(str, visible))}).\nChoose one of them"
        shown = f"{device}, but" if device else f"{value!r}, which is no device;"
        raise ValueError(f'{subject} {shown} {seen}{remedy}, or pass devices="auto".')
    return device


def plan_placement(
    devices: Devices,
    branches: Mapping[str, nn.Module],
    noun: str = "branch",
) -> tuple[list[torch.device | None], list[torch.Stream | None]]:
    """Return a device and a stream for each branch. None leaves that choice open."""
    names, modules = list(branches), list(branches.values())
    ties = find_ties(modules)
    entries: Sequence[Any]
    if isinstance(devices, str) and devices == "auto":
        kept = placed_by_hand(modules)
        free = [module for index, module in enumerate(modules) if index not in kept]
        slots = iter(spread_over(free, usable_devices()))
        entries = [None if index in kept else next(slots) for index in range(len(modules))]
    else:
        entries = one_device_each(devices, names, noun)

    streams = [entry if isinstance(entry, torch.Stream) else None for entry in entries]
    chosen = [
        None
        if entry is None
        else parse_device(stream.device if stream else entry, f"{noun} {name!r} is assigned to")
        for name, entry, stream in zip(names, entries, streams, strict=True)
    ]
    for tie in ties:
        pair = (tie.first, tie.second)
        places: list[Any] = [chosen[i] or location_of(weights_of(modules[i])) for i in pair]
        if places[0] == places[1] and all(streams[i] for i in pair):
            places = [f"stream {s.stream_id}" for s in (streams[i] for i in pair) if s]
        if places[0] != places[1]:
            raise ValueError(
                f"{plural_of(noun)} {names[tie.first]!r} and {names[tie.second]!r} share the "
                f"{tie.kind} '{names[tie.second]}.{tie.path}', but are assigned to {places[0]} and "
                f'{places[1]}.\nGive them the same place, or pass devices="auto".'
            )
    return chosen, streams


def named_weights(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield all parameters and buffers, tied ones under each of their names."""
    yield from model.named_parameters(remove_duplicate=False)
    yield from model.named_buffers(remove_duplicate=False)


def by_name(model: nn.Module, devices: Mapping[str, torch.device]) -> dict[str, torch.device]:
    """Return a device for each weight, given those of submodules. The innermost name counts."""
    submodules = dict(model.named_modules(remove_duplicate=False))
    if unknown := [name for name in devices if name not in submodules]:
        raise ValueError(
            f"devices names {unknown}, but the model has no such submodule.\n"
            f"Its children are {[name for name, _ in model.named_children()]}."
        )
    assigned: dict[str, torch.device] = {}
    first_names: dict[int, str] = {}
    for name, weight in named_weights(model):
        assigned[name] = device_at(devices, name) or weight.device
        if assigned[first := first_names.setdefault(id(weight), name)] != assigned[name]:
            raise ValueError(
                f"{first!r} and {name!r} are one tensor, but are assigned to {assigned[first]} and "
                f"{assigned[name]}.\nGive them the same device."
            )
    return assigned


def device_at(devices: Mapping[str, Slot], path: str) -> Slot | None:
    """Return the device of the innermost submodule that is named, on the way to ``path``."""
    while path and path not in devices:
        path = path.rpartition(".")[0]
    return devices.get(path)


def bundle(modules: Mapping[str, nn.Module]) -> nn.Module:
    """Return a module with these as its children, whatever their names."""
    whole = nn.Module()
    whole._modules.update(modules)
    return whole


def one_device_each(devices: Devices, names: list[str], noun: str) -> Sequence[Any]:
    if isinstance(devices, Mapping):
        if devices.keys() != set(names):
            raise ValueError(
                f"devices has the names {list(devices)}, but the {plural_of(noun)} are {names}.\n"
                f"Give a device under each {noun}'s name."
            )
        return [devices[name] for name in names]
    if isinstance(devices, Sequence) and not isinstance(devices, str):
        if len(devices) != len(names):
            raise ValueError(
                f"devices has {len(devices)} entries ({', '.join(map(str, devices))}), but there "
                f"are {len(names)} {plural_of(noun)}.\n"
                'Give one for each, a single device, or "auto".'
            )
        return devices
    return [devices] * len(names)


def spread_over(modules: Sequence[nn.Module], places: Sequence[Slot]) -> list[Slot]:
    """Assign modules to ``places``, balanced by parameter bytes.

    Tied modules stay together, and adjacent ones of equal size go in runs, not round-robin.
    """
    groups = tied_groups(modules)
    sizes = [size_in_bytes(p for i in group for p in modules[i].parameters()) for group in groups]
    slots = balance(sizes, places)
    for size in set(sizes):
        alike = [index for index, other in enumerate(sizes) if other == size]
        in_order = sorted((slots[index] for index in alike), key=places.index)
        for index, slot in zip(alike, in_order, strict=True):
            slots[index] = slot
    placed = {index: slot for group, slot in zip(groups, slots, strict=True) for index in group}
    return [placed[index] for index in range(len(modules))]


def placed_by_hand(modules: Sequence[nn.Module]) -> set[int]:
    """Return the indices of modules with weights on several GPUs, and of modules tied to those.

    A module partly on the CPU does not count: a new head may just not have been moved yet.
    """
    counts = [sum(map(is_accelerator, spread_of(weights_of(module)))) for module in modules]
    spread = {index for index, count in enumerate(counts) if count > 1}
    teams = tied_groups(modules) if spread else []
    return {index for team in teams if spread.intersection(team) for index in team}


def usable_devices() -> list[torch.device]:
    visible = visible_accelerators()
    if visible and torch.distributed.is_available() and torch.distributed.is_initialized():
        bound = getattr(torch.distributed.group.WORLD, "bound_device_id", None)
        if bound in visible:
            return [bound]
        # The other devices belong to other ranks. Index 0 may only mean that none was set yet.
        index = torch.accelerator.current_device_index() or int(os.environ.get("LOCAL_RANK", 0))
        return [visible[index % len(visible)]]
    return visible or [CPU]


def free_memory(device: torch.device, *, may_open: bool = False) -> float:
    """Return the bytes that this process can still allocate on a device.

    To ask a GPU opens a context there. Without ``may_open``, one that has none counts as empty.
    """
    if device.type != "cuda":
        return math.inf
    if not may_open and not internals.has_context(device):
        return torch.cuda.get_device_properties(device).total_memory
    try:
        free, total = torch.cuda.mem_get_info(device)
    except RuntimeError:  # Another process has filled it, or has it to itself.
        return 0
    allowed = total * torch.cuda.get_per_process_memory_fraction(device)
    limit = min(allowed, free + torch.cuda.memory_reserved(device))
    return limit - torch.cuda.memory_allocated(device)


def balance(
    sizes: Sequence[int], slots: Sequence[Slot], rooms: Mapping[Slot, float] | None = None
) -> list[Slot]:
    """Give each item a slot: the largest item first, always to the emptiest slot with room for it.

    If one fits nowhere, the result is empty.

    >>> balance([3, 5, 2], ["a", "b"])
    ['b', 'a', 'b']
    """
    loads = [(0, 0)] * len(slots)  # The count spreads items of size zero too.
    chosen = {}
    for item in sorted(range(len(sizes)), key=lambda item: -sizes[item]):
        roomy = (
            n for n, s in enumerate(slots) if not rooms or loads[n][0] + sizes[item] <= rooms[s]
        )
        if (slot := min(roomy, key=loads.__getitem__, default=None)) is None:
            return []
        loads[slot] = (loads[slot][0] + sizes[item], loads[slot][1] + 1)
        chosen[item] = slots[slot]
    return [chosen[item] for item in range(len(sizes))]


def connected(count: int, pairs: Iterable[tuple[int, int]]) -> list[list[int]]:
    """Split ``range(count)`` into the groups that the pairs link, all in ascending order."""
    parents = list(range(count))

    def root(item: int) -> int:
        while parents[item] != item:
            parents[item] = parents[parents[item]]
            item = parents[item]
        return item

    for first, second in pairs:
        parents[root(second)] = root(first)
    groups: dict[int, list[int]] = {}
    for item in range(count):
        groups.setdefault(root(item), []).append(item)
    return list(groups.values())


def find_ties(modules: Sequence[nn.Module]) -> list[Tie]:
    """Return a ``Tie`` for each later module that shares a weight with the weight's first owner."""
    owners: dict[Any, int] = {}
    ties: dict[tuple[int, int], Tie] = {}
    for index, module in enumerate(modules):
        kinds = {"parameter": module.named_parameters(), "buffer": module.named_buffers()}
        for kind, tensors in kinds.items():
            for path, tensor in tensors:
                first = owners.setdefault(_identity(tensor), index)
                if first != index:
                    ties.setdefault((first, index), Tie(first, index, kind, path))
    return list(ties.values())


def tied_groups(modules: Sequence[nn.Module]) -> list[list[int]]:
    """Return the modules' indices, in groups that share weights."""
    return connected(len(modules), [(tie.first, tie.second) for tie in find_ties(modules)])


def _identity(tensor: Tensor) -> Any:
    # Loading with assign=True turns one tied parameter into two objects over the same memory.
    address = tensor.data_ptr() if is_plain(tensor) else 0
    return (tensor.device, address) if address else id(tensor)


def values_key(tensor: Tensor) -> Hashable:
    """Return a key that is equal for tensors that are identical views of the same memory."""
    if not is_plain(tensor) or not tensor.numel() or tensor.is_meta:
        return id(tensor)
    return _identity(tensor), tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj()


def memory_of(tensor: Tensor) -> Hashable:
    """Return a key that is equal for tensors that share a storage."""
    address = tensor.untyped_storage().data_ptr() if is_plain(tensor) else 0
    return (tensor.device, address) if address else id(tensor)


def own_weights(module: nn.Module) -> list[Tensor]:
    """Return the module's parameters and buffers, without those of its children."""
    return [*module.parameters(recurse=False), *module.buffers(recurse=False)]


def is_plain(tensor: Tensor) -> bool:
    """Tell whether this is an ordinary dense tensor, whose memory has an address."""
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.layout is torch.strided
        and not tensor.is_nested
        and not internals.is_symbolic_zero(tensor)
    )


def weights_of(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]


def location_of(tensors: Iterable[Tensor]) -> torch.device | None:
    """Return the device of the tensors, or None unless they have exactly one."""
    devices = {tensor.device for tensor in tensors}
    return devices.pop() if len(devices) == 1 else None


def spread_of(weights: Iterable[Tensor]) -> tuple[torch.device, ...]:
    """Return the devices that the weights are on if there are several, or else an empty tuple."""
    devices = tuple(dict.fromkeys(weight.device for weight in weights if not weight.is_meta))
    return devices if len(devices) > 1 else ()


def stages_of(module: nn.Module) -> tuple[torch.device, ...]:
    """Return a spread module's devices in the order of its layers. The last may repeat."""
    layers = [weight for _, weight in module.named_parameters(remove_duplicate=False)]
    devices = spread_of([*layers, *module.buffers()])
    last = (layers or weights_of(module))[-1].device if devices else None
    return (*devices, last) if last in devices[:-1] else devices


def size_in_bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in distinct(tensors))


def training_bytes(weights: Iterable[Tensor]) -> int:
    """Return the bytes of the weights, with a gradient and two moments for each trained one."""
    return sum(t.numel() * t.element_size() * (1 + 3 * t.requires_grad) for t in distinct(weights))


def distinct(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Return the tensors without tied duplicates, and without lazy ones, which have no size yet."""
    return list({_identity(t): t for t in tensors if not nn.parameter.is_lazy(t)}.values())
