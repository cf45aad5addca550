"""Trace a method's step on one problem, and write the source of the kernels that take it.

A kernel's memories are numbered: the fields of the state, the inputs, and the function's results.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import accumulate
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
from .elements import Scope
from .lowering import Lowering, NoKernel

MOST_UNKNOWNS = 12
# The unknowns of least squares, whose wide factorisations are loops there.
MOST_COLUMNS_ON_CPU = 40
_MOST_VALUES, _MOST_COPIES, _MOST_MEMORIES = 30_000, 3500, 400
_MOST_BYTES_ON_CPU, _MOST_BYTES_A_LANE = 2**20, 2**13
_WARP, _BYTES_A_LANE, _MOST_UNROLLED, _MOST_INLINED = 32, 512, 16, 24
_GIVEN, _RESULTS = ("x", "lower", "upper"), ("x", "cost", "status", "steps")
WORD = 8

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


def packing(state: State) -> tuple[dict[str, int], int]:
    """Return where a row of memory has the fields that only the method reads, and its bytes."""
    names = [name for name in state._fields if name not in (*_GIVEN, *_RESULTS)]
    *starts, end = 0, *accumulate(-(-getattr(state, name).nbytes // WORD) * WORD for name in names)
    return dict(zip(names, starts, strict=True)), end


class Sources(NamedTuple):
    """``texts`` take steps and, if the function is inside, evaluate it. ``work`` is of one step."""

    texts: list[str]
    lanes: int
    work: int


class Program:
    """The scalar code of a method. With ``way``, the function is part of it.

    Without, the inputs are the function's results, and long fields of the state stay in memory.
    With many unknowns, the first argument of ``way`` is ``Lowering.jacobian``.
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
        # A narrow factorisation is unrolled, with its damping below the unknowns' rows.
        width = point[0].shape[1] * self._is_whole
        is_wide = width > MOST_UNKNOWNS
        scope = Scope(width + 1 if is_wide else max(MOST_UNKNOWNS, 2 * width), keeps_parts=is_wide)
        self._lowering = lowering = Lowering(scope)
        way = partial(way, lowering.jacobian) if way and is_wide else way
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
        if way is not None:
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
        if block.counts.total() > _MOST_VALUES * (1 + self._lowering.scope.keeps_parts):
            raise NoKernel(Cause.LONG_KERNEL())
        return block

    def _is_long(self, tensor: Tensor) -> bool:
        return tensor.dim() > 1 and tensor.shape[-1] > self._lowering.scope.unrolled

    def sources(self, *, for_gpu: bool) -> Sources:
        if for_gpu and self._step.counts["qr"]:
            raise NoKernel(Cause.NO_SCALAR_FORM("a QR factorisation", ""))
        lanes = self._lanes() if for_gpu else targets.CPU_LANES
        if self._bytes(lanes if for_gpu else 1) > (
            _MOST_BYTES_A_LANE if for_gpu else _MOST_BYTES_ON_CPU
        ):
            raise NoKernel(Cause.MUCH_MEMORY())
        if self._is_whole:
            bodies = [self._stepping(), [*self._pointers(), *self._evaluation.lines()]]
        else:
            bodies = [[*self._pointers(), f"if (!({self._runs})) return;", *self._step.lines()]]
        # Arrays are registers only in unrolled loops.
        repeated = self._step.work - self._step.counts.total()
        is_short = self._step.longest <= _MOST_UNROLLED * lanes and repeated < _MOST_COPIES * lanes
        unrolls = _MOST_UNROLLED if self._is_whole and is_short else 2
        is_long = sum(self._step.counts[name] for name in targets.LONG_FUNCTIONS) > _MOST_INLINED
        on_gpu = targets.CUDA_WITH_CALLS if is_long else targets.CUDA
        entry = {
            "lanes": lanes,
            "prelude": on_gpu if for_gpu else targets.CPU,
            "memories": len(self._tensors),
        }
        texts = [
            _ENTRY.substitute(entry, body="\n".join(body), unroll=1 if index else unrolls)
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
            if self._bytes(lanes) <= _BYTES_A_LANE and longest <= 2 * _MOST_UNROLLED * lanes
        )
        return next(fits, _WARP)

    @property
    def _runs(self) -> str:
        return f"m{self._state._fields.index('status')}[0] == {RUNNING}"

    def _pointer(self, name: str, number: int, step: int) -> str:
        kind = TYPES[self._tensors[number].dtype.to_real()]
        return f"{kind} *{name} = ({kind} *)(given.memory[{number}] + problem * {step});"

    def _pointers(self, first: int = 0) -> list[str]:
        return [
            self._pointer(f"m{number}", number, tensor.nbytes * self._are_own[number])
            for number, tensor in enumerate(self._tensors[first:], first)
            if tensor.dtype.to_real() in TYPES
        ]

    def _stepping(self) -> list[str]:
        """The state is copied to local arrays, which become registers."""
        fields = {name: own for name, own in self._state._asdict().items() if own.numel()}
        numbers, (packed, row) = self._state._fields.index, packing(self._state)
        lines = self._pointers(len(self._state))
        for name, tensor in fields.items():
            number = numbers(name)
            lines.append(
                self._pointer(f"g{number}", number, row if name in packed else tensor.nbytes)
            )
            lines.append(f"{TYPES[tensor.dtype]} m{number}[{tensor.numel()}];")

        def copies(to: str, source: str, names: Iterable[str]) -> list[str]:
            sizes = {numbers(name): fields[name].numel() for name in names if name in fields}
            return [f"copy({to}{n}, {source}{n}, {size});" for n, size in sizes.items()]

        return [
            *lines,
            *copies("m", "g", _GIVEN),
            "if (given.is_first) {",
            *self._start.lines(),
            "} else {",
            *copies("m", "g", [*_RESULTS[1:], *packed]),
            "}",
            f"for (long long step = 0; step < given.steps && ANY({self._runs}); ++step) {{",
            *self._step.lines(),
            "}",
            "if (!is_writer) return;",
            *copies("g", "m", _RESULTS),
            f"if (!({self._runs})) return;",
            *copies("g", "m", packed),
        ]


def _copied(state: State) -> State:
    return state._make(tensor.clone(memory_format=torch.contiguous_format) for tensor in state)
