"""A recorded update of tensors of any number, size and layout is torch's own."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

from branchpar import CapturedStep
from branchpar.replay.optim.kernel import kernel_for
from branchpar.replay.optim.rules import AdamRule, Form
from tests.loop import assert_close, section

pytestmark = pytest.mark.accelerators(1)
ADAM = partial(torch.optim.Adam, lr=0.01, eps=1e-4)
OPTIMIZERS = {
    "adam": ADAM,
    "amsgrad": partial(ADAM, amsgrad=True, weight_decay=0.1, maximize=True, betas=(0.2, 0.9)),
    "adamw": partial(torch.optim.AdamW, lr=0.01, eps=1e-4, betas=(0.0, 0.99)),
    "counts on the device": partial(ADAM, fused=True),
    "nesterov": partial(torch.optim.SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
    "dampened": partial(torch.optim.SGD, lr=0.1, momentum=0.5, dampening=0.3),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_many_tensors(device, name, dtype):
    is_fused = name == "counts on the device"
    if device.type == "sim" and (is_fused or dtype is torch.float32):
        pytest.skip("simulated devices have no kernel")
    shapes = [
        (),
        (1023,),
        (1024,),
        (1025,),
        (70, 70),
        *[(3,)] * (70 if device.type == "cuda" else 1),
    ]
    tensors = [torch.randn(shape, dtype=dtype).to(device) for shape in shapes]
    tensors.append(
        torch.randn(2, 3, 4, 5, dtype=dtype).to(device, memory_format=torch.channels_last)
    )
    tensors += [] if is_fused else [torch.randn(6, 6, dtype=dtype).to(device)[:, ::2]]
    results = []
    for is_ours in (True, False):
        weights = [nn.Parameter(own) for own in copy.deepcopy(tensors)]
        optimizer = OPTIMIZERS[name](weights)

        def step(x, weights=weights, optimizer=optimizer):
            optimizer.zero_grad()
            sum((weight * x).sin().sum() for weight in weights).backward()
            optimizer.step()

        wrapped = CapturedStep(step, optimizer) if is_ours else step
        for number in range(8):
            optimizer.param_groups[0]["lr"] *= 0.9
            if number == 6 and is_fused:
                optimizer.state[weights[2]]["step"].add_(5)
            elif number == 6 and "betas" in optimizer.defaults:
                for state in optimizer.state.values():
                    state["step"].add_(5)
            wrapped(torch.tensor(1 + number / 10, dtype=dtype).to(device))
        assert not is_ours or section(wrapped)["headline"] == "replay, 1 recording"
        results.append([weights, optimizer.state_dict()["state"]])
    tolerance = 1e-10 if dtype is torch.float64 and not is_fused else 2e-5
    if device.type == "cuda" and name in ("nesterov", "dampened"):  # All but the one with gaps.
        assert all(map(torch.equal, results[0][0][:-1], results[1][0][:-1]))
    assert_close(*results, rtol=tolerance, atol=tolerance)


@pytest.mark.gpus(1)
def test_a_gradient_of_another_dtype(device):
    weight = nn.Parameter(torch.zeros(5, device=device))
    weight.grad_dtype, optimizer = torch.bfloat16, torch.optim.SGD([weight], 1.0, foreach=False)
    step = CapturedStep(
        lambda: (optimizer.zero_grad(), weight.sum().backward(), optimizer.step()), optimizer
    )
    for _ in range(7):
        step()
    assert weight.tolist() == [-7.0] * 5


@pytest.mark.gpus(1)
def test_a_gpu_has_the_kernel(device):
    assert kernel_for(AdamRule, Form(*[False] * 6), torch.float32, device) is not None
