"""Run the models of one device on a call: kernel by kernel, or as one CUDA graph."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice

import torch
from torch import Tensor

from ...branches.execution.executor import execute
from ...branches.execution.plan import Plan, Task
from ...core.runtime import streams
from ...core.summary import StreamUse
from ...replay.graphs.recording import Recording
from ...replay.graphs.workspace import Workspace
from ...replay.step.homes import RecordedGradients
from ..results import Results
from ..sweep.feed import Feed
from .fused import Failed, FusedUnit
from .unit import Issued, Unit


class DeviceStep:
    """Runs or replays one device's share of a step, as units: fused groups and unfused models.

    It starts without a graph, which is how fused groups run on the CPU, and at first on a GPU.

    Attributes:
        capturing: The unit whose capture is under way, or has raised.
    """

    def __init__(self, device: torch.device, units: Sequence[Unit]) -> None:
        self.device, self.units = device, units
        self._positions = sorted({position for unit in units for position in unit.positions})
        self.recording: Recording | None = None
        self.capturing: Unit | None = None
        self.stream_use: StreamUse | None = None

    def fetch(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Return the call's tensors that this device's models read, moved to the device."""
        device = self.device
        needed = map(tensors.__getitem__, self._positions)
        return [tensor if tensor.device == device else _moved(tensor, device) for tensor in needed]

    def record(self, workspace: Workspace, source: Sequence[Tensor] | Feed, *, draws: bool) -> None:
        """Capture the units as one graph, in which each has a stream of its own.

        Given a feed, the graph also gathers its batch, and adds up its losses and metrics. A step
        then needs nothing of the host but its launch.
        """
        recording = Recording(workspace, may_use_host=False, draws=draws)
        if isinstance(source, Feed):
            source.seek(self.device)
            with recording.capturing(()):
                self._add_up(recording, self._fork(recording, source.in_graph(self.device)))
        else:
            with recording.capturing(self.fetch(source)) as inputs:
                issued = self._fork(recording, dict(zip(self._positions, inputs, strict=True)))
                losses = [part.losses for part in issued if part.losses is not None]
                recording.outputs = [torch.cat(losses)] if len(losses) > 1 else losses
            self._indices = sum((unit.indices for unit in self.units), ()) if losses else ()
            self._counts = [len(part.tensors) for part in issued]
            recording.outputs += [tensor for part in issued for tensor in part.tensors]
        recording.written = [tensor for unit in self.units for tensor in unit.written]
        self._states = [state for unit in self.units for state in unit.states]
        self._gradients = [x for x in self._states if isinstance(x, RecordedGradients)]
        self.updates = [x for x in self._states if not isinstance(x, RecordedGradients)]
        self.recording, self.stream_use = recording, workspace.stream_use

    def _fork(self, recording: Recording, tensors: Mapping[int, Tensor]) -> list[Issued]:
        def capture(unit: Unit) -> Issued:
            # Once a capture is broken, later errors take the place of the one that broke it.
            self.capturing = unit
            issued = unit.issue(tensors, recording)
            self.capturing = None
            return issued

        if len(self.units) == 1:
            return [capture(self.units[0])]
        tasks = tuple(
            Task(partial(capture, unit), None, self.device, lane=lane)
            for lane, unit in enumerate(self.units)
        )
        plan = Plan(tasks, tuple(range(len(tasks))))
        return execute(plan, [((), {})] * len(tasks), home=None)

    def _add_up(self, recording: Recording, issued: list[Issued]) -> None:
        """During a capture, add all losses and metrics to the recording's one output."""
        results = Results()
        for unit, (losses, tensors) in zip(self.units, issued, strict=True):
            assert losses is not None
            results.add_scalars(None, unit.indices, losses)
            unit.report(tensors, results)
        names, indices, values = zip(*results.scalars(), strict=True)
        # It lies outside the pool, where the next step's first kernels would overwrite it.
        make = partial(torch.zeros, sum(map(len, indices)), dtype=torch.float64)
        sums = recording.outside(partial(make, device=self.device))
        if len({value.dtype for value in values}) > 1:
            values = tuple(value.double() for value in values)
        sums.add_(torch.cat(values) if len(values) > 1 else values[0])
        recording.outputs, self._summed = [sums], list(zip(names, indices, strict=True))

    def launch(self, fetched: list[Tensor], results: Results) -> list[tuple[Unit, Failed]]:
        """Run the units, add their outputs to ``results``, and return fused ones that failed."""
        if self.recording is None:
            return self._launch_eagerly(dict(zip(self._positions, fetched, strict=True)), results)
        inputs = [tensor.detach() if tensor.requires_grad else tensor for tensor in fetched]
        outputs = iter(self.recording.replay(inputs, self._states))
        if self._indices:
            results.add_scalars(None, self._indices, next(outputs))
        for unit, count in zip(self.units, self._counts, strict=True):
            unit.report(list(islice(outputs, count)), results)
        return []

    def _launch_eagerly(
        self, tensors: Mapping[int, Tensor], results: Results
    ) -> list[tuple[Unit, Failed]]:
        failures: list[tuple[Unit, Failed]] = []
        for unit in self.units:
            assert isinstance(unit, FusedUnit)
            for state in unit.states:
                state.prepare()
            try:
                losses, outputs = unit.issue(tensors, None)
            except Failed as failure:
                failures.append((unit, failure.with_traceback(None)))
                continue
            unit.fusion_group.has_run = True
            if losses is not None:
                results.add_scalars(None, unit.indices, losses)
            if unit.written:
                torch.autograd.graph.increment_version(unit.written)
            for state in unit.states:
                state.conclude()
            unit.report(outputs, results)
        return failures

    @contextmanager
    def feeding(self, feed: Feed, results: Results) -> Iterator[None]:
        """Open a context for ``next_step`` calls. On exit, add their summed losses and metrics.

        Nobody can see a gradient between those steps, so ``.grad`` is read and set only once.
        """
        assert self.recording is not None
        with self.recording.workspace.turn():
            feed.seek(self.device)
            self.recording.outputs[0].zero_()
            for gradients in self._gradients:
                gradients.prepare()
            try:
                yield
            finally:
                for gradients in self._gradients:
                    gradients.conclude()
                (sums,) = self.recording.collect()
            parts = sums.split([len(indices) for _, indices in self._summed])
            for (name, indices), values in zip(self._summed, parts, strict=True):
                results.add_scalars(name, indices, values)

    def next_step(self) -> None:
        """Replay the graph on the feed's next batch. Call it inside ``feeding``."""
        assert self.recording is not None
        with streams.on_device(self.device):
            self.recording.run((), self.updates)


def _moved(tensor: Tensor, device: torch.device) -> Tensor:
    # Ordinary memory has been read when the copy returns. Pinned memory might be refilled too soon.
    is_safe = tensor.is_cpu and device.type == "cuda" and not tensor.is_pinned()
    return tensor.to(device, non_blocking=is_safe)
