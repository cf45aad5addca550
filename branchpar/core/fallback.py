"""Warn the user when a fast path cannot be used, and find the user's line for the message."""

import os
import sys
import warnings
from collections.abc import Hashable, Iterable
from traceback import walk_stack, walk_tb
from types import FrameType, TracebackType

import torch

from .pickles import public
from .switches import logger

_LIBRARIES = tuple(
    os.path.dirname(path) + os.sep for path in (os.path.dirname(__file__), torch.__file__)
)


@public
class FallbackWarning(UserWarning):
    """A fast path could not give the plain loop's results, so the work runs the plain way."""


def warn(message: str, category: type[Warning] = FallbackWarning) -> None:
    """Issue a warning that points to the user's line which called into the library."""
    logger.debug("%s", message)  # Python's filters may hide the warning.
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and not _is_users(frame):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


class WarnOnce:
    """Issues each warning only once. Warnings are told apart by their message, or by a key."""

    def __init__(self) -> None:
        self._given: set[Hashable] = set()

    def is_new(self, key: Hashable) -> bool:
        """Tell whether this key has not been warned about yet, and mark it as warned about."""
        is_due = key not in self._given
        self._given.add(key)
        return is_due

    def __call__(self, message: str, key: Hashable = None) -> None:
        if self.is_new(key or message):
            warn(message)


def users_line() -> str:
    """Return " at file:line" for the innermost caller outside torch and this library."""
    return _first_users_line(walk_stack(sys._getframe()))


def users_line_in(traceback: TracebackType | None) -> str:
    """Return " at file:line" for the innermost line of the user's code in a traceback."""
    return _first_users_line(reversed(list(walk_tb(traceback))))


def _first_users_line(frames: Iterable[tuple[FrameType, int]]) -> str:
    for frame, line in frames:
        if _is_users(frame):
            return f" at {os.path.basename(frame.f_code.co_filename)}:{line}"
    return ""


def _is_users(frame: FrameType) -> bool:
    path = frame.f_code.co_filename
    is_generated = path.startswith("<eval_with_key>") or "torchinductor" in path
    return not (is_generated or path.startswith(_LIBRARIES) or path.endswith("contextlib.py"))
