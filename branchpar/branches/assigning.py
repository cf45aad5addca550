"""Work out what the entries of ``devices`` assign to each branch. Nothing here moves a tensor."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib import import_module
from typing import Any

from torch import nn

from ..core.placement import is_accelerator, plan_placement, spread_of, weights_of
from ..core.runtime import streams
from .options import Options


def late(name: str) -> Any:
    """Import a module of this package that only reports and some placements need."""
    return import_module(f".{name}", __package__)


def assigned(
    options: Options, branches: Mapping[str, nn.Module], entries: Mapping[str, Any], noun: str
) -> Options:
    """Return the options with these entries, or raise if they cannot be met."""
    cuts: dict[str, Any] = {}
    whole: dict[str, Any] = {}
    for name, entry in entries.items():
        place = entry
        if isinstance(entry, Sequence | Mapping) and not isinstance(entry, str):
            how = branches[name], entry, f"{noun} {name!r}"
            place = late("spread.entries").cuts_for(*how, was_spread=name in options.cuts)
            place = place[""] if list(place) == [""] else place
        elif entry is None and name in options.cuts:
            # It stays where it is, and its tensors go on following.
            weights = weights_of(branches[name])
            is_planned = any(weight.is_meta for weight in weights)
            place = options.cuts[name] if is_planned else {} if spread_of(weights) else None
        (cuts if isinstance(place, dict) else whole)[name] = place
    chosen, lanes = plan_placement(whole, {name: branches[name] for name in whole}, noun)
    devices = {name: d for name, d in zip(whole, chosen, strict=True) if d is not None}
    if cuts:
        cuts = late("spread.entries").completed(branches, cuts, devices)
        devices |= {name: cuts[name][""] for name in cuts}
    given = zip(whole, lanes, strict=True)
    pinned = {name: streams.generic(s) for name, s in given if s and is_accelerator(s.device)}
    return replace(options, devices=devices, cuts=cuts, streams=pinned, parked=None)
