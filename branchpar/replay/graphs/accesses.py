"""Find the earlier operations that a read or a write of some bytes has to follow."""

from bisect import bisect_left
from collections.abc import Hashable, Iterator
from typing import Generic, TypeVar

_Node = TypeVar("_Node")
Span = tuple[int, int]


class LatestAccesses(Generic[_Node]):
    """Tracks the last operations to write and read each address range, to find dependencies.

    >>> accesses = LatestAccesses()
    >>> accesses.write((0, 8), "fill")
    >>> accesses.read((0, 4), "sum", "a stream")
    >>> list(accesses.before_write((2, 4))), list(accesses.before_write((4, 16)))
    (['fill', 'sum'], ['fill'])
    """

    def __init__(self) -> None:
        self._starts = [0]  # Each range ends where the next begins.
        self._writers: list[_Node | None] = [None]
        self._readers: list[dict[Hashable, _Node]] = [{}]

    def _split(self, address: int) -> int:
        index = bisect_left(self._starts, address)
        if index == len(self._starts) or self._starts[index] != address:
            self._starts.insert(index, address)
            self._writers.insert(index, self._writers[index - 1])
            self._readers.insert(index, dict(self._readers[index - 1]))
        return index

    def _ranges(self, span: Span) -> slice:
        return slice(self._split(span[0]), self._split(span[1]))

    def before_read(self, span: Span) -> Iterator[_Node]:
        return filter(None, self._writers[self._ranges(span)])

    def before_write(self, span: Span) -> Iterator[_Node]:
        yield from self.before_read(span)
        for readers in self._readers[self._ranges(span)]:
            yield from readers.values()

    def read(self, span: Span, node: _Node, stream: Hashable) -> None:
        """Note a read. Of the readers on one stream, only the latest is kept."""
        for readers in self._readers[self._ranges(span)]:
            readers[stream] = node

    def write(self, span: Span, node: _Node) -> None:
        ranges = self._ranges(span)
        self._starts[ranges], self._writers[ranges] = [span[0]], [node]
        self._readers[ranges] = [{}]
