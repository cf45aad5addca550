"""Name the kernels that no branch was seen to launch, such as those of a CUDA graph.

A branch launches the same kernels in the same order whether it runs alone or is replayed, and CUDA
keeps such a chain on one stream. Branches with the very same kernels cannot be told apart, and
are taken in their listed order.
"""

from collections import deque
from collections.abc import Collection, Hashable, Sequence
from itertools import groupby, product

from .kernels import Kernel
from .stopwatch import Key

_SKIPS = sorted(product(range(3), repeat=2), key=sum)
_ENOUGH = 0.8

_Signatures = tuple[Hashable, ...]


def name_kernels(kernels: Sequence[Kernel], alone: Sequence[Kernel], keys: Collection[Key]) -> None:
    """``alone`` are the kernels of a step in which the branches took turns."""
    chains: dict[Hashable, dict[_Signatures, deque[tuple[Key | None, str]]]] = {}
    known = sorted((k for k in alone if k.signature), key=lambda kernel: str(kernel.device))
    for (key, phase), chain in groupby(known, lambda kernel: (kernel.key, kernel.phase)):
        if key is None or key in keys:  # The other work keeps its kernels from being mistaken.
            own = tuple(kernel.signature for kernel in chain)
            chains.setdefault(own[0], {}).setdefault(own, deque()).append((key, phase))

    lanes: dict[Hashable, list[Kernel]] = {}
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
        options = [(own, users) for own, users in chains.get(lane[start].signature, {}).items()]
        fits = [(*_aligned(own, lane, start), users) for own, users in options if users]
        _, end, users = max(fits, key=lambda fit: fit[0], default=(0, start, deque()))
        if end > start:
            key, phase = users.popleft()
            done[id(lane)] = end
            for kernel in lane[start:end]:
                kernel.key, kernel.phase = key, phase


def _aligned(chain: _Signatures, lane: Sequence[Kernel], start: int) -> tuple[int, int]:
    """Return a score and where the chain ends in the lane. Either may have a few more kernels."""
    at, position, matched = 0, start, 0
    while at < len(chain):
        for own, other in _SKIPS:
            is_inside = at + own < len(chain) and position + other < len(lane)
            if is_inside and chain[at + own] == lane[position + other].signature:
                at, position, matched = at + own + 1, position + other + 1, matched + 1
                break
        else:
            break
    missed = len(chain) + position - start - 2 * matched
    return (matched - missed, position) if matched >= _ENOUGH * len(chain) else (0, start)
