"""``parallelize``: wrap an unmodified model, to spread it over devices or replay it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial, wraps
from inspect import ismethod
from typing import Any, Self

import torch
from torch import Tensor, nn

from ...core import internals
from ...core.each import Call, unchunked
from ...core.fallback import warn
from ...core.pickles import public
from ...core.placement import (
    CPU,
    DeviceLike,
    by_name,
    free_memory,
    location_of,
    named_weights,
    own_weights,
    parse_device,
    size_in_bytes,
    spread_of,
    training_bytes,
    usable_devices,
    weights_of,
)
from ...core.runtime import generators, streams
from ...core.summary import Inventory, Summary
from ...core.switches import logger
from ..checkpoints import same_draws
from ..execution import executor_hook
from ..execution.history import Pace
from ..execution.stand_ins import call_with_objects_on
from ..execution.transfer import anchor, gather
from ..layout import Strategy
from ..moving import convert_by_weight, first_device, moved_to
from ..options import Options, parse_home
from ..replay_seam import StaticModel, static_model
from . import assignment
from .auto import choose_devices
from .entries import cuts_for
from .explain import summarize
from .following import SpreadModel
from .in_chunks import ModelInChunks

_SHARED = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set")
_SHARED += ("_load_state_dict_post_hooks",)  # type: ignore[assignment]


class _RunState:
    """Holds the mutable run state of a ``Parallelized``, hidden from the replay guards.

    Attributes:
        options: The user's options. Here ``devices`` is keyed by the name of a weight.
        pool: The devices to spread over, once a call has shown the independent parts.
        accelerators: The GPUs that hold weights. None until the first call.
        spread: Calls the model, if its weights are assigned to several devices.
        forward: Calls the model, in chunks if the user has asked for them.
        was_captured: Whether the latest call was part of a CUDA graph around it.
    """

    def __init__(self, model: nn.Module, options: Options) -> None:
        self.options, self.pool, self.is_closed = options, list[torch.device](), False
        self.reset(model)

    def reset(self, model: nn.Module) -> None:
        options, self.was_captured = self.options, False
        self.accelerators: list[torch.device] | None = None
        self.static: StaticModel | None = None
        self.pace = Pace()
        self.spread: SpreadModel | None = None
        if len(set(options.devices.values())) > 1:
            self.spread = SpreadModel(model, copies_early=options.strategy != "sequential")
        self.forward: Any = (
            ModelInChunks(model, options) if options.chunks > 1 else self.spread or model
        )

    def static_model(self, model: nn.Module) -> StaticModel:
        if self.static is None:
            self.static = static_model(model, self.forward)
            if self.is_closed:
                self.static.stop_recording()
        return self.static


@public
class Parallelized(nn.Module):
    """The wrapper that ``parallelize`` returns. It shares the model's weights and attributes."""

    _model: nn.Module
    _scratch: _RunState

    def __init__(self, model: nn.Module, options: Options) -> None:
        super().__init__()
        del vars(self)["training"]
        vars(self).update({name: vars(model)[name] for name in _SHARED})
        vars(self).update(_model=model, _scratch=_RunState(model, options))

    def __getattr__(self, name: str) -> Any:
        if "_model" not in vars(self) or name.startswith("__"):
            raise AttributeError(name)
        value, spread = getattr(self._model, name), self._scratch.spread
        if spread and ismethod(value) and value.__self__ is self._model:
            return wraps(value)(partial(self._call_method, spread, name))
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        is_wrappers = "_model" not in vars(self) or name in vars(self)
        if is_wrappers or name in ("forward", "_compiled_call_impl"):
            object.__setattr__(self, name, value)
        else:
            setattr(self._model, name, value)

    def __delattr__(self, name: str) -> None:
        if name in vars(self):
            object.__delattr__(self, name)
        else:
            delattr(self._model, name)

    def __getitem__(self, key: Any) -> Any:
        return self._model[key]  # type: ignore[index]

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        scratch = self._scratch
        if scratch.options.chunks == 1 or internals.needs_plain_loop():
            args, kwargs = unchunked((args, kwargs))
        if internals.needs_plain_loop():
            generators.separate_even_if_compiled(tuple(scratch.options.devices.values()))
            return (scratch.spread or self._model)(*args, **kwargs)
        if scratch.pool:
            place_for(self, (args, kwargs))
        if executor_hook.is_how_it_usually_runs():
            scratch.was_captured = streams.is_capturing()
        result = self._run(self._run_forward, (args, kwargs))
        if not scratch.options.static:
            scratch.pace.after_call(scratch.accelerators or ())
        return result

    def _run_forward(self, call: Call) -> Any:
        scratch, model = self._scratch, self._model
        forward = scratch.static_model(model) if scratch.options.static else scratch.forward
        if not scratch.options.devices:
            return forward(*call[0], **call[1])
        device = next(named_weights(model))[1].device
        # In a spread model an object's tensors follow the layers, as those of a cache have to.
        objects_device = None if scratch.spread else device
        return call_with_objects_on(objects_device, forward, moved_to(call, device))

    def _call_method(self, spread: SpreadModel, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call another method of a spread model, such as ``generate``."""
        run, call = partial(spread.call, name), (args, kwargs)
        return run(call) if internals.needs_plain_loop() else self._run(run, call)

    def _run(self, run: Callable[[Call], Any], call: Call) -> Any:
        """Call ``run`` and gather its result at home. Recomputation gets the same random draws."""
        self._separate_generators()
        options = self._scratch.options
        home = options.current_home or (first_device(call) if options.devices else None)
        if not internals.may_be_checkpointed():
            return gather(run(call), home)
        with same_draws(self, call):
            result = gather(run(call), home)
        is_anchored = internals.under_users_saved_tensor_hooks() and spread_of(weights_of(self))
        return anchor(result) if is_anchored else result

    def _separate_generators(self) -> None:
        """Give the model's devices different seeds. A replay that skips ``forward`` calls this."""
        scratch = self._scratch
        if scratch.accelerators is None:
            scratch.accelerators = generators.in_order(w.device for w in weights_of(self._model))
        generators.separate(scratch.accelerators)

    @property
    def _is_static(self) -> bool:
        return self._scratch.options.static

    # Placement

    def reset(self) -> None:
        """Free the recordings, and forget what earlier calls have shown."""
        self._scratch.reset(self._model)
        self._scratch.is_closed = False

    def stop_recording(self) -> None:
        """Keep the recordings, and until ``reset`` run all other kinds of call eagerly."""
        self._scratch.is_closed = True
        if self._scratch.static is not None:
            self._scratch.static.stop_recording()

    def place(self, devices: Any) -> Self:
        """Move the model to ``devices``, as in ``parallelize``. Optimizer state does not move."""
        model, parse = self._model, partial(parse_device, subject="devices names")
        if devices is None or isinstance(devices, Mapping):
            chosen = {name: parse(device) for name, device in (devices or {}).items()}
            self._assign(by_name(model, chosen) if chosen else {})
            return self
        if isinstance(devices, str) and devices == "auto":
            pool = usable_devices()
        else:
            is_list = isinstance(devices, Sequence) and not isinstance(devices, str)
            pool = list(dict.fromkeys(map(parse, devices if is_list else [devices])))
        if not pool:
            raise ValueError('devices is empty.\nName some, or pass "auto".')
        options, name = self._scratch.options, type(model).__name__
        cuts, rooms = {"": pool[0]}, dict[torch.device, float]()
        if isinstance(devices, str) and devices == "auto":
            # However it is spread now, it is planned anew.
            free = replace(options, cuts={name: {}})
            entries, rooms = choose_devices([{name: model}], free, "model")
            cuts = entries[name] if isinstance(entries[name], dict) else {"": entries[name]}
        elif len(pool) > 1 and (options.chunks > 1 or _outgrows(model, pool[0])):
            cuts = cuts_for(model, pool, name, was_spread=True)
        self._assign(by_name(model, cuts), rooms)
        if len(pool) > 1 and len(cuts) == 1 and options.chunks == 1:
            self._scratch.pool = sorted(pool, key=lambda device: device != cuts[""])
        return self

    def _assign(self, devices: dict[str, torch.device], rooms: Any = None) -> None:
        scratch = self._scratch
        scratch.options = replace(scratch.options, devices=devices, parked=None, rooms=rooms or {})
        scratch.pool = []
        self._convert(lambda tensor: tensor, always=True)

    def _convert(self, function: Callable[[Tensor], Tensor], *, always: bool) -> None:
        convert_by_weight(self._model, self._scratch.options.devices, function, always=always)
        self._scratch.reset(self._model)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._convert(fn, always=False)
        return self

    # Delegated to the model

    def train(self, mode: bool = True) -> Self:
        self._model.train(mode)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        return self._model.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        is_parked = location_of(weights_of(self._model)) == CPU
        outcome = self._model.load_state_dict(*args, **kwargs)
        if self._scratch.options.devices:  # With assign=True, weights may come from anywhere.
            self._convert(lambda tensor: tensor, always=not is_parked)
        return outcome

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, local_metadata: Any, *args: Any, **kwargs: Any
    ) -> None:
        """Load as part of a parent, whose ``assign=True`` has to keep the weights' devices."""
        is_parked = location_of(weights_of(self._model)) == CPU
        if local_metadata.get("assign_to_params_buffers") and not is_parked:
            for name, device in self._scratch.options.devices.items():
                value = state_dict.get(prefix + name)  # The dict is torch's copy of the user's.
                if isinstance(value, Tensor) and not value.is_meta and value.device != device:
                    state_dict[prefix + name] = value.detach().to(device)
            self._scratch.reset(self._model)
        self._model._load_from_state_dict(state_dict, prefix, local_metadata, *args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        state = {
            name: value for name, value in super().__getstate__().items() if name not in _SHARED
        }
        pool = list(map(str, self._scratch.pool))
        return state | {"_scratch": self._scratch.options.to_state() | {"pool": pool}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        saved = state["_scratch"]
        Parallelized.__init__(self, state["_model"], Options.from_state(saved))
        vars(self).update({name: value for name, value in state.items() if name != "_scratch"})
        self._scratch.pool = [device for device in usable_devices() if str(device) in saved["pool"]]

    # Reports

    def _summary(self) -> Summary:
        scratch = self._scratch
        state = scratch.static.state() if scratch.static else None
        state = ("replay", ()) if scratch.was_captured else state
        return summarize(
            self._model, scratch.options, state, scratch.pace, is_placed=not scratch.pool
        )

    def __branchpar_inventory__(self) -> Inventory:
        options, modules = self._scratch.options, self._model.named_modules(remove_duplicate=False)
        layers = {name: weights for name, module in modules if (weights := own_weights(module))}
        return Inventory(
            [self._summary()],
            placement={name: str(weights[0].device) for name, weights in layers.items()},
            strategy=options.strategy,
            is_static=options.static,
            modules=[self._model],
            chunks=options.chunks,
        )

    def extra_repr(self) -> str:
        summary = self._summary()
        lines = f"{summary.name}: {summary.headline}", *summary.notes
        return "\n".join(f"# {line}" for line in lines)


def _outgrows(model: nn.Module, device: torch.device) -> bool:
    """Tell whether the model could not train on one device, where its parts would be looked for."""
    weights = weights_of(model)
    held = size_in_bytes(weight for weight in weights if weight.device == device)
    return training_bytes(weights) > free_memory(device, may_open=True) + held


def awaits_placement(module: nn.Module) -> bool:
    """Tell whether this is a parallelized model whose weights will move on its first call."""
    return isinstance(module, Parallelized) and bool(module._scratch.pool)


def place_for(module: Parallelized, call: Call) -> None:
    """Trace this call to find the model's independent parts, and move them to their devices."""
    name, pool = type(module._model).__name__, module._scratch.pool
    devices = assignment.by_data_flow(module._model, call, pool)
    used = list(map(str, dict.fromkeys(devices.values())))
    logger.debug("parallelize puts the independent parts of %s on %s", name, used)
    if len(used) < 2:
        warn(f"parallelize: {name} stays on {pool[0]}: it has no independent branches.")
    module._assign(devices, module._scratch.options.rooms)


@public
def parallelize(
    model: nn.Module,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    devices: Any = None,
    home: DeviceLike | None = None,
    strategy: Strategy = "auto",
    static: bool = False,
    chunks: int = 1,
) -> nn.Module:
    """Run the independent branches of an unmodified model at the same time.

    >>> class Two(nn.Module):
    ...     def __init__(self):
    ...         super().__init__()
    ...         self.a, self.b = nn.Linear(4, 2), nn.Linear(4, 2)
    ...     def forward(self, x):
    ...         return self.a(x) + self.b(x)
    >>> parallelize(Two(), static=True)(torch.randn(8, 4)).shape
    torch.Size([8, 2])

    The result shares the model's submodules, weights and attributes, and runs its own forward.
    On one GPU, ``static=True`` replays that as a CUDA graph, with streams by data flow. On several,
    ``devices`` places its submodules, and tensors follow them in all of the model's methods.

    Args:
        args: An example, with ``kwargs``, so that ``"auto"`` or a list places the model at once,
            and not on the first call. It is run once, on a copy of the model.
        devices: None keeps the model's placement, with any ``.to()`` in its forward. ``"auto"`` or
            a list puts independent submodules on different devices, or runs of layers if there are
            ``chunks`` or the model is too large for one. Or one device, or devices by the name of a
            submodule.
        home: Where the outputs go. By default that is the first input's device, and without
            ``devices`` wherever the model puts them.
        strategy: With ``"sequential"``, inputs are not copied ahead. The others are all alike.
        chunks: How many pieces to split a batch into, to pipeline them through the devices.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"parallelize takes a module, not {type(model).__name__}.")
    model = model._model if isinstance(model, Parallelized) else model
    wrapper = Parallelized(model, Options(strategy, static, parse_home(home), chunks=chunks))
    if devices is not None:
        wrapper.place(devices)
    args = args if isinstance(args, tuple) else (args,)
    if awaits_placement(wrapper) and (args or kwargs):
        place_for(wrapper, (args, dict(kwargs or {})))
    return wrapper
