"""Temporarily replace the parameters of modules by other tensors."""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn


@contextmanager
def swapped(
    modules: Iterable[nn.Module], old: list[Tensor], new: Sequence[Tensor]
) -> Iterator[None]:
    """Temporarily replace ``old`` by ``new`` in the modules' parameters and lists (as in RNNs)."""
    by_id = {id(tensor): other for tensor, other in zip(old, new, strict=True)}
    swaps: list[tuple[Any, Any, Any]] = []
    for module in modules:
        tables: list[Any] = [value for value in vars(module).values() if type(value) is list]
        tables.append(module._parameters)
        for table in tables:
            for key, value in table.items() if isinstance(table, dict) else enumerate(table):
                is_weak = isinstance(value, weakref.ref)
                other = by_id.get(id(value() if is_weak else value))
                if other is not None:
                    swaps.append((table, key, value))
                    table[key] = weakref.ref(other) if is_weak else other
    try:
        yield
    finally:
        for table, key, value in swaps:
            table[key] = value
