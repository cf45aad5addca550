"""Decorators that fall back or raise if torch has changed a private name that a function uses."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch

from ..fallback import WarnOnce

NO_TRACING = "nothing is replayed, fused or traced"
_Function = TypeVar("_Function", bound=Callable[..., Any])


class UnsupportedTorch(RuntimeError):
    """A private name of torch is missing or has changed, and nothing can stand in for it."""


_SIGNS_OF_CHANGE = AttributeError, ImportError, TypeError, UnsupportedTorch
_warn = WarnOnce()


def optional(loss: str, instead: Callable[..., Any]) -> Callable[[_Function], _Function]:
    """Decorator: if torch's private API changed, warn once of ``loss`` and call ``instead``."""

    def fall_back(finding: str, *args: Any, **kwargs: Any) -> Any:
        _warn(f"{finding}, so {loss}.", loss)
        return instead(*args, **kwargs)

    return lambda function: _on_change(function, fall_back)


def required(function: _Function) -> _Function:
    """Decorate a function to raise ``UnsupportedTorch`` if torch's private API has changed."""

    def refuse(finding: str, *_: Any, **__: Any) -> Any:
        raise UnsupportedTorch(
            f"{finding}, and this call cannot be made without it.\n"
            "Update branchpar, or install an earlier torch."
        )

    return _on_change(function, refuse)


def _on_change(function: _Function, handler: Callable[..., Any]) -> _Function:
    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except _SIGNS_OF_CHANGE as error:
            cause: BaseException = error
            while isinstance(cause, UnsupportedTorch) and cause.__context__:
                cause = cause.__context__
            finding = f"torch {torch.__version__} has changed a private name ({cause})"
            return handler(finding, *args, **kwargs)

    return cast(_Function, call)
