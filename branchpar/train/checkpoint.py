"""Save a trainer's state as plain data, and load it whole or not at all."""

import copy
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from ..core import trees
from ..core.placement import values_key
from ..core.runtime import blame
from ..replay.optim.update import parameters_of
from .learner import Learner, Recipe, needs_closure

FORMAT = 1

# They choose kernels, and so belong to the machine rather than to the run.
KERNEL_SETTINGS = ("capturable", "foreach", "fused")
_LIKE_PARAMETERS = (
    *("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "exp_inf", "square_avg"),
    *("grad_avg", "acc_delta", "sum"),
)
_PARTS = ("name", "model", "loss", "optimizer_class", "optimizer", "window")


def part_of(learner: Learner, copies: dict[Hashable, Any]) -> dict[str, Any]:
    return copied(state_of(learner), copies)


def joined(parts: Sequence[tuple[dict[str, Any], bool]], recipe: Recipe) -> dict[str, Any]:
    """Make a trainer's state dict from each model's part, and whether that model is active."""
    return {
        "format": FORMAT,
        "accumulate": recipe.accumulate,
        "active": [is_active for _, is_active in parts],
        "models": [part for part, _ in parts],
    }


def state_of(learner: Learner) -> dict[str, Any]:
    model, *criterion = learner.modules
    return {
        "name": learner.name,
        "model": model.state_dict(),
        "loss": criterion[0].state_dict() if criterion else {},
        "optimizer_class": type(learner.optimizer).__name__,
        "optimizer": learner.optimizer.state_dict(),
        "window": window_of(learner),
    }


def window_of(learner: Learner) -> dict[str, Any]:
    """Return a model's state between steps: accumulated gradients, scaler and argument count."""
    parameters = parameters_of(learner.optimizer) if learner.pending else []
    window = {
        "pending": learner.pending,
        "gradients": [parameter.grad for parameter in parameters],
        "scaler": learner.scaler.state_dict() if learner.scaler else None,
    }
    if learner.pending:  # To tell a gradient that got lost from that of an unused parameter.
        window["unused"] = sum(parameter.grad is None for parameter in parameters)
    if learner.width > 2:  # Only then has predict a use for it.
        window["width"] = learner.width
    return window


def restore_window(learner: Learner, window: Mapping[str, Any]) -> None:
    learner.pending, learner.width = window["pending"], window.get("width", 0)
    parameters = parameters_of(learner.optimizer)
    for parameter, saved in zip(parameters, window["gradients"], strict=False):
        parameter.grad = None if saved is None else saved.to(parameter, copy=True)
    if learner.scaler and window["scaler"]:
        learner.scaler.load_state_dict(window["scaler"])


def copied(tree: Any, copies: dict[Hashable, Any]) -> Any:
    """Return a deep copy with its tensors on the CPU. NumPy's numbers become Python's.

    ``copies`` has the tensors that are copied already, so that shared weights are stored once.
    """
    memo: dict[int, Any] = {}
    for leaf in trees.leaves(tree):
        if torch.nn.parameter.is_lazy(leaf):
            kind: Any = type(leaf)
            memo[id(leaf)] = kind(leaf.requires_grad, "cpu", leaf.dtype)
        elif isinstance(leaf, Tensor):
            if (key := values_key(leaf)) not in copies:
                # The original is held too, or another tensor could take its address.
                copies[key], copies[key, "source"] = leaf.detach().to("cpu", copy=True), leaf
            memo[id(leaf)] = copies[key]
        elif isinstance(leaf, np.generic):
            memo[id(leaf)] = leaf.item()
    return copy.deepcopy(tree, memo)


def check_format(state: Any) -> None:
    if not isinstance(state, Mapping) or not isinstance(state.get("format"), int):
        raise ValueError(
            "this is not the state of a ParallelTrainer.\n"
            "Pass what trainer.state_dict() returned. Load one model's state into that model."
        )
    if state["format"] > FORMAT:
        raise ValueError(
            f"this trainer was saved in format {state['format']}, but this version reads formats "
            f"up to {FORMAT}.\nUpgrade branchpar."
        )


def checked(learners: Sequence[Learner], state: Mapping[str, Any]) -> list[tuple[Any, bool]]:
    """Validate a trainer's state dict, and return each model's part and whether it is active."""
    check_format(state)
    try:
        return _matched(learners, state)
    except (KeyError, TypeError, AttributeError, IndexError) as error:
        raise ValueError(f"the state is damaged ({error!r}). Nothing was changed.") from error


def load(
    learners: Sequence[Learner],
    active: np.ndarray,
    saved: list[tuple[Any, bool]],
    together: AbstractContextManager[Any],
) -> None:
    """Load each model's saved state, and roll all models back if one fails.

    ``together`` raises if another rank has failed, so that this one goes back too.
    """
    backups: list[dict[str, Any]] = []
    copies: dict[Hashable, Any] = {}
    try:
        with together:
            for learner, (part, _) in zip(learners, saved, strict=True):
                try:  # A module's own loading code may refuse what looked right.
                    backups.append(part_of(learner, copies))
                    _restore(learner, part)
                except BaseException as error:
                    blame.add_note(error, learner.note)
                    raise
    except BaseException:
        for learner, backup in reversed(list(zip(learners, backups, strict=False))):
            _restore(learner, backup)
        raise
    active[:] = [is_active for _, is_active in saved]


def _matched(learners: Sequence[Learner], state: Mapping[str, Any]) -> list[tuple[Any, bool]]:
    if len(state["active"]) != len(state["models"]):
        raise IndexError("active")
    pairs = zip(state["models"], state["active"], strict=True)
    by_name = {part["name"]: (part, bool(is_active)) for part, is_active in pairs}
    names = [learner.name for learner in learners]
    if by_name.keys() != set(names):
        raise ValueError(
            f"the state has {len(by_name)} models ({_some(list(by_name))}), but this trainer has "
            f"{len(names)} ({_some(names)}). Nothing was changed."
        )
    for learner in learners:
        saved = by_name[learner.name][0]
        for misfit in _misfits(
            learner, {part: saved[part] for part in _PARTS}, state["accumulate"]
        ):
            raise ValueError(
                f"the state does not fit model {learner.name!r}: {misfit}. Nothing was changed."
            )
    return [by_name[name] for name in names]


def _some(names: list[str]) -> str:
    return ", ".join([*map(repr, names[:5]), *["..."] * (len(names) > 5)])


def _misfits(learner: Learner, saved: Mapping[str, Any], accumulate: int) -> Iterator[str]:
    now = state_of(learner)
    for part in ("model", "loss"):
        if lacking := [key for key in now[part] if key not in saved[part]]:
            yield f"it lacks {_some(lacking)}"
        if extra := [key for key in saved[part] if key not in now[part]]:
            yield f"the {part} has no {_some(extra)}"
        for key, value in now[part].items():
            yield from _other_shape(repr(key), saved[part][key], value)
    if saved["optimizer_class"] != now["optimizer_class"]:
        yield f"it was trained by {saved['optimizer_class']}, not {now['optimizer_class']}"
    sizes = [
        [len(g["params"]) for g in state["optimizer"]["param_groups"]] for state in (saved, now)
    ]
    if sizes[0] != sizes[1]:
        yield f"its optimizer's groups have {sizes[0]} parameters, not {sizes[1]}"

    parameters, window = parameters_of(learner.optimizer), saved["window"]
    yield from _lacking(learner.optimizer, saved["optimizer"])
    for index, values in saved["optimizer"]["state"].items():
        live = now["optimizer"]["state"].get(index, {})
        for key in {*_LIKE_PARAMETERS, *(live if _is_torchs(learner.optimizer) else ())}:
            if isinstance(index, int) and values.get(key) is not None and key != "step":
                like = live.get(key, parameters[index])
                yield from _other_shape(f"the {key} of parameter {index}", values[key], like)
    if window["pending"] and accumulate != learner.recipe.accumulate:
        yield f"it was saved between two updates, with accumulate={accumulate}"
    gradients, unused = window["gradients"], window.get("unused", len(parameters))
    if window["pending"] not in range(accumulate):
        yield f"it has {window['pending']} calls since an update, with accumulate={accumulate}"
    is_short = len(gradients) < len(parameters) or sum(g is None for g in gradients) > unused
    if window["pending"] and is_short:
        yield "it lacks a gradient of the accumulation that was under way"
    for index, gradient in enumerate(gradients):
        if gradient is not None:
            what = f"the gradient of parameter {index}"
            yield from _other_shape(what, gradient, parameters[index])


def _is_torchs(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torch.optim") and not needs_closure(optimizer)


def _lacking(optimizer: Optimizer, saved: Mapping[str, Any]) -> Iterator[str]:
    """Name what a saved optimizer state lacks. Torch would notice only on its next step."""
    parameters = iter(parameters_of(optimizer))
    for group in saved["param_groups"] if _is_torchs(optimizer) else ():
        settings = {k: v for k, v in group.items() if k != "params" and k not in KERNEL_SETTINGS}
        for index, parameter in zip(group["params"], parameters, strict=False):
            state = saved["state"].get(index, {})
            ranks = tuple((k, v.dim() if isinstance(v, Tensor) else None) for k, v in state.items())
            is_lazy = torch.nn.parameter.is_lazy(parameter)
            rank = max([0, *(axes or 0 for _, axes in ranks)]) if is_lazy else parameter.dim()
            form = rank, ranks, tuple((k, _kind_of(v)) for k, v in settings.items())
            if (key := _missing_key(type(optimizer), *form)) is not None:  # type: ignore[arg-type]
                yield f"its optimizer lacks {key!r} for parameter {index}"


def _kind_of(setting: Any) -> Any:
    """Reduce a float setting to zero or 0.5, so that a sweep's models share one trial step."""
    if isinstance(setting, list | tuple):
        return tuple(map(_kind_of, setting))
    return 0.5 * bool(setting) if isinstance(setting, float | Tensor) else setting


@lru_cache(maxsize=64)
def _missing_key(kind: type[Optimizer], rank: int, ranks: Any, settings: Any) -> Any:
    """Return a key missing from an optimizer's state, found by a trial step on a tiny parameter."""

    def ones(axes: int | None) -> Any:
        return 1 if axes is None else torch.ones([1] * axes, device="cpu")

    parameter, trial = ones(rank), kind.__new__(kind)
    parameter.grad = ones(rank)
    group = dict(settings, params=[parameter], capturable=False, foreach=False, fused=False)
    state = defaultdict(dict, {parameter: {name: ones(axes) for name, axes in ranks}})
    try:
        trial.__setstate__({"defaults": group, "state": state, "param_groups": [group]})
        getattr(kind.step, "__wrapped__", kind.step)(trial)  # Without anyone's hooks.
    except KeyError as error:
        return error.args[0]
    except (RuntimeError, TypeError, ValueError):  # Only the trial's own tensors do not suit it.
        pass
    return None


def _other_shape(what: str, saved: Any, live: Any) -> Iterator[str]:
    if not isinstance(live, Tensor) or torch.nn.parameter.is_lazy(live):
        return
    if not isinstance(saved, Tensor):
        yield f"{what} is a {type(saved).__name__}, not a tensor"
    elif torch.nn.parameter.is_lazy(saved):
        yield f"{what} has no values yet"
    elif saved.shape != live.shape:
        yield f"{what} has the shape {tuple(saved.shape)}, not {tuple(live.shape)}"


def _restore(learner: Learner, saved: dict[str, Any]) -> None:
    for module, part in zip(learner.modules, ("model", "loss"), strict=False):
        # A module copies tensors into its own, but may keep any other state as it is.
        kept = {id(value): value for value in saved[part].values() if isinstance(value, Tensor)}
        module.load_state_dict(copy.deepcopy(saved[part], kept))
    saved = copied({part: saved[part] for part in ("optimizer", "window")}, {})
    pairs = zip(saved["optimizer"]["param_groups"], learner.optimizer.param_groups, strict=True)
    for old, live in pairs:
        old.update({name: live[name] for name in KERNEL_SETTINGS if name in live})
    learner.optimizer.load_state_dict(saved["optimizer"])
    restore_window(learner, saved["window"])
