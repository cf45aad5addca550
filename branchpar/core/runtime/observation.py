"""Let the executor report to the observer that traces a call for replay, if there is one."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Protocol

from ..per_thread import PerThread


class CallObserver(Protocol):
    branch: str | None  # The one to which the operations that follow belong.
    own_copy: bool  # Whether the running operation is one of the library's copies.
    can_rewind: bool  # Whether a checkpoint knows the devices of all draws inside it.

    def before_compiling(self) -> None: ...


observer: PerThread[CallObserver | None] = PerThread(None)
traces_only_forward = PerThread(False)  # Whether the backward will run outside the tracer.
_UNOBSERVED = nullcontext()


def current_observer() -> CallObserver | None:
    return observer.value


def note_draws_out_of_reach() -> None:
    """Tell the observer that a checkpoint would not rewind the RNG of some devices that it uses."""
    if observer.value is not None:
        observer.value.can_rewind = False


def own_copies() -> AbstractContextManager[None]:
    """Mark the block's copies as made by the library, so that an observer does not compare them."""
    watcher = observer.value
    return _UNOBSERVED if watcher is None or watcher.own_copy else _marked_for(watcher)


@contextmanager
def _marked_for(watcher: CallObserver) -> Iterator[None]:
    watcher.own_copy = True
    try:
        yield
    finally:
        watcher.own_copy = False
