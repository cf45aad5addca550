"""One suite, run on whatever is there: the CPU alone, real GPUs, or simulated devices."""

import gc
import os
import random
import tempfile
from collections import defaultdict
from math import prod

import pytest
import torch
import torch.distributed as dist
from hypothesis import HealthCheck, settings

from branchpar.branches.execution.executor import Execution
from branchpar.core.placement import visible_accelerators
from branchpar.core.runtime.streams import OWN_STREAMS
from branchpar.replay.graphs.cuda import CudaGraph
from branchpar.replay.graphs.workspace import BACKENDS

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--simulator", action="store_true", help="run on four simulated devices")
    parser.addoption(
        "--half", action="store_true", help="run half of a table of cases, with each of its values"
    )
    parser.addoption(
        "--hold-streams", action="store_true", help="delay CUDA streams, to show a missing wait"
    )
    parser.addoption(
        "--require-gpus", type=int, default=0, help="fail, not skip, tests that need this many"
    )


def pytest_configure(config):
    # With TF32, the same convolution can round differently from one call to the next.
    torch.backends.cudnn.allow_tf32 = False
    torch.set_warn_always(True)  # Or only the first test could fail on a warning of torch's.
    cache = tempfile.TemporaryDirectory()  # The user's own kernels are left alone.
    config.add_cleanup(cache.cleanup)
    os.environ["BRANCHPAR_CACHE"] = cache.name
    if hasattr(config, "workerinput"):  # The other workers need the other cores.
        torch.set_num_threads(1)
        os.environ["OMP_NUM_THREADS"] = "1"  # For the programs that tests start.
        # With 32 for each virtual GPU, many workers would use up the GPU's hardware queues.
        os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "8"
    if config.getoption("--simulator"):
        from tests import simulator

        BACKENDS["sim"], OWN_STREAMS["sim"] = simulator.Graph, simulator.own_stream
    if torch.__version__ < "2.13" and len(visible_accelerators()) > 1:
        # It warns of any gradient that reaches a leaf from another device, in the plain loop too.
        config.addinivalue_line("filterwarnings", "ignore:.*AccumulateGrad node's stream")


def pytest_ignore_collect(collection_path, config):
    # Importing the simulator would replace this process's accelerator.
    if collection_path.name in ("simulator", "simulated") and not config.getoption("--simulator"):
        return True
    return True if collection_path.name == "ranks" and "RANK" not in os.environ else None


def _is_redundant(item):
    """A forced strategy needs only the placements that mix a shared device with another."""
    given = item.callspec.params if hasattr(item, "callspec") else {}
    is_forced = given.get("options") in ("sequential", "streams", "threads")
    return is_forced and given.get("placement") in ((0, 0, 0), (1, 2, 3))


def _left_out_of_half(items):
    """Yield every other case of each table with two or more axes, as on a chessboard."""
    tables = defaultdict(list)
    for item in items:
        if hasattr(item, "callspec") and "simulated" not in item.path.parts:
            tables[item.path, item.originalname].append(item)
    for cases in tables.values():
        rows = [[repr(value) for value in case.callspec.params.values()] for case in cases]
        axes = [list(dict.fromkeys(column)) for column in zip(*rows, strict=True)]
        sizes = [len(axis) for axis in axes if len(axis) > 1]
        if len(sizes) > 1 and prod(sizes) == len(cases):
            pairs = zip(cases, rows, strict=True)
            yield from (case for case, row in pairs if sum(map(list.index, axes, row)) % 2)


def pytest_collection_modifyitems(config, items):
    if config.getoption("--simulator"):  # Simulated devices are slow.
        items[:] = [item for item in items if not _is_redundant(item)]
    if config.getoption("--half"):
        left_out = set(_left_out_of_half(items))
        items[:] = [item for item in items if item not in left_out]


def pytest_runtest_setup(item):
    if item.get_closest_marker("real_devices") and item.config.getoption("--simulator"):
        pytest.skip("it runs on real devices")
    if (marker := item.get_closest_marker("separate_gpus")) and "VIRTUAL_GPUS" in os.environ:
        pytest.skip(f"virtual GPUs cannot show {marker.args[0]}")
    found = visible_accelerators()
    counts = {"accelerators": len(found), "gpus": sum(d.type == "cuda" for d in found)}
    for name, count in counts.items():
        for marker in item.iter_markers(name):
            if count < marker.args[0]:
                reason = f"needs {marker.args[0]} {name}, found {count}"
                if marker.args[0] <= item.config.getoption("--require-gpus"):
                    pytest.fail(reason)
                pytest.skip(reason)


@pytest.fixture(autouse=True, scope="module")
def imports_are_not_garbage():
    """Or every full collection walks through all of torch, for a fifteenth of the suite's time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded_and_free_of_races(request):
    torch.manual_seed(0)
    torch.distributions.Distribution.set_default_validate_args(True)  # Compiling turns it off.
    if not request.config.getoption("--simulator") or request.path.parent.name == "simulator":
        yield
        return
    from tests import simulator

    simulator.reset()
    yield
    assert simulator.races() == []
    assert simulator.reuse_hazards() == 0


@pytest.fixture(autouse=True)
def held_streams(request, monkeypatch):
    """Stall the current stream, or not, before each fork, each task and each replay."""
    if not request.config.getoption("--hold-streams"):
        return
    generator = random.Random(request.node.name)

    def held(method):
        def call(*args):
            others = args[0].devices[1:] if isinstance(args[0], CudaGraph) else []
            for device in [None, *others]:
                with torch.cuda.device(device):
                    torch.cuda._sleep(generator.choice([1, 2_000_000]))
            return method(*args)

        return call

    for owner, name in [
        (Execution, "go_through_schedule"),
        (Execution, "call"),
        (CudaGraph, "replay"),
    ]:
        monkeypatch.setattr(owner, name, held(getattr(owner, name)))


@pytest.fixture
def device():
    """The first accelerator, or else the CPU."""
    return (visible_accelerators() or [torch.device("cpu")])[0]


def _placement(*indices):
    needed = max((index + 1 for index in indices if index != "cpu"), default=0)
    mark = pytest.mark.accelerators(needed) if needed else pytest.mark.real_devices
    return pytest.param(indices, id="-".join(map(str, indices)), marks=mark)


@pytest.fixture(
    params=[
        _placement("cpu", "cpu", "cpu"),
        _placement(0, 0, 0),
        _placement("cpu", 0, 0),
        _placement(1, 0, 1),
        _placement(1, 2, 3),
    ]
)
def placement(request):
    """Devices for three branches."""
    found = visible_accelerators()
    return ["cpu" if index == "cpu" else str(found[index]) for index in request.param]


@pytest.fixture(params=["auto", "sequential", "streams", "threads", "static"])
def options(request):
    return {"static": True} if request.param == "static" else {"strategy": request.param}


@pytest.fixture(params=[False, True], ids=["eager", "static"])
def static(request):
    return request.param


@pytest.fixture
def alone(monkeypatch):
    """A process group of this process alone."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()
