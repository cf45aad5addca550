"""Keep like models' weights, gradients and optimizer state in stacks, and all of them live."""

from collections.abc import Collection, Hashable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from torch import Tensor

from ...fuse.stack import Stack
from ...optim.rules import RULES, Form
from ...optim.update import fits, why_eager
from ...placement import is_plain
from ..learner import Learner
from .study import Study, trained_by

_ALIGNMENT = 8  # In elements. Matrix kernels are slower on memory that is not aligned.


def is_updated(learner: Learner, stepped: Collection[int]) -> bool:
    """Tell whether the optimizer's step can be part of the recorded work."""
    return why_stepped_eagerly(learner, stepped) is None


def why_stepped_eagerly(learner: Learner, stepped: Collection[int]) -> str | None:
    assert learner.device is not None
    if learner.scaler is not None:
        return "a float16 scaler decides on the host whether to step"
    if reason := why_eager(learner.optimizer):
        return reason
    if not fits(learner.optimizer, stepped, learner.device):
        return "its tensors are not all float32 or float64"
    return None


class StackForm(NamedTuple):
    """What models need to have in common to share a stack.

    Attributes:
        groups: For each trained parameter, the index of its group.
        states: For each, the names of its state in the stack. All empty if there is no rule.
        counts: The dtype and device of Adam's step counts.
    """

    tensors: Hashable
    groups: tuple[int, ...]
    rule: Any
    states: tuple[tuple[str, ...], ...]
    counts: Hashable


def stack_form(learner: Learner) -> StackForm | None:
    optimizer, trained = learner.optimizer, trained_by(learner)
    if (
        len({(p.dtype, p.device) for p in trained}) != 1
        or len(set(map(id, trained))) < len(trained)
        or not all(is_plain(p) and p.numel() for p in trained)
    ):
        return None
    tensors = trained[0].dtype, trained[0].device, *((p.shape, p.stride()) for p in trained)
    groups = tuple(
        index
        for index, group in enumerate(optimizer.param_groups)
        for parameter in group["params"]
        if parameter.requires_grad
    )
    without_rule = StackForm(tensors, groups, None, ((),) * len(trained), None)
    held = [optimizer.state.get(parameter) or {} for parameter in trained]
    if not is_updated(learner, {id(p) for p, state in zip(trained, held, strict=True) if state}):
        return without_rule
    rule, forms = RULES[type(optimizer)], tuple(map(Form.of, optimizer.param_groups))
    states = tuple(
        rule.state_names(forms[g]) if state else () for g, state in zip(groups, held, strict=True)
    )
    steps = [state["step"] for state in held if "step" in state]
    counts = frozenset((step.dtype, step.device) for step in steps)
    if len(counts) > 1:
        return without_rule
    return StackForm(tensors, groups, (rule, forms), states, counts)


class Housing:
    """The stacks of some models. Moving them in keeps every tensor the same object."""

    def __init__(self, studies: Sequence[Study], form: StackForm) -> None:
        self.form = form
        learners = [study.learner for study in studies]
        self.rows = {learner.index: row for row, learner in enumerate(learners)}
        trained = list(map(trained_by, learners))
        states = [
            [learner.optimizer.state.get(parameter, {}) for parameter in own]
            for learner, own in zip(learners, trained, strict=True)
        ]
        self.stack = stack = Stack(trained[0], len(learners), _ALIGNMENT)
        for name in dict.fromkeys(("weights", "gradients", *sum(form.states, ()))):
            stack.add_block(name)
        self.counts: Stack | None = None
        if form.counts:
            step = next(state["step"] for state in states[0] if "step" in state)
            self.counts = Stack([step.reshape(())] * len(trained[0]), len(learners))
            self.counts.add_block("step")

        with ExitStack() as moves:
            for study in studies:
                moves.enter_context(study.moving())
            for column, names in enumerate(form.states):
                stack.move_in("weights", column, [own[column] for own in trained])
                for name in names:
                    stack.move_in(name, column, [own[column][name] for own in states])
                if names and self.counts is not None:
                    steps = [own[column]["step"] for own in states]
                    self.counts.move_in("step", column, steps, all_of_them=True)
        self.gradients = [
            [stack.place("gradients", row, column) for column in range(len(form.states))]
            for row in range(len(learners))
        ]
        self._tensors = list(map(self._tensors_of, learners))  # Holding them keeps their ids apart.
        self._places = list(map(_places_of, self._tensors))

    def _tensors_of(self, learner: Learner) -> list[Any]:
        tensors = trained_by(learner)
        for parameter, names in zip(tensors[:], self.form.states, strict=True):
            state = learner.optimizer.state.get(parameter, {})
            tensors += [state[name] for name in (*names, "step") if names and name in state]
        return tensors

    @property
    def is_intact(self) -> bool:
        return self.stack.is_intact and (self.counts is None or self.counts.is_intact)

    def houses(self, learner: Learner) -> bool:
        """Tell whether a model of this form still has its tensors here."""
        row = self.rows.get(learner.index)
        return row is not None and self._places[row] == _places_of(self._tensors_of(learner))


def _places_of(tensors: list[Tensor]) -> list[int]:
    return [*map(id, tensors), *map(Tensor.data_ptr, tensors)]


class Estate:
    """Finds a group its housing. Groups that overlap end up in one, so that none moves back."""

    def __init__(self, studies: Sequence[Study]) -> None:
        self._studies = studies
        self._homes: dict[int, Housing] = {}

    def find(self, learners: Sequence[Learner], form: StackForm) -> Housing | None:
        home = self._homes.get(learners[0].index)
        is_usable = home is not None and home.form == form and home.is_intact
        return home if home and is_usable and all(map(home.houses, learners)) else None

    def build(self, learners: Sequence[Learner], form: StackForm) -> Housing:
        indices = {learner.index for learner in learners}
        taken = {id(parameter) for learner in learners for parameter in trained_by(learner)}
        homes = {self._homes[index] for index in indices if index in self._homes}
        for index, home in self._homes.items():
            other = self._studies[index].learner
            if home in homes and index not in indices and stack_form(other) == form:
                own = set(map(id, trained_by(other)))
                if own.isdisjoint(taken):
                    indices.add(index)
                    taken |= own
        home = Housing([self._studies[index] for index in sorted(indices)], form)
        self._homes = {i: old for i, old in self._homes.items() if old not in homes}
        self._homes.update(dict.fromkeys(indices, home))
        return home
