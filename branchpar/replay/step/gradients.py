"""Handle ``.grad`` while a step is captured, and guard the leaf tensors that get gradients."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import product

import torch
from torch import Tensor, nn

from ...core import internals
from ...core.reasons import Cause, Unreplayable, first_line
from ...core.runtime import streams
from ..graphs.graph import CapturedGraph, copy_into
from ..guards.guards import Guards
from .homes import Gradients, Home, RecordedGradients, are_free, gradient_of, set_gradients

Homes = dict[Tensor, Home | None]


class GradientCapture:
    """Redirects the leaves' ``.grad`` to fixed buffers (``Home``) while a step is captured.

    All graphs of a memory pool use the same buffers, so many shapes need the memory of one.

    Args:
        read: The leaves whose present gradients the capture will use.

    Attributes:
        before: The gradients that the capture starts with.
    """

    def __init__(
        self, graph: CapturedGraph, leaves: Sequence[Tensor], read: Sequence[Tensor]
    ) -> None:
        self._graph, self._homes = graph, graph.pool.gradients
        known = [home for leaf in leaves if (home := self._homes.get(id(leaf)))]
        for home in () if are_free(known) else known:
            del self._homes[id(home.leaf)]
        self._handed_out: list[tuple[Homes, Homes]] = []
        self._originals: Gradients = [(leaf, leaf.grad) for leaf in leaves]
        for home in filter(None, map(self._home_of, leaves)):
            if home.leaf.grad is home.alias:  # What a capture sees, it may refer to for good.
                home.leaf.grad = home.memory
        away = {p: p.grad for p in read if p.grad is not None and not self._is_at_home(p)}
        self._add_homes(list(away), outside=True)
        if away:
            memory = [self._homes[id(leaf)].memory for leaf in away]
            graph.outside(lambda: copy_into(memory, [grad.detach() for grad in away.values()]))
            set_gradients(list(zip(away, memory, strict=True)))
        self._incoming = {leaf: self._home_of(leaf) for leaf in read}
        self.before: Gradients = [(leaf, leaf.grad) for leaf in leaves]

    def _home_of(self, leaf: Tensor) -> Home | None:
        """Return the leaf's gradient buffer, if the leaf has a gradient of the same layout."""
        home, gradient = self._homes.get(id(leaf)), leaf.grad
        if home is None or gradient is None:
            return None
        return home if _form_of(home.memory) == _form_of(gradient) else None

    def _is_at_home(self, leaf: Tensor) -> bool:
        return (home := self._home_of(leaf)) is not None and leaf.grad is home.memory

    def _add_homes(self, leaves: list[Tensor], *, outside: bool) -> None:
        homeless = [leaf for leaf in leaves if self._home_of(leaf) is None]
        memory = gradients = list(map(gradient_of, homeless))
        if homeless and outside:
            memory = self._graph.outside(lambda: list(map(torch.empty_like, gradients)))
        self._homes.update(zip(map(id, homeless), map(Home, homeless, memory), strict=True))

    def changed(self) -> Gradients:
        """Return (leaf, old gradient) for each ``.grad`` that the capture has replaced so far."""
        return [(leaf, old) for leaf, old in self.before if leaf.grad is not old]

    @torch.no_grad()
    def _move_home(self, leaves: list[Tensor]) -> None:
        """Copy new gradients to their buffers, where no other graph of the pool overwrites them."""
        new = [leaf for leaf in leaves if leaf.grad is not None]
        self._add_homes(new, outside=not self._graph.keeps_its_memory)
        away = [leaf for leaf in new if not self._is_at_home(leaf)]
        for (incoming, outgoing), leaf in product(self._handed_out, away):
            # An optimizer may have kept what is about to be overwritten, so it gets a copy.
            if home := outgoing.get(leaf, incoming.get(leaf)):
                outgoing[leaf] = Home(leaf, home.memory, may_lend=False)
        for stream in self._graph.workspace.current_streams():
            here = [leaf for leaf in away if leaf.device == stream.device]
            memory = [self._homes[id(leaf)].memory for leaf in here]
            copy_into(memory, sources := list(map(gradient_of, here)))
            # A branch's stream may have allocated them, and would reuse them during the copy.
            streams.record_use(sources, stream)
            set_gradients(list(zip(here, memory, strict=True)))

    def so_far(self, leaves: Sequence[Tensor]) -> RecordedGradients:
        """Return the leaves' gradients so far, for an optimizer that steps between two graphs."""
        changed = {leaf for leaf, _ in self.changed()}
        # The rest of the step may still need the old gradient that is in a home.
        self._move_home([p for p in leaves if p in changed and p not in self._incoming])
        incoming = {leaf: self._incoming[leaf] for leaf in leaves if leaf in self._incoming}
        outgoing = {
            leaf: Home(leaf, leaf.grad, may_lend=False)
            if leaf.grad is not None and not self._is_at_home(leaf)
            else self._home_of(leaf)
            for leaf in leaves
            if leaf in changed or leaf not in incoming
        }
        written = {leaf: home.memory for leaf, home in incoming.items() if home}
        self._handed_out.append((incoming, outgoing))
        return RecordedGradients(incoming, outgoing, written)

    def finish(
        self, written: Iterable[Tensor], cleared: Iterable[Tensor] = ()
    ) -> RecordedGradients:
        """Move the final gradients to their buffers, and return what sets ``.grad`` on replays.

        Args:
            written: The leaves whose incoming gradients it has written to in place.
            cleared: The leaves whose gradients it has reset, even if None before and after.
        """
        new = dict.fromkeys([*(leaf for leaf, _ in self.changed()), *cleared])
        results = {
            leaf: home.memory.clone() if leaf in new and leaf.grad is not None else home.memory
            for leaf in written
            if (home := self._incoming.get(leaf))
        }
        self._move_home(list(new))
        outgoing = {leaf: self._home_of(leaf) for leaf in new}
        between = [home for _, handed in self._handed_out for home in handed.values() if home]
        return RecordedGradients(self._incoming, outgoing, results, between)

    def restore(self) -> None:
        """Give the leaves the gradients that they had before the capture."""
        set_gradients(self._originals)


def _form_of(gradient: Tensor) -> tuple[object, ...]:
    return gradient.shape, gradient.stride(), gradient.dtype, gradient.device


def guard_leaves(guards: Guards) -> list[Tensor]:
    """Return the guarded tensors that may get a gradient, and add their hooks to the guards."""
    leaves = guards.leaves = [
        t for t in guards.tensors if t.is_leaf and (t.requires_grad or isinstance(t, nn.Parameter))
    ]
    if any(internals.accumulation_hooks(leaves)) or any(internals.accumulator_hooks(leaves)):
        guards.fallback_reasons.append(Cause.ACCUMULATION_HOOK())
    return leaves


@contextmanager
def set_aside(leaves: Sequence[Tensor]) -> Iterator[None]:
    """Set each ``.grad`` to None in the context, and add the old gradients back afterwards."""
    before: Gradients = [(leaf, leaf.grad) for leaf in leaves if leaf.grad is not None]
    set_gradients([(leaf, None) for leaf, _ in before])
    try:
        yield
    finally:
        with torch.no_grad():
            for leaf, old in before:
                assert old is not None
                if (new := leaf.grad) is not None:  # In place where autograd would add in place.
                    old = new + old if old.is_sparse else old.add_(new)
                leaf.grad = old


@contextmanager
def new_nodes(leaves: Sequence[Tensor]) -> Iterator[None]:
    """Give the leaves ``AccumulateGrad`` nodes for the block alone, which are tied to no stream.

    Such a node keeps the stream of its first use for as long as any old loss refers to it, and
    that stream would break a capture.
    """
    with ExitStack() as stack:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            for leaf in leaves:  # The old nodes come back, since a reducer has its hooks on them.
                try:
                    internals.swap_nodes(leaf, alias := leaf.detach())
                except RuntimeError as error:
                    raise Unreplayable(Cause.RECORDING_FAILED(first_line(error), "")) from None
                stack.callback(internals.swap_nodes, leaf, alias)
        else:
            _drop_nodes(trained := [leaf for leaf in leaves if leaf.requires_grad])
            stack.callback(_drop_nodes, trained)
        yield


@torch.inference_mode(False)
def _drop_nodes(leaves: Sequence[Tensor]) -> None:
    """Have torch drop the leaves' nodes, which it does when a leaf's dtype changes."""
    for leaf in leaves:
        data = leaf.data
        other = torch.float64 if data.dtype is torch.float32 else torch.float32
        try:
            leaf.data = data.new_empty(0, dtype=other)
        finally:
            leaf.data = data
