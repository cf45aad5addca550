"""Wrappers for torch's private API on tensors, storages, pytrees and autograd nodes."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from operator import attrgetter, methodcaller
from typing import Any

import torch
from torch import Tensor

from ..per_thread import Shared
from .fail_safe import optional, required

# The count of in-place writes to a tensor and its views.
version: Callable[[Tensor], int] = attrgetter("_version")


def _lacks_memory(tensor: Tensor) -> bool:
    try:
        return not tensor.data_ptr() and tensor.numel() > 0 and not tensor.is_meta
    except RuntimeError:  # A sparse tensor, or a wrapper.
        return False


@optional("calls are slower", _lacks_memory)
def is_symbolic_zero(tensor: Tensor) -> bool:
    """Tell whether this is a ZeroTensor, which has no memory, such as the gradient of ``sgn``."""
    return tensor._is_zerotensor()


@optional("a distribution checks its arguments inside a solver", lambda function: False)
def is_validity_check(function: Any) -> bool:
    """Tell whether this is ``torch._is_all_true``, with which distributions validate arguments."""
    return function is torch._is_all_true


@optional("fused models copy their weights on every step", lambda tensor: False)
def is_sole_user(tensor: Tensor) -> bool:
    """Tell whether no other tensor shares this tensor's storage."""
    storage = tensor.untyped_storage()  # This object is the second user.
    return torch._C._storage_Use_Count(storage._cdata) <= 2


@optional("captures hold their memory for longer", lambda storage: False)
def is_only_reference(storage: torch.UntypedStorage) -> bool:
    """Tell whether no tensor uses the storage any longer."""
    return torch._C._storage_Use_Count(storage._cdata) <= 1


@optional("each replay copies the gradients", lambda storages: lambda tensors: 0)
def reference_counter(storages: list[torch.UntypedStorage]) -> Callable[[list[Any]], int]:
    """Return a function that counts all references to these storages and to its list of tensors."""
    use_count = Tensor._use_count  # type: ignore[attr-defined]
    users, pointers = torch._C._storage_Use_Count, {s._cdata: s for s in storages}

    def count(tensors: list[Any]) -> int:
        in_cpp = sum(map(use_count, tensors)) + sum(map(users, pointers))
        return in_cpp + sum(map(sys.getrefcount, tensors))

    return count


@optional("recordings share less memory", Tensor.detach)
def alias_without_ownership(tensor: Tensor) -> Tensor:
    """Return a tensor over the same memory that does not keep it from being freed."""
    owned = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        owned.data_ptr(), tensor.device, owned.nbytes()
    )
    place = tensor.storage_offset(), tensor.shape, tensor.stride()
    return tensor.detach().new_empty(0).set_(storage, *place)


@required
def view_without_base(tensor: Tensor, shape: tuple[int, ...] | None = None) -> Tensor:
    """Return a differentiable alias that holds no reference to the tensor itself."""
    return torch.ops.aten._unsafe_view(tensor, shape or tensor.shape)


def is_batched(tensor: Tensor) -> bool:
    """Tell whether this is a gradient of ``autograd.grad(is_grads_batched=True)``."""
    return torch._C._functorch.is_legacy_batchedtensor(tensor)


def is_transformed(tensor: Tensor) -> bool:
    """Tell whether this is a wrapper of ``torch.func``."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def after_backward(callback: Callable[[], Any]) -> None:
    """Have autograd call ``callback`` when the running backward ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def next_node_number() -> int:
    """Return the sequence number that this thread's next autograd node will get."""
    return torch._C._autograd._get_sequence_nr()


node_number: Callable[[Any], int] = methodcaller("_sequence_nr")


def running_node() -> Any:
    return torch._C._current_autograd_node()


def running_node_number() -> int:
    """Return the sequence number of the autograd node that is running, or -1 outside backward."""
    node = running_node()
    return -1 if node is None else node._sequence_nr()


@optional("a replayed backward is slower", nullcontext)
def without_view_tracking() -> AbstractContextManager[Any]:
    """In the block, autograd does not track views, which makes them quicker to create."""
    return torch._C._AutoDispatchBelowADInplaceOrView()


@required
def dispatch_keys_kept() -> AbstractContextManager[Any]:
    """Restore this thread's dispatch keys when the block ends."""
    return torch._C._PreserveDispatchKeyGuard()


@optional("calls are slower", attrgetter("apply"))
def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Return a quicker ``function.apply``, which skips unwrapping arguments for ``torch.func``."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def is_python_node(node: Any) -> bool:
    return isinstance(node, torch.autograd.function.BackwardCFunction)


@optional("torch's warning about the streams of gradients may come back on", lambda: True)
def _warns_of_stream_mismatch() -> bool:
    return torch._C._warn_on_accumulate_grad_stream_mismatch()  # type: ignore[attr-defined]


@contextmanager
def _stream_mismatch_warning_off() -> Iterator[None]:
    previous = _warns_of_stream_mismatch()
    try:
        torch.autograd.graph.set_warn_on_accumulate_grad_stream_mismatch(False)
        yield
    finally:
        torch.autograd.graph.set_warn_on_accumulate_grad_stream_mismatch(previous)


no_stream_mismatch_warning = Shared(_stream_mismatch_warning_off).held


def no_stream_mismatch_warning_in_this_backward() -> None:
    """Silence torch's warning about a gradient's stream until the running backward ends.

    If the backward raises, the callback is dropped, and that ends the context too.
    """
    stack = ExitStack()
    stack.enter_context(no_stream_mismatch_warning())
    after_backward(stack.close)


def dense_parts(tensor: Tensor) -> list[Tensor]:
    """Return the dense tensors inside a sparse, nested or subclassed tensor, or else the tensor."""
    if tensor.is_sparse:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.detach().values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.detach().values()]
    if tensor.is_nested:
        return [tensor.detach().values()]
    if hasattr(tensor, "__tensor_flatten__"):
        return [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    return [tensor]


@required
def registered_pytree(kind: type) -> Any:
    """Return the type's entry in torch's pytree registry, or None if it is not registered."""
    return torch.utils._pytree.SUPPORTED_NODES.get(kind)
