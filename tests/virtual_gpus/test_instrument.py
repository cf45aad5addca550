"""Virtual GPUs behave as two GPUs do. Plain torch only, so real ones pass too."""

import sys
import threading

import pytest
import torch
from torch import nn

from tests.commands import run

pytestmark = pytest.mark.gpus(2)
A, B = DEVICES = torch.device("cuda:0"), torch.device("cuda:1")


@pytest.fixture
def busy():
    """Return a function that keeps a device busy, and gives an event for the end of that."""

    def start(device, cycles=2_000_000_000):
        with torch.cuda.device(device):
            torch.cuda._sleep(cycles)
            return torch.cuda.current_stream().record_event()

    for device in DEVICES:  # Loading a kernel waits for the whole GPU.
        start(device, 1).synchronize()
    return start


def test_only_a_used_device_has_a_context():
    code = "import torch\nwith torch.cuda.device(1): torch.ones(1, device='cuda')\n"
    code += "print(*map(torch._C._cuda_hasPrimaryContext, (0, 1)))"
    assert run(sys.executable, "-c", code).split() == ["False", "True"]


def test_default_streams_are_independent_and_synchronize_waits_for_one(busy):
    slow, quick = busy(B), busy(A, 1)
    torch.cuda.synchronize(A)
    assert quick.query() and not slow.query()


def test_a_copy_waits_for_both_devices(busy):
    x = torch.ones(1, device=A)
    x.to(B)
    slow = busy(B)
    x.to(B)
    torch.cuda.synchronize(A)
    assert slow.query()


def test_backward_has_a_thread_for_each_device():
    threads, leaves = set(), [torch.ones(1, device=d, requires_grad=True) for d in DEVICES]
    for leaf in leaves:
        leaf.register_hook(lambda _: threads.add(threading.get_ident()))
    (leaves[0].sin() + leaves[1].sin().to(A)).backward()
    assert len(threads) == 2


def test_libraries_agree():
    encoder = nn.TransformerEncoderLayer(16, 2, dropout=0.0)
    model = nn.Sequential(nn.Conv1d(8, 8, 3), nn.BatchNorm1d(8), encoder, nn.LSTM(16, 4))
    x = torch.randn(4, 8, 18)
    expected = model(x)[0]
    for device in DEVICES:
        actual = model.to(device)(x.to(device))[0].cpu()
        torch.testing.assert_close(actual, expected, atol=1e-2, rtol=0)
