"""Set ``.grad`` to the gradients that a replay computes, as an eager backward would.

A recording always writes a gradient to the same memory, its *home*, where the loop makes a new
tensor. So ``.grad`` is an alias of the home only for as long as the user keeps no gradient.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import repeat
from operator import attrgetter, is_

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ...core import internals
from ...core.placement import is_plain
from ...core.switches import logger
from ..graphs.graph import copy_into

Gradients = list[tuple[Tensor, Tensor | None]]

gradient_of = attrgetter("grad")
_alias_of = attrgetter("alias")
_get_copies = WeakIdKeyDictionary()  # The leaves of which a gradient has been kept.


def set_gradients(gradients: Gradients) -> None:
    for leaf, gradient in gradients:
        if leaf.grad is not gradient:
            leaf.grad = gradient


class Home:
    """The fixed buffer to which recordings write one leaf tensor's gradient.

    Attributes:
        alias: What ``.grad`` is set to, or None if it gets a copy. Only this object may refer to
            it, so that any further reference is known to be the user's.
        references: How many references to the alias and its storage are this object's.
    """

    def __init__(self, leaf: Tensor, memory: Tensor, *, may_lend: bool = True) -> None:
        self.leaf, self.memory = leaf, memory
        self.alias: Tensor | None = None
        if not may_lend or leaf in _get_copies or memory.is_conj() or memory.is_neg():
            return
        with internals.without_dispatch_modes(), torch.inference_mode(False):
            self.storage = memory.untyped_storage()[:]
            place = memory.storage_offset(), memory.shape, memory.stride()
            self.alias = memory.detach().new_empty(0).set_(self.storage, *place)
            # Torch adds a reference in Python along with the first one in C++. This is that one.
            self._view = self.alias.view(memory.shape)
        self.references = internals.reference_counter([self.storage])([self.alias])
        if not self.references:
            self.alias = None

    def hand_out(self) -> Tensor:
        return self.memory.clone() if self.alias is None else self.alias


class LentHomes:
    """Detects from reference counts whether the user kept a ``.grad`` that aliases a ``Home``."""

    def __init__(self, homes: Sequence[Home]) -> None:
        self._homes = [home for home in homes if home.alias is not None]
        self._count = internals.reference_counter([home.storage for home in self._homes])
        self._are_in_place = internals.address_check([home.memory for home in self._homes])
        self._references = sum(home.references for home in self._homes)

    def count_attached(self) -> int:
        return sum(home.leaf.grad is home.alias for home in self._homes)

    def are_free(self, attached: int) -> bool:
        """Tell whether the buffers may be overwritten. If not, later ``.grad``s are copies."""
        aliases = list(map(_alias_of, self._homes))  # `grad.data = ...` changes an address.
        if self._count(aliases) == self._references + attached and self._are_in_place(aliases):
            return True
        logger.debug("A gradient has been kept, so .grad gets copies from now on")
        _get_copies.update({home.leaf: None for home in self._homes})
        return False


def are_free(homes: Sequence[Home]) -> bool:
    lent = LentHomes(homes)
    return lent.are_free(lent.count_attached())


def _references_to_gradient(leaf: Tensor) -> int:
    return internals.reference_counter([gradient_of(leaf).untyped_storage()])([leaf.grad])


@cache
def _references_of_a_leaf_alone() -> int:
    leaf = torch.zeros(1, device="cpu")
    leaf.grad = torch.zeros_like(leaf)
    return _references_to_gradient(leaf)


def _is_gradient_kept(leaf: Tensor) -> bool:
    is_counted = is_plain(gradient_of(leaf)) and _references_of_a_leaf_alone() > 0
    return not is_counted or _references_to_gradient(leaf) > _references_of_a_leaf_alone()


class GradientWatch:
    """Detects cheaply when the ``.grad`` of any of many leaf tensors has been replaced.

    Attributes:
        pattern: Which leaves had no gradient at the last ``read``. New if a gradient's id changed.
    """

    def __init__(self, leaves: list[Tensor]) -> None:
        self.leaves, self._seen = leaves, [0]
        self.pattern = (b"",)

    def read(self) -> tuple[bytes]:
        gradients = list(map(gradient_of, self.leaves))
        if (seen := list(map(id, gradients))) != self._seen:
            self.pattern, self._seen = (bytes(map(is_, gradients, repeat(None))),), seen
        return self.pattern


class RecordedGradients:
    """Copies ``.grad`` into a recording's buffers before a replay, and sets ``.grad`` after it.

    Args:
        incoming: The leaves whose gradients it reads, each with its home. None means no gradient.
        outgoing: The leaves that it leaves with a new gradient, or with none.
        written: For each incoming gradient that it writes to in place, where the result is.
        between: The homes that it also writes, for an optimizer that steps between its graphs.
    """

    def __init__(
        self,
        incoming: Mapping[Tensor, Home | None],
        outgoing: Mapping[Tensor, Home | None],
        written: Mapping[Tensor, Tensor],
        between: Sequence[Home] = (),
    ) -> None:
        self._incoming, self._outgoing, self._written = incoming, outgoing, written
        self._leaves = list({**incoming, **outgoing})
        homes = filter(None, (*incoming.values(), *outgoing.values(), *between))
        self._lent = LentHomes(list(dict.fromkeys(homes)))
        self._watch, self._seen = GradientWatch(self._leaves), object()
        self._has_looked = False

    def _look(self, pattern: object = None) -> None:
        """Work out which gradients to copy in and to set, unless no ``.grad`` has changed."""
        if (seen := pattern or self._watch.read()) is self._seen:
            return
        incoming, self._attached = self._incoming.items(), self._lent.count_attached()
        self._fits = all((leaf.grad is None) == (home is None) for leaf, home in incoming)
        self._foreign = [home for leaf, home in incoming if home and leaf.grad is not home.alias]
        self._to_set = [
            (leaf, home)
            for leaf, home in self._outgoing.items()
            if leaf.grad is not (home and home.alias) or (home and home.alias is None)
        ]
        self._seen = seen

    def is_current(self, pattern: object = None) -> bool:
        """Tell whether the same leaves have gradients as at the capture, and the user keeps none.

        ``pattern``, fresh from a ``GradientWatch`` over these leaves, saves reading them again.
        """
        self._look(pattern)
        self._has_looked = self._fits and self._lent.are_free(self._attached)
        return self._has_looked

    def prepare(self) -> None:
        """Before a replay, copy gradients that other code has set into the recording's buffers."""
        if not self._has_looked:
            self._look()
        if self._foreign:
            gradients = [gradient_of(home.leaf).detach() for home in self._foreign]
            copy_into([home.memory for home in self._foreign], gradients)

    def conclude(self) -> None:
        if not self._has_looked:
            self._look()
        self._has_looked = False
        for home in self._foreign:
            if (result := self._written.get(leaf := home.leaf)) is None:
                continue
            if home.alias is None or _is_gradient_kept(leaf):  # Its keeper has to see the write.
                gradient_of(leaf).detach().copy_(result)
            elif leaf not in self._outgoing:
                leaf.grad = home.alias
        for leaf, new in self._to_set:
            leaf.grad = None if new is None else new.hand_out()

    def call_between_graphs(self, function: Callable[[], object]) -> Gradients:
        """Call a function with ``.grad`` set as recorded. Return the gradient copies it keeps."""
        before: Gradients = [(leaf, leaf.grad) for leaf in self._leaves]
        self.conclude()
        function()
        homes = filter(None, {**self._incoming, **self._outgoing}.values())
        away = [home for home in homes if home.leaf.grad is not home.alias]
        for home in away:
            home.memory.copy_(gradient_of(home.leaf).detach())
        kept = [h.leaf for h in away if h.leaf in self._outgoing and _is_gradient_kept(h.leaf)]
        copies: Gradients = [(leaf, leaf.grad) for leaf in kept]
        set_gradients(before)
        return copies
