"""``parallelize``: a wrapper that shares all of a model, and runs its branches at the same time."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from ...branches.checkpoints import same_draws
from ...branches.execution import executor_hook
from ...branches.execution.lost_writes import checked_call
from ...branches.execution.transfer import anchor, gather
from ...branches.layout import Strategy
from ...branches.merge import Merge
from ...branches.moving import announce, keeping_ties, moved_to
from ...branches.options import Options
from ...branches.placed import parse_home
from ...core import internals, trees
from ...core.each import Call
from ...core.fallback import WarnOnce
from ...core.pickles import public
from ...core.placement import (
    DeviceLike,
    is_accelerator,
    location_of,
    own_weights,
    parse_device,
    usable_devices,
    weights_of,
)
from ...core.runtime import generators
from ...core.runtime.generators import separate_even_if_compiled
from ...core.summary import Inventory, Summary
from . import explain, spread
from .region import RegionSettings, route_for, words_for
from .stages import Stages

_SHARED = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set")
_SHARED += ("_load_state_dict_post_hooks",)  # type: ignore[assignment]


class _RunState:
    """What changes as the model runs, out of sight of the guards on its attributes.

    Attributes:
        options: Its ``devices`` are by the name of a weight.
        pool: The devices to spread over, once a call has shown the chains.
        preview: The report on the example, until there is a real call.
    """

    __slots__ = ("options", "pool", "preview", "stages", "warn")

    def __init__(self, options: Options) -> None:
        self.options = options
        self.pool: list[torch.device] = []
        self.stages: Stages | None = None
        self.preview: Summary | None = None
        self.warn = WarnOnce()


@public
class Parallelized(nn.Module):
    """What ``parallelize`` returns. Its submodules, weights and attributes are the model's."""

    _model: nn.Module
    _scratch: _RunState

    def __init__(self, model: nn.Module, options: Options) -> None:
        super().__init__()
        del vars(self)["training"]
        vars(self).update({name: vars(model)[name] for name in _SHARED})
        vars(self).update(_model=model, _scratch=_RunState(options))

    def __getattr__(self, name: str) -> Any:
        if "_model" not in vars(self) or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_own = "_model" not in vars(self) or name in vars(self)
        if is_own or name in ("forward", "_compiled_call_impl"):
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
        if (
            torch.compiler.is_compiling()
            or not internals.can_schedule()
            or internals.under_transform()
        ):
            separate_even_if_compiled(tuple(self._scratch.options.devices.values()))
            with spread.following(self._model) if self._is_spread() else nullcontext():
                return self._model(*args, **kwargs)
        if (listener := executor_hook.current()) is None:
            return self._run(args, kwargs)
        with listener.inside(self):
            return self._run(args, kwargs)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        scratch = self._scratch
        if scratch.pool:
            self._preview((args, kwargs))
        if not internals.may_be_checkpointed():
            return self._run_placed(args, kwargs)
        devices = {tensor.device for tensor in weights_of(self._model)}
        with same_draws(self, devices, (args, kwargs)):
            result = self._run_placed(args, kwargs)
        # Not in the program: a forward that was traced may be repeated as one.
        is_anchored = len(devices) > 1 and internals.under_users_saved_tensor_hooks()
        return anchor(result) if is_anchored else result

    def _run_placed(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        options = self._scratch.options
        self._separate_generators()
        if not options.devices and options.home is None:
            return self._stages()(args, kwargs)
        given = trees.tensors_in((args, kwargs))
        device = next(iter(weights_of(self._model))).device if options.devices else None
        # In a spread model an object's tensors follow the layers, as those of a cache have to.
        call, for_objects = moved_to((args, kwargs), device), None if self._is_spread() else device
        result = checked_call(self._call_stages, call, for_objects)
        return gather(result, options.current_home or (given[0].device if given else None))

    def _call_stages(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._stages()(args, kwargs)

    def _separate_generators(self) -> None:
        generators.separate(self._stages().accelerators)

    @property
    def _is_static(self) -> bool:
        return self._scratch.options.static

    def _is_spread(self) -> bool:
        return len(set(self._scratch.options.devices.values())) > 1

    def _settings_for(self, model: nn.Module) -> RegionSettings:
        names = {id(module): name for name, module in model.named_modules()}
        return RegionSettings(self._scratch.options.strategy, names, warn=self._scratch.warn)

    def _stages(self) -> Stages:
        scratch = self._scratch
        if scratch.stages is None:
            settings = self._settings_for(self._model)
            if self._is_spread():
                settings.within, settings.is_spread = partial(spread.following, self._model), True
            scratch.stages = Stages(self._model, settings, replace(scratch.options, home=None))
        return scratch.stages

    def _preview(self, call: Call) -> None:
        """Trace a copy: to report on it at once, and to place the chains before they run."""
        scratch, model, pool = self._scratch, self._model, self._scratch.pool
        if self._is_spread():
            return
        twin, found = spread.trace_copy(model, call, pool[0] if pool else self._only_device())
        settings = self._settings_for(twin)
        route = route_for(twin, found, settings)
        if route.reason is not None:
            settings.warn(f"parallelize: {words_for(twin, route, settings)}")
        if pool:
            self._assign(spread.by_lane(twin, found, pool if route.program else pool[:1]))
        else:
            static = scratch.options.static
            scratch.preview = explain.of_route(
                twin, route, settings, "eager", [], static=static, is_forked=False
            )

    def _only_device(self) -> torch.device | None:
        return next(iter(self._scratch.options.devices.values()), None)

    # Placement

    def reset(self) -> None:
        """Free the recordings, and forget what was traced."""
        self._scratch.stages = self._scratch.preview = None

    def place(self, devices: Any) -> Self:
        """Change the placement, as ``parallelize`` takes it. This does not move optimizer state."""
        model, parse = self._model, partial(parse_device, subject="devices names")
        if devices is None or isinstance(devices, Mapping):
            chosen = {name: parse(device) for name, device in (devices or {}).items()}
            self._assign(spread.by_name(model, chosen) if chosen else {})
            return self
        if isinstance(devices, str) and devices == "auto":
            pool = usable_devices()
        else:
            is_list = isinstance(devices, Sequence) and not isinstance(devices, str)
            pool = list(dict.fromkeys(map(parse, devices if is_list else [devices])))
        if not pool:
            raise ValueError('devices is empty.\nName some, or pass "auto".')
        self._assign(spread.by_name(model, {"": pool[0]}))
        self._scratch.pool = pool if len(pool) > 1 else []
        return self

    def _assign(self, devices: dict[str, torch.device]) -> None:
        scratch = self._scratch
        scratch.options, scratch.pool = replace(scratch.options, devices=devices, parked=None), []
        self._convert(lambda tensor: tensor, always=True)

    def _convert(self, function: Callable[[Tensor], Tensor], *, always: bool) -> None:
        """Apply the function to the weights, and then move them to their devices."""
        devices, places = self._scratch.options.devices, dict[int, torch.device | None]()
        for name, tensor in spread.named_weights(self._model):
            places |= {id(t): devices.get(name) for t in (tensor, tensor.grad) if t is not None}

        def placed(tensor: Tensor) -> Tensor:
            result, device = function(tensor), places.get(id(tensor))
            is_due = is_accelerator(result.device) or (always and not result.is_meta)
            return result.to(device) if device is not None and is_due else result

        with keeping_ties({"": self._model}):
            self._model._apply(placed)
            for module in self._model.modules() if devices else ():
                announce(module, location_of(weights_of(module)))
        self.reset()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._convert(fn, always=False)
        return self

    # The model's own

    def train(self, mode: bool = True) -> Self:
        self._model.train(mode)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        return self._model.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        outcome = self._model.load_state_dict(*args, **kwargs)
        if self._scratch.options.devices:  # With assign=True, weights may come from anywhere.
            self._convert(lambda tensor: tensor, always=False)
        return outcome

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._model._load_from_state_dict(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        own = {name: value for name, value in super().__getstate__().items() if name not in _SHARED}
        pool = list(map(str, self._scratch.pool))
        return own | {"_scratch": self._scratch.options.to_state() | {"pool": pool}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        saved = state["_scratch"]
        Parallelized.__init__(self, state["_model"], Options.from_state(saved))
        vars(self).update({name: value for name, value in state.items() if name != "_scratch"})
        self._scratch.pool = [device for device in usable_devices() if str(device) in saved["pool"]]

    # Reports

    def _summaries(self) -> list[Summary]:
        scratch = self._scratch
        if scratch.stages is None and scratch.preview is not None:
            return [scratch.preview]
        return explain.summarize(self._stages(), static=scratch.options.static)

    def _summary(self) -> Summary:
        return self._summaries()[0]

    def __branchpar_inventory__(self) -> Inventory:
        options, stages = self._scratch.options, self._scratch.stages
        rows: dict[Any, Any] = explain.chains(stages) if stages else {}
        named = self._model.named_modules(remove_duplicate=False)
        layers = {name: own for name, module in named if (own := own_weights(module))}
        return Inventory(
            self._summaries(),
            rows,
            {
                chain: [v.held for op in chain.operations for v in op.reads if v.held is not None]
                for chain in rows
            },
            {name: str(own[0].device) for name, own in layers.items()},
            "chain",
            options.strategy,
            options.static,
            layers=layers,
            modules=[self._model],
        )

    def extra_repr(self) -> str:
        summary = self._summary()
        lines = f"{summary.name}: {summary.headline}", *summary.notes
        return "\n".join(f"# {line}" for line in lines)


def awaits_placement(module: nn.Module) -> bool:
    """Tell whether this is a parallelized model whose weights will move on its first call."""
    return isinstance(module, Parallelized) and bool(module._scratch.pool)


def place_for(module: Parallelized, call: Call) -> None:
    """Move its weights now, as that first call would."""
    module._preview(call)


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
) -> nn.Module:
    """Find the independent branches of an unmodified model, and run them at the same time.

    >>> class Two(nn.Module):
    ...     def __init__(self):
    ...         super().__init__()
    ...         self.a, self.b = nn.Linear(4, 2), nn.Linear(4, 2)
    ...     def forward(self, x):
    ...         return self.a(x) + self.b(x)
    >>> parallelize(Two(), static=True)(torch.randn(8, 4)).shape
    torch.Size([8, 2])

    The result shares the model's submodules, weights and attributes. Each kind of call is traced
    when it first comes. Where there are no branches or tracing fails, a warning says why, and the
    plain forward runs.

    Args:
        args: An example, with ``kwargs``. It is run once on a copy of the model, so that the
            warning, the report and the placement come at once, and not on the first call.
        devices: None keeps the model's placement, with any ``.to()`` in its forward. ``"auto"`` or
            a list spreads its chains. Or one device, or devices by the name of a submodule.

    ``home``, ``strategy`` and ``static`` are those of ``ParallelBranches``. Without ``home`` and
    ``devices``, outputs stay where the model puts them.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"parallelize takes a module, not {type(model).__name__}.")
    model = model._model if isinstance(model, Parallelized) else model
    options = Options(True, Merge(None, None), strategy, static, parse_home(home))
    wrapper = Parallelized(model, options)
    if devices is not None:
        wrapper.place(devices)
    args = args if isinstance(args, tuple) else (args,)
    if args or kwargs:
        wrapper._preview((args, dict(kwargs or {})))
    return wrapper
