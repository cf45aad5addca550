"""Torch's elementwise operations as expressions on scalars.

A formula takes the operation's arguments in the order of its schema. Tensors among them are
scalars of one dtype. Each formula treats NaN, infinity and 0 as torch does.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from .scalars import BOOL, Scalar, where

Formula = Callable[..., Scalar]
_FUNCTIONS = (
    "exp exp2 expm1 log log2 log10 log1p sqrt sin cos tan asin acos atan sinh cosh tanh "
    "asinh acosh atanh erf erfc lgamma digamma atan2 hypot copysign fmod"
)
_ROUNDINGS = {"floor": "floor", "ceil": "ceil", "trunc": "trunc", "round": "rint"}


def _calling(name: str) -> Formula:
    def call(x: Scalar, *others: Any) -> Scalar:
        if not x.dtype.is_floating_point:
            raise NotImplementedError
        return x.call(name, *others)

    return call


def _rounding(name: str) -> Formula:
    return lambda x: x.call(name) if x.dtype.is_floating_point else x


def _abs(x: Scalar) -> Scalar:
    return x.call("fabs") if x.dtype.is_floating_point else where(x < 0, -x, x)


def _sign(x: Scalar) -> Scalar:
    return x.like(x > 0) - x.like(x < 0)


def maximum(x: Scalar, other: Any) -> Scalar:
    return x | other if x.dtype is BOOL else where((x > other) | x.isnan(), x, other)


def minimum(x: Scalar, other: Any) -> Scalar:
    return x & other if x.dtype is BOOL else where((x < other) | x.isnan(), x, other)


def _clamp(x: Scalar, low: Any, high: Any) -> Scalar:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def _power(base: Any, exponent: Any) -> Scalar:
    if not isinstance(base, Scalar):
        return exponent.like(base).call("pow", exponent)
    if isinstance(exponent, Scalar) or exponent not in (0, 0.5, -0.5, 1, -1, 2, -2, 3, 4):
        if not base.dtype.is_floating_point:
            raise NotImplementedError
        return base.call("pow", exponent)
    if exponent <= 0:
        return 1 / _power(base, -exponent) if exponent else base.like(1)
    if exponent == 0.5:
        return base.call("sqrt")
    return base if exponent == 1 else _power(base, exponent // 2) * _power(base, -(-exponent // 2))


def _divide(x: Scalar, other: Any, rounding_mode: str | None = None) -> Scalar:
    if rounding_mode is not None:
        raise NotImplementedError
    return x / other


def _remainder(x: Scalar, other: Any) -> Scalar:
    if not x.dtype.is_floating_point:
        other = x.like(other)
        other = where(other.eq(0) | other.eq(-1), 1, other)  # % 0 and % -1 can crash.
        return (x % other + other) % other
    rest = x.call("fmod", other)
    return where(rest.ne(0) & (rest < 0).ne(x.like(other) < 0), rest + other, rest)


def _sigmoid(x: Scalar) -> Scalar:
    return 1 / (1 + (-x).call("exp"))


def _softplus(x: Scalar, beta: float, threshold: float) -> Scalar:
    return where(x * beta > threshold, x, (x * beta).call("exp").call("log1p") / beta)


def _softplus_backward(gradient: Scalar, x: Scalar, beta: float, threshold: float) -> Scalar:
    raised = (x * beta).call("exp")
    return where(x * beta > threshold, gradient, gradient * raised / (raised + 1))


def _gelu(x: Scalar, approximate: str) -> Scalar:
    if approximate == "none":
        return x * 0.5 * (1 + (x * math.sqrt(0.5)).call("erf"))
    return x * 0.5 * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))).call("tanh"))


def _nan_to_num(x: Scalar, nan: Any, high: Any, low: Any) -> Scalar:
    if not x.dtype.is_floating_point:
        return x
    most = torch.finfo(x.dtype).max
    x = where(x.isnan(), nan or 0, x)
    x = where(x.eq(math.inf), most if high is None else high, x)
    return where(x.eq(-math.inf), -most if low is None else low, x)


def _xlogy(x: Any, y: Any) -> Scalar:
    x, y = (x, x.like(y)) if isinstance(x, Scalar) else (y.like(x), y)
    return where(x.eq(0) & ~y.isnan(), 0, x * y.call("log"))


def _logaddexp(x: Scalar, y: Scalar) -> Scalar:
    is_same_infinity = x.eq(y) & _abs(x).eq(math.inf)
    return where(is_same_infinity, x, maximum(x, y) + (-_abs(x - y)).call("exp").call("log1p"))


def _sinc(x: Scalar) -> Scalar:
    return where(x.eq(0), 1, (x * math.pi).call("sin") / (x * math.pi))


def _lerp(start: Scalar, end: Scalar, weight: Any) -> Scalar:
    weight, gap = start.like(weight), end - start
    return where(_abs(weight) < 0.5, start + weight * gap, end - gap * (1 - weight))


def _plus(x: Scalar, other: Any, alpha: float = 1) -> Scalar:
    return x | other if x.dtype is BOOL else x + x.like(other) * alpha


ARITHMETIC: dict[str, Formula] = {
    **{name: _calling(name) for name in _FUNCTIONS.split()},
    **{name: _rounding(function) for name, function in _ROUNDINGS.items()},
    "add": _plus,
    "sub": lambda x, other, alpha=1: x - x.like(other) * alpha,
    "rsub": lambda x, other, alpha=1: x.like(other) - x * alpha,
    "mul": lambda x, other: x & other if x.dtype is BOOL else x * other,
    "div": _divide,
    "neg": lambda x: -x,
    "abs": _abs,
    "sign": _sign,
    "sgn": _sign,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / x.call("sqrt"),
    "pow": _power,
    "remainder": _remainder,
    "maximum": maximum,
    "minimum": minimum,
    "fmax": lambda x, y: where((x > y) | y.isnan(), x, y),
    "fmin": lambda x, y: where((x < y) | y.isnan(), x, y),
    "clamp": _clamp,
    "clamp_min": maximum,
    "clamp_max": minimum,
    "hardtanh": _clamp,
    "addcmul": lambda x, first, second, value: x + first * value * second,
    "addcdiv": lambda x, first, second, value: x + first * value / second,
    "lerp": _lerp,
    "nan_to_num": _nan_to_num,
    "xlogy": _xlogy,
    "logaddexp": _logaddexp,
    "sinc": _sinc,
    "deg2rad": lambda x: x * (math.pi / 180),
    "rad2deg": lambda x: x * (180 / math.pi),
    "relu": lambda x: maximum(x, 0),
    "threshold_backward": lambda gradient, x, threshold: where(x <= threshold, 0, gradient),
    "leaky_relu": lambda x, slope: where(x > 0, x, x * slope),
    "leaky_relu_backward": lambda gradient, x, slope, _: where(x > 0, gradient, gradient * slope),
    "sigmoid": _sigmoid,
    "sigmoid_backward": lambda gradient, y: gradient * (1 - y) * y,
    "tanh_backward": lambda gradient, y: gradient * (1 - y * y),
    "softplus": _softplus,
    "softplus_backward": _softplus_backward,
    "silu": lambda x: x / (1 + (-x).call("exp")),
    "gelu": _gelu,
    "bitwise_and": lambda x, other: x & other,
    "bitwise_or": lambda x, other: x | other,
    "bitwise_not": lambda x: ~x if x.dtype is BOOL else -1 - x,
}

# The formulas whose results are booleans.
PREDICATES: dict[str, Formula] = {
    "eq": lambda x, other: x.eq(other),
    "ne": lambda x, other: x.ne(other),
    "lt": lambda x, other: x < other,
    "le": lambda x, other: x <= other,
    "gt": lambda x, other: x > other,
    "ge": lambda x, other: x >= other,
    "isnan": Scalar.isnan,
    "isinf": lambda x: _abs(x).eq(math.inf) if x.dtype.is_floating_point else x.isnan(),
    "logical_not": lambda x: ~x.to(BOOL),
    "logical_and": lambda x, y: x.to(BOOL) & y,
    "logical_or": lambda x, y: x.to(BOOL) | y,
    "logical_xor": lambda x, y: x.to(BOOL).ne(y),
}
