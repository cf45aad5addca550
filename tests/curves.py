"""Problems for the solvers' tests, and SciPy's answers to them."""

import numpy as np
import scipy.optimize
import torch

T = torch.linspace(0, 3, 24, dtype=torch.float64)
START = [1.0, 1.0, 0.0]


def decay(p, t, y):
    return p[0] * torch.exp(-p[1] * t) + p[2] - y


def squares(p, t, y):
    return decay(p, t, y).square().sum() / 2


def rosenbrock(x, a=1.0):
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (a - x[:-1]) ** 2).sum()


def curves(count, noise=0.02, t=T):
    truth = torch.tensor([2, 1.5, 0.3], dtype=t.dtype) * (0.5 + torch.rand(count, 3, dtype=t.dtype))
    return decay(truth.T[..., None], t, 0) + noise * torch.randn(count, len(t), dtype=t.dtype)


def scipys(ys, t=T, x0=START, function=decay, **options):
    """Return SciPy's result for each curve, to full precision."""
    tight = {"xtol": 1e-15, "ftol": 1e-15, "gtol": 1e-15, "jac": "3-point"}
    return [
        scipy.optimize.least_squares(
            lambda p, y=y: function(torch.from_numpy(p), t, y).numpy(), x0, **tight | options
        )
        for y in ys
    ]


def close(found, expected, rtol=1e-6, atol=1e-7):
    found, expected = (
        value.detach().cpu().numpy() if isinstance(value, torch.Tensor) else np.array(value)
        for value in (found, expected)
    )
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, rtol, atol)


def agrees(fit, results, **tolerances):
    assert fit.success.all(), fit
    close(fit.x, [result.x for result in results], **tolerances)
    close(fit.cost, [result.cost for result in results], **tolerances)
