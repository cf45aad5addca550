"""Whatever is changed between two steps, the next one gives the plain loop's results."""

import collections
import contextvars
import copy
import ctypes
import dataclasses
import enum
import functools
import logging
import random
import threading
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn

from branchpar import Each, FallbackWarning
from tests.ensemble import Both, net, nets, squared_error
from tests.front_ends import FRONT_ENDS, WARM, Twins
from tests.loop import Apply, mlp

needs_replay = pytest.mark.accelerators(1)


class Plain:
    def __init__(self, **values):
        vars(self).update(values)

    def __call__(self):
        return self.w[0]

    def read(self):
        return self.w[0]


class Slotted:
    __slots__ = ("__w",)

    def __init__(self):
        self.__w = [1.0]

    @property
    def w(self):
        return self.__w


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    w: list


class AttributeDict(dict):
    def __getattr__(self, name):
        if name not in self:
            raise AttributeError(name)
        return self[name]


def chain(length):
    return functools.reduce(lambda inner, _: Plain(next=inner), range(length), Plain(w=[1.0]))


def end_of(link):
    while hasattr(link, "next"):
        link = link.next
    return link.w


class SelfDict(dict):
    def __init__(self, **values):
        super().__init__(values)
        self.__dict__ = self


KEPT = []


def kept(value):
    KEPT.append(value)
    return value


def carrying(value):
    value.w = [1.0]
    return value


def context_variable():
    (variable := contextvars.ContextVar("w")).set([1.0])
    return variable


def scheduler():
    return torch.optim.lr_scheduler.StepLR(torch.optim.SGD([torch.ones(1)], lr=1.0), 1)


# How a setting is held, and the way to a container whose first item it is.
HOLDERS = {
    "a list in an object": (lambda: Plain(w=[1.0]), lambda cfg: cfg.w),
    "a chain of objects": (lambda: chain(30), end_of),
    "nested containers": (lambda: {"a": ([{"b": [[1.0]]}],)}, lambda cfg: cfg["a"][0][0]["b"][0]),
    "slots": (Slotted, lambda cfg: cfg.w),
    "a frozen dataclass": (lambda: Frozen([1.0]), lambda cfg: cfg.w),
    "a dict of attributes": (lambda: AttributeDict(w=[1.0]), lambda cfg: cfg.w),
    "a UserDict": (lambda: collections.UserDict(w=[1.0]), lambda cfg: cfg["w"]),
    "an OrderedDict": (lambda: collections.OrderedDict({0: 1.0}), lambda cfg: cfg),
    "a deque": (lambda: collections.deque([1.0]), lambda cfg: cfg),
    "a long array": (lambda: np.ones(5000), lambda cfg: cfg),
    "an array of objects": (lambda: np.array([1.0, None]), lambda cfg: cfg),
    "a bound method": (lambda: Plain(w=[1.0]).read, lambda cfg: cfg.__self__.w),
    "a partial": (lambda: functools.partial(max, [1.0]), lambda cfg: cfg.args[0]),
    "a class": (lambda: type("Config", (), {"w": [1.0]}), lambda cfg: cfg.w),
    "an object's class": (lambda: type("Config", (), {"w": [1.0]})(), lambda cfg: cfg.w),
    "a Python module": (lambda: module_with(w=[1.0]), lambda cfg: cfg.w),
    "a weak reference": (lambda: weakref.ref(kept(Plain(w=[1.0]))), lambda cfg: cfg().w),
    "a weak proxy": (lambda: weakref.proxy(kept(Plain(w=[1.0]))), lambda cfg: cfg.w),
    "a thread's local": (lambda: carrying(threading.local()), lambda cfg: cfg.w),
    "a context variable": (context_variable, lambda cfg: cfg.get()),
    "a function's attribute": (lambda: carrying(lambda: None), lambda cfg: cfg.w),
    "a tensor's attribute": (lambda: carrying(torch.empty(0, device="meta")), lambda cfg: cfg.w),
    "an array's attribute": (lambda: carrying(np.ma.ones(1)), lambda cfg: cfg.w),
    "an object in an array": (lambda: np.array([Plain(w=[1.0])]), lambda cfg: cfg[0].w),
    "an enum": (lambda: enum.Enum("Kind", {"A": [1.0]}).A, lambda cfg: cfg.value),
    "ctypes": (lambda: (ctypes.c_double * 1)(1.0), lambda cfg: cfg),
    "a view of a dict": (lambda: {0: [1.0]}.values(), lambda cfg: next(iter(cfg))),
    "a ChainMap": (lambda: collections.ChainMap({"w": [1.0]}), lambda cfg: cfg["w"]),
    "a key called items": (lambda: SelfDict(items=[1.0]), lambda cfg: cfg["items"]),
    "a scheduler": (scheduler, lambda cfg: cfg.get_last_lr()),
    "a computed name": (lambda: Plain(w7=[1.0]), lambda cfg: getattr(cfg, f"w{3 + 4}")),
}


def module_with(**values):
    vars(module := types.ModuleType("settings")).update(values)
    return module


def reading(make, way, front_end, device):
    def scaled(note):
        return Apply(
            lambda self, x: note() or self.linear(x) * float(self.way(self.cfg)[0]), way=way
        )

    twins = Twins(scaled, front_end, device)
    for model in twins.models:
        model.tested.cfg = make()
    return twins


def assert_obeys(twins, way):
    twins.run(WARM - 2)
    assert twins.run(1) == []
    for model in twins.models:
        way(model.tested.cfg)[0] = 5.0
    twins.run(2)


@needs_replay
@pytest.mark.parametrize("holder", HOLDERS)
def test_a_setting_however_it_is_held(device, holder):
    assert_obeys(reading(*HOLDERS[holder], "static merged", device), HOLDERS[holder][1])


@needs_replay
def test_a_loggers_level(device):
    twins = reading(
        lambda: logging.Logger("own"), lambda c: [c.isEnabledFor(10)], "captured", device
    )
    twins.run(WARM)
    assert twins.run(1) == []
    for model in twins.models:
        model.tested.cfg.setLevel(logging.ERROR)
        model.tested.cfg.disabled = True
    twins.run(2)


@needs_replay
def test_a_dead_proxy_and_a_hook_that_is_never_fired_do_no_harm(device):
    make, way = HOLDERS["a list in an object"]
    twins, other = reading(make, way, "static merged", device), nn.Identity()
    other.register_forward_hook(print)
    vars(twins.models[0].tested).update(gone=weakref.proxy(Plain()), owner=Plain(spare=other))
    assert_obeys(twins, way)


@needs_replay
@pytest.mark.parametrize("front_end", ["static merged", "captured", "trainer"])
def test_a_setting_that_changes_before_every_call_is_named(device, front_end):
    twins = reading(*HOLDERS["a list in an object"], front_end, device)
    with pytest.warns(FallbackWarning, match=r"cfg\.w\[0\] changes between nearly all calls"):
        for step in range(12):
            for model in twins.models:
                model.tested.cfg.w[0] = 1 + step / 100
            twins.run(1)


@needs_replay
@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_a_nested_setting_in_every_front_end(device, front_end):
    make, way = HOLDERS["a list in an object"]
    assert_obeys(reading(make, way, front_end, device), way)


def test_a_nested_setting_of_a_fused_model(device):
    def scaled():
        return Apply(lambda self, x: x * self.cfg.w[0], cfg=Plain(w=[1.0]))

    both = Both(nets(3, scaled), device).run(8)
    assert both.runs_as == ["fused"] * 3
    both.change(lambda side: side.models[1][1].cfg.w.__setitem__(0, 5.0)).run(2)


@needs_replay
@pytest.mark.parametrize("front_end", ["captured", "trainer"])
def test_state_that_no_code_names_may_be_large_or_change_all_the_time(device, front_end):
    make, way = HOLDERS["a list in an object"]
    twins = reading(make, way, front_end, device)
    owners = [Plain(progress=Plain(count=0), log=logging.getLogger()) for _ in twins.models]
    for model, owner in zip(twins.models, owners, strict=True):
        model.tested.owner = owner
    for _ in range(WARM + 2):
        owners[0].progress.count += 1
        in_python = twins.run(1)
    assert in_python == []
    owners[0].samples = twins.models[0].tested.history = [[0.0]] * 50_000
    twins.run(WARM)
    assert twins.run(1) == []
    for model in twins.models:
        model.tested.cfg.w[0] = 5.0
    twins.run(1)


@needs_replay
@pytest.mark.parametrize(
    "front_end", ["static merged", "static parallelize", "captured", "trainer"]
)
def test_a_model_that_reads_too_much_is_not_replayed_and_says_so(device, front_end):
    twins = reading(lambda: [1.0] * 50_000, lambda cfg: cfg, front_end, device)
    with pytest.warns(FallbackWarning, match="cfg holds more than can be checked"):
        twins.run(WARM)
    for model in twins.models:
        model.tested.cfg[0] = 5.0
    assert twins.run(1)


def test_a_second_parameter_hook_counts_at_once(device):
    both = Both(nets(3), device)
    both.change(lambda side: side.models[0][0].weight.register_hook(torch.clone))
    with pytest.warns(FallbackWarning, match="a parameter has a hook"):
        both.run(8)
        both.change(lambda side: side.models[1][0].weight.register_hook(torch.zeros_like)).run(2)


@pytest.mark.parametrize("changed", range(3))
def test_the_closure_of_any_fused_model(device, changed):
    def loss_with(scale):
        return lambda model, x, y: squared_error(model, x, y) * scale[0]

    scales = [[1.0] for _ in range(3)]
    both = Both(nets(3), device, loss=Each(list(map(loss_with, scales)))).run(6)
    assert both.runs_as == ["fused"] * 3
    scales[changed][0] = 0.5
    both.run(2)


# Any change at any step


class Subject(nn.Module):
    gain = 1.0

    def __init__(self):
        super().__init__()
        self.layers = mlp(nn.BatchNorm1d(4), nn.LeakyReLU())
        del self.layers[3]  # Torch then keeps the layers in an OrderedDict.
        self.cfg = Plain(w=[1.0], inner=Plain(table={"a": 0.0, "b": 0.5}), array=np.zeros(2))
        self.register_buffer("shift", torch.zeros(4))

    def forward(self, x):
        offset = next(iter(self.cfg.inner.table.values())) + float(self.cfg.array[1])
        return (self.layers(x) + self.shift + offset) * self.cfg.w[0] * self.gain


def _set_data(function):
    return lambda m, _: setattr(m.layers[0].weight, "data", function(m.layers[0].weight.data))


def _set_state(function):
    def change(model, optimizer):
        for parameter in model.layers[0].parameters():
            if (mean := optimizer.state.get(parameter, {}).get("exp_avg")) is not None:
                mean.data = function(mean.data)

    return change


def _set_group(**values):
    return lambda _, optimizer: optimizer.param_groups[0].update(values)


def _replace_weight(model, optimizer):
    weight = nn.Parameter(model.layers[3].weight.detach() * 0.5)
    model.layers[3].weight = weight
    optimizer.add_param_group({"params": [weight]})


def _reorder(table):
    key = next(iter(table))
    table[key] = table.pop(key)


def _reload(_, optimizer):
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))


CHANGES = {
    "list": lambda m, _: m.cfg.w.__setitem__(0, m.cfg.w[0] * 1.5),
    "order of a dict": lambda m, _: _reorder(m.cfg.inner.table),
    "array": lambda m, _: m.cfg.array.__iadd__(0.25),
    "object": lambda m, _: setattr(m.cfg, "inner", Plain(table={"c": -1.0})),
    "__dict__": lambda m, _: setattr(m.cfg, "__dict__", vars(m.cfg) | {"w": [0.5]}),
    "shadowed class attribute": lambda m, _: setattr(m, "gain", 0.5),
    "class": lambda m, _: setattr(m, "__class__", type("Other", (Subject,), {"gain": 2.0})),
    "slope": lambda m, _: setattr(m.layers[2], "negative_slope", 0.4),
    "eval": lambda m, _: m.train(not m.training),
    "layer": lambda m, _: m.layers.__setitem__(2, nn.LeakyReLU(0.8)),
    "forward": lambda m, _: setattr(m.layers[2], "forward", torch.sin),
    "order of layers": lambda m, _: [m.layers._modules.move_to_end(key) for key in "13"],
    "transposed": _set_data(torch.t),
    "new data": _set_data(lambda data: data * 0.5),
    "in place": lambda m, _: m.layers[0].weight.data.mul_(0.5),
    "buffer": lambda m, _: setattr(m, "shift", m.shift + 1),
    "frozen": lambda m, _: m.layers[0].weight.requires_grad_(False),
    "weight": _replace_weight,
    "forward hook": lambda m, _: m.layers[0].register_forward_hook(lambda _, x, y: y * y),
    "pre-hook": lambda m, _: m.layers.register_forward_pre_hook(lambda _, x: x[0].tanh()),
    "gradient hook": lambda m, _: m.layers[3].bias.register_hook(torch.zeros_like),
    "optimizer hook": lambda m, o: o.register_step_post_hook(lambda *_: m.shift.add_(0.1)),
    "rate": _set_group(lr=0.05),
    "decay": _set_group(weight_decay=0.3),
    "betas": _set_group(betas=(0.5, 0.9)),
    "maximize": _set_group(maximize=True),
    "state cleared": lambda _, optimizer: optimizer.state.clear(),
    "state in other memory": _set_state(lambda data: data * 0.5),
    "state transposed": _set_state(torch.t),
    "state reloaded": _reload,
    "count": lambda _, optimizer: [own["step"].add_(5) for own in optimizer.state.values()],
}


def plan_of(seed, share):
    """Each of the changes is in exactly one of the shares, at a random step."""
    chooser, names = random.Random(seed), list(CHANGES)
    chooser.shuffle(names)
    return [(chooser.choice([1, 3, 6, 6, 7]), name) for name in names[share::SHARES]]


SHARES = 7


@needs_replay
@pytest.mark.filterwarnings("ignore::branchpar.FallbackWarning")
@pytest.mark.parametrize("share", range(SHARES))
@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_random_changes(device, front_end, share):
    if device.type == "sim" and (share + list(FRONT_ENDS).index(front_end)) % 3:
        pytest.skip("simulated devices are slow, so they take a third")
    twins = Twins(lambda note: Subject(), front_end, device)
    twins.tolerances = {"rtol": 2e-3, "atol": 2e-4}
    for steps, name in plan_of(front_end, share):
        twins.run(steps)
        for model, optimizer in zip(twins.models, twins.optimizers, strict=True):
            CHANGES[name](model.tested, optimizer)
        twins.run(1)


@pytest.mark.real_devices
@pytest.mark.filterwarnings("ignore::branchpar.FallbackWarning")
@pytest.mark.parametrize("name", CHANGES)
def test_each_change_to_one_of_some_fused_models(device, name):
    chooser = random.Random(name)
    both = Both([net(Subject()).double() for _ in range(3)], device).run(chooser.randint(5, 8))
    assert both.runs_as == ["fused"] * 3
    index = chooser.randrange(3)
    both.change(lambda side: CHANGES[name](side.models[index][1], side.optimizers[index]))
    both.run(7, rtol=1e-7, atol=1e-9)
