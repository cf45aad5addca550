"""Thread-local values, and context managers that several threads can hold at once."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Generic, TypeVar

_Value = TypeVar("_Value")


class PerThread(threading.local, Generic[_Value]):
    def __init__(self, default: _Value) -> None:
        self.value = default

    @contextmanager
    def set_to(self, value: _Value) -> Iterator[None]:
        previous = self.value
        try:
            self.value = value
            yield
        finally:
            self.value = previous


class Shared:
    """Shares a context manager between threads: the first enters it, and the last one exits it.

    If each thread saved and restored a global setting, it could restore another thread's value.
    """

    def __init__(self, context: Callable[[], AbstractContextManager[Any]]) -> None:
        self._context, self._entered = context, ExitStack()
        self._lock, self._users = threading.RLock(), set[object]()

    @contextmanager
    def held(self) -> Iterator[None]:
        user = object()
        try:
            with self._lock:
                if not self._users:
                    self._entered.enter_context(self._context())
                self._users.add(user)
            yield
        finally:
            with self._lock:
                self._users.discard(user)
                if not self._users:
                    self._entered.close()
