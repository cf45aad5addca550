"""A least-recently-used cache with a size limit, which the whole library uses."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

_Value = TypeVar("_Value")
_lock = threading.RLock()


class BoundedCache(OrderedDict[Hashable, _Value]):
    """A dict of at most ``limit`` entries, which evicts the least recently used entry.

    A plain ``get`` is as quick as a dict's, and does not count as a use.

    >>> cache = BoundedCache(2)
    >>> cache.put("a", 1), cache.put("b", 2), cache.use("a"), cache.put("c", 3), list(cache)
    (1, 2, 1, 3, ['a', 'c'])
    """

    def __init__(self, limit: int = 8) -> None:
        super().__init__()
        self.limit = limit

    def use(self, key: Hashable) -> _Value | None:
        with _lock:
            if (value := self.get(key)) is not None and len(self) > 1:
                self.move_to_end(key)
            return value

    def put(self, key: Hashable, value: _Value) -> _Value:
        with _lock:
            self[key] = value
            self.move_to_end(key)
            self.trim(self.limit)
        return value

    def take(self, key: Hashable) -> _Value | None:
        with _lock:
            return self.pop(key, None)

    def get_or_make(self, key: Hashable, make: Callable[[], _Value]) -> _Value:
        value = self.use(key)
        return self.put(key, make()) if value is None else value

    def trim(self, size: int) -> None:
        with _lock:
            while len(self) > size:
                self.popitem(last=False)

    def drop(self, unwanted: Callable[[Any], bool]) -> list[_Value]:
        """Remove the entries for which ``unwanted(key)`` is true, and return their values."""
        with _lock:
            return [self.pop(key) for key in list(filter(unwanted, self))]
