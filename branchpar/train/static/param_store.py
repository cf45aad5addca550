"""Move fused models' weights, gradients and optimizer state into shared flat buffers."""

import weakref
from collections.abc import Collection, Hashable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from ...core import internals
from ...core.placement import is_plain
from ...core.reasons import Cause, FallbackReason
from ...replay.fuse.flat_params import FlatParams
from ...replay.optim.rules import RULES, Form
from ...replay.optim.update import fits, sharing_tensors, why_eager
from ...replay.step.homes import Home, are_free
from ..learner import Learner
from .model_replayer import ModelReplayer, trained_by

_ALIGNMENT = 16  # In elements. Matrix kernels are slower on memory that is not aligned.


def is_updated(learner: Learner, stepped: Collection[int]) -> bool:
    """Tell whether the optimizer's step can be part of the recorded work."""
    return why_stepped_eagerly(learner, stepped) is None


def why_stepped_eagerly(learner: Learner, stepped: Collection[int]) -> FallbackReason | None:
    assert learner.device is not None
    if learner.scaler is not None:
        return Cause.SCALER_DECIDES()
    if reason := why_eager(learner.optimizer):
        return reason
    if sharing_tensors([learner.optimizer]):
        return Cause.SHARED_TENSOR()
    if not fits(learner.optimizer, stepped, [learner.device]):
        return Cause.OTHER_DTYPES()
    return None


class FlatLayout(NamedTuple):
    """The layout of a model's parameters and optimizer state. A ``ParamStore`` has only one.

    Attributes:
        groups: For each trained parameter, the index of its group.
        states: For each, the names of its stored state. Empty if the optimizer steps eagerly.
        counts: The dtype and device of Adam's step counts.
    """

    tensors: Hashable
    groups: tuple[int, ...]
    rule: Any
    states: tuple[tuple[str, ...], ...]
    counts: Hashable


def flat_layout(learner: Learner) -> FlatLayout | None:
    optimizer, trained = learner.optimizer, trained_by(learner)
    is_uniform = len({(p.dtype, p.device) for p in trained}) == 1
    are_distinct = len(set(map(id, trained))) == len(trained)
    if not (is_uniform and are_distinct and all(is_plain(p) and p.numel() for p in trained)):
        return None
    tensors = trained[0].dtype, trained[0].device, *((p.shape, p.stride()) for p in trained)
    listed = enumerate(optimizer.param_groups)
    groups = tuple(index for index, group in listed for p in group["params"] if p.requires_grad)
    without_rule = FlatLayout(tensors, groups, None, ((),) * len(trained), None)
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
    return FlatLayout(tensors, groups, (rule, forms), states, counts)


class ParamStore:
    """Holds fused models' weights, gradients and state in flat buffers. Tensors keep their ids."""

    def __init__(
        self, replayers: Sequence[ModelReplayer], form: FlatLayout, rivals: Collection["ParamStore"]
    ) -> None:
        self.form, is_free = form, partial(_is_free, rivals)
        learners = [replayer.learner for replayer in replayers]
        self.rows = weakref.WeakKeyDictionary({x.optimizer: row for row, x in enumerate(learners)})
        trained = list(map(trained_by, learners))
        states = [
            [learner.optimizer.state.get(parameter, {}) for parameter in weights]
            for learner, weights in zip(learners, trained, strict=True)
        ]
        self.flat = flat = FlatParams(trained[0], len(learners), _ALIGNMENT)
        for name in dict.fromkeys(("weights", "gradients", *sum(form.states, ()))):
            flat.add_block(name)
        self.counts: FlatParams | None = None
        if form.counts:
            step = next(state["step"] for state in states[0] if "step" in state)
            self.counts = FlatParams([step.reshape(())] * len(trained[0]), len(learners))
            self.counts.add_block("step")

        with ExitStack() as moves:
            for replayer in replayers:
                moves.enter_context(replayer.moving())
            for column, names in enumerate(form.states):
                flat.move_in("weights", column, [row[column] for row in trained], may_move=is_free)
                for name in names:
                    tensors = [row[column][name] for row in states]
                    flat.move_in(name, column, tensors, may_move=is_free)
                if names and self.counts is not None:
                    steps = [row[column]["step"] for row in states]
                    self.counts.move_in("step", column, steps, may_move=lambda step: True)
        self.homes = [
            [Home(weight, flat.place("gradients", row, i)) for i, weight in enumerate(weights)]
            for row, weights in enumerate(trained)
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
        return self.flat.is_intact and (self.counts is None or self.counts.is_intact)

    def contains(self, learner: Learner) -> bool:
        """Tell whether a model with this layout still has its tensors in this store."""
        row = self.rows.get(learner.optimizer)
        return row is not None and self._places[row] == _places_of(self._tensors_of(learner))


def _places_of(tensors: list[Tensor]) -> list[Any]:
    return [*map(id, tensors), *map(Tensor.data_ptr, tensors), *map(Tensor.stride, tensors)]


def _is_free(rivals: Collection[ParamStore], tensor: Tensor) -> bool:
    is_shared = not internals.is_sole_user(tensor) or (tensor.is_cpu and tensor.is_shared())
    is_shared |= not tensor.untyped_storage().resizable()  # Another library owns it.
    return not is_shared and not any(rival.flat.holds(tensor) for rival in rivals)


# Trainers with the same optimizers use the same stores.
_stores: weakref.WeakKeyDictionary[Optimizer, ParamStore] = weakref.WeakKeyDictionary()


def find_store(learners: Sequence[Learner], form: FlatLayout) -> ParamStore | None:
    store = _stores.get(learners[0].optimizer)
    if store is None or not are_free([home for row in store.homes for home in row]):
        return None
    is_usable = store.form == form and store.is_intact and all(map(store.contains, learners))
    return store if is_usable else None


def build_store(
    learners: Sequence[Learner], form: FlatLayout, replayers: Sequence[ModelReplayer]
) -> None:
    """Move a fusion group's weights and optimizer state into a new ``ParamStore``.

    Matching models from its old stores move too, so that groups which overlap stop moving.
    """
    movers = set(learners)
    taken = {id(parameter) for learner in learners for parameter in trained_by(learner)}
    old = {_stores[learner.optimizer] for learner in learners if learner.optimizer in _stores}
    sharing = sharing_tensors(
        replayer.learner.optimizer for replayer in replayers
    )  # A tensor has one row.
    for other in (
        replayer.learner for replayer in replayers if replayer.learner.optimizer not in sharing
    ):
        is_near = _stores.get(other.optimizer) in old and other not in movers
        if is_near and flat_layout(other) == form:
            weights = set(map(id, trained_by(other)))
            if weights.isdisjoint(taken):
                movers.add(other)
                taken |= weights
    # Weights that other optimizers' stores have taken from these are not taken back.
    rivals = set(_stores.values()) - old if old else set()
    store = ParamStore(
        [replayer for replayer in replayers if replayer.learner in movers], form, rivals
    )
    for optimizer in [optimizer for optimizer, held in _stores.items() if held in old]:
        del _stores[optimizer]
    _stores.update({learner.optimizer: store for learner in movers})
