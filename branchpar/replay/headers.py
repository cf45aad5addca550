"""Tell that thousands of tensors are unchanged, by comparing the bytes of their C++ objects.

Asking torch about a tensor takes 0.2 µs for each question, which with many small weights is more
than the GPU's work. A header is what torch keeps beside a tensor's values: its ``TensorImpl``, and
the storage and autograd record that this points to. NumPy gathers those bytes ten times as quickly.

Nothing is written there, and a pointer is followed only after it was found unchanged. Equal bytes
mean that nothing has changed. Unequal bytes mean only that the caller has to ask torch.
"""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import internals

Check = Callable[[], bool]

_WORD = ctypes.sizeof(ctypes.c_void_p)
_LONGEST_HEADER = 32 * _WORD
_MOST_AXES = 5  # The sizes of further ones lie outside the header.
FEWEST_TENSORS = 24  # Below that, torch answers as quickly.


class _Layout(NamedTuple):
    """Offsets in bytes, found by looking for known values in a sample tensor."""

    kind: int  # In the Python object, as is the next.
    impl: int
    storage: int  # In the TensorImpl, as are the next three. Its keys are its last field.
    autograd: int
    offset: int
    keys: int
    data: int  # In the storage.
    gradient: int  # In the autograd record, as are the flags.
    flags: tuple[int, ...]


def tensor_check(tensors: Sequence[Tensor], addressed: Sequence[Tensor] = ()) -> Check:
    """Return a quick test that tensors keep their memory, layout, types and flags.

    Of ``addressed``, only the memory counts.
    """
    layout = _find_layout() if len(tensors) + len(addressed) >= FEWEST_TENSORS else None
    if layout is None:
        own, others = internals.tensor_check(tensors), internals.address_check(addressed)
        return (lambda: own() and others()) if addressed else own
    # Whether a view needs a gradient depends on its base.
    odd = {id(t): t for t in tensors if t.dim() > _MOST_AXES or internals.is_view(t)}
    check = _forms(layout, [t for t in tensors if id(t) not in odd], addressed)
    rest = internals.tensor_check(list(odd.values()))
    return (lambda: check() and rest()) if odd else check


def gradient_check(leaves: Sequence[Tensor]) -> Check:
    """Return a quick test that each ``.grad`` is the same object. For few, it always says no."""
    layout = _find_layout() if len(leaves) >= FEWEST_TENSORS else None
    return bool if layout is None else _gradients(layout, leaves)


def _forms(layout: _Layout, tensors: Sequence[Tensor], addressed: Sequence[Tensor]) -> Check:
    everyone = [*tensors, *addressed]
    impls, others = _impls_of(tensors), _impls_of(addressed)
    records = _records_of(layout, impls)
    storages = _gather(np.concatenate([impls, others]) + layout.storage)()
    objects = _array(map(id, everyone))
    return _comparison(
        (everyone, [tensor.untyped_storage() for tensor in everyone]),
        _gather(objects + layout.kind, layout.impl + _WORD - layout.kind),
        _gather(impls + layout.storage, layout.keys + _WORD - layout.storage),
        _gather(np.add.outer(others, [layout.storage, layout.offset])),
        _gather(np.append(np.add.outer(records, layout.flags), storages + layout.data)),
    )


def _gradients(layout: _Layout, leaves: Sequence[Tensor]) -> Check:
    impls = _impls_of(leaves)
    return _comparison(
        [*leaves, *(leaf.grad for leaf in leaves if leaf.is_leaf)],
        _gather(_array(map(id, leaves)) + layout.impl),
        _gather(impls + layout.autograd),
        _gather(_records_of(layout, impls) + layout.gradient),
    )


def _comparison(held: object, *reads: Callable[[], np.ndarray]) -> Check:
    """Each read may follow the pointers that those before it have compared.

    ``held`` keeps alive what the first read looks at, and what must not return to an old address.
    """
    steps = [(read, read().tobytes()) for read in reads]

    def check(held: object = held) -> bool:
        for read, expected in steps:  # noqa: SIM110  A generator would take longer than a read.
            if read().tobytes() != expected:
                return False
        return True

    return check


def _array(addresses: Iterator[int]) -> np.ndarray:
    return np.fromiter(addresses, np.intp)


def _impls_of(tensors: Sequence[Tensor]) -> np.ndarray:
    return _array(map(internals.header_address, tensors))


def _records_of(layout: _Layout, impls: np.ndarray) -> np.ndarray:
    """A tensor that has never needed a gradient has no autograd record."""
    pointers = _gather(impls + layout.autograd)()
    return pointers[pointers != 0]


def _gather(addresses: np.ndarray, size: int = _WORD) -> Callable[[], np.ndarray]:
    """Return a function that reads so many bytes at each address, and none in between."""
    if not addresses.size:
        return addresses.copy
    first = int(addresses.min())
    indices = (addresses.ravel() - first) // _WORD
    count = int(indices.max()) + 1
    span: Any = (ctypes.c_char * (count * _WORD + size)).from_address(first)
    memory: np.ndarray = np.ndarray(
        count, np.intp if size == _WORD else f"V{size}", span, strides=(_WORD,)
    )
    return lambda: memory[indices]


@cache
def _find_layout() -> _Layout | None:
    """Return None unless comparisons at these offsets notice every kind of change."""
    with (
        internals.without_dispatch_modes(),
        internals.without_function_modes(),
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        try:
            layout = _offsets()
        except LookupError:
            return None
        return layout if all(_is_noticed(layout, *case) for case in _CHANGES) else None


def _word_at(address: int) -> int:
    return ctypes.c_size_t.from_address(address).value


def _offset_where(start: int, is_there: Callable[[int], bool]) -> int:
    """It reads no further than it has to."""
    for offset in range(0, _LONGEST_HEADER, _WORD):
        if is_there(start + offset):
            return offset
    raise LookupError


def _offset_of(value: int, start: int) -> int:
    return _offset_where(start, lambda address: _word_at(address) == value)


def _is_changed_by(change: Callable[[], object], address: int) -> bool:
    before = _word_at(address)
    change()
    return _word_at(address) != before


def _offsets() -> _Layout:
    sample = torch.zeros(99, device="cpu")[77:].detach()
    impl, storage = map(internals.header_address, (sample, sample.untyped_storage()))
    first, last = _offset_of(storage, impl), _offset_of(internals.dispatch_keys(sample), impl)
    words = {offset: _word_at(impl + offset) for offset in range(first, last, _WORD)}
    sample.requires_grad_()
    autograd = [at for at, word in words.items() if not word and _word_at(impl + at)].pop()
    record = _word_at(impl + autograd)

    def toggle() -> None:
        sample.requires_grad_(not sample.requires_grad)

    flag = _offset_where(record, lambda address: _is_changed_by(toggle, address))
    sample.grad = gradient = torch.zeros_like(sample)
    at_gradient = _offset_of(internals.header_address(gradient), record)
    words = {offset: _word_at(record + offset) for offset in range(0, flag, _WORD)}
    sample.requires_grad_(False).add_(gradient.requires_grad_())  # Now it has a grad_fn.
    return _Layout(
        _offset_of(id(Tensor), id(sample)),
        _offset_of(impl, id(sample)),
        first,
        autograd,
        _offset_of(int(sample.storage_offset()), impl),
        last,
        _offset_of(sample.untyped_storage().data_ptr(), storage),
        at_gradient,
        (*(at for at, word in words.items() if _word_at(record + at) != word), flag),
    )


def _assign(name: str, make: Callable[[Tensor], Tensor]) -> Callable[[Tensor], None]:
    return lambda tensor: setattr(tensor, name, make(tensor))


_MOVES = [
    _assign("data", torch.clone),
    _assign("data", lambda own: own.as_strided(own.shape, own.stride(), 1)),
    lambda own: own.untyped_storage().resize_(1024),
]
_OTHER_FORMS = [
    _assign("data", lambda own: own.transpose(-1, -2)),
    _assign("data", lambda own: own[..., :1]),
    _assign("data", lambda own: own.view(torch.int32)),
    Tensor.requires_grad_,
    lambda own: own.add_(torch.ones((), device="cpu", requires_grad=True)),
]
_CHANGES: list[Any] = [
    *((change, lambda at, own: _forms(at, [], own)) for change in _MOVES),
    *((change, lambda at, own: _forms(at, own, [])) for change in _MOVES + _OTHER_FORMS),
    (_assign("grad", torch.clone), _gradients),
]


def _is_noticed(
    layout: _Layout,
    change: Callable[[Tensor], object],
    watch: Callable[[_Layout, list[Tensor]], Check],
) -> bool:
    sample = torch.zeros(64, device="cpu")[: 2**_MOST_AXES].view([2] * _MOST_AXES).detach()
    check = watch(layout, [sample.requires_grad_().requires_grad_(False)])
    was_equal = check()
    change(sample)
    return was_equal and not check()
