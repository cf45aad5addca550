"""The steps of many stock optimizers as one, on tensors with a row for each."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from .kernel import kernel_for
from .rules import RULES, Form


class ParamRange(NamedTuple):
    """Neighbouring parameters of one parameter group, and the part of a row that they take."""

    group: int
    columns: slice
    elements: slice
    widths: tuple[int, ...]


class StackedUpdate:
    """Each optimizer keeps its own settings and step counts.

    The counts advance on the device too, so an ordinary step sends nothing there.

    Args:
        counts: Adam's step counts, by row and column, as the optimizers hold them.
        rows: The rows of the counts that belong to these optimizers.
    """

    def __init__(
        self,
        optimizers: Sequence[Optimizer],
        runs: Sequence[ParamRange],
        like: Tensor,
        counts: Tensor | None,
        rows: Sequence[int],
    ) -> None:
        self._optimizers, self._runs = optimizers, runs
        self._rule = RULES[type(optimizers[0])]
        self._forms = [Form.of(optimizers[0].param_groups[run.group]) for run in runs]
        self._names = list(self._rule.scalars(optimizers[0].param_groups[0], 1))
        shape = len(runs), len(self._names), len(optimizers), 1
        self._settings = like.new_empty(shape)
        self._at = [dict(zip(self._names, table, strict=True)) for table in self._settings]
        self._counter = None if counts is None else _Counter(counts, rows, runs, like.device)
        has_rows = self._counter is None or self._counter.is_even
        self._kernels = [
            kernel_for(self._rule, form, like.dtype, like.device, len(rows)) if has_rows else None
            for form in self._forms
        ]
        # On the CPU, new memory for each step would cost more than the step.
        is_kept = like.is_cpu and counts is not None
        self._scratch = {"scratch": like.new_empty(len(rows), like.shape[1])} if is_kept else {}
        self.is_stale = True  # Whether a setting may have changed since it was sent.

    def is_current(self) -> bool:
        return self._counter is None or self._counter.is_current()

    def prepare(self) -> None:
        """Send what has changed. Call ``is_current`` first."""
        if self.is_stale:
            groups = [[o.param_groups[run.group] for o in self._optimizers] for run in self._runs]
            # After infinitely many steps, there is no bias left to correct.
            rows = [[[*self._rule.scalars(g, math.inf).values()] for g in own] for own in groups]
            _send(self._settings, np.array(rows).transpose(0, 2, 1)[..., None])
            if self._counter is not None:
                betas = [[list(map(float, group["betas"])) for group in own] for own in groups]
                _send(self._counter.betas, np.array(betas).transpose(0, 2, 1)[..., None])
            self.is_stale = False
        if self._counter is not None:
            self._counter.prepare()

    def apply(self, blocks: dict[str, Tensor]) -> None:
        for index, run in enumerate(self._runs):
            form, at = self._forms[index], self._at[index]
            own = {name: block[:, run.elements] for name, block in (self._scratch | blocks).items()}
            if (kernel := self._kernels[index]) is None:
                at = at if self._counter is None else at | self._counter.corrected(index, at)
                self._rule.apply_dense(form, own["weights"], own["gradients"], own, at)
            else:
                counts = [self._counter.counted(index)] if self._counter else []
                lists = {name: [rows] for name, rows in own.items()}
                kernel(lists["weights"], lists["gradients"], lists, at, counts)

    def conclude(self) -> None:
        if self._counter is not None:
            self._counter.conclude()


class _Counter:
    """Adam's step counts and the corrections that follow from them, in double precision."""

    def __init__(
        self, counts: Tensor, rows: Sequence[int], runs: Sequence[ParamRange], device: torch.device
    ) -> None:
        self._counts, self._rows, self._runs = counts, list(rows), runs
        self.betas = torch.empty(len(runs), 2, len(rows), 1, dtype=torch.float64, device=device)
        self._step = np.zeros(counts.shape, np.float32)
        for run in runs:
            self._step[self._rows, run.columns] = 1
        self._host = counts.numpy() if counts.is_cpu else None
        self._expected = b""
        self.is_even = self._host is not None and self._are_even()
        if self._host is None:  # Those of fused=True and capturable=True.
            self._index = _on(device, self._rows)
        else:
            self._counts = self.betas.new_empty(len(rows), counts.shape[1])
            self._firsts = torch.empty(len(runs), len(rows), dtype=torch.float32, device=device)
        self._columns = [
            _on(device, np.repeat(np.arange(len(run.widths)), run.widths))
            for run in (() if self.is_even else runs)
        ]

    def _are_even(self) -> bool:
        """Tell whether in each run, all parameters of a model have been stepped equally often."""
        assert self._host is not None
        parts = [self._host[self._rows, run.columns] for run in self._runs]
        return all((part == part[:, :1]).all() for part in parts)

    def _is_sent(self) -> bool:
        return self._host is None or self._host.tobytes() == self._expected

    def is_current(self) -> bool:
        return not self.is_even or self._is_sent() or self._are_even()

    def prepare(self) -> None:
        if self._host is not None and not self._is_sent():
            own = self._host[self._rows]
            _send(self._counts, own)
            _send(self._firsts, own[:, [run.columns.start for run in self._runs]].T)
        self._expected = b""  # If the step is interrupted, only the device may have counted it.

    def counted(self, index: int) -> Tensor:
        """Count a step of an even run, for a kernel that makes the corrections itself."""
        return self._firsts[index].add_(1)

    def corrected(self, index: int, at: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Count a step of one run, and return the settings that depend on the count."""
        counts = self._counts[:, self._runs[index].columns]
        if self._host is None:
            own = counts.index_select(0, self._index).add_(1)
            counts.index_copy_(0, self._index, own)
        else:
            own = counts.add_(1)
        first, second = 1 - self.betas[index] ** (own[:, :1] if self.is_even else own)
        found = {
            "root_scale": at["root_scale"] * (first * second.rsqrt()),
            "root_shift": at["root_shift"] * first,
        }
        found = {name: value.to(at[name].dtype) for name, value in found.items()}
        if self.is_even:
            return found
        return {name: value.index_select(1, self._columns[index]) for name, value in found.items()}

    def conclude(self) -> None:
        if self._host is not None:
            self._host += self._step
            self._expected = self._host.tobytes()


def _send(table: Tensor, values: np.ndarray) -> None:
    ready = torch.from_numpy(np.ascontiguousarray(values)).to(table.dtype)
    table.copy_(ready, non_blocking=True)


def _on(device: torch.device, indices: Sequence[int] | np.ndarray) -> Tensor:
    return torch.as_tensor(indices, dtype=torch.int64, device="cpu").to(device, non_blocking=True)
