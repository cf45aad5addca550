"""What the executor needs to know of the observer that is watching a call, if there is one."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Protocol

from ..per_thread import PerThread


class CallObserver(Protocol):
    branch: str | None
    unsigned: bool

    def switch_to(self, branch: str | None) -> None: ...


observer: PerThread[CallObserver | None] = PerThread(None)
is_counting = PerThread(False)  # Whether a forward is traced, but its backward will not be.
_UNOBSERVED = nullcontext()


def current_observer() -> CallObserver | None:
    return observer.value


def unsigned() -> AbstractContextManager[None]:
    """Leave the library's own copies out of the signature, if the call is being observed."""
    watcher = observer.value
    return _UNOBSERVED if watcher is None or watcher.unsigned else _unsigned_for(watcher)


@contextmanager
def _unsigned_for(watcher: CallObserver) -> Iterator[None]:
    watcher.unsigned = True
    try:
        yield
    finally:
        watcher.unsigned = False
