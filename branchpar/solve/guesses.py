"""What a function did on its last call, as a guess at what it does on this one.

Each solve calls the function once, to see whether a closure has changed it. That takes the host as
long as the GPU needs for a small compiled fit. So the fit starts on the guess, the call is made
meanwhile, and a wrong guess throws the fit away.
"""

import threading
from collections.abc import Hashable
from typing import NamedTuple

import torch

from ..cache import BoundedCache

_MOST_KEPT = 32


class FunctionInfo(NamedTuple):
    precision: torch.dtype
    dtypes: tuple[torch.dtype, ...]
    shape: torch.Size
    eps: float
    signature: Hashable
    numbers: tuple[str, ...]


class WrongGuess(Exception):
    pass


# By the function's code and the forms of its arguments. None marks one that was guessed wrongly.
_usual: BoundedCache[FunctionInfo | None] = BoundedCache(_MOST_KEPT)
_lock = threading.Lock()


def usual(form: Hashable) -> FunctionInfo | None:
    return _usual.get(form)


def remember(form: Hashable, info: FunctionInfo) -> None:
    if form is not None:
        with _lock:
            _usual.put(form, _usual.get(form, info))


def distrust(form: Hashable) -> None:
    with _lock:
        _usual.put(form, None)
