"""Turn the independent branches of a ``ParallelBranches`` into a task graph without edges."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from ..core import trees
from ..core.cache import BoundedCache
from ..core.each import Call, Common, split_call
from ..core.placement import location_of, weights_of
from .execution.plan import NO_TRAITS
from .execution.transfer import quietly
from .layout import Layout
from .options import Options
from .task_graph import Sources, TaskGraph

FEWEST_FUSED = 4  # Fewer overlap as well on streams, without the copies of their weights.


class BranchTasks(TaskGraph):
    """The task graph of a ``ParallelBranches``: a task for each branch, with its own arguments."""

    def __init__(self, parts: dict[str, nn.Module], options: Options) -> None:
        super().__init__(parts, options)
        self._like: BoundedCache[list[int]] = BoundedCache()
        self._forks: set[bool] = set()  # Whether calls across devices have needed side streams.

    def split(self, call: Call) -> tuple[list[Call], Common]:
        return split_call(*call, self.module_index.names)

    def result_of(self, outputs: Sequence[Any]) -> Any:
        if len(self._forks) > 1:  # An earlier call may have tied the gradients to other streams.
            quietly(outputs)
        return self.options.merge(outputs, self.module_index.names, named=self.options.named)

    def locate(self, calls: Sequence[Call]) -> tuple[Layout, Sources]:
        placements, known = list(self.placements()), self.module_index
        for index, call in enumerate(calls):
            if placements[index].device is None and known.weightless[index]:
                device = location_of(trees.tensors_in(call))
                placements[index] = placements[index]._replace(device=device)
        distinct = list({id(call): call for call in calls}.values())
        sources = tuple(dict.fromkeys(tensor.device for tensor in trees.tensors_in(distinct)))
        layout = Layout(tuple(placements), known.teams, self.options.strategy)
        if calls and layout.spans_accelerators:
            layout = replace(layout, copies_midway=any(known.spreads) or _returns_early(distinct))
            self._forks.add(layout.copies_midway)
        return layout, sources

    def can_group(self, layout: Layout, calls: Sequence[Call], common: Common) -> bool:
        return self.options.merge.is_built_in and common == "all" and self.chunks is None

    def like_tasks(self, layout: Layout) -> list[int]:
        if self.chunks is not None:
            return []
        return self._like.get_or_make(layout, lambda: _like(self.module_index.branches, layout))


def _returns_early(calls: Sequence[Call]) -> bool:
    """Tell whether an input that needs a gradient goes to only some of the branches."""
    users = Counter(id(t) for call in calls for t in trees.tensors_in(call) if t.requires_grad)
    return any(count < len(calls) for count in users.values())


def _like(branches: Sequence[nn.Module], layout: Layout) -> list[int]:
    """Return the branches that can be fused, as enough others have the same layers and device."""
    kinds = defaultdict(list)
    for index, *others in layout.teams if layout.strategy in ("auto", "streams") else ():
        place, weights = layout.placements[index], weights_of(branches[index])
        is_free = not others and place.stream is None and place.traits == NO_TRAITS
        if is_free and place.device and weights and not any(map(nn.parameter.is_lazy, weights)):
            layers = tuple(map(type, branches[index].modules()))
            kinds[place.device, layers, *(weight.shape for weight in weights)].append(index)
    return sorted(index for like in kinds.values() if len(like) >= FEWEST_FUSED for index in like)
