"""The interface from branches to replay, which loads only for ``static=True`` or a whole step."""

from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from ..core.per_thread import PerThread
from .execution.plan import Task

if TYPE_CHECKING:
    from ..core.reasons import FallbackReason
    from ..core.summary import StreamUse


class FusionStatus(NamedTuple):
    """A branch's fusion group and the group's unbatched operations, or why it is not fused."""

    group: tuple[str, ...] = ()
    unbatched: tuple[str, ...] = ()
    reason: "FallbackReason | None" = None


class Recordings(Protocol):
    """The interface through which reports ask how a static module's tasks are replayed."""

    grouped: bool  # Whether the tasks on one device may share a recording.
    is_whole: bool  # Whether one recording has the whole call.

    def state_of(self, index: int) -> tuple[str, "FallbackReason | None", Task]:
        """Return a task's run mode, the reason if it is eager, and the task run in its place."""

    def stream_use(self) -> "StreamUse":
        """Return how the recording with the most streams uses them."""


class StaticModel(Protocol):
    """Calls a whole model's forward, from a recording where it can."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...

    def stop_recording(self) -> None: ...

    def state(self) -> tuple[str, Sequence[str]]:
        """Return the latest call's run mode, such as "replay" or "eager", and notes for reports."""


# While a call is being recorded, the session that fuses the like branches inside it.
fusion_session: PerThread[Any] = PerThread(None)


def static_runner(graph: Any) -> Any:
    """Return a runner that replays the graph's tasks."""
    return import_module("..replay.static.runner", __package__).StaticRunner(graph)


def static_model(model: Any, forward: Any) -> StaticModel:
    """Return a callable that replays ``forward``, which calls the model."""
    return import_module("..replay.static.whole_model", __package__).ModelReplay(model, forward)
