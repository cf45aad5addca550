"""Each model's state at its best epoch. Frozen parameters are not copied."""

import copy
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from ... import fallback
from ...optim.update import parameters_of
from ...placement import values_key
from ..learner import Learner
from .frozen import FrozenWeights

State = dict[str, Any]


class BestWeights:
    """``states`` has one for each module of each model that has had a best epoch."""

    def __init__(self, learners: Sequence[Learner], frozen: FrozenWeights) -> None:
        self._learners, self._frozen = learners, frozen
        self.states: dict[int, list[State]] = {}

    def keep(self, indices: Iterable[int]) -> None:
        copies: dict[Hashable, Tensor] = {}
        for index in indices:
            modules = self._learners[index].modules
            self.states[index] = [self._completed({}, module, copies) for module in modules]

    def follow_thaws(self) -> None:
        """Copy what has been unfrozen, before it is trained."""
        copies: dict[Hashable, Tensor] = {}
        for module, state in self._pairs():
            self._completed(state, module, copies, self._frozen.changed)

    def _completed(
        self, state: State, module: nn.Module, copies: dict[Hashable, Tensor], lost: Any = ()
    ) -> State:
        for name, value in module.state_dict(keep_vars=True).items():
            if name in state or value in self._frozen or id(value) in lost:
                continue
            if not isinstance(value, Tensor):
                state[name] = copy.deepcopy(value)
            elif (key := values_key(value)) in copies:
                state[name] = copies[key]
            else:
                state[name] = copies[key] = value.detach().clone()
        return state

    def _pairs(self) -> Iterator[tuple[nn.Module, State]]:
        for index, states in self.states.items():
            yield from zip(self._learners[index].modules, states, strict=True)

    def restore(self) -> None:
        lost = []
        for module, state in self._pairs():
            whole = module.state_dict(keep_vars=True)
            lost += [k for k in whole.keys() - state if id(whole[k]) in self._frozen.changed]
            whole.update(state)
            module.load_state_dict(whole)
        if lost:
            fallback.warn(
                f"restore_best left {min(lost)!r} as it is: that parameter was frozen until the "
                "best epoch, and was written to later. Make it a buffer.",
                UserWarning,
            )


def refuse_shared_training(learners: Sequence[Learner]) -> None:
    trainers = {id(p): x for x in learners for p in parameters_of(x.optimizer) if p.requires_grad}
    for learner in learners:
        for parameter in (p for module in learner.modules for p in module.parameters()):
            if (other := trainers.get(id(parameter), learner)) is not learner:
                raise ValueError(
                    f"models {learner.name!r} and {other.name!r} share a trained parameter, which "
                    "cannot be restored to the best epochs of both.\nPass restore_best=False."
                )
