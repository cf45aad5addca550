"""Wrap functions as graph nodes, and check that they use no parameter that the graph lacks."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from ...core import trees
from ...core.dispatch.modes import FunctionTracer
from ...core.fallback import users_line


class FunctionNode(nn.Module):
    """Wraps a function in a module without weights, so that it can be placed and guarded."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def title_of(part: nn.Module) -> str:
    if not isinstance(part, FunctionNode):
        return type(part).__name__
    return getattr(part.function, "__name__", type(part.function).__name__)


class WeightUseCheck:
    """Calls a function node, and records which weights it uses beyond its arguments.

    Args:
        owners: By the id of a weight, the index of the node that has it.

    Attributes:
        owners_used: The indices of the nodes whose weights the function has used.
    """

    def __init__(self, name: str, part: nn.Module, owners: Mapping[int, int]) -> None:
        self._name, self._part, self._owners = name, part, owners
        self.owners_used: set[int] = set()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self._given = set(map(id, trees.tensors_in((args, kwargs))))
        with FunctionTracer(self._on_function):
            result = self._part(*args, **kwargs)
        self._check(result)
        return result

    def _on_function(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = function(*args, **kwargs)
        if trees.tensors_in(result):  # To read a shape or a device does not count as a use.
            self._check((args, kwargs))
        return result

    def _check(self, tree: Any) -> None:
        for tensor in trees.tensors_in(tree):
            if id(tensor) in self._given:
                continue
            if id(tensor) in self._owners:
                self.owners_used.add(self._owners[id(tensor)])
            elif isinstance(tensor, nn.Parameter) and tensor.requires_grad:
                raise ValueError(
                    f"node {self._name!r} is a function that uses a trainable parameter of shape "
                    f"{tuple(tensor.shape)}{users_line()}, which the graph does not own, and so "
                    "would neither train, move nor save.\nPut it in a module and make that the "
                    "node, or pass it as an input."
                )
