"""Classify torch's operations: what each reads and writes, and whether it syncs or is random."""

import enum
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import internals, trees
from ..placement import is_accelerator


class HostWait(enum.Enum):
    """Why an operation needs a tensor's values on the host, which on a GPU means a sync."""

    TRUTH = enum.auto()  # A truth value, or whether to raise.
    SIZE = enum.auto()  # The shape of the result.
    NUMBER = enum.auto()  # A number that Python receives.
    INTERNAL = enum.auto()  # A value that only the GPU implementation of the operation reads.


_SOLVERS = "_linalg_eigh", "_linalg_svd", "linalg_eig", "linalg_matrix_exp"
_WAITS = {"_linalg_check_errors": HostWait.TRUTH, **dict.fromkeys(_SOLVERS, HostWait.INTERNAL)}
# These wait if the named argument is a tensor on the GPU.
_WAITS_FOR = {"normal": "std", "masked_fill": "value", "index_fill": "value"}
MASKING = "indexing with a mask"
_LABELS = {
    "_local_scalar_dense": "Tensor.item()",  # Also float(x), int(x) and `if x`.
    "_linalg_check_errors": "a torch.linalg error check",
}
# The results that hold RNG seeds. Backward reads them on the host, unless it is captured too.
_SEEDS = dict.fromkeys(
    ["_scaled_dot_product_efficient_attention", "_efficient_attention_forward"], slice(2, 4)
)
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_COPIES = {"_to_copy", "copy_"}
_RESHAPES = "as_strided", "detach", "set", "squeeze", "t", "transpose", "unsqueeze"
_RESHAPES_IN_PLACE = {f"{name}_" for name in _RESHAPES}
_UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "record_stream"}
# These make a new tensor, and read only the shape, dtype and device of their argument.
FILLS = frozenset(
    [f"{name}_like" for name in ("empty", "zeros", "ones", "full")]
    + [f"new_{name}" for name in ("empty", "empty_strided", "zeros", "ones", "full")]
    + ["_new_zeros_with_same_feature_meta"]
)
_PRODUCTS = re.compile(
    r"mm(_|$)|mv_?$|dot$|linear|^_native_multi_head|^_transformer|^_cdist|_dist$"
)
# Their libraries keep plans and workspaces that all streams share.
_KEEPS_STATE = re.compile(r"linalg_(?!vector_norm|cross)|fft|sparse|cholesky|_solve|geqrf|ormqr")
# Torch's few kernels that multiply matrices by calling other operators, which autocast casts.
_INNER_CASTS = re.compile(r"affine_grid_generator$|_sparse_addmm|_transformer_e|_native_multi_head")
OWN_NAMESPACE = __package__.partition(".")[0]
_OPERATORS = ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")

# Methods that take a tensor's values out of torch, with their names in messages. On the CPU, they
# run no operation that the tracer would see.
UNTRACED_READS = {
    **dict.fromkeys(["numpy", "__array__"], "NumPy"),
    **{name: f"Tensor.{name}()" for name in ("tolist", "data_ptr", "apply_", "map_", "map2_")},
    "__dlpack__": "DLPack",
}
SCALAR_READS = {
    **dict.fromkeys(["__float__", "__complex__"], "float() or the math module"),
    **dict.fromkeys(["__int__", "__index__"], "int()"),
    "item": "Tensor.item()",
    "__bool__": "a data-dependent `if`",
}
PRINTS = ("__repr__", "__format__")
_TAKE_NUMBERS = ("tensor", "as_tensor", "asarray", "new_tensor")


class OpInfo(NamedTuple):
    """The properties of a torch operator that do not depend on its arguments."""

    name: str
    parameters: Sequence[str] = ()
    written: Sequence[str] = ()
    composite: Callable[..., Any] | None = None
    wait: HostWait | None = None
    is_seeded: bool = False
    is_view: bool = False
    is_opaque: bool = False  # Nothing is known of its effects.
    has_unknown_effects: bool = True  # It may touch memory that is none of its arguments.
    products: int = 0  # Of matrices. They need the workspace that cuBLAS has for their stream.
    is_aten: bool = False
    has_inner_casts: bool = False  # It may call operators that autocast acts on.


@cache
def info_of(operator: Any) -> OpInfo:
    if not isinstance(operator, internals.OpOverload):
        return OpInfo(str(operator), is_opaque=True)
    name = operator.overloadpacket.__name__
    wait = _WAITS.get(name)
    if torch.Tag.data_dependent_output in operator.tags:
        wait = HostWait.TRUTH
    elif torch.Tag.dynamic_output_shape in operator.tags and name not in _INDEXING:
        wait = HostWait.SIZE
    is_aten, is_collective = operator.namespace == "aten", "c10d" in operator.namespace
    return OpInfo(
        str(operator) if is_collective else name,
        internals.parameter_names(operator),
        [name for _, name in internals.written_parameters(operator)],
        internals.composite_kernel(operator),
        wait,
        # Attention's backward is tagged too, but repeats its mask from a seed that forward saved.
        torch.Tag.nondeterministic_seeded in operator.tags and "backward" not in name,
        operator.is_view or name in _RESHAPES_IN_PLACE or name in _UNDECLARED_VIEWS,
        is_collective,
        operator.namespace not in ("aten", OWN_NAMESPACE) or bool(_KEEPS_STATE.search(name)),
        int(bool(_PRODUCTS.search(name))),
        is_aten,
        bool(_INNER_CASTS.match(name)) if is_aten else not is_collective,
    )


class Op:
    """One call of a torch operator, as the tracer sees it: the operator and its arguments.

    Attributes:
        named: The arguments that were given, by name.
        tensors: The distinct tensors among the arguments.
        label: The operation's name in messages to the user.
    """

    __slots__ = ("args", "info", "kwargs", "label", "name", "named", "operator", "tensors")

    def __init__(
        self, operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None
    ) -> None:
        self.operator, self.args, self.kwargs = operator, args, kwargs or {}
        self.info = info = info_of(operator)
        self.name = info.name
        self.named: dict[str, Any] = dict(zip(info.parameters, args, strict=False), **self.kwargs)
        self.tensors = tensors_among([*args, *self.kwargs.values()])
        self.label = MASKING if self.has_mask else _LABELS.get(self.name, self.name)

    def run(self) -> Any:
        return self.operator(*self.args, **self.kwargs)

    def with_tensors(self, replace: Callable[[Tensor], Tensor]) -> "Op":
        """Return a copy of this call, with ``replace(tensor)`` in place of each tensor."""
        by_id = {id(tensor): replace(tensor) for tensor in self.tensors}
        return Op(self.operator, *trees.substitute((self.args, self.kwargs), by_id))

    @property
    def accelerators(self) -> set[torch.device]:
        """The GPUs that the operation reads from or writes to."""
        devices = {tensor.device for tensor in self.tensors} | {self.named.get("device")}
        return set(filter(is_accelerator, devices))  # type: ignore[arg-type]

    @property
    def devices(self) -> list[torch.device]:
        """The GPUs that the operation uses, each with its index. The result's comes last."""
        target = self.named.get("device") or next((t.device for _, t in self.written), None)
        devices = sorted(self.accelerators, key=lambda device: device == target)
        if devices and devices[-1].index is None:
            devices[-1] = torch.device(devices[-1].type, torch.accelerator.current_device_index())
        return list(dict.fromkeys(devices))

    @property
    def is_indexing(self) -> bool:
        return self.name in _INDEXING

    @property
    def is_copy(self) -> bool:
        return self.name in _COPIES

    @property
    def has_mask(self) -> bool:
        return self.is_indexing and any(map(is_mask, self.named["indices"]))

    @property
    def downloads(self) -> bool:
        """Whether the operation copies from a GPU to the CPU."""
        if not self.is_copy:
            return False
        first_device = self.args[0].device
        if self.name == "copy_":
            source, target = getattr(self.args[1], "device", None), first_device
        else:
            source, target = first_device, self.named.get("device") or first_device
        return is_accelerator(source) and not is_accelerator(target)

    @property
    def wait(self) -> HostWait | None:
        named = self.named
        if self.name == "_local_scalar_dense":
            return HostWait.TRUTH if self.args[0].dtype is torch.bool else HostWait.NUMBER
        if self.has_mask:
            return HostWait.SIZE
        if self.name == "histc":  # Without a range, it reads the minimum and maximum.
            return HostWait.INTERNAL if named.get("min", 0) == named.get("max", 0) else None
        if self.name == "_grouped_mm":  # Only bfloat16 has a kernel that reads the offsets itself.
            return None if self.args[0].dtype is torch.bfloat16 else HostWait.INTERNAL
        waited_for = named.get(_WAITS_FOR.get(self.name.removesuffix("_"), ""))
        if isinstance(waited_for, Tensor) and is_accelerator(waited_for.device):
            return HostWait.INTERNAL
        return self.info.wait if named.get("output_size") is None else None

    @property
    def depends_on_values(self) -> bool:
        """Whether Python gets a number, bool or shape from a tensor's values, on any device."""
        return self.wait not in (None, HostWait.INTERNAL)

    @property
    def draws(self) -> bool:
        if not self.info.is_seeded:
            return False
        named = self.named  # Attention and recurrent layers draw only for their dropout.
        if "dropout_p" in named or "query" in named:
            return bool(named.get("dropout_p"))
        return named.get("train") is not False and named.get("dropout") != 0

    @property
    def saves_seed(self) -> bool:
        """Whether it saves a seed for backward: on the GPU in a capture, and else on the CPU."""
        return self.name in _SEEDS

    def seeds_in(self, result: Any) -> Sequence[Tensor]:
        return result[_SEEDS[self.name]] if self.saves_seed else ()

    @property
    def seeds_taken(self) -> list[Tensor]:
        """The arguments of a backward that are such a saved seed."""
        is_its_backward = self.name.endswith("efficient_attention_backward")
        return [self.named["philox_seed"], self.named["philox_offset"]] if is_its_backward else []

    @property
    def has_own_generator(self) -> bool:
        return self.named.get("generator") is not None or self.name == "_cudnn_rnn"

    @property
    def written(self) -> list[tuple[str, Tensor]]:
        """The tensors that the operation writes to, each with its argument's name."""
        return [
            (name, tensor)
            for name in self.info.written
            if self.named.get("training", True) or not is_statistic(name)
            for tensor in tensors_among([self.named.get(name)])
        ]


def is_statistic(argument: str) -> bool:
    """Tell whether an argument is a running statistic, whose update bumps no version counter."""
    return argument.startswith("running_")


def is_mask(index: Any) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def tensors_among(values: Sequence[Any]) -> list[Tensor]:
    """Return the distinct tensors among an operator's arguments, which nest only in lists."""
    by_id: dict[int, Tensor] = {}
    for value in values:
        if isinstance(value, Tensor):
            by_id[id(value)] = value
        elif isinstance(value, list | tuple):
            by_id.update({id(tensor): tensor for tensor in tensors_among(value)})
    return list(by_id.values())


def untraced_read(name: str, args: Sequence[Any]) -> tuple[str, list[Tensor]] | None:
    """If a torch function reads values unseen by the tracer, return its label and the tensors."""
    if name in UNTRACED_READS:
        return UNTRACED_READS[name], tensors_among(args)
    if name in _TAKE_NUMBERS:
        tensors = tensors_among([value for value in args if isinstance(value, list | tuple)])
        return (f"torch.{name}() of tensors", tensors) if tensors else None
    if name == "tensor_split" and (tensors := tensors_among(args[1:])):
        return "torch.tensor_split()", tensors
    return None


def is_in_place(name: str) -> bool:
    """Tell by the name of a function of torch whether it writes to its first argument."""
    if name.endswith("__"):
        return name == "__setitem__" or (name.startswith("__i") and name[3:-2] in _OPERATORS)
    return name.endswith("_")
