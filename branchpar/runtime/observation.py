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
    own = observer.value
    return _UNOBSERVED if own is None or own.unsigned else _unsigned_for(own)


@contextmanager
def _unsigned_for(own: CallObserver) -> Iterator[None]:
    own.unsigned = True
    try:
        yield
    finally:
        own.unsigned = False
