"""The report that ``describe`` returns, and its rendering for the terminal, rich and Jupyter."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from typing import TYPE_CHECKING, Any

from ..core.pickles import public
from ..core.printing import WIDTH, Report
from ..core.summary import BranchSummary, Summary, in_bytes, in_units, printable
from .drawing import rails, table

if TYPE_CHECKING:
    from rich.console import Console, RenderableType

_MOST_RAILS = 9
_SHORTEST_RUN = 4  # Fewer like branches are easier to read one by one.


@public
@dataclass(frozen=True, repr=False)
class PlacementReport(Report):
    """Shows what ``describe`` found: one section for each object that runs branches."""

    sections: tuple[Summary, ...]

    def _renderables(self, console: "Console", options: Any) -> Iterator["RenderableType"]:
        # rich is imported on first use, to keep `import branchpar` quick.
        from rich.text import Text

        for position, section in enumerate(self.sections):
            if position:
                yield Text()
            yield Text.assemble((printable(section.name), "bold"), f": {section.headline}")
            if section.branches:
                draw = _graph if section.edges else _table
                lines = draw(section, min(options.max_width, WIDTH))
                yield from (Text(line, no_wrap=True) for line in ("", *lines, ""))
            notes = *_memory(section), *_crossings(section), *section.notes
            yield from (Text(printable(note)) for note in notes)


def _table(section: Summary, width: int) -> Iterator[str]:
    titles = [section.noun.capitalize(), "Module", "Device", "Lane", "Runs as", "Params", "Weights"]
    rows = [
        [*map(printable, cells), in_units(parameters), in_bytes(size)]
        for *cells, parameters, size in _folded(section.branches)
    ]
    totals = [
        ["", "", total.device, "", "", in_units(total.parameters), in_bytes(total.bytes)]
        for total in section.devices
    ]
    return table([[titles], rows, totals], width, names=(0, 1), first_number=5, folds=True)


def _graph(section: Summary, width: int) -> Iterator[str]:
    drawn = rails([node.name for node in section.branches], section.edges, _MOST_RAILS)
    sources: dict[str, list[str]] = {node.name: [] for node in section.branches}
    for edge in section.edges:
        sources[edge.target].append(edge.source)
    noun, rows = section.noun.capitalize(), []
    titles = ["", noun, "Module" if drawn else "Takes", "Device", "Lane", "Runs as", "Params"]
    for index, node in enumerate(section.branches):
        is_input = node.runs_as == "input"
        what = node.module if drawn or is_input else ", ".join(sources[node.name])
        rest = ["", ""] if is_input else [node.runs_as, in_units(node.parameters)]
        names = map(printable, (node.name, what))
        rows.append([drawn[index] if drawn else "", *names, node.device or "-", node.lane, *rest])
    totals = [
        ["", "", "", total.device, "", "", in_units(total.parameters)] for total in section.devices
    ]
    return table([[titles], rows, totals], width, names=(1, 2), first_number=6)


def _memory(section: Summary) -> Iterator[str]:
    for total in section.devices:
        if total.need is not None and total.room is not None:
            need, room = in_bytes(total.need), in_bytes(total.room)
            yield f"{total.device} needs {need} of its {room} for training, without activations."


def _crossings(section: Summary) -> Iterator[str]:
    """Yield a sentence for each value of a graph that is copied to another device."""
    devices = {row.name: row.device for row in section.branches}
    crossings: dict[tuple[str, str | None], list[str]] = {}
    for edge in section.edges:
        pair = devices[edge.source], devices[edge.target]
        if None not in pair and pair[0] != pair[1]:
            crossings.setdefault((edge.source, pair[1]), []).append(edge.target)
    for (source, device), targets in crossings.items():
        yield f"{source} -> {', '.join(targets)}: crosses once, from {devices[source]} to {device}."


def _folded(branches: tuple[BranchSummary, ...]) -> Iterator[tuple[Any, ...]]:
    """Yield the table's rows, merging a run of similar branches into one row."""
    for _, like in groupby(branches, lambda b: replace(b, name="", lane=_sort_of(b.lane))):
        run = list(like)
        if len(run) >= _SHORTEST_RUN:
            first, last, count = run[0], run[-1], len(run)
            lane = first.lane + ("" if first.lane == last.lane else f"-{last.lane.split()[-1]}")
            names, module = f"{first.name}..{last.name}", f"{count} x {first.module}"
            run = [replace(first, name=names, module=module, lane=lane)]
        for b in run:
            yield b.name, b.module, b.device or "-", b.lane, b.runs_as, b.parameters, b.bytes


def _sort_of(lane: str) -> str:
    """Return what lanes must have in common to share a row: their kind, or their fused group."""
    return lane if lane.startswith("group") else lane.split()[0]
