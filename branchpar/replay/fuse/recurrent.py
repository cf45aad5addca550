"""While a tape is written, run ``nn.LSTM`` and ``nn.GRU`` as one cell for each time step.

Their own kernels take all weights as one piece of memory, and so have no batched form.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from ...core import internals

_MOST_CELLS = 256  # A longer tape takes too long to write, for each model.
_State = tuple[Tensor, ...]


def has_recurrent_layers(modules: Iterable[nn.Module]) -> bool:
    return any(isinstance(module, nn.LSTM | nn.GRU) for module in modules)


def unrolled(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Call a torch function, unrolling an LSTM or GRU into cells where that is exact."""
    if function not in (torch.lstm, torch.gru) or kwargs or not isinstance(args[3], bool):
        return function(*args, **kwargs)
    x, first, weights, has_biases, layers, dropout, trains, is_two_way, is_batch_first = args
    x, ways = x.transpose(0, 1) if is_batch_first else x, 1 + is_two_way
    each = 2 + 2 * has_biases
    is_plain = len(weights) == each * layers * ways and not (dropout and trains and layers > 1)
    is_short = 0 < len(x) * layers * ways <= _MOST_CELLS
    if not is_plain or not is_short or torch.is_autocast_enabled(x.device.type):
        return function(*args)

    states, ends = first if function is torch.lstm else [first], []
    for layer in range(layers):
        outputs = []
        for index in range(layer * ways, (layer + 1) * ways):
            of_layer, state = weights[index * each : (index + 1) * each], [s[index] for s in states]
            output, end = _layer(x, tuple(state), of_layer, is_reversed=bool(index % ways))
            outputs.append(output)
            ends.append(end)
        x = torch.cat(outputs, 2) if is_two_way else outputs[0]
    return x.transpose(0, 1) if is_batch_first else x, *map(torch.stack, zip(*ends, strict=True))


def _layer(
    x: Tensor, state: _State, weights: list[Any], *, is_reversed: bool
) -> tuple[Tensor, _State]:
    (of_input, of_state, input_bias, state_bias, *_), outputs = (*weights, None, None), []
    cell = _lstm_cell if len(state) == 2 else _gru_cell
    if cell is _lstm_cell and state_bias is not None:
        input_bias, state_bias = input_bias + state_bias, None
    order = slice(None, None, -1 if is_reversed else 1)
    for gates in linear(x.contiguous(), of_input, input_bias).unbind()[order]:
        state = cell(gates, linear(state[0], of_state, state_bias), state)
        outputs.append(state[0])
    return torch.stack(outputs[order]), state


def _lstm_cell(from_input: Tensor, from_state: Tensor, state: _State) -> _State:
    if from_input.is_cuda and (gates := internals.fused_gates("lstm")) is not None:
        return tuple(gates(from_input, from_state, state[1])[:2])
    enter, keep, new, leave = (from_input + from_state).chunk(4, 1)
    memory = keep.sigmoid() * state[1] + enter.sigmoid() * new.tanh()
    return leave.sigmoid() * memory.tanh(), memory


def _gru_cell(from_input: Tensor, from_state: Tensor, state: _State) -> _State:
    if from_input.is_cuda and (gates := internals.fused_gates("gru")) is not None:
        return tuple(gates(from_input, from_state, state[0])[:1])
    inputs, states = from_input.chunk(3, 1), from_state.chunk(3, 1)
    reset, keep = (inputs[0] + states[0]).sigmoid(), (inputs[1] + states[1]).sigmoid()
    new = (inputs[2] + reset * states[2]).tanh()
    return (new + keep * (state[0] - new),)
