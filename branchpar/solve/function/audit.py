"""Check autograd's derivative against finite differences, for a function that ``vmap`` rejects.

Under ``vmap``, taking a value out of torch raises. Without it, ``math.exp(x[0])`` just has a
derivative of 0, and the solver would find a wrong optimum.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from .tasks import ForOne, SolverTask

_MOST_AXES = 16


def audit(task: SolverTask, batched: ForOne, row: int, x: Tensor | None = None) -> None:
    """Raise if one problem's derivative at x, or at its start, differs from finite differences."""
    function, name = task.function, task.function.name
    ((start,), (lower,), (upper,)), inputs = task.problem(row, function.home)
    x = start if x is None else x.to(start)

    def evaluate(point: Tensor) -> tuple[Tensor, Tensor]:
        return task.slopes_and_values(tuple(rows[0] for rows in batched(point[None], *inputs)))

    def is_inside(point: Tensor) -> bool:
        return not len(lower) or bool(((lower <= point) & (point <= upper)).all())

    slopes, values = evaluate(x)
    if (evaluate(x)[1] - values).norm() > function.eps**0.5 * values.norm():
        raise ValueError(
            f"{name} gives other values each time that it is called.\nIt must be pure: pass "
            "random numbers in args, and put modules with dropout in eval mode."
        )
    for move in _moves(x, function.eps ** (1 / 3)):
        # Uneven steps, so that rounding cannot make the two differences agree by chance.
        lengths = [length for length in (1, -0.37, 0.37, -1) if is_inside(x + length * move)][:2]
        if len(lengths) < 2:
            continue
        first, second = ((evaluate(x + t * move)[1] - values) / t for t in lengths)
        is_smooth = (first - second).norm() < 0.02 * first.norm()
        if is_smooth and (move @ slopes - first).norm() > 0.1 * first.norm():
            causes = [read for read in function.reads if "`if`" not in read]
            cause = f"uses {causes[0]}" if causes else "takes a value out of torch, or detaches it"
            raise TypeError(
                f"{name} {cause}, so its derivative is wrong.\nKeep the unknowns in torch: "
                "torch.exp for np.exp or math.exp, and torch.stack for torch.tensor([...])."
            )


def _moves(x: Tensor, share: float) -> Iterator[Tensor]:
    """Yield a small finite-difference step along each unknown, or each group if there are many."""
    sizes = share * torch.where(x == 0, 1, x.abs())
    axes = torch.arange(len(x), device=x.device) % _MOST_AXES
    return (sizes * (axes == axis) for axis in range(min(len(x), _MOST_AXES)))
