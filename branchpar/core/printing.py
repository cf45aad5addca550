"""The base class of reports, which display themselves through ``print``, rich and Jupyter."""

import html
import io
import random
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from functools import cache
from importlib import import_module
from typing import Any

WIDTH = 80
# A string cannot know where it will be written, and many files and terminals lack these.
_TO_ASCII = str.maketrans("─│├┤┼┴╰╯●·…", "-|++++''o.~")


@cache
def load_rich() -> None:
    """Import rich without changing the state of Python's random generator.

    Importing rich draws a random number. It is put off to keep `import branchpar` quick.
    """
    state = random.getstate()
    import_module("rich.console")
    random.setstate(state)


class Report:
    """The base of printable reports. A subclass is a dataclass that defines ``_renderables``."""

    def _renderables(self, console: Any, options: Any) -> Iterator[Any]:
        raise NotImplementedError

    def __rich_console__(self, console: Any, options: Any) -> Iterator[Any]:
        table = _TO_ASCII if options.ascii_only else {}
        for part in self._renderables(console, options):
            for segment in console.render(part, options):
                yield segment._replace(text=segment.text.translate(table))

    def to_dict(self) -> dict[str, Any]:
        """Return the report as dicts, lists, strings and numbers."""
        return _plain(self)

    def __str__(self) -> str:
        return self._drawn().translate(_TO_ASCII)

    def _drawn(self) -> str:
        load_rich()
        from rich.console import Console

        text = io.StringIO()
        Console(file=text, width=WIDTH, color_system=None, force_jupyter=False).print(self)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return preformatted(self._drawn())


def _plain(value: Any) -> Any:
    if is_dataclass(value):
        value = {f.name: getattr(value, f.name) for f in fields(value) if f.name[0] != "_"}
    if isinstance(value, dict):
        return {key: _plain(entry) for key, entry in value.items()}
    return list(map(_plain, value)) if isinstance(value, tuple | list) else value


def preformatted(text: str) -> str:
    return f'<pre style="line-height: 1.3">{html.escape(text)}</pre>'


def fitted_to(text: str, width: int) -> str:
    """Pad text to ``width`` columns, or cut out its middle, since a diagram's row cannot wrap."""
    from rich.cells import cell_len

    head, tail = text[: len(text) // 2][:width], text[len(text) // 2 :][-width:]
    while cell_len(text) > width:
        head, tail = (head[:-1], tail) if len(head) >= len(tail) else (head, tail[1:])
        text = f"{head}…{tail}"
    return text + " " * (width - cell_len(text))
