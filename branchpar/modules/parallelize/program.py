"""A record as tasks for the executor: runs of operations that lie on one lane.

The tasks keep the order of the model's code. So random draws, autograd's history and errors are
those of its forward, and only the streams differ.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...branches.execution.executor import execute
from ...branches.execution.plan import Plan, Result, Task
from ...branches.execution.side_effects import SideEffects
from ...branches.layout import BranchPlacement, Layout, Strategy
from ...branches.traits import Traits, has_rnn_dropout
from ...core import trees
from ...core.each import Call
from ...core.placement import is_accelerator
from ...core.runtime import blame, streams
from ...core.summary import Depth
from ...replay.trace.tape import last_uses
from .flow import Flow
from .recorder import ForwardTape, Modes, TorchCall, Value, leaves_of


class _Box:
    """Hides tensors from the executor, which would hand over copies or aliases."""

    def __init__(self, content: Any) -> None:
        self.content = content


class _Port(NamedTuple):
    value: Value
    is_boxed: bool

    def pick(self, values: dict[Value, Tensor]) -> Any:
        return _Box(values[self.value]) if self.is_boxed else values[self.value]


class Partition:
    """One task. It takes a tensor for each port, and returns the values that others need."""

    def __init__(self, device: torch.device | None, lane: int, modes: Modes) -> None:
        self.device, self.lane, self._modes = device, lane, modes
        self.needs: dict[int, None] = {}
        self.ports: dict[_Port, None] = {}
        self.exports: set[Value] = set()
        self.operations: list[TorchCall] = []
        self._steps: list[tuple[TorchCall, list[_Port | Value], bool]] = []

    def add(self, operation: TorchCall, sources: list[_Port | Value], *, copies: bool) -> None:
        self.operations.append(operation)
        self._steps.append((operation, sources, copies))
        self.ports.update({source: None for source in sources if isinstance(source, _Port)})

    @property
    def traits(self) -> Traits:
        """Hooks and compiled code are not part of a program."""
        layers = {operation.scope[-1] for operation in self.operations if operation.scope}
        return Traits(has_rnn_dropout=any(map(has_rnn_dropout, layers)))

    def seal(self) -> None:
        uses = [(*sources, *operation.results) for operation, sources, _ in self._steps]
        self._spent = last_uses(uses, self.exports)

    def __call__(self, held: _Box, *given: Any) -> dict[Value, Tensor]:
        known: dict[Any, Tensor] = dict(zip(self.ports, map(_unboxed, given), strict=True))
        for (operation, sources, copies), spent in zip(self._steps, self._spent, strict=True):
            made = self._run(operation, [_fetch(known, held, source) for source in sources], copies)
            known.update(zip(operation.results, made, strict=True))
            del made
            for key in spent:
                known.pop(key, None)
        return {value: known[value] for value in self.exports}

    def _run(self, operation: TorchCall, tensors: list[Tensor], copies: bool) -> list[Tensor]:
        args, kwargs = _filled(operation.call, iter(tensors))
        try:
            with _switched(self._modes, operation.modes):
                result = operation.function(*args, **kwargs)
                result = result.clone() if copies and result is tensors[0] else result
        except BaseException as error:
            blame.add_note(error, f"Raised by {operation.name}{operation.line}.")
            raise
        return [leaf for leaf in trees.leaves(result) if isinstance(leaf, Tensor)]


def _fetch(known: dict[Any, Tensor], held: _Box, source: _Port | Value) -> Tensor:
    return known[source] if source in known else held.content[source]


def _filled(template: Any, tensors: Iterator[Tensor]) -> Any:
    def fill(leaf: Any) -> Any:
        return next(tensors) if isinstance(leaf, Value) else leaf

    return trees.map_leaves(fill, template, (Value,), always_copy=True)


def _unboxed(given: Any) -> Tensor:
    if not isinstance(given, _Box):
        return given
    if is_accelerator(device := given.content.device):
        # Or the stream that made it could reuse its memory while this one reads it.
        streams.record_use(given.content, torch.accelerator.current_stream(device.index))
    return given.content


@contextmanager
def _switched(around: Modes, wanted: Modes) -> Iterator[None]:
    with ExitStack() as stack:
        if wanted != around:
            stack.enter_context(torch.set_grad_enabled(wanted.grad))
            for kind, is_on, dtype in set(wanted.autocast) - set(around.autocast):
                stack.enter_context(torch.autocast(kind, dtype, is_on))
        yield


class _ModuleTensors:
    """Finds the tensors that a module has. A capture puts stand-ins in its parameters' places."""

    def __init__(self, module: nn.Module, record: ForwardTape) -> None:
        places = {
            id(parameter): (own._parameters, name)
            for own in module.modules()
            for name, parameter in own._parameters.items()
        }
        used = [value for operation in record.operations for value in operation.reads]
        self._places = {
            value: places.get(id(value.held), ({}, ""))
            for value in (*used, *leaves_of(record.result))
            if isinstance(value, Value) and value.held is not None
        }
        written = {memory for operation in record.operations for memory in operation.writes}
        read = {value for value in used if value.held is not None and value.memory not in written}
        self._trained = {value for value in read if is_accelerator(value.device)}

    def __call__(self) -> _Box:
        found: dict[Value, Any] = {
            value: table.get(name, value.held) for value, (table, name) in self._places.items()
        }
        # The forward runs on the caller's stream, and has tied the weights' gradients to it. A view
        # that is taken there leads them back to it. In a capture, the weights are untied.
        if torch.is_grad_enabled() and not streams.is_capturing():
            trained = [value for value in self._trained if found[value].requires_grad]
            found |= {value: found[value].view_as(found[value]) for value in trained}
        return _Box(found)


class ForkedProgram:
    def __init__(
        self, module: nn.Module, record: ForwardTape, flow: Flow, strategy: Strategy
    ) -> None:
        self._inputs, self._flow, self._held = record.inputs, flow, _ModuleTensors(module, record)
        self._returned = [leaf for leaf in leaves_of(record.result) if isinstance(leaf, Value)]
        self.partitions: list[Partition] = []
        self._owners: list[int] = []  # For each operation, its partition.
        self._cut(record)

        last = Partition(None, 0, record.modes)
        sources = [self._source(last, v, boxed=v.memory in flow.mutable) for v in self._returned]
        last.ports = dict.fromkeys(source for source in sources if isinstance(source, _Port))
        self._collect = partial(_collect, record.result, list(last.ports), sources)
        for partition in self.partitions:
            partition.seal()
        self._all = [*self.partitions, last]
        self._plan, self._effects = self._make_plan(strategy), SideEffects(is_new=False)

    def _cut(self, record: ForwardTape) -> None:
        """A partition ends where another lane needs it, and where it needs another lane."""
        flow, returned = self._flow, {value.memory for value in self._returned}
        lanes = list(zip(flow.devices, flow.lanes(flow.devices), strict=True))
        awaited = {n for i, needs in enumerate(flow.needs) for n in needs if lanes[n] != lanes[i]}
        for index, operation in enumerate(record.operations):
            waits = any(lanes[need] != lanes[index] for need in flow.needs[index])
            if not index or waits or index - 1 in awaited or lanes[index - 1] != lanes[index]:
                self.partitions.append(Partition(*lanes[index], record.modes))
            partition, is_move = self.partitions[-1], index in flow.moves
            self._owners.append(len(self.partitions) - 1)
            earlier = {self._owners[need] for need in flow.needs[index]} - {self._owners[-1]}
            partition.needs.update(dict.fromkeys(sorted(earlier)))
            sources = []
            for position, value in enumerate(operation.reads):
                stays = value.device != partition.device and not (is_move and position == 0)
                is_boxed = stays or value.memory in flow.mutable
                sources.append(self._source(partition, value, boxed=is_boxed))
            # Moves of one value share one copy, unless that is written to or given away.
            memory = operation.results[0].memory if is_move else None
            partition.add(operation, sources, copies=memory in flow.mutable or memory in returned)

    def _source(self, partition: Partition, value: Value, *, boxed: bool) -> _Port | Value:
        owner = None if value.maker is None else self._owners[value.maker]
        if value.held is not None or (owner is not None and self.partitions[owner] is partition):
            return value
        if owner is not None:
            self.partitions[owner].exports.add(value)
            partition.needs[owner] = None
        return _Port(value, boxed)

    def _make_plan(self, strategy: Strategy) -> Plan:
        chains = self.partitions
        placements = tuple(BranchPlacement("", c.device, True, None, c.traits) for c in chains)
        layout = Layout(placements, (), "threads" if strategy == "threads" else "streams")
        plan = layout.plan(chains, [tuple(own.needs) for own in chains], [c.lane for c in chains])
        collect = Task(self._collect, None, None, needs=tuple(self._all[-1].needs))
        may_thread = replace(layout, strategy=strategy).may_thread
        return Plan((*plan.tasks, collect), (len(chains),), layout.host, False, may_thread)

    @property
    def depth(self) -> Depth | None:
        return self._effects.depth

    def __call__(self, tensors: Sequence[Tensor]) -> Any:
        """``tensors`` are the call's distinct ones, in order."""
        given, held = dict(zip(self._inputs, tensors, strict=True)), self._held()

        def argument(port: _Port) -> Any:
            maker = port.value.maker
            return port.pick(given) if maker is None else Result(self._owners[maker], port.pick)

        calls: list[Call] = [((held, *map(argument, own.ports)), {}) for own in self._all]
        return execute(self._plan, calls, self._effects, home=None)[0]


def _collect(template: Any, ports: list[_Port], sources: list[Any], held: _Box, *given: Any) -> Any:
    known = dict(zip(ports, map(_unboxed, given), strict=True))
    return _filled(template, (_fetch(known, held, source) for source in sources))
