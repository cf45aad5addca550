"""Add the branch's name to exceptions that are raised in its backward.

Nothing of ours surrounds the user's ``backward()``, so the Python code that autograd will call is
wrapped instead: custom Functions, backward hooks of modules, and hooks on a branch's outputs.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from .. import internals


def note_for(noun: str, name: str | None, device: torch.device | None) -> str:
    return f"Raised in {noun} {name!r}" + (f" on {device}." if device else ".")


def add_note(error: BaseException, note: str) -> None:
    if note not in getattr(error, "__notes__", ()):
        error.add_note(note)


def nodes_between(
    outputs: Iterable[Tensor], inputs: Iterable[Tensor] = (), first_number: int = 0
) -> Iterator[Any]:
    """Yield the autograd nodes that lead from the inputs to the outputs, in a repeatable order."""
    seen: set[Any] = {None, *(tensor.grad_fn for tensor in inputs)}
    pending: list[Any] = [tensor.grad_fn for tensor in outputs]
    while pending:
        node = pending.pop()
        if node not in seen and internals.node_number(node) >= first_number:
            seen.add(node)
            yield node
            pending += [earlier for earlier, _ in node.next_functions]


def feeding_others(outputs: list[Tensor], first_number: int = 0) -> list[int]:
    """Return the indices of the outputs from which another output is computed."""
    below = {
        earlier
        for node in nodes_between(outputs, (), first_number)
        for earlier in node.next_functions
    }
    return [i for i, t in enumerate(outputs) if t.grad_fn and (t.grad_fn, t.output_nr) in below]


def mark_backward(
    outputs: list[Tensor], inputs: list[Tensor], first_number: int, note: str
) -> bool:
    """Add ``note`` to errors from a branch's backward. Tell whether it has custom Functions."""
    nodes = list(filter(internals.is_python_node, nodes_between(outputs, inputs, first_number)))
    tables = [internals.tensor_hooks(tensor) for tensor in outputs if tensor.grad_fn is not None]
    for node in nodes:
        for method in ("apply", "apply_boxed"):
            if hasattr(node, method):
                setattr(node, method, _noting(vars(node).get(method) or _weak(node, method), note))
        if not internals.under_dispatch_mode():  # A watcher would take the look-up for a new hook.
            tables.append(internals.node_hooks(node))
    for table in filter(None, tables):
        table.update({key: _noting(hook, note) for key, hook in table.items()})
    return bool(nodes)


def _weak(node: Any, method: str) -> Callable[..., Any]:
    # A bound method would tie the node into a cycle, and keep its saved tensors alive.
    reference, function = weakref.ref(node), getattr(type(node), method)
    return lambda *args: function(reference(), *args)


def _noting(function: Callable[..., Any], note: str) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        try:
            return function(*args)
        except BaseException as error:
            add_note(error, note)
            raise

    return call
