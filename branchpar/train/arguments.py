"""Validate a trainer's models, optimizers and losses, and then move them to their devices."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ..branches.moving import move
from ..core.distributed.ranks import Ranks
from ..core.each import Each, check_fit
from ..core.placement import (
    CPU,
    Devices,
    one_device_each,
    parse_device,
    plan_placement,
    spread_over,
    usable_devices,
)
from ..core.summary import named
from ..replay.optim.update import parameters_of
from .criteria import Criteria, is_trained
from .learner import Learner, Recipe, needs_closure
from .sharding import Shard


def checked_recipes(
    names: list[str], clip_grad_norm: Any, autocast: Any, accumulate: Any
) -> list[Recipe]:
    clips = [clip_grad_norm] * len(names)
    if isinstance(clip_grad_norm, Each):
        clips = one_each(clip_grad_norm, names, "clip_grad_norm")
        clips = [
            clip.item() if isinstance(clip, torch.Tensor) and not clip.dim() else clip
            for clip in clips
        ]
    for clip in clips:
        if clip is not None and not (is_number(clip) and clip > 0):
            raise ValueError(f"clip_grad_norm must be positive or None, not {clip!r}.")
    if autocast not in (None, torch.float16, torch.bfloat16):
        raise ValueError(
            f"autocast must be torch.float16, torch.bfloat16 or None, not {autocast!r}."
        )
    accumulate = checked_count("accumulate", accumulate, 1)
    return [Recipe(None if clip is None else float(clip), autocast, accumulate) for clip in clips]


def is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def checked_count(name: str, value: Any, least: int) -> int:
    if not (is_number(value) and hasattr(value, "__index__") and value >= least):
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}.")
    return int(value)


def by_name(models: Any) -> dict[str, nn.Module]:
    if isinstance(models, Mapping | nn.ModuleDict):
        by_key = dict(models.items())
    elif isinstance(models, Iterable) and not isinstance(models, nn.Sequential | str):
        by_key = {str(index): model for index, model in enumerate(models)}
    else:
        raise TypeError(
            f"models must be a sequence or a mapping of modules, not a {type(models).__name__}.\n"
            "Put a single model in a list."
        )
    if not by_key:
        raise ValueError("there are no models.\nPass a list or a dict of at least one module.")
    for name, model in by_key.items():
        if not isinstance(name, str):
            raise TypeError(f"the name {name!r} is not a string.\nUse strings, or pass a list.")
        if not isinstance(model, nn.Module):
            raise TypeError(f"model {name!r} is a {type(model).__name__}, not a module.")
    return by_key


def one_each(values: Any, names: list[str], what: str) -> list[Any]:
    """Return a sequence, a mapping or an ``Each`` as a list in the models' order."""
    if not isinstance(values, Each | Iterable) or isinstance(values, str):
        raise TypeError(
            f"{what} must hold one value for each model, but is a {type(values).__name__}.\n"
            "Pass a list or a dict."
        )
    if not isinstance(values, Each):
        values = Each(values if isinstance(values, Mapping) else list(values))
    check_fit(values, names, "model", what)
    return [values[name] for name in names] if isinstance(values.values, dict) else list(values)


def enlist(
    models: dict[str, nn.Module],
    optimizers: Any,
    loss: Any,
    devices: Devices,
    recipes: list[Recipe],
    ranks: Ranks,
    may_repeat: bool,
) -> tuple[Shard, Callable[[], tuple[list[Learner], Criteria]]]:
    """Validate a trainer's arguments. Return its ``Shard``, and a function to place the models."""
    names = list(models)
    losses = one_each(loss, names, "loss") if isinstance(loss, Each) else [loss] * len(names)
    for name, function in zip(names, losses, strict=True):
        if not callable(function) or isinstance(function, type):
            raise TypeError(
                f"the loss of model {name!r} is {function!r}.\nPass a function "
                "loss(model, *args), a criterion such as nn.MSELoss(), or Each of those."
            )
    # A criterion with parameters is trained, and so tied to its models and moved with them.
    bundles: dict[str, nn.Module] = {
        name: nn.ModuleDict({"model": model, "loss": function}) if is_trained(function) else model
        for (name, model), function in zip(models.items(), losses, strict=True)
    }
    if callable(optimizers):
        optimizers = [optimizers(list(bundle.parameters())) for bundle in bundles.values()]
    optimizers = one_each(optimizers, names, "optimizers")
    _check_optimizers(bundles, optimizers, recipes[0])
    if not may_repeat:
        _refuse_repeats(models, optimizers)
    shard = Shard(ranks, list(bundles.values()), optimizers)
    pairs = zip(names, _devices_for(bundles, devices, shard), strict=True)
    chosen = {name: device for name, device in pairs if device is not None}

    def place() -> tuple[list[Learner], Criteria]:
        _place(bundles, optimizers, chosen)
        criteria = Criteria(list(models.values()), losses)
        rows = zip(names, models.values(), optimizers, criteria.placed, recipes, strict=True)
        return [Learner(index, *row) for index, row in enumerate(rows)], criteria

    return shard, place


def _devices_for(
    models: dict[str, nn.Module], devices: Devices, shard: Shard
) -> list[torch.device | None]:
    """Choose each model's device. The models of other ranks stay on the CPU."""
    if isinstance(devices, list | tuple) and 0 < len(devices) < len(models):
        local = [model for model, is_own in zip(models.values(), shard.own, strict=True) if is_own]
        places = [parse_device(device, "devices has") for device in devices]
        shares = iter(spread_over(local, places))
        devices = [next(shares) if is_own else CPU for is_own in shard.own]
    if shard.ranks.size > 1:
        entries = one_device_each(devices, list(models), "model")
        if isinstance(devices, str) and devices == "auto":
            entries = [usable_devices()[0]] * len(models)
        devices = [
            entry if is_own else CPU for entry, is_own in zip(entries, shard.own, strict=True)
        ]
    return plan_placement(devices, models, "model")[0]


def _check_optimizers(models: dict[str, nn.Module], optimizers: list[Any], recipe: Recipe) -> None:
    owners = {id(p): (n, path) for n, m in models.items() for path, p in m.named_parameters()}
    users: dict[int, str] = {}
    for (name, model), optimizer in zip(models.items(), optimizers, strict=True):
        subject = f"the optimizer of model {name!r}"
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"{subject} is a {type(optimizer).__name__}, which is no optimizer.")
        weights, stepped = set(map(id, model.parameters())), list(map(id, parameters_of(optimizer)))
        for other, path in (owners[key] for key in stepped if key in owners and key not in weights):
            raise ValueError(
                f"{subject} has the parameter {path!r} of model {other!r}.\n"
                "Give the optimizers in the models' order, each over its own model's parameters."
            )
        if weights.isdisjoint(stepped):
            raise ValueError(
                f"{subject} has none of that model's parameters.\nBuild it from "
                "model.parameters(), after any copy of the model has been made."
            )
        if users.setdefault(id(optimizer), name) != name:
            raise ValueError(
                f"models {users[id(optimizer)]!r} and {name!r} have the same optimizer.\n"
                "Give each its own."
            )
        if needs_closure(optimizer) and (recipe.accumulate > 1 or recipe.autocast is torch.float16):
            raise ValueError(
                f"{subject} is {type(optimizer).__name__}, which evaluates the loss by itself.\n"
                "Use it without accumulate and without float16."
            )


def _refuse_repeats(models: dict[str, nn.Module], optimizers: list[Optimizer]) -> None:
    """Raise if two models are the same, unless their optimizers train different parts."""
    firsts: dict[tuple[int, ...], str] = {}
    for (name, model), optimizer in zip(models.items(), optimizers, strict=True):
        key = *map(id, model.parameters()), 0, *map(id, parameters_of(optimizer))
        if (first := firsts.setdefault(key, name)) != name:
            raise ValueError(
                f"models {first!r} and {name!r} share every weight, so each step would train the "
                "same ones again.\nBuild each model anew, or use copy.deepcopy."
            )


def indices_of(chosen: Iterable[Any], names: Sequence[str]) -> list[int]:
    """Return the indices of models that are given by name or index, or in collections of those."""
    places, indices = {name: index for index, name in enumerate(names)}, []
    for choice in chosen:
        choice = choice.tolist() if hasattr(choice, "tolist") else choice
        if isinstance(choice, str):
            if choice not in places:
                raise KeyError(
                    f"there is no model {choice!r}. They are {named(list(map(repr, names)))}."
                )
            indices.append(places[choice])
        elif isinstance(choice, Iterable):
            indices += indices_of(choice, names)
        elif type(choice) is not int:
            raise TypeError(f"{choice!r} is no name or index of a model.\nFor a mask, set .active.")
        elif not -len(names) <= choice < len(names):
            raise IndexError(f"index {choice} is out of range for {len(names)} models.")
        else:
            indices.append(choice)
    return indices


def _place(
    models: dict[str, nn.Module], optimizers: list[Optimizer], devices: dict[str, torch.device]
) -> None:
    """Move the models to their devices, along with their optimizers' parameters and state."""
    before = {name: dict(model.named_parameters()) for name, model in models.items()}
    origins = {id(p): p.device for weights in before.values() for p in weights.values()}
    move(models, devices)
    for (name, model), optimizer in zip(models.items(), optimizers, strict=True):
        # Between some devices, torch replaces a parameter rather than its data.
        after = dict(model.named_parameters())
        now = {id(old): after[path] for path, old in before[name].items()}
        for group in optimizer.param_groups:
            for position, old in enumerate(group["params"]):
                new = now.get(id(old), old)
                if new.device == origins.get(id(old), new.device):
                    continue
                group["params"][position] = new
                if old in optimizer.state:
                    counts_there = group.get("capturable") or group.get("fused")
                    optimizer.state[new] = {
                        key: value if key == "step" and not counts_there else _to(value, new.device)
                        for key, value in optimizer.state.pop(old).items()
                    }


def _to(value: Any, device: torch.device) -> Any:
    if isinstance(value, list):
        return [_to(item, device) for item in value]
    return value.to(device) if isinstance(value, torch.Tensor) else value
