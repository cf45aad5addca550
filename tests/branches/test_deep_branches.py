"""Deep branches are issued from a thread each, by default, with the loop's results."""

import copy
import itertools
import logging
import random
import threading
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from branchpar import BranchGraph, Each, Node, ParallelBranches, ParallelTrainer
from branchpar.branches.execution import executor
from branchpar.core.placement import visible_accelerators
from tests.ensemble import SGD, Both, nets, squared_error
from tests.loop import Apply, Loop, assert_acts_alike, assert_close, mlp, section, training

two_devices = pytest.mark.accelerators(2)
DEPTH = 12


@pytest.fixture
def shallow_queue(monkeypatch):
    """A dozen operations count as deep, and fill a queue, which keeps the tests quick."""
    monkeypatch.setattr("branchpar.branches.execution.depth.DEEP", DEPTH)
    monkeypatch.setattr(executor, "is_behind", lambda stream: True)


@pytest.fixture(
    params=[
        pytest.param("devices", marks=two_devices),
        pytest.param("streams", marks=pytest.mark.accelerators(1)),
    ]
)
def places(request):
    found = visible_accelerators()
    return found[:2] if request.param == "devices" else [torch.Stream(found[0]) for _ in range(2)]


class Notes(logging.Logger):
    """Branches may share a logger, so what they write here does not keep them on one thread."""

    def __init__(self):
        super().__init__("notes")
        self.seen, self.found = [], {}


def deep(note=lambda: None, depth=DEPTH, after=lambda x: x):
    def forward(self, x):
        note()
        x = self.linear(x)
        for _ in range(depth):
            x = x.tanh()
        return after(x)

    return Apply(forward)


def with_loop(branches, places):
    loop = Loop(copy.deepcopy(branches), [getattr(place, "device", place) for place in places])
    return ParallelBranches(branches, places), loop


def threads_of(make, places, x, calls=4):
    """Return how many threads the last call used."""
    notes = Notes()
    model = ParallelBranches(make(lambda: notes.seen.append(threading.get_ident())), places)
    for _ in range(calls):
        notes.seen.clear()
        model(x)
    return len(set(notes.seen))


def test_each_gets_a_lasting_thread(shallow_queue, places, device):
    notes = Notes()
    seen, note = notes.seen, lambda: notes.seen.append(threading.current_thread())
    model, loop = with_loop([deep(note), deep(note)], places)
    assert_acts_alike(model, loop, training(device), calls=5)
    assert [len(set(seen[start : start + 2])) for start in range(0, 10, 2)] == [1, 1, 1, 2, 2]
    assert len(set(seen)) == 2 and "gets a thread" in " ".join(section(model)["notes"])


def test_threads_can_be_switched_off(shallow_queue, places, device, monkeypatch, caplog):
    def count():
        x = torch.ones(1, 4, device=device)
        return threads_of(lambda note: [deep(note), deep(note)], places, x, calls=6)

    caplog.set_level(logging.DEBUG, "branchpar")
    assert count() == 2 and "threads by the depth of the tasks: [[0], [1]]" in caplog.text
    monkeypatch.setenv("BRANCHPAR_OFF", "fusion, threads")
    assert count() == 1 and "threads is off" in caplog.text
    monkeypatch.setenv("BRANCHPAR_OFF", "thread")
    with pytest.raises(ValueError, match=r"names \['thread'\]"):
        count()


def test_others_stay_on_the_callers_thread(shallow_queue, places, device):
    def compiled(note):
        branch = deep(note)
        branch.linear = torch.compile(branch.linear, backend="aot_eager")
        return [deep(note), branch]

    def static(note):
        inner = ParallelBranches([mlp()], merge="sum", static=True)
        return [deep(note), nn.Sequential(deep(note), inner)]

    def hooked(note):
        branches = [deep(note), deep(note)]
        for branch in branches:
            branch.linear.register_forward_hook(lambda *_: None)
        return branches

    x = torch.ones(2, 4, device=device)
    assert threads_of(lambda note: [deep(note), deep(note, 1)], places, x) == 2
    assert threads_of(lambda note: [deep(note, 1), deep(note, 1)], places, x) == 1
    assert threads_of(lambda note: [deep(note, 1), deep(note)], places, x) == 1  # None is held up.
    assert threads_of(lambda note: [deep(note), deep(note)], device, x) == 1
    assert [threads_of(make, places, x) for make in (compiled, static, hooked)] == [1, 1, 1]


def test_devices_that_keep_up_with_the_host_need_no_threads(shallow_queue, places, device):
    def make(note):
        return [deep(note), deep(note)]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(executor, "is_behind", lambda stream: False)
        assert threads_of(make, places, torch.ones(2, 4, device=device), calls=6) == 1


@pytest.mark.accelerators(1)
def test_a_stream_is_behind_until_its_work_is_done(device):
    torch.ones(1, device=device)
    if device.type == "cuda":
        torch.cuda._sleep(1_000_000_000)
    stream = torch.accelerator.current_stream(device)
    assert executor.is_behind(stream)
    stream.synchronize()
    assert not executor.is_behind(stream)


def from_holder(make, read):
    def scale():
        holder = SimpleNamespace(inner=make())
        return lambda x: x * float(read(holder.inner))

    return scale


def through_a_variable():
    count = 0

    def scale(x):
        nonlocal count
        return x * (count := count + 1)

    return scale


def set_and_undone():
    flags = {"on": False}

    def scale(x):
        flags["on"] = True
        for _ in range(4 * DEPTH):
            x = x + 0.1 * flags["on"]
        flags["on"] = False
        return x

    return scale


def per_thread():
    (local := threading.local()).scale = 2.0
    return lambda x: x * getattr(local, "scale", 1.0)


def switching(x):
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        return x + 1


def rewinding(x):
    with torch.random.fork_rng([]):
        return x + torch.rand(x.shape).to(x.device)


CALLS = [0]


def through_a_global(x):
    CALLS[0] += 1
    return x + (CALLS[0] % 2) / 10


SHARED = {
    "CALLS[0],": lambda: through_a_global,
    "one Generator": from_holder(lambda: np.random.default_rng(0), lambda own: own.random()),
    "one Random": from_holder(lambda: random.Random(0), lambda own: own.random()),
    "one Generator.": from_holder(torch.Generator, lambda own: torch.rand([], generator=own)),
    "one count": from_holder(itertools.count, next),
    "holder.inner": from_holder(list, lambda own: own.append(0) or len(own)),
    "holder.inner,": from_holder(lambda: torch.zeros([]), lambda own: own.add_(1)),
    "holder.inner, which": from_holder(lambda: np.zeros(1), lambda own: own.__iadd__(1)[0]),
    "share count": through_a_variable,
    "flags": set_and_undone,
    "threading.local": per_thread,
    "a setting of torch": lambda: switching,
    "rewinds": lambda: rewinding,
}


@pytest.mark.parametrize("kind", SHARED)
def test_shared_python_state_keeps_the_loops_order(shallow_queue, places, device, kind):
    def branches():
        torch.manual_seed(0)
        after = SHARED[kind]()
        return [deep(depth=4 * DEPTH, after=after), deep(after=after)]

    loop = Loop(branches(), [getattr(place, "device", place) for place in places])
    model = ParallelBranches(branches(), places)
    assert_acts_alike(model, loop, training(device), calls=6)
    (note,) = [own for own in section(model)["notes"] if "are deep" in own]
    assert "share a thread" in note and kind in note


def test_settings_that_are_only_read_may_be_shared(shallow_queue, places, device):
    after = from_holder(lambda: {"scale": [2.0]}, lambda own: own["scale"][0])()
    make = lambda note: [deep(note, after=after), deep(note, after=after)]  # noqa: E731
    assert threads_of(make, places, torch.ones(2, 4, device=device)) == 2


@pytest.mark.accelerators(1)
def test_two_transformers_with_one_configuration_get_threads(shallow_queue, device):
    places = [torch.Stream(device) for _ in range(2)]
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_attention_heads": 1, "intermediate_size": 8, "vocab_size": 8}
    config = transformers.BertConfig(num_hidden_layers=1, **sizes)
    model = ParallelBranches([transformers.BertModel(config).eval() for _ in range(2)], places)
    for _ in range(4):
        model(torch.ones(1, 3, dtype=torch.long, device=device))
    assert "gets a thread" in " ".join(section(model)["notes"])


def test_a_hook_that_comes_later_fires_in_the_loops_order(shallow_queue, places, device):
    model, fired = ParallelBranches([deep(depth=4 * DEPTH), deep()], places), []
    for call in range(8):
        for index in range(2) if call == 4 else ():
            model[index].register_forward_hook(lambda *_, index=index: fired.append(index))
        model(torch.ones(2, 4, device=device))
    assert fired == [0, 1] * 4


@pytest.mark.parametrize("draws_on", ["device", "cpu"])
def test_masks_are_the_loops(shallow_queue, places, device, draws_on):
    def drop(x):
        if draws_on == "cpu":
            return x * torch.rand(x.shape).to(x.device)
        return torch.dropout(x, 0.5, True)

    models = with_loop([deep(depth=3 * DEPTH, after=drop), deep(after=drop)], places)
    assert_acts_alike(*models, training(device), calls=5)


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, partial(torch.autocast, "cpu", torch.float16)]
)
def test_modes_are_carried_over(shallow_queue, places, device, mode):
    def modes():
        cast = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
        return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), cast

    notes, x = Notes(), torch.ones(2, 4, device=device)
    branches = [
        deep(lambda: notes.found.update({threading.get_ident(): modes()})) for _ in range(2)
    ]
    model = ParallelBranches(branches, places)
    with mode():
        for _ in range(4):
            model(x)
        assert list(notes.found.values()) == [modes()] * 2


def test_the_first_branchs_exception_is_raised(shallow_queue, places, device):
    def fail(kind, x):
        if failing:
            raise kind("on purpose")
        return x

    failing, kinds = [], (KeyError, IndexError)
    branches = [deep(depth=DEPTH * n, after=partial(fail, kinds[n == 1])) for n in (4, 1)]
    model, loop = with_loop(branches, places)
    assert_acts_alike(model, loop, training(device), calls=4)
    failing.append(True)
    with pytest.raises(KeyError, match="on purpose") as caught:
        model(torch.ones(3, 4, device=device, requires_grad=True))
    assert "branch '0'" in caught.value.__notes__[0]
    failing.clear()
    assert_acts_alike(model, loop, training(device), calls=2)


def test_control_flow_operators_keep_their_gradients_while_they_are_counted(places, device):
    if device.type == "sim":
        pytest.skip("the compiler does not know simulated devices")

    def choose(self, x):
        return torch.cond(x.sum() > 0, lambda x: self.linear(x), lambda x: -self.linear(x), [x])

    assert_acts_alike(*with_loop([Apply(choose), mlp()], places), training(device), calls=3)


class Two(nn.Module):
    def __init__(self, branches):
        super().__init__()
        self.a, self.b = branches

    def forward(self, x):
        first, second = (own(x.to(own.linear.weight.device)) for own in (self.a, self.b))
        return first.to(x.device) + second.to(x.device)


@two_devices
def test_graphs_of_models(shallow_queue, device):
    loop = Two([deep().to(place) for place in visible_accelerators()[:2]])
    own = copy.deepcopy(loop)
    nodes = {"a": Node(own.a, "x"), "b": Node(own.b, "x"), "sum": Node(torch.add, "a", "b")}
    model = BranchGraph(nodes, inputs=["x"], outputs="sum")
    assert_acts_alike(model, loop, training(device), calls=6)
    assert "gets a thread" in " ".join(section(model)["notes"])


@two_devices
def test_a_chain_needs_no_threads(shallow_queue, device):
    nodes = {"a": Node(deep(), "x"), "b": Node(deep(), "a")}
    graph = BranchGraph(nodes, inputs=["x"], outputs="b", devices=visible_accelerators()[:2])
    for _ in range(5):
        graph(torch.ones(2, 4, device=device))
    assert "are deep" not in " ".join(section(graph)["notes"])


@two_devices
def test_a_trainers_devices(shallow_queue):
    first, second = visible_accelerators()[:2]
    models = nets(4, between=lambda: nn.Dropout(0.2))
    both = Both(models, [first, first, second, second], static=False).run(5)
    assert "gets a thread" in both.notes


@two_devices
def test_losses_that_share_a_generator_keep_their_order(shallow_queue):
    generator, devices = random.Random(0), visible_accelerators()[:2]
    loss = lambda model, x: model(x).mean() * generator.random()  # noqa: E731
    trainer = ParallelTrainer([deep(), deep()], SGD, loss, devices=devices)
    for _ in range(5):
        trainer.step(torch.ones(2, 4, device=devices[0]))
    assert "they draw from one Random" in " ".join(section(trainer)["notes"])


@two_devices
def test_a_loss_that_reads_another_devices_model_comes_after_its_step(shallow_queue):
    devices, notes = visible_accelerators()[:2], Notes()
    models = [model.to(device) for model, device in zip(nets(2), devices, strict=True)]

    def distil(model, x, y):
        notes.seen.append(threading.get_ident())
        return squared_error(model, x, models[0](x.to(devices[0])).detach().to(x.device))

    trainer = ParallelTrainer(models, SGD, Each([squared_error, distil]))
    for _ in range(6):
        trainer.step(torch.ones(2, 4, device=devices[0]), torch.ones(2, 1, device=devices[0]))
    assert set(notes.seen) == {threading.get_ident()}


class Marks(Notes):
    """When the first of 1,500 kernels starts and ends, and when the second branch starts."""

    def note(self, name, device):
        if device.type != "cuda":
            from tests import simulator

            self.found[name] = simulator.mark(name, device)
        elif name == "deep":
            torch.cuda._sleep(2_000_000_000 * self.is_timed)
            self.found[name] = torch.cuda.current_stream(device).record_event()
        else:
            self.found[name] = self.found["deep"].query() if "deep" in self.found else False

    def is_late(self, call, device):
        for self.is_timed in (False, False, False, False, True):
            self.found.clear()
            call()
        if device.type == "cuda":
            return self.found["second"]
        return self.found["deep"].precedes(self.found["second"])

    def branches(self):
        def long(module, x):
            self.note("deep", x.device)
            with torch.no_grad():
                for _ in range(1500):
                    x = x + 1
            x = module.linear(x)
            if x.is_cuda:  # The kernels themselves are too quick to leave the GPU behind.
                with torch.cuda.device(x.device):
                    torch.cuda._sleep(200_000_000)
            return x

        return [Apply(long), Apply(lambda own, x: self.note("second", x.device) or own.linear(x))]


@pytest.mark.parametrize("strategy", ["auto", "streams"])
def test_the_second_branch_does_not_wait_for_room_in_the_first_ones_queue(places, device, strategy):
    marks, x = Marks(), torch.ones(2, 4, device=device)
    model = ParallelBranches(marks.branches(), places, strategy=strategy)
    assert marks.is_late(lambda: model(x), device) == (strategy == "streams")
    assert_close(model(x)[0], model[0].linear(x + 1500))


@two_devices
def test_nor_does_a_trainers_second_device(device):
    marks, x = Marks(), torch.ones(2, 4, device=device)
    devices = visible_accelerators()[:2]
    trainer = ParallelTrainer(marks.branches(), SGD, lambda m, x: m(x).mean(), devices=devices)
    assert not marks.is_late(lambda: trainer.step(x), device)
