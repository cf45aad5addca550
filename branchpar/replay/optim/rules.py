"""SGD, Adam and AdamW on lists of tensors, with every setting read from the device.

Torch's own steps freeze their settings into a graph. Each rule here has two halves: the numbers
that the host works out in double precision before a replay, and the kernels that read them.
``apply`` launches few kernels for many tensors. ``apply_dense`` makes fewer passes over a single
large one, and its settings may differ from row to row. On CUDA, ``kernel.py`` replaces both.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...core.internals import (
    foreach_add_,
    foreach_div,
    foreach_div_,
    foreach_maximum_,
    foreach_mul,
    foreach_mul_,
    foreach_neg,
    foreach_sqrt,
    fused_subtract_,
    subtract_,
)

Group = Mapping[str, Any]
Scalars = Mapping[str, Tensor]
State = Mapping[str, list[Tensor]]

_SMALLEST_STEP = 1e-30  # The inverse of a smaller one could overflow in float32.


class Form(NamedTuple):
    """The settings that change which kernels run, and so need a recording of their own."""

    maximize: bool
    decays: bool
    decoupled: bool
    momentum: bool
    nesterov: bool
    amsgrad: bool

    @classmethod
    def of(cls, group: Group) -> "Form":
        return cls(
            bool(group["maximize"]),
            bool(group["weight_decay"]),
            bool(group.get("decoupled_weight_decay")),
            bool(group.get("momentum")),
            bool(group.get("nesterov")),
            bool(group.get("amsgrad")),
        )


class SgdRule:
    @staticmethod
    def state_names(form: Form) -> tuple[str, ...]:
        return ("momentum_buffer",) if form.momentum else ()

    @staticmethod
    def scalars(group: Group, count: float) -> dict[str, float]:
        momentum = float(group["momentum"])
        return {
            "lr": float(group["lr"]),
            "decay": float(group["weight_decay"]),
            "momentum": momentum,
            "-gain": float(group["dampening"]) - 1,
        }

    @staticmethod
    def apply(
        form: Form, parameters: list[Tensor], gradients: list[Tensor], state: State, at: Scalars
    ) -> None:
        gradients = _effective(form, parameters, gradients, at)
        if form.momentum:
            buffers = state["momentum_buffer"]
            foreach_mul_(buffers, at["momentum"])
            _subtract_(buffers, gradients, at["-gain"])
            gradients = _plus(gradients, buffers, at["momentum"]) if form.nesterov else buffers
        _subtract_(parameters, gradients, at["lr"])

    @staticmethod
    def apply_dense(
        form: Form, parameter: Tensor, gradient: Tensor, state: Scalars, at: Scalars
    ) -> None:
        gradient = _effective_dense(form, parameter, gradient, at)
        if form.momentum:
            buffer = state["momentum_buffer"].mul_(at["momentum"])
            buffer.addcmul_(gradient, at["-gain"], value=-1)
            gradient = gradient.addcmul(buffer, at["momentum"]) if form.nesterov else buffer
        parameter.addcmul_(gradient, at["lr"], value=-1)


class AdamRule:
    @staticmethod
    def state_names(form: Form) -> tuple[str, ...]:
        return ("exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if form.amsgrad else []))

    @staticmethod
    def scalars(group: Group, count: float) -> dict[str, float]:
        lr, decay = float(group["lr"]), float(group["weight_decay"])
        first, second = map(float, group["betas"])
        step_size, correction = lr / (1 - first**count), (1 - second**count) ** 0.5
        eps, moves = float(group["eps"]), abs(step_size) > _SMALLEST_STEP
        return {
            "step_size": step_size,
            "decay": decay,
            "shrink": 1 - lr * decay,
            "first": first,
            "first_gain": 1 - first,
            "-first_gain": first - 1,
            "second": second,
            "-second_gain": second - 1,
            "correction": correction,
            "eps": eps,
            # The step is mean / (root * root_scale + root_shift).
            "root_scale": 1 / (correction * step_size) if moves else 0.0,
            "root_shift": eps / step_size if moves else math.inf,
        }

    @staticmethod
    def apply(
        form: Form, parameters: list[Tensor], gradients: list[Tensor], state: State, at: Scalars
    ) -> None:
        gradients = _effective(form, parameters, gradients, at)
        if form.decays and form.decoupled:
            foreach_mul_(parameters, at["shrink"])
        means, squares = state["exp_avg"], state["exp_avg_sq"]
        foreach_mul_(means, at["first"])
        _subtract_(means, gradients, at["-first_gain"])
        foreach_mul_(squares, at["second"])
        _subtract_(squares, list(foreach_mul(gradients, gradients)), at["-second_gain"])
        if form.amsgrad:
            foreach_maximum_(state["max_exp_avg_sq"], squares)
            squares = state["max_exp_avg_sq"]
        roots = foreach_sqrt(squares)
        foreach_div_(roots, at["correction"])
        foreach_add_(roots, at["eps"], alpha=1.0)  # Without alpha, torch reads eps on the host.
        _subtract_(parameters, list(foreach_div(means, roots)), at["step_size"])

    @staticmethod
    def apply_dense(
        form: Form, parameter: Tensor, gradient: Tensor, state: Scalars, at: Scalars
    ) -> None:
        gradient = _effective_dense(form, parameter, gradient, at)
        if form.decays and form.decoupled:
            parameter.mul_(at["shrink"])
        mean = state["exp_avg"].lerp_(gradient, at["first_gain"])
        scratch = torch.mul(gradient, gradient, out=state.get("scratch"))
        square = state["exp_avg_sq"].mul_(at["second"])
        square.addcmul_(scratch, at["-second_gain"], value=-1)
        if form.amsgrad:
            square = torch.maximum(state["max_exp_avg_sq"], square, out=state["max_exp_avg_sq"])
        torch.sqrt(square, out=scratch)
        torch.addcmul(at["root_shift"], scratch, at["root_scale"], out=scratch)
        parameter.addcdiv_(mean, scratch, value=-1)


Rule = type[SgdRule] | type[AdamRule]

# By exact type, since a subclass may step in its own way.
RULES: dict[type, Rule] = {torch.optim.SGD: SgdRule}
RULES |= dict.fromkeys((torch.optim.Adam, torch.optim.AdamW), AdamRule)


def _effective(
    form: Form, parameters: list[Tensor], gradients: list[Tensor], at: Scalars
) -> list[Tensor]:
    if form.maximize:
        gradients = list(foreach_neg(gradients))
    if form.decays and not form.decoupled:
        gradients = _plus(gradients, parameters, at["decay"])
    return gradients


def _effective_dense(form: Form, parameter: Tensor, gradient: Tensor, at: Scalars) -> Tensor:
    if form.maximize:
        gradient = -gradient
    if form.decays and not form.decoupled:
        gradient = gradient.addcmul(parameter, at["decay"])
    return gradient


def _plus(tensors: list[Tensor], others: list[Tensor], scale: Tensor) -> list[Tensor]:
    sums = list(foreach_mul(others, scale))
    foreach_add_(sums, tensors)
    return sums


def _subtract_(tensors: list[Tensor], others: list[Tensor], scale: Tensor) -> None:
    pairs = zip(tensors, others, strict=True)
    if scale.dtype is torch.float32 and all(_lie_alike(*pair) for pair in pairs):
        fused_subtract_(tensors, others, scale)
    else:
        subtract_(tensors, others, scale)


def _lie_alike(first: Tensor, second: Tensor) -> bool:
    """The fused kernel walks through memory, so both must be dense and in the same order."""
    is_dense = first.is_contiguous() or first.is_contiguous(memory_format=torch.channels_last)
    return is_dense and first.stride() == second.stride()
