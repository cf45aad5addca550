"""A traced call gives what a plain call gives."""

import pytest
import torch
from torch.nn import functional

from branchpar.core.dispatch.ops import Op
from branchpar.core.dispatch.tracer import traced_by


@torch.library.custom_op("branchpar_tests::square", mutates_args=())
def square(x: torch.Tensor) -> torch.Tensor:
    return x @ x


CASTS_INSIDE = {
    "einsum": lambda x: torch.einsum("ij,jk->ik", x @ x, x),
    "gru": lambda x: torch.manual_seed(0) and torch.nn.GRU(32, 4).to(x.device)(x @ x / 9)[0],
    "affine_grid": lambda x: functional.affine_grid(x[None, :2, :3], (1, 1, 4, 4), False),
    "an extension's operator": square,
    "cdist, which autocast keeps in float32": lambda x: torch.cdist(x, x * 2),
}


@pytest.mark.parametrize("name", CASTS_INSIDE)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_autocast_reaches_the_same_operations(name, mode, device):
    if device.type == "sim":
        pytest.skip("the simulator has no autocast")
    x = torch.randn(32, 32, device=device)
    with mode(), torch.autocast(device.type, torch.bfloat16):
        expected = CASTS_INSIDE[name](x)
        with traced_by(Op.run):
            result = CASTS_INSIDE[name](x)
        assert torch.is_autocast_enabled(device.type)
    torch.testing.assert_close(result, expected, rtol=0, atol=0)


def test_a_subclass_answers_its_own_queries():
    nested = torch.nested.nested_tensor([torch.ones(2, 4), torch.ones(3, 4)], layout=torch.jagged)
    with torch.autocast("cpu"), traced_by(Op.run):
        assert nested.layout is torch.jagged and nested.sin().values().shape == (5, 4)
