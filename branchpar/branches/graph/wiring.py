"""``Node``, and the wiring that validates a graph's nodes and sorts them topologically."""

import heapq
from collections.abc import Callable, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

from ...core.pickles import public
from ...core.summary import listed

_MOST_NAMED = 8
# A node's inputs by position and by keyword, as the user wrote them.
Wires = tuple[tuple[str, ...], dict[str, str]]


@public
class Node:
    """A node of a ``BranchGraph``: a module or a function, and the names of its inputs.

    A name is that of an input of the graph or of another node. ``"a.0"`` and ``"a.logits"`` select
    a part of it, by index, key or attribute.
    """

    def __init__(self, run: Callable[..., Any], /, *inputs: str, **keywords: str) -> None:
        if not callable(run) or isinstance(run, type):
            raise TypeError(f"a Node takes a module or a function first, not {run!r}.")
        for name in (*inputs, *keywords.values()):
            if not isinstance(name, str):
                raise TypeError(
                    f"a Node takes the names of its inputs, but got a {type(name).__name__}.\n"
                    "Bind constants with functools.partial."
                )
        self.run, self.inputs, self.keywords = run, inputs, keywords

    def __repr__(self) -> str:
        keywords = [f"{key}={name!r}" for key, name in self.keywords.items()]
        name = getattr(self.run, "__name__", type(self.run).__name__)
        return f"Node({', '.join([name, *map(repr, self.inputs), *keywords])})"


class Wire(NamedTuple):
    """A reference to an input or a node's result, or to a part of one."""

    source: str
    path: tuple[str, ...]

    @classmethod
    def of(cls, text: str) -> "Wire":
        source, *path = text.split(".")
        return cls(source, tuple(path))

    def select(self, value: Any) -> Any:
        for step in self.path:
            try:
                if isinstance(value, Mapping) and step in value:
                    value = value[step]
                elif step.removeprefix("-").isdecimal():
                    value = value[int(step)]
                else:
                    value = value[step] if isinstance(value, Mapping) else getattr(value, step)
            except (LookupError, AttributeError, TypeError) as error:
                keys = f" with the keys {list(value)}" if isinstance(value, Mapping) else ""
                size = f" of {len(value)}" if isinstance(value, list | tuple) else ""
                raise LookupError(
                    f"{'.'.join((self.source, *self.path))!r} selects {step!r} from a "
                    f"{type(value).__name__}{keys}{size}, which has no such part."
                ) from error
        return value


class Wiring:
    """The validated edges of a ``BranchGraph``: each node's inputs, and the graph's outputs.

    The nodes are in the order of the plain loop: as listed, as far as their inputs allow.

    Attributes:
        calls: For each node, its wires by position and by keyword.
        needs: For each node, the positions of the nodes that it takes from.
    """

    def __init__(
        self, nodes: Mapping[str, Wires], inputs: Sequence[str], outputs: Sequence[str]
    ) -> None:
        self.inputs, self.outputs = tuple(inputs), tuple(map(Wire.of, outputs))
        calls = {
            name: (tuple(map(Wire.of, args)), {key: Wire.of(text) for key, text in kwargs.items()})
            for name, (args, kwargs) in nodes.items()
        }
        self.sources = {
            name: list(dict.fromkeys(wire.source for wire in (*args, *kwargs.values())))
            for name, (args, kwargs) in calls.items()
        }
        self._check_names()
        self.names = self._sorted()
        self._check_use()
        self.position = {name: index for index, name in enumerate(self.names)}
        self.calls = [calls[name] for name in self.names]
        self.needs = [self.nodes_among(self.sources[name]) for name in self.names]

    def nodes_among(self, names: Sequence[str]) -> tuple[int, ...]:
        return tuple(dict.fromkeys(self.position[n] for n in names if n in self.position))

    def _check_names(self) -> None:
        known = set(self.sources)
        for name in self.inputs:
            if not name or "." in name or name in known:
                raise ValueError(
                    f"{name!r} cannot name an input: it is empty, has a dot, or is taken.\n"
                    "Give every input and node a name of its own."
                )
            known.add(name)
        users = {f"node {name!r} takes": sources for name, sources in self.sources.items()}
        users["outputs names"] = [wire.source for wire in self.outputs]
        for user, names in users.items():
            if unknown := [name for name in names if name not in known]:
                raise ValueError(
                    f"{user} {unknown[0]!r}, which is neither a node nor an input.\n"
                    f"The inputs are {list(self.inputs)}; the nodes are "
                    f"{_some(list(self.sources))}."
                )

    def _sorted(self) -> tuple[str, ...]:
        listed_at = {name: index for index, name in enumerate(self.sources)}
        sorter = TopologicalSorter(self.sources)
        try:
            sorter.prepare()
        except CycleError as error:
            raise ValueError(
                f"the nodes form a cycle: {' takes '.join(map(repr, reversed(error.args[1])))}.\n"
                "Pass what comes round again as an input, and loop outside the graph."
            ) from None
        ready, order = list[tuple[int, str]](), []
        while sorter.is_active():
            for name in sorter.get_ready():
                heapq.heappush(ready, (listed_at.get(name, -1), name))
            order.append(heapq.heappop(ready)[1])
            sorter.done(order[-1])
        return tuple(name for name in order if name in listed_at)

    def _check_use(self) -> None:
        needed = {wire.source for wire in self.outputs}
        for name in reversed(self.names):
            needed.update(self.sources[name] if name in needed else ())
        if unused := [name for name in self.names if name not in needed]:
            raise ValueError(
                f"no output needs {_some(unused)}.\nRemove such nodes, or list them in outputs."
            )

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """Return a call's arguments as one list, in the order of the graph's inputs."""
        rest = self.inputs[len(args) :]
        if len(args) > len(self.inputs) or kwargs.keys() != set(rest):
            raise TypeError(
                f"the graph takes {list(self.inputs)}, but got {len(args)} by position and "
                f"{list(kwargs)} by name.\nPass each input once."
            )
        return [*args, *(kwargs[name] for name in rest)]


def _some(names: Sequence[str]) -> str:
    more = [f"{len(names) - _MOST_NAMED} more"] if len(names) > _MOST_NAMED else []
    return listed([*map(repr, names[:_MOST_NAMED]), *more])
