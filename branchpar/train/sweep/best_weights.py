"""Keep each model's state at its best epoch. Frozen parameters are copied once, to the CPU."""

import copy
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from ...core.placement import CPU, is_plain, values_key, weights_of
from ...replay.optim.update import parameters_of
from ..learner import Learner
from ..resume.frozen import FrozenWeights, sum_of_bits

State = dict[str, Any]


class BestWeights:
    """Keeps each model's weights at its best epoch, and restores them at the end.

    ``states`` has a state dict for each module of each model that has had a best epoch.
    """

    def __init__(self, learners: Sequence[Learner], states: dict[int, list[State]]) -> None:
        self._learners, self.states = {learner.index: learner for learner in learners}, states
        self._frozen = FrozenWeights(module for x in learners for module in x.modules)
        # A moving average looks frozen until it starts, which may be after the best epoch.
        self._originals = {
            k: p.detach().to(CPU, copy=True) for k, p in self._frozen.tensors.items()
        }
        users = Counter(id(weight) for x in learners for weight in weights_of(x.model))
        self._shared = {
            id(weight): (learner.name, name, weight)
            for learner in learners
            for name, weight in learner.model.state_dict(keep_vars=True).items()
            if users[id(weight)] > 1 and is_plain(weight)
        }
        self._sums = {key: sum_of_bits(weight) for key, (*_, weight) in self._shared.items()}
        self._complete(self._pairs(), {})

    def keep(self, indices: Sequence[int]) -> None:
        """Take the present state of these models as their best."""
        self.follow_frozen()
        for key, (model, name, weight) in self._shared.items():
            if sum_of_bits(weight) != self._sums[key]:
                self.states.clear()
                raise ValueError(
                    f"model {model!r} shares {name!r} with another. It changes, and cannot be "
                    "restored to the best epochs of both.\nPut a shared layer with running "
                    "statistics in eval mode, give each model its own, or pass restore_best=False."
                )
        states: dict[int, list[State]] = {
            i: [{} for _ in self._learners[i].modules] for i in indices
        }
        self._complete(self._pairs(states), {})
        self.states.update(states)  # Only now, in case of an interrupt.

    def follow_frozen(self) -> None:
        """Add to the best states the old values of frozen weights that have since changed."""
        if self._frozen.refresh():
            self._complete(self._pairs(), self._originals)

    def _complete(self, pairs: Iterable[tuple[nn.Module, State]], old: dict[int, Tensor]) -> None:
        """Copy into each state the entries that it lacks, from ``old`` or from the module."""
        copies: dict[Hashable, Tensor] = {}
        for module, state in pairs:
            for name, value in module.state_dict(keep_vars=True).items():
                if name in state or value in self._frozen or nn.parameter.is_lazy(value):
                    continue
                if id(value) in old:
                    state[name] = old[id(value)]
                elif not isinstance(value, Tensor):
                    state[name] = copy.deepcopy(value)
                elif (key := values_key(value)) in copies:
                    state[name] = copies[key]
                else:
                    state[name] = copies[key] = value.detach().clone()

    def _pairs(
        self, states: dict[int, list[State]] | None = None
    ) -> Iterator[tuple[nn.Module, State]]:
        for index, by_module in (self.states if states is None else states).items():
            yield from zip(self._learners[index].modules, by_module, strict=True)

    def restore(self) -> None:
        self.follow_frozen()
        for module, state in self._pairs():
            whole = module.state_dict(keep_vars=True)
            whole.update(state)
            module.load_state_dict(whole)


def refuse_shared_training(learners: Sequence[Learner]) -> None:
    trainers = {id(p): x for x in learners for p in parameters_of(x.optimizer) if p.requires_grad}
    for learner in learners:
        for parameter in (p for module in learner.modules for p in module.parameters()):
            if (other := trainers.get(id(parameter), learner)) is not learner:
                raise ValueError(
                    f"models {learner.name!r} and {other.name!r} share a trained parameter, which "
                    "cannot be restored to the best epochs of both.\nPass restore_best=False."
                )
