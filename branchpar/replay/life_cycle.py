"""Take each kind of call through its life cycle: warm up, observe, record, replay, or give up."""

import abc
import gc
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..core import internals
from ..core.reasons import Cause, FallbackReason, Unreplayable
from ..core.switches import logger
from .cache import Action, Entry, RecordingCache
from .graphs.workspace import pools_are_in_the_way
from .guards.cache import MOST_MISSES, GuardsCache
from .guards.guards import Guards

_Call = TypeVar("_Call")
_Recording = TypeVar("_Recording")
_NO_GUARDS = Guards()


class Request(NamedTuple, Generic[_Call, _Recording]):
    """One call, with its guards, its kind's cache entry and the action chosen for it."""

    call: _Call
    tensors: list[Tensor]
    guards: Guards
    key: tuple[Guards, Hashable]
    entry: Entry[_Recording]
    action: Action


class LifeCycle(abc.ABC, Generic[_Call, _Recording]):
    """Base class that runs, observes, records or replays each call. Subclasses define recordings.

    Attributes:
        fallback_reasons: Why the latest call could not be replayed.
        replaying: Whether the latest call had a recording.
        captures: Whether recording captures CUDA graphs, on whichever thread makes that call.
    """

    captures = False

    def __init__(self, cache: RecordingCache[_Recording]) -> None:
        self.cache, self.guards_cache = cache, GuardsCache(cache.forget, retry=MOST_MISSES**2)
        self.fallback_reasons: Sequence[FallbackReason] = ()
        self.replaying = self.is_stopped = False
        self._calls_without_replay = self._largest_call = 0

    def run(self, call: _Call) -> Any:
        """Run the call eagerly, observe it, record it or replay it, as the cache decides."""
        try:
            return self._run(call)
        except torch.OutOfMemoryError as error:
            # The call has done a part of its work, so only the caller can decide to make it again.
            if self.release_recordings():
                error.add_note("branchpar has now freed its recordings, so the call may fit.")
            raise

    def _run(self, call: _Call) -> Any:
        if self.is_stopped:
            return self.run_plainly(call)
        self.fallback_reasons, self.replaying = (), False
        self._calls_without_replay += 1
        try:
            request = self.look_up(call)
        except Unreplayable as error:
            self.fallback_reasons, request = [error.fallback_reason], None
        if request is None:
            return self.run_plainly(call)
        if request.action is Action.REPLAY:
            assert request.entry.recording is not None
            return self.replay(request, request.entry.recording)
        if self.captures and request.entry.is_new_thread() and request.action is Action.RECORD:
            # A thread's first use of cuBLAS or cuDNN creates a handle, which breaks a capture.
            return self.run_plainly(call)
        if request.action is Action.PLAIN:
            self.fallback_reasons = request.entry.fallback_reasons
            return self.warm_up(request)
        return self.observe(request) if request.action is Action.OBSERVE else self.record(request)

    # What a subclass does

    @abc.abstractmethod
    def look_up(self, call: _Call) -> Request[_Call, _Recording] | None:
        """Return the call's ``Request`` from ``decide``. None or ``Unreplayable`` means eager."""

    @abc.abstractmethod
    def run_plainly(self, call: _Call) -> Any:
        """Make the call eagerly, without observing it."""

    def warm_up(self, request: Request[_Call, _Recording]) -> Any:
        """Make a call that is not watched, such as the first of its kind."""
        return self.run_plainly(request.call)

    def observe(self, request: Request[_Call, _Recording]) -> Any:
        """Make the call eagerly, and watch whether it could be replayed."""
        return self.warm_up(request)

    @abc.abstractmethod
    def record(self, request: Request[_Call, _Recording]) -> Any:
        """Make the call, and keep a recording of it."""

    @abc.abstractmethod
    def replay(self, request: Request[_Call, _Recording], recording: _Recording) -> Any: ...

    def build_guards(self) -> Guards:
        return Guards()

    # What a subclass can call

    def decide(
        self, call: _Call, kind: Hashable, tensors: list[Tensor], guards: Guards = _NO_GUARDS
    ) -> Request[_Call, _Recording]:
        key = guards, kind
        request = Request(call, tensors, guards, key, *self.cache.decide(key))
        if request.entry.calls == 1:
            self._make_room_for(sum(tensor.nbytes for tensor in tensors))
        return request

    def _make_room_for(self, size: int) -> None:
        """Free the recordings if a call with larger arguments than ever may not fit beside them."""
        largest, self._largest_call = self._largest_call, max(size, self._largest_call)
        if size > largest > 0 and pools_are_in_the_way(size / largest):
            self.release_recordings()

    def release_recordings(self) -> bool:
        """Free all recordings, and tell whether there were any. Later ones have to find room."""
        caches = [cache for cache in self.all_caches() if cache.recorded]
        for cache in caches:
            logger.debug("%s frees its recordings, as memory is short", type(self).__name__)
            cache.forget(cache.recorded.__contains__)
        if caches:
            gc.collect()  # Their pools lie in reference cycles.
        return bool(caches)

    def all_caches(self) -> Iterable[RecordingCache[_Recording]]:
        return [self.cache]

    def find_guards(self) -> Guards | None:
        """Return the guards that hold, unless the modules cannot be replayed as they are."""
        refuse_global_hooks()
        guards = self.guards_cache.find(self.build_guards)
        restless = self.guards_cache.restless
        self.fallback_reasons = guards.fallback_reasons if guards else [*filter(None, [restless])]
        return None if self.fallback_reasons else guards

    def changed_itself(self, guards: Guards, *, fatal: bool = False) -> bool:
        """Tell whether a call changed guarded state. Stop replay if that keeps happening."""
        return self.guards_cache.changed_itself(guards, lambda why: self.stop([why]), fatal=fatal)

    def learns_more(self, guards: Guards) -> bool:
        """Extend the guards to the state that a watched call has used. They must still hold.

        Tell whether any of that state is new, as only another call can show it to be unwritten.
        """
        is_new = guards.extend()
        self.fallback_reasons = guards.fallback_reasons
        return is_new

    def passes(
        self, request: Request[_Call, _Recording], reasons: Sequence[FallbackReason]
    ) -> bool:
        """After an eager call, guard what it has used, and tell whether its kind may be recorded.

        ``reasons`` are the fallback reasons that the call has shown.
        """
        if request.guards not in self.guards_cache.kept or self.changed_itself(request.guards):
            return False
        if reasons:
            self.block(request.key, list(reasons))
            return False
        request.entry.is_proven = not self.learns_more(request.guards)
        return not self.fallback_reasons

    def count_replay(self) -> None:
        self.replaying, self._calls_without_replay = True, 0

    def block(self, key: Hashable, fallback_reasons: list[FallbackReason]) -> None:
        """Run this kind of call eagerly from now on, or every call if a reason is lasting."""
        self.fallback_reasons = fallback_reasons
        if any(fallback.lasting for fallback in fallback_reasons):
            self.stop(fallback_reasons)
        else:
            self._log("runs one kind of call eagerly", fallback_reasons)
            self.cache.block(key, fallback_reasons)

    def keep(self, key: Hashable, recording: _Recording) -> None:
        """Store the recording, so that this kind of call is replayed from now on."""
        logger.debug("%s has recorded a kind of call", type(self).__name__)
        self.cache.keep(key, recording)

    def _log(self, decision: str, reasons: Sequence[FallbackReason]) -> None:
        for reason in reasons:
            logger.debug("%s %s: %s", type(self).__name__, decision, reason)

    def stop(self, fallback_reasons: Sequence[FallbackReason]) -> None:
        """Run all calls eagerly from now on, and free the recordings."""
        self._log("runs eagerly from now on", () if self.is_stopped else fallback_reasons)
        self.fallback_reasons, self.is_stopped, self.replaying = fallback_reasons, True, False
        self.forget_guards()

    def forget_guards(self) -> None:
        self.guards_cache.keep_only([])

    @property
    def unsettled(self) -> bool:
        """Whether calls differ too often for any to be recorded."""
        return self._calls_without_replay > 2 * MOST_MISSES


def refuse_global_hooks() -> None:
    if internals.has_global_module_hooks():
        raise Unreplayable(Cause.GLOBAL_HOOK(general=True))
