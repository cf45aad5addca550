"""An optimizer's whole step on many tensors as one CUDA kernel, in a single pass over memory.

It does the arithmetic of the rules' ``apply_dense``. For SGD it also rounds just where torch's
separate kernels do, since some networks magnify any difference.

Torch's own fused steps freeze most settings into a graph, and give 65,536 elements to one block,
which leaves a GPU nearly idle on small models.
"""

from collections.abc import Sequence
from ctypes import c_uint64
from functools import cache
from string import Template

import torch
from torch import Tensor

from ...codegen.nvrtc import CudaKernel, kernel_from
from ...core.dispatch.ops import OWN_NAMESPACE
from .rules import AdamRule, Form, Rule, Scalars, State

_THREADS, _EACH = 256, 4
_MOST_TENSORS = 60  # A kernel's argument has at most 4 KiB.
_MOST_ROWS = 65_535
_WORDS = 8
_TYPES = {torch.float32: "float", torch.float64: "double"}
_ADAM = "decay", "shrink", "first_gain", "second", "-second_gain", "root_scale", "root_shift"
_SGD = "decay", "lr", "momentum", "-gain"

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
  if ($adam && entry.count) {
    const T count = entry.count[blockIdx.y], first = -expm1(count * log1p(-at[2]));
    at[5] *= first / sqrt(-expm1(count * log1p(at[4])));
    at[6] *= first;
  }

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
    T p = values[n][0], g = $maximize ? -values[n][1] : values[n][1], *state = values[n] + 2;
    if ($decays && !$decoupled) g = fma(p, at[0], g);
    if ($adam) {
      if ($decays && $decoupled) p *= at[1];
      const T gap = g - state[0];
      state[0] = at[2] < T(0.5) ? state[0] + at[2] * gap : g - gap * (1 - at[2]);
      T square = state[1] = state[1] * at[3] - g * g * at[4];
      if ($amsgrad) square = state[2] = state[2] > square || isnan(state[2]) ? state[2] : square;
      p -= state[0] / (at[6] + sqrt(square) * at[5]);
    } else {
      if ($momentum) {
        state[0] = fma(g, -at[3], state[0] * at[2]);
        g = $nesterov ? fma(state[0], at[2], g) : state[0];
      }
      p = fma(g, -at[1], p);
    }
    entry.parameter[row + i] = p;
    #pragma unroll
    for (int k = 0; k < $states; ++k) entry.state[k][row + i] = state[k];
  }
}
""")

_kernels: list[CudaKernel] = []


def source_of(rule: Rule, form: Form, dtype: torch.dtype) -> str:
    flags = {name: int(value) for name, value in form._asdict().items()}
    sizes = {"threads": _THREADS, "each": _EACH, "most": _MOST_TENSORS, "words": _WORDS}
    counts = {"states": len(rule.state_names(form)), "settings": len(_names_of(rule))}
    return _SOURCE.substitute(
        flags | sizes | counts, type=_TYPES[dtype], adam=int(rule is AdamRule)
    )


def _names_of(rule: Rule) -> Sequence[str]:
    return _ADAM if rule is AdamRule else _SGD


class UpdateKernel:
    """Get one through ``kernel_for``."""

    def __init__(self, rule: Rule, form: Form, dtype: torch.dtype, device: torch.device) -> None:
        self._settings, self._states = _names_of(rule), rule.state_names(form)
        _kernels.append(kernel := kernel_from(source_of(rule, form, dtype), "update", device))
        self._number = _kernels.index(kernel)

    def __call__(
        self,
        parameters: list[Tensor],
        gradients: list[Tensor],
        state: State,
        at: Scalars,
        counts: Sequence[Tensor] = (),
    ) -> None:
        """The tensors of a parameter are dense and lie alike, or are rows of blocks that do.

        Blocks have a setting and a count for each row. With Adam's step ``counts``, which include
        this step, the settings are those of an infinite count, and the kernel corrects them.
        """
        settings = [at[name] for name in self._settings]
        for start in range(0, len(parameters), _MOST_TENSORS):
            part = slice(start, start + _MOST_TENSORS)
            states = [tensor for name in self._states for tensor in state[name][part]]
            read = gradients[part], list(counts[part]), settings
            _update(self._number, parameters[part], states, *read)


def kernel_for(
    rule: Rule, form: Form, dtype: torch.dtype, device: torch.device, rows: int = 1
) -> UpdateKernel | None:
    if device.type != "cuda" or torch.version.hip or dtype not in _TYPES or rows > _MOST_ROWS:
        return None
    return _loaded(rule, form, dtype, device)  # type: ignore[arg-type]


@cache
def _loaded(
    rule: Rule, form: Form, dtype: torch.dtype, device: torch.device
) -> UpdateKernel | None:
    try:
        return UpdateKernel(rule, form, dtype, device)
    except (OSError, RuntimeError):  # The compiler is missing, or is older than this GPU.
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


# As an operation, it tells a capture what it reads and writes.
_library = torch.library.Library(OWN_NAMESPACE, "FRAGMENT")
_library.define(
    "update(int kernel, Tensor(a!)[] parameters, Tensor(b!)[] states, Tensor[] gradients, "
    "Tensor[] counts, Tensor[] settings) -> ()"
)
_library.impl("update", _launch, "CUDA")
_update = getattr(torch.ops, OWN_NAMESPACE).update.default
