"""A parallelized model's forward, and those of its submodules that run on their own."""

import threading
import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import nn

from ...branches.layout import BranchPlacement, Layout
from ...branches.options import Options
from ...branches.task_graph import Common, Shortcut, Sources, TaskGraph
from ...core import internals, trees
from ...core.each import Call
from ...core.placement import location_of, weights_of
from ...core.reasons import Cause, FallbackReason
from ...core.runtime import generators
from ...core.runtime.streams import can_capture
from ...replay.static.runner import StaticRunner
from ...replay.static.task_replayers import TaskFallbacks, TaskReplayers
from .region import Region, RegionSettings, forwarding


class _Forward(TaskGraph):
    """A module's forward as one task. Its region finds the chains inside, call by call."""

    def __init__(self, region: Region, name: str, options: Options) -> None:
        super().__init__({name: region.module}, options)
        self._region, self._layout = region, Layout((), (), "auto")

    def locate(self, calls: Sequence[Call]) -> tuple[Layout, Sources]:
        if not self._layout.accelerators:
            device = location_of(weights_of(self._region.module) or trees.tensors_in(calls))
            self._layout = Layout((BranchPlacement("", device, False, None),), ((0,),), "auto")
        return self._layout, ()

    def can_group(self, layout: Layout, calls: Sequence[Call], common: Common) -> bool:
        return True

    def shortcut(self, layout: Layout, home: Any, calls: list[Call]) -> Shortcut | None:
        return None

    def run(self, layout: Layout, home: Any, calls: list[Call], common: Common) -> Any:
        return self._region(calls[0])


class _ForwardFallbacks(TaskFallbacks):
    splits = False

    def __init__(self, name: str, settings: RegionSettings) -> None:
        super().__init__(name)
        self._name, self._warn = name, settings.warn

    def warn(self, name: str | None, reason: FallbackReason) -> None:
        self._warn(f"parallelize: {self._name} is not replayed: {reason}.")


class Stage:
    """Stands in for one module's forward. With ``static``, its region is inside a recording."""

    def __init__(self, module: nn.Module, stages: "Stages") -> None:
        name, take_over = stages.settings.name_of(module), weakref.WeakMethod(stages.take_over)
        self.region = Region(module, stages.settings, take_over)
        self._is_static = stages.options.static
        self._fallbacks = _ForwardFallbacks(name, stages.settings)
        self.runner = StaticRunner(_Forward(self.region, name, stages.options), self._fallbacks)
        devices = {tensor.device for tensor in weights_of(module)}
        self._spans = len(devices) > 1 and any(map(can_capture, devices))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_static:
            return self.region((args, kwargs))
        info = self.runner.latest  # One task needs no placing, so any call may take the shortcut.
        if isinstance(static := info and info.static, TaskReplayers) and static.is_one_replay():
            return static.replay([(args, kwargs)], None)
        if self._spans:
            self._fallbacks.warn(None, Cause.SPANS("devices"))
        return self.runner(args, kwargs)

    def refresh(self) -> "Stage":
        """Notice a forward that was assigned to the module."""
        if (forward := self.region.module.forward) is not self:
            self.region.forward = forward
        return self


class Stages:
    """The model's own stage, and those of the submodules that had to be taken one by one."""

    def __init__(self, model: nn.Module, settings: RegionSettings, options: Options) -> None:
        self._model, self.settings, self.options = model, settings, options
        self._lock = threading.RLock()  # The modules are changed for the length of a call.
        self.by_module: dict[nn.Module, Stage] = {}
        self.root = self._stage_of(model)
        self.accelerators = generators.in_order(weight.device for weight in weights_of(model))

    def _stage_of(self, module: nn.Module) -> Stage:
        if module not in self.by_module:
            self.by_module[module] = Stage(module, self)
        return self.by_module[module].refresh()

    def take_over(self, modules: Sequence[nn.Module]) -> AbstractContextManager[None]:
        return forwarding({m: self._stage_of(m) for m in modules}) if modules else nullcontext()

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        model = self._model
        with self._lock:
            is_bare = type(model).__call__ is nn.Module.__call__
            if is_bare and not any(internals.module_hooks(model)):
                return self.root.refresh()(*args, **kwargs)
            with self.take_over([model]):
                return model(*args, **kwargs)
