"""The plain data that an object gives about itself, for reports and for its ``repr``."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from .pickles import public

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


def plural_of(noun: str) -> str:
    return noun + ("es" if noun.endswith(("nch", "tch")) else "s")


def in_one_line(summary: Summary) -> str:
    return " ".join([f"<{summary.name}: {summary.headline}.", *summary.notes]) + ">"


def plural(count: int, noun: str) -> str:
    return f"{count} {noun if count == 1 else plural_of(noun)}"


@dataclass(frozen=True)
class Depth:
    """Says that some tasks are deep, and what conflict, if any, keeps them from threads."""

    conflict: str | None

    def note(self, noun: str) -> str:
        start = f"The {plural_of(noun)} are deep"
        if self.conflict is None:
            return f"{start}, so each device or given stream gets a thread."
        return f"{start}, but share a thread and so overlap little: {self.conflict}."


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
    """Says how a capture has spread its operations over streams."""

    streams: int = 0
    barrier: str | None = None
    why_plain: str | None = None

    def notes(self) -> list[str]:
        if self.why_plain:
            return [
                f"{self.why_plain}, so its operations keep the streams that the code gave them."
            ]
        spread = f"Its operations run on {self.streams} streams, by their data flow."
        kept = f"After {self.barrier}, operations keep the streams that the code gave them."
        return [spread] * (self.streams > 1) + [kept] * (self.barrier is not None)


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
