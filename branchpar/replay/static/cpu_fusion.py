"""``static=True`` on the CPU, where the only gain is from fusing branches with equal tapes."""

from collections.abc import Callable
from typing import Any

import torch

from ...branches.task_graph import TaskGraph
from ...core.each import Call
from ...core.reasons import Cause
from ..cache import FEW_KINDS, RecordingCache
from ..guards import keys
from ..guards.guards import Guards
from ..life_cycle import LifeCycle, Request
from .session import FusionSession

_Call = tuple[Callable[[], Any], list[Call]]  # What runs the branches, and their arguments.
_Request = Request[_Call, FusionSession]


class CpuFusion(LifeCycle[_Call, FusionSession]):
    """Traces and then fuses branches on the CPU, with a ``FusionSession`` for each kind of call."""

    def __init__(self, graph: TaskGraph) -> None:
        super().__init__(RecordingCache(FEW_KINDS))
        self._graph = graph

    def build_guards(self) -> Guards:
        return Guards(self._graph.parts.items(), self.guards_cache.reads)

    def look_up(self, call: _Call) -> _Request | None:
        distinct = list({id(arguments): arguments for arguments in call[1]}.values())
        form, tensors = keys.describe_call(((distinct,), {}))
        if (guards := self.find_guards()) is None:
            return None
        autocast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
        return self.decide(call, (form, keys.current_modes(), autocast), tensors, guards)

    def run_plainly(self, call: _Call) -> Any:
        return call[0]()

    def warm_up(self, request: _Request) -> Any:
        result = request.call[0]()
        self.changed_itself(request.guards)
        return result

    def observe(self, request: _Request) -> Any:
        (run, calls), _, guards, _, entry, _ = request
        with entry.fusion.active(), guards.watching(calls):
            result = run()
        if self.passes(request, ()):
            entry.observations = entry.observations + 1 if entry.is_proven else 1
        return result

    def record(self, request: _Request) -> Any:
        fusion = request.entry.fusion
        if not fusion.settle():
            self.block(request.key, [Cause.ALONE()])
        else:
            self.cache.keep(request.key, fusion)
        return self.replay(request, fusion)

    def replay(self, request: _Request, recording: FusionSession) -> Any:
        self.count_replay()
        with recording.active():
            return request.call[0]()
