"""Detect what limits a branch's use of streams and threads, such as hooks or compiled code."""

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from itertools import chain, repeat
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..core import internals
from ..core.state.kinds import attributes_of
from ..core.state.named import reached_from


class Traits(NamedTuple):
    """The properties of a branch that limit its reordering, or its use of streams and threads.

    Attributes:
        replays_graphs: It has CUDA graphs of the user's. Those may share a memory pool with other
            branches', and the compiler's belong to one thread.
        is_compiled: It is compiled or static, and may stop to compile or record on any call.
        has_hooks: Its modules have hooks, which fire in the loop's order.
        has_rnn_dropout: It draws from the one state that cuDNN keeps for a GPU's recurrent layers.
        is_sharded: FSDP gathers its weights for each call.
    """

    replays_graphs: bool = False
    is_compiled: bool = False
    has_hooks: bool = False
    has_rnn_dropout: bool = False
    is_sharded: bool = False


def traits_of(modules: Iterable[nn.Module], *functions: Callable[..., Any]) -> Traits:
    modules = list(modules)
    replays = set(chain(*map(_compiled_in, modules), *map(_compiled_behind, functions)))
    return Traits(
        True in replays,
        bool(replays) or any(getattr(module, "_is_static", False) is True for module in modules),
        any(any(internals.module_hooks(module)) for module in modules),
        any(map(has_rnn_dropout, modules)),
        any(internals.SHARDED in vars(module) for module in modules),
    )


class TraitsWatch:
    """Tells, at little cost, when the traits of some modules may have changed."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self._attributes = list(map(vars, modules))
        self._hooks = [table for module in modules for table in internals.module_hooks(module)]
        self._rnns = [module for module in modules if isinstance(module, nn.RNNBase)]

    def read(self) -> tuple[Any, ...]:
        return (
            list(map(dict.get, self._attributes, repeat("forward"))),
            list(map(dict.get, self._attributes, repeat("_compiled_call_impl"))),
            list(map(dict.get, self._attributes, repeat(internals.SHARDED))),
            list(map(id, filter(None, self._hooks))),
            list(map(has_rnn_dropout, self._rnns)),
        )


def has_rnn_dropout(module: nn.Module) -> bool:
    return isinstance(module, nn.RNNBase) and module.training and bool(module.dropout)


def _compiled_in(module: nn.Module) -> Iterator[bool]:
    """Yield, for each compiled function or CUDA graph of a module, whether it replays graphs."""
    if not type(module).__module__.startswith("torch."):
        yield from _compiled_in_class(type(module))  # type: ignore[arg-type]
    for value in attributes_of(module):
        if isinstance(value, FunctionType | MethodType | partial):
            yield from _compiled_behind(value)
        elif (replays := internals.replays_graphs(value)) is not None:
            yield replays


@lru_cache(maxsize=256)
def _compiled_in_class(kind: type) -> frozenset[bool]:
    users_bases = [base for base in kind.__mro__ if not base.__module__.startswith("torch.")]
    methods = [value for base in users_bases for value in vars(base).values() if callable(value)]
    replays = set(map(internals.replays_graphs, methods))
    return frozenset(_compiled_behind(kind.forward)).union(replays - {None})  # type: ignore[attr-defined,arg-type]


def _compiled_behind(function: Callable[..., Any]) -> Iterator[bool]:
    answers = map(internals.replays_graphs, reached_from(function, (nn.Module, Tensor)))
    return (replays for replays in answers if replays is not None)
