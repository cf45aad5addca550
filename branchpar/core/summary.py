"""The plain data that an object gives about itself, for reports and for its ``repr``."""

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
    """Counts the weights on one device, tied ones once."""

    device: str
    parameters: int
    bytes: int


@public
@dataclass(frozen=True)
class Edge:
    """Names a row of a graph, and one that waits for it."""

    source: str
    target: str


@public
@dataclass(frozen=True)
class Summary:
    """Describes one object, and in ``notes`` how it runs, why, and what would be faster."""

    name: str
    headline: str
    branches: tuple[BranchSummary, ...] = ()
    devices: tuple[DeviceSummary, ...] = ()
    notes: tuple[str, ...] = ()
    noun: str = "branch"  # What a row is.
    edges: tuple[Edge, ...] = ()


@dataclass(frozen=True)
class Inventory:
    """Holds all that reports know of an object. It comes from ``__branchpar_inventory__``.

    Attributes:
        summaries: Its own first, and then those of any parts that are reported apart.
        rows: Its branches, by what the executor knows them as.
        weights: The tensors of each of those.
        placement: Where they are, in the form that ``place`` or ``devices=`` takes.
        state_bytes: The size of each one's optimizer state.
        modules: The modules that it wraps or uses, and that are not among its children.
        scheduler: What calls the executor for it, if it does not itself.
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
    """Advise more devices, if this many tasks could use some, or say what keeps them together."""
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
    """List some names in words, and only the first few of many."""
    if len(names) > 2 * _MOST_NAMED:
        names = [*names[:_MOST_NAMED], f"{len(names) - _MOST_NAMED} more"]
    return listed(names)


def group_note(number: object, names: list[str], noun: str, unbatched: Sequence[str]) -> str:
    note = f"Group {number} runs {plural(len(names), noun)} as one: {named(names)}."
    return f"{note} Each runs its own {named(list(unbatched))}." if unbatched else note


@dataclass(frozen=True)
class StreamUse:
    """Says how a capture has spread its operations over streams, and what memory graphs hold."""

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
        """Return the use with the most streams, and the memory of all."""
        widest = max(uses, key=lambda use: use.streams, default=StreamUse())
        return replace(widest, held_bytes=sum(use.held_bytes for use in uses))


def printable(text: str) -> str:
    """Show control characters in a user's text, rather than let the terminal obey them."""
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
