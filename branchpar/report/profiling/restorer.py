"""Take note of all that a step may change, and put it back afterwards."""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ... import internals
from ...placement import is_plain, memory_of, visible_accelerators
from ...runtime.generators import generators_kept
from ...training.discovery import scheduler_states

KINDS = nn.Module, Optimizer, torch.amp.GradScaler, torch.Generator
_CONTAINERS = dict, OrderedDict, defaultdict, Counter, deque, set, np.ndarray


class StateRestorer:
    """Copies lie on the CPU, so that they take no room from the step.

    Attributes:
        modules: The outermost of the modules that were kept.
    """

    def __init__(self) -> None:
        self.modules: list[nn.Module] = []
        self._seen: dict[int, Any] = {}
        self._places: set[Hashable] = set()
        self._undo = ExitStack()  # It runs backwards, so the oldest copy of some memory wins.

    def __enter__(self) -> "StateRestorer":
        devices = visible_accelerators()
        is_up = bool(devices) and torch.get_device_module(devices[0]).is_initialized()
        self._undo.callback(torch.clear_autocast_cache)
        self._undo.enter_context(generators_kept(devices if is_up else []))
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def watching(self) -> AbstractContextManager[None]:
        """Keep each module and optimizer just before it is first used."""

        def note(used: Any) -> None:
            if id(used) not in self._seen:
                with internals.without_dispatch_modes(), internals.without_function_modes():
                    self.keep(used)

        return internals.watching_calls(note)

    def keep(self, value: Any) -> None:
        if isinstance(value, nn.Module) and id(value) not in self._seen:
            self.modules.append(value)
        self._keep(value)

    def _keep(self, value: Any) -> None:
        is_known = isinstance(value, (*KINDS, Tensor, list, tuple)) or type(value) in _CONTAINERS
        if id(value) in self._seen or not is_known:
            return
        self._seen[id(value)] = value
        children: Any = ()
        if isinstance(value, Tensor):
            self._keep_tensor(value)
        elif isinstance(value, torch.Generator):
            self._undo.callback(value.set_state, value.get_state())
        elif isinstance(value, dict):
            self._undo.callback(_restore_table, value, dict(value))
            children = list(value.values())
        elif isinstance(value, list | tuple | deque | set):
            self._undo.callback(_restore_items, value, children := list(value))
        elif isinstance(value, np.ndarray):
            if value.flags.writeable:
                self._undo.callback(np.copyto, value, value.copy())
        elif isinstance(value, Optimizer):
            children = [vars(value), *scheduler_states(value)]
        elif isinstance(value, nn.Module):  # TorchScript keeps its weights out of its attributes.
            own = *value.parameters(recurse=False), *value.buffers(recurse=False)
            children = [vars(value), *own, *value.children()]
        else:
            children = [vars(value)]
        for child in children:
            self._keep(child)

    def _keep_tensor(self, tensor: Tensor) -> None:
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise ValueError(
                "the model has weights without values yet, which profiling would have to make.\n"
                "Call a lazy module once first, and load one that is on the meta device."
            )
        self.keep_values(tensor)
        if tensor.is_leaf:
            self._undo.callback(setattr, tensor, "grad", tensor.grad)
            self._keep(tensor.grad)

    def keep_values(self, tensor: Tensor) -> None:
        """The tensor may be a passing view, as ``weight.data`` is."""
        place = memory_of(tensor), tensor.dtype
        if is_plain(tensor):
            place += tensor.storage_offset(), tensor.shape, tensor.stride()  # type: ignore[assignment]
        if place not in self._places:
            self._places.add(place)
            self._undo.callback(_restorer(tensor))


def _restorer(tensor: Tensor) -> Callable[[], Any]:
    if not is_plain(tensor) or tensor.is_quantized:
        version = None if tensor.is_inference() else internals.version(tensor)
        return partial(_restore_if_written, tensor, tensor.detach().clone(), version)
    saved = tensor.detach().to("cpu", copy=True)

    def restore() -> None:
        if tensor.shape != saved.shape:
            tensor.data = saved.to(tensor.device)
        elif not _is_same(tensor, saved.to(tensor.device)):
            with torch.inference_mode(tensor.is_inference()):
                tensor.data.copy_(saved)  # Uncounted, so that a pending backward stays valid.

    return restore


def _is_same(tensor: Tensor, saved: Tensor) -> bool:
    """What has not changed must not be written: it may be expanded, or mapped from a file."""
    return torch.equal(tensor, saved) or torch.allclose(tensor, saved, 0, 0, equal_nan=True)


def _restore_if_written(tensor: Tensor, saved: Tensor, version: int | None) -> None:
    if version is not None and internals.version(tensor) != version:
        with torch.no_grad():
            tensor.copy_(saved)


def _restore_table(table: dict[Any, Any], saved: dict[Any, Any]) -> None:
    """Only a real change is written, since any write makes the guards of recordings look again."""
    if table.keys() != saved.keys():
        table.clear()
    for key, own in saved.items():
        if table.get(key, table) is not own:
            table[key] = own


def _restore_items(values: Any, saved: list[Any]) -> None:
    if list(map(id, values)) != list(map(id, saved)):
        values.clear()
        (values.update if isinstance(values, set) else values.extend)(saved)
