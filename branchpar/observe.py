"""One dispatch mode that watches real calls: what they run, read, write and draw.

It finds the work that a CUDA graph cannot hold, and gives each call a signature, so that two
calls which should be the same can be compared.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import internals, trees
from .fallback import users_line
from .placement import is_accelerator, is_plain
from .trace import (
    REGISTERS_HOOK,
    Address,
    Obstacle,
    Step,
    Trace,
    Unreplayable,
    address_of,
    extent_of,
)
from .watching import Watching

_WAITS = {
    "_local_scalar_dense": "Tensor.item()",  # Also float(x), int(x) and `if x`.
    "_linalg_check_errors": "a torch.linalg error check",
}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
# They launch nothing, and autograd and the allocator add them as they see fit.
_BOOKKEEPING = {"detach", "alias", "record_stream"}
_OPERATORS = ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")


class Facts(NamedTuple):
    name: str
    composite: Callable[..., Any] | None
    parameters: list[str]
    written: list[tuple[int, str]]
    waits: bool
    seeded: bool

    @property
    def label(self) -> str:
        return _WAITS.get(self.name, self.name)


@cache
def facts_of(operator: internals.OpOverload) -> Facts:
    name = operator.overloadpacket.__name__
    blocking = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    return Facts(
        name,
        internals.composite_kernel(operator),
        internals.parameter_names(operator),
        internals.written_parameters(operator),
        name in _WAITS or (name not in _INDEXING and not blocking.isdisjoint(operator.tags)),
        torch.Tag.nondeterministic_seeded in operator.tags,
    )


def failure(error: BaseException, line: str) -> str:
    message = (str(error).splitlines() or [type(error).__name__])[0]
    return f"recording failed{line} ({message})"


def _span_of(tensor: Tensor) -> range:
    """Return the bytes that the tensor spans in its storage."""
    return range(*(end * tensor.element_size() for end in extent_of(tensor)))


_local = threading.local()


def current() -> "Observer | None":
    """Return the observer that is watching this thread."""
    return getattr(_local, "observer", None)


class Observer(Watching):
    """Fills a ``Trace``. With ``strict``, the first obstacle raises before it can run."""

    supports_higher_order_operators = True

    def __init__(
        self, inputs: Sequence[Tensor] = (), *, strict: bool = False, backward_only: bool = False
    ) -> None:
        super().__init__()
        self.trace = Trace()
        self.branch: str | None = None
        self.unsigned = False  # Set around the library's own copies, which vary between calls.
        self._strict = strict
        self._origins: dict[Address, Any] = {}
        # Inputs may share a storage, as the gradients of an RNN do.
        self._inputs: dict[Address, list[tuple[range, int]]] = {}
        for index, tensor in enumerate(inputs):
            if tensor.numel():
                self._inputs.setdefault(address_of(tensor), []).append((_span_of(tensor), index))
        self._made: set[int] = set()  # Views of external tensors share their address.
        self._saved_tensor_hooks = internals.saved_tensor_hooks()
        self._hooks_registered = internals.hooks_registered()
        self._backward_only = backward_only  # What its forward saved has been checked already.

    @contextmanager
    def watching(self) -> Iterator["Observer"]:
        previous, _local.observer = current(), self
        try:
            with self:
                yield self
        finally:
            _local.observer = previous
        self._notice_hooks()

    def switch_to(self, branch: str | None) -> None:
        """Put what follows down to this branch."""
        self._notice_hooks()
        self.branch = branch

    def sign(self, name: str, details: Any) -> None:
        self.trace.steps.append(Step(name, details, self.branch, users_line()))

    def refuse(self, reason: str) -> None:
        obstacle = Obstacle(self.branch, reason)
        if all(known.branch != self.branch for known in self.trace.obstacles):
            self.trace.obstacles.append(obstacle)
        if self._strict:
            raise Unreplayable(obstacle)

    def _notice_hooks(self) -> None:
        before, self._hooks_registered = self._hooks_registered, internals.hooks_registered()
        if before != self._hooks_registered:
            self.refuse(REGISTERS_HOOK.reason)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, internals.OpOverload) or "c10d" in func.namespace:
            self.refuse(f"{func}{users_line()} cannot be recorded")
            return func(*args, **kwargs)
        facts = facts_of(func)
        if facts.composite is not None and not types:
            # Inference mode hands these over whole, which would hide a sync inside them.
            with self:
                return facts.composite(*args, **kwargs)
        if facts.name in _BOOKKEEPING or func.namespace == "profiler":
            result = func(*args, **kwargs)
            self._made.add(id(result))
            return result

        tensors = trees.tensors_in((args, kwargs))
        if not all(map(is_plain, tensors)):
            self.refuse(f"{facts.name}{users_line()} takes a sparse, nested or subclassed tensor")
            return func(*args, **kwargs)
        if facts.name == "lift_fresh" and not is_accelerator(args[0].device):
            self._origins[address_of(args[0])] = ("constant", repr(args[0].tolist()))
            return func(*args, **kwargs)
        named = dict(zip(facts.parameters, args, strict=False)) | kwargs
        self._inspect(facts, named, tensors)
        details = self.describe(tuple(named.items()))
        try:
            result = func(*args, **kwargs)
        except RuntimeError as error:
            if self._strict:
                # It may only have failed for being captured. An eager call will tell.
                self.refuse(failure(error, users_line()))
            raise
        self._note_writes(facts, named)
        self._note_results(func, facts, details, named, tensors, trees.tensors_in(result))
        return result

    def _inspect(self, facts: Facts, named: dict[str, Any], tensors: list[Tensor]) -> None:
        """Refuse the operation if a graph cannot hold it."""
        target = named.get("device")
        devices = {tensor.device for tensor in tensors} | ({target} if target else set())
        accelerators = set(filter(is_accelerator, devices))
        self.trace.devices |= {device for device in accelerators if device.index is not None}
        on_host = [t for t in tensors if not is_accelerator(t.device) and t.numel()]
        draws = facts.seeded and not is_switched_off(named)

        if problem := self._problem(facts, named, bool(accelerators), on_host, draws):
            self.refuse(f"{facts.label}{users_line()} {problem}")
        elif len(self.trace.devices) > 1:
            self.refuse(f"it spans {' and '.join(sorted(map(str, self.trace.devices)))}")
        self.trace.draws |= draws

    def _problem(
        self,
        facts: Facts,
        named: dict[str, Any],
        accelerated: bool,
        on_host: list[Tensor],
        draws: bool,
    ) -> str | None:
        # Numbers that the call wraps as CPU tensors are constants like any other.
        changing = any(
            address_of(tensor) in self._inputs
            or (address_of(tensor) not in self._origins and not self._backward_only)
            for tensor in on_host
        )
        if not accelerated:
            return "works on the CPU" if changing or draws else None
        if facts.waits and named.get("output_size") is None:
            return "waits for the GPU"
        if indexes_with_mask(facts, named):
            return "with a mask waits for the GPU"
        target = named.get("device")
        if (
            changing
            or any(tensor.dim() for tensor in on_host)
            or facts.name == "lift_fresh"
            or (facts.name in ("_to_copy", "copy_") and on_host)
            or (target is not None and not is_accelerator(target) and facts.name == "_to_copy")
        ):
            return "moves data between the CPU and the GPU"
        if draws and (named.get("generator") is not None or facts.name == "_cudnn_rnn"):
            return "draws from a generator of its own"
        if draws and (
            internals.in_backward() or internals.saved_tensor_hooks() != self._saved_tensor_hooks
        ):
            return "draws under activation checkpointing, which rewinds the generator"
        return None

    def describe(self, value: Any) -> Any:
        """Return the value as it stands in a signature, where a tensor is known by its origin."""
        if isinstance(value, Tensor):
            return self._origin_of(value), value.shape, value.dtype
        if isinstance(value, list | tuple):
            return tuple(map(self.describe, value))
        # As text, NaN equals itself, and 1 differs from 1.0.
        return repr(value) if isinstance(value, float | complex) else value

    def _inputs_under(self, tensor: Tensor) -> list[int]:
        own = _span_of(tensor)
        spans = self._inputs.get(address_of(tensor), ())
        return [index for span, index in spans if span.start < own.stop and own.start < span.stop]

    def _origin_of(self, tensor: Tensor) -> Any:
        address = address_of(tensor)
        if not tensor.numel():
            return None
        if address in self._inputs:
            self.trace.used_inputs.update(indices := self._inputs_under(tensor))
            return "input", indices
        if address in self._origins:
            return self._origins[address]
        self.trace.external.setdefault(address, tensor)
        if tensor.requires_grad and id(tensor) not in self._made and not internals.in_backward():
            self.trace.trainable[id(tensor)] = tensor
        return "external", address, tensor.storage_offset()

    def _note_writes(self, facts: Facts, named: dict[str, Any]) -> None:
        for _, name in facts.written:
            is_statistic = name.startswith("running_")
            if is_statistic and not named.get("training", True):
                continue
            for tensor in trees.tensors_in(named.get(name)):
                address = address_of(tensor)
                if address in self._inputs:
                    self.trace.written_inputs.update(self._inputs_under(tensor))
                elif address in self.trace.external:
                    table = self.trace.statistics if is_statistic else self.trace.written
                    table[address] = tensor

    def _note_results(
        self,
        func: Any,
        facts: Facts,
        details: Any,
        named: dict[str, Any],
        tensors: list[Tensor],
        results: list[Tensor],
    ) -> None:
        origin: Any = ("step", len(self.trace.steps))
        if internals.in_backward():
            # Backward follows from forward, except for numbers that a custom Function brings in.
            # Its sums depend on the streams in use, so only those numbers are compared.
            self.trace.backward_nodes.add(internals.running_node_number())
            origin = "backward"
            numbers = [repr(value) for value in named.values() if type(value) in (int, float)]
            if numbers and not func.is_view:
                self.sign(facts.name, numbers)
        elif self.unsigned:
            origin = self._origin_of(tensors[0]) if tensors else None
        else:
            self.sign(facts.name, details)

        self._made.update(map(id, results))
        known = {address_of(tensor) for tensor in tensors}
        for position, result in enumerate(results):
            if not is_plain(result):
                self.refuse(f"{facts.name}{users_line()} makes a sparse or nested tensor")
            elif address_of(result) not in known:
                self._origins[address_of(result)] = origin if self.unsigned else (origin, position)


def indexes_with_mask(facts: Facts, named: dict[str, Any]) -> bool:
    return facts.name in _INDEXING and any(
        index is not None and index.dtype in (torch.bool, torch.uint8) for index in named["indices"]
    )


def is_in_place(name: str) -> bool:
    """Tell by the name of a function of torch whether it writes to its first argument."""
    if name.endswith("__"):
        return name == "__setitem__" or (name.startswith("__i") and name[3:-2] in _OPERATORS)
    return name.endswith("_")


def is_switched_off(named: dict[str, Any]) -> bool:
    """Tell whether an operation that can apply dropout, such as attention, applies none."""
    if "dropout_p" in named or "query" in named:
        return not named.get("dropout_p")
    return named.get("train") is False or named.get("dropout") == 0


@contextmanager
def unsigned() -> Iterator[None]:
    """Leave the library's own copies out of the signature, if the call is being observed."""
    observer = current()
    if observer is None or observer.unsigned:
        yield
        return
    observer.unsigned = True
    try:
        yield
    finally:
        observer.unsigned = False
