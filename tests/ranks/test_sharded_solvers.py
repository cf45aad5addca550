"""Sharded solvers against SciPy, and against one process."""

import pytest
import torch
from torch import nn

from branchpar import Each, least_squares, minimize
from branchpar.core.distributed import ranks
from branchpar.solve import driver, run
from tests.curves import START, T, agrees, close, curves, decay, scipys, squares


@pytest.mark.parametrize("count", [0, 1, 2, 7])
def test_every_rank_gets_all_solutions(count, world, rank, last):
    ys = curves(count)
    fit = least_squares(decay, START, (T, Each(ys)), shard=world)
    assert fit.x.shape == (count, 3)
    if count:
        agrees(fit, scipys(ys))
    if count and rank == last:  # No other rank has to ask.
        close(fit.stderr, least_squares(decay, START, (T, Each(ys))).stderr)


def test_a_rank_solves_only_its_share(world, last, monkeypatch):
    def counting(workers, chunks):
        counts.append(chunks[-1].stop)
        driver.drive(workers, chunks)

    monkeypatch.setattr(run, "drive", counting)
    ys, counts = curves(2 * (last + 1)), []
    agrees(minimize(squares, START, (T, Each(ys)), shard=world), scipys(ys), rtol=1e-5, atol=1e-6)
    assert counts == [2, 2]  # L-BFGS, and then its confirmation.


def test_a_share_may_hold_only_bad_problems(world):
    matrices = torch.stack([torch.eye(2), torch.zeros(2, 2)]).double()
    fit = least_squares(
        lambda p, a: torch.linalg.solve(a, p) - 1, [0, 0], Each(matrices), shard=world
    )
    assert fit.success.tolist() == [True, False]


def test_pixels_groups_and_modules(world, monkeypatch):
    monkeypatch.setattr(ranks, "_PULSE_SECONDS", 0)
    stack = curves(10).view(2, 5, -1)
    fit = least_squares(decay, START, (T, Each(stack, (0, 1))), bounds=(0, 9), shard=world)
    close(fit.x.flatten(0, 1), [own.x for own in scipys(stack.flatten(0, 1), bounds=(0, 9))])

    targets = [torch.randn(size).double() for size in (1, 2, 1, 3, 1)]
    starts = Each([torch.zeros_like(own) for own in targets])
    found = minimize(lambda x, y: (x - y).square().sum(), starts, Each(targets), shard=world)
    for row, target in zip(found.x, targets, strict=True):
        close(row[: len(target)], target)

    modules, ys = [nn.Linear(1, 1).double() for _ in range(4)], torch.randn(4, 1).double()
    minimize(lambda m, y: (m(y * 0) - y).square().sum(), Each(modules), Each(ys), shard=world)
    close(torch.stack([module.bias for module in modules]), ys)


def test_an_error_on_one_rank_is_raised_on_all(world, rank, last):
    with pytest.raises(ZeroDivisionError):
        minimize(
            lambda x: x.sum() * (1 / (last - rank)), Each(torch.ones(last + 1, 1)), shard=world
        )


def test_ranks_that_disagree_get_an_error(world, rank, last):
    if not last:
        pytest.skip("it takes two to disagree")
    ys = curves(6)
    named = dict(list(zip("ab", ys, strict=False))[:: -1 if rank else 1])
    for own in (ys[: 2 + rank], ys[rank : rank + 2], named):
        with pytest.raises(ValueError, match="Give every rank all problems"):
            least_squares(decay, START, (T, Each(own)), shard=world)
