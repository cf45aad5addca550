"""Functions as scalar code give the values and derivatives of the tensor path."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

from branchpar import Each, least_squares, minimize
from tests.curves import close
from tests.solve.kernels import evaluations, in_a_kernel

pytestmark = pytest.mark.real_devices

UNARY = (
    "exp expm1 log log1p log2 sqrt rsqrt sin cos tan atan asin sinh cosh tanh asinh erf erfc "
    "lgamma sigmoid abs neg reciprocal square relu floor sign sinc"
)
OPERATIONS = [
    *(lambda a, b, name=name: getattr(torch, name)(a) for name in UNARY.split()),
    *(torch.add, torch.sub, torch.mul, torch.div, torch.maximum, torch.minimum, torch.pow) * 2,
    torch.hypot,
    torch.xlogy,
    torch.logaddexp,
    lambda a, b: torch.where(a > b, a, 2 * b),
    lambda a, b: a.clamp(-0.5, 0.75),
    lambda a, b: a**3 - 1 / b,
    lambda a, b: a**1.7 + 2**b,
    lambda a, b: F.softplus(a),
]
ODD = [0.0, 1.0, -1.0, math.inf, -math.inf, math.nan, 0.3, -2.5]


def expression(draw, depth):
    if not depth:
        return lambda leaves, index=draw.randrange(3): leaves[index]  # noqa: B008
    operation, parts = (
        draw.choice(OPERATIONS),
        [expression(draw, draw.randrange(depth)) for _ in "ab"],
    )
    return lambda leaves: operation(*(part(leaves) for part in parts))


@pytest.mark.parametrize(
    ("seed", "dtype"), [(0, torch.float64), (1, torch.float64), (2, torch.float32)]
)
def test_random_expressions(seed, dtype, device):
    draw, t = random.Random(seed), torch.tensor(ODD * 2, dtype=dtype) * torch.arange(1, 17) / 8
    terms = [expression(draw, 3) for _ in range(60)]

    def function(p, t):
        leaves = p[0].expand_as(t), p[1].expand_as(t), t
        return sum(torch.where(p[2] == k, term(leaves), 0) for k, term in enumerate(terms))

    points = [[0.4, 0.7, -1], *([a, b, k] for a in ODD for b in ODD for k in range(len(terms)))]
    (in_kernel,), (expected,) = evaluations(
        function, torch.tensor(points, dtype=dtype), (t,), device
    )
    tolerance = 1e-9 if dtype is torch.float64 else 2e-3
    close(in_kernel[:, -1], expected[:, -1], tolerance, tolerance)
    # The tensor path multiplies each derivative by the other unknowns' zeros, and so has more NaN.
    is_known = ~expected.isnan()
    close(in_kernel[is_known], expected[is_known], tolerance, tolerance)
    assert is_known.float().mean() > 0.6
    assert (in_kernel.isfinite().all(1) == expected.isfinite().all(1)).float().mean() > 0.97


def spot(p, t, y):
    rows, columns = t[:6, None], t[None, :5]
    return p[0] * torch.exp(-((rows - p[1]) ** 2 + (columns - p[2]) ** 2)) - y.view(6, 5)


def runge_kutta(p, t, y):
    def slope(u):
        return torch.stack([u[1], -p[0] * torch.sin(u[0]) - p[1] * u[1]])

    u, h, path = torch.stack([p[2], 0 * p[2]]), 0.1, []
    for _ in y:
        k1 = slope(u)
        k2 = slope(u + h / 2 * k1)
        k3 = slope(u + h / 2 * k2)
        u = u + h / 6 * (k1 + 2 * k2 + 2 * k3 + slope(u + h * k3))
        path.append(u[0])
    return torch.stack(path) - y


def written_in_place(p, t, y):
    model, level = torch.empty_like(y), p[0]
    for index in range(len(y)):
        model[index] = level = level * p[1] + t[index]
    model[2:20:3] *= p[2]
    model[[1, 5]] = p[:2]
    return model.sub_(y)


def sums(p, t, y):
    curve = torch.exp(-p[0] * t) + p[1]
    spread = (p[:, None] * t).cumsum(0)[2] + (p[:, None] * t.sin()).cumsum(1).sum(0)
    scales = curve.sum() + curve.amax() + curve.norm() + p.prod() + curve.logsumexp(0) + p.min()
    scales = scales + curve.std() + (p[:, None] * t.cos()).max(1).values.sum() + curve.prod().tanh()
    return curve.cumsum(0).flip(0) / scales + (curve - curve.mean()) * curve.softmax(0) + spread - y


def indexing(p, t, y):
    curve, groups = torch.sin(p[0] * t), (y > 0).long() + (t > 1)
    looked_up = t[(p[1] * 9 + 3 * t).long()] + curve[(y.abs() * 5).long()] + curve[-1]
    binned = torch.zeros(3).index_add(0, groups, curve)[groups]
    shifted = curve.roll(3) + F.pad(curve.diff(), (1, 0)) + curve[::2].repeat_interleave(2)
    return [p[groups] + looked_up + binned + shifted - y, 0.1 * p[[2, 0, 0]], p.gather(0, groups)]


def products(p, t, y):
    basis = torch.stack([torch.ones_like(t), t, t.cos()], 1)
    turn, blur = torch.outer(p, p).tril() + torch.eye(3), torch.exp(-((t - t[:, None]) ** 2))
    model = blur @ torch.tanh(basis @ turn @ p) + torch.einsum("i,ij,j", p, turn, p)
    return model + F.linear(basis, turn, p).T[1] * (y @ basis).dot(p) + torch.diag(p).trace() - y


def impedance(p, t, y):
    z = p[0] + 1 / (1j * (t + 1) * p[1]) ** p[2] + torch.polar(p[0].abs(), t * p[1]).conj()
    z = z + torch.tanh(z.sqrt()) / z.abs() + torch.exp(1j * z.angle()) * z.real + z.log().sin() ** 2
    return z - torch.complex(y, t) + z.sum().imag


def losses(p, t, y):
    curve = p[0] * t + p[1]
    chance = torch.distributions.Normal(p[1], p[2]).cdf(y) + torch.special.ndtr(curve)
    return F.gelu(curve) + F.logsigmoid(curve) + F.huber_loss(curve, y) + chance + F.elu(y - curve)


FUNCTIONS = spot, runge_kutta, written_in_place, sums, indexing, products, impedance, losses


@pytest.mark.parametrize("function", FUNCTIONS)
def test_jacobians(function, device):
    t, y = torch.linspace(0, 2, 30).double(), torch.randn(1, 30).double()
    in_kernel, expected = evaluations(
        function, torch.rand(5, 3).double() + 0.2, (t, Each(y)), device
    )
    assert expected[0].isfinite().all()
    close(in_kernel[0], expected[0], 1e-9, 1e-11)


@pytest.mark.parametrize("functions", [(spot, sums, indexing), (products,), (impedance, losses)])
def test_gradients(functions, device):
    def objective(*args):
        parts = [function(*args) for function in functions]
        parts = [
            part
            for returned in parts
            for part in (returned if isinstance(returned, list) else [returned])
        ]
        return sum(part.abs().square().mean().log() for part in parts)

    args = torch.linspace(0, 2, 30).double(), Each(torch.randn(1, 30).double())
    in_kernel, expected = evaluations(
        objective, torch.rand(5, 3).double() + 0.2, args, device, minimize
    )
    for result, other in zip(in_kernel, expected, strict=True):
        assert other.isfinite().all()
        close(result, other, 1e-9, 1e-11)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda p: torch.fft.irfft(torch.fft.rfft(p)), "_fft_c2r at test_kernel_functions.py:"),
        (lambda p: p.sort().values, "sort at test_kernel_functions.py:"),
        (lambda p: (p.sum() * torch.ones(600, 600)).exp().mean(0), "tensors are too large"),
        (lambda p: torch.eye(200) @ (p.sum() * torch.arange(200)).sin(), "mv at test_kernel_"),
        (lambda p: (p.sum() * torch.linspace(0, 1, 80_000)).sin(), "too many samples"),
        (lambda p: sum(p * k for k in range(600)), "too many operations"),
    ],
)
def test_the_notes_say_what_keeps_a_function_on_the_tensor_path(
    function, reason, device, monkeypatch
):
    monkeypatch.setattr("branchpar.solve.run.LEAST_FOR_A_KERNEL", 1)
    monkeypatch.setattr("branchpar.solve.kernel.build.MOST_OPERATIONS", 8000)
    fit = least_squares(function, [0.1, 0.2], max_steps=0, devices=device)
    assert "kernel" not in fit.notes[0] and reason in fit.notes[1]
    close(fit.fun[0], function(torch.tensor([0.1, 0.2])), 1e-4, 1e-4)


def test_an_index_out_of_range_fails_its_own_problem(device):
    table, places = torch.arange(20.0), torch.tensor([[3], [20], [-21], [-1], [10**12]])
    args = table, Each(places)
    fit = least_squares(lambda p, t, i: p - t[i], [0.0], args, compile=True, devices=device)
    assert fit.success.tolist() == [True, False, False, True, False]
    close(fit.x[fit.success, 0], [3, 19])


# Each makes a complex number from z and from its real part r. Many lose or flip the sign of a 0.
COMPLEX = [
    *(lambda z, r, f=f: f(z) for f in (torch.clone, torch.conj, torch.reciprocal, torch.sgn)),
    *(lambda z, r, f=f: f(z) for f in (torch.exp, torch.log, torch.sqrt, torch.square)),
    *(lambda z, r, f=f: f(z) for f in (torch.sin, torch.cos, torch.sinh, torch.cosh, torch.tanh)),
    *(lambda z, r, power=power: z**power for power in (0.5, -0.5, -1, -2, 3, 4, 1.5)),
    *(lambda z, r: 1 / r.to(z.dtype), lambda z, r: 1 / z, lambda z, r: z / r, lambda z, r: r / z),
    *(lambda z, r: z + r, lambda z, r: z - 2, lambda z, r: 1 - z, lambda z, r: z - z.conj() + r),
    *(lambda z, r: z * r, lambda z, r: z * -2, lambda z, r: z * 1j * 1j, lambda z, r: z / -2),
    *(lambda z, r: torch.complex(r, z.imag + 0), lambda z, r: torch.polar(r.abs(), z.imag) * r),
]


def test_both_sides_of_each_branch_cut(device):
    def function(p, real, imag):
        z = torch.complex(real * p[0], imag)
        numbers = torch.stack([make(z, z.real) for make in COMPLEX])
        return torch.stack([numbers.angle(), numbers.sqrt().imag, numbers.log().imag], 1)

    reals, imags = torch.tensor([-4.0, -1.5, -0.5, 0.5, 4.0]), torch.tensor([0.0, -0.0, 1e-9, -1.0])
    args = tuple(torch.cartesian_prod(reals, imags).double().T.contiguous())
    (in_kernel,), (expected,) = evaluations(function, torch.ones(1, 1).double(), args, device)
    differs = ~torch.isclose(in_kernel[0, -1], expected[0, -1], 1e-9, 1e-9, equal_nan=True)
    assert differs.view(len(COMPLEX), -1).any(1).nonzero().tolist() == []


def test_one_problem_on_a_branch_cut_among_many(device):
    def residual(p, eps):
        return p * torch.sqrt(1 / eps.to(torch.complex128))

    eps = torch.ones(200, 1).double().index_fill(0, torch.tensor(77), -2)
    args = Each(eps), Each(residual(2, eps))
    fit = in_a_kernel(
        least_squares, lambda p, e, y: residual(p, e) - y, [1.0], args, devices=device
    )
    close(fit.x, torch.full((200, 1), 2.0))


def tables_and_filters(p, t, y):
    knots, curve = t[::2].contiguous(), torch.sin(p[0] * t) * p[1]
    places = [
        torch.searchsorted(knots, t * p[2]),
        torch.searchsorted(knots[:5] * p[0], t, right=True),
        torch.bucketize(y, (knots * p[1] - 1).contiguous()),
        torch.searchsorted(knots, t, side="right"),
    ]
    looked_up = sum(curve[place] * p[index % 3] for index, place in enumerate(places))
    short = F.conv1d(curve[None], p[None, None], p[:1], padding="same")[0]
    long = F.conv1d(F.pad(curve, (14, 0))[None], (knots * p[2]).cos()[None, None])[0]
    weights = torch.outer(p, t[1:5]).view(2, 2, 3)
    strided = F.conv1d(torch.stack([curve, y]), weights, stride=2, padding=3, dilation=2)
    return [looked_up + short + long - y, strided]


def test_searches_and_convolutions(device):
    t, y = torch.linspace(0, 2, 30).double(), torch.randn(1, 30).double()
    points = torch.rand(5, 3).double() + 0.2
    in_kernel, expected = evaluations(tables_and_filters, points, (t, Each(y)), device)
    close(in_kernel[0], expected[0], 1e-9, 1e-11)
    flat = torch.cat([part.flatten() for part in tables_and_filters(points[0], t, y[0])])
    close(expected[0][0, -1], flat, 1e-9, 1e-11)


def test_the_jacobian_of_many_unknowns(device):
    def function(p, t, y):
        three = p[:12].view(4, 3).sin().sum(0) * p[12] / 4
        roots = torch.where(y > 0, (y * p[3]).sqrt(), p[4] * t)
        chain = torch.tanh(1 / (1j * t + p[5]).sqrt() + p[6]) * three[0]
        curve = torch.exp(-p[7] * t) + p[(y > 0).long()]
        return [chain, roots, curve.cumsum(0).flip(0) / curve.sum() - three[1], p.diff()]

    t, y = torch.linspace(0, 2, 30).double(), torch.randn(1, 30).double()
    in_kernel, expected = evaluations(function, torch.rand(3, 13).double(), (t, Each(y)), device)
    assert expected[0].isfinite().all()
    close(in_kernel[0], expected[0], 1e-9, 1e-11)


def test_a_cast_to_float32_and_back_rounds(device):
    def lost(p):
        return p.float().double() - p

    points = 1 + torch.rand(5, 2, dtype=torch.float64)
    for in_kernel, expected in zip(*evaluations(lost, points, (), device), strict=True):
        assert expected.any() and torch.equal(in_kernel, expected)
