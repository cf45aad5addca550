"""Capture and launch one CUDA graph. This is the only place where replay uses ``torch.cuda``."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from ...core import internals
from ...core.dispatch.modes import Tracer
from ...core.dispatch.ops import Op
from ...core.runtime import driver
from ...core.runtime.streams import generic, on_device, on_streams

# Destroying a graph would break a capture, and the garbage collector may do so at any time.
_capturing: list[torch.device] = []
_dead: list[Any] = []
# The seed in a capture whose checkpoints a later backward repeats. It marks a random state that was
# saved there, whose offset counts from the graph's start.
_CAPTURE_SEED = 0x6272616E63687061


class _GraphGenerator:
    """A private copy of a device's random generator state, for one CUDA graph.

    Graphs of one state share an offset tensor, which would race between replays on different
    streams, and a failed capture leaves its state unusable.
    """

    def __init__(self, device: torch.device, *, is_marked: bool) -> None:
        self.default = torch.cuda.default_generators[device.index]
        self.state = self.default.clone_state()
        if is_marked:
            self.state.manual_seed(_CAPTURE_SEED)
        self.users_state = self.default.graphsafe_get_state()

    def before_replay(self) -> None:
        """Copy the default generator's seed and offset into the graph's state."""
        self.state.manual_seed(self.default.initial_seed())
        self.state.set_offset(self.default.get_offset())

    def after_replay(self) -> None:
        """Advance the default generator past the replay's draws, as eager work would."""
        # Through the generator itself, this would have cuDNN seed its dropout state anew.
        self.default.graphsafe_get_state().set_offset(self.state.get_offset())


class Memory(NamedTuple):
    """A device's memory in bytes: allocated, reserved, peak allocated, and the usable limit."""

    allocated: int
    reserved: int
    peak: int
    limit: int


class CudaGraph:
    """Wraps a ``torch.cuda.CUDAGraph`` over one or more devices, whose capture can always end.

    It captures the first device's current stream and all that wait for it. Torch knows only of the
    first device, so the others' memory pools and generators are attached here.
    """

    def __init__(
        self, devices: Sequence[torch.device], pool: Any, *, draws: bool, marks_states: bool = False
    ) -> None:
        self.devices, (self._device, *self._others) = devices, devices
        self._pool = pool
        self.draws = draws  # It may be set until the capture ends.
        self._graph, self._is_empty = torch.cuda.CUDAGraph(), False
        self._generators = [_GraphGenerator(device, is_marked=marks_states) for device in devices]
        self._holds: list[internals.PoolHold] = []

    def __del__(self) -> None:
        if _capturing or torch.cuda.is_current_stream_capturing():  # Ours, or one of the user's.
            _dead.append(vars(self).copy())
        else:
            _dead.clear()

    @staticmethod
    def allocator() -> str:
        return torch.cuda.get_allocator_backend()

    @staticmethod
    def new_pool() -> Any:
        return torch.cuda.graph_pool_handle()

    @staticmethod
    def free_cached_memory() -> None:
        torch.cuda.empty_cache()  # During a capture, the allocator cannot free what it caches.

    @staticmethod
    def prepare_stream(device: torch.device) -> None:
        """Have cuBLAS and cuBLASLt allocate their workspaces for the current stream."""
        square = torch.empty(8, 8, device=device)
        torch.addmm(square[0], square, square @ square)

    @staticmethod
    def borrow(pool: Any, tensor: torch.Tensor) -> torch.Tensor:
        """Return an alias that leaves the tensor's memory free for later captures in the pool."""
        return internals.alias_without_ownership(tensor)

    @staticmethod
    def new_stream(device: torch.device, priority: int) -> torch.Stream:
        return generic(driver.new_stream(device, priority))

    @staticmethod
    def memory(device: torch.device) -> Memory:
        free, total = torch.cuda.mem_get_info(device)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
        stats = torch.cuda.memory_stats_as_nested_dict(device)
        allocated, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
        limit = min(allowed, free + reserved["current"])
        return Memory(allocated["current"], reserved["current"], allocated["peak"], limit)

    @staticmethod
    @contextmanager
    def as_in_replay(device: torch.device, rewind: Callable[[], None]) -> Iterator[bool]:
        """Yield whether the generator has a state from a capture, and if so draw as a replay did.

        ``rewind`` sets the generator to where that replay began.
        """
        generator = torch.cuda.default_generators[device.index].graphsafe_get_state()
        if generator.initial_seed() != _CAPTURE_SEED:
            yield False
            return
        place = generator.get_offset()
        rewind()
        start = generator.get_offset()
        try:
            generator.set_offset(start + place)
            yield True
        finally:
            place = generator.get_offset() - start
            generator.manual_seed(_CAPTURE_SEED).set_offset(place)

    def launches(self) -> int:
        """Return how many kernels have been captured, or -1 if the driver cannot tell."""
        count = driver.captured_nodes(self._origin)
        return -1 if count is None else count

    def begin(self) -> None:
        self._origin = torch.cuda.current_stream(self._device)
        try:
            for generator in self._generators:
                generator.default.graphsafe_set_state(generator.state)
            for device, generator in zip(self._others, self._generators[1:], strict=True):
                with on_device(device):  # Its seed and offset are kept on the current one.
                    self._graph.register_generator_state(generator.state)
            _capturing.append(self._device)
            # Other threads, such as a data loader's, may go on using the GPU.
            self._graph.capture_begin(self._pool, capture_error_mode="thread_local")
            self._holds.extend(internals.PoolHold(device, self._pool) for device in self._others)
        except BaseException:
            self._leave()
            raise

    def _leave(self) -> None:
        for hold in self._holds:
            hold.stop_allocating()
        for generator in self._generators:
            generator.default.graphsafe_set_state(generator.users_state)
        _capturing.clear()
        _dead.clear()

    def end(self, forks: Sequence[torch.Stream]) -> None:
        """Join the streams that took part, and end the capture. It is over even if this raises."""
        if not torch.cuda.is_current_stream_capturing():  # An interrupt has come between.
            return self._leave()
        origin = torch.accelerator.current_stream(self._device.index)
        try:
            try:
                for stream in forks:
                    with on_streams(stream):
                        took_part = torch.cuda.is_current_stream_capturing()
                    if took_part:  # Or the driver would refuse to end a capture with open forks.
                        origin.wait_stream(stream)
            finally:
                self._end_capture()
        finally:
            self._leave()
        # As a capture begins, torch resets the graph's random offsets on these streams. If that
        # ran late, the first replay would repeat the draws of offset 0.
        for device in self.devices if self.draws else ():
            torch.accelerator.current_stream(device.index).synchronize()

    def _end_capture(self) -> None:
        self._is_empty = self.launches() == 0
        if self._is_empty:  # Torch would warn the user of it.
            internals.launch_nothing()
        try:
            self._graph.capture_end()
        except RuntimeError:
            internals.abandon_pool(self._graph, self._device, self._pool)
            raise

    def replay(self) -> None:
        if self._is_empty:
            return
        if not self.draws:
            self._graph.replay()
            return
        for generator in self._generators:
            generator.before_replay()
        if self._others:
            # Not `traced_by`, which would wrap the compiler's functions on every replay.
            with internals.pushed(Tracer(self._fill_seed)):
                self._graph.replay()
        else:
            self._graph.replay()
        for generator in self._generators:
            generator.after_replay()

    def _fill_seed(self, op: Op) -> Any:
        """Run a fill with which torch sets a seed or an offset, and make the launch wait for it.

        A fill goes to its own device's current stream, which the launch would not wait for.
        """
        result, launching = op.run(), torch.accelerator.current_stream(self._device.index)
        for device in op.accelerators - {self._device}:
            launching.wait_stream(torch.accelerator.current_stream(device.index))
        return result
