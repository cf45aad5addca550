"""Notice, with one comparison, whether any of many optimizers' parameter groups has changed."""

from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .update import form_of, parameters_of


class SettingsWatch:
    """Detects changes to optimizers' parameter groups, by comparing them with saved copies."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = optimizers
        self._live = [optimizer.param_groups for optimizer in optimizers]
        self._forms = self._read_forms()
        self._copy()

    def _read_forms(self) -> list[Hashable]:
        return [(form_of(o), *map(id, parameters_of(o))) for o in self._optimizers]

    def _copy(self) -> None:
        self._copies = [[_copy_of(group) for group in groups] for groups in self._live]
        # A scheduler writes into a setting that is a tensor, where no comparison would see it.
        groups = [group for listed in self._live for group in listed]
        values = (x for group in groups for x in (*group.values(), *group.get("betas", ())))
        self._is_opaque = any(isinstance(value, Tensor) for value in values)

    def is_unchanged(self) -> bool:
        try:
            return not self._is_opaque and self._live == self._copies
        except (RuntimeError, ValueError):  # Two different parameters or arrays were compared.
            return False

    def accept_change(self) -> bool:
        """Save the changed groups. Tell whether only numbers changed, which a replay can follow."""
        self._copy()
        return self._read_forms() == self._forms


def _copy_of(group: dict[str, Any]) -> dict[str, Any]:
    return {name: value[:] if type(value) is list else value for name, value in group.items()}
