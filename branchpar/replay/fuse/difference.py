"""Say where two models' tapes first differ, which is why they are not fused."""

from typing import Any

from .numbers import signature_without_numbers
from .tape import FusionTape, KernelCall, View


def first_difference(tape: FusionTape, other: FusionTape) -> str:
    if tape.device != other.device:
        return f"it is on {tape.device}, not on {other.device}"
    signatures = map(signature_without_numbers, (tape, other))
    for ours, theirs, first, second in zip(
        tape.operations, other.operations, *signatures, strict=False
    ):
        if first != second:
            return _between(ours, theirs)
    if len(tape.operations) != len(other.operations):
        return f"it runs {len(tape.operations)} operations, not {len(other.operations)}"
    return "it has other weights, or returns other values"


def _between(ours: KernelCall, theirs: KernelCall) -> str:
    if ours.name != theirs.name:
        return f"it runs {ours.name}{ours.line}, not {theirs.name}"
    pairs = [(name, value, theirs.arguments.get(name)) for name, value in ours.arguments.items()]
    for name, value, other in pairs:
        is_loose = {type(value), type(other)} <= {int, float} and name in ("other", "p", "scale")
        if _shown(value) != _shown(other) and not (is_loose and _has_other_tensors(pairs)):
            what = "a tensor of " if isinstance(value, View) else f"{name}="
            return f"its {ours.name}{ours.line} gets {what}{_shown(value)}, not {_shown(other)}"
    return f"its {ours.name}{ours.line} gets other tensors"


def _has_other_tensors(pairs: list[tuple[str, Any, Any]]) -> bool:
    return any(isinstance(value, View) and value != other for _, value, other in pairs)


def _shown(value: Any) -> str:
    if isinstance(value, View):
        return f"{str(value.dtype).removeprefix('torch.')} {value.shape}"
    return f"[{', '.join(map(_shown, value))}]" if isinstance(value, list) else repr(value)
