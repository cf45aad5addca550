"""Save all state that a profiled step may change, and restore it afterwards."""

import io
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from queue import SimpleQueue
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ...core import internals, objects
from ...core.placement import is_plain, memory_of, visible_accelerators, weights_of
from ...core.runtime.generators import generators_kept
from ...core.state.backup import Backup
from ...core.state.kinds import is_users
from ...core.state.reads import Reads, UsersCode
from ...core.state.walker import MOST_ITEMS_ONCE, Place, Walk
from ...replay.step.discovery import scheduler_states
from .reachable import Reachable

KINDS = nn.Module, Optimizer, torch.amp.GradScaler, torch.Generator


class StateRestorer:
    """Saves the state that a step may change, and puts it back at the end of a ``with``.

    Copies lie on the CPU, so that they take no room from the step.

    Attributes:
        modules: The outermost of the modules that were kept.
    """

    def __init__(self) -> None:
        self.modules: list[nn.Module] = []
        self._roots: list[tuple[Any, Place]] = []
        self._seen: dict[int, Any] = {}
        self._backup = Backup(KINDS)
        self._refusal: ValueError | None = None
        self._places: set[Hashable] = set()
        self._undo = ExitStack()  # It runs backwards, so the oldest copy of some memory wins.

    def __enter__(self) -> "StateRestorer":
        devices = visible_accelerators()
        is_up = bool(devices) and torch.get_device_module(devices[0]).is_initialized()
        self._undo.callback(torch.clear_autocast_cache)
        self._undo.enter_context(generators_kept(devices if is_up else []))
        return self

    def __exit__(self, *_: object) -> None:
        with self._undo:
            self._backup.restore()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Save what the enclosed step uses just before it does, and then what later steps could."""
        reads, names = Reachable(), set[str]()

        def note(used: Any) -> None:
            if id(used) not in self._seen:
                with internals.without_dispatch_modes(), internals.without_function_modes():
                    self.keep(used)

        def check(function: UsersCode) -> None:
            names.update(function.code.co_names)  # Their owners are known only when it returns.
            (ahead := Reads()).update(reads)
            ahead.loose_names |= names
            reached = Walk(self._roots, ahead, MOST_ITEMS_ONCE).objects.values()
            self._refuse_iterators(reached, reads)
            for value, _ in reached:
                if issubclass(type(value), torch.Generator | io.IOBase):
                    note(value)

        with (
            internals.watching_calls(note),
            self._backup.watching(),
            reads.watching(before_first_run=check),
        ):
            yield
        if self._refusal is not None:  # The step has caught it.
            raise self._refusal
        self._keep_reachable(reads)

    def _keep_reachable(self, reads: Reachable) -> None:
        """Save all that a later step could use, since nothing watches those."""
        count = None
        while count != len(self._roots):  # A module that is kept leads to its layers and hooks.
            count, reached = len(self._roots), reads.objects(self._roots)
            self._refuse_iterators(reached, reads)
            for value, _ in reached:
                if issubclass(type(value), (*KINDS, Tensor, io.IOBase)):
                    self.keep(value)
        self._backup.assume(reads, [value for value, _ in reached])

    def _refuse_iterators(self, reached: Iterable[tuple[Any, Place]], reads: Reads) -> None:
        for value, place in reached:
            if _cannot_be_rewound(value):
                self._refusal = ValueError(
                    f"the step can use the iterator {place.path or type(value).__name__}"
                    f"{reads.line_of(place.name, is_write=False)}, whose items profiling would "
                    "use up.\nTake one item from it first, and profile a step that gets the item "
                    "as an argument and cannot reach the iterator."
                )
                raise self._refusal

    def keep(self, root: Any) -> None:
        """Save an object's Python state, and the tensors and generators that it holds."""
        if id(root) in self._seen:
            return
        self.modules += [root] * isinstance(root, nn.Module)
        self._roots.append((root, Place(None, "")))
        self._backup.add([root])
        walk = Walk(self._roots[-1:], Reads(KINDS), MOST_ITEMS_ONCE, skipped=self._seen)
        self._seen |= walk.objects
        for value, _ in walk.objects.values():
            if isinstance(value, Tensor):
                self._keep_tensor(value)
            elif isinstance(value, torch.Generator):
                self._undo.callback(value.set_state, value.get_state())
            elif _is_input_file(value) and not _cannot_be_rewound(value):
                self._undo.callback(value.seek, value.tell())
            elif isinstance(value, Optimizer):
                self.keep(scheduler_states(value))
            elif isinstance(value, torch.jit.ScriptModule):  # Its weights are no attributes.
                self.keep(weights_of(value))

    def _keep_tensor(self, tensor: Tensor) -> None:
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise ValueError(
                "the model has weights without values yet, which profiling would have to make.\n"
                "Call a lazy module once first, and load one that is on the meta device."
            )
        self.keep_values(tensor)
        if tensor.is_leaf:
            self._undo.callback(setattr, tensor, "grad", tensor.grad)
            self.keep(tensor.grad)

    def keep_values(self, tensor: Tensor) -> None:
        """Save a tensor's values once per region of memory, since views of it come and go."""
        place = memory_of(tensor), tensor.dtype
        if is_plain(tensor):
            place += tensor.storage_offset(), tensor.shape, tensor.stride()  # type: ignore[assignment]
        if place not in self._places:
            self._places.add(place)
            self._undo.callback(_restorer(tensor))


def _is_input_file(value: Any) -> bool:
    is_open = issubclass(type(value), io.IOBase) and not value.closed
    return is_open and value.seekable() and not value.writable()


def _cannot_be_rewound(value: Any) -> bool:
    """Tell whether a value hands out items that restoring its attributes would not put back."""
    kind: Any = type(value)
    try:
        if _is_input_file(value):
            value.tell()
    except OSError:  # A text file loses its position once it is iterated.
        return True
    if issubclass(kind, SimpleQueue):
        return True
    is_iterator = hasattr(kind, "__next__") and not issubclass(kind, io.IOBase)
    return is_iterator and not (type(kind.__next__) is FunctionType and is_users(kind.__next__))


def _restorer(tensor: Tensor) -> Callable[[], Any]:
    if not is_plain(tensor) or tensor.is_quantized:
        version = objects.writes_to(tensor)
        return partial(_restore_if_written, tensor, tensor.detach().clone(), version)
    saved = tensor.detach().to("cpu", copy=True)

    def restore() -> None:
        if tensor.shape != saved.shape:
            tensor.data = saved.to(tensor.device)
        elif not _is_same(tensor, saved.to(tensor.device)):
            with torch.inference_mode(tensor.is_inference()):
                tensor.data.copy_(saved)  # No version bump, so that a pending backward stays valid.

    return restore


def _is_same(tensor: Tensor, saved: Tensor) -> bool:
    """Tell whether a tensor still has its saved values.

    What has not changed must not be written: it may be expanded, or mapped from a file.
    """
    return torch.equal(tensor, saved) or torch.allclose(tensor, saved, 0, 0, equal_nan=True)


def _restore_if_written(tensor: Tensor, saved: Tensor, version: int | None) -> None:
    if version is not None and internals.version(tensor) != version:
        with torch.no_grad():
            tensor.copy_(saved)
