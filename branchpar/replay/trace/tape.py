"""The tape: a call's operations in order, as data that replay and fusion both build on."""

from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, Generic, TypeVar

from ...core.reasons import Cause, FallbackReason

_Key = TypeVar("_Key", bound=Hashable)


@dataclass
class Operation:
    """One operation on a tape. Two that do the same work have equal names and ``details``."""

    name: str
    details: Any
    branch: str | None = field(default=None, kw_only=True)
    line: str = field(default="", kw_only=True, compare=False)


_Operation = TypeVar("_Operation", bound=Operation)


@dataclass
class Tape(Generic[_Operation]):
    """Lists a call's operations. Replay and fusion each add what they need to run it again."""

    operations: list[_Operation] = field(default_factory=list, kw_only=True)

    def difference_from(self, earlier: Any, end: int | None = None) -> FallbackReason | None:
        """Name the first operation, before ``end``, that differs from an earlier call's."""
        for now, before in zip_longest(self.operations[:end], earlier.operations[:end]):
            if now and before and Operation.__eq__(now, before):
                continue
            actual, expected = (f"{op.name}{op.line}" if op else "nothing" for op in (now, before))
            is_same = now and before and now.name == before.name
            how = (Cause.OTHER_ARGUMENTS if is_same else Cause.OTHER_OPERATION)(actual, expected)
            # Of two branches, the one that has not ended yet has the extra work.
            order = [operation.branch for operation in earlier.operations]
            branches = [operation.branch for operation in (now, before) if operation]
            branch = min(branches, key=lambda name: order.index(name) if name in order else -1)
            return Cause.WORK_CHANGES(how, branch=branch, lasting=True)
        return None


def last_uses(
    uses: Iterable[Collection[_Key]], kept: Collection[Hashable] = ()
) -> list[list[_Key]]:
    """Given the values that each operation touches, list for each the values that it uses last.

    >>> last_uses(["ab", "bc", "cd"], kept="d")
    [['a'], ['b'], ['c']]
    """
    seen, spent = set(kept), []
    for keys in reversed(list(uses)):
        spent.append([key for key in dict.fromkeys(keys) if key not in seen])
        seen.update(keys)
    return spent[::-1]
