"""Write scalars as C++ for both NVRTC and CPU compilers. No string from the user is included."""

import math

import torch

from .scalars import BOOL, INDEX, INT, Scalar

TYPES = {
    BOOL: "bool",
    INDEX: "int",
    INT: "long long",
    torch.float32: "float",
    torch.float64: "double",
}
_INFIX = frozenset(("+", "-", "*", "/", "%", "&", "|", "<", "<=", "==", "!="))
_PREFIX = {"neg": "-", "!": "!"}
# NVRTC has no headers to give these.
CUDA_CONSTANTS = """
#define INFINITY (1e30f * 1e30f)
#define NAN (INFINITY * 0.0f)
#define widened(x) (double)(x)
"""


def literal(value: float, dtype: torch.dtype) -> str:
    if not dtype.is_floating_point:
        if dtype is BOOL:
            return ("false", "true")[int(value)]
        return f"({int(value)}{'LL' * (dtype is INT)})"
    if math.isfinite(value):
        return f"({float(value)!r}{'f' * (dtype is torch.float32)})"
    return f"{TYPES[dtype]}({'NAN' if math.isnan(value) else '-' * (value < 0) + 'INFINITY'})"


def name_of(value: Scalar) -> str:
    return literal(value.detail, value.dtype) if value.op == "constant" else f"v{value.number}"


def expression(value: Scalar) -> str:
    """Return the C++ expression that computes a value from its operands."""
    operands = list(map(name_of, value.operands))
    if value.op in _INFIX:
        return f" {value.op} ".join(operands)
    if value.op in _PREFIX:
        return _PREFIX[value.op] + operands[0]
    if value.op == "cast":
        (source,) = value.operands
        if (source.op, source.dtype, value.dtype) == ("cast", torch.float32, torch.float64):
            return f"widened({operands[0]})"
        return f"({TYPES[value.dtype]}){operands[0]}"
    if value.op == "load":
        return f"m{value.detail}[{operands[0]}]"
    if value.op == "pick":
        return "{}[{}]".format(*operands)
    if value.op == "where":
        return "{} ? {} : {}".format(*operands)
    return f"{value.op}{'f' * (value.dtype is torch.float32)}({', '.join(operands)})"


def statement(value: Scalar, text: str) -> str:
    return f"const {TYPES[value.dtype]} {name_of(value)} = {text};"
