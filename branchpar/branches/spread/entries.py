"""Read the entries of ``devices`` that spread one branch: a list, or devices by submodule."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ...core.placement import (
    bundle,
    by_name,
    find_ties,
    named_weights,
    parse_device,
    spread_of,
    stages_of,
    weights_of,
)
from .layers import balanced_cuts, cuts_of, layers_of

Cuts = dict[str, torch.device]


def cuts_for(module: nn.Module, entry: Any, title: str, *, was_spread: bool = False) -> Cuts:
    """Return the devices of a module's layers, by submodule name. ``title`` names it in errors.

    The result is empty if the user has spread the module over just those devices.
    """
    subject = f"{title} is assigned to"
    if isinstance(entry, Mapping):
        return {name: parse_device(device, subject) for name, device in entry.items()}
    if not (devices := list(dict.fromkeys(parse_device(device, subject) for device in entry))):
        raise ValueError(f"{title} has an empty list of devices.\nName some.")
    if not was_spread and set(spread_of(weights_of(module))) == set(devices):
        return {}
    cuts = balanced_cuts(module, devices)
    if (count := len(set(cuts.values()))) < len(devices):
        raise ValueError(
            f"{title} cannot be cut over {len(devices)} devices: {_why_whole(module, count)}.\n"
            "Give it fewer, or divide it into submodules."
        )
    return cuts


def _why_whole(module: nn.Module, count: int) -> str:
    why = f"it has only {count} {'layer' if count == 1 else 'layers'}"
    parts = {path: module.get_submodule(path) for path in layers_of(module, 0)[0].paths}
    inner = {p: m for p, m in parts.items() if p and not any(o.startswith(f"{p}.") for o in parts)}
    for tie in find_ties(list(inner.values()))[:1]:
        first, second = (list(inner)[index] for index in tie[:2])
        why += f", since {first!r} and {second!r} share a {tie.kind}"
    return why


def completed(
    branches: Mapping[str, nn.Module], cuts: Mapping[str, Cuts], whole: Mapping[str, torch.device]
) -> dict[str, Cuts]:
    """Return the cuts with a device for every layer, by default its present one.

    Raise if tied weights would part, within a branch or between two.
    """
    named = {f"{n}.{path}" if path else n: d for n in cuts for path, d in cuts[n].items()}
    devices = by_name(bundle(branches), {**whole, **named})
    return {
        name: given if "" in given else _cuts_at(branches[name], f"{name}.", devices)
        for name, given in cuts.items()
    }


def _cuts_at(module: nn.Module, prefix: str, devices: Mapping[str, torch.device]) -> Cuts:
    owners = {name.rpartition(".")[0]: devices[prefix + name] for name, _ in named_weights(module)}
    if not owners or any(device.type == "meta" for device in owners.values()):
        raise ValueError(
            f'some of {prefix[:-1]!r} would have no device.\nGive one for all, under "".'
        )
    owners = {"": next(iter(owners.values()))} | owners
    return cuts_of([[path] for path in owners], list(owners.values()))


def entry_of(module: nn.Module, cuts: Cuts) -> Any:
    """Return a spread module's entry as strings: a list, if that would give the same cuts."""
    devices = list(dict.fromkeys(cuts.values() or stages_of(module)))
    if not cuts or cuts == balanced_cuts(module, devices):
        return list(map(str, devices))
    return {path: str(device) for path, device in cuts.items()}
