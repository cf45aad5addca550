"""The planner against a search of all placements."""

import itertools
import random

import numpy as np
import pytest

from branchpar.report.planner import NoRoom, Piece, Planner

BANDWIDTH = 100.0


def random_case(seed, count=None, devices=None):
    generator = random.Random(seed)
    names = "wxyz"[: devices or generator.randint(2, 4)]
    pieces, density = [], generator.choice([0, 0.2, 0.5])
    for index in range(count or generator.randint(2, 8)):
        needs = {i: generator.randint(0, 200) for i in range(index) if generator.random() < density}
        follows = generator.randrange(index) if index and generator.random() < 0.1 else None
        figures = generator.lognormvariate(0, 1), generator.randint(1, 9)
        ties = {"w": generator.choice([0, 10, 100])}
        pieces.append(Piece(f"branch {index}", *figures, names, needs, ties, follows))
    share = sum(piece.memory for piece in pieces) / len(names)
    return pieces, {name: share * generator.choice([0.8, 1.3, 9]) for name in names}


def seconds_of(placements, pieces, free):
    """Simulate all rows of device numbers at once. One that breaks a rule takes forever."""
    rows, names = np.arange(len(placements)), list(free)
    clocks, used = np.zeros((2, len(placements), len(names)))
    ends, is_allowed = [], np.ones(len(placements), bool)
    for piece, own in zip(pieces, placements.T, strict=True):
        start = clocks[rows, own]
        for need, size in piece.needs.items():
            start = np.maximum(start, ends[need] + (placements[:, need] != own) * size / BANDWIDTH)
        ends.append(start + piece.seconds + (own != 0) * piece.ties["w"] / BANDWIDTH)
        clocks[rows, own] = ends[-1]
        used[rows, own] += piece.memory
        is_allowed &= piece.follows is None or placements[:, piece.follows] == own
    is_allowed &= (used <= list(free.values())).all(1)
    return np.where(is_allowed, clocks.max(1), np.inf)


def ratio_to_best(pieces, free):
    every = np.array(list(itertools.product(range(len(free)), repeat=len(pieces))))
    best = seconds_of(every, pieces, free).min()
    planner = Planner(pieces, free, BANDWIDTH)
    if best == np.inf:
        with pytest.raises(NoRoom):
            planner.best()
        return None
    found = np.array([[list(free).index(name) for name in planner.best()]])
    return seconds_of(found, pieces, free)[0] / best


@pytest.mark.real_devices
def test_it_finds_the_best_placement_of_up_to_8_branches_on_4_devices():
    cases = [*map(random_case, range(60)), *(random_case(seed, 8, 4) for seed in range(8))]
    ratios = [ratio_to_best(*case) for case in cases]
    assert 0 < ratios.count(None) < 20
    assert max(filter(None, ratios)) == pytest.approx(1)


@pytest.mark.real_devices
def test_it_comes_close_where_there_are_too_many_placements_to_search():
    cases = [random_case(seed, 11, 3)[0] for seed in range(6)]
    assert max(ratio_to_best(pieces, dict.fromkeys("wxy", 99)) for pieces in cases) < 1.1


def test_a_branch_that_fits_nowhere_is_named_with_its_size():
    pieces = [Piece("branch 'a'", 1, 2**20, "xy"), Piece("branch 'b'", 1, 3 * 2**30, "xy")]
    with pytest.raises(NoRoom, match=r"branch 'b' needs 3.0 GiB, but no .* than 2.0 GiB free"):
        Planner(pieces, {"x": 2**31, "y": 2**30}, 1).best()


def test_the_present_placement_stays_unless_another_is_clearly_better():
    planner = Planner([Piece("a", 1, 1, "xy", ties={"x": 1})] * 2, {"x": 9, "y": 9}, 1000)
    assert planner.best(["y", "x"]) == ["y", "x"]
    assert sorted(planner.best(["x", "x"])) == ["x", "y"]
