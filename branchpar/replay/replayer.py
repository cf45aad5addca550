"""The life of work under the ``static`` promise: warm up, record, replay, and check."""

import abc
import random
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

from torch import Tensor

from .. import internals, trees
from ..each import Call
from ..observe import Observer
from ..runtime.habits import generator_states, memory_of
from ..trace import GLOBAL_HOOK, Obstacle, Trace, Unreplayable, address_of
from . import keys
from .cache import Action, Cache, Entry
from .graph import on_this_thread
from .guards import Snapshot
from .snapshots import MOST_MISSES, Snapshots

_CHANGES_ARGUMENTS = Obstacle(None, "it changes a container or a flag of its arguments")


class Outdated(Exception):
    """A recording no longer fits, but a new one may."""


class Replayable(Protocol):
    trace: Trace

    def is_ready(self) -> bool:
        """Tell whether it can be replayed now. May raise ``Outdated`` or ``Unreplayable``."""

    def recheck(self) -> None:
        """Check whatever an observed call of the function leaves out."""

    def __call__(self, tensors: list[Tensor]) -> Any: ...


class Replayer(abc.ABC):
    """Runs a function, from a recording whenever that gives the same results.

    Attributes:
        obstacles: Why the latest call could not be replayed.
        replaying: Whether the latest call had a recording.
        unsettled: Whether calls differ too often for any to be recorded.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.obstacles: Sequence[Obstacle] = ()
        self.replaying = False
        self._stopped = False
        self._cache = Cache()
        self._snapshots = Snapshots(retry=MOST_MISSES**2)
        self._calls_without_replay = 0

    @abc.abstractmethod
    def take_snapshot(self) -> Snapshot: ...

    @abc.abstractmethod
    def observe(self, call: Call, inputs: list[Tensor]) -> tuple[Any, Trace]:
        """Run the function eagerly, under an ``Observer``."""

    @abc.abstractmethod
    def record(
        self, call: Call, inputs: list[Tensor], snapshot: Snapshot, trace: Trace
    ) -> Replayable:
        """Capture the function. Raise ``Unreplayable``, with nothing changed, if that fails."""

    def run_with_new_state(self, call: Call) -> Any:
        """Make the first call after a change to the snapshot."""
        return self.function(*call[0], **call[1])

    def describe_call(self, call: Call) -> tuple[Hashable, list[Tensor]]:
        return keys.describe_call(call)

    def other_state(self) -> Hashable:
        """Return what else a recording depends on, beside arguments, modes and the snapshot."""
        return None

    @property
    def recordings(self) -> int:
        return len(self._cache.recorded)

    @property
    def has_run(self) -> bool:
        return self._cache.calls > 0

    @property
    def unsettled(self) -> bool:
        return self._calls_without_replay > 2 * MOST_MISSES

    def state(self) -> tuple[str, str | None]:
        """Return how it runs, for reports, and the reason if that is eagerly."""
        if self.obstacles:
            return "eager", self.obstacles[0].reason
        if self.unsettled:
            return "eager", "its shapes or settings change too often for a recording"
        return "replay" if self.recordings else "warm-up", None

    def stop(self, obstacles: Sequence[Obstacle]) -> None:
        """Run plainly from now on."""
        self.obstacles, self._stopped, self.replaying = obstacles, True, False
        self.forget_snapshots()

    def forget_snapshots(self) -> None:
        self._snapshots.kept.clear()
        self._cache.forget(lambda key: True)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = args, kwargs
        if self._stopped:
            return self.function(*args, **kwargs)
        self.obstacles, self.replaying = (), False
        self._calls_without_replay += 1
        try:
            arguments, tensors = self.describe_call(call)
        except Unreplayable as error:
            self.obstacles = [error.obstacle]
        if internals.has_global_module_hooks():
            self.obstacles = [GLOBAL_HOOK]
        snapshot = None if self.obstacles else self._find_snapshot()
        if snapshot is None or snapshot.obstacles:
            self.obstacles = snapshot.obstacles if snapshot else self.obstacles
            return self.function(*args, **kwargs)

        key = snapshot, arguments, keys.current_modes(), self.other_state()
        entry, action = self._cache.decide(key)
        if action is not Action.PLAIN and entry.writes_inputs and _overlap(tensors, snapshot):
            reason = "it writes to an argument, and arguments share memory with other tensors"
            self.obstacles = [Obstacle(None, reason, general=True)]
            return self.function(*args, **kwargs)
        if action is Action.REPLAY:
            return self._replay(key, entry, call, tensors)
        if action is Action.OBSERVE:
            return self._observe(key, entry, call, tensors, snapshot)
        if action is Action.RECORD:
            return self._record(key, entry, call, tensors, snapshot)
        self.obstacles = entry.obstacles
        needs_grad = [tensor.requires_grad for tensor in tensors]
        versions, is_new = _versions(tensors), self._snapshots.misses and not entry.obstacles
        result = self.run_with_new_state(call) if is_new else self.function(*args, **kwargs)
        entry.writes_inputs |= versions != _versions(tensors)
        if entry.calls == 1 and needs_grad != [tensor.requires_grad for tensor in tensors]:
            self._block(key, [_CHANGES_ARGUMENTS])
        if is_new:
            self._changed_itself(snapshot)
        return result

    def _find_snapshot(self) -> Snapshot | None:
        snapshot = self._snapshots.find(self.take_snapshot)
        if snapshot is not None and self._snapshots.misses:
            self._cache.forget(lambda key: key[0] not in self._snapshots.kept)
        return snapshot

    def _changed_itself(self, snapshot: Snapshot, *, fatal: bool = False) -> bool:
        if self._snapshots.survived(snapshot):
            return False
        if fatal or self._snapshots.keep_changing:
            self.stop([snapshot.change()])
        return True

    def _block(self, key: Hashable, obstacles: list[Obstacle]) -> None:
        self.obstacles = obstacles
        if any(obstacle.lasting for obstacle in obstacles):
            self.stop(obstacles)
        else:
            self._cache.block(key, obstacles)

    def _replay(self, key: Hashable, entry: Entry, call: Call, tensors: list[Tensor]) -> Any:
        is_ready = False
        try:
            is_ready = entry.recording.is_ready()
            self.replaying, self._calls_without_replay, self._self_changes = True, 0, 0
        except Unreplayable as error:
            self._block(key, [error.obstacle])
        except Outdated:
            self._cache.forget(lambda other: other == key)
        return entry.recording(tensors) if is_ready else self.function(*call[0], **call[1])

    def _observe(
        self, key: Hashable, entry: Entry, call: Call, tensors: list[Tensor], snapshot: Snapshot
    ) -> Any:
        # A recording works on copies of its inputs. So does this call, to run the same operations.
        copies = [tensor.clone() for tensor in tensors]
        own = trees.Substitution(call, dict(zip(map(id, tensors), copies, strict=True)))
        form, _ = self.describe_call(own.tree)
        devices = entry.trace.devices if entry.trace else {tensor.device for tensor in tensors}
        start = generator_states(devices)
        with on_this_thread():
            result, trace = self.observe(own.tree, copies)
        earlier, entry.draws = entry.draws, (start, generator_states(devices))
        if trace.draws and entry.trace and is_reseeded(earlier, entry.draws):
            trace.obstacles.append(Obstacle(None, "it seeds the random generator"))
        if own.write_back() or not self._has_form(own.tree, form):
            trace.obstacles.append(_CHANGES_ARGUMENTS)
        if not trace.written.keys().isdisjoint(map(address_of, tensors)):
            trace.obstacles.append(Obstacle(None, "it writes to an argument under another name"))
        for index in trace.written_inputs.intersection(range(len(tensors))):
            tensors[index].copy_(copies[index])
            entry.writes_inputs = True

        is_check = entry.recording is not None
        if snapshot not in self._snapshots.kept or self._changed_itself(snapshot, fatal=is_check):
            return result
        if trace.obstacles:
            self._block(key, [o._replace(lasting=o.lasting or is_check) for o in trace.obstacles])
        elif entry.trace is not None and (difference := trace.difference_from(entry.trace)):
            self.stop([difference])
        else:
            entry.trace = trace
            entry.observations += 1
            self.replaying = is_check
            if is_check:
                entry.recording.recheck()
        return result

    def _has_form(self, call: Call, form: Hashable) -> bool:
        try:
            return self.describe_call(call)[0] == form
        except Unreplayable:
            return False

    def _record(
        self, key: Hashable, entry: Entry, call: Call, tensors: list[Tensor], snapshot: Snapshot
    ) -> Any:
        assert entry.trace is not None
        recording, python_random = None, random.getstate()
        try:
            recording = self.record(call, tensors, snapshot, entry.trace)
        except Unreplayable as error:
            self._block(key, [error.obstacle])
        if recording is None:
            random.setstate(python_random)  # The call is about to be made again.
            return self.function(*call[0], **call[1])

        # Whatever the recording differs in, it is what the function did on this call.
        if difference := recording.trace.difference_from(entry.trace):
            self.stop([difference])
        elif not self._changed_itself(snapshot, fatal=True):
            self._cache.keep(key, recording)
            self.replaying, self._calls_without_replay = True, 0
        return recording(tensors)


def is_reseeded(earlier: Any, now: Any) -> bool:
    """Given generator states before and after two calls that draw, tell whether they set them."""
    return now[0] == now[1] or (earlier[0] != now[0] and earlier[1] == now[1])


def _versions(tensors: list[Tensor]) -> list[int]:
    return [0 if tensor.is_inference() else internals.version(tensor) for tensor in tensors]


def _overlap(tensors: list[Tensor], snapshot: Snapshot) -> bool:
    """Tell whether copying the tensors apart could hide a write to one from another."""
    memory = set(map(memory_of, tensors))
    return len(memory) < len(tensors) or not memory.isdisjoint(map(memory_of, snapshot.tensors))


def with_tensors(tree: Any, old: Sequence[Tensor], new: Sequence[Tensor]) -> Any:
    """Return a copy of the tree with other tensors in it."""
    if len(old) == 1 and tree is old[0]:
        return new[0]
    by_id = {id(tensor): other for tensor, other in zip(old, new, strict=True)}
    return trees.substitute(tree, by_id, always_copy=True)


def sign_result(observer: Observer, result: Any) -> list[Tensor]:
    """Add what a call returns to its signature, and return the tensors in it."""
    try:
        key, tensors = keys.describe_result(result)
    except Unreplayable as error:
        observer.refuse(error.obstacle.reason)
        return []
    observer.trace.sign("its result", (key, observer.describe(tensors)))
    return tensors
