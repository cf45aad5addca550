"""Complex numbers as pairs of scalars, and torch's elementwise operations on them.

The sign of an imaginary 0 says on which side of a branch cut a number lies. So the formulas take
the same steps as torch, even steps that seem to change nothing, such as a product with 1 + 0j.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .formulas import ARITHMETIC
from .scalars import Scalar, where


@dataclass(frozen=True)
class Complex:
    real: Scalar
    imag: Scalar

    def like(self, value: "Complex | Scalar | complex") -> "Complex":
        """Convert a number, a scalar or a complex value to a ``Complex`` of the same dtype."""
        if isinstance(value, Complex | complex):
            return Complex(self.real.like(value.real), self.real.like(value.imag))
        real = self.real.like(value)
        return Complex(real, real if real is real.graph.zero(real.dtype) else real.like(0))

    def conj(self) -> "Complex":
        return Complex(self.real, -self.imag)

    def __neg__(self) -> "Complex":
        return Complex(-self.real, -self.imag)

    def __add__(self, other: Any) -> "Complex":
        other = self.like(other)
        return Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Any) -> "Complex":
        other = self.like(other)
        return Complex(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: Any) -> "Complex":
        a, b, c, d = self.real, self.imag, (other := self.like(other)).real, other.imag
        return Complex(a * c - b * d, a * d + b * c)

    def __truediv__(self, other: Any) -> "Complex":
        """Divide by Smith's method, in which no square overflows."""
        a, b, c, d = self.real, self.imag, (other := self.like(other)).real, other.imag
        is_wide = c.call("fabs") >= d.call("fabs")
        larger, smaller = where(is_wide, c, d), where(is_wide, d, c)
        ratio = where(larger.eq(0), 0, smaller / larger)
        scale = 1 / where(larger.eq(0), 0, larger + smaller * ratio)
        first, second = where(is_wide, 1, ratio), where(is_wide, ratio, 1)
        return Complex((a * first + b * second) * scale, (b * first - a * second) * scale)


Value = Scalar | Complex


def by_part(function: Callable[..., Scalar], *values: Any) -> Any:
    """Call a real function on scalars, or on complex values' real and imaginary parts in turn."""
    if not isinstance(values[0], Complex):
        return function(*values)
    return Complex(function(*(v.real for v in values)), function(*(v.imag for v in values)))


def _abs(z: Complex) -> Scalar:
    return z.real.call("hypot", z.imag)


def _angle(z: Complex) -> Scalar:
    return z.imag.call("atan2", z.real)


def _polar(size: Scalar, angle: Scalar) -> Complex:
    return Complex(size * angle.call("cos"), size * angle.call("sin"))


def _exp(z: Complex) -> Complex:
    return _polar(z.real.call("exp"), z.imag)


def _log(z: Complex) -> Complex:
    return Complex(_abs(z).call("log"), _angle(z))


def _sqrt(z: Complex) -> Complex:
    larger = ((_abs(z) + z.real.call("fabs")) / 2).call("sqrt")
    smaller = where(larger.eq(0), 0, z.imag.call("fabs") / (2 * larger))
    real, imag = where(z.real < 0, smaller, larger), where(z.real < 0, larger, smaller)
    return Complex(real, imag.call("copysign", z.imag))


def _sinh(z: Complex) -> Complex:
    x, y = z.real, z.imag
    return Complex(x.call("sinh") * y.call("cos"), x.call("cosh") * y.call("sin"))


def _cosh(z: Complex) -> Complex:
    x, y = z.real, z.imag
    return Complex(x.call("cosh") * y.call("cos"), x.call("sinh") * y.call("sin"))


def _tanh(z: Complex) -> Complex:
    z = Complex(ARITHMETIC["clamp"](z.real, -30, 30), z.imag)  # Beyond, it is 1 or -1.
    sinh, cos = z.real.call("sinh"), z.imag.call("cos")
    size = sinh * sinh + cos * cos
    return Complex(sinh * z.real.call("cosh") / size, z.imag.call("sin") * cos / size)


def _times_i(z: Complex) -> Complex:
    return Complex(-z.imag, z.real)


def _zero_at_zero(z: Complex, value: Complex) -> Complex:
    return by_part(lambda part: where(z.real.eq(0) & z.imag.eq(0), 0, part), value)


def _power(base: Any, exponent: Any) -> Complex:
    base = base if isinstance(base, Complex) else exponent.like(base)
    if isinstance(exponent, Complex) or exponent not in (0, 0.5, -0.5, 1, -1, 2, -2, 3):
        return _zero_at_zero(base, _exp(_log(base) * exponent))
    if (exponent := exponent.real) <= 0:
        return base.like(1) / _power(base, -exponent) if exponent else base.like(1)
    if exponent == 0.5:
        return _sqrt(base)
    return base if exponent == 1 else base * _power(base, exponent - 1)


COMPLEX: dict[str, Callable[..., Value]] = {
    "add": lambda z, other, alpha=1: z + z.like(other) * alpha,
    "sub": lambda z, other, alpha=1: z + z.like(other) * -alpha,
    "rsub": lambda z, other, alpha=1: z.like(other) + z * -alpha,
    "mul": lambda z, other: z * other,
    "div": lambda z, other, rounding_mode=None: z / other,
    "neg": lambda z: -z,
    "reciprocal": lambda z: z.like(1) / z,
    "conj_physical": Complex.conj,
    "abs": _abs,
    "angle": _angle,
    "sgn": lambda z: _zero_at_zero(z, by_part(lambda part: part / _abs(z), z)),
    "exp": _exp,
    "log": _log,
    "sqrt": _sqrt,
    "pow": _power,
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "tanh_backward": lambda gradient, y: gradient * (y.like(1) - y * y).conj(),
    "sin": lambda z: -_times_i(_sinh(_times_i(z))),
    "cos": lambda z: _cosh(_times_i(z)),
    "eq": lambda z, other: z.real.eq(z.like(other).real) & z.imag.eq(z.like(other).imag),
    "complex": lambda real, imag: Complex(real.real, imag.real),
    "polar": lambda size, angle: _polar(size.real, angle.real),
}
