"""Build the cache key of a call, so that it only meets recordings made for the same kind."""

import enum
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager
from types import BuiltinFunctionType, EllipsisType, FunctionType, NoneType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...branches.execution import executor_hook, workers
from ...core import internals, trees
from ...core.each import Call, Each
from ...core.per_thread import PerThread
from ...core.placement import CPU, is_plain
from ...core.reasons import Cause, Unreplayable
from ...core.runtime import streams
from ...core.state.kinds import dict_of

_CONSTANTS = (
    *(NoneType, EllipsisType, bool, int, str, bytes, range, frozenset, enum.Enum, type),
    *(FunctionType, BuiltinFunctionType),
    *(torch.dtype, torch.device, torch.Size, torch.memory_format, torch.layout),
)
_NUMBERS = float, complex, np.generic
_BUILT_IN = tuple, list, dict
_is_eager = PerThread(False)


def eagerly() -> AbstractContextManager[None]:
    """Return a context in which this thread replays nothing."""
    return _is_eager.set_to(True)


def must_run_eagerly() -> bool:
    """Tell whether the context rules out replay, as a dispatch mode or a backward does."""
    return (
        not internals.can_trace()
        or internals.under_dispatch_mode()
        or _is_eager.value
        or internals.under_transform()
        or internals.saved_tensor_hooks() is not None
        or internals.in_custom_function()
        or internals.in_backward()
        or torch.is_anomaly_enabled()
        or streams.is_capturing()
        or workers.is_beside_other_threads()
        or executor_hook.way() != "usual"
    )


def current_modes() -> Hashable:
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        torch.get_default_device() if internals.under_function_mode() else CPU,
        internals.kernel_choices(),
        internals.cublas_clearings(),
        internals.compiler_stance(),
    )


def describe_result(tree: Any) -> tuple[Hashable, list[Tensor]]:
    """Return a key for a result's structure, constants and shapes, and its distinct tensors."""
    tensors: dict[int, tuple[int, Tensor]] = {}
    key = _describe(tree, tensors, (), "a result")
    return key, [tensor for _, tensor in tensors.values()]


def describe_call(call: Call, by_identity: tuple[type, ...] = ()) -> tuple[Hashable, list[Tensor]]:
    """Return a key for a call's structure, constants and shapes, and its distinct tensors."""
    tensors: dict[int, tuple[int, Tensor]] = {}
    values = call[0] if not call[1] else call
    key = [_describe(value, tensors, by_identity, "an argument") for value in values]
    return (bool(call[1]), *key), [tensor for _, tensor in tensors.values()]


def _describe(
    value: Any,
    tensors: dict[int, tuple[int, Tensor]],
    by_identity: tuple[type, ...],
    role: str,
    depth: int = 0,
) -> tuple[Any, ...]:
    if isinstance(value, Tensor):
        if not is_plain(value):
            raise Unreplayable(Cause.ODD_TENSOR(role, general=True))
        index = tensors.setdefault(id(value), (len(tensors), value))[0]
        form = value.shape, value.stride(), value.dtype, value.device, value.requires_grad
        if not (names := value.__dict__):
            return index, *form
        return index, *form, *(name for name in names if not name.startswith("_dynamo"))
    if type(value) is Each:  # The same as below, but quicker.
        return Each, value.dim, _describe(value.values, tensors, by_identity, role, depth + 1)
    if (opened := trees.unpack(value)) is not None:
        depth = trees.deeper(depth)
        children = [_describe(child, tensors, by_identity, role, depth) for child in opened[0]]
        if type(value) not in _BUILT_IN:
            children += [_describe(item, {}, (), role) for item in _attributes_of(value)[0].items()]
        return type(value), _frozen(opened[1]), *children
    if isinstance(value, _NUMBERS):
        return type(value), repr(value)  # NaN equals itself, and -0.0 differs from 0.0.
    if isinstance(value, slice):
        return slice, _describe((value.start, value.stop, value.step), {}, by_identity, role)
    if isinstance(value, _CONSTANTS + by_identity):
        return type(value), value
    raise Unreplayable(Cause.ODD_OBJECT(f"{role} is a {type(value).__name__}", general=True))


def _attributes_of(value: Any) -> tuple[dict[str, Any], list[str]]:
    """Return a container's or tensor's extra attributes: the constants, and the others' names.

    A private one that is no constant is taken to be part of how the container works.
    """
    parts = set(map(id, (trees.unpack(value) or [()])[0]))
    constants, others = {}, []
    for name, attribute in (dict_of(value) or {}).items() if type(value) is not Each else ():
        leaves = [] if id(attribute) in parts else trees.leaves(attribute)
        is_constant = [isinstance(leaf, (*_CONSTANTS, *_NUMBERS)) for leaf in leaves]
        if leaves and all(is_constant) and not isinstance(value, Tensor):
            constants[name] = attribute
        elif not parts.issuperset(map(id, leaves)) and not name.startswith("_"):
            others.append(name)
    return constants, others


def unkeyed_attributes(tree: Any) -> Iterator[tuple[type, str]]:
    """Yield (class, name) for each attribute of a call's arguments that its key leaves out."""
    opened = trees.unpack(tree)
    if opened is not None or isinstance(tree, Tensor):
        yield from ((type(tree), name) for name in _attributes_of(tree)[1])
    for child in opened[0] if opened else ():
        yield from unkeyed_attributes(child)


def clones_of(tensors: list[Tensor]) -> list[Tensor]:
    """Return copies of a call's tensors, with their attributes."""
    clones = [tensor.clone() for tensor in tensors]
    for clone, tensor in zip(clones, tensors, strict=True):
        clone.__dict__.update(tensor.__dict__)
    return clones


def _frozen(context: Any) -> Hashable:
    if isinstance(context, Tensor):
        context = context.tolist()
    if isinstance(context, list | tuple):
        return tuple(map(_frozen, context))
    return context if isinstance(context, Hashable) else repr(context)
