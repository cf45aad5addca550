"""Collect the modules and trainers that ran branches in a profiled step, and name the branches."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import nn

from ...branches.spread.wrapper import Parallelized
from ...core.placement import own_weights
from ...core.summary import Inventory, inventory_of
from .stopwatch import Key
from .subjects import Subject


class Section:
    """Holds what a profile knows of one ``ParallelBranches``, graph, model or trainer.

    Attributes:
        rows: By ``Key.part``, what ``describe`` says of each branch.
        kept: By ``Key.part``, the bytes that each branch holds between steps.
        outside: The ids of the weights that the rest of the model has.
        reasons: Why some of it is not replayed, in the words of ``describe``.
    """

    def __init__(
        self, owner: Any, inventory: Inventory, path: str, roots: Sequence[nn.Module]
    ) -> None:
        self.owner, self.inventory, self.path = owner, inventory, path
        self.outside = _used_outside(owner, inventory, roots)
        self.rows, self.noun = inventory.rows, inventory.noun
        self.strategy, self.is_static = inventory.strategy, inventory.is_static
        marks = ("eagerly:", "not replayed:")
        notes = [note for summary in inventory.summaries for note in summary.notes]
        self.reasons = [note for note in notes if any(mark in note for mark in marks)]
        states = inventory.state_bytes
        self.kept = {part: row.bytes + states.get(part, 0) for part, row in self.rows.items()}


def _used_outside(owner: Any, inventory: Inventory, roots: Sequence[nn.Module]) -> set[int]:
    """Return the ids of the weights that the model's modules outside ``owner`` hold."""
    if not isinstance(owner, nn.Module):
        return set()
    inside = {*owner.modules(), *inventory.modules}
    pending, weight_ids = [root for root in roots if root not in inside], set[int]()
    for module in pending:
        weight_ids.update(map(id, own_weights(module)))
        pending += [child for child in module.children() if child is not owner]
    return weight_ids


def sections_of(
    subject: Subject, roots: Sequence[nn.Module], keys: Iterable[Key]
) -> dict[Any, Section]:
    """Return a ``Section`` with a unique path for each object that ran branches."""
    paths = {id(module): path for root in reversed(roots) for path, module in root.named_modules()}
    owners = [key.owner for key in keys]
    owners += [subject.obj] if isinstance(subject.obj, Parallelized) else []
    sections: dict[Any, Section] = {}
    whole = inventory_of(subject.obj)
    for owner in dict.fromkeys(owners):
        if inventory := whole if whole and owner is whole.scheduler else inventory_of(owner):
            path = paths.get(id(owner)) or type(owner).__name__
            is_taken = any(section.path == path for section in sections.values())
            path = f"{path} #{len(sections) + 1}" if is_taken else path
            sections[owner] = Section(owner, inventory, path, roots)
    return sections


def names_of(sections: Mapping[Any, Section], keys: Iterable[Key]) -> dict[Key, str]:
    """Return a unique display name for each branch."""
    names, counts = {}, Counter[str]()
    for key in keys:
        section = sections[key.owner]
        name = f"{section.path}." * (len(sections) > 1) + section.rows[key.part].name
        counts[name] += 1
        names[key] = name if counts[name] == 1 else f"{name} ({counts[name]})"
    return names
