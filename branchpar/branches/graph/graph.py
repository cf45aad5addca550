"""``BranchGraph``: models that feed one another, placed and run as early as their inputs allow."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from ...core import trees
from ...core.pickles import public
from ...core.placement import DeviceLike, Devices, weights_of
from ...core.runtime.generators import separate_even_if_compiled
from ..layout import Strategy
from ..moving import brought_to, call_on, first_device
from ..options import Options, parse_home
from ..placed import Placed
from ..task_graph import TaskGraph
from .functions import FunctionNode
from .tasks import NodeTasks, chains_of
from .wiring import Node, Wire, Wires, Wiring


class _Derived:
    """Holds a graph's wiring and function nodes, rebuilt on load and hidden from the guards."""

    __slots__ = ("functions", "wiring")

    def __init__(self, graph: "BranchGraph") -> None:
        outputs = [graph._outputs] if isinstance(graph._outputs, str) else graph._outputs
        self.wiring = Wiring(graph._wires, graph._inputs, outputs)
        self.functions = {
            name: FunctionNode(function) for name, function in graph._functions.items()
        }


@public
class BranchGraph(Placed):
    """Runs a graph of modules and functions, with the results of calling them in order.

    >>> import torch
    >>> net = BranchGraph(
    ...     {"a": Node(nn.Linear(4, 2), "x"), "b": Node(nn.Linear(4, 2), "x"),
    ...      "sum": Node(torch.add, "a", "b")},
    ...     inputs=["x"], outputs="sum", devices="auto",
    ... )
    >>> net(torch.randn(8, 4)).shape
    torch.Size([8, 2])

    A node waits only for its own inputs. Indexing and state-dict keys are those of an
    ``nn.ModuleDict`` of the nodes' modules.

    Args:
        nodes: A ``Node`` for each name, in any order.
        inputs: The names of the arguments, which are passed by position or by name.
        outputs: A name, or a list of names for a tuple.
        devices: As for ``ParallelBranches``. ``"auto"`` gives nodes that can overlap different
            devices. A node without weights or a device goes where its first input is.

    ``home``, ``strategy``, ``static`` and ``chunks`` are those of ``ParallelBranches``.
    """

    _NOUN, _TITLE = "node", "BranchGraph"

    def __init__(
        self,
        nodes: Mapping[str, Node],
        *,
        inputs: Sequence[str],
        outputs: str | Sequence[str],
        devices: Devices = None,
        home: DeviceLike | None = None,
        strategy: Strategy = "auto",
        static: bool = False,
        chunks: int = 1,
    ) -> None:
        super().__init__(Options(strategy, static, parse_home(home), chunks=chunks))
        if not isinstance(nodes, Mapping) or not nodes:
            raise ValueError("nodes must be a dict with at least one Node, by name.")
        self._wires: dict[str, Wires] = {}
        self._functions: dict[str, Any] = {}
        for name, node in nodes.items():
            if not isinstance(node, Node):
                raise TypeError(
                    f"node {name!r} is a {type(node).__name__}.\n"
                    'Wrap it with the names of its inputs, as in Node(module, "x").'
                )
            if isinstance(node.run, nn.Module):
                self._add(name, node.run)
            elif not isinstance(name, str) or not name or "." in name:
                raise ValueError(f"{name!r} cannot name a node.\nUse a string without a dot.")
            else:
                self._functions[name] = node.run
            self._wires[name] = node.inputs, dict(node.keywords)
        self._inputs = _names("inputs", [inputs] if isinstance(inputs, str) else inputs)
        self._outputs = outputs if isinstance(outputs, str) else _names("outputs", outputs)
        self._derived = _Derived(self)
        self.place(devices)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        outputs = self._run(tuple(self._derived.wiring.bind(args, kwargs)), {})
        return outputs[0] if isinstance(self._outputs, str) else tuple(outputs)

    def _in_order(self) -> dict[str, nn.Module]:
        parts = self._branches()
        return {name: parts[name] for name in self._derived.wiring.names}

    def _task_graph(self, known: TaskGraph | None) -> TaskGraph:
        parts = self._in_order()
        if known is not None and known.parts == parts and known.module_index.is_of(known.parts):
            return known
        return NodeTasks(self._derived.wiring, parts, self._options)

    def _plain_loop(self, values: tuple[Any, ...], _: dict[str, Any]) -> list[Any]:
        wiring, options = self._derived.wiring, self._options
        by_name = {name: values[index] for index, name in enumerate(wiring.inputs)}

        devices = self._devices_of(self._in_order())
        home = options.current_home or first_device(values)
        is_at_home = all(device in (None, home) for device in devices)
        separate_even_if_compiled((home, *devices))

        def copy_of(wire: Wire) -> Any:
            return trees.map_leaves(_copy, wire.select(by_name[wire.source]), always_copy=True)

        for index, (name, part) in enumerate(self._in_order().items()):
            args, kwargs = wiring.calls[index]
            call = tuple(map(copy_of, args)), {key: copy_of(wire) for key, wire in kwargs.items()}
            device = devices[index] or (None if weights_of(part) else first_device(call))
            by_name[name] = call_on(
                device, home if is_at_home else None, self._callable(name, part), call
            )
        outputs = [wire.select(by_name[wire.source]) for wire in wiring.outputs]
        return brought_to(home, outputs, devices)

    # Placement

    def _branches(self) -> dict[str, nn.Module]:
        functions = self._derived.functions
        parts = {n: functions[n] if n in functions else self._modules[n] for n in self._wires}
        return parts  # type: ignore[return-value]

    def _groups(self) -> list[list[str]]:
        names, parts = zip(*self._in_order().items(), strict=True)
        return [[names[i] for i in chain] for chain in chains_of(self._derived.wiring, parts)]

    def _resolve(self, devices: Devices) -> Devices:
        if isinstance(devices, Mapping):  # Functions may be left out.
            return {**dict.fromkeys(self._functions), **devices}
        return devices

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_derived": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._derived = _Derived(self)
        super().__setstate__(state | {"_derived": self._derived})

    # The container

    def __getitem__(self, name: str) -> nn.Module:
        if name not in self._modules:
            raise KeyError(f"{name!r} is not among the modules {list(self._modules)}")
        return self._modules[name]  # type: ignore[return-value]

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[str]:
        return iter(self._modules)


def _names(what: str, names: Any) -> tuple[str, ...]:
    if not isinstance(names, Sequence) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"{what} must be a list of names, not {names!r}.")
    return tuple(names)


def _copy(leaf: Any) -> Any:
    return leaf.clone() if isinstance(leaf, Tensor) else leaf
