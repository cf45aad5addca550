"""Trace a method's step on one problem, and generate the source of the kernels that run it.

A kernel's *memories* are its numbered pointer arguments: state fields, inputs and function results.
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
from ...codegen.loops import CodeBlock, Store
from ...codegen.text import TYPES
from ...core.reasons import Cause
from ..methods.method import Method, State
from ..status import RUNNING
from .elements import Scope
from .lowering import Lowering, NoKernel

MOST_UNKNOWNS = 12  # For a step as straight code.
_MOST_VALUES, _MOST_COPIES, _MOST_MEMORIES = 30_000, 3500, 400
MOST_BYTES_ON_CPU, _MOST_BYTES_A_LANE = 2**20, 2**13
WARP, _BYTES_A_LANE, _MOST_UNROLLED, _MOST_INLINED = 32, 512, 16, 24
_START, _RESULTS = ("x", "lower", "upper"), ("x", "cost", "status", "steps")
WORD = 8

_ENTRY = Template("""#define LANES $lanes
#define NEAR $near
#define UNROLL _Pragma("unroll $unroll")
$prelude
struct Arguments { long long count, steps, is_first; char *scratch, *memory[$memories]; };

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
    """Pack the state's method-only fields into one row. Return their byte offsets and its size."""
    names = [name for name in state._fields if name not in (*_START, *_RESULTS)]
    *starts, end = 0, *accumulate(-(-getattr(state, name).nbytes // WORD) * WORD for name in names)
    return dict(zip(names, starts, strict=True)), end


class Sources(NamedTuple):
    """The generated source of a solver's kernels for one kind of device, with their launch sizes.

    Attributes:
        texts: The stepping kernel and, if the function is compiled in, a kernel that evaluates it.
        work: How many values a step computes.
        scratch: The bytes that a problem needs during a launch. If not 0, it gets a thread block.
    """

    texts: list[str]
    lanes: int
    work: int
    scratch: int = 0


class Memories:
    """Numbers a kernel's arguments, with one problem's example tensor for each."""

    def __init__(
        self,
        method: Method,
        point: Sequence[Tensor],
        inputs: Sequence[Tensor],
        are_own: Sequence[bool],
    ) -> None:
        self.state = state = _copied(method.start(*point))
        self.inputs = [tensor.clone() for tensor in inputs]
        self.tensors, self._are_own = [*state, *self.inputs], [*[True] * len(state), *are_own]
        if len(self.tensors) > _MOST_MEMORIES:
            raise NoKernel(Cause.MANY_INPUTS(_MOST_MEMORIES - len(state)))
        self.number_of = state._fields.index
        self.is_running = f"m{self.number_of('status')}[0] == {RUNNING}"

    def add_results(self, results: Sequence[Tensor]) -> int:
        """Add arguments for the function's results, and return the number of the first."""
        self.tensors += results
        self._are_own += [True] * len(results)
        return len(self.tensors) - len(results)

    def bind(self, lowering: Lowering) -> Lowering:
        for number, tensor in enumerate(self.tensors):
            if tensor.numel():
                lowering.bind(tensor, number)
        return lowering

    def pointers(self, numbers: slice = slice(None)) -> list[str]:
        """Return C++ lines that declare pointers to one problem's part of these arguments."""
        return [
            _pointer(f"m{number}", number, tensor, tensor.nbytes * self._are_own[number])
            for number, tensor in list(enumerate(self.tensors))[numbers]
            if tensor.dtype.to_real() in TYPES
        ]

    def packed_pointers(self, prefix: str) -> list[str]:
        """Return C++ lines that declare pointers to the state's fields, laid out by ``packing``."""
        packed, row = packing(self.state)
        return [
            _pointer(f"{prefix}{number}", number, field, row if name in packed else field.nbytes)
            for number, (name, field) in enumerate(self.state._asdict().items())
        ]

    def text(
        self, body: list[str], blocks: list[CodeBlock], *, for_gpu: bool, **macros: int
    ) -> str:
        """Return a kernel's full source around ``body``, which holds the lines of ``blocks``."""
        calls = sum(block.counts[name] for block in blocks for name in targets.LONG_FUNCTIONS)
        on_gpu = targets.CUDA_WITH_CALLS if calls > _MOST_INLINED else targets.CUDA
        return _ENTRY.substitute(
            macros,
            prelude=on_gpu if for_gpu else targets.CPU,
            memories=len(self.tensors),
            body="\n".join(body),
        ) + (_ON_GPU if for_gpu else _ON_CPU)


def _pointer(name: str, number: int, like: Tensor, step: int) -> str:
    kind = TYPES[like.dtype.to_real()]
    return f"{kind} *{name} = ({kind} *)(given.memory[{number}] + problem * {step});"


def stores_of(lowering: Lowering, tensors: Sequence[Tensor], first: int = 0) -> list[Store]:
    """Return the stores that write traced tensors to the kernel's arguments from ``first`` on."""
    scope, stores = lowering.scope, []
    for number, tensor in enumerate(tensors, first):
        places: Any = range(tensor.numel())
        if tensor.dim() > 1 and tensor.shape[-1] > scope.unrolled:
            places = np.arange(tensor.numel()).reshape(-1, tensor.shape[-1])
        elements = lowering.elements(tensor)
        stores += [Store(number, scope.index(at), scope.evaluate(elements, at)) for at in places]
    return stores


def block_of(stores: Sequence[Store], most_values: int = _MOST_VALUES) -> CodeBlock:
    if (block := CodeBlock(stores)).counts.total() > most_values:
        raise NoKernel(Cause.LONG_KERNEL())
    return block


class Program:
    """Traces a method's step into scalar code, and generates a kernel's source from it.

    ``way(x, *inputs)`` evaluates the user's function inside the kernel. If it is None, the inputs
    are the function's results, and long fields of the state stay in memory.
    """

    def __init__(
        self, method: Method, memories: Memories, way: Callable[..., tuple[Tensor, ...]] | None
    ) -> None:
        self._is_whole, self._memories, state = way is not None, memories, memories.state
        # A factorisation is unrolled, with its damping below the unknowns' rows.
        unrolled = max(MOST_UNKNOWNS, 2 * state.x.shape[1] * self._is_whole)
        lowering, results = memories.bind(Lowering(Scope(unrolled))), []

        def evaluate(x: Tensor) -> tuple[Tensor, ...]:
            if way is None:
                return tuple(memories.inputs)
            lowering.drops_zeros = False
            results.append(tuple(result[None] for result in way(x[0], *memories.inputs)))
            lowering.drops_zeros = True
            return results[-1]

        lowering.drops_zeros = True
        if way is not None:
            start = lowering.trace(lambda: method.start(state.x, state.lower, state.upper))
            self._start = block_of(stores_of(lowering, start))
        stepped = lowering.trace(lambda: method.step(state, evaluate))
        self._step = block_of(stores_of(lowering, stepped))
        if results:
            first = memories.add_results(results[0])
            self._evaluation = block_of(stores_of(lowering, results[0], first))

    def sources(self, *, for_gpu: bool) -> Sources:
        memories, step = self._memories, self._step
        lanes = self._lanes() if for_gpu else targets.CPU_LANES
        if self._bytes(lanes) > _MOST_BYTES_A_LANE if for_gpu else step.bytes > MOST_BYTES_ON_CPU:
            raise NoKernel(Cause.MUCH_MEMORY())
        text = partial(memories.text, blocks=[step], for_gpu=for_gpu, lanes=lanes, near=0)
        if not self._is_whole:
            body = [*memories.pointers(), f"if (!({memories.is_running})) return;", *step.lines()]
            return Sources([text(body, unroll=2)], lanes, step.work)
        # Arrays are registers only in unrolled loops.
        repeated = step.work - step.counts.total()
        is_short = step.longest <= _MOST_UNROLLED * lanes and repeated < _MOST_COPIES * lanes
        stepping = text(self._stepping(), unroll=_MOST_UNROLLED if is_short else 2)
        evaluating = text([*memories.pointers(), *self._evaluation.lines()], unroll=1)
        return Sources([stepping, evaluating], lanes, step.work)

    def _bytes(self, lanes: int) -> int:
        return sum(-(-length // lanes) * dtype.itemsize for length, dtype in self._step.arrays)

    def _lanes(self) -> int:
        """Return how many GPU threads share a problem: the fewest whose arrays fit in registers.

        Each thread repeats the work outside the loops.
        """
        if not self._is_whole or self._step.is_serial:
            return 1 if self._is_whole else WARP
        if self._step.work < 2 * self._step.counts.total():  # Most of it is outside.
            return 1
        longest = self._step.longest
        fits = (
            lanes
            for lanes in (1, 2, 4, 8, 16)
            if self._bytes(lanes) <= _BYTES_A_LANE and longest <= 2 * _MOST_UNROLLED * lanes
        )
        return next(fits, WARP)

    def _stepping(self) -> list[str]:
        """Return the lines that load the state into registers, take steps, and store it again."""
        memories, runs = self._memories, self._memories.is_running
        state, number_of, (packed, _) = memories.state, memories.number_of, packing(memories.state)
        fields = {name: field for name, field in state._asdict().items() if field.numel()}

        def copies(to: str, source: str, names: Iterable[str]) -> list[str]:
            sizes = {number_of(name): fields[name].numel() for name in names if name in fields}
            return [f"copy({to}{n}, {source}{n}, {size});" for n, size in sizes.items()]

        return [
            *memories.pointers(slice(len(state), None)),
            *memories.packed_pointers("g"),
            *(f"{TYPES[f.dtype]} m{number_of(name)}[{f.numel()}];" for name, f in fields.items()),
            *copies("m", "g", _START),
            "if (given.is_first) {",
            *self._start.lines(),
            "} else {",
            *copies("m", "g", [*_RESULTS[1:], *packed]),
            "}",
            f"for (long long step = 0; step < given.steps && ANY({runs}); ++step) {{",
            *self._step.lines(),
            "}",
            "if (!is_writer) return;",
            *copies("g", "m", _RESULTS),
            f"if (!({runs})) return;",
            *copies("g", "m", packed),
        ]


def _copied(state: State) -> State:
    return state._make(tensor.clone(memory_format=torch.contiguous_format) for tensor in state)
