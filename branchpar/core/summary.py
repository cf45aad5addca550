"""Dataclasses that describe a module or trainer for reports and ``repr``, and text helpers."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from . import placement
from .pickles import public
from .placement import is_accelerator, plural_of, size_in_bytes

_MOST_NAMED = 3


@public
@dataclass(frozen=True)
class BranchSummary:
    """Describes one branch or model. ``device`` is None if it has no single one."""

    name: str
    module: str
    device: str | None
    lane: str
    runs_as: str
    parameters: int
    bytes: int


@public
@dataclass(frozen=True)
class DeviceSummary:
    """The parameter count and the bytes of weights on one device. Tied weights count once.

    Attributes:
        need: If "auto" has placed them on a GPU, the bytes that it has planned for their training.
        room: The bytes that it has found free there.
    """

    device: str
    parameters: int
    bytes: int
    need: int | None = None
    room: int | None = None


@public
@dataclass(frozen=True)
class Edge:
    """An edge of a graph in a report: the node ``target`` takes the output of ``source``."""

    source: str
    target: str


@public
@dataclass(frozen=True)
class Summary:
    """Describes a module or trainer. ``notes`` say how it runs, why, and what would be faster."""

    name: str
    headline: str
    branches: tuple[BranchSummary, ...] = ()
    devices: tuple[DeviceSummary, ...] = ()
    notes: tuple[str, ...] = ()
    noun: str = "branch"  # What a row is.
    edges: tuple[Edge, ...] = ()


@dataclass(frozen=True)
class Inventory:
    """The data that reports need about an object, as its ``__branchpar_inventory__`` returns it.

    Attributes:
        summaries: The object's summary, and then those of any parts that are reported apart.
        rows: The summary of each branch, by the key that the executor uses for the branch.
        weights: The parameters and buffers of each branch.
        placement: The branches' devices, in the form that ``place`` or ``devices=`` takes.
        state_bytes: The size of each branch's optimizer state.
        modules: The modules that the object wraps or uses, and that are not among its children.
        scheduler: The helper that calls the executor, if the object does not do so itself.
        parts: The branches that can be cut into layers, by the same keys.
        is_replaying: For a whole step, whether its latest call was a replay.
    """

    summaries: Sequence[Summary]
    rows: Mapping[Hashable, BranchSummary] = field(default_factory=dict)
    weights: Mapping[Hashable, list[Tensor]] = field(default_factory=dict)
    placement: Any = None
    noun: str = "branch"
    strategy: str = "auto"
    is_static: bool = False
    state_bytes: Mapping[Hashable, int] = field(default_factory=dict)
    modules: Sequence[nn.Module] = ()
    scheduler: object = None
    is_replaying: bool = False
    parts: Mapping[Hashable, nn.Module] = field(default_factory=dict)
    chunks: int = 1

    @classmethod
    def of_rows(
        cls, summary: Summary, weights: Mapping[Any, list[Tensor]], placement: Any, **more: Any
    ) -> "Inventory":
        rows: dict[Hashable, BranchSummary] = {row.name: row for row in summary.branches}
        return cls([summary], rows, weights, placement, summary.noun, **more)


def inventory_of(obj: Any) -> Inventory | None:
    """Return an object's inventory, or None if it runs no branches of its own."""
    method = getattr(type(obj), "__branchpar_inventory__", None)
    return None if method is None else method(obj)


def size_of(weights: Iterable[Tensor]) -> tuple[int, int]:
    """Return the number of parameters, and the bytes of parameters and buffers."""
    weights = placement.distinct(weights)
    return sum(t.numel() for t in weights if isinstance(t, nn.Parameter)), size_in_bytes(weights)


def device_totals(weights: Sequence[Tensor]) -> tuple[DeviceSummary, ...]:
    return tuple(
        DeviceSummary(str(device), *size_of(t for t in weights if t.device == device))
        for device in sorted({tensor.device for tensor in weights}, key=str)
    )


def unused_gpus(
    used: Sequence[torch.device], tasks: int, modules: Mapping[str, nn.Module], noun: str
) -> Iterator[str]:
    """Yield a note on idle GPUs: advice to use them, or the tied weight that prevents it."""
    visible = list(filter(is_accelerator, placement.usable_devices()))
    parts, machine = list(modules.values()), f"the {placement.count_of(visible)} of this machine"
    is_by_hand = bool(placement.placed_by_hand(parts))
    if is_by_hand or (count := sum(map(is_accelerator, used))) >= min(len(visible), tasks):
        return
    ties, names = placement.find_ties(parts), list(modules)
    if not ties or count < len(placement.tied_groups(parts)):
        yield f'Faster: devices="auto" would use {machine}.'
    else:
        first, second, kind, path = ties[0]
        yield (
            f"{plural_of(noun).capitalize()} {names[first]!r} and {names[second]!r} share the "
            f"{kind} {path!r}, which keeps them on one device. With a copy for each device, they "
            f"could use {machine}."
        )


def in_one_line(summary: Summary) -> str:
    return " ".join([f"<{summary.name}: {summary.headline}.", *summary.notes]) + ">"


def plural(count: int, noun: str) -> str:
    return f"{count} {noun if count == 1 else plural_of(noun)}"


def listed(words: Sequence[object]) -> str:
    *most, last = map(str, words)
    return f"{', '.join(most)} and {last}" if most else last


def named(names: list[str]) -> str:
    """Join names as "a, b and c". A long list is cut to its first few names and a count."""
    if len(names) > 2 * _MOST_NAMED:
        names = [*names[:_MOST_NAMED], f"{len(names) - _MOST_NAMED} more"]
    return listed(names)


def group_note(number: object, names: list[str], noun: str, unbatched: Sequence[str]) -> str:
    note = f"Group {number} runs {plural(len(names), noun)} as one: {named(names)}."
    return f"{note} Each runs its own {named(list(unbatched))}." if unbatched else note


@dataclass(frozen=True)
class StreamUse:
    """How many streams a capture used, what limited that, and the memory that its graphs hold."""

    streams: int = 0
    barrier: str | None = None
    why_plain: str | None = None
    held_bytes: int = 0

    def notes(self) -> list[str]:
        held = [f"Its recordings hold {in_bytes(self.held_bytes)}."] * bool(self.held_bytes)
        if self.why_plain:
            why = f"{self.why_plain}, so its operations keep the streams that the code gave them."
            return [why, *held]
        spread = f"Its operations run on {self.streams} streams, by their data flow."
        kept = f"After {self.barrier}, operations keep the streams that the code gave them."
        return [spread] * (self.streams > 1) + [kept] * (self.barrier is not None) + held

    @staticmethod
    def of_all(uses: Sequence["StreamUse"]) -> "StreamUse":
        """Combine several into one: the entry with the most streams, with the total memory."""
        widest = max(uses, key=lambda use: use.streams, default=StreamUse())
        return replace(widest, held_bytes=sum(use.held_bytes for use in uses))


def printable(text: str) -> str:
    """Escape control characters in a user's text, so that the terminal does not obey them."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def in_units(number: int) -> str:
    return _scaled(number, 1000, ("", " k", " M", " G"))


def in_bytes(number: int) -> str:
    return _scaled(number, 1024, (" B", " KiB", " MiB", " GiB"))


def _scaled(number: int, base: int, units: tuple[str, ...]) -> str:
    power = sum(number >= base**power for power in range(1, len(units)))
    return f"{number / base**power:.{1 if power else 0}f}{units[power]}"


def in_time(seconds: float) -> str:
    return f"{seconds * 1e3:.{3 if seconds < 1e-3 else 2 if seconds < 0.1 else 0}f} ms"
