"""Serialise results and exceptions, to send them to other ranks."""

import io
import pickle
import traceback
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ..arrays import bytes_of
from ..placement import is_plain


class _Pickler(pickle.Pickler):
    """Pickles just the values of each tensor.

    Torch's own pickles hold all of a view's storage, and do not load for some dtypes.
    """

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not Tensor or not is_plain(value) or value.is_quantized:
            return NotImplemented
        data = bytes_of(value).cpu().numpy().tobytes()
        return _tensor, (bytearray(data), value.dtype, tuple(value.shape))


def _tensor(data: bytearray, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    if not data:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(data, dtype=torch.uint8).clone().view(dtype).view(shape)


def pickled(value: Any) -> bytes:
    """Return a value as bytes for another rank. Dense tensors arrive on the CPU."""
    try:
        _Pickler(file := io.BytesIO()).dump(value)
    except Exception as error:
        error.add_note("Results go to other ranks as pickles. Return tensors in plain containers.")
        raise
    return file.getvalue()


def _rebuilt(kind: type[BaseException], args: Any, attributes: dict[str, Any]) -> BaseException:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(attributes)
    return error


def packed_error(error: BaseException) -> bytes:
    """Return an exception in a form that another rank can raise.

    Pickle calls an exception's constructor again, which often fails or changes its text.
    """
    base = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
    words, forms = f"{type(error).__name__}: {error}", []
    with suppress(Exception):
        if str(pickle.loads(data := pickled(error))) == str(error):
            forms.append(data)
    for parts in [(type(error), error.args, vars(error)), (type(error), (str(error),), {})]:
        with suppress(Exception):
            forms.append(pickled(parts))
    lines = "".join(traceback.format_exception(error)).rstrip()
    return pickle.dumps(([*forms, pickled((base, (words,), {}))], words, lines))


def unpacked_error(packed: bytes, rank: int) -> BaseException:
    forms, words, lines = pickle.loads(packed)
    error: BaseException = RuntimeError(words)
    for data in forms:
        with suppress(Exception):
            form = pickle.loads(data)
            error = _rebuilt(*form) if isinstance(form, tuple) else form
            break
    error.add_note(f"Raised on rank {rank}:\n{lines}")
    return error
