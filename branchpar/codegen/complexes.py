"""Complex numbers as pairs of scalars, and torch's elementwise operations on them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .formulas import ARITHMETIC, maximum
from .scalars import Scalar, where


@dataclass(frozen=True)
class Complex:
    real: Scalar
    imag: Scalar

    def like(self, value: "Complex | Scalar | complex") -> "Complex":
        """Return any value in this one's dtype."""
        if isinstance(value, Complex | complex):
            return Complex(self.real.like(value.real), self.real.like(value.imag))
        return Complex(self.real.like(value), self.real.graph.zero(self.real.dtype))

    def conj(self) -> "Complex":
        return Complex(self.real, -self.imag)

    def __neg__(self) -> "Complex":
        return Complex(-self.real, -self.imag)

    def __add__(self, other: Any) -> "Complex":
        other = self.like(other)
        return Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Any) -> "Complex":
        return self + -self.like(other)

    def __mul__(self, other: Any) -> "Complex":
        a, b, c, d = self.real, self.imag, (other := self.like(other)).real, other.imag
        return Complex(a * c - b * d, a * d + b * c)

    def __truediv__(self, other: Any) -> "Complex":
        c, d = (other := self.like(other)).real, other.imag
        if d is d.graph.zero(d.dtype):
            return Complex(self.real / c, self.imag / c)
        size = maximum(c.call("fabs"), d.call("fabs"))  # So that no square overflows.
        c, d = c / size, d / size
        return self * Complex(c, -d) / ((c * c + d * d) * size)


Value = Scalar | Complex


def by_part(function: Callable[..., Scalar], *values: Any) -> Any:
    """Apply a function of real values to the real parts, and to any imaginary ones."""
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
    return _sinh(z) / _cosh(z)


def _times_i(z: Complex) -> Complex:
    return Complex(-z.imag, z.real)


def _zero_at_zero(z: Complex, value: Complex) -> Complex:
    return by_part(lambda part: where(z.real.eq(0) & z.imag.eq(0), 0, part), value)


def _power(base: Any, exponent: Any) -> Complex:
    base = base if isinstance(base, Complex) else exponent.like(base)
    if isinstance(exponent, Complex) or exponent not in (0, 0.5, -0.5, 1, -1, 2, -2, 3, 4):
        return _zero_at_zero(base, _exp(_log(base) * exponent))
    if (exponent := exponent.real) <= 0:
        return base.like(1) / _power(base, -exponent) if exponent else base.like(1)
    if exponent == 0.5:
        return _sqrt(base)
    return base if exponent == 1 else base * _power(base, exponent - 1)


COMPLEX: dict[str, Callable[..., Value]] = {
    "add": lambda z, other, alpha=1: z + z.like(other) * alpha,
    "sub": lambda z, other, alpha=1: z - z.like(other) * alpha,
    "rsub": lambda z, other, alpha=1: z.like(other) - z * alpha,
    "mul": lambda z, other: z * other,
    "div": lambda z, other, rounding_mode=None: z / other,
    "neg": lambda z: -z,
    "reciprocal": lambda z: z.like(1) / z,
    "conj_physical": Complex.conj,
    "abs": _abs,
    "angle": _angle,
    "sgn": lambda z: _zero_at_zero(z, z / _abs(z)),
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
