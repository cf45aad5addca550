"""One module's forward: recorded once for each kind of call, and then run with its lanes forked."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary, WeakMethod

import torch
from torch import Tensor, nn

from ...branches.execution import executor_hook
from ...branches.layout import Strategy
from ...core import internals
from ...core.each import Call
from ...core.fallback import WarnOnce
from ...core.placement import is_accelerator, memory_of
from ...core.reasons import Cause, FallbackReason, Unreplayable
from ...core.runtime import streams
from ...core.runtime.observation import current_observer
from ...core.state.reads import is_watched
from ...replay.cache import RecordingCache, WarmUpPolicy
from ...replay.guards import keys
from ...replay.guards.guards import Guards
from ...replay.life_cycle import LifeCycle, Request, refuse_global_hooks
from .flow import Flow
from .program import ForkedProgram
from .recorder import ForwardTape, GraphBreak, Modes, record

# Tracing is a real call, so the first of each kind is the recorded one.
_POLICY = WarmUpPolicy(plain=0, observed=0, is_cheap=True)


@dataclass
class RegionSettings:
    """What all regions of one model share. ``within`` surrounds the model's own code."""

    strategy: Strategy
    names: dict[int, str]
    within: Callable[[], AbstractContextManager[Any]] = nullcontext
    is_spread: bool = False
    warn: WarnOnce = field(default_factory=WarnOnce)

    def name_of(self, module: nn.Module) -> str:
        return self.names.get(id(module)) or type(module).__name__


@dataclass
class Route:
    """How one kind of call runs: as a program, or as the forward with some parts taken over.

    Attributes:
        reason: Why there is no program.
        parts: The largest submodules that have branches and can be traced.
    """

    program: ForkedProgram | None = None
    reason: FallbackReason | None = None
    parts: Sequence[nn.Module] = ()
    record: ForwardTape | None = None
    spans: bool = False
    is_confirmed: bool = False  # Whether a second call has done the same.


class Region(LifeCycle[Call, Route]):
    """One module's forward, whose recordings are routes.

    Attributes:
        latest: The route of the latest call that looked for one.
        has_forked: Whether that call ran its program.
        was_captured: Whether that call was being captured.
    """

    def __init__(
        self, module: nn.Module, settings: RegionSettings, take_over: WeakMethod[Any]
    ) -> None:
        """``take_over(parts)`` is a context in which those modules run as regions."""
        super().__init__(RecordingCache(policy=_POLICY))
        self.module, self.forward = module, module.forward
        self._settings, self._take_over = settings, take_over
        self.latest: Route | None = None
        self.has_forked = self.was_captured = False
        self._memories: WeakKeyDictionary[Guards, set[Hashable]] = WeakKeyDictionary()
        self._last_parts: Sequence[nn.Module] = ()  # What still overlaps once it has stopped.
        self._in_line: set[Hashable] = set()

    def __call__(self, call: Call) -> Any:
        if self._mode() in self._in_line and not (current_observer() or self._wants_lanes()):
            return self._forward(call)  # There is nothing to gain, so nothing to guard.
        if (
            executor_hook.way() == "loop"
            or internals.in_custom_function()
            or not internals.can_trace()
        ):
            return self._forward(call)  # A reentrant checkpoint is such a function.
        return self.run(call)

    @property
    def programs(self) -> list[ForkedProgram]:
        routes = (entry.recording for entry in self.cache.recorded.values())
        return [route.program for route in routes if route and route.program]

    def _mode(self) -> Hashable:
        return self.module.training, torch.is_grad_enabled()

    def _wants_lanes(self) -> bool:
        is_asked = self._settings.strategy in ("streams", "threads")
        return is_asked or streams.is_capturing() or executor_hook.way() == "turns"

    def _forks(self, route: Route) -> bool:
        is_free = not (current_observer() or is_watched()) or streams.is_capturing()
        may = self._settings.strategy != "sequential" or executor_hook.way() == "turns"
        return bool(route.program) and is_free and may and (route.spans or self._wants_lanes())

    def _forward(self, call: Call) -> Any:
        with self._settings.within():
            return self.forward(*call[0], **call[1])

    def build_guards(self) -> Guards:
        # Tracing finds the hooks that matter to a program.
        return Guards([(None, self.module)], self.guards_cache.reads, runs_modules=True)

    def look_up(self, call: Call) -> Request[Call, Route] | None:
        form, tensors = keys.describe_call(call)
        if streams.is_capturing() and current_observer() is not None:
            # A recording may have put stand-ins in the parameters' places. It guards them itself.
            refuse_global_hooks()
            guards = next((own for own in self.guards_cache.kept if own.has_attributes()), None)
        else:
            guards = self.find_guards()
        if guards is None:
            return None
        if guards not in self._memories:
            self._memories[guards] = set(map(memory_of, guards.tensors))
        memories = list(map(memory_of, tensors))
        if not self._memories[guards].isdisjoint(memories):
            raise Unreplayable(Cause.OWN_TENSOR())
        kind = form, keys.current_modes(), Modes.now(), *map(memories.index, memories)
        return self.decide(call, kind, tensors, guards)

    def run_plainly(self, call: Call) -> Any:
        if not self.fallback_reasons:
            return self._forward(call)
        route = Route(reason=self.fallback_reasons[0], parts=self._last_parts)
        return self._follow(self._announced(route), call, [])

    def replay(self, request: Request[Call, Route], recording: Route) -> Any:
        if not recording.is_confirmed and self._may_check(recording):
            return self.record(request)
        return self._follow(recording, request.call, request.tensors)

    def _may_check(self, route: Route) -> bool:
        return self._forks(route) and _may_trace()

    def _follow(self, route: Route, call: Call, tensors: list[Tensor]) -> Any:
        forks = self._forks(route)
        if executor_hook.is_how_it_usually_runs():
            self.latest, self.has_forked, self.was_captured = route, forks, streams.is_capturing()
        if route.program is not None and forks:
            return route.program(tensors)
        take_over = self._take_over()
        assert take_over is not None  # Its owner is the caller.
        with take_over(route.parts):
            return self._forward(call)

    def record(self, request: Request[Call, Route]) -> Any:
        call, tensors, guards, key, entry, _ = request
        if (route := entry.recording) is not None and not self._may_check(route):
            return self._follow(route, call, tensors)
        if not _may_trace():
            return self._forward(call)
        with guards.watching(call):
            result, found = record(self.forward, call, self._settings.within())
        has_changed = self.changed_itself(guards)
        is_unproven = not has_changed and self.learns_more(guards)
        self._memories.pop(guards, None)
        if self.fallback_reasons:
            found.graph_breaks.append(GraphBreak(self.fallback_reasons[0]))
            route = route_for(self.module, found, self._settings)
            self._last_parts = route.parts
        elif has_changed:  # The first calls may fill caches.
            return result
        elif route is None:
            self.cache.keep(key, route := route_for(self.module, found, self._settings))
        else:  # The forward may depend on what no guard sees.
            broken = found.graph_breaks and Cause.WORK_CHANGES(found.graph_breaks[0].reason)
            if not (reason := broken or found.difference_from(route.record)):
                route.is_confirmed = not is_unproven
                return result
            self.stop([reason])
            route = Route(reason=reason)
        self.latest, self.has_forked = self._announced(route), False
        if not route.spans and not route.parts:
            self._in_line.add(self._mode())
        return result

    def _announced(self, route: Route) -> Route:
        if route.reason is not None:
            self._settings.warn(f"parallelize: {words_for(self.module, route, self._settings)}")
        return route


def _may_trace() -> bool:
    """A checkpoint's repeat, in backward, stops as soon as it has what it needs."""
    return not streams.is_capturing() and not internals.in_backward()


def words_for(module: nn.Module, route: Route, settings: RegionSettings) -> str:
    names = [settings.name_of(part) for part in route.parts]
    shown = ", ".join([*names[:4], *([f"{len(names) - 4} more"] if len(names) > 4 else [])])
    instead = f" The branches inside {shown} still overlap." if names else ""
    return f"{settings.name_of(module)} runs its plain forward: {route.reason}.{instead}"


def route_for(module: nn.Module, found: ForwardTape, settings: RegionSettings) -> Route:
    flow, graph_breaks = Flow(found), [*_hooks(module, settings, ()), *found.graph_breaks]
    devices = {value.device for op in found.operations for value in (*op.reads, *op.results)}
    work = [i for i, op in enumerate(found.operations) if flow.is_fed[i] and op.is_work]
    busy = {flow.devices[index] for index in work}
    is_beside_cpu = len(busy) > 1 and any(map(is_accelerator, busy))
    spans = is_beside_cpu or len(set(filter(is_accelerator, devices))) > 1
    if graph_breaks:
        parts = () if settings.is_spread else _parts(found, flow, graph_breaks)
        return Route(reason=graph_breaks[0].reason, parts=parts)
    if not flow.forks_among(range(len(found.operations))):
        return Route(reason=Cause.NO_BRANCHES())
    program = ForkedProgram(module, found, flow, settings.strategy)
    return Route(program, record=found, spans=spans)


def _hooks(
    module: nn.Module, settings: RegionSettings, scope: tuple[nn.Module, ...]
) -> Iterator[GraphBreak]:
    """A module's hooks fire around its own program, but not inside that of a parent."""
    for child in module.children():
        if any(internals.module_hooks(child)):
            yield GraphBreak(Cause.HAS_HOOK(settings.name_of(child)), scope)
        if hasattr(type(child), "_summary"):
            reason = Cause.SCHEDULES_ITSELF(settings.name_of(child))
            yield GraphBreak(reason, (*scope, *child.modules()))
        yield from _hooks(child, settings, (*scope, child))


def _parts(found: ForwardTape, flow: Flow, graph_breaks: Sequence[GraphBreak]) -> list[nn.Module]:
    broken = {id(module) for graph_break in graph_breaks for module in graph_break.scope}
    inside: dict[nn.Module, list[int]] = {}
    for index, operation in enumerate(found.operations):
        if outermost := [module for module in operation.scope if id(module) not in broken][:1]:
            inside.setdefault(outermost[0], []).append(index)
    return [module for module, indices in inside.items() if flow.forks_among(indices)]


@contextmanager
def forwarding(replacements: dict[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """For the length of one call, give modules another forward. Their hooks fire as ever."""
    before = {module: vars(module).get("forward") for module in replacements}
    try:
        for module, forward in replacements.items():
            vars(module)["forward"] = forward
        yield
    finally:
        for module, own in before.items():
            if own is None:
                vars(module).pop("forward", None)
            else:
                vars(module)["forward"] = own
