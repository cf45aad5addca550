"""Count the samples in a loader's batches, by which the means of an epoch are weighted."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import DataLoader, IterableDataset

from ...core import trees
from ...core.each import Each, check_fit

Shape = tuple[int, ...]


class SampleCounter:
    """Counts the samples of each batch in one pass over a loader: its first tensor's length.

    A ``DataLoader`` knows its batch size, so its batches may also have them on the second axis.
    """

    def __init__(self, loader: Any, names: Sequence[str], what: str) -> None:
        self._names, self._what = names, what
        self._left = self._batch_size = 0
        is_sampled = isinstance(loader, DataLoader) and hasattr(loader.sampler, "__len__")
        if is_sampled and not isinstance(loader.dataset, IterableDataset):
            self._left, self._batch_size = len(loader.sampler), loader.batch_size or 0
        self._seen: dict[int, list[list[Shape]]] = {}

    def count(self, args: tuple[Any, ...]) -> Any:
        """Return the next batch's sample count: one number, or one for each model."""
        due = min(self._left, self._batch_size)
        self._left -= due
        marks = [leaf for leaf in trees.leaves(args, (Each,)) if isinstance(leaf, Each)]
        is_apart = any(isinstance(each.values, list | dict) for each in marks)
        counts = []
        for model in range(len(self._names) if is_apart else 1):
            shapes = list(self._shapes_in(args, model)) or [(due or 1,)]
            if due and due in shapes[0]:
                counts.append(due)
            else:
                counts.append(shapes[0][0])
                self._seen.setdefault(model, []).append(shapes)
        return np.array(counts) if is_apart else counts[0]

    def _shapes_in(self, tree: Any, model: int) -> Iterator[Shape]:
        """Yield the first two sizes of each tensor that a model gets."""
        for leaf in trees.leaves(tree, (Each, PackedSequence)):
            if isinstance(leaf, PackedSequence):
                yield (int(leaf.batch_sizes[0]),)
            elif isinstance(leaf, Tensor | np.ndarray) and leaf.ndim:
                yield (len(leaf),) if getattr(leaf, "is_nested", False) else tuple(leaf.shape[:2])
            elif isinstance(leaf, Each):
                check_fit(leaf, self._names, "model")
                key = self._names[model] if isinstance(leaf.values, dict) else model
                yield from self._shapes_in(leaf[key], model)

    def refuse_other_axis(self) -> None:
        """After the last batch, raise if the samples seem to lie on the second axis."""
        for batches in filter(_seem_time_major, self._seen.values()):
            raise ValueError(
                f"{self._what} has batches that begin with the sizes {batches[0][0]} to "
                f"{batches[-1][0]}, so the samples seem to lie on the second axis.\nPut them on "
                "the first and transpose in the loss, or use a DataLoader with a batch_size. If "
                "they are on the first, add a tensor with one value for each sample."
            )


def _seem_time_major(batches: list[list[Shape]]) -> bool:
    if any(len(shapes[0]) < 2 for shapes in batches):
        return False
    firsts, seconds = zip(*(shapes[0] for shapes in batches), strict=True)

    def has_labels(axis: int) -> bool:
        """Tell whether some tensor, such as labels, has this axis's size but not the other's."""
        return any(
            shapes[0][axis] in shape and shapes[0][1 - axis] not in shape
            for shapes in batches
            for shape in shapes
        )

    if len(set(seconds)) == 1 or has_labels(0):
        return False
    return has_labels(1) or (_ends_short(seconds) and not _ends_short(firsts))


def _ends_short(sizes: Sequence[int]) -> bool:
    return len(set(sizes[:-1])) == 1 and sizes[-1] < sizes[0]
