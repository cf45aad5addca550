"""Plan ``devices="auto"``: by what training takes, and by the memory that each device has free."""

import math
from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ...core import placement
from ...core.placement import (
    balance,
    bundle,
    placed_by_hand,
    size_in_bytes,
    training_bytes,
    weights_of,
)
from ...core.summary import in_bytes, named
from ..options import Options
from .layers import FINENESS, cuts_of, fewest_cuts, layers_of, loads_of

Group = dict[str, nn.Module]  # Branches that share weights, or the nodes of a chain.
Rooms = dict[torch.device, float]


def choose_devices(
    groups: Sequence[Group], options: Options, noun: str
) -> tuple[dict[str, Any], Rooms]:
    """Return a device for each branch, or its layers' devices, and each device's room.

    A branch that the user has spread gets None, and stays as it is.
    """
    others = {n: module for group in groups for n, module in group.items() if n not in options.cuts}
    kept = dict.fromkeys(list(others)[index] for index in placed_by_hand(list(others.values())))
    groups = list(filter(None, ({n: g[n] for n in g if n not in kept} for g in groups)))
    weights = [w for group in groups for module in group.values() for w in weights_of(module)]
    held = [*weights, *(weight.grad for weight in weights if weight.is_leaf)]
    asked: set[torch.device] = set()
    while True:  # To ask a device opens a context there, so only those in the plan are asked.
        rooms = {
            device: placement.free_memory(device, may_open=device in asked)
            + size_in_bytes(t for t in held if t is not None and t.device == device)
            for device in placement.usable_devices()
        }
        entries = _plan(groups, rooms, options.chunks > 1, starts_first=noun == "node")
        if entries is None:
            raise ValueError(_no_room(groups, rooms, noun))
        places = [e.values() if isinstance(e, Mapping) else [e] for e in entries.values()]
        used = {device for devices in places for device in devices if device is not None}
        if used <= asked:
            return kept | entries, rooms
        asked |= used


def _plan(
    groups: Sequence[Group], rooms: Rooms, is_pipeline: bool, *, starts_first: bool
) -> dict[str, Any] | None:
    """Return the entries, or None if nothing fits. ``starts_first`` takes the devices in order."""
    wholes = list(map(bundle, groups))
    needs = [training_bytes(weights_of(whole)) for whole in wholes]
    entries, least, slots = None, math.inf, balance(needs, list(rooms), rooms)
    if len(slots) == len(groups):
        loads = loads_of(needs, slots)
        renamed = dict(zip(loads, rooms, strict=False))
        if starts_first and all(load <= rooms[renamed[slot]] for slot, load in loads.items()):
            slots = [renamed[slot] for slot in slots]
        entries = {name: slot for group, slot in zip(groups, slots, strict=True) for name in group}
        least = max(loads.values(), default=0)
        if not is_pipeline or not groups:
            return entries
    layers = [layers_of(whole, sum(needs) / len(rooms) / FINENESS) for whole in wholes]
    sizes = [[(size := training_bytes(x.weights), size) for x in of_group] for of_group in layers]
    if (devices := fewest_cuts(sizes, rooms, least, is_pipeline=is_pipeline)) is None:
        return entries
    cuts = map(cuts_of, ([layer.paths for layer in of_group] for of_group in layers), devices)
    return dict(ChainMap(*map(_by_member, groups, cuts)))


def _by_member(group: Group, cuts: dict[str, torch.device]) -> dict[str, Any]:
    """Turn the cuts of a whole group into an entry for each of its members."""
    entries: dict[str, Any] = {name: {"": cuts[""]} for name in group}
    for path, device in cuts.items():
        if path:
            name, _, rest = path.partition(".")
            entries[name][rest] = device
    # Between the layers of a chain, one without weights goes where its input is.
    return {n: e if len(cuts) == 1 or weights_of(group[n]) else None for n, e in entries.items()}


def _no_room(groups: Sequence[Group], rooms: Rooms, noun: str) -> str:
    needs = {named(list(map(repr, g))): training_bytes(weights_of(bundle(g))) for g in groups}
    largest = max(
        training_bytes(layer.weights) for group in groups for layer in layers_of(bundle(group), 0)
    )
    rows = [(f"{noun} {names}", "needs", needs[names]) for names in sorted(needs, key=needs.get)]  # type: ignore[arg-type]
    rows = [*rows[:-9:-1], ("all together", "need", sum(needs.values()))]
    rows += [("the largest layer", "needs", largest)]
    rows += [(str(device), "has", int(room)) for device, room in rooms.items()]
    width = max(len(row[0]) for row in rows)
    table = "".join(f"\n  {a:<{width}}  {b:<5}  {in_bytes(size):>10}" for a, b, size in rows)
    return (
        f'devices="auto" finds no room for the weights, with a gradient and two moments for each '
        f"trained one:{table}\nFreeze what is not trained, use more devices, or name the devices."
    )
