"""Observe a function, capture it as CUDA graphs, and replay it for as long as that is exact."""

import abc
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from ..core import objects, trees
from ..core.dispatch.compiled import saying_captured
from ..core.dispatch.memory import address_of
from ..core.dispatch.ops import HostWait
from ..core.dispatch.tracer import on_this_thread
from ..core.each import Call
from ..core.placement import memory_of
from ..core.reasons import Cause, FallbackReason, Unreplayable, why_draws_differ
from ..core.runtime.generators import AllGenerators, generator_states
from ..core.switches import is_on, logger
from .cache import Action, Entry, RecordingCache
from .graphs.graph import free_failed_capture
from .guards import keys
from .guards.guards import Guards
from .life_cycle import LifeCycle, Request
from .paths import NoPath, Outdated, Paths, Replayable
from .trace.signature import Read, Trace

_MOST_CHANGED_SIZES = 2
# With this many bytes of arguments for each multiprocessor, a kernel takes longer than its launch.
_LARGE_OPERATION = 186 * 2**10
# A capture that fails for these may work once an eager call has taken the same path.
_NEED_THE_PATH = Cause.RECOMPILES, Cause.CHECKPOINTED_CHANGE
_Request = Request[Call, Paths]


class Replayer(LifeCycle[Call, Paths]):
    """Runs a function, from a recording whenever that gives the same results."""

    captures = True

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(RecordingCache())
        self.function, self.cache.takes_many = function, None
        self.is_stopped = not is_on("replay")  # With no fallback reason, so that nobody warns.

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.run((args, kwargs))

    @abc.abstractmethod
    def trace(self, call: Call, inputs: list[Tensor]) -> tuple[Any, Trace]:
        """Run the function eagerly, under an ``Observer``."""

    @abc.abstractmethod
    def capture(self, call: Call, inputs: list[Tensor], guards: Guards, trace: Trace) -> Replayable:
        """Capture the function. Raise ``Unreplayable``, with nothing changed, if that fails."""

    def run_with_new_state(self, call: Call) -> Any:
        """Run the function eagerly, on the first call after its guarded state has changed."""
        return self.function(*call[0], **call[1])

    def describe_call(self, call: Call) -> tuple[Hashable, list[Tensor]]:
        return keys.describe_call(call)

    def is_worth_many_recordings(self, trace: Trace) -> bool:
        """Tell whether the traced work gains enough from replay to be recorded for many shapes."""
        return True

    def other_state(self) -> Hashable:
        """Return a key for what a recording depends on beside arguments, modes and guards."""
        return None

    @property
    def recordings(self) -> int:
        return len(self.cache.recorded)

    @property
    def is_small(self) -> bool:
        return self.cache.takes_many is False

    @property
    def is_scattered(self) -> bool:
        """Whether the function has too few operations and too many shapes for replay to pay."""
        is_idle = (self.unsettled and not self.cache.is_closed) or not self.recordings
        return is_idle and self.is_small and self.cache.sees_many_kinds

    @property
    def is_futile(self) -> bool:
        """Whether calls like the latest cannot be expected to gain from replay."""
        is_costly = any(why.cause is Cause.DIFFERENTIATED_TWICE for why in self.fallback_reasons)
        return self.is_stopped or self.is_scattered or is_costly

    def state(self) -> tuple[str, FallbackReason | None]:
        """Return "eager", "warm-up" or "replay" for reports, and the reason if it is "eager"."""
        if self.fallback_reasons:
            return "eager", self.fallback_reasons[0]
        if self.is_stopped:
            return "eager", Cause.SWITCHED_OFF("replay")
        if self.cache.is_closed:
            return ("replay", None) if self.recordings else ("eager", Cause.STOPPED())
        if self.unsettled or self.is_scattered:
            return "eager", Cause.UNSETTLED()
        return "replay" if self.recordings else "warm-up", None

    def run_plainly(self, call: Call) -> Any:
        return self.function(*call[0], **call[1])

    def look_up(self, call: Call) -> _Request | None:
        arguments, tensors = self.describe_call(call)
        if (guards := self.find_guards()) is None:
            return None
        kind = arguments, keys.current_modes(), self.other_state()
        request = self.decide(call, kind, tensors, guards)
        may_write = request.entry.writes_inputs and request.action is not Action.PLAIN
        if may_write and _overlap(tensors, guards):
            how = ", and arguments share memory with other tensors"
            raise Unreplayable(Cause.WRITES_ARGUMENT(how, general=True))
        return request

    def warm_up(self, request: _Request) -> Any:
        call, tensors, guards, key, entry, _ = request
        if self.cache.is_closed:
            return self._run_unrecorded(call)
        needs_grad, versions = [tensor.requires_grad for tensor in tensors], _versions(tensors)
        is_new = self.guards_cache.misses and not entry.fallback_reasons
        result = self.run_with_new_state(call) if is_new else self.run_plainly(call)
        entry.writes_inputs |= versions != _versions(tensors)
        if entry.calls == 1 and needs_grad != [tensor.requires_grad for tensor in tensors]:
            self.block(key, [Cause.CHANGES_ARGUMENTS()])
        if is_new:
            self.changed_itself(guards)
        return result

    def _count_miss(self, entry: Entry[Paths], read: Read, *, is_new: bool = True) -> None:
        if not entry.count_miss(read, is_new=is_new):
            self.stop([_unsteady(read)])

    def replay(self, request: _Request, recording: Paths) -> Any:
        if not recording.recordings:  # Its first capture has yet to be confirmed.
            is_closed = self.cache.is_closed
            return self._run_unrecorded(request.call) if is_closed else self.record(request)
        call, tensors, _, key, entry, _ = request
        is_common = False
        try:
            result = recording.replay(call, tensors)
        except NoPath as miss:
            self.count_replay()
            if miss.read is not None:
                self._count_miss(entry, miss.read, is_new=miss.is_new)
            is_common = miss.is_common and not self.is_stopped
        except Unreplayable as error:
            self.block(key, [error.fallback_reason])
        except Outdated:
            self.cache.forget(lambda other: other == key)
        else:
            entry.count_hit()
            self.count_replay()
            return result
        if is_common and self.cache.spend():
            return self.record(request, is_new_path=True)
        return self._run_unrecorded(call)

    def _run_unrecorded(self, call: Call) -> Any:
        with keys.eagerly():  # Static modules inside would see nothing but the odd calls.
            return self.run_plainly(call)

    def observe(self, request: _Request) -> Any:
        entry = request.entry
        result = self._observe(request)
        trace, is_due = entry.trace, entry.fusion.is_fusing is None and entry.observations > 1
        if is_due and trace and entry.fusion.settle(may_fuse=not trace.differentiates_twice):
            # One more call loads the batched kernels, and shows what a capture will run.
            entry.observations, entry.trace = 1, None
            self.cache.earn(1)
        return result

    def _observe(self, request: _Request) -> Any:
        entry = request.entry
        result, trace = self.run_on_copies(request, self.trace)
        self.cache.takes_many = self.is_worth_many_recordings(trace)
        if not self.passes(request, trace.fallback_reasons):
            return result
        trace.uses_host |= request.guards.has_cpu_tensors
        if _would_only_lose(trace, request):
            self.block(request.key, [Cause.FILLS_GPU(general=True)])
        elif entry.trace is not None and (difference := trace.difference_from(entry.trace)):
            self.stop([difference])
        elif entry.trace is not None and (routing := _routing(trace, entry.trace)):
            self.stop(routing)
        else:
            if entry.trace is not None and (read := trace.departure_from(entry.trace)):
                self._count_miss(entry, read)
            entry.trace = trace
            entry.observations = entry.observations + 1 if entry.is_proven else 1
        return result

    def run_on_copies(
        self, request: _Request, watch: Callable[[Call, list[Tensor]], tuple[Any, Trace]]
    ) -> tuple[Any, Trace]:
        """Trace the call on clones of its inputs, as a recording runs, and copy back any writes."""
        call, tensors, guards, _, entry, _ = request
        copies = keys.clones_of(tensors)
        on_copies = trees.Substitution(call, dict(zip(map(id, tensors), copies, strict=True)))
        form = self.describe_call(on_copies.tree)[0]
        slots = trees.Slots(call), trees.Slots(on_copies.tree)
        devices = entry.trace.devices if entry.trace else {tensor.device for tensor in tensors}
        start = generator_states(devices)
        with on_this_thread(), entry.fusion.active(), guards.watching(call):
            result, trace = watch(on_copies.tree, copies)
        trace.generators = start, generator_states(devices)
        if entry.trace and (reason := _why_not_repeatable(trace, entry.trace, is_eager=True)):
            trace.fallback_reasons.append(reason)
        if on_copies.write_back() or not self._has_form(on_copies.tree, form):
            trace.fallback_reasons.append(Cause.CHANGES_ARGUMENTS())
        for places in slots:
            places.assign(trace.replaced)
        result = on_copies.with_originals(result)
        trace.replaced = {}
        if not trace.written.keys().isdisjoint(map(address_of, tensors)):
            trace.fallback_reasons.append(Cause.WRITES_ARGUMENT(" under another name"))
        for index in trace.written_inputs.intersection(range(len(tensors))):
            tensors[index].copy_(copies[index])
            entry.writes_inputs = True
        return result, trace

    def _has_form(self, call: Call, form: Hashable) -> bool:
        try:
            return self.describe_call(call)[0] == form
        except Unreplayable:
            return False

    def record(self, request: _Request, *, is_new_path: bool = False) -> Any:
        """Capture and run the call, to get a first recording, add a path or confirm a capture."""
        call, tensors, _, key, entry, _ = request
        recording, generators = None, AllGenerators(())
        is_hidden = hides_capture(entry.trace, request)
        try:
            recording = self.capture_and_check(request)
        except Unreplayable as error:
            reason = error.fallback_reason
        if recording is None and reason.cause in _NEED_THE_PATH and not entry.has_pretended:
            entry.has_pretended = True
            generators.restore()
            with saying_captured(True):
                result, trace = self.run_on_copies(request, self.trace)
            if entry.trace is not None:
                entry.trace.checkpointed = trace.checkpointed
            return result
        entry.has_pretended = False
        if recording is None:
            if is_hidden:
                entry.shows_capture = True  # The code may then avoid what has failed.
            elif not is_new_path:  # Or else the other paths still hold.
                is_lasting = reason.lasting or entry.recording is not None
                self.block(key, [reason._replace(lasting=is_lasting)])
            free_failed_capture(reason)
            generators.restore()  # The call is about to be made again.
            return self.run_plainly(call)
        if not self.fallback_reasons:
            self.count_replay()
        # Whatever the recording differs in, it is what the function did on this call.
        return recording(call, tensors)

    def capture_and_check(self, request: _Request) -> Replayable:
        """Capture the call, and keep that recording if it agrees with the earlier calls."""
        call, tensors, guards, key, entry, _ = request
        assert entry.trace is not None
        start = generator_states(())
        is_hidden = hides_capture(entry.trace, request)
        hiding = saying_captured(False) if is_hidden else nullcontext()
        with hiding, entry.fusion.active(), guards.watching():
            recording = self.capture(call, tensors, guards, entry.trace)
        recording.trace.hides_capture = is_hidden
        entry.writes_inputs |= any(i < len(tensors) for i in recording.trace.written_inputs)
        entry.trace.uses_host |= recording.trace.uses_host  # The next capture looks more closely.
        recording.trace.generators = start, generator_states(())
        if guards in self.guards_cache.kept and not self.changed_itself(guards, fatal=True):
            is_unproven = self.learns_more(guards)
            if entry.recording is None:
                self._keep_first(key, entry, recording, is_unproven=is_unproven)
            else:
                self._compare(entry, recording, is_unproven=is_unproven)
        return recording

    def _keep_first(
        self, key: Hashable, entry: Entry[Paths], recording: Replayable, *, is_unproven: bool
    ) -> None:
        """Compare a kind's first capture with its eager calls, and keep it unless they clash."""
        trace, eager = recording.trace, entry.trace
        assert eager is not None
        if trace.escapes:
            self.block(key, trace.escapes)
            return
        if trace.has_operations_of(eager) and (difference := trace.difference_from(eager)):
            self.stop([difference])
            return
        # Code may take another path under a capture. Then only a second capture can confirm it.
        paths = Paths()
        is_repeat = trace.repeats(eager) and not _why_not_repeatable(trace, eager, is_eager=False)
        (paths.confirm if is_repeat and not is_unproven else paths.propose)(recording)
        self.keep(key, paths)  # Only now, so that Ctrl-C leaves no empty one behind.
        if read := trace.departure_from(eager):
            self._count_miss(entry, read)

    def _compare(self, entry: Entry[Paths], fresh: Replayable, *, is_unproven: bool) -> None:
        """Compare a new capture with the kind's earlier ones, to confirm one or to add a path."""
        paths, trace = entry.recording, fresh.trace
        assert paths is not None
        known = [*paths.recordings, *paths.candidates]
        for held in known:
            if difference := trace.difference_from(held.trace):
                self.stop([difference])
                return
        twin = next((held for held in known if trace.repeats(held.trace)), None)
        if twin is None or is_unproven:
            if not trace.escapes:
                paths.propose(fresh)
            if not paths.recordings and (read := trace.departure_from(known[0].trace)):
                self._count_miss(entry, read)
        elif twin in paths.recordings:  # The twin's memory is busy.
            paths.confirm(fresh)
        else:
            escape = trace.escapes[0] if trace.escapes else None
            if reason := escape or _why_not_repeatable(trace, twin.trace, is_eager=False):
                self.stop([reason._replace(branch=None, lasting=True)])
            else:
                paths.confirm(twin)
                fresh.check_against(twin)


def asks_about_capture(guards: Guards) -> bool:
    codes = (function.code for function in guards.reads.users_code.values())
    return any("is_current_stream_capturing" in code.co_names for code in codes)


def hides_capture(eager: Trace | None, request: _Request) -> bool:
    """Tell whether code that asks about a capture is told that there is none.

    It then keeps the loop's shortcuts. That is safe where all its eager work is plain torch.
    """
    guards = request.guards
    if eager is None or eager.uses_host or guards.reads.leaves_torch:
        return False
    return not request.entry.shows_capture and asks_about_capture(guards)


def _would_only_lose(trace: Trace, request: _Request) -> bool:
    """Tell whether the GPU sets the pace, and the code may do other work under a capture.

    Such code gives up its looks at the data there, and with them the shortcuts that they allow.
    """
    size = trace.mean_size
    logger.debug("observed %d operations, of %.1f MiB on average", len(trace.sizes), size / 2**20)
    if hides_capture(trace, request) or not asks_about_capture(request.guards):
        return False
    gpus = [torch.cuda.get_device_properties(d) for d in trace.devices if d.type == "cuda"]
    return size > _LARGE_OPERATION * min((gpu.multi_processor_count for gpu in gpus), default=1)


def _unsteady(read: Read) -> FallbackReason:
    return Cause.UNSTEADY_READ(read.where, branch=read.branch, lasting=True)


def _routing(trace: Trace, earlier: Trace) -> list[FallbackReason]:
    """Return a fallback reason for each branch in which several data-dependent sizes changed."""
    sizes: dict[str | None, list[Read]] = {}
    for read in trace.departures_from(earlier):
        if read.wait is HostWait.SIZE:
            sizes.setdefault(read.branch, []).append(read)
    return [_unsteady(reads[0]) for reads in sizes.values() if len(reads) > _MOST_CHANGED_SIZES]


def _why_not_repeatable(trace: Trace, earlier: Trace, *, is_eager: bool) -> FallbackReason | None:
    """Return a fallback reason if two calls return one object, or their RNG use is unrepeatable."""
    kept = {id(alive) for reference in earlier.result_objects if (alive := reference()) is not None}
    for reference in trace.result_objects:
        if id(reference()) in kept:
            return Cause.KEPT_RESULT(type(reference()).__name__)
    # A capture does not move a GPU's generator, so only the host's tell anything then.
    draws = trace.draws and earlier.draws if is_eager else trace.draws_on_cpu
    return why_draws_differ(earlier.generators, trace.generators, draws=draws)


def _versions(tensors: list[Tensor]) -> list[int | None]:
    return list(map(objects.writes_to, tensors))


def _overlap(tensors: list[Tensor], guards: Guards) -> bool:
    """Tell whether the tensors share memory with each other or with a guarded tensor."""
    memory = set(map(memory_of, tensors))
    return len(memory) < len(tensors) or not memory.isdisjoint(map(memory_of, guards.tensors))
