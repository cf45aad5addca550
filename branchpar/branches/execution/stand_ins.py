"""Call a task whose arguments hold objects with tensors on another device, such as a cache.

A copy stands in for each such object, and what the task does to that copy is then done to the
original. A call with only tensors and numbers as arguments needs no stand-ins.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ...core import internals, objects, trees
from ...core.each import Call
from ...core.objects import writes_to
from ...core.placement import is_plain, location_of
from ...core.runtime import streams

_LOST = (
    "a tensor inside an argument was changed by a write that torch does not count, as through "
    ".data or by batch_norm. The argument is copied to another device, so that write would be "
    "lost.\nWrite to the tensor itself under torch.no_grad(), or make it a buffer of the branch."
)


class ArgumentMover:
    """Finds the tensors that the tasks of one call need, and calls each task with their copies."""

    def __init__(self) -> None:
        # By id, the objects' tensors that were copied ahead, with their versions at that time. This
        # keeps them alive, or a new tensor might take the id that a copy goes by.
        self._copied: dict[int, tuple[Tensor, int | None]] = {}
        self._are_unchanged: list[Tensor] = []  # A boolean for each tensor, on its device.

    def tensors_for(self, arguments: Any, device: torch.device | None) -> list[Tensor]:
        """Return the arguments' tensors, and those in objects that must move to ``device``."""
        leaves = trees.leaves(arguments)
        away = {} if device is None else objects.tensors_away(leaves, device)
        for key, tensor in away.items():
            self._copied.setdefault(key, (tensor, writes_to(tensor)))
        return list(({id(t): t for t in leaves if isinstance(t, Tensor)} | away).values())

    def tensors_by_task(self, calls: Mapping[int, Call], devices: Any) -> dict[int, list[Tensor]]:
        """Return the tensors that each task needs on its device."""
        wanted: dict[int, list[Tensor]] = {}
        flat_call, tensors = None, list[Tensor]()  # As a rule, all tasks have the very same one.
        for index, call in calls.items():
            if call is not flat_call and trees.is_flat(call):
                values, flat_call = (*call[0], *call[1].values()), call
                tensors = list({id(t): t for t in values if isinstance(t, Tensor)}.values())
            wanted[index] = tensors if call is flat_call else self.tensors_for(call, devices[index])
        return wanted

    def call(
        self,
        function: Callable[..., Any],
        call: Call,
        by_id: Mapping[int, Any],
        device: torch.device | None,
    ) -> Any:
        """Call a function with tensors replaced, and write back changes to containers and objects.

        Args:
            by_id: The replacement for each tensor, by the tensor's id.
            device: Where the tensors of objects go. With None, objects are passed as they are.
        """
        if trees.is_flat(call):
            args, kwargs = trees.substitute_arguments(call, by_id)
            return function(*args, **kwargs)
        leaves, stand_ins = trees.leaves(call), None
        if device is not None and any(map(objects.is_plain_object, leaves)):
            # An earlier task may have written to a tensor since it was copied. And if a tensor is a
            # direct argument too, writes to its copy must stay private.
            counts = ((key, n, writes_to(t)) for key, (t, n) in list(self._copied.items()))
            fresh = {key for key, then, now in counts if then is not None and then == now}
            usable = fresh.intersection(by_id).difference(map(id, leaves))
            stand_ins = _StandIns(leaves, device, {key: by_id[key] for key in usable})
        containers = trees.Substitution(call, {**by_id, **stand_ins.by_id} if stand_ins else by_id)
        try:
            with self._comparing_values(stand_ins) if stand_ins else nullcontext():
                result = function(*containers.tree[0], **containers.tree[1])
        finally:
            containers.write_back()
            if stand_ins:
                stand_ins.write_back()
        return trees.substitute(result, stand_ins.originals) if stand_ins else result

    @contextmanager
    def _comparing_values(self, stand_ins: "_StandIns") -> Iterator[None]:
        """Compare copied tensors before and after the block, for writes that bump no version."""
        tensors = [new for _, new, _ in stand_ins.moved]
        tensors += [tensor for tensor in stand_ins.unmoved if id(tensor) in self._copied]
        # A capture cannot read values, and follows eager calls that were checked.
        if not tensors or streams.is_capturing() or internals.under_transform():
            yield
            return
        with _unobserved():
            before = [(t, writes_to(t), t.clone()) for t in filter(is_plain, tensors)]
        yield
        with _unobserved():
            for tensor, writes, values in before:
                if writes is not None and writes == writes_to(tensor):
                    self._are_unchanged.append(is_equal(tensor, values))

    def raise_if_write_was_lost(self) -> None:
        """Raise if a copied tensor changed with no version bump. It syncs, so call it last."""
        if self._are_unchanged:
            with _unobserved():
                if not all(self._are_unchanged):
                    raise RuntimeError(_LOST)


def call_with_objects_on(device: torch.device | None, function: Any, call: Call) -> Any:
    """Call a function with its objects' tensors on a device. Raise if a write to them was lost."""
    mover = ArgumentMover()
    result = mover.call(function, call, {}, device)
    mover.raise_if_write_was_lost()
    return result


class _StandIns:
    """Copies of the objects among a call's arguments, with their tensors moved to a device.

    Args:
        copies: By the id of a tensor, a copy on that device that was made beforehand.

    Attributes:
        moved: Each tensor that had to move, its copy, and the copy's version counter.
        by_id: By the id of an object, its stand-in. ``originals`` is the reverse.
    """

    def __init__(self, leaves: Sequence[Any], device: torch.device, copies: Mapping[int, Any]):
        holders, away = objects.Holders(leaves), objects.tensors_away(leaves, device)
        tensors = {key: copies[key] if key in copies else away[key].to(device) for key in away}
        tensors = {key: counting(tensor) for key, tensor in tensors.items()}
        self.moved = [(away[key], new, internals.version(new)) for key, new in tensors.items()]
        self.unmoved = [tensor for key, tensor in holders.tensors.items() if key not in away]
        pairs = holders.copies_with(tensors)
        self.by_id = {id(holder): duplicate for holder, duplicate in pairs}
        self.originals = {id(duplicate): holder for holder, duplicate in pairs}
        self._parts = [(old, new, objects.parts_of(new)) for old, new in pairs]

    def write_back(self) -> None:
        originals = self.originals | {id(new): old for old, new, _ in self.moved}
        origin = location_of(old for old, _, _ in self.moved)

        def for_caller(leaf: Any) -> Any:
            """Map a copy to its original, and move a new tensor to the originals' device."""
            if id(leaf) in originals:
                return originals[id(leaf)]
            return leaf.to(origin) if isinstance(leaf, Tensor) and origin else leaf

        for old, new, version in self.moved:
            if internals.version(new) != version:
                (old.detach() if old.is_leaf and old.requires_grad else old).copy_(new)
        for holder, duplicate, before in self._parts:
            after = objects.parts_of(duplicate)
            if after.keys() != before.keys() or any(after[k] is not before[k] for k in after):
                known = {id(part): part for part in before.values()} | originals
                for key, part in after.items():
                    is_known = id(part) in known
                    after[key] = known[id(part)] if is_known else trees.map_leaves(for_caller, part)
                objects.fill(holder, after, before)


def counting(tensor: Tensor) -> Tensor:
    """Return the tensor, or for an inference tensor a clone, which has a version counter."""
    if not tensor.is_inference():
        return tensor
    with torch.inference_mode(False):
        return tensor.clone()


@contextmanager
def _unobserved() -> Iterator[None]:
    """Hide the block from tracers, which would take its comparisons for the user's reads."""
    with internals.without_dispatch_modes(), internals.without_function_modes(), torch.no_grad():
        yield


def is_equal(now: Tensor, before: Tensor) -> Tensor:
    if (now.shape, now.dtype, now.device) != (before.shape, before.dtype, before.device):
        return torch.tensor(False, device="cpu")
    return ((now == before) | ((now != now) & (before != before))).all()  # NaN stays NaN.
