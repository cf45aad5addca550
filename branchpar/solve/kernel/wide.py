"""Generate the kernels of least squares with too many unknowns to unroll.

A step is two blocks of code. The first writes the Jacobian and the residual to an array, and the
second is the method's update, in loops over the unknowns. On a GPU a problem has a block of
threads, with one for each column of a factorisation, and its state stays in memory.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from torch import Tensor

from ...codegen.loops import CodeBlock, Store
from ...codegen.targets import CPU_LANES
from ...codegen.text import TYPES
from ...core.reasons import Cause
from ..methods.levenberg import Levenberg
from ..methods.triangular import for_a_kernel
from .elements import Scope
from .lowering import MOST_ELEMENTS, Lowering, NoKernel
from .source import MOST_BYTES_ON_CPU, MOST_UNKNOWNS, WARP, Memories, Sources, block_of, stores_of

# Each column of the Jacobian is an expression of its own. On the CPU, LAPACK is quicker beyond.
MOST_COLUMNS = 64
MOST_COLUMNS_OF_AN_UPDATE = 255  # On a GPU, where 256 threads can have all the registers they need.
_MOST_VALUES = 60_000
# Bytes of shared memory. More would take the cache from registers that the function has spilled.
_NEAR_A_WARP, _MOST_NEAR = 6 * 2**10, 40 * 2**10


class WideProgram:
    """Traces a Levenberg-Marquardt step into loops over the unknowns, and generates kernel source.

    ``way(lowering.jacobian, x, *inputs)`` evaluates the user's function inside the kernel. If it is
    None, the kernel's input is the Jacobian and the residual.
    """

    def __init__(
        self, method: Levenberg, memories: Memories, way: Callable[..., tuple[Tensor, ...]] | None
    ) -> None:
        self._memories, state = memories, memories.state
        self._columns, self._evaluation = state.x.shape[1] + 1, None
        if way is not None:
            lowering = memories.bind(Lowering(Scope(self._columns, has_arrays=True)))
            (rows,) = lowering.trace(
                partial(way, lowering.jacobian, state.trial[0], *memories.inputs)
            )
            stores = stores_of(lowering, [rows], len(memories.tensors))
            self._evaluation = block_of(stores, _MOST_VALUES)
            memories.add_results([rows.contiguous()[None]])
        self._rows = memories.tensors[-1]
        scope = Scope(MOST_UNKNOWNS, has_arrays=True, most_nested=MOST_ELEMENTS)
        lowering = memories.bind(Lowering(scope, factorises=True))
        lowering.drops_zeros = True
        self._start = self._block(lowering, lambda: method.start(state.x, state.lower, state.upper))
        with for_a_kernel.set_to(True):
            self._update = self._block(
                lowering, partial(method.step, state, lambda _: (self._rows,))
            )

    def _block(self, lowering: Lowering, new_state: Callable[[], tuple[Tensor, ...]]) -> CodeBlock:
        """Trace a change of the state into a block of code that stores the new fields.

        Long fields wait in arrays, since one field's loop may read what another's overwrites.
        """
        scope, stores = lowering.scope, []
        for number, field in enumerate(lowering.trace(new_state)):
            if field.numel() and field is not self._memories.state[number]:
                read, places = lowering.elements(field), np.arange(field.numel())
                if len(places) > 1:
                    read = partial(scope.through_array, read, places)  # type: ignore[assignment]
                stores.append(Store(number, scope.index(places), scope.evaluate(read, places)))
        return block_of(stores)

    def sources(self, *, for_gpu: bool) -> Sources:
        memories, evaluation, rows = self._memories, self._evaluation, self._rows
        blocks = [self._update, *filter(None, [evaluation])]
        arrays = max(block.bytes for block in (self._start, *blocks))
        if not for_gpu and arrays + rows.nbytes > MOST_BYTES_ON_CPU:
            raise NoKernel(Cause.MUCH_MEMORY())
        warps = -(-self._columns // WARP)
        lanes, near = WARP * warps, min(arrays, _NEAR_A_WARP * warps, _MOST_NEAR)
        macros = {"lanes": lanes if for_gpu else CPU_LANES, "near": near, "unroll": 1}
        scratch = arrays + rows.nbytes * bool(evaluation)

        def text(body: list[str]) -> str:
            place = f"char *scratch = given.scratch + problem * {_aligned(scratch)};"
            return memories.text([place, *body], blocks, for_gpu=for_gpu, **macros)

        if evaluation is None:
            ending = f"if (!({memories.is_running})) return;"
            texts = [text([*memories.pointers(), ending, *self._update.lines()])]
        else:
            stepping = self._stepping(evaluation, arrays)
            texts = [text(stepping), text([*memories.pointers(), *evaluation.lines()])]
        work = sum(block.work for block in blocks)
        return Sources(texts, macros["lanes"], work, _aligned(scratch) * for_gpu)

    def _stepping(self, evaluation: CodeBlock, offset: int) -> list[str]:
        memories, rows = self._memories, self._rows
        return [
            *memories.packed_pointers("m"),
            *memories.pointers(slice(len(memories.state), -1)),
            f"ARRAY({TYPES[rows.dtype]}, m{len(memories.tensors) - 1}, {rows.numel()}, {offset})",
            "if (given.is_first) {",
            *self._start.lines(),
            "}",
            f"for (long long step = 0; step < given.steps && {memories.is_running}; ++step) {{",
            *("{", *evaluation.lines(), "SYNC }"),
            *("{", *self._update.lines(), "}"),
            "}",
        ]


def _aligned(size: int) -> int:
    return -(-size // 128) * 128
