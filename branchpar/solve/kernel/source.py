"""Trace a method's step on one problem, and write the source of the kernels that take it.

A kernel's memories are numbered: the fields of the state, the inputs, and the function's results.
"""

from collections.abc import Callable, Sequence
from string import Template
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...codegen import targets
from ...codegen.loops import Block, Store
from ...codegen.text import TYPES
from ...reasons import Cause
from ..methods.method import Method, State
from ..status import RUNNING
from .lowering import Lowering, NoKernel

MOST_UNKNOWNS = 12
_MOST_VALUES, _MOST_MEMORIES = 30_000, 400
_MOST_BYTES_ON_CPU, _MOST_BYTES_A_LANE = 2**18, 2**13
_WARP, _REGISTERS, _MOST_UNROLLED, _MOST_INLINED = 32, 112, 16, 24
_GIVEN, _RESULTS = ("x", "lower", "upper"), ("x", "cost", "status", "steps")

_ENTRY = Template("""#define LANES $lanes
#define UNROLL _Pragma("unroll $unroll")
$prelude
struct Arguments { long long count, steps, is_first; char *memory[$memories]; };

template <class T> INLINE void copy(T *to, const T *from, int size) {
  for (int i = 0; i < size; ++i) to[i] = from[i];
}

// Unless it is static, the loader makes all kernels share its tables.
static INLINE void solve(const Arguments &given, long long problem, int lane, bool is_writer) {
$body
}
""")
_ON_CPU = """
extern "C" void run(const Arguments *given, long long *next) {
  const long long taken = given->count > 1024 ? 16 : 1;
  for (long long first; (first = __atomic_fetch_add(next, taken, __ATOMIC_RELAXED)) < given->count;)
    for (long long problem = first; problem < first + taken && problem < given->count; ++problem)
      solve(*given, problem, 0, true);
}
"""
# All threads of a warp take part in its sums. Those beyond the last problem repeat that one.
_ON_GPU = """
extern "C" __global__ void run(const Arguments given) {
  const long long problem = (blockIdx.x * (long long)blockDim.x + threadIdx.x) / LANES;
  const int lane = threadIdx.x % LANES;
  if (problem - threadIdx.x % 32 / LANES >= given.count) return;
  const bool is_real = problem < given.count;
  solve(given, is_real ? problem : given.count - 1, lane, is_real && !lane);
}
"""


class Sources(NamedTuple):
    """``texts`` take steps and, if the function is inside, evaluate it. ``work`` is of one step."""

    texts: list[str]
    lanes: int
    work: int


class Program:
    """The scalar code of a method. With ``way``, the function is part of it.

    Without, the inputs are the function's results, and long fields of the state stay in memory.
    """

    def __init__(
        self,
        method: Method,
        point: Sequence[Tensor],
        inputs: Sequence[Tensor],
        are_own: Sequence[bool],
        way: Callable[..., tuple[Tensor, ...]] | None,
    ) -> None:
        self._is_whole = way is not None
        self._lowering = lowering = Lowering(
            max(MOST_UNKNOWNS, 2 * point[0].shape[1] * self._is_whole)
        )
        self._state = state = _copied(method.start(*point))
        self._tensors = [*state, *(tensor.clone() for tensor in inputs)]
        self._are_own = [*[True] * len(state), *are_own]
        if len(self._tensors) > _MOST_MEMORIES:
            raise NoKernel(Cause.MANY_INPUTS(_MOST_MEMORIES - len(state)))
        for number, tensor in enumerate(self._tensors):
            if tensor.numel():
                lowering.bind(tensor, number)
        inputs, found = self._tensors[len(state) :], []

        def evaluate(x: Tensor) -> tuple[Tensor, ...]:
            if way is None:
                return tuple(inputs)
            lowering.drops_zeros = False
            found.append(tuple(own[None] for own in way(x[0], *inputs)))
            lowering.drops_zeros = True
            return found[-1]

        lowering.drops_zeros = True
        self._start = self._block(
            lowering.trace(lambda: method.start(state.x, state.lower, state.upper))
        )
        self._step = self._block(lowering.trace(lambda: method.step(state, evaluate)))
        if found:
            self._evaluation = self._block(found[0], len(self._tensors))
            self._tensors += found[0]
            self._are_own += [True] * len(found[0])

    def _block(self, tensors: Sequence[Tensor], first: int = 0) -> Block:
        scope, stores = self._lowering.scope, []
        for number, tensor in enumerate(tensors, first):
            places: Any = range(tensor.numel())
            if self._is_long(tensor):
                places = np.arange(tensor.numel()).reshape(-1, tensor.shape[-1])
            elements = self._lowering.elements(tensor)
            stores += [
                Store(number, scope.index(own), scope.evaluate(elements, own)) for own in places
            ]
        block = Block(stores)
        if block.counts.total() > _MOST_VALUES:
            raise NoKernel(Cause.LONG_KERNEL())
        return block

    def _is_long(self, tensor: Tensor) -> bool:
        return tensor.dim() > 1 and tensor.shape[-1] > self._lowering.scope.unrolled

    def sources(self, *, for_gpu: bool) -> Sources:
        lanes = self._lanes() if for_gpu else targets.CPU_LANES
        if self._bytes(lanes if for_gpu else 1) > (
            _MOST_BYTES_A_LANE if for_gpu else _MOST_BYTES_ON_CPU
        ):
            raise NoKernel(Cause.MUCH_MEMORY())
        bodies = [self._stepping(for_gpu)]
        if self._is_whole:
            bodies.append([*self._pointers("m"), *self._evaluation.lines()])
        # Arrays are registers only in unrolled loops.
        unrolls = self._is_whole and self._bytes(lanes) <= 8 * _REGISTERS
        unrolls = unrolls and self._step.work < _MOST_VALUES * lanes
        is_long = sum(self._step.counts[name] for name in targets.LONG_FUNCTIONS) > _MOST_INLINED
        on_gpu = targets.CUDA_WITH_CALLS if is_long else targets.CUDA
        entry = {
            "lanes": lanes,
            "prelude": on_gpu if for_gpu else targets.CPU,
            "memories": len(self._tensors),
        }
        texts = [
            _ENTRY.substitute(
                entry, body="\n".join(body), unroll=_MOST_UNROLLED if unrolls and not index else 1
            )
            + (_ON_GPU if for_gpu else _ON_CPU)
            for index, body in enumerate(bodies)
        ]
        return Sources(texts, lanes, self._step.work)

    def _bytes(self, lanes: int) -> int:
        return sum(-(-length // lanes) * dtype.itemsize for length, dtype in self._step.arrays)

    def _lanes(self) -> int:
        """Each lane repeats the work outside the loops, so take the fewest whose arrays fit."""
        if not self._is_whole or self._step.is_serial:
            return 1 if self._is_whole else _WARP
        if self._step.work < 2 * self._step.counts.total():  # Most of it is outside.
            return 1
        longest = self._step.longest
        fits = (
            lanes
            for lanes in (1, 2, 4, 8, 16)
            if self._bytes(lanes) <= 4 * _REGISTERS and longest <= _MOST_UNROLLED * lanes
        )
        return next(fits, _WARP)

    def _pointers(self, letter: str) -> list[str]:
        """A field of the state is called ``letter``, and anything else ``m``."""
        lines = []
        for number, (tensor, is_own) in enumerate(zip(self._tensors, self._are_own, strict=True)):
            if tensor.dtype.to_real() in TYPES:
                kind, step = TYPES[tensor.dtype.to_real()], tensor.nbytes * is_own
                name = f"{letter if number < len(self._state) else 'm'}{number}"
                lines.append(
                    f"{kind} *{name} = ({kind} *)(given.memory[{number}] + problem * {step});"
                )
        return lines

    def _stepping(self, for_gpu: bool) -> list[str]:
        lines, names = self._pointers("g"), self._state._fields
        sizes = {}
        for number, tensor in enumerate(self._state):
            kind = TYPES[tensor.dtype]
            if self._is_long(tensor):
                lines.append(f"{kind} *m{number} = g{number};")
            elif tensor.numel():
                lines.append(f"{kind} m{number}[{tensor.numel()}];")
                sizes[number] = tensor.numel()

        def copies(to: str, source: str, wanted: Callable[[str], bool]) -> list[str]:
            chosen = [(n, size) for n, size in sizes.items() if wanted(names[n])]
            return [f"copy({to}{n}, {source}{n}, {size});" for n, size in chosen]

        runs = f"m{names.index('status')}[0] == {RUNNING}"
        return [
            *lines,
            *copies("m", "g", lambda name: name in _GIVEN),
            "if (given.is_first) {",
            *(self._start.lines() if self._is_whole else ()),
            "} else {",
            *copies("m", "g", lambda name: name not in _GIVEN),
            "}",
            f"for (long long step = 0; step < given.steps && ANY({runs}); ++step) {{",
            *self._step.lines(),
            "}",
            *["__syncwarp();"] * (for_gpu and not self._is_whole),
            "if (!is_writer) return;",
            *copies("g", "m", lambda name: name in _RESULTS),
            f"if (!({runs})) return;",
            *copies("g", "m", lambda name: name not in (*_GIVEN, *_RESULTS)),
        ]


def _copied(state: State) -> State:
    return state._make(tensor.clone(memory_format=torch.contiguous_format) for tensor in state)
