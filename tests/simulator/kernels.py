"""The kernels: each runs at once on the CPU, and logs what it would do on a real stream.

``backend.cpp`` runs the ordinary ones by itself, much faster, unless a graph is being captured.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from branchpar.core.internals import hidden_from_compiler

from . import graphs
from .device import generator_of, is_simulated
from .library import backend, host_alias, on_device
from .ordering import current_lane, lane_of, launch, record_stream

aten = torch.ops.aten
_CPU, _device_of = torch.device("cpu"), attrgetter("device")

# Their results decide what the host does next, so the host waits for them.
_BLOCKS_HOST = (aten._local_scalar_dense.default, aten.nonzero.default, aten.equal.default)
_ACCEPTS_CPU_INDICES = ("index.", "index_put", "_index_put")
# torch has generic kernels for these, which would take precedence over the fallback.
_BYPASSES_FALLBACK = (
    aten.convolution.default,
    aten.convolution_backward.default,
    aten.mse_loss.default,
    aten.native_group_norm.default,
    aten.native_layer_norm.default,
)

# A registration lasts only as long as its Library object.
_aten_library = torch.library.Library("aten", "IMPL")
_fallback_library = torch.library.Library("_", "IMPL")


LACKS: set[Any] = set()  # A test may put torch.float64 or "record_stream" here, as Apple's GPUs do.


@contextmanager
def all_in_python() -> Iterator[None]:
    """Send every kernel through this module, for a test that patches ``LACKS`` or ``launch``."""
    backend.sim_listen(0, True)
    try:
        yield
    finally:
        backend.sim_listen(0, False)


def _record_stream(tensor: Tensor, stream: torch.Stream) -> None:
    if "record_stream" in LACKS:
        raise NotImplementedError("record_stream is not implemented for this device")
    record_stream([tensor], lane_of(stream))


def _check_dtypes(tensors: list[Tensor]) -> None:
    if LACKS and any(is_simulated(tensor) and tensor.dtype in LACKS for tensor in tensors):
        raise TypeError("this device does not support float64")


def register() -> None:
    # No tensor has this key. It is how backend.cpp hands over the kernels that it does not run.
    _fallback_library.fallback(_run_on_cpu, "PrivateUse2")
    # Autocast can be entered, but casts nothing.
    _fallback_library.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for operator in _BYPASSES_FALLBACK:
        _aten_library.impl(operator, partial(_run_on_cpu, operator), "PrivateUse1")
    _aten_library.impl("_copy_from", _copy_from, "PrivateUse1")
    _aten_library.impl("record_stream", _record_stream, "PrivateUse1")
    # These have no CPU kernel. Registered above autograd, they need no backward of their own.
    _aten_library.impl("_thnn_fused_gru_cell", _gru_cell, "AutogradPrivateUse1")
    _aten_library.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradPrivateUse1")


def _on_host(tensor: Tensor) -> Tensor:
    """Return a CPU tensor over the same bytes. Work done through it is not logged."""
    return host_alias(tensor) if is_simulated(tensor) else tensor


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Operators take and return only lists and tuples, for which torch's pytrees are slow."""
    if isinstance(value, (list, tuple)):
        return type(value)([_mapped(function, item) for item in value])
    return function(value)


def _tensors_in(value: Any) -> list[Tensor]:
    tensors = []
    for item in value if isinstance(value, (list, tuple)) else (value,):
        if isinstance(item, (list, tuple)):
            tensors += _tensors_in(item)
        elif isinstance(item, Tensor):
            tensors.append(item)
    return tensors


def _for_cpu(values: Iterable[Any], stand_ins: dict[int, Tensor]) -> list[Any]:
    """Return arguments with stand-ins for their tensors, by id, and the CPU for their devices."""
    arguments = []
    for value in values:
        if isinstance(value, (list, tuple)):
            arguments.append(_for_cpu(value, stand_ins))
        else:
            arguments.append(
                _CPU if type(value) is torch.device else stand_ins.get(id(value), value)
            )
    return arguments


def _copy_from(source: Tensor, destination: Tensor, non_blocking: bool = False) -> Tensor:
    _check_dtypes([source, destination])
    if not destination.numel():
        return destination
    devices = list(map(_device_of, filter(is_simulated, (source, destination))))
    on_devices = len(devices) == 2
    # As between GPUs: the copy runs at the source, and is a barrier for both streams.
    lane, far_lane = current_lane(devices[0]), current_lane(devices[-1])
    name = "copy" if lane == far_lane else "peer_copy"
    graph = graphs.capturing(devices[0])
    if graph is not graphs.capturing(devices[-1]) or (graph and not on_devices):
        (graph or graphs.capturing(devices[-1])).forbid()
    backend.sim_lane_wait(lane, far_lane)
    if graph:
        graph.protect([destination])
        kernel = partial(_on_host(destination).copy_, _on_host(source))
        graph.add(name, lane, kernel, [source], [destination], [])
    else:
        launch(name, lane, reads=[source], writes=[destination])
    backend.sim_lane_wait(far_lane, lane)
    if not on_devices and not non_blocking:
        backend.sim_host_wait(lane)
    _on_host(destination).copy_(_on_host(source))
    return destination


@hidden_from_compiler
def _run_on_cpu(operator: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    """Run any operator's CPU kernel on aliases of its arguments, and log the launch."""
    tensors = _tensors_in((*args, *kwargs.values()))
    simulated = list(filter(is_simulated, tensors))
    device = _device_of_call(operator, tensors, kwargs.get("device"))
    mutated, unsized = _mutated_arguments(operator, args, kwargs)

    # An alias cannot grow, so an empty out= tensor is stood in for by one that can.
    stand_ins = dict(zip(map(id, simulated), map(host_alias, simulated), strict=True))
    for tensor in unsized:
        stand_ins[id(tensor)] = torch.empty(0, dtype=tensor.dtype, device="cpu")
    originals = {id(stand_ins[id(tensor)]): tensor for tensor in mutated}
    created: list[Tensor] = []

    def to_device(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if id(value) in originals:
            return originals[id(value)]
        created.append(on_device(value, device))
        return created[-1]

    if graph := graphs.capturing(device):
        if operator in _BLOCKS_HOST or _has_mask(operator, args):
            graph.forbid()
        graph.protect(simulated)
        random_state = generator_of(device).get_state()
    cpu_args = _for_cpu(args, stand_ins)
    cpu_kwargs = dict(zip(kwargs, _for_cpu(kwargs.values(), stand_ins), strict=True))
    if operator is aten.remainder.Tensor_out:  # A number arrives unwrapped, which it does not take.
        cpu_args = cpu_args[0], torch.as_tensor(cpu_args[1])
    run = _drawing_from(device, operator, cpu_kwargs)
    cpu_result = run(*cpu_args, **cpu_kwargs)
    for tensor in unsized:
        filled = stand_ins[id(tensor)]
        tensor.resize_(filled.shape)
        _on_host(tensor).copy_(filled)
    result = _mapped(to_device, cpu_result)
    _check_dtypes(simulated + created)
    if operator.__name__.startswith("_foreach"):  # These count their own writes, on the aliases.
        torch.autograd.graph.increment_version(mutated)

    if graph:
        generator_of(device).set_state(random_state)
        outputs = [_on_host(tensor) for tensor in _tensors_in(result)]
        kernel = partial(_run_again, partial(run, *cpu_args, **cpu_kwargs), outputs)
        graph.add(operator.__name__, current_lane(device), kernel, simulated, mutated, created)
        return result

    lane = current_lane(device)
    launch(operator.__name__, lane, reads=tensors, writes=mutated + created)
    if operator in _BLOCKS_HOST:
        backend.sim_host_wait(lane)
    return result


def _drawing_from(device: torch.device, operator: OpOverload, kwargs: dict[str, Any]) -> Any:
    """Return the operator's CPU kernel, with the device's generator in place of the CPU's."""
    if not _is_random(operator) or kwargs.get("generator"):
        return operator._op
    generator = generator_of(device)
    if operator is aten.native_dropout.default:
        return partial(_dropout, generator)
    kwargs.pop("generator", None)
    takes_one = any(argument.name == "generator" for argument in operator._schema.arguments)
    return partial(operator, generator=generator) if takes_one else operator


@cache
def _is_random(operator: OpOverload) -> bool:
    return torch.Tag.nondeterministic_seeded in operator.tags


def _dropout(generator: torch.Generator, x: Tensor, p: float, train: bool | None) -> Any:
    kept = 1.0 if train is False else 1 - p
    mask = torch.empty_like(x, dtype=torch.bool).bernoulli_(kept, generator=generator)
    return x * mask * (kept and 1 / kept), mask


def _has_mask(operator: OpOverload, args: tuple[Any, ...]) -> bool:
    is_indexing = operator.__name__.startswith(_ACCEPTS_CPU_INDICES)
    return is_indexing and any(index.dtype is torch.bool for index in _tensors_in(args[1]))


def _run_again(kernel: Any, outputs: list[Tensor]) -> None:
    for output, value in zip(outputs, _tensors_in(kernel()), strict=True):
        if output is not value:
            output.copy_(value)


def _device_of_call(
    operator: OpOverload, tensors: list[Tensor], requested: torch.device | None
) -> torch.device:
    """Return the device to run on, refusing the mixtures that a GPU refuses."""
    devices = set(map(_device_of, tensors))
    if len(devices) > 1 or _CPU in devices:
        devices = {tensor.device for tensor in tensors if not _may_stay_on_cpu(operator, tensor)}
    if len(devices) > 1:
        names = ", ".join(sorted(map(str, devices)))
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but {operator} found {names}"
        )
    return requested or devices.pop()


def _may_stay_on_cpu(operator: OpOverload, tensor: Tensor) -> bool:
    if is_simulated(tensor):
        return False
    takes_indices = operator.__name__.startswith(_ACCEPTS_CPU_INDICES)
    return tensor.dim() == 0 or (takes_indices and not tensor.is_floating_point())


def _mutated_arguments(
    operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[list[Tensor], list[Tensor]]:
    """Return the tensors that the schema says are written, and the empty out= ones among them."""
    mutated: list[Tensor] = []
    unsized: list[Tensor] = []
    for position, name, is_out in _written_parameters(operator):
        value = args[position] if position < len(args) else kwargs.get(name)
        for tensor in filter(is_simulated, _tensors_in(value)):
            mutated.append(tensor)
            if is_out and tensor.numel() == 0:
                unsized.append(tensor)
    return mutated, unsized


@cache
def _written_parameters(operator: OpOverload) -> list[tuple[int, str, bool]]:
    return [
        (position, parameter.name, parameter.is_out)
        for position, parameter in enumerate(operator._schema.arguments)
        if parameter.alias_info is not None and parameter.alias_info.is_write
    ]


def _add_bias(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _gru_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    input_reset, input_update, input_new = _add_bias(input_gates, input_bias).chunk(3, dim=1)
    hidden_reset, hidden_update, hidden_new = _add_bias(hidden_gates, hidden_bias).chunk(3, dim=1)
    reset_gate = (input_reset + hidden_reset).sigmoid()
    update_gate = (input_update + hidden_update).sigmoid()
    candidate = (input_new + reset_gate * hidden_new).tanh()
    unused_workspace = hidden.new_empty(0)
    return candidate + update_gate * (hidden - candidate), unused_workspace


def _lstm_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    gates = _add_bias(input_gates, input_bias) + _add_bias(hidden_gates, hidden_bias)
    input_gate, forget_gate, candidate, output_gate = gates.chunk(4, dim=1)
    next_cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
    unused_workspace = cell.new_empty(0)
    return output_gate.sigmoid() * next_cell.tanh(), next_cell, unused_workspace
