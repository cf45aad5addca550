"""Each rule takes torch's own steps, on single tensors and on lists."""

import pytest
import torch

from branchpar.replay.optim.arithmetic import ON_LISTS, on_tensors
from branchpar.replay.optim.rules import RULES, Form
from tests.optim.test_kernel import OPTIMIZERS

pytestmark = pytest.mark.real_devices


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("is_list", [False, True], ids=["tensor", "list"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_rule(name, is_list, dtype):
    def wrapped(tensor):
        return [tensor] if is_list else tensor

    expected = torch.randn(50, dtype=dtype)
    expected.grad = torch.randn_like(expected)
    optimizer = OPTIMIZERS[name]([expected])
    optimizer.step()
    rule, (group,) = RULES[type(optimizer)], optimizer.param_groups
    ops, weight = ON_LISTS if is_list else on_tensors(), expected.clone()
    state = {key: wrapped(value.clone()) for key, value in optimizer.state[expected].items()}
    for count in range(2, 9):
        expected.grad = torch.randn_like(expected)
        values = torch.tensor(rule.settings(group, count), dtype=dtype)
        settings = dict(zip(rule.SETTINGS, values, strict=True))
        rule.step(ops, Form.of(group), wrapped(weight), wrapped(expected.grad), state, settings)
        optimizer.step()
    tolerance = 1e-13 if dtype is torch.float64 else 2e-6
    torch.testing.assert_close(weight, expected, rtol=tolerance, atol=tolerance)
