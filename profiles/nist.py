"""NIST's reference problems for non-linear regression, read from the folder in $BRANCHPAR_NIST."""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import atan, cos, exp, pi, sin

FOLDER = os.environ.get("BRANCHPAR_NIST")


def _rise(b, x):
    return b[0] * (1 - exp(-b[1] * x))


def _chwirut(b, x):
    return exp(-b[0] * x) / (b[1] + b[2] * x)


def _gauss(b, x):
    peaks = (b[i] * exp(-(((x - b[i + 1]) / b[i + 2]) ** 2)) for i in (2, 5))
    return sum(peaks, b[0] * exp(-b[1] * x))


def _lanczos(b, x):
    return (b[::2] * exp(-b[1::2] * x[:, None])).sum(1)


def _rational(b, x):
    degree = len(b) // 2
    top = sum(b[i] * x**i for i in range(degree + 1))
    return top / sum((b[degree + i] * x**i for i in range(1, degree + 1)), 1)


def _enso(b, x):
    waves = zip((12, b[3], b[6]), b[1::3], b[2::3], strict=True)
    return sum((c * cos(2 * pi * x / p) + s * sin(2 * pi * x / p) for p, c, s in waves), b[0])


MODELS = {
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    "BoxBOD": _rise,
    "Chwirut1": _chwirut,
    "Chwirut2": _chwirut,
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "ENSO": _enso,
    "Eckerle4": lambda b, x: b[0] / b[1] * exp(-0.5 * ((x - b[2]) / b[1]) ** 2),
    "Gauss1": _gauss,
    "Gauss2": _gauss,
    "Gauss3": _gauss,
    "Hahn1": _rational,
    "Kirby2": _rational,
    "Lanczos1": _lanczos,
    "Lanczos2": _lanczos,
    "Lanczos3": _lanczos,
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda b, x: b[0] * exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x: b[0] + b[1] * exp(-x * b[3]) + b[2] * exp(-x * b[4]),
    "Misra1a": _rise,
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda b, x: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda b, x: b[0] - b[1] * x[:, 0] * exp(-b[2] * x[:, 1]),
    "Rat42": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)),
    "Rat43": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Roszman1": lambda b, x: b[0] - b[1] * x - atan(b[2] / (x - b[3])) / pi,
    "Thurber": _rational,
}


class Problem(NamedTuple):
    name: str
    starts: np.ndarray
    certified: np.ndarray
    deviations: np.ndarray
    x: np.ndarray
    y: np.ndarray

    def residual(self, b, x, y):
        return MODELS[self.name](b, x) - y


def read(name):
    lines = (Path(FOLDER) / f"{name}.dat").read_text().splitlines()
    rows = [line.split("=")[1].split() for line in lines[40:60] if "=" in line]
    table, data = np.array(rows, float).T, np.loadtxt(lines[60:])
    x, y = data[:, 1:].squeeze(), data[:, 0]
    return Problem(name, table[:2], table[2], table[3], x, np.log(y) if name == "Nelson" else y)


def digits(found, certified):
    """Return the right digits of each run's worst parameter, from 0 to 11."""
    errors = np.abs(np.asarray(found) / certified - 1).max(-1)
    return -np.log10(np.nan_to_num(errors, nan=1).clip(1e-11, 1))
