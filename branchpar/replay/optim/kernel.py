"""An optimizer's whole step on many tensors as one CUDA kernel, in a single pass over memory.

Torch's own fused steps freeze most settings into a graph, and give 65,536 elements to one block,
which leaves a GPU nearly idle on small models.
"""

from collections.abc import Mapping, Sequence
from ctypes import c_uint64
from functools import cache
from string import Template

import torch
from torch import Tensor

from ...codegen.nvrtc import CudaKernel, kernel_from
from ...core.dispatch.ops import OWN_NAMESPACE
from ...core.reasons import first_line
from ...core.switches import is_on, logger
from .arithmetic import as_cuda
from .rules import AdamRule, Form, Rule

_THREADS, _EACH = 256, 4
_MOST_TENSORS = 60  # A kernel's argument has at most 4 KiB.
_MOST_ROWS = 65_535
_WORDS = 8
_TYPES = {torch.float32: "float", torch.float64: "double"}
# What ``AdamRule.corrected`` does, in a form that keeps its digits in float32.
_BIAS_CORRECTION = """if (entry.count) {{
    const T count = entry.count[blockIdx.y], first = -expm1(count * log1p(-{1-beta1}));
    {root_scale} *= first / sqrt(-expm1(count * log1p({beta2-1})));
    {root_shift} *= first;
  }}"""

_SOURCE = Template("""
typedef $type T;
struct Entry { T *parameter, *gradient, *state[3]; float *count; long long size, first_block; };
struct Table { T *settings[$words]; long long used, row_stride; Entry entries[$most]; };

extern "C" __global__ void update(const Table table) {
  int low = 0;
  for (int high = table.used; high - low > 1;) {
    const int middle = (low + high) / 2;
    if (table.entries[middle].first_block <= blockIdx.x) low = middle; else high = middle;
  }
  const Entry entry = table.entries[low];
  const long long row = blockIdx.y * table.row_stride;
  const long long start = (blockIdx.x - entry.first_block) * ($threads * $each) + threadIdx.x;
  T at[$words];
  #pragma unroll
  for (int k = 0; k < $settings; ++k) at[k] = table.settings[k][blockIdx.y];
  $correction

  T values[$each][5];
  #pragma unroll
  for (int n = 0; n < $each; ++n) {
    const long long i = start + n * $threads;
    if (i >= entry.size) break;
    values[n][0] = entry.parameter[row + i];
    values[n][1] = entry.gradient[row + i];
    #pragma unroll
    for (int k = 0; k < $states; ++k) values[n][2 + k] = entry.state[k][row + i];
  }
  #pragma unroll
  for (int n = 0; n < $each; ++n) {
    const long long i = start + n * $threads;
    if (i >= entry.size) break;
    T p = values[n][0], g = values[n][1], *state = values[n] + 2;
    $step
    entry.parameter[row + i] = p;
    #pragma unroll
    for (int k = 0; k < $states; ++k) entry.state[k][row + i] = state[k];
  }
}
""")

_kernels: list[CudaKernel] = []


def source_of(rule: Rule, form: Form, dtype: torch.dtype) -> str:
    state = {name: f"state[{k}]" for k, name in enumerate(rule.state_names(form))}
    settings = {name: f"at[{k}]" for k, name in enumerate(rule.SETTINGS)}
    statements: list[str] = []
    rule.step(as_cuda(statements), form, "p", "g", state, settings)
    return _SOURCE.substitute(
        {"threads": _THREADS, "each": _EACH, "most": _MOST_TENSORS, "words": _WORDS},
        type=_TYPES[dtype],
        states=len(state),
        settings=len(settings),
        correction=_BIAS_CORRECTION.format_map(settings) if rule is AdamRule else "",
        step="\n    ".join(statements),
    )


class UpdateKernel:
    """A compiled CUDA kernel for one optimizer's step, options and dtype. See ``kernel_for``."""

    def __init__(self, rule: Rule, form: Form, dtype: torch.dtype, device: torch.device) -> None:
        self._settings, self._states = rule.SETTINGS, rule.state_names(form)
        _kernels.append(kernel := kernel_from(source_of(rule, form, dtype), "update", device))
        self._number = _kernels.index(kernel)

    def __call__(
        self,
        parameters: list[Tensor],
        gradients: list[Tensor],
        state: Mapping[str, list[Tensor]],
        settings: Mapping[str, Tensor],
        counts: Sequence[Tensor] = (),
    ) -> None:
        """Update dense parameters in place. Their gradients and state must have their strides.

        They may also be blocks with a row for each model, and then each row has its own settings.
        Given Adam's step ``counts``, this step included, the kernel corrects the bias itself.
        """
        values = [settings[name] for name in self._settings]
        for start in range(0, len(parameters), _MOST_TENSORS):
            part = slice(start, start + _MOST_TENSORS)
            states = [tensor for name in self._states for tensor in state[name][part]]
            read = gradients[part], list(counts[part]), values
            _update(self._number, parameters[part], states, *read)


def kernel_for(
    rule: Rule, form: Form, dtype: torch.dtype, device: torch.device, rows: int = 1
) -> UpdateKernel | None:
    """Return the CUDA kernel for an optimizer's step, or None if it must use torch's operations."""
    if device.type != "cuda" or torch.version.hip or dtype not in _TYPES or rows > _MOST_ROWS:
        return None
    return _loaded(rule, form, dtype, device) if is_on("update") else None  # type: ignore[arg-type]


@cache
def _loaded(
    rule: Rule, form: Form, dtype: torch.dtype, device: torch.device
) -> UpdateKernel | None:
    try:
        return UpdateKernel(rule, form, dtype, device)
    except (OSError, RuntimeError) as error:  # The compiler is missing, or older than this GPU.
        logger.debug("an optimizer's step gets no kernel: %s", first_line(error))
        return None


def _launch(
    number: int,
    parameters: list[Tensor],
    states: list[Tensor],
    gradients: list[Tensor],
    counts: list[Tensor],
    settings: list[Tensor],
) -> None:
    has_rows, used = settings[0].dim() > 0, len(parameters)
    rows, blocks = len(settings[0]) if has_rows else 1, 0
    words = [*_addresses(settings, _WORDS), used, parameters[0].stride(0) if has_rows else 0]
    for index, (parameter, gradient) in enumerate(zip(parameters, gradients, strict=True)):
        size = parameter.numel() // rows
        words += _addresses([parameter, gradient, *states[index::used]], 5)
        words += *_addresses(counts[index : index + 1], 1), size, blocks
        blocks += -(-size // (_THREADS * _EACH))
    table = (c_uint64 * (_WORDS + 2 + _WORDS * _MOST_TENSORS))(*words)
    if blocks:
        _kernels[number].launch((blocks, rows), _THREADS, table)


def _addresses(tensors: Sequence[Tensor], count: int) -> list[int]:
    return [*map(Tensor.data_ptr, tensors), *[0] * (count - len(tensors))]


# As an operator of torch, the launch tells a capture what it reads and writes.
_library = torch.library.Library(OWN_NAMESPACE, "FRAGMENT")
_library.define(
    "update(int kernel, Tensor(a!)[] parameters, Tensor(b!)[] states, Tensor[] gradients, "
    "Tensor[] counts, Tensor[] settings) -> ()"
)
_library.impl("update", _launch, "CUDA")
_update = getattr(torch.ops, OWN_NAMESPACE).update.default
