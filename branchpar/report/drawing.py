"""Draw tables and graphs as text."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import zip_longest

from ..core.printing import fitted_to
from ..core.summary import Edge

_NARROWEST = len("Branch")
# By whether a line leaves up, down, left and right.
_JOINTS = {
    (True, True, False, True): "├",
    (True, True, True, False): "┤",
    (True, True, True, True): "┼",
    (True, False, False, True): "╰",
    (True, False, True, False): "╯",
    (True, False, True, True): "┴",
}


def table(
    blocks: Sequence[Sequence[Sequence[str]]],
    width: int,
    *,
    names: Sequence[int],
    first_number: int,
    folds: bool = False,
) -> Iterator[str]:
    """Yield the lines of a table, with a rule between its blocks of rows.

    Args:
        names: The columns to narrow if the table is too wide, so that no number is cut.
        first_number: The first of the columns that are aligned to the right.
        folds: Whether a long name wraps onto further lines, instead of losing its middle.
    """
    from rich.cells import cell_len, chop_cells

    rows = [row for block in blocks for row in block]
    widths = [min(width, max(map(cell_len, column))) for column in zip(*rows, strict=True)]
    gaps = 2 * (sum(map(bool, widths)) - 1)
    while sum(widths) + gaps > width and max(widths[at] for at in names) > _NARROWEST:
        widths[max(reversed(names), key=widths.__getitem__)] -= 1
    for number, block in enumerate(blocks):
        if number:
            yield "─" * (sum(widths) + gaps)
        for row in block:
            pieces = map(chop_cells, row, widths) if folds else ([cell] for cell in row)
            for cells in zip_longest(*pieces, fillvalue=""):
                yield "  ".join(
                    fitted_to(cell, size) if at < first_number else cell.rjust(size)
                    for at, (cell, size) in enumerate(zip(cells, widths, strict=True))
                    if size
                ).rstrip()


def rails(names: Sequence[str], edges: Sequence[Edge], most: int) -> list[str] | None:
    """Draw a graph like ``git log --graph``: a row per node, and a vertical rail per live value.

    Return None if that needs more rails than ``most``.

    >>> print(*rails("xabc", [Edge(*pair) for pair in ("xa", "xb", "ac", "bc")], 8), sep="\\n")
    ●
    ├─●
    ● │
    ●─╯
    """
    sources: dict[str, list[str]] = {name: [] for name in names}
    for edge in edges:
        sources[edge.target].append(edge.source)
    uses = Counter(edge.source for edge in edges)
    columns: list[str | None] = []
    rows = []
    for name in names:
        taken = {columns.index(source) for source in sources[name]}
        uses.subtract(sources[name])
        for column in taken:
            columns[column] = columns[column] if uses[str(columns[column])] else None
        ended = sorted(column for column in taken if columns[column] is None)
        columns += [] if None in columns else [None]
        node_column = ended[0] if ended else columns.index(None)
        if len(columns) > most:
            return None
        first, last = min({node_column, *taken}), max({node_column, *taken})
        cells = []
        for column, value in enumerate(columns):
            if column == node_column:
                mark = "●"
            elif column in taken:
                mark = _JOINTS[True, value is not None, column > first, column < last]
            else:
                mark = "│" if value is not None else "─" if first < column < last else " "
            cells.append(mark + ("─" if first <= column < last else " "))
        rows.append("".join(cells).rstrip())
        columns[node_column] = name if uses[name] else None
    return rows
