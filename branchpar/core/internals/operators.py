"""Read the schemas and kernels of torch's operators, and call operators that are not public."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .fail_safe import optional, required

if TYPE_CHECKING:
    from torch._ops import OpOverload
else:
    OpOverload = type(torch.ops.aten.add.Tensor)

_OWN_KERNELS = ("CPU", "CUDA", "CompositeExplicitAutograd")


@required
def decomposition(operator: OpOverload) -> Callable[..., Any]:
    """Return torch's decomposition of the operator into simpler operations."""
    return torch._decomp.decomposition_table[operator]


def composite_kernel(operator: OpOverload) -> Callable[..., Any] | None:
    """Return the operator's CompositeImplicitAutograd kernel, or None if it runs another way."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    name, composite = operator.name(), torch._C.DispatchKey.CompositeImplicitAutograd
    if not torch._C._dispatch_has_kernel(name) or not has_kernel(name, composite):
        return None
    if any(has_kernel(name, key) for key in _OWN_KERNELS):
        return None
    return lambda *args, **kwargs: operator._op_dk(composite, *args, **kwargs)


def has_autocast_kernel(operator: OpOverload, device_type: str) -> bool:
    """Tell whether autocast casts the operator's arguments, and then stays off inside it."""
    key = f"Autocast{device_type.upper()}"
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key)


def written_parameters(operator: OpOverload) -> list[tuple[int, str]]:
    """Return the position and name of each argument that the operator writes to."""
    arguments = operator._schema.arguments
    # Batch normalisation updates its statistics without saying so in its schema.
    undeclared: tuple[str, ...] = (
        ("running_mean", "running_var") if "backward" not in operator.name() else ()
    )
    undeclared += ("reserve",) if "rnn_backward" in operator.name() else ()
    return [
        (position, argument.name)
        for position, argument in enumerate(arguments)
        if (argument.alias_info and argument.alias_info.is_write) or argument.name in undeclared
    ]


def parameter_names(operator: OpOverload) -> list[str]:
    return [argument.name for argument in operator._schema.arguments]


@cache
def default_arguments(operator: OpOverload) -> dict[str, Any]:
    """Return each argument's default, or None, by name in schema order. Do not change the dict."""
    return {argument.name: argument.default_value for argument in operator._schema.arguments}


def has_out_argument(operator: OpOverload) -> bool:
    return any(argument.is_out for argument in operator._schema.arguments)


@cache
def cpu_out_variant(operator: OpOverload) -> tuple[OpOverload, str] | None:
    """Return the operator's ``out=`` overload for the CPU and that argument's name, or None."""
    signature = [(argument.name, str(argument.type)) for argument in operator._schema.arguments]
    for name in operator.overloadpacket.overloads():
        other = getattr(operator.overloadpacket, name)
        *inputs, last = other._schema.arguments
        fits = (
            last.is_out
            and [(argument.name, str(argument.type)) for argument in inputs] == signature
        )
        if fits and torch._C._dispatch_has_kernel(other.name()):
            has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key(other.name(), "CPU")
            return (other, last.name) if has_kernel else None
    return None


@required
def softmax_backward(gradient: Tensor, output: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    return torch.ops.aten._softmax_backward_data(gradient, output, dim, dtype)


@optional("fused recurrent layers are slower", lambda cell: None)
def fused_gates(cell: str) -> Callable[..., Any] | None:
    """Return the fused CUDA kernel of an "lstm" or "gru" cell. It takes two matmuls and a state."""
    return getattr(torch.ops.aten, f"_thnn_fused_{cell}_cell")


# Operations on lists of tensors, a few kernels for the whole list


def _foreach(name: str, method: Callable[..., Tensor]) -> Callable[..., Any]:
    def one_by_one(tensors: Sequence[Tensor], *others: Any, **options: Any) -> list[Tensor]:
        columns = [x if isinstance(x, list | tuple) else [x] * len(tensors) for x in others]
        return list(map(partial(method, **options), tensors, *columns))

    @optional("updates and copies launch a kernel for each tensor", one_by_one)
    def together(*args: Any, **options: Any) -> Any:
        return getattr(torch, name)(*args, **options)

    return together


foreach_add_ = _foreach("_foreach_add_", Tensor.add_)
foreach_copy_ = _foreach("_foreach_copy_", Tensor.copy_)
foreach_div = _foreach("_foreach_div", Tensor.div)
foreach_div_ = _foreach("_foreach_div_", Tensor.div_)
foreach_maximum_ = _foreach("_foreach_maximum_", Tensor.clamp_min_)
foreach_mul = _foreach("_foreach_mul", Tensor.mul)
foreach_mul_ = _foreach("_foreach_mul_", Tensor.mul_)
foreach_neg = _foreach("_foreach_neg", Tensor.neg)
foreach_sqrt = _foreach("_foreach_sqrt", Tensor.sqrt)


def subtract_(tensors: list[Tensor], others: list[Tensor], scale: Tensor) -> None:
    """Do ``tensor -= scale * other``, with a scale that is read on the device."""
    foreach_add_(tensors, foreach_mul(others, scale), alpha=-1)


@optional("updates take more passes", subtract_)
def fused_subtract_(tensors: list[Tensor], others: list[Tensor], scale: Tensor) -> None:
    """Do ``tensor -= scale * other`` in one fused pass, for dense tensors and a float32 scale."""
    settings: Any = dict.fromkeys(("weight_decay", "momentum", "dampening"), 0.0)
    settings |= dict.fromkeys(("nesterov", "maximize", "is_first_step"), False)
    torch._fused_sgd_(tensors, others, [], lr=scale, **settings)
