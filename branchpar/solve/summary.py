"""The text that a ``Solution`` prints: its statuses, and quantiles of its values."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from torch import Tensor

from ..core.summary import plural, printable
from .status import Status

_MOST_ROWS = 12
_WIDTH, _NAME = 80, 22
_ADVICE = {
    Status.MAX_STEPS: "raise max_steps, start nearer, or bound what runs away",
    Status.STALLED: "try other starts, and look for a kink or an unknown without effect",
    Status.NOT_FINITE: "look for NaN in the data, and for a start that overflows",
    Status.NO_SLOPE: "keep roots and powers away from 0, with clamp or bounds",
    Status.RUNAWAY: "start nearer, bound that unknown, or take it out of the model",
    Status.FEW_SAMPLES: "fix some parameters with equal bounds",
}


def summary_of(
    title: str,
    status: Tensor,
    unknowns: Mapping[str, Tensor],
    at_bound: Mapping[str, Tensor],
    others: Mapping[str, Tensor],
    notes: Sequence[str],
) -> str:
    count, solved = status.numel(), (status > 0).flatten().cpu().numpy()
    grid = f" ({' x '.join(map(str, status.shape))})" if status.dim() > 1 else ""
    lines = [f"{title}: {solved.sum()} of {plural(count, 'problem')}{grid} solved"]
    codes, counts = status.cpu().unique(return_counts=True)
    tally = sorted(zip(counts.tolist(), map(Status, codes.tolist()), strict=True), reverse=True)
    lines += [""] * bool(count) + [
        f"{number:>9}  {code.name:<11} {code.meaning}" for number, code in tally
    ]
    if solved.any():
        rows = _columns(unknowns, status) | dict(others)
        lines += ["", *_table(rows, _columns(at_bound, status), solved)]
    advice = [f"For {code.name}, {_ADVICE[code]}." for _, code in tally if code in _ADVICE]
    paragraphs = map(printable, (*advice, *notes))
    wrapped = [line for text in paragraphs for line in textwrap.wrap(text, _WIDTH)]
    return "\n".join(lines + ["", *wrapped] * bool(wrapped))


def _table(
    rows: Mapping[str, Tensor], at_bound: Mapping[str, Tensor], solved: np.ndarray
) -> Iterator[str]:
    def of_solved(values: Tensor) -> np.ndarray:
        return values.detach().reshape(len(solved), -1).cpu().double().numpy()[solved]

    held = {name: int(of_solved(flags).sum()) for name, flags in at_bound.items()}
    shares = {"5%": 0.05, "median": 0.5, "95%": 0.95} if solved.sum() > 1 else {"value": 0.5}
    titles = [*shares, *["at a bound"] * any(held.values())]
    yield f"{'Solved':<{_NAME}}" + "".join(f"{title:>14}" for title in titles)
    for name, values in rows.items():
        numbers = (numbers := of_solved(values))[~np.isnan(numbers)]
        levels = list(shares.values())
        shown = np.quantile(numbers, levels, method="nearest") if numbers.size else np.empty(0)
        cells = [f"{value:>14.6g}" for value in shown]
        cells += [f"{held[name]:>14}"] if held.get(name) else []
        yield f"{printable(name)[:_NAME]:<{_NAME}}" + "".join(cells)


def _columns(named: Mapping[str, Tensor], status: Tensor) -> dict[str, Tensor]:
    """Return the summary table's rows: one per scalar unknown, or per tensor if there are many."""
    if sum(values.numel() for values in named.values()) > _MOST_ROWS * status.numel():
        return {f"{name} (all)": named[name] for name in list(named)[:_MOST_ROWS]}
    return one_by_one(named, status.dim())


def one_by_one(named: Mapping[str, Tensor], axes: int) -> dict[str, Tensor]:
    """Split named tensors into one entry per scalar unknown, with names such as ``x[2]``."""
    return {
        f"{name}{list(index) if index else ''}": values[(..., *index)]
        for name, values in named.items()
        for index in np.ndindex(*values.shape[axes:])
    }
