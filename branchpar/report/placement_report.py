"""A placement as data, and as text for the terminal, rich and Jupyter."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from typing import TYPE_CHECKING, Any

from ..core.pickles import public
from ..core.printing import WIDTH, Report, fitted_to
from ..core.summary import BranchSummary, Summary, in_bytes, in_units, printable
from .drawing import rails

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
            if section.edges:
                lines = _graph(section, min(options.max_width, WIDTH))
                yield from (Text(line, no_wrap=True) for line in ("", *lines, ""))
                yield from (Text(printable(note)) for note in _crossings(section))
            elif section.branches:
                yield from (Text(), _table(section, min(options.max_width, WIDTH)), Text())
            yield from (Text(printable(note)) for note in section.notes)


def _table(section: Summary, width: int) -> "RenderableType":
    from rich import box
    from rich.cells import cell_len
    from rich.table import Table
    from rich.text import Text

    header = [section.noun.capitalize(), "Module", "Device", "Lane", "Runs as", "Params", "Weights"]
    rows = [
        [*map(printable, cells), in_units(parameters), in_bytes(size)]
        for *cells, parameters, size in _folded(section.branches)
    ]
    totals = [
        ["", "", d.device, "", "", in_units(d.parameters), in_bytes(d.bytes)]
        for d in section.devices
    ]
    widths = [max(map(cell_len, column)) for column in zip(header, *rows, *totals, strict=True)]
    # Names and classes give way, so that numbers never have to.
    while sum(widths) + 2 * (len(widths) - 1) > width and max(widths[:2]) > len("Branch"):
        widths[widths[1] >= widths[0]] -= 1

    rules = box.Box("    \n    \n ── \n    \n ── \n ── \n    \n    \n")
    table = Table(box=rules, show_edge=False, padding=(0, 1, 0, 0), pad_edge=False)
    for index, (title, size) in enumerate(zip(header, widths, strict=True)):
        side: Any = "right" if index > 4 else "left"
        table.add_column(title, width=size, overflow="fold", justify=side)
    for row in rows:
        table.add_row(*map(Text, row), end_section=row is rows[-1])
    for row in totals:
        table.add_row(*map(Text, row))
    return table


def _graph(section: Summary, width: int) -> list[str]:
    from rich.cells import cell_len

    rows, noun = section.branches, section.noun.capitalize()
    drawn = rails([row.name for row in rows], section.edges, _MOST_RAILS)
    sources: dict[str, list[str]] = {row.name: [] for row in rows}
    for edge in section.edges:
        sources[edge.target].append(edge.source)
    table = [["", noun, "Module" if drawn else "Takes", "Device", "Lane", "Runs as", "Params"]]
    for index, row in enumerate(rows):
        is_input = row.runs_as == "input"
        what = row.module if drawn or is_input else ", ".join(sources[row.name])
        rest = ["", ""] if is_input else [row.runs_as, in_units(row.parameters)]
        names = map(printable, (row.name, what))
        table.append([drawn[index] if drawn else "", *names, row.device or "-", row.lane, *rest])
    totals = [
        ["", "", "", total.device, "", "", in_units(total.parameters)] for total in section.devices
    ]
    widths = [max(map(cell_len, column)) for column in zip(*table, *totals, strict=True)]
    widths = [min(size, width) for size in widths]
    while sum(widths) + 2 * (len(widths) - 1) > width and max(widths[1:3]) > len("Module"):
        widths[2 if 2 * widths[2] > widths[1] and widths[2] > len("Module") else 1] -= 1

    def line(cells: list[str]) -> str:
        fitted = [fitted_to(c, size) for c, size in zip(cells[:-1], widths, strict=False) if size]
        return "  ".join([*fitted, cells[-1].rjust(widths[-1])]).rstrip()

    rule = "─" * cell_len(line(table[0]))
    return [line(table[0]), rule, *map(line, table[1:]), rule, *map(line, totals)]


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
    """Yield the table's rows, with one for a run of like branches."""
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
