"""One guard for many snapshots, cheap enough to check hundreds of models before each replay."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from .. import internals
from .guards import Snapshot, are_equal


class Tripwire(Snapshot):
    """Where torch can tell that no dict was written to, the dicts are not compared."""

    def __init__(self, parts: Iterable[Snapshot]) -> None:
        super().__init__(())
        self._dicts: list[dict[Any, Any]] = []
        for part in parts:
            self.tensors += part.tensors
            self.hookless += part.hookless
            self._live += part._live
            self._copies += part._copies
            self._tables += part._tables
            self._empty_tables += part._empty_tables
            self._hooks += part._hooks
            self._probes += part._probes
            self._dicts += [table for table, *_ in part._table_copies]

    def watch_entries(self, table: dict[Any, Any]) -> None:
        """Watch which objects a dict holds, but not those objects."""
        self._tables.append(table.values())
        self._dicts.append(table)

    def watch_hooks(self, tables: list[dict[int, Any]]) -> None:
        self._hooks += tables

    def seal(self) -> "Tripwire":
        super().seal()
        self._dicts += [live for live in self._live if isinstance(live, dict)]
        self._stamp = internals.dict_stamp(self._dicts)
        others = [index for index, live in enumerate(self._live) if not isinstance(live, dict)]
        self._other_live = [self._live[index] for index in others]
        self._other_copies = [self._copies[index] for index in others]
        self._compared: Any = None
        return self

    def holds(self) -> bool:
        stamp = self._stamp() if self._stamp else None
        if stamp is None or stamp != self._compared:
            is_same = super().holds()
            self._compared = stamp if is_same else None
            return is_same
        return (
            list(map(Tensor.data_ptr, self.tensors)) == self._structure[1]
            and self._read_settings() == self._settings
            and are_equal(self._other_copies, self._other_live)
        )
