"""All of one device's fast work on one call: launched kernel by kernel, or as one graph."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from ...branches.execution.executor import execute
from ...branches.execution.plan import Plan, Task
from ...branches.execution.side_effects import SideEffects
from ...core.runtime import streams
from ...core.summary import StreamUse
from ...replay.graphs.graph import Graph, copy_into, stand_ins
from ...replay.graphs.workspace import Workspace
from ..results import Results
from ..sweep.feed import Feed
from .fused import Failed, FusedUnit
from .unit import Issued, Unit


class DeviceStep:
    """Fused groups, with no graph. That is how they run on the CPU, and at first on a GPU."""

    stream_use: StreamUse | None = None

    def __init__(self, device: torch.device, units: Sequence[Unit]) -> None:
        self.device, self.units = device, units
        self._positions = sorted({position for unit in units for position in unit.positions})

    def fetch(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Return the tensors that this device needs, on it."""
        device = self.device
        needed = map(tensors.__getitem__, self._positions)
        return [tensor if tensor.device == device else _moved(tensor, device) for tensor in needed]

    def launch(self, fetched: list[Tensor], results: Results) -> list[tuple[Unit, Failed]]:
        """Return the groups that could not run."""
        tensors, failures = dict(zip(self._positions, fetched, strict=True)), []
        for unit in self.units:
            assert isinstance(unit, FusedUnit)
            unit.prepare()
            try:
                losses, outputs = unit.issue(tensors)
            except Failed as failure:
                failures.append((unit, failure.with_traceback(None)))
                continue
            unit.fusion_group.has_run = True
            if losses is not None:
                results.add_scalars(None, unit.indices, losses)
            unit.count_writes()
            unit.conclude()
            unit.report(outputs, results)
        return list(failures)


def _moved(tensor: Tensor, device: torch.device) -> Tensor:
    # Ordinary memory has been read when the copy returns. Pinned memory might be refilled too soon.
    is_safe = tensor.is_cpu and device.type == "cuda" and not tensor.is_pinned()
    return tensor.to(device, non_blocking=is_safe)


class RecordedDeviceStep(DeviceStep):
    """One graph, in which each unit has a stream of its own."""

    def __init__(
        self, workspace: Workspace, units: Sequence[Unit], tensors: Sequence[Tensor], *, draws: bool
    ) -> None:
        super().__init__(workspace.device, units)
        fetched = self.fetch(tensors)
        self._workspace = workspace
        self._graph = Graph(self._workspace, draws=draws)
        with self._graph.capture():
            self._inputs = stand_ins(fetched)
            self._issued = _fork(
                self._graph, units, dict(zip(self._positions, self._inputs, strict=True))
            )
            losses = [issued.losses for issued in self._issued if issued.losses is not None]
            self._losses = torch.cat(losses) if len(losses) > 1 else next(iter(losses), None)
        self.stream_use = workspace.stream_use
        self._indices = tuple(index for unit in units for index in unit.indices)

    def launch(self, fetched: list[Tensor], results: Results) -> list[tuple[Unit, Failed]]:
        with self._workspace.turn():
            copy_into(self._inputs, [x.detach() if x.requires_grad else x for x in fetched])
            for unit in self.units:
                unit.prepare()
            self._graph.segments[0].replay()
            if self._losses is not None:
                results.add_scalars(None, self._indices, self._losses.clone())
            for unit, issued in zip(self.units, self._issued, strict=True):
                unit.count_writes()
                unit.conclude()
                unit.report([tensor.clone() for tensor in issued.tensors], results)
        return []


class FedDeviceStep(DeviceStep):
    """One graph that also gathers its batch, and adds up its losses and metrics.

    So a step needs nothing of the host but its launch.
    """

    def __init__(
        self, workspace: Workspace, units: Sequence[Unit], feed: Feed, *, draws: bool
    ) -> None:
        super().__init__(workspace.device, units)
        self._workspace, self._graph = workspace, Graph(workspace, draws=draws)
        results = Results()
        feed.seek(self.device)
        with self._graph.capture():
            issued = _fork(self._graph, units, feed.in_graph(self.device))
            for unit, (losses, tensors) in zip(units, issued, strict=True):
                assert losses is not None
                results.add_scalars(None, unit.indices, losses)
                unit.report(tensors, results)
            names, indices, values = zip(*results.scalars(), strict=True)
            # It lies outside the pool, where the next step's first kernels would overwrite it.
            make = partial(torch.zeros, sum(map(len, indices)), dtype=torch.float64)
            self._sums = self._graph.outside(partial(make, device=self.device))
            if len({own.dtype for own in values}) > 1:
                values = tuple(own.double() for own in values)
            self._sums.add_(torch.cat(values) if len(values) > 1 else values[0])
        self._parts = list(zip(names, indices, strict=True))
        self.stream_use = workspace.stream_use

    @contextmanager
    def running(self, feed: Feed, results: Results) -> Iterator[None]:
        """Inside, each ``replay`` makes the feed's next step."""
        with self._workspace.turn():
            feed.seek(self.device)
            self._sums.zero_()
            try:
                yield
            finally:
                for unit in self.units:
                    unit.count_writes()
            sums = self._sums.clone().split([len(indices) for _, indices in self._parts])
            for (name, indices), own in zip(self._parts, sums, strict=True):
                results.add_scalars(name, indices, own)

    def replay(self) -> None:
        with streams.on_device(self.device):
            for unit in self.units:
                unit.prepare()
            self._graph.segments[0].replay()
            for unit in self.units:
                unit.conclude()


def _fork(graph: Graph, units: Sequence[Unit], tensors: Mapping[int, Tensor]) -> list[Issued]:
    if len(units) == 1:
        return [units[0].capture(graph, tensors)]
    tasks = tuple(
        Task(partial(unit.capture, graph, tensors), None, graph.workspace.device, lane=lane)
        for lane, unit in enumerate(units)
    )
    plan = Plan(tasks, tuple(range(len(tasks))))
    return execute(plan, [((), {})] * len(tasks), SideEffects(is_new=False), home=None)
