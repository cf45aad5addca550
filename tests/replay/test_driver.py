"""What a capture does when CUDA's driver or allocator is not as it expects."""

import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from branchpar import FallbackWarning, minimize
from branchpar.core import internals
from branchpar.core.runtime import driver
from branchpar.replay.graphs.workspace import BACKENDS
from tests.commands import run
from tests.ensemble import Both, nets
from tests.front_ends import FRONT_ENDS, Twins
from tests.loop import assert_close, mlp

REASON = "cudaMallocAsync allocator"


@pytest.mark.parametrize("failing", [None, "get_capture", "get_nodes", "library"])
def test_a_failed_query_gives_no_count(monkeypatch, failing):
    def get_capture(stream, status, *_):
        status._obj.value = 1
        return failing == "get_capture"

    def get_nodes(graph, nodes, count):
        count._obj.value = 3
        return failing == "get_nodes"

    functions = {"cuStreamGetCaptureInfo_v2": get_capture, "cuGraphGetNodes": get_nodes}
    library = SimpleNamespace(**{} if failing == "library" else functions)
    monkeypatch.setattr(internals.cuda, "_driver", lambda: library)
    assert driver.captured_nodes(SimpleNamespace(cuda_stream=0)) == (None if failing else 3)


@pytest.mark.accelerators(1)
class TestUnderAnotherAllocator:
    @pytest.fixture(autouse=True)
    def other_allocator(self, device, monkeypatch):
        monkeypatch.delattr(BACKENDS[device.type], "begin")
        if device.type != "cuda" or torch.cuda.get_allocator_backend() == "native":
            monkeypatch.setattr(BACKENDS[device.type], "allocator", lambda: "cudaMallocAsync")

    @pytest.mark.parametrize("front_end", FRONT_ENDS)
    def test_a_model_runs_eagerly(self, device, front_end):
        with pytest.warns(FallbackWarning, match=REASON):
            Twins(lambda _: mlp(), front_end, device).run(6)

    def test_like_models_run_eagerly(self, device):
        with pytest.warns(FallbackWarning, match=REASON):
            Both(nets(2), device).run(9)

    def test_a_solver_runs_eagerly(self, device):
        solve = partial(minimize, lambda x: x.square().sum(), [1.0], method="adam", steps=6)
        with pytest.warns(FallbackWarning, match=REASON):
            solution = solve(devices=device)
        assert_close(solution.x, solve(devices="cpu").x)


@pytest.mark.gpus(1)
def test_the_real_asynchronous_allocator():
    command = sys.executable, "-m", "pytest", "-q", f"{__file__}::TestUnderAnotherAllocator"
    assert "skipped" not in run(*command, PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync")
