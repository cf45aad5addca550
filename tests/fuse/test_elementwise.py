"""Merged elementwise kernels give what the operations do one by one."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from branchpar.core.dispatch.tracer import traced_by
from branchpar.replay.fuse import elementwise
from branchpar.replay.fuse.program import BatchedProgram
from branchpar.replay.fuse.recorder import Recorder

UNARY = [
    *(torch.relu, torch.sigmoid, torch.tanh, torch.exp, torch.neg, torch.abs, torch.sqrt),
    *(torch.log, torch.erf, torch.sign, torch.floor, F.gelu, F.silu, F.softplus, F.leaky_relu),
    *(lambda x: x**2, lambda x: x**-1.5, lambda x: 2 - x, lambda x: x.clamp(-0.5, 0.7)),
    *(lambda x: x * 0, lambda x: x / 3, lambda x: x.t().contiguous().t(), torch.nan_to_num),
    *(lambda x: x[:1], lambda x: x[:, 1:2], lambda x: x.clone().mul_(2), torch.ones_like),
]
BINARY = [torch.add, torch.sub, torch.mul, torch.div, torch.maximum, torch.hypot]


def taped(function, inputs, weights=()):
    recorder = Recorder(inputs[0].device, inputs, list(weights))
    with traced_by(recorder.on_op):
        outputs = function(*inputs)
    tape = recorder.close(outputs, [weight.grad for weight in weights])
    assert recorder.refusal is None
    return tape


def test_a_linear_layers_bias_and_activation_are_one_kernel():
    model = nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 1))

    def step(x, y):
        (loss := F.mse_loss(model(x), y)).backward()
        return [loss.detach()]

    tape = taped(step, [torch.randn(5, 3), torch.randn(5, 1)], list(model.parameters()))
    names = [operation.name for operation in elementwise.merge(tape).operations]
    assert names[:3] == ["mm", "elementwise", "addmm"]
    assert not {"relu", "ones_like", "mse_loss_backward", "threshold_backward"} & set(names)


@pytest.mark.gpus(1)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_random_expressions(device, dtype):
    merged = 0
    for seed in range(25):

        def function(*given, seed=seed):
            choose, values = random.Random(seed).choice, list(given)
            for _ in range(6 if dtype is torch.float64 else 3):  # Longer ones magnify rounding.
                last = choose(UNARY)(values[-1].expand(5, 7))
                values.append(choose(BINARY)(last, choose(values)))
            return [values[-1], choose(values)]

        torch.manual_seed(seed)
        rows = [torch.randn(3, *shape, dtype=dtype) for shape in ((7,), (5, 1), (5, 7))]
        rows[2][1, 0, :4] = torch.tensor([0, torch.inf, -torch.inf, torch.nan])
        rows = [own.to(device) for own in rows]
        tape = taped(function, [own[0].clone() for own in rows])
        operations = elementwise.with_merged_kernels(tape, 3).operations
        merged += sum(isinstance(own, elementwise.MergedCall) for own in operations)
        found = BatchedProgram(tape, 3)(rows, []).outputs
        expected = zip(*map(function, *rows), strict=True)
        tolerance = 1e-3 if dtype is torch.float32 else 1e-10
        torch.testing.assert_close(
            found, list(map(torch.stack, expected)), rtol=tolerance, atol=tolerance, equal_nan=True
        )
    assert merged > 15
