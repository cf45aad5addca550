"""The 35 problems of Moré, Garbow and Hillstrom (ACM TOMS 7, 1981), from their formulas.

Each has a residual, a start, and the sum of squares at the minima that the paper reports.
"""

from collections.abc import Callable
from math import inf, pi
from typing import NamedTuple

import numpy as np
import torch
from torch import atan, cat, cos, exp, log, sin, stack
from torch.nn.functional import pad


class Problem(NamedTuple):
    residual: Callable
    start: list[float]
    minima: tuple[float, ...] = (0,)


def _from_one(count, x):
    return torch.arange(1, count + 1, dtype=x.dtype, device=x.device)


def _numbers(text, x):
    return x.new_tensor(list(map(float, text.split())))


def rosenbrock(x):
    return cat([10 * (x[1::2] - x[::2] ** 2), 1 - x[::2]])


def freudenstein_roth(x):
    a, b = x
    return stack([-13 + a + ((5 - b) * b - 2) * b, -29 + a + ((b + 1) * b - 14) * b])


def powell_badly_scaled(x):
    return stack([1e4 * x[0] * x[1] - 1, exp(-x).sum() - 1.0001])


def brown_badly_scaled(x):
    return stack([x[0] - 1e6, x[1] - 2e-6, x[0] * x[1] - 2])


def beale(x):
    return _numbers("1.5 2.25 2.625", x) - x[0] * (1 - stack([x[1], x[1] ** 2, x[1] ** 3]))


def jennrich_sampson(x):
    i = _from_one(10, x)
    return 2 + 2 * i - exp(i * x[0]) - exp(i * x[1])


def helical_valley(x):
    turn = atan(x[1] / x[0]) / (2 * pi) + (x[0] < 0) / 2
    return stack([10 * (x[2] - 10 * turn), 10 * (x[0].hypot(x[1]) - 1), x[2]])


def bard(x):
    y = _numbers(".14 .18 .22 .25 .29 .32 .35 .39 .37 .58 .73 .96 1.34 2.10 4.39", x)
    u = _from_one(15, x)
    return y - x[0] - u / ((16 - u) * x[1] + torch.minimum(u, 16 - u) * x[2])


def gaussian(x):
    half = _numbers(".0009 .0044 .0175 .0540 .1295 .2420 .3521 .3989", x)
    t = (8 - _from_one(15, x)) / 2
    return x[0] * exp(-x[1] * (t - x[2]) ** 2 / 2) - cat([half, half[:-1].flip(0)])


def meyer(x):
    y = "34780 28610 23650 19630 16370 13720 11540 9744 8261 7030 6005 5147 4427 3820 3307 2872"
    return x[0] * exp(x[1] / (45 + 5 * _from_one(16, x) + x[2])) - _numbers(y, x)


def gulf(x):
    t = _from_one(99, x) / 100
    return exp(-((25 + (-50 * log(t)) ** (2 / 3) - x[1]).abs() ** x[2]) / x[0]) - t


def box_3d(x):
    t = _from_one(10, x) / 10
    return exp(-t * x[0]) - exp(-t * x[1]) - x[2] * (exp(-t) - exp(-10 * t))


def powell_singular(x):
    a, b, c, d = x.view(-1, 4).T
    return cat([a + 10 * b, 5**0.5 * (c - d), (b - 2 * c) ** 2, 10**0.5 * (a - d) ** 2])


def wood(x):
    a, b, c, d = x
    valleys = [10 * (b - a**2), 1 - a, 90**0.5 * (d - c**2), 1 - c]
    return stack([*valleys, 10**0.5 * (b + d - 2), (b - d) / 10**0.5])


def kowalik_osborne(x):
    y = _numbers(".1957 .1947 .1735 .16 .0844 .0627 .0456 .0342 .0323 .0235 .0246", x)
    u = _numbers("4 2 1 .5 .25 .167 .125 .1 .0833 .0714 .0625", x)
    return y - x[0] * (u**2 + u * x[1]) / (u**2 + u * x[2] + x[3])


def brown_dennis(x):
    t = _from_one(20, x) / 5
    return (x[0] + t * x[1] - exp(t)) ** 2 + (x[2] + x[3] * sin(t) - cos(t)) ** 2


def osborne_1(x):
    y = (
        "844 908 932 936 925 908 881 850 818 784 751 718 685 658 628 603 580 558 538 522 506 490 "
        "478 467 457 448 438 431 424 420 414 411 406"
    )
    t = 10 * (_from_one(33, x) - 1)
    return _numbers(y, x) / 1000 - x[0] - x[1] * exp(-t * x[3]) - x[2] * exp(-t * x[4])


def biggs(x):
    t = _from_one(13, x) / 10
    y = exp(-t) - 5 * exp(-10 * t) + 3 * exp(-4 * t)
    return x[2] * exp(-t * x[0]) - x[3] * exp(-t * x[1]) + x[5] * exp(-t * x[4]) - y


def osborne_2(x):
    y = (
        "1366 1191 1112 1013 991 885 831 847 786 725 746 679 608 655 616 606 602 626 651 724 649 "
        "649 694 644 624 661 612 558 533 495 500 423 395 375 372 391 396 405 428 429 523 562 607 "
        "653 672 708 633 668 645 632 591 559 597 625 739 710 729 720 636 581 428 292 162 98 54"
    )
    t = (_from_one(65, x) - 1) / 10
    peaks = (x[1:4] * exp(-((t[:, None] - x[8:]) ** 2) * x[5:8])).sum(1)
    return _numbers(y, x) / 1000 - x[0] * exp(-t * x[4]) - peaks


def watson(x):
    powers = (_from_one(29, x)[:, None] / 29) ** (_from_one(len(x), x) - 1)
    slope = powers[:, :-1] @ (x[1:] * _from_one(len(x) - 1, x))
    return cat([slope - (powers @ x) ** 2 - 1, stack([x[0], x[1] - x[0] ** 2 - 1])])


def penalty_1(x):
    return cat([1e-5**0.5 * (x - 1), (x.square().sum() - 0.25)[None]])


def penalty_2(x):
    i, raised = _from_one(len(x), x), exp(x / 10)
    pairs = raised[1:] + raised[:-1] - exp(i[1:] / 10) - exp(i[:-1] / 10)
    small = 1e-5**0.5 * cat([pairs, raised[1:] - np.exp(-0.1)])
    return cat([x[:1] - 0.2, small, ((i.flip(0) * x**2).sum() - 1)[None]])


def variably_dimensioned(x):
    total = (_from_one(len(x), x) * (x - 1)).sum()
    return cat([x - 1, stack([total, total**2])])


def trigonometric(x):
    return len(x) - cos(x).sum() + _from_one(len(x), x) * (1 - cos(x)) - sin(x)


def brown_almost_linear(x):
    return cat([x[:-1] + x.sum() - (len(x) + 1), (x.prod() - 1)[None]])


def boundary_value(x):
    h, padded = 1 / (len(x) + 1), pad(x, (1, 1))
    return 2 * x - padded[:-2] - padded[2:] + h**2 * (x + h * _from_one(len(x), x) + 1) ** 3 / 2


def integral_equation(x):
    t = _from_one(len(x), x) / (len(x) + 1)
    kernel = torch.minimum(t, t[:, None]) * (1 - torch.maximum(t, t[:, None]))
    return x + t[0] * kernel @ (x + t + 1) ** 3 / 2


def broyden_tridiagonal(x):
    padded = pad(x, (1, 1))
    return (3 - 2 * x) * x - padded[:-2] - 2 * padded[2:] + 1


def broyden_banded(x):
    band = x.new_ones(len(x), len(x)).tril(1).triu(-5)
    return x * (2 + 5 * x**2) + 1 - band @ (x * (1 + x)) + x * (1 + x)


def linear_full_rank(x):
    return pad(x, (0, 20 - len(x))) - x.sum() / 10 - 1


def linear_rank_1(x):
    return _from_one(20, x) * (_from_one(len(x), x) * x).sum() - 1


def linear_rank_1_with_zeros(x):
    return pad(_from_one(18, x), (1, 1)) * (_from_one(len(x), x) * x)[1:-1].sum() - 1


def chebyquad(x):
    before, now, found = torch.ones_like(x), 2 * x - 1, []
    for i in range(1, len(x) + 1):
        found.append(now.mean() + (0 if i % 2 else 1 / (i * i - 1)))
        before, now = now, 2 * (2 * x - 1) * now - before
    return stack(found)


_GRID = [j / 11 * (j / 11 - 1) for j in range(1, 11)]
PROBLEMS = {
    "Rosenbrock": Problem(rosenbrock, [-1.2, 1]),
    "Freudenstein and Roth": Problem(freudenstein_roth, [0.5, -2], (0, 48.9842)),
    "Powell badly scaled": Problem(powell_badly_scaled, [0, 1]),
    "Brown badly scaled": Problem(brown_badly_scaled, [1, 1]),
    "Beale": Problem(beale, [1, 1]),
    "Jennrich and Sampson": Problem(jennrich_sampson, [0.3, 0.4], (124.362,)),
    "Helical valley": Problem(helical_valley, [-1, 0, 0]),
    "Bard": Problem(bard, [1, 1, 1], (8.21487e-3, 17.4286)),
    "Gaussian": Problem(gaussian, [0.4, 1, 0], (1.12793e-8,)),
    "Meyer": Problem(meyer, [0.02, 4000, 250], (87.9458,)),
    "Gulf": Problem(gulf, [5, 2.5, 0.15]),
    "Box 3-D": Problem(box_3d, [0, 10, 20]),
    "Powell singular": Problem(powell_singular, [3, -1, 0, 1]),
    "Wood": Problem(wood, [-3, -1, -3, -1]),
    "Kowalik and Osborne": Problem(
        kowalik_osborne, [0.25, 0.39, 0.415, 0.39], (3.07505e-4, 1.02734e-3)
    ),
    "Brown and Dennis": Problem(brown_dennis, [25, 5, -5, -1], (85822.2,)),
    "Osborne 1": Problem(osborne_1, [0.5, 1.5, -1, 0.01, 0.02], (5.46489e-5,)),
    "Biggs EXP6": Problem(biggs, [1, 2, 1, 1, 1, 1], (0, 5.65565e-3)),
    "Osborne 2": Problem(
        osborne_2, [1.3, 0.65, 0.65, 0.7, 0.6, 3, 5, 7, 2, 4.5, 5.5], (4.01377e-2,)
    ),
    "Watson": Problem(watson, [0] * 6, (2.28767e-3,)),
    "Extended Rosenbrock": Problem(rosenbrock, [-1.2, 1] * 5),
    "Extended Powell singular": Problem(powell_singular, [3, -1, 0, 1] * 3),
    "Penalty I": Problem(penalty_1, [1, 2, 3, 4], (2.24997e-5,)),
    "Penalty II": Problem(penalty_2, [0.5] * 4, (9.37629e-6,)),
    "Variably dimensioned": Problem(variably_dimensioned, [1 - j / 10 for j in range(1, 11)]),
    "Trigonometric": Problem(trigonometric, [0.1] * 10),
    "Brown almost linear": Problem(brown_almost_linear, [0.5] * 10, (0, 1)),
    "Discrete boundary value": Problem(boundary_value, _GRID),
    "Discrete integral equation": Problem(integral_equation, _GRID),
    "Broyden tridiagonal": Problem(broyden_tridiagonal, [-1] * 10),
    "Broyden banded": Problem(broyden_banded, [-1] * 10),
    "Linear, full rank": Problem(linear_full_rank, [1] * 10, (10,)),
    "Linear, rank 1": Problem(linear_rank_1, [1] * 10, (380 / 82,)),
    "Linear, rank 1 with zeros": Problem(linear_rank_1_with_zeros, [1] * 10, (454 / 74,)),
    "Chebyquad": Problem(chebyquad, [j / 9 for j in range(1, 9)], (3.51687e-3,)),
}


def starts(problem):
    """The paper replaces a start of zeros by the factor itself."""
    start = np.array(problem.start, float)
    return np.stack(
        [start, *(factor * (start if start.any() else start + 1) for factor in (10, 100))]
    )


def squares(problem, x):
    return float(problem.residual(torch.as_tensor(x).cpu().double()).square().sum())


def is_solved(problem, x):
    """The paper gives six digits."""
    found = squares(problem, x)
    return any(abs(found - least) <= 1e-4 * least + 1e-10 for least in problem.minima)


def with_scipy(problem, start, **options):
    """Return the x of SciPy's trf with exact derivatives, or the start if that is not finite."""
    import scipy.optimize

    def on_arrays(function):
        return lambda x: function(torch.from_numpy(x)).numpy()

    start = np.array(start, float)
    if not squares(problem, start) < inf:
        return start
    residual, jacobian = on_arrays(problem.residual), on_arrays(torch.func.jacrev(problem.residual))
    with np.errstate(all="ignore"):
        try:
            return scipy.optimize.least_squares(residual, start, jacobian, **options).x
        except ValueError:  # Its derivative is not finite.
            return start


def can_be_polished(problem, x):
    """Tell whether a tight fit in float64 gains 0.1% from here, beyond what rounding explains.

    That is what moving each unknown by 16 of its last bits, or of 1's, does to the residual.
    """
    here = x.cpu().double()
    slopes = torch.func.jacrev(problem.residual)(here).nan_to_num(0, 0, 0)
    rounding = float(
        (slopes.abs() @ (16 * torch.finfo(x.dtype).eps * here.abs().clamp(min=1))).square().sum()
    )
    tight = dict.fromkeys(["xtol", "ftol", "gtol"], 1e-15)
    before, after = (
        squares(problem, x),
        squares(problem, with_scipy(problem, here.numpy(), **tight)),
    )
    return before - after > 1e-3 * before + min(rounding, torch.finfo(x.dtype).eps)
