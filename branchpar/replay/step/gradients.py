"""Keep the parameters' ``.grad`` in step with gradients that a recording computes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import repeat
from operator import attrgetter, is_

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ...core import internals
from ...core.reasons import Cause
from ...core.runtime import streams
from ..graphs.graph import CapturedGraph, copy_into
from ..graphs.workspace import Pool
from ..guards.guards import Guards

Gradients = list[tuple[Tensor, Tensor | None]]

_gradient_of = attrgetter("grad")


def set_gradients(gradients: Gradients) -> None:
    for leaf, gradient in gradients:
        if leaf.grad is not gradient:
            leaf.grad = gradient


def _home_of(pool: Pool, leaf: Tensor) -> Tensor | None:
    """Return the tensor that the pool's graphs leave the leaf's gradient in, if it still fits."""
    home, gradient = pool.gradients.get(id(leaf), (None, None))[1], leaf.grad
    if home is None or gradient is None:
        return None
    is_alike = home.shape == gradient.shape and home.stride() == gradient.stride()
    return home if is_alike and home.dtype == gradient.dtype else None


@torch.no_grad()
def share_incoming(pool: Pool, leaves: Sequence[Tensor]) -> None:
    """Before a capture that adds to these gradients, move them to the pool's tensors for them."""
    for leaf in leaves:
        assert leaf.grad is not None
        if (home := _home_of(pool, leaf)) is None:
            pool.gradients[id(leaf)] = leaf, leaf.grad
        elif home is not leaf.grad:
            leaf.grad = home.copy_(leaf.grad)


@torch.no_grad()
def share_outgoing(graph: CapturedGraph, before: Gradients) -> None:
    """During a capture, put its new gradients where no other graph of the pool overwrites them.

    All those graphs use the same tensors, so that many shapes need the memory of one.
    """
    pool = graph.pool
    changed = [leaf for leaf, old in before if leaf.grad is not old]
    new = {p: p.grad for p in changed if p.grad is not None and p.grad is not _home_of(pool, p)}
    homeless = {leaf: grad for leaf, grad in new.items() if _home_of(pool, leaf) is None}
    homes = list(homeless.values())
    if homes and not graph.keeps_its_memory:
        homes = graph.outside(lambda: list(map(torch.empty_like, homeless.values())))
    for leaf, home in zip(homeless, homes, strict=True):
        pool.gradients[id(leaf)] = leaf, home
    moved = {leaf: grad for leaf, grad in new.items() if grad is not pool.gradients[id(leaf)][1]}
    for stream in graph.workspace.current_streams():
        here = [leaf for leaf in moved if leaf.device == stream.device]
        homes, sources = [pool.gradients[id(leaf)][1] for leaf in here], [moved[p] for p in here]
        copy_into(homes, sources)
        # A branch's stream may have allocated them, and would reuse them while they are copied.
        streams.record_use(sources, stream)
        set_gradients(list(zip(here, homes, strict=True)))


class GradientWatch:
    """Finds out on each call, with loops in C, which of many leaves have a gradient.

    Attributes:
        pattern: Which leaves have none. It stays the same object while all gradients do.
    """

    def __init__(self) -> None:
        self.leaves: list[Tensor] = []
        self._seen: list[int] = []
        self.pattern: tuple[bytes] = (b"",)

    def follow(self, leaves: list[Tensor]) -> None:
        if list(map(id, leaves)) != list(map(id, self.leaves)):
            self.leaves, self._seen = leaves, [0]

    def read(self) -> tuple[bytes]:
        gradients = list(map(_gradient_of, self.leaves))
        if (seen := list(map(id, gradients))) != self._seen:
            self.pattern = (bytes(map(is_, gradients, repeat(None))),)
            self._seen = seen
        return self.pattern


class KeptGradients:
    """Keeps ``.grad`` in step with a recording's own gradient tensors, as its ``HostState``.

    Args:
        incoming: The leaves whose gradients the recording reads, each with the tensor it reads.
        outgoing: The leaves whose gradients it sets, each with what it sets.
    """

    def __init__(self, incoming: Gradients, outgoing: Gradients) -> None:
        self._incoming, self._outgoing = incoming, outgoing
        self._has_incoming, self._has_outgoing = map(_attachment_check, (incoming, outgoing))

    def are_attached(self) -> bool:
        return self._has_incoming() and self._has_outgoing()

    def is_current(self) -> bool:
        """Tell whether the same leaves have a gradient as at the capture."""
        return self._has_incoming() or all(
            (leaf.grad is None) == (kept is None) for leaf, kept in self._incoming
        )

    def prepare(self) -> None:
        """Take over the gradients that other work has left, to add to them."""
        for leaf, kept in () if self._has_incoming() else self._incoming:
            if leaf.grad is not kept and leaf.grad is not None and kept is not None:
                kept.copy_(leaf.grad.detach())

    def conclude(self) -> None:
        if not self._has_outgoing():
            set_gradients(self._outgoing)


def _attachment_check(pairs: Gradients) -> Callable[[], bool]:
    """Return a function that tells, with a loop in C, whether each leaf has its gradient."""
    leaves, gradients = [leaf for leaf, _ in pairs], [gradient for _, gradient in pairs]
    return lambda: all(map(is_, map(_gradient_of, leaves), gradients))


def guard_leaves(guards: Guards) -> list[Tensor]:
    """Return the tensors that may get a gradient. Hooks on them are reasons to fall back."""
    leaves = guards.hookless = [
        t for t in guards.tensors if t.is_leaf and (t.requires_grad or isinstance(t, nn.Parameter))
    ]
    if any(internals.gradient_hooks(leaves)):
        guards.fallback_reasons.append(Cause.PARAMETER_HOOK())
    if any(isinstance(module, DistributedDataParallel) for module in guards.modules):
        guards.fallback_reasons.append(Cause.DATA_PARALLEL())
    return leaves


@contextmanager
def set_aside(leaves: Sequence[Tensor]) -> Iterator[None]:
    """Take the leaves' gradients away for a while, and then add them to the new ones."""
    before: Gradients = [(leaf, leaf.grad) for leaf in leaves if leaf.grad is not None]
    set_gradients([(leaf, None) for leaf, _ in before])
    try:
        yield
    finally:
        with torch.no_grad():
            for leaf, old in before:
                assert old is not None
                leaf.grad = old if leaf.grad is None else old + leaf.grad


@torch.inference_mode(False)
def forget_streams(leaves: Sequence[Tensor]) -> None:
    """Give the leaves new nodes to accumulate their gradients.

    Such a node keeps the stream of its first use for as long as any old loss refers to it, and
    that stream would break a capture. Torch drops the node when a leaf's dtype changes.
    """
    for leaf in leaves:
        data = leaf.data
        other = torch.float64 if data.dtype is torch.float32 else torch.float32
        try:
            leaf.data = data.new_empty(0, dtype=other)
        finally:
            leaf.data = data
