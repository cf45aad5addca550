"""The workloads with many inversions, and the ways to solve them without branchpar."""

import os

import numpy as np
import scipy.optimize
import torch
from threadpoolctl import threadpool_limits

START = (2.0, 0.5, 3.0, 0.1)
WIDTH, RATE, ADAM_STEPS = 256, 0.05, 20


def curve(p, t, y, lib=torch):
    return p[0] * lib.exp(-p[1] * t) * lib.cos(p[2] * t) + p[3] - y


def ivim(p, b, y):
    return p[0] * (p[1] * torch.exp(-b * p[2]) + (1 - p[1]) * torch.exp(-b * p[3])) - y


def peaks(p, t, y):
    return (
        sum(p[i] * torch.exp(-(((t - p[i + 1]) / p[i + 2]) ** 2) / 2) for i in (0, 3, 6)) + p[9] - y
    )


def pendulum(p, t, y):
    """32 steps of RK4."""

    def slope(angle, speed):
        return speed, -p[0] * torch.sin(angle) - p[1] * speed

    a, v, h, path = p[2], 0 * p[2], 0.125, []
    for _ in range(32):
        a1, v1 = slope(a, v)
        a2, v2 = slope(a + h / 2 * a1, v + h / 2 * v1)
        a3, v3 = slope(a + h / 2 * a2, v + h / 2 * v2)
        a4, v4 = slope(a + h * a3, v + h * v3)
        a, v = a + h / 6 * (a1 + 2 * (a2 + a3) + a4), v + h / 6 * (v1 + 2 * (v2 + v3) + v4)
        path.append(a)
    return torch.stack(path, -1).reshape(-1, 32).squeeze(0) - y


_B = 0, 5, 10, 20, 30, 40, 60, 80, 100, 150, 200, 300, 400, 600, 800, 1000
# A residual, its samples, its start, and options.
MODELS = {
    "curves": (curve, torch.linspace(0, 4, 128), START, {}),
    "curves, float64": (curve, torch.linspace(0, 4, 128, dtype=torch.float64), START, {}),
    "IVIM": (
        ivim,
        torch.tensor(_B, dtype=torch.float32),
        (1.0, 0.2, 0.03, 0.001),
        {"bounds": ([0, 0, 0.003, 0], [2, 1, 0.5, 0.003])},
    ),
    "peaks": (peaks, torch.linspace(-6, 6, 128), (1.0, -3, 0.8, 2, 0.5, 0.7, 1.5, 3, 0.9, 0.1), {}),
    "RK4": (pendulum, torch.zeros(32), (4.0, 0.3, 1.0), {}),
}


def simulated(name, device, count):
    """Return a model's samples, noisy data, and their true parameters."""
    residual, t, start, _ = MODELS[name]
    torch.manual_seed(0)
    t = t.to(device)
    truth = t.new_tensor(start) * (1 + torch.randn(count, len(start), device=device).to(t) / 10)
    clean = residual(truth.T[..., None], t, 0)
    return t, clean + 0.01 * torch.randn_like(clean), truth


def curves(device, count, seed=0):
    """Return the times, the curves and their true parameters."""
    torch.manual_seed(seed)
    with device:
        t, truth = torch.linspace(0, 4, 128), torch.tensor(START) * (1 + torch.randn(count, 4) / 10)
        return t, curve(truth.T[..., None], t, 0) + 0.01 * torch.randn(count, 128), truth


def misfit(x, blur, y, lib=torch):
    return ((lib.tanh(blur @ x) - y) ** 2).sum() + 0.1 * ((x[1:] - x[:-1]) ** 2).sum()


def wide(device, count, dtype):
    torch.manual_seed(0)
    places = torch.arange(WIDTH, dtype=dtype, device=device)
    blur = torch.softmax(-(((places - places[:, None]) / 3) ** 2) / 2, 1)
    return blur, torch.tanh(torch.randn(count, WIDTH, dtype=dtype, device=device) @ blur.T)


def scipy_curves(t, ys):
    t, ys = t.double().cpu().numpy(), ys.double().cpu().numpy()
    return torch.tensor(
        np.array([scipy.optimize.least_squares(curve, START, args=(t, y, np)).x for y in ys])
    )


def scipy_wide(blur, ys):
    """Return L-BFGS-B's costs, with exact gradients and tolerances that it can just meet."""
    blur, options = blur.cpu().numpy(), {"ftol": 1e-15, "gtol": 1e-10}

    def both(x, y):
        model, rise = np.tanh(blur @ x), 0.2 * np.diff(x)
        gradient = blur.T @ (2 * (model - y) * (1 - model**2)) - np.diff(rise, prepend=0, append=0)
        return misfit(x, blur, y, np), gradient

    with threadpool_limits(1):  # Its small products are slower on many threads.
        found = [
            scipy.optimize.minimize(both, np.zeros(WIDTH), (y,), "L-BFGS-B", True, options=options)
            for y in ys.cpu().numpy()
        ]
    return torch.tensor([result.fun for result in found], dtype=torch.float64)


def adam_loop(blur, ys):
    found = []
    for y in ys:
        x = y.new_zeros(WIDTH, requires_grad=True)
        optimizer = torch.optim.Adam([x], RATE)
        for _ in range(ADAM_STEPS):
            optimizer.zero_grad()
            misfit(x, blur, y).backward()
            optimizer.step()
        found.append(x.detach())
    return torch.stack(found)


def _jax(*, doubles):
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    jax.config.update("jax_default_matmul_precision", "highest")
    jax.config.update("jax_enable_x64", doubles)
    return jax, lambda tensor: jax.numpy.asarray(tensor.cpu().numpy())


def with_optimistix(residual, start, shared, datasets, tolerance):
    """Return a function of a dataset's number. It is the peer's quickest form."""
    jax, array = _jax(doubles=datasets[0].dtype is torch.float64)
    import lineax
    import optimistix

    solver = optimistix.LevenbergMarquardt(
        tolerance, tolerance, linear_solver=lineax.Normal(lineax.Cholesky())
    )
    shared, datasets, start = array(shared), list(map(array, datasets)), array(start)

    def residual_of(p, y):
        return residual(p, shared, y, jax.numpy)

    def fit(y):
        return optimistix.least_squares(residual_of, solver, start, y, throw=False).value

    fit_all = jax.jit(jax.vmap(fit))
    return lambda number: fit_all(datasets[number]).block_until_ready()


def with_optax(blur, ys):
    """Return a function from a number of L-BFGS's iterations to the costs."""
    jax, array = _jax(doubles=True)
    import optax

    blur, ys, lbfgs = array(blur), array(ys), optax.lbfgs()

    def solve(y, iterations):
        def cost(x):
            return misfit(x, blur, y, jax.numpy)

        def iterate(_, carried):
            x, state = carried
            value, gradient = optax.value_and_grad_from_state(cost)(x, state=state)
            update, state = lbfgs.update(
                gradient, state, x, value=value, grad=gradient, value_fn=cost
            )
            return x + update, state

        x = jax.numpy.zeros(WIDTH)
        return cost(jax.lax.fori_loop(0, iterations, iterate, (x, lbfgs.init(x)))[0])

    # With its search for the best kernels, XLA did not finish compiling this in two minutes.
    solve_all = jax.jit(jax.vmap(solve, (0, None)), compiler_options={"xla_gpu_autotune_level": 0})
    return lambda iterations: solve_all(ys, iterations).block_until_ready()
