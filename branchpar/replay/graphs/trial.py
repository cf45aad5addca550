"""Test on a small example that one CUDA graph over several devices works on this machine.

Whether it works depends on the driver, the links between the GPUs and the version of torch.
"""

from functools import cache
from itertools import permutations

import torch
from torch import Tensor

from ...core import internals
from ...core.dispatch.tracer import on_this_thread
from ...core.reasons import Cause, FallbackReason, Unreplayable, first_line
from ...core.runtime import streams
from ...core.runtime.generators import TorchGenerators
from ...core.summary import listed
from .recording import Recording
from .workspace import Workspace

_SIZE = 1024


@cache
def why_not_across(devices: tuple[torch.device, ...]) -> FallbackReason | None:
    """Say how a graph over these devices fails, or return None if it does what eager work does."""
    if len(devices) < 2:
        return None
    generators = TorchGenerators(devices)
    try:
        with torch.inference_mode(False), torch.enable_grad(), internals.without_autocast():
            failure = None if _replays_right(devices) else "a replay gives other values"
    except Unreplayable as error:
        failure = str(error.fallback_reason.what)
    except RuntimeError as error:
        failure = first_line(error)
    finally:
        generators.restore()
    return Cause.NO_GRAPH_ACROSS(failure, listed(devices), lasting=True) if failure else None


def _work(inputs: list[Tensor]) -> list[Tensor]:
    """Draw random numbers on each device and copy between all pairs, forward and backward."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    drawn = [leaf * torch.empty_like(leaf).uniform_() for leaf in leaves]
    sums = {tensor.device: tensor for tensor in drawn}
    for source, target in permutations(drawn, 2):
        sums[target.device] = sums[target.device] + source.to(target.device).sin()
    outputs = list(sums.values())
    with internals.no_stream_mismatch_warning():
        gradients = torch.autograd.grad(outputs, leaves, list(map(torch.ones_like, outputs)))
    return [tensor.detach() for tensor in (*outputs, *gradients)]


def _use_a_second_stream(workspace: Workspace, tensor: Tensor) -> None:
    """Free memory that two streams have used, which an allocator handles apart in a capture."""
    side = workspace.stream_pool.acquire(tensor.device)
    side.wait_stream(torch.accelerator.current_stream(tensor.device))  # To join the capture.
    streams.record_use(tensor + 1, side)
    torch.empty_like(tensor)


def _replays_right(devices: tuple[torch.device, ...]) -> bool:
    workspace, values = Workspace(*devices), torch.linspace(1, 2, _SIZE, device="cpu")
    rounds = [[(values * (n + d.index)).to(d) for d in devices] for n in (1, 2)]
    start = TorchGenerators(devices)
    with on_this_thread():
        expected = list(map(_work, rounds))
    start.restore()

    recording = Recording(workspace, may_use_host=False, draws=True)
    with recording.capturing(rounds[0]) as inputs:
        for tensor in inputs:
            _use_a_second_stream(workspace, tensor)
        recording.outputs = _work(inputs)
    # With no wait of the host in between, as in training.
    results = [output for tensors in rounds for output in recording.replay(tensors)]
    wanted = [tensor for tensors in expected for tensor in tensors]
    return all([torch.allclose(a.cpu(), b.cpu()) for a, b in zip(results, wanted, strict=True)])
