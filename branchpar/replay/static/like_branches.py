"""Find the branches that do the same work, and run each such group as one task."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from ...branches.branch_tasks import FEWEST_FUSED
from ...branches.execution.executor import execute
from ...branches.execution.plan import Plan, always
from ...branches.execution.side_effects import SideEffects
from ...branches.layout import Layout
from ...branches.merge import Merge
from ...branches.replay_seam import FusionStatus, fusion_session
from ...core import internals, trees
from ...core.cache import BoundedCache
from ...core.dispatch.ops import Wait
from ...core.each import Call
from ...core.reasons import Cause, FallbackReason, Unreplayable
from ...core.runtime.observation import current_observer
from ..fuse.choice import why_not_worth
from ..fuse.fused_calls import FusedCalls, Outputs
from ..fuse.taped_call import TapedCall, tape_call
from ..guards import keys
from ..results import with_tensors
from .fused_group import FusedGroup


def may_fuse_here() -> bool:
    """A checkpoint would repeat the call in backward, where nothing is fused."""
    is_repeated = internals.in_backward() or internals.in_custom_function()
    return not is_repeated and not internals.under_users_saved_tensor_hooks()


def _decisions() -> set[tuple[str, Hashable]]:
    """Return the truth values that the step has read so far. They may set what branches do."""
    reads = getattr(getattr(current_observer(), "trace", None), "reads", ())
    return {(read.where, read.outcome) for read in reads if read.wait is Wait.TRUTH}


@dataclass
class _Member:
    taped: TapedCall
    form: Hashable
    template: tuple[Any, list[Tensor]]
    is_confirmed: bool


class FusionSite:
    """One call of a set of branches, inside one kind of call of whatever guards them."""

    def __init__(
        self, branches: Sequence[nn.Module], names: Sequence[str], like: list[int]
    ) -> None:
        self._branches, self._names, self._like = branches, names, like
        self._members: dict[int, _Member] = {}
        self._verified: set[Hashable] = set()
        self._decisions: set[tuple[str, Hashable]] = set()
        self.groups: dict[tuple[int, ...], FusedGroup] = {}
        self.reasons: dict[int, FallbackReason] = {}
        self._plans: BoundedCache[tuple[Plan, list[tuple[int, ...]]]] = BoundedCache()

    # Taping

    def taping(self, plan: Plan) -> Plan:
        self._decisions |= _decisions()
        tasks = list(plan.tasks)
        for index in self._like:
            if index not in self.reasons:
                tasks[index] = replace(tasks[index], run=partial(self._tape, index))
        return replace(plan, tasks=tuple(tasks), may_thread=False)

    def _tape(self, index: int, /, *args: Any, **kwargs: Any) -> Any:
        branch, earlier = self._branches[index], self._members.get(index)
        if any(isinstance(m, nn.TransformerEncoder) and not m.training for m in branch.modules()):
            # Under a function mode it leaves its fast path, which also zeroes the padding.
            self.reasons[index] = Cause.USES("nn.TransformerEncoder in eval mode", "")
            return branch(*args, **kwargs)
        given, changed = trees.tensors_in((args, kwargs)), []

        def run(tensors: list[Tensor]) -> Any:
            own = trees.Substitution(
                (args, kwargs), dict(zip(map(id, given), tensors, strict=True))
            )
            result = branch(*own.tree[0], **own.tree[1])
            changed.append(own.write_back())
            return result

        before = earlier.taped if earlier else None
        verifies = before is not None and before.signature not in self._verified
        with fusion_session.set_to(None):
            result, taped = tape_call(branch, run, given, before, verifies=verifies)
        try:
            form, outputs = keys.describe_result(result)
        except Unreplayable as error:
            self.reasons[index] = error.fallback_reason
            return result
        reason = taped.refusal or (Cause.CHANGES_ARGUMENTS() if any(changed) else None)
        template = _template_of(result, outputs)
        member = _Member(taped, form, template, earlier is not None)
        if reason := reason or (_difference(member, earlier) if earlier else None):
            self.reasons[index] = reason
        elif verifies:
            self._verified.add(taped.signature)
        self._members[index] = member
        return result

    def settle(self) -> bool:
        alike = defaultdict(list)
        for index, member in sorted(self._members.items()):
            if member.is_confirmed and index not in self.reasons:
                alike[member.taped.signature, member.form].append(index)
        for indices in alike.values():
            calls = [self._members[index].taped for index in indices]
            reason = why_not_worth(calls[0].tape, len(calls))
            if reason := reason or (Cause.TOO_FEW() if len(calls) < FEWEST_FUSED else None):
                self.reasons.update(dict.fromkeys(indices, reason))
            else:
                modules = [self._branches[index] for index in indices]
                template = self._members[indices[0]].template
                self.groups[tuple(indices)] = FusedGroup(FusedCalls(modules, calls), template)
        return bool(self.groups)

    # Running

    @property
    def fits(self) -> bool:
        """Whether anything is fused, and this call has decided as the taped ones did."""
        places = {where for where, _ in self._decisions}
        departures = (where in places for where, _ in _decisions() - self._decisions)
        return bool(self.groups) and not any(departures)

    def run_fused(
        self,
        merge: Merge,
        join: Callable[[list[Any]], Any],
        layout: Layout,
        calls: list[Call],
        **where: Any,
    ) -> Any:
        """Make the call, with each group as one task."""
        only = self.groups.get(tuple(range(len(calls))))
        outputs = Outputs.TOGETHER if merge.is_built_in else Outputs.APART
        outputs = Outputs.ROWS if only and only.can_merge(merge) else outputs
        key = layout, outputs
        plan, parts = self._plans.get_or_make(key, partial(self._plan, layout, merge, outputs))
        own = [_call_of(part, calls) for part in parts]
        results = execute(plan, own, SideEffects(is_new=False), **where)
        if outputs is Outputs.ROWS:
            return results[0]
        found: dict[int, Any] = {}
        for part, result in zip(parts, results, strict=True):
            found.update(zip(part, result if len(part) > 1 else [result], strict=True))
        return join([found[index] for index in range(len(calls))])

    def _plan(
        self, layout: Layout, merge: Merge, outputs: Outputs
    ) -> tuple[Plan, list[tuple[int, ...]]]:
        alone, grouped = layout.plan(self._branches).tasks, set(chain(*self.groups))
        parts = sorted([*self.groups, *((i,) for i in range(len(alone)) if i not in grouped)])
        plan = layout.merged(parts).plan([self._branches[part[0]] for part in parts])
        tasks = list(plan.tasks)
        for position, part in enumerate(parts):
            if group := self.groups.get(part):  # Its tape shows that it only reads.
                run = partial(group.run, [alone[index] for index in part], merge, outputs)
                tasks[position] = replace(tasks[position], run=run, name=None, may_share=always)
        return replace(plan, tasks=tuple(tasks), may_thread=False), parts

    def statuses(self) -> dict[str, FusionStatus]:
        found = {self._names[i]: FusionStatus(reason=why) for i, why in self.reasons.items()}
        for part, group in self.groups.items():
            names = tuple(map(self._names.__getitem__, part))
            status = FusionStatus(names, group.calls.unbatched)
            found |= dict.fromkeys(
                names, FusionStatus(reason=group.reason) if group.reason else status
            )
        return found


def _call_of(part: tuple[int, ...], calls: list[Call]) -> Call:
    """A group's arguments are its members' calls, or just one if that is for all."""
    own = tuple(map(calls.__getitem__, part))
    return own[0] if len(own) == 1 else (own[:1] if len(set(map(id, own))) == 1 else own, {})


def _template_of(result: Any, outputs: list[Tensor]) -> tuple[Any, list[Tensor]]:
    """Return the result's containers, with stand-ins that keep no activation alive."""
    with internals.without_dispatch_modes():
        stand_ins = [torch.empty(0, device="cpu") for _ in outputs]
    return with_tensors(result, outputs, stand_ins), stand_ins


def _difference(now: _Member, before: _Member) -> FallbackReason | None:
    if (now.taped.signature, now.form) != (before.taped.signature, before.form):
        found = now.taped.tape.difference_from(before.taped.tape)
        return found or Cause.WORK_CHANGES(Cause.OTHER_TENSORS())
    places = [list(map(Tensor.data_ptr, own.taped.externals)) for own in (now, before)]
    return None if places[0] == places[1] else Cause.WORK_CHANGES(Cause.OTHER_TENSORS())
