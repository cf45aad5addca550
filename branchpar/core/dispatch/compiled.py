"""Trace a call that has ``torch.compile``d code in it, without changing what that code does.

Inductor launches its kernels past the dispatcher, so each of its graphs is shown to a tracer as one
operation. Dynamo's guards would notice the tracing and compile again, so it is hidden from them.
"""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from .. import internals
from ..per_thread import PerThread, Shared
from ..runtime.observation import current_observer
from ..state.kinds import is_users_module
from .modes import Tracer, WarmUpTracer
from .ops import UNTRACED_READS, Op, OpInfo, tensors_among

_UNSEEN = OpInfo("compiled code", written=["inputs"], is_opaque=True)
_infos = WeakIdKeyDictionary()  # By graph, what ``CompiledOp.learn`` has found.
_hidden: PerThread[ExitStack | None] = PerThread(None)
# Whether the user has autocast's cache on, while a traced call runs without it.
users_autocast_cache = PerThread(False)
_is_compiling = PerThread(False)
_is_said_to_capture: PerThread[bool | None] = PerThread(None)


class CompiledOp(Op):
    """One call of a graph that Inductor has compiled, forward or backward."""

    __slots__ = ("_inputs", "_original", "_written", "replays_graphs")

    def __init__(self, original: Callable[..., Any], graph: Any, inputs: list[Any]) -> None:
        """Take the caller's own list of inputs, which the graph empties to free them."""
        self._original, self.operator, self._inputs = original, graph, inputs
        written, self.replays_graphs = internals.compiled_graph_effects(graph)
        self._written = [inputs[index] for index in written]
        if self.replays_graphs:  # It raises if an activation outlives its call.
            inputs = [*self._written, *(x for x in inputs if isinstance(x, nn.Parameter))]
        self.args, self.kwargs = tuple(inputs), {}
        self.info = _infos.get(graph, _UNSEEN)
        self.name = self.label = self.info.name
        self.named, self.tensors = {"inputs": self.args}, tensors_among(inputs)

    def run(self) -> Any:
        return _run_graph(self._original, self.operator, self._inputs)

    def with_tensors(self, replace: Callable[[Tensor], Tensor]) -> "CompiledOp":
        inputs = [replace(x) if isinstance(x, Tensor) else x for x in self._inputs]
        return CompiledOp(self._original, self.operator, inputs)

    @property
    def written(self) -> list[tuple[str, Tensor]]:
        return [("inputs", tensor) for tensor in self._written]

    def learn(self, inside: Sequence[OpInfo]) -> None:
        """Remember the operations that the graph has left to torch, for its later calls."""
        is_unknown = len(self.accelerators) != 1 or any(x.has_unknown_effects for x in inside)
        products = sum(info.products for info in inside)
        _infos[self.operator] = _UNSEEN._replace(has_unknown_effects=is_unknown, products=products)


def _run_graph(original: Callable[..., Any], graph: Any, inputs: list[Any]) -> Any:
    """Hand a graph to the innermost tracer that takes it whole, or run it if there is none."""
    modes = internals.dispatch_modes()
    tracers = [mode for mode in modes if isinstance(mode, Tracer) and not mode.sees_inside]
    if not tracers:
        return original(graph, inputs)
    with internals.without_modes(tracers[-1:]), internals.without_function_modes():
        return tracers[-1].listener(CompiledOp(original, graph, inputs))


def _switch_dynamo(original: Callable[[Any], Any], callback: Any) -> Any:
    """Hide the tracing while Dynamo is on for this thread, which a callback of None ends."""
    if _is_compiling.value:  # Dynamo checks that its settings stay as they were when it began.
        return original(callback)
    if callback is None:
        _stop_hiding()
    elif _hidden.value is None:
        _hidden.value = stack = ExitStack()
        if users_autocast_cache.value and not torch.is_autocast_cache_enabled():
            stack.callback(torch.clear_autocast_cache)
            stack.callback(torch.set_autocast_cache_enabled, False)
            torch.set_autocast_cache_enabled(True)
        if tracers := [x for x in internals.function_modes() if isinstance(x, WarmUpTracer)]:
            stack.enter_context(internals.without_modes(tracers))
            stack.enter_context(internals.profiling(partial(_report_read, tracers)))
    return original(callback)


def _stop_hiding() -> None:
    stack, _hidden.value = _hidden.value, None
    if stack is not None:
        stack.close()


def _report_read(tracers: list[WarmUpTracer], _: FrameType, event: str, method: Any) -> None:
    """Tell hidden tracers of a call such as ``tolist`` in code that Dynamo has left as it is."""
    is_read = event == "c_call" and method.__name__ in UNTRACED_READS
    if is_read and isinstance(method.__self__, Tensor):
        for tracer in tracers:
            tracer.listener(_named(method.__name__), (method.__self__,), {})


def _named(name: str) -> Callable[..., None]:
    def stand_in(*_: Any) -> None:
        """Do nothing, since the real call is under way."""

    stand_in.__name__ = name
    return stand_in


@contextmanager
def _compiling(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Iterator[None]:
    """Keep a compilation out of a capture, and its fake tensors and trials from the tracers."""
    if (observer := current_observer()) is not None:
        observer.before_compiling()
    tracers = [mode for mode in internals.dispatch_modes() if isinstance(mode, Tracer)]
    with (
        _is_compiling.set_to(True),
        internals.without_modes(tracers),
        _without_profiler_hook(),
        original(*args, **kwargs),
    ):
        yield


@contextmanager
def _without_profiler_hook() -> Iterator[None]:
    """Pause the watch of Python calls, which would learn the compiler's modules, and slow it."""
    hook = sys.getprofile()
    try:
        if isinstance(hook, FunctionType):
            sys.setprofile(None)
        yield
    finally:
        if isinstance(hook, FunctionType):
            sys.setprofile(hook)


def _is_capturing(original: Callable[[], bool]) -> bool:
    asker = sys._getframe(3).f_globals.get("__name__")  # It has called torch's public function.
    answer = _is_said_to_capture.value
    return answer if answer is not None and is_users_module(asker) else original()


@contextmanager
def _wrapped(
    find: Callable[[], list[tuple[Any, str]]], wrappers: Iterable[Callable[..., Any]]
) -> Iterator[None]:
    """In the block, call ``wrapper(original, ...)`` in place of each function that is found."""

    def wrap(wrapper: Callable[..., Any], original: Any) -> Callable[..., Any]:
        return internals.hidden_from_compiler(lambda *a, **k: wrapper(original, *a, **k))

    with ExitStack() as stack:
        for (owner, name), wrapper in zip(find(), wrappers, strict=False):
            stack.callback(setattr, owner, name, original := getattr(owner, name))
            setattr(owner, name, wrap(wrapper, original))
        yield


# Torch has no hooks for these. On a thread that is not traced, each wrapper only passes a call on.
_WRAPPERS = _run_graph, _switch_dynamo, _compiling
_compiler = Shared(partial(_wrapped, internals.compiler_entry_points, _WRAPPERS))
_queries = Shared(partial(_wrapped, internals.capture_queries, [_is_capturing]))


@contextmanager
def following_compiled_code() -> Iterator[None]:
    """Wrap the compiler's functions for the block, so that tracers see its graphs as operations.

    Enter it inside the tracers' modes.
    """
    _stop_hiding()
    try:
        with _compiler.held():
            yield
    finally:
        _stop_hiding()  # The block may itself be part of code for which Dynamo is on.


@contextmanager
def saying_captured(answer: bool) -> Iterator[None]:
    """Give this answer when the user's code asks whether it is being captured, to set its path."""
    with _queries.held(), _is_said_to_capture.set_to(answer):
        yield
