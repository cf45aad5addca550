"""Attribute kernels to branches where no launch was seen, as inside a CUDA graph.

A branch launches the same kernels in the same order whether it runs alone or is replayed. Where
such a chain stays on one stream, it is found whole. Kernels that data flow has spread over streams
go to branches that still miss such a kernel. Branches with identical kernels cannot be told apart,
and are taken in their listed order.
"""

from collections import Counter, deque
from collections.abc import Collection, Hashable, Sequence
from itertools import groupby, product

from .kernels import TracedKernel
from .stopwatch import Key

_SKIPS = sorted(product(range(3), repeat=2), key=sum)
_ENOUGH = 0.8

_Signatures = tuple[Hashable, ...]


def name_kernels(
    kernels: Sequence[TracedKernel], alone: Sequence[TracedKernel], keys: Collection[Key]
) -> None:
    """Give a branch and a phase to the kernels that lack them, by matching their sequences.

    ``alone`` are the kernels of a step in which the branches took turns.
    """
    chains: dict[Hashable, dict[_Signatures, deque[tuple[Key | None, str]]]] = {}
    known = sorted((k for k in alone if k.signature), key=lambda kernel: str(kernel.device))
    for (key, phase), chain in groupby(known, lambda kernel: (kernel.key, kernel.phase)):
        if key is None or key in keys:  # The other work keeps its kernels from being mistaken.
            signatures = tuple(kernel.signature for kernel in chain)
            chains.setdefault(signatures[0], {}).setdefault(signatures, deque()).append(
                (key, phase)
            )

    lanes: dict[Hashable, list[TracedKernel]] = {}
    places = []
    for kernel in kernels:
        if kernel.key is None and kernel.signature:
            lane = lanes.setdefault((kernel.device, kernel.stream, kernel.graph), [])
            places.append((lane, len(lane)))
            lane.append(kernel)
    done: dict[int, int] = {}
    for lane, start in places:
        if start < done.get(id(lane), 0):
            continue
        options = [
            (signatures, users)
            for signatures, users in chains.get(lane[start].signature, {}).items()
        ]
        fits = [
            (*_aligned(signatures, lane, start), users) for signatures, users in options if users
        ]
        _, end, users = max(fits, key=lambda fit: fit[0], default=(0, start, deque()))
        if end > start:
            key, phase = users.popleft()
            done[id(lane)] = end
            for kernel in lane[start:end]:
                kernel.key, kernel.phase = key, phase
    _name_singly(kernels, [kernel for kernel in known if kernel.key is None or kernel.key in keys])


def _name_singly(kernels: Sequence[TracedKernel], known: Sequence[TracedKernel]) -> None:
    """Assign each unmatched kernel to a branch that still misses a kernel of that signature."""
    lacking: dict[Hashable, Counter[tuple[Key | None, str]]] = {}
    for kernel in known:
        lacking.setdefault((kernel.device, kernel.signature), Counter())[
            kernel.key, kernel.phase
        ] += 1
    for kernel in kernels:
        if kernel.key is not None or kernel.graph is None:
            lacking.get((kernel.device, kernel.signature), Counter())[kernel.key, kernel.phase] -= 1
    latest: dict[Hashable, Key | None] = {}
    for kernel in kernels:
        stream, counts = (
            (kernel.device, kernel.stream),
            lacking.get((kernel.device, kernel.signature)),
        )
        if kernel.key is None and kernel.graph is not None and counts and (owners := list(+counts)):
            owner = next(
                (candidate for candidate in owners if candidate[0] == latest.get(stream)), owners[0]
            )
            kernel.key, kernel.phase = owner
            counts[owner] -= 1
        latest[stream] = kernel.key


def _aligned(chain: _Signatures, lane: Sequence[TracedKernel], start: int) -> tuple[int, int]:
    """Match a kernel sequence to ``lane[start:]``, with a few skips. Return a score and the end."""
    at, position, matched = 0, start, 0
    while at < len(chain):
        for chain_skip, lane_skip in _SKIPS:
            is_inside = at + chain_skip < len(chain) and position + lane_skip < len(lane)
            if is_inside and chain[at + chain_skip] == lane[position + lane_skip].signature:
                at, position, matched = at + chain_skip + 1, position + lane_skip + 1, matched + 1
                break
        else:
            break
    missed = len(chain) + position - start - 2 * matched
    return (matched - missed, position) if matched >= _ENOUGH * len(chain) else (0, start)
