"""Each check fires when a step of the recommended schedule is left out, and is otherwise quiet."""

import copy
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple

import pytest
import torch
from torch import Tensor, nn
from torch.accelerator import current_stream

from tests import simulator

HOME = torch.device("sim:0")
PLACEMENTS = [(0, 0), (0, 1), (1, 0), (1, 2), (0, 1, 2), (0, 1, 1)]
# The home thread can be stalled for the last branch only if another thread runs that branch.
REMOTE_LAST_PLACEMENTS = [placement for placement in PLACEMENTS if placement[-1] != HOME.index]
DEADLOCK_SECONDS = 60


@pytest.fixture(autouse=True)
def fresh_state() -> None:
    torch.manual_seed(0)
    simulator.reset()


# Schedules


class Branch(NamedTuple):
    module: nn.Module
    stream: torch.Stream


WarmUpPolicy = Callable[[Tensor, Sequence[Branch]], list[Tensor]]


class FanOut(torch.autograd.Function):
    """Copy to all devices in one node, so that no gradient returns before every branch is done."""

    @staticmethod
    def forward(ctx: Any, shared: Tensor, devices: list[torch.device]) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)  # An unused branch must not turn None into zeros.
        return tuple(shared.detach().to(device) for device in devices)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Any, None]:
        present = [gradient for gradient in gradients if gradient is not None]
        for gradient in present:
            # Allocated on a branch's stream, but read by a copy on the current one.
            gradient.record_stream(current_stream(gradient.device))
        return sum(gradient.to(HOME) for gradient in present), None


def run_concurrently(
    shared: Tensor,
    branches: Sequence[Branch],
    *,
    fan_out: bool = True,
    fork: bool = True,
    record: bool = True,
    join: bool = True,
) -> list[Tensor]:
    """Run the recommended schedule. Each flag can leave a step out, to plant a fault."""
    # 1. Make every input before any branch starts, since a copy is a barrier for both devices.
    devices = [branch.stream.device for branch in branches]
    inputs = FanOut.apply(shared, devices) if fan_out else [shared.to(device) for device in devices]

    # 2. Wait for the input and the optimizer's writes, both on the branch's own device.
    if fork:
        for branch in branches:
            branch.stream.wait_stream(current_stream(branch.stream.device))

    # 3. Run. An input saved for backward is still read long after the join.
    outputs = []
    for branch, branch_input in zip(branches, inputs, strict=True):
        if record:
            branch_input.record_stream(branch.stream)
        with branch.stream:
            outputs.append(branch.module(branch_input))

    # 4. Join, so that no output is read before it is written, and bring the outputs home.
    for branch, output in zip(branches, outputs, strict=True):
        caller = current_stream(output.device)
        if join:
            caller.wait_stream(branch.stream)
        if record:
            output.record_stream(caller)
    return [output.to(HOME) for output in outputs]


def run_one_by_one(shared: Tensor, branches: Sequence[Branch]) -> list[Tensor]:
    """Run the obvious loop, whose copies chain each branch to the one before."""
    return [branch.module(shared.to(branch.stream.device)).to(HOME) for branch in branches]


# Probing a schedule


class Probe(nn.Module):
    """A branch that marks its forward and its backward, and signals when the latter is over."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.marks: dict[str, simulator.Operation] = {}
        self.finished = threading.Event()
        # Autograd runs the oldest ready node last, so this one follows the branch and any copy
        # that the branch unblocks. On a stream of its own, it orders nothing else.
        with torch.Stream(device):
            self.weight = torch.ones(2, device=device, requires_grad=True).clone()
        self.weight.register_hook(lambda gradient: self.finished.set())

    def forward(self, features: Tensor) -> Tensor:
        self.mark("forward")
        output = features * self.weight
        output.register_hook(lambda gradient: self.mark("backward"))
        return output

    def mark(self, phase: str) -> None:
        self.marks[phase] = simulator.mark(phase, self.weight.device)

    def wait_until_finished(self) -> None:
        assert self.finished.wait(DEADLOCK_SECONDS), "the branch's backward never ran"


def probe_schedule(
    schedule: WarmUpPolicy, placement: Sequence[int], *, stall_home: bool = False
) -> list[Probe]:
    """Run a forward and a backward pass, with one probe on each device of the placement.

    ``stall_home`` forces the worst thread timing: the last branch ends its backward before the
    home device's autograd thread has handed the others their gradients.
    """
    devices = [torch.device("sim", index) for index in placement]
    probes = [Probe(device) for device in devices]
    branches = [Branch(probe, torch.Stream(probe.weight.device)) for probe in probes]
    simulator.reset()

    outputs = schedule(torch.ones(2, device=HOME, requires_grad=True).clone(), branches)
    if stall_home:
        outputs[-2].register_hook(lambda gradient: probes[-1].wait_until_finished())
    torch.cat(outputs).sum().backward()
    return probes


def any_ordered(probes: Sequence[Probe], phase: str) -> bool:
    marks = [probe.marks[phase] for probe in probes]
    return any(simulator.ordered(first, second) for first, second in combinations(marks, 2))


# Races


def test_missing_fork_is_a_race() -> None:
    probe_schedule(partial(run_concurrently, fork=False), (0, 1))
    assert ("peer_copy", "mul.out") in race_names()


def test_missing_join_is_a_race() -> None:
    probe_schedule(partial(run_concurrently, join=False), (0, 1))
    assert ("mul.out", "peer_copy") in race_names()


@pytest.mark.parametrize("placement", PLACEMENTS, ids=str)
def test_recommended_schedule_has_no_race(placement: Sequence[int]) -> None:
    probe_schedule(run_concurrently, placement)
    assert simulator.races() == []


def race_names() -> set[tuple[str, str]]:
    return {(race.first.name, race.second.name) for race in simulator.races()}


# Early reuse of memory


@pytest.mark.parametrize(("record", "hazards"), [(False, 1), (True, 0)])
def test_saved_input_needs_record_stream(record: bool, hazards: int) -> None:
    # The last branch frees its saved input, and then the other's gradient lands on that device.
    probe_schedule(partial(run_concurrently, record=record), (1, 1), stall_home=True)
    assert simulator.reuse_hazards() == hazards
    assert simulator.races() == []


def test_reset_forgets_findings() -> None:
    probe_schedule(partial(run_concurrently, fork=False, record=False), (1, 1), stall_home=True)
    assert simulator.races()
    assert simulator.reuse_hazards()
    simulator.reset()
    assert simulator.races() == []
    assert simulator.reuse_hazards() == 0


# False dependencies


def test_obvious_loop_serialises_forward() -> None:
    assert any_ordered(probe_schedule(run_one_by_one, (1, 2)), "forward")


@pytest.mark.parametrize("placement", PLACEMENTS, ids=str)
def test_recommended_schedule_leaves_forward_free(placement: Sequence[int]) -> None:
    assert not any_ordered(probe_schedule(run_concurrently, placement), "forward")


def test_separate_input_copies_serialise_backward_only() -> None:
    probes = probe_schedule(partial(run_concurrently, fan_out=False), (1, 2), stall_home=True)
    assert not any_ordered(probes, "forward")
    assert any_ordered(probes, "backward")


@pytest.mark.parametrize("placement", REMOTE_LAST_PLACEMENTS, ids=str)
def test_recommended_schedule_leaves_backward_free(placement: Sequence[int]) -> None:
    assert not any_ordered(probe_schedule(run_concurrently, placement, stall_home=True), "backward")


# Values


class Recurrent(nn.Module):
    def __init__(self, layer: nn.RNNBase) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, sequence: Tensor) -> Tensor:
        outputs, _ = self.layer(sequence)
        return outputs


LAYERS: dict[str, Callable[[], nn.Module]] = {
    "mlp": lambda: nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.LayerNorm(4)),
    "convolution": lambda: nn.Sequential(nn.Conv1d(2, 2, 3), nn.BatchNorm1d(2), nn.Tanh()),
    "transformer": lambda: nn.TransformerEncoderLayer(4, nhead=2, dim_feedforward=8, dropout=0.0),
    "gru": lambda: Recurrent(nn.GRU(4, 4)),
    "lstm": lambda: Recurrent(nn.LSTM(4, 4)),
}


def train(model: nn.Module, forward: Callable[[Tensor], list[Tensor]]) -> dict[str, Tensor]:
    """Take three Adam steps, and return the parameters and buffers on the CPU."""
    torch.manual_seed(1)
    # With the default eps, Adam scales the rounding noise of a zero gradient up to a full step.
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, eps=1e-3)
    for _ in range(3):
        optimizer.zero_grad()
        torch.cat(forward(torch.randn(3, 2, 4))).pow(3).mean().backward()
        optimizer.step()
    return {name: value.cpu() for name, value in model.state_dict().items()}


@pytest.mark.parametrize("placement", [(0, 1, 2), (1, 0, 1), (0, 0, 0)], ids=str)
@pytest.mark.parametrize("layer", LAYERS)
def test_training_matches_the_cpu(layer: str, placement: Sequence[int]) -> None:
    reference = nn.ModuleList([nn.Linear(4, 4), *(LAYERS[layer]() for _ in placement)])
    model = copy.deepcopy(reference)
    trunk, *heads = model
    trunk.to(HOME)
    devices = [torch.device("sim", index) for index in placement]
    branches = [
        Branch(head.to(device), torch.Stream(device))
        for head, device in zip(heads, devices, strict=True)
    ]

    def plain_loop(batch: Tensor) -> list[Tensor]:
        reference_trunk, *reference_heads = reference
        shared = reference_trunk(batch)
        return [head(shared) for head in reference_heads]

    expected = train(reference, plain_loop)
    actual = train(model, lambda batch: run_concurrently(trunk(batch.to(HOME)), branches))

    torch.testing.assert_close(actual, expected)
    assert simulator.races() == []
    assert simulator.reuse_hazards() == 0


@pytest.mark.parametrize("other", ["sim:1", "cpu"])
def test_mixing_devices_is_refused(other: str) -> None:
    with pytest.raises(RuntimeError, match="same device"):
        torch.mm(torch.ones(2, 2, device=HOME), torch.ones(2, 2, device=other))


def test_cpu_scalars_and_indices_are_accepted() -> None:
    values = torch.arange(3.0, device="sim:1") * torch.tensor(2.0)
    assert values[torch.tensor([2, 1])].tolist() == [4.0, 2.0]


# CUDA's habits


def test_each_device_has_a_generator_and_one_seed_starts_all_alike() -> None:
    def mask(device: str) -> list[float]:
        return torch.dropout(torch.ones(64, device=device), 0.5, True).tolist()

    before = torch.get_rng_state()
    first, again, other = mask("sim:0"), mask("sim:0"), mask("sim:1")
    assert set(first) == {0, 2} and first == other != again
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("launches", [1000, 1100])
def test_a_full_queue_holds_up_its_own_thread_only(launches: int) -> None:
    first, *_ = (simulator.mark("deep", "sim:0") for _ in range(launches))
    with ThreadPoolExecutor(1) as thread:
        assert not simulator.ordered(first, thread.submit(simulator.mark, "free", "sim:1").result())
    assert simulator.ordered(first, simulator.mark("late", "sim:2")) == (launches > 1020)


@pytest.mark.parametrize("is_pooled", [True, False])
def test_a_capture_takes_any_threads_work_on_its_streams(is_pooled: bool) -> None:
    def add_on_every_pooled_stream() -> None:
        for counter in counters:
            with torch.Stream(HOME):
                counter.add_(1)

    counters = [torch.zeros(1, device=HOME) for _ in range(32)]
    graph = simulator.Graph([HOME], simulator.Graph.new_pool(), draws=False)
    stream = torch.Stream(HOME) if is_pooled else simulator.own_stream(HOME)
    with stream, ThreadPoolExecutor(1) as t:
        graph.begin()
        t.submit(add_on_every_pooled_stream).result()
        graph.end(())
    for _ in range(3):
        graph.replay()
    assert max(counter.item() for counter in counters) == (3 if is_pooled else 1)


def test_an_event_opens_a_context_on_the_current_device() -> None:
    stream = torch.Stream("sim:1")
    simulator.take_contexts()
    with torch.accelerator.device_index(1):
        stream.record_event()
    assert simulator.take_contexts() == {1}
    stream.record_event()
    assert simulator.take_contexts() == {0, 1}


def test_kernels_in_python_and_in_the_backend_give_the_same_values_and_races():
    def findings():
        simulator.reset()
        x = torch.arange(6.0).view(2, 3).to("sim:0")
        y = x.t().exp()
        with stream:
            torch._foreach_add_([x, y], 1)
            values, places = torch.cat([x, y.t()]).max(0)
        races = sorted(map(repr, simulator.races()))
        return values.tolist(), places.tolist(), y.stride(), y._version, races

    stream = torch.Stream("sim:0")
    with simulator.kernels.all_in_python():
        expected = findings()
    assert findings() == expected and expected[-1]
