"""Trace one problem's function and its derivative into an FX graph of ATen operations.

Differentiating in Python on every step would cost more than the arithmetic of thousands of
problems. The graph is for one problem, so ``vmap`` can run it on any number of them.
"""

from collections.abc import Callable, Sequence
from operator import getitem
from typing import Any

import torch
from torch import Tensor, fx, nn

from ...core import internals, trees
from ...core.dispatch.memory import Address, address_of
from ...core.dispatch.ops import HostWait, Op, info_of, tensors_among
from ...core.dispatch.tracer import traced_by
from ...core.placement import is_plain
from ...core.reasons import Cause, FallbackReason
from ...replay.trace.tape import last_uses

aten = torch.ops.aten


class _GraphWriter:
    """Records a real call as an FX graph. ``make_fx`` would patch ``nn.Module`` for all threads."""

    def __init__(self) -> None:
        self._graph, self._root = fx.Graph(), nn.Module()
        self._nodes: dict[int, fx.Node] = {}
        self._seen: list[Tensor] = []  # Holding them keeps their ids apart.
        self._varying: set[Address] = set()

    def trace(self, function: Callable[..., Any], inputs: list[Tensor]) -> fx.GraphModule:
        for index, tensor in enumerate(inputs):
            self._note(tensor, self._graph.placeholder(f"input_{index}"))
        self._varying.update(map(address_of, inputs))
        with traced_by(self._on_op):
            result = function(*inputs)
        self._graph.output(self._with_nodes(result))
        return fx.GraphModule(self._root, self._graph)

    def _note(self, value: Any, node: fx.Node) -> None:
        if isinstance(value, Tensor):
            self._nodes[id(value)], node.meta["val"] = node, value.detach()
            self._seen.append(value)
        for index, item in enumerate(value if isinstance(value, tuple | list) else ()):
            self._note(item, self._graph.call_function(getitem, (node, index)))

    def _with_nodes(self, tree: Any) -> Any:
        return trees.map_leaves(self._node_of, tree)

    def _node_of(self, leaf: Any) -> Any:
        if isinstance(leaf, Tensor) and id(leaf) not in self._nodes:
            self._root.register_buffer(name := f"constant_{len(self._seen)}", leaf.detach())
            self._note(leaf, self._graph.get_attr(name))
        return self._nodes[id(leaf)] if isinstance(leaf, Tensor) else leaf

    def _on_op(self, op: Op) -> Any:
        varies = any(address_of(tensor) in self._varying for tensor in filter(is_plain, op.tensors))
        is_read = op.name in ("_local_scalar_dense", "equal", "allclose")
        if op.info.is_opaque or (is_read and varies):
            raise RuntimeError(f"{op.label} cannot be traced")
        if is_read:
            return op.run()
        arguments = self._with_nodes((tuple(op.args), dict(op.kwargs)))
        if op.name == "lift_fresh":  # The function may go on to write to it.
            op = Op(aten.lift_fresh_copy.default, op.args)
        self._note(result := op.run(), self._graph.call_function(op.operator, *arguments))
        if varies:
            changed = [*tensors_among([result]), *(tensor for _, tensor in op.written)]
            self._varying.update(map(address_of, filter(is_plain, changed)))
        return result


def trace(
    function: Callable[..., Any], inputs: Sequence[Tensor], are_own: Sequence[bool]
) -> fx.GraphModule:
    """Trace a function of one problem, and simplify the graph for ``vmap``."""
    module = _GraphWriter().trace(function, [tensor.clone() for tensor in inputs])
    graph, device = module.graph, inputs[0].device
    # Only the length of such a result may be used, which the graph would hold as a constant.
    if any(map(_shape_depends_on_values, varying := _downstream(module, are_own))):
        raise RuntimeError("a shape depends on a problem's values")
    graph.eliminate_dead_code()
    is_pure = not any(info_of(node.target).written for node in graph.nodes)
    for node in list(graph.nodes):
        if node.op == "get_attr" and isinstance(constant := getattr(module, node.target), Tensor):
            setattr(module, node.target, constant.to(device))
        elif node.target is aten._to_copy.default and not isinstance(node.args[0], fx.Node):
            # Forward differentiation makes tensors of Python's numbers this way, on the host.
            node.target = aten.scalar_tensor.default
            node.kwargs = {"dtype": node.meta["val"].dtype, "device": device}
        elif node.target is aten.linalg_lu_solve.default:
            node.target = _lu_solve
        elif node.target is aten.convolution.default and _is_simple_filter(node):
            node.target, node.kwargs = _filter_by_taps, {"is_shared": node.args[1] not in varying}
        elif is_pure and _changes_nothing(node):
            node.replace_all_uses_with(node.args[0])
    graph.eliminate_dead_code()
    module.recompile()
    return module


def _lu_solve(factors: Tensor, pivots: Tensor, right: Tensor, **options: bool) -> Tensor:
    """Call ``lu_solve`` with all three arguments broadcast, or ``vmap`` would mix up problems."""
    shape = torch.broadcast_shapes(factors.shape[:-2], right.shape[:-2])
    spread = factors.expand(*shape, -1, -1), pivots.expand(*shape, -1), right.expand(*shape, -1, -1)
    return torch.linalg.lu_solve(*spread, **options)


def _is_simple_filter(node: fx.Node) -> bool:
    """Tell whether a node is a one-channel float64 convolution on the CPU, where torch is slow."""
    weight, (stride, _, dilation, is_transposed) = _op_of(node).args[1], node.args[3:7]  # type: ignore[union-attr]
    is_simple = weight.shape[:-1] == (1, 1) and stride == dilation == [1] and not is_transposed
    return bool(is_simple and weight.is_cpu and weight.dtype is torch.float64)


def _filter_by_taps(
    signal: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Any,
    padding: Any,
    *_: Any,
    is_shared: bool,
) -> Tensor:
    taps, padded = weight.flatten(), nn.functional.pad(signal, (padding[0], padding[0]))
    windows = padded.unfold(-1, padded.shape[-1] - len(taps) + 1, 1).unbind(-2)
    total = windows[0] * taps[0]
    # Taps that all problems share can be numbers, which need no temporary.
    for window, tap in zip(windows[1:], taps[1:].tolist() if is_shared else taps[1:], strict=True):
        total = total.add_(window, alpha=tap) if is_shared else total.add_(window * tap)
    return total if bias is None else total + bias


def _op_of(node: fx.Node) -> Op | None:
    """Return the node's operation, on the example values of the trace."""
    if not isinstance(node.target, internals.OpOverload):
        return None
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda arg: arg.meta.get("val"))
    return Op(node.target, args, kwargs)


def _changes_nothing(node: fx.Node) -> bool:
    if node.target not in (aten.alias.default, aten.expand.default, aten._to_copy.default):
        return False
    old, new = node.all_input_nodes[0].meta.get("val"), node.meta.get("val")
    if old is None or new is None or (old.shape, old.dtype) != (new.shape, new.dtype):
        return False
    # A later view may need the layout that the copy has.
    return node.target is not aten._to_copy.default or old.stride() == new.stride()


def _downstream(module: fx.GraphModule, are_own: Sequence[bool]) -> set[fx.Node]:
    """Return the graph's nodes that depend on a per-problem input."""
    inputs = [node for node in module.graph.nodes if node.op == "placeholder"]
    varying = {node for node, is_own in zip(inputs, are_own, strict=True) if is_own}
    for node in module.graph.nodes:
        if not varying.isdisjoint(node.all_input_nodes):
            varying.add(node)
    return varying


def _shape_depends_on_values(node: fx.Node) -> bool:
    op = _op_of(node)
    return op is not None and op.wait is HostWait.SIZE


def why_it_waits(module: fx.GraphModule) -> FallbackReason | None:
    """Return a fallback reason if an operation of the graph syncs with the host, or may raise."""
    for node in module.graph.nodes:
        if (op := _op_of(node)) is None:
            continue
        may_raise = "linalg" in op.name and not op.name.endswith(("norm", "triangular"))
        if op.wait is not None or may_raise:
            return Cause.CHECKED_ON_HOST(op.name.lstrip("_"))
    return None


def peak_elements(module: fx.GraphModule, are_own: Sequence[bool]) -> int:
    """Return the peak number of live tensor elements per problem. A view counts like a copy."""
    nodes, varying = list(module.graph.nodes), _downstream(module, are_own)
    spent = last_uses(node.all_input_nodes for node in nodes)
    alive: dict[fx.Node, int] = {}
    peak = total = 0
    for node, done in zip(nodes, spent, strict=True):
        if node in varying:
            value = node.meta.get("val")
            alive[node] = value.numel() if isinstance(value, Tensor) else 0
            peak = max(peak, total := total + alive[node])
        total -= sum(alive.pop(used, 0) for used in done)
    return peak
