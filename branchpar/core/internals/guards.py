"""Quick checks, in C++, that tensors and dicts are unchanged."""

import threading
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from .fail_safe import optional


def _comparing(read: Callable[[Tensor], Any], tensors: Sequence[Tensor]) -> Callable[[], bool]:
    tensors, expected = list(tensors), list(map(read, tensors))
    return lambda: list(map(read, tensors)) == expected


def _form_of(tensor: Tensor) -> tuple[Any, ...]:
    flags = tensor.requires_grad, tensor.is_conj(), tensor.is_neg(), tensor.is_inference()
    place = tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride()
    return type(tensor), tensor.dtype, place, flags


@optional("guards on tensors are slower", partial(_comparing, _form_of))
def tensor_check(tensors: Sequence[Tensor]) -> Callable[[], bool]:
    """Return a quick check that the distinct tensors keep their address, layout, type and flags.

    The check may also fail while autocast or inference mode differ from what they are now.
    """
    guards = torch._C._dynamo.guards.TensorGuards(
        *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
    )
    has_forms, has_addresses = (
        partial(guards.check, *tensors),
        partial(address_check(tensors), [*tensors]),
    )
    has_forms()  # Only here can a changed signature be met with a fallback.
    return lambda: has_forms() and has_addresses()


def _comparing_addresses(tensors: Sequence[Tensor]) -> Callable[[list[Any]], bool]:
    addresses = list(map(Tensor.data_ptr, tensors))
    return lambda tensors: list(map(Tensor.data_ptr, tensors)) == addresses


@optional("guards on tensors are slower", _comparing_addresses)
def address_check(tensors: Sequence[Tensor]) -> Callable[[list[Any]], bool]:
    """Return a quick check that a list of tensors has the addresses that ``tensors`` have now."""
    if not torch.backends.cuda.is_built():
        return _comparing_addresses(tensors)
    are_at = torch._C._tensors_data_ptrs_at_indices_equal
    places: Any = list(map(Tensor.data_ptr, tensors)), list(range(len(tensors)))
    are_at(list(tensors), *places)
    return lambda tensors: are_at(tensors, *places)


_probe = {"reads": 0}
_probe_lock = threading.Lock()


@optional("guards compare every attribute before each replay", lambda tables: object)
def dict_stamp(tables: list[dict[Any, Any]]) -> Callable[[], Any]:
    """Return a quick function whose result changes with any write to the dicts.

    Torch keeps a version for each dict. From Python 3.12 on, the versions of all watched dicts come
    from one counter, which we read by writing to a dict of our own.
    """
    is_seen, is_counted = _how_writes_show()
    _versions_of(tables)
    return _read_counter if is_counted else partial(_versions_of, tables) if is_seen else object


def _versions_of(tables: list[dict[Any, Any]]) -> list[int]:
    return list(map(torch._C._dynamo.guards.dict_version, tables))


def _read_counter() -> int:
    with _probe_lock:
        _probe["reads"] += 1
        return torch._C._dynamo.guards.dict_version(_probe) - _probe["reads"]


@cache
def _how_writes_show() -> tuple[bool, bool]:
    watched, other = nn.Identity(), nn.Identity()
    before, _ = _versions_of([vars(watched), _probe])
    counts = [_read_counter()]
    for module in (other, watched):
        module.training = False
        counts.append(_read_counter())
    return _versions_of([vars(watched)]) != [before], counts[0] == counts[1] < counts[2]
