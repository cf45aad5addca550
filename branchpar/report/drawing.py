"""A graph as text: a row for each node, and a rail for each value that is on its way."""

from collections import Counter
from collections.abc import Sequence

from ..core.summary import Edge

# By whether a line leaves up, down, left and right.
_JOINTS = {
    (True, True, False, True): "├",
    (True, True, True, False): "┤",
    (True, True, True, True): "┼",
    (True, False, False, True): "╰",
    (True, False, True, False): "╯",
    (True, False, True, True): "┴",
}


def rails(names: Sequence[str], edges: Sequence[Edge], most: int) -> list[str] | None:
    """Return each row's part of the drawing, or None if it needs more rails than ``most``.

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
