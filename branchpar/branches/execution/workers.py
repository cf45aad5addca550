"""A pool of persistent threads, for branches that fill a launch queue or block the host."""

import contextvars
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from queue import SimpleQueue

import torch

from ...core.per_thread import PerThread
from ...core.placement import is_accelerator, visible_accelerators
from ...core.runtime import streams

Work = Callable[[], None]
_Job = tuple[Work, Sequence[torch.device | None]]  # With the devices that it will use.
_Queue = SimpleQueue[tuple[Work, threading.Event]]

# Idle workers, by the device they last served. Libraries keep handles and plans for each thread.
_idle: dict[torch.device | None, list[_Queue]] = {}
_beside_others = PerThread(False)

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)  # A child has the list, but not the threads.


def is_beside_other_threads() -> bool:
    return _beside_others.value


def run_together(jobs: Sequence[_Job], cancel: Work) -> None:
    """Run the first job on this thread and the others on worker threads, and wait for all."""
    (own_work, _), *others = jobs
    enter = _capture_thread_state()

    def carried(work: Work, devices: Sequence[torch.device | None]) -> Work:
        def run() -> None:
            with enter():
                for device in filter(is_accelerator, set(devices)):
                    with streams.on_device(device):  # type: ignore[arg-type]
                        torch.accelerator.current_stream().query()  # Sets this thread's context.
                work()

        context = contextvars.copy_context()
        return lambda: context.run(run)

    endings: list[threading.Event] = []
    try:
        endings.extend(_submit(carried(work, devices), devices[0]) for work, devices in others)
        with _beside_others.set_to(True):
            own_work()
        for ending in endings:
            ending.wait()
    except BaseException:
        # After Ctrl-C, no branch may go on changing the model. A second one stops the wait.
        cancel()
        for ending in endings:
            ending.wait()
        raise


def _submit(work: Work, device: torch.device | None) -> threading.Event:
    # A busy worker is never waited for, so nested calls cannot deadlock.
    idle = _idle.setdefault(device, [])
    try:
        queue = idle.pop()
    except IndexError:
        queue = SimpleQueue()
        threading.Thread(target=_serve, args=(queue, idle), name="branchpar", daemon=True).start()
    ending = threading.Event()
    queue.put((work, ending))
    return ending


def _serve(queue: _Queue, idle: list[_Queue]) -> None:
    _beside_others.value = True
    while True:
        work, ending = queue.get()
        try:
            work()
            del work  # It holds the call's tensors.
            idle.append(queue)
        finally:
            ending.set()


def _capture_thread_state() -> Callable[[], ExitStack]:
    """Return a function that gives another thread this one's modes, device and streams."""
    grad, inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    thread_count, pool = torch.get_num_threads(), streams.current_stream_pool()
    accelerators = visible_accelerators()
    autocasts = [
        (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
        for kind in {"cpu", *(device.type for device in accelerators)}
    ]
    backward_threads = torch.autograd.is_multithreading_enabled()
    cache = torch.is_autocast_cache_enabled()
    device_index, current = None, []
    if accelerators and torch.get_device_module(accelerators[0]).is_initialized():
        device_index = torch.accelerator.current_device_index()
        current = [s for s in map(torch.accelerator.current_stream, accelerators) if s.stream_id]

    def enter() -> ExitStack:
        if torch.get_num_threads() != thread_count:
            torch.set_num_threads(thread_count)
        stack = ExitStack()
        stack.enter_context(torch.inference_mode(inference))
        stack.enter_context(torch.set_grad_enabled(grad))
        stack.enter_context(torch.autograd.set_multithreading_enabled(backward_threads))
        torch.set_autocast_cache_enabled(cache)
        for kind, dtype, enabled in autocasts:
            torch.set_autocast_dtype(kind, dtype)
            if enabled:
                stack.enter_context(torch.autocast(kind, dtype, cache_enabled=cache))
        stack.enter_context(streams.on_streams(*current))
        stack.enter_context(torch.accelerator.device_index(device_index))
        stack.enter_context(streams.using_pool(pool))
        return stack

    return enter
