"""Batched QR and triangular solves for small matrices, which are stored with contiguous columns."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...core.per_thread import PerThread
from .method import irregular, over

# LAPACK is called once for each matrix, which only pays for wider ones.
_MOST_BY_HAND_ON_CPU = 12
_BLOCK = 48  # Columns.
_MOST_WITHOUT_CHOLESKY = 64
# A kernel is traced on the CPU, but has a QR of its own, and none of the CPU's shortcuts.
for_a_kernel = PerThread(False)


def suits_lapack(matrices: Tensor, width: int) -> bool:
    return matrices.is_cpu and width > _MOST_BY_HAND_ON_CPU


def factorize(columns: Tensor, eps: float) -> Tensor:
    """QR-factorise the columns of A and then b. Return R and Q'b, joined as (rows, n, n + 1).

    This is modified Gram-Schmidt, which is as stable for least squares as Householder's method if
    b is treated as one more column (Björck, 1967).
    """
    width = columns.shape[1] - 1
    if columns.is_cpu and width > _MOST_WITHOUT_CHOLESKY and not for_a_kernel.value:
        return _by_cholesky(_products(columns), lambda rows: by_householder(columns[rows]))
    if suits_lapack(columns, width):
        return by_householder(columns)
    floor = (4 * eps) ** 2
    floors = floor * columns.square().sum(2)
    rows = []
    for index in range(width):
        first, rest = columns[:, :1], columns[:, 1:]
        products = (first * columns).sum(2)
        square = products[:, :1]
        # What is left of a dependent column is rounding, and points nowhere.
        inverse = torch.where(square > floors[:, index : index + 1], square.rsqrt(), 0)
        row = products * inverse
        rows.append(pad(row, (index, 0)))
        if index + 1 < width:
            columns = torch.addcmul(rest, first, (row[:, 1:] * inverse)[..., None], value=-1)
    return torch.stack(rows, 1)


def by_householder(columns: Tensor) -> Tensor:
    """Return R and Q'b as ``factorize`` does, from LAPACK. A dependent column is not set to 0."""
    width = columns.shape[1] - 1
    tall = pad(columns, (0, width - columns.shape[2])) if columns.shape[2] < width else columns
    return torch.linalg.qr(tall.mT, mode="r").R[:, :width]


def _products(columns: Tensor, *, is_triangular: bool = False) -> Tensor:
    """Return A'A and A'b side by side. Blocks below the diagonal are not worked out, and are 0."""
    width = columns.shape[1] - 1
    products = columns.new_zeros(len(columns), width, width + 1)
    for start in range(0, width, _BLOCK):
        stop = min(start + _BLOCK, width)
        rest = columns[:, start:, : stop if is_triangular else None]
        products[:, start:stop, start:] = rest[:, : stop - start] @ rest.mT
    return products


def _by_cholesky(products: Tensor, otherwise: Callable[[Tensor], Tensor]) -> Tensor:
    """Return R and Q'b from A'A and A'b, all side by side, in half the time of a QR.

    That squares the condition. So ``otherwise(rows)`` is asked for the problems that would lose
    over half of their digits, as two steps of inverse iteration tell.
    """
    square, solve = products[..., :-1], torch.linalg.solve_triangular
    lower, failures = torch.linalg.cholesky_ex(square.mT)
    lengths = square.diagonal(dim1=1, dim2=2).sqrt()[..., None]
    probe = irregular(lengths)[:, None].expand_as(lengths)
    for _ in range(2):
        probe = probe / probe.norm(dim=1, keepdim=True) * lengths
        probe = solve(lower.mT, solve(lower, probe, upper=False), upper=True) * lengths
    is_precise = (failures == 0) & (probe.norm(dim=(1, 2)) <= torch.finfo(lower.dtype).eps ** -0.5)
    reduced = torch.cat([lower.mT, solve(lower, products[..., -1:], upper=False)], 2)
    if not is_precise.all():
        reduced[~is_precise] = otherwise(~is_precise)
    return reduced


def back_substitute(upper: Tensor, right: Tensor) -> Tensor:
    """Solve with upper triangular matrices. An unknown whose diagonal entry is 0 comes out as 0."""
    width, diagonal = right.shape[1], upper.diagonal(dim1=1, dim2=2)
    inverse = over(torch.ones_like(diagonal), diagonal)
    if suits_lapack(upper, width):
        unit = upper * inverse[..., None]
        scaled = (right * inverse)[..., None]
        return torch.linalg.solve_triangular(unit, scaled, upper=True, unitriangular=True)[..., 0]
    unknowns = []
    for index in reversed(range(width)):
        unknowns.append(right[:, index] * inverse[:, index])
        if index:
            right = torch.addcmul(right[:, :index], upper[:, :index, index], -unknowns[-1][:, None])
    return torch.stack(unknowns[::-1], 1)


def damped_solve(upper: Tensor, right: Tensor, damping: Tensor, eps: float) -> Tensor:
    """Return the u that minimises |upper u + right|² + |damping * u|²."""
    if upper.is_cpu and right.shape[1] > _BLOCK and not for_a_kernel.value:
        rows = torch.cat([upper, right[..., None]], 2)
        if right.shape[1] > _MOST_WITHOUT_CHOLESKY:
            products = _products(rows.mT, is_triangular=True)
            products.diagonal(dim1=1, dim2=2).add_(damping.square())
            reduced = _by_cholesky(products, lambda some: _with_damping(rows[some], damping[some]))
        else:
            reduced = _with_damping(rows, damping)
        return back_substitute(reduced[..., :-1], -reduced[..., -1])
    below = pad(torch.diag_embed(damping), (0, 0, 0, 1))
    columns = torch.cat([torch.cat([upper.mT, right[:, None]], 1), below], 2)
    factor = factorize(columns, eps)
    return back_substitute(factor[..., :-1], -factor[..., -1])


def _with_damping(rows: Tensor, damping: Tensor) -> Tensor:
    """QR-factorise a triangle stacked on ``diag(damping)``, in column blocks to skip most zeros."""
    below, width = pad(torch.diag_embed(damping), (0, 1)), damping.shape[1]
    rest, reduced = below[:, :0], torch.zeros_like(rows)
    for start in range(0, width, _BLOCK):
        block, size = slice(start, start + _BLOCK), min(_BLOCK, width - start)
        stacked = torch.cat([rows[:, block, start:], rest, below[:, block, start:]], 1)
        reflectors, scales = torch.geqrf(stacked[..., :size])
        turned = torch.ormqr(reflectors, scales, stacked[..., size:], transpose=True)
        reduced[:, block, start:] = torch.cat([reflectors[:, :size].triu(), turned[:, :size]], 2)
        rest = turned[:, size:]
    return reduced


def decompose(matrix: Tensor, right: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Write a symmetric matrix as U' D U. Return U, the diagonal of D, and U' \\ right.

    The row of a pivot that is not positive is left out of the elimination.
    """
    rest, rows, pivots = torch.cat([matrix, right[..., None]], 2), [], []
    for index in range(matrix.shape[1]):
        first, pivot = rest[:, 0, 1:], rest[:, 0, :1]
        share = torch.where(pivot > 0, first[:, :-1] / pivot, 0)
        rows.append(pad(torch.cat([torch.ones_like(pivot), share, first[:, -1:]], 1), (index, 0)))
        pivots.append(pivot)
        rest = torch.addcmul(rest[:, 1:, 1:], share[..., None], first[:, None], value=-1)
    factor = torch.stack(rows, 1)
    return factor[..., :-1], torch.cat(pivots, 1), factor[..., -1]
