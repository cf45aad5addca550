"""Step many SGD, Adam or AdamW optimizers at once, on tensors with a row for each."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from .arithmetic import on_tensors
from .kernel import kernel_for
from .rules import RULES, AdamRule, Form


class ParamRange(NamedTuple):
    """Consecutive parameters of one parameter group, and their slice of a model's flat row."""

    group: int
    columns: slice
    elements: slice
    widths: tuple[int, ...]


class StackedUpdate:
    """Steps many optimizers at once, each with its own settings and step counts.

    The counts advance on the device too, so an ordinary step sends nothing there.

    Args:
        like: A block of the weights, for its width, dtype and device.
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
        names = self._rule.SETTINGS
        self._table = like.new_empty(len(runs), len(names), len(optimizers), 1)
        self._settings = [dict(zip(names, columns, strict=True)) for columns in self._table]
        self._counter = None if counts is None else _RowCounts(counts, rows, runs, like.device)
        has_rows = self._counter is None or self._counter.is_even
        self._kernels = [
            kernel_for(self._rule, form, like.dtype, like.device, len(rows)) if has_rows else None
            for form in self._forms
        ]
        # On the CPU, new memory for each step would cost more than the step.
        is_kept = like.is_cpu and counts is not None
        scratch = like.new_empty(len(rows), like.shape[1]) if is_kept else None
        self._ops = [on_tensors(None if scratch is None else scratch[:, r.elements]) for r in runs]
        self.is_stale = True  # Whether a setting may have changed since it was sent.

    def is_current(self) -> bool:
        return self._counter is None or self._counter.is_current()

    def prepare(self) -> None:
        """Copy changed settings and step counts to the device. Call ``is_current`` first."""
        if self.is_stale:
            groups = [[o.param_groups[run.group] for o in self._optimizers] for run in self._runs]
            _send_rows(self._table, [list(map(self._rule.settings, run)) for run in groups])
            if self._counter is not None:
                betas = [[list(map(float, group["betas"])) for group in run] for run in groups]
                _send_rows(self._counter.betas, betas)
            self.is_stale = False
        if self._counter is not None:
            self._counter.prepare()

    def apply(self, blocks: dict[str, Tensor]) -> None:
        for index, run in enumerate(self._runs):
            settings, counter = self._settings[index], self._counter
            parts = {name: block[:, run.elements] for name, block in blocks.items()}
            if (kernel := self._kernels[index]) is None:
                settings = settings | counter.corrected(index, settings) if counter else settings
                ops, form = self._ops[index], self._forms[index]
                self._rule.step(ops, form, parts["weights"], parts["gradients"], parts, settings)
            else:
                counts = [counter.counted(index)] if counter else []
                lists = {name: [part] for name, part in parts.items()}
                kernel(lists["weights"], lists["gradients"], lists, settings, counts)

    def conclude(self) -> None:
        if self._counter is not None:
            self._counter.conclude()


class _RowCounts:
    """Keeps Adam's step counts on the device, and corrects the bias in double precision.

    Attributes:
        is_even: Whether, in each row, all parameters of a ``ParamRange`` have one step count.
    """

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
        assert self._host is not None
        parts = [self._host[self._rows, run.columns] for run in self._runs]
        return all((part == part[:, :1]).all() for part in parts)

    def _is_sent(self) -> bool:
        return self._host is None or self._host.tobytes() == self._expected

    def is_current(self) -> bool:
        return not self.is_even or self._is_sent() or self._are_even()

    def prepare(self) -> None:
        if self._host is not None and not self._is_sent():
            counts = self._host[self._rows]
            _send(self._counts, counts)
            _send(self._firsts, counts[:, [run.columns.start for run in self._runs]].T)
        self._expected = b""  # If the step is interrupted, only the device may have counted it.

    def counted(self, index: int) -> Tensor:
        """Increment and return one range's step counts, for a kernel that corrects the bias."""
        return self._firsts[index].add_(1)

    def corrected(self, index: int, settings: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Increment one range's step counts, and return Adam's bias-corrected settings."""
        stored = self._counts[:, self._runs[index].columns]
        if self._host is None:
            counts = stored.index_select(0, self._index).add_(1)
            stored.index_copy_(0, self._index, counts)
        else:
            counts = stored.add_(1)
        scale, shift = settings["root_scale"], settings["root_shift"]
        counts = counts[:, :1] if self.is_even else counts
        pair = [
            x.to(scale.dtype) for x in AdamRule.corrected(scale, shift, self.betas[index], counts)
        ]
        if not self.is_even:
            pair = [x.index_select(1, self._columns[index]) for x in pair]
        return {"root_scale": pair[0], "root_shift": pair[1]}

    def conclude(self) -> None:
        if self._host is not None:
            self._host += self._step
            self._expected = self._host.tobytes()


def _send_rows(table: Tensor, values: list[list[list[float]]]) -> None:
    """Copy values indexed [range][row][name] into a device table indexed [range][name][row]."""
    _send(table, np.array(values).transpose(0, 2, 1)[..., None])


def _send(table: Tensor, values: np.ndarray) -> None:
    ready = torch.from_numpy(np.ascontiguousarray(values)).to(table.dtype)
    table.copy_(ready, non_blocking=True)


def _on(device: torch.device, indices: Sequence[int] | np.ndarray) -> Tensor:
    return torch.as_tensor(indices, dtype=torch.int64, device="cpu").to(device, non_blocking=True)
