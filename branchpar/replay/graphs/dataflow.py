"""During a capture, give each operation a stream from the memory that it reads and writes.

The code still sees its own current stream. That stream waits for every operation issued under it,
which adds no kernel to the graph. So the code's own forks and joins keep their meaning, and at any
point the rest of a capture can go on as a plain one.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...core import internals
from ...core.dispatch.compiled import CompiledOp
from ...core.dispatch.memory import span_of
from ...core.dispatch.ops import FILLS, Op, tensors_among
from ...core.placement import is_plain
from ...core.runtime import streams
from ...core.summary import StreamUse
from .accesses import LatestAccesses
from .workspace import Workspace

# Times are estimates, in the unit of one small kernel.
_BYTES_A_UNIT = 4 * 2**20
_SLACK = 2  # A stream counts as idle this long after its last operation.
_LONG_DONE = 12
# An operation on this much fills the GPU. Each stream caches memory, so those stay on one.
_LARGE = 32 * 2**20
_WORTH_A_WAIT = 2**18  # Smaller blocks are held until their readers have been waited for anyway.
_MOST_OPERATIONS = 20_000


class _Node(NamedTuple):
    """A captured operation. ``clock`` counts, for each lane, the operations that precede it."""

    lane: "_Lane"
    clock: dict["_Lane", int]
    end: float
    event: torch.Event

    def precedes(self, clock: dict["_Lane", int]) -> bool:
        return clock.get(self.lane, 0) >= self.clock[self.lane]


@dataclass(eq=False)
class _Lane:
    """A stream during a capture, with the operations it has waited for and its estimated end time.

    Attributes:
        held: By the lane that uses them, blocks of this lane's memory. The allocator would give
            such a block to this lane's next operation, while the other may still be using it.
    """

    stream: torch.Stream
    clock: dict["_Lane", int] = field(default_factory=dict)
    end: float = 0.0
    last: _Node | None = None
    held: dict["_Lane", deque[tuple[_Node, torch.UntypedStorage]]] = field(default_factory=dict)

    def wait_for(self, node: _Node) -> None:
        if not node.precedes(self.clock):
            self.stream.wait_event(node.event)
            self.clock = self.clock | {
                k: max(n, self.clock.get(k, 0)) for k, n in node.clock.items()
            }
            self.end = max(self.end, node.end)

    def release(self) -> None:
        """Drop the held memory blocks whose users finish before this lane's next operation."""
        for queue in self.held.values():
            done = (pair for pair in reversed(queue) if pair[0].end + _LONG_DONE <= self.end)
            for node, storage in done:
                if storage.nbytes() >= _WORTH_A_WAIT and internals.is_only_reference(storage):
                    self.wait_for(node)  # Then the block can go, and no new one is needed.
                    break
            while queue and queue[0][0].precedes(self.clock):
                queue.popleft()


class DataFlow:
    """Runs each traced operation on a stream that waits only for the operations it depends on.

    Args:
        keeps_to_prepared: Whether to use only streams that have their cuBLAS workspaces already.
    """

    def __init__(self, workspace: Workspace, *, keeps_to_prepared: bool) -> None:
        self._workspace, self._keeps_to_prepared = workspace, keeps_to_prepared
        self._homes: dict[int, torch.Stream] = {}  # By address, the stream that allocated it.
        self._segment: Any = None
        self._began: Any = None
        self._lanes: dict[torch.Stream, _Lane] = {}
        self._products: defaultdict[torch.Stream, float] = defaultdict(float)
        # By device, its latest copy to another. Beside large kernels it would get its turn late,
        # while the other device idles, so in a narrow graph later operations wait for it.
        self._sent: dict[torch.device, _Node] = {}
        self._most_streams = 0
        self._barrier: str | None = None

    @property
    def stream_use(self) -> StreamUse:
        return StreamUse(self._most_streams, self._barrier, self._workspace.why_plain)

    def start(self, segment: Any) -> None:
        if self._workspace.why_plain is None:
            self._accesses = LatestAccesses[_Node]()
            self._began = self._workspace.streams[0].record_event()
            self._launches, self._operations = segment.launches(), 0
            self._segment = segment

    def stop(self, barrier: str | None = None) -> None:
        """Stop choosing streams for the rest of this graph. ``barrier`` names the cause."""
        self._segment, self._barrier = None, self._barrier or barrier

    def end_segment(self) -> None:
        """Forget a finished graph's operations and free their memory, as all precede the next."""
        self.stop()
        self._most_streams = max(self._most_streams, len(self._lanes))
        # Events that were left to the garbage collector would open a context on another device.
        for lane in self._lanes.values():
            lane.held, lane.last = {}, None
        self._lanes, self._sent, self._accesses, self._began = {}, {}, LatestAccesses(), None

    def on_op(self, op: Op) -> Any:
        if self._segment is None or op.info.is_view:
            return op.run()
        if not (op.accelerators or op.info.has_unknown_effects):
            return op.run()
        # A copy between devices takes a stream on each.
        devices = op.devices or [self._workspace.device]
        currents = [torch.accelerator.current_stream(device.index) for device in devices]
        if barrier := self._why_not(op, currents):
            self.stop(barrier)
            return op.run()

        written = [tensor for _, tensor in op.written]
        # So a backward, which starts from ones like the loss, need not wait for the loss.
        tensors = list(filter(self._has_memory, written if op.name in FILLS else op.tensors))
        needs = [node for tensor in tensors for node in self._accesses.before_read(span_of(tensor))]
        for tensor in filter(self._has_memory, written):
            needs += self._accesses.before_write(span_of(tensor))
        needs += filter(None, [self._sent.get(devices[0])])
        needs = sorted({id(node): node for node in needs}.values(), key=lambda node: -node.end)
        sizes = [tensor.nbytes for tensor in tensors]
        choices = list(map(self._workspace.copy_streams, currents)) if devices[1:] else []
        # One large argument says nothing about the many kernels of compiled code.
        largest = 0 if isinstance(op, CompiledOp) else max(sizes, default=0)
        is_large = self._workspace.is_narrow or largest >= _LARGE
        choices = choices or [self._candidates(currents[0], op, is_large=is_large)]
        lanes = [self._choose(candidates, needs) for candidates in choices]
        for lane in lanes:
            for node in needs:
                lane.wait_for(node)  # Or it could overtake a writer, or a reader, of its memory.
            lane.release()

        storages = {tensor.untyped_storage().data_ptr(): tensor for tensor in tensors}
        try:
            with streams.on_streams(*(lane.stream for lane in lanes)):
                result = op.run()
        finally:
            # One node stands for all devices, or a reader could overtake the others' kernels.
            for lane, current in zip(lanes[:-1], currents, strict=False):
                lanes[-1].wait_for(self._add_node(lane, current, sum(sizes)))
            node = self._add_node(lanes[-1], currents[-1], sum(sizes))
        if devices[1:] and self._workspace.is_narrow:
            self._sent[devices[0]] = node
        homes = {device: lane.stream for device, lane in zip(devices, lanes, strict=True)}
        self._note(node, tensors, [*written, *tensors_among([result])], storages.keys(), homes)
        if any(at != tensor.untyped_storage().data_ptr() for at, tensor in storages.items()):
            self.stop(f"{op.label}, which resizes a tensor")
        return result

    def _has_memory(self, tensor: Tensor) -> bool:
        return tensor.device in self._workspace.devices and is_plain(tensor) and tensor.numel() > 0

    def _why_not(self, op: Op, currents: list[torch.Stream]) -> str | None:
        self._operations += 1
        if min(launches := self._segment.launches(), self._launches) < 0:
            return "a failed query of the driver"  # A kernel that no mode sees would go unnoticed.
        if launches != self._launches:
            return "a kernel that is none of torch's operations"
        if not all(stream in self._workspace.stream_pool.acquired for stream in currents):
            return "an operation on a stream of the code's own"
        if self._operations > _MOST_OPERATIONS:
            return f"{_MOST_OPERATIONS:,} operations"
        is_odd = any(
            not is_plain(tensor) and not internals.is_symbolic_zero(tensor) for tensor in op.tensors
        )
        return op.label if op.info.has_unknown_effects or is_odd else None

    def _candidates(self, current: torch.Stream, op: Op, *, is_large: bool) -> list[torch.Stream]:
        if self._keeps_to_prepared:
            candidates = self._workspace.prepared_streams(current)
        else:
            # A batch of products comes nearer to filling the GPU, and so counts half.
            self._products[current] += op.info.products / (2 if "bmm" in op.name else 1)
            how = {"for_products": op.info.products > 0}
            candidates = self._workspace.side_streams(current, self._products[current], **how)
        return candidates[-1:] if is_large else candidates

    def _choose(self, candidates: list[torch.Stream], needs: list[_Node]) -> _Lane:
        """Choose an op's stream: the best that adds no wait, a new one, or the least busy."""
        used = [self._lanes[stream] for stream in candidates if stream in self._lanes]
        ready = needs[0].end if needs else 0.0
        free = [
            lane
            for lane in used
            if lane.last is None
            or lane.end + _SLACK <= ready
            or any(lane.last.precedes(node.clock) for node in needs)
        ]
        if free:
            return max(free, key=lambda lane: lane.end)
        if len(used) == len(candidates):
            return min(used, key=lambda lane: lane.end)
        return self._lane_of(next(stream for stream in candidates if stream not in self._lanes))

    def _lane_of(self, stream: torch.Stream) -> _Lane:
        if stream not in self._lanes:
            stream.wait_event(self._began)  # This takes it into the capture.
            self._lanes[stream] = _Lane(stream)
        return self._lanes[stream]

    def _add_node(self, lane: _Lane, current: torch.Stream, size: int) -> _Node:
        before, self._launches = self._launches, self._segment.launches()
        lane.end += self._launches - before + size / _BYTES_A_UNIT
        lane.clock = lane.clock | {lane: lane.clock.get(lane, 0) + 1}
        lane.last = _Node(lane, lane.clock, lane.end, lane.stream.record_event())
        if lane.stream != current:
            current.wait_event(lane.last.event)  # Or work that no mode sees could overtake it.
        return lane.last

    def _note(
        self,
        node: _Node,
        read: list[Tensor],
        written: list[Tensor],
        known: Iterable[int],
        homes: Mapping[torch.device, torch.Stream],
    ) -> None:
        lane, known = node.lane, set(known)
        for tensor in read:
            self._accesses.read(span_of(tensor), node, lane)
            storage = tensor.untyped_storage()
            home = self._homes.get(storage.data_ptr(), lane.stream)
            if home != lane.stream:
                self._lane_of(home).held.setdefault(lane, deque()).append((node, storage))
        for tensor in filter(self._has_memory, written):
            storage, span = tensor.untyped_storage(), span_of(tensor)
            if (address := storage.data_ptr()) not in known:
                self._homes[address] = homes[tensor.device]
                span = address, address + storage.nbytes()
            self._accesses.write(span, node)
