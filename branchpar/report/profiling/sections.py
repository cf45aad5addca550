"""The objects that ran branches in a step: their rows, their names, and the form of a placement."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

from torch import nn

from ... import trees
from ...placement import size_in_bytes
from ...summary import BranchSummary
from ...traced.explain import chains
from ...traced.wrapper import Parallelized
from ...training.eager import Eager
from .stopwatch import Key
from .subjects import Subject


class Section:
    """One ``ParallelBranches``, graph, parallelized model or trainer.

    Attributes:
        rows: By a branch's part of its key, what ``describe`` says of it.
        kept: By the same, the bytes that it holds between steps.
        reasons: Why some of it is not replayed, in the words of ``describe``.
    """

    def __init__(self, owner: Any, path: str, subject: Subject) -> None:
        self.owner, self.path = owner, path
        self._obj = subject.obj if isinstance(owner, Eager) else owner
        self.rows: dict[Any, BranchSummary]
        if isinstance(owner, Parallelized):
            summaries, self.rows, self.noun = owner._summaries(), chains(owner._stages()), "chain"
        else:
            summaries = [self._obj._summary()]
            self.rows = {row.name: row for row in summaries[0].branches}
            self.noun = summaries[0].noun
        if isinstance(owner, Eager):
            self.strategy, self.is_static = "auto", self._obj._static
        else:
            options = owner._scratch.options if isinstance(owner, Parallelized) else owner._options
            self.strategy, self.is_static = options.strategy, options.static
        marks = ("eagerly:", "not replayed:", "plain forward:")
        notes = [note for summary in summaries for note in summary.notes]
        self.reasons = [n for n in notes if any(m in n for m in marks) and "lanes pay" not in n]
        self.kept = {part: row.bytes for part, row in self.rows.items()}
        for learner in self._obj._learners if isinstance(owner, Eager) else ():
            self.kept[learner.name] += size_in_bytes(
                trees.tensors_in(dict(learner.optimizer.state))
            )

    def placement(self, chosen: Mapping[Hashable, str]) -> Any:
        """Return devices for some branches in the form that ``place`` or ``devices=`` takes."""
        if isinstance(self.owner, Parallelized):
            return _by_layer(self.owner._model, chosen)
        present = self._obj.devices
        if isinstance(present, dict):
            return {name: chosen.get(name, device) for name, device in present.items()}
        return [chosen.get(str(index), device) for index, device in enumerate(present)]

    def layers_of(self, part: Any) -> list[Hashable]:
        """Return what keeps chains on one device: the layers whose weights they read."""
        if not isinstance(self.owner, Parallelized):
            return []
        own = _weights_of(part)
        layers = [m for m in self.owner._model.modules() if not own.isdisjoint(_own_weights(m))]
        return [*own, *layers]


def _weights_of(stretch: Any) -> set[int]:
    return {id(v.held) for op in stretch.operations for v in op.reads if v.held is not None}


def _own_weights(module: nn.Module) -> list[int]:
    return [*map(id, module.parameters(recurse=False)), *map(id, module.buffers(recurse=False))]


def _by_layer(model: nn.Module, chosen: Mapping[Hashable, str]) -> dict[str, str]:
    devices = {weight: own for part, own in chosen.items() for weight in _weights_of(part)}
    found = {}
    for name, module in model.named_modules(remove_duplicate=False):
        weights = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
        if weights:
            moved = (devices[id(weight)] for weight in weights if id(weight) in devices)
            found[name] = next(moved, str(weights[0].device))
    return found


def sections_of(
    subject: Subject, roots: Sequence[nn.Module], keys: Iterable[Key]
) -> dict[Any, Section]:
    paths = {id(own): path for root in reversed(roots) for path, own in root.named_modules()}
    owners = [key.owner for key in keys]
    owners += [subject.obj] if isinstance(subject.obj, Parallelized) else []
    found: dict[Any, Section] = {}
    for owner in dict.fromkeys(owners):
        if not isinstance(owner, Eager) or owner is getattr(subject.obj, "_eager", None):
            path = paths.get(id(owner)) or type(owner).__name__
            is_taken = any(section.path == path for section in found.values())
            found[owner] = Section(
                owner, f"{path} #{len(found) + 1}" if is_taken else path, subject
            )
    return found


def names_of(sections: Mapping[Any, Section], keys: Iterable[Key]) -> dict[Key, str]:
    """Give each branch a name of its own."""
    names, counts = {}, Counter[str]()
    for key in keys:
        section = sections[key.owner]
        name = f"{section.path}." * (len(sections) > 1) + section.rows[key.part].name
        counts[name] += 1
        names[key] = name if counts[name] == 1 else f"{name} ({counts[name]})"
    return names
