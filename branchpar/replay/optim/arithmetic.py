"""The elementwise operations of optimizer steps: on tensors, on lists, and as CUDA source."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...core import internals

_Tensors = list[Tensor]


class Arithmetic(NamedTuple):
    """A backend for the elementwise operations of optimizer steps. ``_CUDA`` has the formulas.

    Operands come first and settings last. A name that ends in ``_`` writes to its first operand.
    """

    neg: Callable[..., Any]
    add_product: Callable[..., Any]
    mul_: Callable[..., Any]
    sub_product_: Callable[..., Any]
    sub_square_: Callable[..., Any]
    lerp_: Callable[..., Any]
    maximum_: Callable[..., Any]
    sub_over_root_: Callable[..., Any]


# With fma, SGD rounds just where torch's kernels do. Some networks magnify any difference.
_CUDA = {
    "neg": "-{0}",
    "add_product": "fma({1}, {2}, {0})",
    "mul_": "{0} * {1}",
    "sub_product_": "fma({1}, -{2}, {0})",
    "sub_square_": "{0} - {1} * {1} * {2}",
    "lerp_": "{2} < T(0.5) ? {0} + {2} * ({1} - {0}) : {1} - ({1} - {0}) * (1 - {2})",
    "maximum_": "{0} > {1} || isnan({0}) ? {0} : {1}",
    "sub_over_root_": "{0} - {1} / ({4} + sqrt({2}) * {3})",
}


def as_cuda(statements: list[str]) -> Arithmetic:
    """Return an ``Arithmetic`` that appends CUDA code on ``T`` variables to ``statements``."""

    def write(name: str, *operands: str) -> str:
        result = f"v{len(statements)}"
        target = operands[0] if name.endswith("_") else f"const T {result}"
        statements.append(f"{target} = {_CUDA[name].format(*operands)};")
        return result

    return Arithmetic(**{name: partial(write, name) for name in _CUDA})


def on_tensors(scratch: Tensor | None = None) -> Arithmetic:
    """Return an ``Arithmetic`` on tensors, with few passes over memory. Settings may broadcast."""

    def sub_over_root_(x: Tensor, y: Tensor, square: Tensor, scale: Tensor, shift: Tensor) -> None:
        root = torch.sqrt(square, out=scratch)
        x.addcdiv_(y, torch.addcmul(shift, root, scale, out=scratch), value=-1)

    return Arithmetic(
        neg=Tensor.neg,
        add_product=Tensor.addcmul,
        mul_=Tensor.mul_,
        sub_product_=partial(Tensor.addcmul_, value=-1),
        sub_square_=lambda x, y, scale: x.addcmul_(torch.mul(y, y, out=scratch), scale, value=-1),
        lerp_=Tensor.lerp_,
        maximum_=lambda x, y: torch.maximum(x, y, out=x),
        sub_over_root_=sub_over_root_,
    )


def _add_product(xs: _Tensors, ys: _Tensors, scale: Tensor) -> _Tensors:
    sums = list(internals.foreach_mul(ys, scale))
    internals.foreach_add_(sums, xs)
    return sums


def _sub_product_(xs: _Tensors, ys: _Tensors, scale: Tensor) -> None:
    is_flat = scale.dtype is torch.float32 and all(map(_are_dense_alike, xs, ys))
    (internals.fused_subtract_ if is_flat else internals.subtract_)(xs, list(ys), scale)


def _are_dense_alike(x: Tensor, y: Tensor) -> bool:
    is_dense = x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last)
    return is_dense and x.stride() == y.stride()


def _lerp_(xs: _Tensors, ys: _Tensors, weight: Tensor) -> None:
    internals.foreach_mul_(xs, 1 - weight)
    _sub_product_(xs, ys, -weight)


def _sub_over_root_(
    xs: _Tensors, ys: _Tensors, squares: _Tensors, scale: Tensor, shift: Tensor
) -> None:
    roots = internals.foreach_sqrt(squares)
    internals.foreach_mul_(roots, scale)
    internals.foreach_add_(roots, shift, alpha=1.0)  # Without alpha, torch reads it on the host.
    internals.foreach_add_(xs, internals.foreach_div(ys, roots), alpha=-1)


# Few kernels for many tensors. Each setting is a tensor without dimensions.
ON_LISTS = Arithmetic(
    neg=internals.foreach_neg,
    add_product=_add_product,
    mul_=internals.foreach_mul_,
    sub_product_=_sub_product_,
    sub_square_=lambda xs, ys, scale: _sub_product_(xs, internals.foreach_mul(ys, ys), scale),
    lerp_=_lerp_,
    maximum_=internals.foreach_maximum_,
    sub_over_root_=_sub_over_root_,
)
