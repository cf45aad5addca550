"""The steps of SGD, Adam and AdamW, with settings that are read from the device.

Torch's own steps freeze their settings into a graph. A rule here has two halves: ``settings``,
which the host works out in double precision, and ``step``, which reads them. ``step`` is written
in an ``Arithmetic``, so it runs on tensors or on lists of them, and also writes the CUDA kernel.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from .arithmetic import Arithmetic

Named = Mapping[str, Any]

_SMALLEST_RATE = 1e-30  # The inverse of a smaller one could overflow in float32.


class Form(NamedTuple):
    """The options of a parameter group that change which kernels run."""

    maximize: bool
    decays: bool
    decoupled: bool
    momentum: bool
    nesterov: bool
    amsgrad: bool

    @classmethod
    def of(cls, group: Named) -> "Form":
        return cls(
            bool(group["maximize"]),
            bool(group["weight_decay"]),
            bool(group.get("decoupled_weight_decay")),
            bool(group.get("momentum")),
            bool(group.get("nesterov")),
            bool(group.get("amsgrad")),
        )


class SgdRule:
    SETTINGS = "decay", "lr", "momentum", "-gain"

    @staticmethod
    def state_names(form: Form) -> tuple[str, ...]:
        return ("momentum_buffer",) if form.momentum else ()

    @staticmethod
    def settings(group: Named, count: float = math.inf) -> list[float]:
        decay, lr, momentum = (float(group[name]) for name in ("weight_decay", "lr", "momentum"))
        return [decay, lr, momentum, float(group["dampening"]) - 1]

    @staticmethod
    def step(
        ops: Arithmetic, form: Form, weight: Any, gradient: Any, state: Named, settings: Named
    ) -> None:
        gradient = _effective_gradient(ops, form, weight, gradient, settings)
        if form.momentum:
            buffer, momentum = state["momentum_buffer"], settings["momentum"]
            ops.mul_(buffer, momentum)
            ops.sub_product_(buffer, gradient, settings["-gain"])
            gradient = ops.add_product(gradient, buffer, momentum) if form.nesterov else buffer
        ops.sub_product_(weight, gradient, settings["lr"])


class AdamRule:
    """Adam's and AdamW's step: ``weight -= mean / (sqrt(square) * root_scale + root_shift)``."""

    SETTINGS = "decay", "shrink", "1-beta1", "beta2", "beta2-1", "root_scale", "root_shift"

    @staticmethod
    def state_names(form: Form) -> tuple[str, ...]:
        return ("exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if form.amsgrad else []))

    @staticmethod
    def settings(group: Named, count: float = math.inf) -> list[float]:
        """Return the values of ``SETTINGS`` at step ``count``. The default corrects no bias."""
        decay, lr, eps = (float(group[name]) for name in ("weight_decay", "lr", "eps"))
        beta1, beta2 = betas = list(map(float, group["betas"]))
        scale, shift = (1 / lr, eps / lr) if abs(lr) > _SMALLEST_RATE else (0.0, math.inf)
        scale, shift = AdamRule.corrected(scale, shift, betas, count)
        return [decay, 1 - lr * decay, 1 - beta1, beta2, beta2 - 1, scale, shift]

    @staticmethod
    def corrected(scale: Any, shift: Any, betas: Iterable[Any], count: Any) -> tuple[Any, Any]:
        """Correct ``root_scale`` and ``root_shift`` for bias. It takes numbers or tensors."""
        first, second = (1 - beta**count for beta in betas)
        return scale * (first / second**0.5), shift * first

    @staticmethod
    def step(
        ops: Arithmetic, form: Form, weight: Any, gradient: Any, state: Named, settings: Named
    ) -> None:
        gradient = _effective_gradient(ops, form, weight, gradient, settings)
        if form.decays and form.decoupled:
            ops.mul_(weight, settings["shrink"])
        mean, square = state["exp_avg"], state["exp_avg_sq"]
        ops.lerp_(mean, gradient, settings["1-beta1"])
        ops.mul_(square, settings["beta2"])
        ops.sub_square_(square, gradient, settings["beta2-1"])
        if form.amsgrad:
            ops.maximum_(state["max_exp_avg_sq"], square)
            square = state["max_exp_avg_sq"]
        ops.sub_over_root_(weight, mean, square, settings["root_scale"], settings["root_shift"])


def _effective_gradient(
    ops: Arithmetic, form: Form, weight: Any, gradient: Any, settings: Named
) -> Any:
    if form.maximize:
        gradient = ops.neg(gradient)
    if form.decays and not form.decoupled:
        gradient = ops.add_product(gradient, weight, settings["decay"])
    return gradient


Rule = type[SgdRule] | type[AdamRule]

# By exact type, since a subclass may step in its own way.
RULES: dict[type, Rule] = {torch.optim.SGD: SgdRule}
RULES |= dict.fromkeys((torch.optim.Adam, torch.optim.AdamW), AdamRule)
