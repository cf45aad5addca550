"""Find the branches that do the same work, and run each such group as one task."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from torch import nn

from ...branches.branch_tasks import FEWEST_FUSED
from ...branches.execution.executor import execute
from ...branches.execution.plan import Plan, always
from ...branches.layout import Layout
from ...branches.merge import Merge
from ...branches.replay_seam import FusionStatus, fusion_session
from ...core import internals
from ...core.cache import BoundedCache
from ...core.dispatch.ops import HostWait
from ...core.each import Call
from ...core.reasons import Cause, FallbackReason
from ...core.runtime.observation import current_observer
from ...core.switches import logger
from ..fuse.choice import why_not_worth
from ..fuse.fused_calls import FusedCalls, Outputs
from ..fuse.taped_branch import TapedBranch, tape_branch
from ..fuse.taping import Groups
from .fused_group import FusedBranches


def may_fuse_here() -> bool:
    """Tell whether the call is outside any checkpoint, which would repeat it unfused."""
    is_repeated = internals.in_backward() or internals.in_custom_function()
    return not is_repeated and not internals.under_users_saved_tensor_hooks()


def _decisions() -> set[tuple[str, Hashable]]:
    """Return the tensor truth values that the observed step has read, which may steer branches."""
    reads = getattr(getattr(current_observer(), "trace", None), "reads", ())
    return {(read.where, read.outcome) for read in reads if read.wait is HostWait.TRUTH}


class FusionSite:
    """Tapes, and later fuses, the similar branches of one module call inside a guarded step."""

    def __init__(
        self, branches: Sequence[nn.Module], names: Sequence[str], like: list[int]
    ) -> None:
        self._branches, self._names, self._like = branches, names, like
        self._taped: dict[int, TapedBranch] = {}
        self._groups: Groups = {}
        self._decisions: set[tuple[str, Hashable]] = set()
        self._fused: dict[tuple[int, ...], FusedBranches] = {}
        self._reasons: dict[int, FallbackReason] = {}
        self._plans: BoundedCache[tuple[Plan, list[tuple[int, ...]]]] = BoundedCache()

    # Taping

    def taping(self, plan: Plan) -> Plan:
        """Return a copy of the plan that tapes the candidates for fusion as they run."""
        self._decisions |= _decisions()
        tasks = list(plan.tasks)
        for index in self._like:
            if index not in self._reasons:
                tasks[index] = replace(tasks[index], run=partial(self._tape, index))
        return replace(plan, tasks=tuple(tasks), may_thread=False)

    def _tape(self, index: int, /, *args: Any, **kwargs: Any) -> Any:
        branch, earlier = self._branches[index], self._taped.get(index)
        with fusion_session.set_to(None):
            result, taped = tape_branch(branch, (args, kwargs), earlier, self._groups)
        if isinstance(taped, TapedBranch):
            self._taped[index] = taped
        else:
            self._reasons[index] = taped
        return result

    def settle(self) -> bool:
        """Decide which groups are fused, and tell whether any is."""
        members = defaultdict(list)
        for index, taped in sorted(self._taped.items()):
            if taped.is_confirmed and index not in self._reasons:
                members[taped.group].append(index)
        for group, indices in members.items():
            reason = group.refusal if group.refusal or group.is_verified else Cause.NEVER_FINITE()
            reason = reason or why_not_worth(group.tape, len(indices))
            if reason := reason or (Cause.TOO_FEW() if len(indices) < FEWEST_FUSED else None):
                self._reasons.update(dict.fromkeys(indices, reason))
            else:
                modules = [self._branches[index] for index in indices]
                calls = FusedCalls(modules, [self._taped[index] for index in indices])
                self._fused[tuple(indices)] = FusedBranches(calls, group.result)
        for name, status in self.statuses().items():
            logger.debug(
                "branch %r is %s", name, f"not fused: {status.reason}" if status.reason else "fused"
            )
        return bool(self._fused)

    # Running

    @property
    def fits(self) -> bool:
        """Whether a group is fused, and the step's ``if``s have gone as in the taped calls."""
        places = {where for where, _ in self._decisions}
        departures = (where in places for where, _ in _decisions() - self._decisions)
        return bool(self._fused) and not any(departures)

    def run_fused(
        self,
        merge: Merge,
        join: Callable[[list[Any]], Any],
        layout: Layout,
        calls: list[Call],
        **where: Any,
    ) -> Any:
        """Run the branches, with each fusion group as one task, and merge their results."""
        only = self._fused.get(tuple(range(len(calls))))
        outputs = Outputs.TOGETHER if merge.is_built_in else Outputs.APART
        outputs = Outputs.ROWS if only and only.can_merge(merge) else outputs
        key = layout, outputs
        plan, parts = self._plans.get_or_make(key, partial(self._plan, layout, merge, outputs))
        part_calls = [_call_of(part, calls) for part in parts]
        results = execute(plan, part_calls, **where)
        if outputs is Outputs.ROWS:
            return results[0]
        by_branch: dict[int, Any] = {}
        for part, result in zip(parts, results, strict=True):
            by_branch.update(zip(part, result if len(part) > 1 else [result], strict=True))
        return join([by_branch[index] for index in range(len(calls))])

    def _plan(
        self, layout: Layout, merge: Merge, outputs: Outputs
    ) -> tuple[Plan, list[tuple[int, ...]]]:
        alone, grouped = layout.plan(self._branches).tasks, set(chain(*self._fused))
        parts = sorted([*self._fused, *((i,) for i in range(len(alone)) if i not in grouped)])
        plan = layout.merged(parts).plan([self._branches[part[0]] for part in parts])
        tasks = list(plan.tasks)
        for position, part in enumerate(parts):
            if group := self._fused.get(part):  # Its tape shows that it only reads.
                run = partial(group.run, [alone[index] for index in part], merge, outputs)
                tasks[position] = replace(tasks[position], run=run, name=None, may_share=always)
        return replace(plan, tasks=tuple(tasks), may_thread=False), parts

    def statuses(self) -> dict[str, FusionStatus]:
        statuses = {self._names[i]: FusionStatus(reason=why) for i, why in self._reasons.items()}
        for part, group in self._fused.items():
            names = tuple(map(self._names.__getitem__, part))
            status = FusionStatus(names, group.calls.unbatched)
            statuses |= dict.fromkeys(
                names, FusionStatus(reason=group.reason) if group.reason else status
            )
        return statuses


def _call_of(part: tuple[int, ...], calls: list[Call]) -> Call:
    """Return a task's arguments: a branch's call, or a group's calls (one if all share it)."""
    members = tuple(map(calls.__getitem__, part))
    if len(members) == 1:
        return members[0]
    return members[:1] if len(set(map(id, members))) == 1 else members, {}
