"""Keep track of which branches are fused inside one kind of call.

The replayer that guards the call keeps a ``FusionSession``, and activates it during the call.
"""

from collections import Counter
from collections.abc import Hashable
from contextlib import AbstractContextManager
from typing import Any

import torch

from ...branches.branch_tasks import BranchTasks
from ...branches.layout import Layout
from ...branches.replay_seam import fusion_session
from ...branches.task_graph import Common
from ...core.each import Call
from ...core.reasons import Unreplayable
from ..guards import keys
from .like_branches import FusionSite, may_fuse_here


class FusionSession:
    """Runs the branch modules inside one kind of call: taped until ``settle``, then fused.

    Attributes:
        is_fusing: Whether anything is fused. None until settled.
    """

    def __init__(self) -> None:
        self.sites: dict[Hashable, FusionSite] = {}
        self.is_fusing: bool | None = None
        self._calls: Counter[Hashable] = Counter()

    def active(self) -> AbstractContextManager[None]:
        self._calls = Counter()
        return fusion_session.set_to(self)

    def settle(self, *, may_fuse: bool = True) -> bool:
        sites = list(self.sites.values()) if may_fuse else []
        self.is_fusing = any([site.settle() for site in sites])
        if not may_fuse:
            self.sites = {}
        return self.is_fusing

    def run(
        self,
        graph: BranchTasks,
        layout: Layout,
        home: torch.device | None,
        calls: list[Call],
        common: Common,
    ) -> Any:
        """Run one module's branches, taping or fusing those that do the same work."""
        for name in graph.parts if self.is_fusing is not None else ():
            graph.fusion.pop(name, None)
        site = self._site_of(graph, layout, calls)
        plan, history = graph.prepare(layout, calls)
        if site is not None and self.is_fusing is not None and site.fits:
            how = graph.options.merge, graph.result_of, layout, calls
            result = site.run_fused(*how, home=home, common=common)
        else:
            if site is not None and self.is_fusing is None and not layout.capturing:
                plan = site.taping(plan)
            result = graph.execute(plan, history, home, calls, common)
        if site is not None and self.is_fusing is not None:
            graph.fusion.update(site.statuses())
        return result

    def _site_of(self, graph: BranchTasks, layout: Layout, calls: list[Call]) -> FusionSite | None:
        known = graph.module_index
        if not (like := graph.like_tasks(layout)) or not may_fuse_here():
            return None
        try:
            form = keys.describe_call((tuple({id(call): call for call in calls}.values()), {}))[0]
        except Unreplayable:
            return None
        branches = tuple(map(id, known.branches))
        self._calls[branches] += 1
        key = branches, self._calls[branches], form, keys.current_modes(), known.switches()
        if key not in self.sites and self.is_fusing is None:
            self.sites[key] = FusionSite(known.branches, known.names, like)
        return self.sites.get(key)
