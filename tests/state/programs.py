"""Random programs that keep numbers in all kinds of places, and read or write some of them."""

import random
import sys
import textwrap
import types

# How a place is made at the top of a file or in a function, and the expression for its number.
PLACES = {
    "global": ("{n} = 1.0", "{n}"),
    "closure": ("{n} = 1.0", "{n}"),
    "object": ("{n} = Plain(beta=1.0)", "{n}.beta"),
    "nested object": ("{n} = Plain(loss=Plain(weights=Plain(kl=1.0)))", "{n}.loss.weights.kl"),
    "dict": ("{n} = {{'rate': 1.0, 'other': 0}}", "{n}['rate']"),
    "dict by a variable": ("{n}, {n}_key = {{'rate': 1.0}}, 'rate'", "{n}[{n}_key]"),
    "list": ("{n} = [0.0, [1.0]]", "{n}[1][0]"),
    "objects in a list": ("{n} = [Plain(gain=0.0), Plain(gain=1.0)]", "{n}[-1].gain"),
    "class attribute": ("class {n}:\n    level = 1.0", "{n}.level"),
    "base class": ("class {n}:\n    level = 1.0\nclass {n}_heir({n}): pass", "{n}.level"),
    "a name of nn.Module's": ("{n} = Plain(_buffers=[1.0])", "{n}._buffers[0]"),
    "a group called training": ("{n} = Plain(training=Plain(beta=1.0))", "{n}.training.beta"),
    "singleton": ("class {n}(metaclass=Singleton):\n    scale = 1.0", "{n}().scale"),
    "slots": ("{n} = Slotted()", "{n}.width"),
    "dataclass": ("{n} = Settings()", "{n}.decay"),
    "namespace": ("{n} = types.SimpleNamespace(temp=1.0)", "{n}.temp"),
    "property": ("{n} = Hidden()", "{n}.value"),
    "__getattr__": ("{n} = Forwarding(Plain(depth=1.0))", "{n}.depth"),
    "Python module": ("{n} = types.ModuleType('settings'); {n}.alpha = 1.0", "{n}.alpha"),
    "default": ("def {n}(table={{'k': 1.0}}):\n    return table", "{n}()['k']"),
    "keyword default": ("def {n}(*, box=Plain(k=1.0)):\n    return box", "{n}().k"),
    "function's attribute": ("def {n}(): pass\n{n}.calls = 1.0", "{n}.calls"),
    "cached function": ("{n} = functools.cache(lambda: Plain(lazy=1.0))", "{n}().lazy"),
    "array": ("{n} = np.ones(3)", "{n}[2]"),
}
# Other ways to read the same number.
READS = {
    "base class": ["{n}_heir().level", "{n}_heir.level"],
    "object": [
        "getattr({n}, 'be' + 'ta'.lower())",
        "vars({n})['beta']",
        "beta_of({n})",
        "getattr({n}, f'be{{chr(116)}}a')",
    ],
    "nested object": [
        "operator.attrgetter('loss.weights.kl')({n})",
        "Tool().kl_of({n}.loss)",
        "along({n}, ['loss', 'weights', 'kl'])",
    ],
    "dict": ["{n}.get('rate', 0)", "max({n}.values())", "(lambda rate, other: rate)(**{n})"],
    "objects in a list": ["sum(item.gain for item in {n})", "[item.gain for item in {n}][1]"],
    "dataclass": ["dataclasses.asdict({n})['decay']", "dataclasses.replace({n}).decay"],
}
# What surrounds a statement.
SHAPES = [
    "{s}",
    "if total:\n    {s}",
    "for _ in range(1):\n    {s}",
    "try:\n    raise KeyError\nexcept KeyError:\n    {s}",
    "with contextlib.nullcontext():\n    {s}",
    "match total:\n    case 0: pass\n    case _:\n        {s}",
]
# Writes that leave nothing behind.
HARMLESS = [
    "mine = Plain(beta=2.0, log=[]); mine.log.append(total); mine.beta += 1",
    "was, flags.busy = flags.busy, True; flags.busy = was",
    "flags.stack.append(total); flags.stack.pop()",
    "logging.getLogger('programs').debug('total %s', total)",
    "math_of(3)",
    "flags.table.setdefault('once', 1)",
]
PRELUDE = """
import contextlib, dataclasses, functools, logging, operator, types
import numpy as np

class Plain:
    def __init__(self, **values):
        vars(self).update(values)

class Singleton(type):
    instances = {}
    def __call__(cls):
        if cls not in cls.instances:
            cls.instances[cls] = super().__call__()
        return cls.instances[cls]

class Slotted:
    __slots__ = ("width",)
    def __init__(self):
        self.width = 1.0

@dataclasses.dataclass
class Settings:
    decay: float = 1.0

class Hidden:
    _value = 1.0
    value = property(lambda self: self._value, lambda self, v: setattr(self, "_value", v))

class Forwarding:
    def __init__(self, inner):
        object.__setattr__(self, "inner", inner)
    def __getattr__(self, name):
        return getattr(self.inner, name)
    def __setattr__(self, name, value):
        setattr(self.inner, name, value)

class Tool:
    def kl_of(self, loss):
        weights = loss.weights
        return weights.kl

def along(config, names):
    for name in names:
        config = getattr(config, name)
    return config

def beta_of(config):
    return config.beta

math_of = functools.lru_cache(lambda n: n * n)
flags = Plain(busy=False, stack=[], table={})
"""


class Program:
    """``factor()`` reads some of the places. With ``writes``, it also adds to one of them.

    Attributes:
        used: The indices of the places that it reads or writes.
        values: Returns the number in each place.
        put: Sets the number in a place, by its index.
    """

    def __init__(self, seed, *, writes=False, count=4):
        chooser = random.Random(seed)
        self.kinds = chooser.sample(list(PLACES), count)
        self.used = range(count - 1)
        self.source = _source(chooser, self.kinds, writes)
        sys.modules["program"] = module = types.ModuleType("program")  # Dataclasses look there.
        try:
            exec(compile(self.source, "program.py", "exec"), vars(module))
        finally:
            del sys.modules["program"]
        self.factor, self.values, self.put = module.build()


def _source(chooser, kinds, writes):
    top, inside, body, targets, declared = [PRELUDE], [], [], [], []
    written = chooser.randrange(len(kinds) - 1) if writes else None
    for index, kind in enumerate(kinds):
        name, (making, target) = f"place{index}", PLACES[kind]
        is_global = kind == "global" or (kind != "closure" and chooser.random() < 0.5)
        (top if is_global else inside).append(making.format(n=name))
        targets.append(target := target.format(n=name))
        declaration = f"{'global' if is_global else 'nonlocal'} {name}"
        declared.append(declaration)
        statement = f"total += {chooser.choice([target, *READS.get(kind, ())]).format(n=name)}"
        if index == written:
            statement = f"{target} += 0.125" + chooser.choice(["", f"; {statement}"])
        if index == len(kinds) - 1:  # The last place is never used.
            declaration, statement = "pass", chooser.choice(HARMLESS)
        lines = chooser.choice(SHAPES).format(s=statement)
        if chooser.random() < 0.5:
            helper = _function(f"helper{index}(total)", declaration, lines, "return total")
            (top if is_global and chooser.random() < 0.5 else inside).append(helper)
            body.append(f"total = helper{index}(total)")
        else:
            body += [declaration, lines]
    puts = [f"if index == {i}: {target} = value" for i, target in enumerate(targets)]
    inside += [
        _function("factor()", "total = 1.0", *body, "return float(total) / 4"),
        _function("values()", f"return [{', '.join(targets)}]"),
        _function("put(index, value)", *declared, *puts),
    ]
    return "\n".join([*top, _function("build()", *inside, "return factor, values, put")])


def _function(header, *statements):
    return f"def {header}:\n" + textwrap.indent("\n".join(statements), "    ")
