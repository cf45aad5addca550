"""A checkpoint also knows the settings that its code reads without naming them.

The oracle is a fresh run without a checkpoint: if its losses differ, a resume must be refused.
"""

import copy
import dataclasses
import json
import logging
import operator
import os
import random
import sys
from argparse import Namespace
from decimal import Decimal
from functools import partial
from types import ModuleType, SimpleNamespace

import pytest
import torch
from torch import nn

from branchpar import ParallelTrainer
from tests.commands import run
from tests.ensemble import ADAM, net, squared_error
from tests.sweep.test_resume import X, Y

pytestmark = pytest.mark.real_devices

KEY = "a"
NAME = f"weight_{KEY}"


@dataclasses.dataclass
class Record:
    weight_a: float
    weight_b: float = 0.0


class Plain:
    def __init__(self, weight_a):
        self.weight_a = weight_a


class Slotted:
    __slots__ = ("weight_a",)
    __init__ = Plain.__init__


def as_module(weight_a):
    vars(module := ModuleType("settings")).update(weight_a=weight_a)
    return module


HOLDERS = {
    "an object": Plain,
    "slots": Slotted,
    "a dataclass": Record,
    "a namespace": Namespace,
    "a class": lambda weight_a: type("Config", (), {NAME: weight_a}),
    "a class attribute": lambda weight_a: type("Config", (), {NAME: weight_a})(),
    "a Python module": as_module,
}


def look_up(name, source):
    alias = source
    return getattr(alias, name)


def in_a_loop(cfg):
    for _, part in enumerate([cfg]):
        return look_up(source=part, name=NAME)


def weighted(read):
    return {"loss": lambda model, x, y: squared_error(model, x, y) * read()}


def without_source(cfg):
    return weighted(eval("lambda: getattr(cfg, NAME)", {"cfg": cfg, "NAME": NAME}))


def by_argument(cfg, model, x, y):
    return squared_error(model, x, y) * getattr(cfg, NAME)


def by_default(cfg):
    return {"loss": lambda model, x, y, cfg=cfg: by_argument(cfg, model, x, y)}


def in_the_batch(cfg):
    return {"loss": lambda model, x, y, c: by_argument(c, model, x, y), "batches": [(X, Y, cfg)]}


def nested(cfg):
    outer = SimpleNamespace(inner={"parts": [cfg]})
    return weighted(lambda: getattr(outer.inner["parts"][0], NAME))


READERS = {
    "getattr": lambda cfg: weighted(lambda: getattr(cfg, f"weight_{KEY}")),
    "vars": lambda cfg: weighted(lambda: vars(cfg)[NAME]),
    "__dict__": lambda cfg: weighted(lambda: cfg.__dict__[NAME]),
    "attrgetter": lambda cfg: weighted(lambda: operator.attrgetter(NAME)(cfg)),
    "asdict": lambda cfg: weighted(lambda: sum(dataclasses.asdict(cfg).values())),
    "astuple": lambda cfg: weighted(lambda: dataclasses.astuple(cfg)[0]),
    "format": lambda cfg: weighted(lambda: float("{0.weight_a}".format(cfg))),  # noqa: UP030, UP032
    "an f-string": lambda cfg: weighted(lambda: len(f"{cfg}")),
    "a library": lambda cfg: weighted(lambda: len(json.dumps(cfg, default=vars))),
    "a copy": lambda cfg: weighted(lambda: getattr(copy.copy(cfg), NAME)),
    "helpers": lambda cfg: weighted(lambda: in_a_loop(cfg)),
    "a partial": lambda cfg: {"loss": partial(by_argument, cfg)},
    "a default": by_default,
    "a batch": in_the_batch,
    "nested": nested,
    "no source": without_source,
}


class Gain(nn.Module):
    def __init__(self, value):
        super().__init__()
        setattr(self, NAME, value)

    def forward(self, x):
        return x


class OwnGain(Gain):
    def forward(self, x):
        return x * getattr(self, NAME)


class Dispatching:
    def __init__(self, value):
        self.value = value

    def term_a(self):
        return self.value

    def __call__(self, model, x, y):
        return squared_error(model, x, y) * getattr(self, f"term_{KEY}")()


def of_the_layers(model, x, y):
    return squared_error(model, x, y) * sum(getattr(m, NAME, 0) for m in model.modules())


def by_key(value):
    cfg = {"scale": 1, NAME: value}
    return weighted(lambda: cfg["scale"] * cfg[f"weight_{KEY}"])


def by_values(value):
    cfg = {"scale": 1, NAME: value}
    return weighted(lambda: cfg["scale"] * sum(cfg.values()))


def added(value):
    cfg = Namespace(**{"gain": value} if value > 1 else {})
    return weighted(lambda: getattr(cfg, "gain", 1))


def appended(value):
    steps = [torch.tanh, torch.sin][: 1 + (value > 1)]
    return weighted(lambda: sum(step(torch.ones(())) for step in steps))


def hooked(value):
    layer = nn.Tanh()
    if value > 1:
        layer.register_forward_hook(lambda module, args, output: 2 * output)
    return {"layer": layer}


def from_a_factory(value):
    def make(gain):
        class Made(nn.Module):
            def forward(self, x):
                return x * gain

        return Made()

    return {"layer": nn.Sequential(make(value), make(1.0))}


def wrapped(value):
    cfg = LIBRARY["Config"](gain=value, id=random.SystemRandom().random())
    return weighted(lambda: cfg.gain)


def by_global(value):
    return weighted(eval("lambda: globals()[NAME]", {NAME: value, "NAME": NAME}))


def by_environment(value):
    os.environ["SWEEP_WEIGHT"] = str(value)
    return weighted(lambda: float(os.getenv("SWEEP_WEIGHT")))


def prior(value):
    normal = torch.distributions.Independent(torch.distributions.Normal(X[0], value), 1)
    return weighted(lambda: normal.log_prob(X[1]))


def scaler(value):
    fitted = pytest.importorskip("sklearn.preprocessing").StandardScaler().fit(X.numpy() * value)
    return {"prepare": lambda x, y: (torch.from_numpy(fitted.transform(x.numpy())), y)}


def validated(value):
    config = pytest.importorskip("pydantic").create_model("C", __module__=__name__, weight_a=float)
    cfg = config(weight_a=value)
    return weighted(lambda: sum(cfg.model_dump().values()))


class Damped(torch.optim.SGD):
    def __init__(self, parameters, damping):
        super().__init__(parameters, lr=0.1)
        self.damping, self.steps = damping, 0

    def step(self):
        self.steps += 1
        for weight in self.param_groups[0]["params"]:
            weight.grad /= self.damping * self.steps
        super().step()


def with_hook(register):
    def build(value):
        register(layer := nn.Linear(4, 4), value)
        nn.init.eye_(layer.weight), nn.init.zeros_(layer.bias)
        return {"layer": layer, "optimizer": partial(torch.optim.SGD, lr=0.1)}

    return build


LIBRARY = {"__name__": "numpy.made_up"}
exec(
    """
class Private:
    def __init__(self, weight):
        self._weight, self._calls, self._is_ready, self._cache = weight, 0, False, None

    def __call__(self):
        if not self._is_ready:
            self._is_ready, self._cache = True, lambda: self._weight
        return self._cache()

class Annealing(Private):
    def __call__(self):
        self._calls += 1
        return self._weight / self._calls

class Config:
    def __init__(self, **items):
        self._items = items

    def __getattr__(self, name):
        return self._items[name] if name in self._items else object.__getattribute__(self, name)

def closure(weight):
    return lambda: weight

class Decay:
    def __init__(self, weight):
        self.weight = weight

    def update(self, model):
        next(model.parameters()).data /= self.weight
""",
    LIBRARY,
)


def decayed(value):
    decay = LIBRARY["Decay"](value)

    def loss(model, x, y):
        decay.update(model)
        return squared_error(model, x, y)

    return {"loss": loss}


CHANGES = {
    "a library's object that changes the model": decayed,
    **{
        f"getattr of {k}": lambda v, k=k: READERS["getattr"](HOLDERS[k](weight_a=v))
        for k in HOLDERS
    },
    **{name: lambda v, name=name: READERS[name](Record(v)) for name in READERS},
    "self": lambda value: {"layer": OwnGain(value)},
    "the model's layers": lambda value: {"layer": Gain(value), "loss": of_the_layers},
    "a method": lambda value: {"loss": Dispatching(value)},
    "a key": by_key,
    "a dict's values": by_values,
    "a new attribute": added,
    "a longer list": appended,
    "a new hook": hooked,
    "a backward hook": with_hook(
        lambda layer, v: layer.register_full_backward_hook(lambda _, g, __: (g[0] * v,))
    ),
    "a weight's hook": with_hook(lambda layer, v: layer.weight.register_hook(lambda g: g * v)),
    "an optimizer's attribute": lambda value: {"optimizer": partial(Damped, damping=value)},
    "classes of one name": from_a_factory,
    "a library's configuration": wrapped,
    "globals()": by_global,
    "the environment": by_environment,
    "a bound method": lambda value: weighted(partial({NAME: value}.get, NAME)),
    "a decimal": lambda value: weighted(partial(float, Decimal(value))),
    "a distribution": prior,
    "scikit-learn": scaler,
    "pydantic": validated,
    "private state": lambda value: weighted(LIBRARY["Private"](value)),
    "private state that changes": lambda value: weighted(LIBRARY["Annealing"](value)),
    "a library's closure": lambda value: weighted(LIBRARY["closure"](value)),
}


def losses(arguments, epochs, **options):
    torch.manual_seed(0)
    model = net(arguments.pop("layer", nn.Tanh()))
    trainer = ParallelTrainer(
        [model], arguments.pop("optimizer", ADAM), arguments.pop("loss", squared_error)
    )
    return trainer.fit(**{"batches": [(X, Y)]} | arguments, epochs=epochs, **options).train


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_that_gives_other_losses_is_refused(name, tmp_path, monkeypatch):
    monkeypatch.setenv("SWEEP_WEIGHT", "")
    build, saving = CHANGES[name], {"checkpoint": tmp_path / "a.pt", "resume": True}
    losses(build(1.0), 1, **saving)
    assert torch.equal(losses(build(1.0), 2, **saving), unbroken := losses(build(1.0), 2))
    assert not torch.equal(losses(build(2.25), 2), unbroken)
    with pytest.raises(ValueError, match="is of another sweep"):
        losses(build(2.25), 2, **saving)


class Writer:
    """A library's log, which has another folder in each run."""

    __module__ = "numpy"

    def __init__(self):
        self.folder = random.SystemRandom().random()

    def add_scalar(self, name, value):
        return self.folder


class Block(nn.Module):
    def __init__(self, args):
        super().__init__()
        self.args, self.run_id = args, random.SystemRandom().random()

    def forward(self, x):
        args = self.args
        return scale_by(x, args) if args is not None and getattr(args, "scale", None) else x


class Stack(Block):
    def __init__(self, args):
        super().__init__(args)
        self.blocks = nn.ModuleList([Block(args), Block(args)])

    def forward(self, x):
        for _, block in enumerate(self.blocks):
            x = block(x)
        return x


def scale_by(x, options):
    return torch.mul(x, options.scale)


def ordinary(epochs):
    """Return a sweep that reads one object by computed names, and has ids and logs beside it."""
    args, cfg = Namespace(scale=2, epochs=epochs, id=random.SystemRandom().random()), Record(1.0)
    table, writer, log = vars(args).copy(), Writer(), logging.getLogger("sweep")

    def loss(model, x, y, options=args):
        error = scale_by(squared_error(model, x, y), options) * getattr(cfg, f"weight_{KEY}")
        writer.add_scalar("loss", error)
        log.debug("loss: %s", error)
        return error * table["scale"] * table.get("gain", 1)

    return {"layer": Stack(args), "loss": loss}


def of_libraries(epochs):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 4, "num_attention_heads": 1, "intermediate_size": 4, "vocab_size": 4}
    bert = transformers.BertModel(transformers.BertConfig(num_hidden_layers=1, **sizes))
    layers, prepare = nn.ModuleList([bert, nn.LSTM(4, 4)]), scaler(1.0)["prepare"]
    metric, penalty = pytest.importorskip("torchmetrics").MeanSquaredError(), prior(1.0)["loss"]
    (layer := Gain(1)).inner = layers

    def loss(model, x, y):
        x = layers[1](layers[0](inputs_embeds=x[None]).last_hidden_state[0])[0]
        return penalty(model, x, y), {"error": metric(model(x).detach(), y)}

    return {"layer": layer, "loss": loss, "prepare": prepare}


def resume_all(folder, epochs):
    for build in (ordinary, of_libraries):
        saving = {"checkpoint": f"{folder}/{build.__name__}.pt", "resume": True}
        resumed = losses(build(epochs), epochs, **saving)
        assert torch.equal(resumed, losses(build(epochs), epochs))


def test_an_unchanged_sweep_resumes_in_a_new_process(tmp_path):
    resume_all(tmp_path, 1)
    code = f"from {__name__} import resume_all; resume_all({str(tmp_path)!r}, 2)"
    run(sys.executable, "-c", code)


def test_a_module_that_the_loss_imports_counts(tmp_path, monkeypatch):
    def loss(model, x, y):
        from sweep_settings import WEIGHT

        return WEIGHT * squared_error(model, x, y)

    def run_with(weight, epochs):
        (tmp_path / "sweep_settings.py").write_text(f"WEIGHT = {weight}")
        sys.modules.pop("sweep_settings", None)
        return losses({"loss": loss}, epochs, checkpoint=tmp_path / "a.pt", resume=True)

    monkeypatch.syspath_prepend(tmp_path)
    run_with(1.0, 1)
    assert torch.equal(run_with(1.0, 2), losses({"loss": loss}, 2))
    with pytest.raises(ValueError, match=r"WEIGHT was 1\.0, not 2\.25"):
        run_with(2.25, 2)
