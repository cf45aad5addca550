"""The objects that ran branches in a step: their rows, their names, and the form of a placement."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from ... import trees
from ...placement import size_in_bytes, weights_of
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
        outside: The ids of the weights that the rest of the model has.
        reasons: Why some of it is not replayed, in the words of ``describe``.
    """

    def __init__(self, owner: Any, path: str, subject: Subject, roots: Sequence[nn.Module]) -> None:
        self.owner, self.path, self.outside = owner, path, _used_outside(owner, roots)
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

    def weights_of(self, part: Any) -> list[Tensor]:
        if isinstance(self.owner, Parallelized):
            return [v.held for op in part.operations for v in op.reads if v.held is not None]
        modules = self.owner._models if isinstance(self.owner, Eager) else self.owner._branches()
        return weights_of(modules[part])

    def layers(self) -> dict[str, list[Tensor]]:
        """Return the weights of each layer of a parallelized model, which is placed by layers."""
        named = self.owner._model.named_modules(remove_duplicate=False)
        return {name: own for name, module in named if (own := _own_weights(module))}

    def present(self) -> Any:
        """Return the placement in the form that ``place`` or ``devices=`` takes."""
        if isinstance(self.owner, Parallelized):
            return {name: str(own[0].device) for name, own in self.layers().items()}
        return self._obj.devices


def _own_weights(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(recurse=False), *module.buffers(recurse=False)]


def _used_outside(owner: Any, roots: Sequence[nn.Module]) -> set[int]:
    """Return the ids of the weights of all modules that are reached without passing the owner."""
    if not isinstance(owner, nn.Module):
        return set()
    inside = {*owner.modules(), vars(owner).get("_model")}
    pending, found = [root for root in roots if root not in inside], set[int]()
    for module in pending:
        found.update(map(id, _own_weights(module)))
        pending += [child for child in module.children() if child is not owner]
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
                owner, f"{path} #{len(found) + 1}" if is_taken else path, subject, roots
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
