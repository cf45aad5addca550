"""Replay the collectives of ``DistributedDataParallel`` between a step's graphs.

A replay makes the collectives of an eager call, with the same contents and in the same order. So
the ranks need not agree on which of them replay.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from ...core import internals
from ...core.reasons import Cause, FallbackReason
from ...core.state.reads import unwatched
from ..graphs.graph import copy_into
from ..graphs.recording import Recording
from ..trace.observer import Observer
from .discovery import intercepted
from .homes import gradient_of

_FLAGS = "require_backward_grad_sync", "require_forward_param_sync"
# These are in the key of a call, or follow from what is guarded.
UNGUARDED = {DistributedDataParallel: frozenset({*_FLAGS, *internals.WORKING_STATE})}
_Flags = list[tuple[DistributedDataParallel, str, bool]]


class Replicas:
    """Holds a step's ``DistributedDataParallel`` modules, and what the running call has exchanged.

    Attributes:
        done: The results of the call's collectives so far, each with its module if it is a
            reduction. A call that is undone and made again takes them from here, since the other
            ranks make each collective once.
    """

    def __init__(self) -> None:
        self.modules: list[DistributedDataParallel] = []
        self.buckets = WeakKeyDictionary[DistributedDataParallel, list[internals.Bucket]]()
        self.done: list[tuple[Any, list[Tensor]]] = []

    def find_among(self, modules: Sequence[Any]) -> None:
        self.modules = [module for module in modules if isinstance(module, DistributedDataParallel)]

    def flags(self) -> _Flags:
        return [(module, name, getattr(module, name)) for module in self.modules for name in _FLAGS]

    def state(self) -> Hashable:
        """Return a key for what decides which collectives a call makes."""
        at_rest = map(internals.is_reducer_at_rest, self.modules)
        return *self.flags(), *at_rest, *map(internals.replica_settings, self.modules)


def set_flags(flags: _Flags) -> None:
    for module, name, value in flags:
        if getattr(module, name) != value:  # Any write would make the next check of guards slow.
            setattr(module, name, value)


class ReplicaWatch:
    """Steps into the forward and the backward of a step's replicas, for one run of its code.

    A capture leaves their reducers idle, and puts the reduction after the backward. An eager call
    uses the real reducers, except for a reduction that is done already.

    Attributes:
        may_be_undone: Whether a call may be made again after one of its collectives.
    """

    def __init__(self, replicas: Replicas, recording: Recording | None = None) -> None:
        self._replicas, self._recording = replicas, recording
        self._observer: Observer | None = None
        self._count = 0  # Of the collectives so far.
        self._awaited: dict[DistributedDataParallel, set[Tensor]] = {}
        self.may_be_undone = [recording is not None]
        self._at_rest = list(filter(internals.is_reducer_at_rest, replicas.modules))
        for module in self._at_rest if recording else ():
            if module not in replicas.buckets and not internals.unusual_option(module, True):
                replicas.buckets[module] = internals.new_buckets(module)

    @contextmanager
    def active(self, observer: Observer | None = None) -> Iterator[None]:
        self._observer, parts = observer, (self._before, self._after, self._send_buffers)
        with ExitStack() as stack:
            for module in self._replicas.modules:
                for name, part in zip(internals.FORWARD_PARTS, parts, strict=True):
                    if hasattr(module, name):
                        stack.enter_context(intercepted(module, name, part))
                hook = internals.OwnHook(self._on_gradient, module)
                for parameter in (p for p in module.parameters() if p.requires_grad):
                    stack.enter_context(parameter.register_post_accumulate_grad_hook(hook))
            yield
        if self._awaited:
            self._refuse(Cause.DATA_PARALLEL("has a parameter that gets no gradient"))

    def notice_use(self, module: DistributedDataParallel) -> None:
        if self._recording and module not in self._replicas.modules:
            self._refuse(Cause.DATA_PARALLEL("is used on some calls only"))

    def _refuse(self, reason: FallbackReason) -> None:
        if self._observer is not None:
            self._observer.refuse(reason)

    def _takes_over(self, module: DistributedDataParallel) -> bool:
        """Tell whether this forward calls for a reduction that its reducer must not make."""
        is_done = any(owner is module for owner, _ in self._replicas.done[self._count :])
        is_due = torch.is_grad_enabled() and module.require_backward_grad_sync
        return is_due and (self._recording is not None or is_done)

    def _before(self, module: Any, real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if option := internals.unusual_option(module, torch.is_grad_enabled()):
            self._refuse(Cause.DATA_PARALLEL(option))
        elif torch.is_grad_enabled() and module not in self._at_rest:
            self._refuse(Cause.BUSY_REDUCER())
        # Its stream for uploads would be no part of a capture.
        uses_side_stream = module.use_side_stream_for_tensor_copies
        module.use_side_stream_for_tensor_copies = uses_side_stream and not self._recording
        try:
            with module.no_sync() if self._takes_over(module) else nullcontext():
                return real(*args, **kwargs)
        finally:
            module.use_side_stream_for_tensor_copies = uses_side_stream

    def _after(self, module: Any, real: Callable[..., Any], output: Any) -> Any:
        if not self._takes_over(module):
            return real(output)
        with module.no_sync():
            output = real(output)
        module.require_forward_param_sync = True
        parameters = {p for bucket in self._replicas.buckets[module] for p in bucket.parameters}
        if self._awaited.setdefault(module, parameters) != parameters:
            self._refuse(Cause.DATA_PARALLEL("has a parameter that gets no gradient"))
        return output

    def _send_buffers(self, module: Any, real: Callable[[], None]) -> None:
        if internals.unusual_option(module, False):
            return real()
        groups = [[buffer.data for buffer in group] for group in internals.buffer_groups(module)]
        flats = [torch.cat([buffer.flatten() for buffer in group]) for group in groups]
        self._exchange(None, flats, partial(_broadcast, module.process_group, flats))
        for group, flat in zip(groups, flats, strict=True):
            parts = flat.split([buffer.numel() for buffer in group])
            copy_into(group, list(map(Tensor.view_as, parts, group)))

    def _on_gradient(self, module: DistributedDataParallel, parameter: Tensor) -> None:
        if (awaited := self._awaited.get(module)) is None:
            if self._observer is not None and self._recording is None:
                # The reducer works next, and at the end of backward. A capture has none of that.
                internals.leave_dispatch_modes()
                internals.after_backward(internals.leave_dispatch_modes)
        elif parameter in awaited:
            awaited.remove(parameter)
            if not awaited:
                internals.after_backward(partial(self._reduce, module))
        elif any(parameter in set(bucket.parameters) for bucket in self._replicas.buckets[module]):
            self._refuse(Cause.DATA_PARALLEL("has a parameter that gets several gradients"))

    @torch.no_grad()
    def _reduce(self, module: DistributedDataParallel) -> None:
        del self._awaited[module]
        recording, buckets = self._recording, self._replicas.buckets[module]
        if recording and internals.running_node() is not None:  # No graph can end there.
            self._refuse(Cause.DATA_PARALLEL("gets its last gradient in a reentrant checkpoint"))
        if recording and self._observer and module.gradient_as_bucket_view:
            self._observer.sign("a reduction", None)  # Eager calls go on with other tensors.
        scheduling = recording.scheduling if recording else nullcontext
        gradients = [list(map(gradient_of, bucket.parameters)) for bucket in buckets]
        share = None if internals.hook_takes_mean(module) else 1 / module.process_group.size()
        with internals.without_dispatch_modes(), scheduling():
            for bucket, own in zip(buckets, gradients, strict=True):
                copy_into(bucket.views, own)
                if share is not None:
                    bucket.flat.mul_(share)
            reduce = partial(_all_reduce, internals.bucket_reducer(module), buckets)
            self._exchange(module, [bucket.flat for bucket in buckets], reduce)
            for bucket, own in zip(buckets, gradients, strict=True):
                copy_into(own, bucket.views)

    def _exchange(self, owner: Any, flats: list[Tensor], collective: Callable[[], None]) -> None:
        done, number, keeps = self._replicas.done, self._count, self.may_be_undone
        self._count += 1

        def exchange() -> None:
            if number < len(done):
                return copy_into(flats, done[number][1])
            with torch.inference_mode(False), torch.no_grad():  # Other threads write the results.
                collective()
            if keeps[0]:
                done.append((owner, list(map(Tensor.clone, flats))))

        with internals.without_dispatch_modes(), unwatched():
            self._recording.add_action(exchange) if self._recording else exchange()


def _broadcast(group: Any, flats: list[Tensor]) -> None:
    for work in [torch.distributed.broadcast(flat, None, group, True, 0) for flat in flats]:
        work.wait()


def _all_reduce(start: Callable[[Any], Any], buckets: list[internals.Bucket]) -> None:
    futures = [start(bucket.handle) for bucket in buckets]
    for bucket, future in zip(buckets, futures, strict=True):
        result = future.wait()
        if (result := result[0] if isinstance(result, list) else result) is not bucket.flat:
            bucket.flat.copy_(result)
