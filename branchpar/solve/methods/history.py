"""The history of L-BFGS: for each problem, a ring buffer of recent steps and gradient changes."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .method import choose
from .triangular import back_substitute

PAIRS = 10
SLOTS = PAIRS + 1  # Every step writes to the spare slot, whether or not its pair is kept.


class LbfgsMemory(NamedTuple):
    """The pairs of moves and gradient changes from which L-BFGS estimates the inverse Hessian.

    ``kept`` is the number of pairs ever kept, and ``held`` how many of the latest are used.

    ``products`` are each move's dot products with its own and later changes, oldest first. Under
    bounds they depend on which unknowns are free, and are not kept.
    """

    moves: Tensor
    changes: Tensor
    products: Tensor
    kept: Tensor
    held: Tensor

    def with_pair(self, move: Tensor, change: Tensor, is_kept: Tensor) -> "LbfgsMemory":
        """Append a (move, change) pair where ``is_kept``. The ring buffers are written in place."""
        place = torch.arange(len(move), device=move.device), self.kept % SLOTS
        for ring, vector in ((self.moves, move), (self.changes, change)):
            ring.index_put_(place, choose(is_kept, vector, torch.zeros_like(vector)))
        new = self._replace(kept=self.kept + is_kept, held=self.held + is_kept)
        if not self.products.shape[1]:
            return new
        column = new._project(self.moves, change)[..., None]
        shifted = torch.cat([pad(self.products[:, 1:, 1:], (0, 0, 0, 1)), column], 2)
        return new._replace(products=choose(is_kept, shifted, self.products).triu())

    @property
    def _order(self) -> Tensor:
        """The ring-buffer indices of each problem's pairs, the oldest first."""
        return (self.kept[:, None] + 1 + torch.arange(PAIRS, device=self.kept.device)) % SLOTS

    def _project(self, ring: Tensor, vector: Tensor) -> Tensor:
        return (vector[:, None] @ ring.mT)[:, 0].gather(1, self._order)

    def solve(self, gradient: Tensor, diagonal: Tensor, free: Tensor | None) -> Tensor:
        """Multiply the gradient by the free unknowns' inverse Hessian, built up from ``diagonal``.

        This is the two-loop recursion, with each loop as a triangular solve on the pairs' products.
        """
        moves, changes, products, order = self.moves, self.changes, self.products, self._order
        if free is not None:
            moves, gradient, diagonal = moves * free[:, None], gradient * free, diagonal * free
            products = (moves @ changes.mT).gather(1, order[..., None].expand(-1, -1, SLOTS))
            products = products.gather(2, order[:, None].expand(-1, PAIRS, -1))
        places = torch.arange(PAIRS, device=gradient.device)
        curvatures = products.diagonal(dim1=1, dim2=2)
        is_used = (places >= PAIRS - self.held[:, None]) & (curvatures > 0)
        upper = torch.where(is_used[:, None] & is_used[..., None], products, 0)

        def combine(ring: Tensor, weights: Tensor) -> Tensor:
            by_slot = weights.new_zeros(ring.shape[:2]).scatter(1, order, weights)
            return (by_slot[:, None] @ ring)[:, 0]

        first = back_substitute(upper, self._project(moves, gradient))
        middle = diagonal * (gradient - combine(changes, first))
        right = curvatures * first - self._project(changes, middle)
        second = back_substitute(upper.mT.flip(1, 2), right.flip(1)).flip(1)
        return middle + combine(moves, second)
